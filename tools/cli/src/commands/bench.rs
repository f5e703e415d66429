use std::cell::RefCell;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use crate::bench::arguments::JOB_OPTION;
use crate::bench::compare::fio::{self, Fio};
use crate::bench::compare::{Comparison, html, text};
use crate::bench::job::names;
use crate::bench::load::{self, Options};
use crate::bench::place::Place;
use crate::bench::report::{Idleness, Report, VERSION, VERSION_AS_FIO, json, logs, normal, terse};
use crate::bench::run::{Runner, StageResult, Stores};
use crate::bench::signals::{Interrupted, Interruptible};
use crate::bench::trace::Replays;
use crate::store::StoreArgs;
use crate::{output, progress};

/// Run fio's job files on a temporary store, and compare with fio
///
/// A job's file is a set of blocks in a store on that file's filesystem: a read is a get, and a write
/// is a put. The file itself is never opened. Through a link named fio, the program is this command.
/// fio's job options also work as flags, such as --rw=randread, and so do ours:
/// --level=disk_only|memory_and_disk|memory_only, --persistent, --callers=tasks|threads|shards and
/// --ioengine=stream.
///
/// Without a job, a built-in workload runs for about ten seconds, on 300 MiB of disk.
#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "\
Examples:
  blockyard bench
  blockyard bench job.fio --dir /mnt/nvme --shards 4 --output-format=json
  blockyard bench --name=get --rw=randread --size=1g --direct=1 --ioengine=io_uring --iodepth=64
  blockyard bench job.fio --compare fio --report out.html
  blockyard bench --trace keys.txt --report hits.html"
)]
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
    #[arg(action = clap::ArgAction::Set, overrides_with = "minimal")]
    output_format: Vec<Format>,

    /// The same as --output-format=terse
    #[arg(long, conflicts_with = "compare")]
    minimal: bool,

    /// Add the terse report to the others
    #[arg(long, conflicts_with = "compare", value_name = "ANY", num_args = 0..=1)]
    #[arg(require_equals = true, default_missing_value = "")]
    append_terse: Option<String>,

    /// The version of the terse report, from 3 to 5
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u8).range(3..=5))]
    terse_version: u8,

    /// Also report how idle the CPUs were
    #[arg(long, value_name = "KIND", ignore_case = true)]
    idle_prof: Option<Idleness>,

    /// Log the bandwidth of all jobs together, in NAME-read_bw.log and NAME-write_bw.log
    #[arg(long, value_name = "NAME", num_args = 0..=1)]
    #[arg(require_equals = true, default_missing_value = "agg")]
    bandwidth_log: Option<String>,

    /// Refuse jobs that write
    #[arg(long)]
    readonly: bool,

    /// List the values of ioengine
    #[arg(long)]
    enghelp: bool,

    /// Print the version of fio whose interface this follows, and our own
    #[arg(long)]
    version: bool,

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

    /// Replay this trace on a cache, in place of jobs: a key on each line, and perhaps its size
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["job_files", "sections", "compare", "parse_only", "status_interval"])]
    trace: Option<PathBuf>,

    /// Also write the figures, with charts, as one HTML page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,

    #[arg(long = JOB_OPTION, hide = true)]
    job_options: Vec<String>,

    #[command(flatten)]
    store: StoreArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Normal,
    Terse,
    Json,
    #[value(name = "json+")]
    JsonWithBins,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = text.parse().map(Duration::from_secs).ok().or_else(|| crate::time::parse(text));
    let allowed = Duration::from_millis(100)..=Duration::from_secs(86_400);
    interval.filter(|it| allowed.contains(it)).ok_or("it must be from 100ms to 24h".to_owned())
}

impl Args {
    fn has_format(&self, format: Format) -> bool {
        let default = if self.minimal { Format::Terse } else { Format::Normal };
        let is_appended = format == Format::Terse && self.append_terse.is_some();
        is_appended
            || self.output_format.contains(&format)
            || (self.output_format.is_empty() && format == default)
    }

