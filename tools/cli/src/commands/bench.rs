use std::cell::RefCell;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use crate::bench::compare::{Comparison, fio, html, text};
use crate::bench::job::options;
use crate::bench::load::{self, Options};
use crate::bench::place::Place;
use crate::bench::report::{json, logs, normal};
use crate::bench::run::{Runner, StageResult};
use crate::bench::signals::Interruptible;
use crate::store::StoreArgs;
use crate::{output, progress};

/// Run fio's job files on a temporary store, and compare with fio
///
/// A job's file is a set of blocks: a read is a get, and a write is a put. No file or device that a
/// job names is opened. fio's job options also work as flags, such as --rw=randread, and so do ours:
/// --level=disk_only|memory_and_disk|memory_only, --persistent, --callers=tasks|threads|shards and
/// --ioengine=stream.
///
/// Without a job, a built-in workload runs for about ten seconds, on 300 MiB of disk.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard bench
  blockyard bench job.fio --dir /mnt/nvme --shards 4 --output-format=json
  blockyard bench --name=get --rw=randread --size=1g --direct=1 --ioengine=io_uring --iodepth=64
  blockyard bench job.fio --compare fio --report out.html")]
pub struct Args {
    /// Job files, which run in turn; - is stdin
    #[arg(value_name = "JOB.fio")]
    job_files: Vec<PathBuf>,

    /// Run only this section; repeat it for more
    #[arg(long = "section", value_name = "NAME")]
    sections: Vec<String>,

    /// Check the jobs, and run nothing
    #[arg(long)]
    parse_only: bool,

    /// Write the report here, and not to stdout
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The report's formats, separated by commas [default: normal]
    #[arg(long, value_name = "FORMAT", value_delimiter = ',', ignore_case = true)]
    output_format: Vec<Format>,

    /// Also report this often while running, such as 5 (seconds) or 500ms
    #[arg(long, value_name = "TIME", value_parser = parse_interval, conflicts_with = "compare")]
    status_interval: Option<Duration>,

    /// Run the jobs on the installed fio too, in alternating rounds, and show both
    #[arg(long, value_name = "TOOL", value_parser = ["fio"], ignore_case = true)]
    compare: Option<String>,

    /// The rounds of --compare
    #[arg(long, value_name = "N", default_value_t = 5, requires = "compare")]
    #[arg(value_parser = value_parser!(u64).range(1..=1000))]
    rounds: u64,

    /// Also write the figures, with charts, as one HTML page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,

    #[command(flatten)]
    job_options: JobOptions,

    #[command(flatten)]
    store: StoreArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Normal,
    Json,
    #[value(name = "json+")]
    JsonWithBins,
}

/// Each option of a job file, as a hidden flag.
struct JobOptions(Options);

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = text.parse().map(Duration::from_secs).ok().or_else(|| crate::time::parse(text));
    let allowed = Duration::from_millis(100)..=Duration::from_secs(86_400);
    interval.filter(|it| allowed.contains(it)).ok_or("it must be from 100ms to 24h".to_owned())
}

pub fn run(args: Args) -> Result<()> {
    let is_built_in = load::is_built_in(&args.job_files, &args.job_options.0);
    let plan = load::plan(&args.job_files, args.job_options.0.clone(), &args.sections)?;
    let note = |note: &String| output::tell(format_args!("note: {note}"));
    plan.notes.iter().for_each(note);
    if args.parse_only {
        return Ok(());
    }
    let fio_version = args.compare.as_ref().map(|_| fio::version_for(&plan)).transpose()?;
    let given = if args.store.has_dirs() { args.store.dirs_or_temp() } else { Vec::new() };
    let default = if is_built_in { std::env::temp_dir() } else { ".".into() };
    let mut notes = Vec::new();
    let place = Place::choose(&given, &plan, default, &mut notes)?;
    if fio_version.is_none() {
        plan.instances().try_for_each(logs::check)?;
    } else if plan.jobs().any(|job| job.has_logs()) {
        notes.push("--compare writes no logs".to_owned());
    }
    notes.iter().for_each(note);

    let runs = if fio_version.is_some() { 2 * args.rounds } else { 1 };
    let runner = Runner {
        plan: &plan,
        config: args.store.config(),
        place: &place,
        runtime: Interruptible::new()?,
        progress: progress::steps("bench", runs * plan.stages.len() as u64),
    };
    runner.check()?;
    let printer = Printer::new(&args, &runner)?;
    let mut comparison = Comparison::new(&plan, &place, fio_version.as_deref());
    if fio_version.is_some() {
        compare(&runner, args.rounds, &mut comparison)?;
        runner.progress.finish_and_clear();
        printer.print(|_| text::json(&comparison), || text::side_by_side(&comparison))?;
    } else {
        let results = measure(&runner, &printer)?;
        runner.progress.finish_and_clear();
        results.iter().for_each(|result| comparison.add_ours(result));
        results.iter().flat_map(|result| &result.outcomes).try_for_each(logs::write)?;
        match is_built_in && args.output_format.is_empty() {
            true => printer.write(text::summary(&comparison))?,
            false => printer.print_as_fio(&results)?,
        }
    }
    args.report.iter().try_for_each(|path| {
        fs::write(path, html::page(&comparison)).with_context(|| format!("cannot write {path:?}"))
    })
}

