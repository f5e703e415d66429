mod consumer;
mod files;
mod lines;
mod own_output;
mod signals;
mod stdout;

use std::io;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use blockyard::ErrorKind;
use blockyard::blocking::Engine;
use blockyard::stream::{
    Builder, FileReceiver, MAX_PUSH_BYTES, PidRateEstimator, ReaderReceiver, ReceiverTracker,
    TcpClientReceiver, TcpListenerReceiver,
};
use clap::{ArgGroup, value_parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;

use self::consumer::Consumer;
use self::signals::Signals;
use crate::output::{self, count};
use crate::size;
use crate::stdio::Blocking;
use crate::store::{StoreArgs, with_engine};

const BLOCK_INTERVAL: Duration = Duration::from_millis(200);

/// Gather lines from files, sockets or stdin into micro-batches
///
/// Each batch's lines go to stdout, or to a file in --out, and a line about it goes to stderr.
/// Ctrl-C, SIGTERM, SIGHUP or the end of stdin stops it once all that it has received is written.
///
/// With --dir the store is persistent, and created if need be: what a crash interrupts is written by
/// the next run, and no line is written to --out twice. --follow then goes on where it stopped.
#[derive(clap::Args)]
#[command(group(ArgGroup::new("source").required(true)), after_help = "\
Examples:
  blockyard stream --listen 127.0.0.1:9999
  blockyard stream --connect localhost:9999 --dir store --out batches
  blockyard stream --follow '/var/log/app/*.log' --dir store --out batches
  make 2>&1 | blockyard stream - --batch-interval 10s --out batches")]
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

    /// Read the files that match, from their start and through rotations; quote it, and repeat it
    /// for more patterns
    #[arg(long, value_name = "GLOB", group = "source")]
    follow: Vec<String>,

    /// Write each batch atomically as one file here; the names sort by time
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// How often a batch is made, such as 500ms or 1m
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    batch_interval: Duration,

    /// How often received lines are stored [default: 200ms, or the batch interval if that is less]
    #[arg(long, value_name = "TIME", value_parser = parse_interval)]
    block_interval: Option<Duration>,

    /// Skip lines longer than this, and fail at the end [default: 16MiB, or what --disk-quota fits]
    #[arg(long, value_name = "SIZE", value_parser = parse_line_limit)]
    max_line: Option<usize>,

    /// Read at most this many lines a second
    #[arg(long, value_name = "N")]
    max_rate: Option<NonZeroU64>,

    /// Adjust the rate to the speed at which batches are written
    #[arg(long)]
    backpressure: bool,

    /// Stop reading while this much waits to be written [default: 3/4 of the free space or of
    /// --disk-quota]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    max_backlog: Option<u64>,

    /// Make a batch early rather than larger than this [default: 64MiB, or 1/4 of --max-backlog]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    max_batch: Option<u64>,

    /// Let clients beyond this many wait [default: 1024]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    #[arg(conflicts_with_all = ["stdin", "connect", "follow"])]
    max_connections: Option<u32>,

    /// Give up this piece of the stored state, such as stream/head, if it cannot be read. Lines can
    /// then be written twice, or out of order
    #[arg(long, value_name = "NAME")]
    discard_state: Vec<String>,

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
    // Each client takes a descriptor, and the soft limit is low only for the sake of `select`.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let (builder, greeting) = args.builder()?;
    let is_kept = args.store.has_dirs();
    let mut consumer = Consumer::new(args.out.as_deref(), args.batch_interval, is_kept)?;
    let signals = Signals::catch().context("cannot watch for signals")?;
    let work = |engine: &Engine| {
        // No input is taken until what an earlier run left is written, since that can fail.
        if is_kept {
            let replay =
                args.discard_state.iter().fold(ReceiverTracker::builder(), Builder::discard_state);
            let (tracker, batches) =
                replay.blocking_start(engine.as_async()).map_err(add_remedy)?;
            consumer.consume(engine, &tracker, batches)?;
        }
        let (tracker, batches) = builder.blocking_start(engine.as_async())?;
        signals.direct_to(&tracker);
        greeting.inspect(|greeting| output::tell(greeting));
        let outcome = consumer.consume(engine, &tracker, batches);
        output::tell(consumer.summary(&tracker.stats()));
        outcome?;
        let lost = consumer.lost_lines;
        ensure!(lost == 0, "lost {} in damaged blocks", count(lost, "line"));
        ensure!(!signals.ran_out_of_cpu_time(), "reached the limit on CPU time (ulimit -t)");
        Ok(())
    };
    match is_kept {
        true => args.store.open_or_create(work),
        false => with_engine(args.store.config().dirs(args.store.dirs_or_temp()), work),
    }
}

impl Args {
    /// With what to say once it has started. It binds the port, so a taken one creates no store.
    fn builder(&self) -> Result<(Builder, Option<String>)> {
        let mut builder = ReceiverTracker::builder()
            .batch_interval(self.batch_interval)
            .block_interval(self.block_interval.unwrap_or(BLOCK_INTERVAL.min(self.batch_interval)));
        if let Some(bytes) = self.max_line {
            builder = builder.max_record_bytes(bytes);
        }
        if let Some(rate) = self.max_rate {
            builder = builder.max_rate(rate);
        }
        if let Some(bytes) = self.max_backlog {
            builder = builder.max_backlog_bytes(bytes);
        }
        if let Some(bytes) = self.max_batch {
            builder = builder.max_batch_bytes(bytes);
        }
        if self.backpressure {
            builder = builder.backpressure(PidRateEstimator::new(self.batch_interval));
        }
        Ok(match (&self.connect, &self.listen) {
            (Some(address), _) => {
                (builder.named_receiver("connect", TcpClientReceiver::new(address)), None)
            }
            (_, Some(address)) => {
                let mut listener = TcpListenerReceiver::bind(address)?;
                if let Some(limit) = self.max_connections {
                    listener = listener.max_connections(limit);
                }
                let greeting = format!("listening on {}", listener.local_addr());
                (builder.named_receiver("listen", listener), Some(greeting))
            }
            _ if !self.follow.is_empty() => {
                let is_own_output = own_output::recogniser(self.out.clone());
                let files = FileReceiver::new(&self.follow)?.exclude(is_own_output);
                (builder.named_receiver("follow", files), None)
            }
            _ => {
                (builder.named_receiver("stdin", ReaderReceiver::new(Blocking(io::stdin()))), None)
            }
        })
    }
}

fn add_remedy(error: blockyard::Error) -> anyhow::Error {
    let is_damage = matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Lost);
    match error.block() {
        Some(id) if is_damage => anyhow!("{error}; `blockyard rm {id}` on this store gives it up"),
        None if is_damage => anyhow!("{error}; --discard-state NAME gives one up"),
        _ => error.into(),
    }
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