    /// A file that cannot be written is better found out before the run.
    fn open_output(&self) -> Result<Option<File>> {
        let cannot = |path| move || format!("cannot write {path:?}");
        if let Some(path) = &self.report {
            let is_new = path.symlink_metadata().is_err();
            File::options().append(true).create(true).open(path).with_context(cannot(path))?;
            if is_new {
                fs::remove_file(path)?;
            }
        }
        self.output.as_ref().map(|path| File::create(path).with_context(cannot(path))).transpose()
    }

    fn write_page(&self, page: impl FnOnce() -> String) -> Result<()> {
        let Some(path) = &self.report else { return Ok(()) };
        fs::write(path, page()).with_context(|| format!("cannot write {path:?}"))
    }

    fn job_options(&self) -> Options {
        let split = |option: &String| match option.split_once('=') {
            Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
            None => (option.clone(), None),
        };
        self.job_options.iter().map(split).collect()
    }
}

pub fn run(args: Args, is_named_fio: bool) -> Result<()> {
    if args.version {
        return Ok(output::print(VERSION_AS_FIO)?);
    } else if args.enghelp {
        return Ok(output::print(format!(
            "Available IO engines:\n\t{}",
            names::ENGINES.replace(' ', "\n\t")
        ))?);
    }
    if let Some(trace) = &args.trace {
        return replay(trace, &args);
    }
    let is_built_in = load::is_built_in(&args.job_files, &args.job_options());
    let has_dirs = args.store.has_dirs();
    let place = Place(if has_dirs || is_built_in { args.store.dirs_or_temp() } else { Vec::new() });
    let plan = load::plan(&args.job_files, args.job_options(), &args.sections, &place)?;
    if let Some(job) = plan.jobs().find(|job| args.readonly && job.writes()) {
        anyhow::bail!("job {:?} writes, and --readonly forbids that", job.name);
    }
    let mut notes = plan.notes.clone();
    if args.parse_only {
        return Ok(notes
            .iter()
            .try_for_each(|note| output::print(format_args!("note: {note}")))?);
    }
    let fio = args.compare.as_ref().map(|_| fio::find(&plan)).transpose()?;
    notes.extend(place.prepare(&plan)?.filter(|_| !is_built_in));
    if fio.is_none() {
        logs::check(&plan, args.bandwidth_log.as_deref())?;
    } else if plan.jobs().any(|job| job.logs.have_series() || job.logs.histogram.is_some()) {
        notes.push("--compare writes no logs".to_owned());
    }
    ensure!(fio.is_none() || !args.has_format(Format::Terse), "--compare has no terse report");
    // Tools take anything on stderr for a failure, and the terse report has no room for notes.
    if std::io::stderr().is_terminal()
        && (args.output.is_some() || !args.has_format(Format::Normal))
    {
        notes.iter().for_each(|note| output::tell(format_args!("note: {note}")));
    }

    let runs = if fio.is_some() { 2 * args.rounds } else { 1 };
    let runner = Runner {
        plan: &plan,
        stores: Stores {
            place: &place,
            config: args.store.config(),
            has_quota: args.store.has_quota(),
        },
        runtime: Interruptible::new()?,
        progress: progress::steps("bench", runs * plan.stages.len() as u64),
    };
    runner.check()?;
    let version = if is_named_fio { VERSION_AS_FIO } else { VERSION };
    let printer =
        Printer { args: &args, runner: &runner, version, notes: &notes, file: args.open_output()? };
    let mut comparison =
        Comparison::new(&plan, &place, fio.as_ref().map(|it| &*it.version), &notes);
    let ending = match &fio {
        Some(fio) => compare(fio, &printer, &mut comparison)?,
        None => measure(&printer, is_built_in, &mut comparison)?,
    };
    args.write_page(|| html::page(&comparison))?;
    Ok(ending?)
}

fn replay(trace: &Path, args: &Args) -> Result<()> {
    ensure!(!args.has_format(Format::Terse), "--trace has no terse report");
    let file = args.open_output()?;
    let replays = Replays::run(trace, args.job_options(), &args.store, args.report.is_some())?;
    if args.has_format(Format::Json) || args.has_format(Format::JsonWithBins) {
        write(file.as_ref(), output::printable_json(format_args!("{:#}", replays.json())))?;
    }
    if args.has_format(Format::Normal) {
        write(file.as_ref(), replays.text())?;
    }
    args.write_page(|| replays.page())
}