fn measure(runner: &Runner, printer: &Printer) -> Result<Vec<StageResult>> {
    let results = RefCell::new(Vec::new());
    let report_so_far = |current| {
        results.borrow_mut().push(current);
        let printed = printer.print_as_fio(&results.borrow());
        results.borrow_mut().pop();
        printed
    };
    let status = printer.args.status_interval.map(|interval| (interval, &report_so_far as _));
    for stages in runner.plan.sequences() {
        runner.run(stages, status, |result| results.borrow_mut().push(result))?;
    }
    Ok(results.into_inner())
}

/// A device's speed drifts, so the sides take short turns, and go first in turn.
fn compare(runner: &Runner, rounds: u64, comparison: &mut Comparison) -> Result<()> {
    for stages in runner.plan.sequences() {
        for turn in 0..2 * rounds {
            match turn % 4 {
                0 | 3 => fio::run(runner, stages, comparison)?,
                _ => runner.run(stages, None, |result| comparison.add_ours(&result))?,
            }
        }
    }
    Ok(())
}

struct Printer<'a> {
    args: &'a Args,
    runner: &'a Runner<'a>,
    file: Option<File>,
}

impl<'a> Printer<'a> {
    /// A file that cannot be written is better found out before the run.
    fn new(args: &'a Args, runner: &'a Runner) -> Result<Self> {
        let cannot = |path| move || format!("cannot write {path:?}");
        if let Some(path) = &args.report {
            let is_new = path.symlink_metadata().is_err();
            File::options().append(true).create(true).open(path).with_context(cannot(path))?;
            if is_new {
                fs::remove_file(path)?;
            }
        }
        let file = args.output.as_ref().map(|path| File::create(path).with_context(cannot(path)));
        Ok(Self { args, runner, file: file.transpose()? })
    }

    fn print_as_fio(&self, results: &[StageResult]) -> Result<()> {
        let (plan, place) = (self.runner.plan, &self.runner.place.describe());
        let normal = || normal::Report { plan, results, place }.to_string();
        self.print(|with_bins| json::report(plan, results, with_bins), normal)
    }

    /// In fio's order, whichever they were asked for in.
    fn print(
        &self,
        json: impl Fn(bool) -> serde_json::Value,
        normal: impl Fn() -> String,
    ) -> Result<()> {
        let formats = &self.args.output_format;
        if formats.iter().any(|&format| format != Format::Normal) {
            self.write(format!("{:#}", json(formats.contains(&Format::JsonWithBins))))?;
        }
        if formats.is_empty() || formats.contains(&Format::Normal) {
            self.write(normal())?;
        }
        Ok(())
    }

    fn write(&self, text: String) -> Result<()> {
        match self.file.as_ref() {
            Some(mut file) => writeln!(file, "{text}").context("cannot write the report"),
            None => Ok(self.runner.progress.suspend(|| output::print(text))?),
        }
    }
}

impl clap::Args for JobOptions {
    fn augment_args(command: Command) -> Command {
        command.args(options::names().map(|name| {
            let flag = Arg::new(name).long(name).hide(true).action(ArgAction::Append);
            match options::is_among(name, options::FLAGS) {
                true => flag.num_args(0..=1).require_equals(true).default_missing_value(""),
                false => flag,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for JobOptions {
    /// Their order matters, since each `--name` starts a job.
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for name in options::names() {
            let values = matches.get_many::<String>(name).into_iter().flatten();
            for (index, value) in matches.indices_of(name).into_iter().flatten().zip(values) {
                let is_bare = value.is_empty() && options::is_among(name, options::FLAGS);
                given.push((index, (name.to_owned(), (!is_bare).then(|| value.clone()))));
            }
        }
        given.sort();
        Ok(Self(given.into_iter().map(|(_, option)| option).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}
