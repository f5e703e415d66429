//! Runs the same workloads on blockyard, fio and other stores, and reports the ratios.

mod compression;
mod fio;
mod host;
mod plan;
mod report;
mod results;
mod rounds;
mod stores;
mod traces;
mod trial;
mod workloads;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::plan::{Contender, MIB, Row, Scale};
use crate::results::Results;

const HERE: &str = env!("CARGO_MANIFEST_DIR");
const FULL: Scale = Scale::new(2048 * MIB, Duration::from_secs(3));
const FULL_RUNS: usize = 3;

/// Runs the same workloads on blockyard, fio and other stores, and prints the ratios.
///
/// Each run saves its figures in tools/compare/target/runs. Loading three or more runs of every row
/// and contender, at no less than the default size and time, rewrites the tables in
/// docs/performance.md and the chart docs/performance.svg.
#[derive(Parser)]
#[command(name = "tools/compare/run", after_help = lists())]
struct Args {
    /// The rows to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<String>,
    /// Who takes part [default: all]
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<String>,
    /// How often each contender runs each row
    #[arg(long, default_value_t = 1)]
    rounds: usize,
    /// The data set, from 64MiB to 64GiB. Each store's cache is an eighth of it [default: 2GiB]
    #[arg(long, value_parser = parse_size)]
    size: Option<usize>,
    /// How long a timed phase lasts, from 0.05 to 600
    #[arg(long, default_value_t = FULL.time_box.as_secs_f64())]
    seconds: f64,
    /// A directory on the filesystem to measure [default: tools/compare/target]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Write performance.md and performance.svg in this directory, whatever was run
    #[arg(long)]
    docs: Option<PathBuf>,
    /// Measure nothing, and report every round of these earlier runs
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["rows", "contenders", "rounds", "size", "seconds", "dir"])]
    load: Vec<PathBuf>,
    /// Replay these traces in place of the rows, as `blockyard bench --trace` does, on foyer and moka too
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["rows", "contenders", "rounds", "size", "seconds", "docs", "load"])]
    trace: Vec<PathBuf>,
    /// Run the rows of puts and cold gets on JSON lines and on random bytes, with each codec
    #[arg(long, conflicts_with_all = ["docs", "load", "trace"])]
    compression: bool,
    /// Run one trial in this process
    #[arg(long, hide = true)]
    trial: Option<String>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(trial) = &args.trial {
        println!("{}", serde_json::to_string(&trial::run(&serde_json::from_str(trial)?)?)?);
        return Ok(());
    }
    if !args.trace.is_empty() {
        let target = Path::new(HERE).join("target");
        fs::create_dir_all(&target)?;
        host::confine()?;
        return traces::compare(&args.trace, &args.dir.unwrap_or(target));
    }
    if args.compression {
        let (rows, contenders, scale, dir) = prepare(&args)?;
        return compression::compare(&rows, &contenders, args.rounds, scale, &dir);
    }
    let results = match &args.load[..] {
        [] => measure(&args)?,
        [first, others @ ..] => {
            others.iter().try_fold(load(first)?, |all, it| all.pool(load(it)?))?
        }
    };
    let is_full = results.is_whole
        && results.runs >= FULL_RUNS
        && results.scale.set_bytes >= FULL.set_bytes
        && results.scale.time_box >= FULL.time_box;
    print!("{}", report::markdown(&results));
    if let Some(docs) = args.docs.or(is_full.then(|| Path::new(HERE).join("../../docs"))) {
        report::write(&results, &docs).with_context(|| format!("cannot write in {docs:?}"))?;
        eprintln!("wrote performance.md and performance.svg in {docs:?}");
    }
    ensure!(results.failures.is_empty(), "{} trials failed", results.failures.len());
    Ok(())
}

/// Checks the options, and gives what to run and where.
fn prepare(args: &Args) -> Result<(Vec<Row>, Vec<Contender>, Scale, PathBuf)> {
    ensure!(args.rounds > 0, "--rounds must be at least 1");
    ensure!((0.05..=600.0).contains(&args.seconds), "--seconds must be from 0.05 to 600");
    let (rows, contenders) = (plan::choose(&args.rows)?, plan::choose(&args.contenders)?);
    let is_empty = plan::round(0, &rows, &contenders).is_empty();
    ensure!(!is_empty, "none of these contenders takes part in these rows");
    let scale =
        Scale::new(args.size.unwrap_or(FULL.set_bytes), Duration::from_secs_f64(args.seconds));
    let target = Path::new(HERE).join("target");
    fs::create_dir_all(target.join("runs"))?;
    host::confine()?;
    Ok((rows, contenders, scale, args.dir.clone().unwrap_or(target)))
}

fn measure(args: &Args) -> Result<Results> {
    let ((rows, contenders, scale, dir), target) = (prepare(args)?, Path::new(HERE).join("target"));
    // The order of the contenders also reverses from one run to the next.
    let first = fs::read_dir(target.join("runs"))?.count() * args.rounds;
    let mut results = rounds::run(&rows, &contenders, first..first + args.rounds, scale, &dir)?;
    results.is_whole = args.rows.is_empty() && args.contenders.is_empty();
    let path = target.join(format!("runs/{}.json", UNIX_EPOCH.elapsed()?.as_secs()));
    fs::write(&path, serde_json::to_vec(&results)?)?;
    eprintln!("saved the figures in {path:?}");
    Ok(results)
}

fn load(path: &Path) -> Result<Results> {
    let parse = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    parse().with_context(|| format!("cannot load {path:?}"))
}

fn parse_size(text: &str) -> Result<usize> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text)? as usize;
    ensure!((64 * MIB..=64 << 30).contains(&bytes), "it must be from 64MiB to 64GiB");
    // Each of fio's jobs writes whole mebibytes.
    Ok(bytes.next_multiple_of(plan::CORES * MIB))
}

fn lists() -> String {
    format!(
        "Rows: {}\n\nContenders: {}\n\nA first word, such as get or fio, chooses a whole family.",
        plan::names::<Row>(),
        plan::names::<Contender>(),
    )
}
