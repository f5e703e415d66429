mod sink;

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;
use std::{io, process, thread};

use anyhow::{Result, ensure};
use blockyard::blocking::Engine;
use blockyard::stream::{
    Batch, Builder, MAX_PUSH_BYTES, PidRateEstimator, ReaderReceiver, ReceiverTracker, StreamStats,
    TcpClientReceiver, TcpListenerReceiver,
};
use clap::{ArgGroup, value_parser};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;

use self::sink::Sink;
use crate::output::{self, count};
use crate::size;
use crate::store::{StoreArgs, with_engine};

const BLOCK_INTERVAL: Duration = Duration::from_millis(200);

/// Gather lines from sockets or stdin into micro-batches
///
/// Each batch's lines go to stdout, or to a file in --out, and a line about it goes to stderr.
/// Ctrl-C, SIGTERM or the end of stdin stops it once all that it has received is written.
///
/// With --dir the store is persistent, and created if need be: what a crash interrupts is written by
/// the next run, and no line is written to --out twice.
#[derive(clap::Args)]
#[command(group(ArgGroup::new("source").required(true)), after_help = "\
Examples:
  blockyard stream --listen 127.0.0.1:9999
  blockyard stream --connect localhost:9999 --dir store --out batches
  tail -F app.log | blockyard stream - --batch-interval 10s --out batches")]
pub struct Args {
    /// Read stdin
    #[arg(value_name = "-", value_parser = ["-"], hide_possible_values = true, group = "source")]
    stdin: Option<String>,

    /// Read from the server at HOST:PORT, and reconnect whenever the connection ends
    #[arg(long, value_name = "ADDR", group = "source")]
    connect: Option<String>,

    /// Read from every connection to HOST:PORT; port 0 takes a free one
    #[arg(long, value_name = "ADDR", group = "source")]
    listen: Option<String>,

    /// Write each batch atomically as one file here; the names sort by time
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// How often a batch is made, such as 500ms or 1m
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    batch_interval: Duration,

    /// How often received lines are stored [default: 200ms, or the batch interval if that is less]
    #[arg(long, value_name = "TIME", value_parser = parse_interval)]
    block_interval: Option<Duration>,

    /// Skip lines longer than this, with a warning
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = parse_line_limit)]
    max_line: usize,

    /// Read at most this many lines a second
    #[arg(long, value_name = "N")]
    max_rate: Option<NonZeroU64>,

    /// Adjust the rate to the speed at which batches are written
    #[arg(long)]
    backpressure: bool,

    /// Stop reading while this much waits to be written [default: half of --memory]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    max_backlog: Option<u64>,

    /// Close connections beyond this many [default: 1024]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    #[arg(conflicts_with_all = ["stdin", "connect"])]
    max_connections: Option<u32>,

    #[command(flatten)]
    store: StoreArgs,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(86_400);
    crate::time::parse(text)
        .filter(|interval| allowed.contains(interval))
        .ok_or_else(|| "it must be from 1ms to 24h, with a unit, such as 200ms or 1.5s".to_owned())
}

fn parse_line_limit(text: &str) -> Result<usize, String> {
    match size::parse(text)? as usize {
        bytes @ 1..=MAX_PUSH_BYTES => Ok(bytes),
        _ => Err(format!("it must be from 1 byte to {}", size::show(MAX_PUSH_BYTES as u64))),
    }
}

pub fn run(args: Args) -> Result<()> {
    show_warnings();
    let (builder, greeting) = args.builder()?;
    let sink = Sink::new(args.out.as_deref())?;
    let work = |engine: &Engine| {
        let signals = Signals::catch()?;
        let (tracker, batches) = builder.blocking_start(engine.as_async())?;
        signals.stop(tracker.clone())?;
        greeting.inspect(|greeting| output::tell(greeting));

        let (mut totals, mut lost_lines) = ((0, 0), 0);
        for batch in batches.blocking() {
            let batch = batch?;
            lost_lines += sink.write(&batch)?;
            let line = describe(&batch, args.batch_interval);
            totals = (totals.0 + batch.records(), totals.1 + batch.size());
            batch.blocking_ack()?;
            output::tell(line);
        }
        output::tell(summarize(totals, &tracker.stats()));
        ensure!(lost_lines == 0, "lost {} in damaged blocks", count(lost_lines, "line"));
        Ok(())
    };
    match args.store.has_dirs() {
        true => args.store.open_or_create(work),
        false => with_engine(args.store.config().dirs(args.store.dirs_or_temp()), work),
    }
}