/// Writes a report to `file`, or else to stdout.
fn write(file: Option<&File>, text: impl Display) -> Result<()> {
    match file {
        Some(mut file) => {
            file.write_all(format!("{text}\n").as_bytes()).context("cannot write the report")
        }
        None => Ok(output::print(text)?),
    }
}

/// Tells a run that a signal has cut short, which still has a report, from one that has failed.
fn ending(outcome: Result<()>) -> Result<Result<(), Interrupted>> {
    outcome.map(Ok).or_else(|error| error.downcast().map(Err))
}

fn measure(
    printer: &Printer,
    is_built_in: bool,
    comparison: &mut Comparison,
) -> Result<Result<(), Interrupted>> {
    let Printer { args, runner, .. } = printer;
    let is_summary =
        is_built_in && args.output_format.is_empty() && !args.has_format(Format::Terse);
    if !is_summary && args.has_format(Format::Normal) {
        printer.write(normal::Heading(&printer.report(&[])))?;
    }
    let results = RefCell::new(Vec::new());
    let report_so_far = |current| {
        results.borrow_mut().push(current);
        let printed = printer.print_as_fio(&results.borrow());
        results.borrow_mut().pop();
        printed
    };
    let status = Some((args.status_interval, &report_so_far as _));
    let run = |stages| runner.run(stages, status, |result| results.borrow_mut().push(result));
    let last = runner.plan.sequences().map(run).find(|goes_on| !matches!(goes_on, Ok(true)));
    let (ending, results) = (ending(last.transpose().map(drop))?, results.take());
    runner.progress.finish_and_clear();
    results.iter().for_each(|result| comparison.add_ours(result));
    logs::write(results.iter().flat_map(|it| &it.outcomes), args.bandwidth_log.as_deref())?;
    match is_summary {
        true => printer.write(text::summary(comparison))?,
        false => printer.print_as_fio(&results)?,
    }
    Ok(ending)
}

/// A device's speed drifts, so the sides take short turns, and go first in turn.
fn compare(
    fio: &Fio,
    printer: &Printer,
    comparison: &mut Comparison,
) -> Result<Result<(), Interrupted>> {
    let Printer { args, runner, .. } = printer;
    let mut turns =
        runner.plan.sequences().flat_map(|it| (0..2 * args.rounds).map(move |turn| (it, turn)));
    let ending = ending(turns.try_for_each(|(stages, turn)| match turn % 4 {
        0 | 3 => fio::run(fio, runner, stages, comparison),
        _ => runner.run(stages, None, |result| comparison.add_ours(&result)).map(drop),
    }))?;
    runner.progress.finish_and_clear();
    if args.has_format(Format::Json) || args.has_format(Format::JsonWithBins) {
        printer.write(format!("{:#}", text::json(comparison)))?;
    }
    if args.has_format(Format::Normal) {
        printer.write(text::side_by_side(comparison))?;
    }
    Ok(ending)
}

struct Printer<'a> {
    args: &'a Args,
    runner: &'a Runner<'a>,
    version: &'a str,
    notes: &'a [String],
    file: Option<File>,
}

impl<'a> Printer<'a> {
    fn report(&self, results: &'a [StageResult]) -> Report<'a> {
        let (plan, place) = (self.runner.plan, self.runner.stores.place);
        Report {
            version: self.version,
            plan,
            place,
            results,
            notes: self.notes,
            idleness: self.args.idle_prof,
        }
    }

    /// In fio's order, whichever they were asked for in.
    fn print_as_fio(&self, results: &[StageResult]) -> Result<()> {
        let (args, report) = (self.args, self.report(results));
        if args.has_format(Format::Terse) {
            self.write(terse::text(&report, args.terse_version))?;
        }
        if args.has_format(Format::Json) || args.has_format(Format::JsonWithBins) {
            self.write(json::text(&report, args.has_format(Format::JsonWithBins)))?;
        }
        if args.has_format(Format::Normal) {
            self.write(normal::Body(&report))?;
        }
        Ok(())
    }

    fn write(&self, text: impl Display) -> Result<()> {
        self.runner.progress.suspend(|| write(self.file.as_ref(), text))
    }
}