impl Args {
    /// With what to say once it has started. It binds the port, so a taken one creates no store.
    fn builder(&self) -> Result<(Builder, Option<String>)> {
        let mut builder = ReceiverTracker::builder()
            .batch_interval(self.batch_interval)
            .block_interval(self.block_interval.unwrap_or(BLOCK_INTERVAL.min(self.batch_interval)))
            .max_record_bytes(self.max_line);
        if let Some(rate) = self.max_rate {
            builder = builder.max_rate(rate);
        }
        if let Some(bytes) = self.max_backlog {
            builder = builder.max_backlog_bytes(bytes);
        }
        if self.backpressure {
            builder = builder.backpressure(PidRateEstimator::new(self.batch_interval));
        }
        Ok(match (&self.connect, &self.listen) {
            (Some(address), _) => (builder.receiver(TcpClientReceiver::new(address)), None),
            (_, Some(address)) => {
                let mut listener = TcpListenerReceiver::bind(address)?;
                if let Some(limit) = self.max_connections {
                    listener = listener.max_connections(limit);
                }
                let greeting = format!("listening on {}", listener.local_addr());
                (builder.receiver(listener), Some(greeting))
            }
            _ => (builder.receiver(ReaderReceiver::new(io::stdin())), None),
        })
    }
}

/// The delay runs from the end of the batch's interval until now, when it has been written.
fn describe(batch: &Batch, interval: Duration) -> String {
    format!(
        "batch {}: {}, {}, delay {} ms, {:.0} records/s",
        humantime::format_rfc3339_millis(batch.time()),
        count(batch.records(), "record"),
        size::show(batch.size()),
        batch.time().elapsed().unwrap_or_default().as_millis(),
        batch.records() as f64 / interval.as_secs_f64(),
    )
}

fn summarize((records, bytes): (u64, u64), stats: &StreamStats) -> String {
    let mut summary = format!("{} in all, {}", count(records, "record"), size::show(bytes));
    for input in &stats.inputs {
        let faults = [
            ("skipped", input.oversized_records, "over-long line"),
            ("dropped", input.cut_off_records, "incomplete line"),
            ("refused", input.refused_connections, "connection"),
        ];
        for (verb, number, noun) in faults.into_iter().filter(|fault| fault.1 > 0) {
            summary += &format!("; {verb} {}", count(number, noun));
        }
    }
    summary
}

/// The streams warn of skipped lines and failed connections as they happen.
fn show_warnings() {
    let message = debug_fn(|out, field, value| match field.name() {
        "message" => write!(out, "blockyard: warning: {value:?}"),
        _ => Ok(()),
    });
    let plain =
        tracing_subscriber::fmt::layer().without_time().with_level(false).with_target(false);
    tracing_subscriber::registry()
        .with(plain.fmt_fields(message).with_writer(io::stderr).log_internal_errors(false))
        .with(Targets::new().with_target("blockyard::stream", LevelFilter::WARN))
        .init();
}

/// SIGINT and SIGTERM. One that comes before the streams have started is kept for them.
struct Signals {
    runtime: tokio::runtime::Runtime,
    caught: [tokio::signal::unix::Signal; 2],
}

impl Signals {
    fn catch() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let listen = |kind| runtime.block_on(async { signal(kind) });
        let caught = [listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?];
        Ok(Self { runtime, caught })
    }

    /// The first signal stops `tracker` gracefully, and a second ends the process.
    fn stop(self, tracker: ReceiverTracker) -> io::Result<()> {
        let Self { runtime, caught: [mut interrupt, mut terminate] } = self;
        let mut next = move || {
            runtime.block_on(async {
                tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            })
        };
        let watch = move || {
            next();
            tracker.stop();
            output::tell("stopping once what was received is written; interrupt again to quit now");
            next();
            process::exit(1)
        };
        thread::Builder::new().spawn(watch).map(drop)
    }
}
