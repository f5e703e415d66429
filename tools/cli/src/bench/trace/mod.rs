//! Replaying a trace of reads on temporary caches of several capacities.

mod file;
pub mod report;

use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use blockyard::limits::MIN_MEMORY_BYTES;
use blockyard::{Engine, Stats, StorageLevel};
use indicatif::ProgressBar;

use self::file::Trace;
use super::load::Options;
use super::place::Place;
use super::signals::Interruptible;
use crate::stdio::Blocking;
use crate::store::{StoreArgs, with_engine};
use crate::{progress, size};

/// Without a given size, the caches hold these fractions of the trace's keys.
const FRACTIONS: [u64; 4] = [20, 10, 4, 2];
/// A curve around a given size has these multiples of it.
const MULTIPLES: [f64; 5] = [0.25, 0.5, 1.0, 2.0, 4.0];
/// Unless it is given, memory is this fraction of the disk.
const MEMORY_FRACTION: u64 = 10;
const LEAST_QUOTA_BYTES: u64 = 1 << 20;
/// The quota of a cache that writes nothing.
const UNUSED_QUOTA_BYTES: u64 = 1 << 30;

pub struct Replays {
    name: String,
    trace: Trace,
    level: StorageLevel,
    runs: Vec<Run>,
}

/// One replay. A tier that is not used has 0 bytes.
struct Run {
    memory: u64,
    disk: u64,
    missed_bytes: u64,
    stats: Stats,
}

impl Replays {
    /// With `is_for_curve`, a size that is given is not the only one.
    pub fn run(
        path: &Path,
        options: Options,
        store: &StoreArgs,
        is_for_curve: bool,
    ) -> Result<Self> {
        let (level, default_size) = settings(options, store)?;
        let trace = match path == "-" {
            true => Trace::read(BufReader::new(Blocking(io::stdin())), default_size),
            false => File::open(path)
                .map_err(Into::into)
                .and_then(|file| Trace::read(BufReader::new(file), default_size)),
        };
        let trace = trace.with_context(|| format!("cannot read the trace {path:?}"))?;
        let capacities = capacities(&trace, level, store, is_for_curve);
        let progress = progress::steps("replay", (capacities.len() * trace.requests.len()) as u64);
        let (runtime, place, mut runs) =
            (Interruptible::new()?, Place(store.dirs_or_temp()), Vec::new());
        place.create_dirs()?;
        for (memory, disk) in capacities {
            let folders = place.fresh_folders(&PathBuf::new())?;
            let config = store.config().dirs(folders.iter().map(|folder| folder.path()));
            let quota = if level.uses_disk() { disk } else { UNUSED_QUOTA_BYTES };
            let config = config.memory(memory.max(MIN_MEMORY_BYTES)).cache(quota);
            let (missed_bytes, stats) = with_engine(config, |engine| {
                runtime.block_on(replay(engine.as_async(), &trace, level, &progress))
            })?;
            runs.push(Run { memory, disk, missed_bytes, stats });
        }
        Ok(Self { name: path.to_string_lossy().into_owned(), trace, level, runs })
    }
}

/// The level and the default size.
fn settings(options: Options, store: &StoreArgs) -> Result<(StorageLevel, u64)> {
    let is_memory_only = store.memory.is_some() && store.disk_quota.is_none();
    let mut level =
        if is_memory_only { StorageLevel::MemoryOnly } else { StorageLevel::MemoryAndDisk };
    let mut default_size = 4096;
    for (name, value) in options {
        match (&*name, &*value.unwrap_or_default().to_ascii_lowercase()) {
            ("level", "memory_only") => level = StorageLevel::MemoryOnly,
            ("level", "memory_and_disk") => level = StorageLevel::MemoryAndDisk,
            ("level", "disk_only") => level = StorageLevel::DiskOnly,
            ("level", _) => bail!("--level is memory_only, memory_and_disk or disk_only"),
            ("bs", size) => default_size = blockyard::parse_size(size).context("--bs")?,
            _ => bail!("--{name} is for jobs; a trace takes only --level and --bs"),
        }
    }
    ensure!(level.uses_disk() || store.disk_quota.is_none(), "memory_only has no --disk-quota");
    ensure!(default_size <= 256 << 20, "--bs is {}; the most is 256 MiB", size::show(default_size));
    Ok((level, default_size))
}

/// The memory and the disk of each replay.
fn capacities(
    trace: &Trace,
    level: StorageLevel,
    store: &StoreArgs,
    is_for_curve: bool,
) -> Vec<(u64, u64)> {
    let (given, least) = match level.uses_disk() {
        true => (store.disk_quota, LEAST_QUOTA_BYTES),
        false => (store.memory, MIN_MEMORY_BYTES),
    };
    let mut sizes = match given {
        Some(given) if is_for_curve => {
            MULTIPLES.map(|it| least.max((given as f64 * it) as u64)).into()
        }
        Some(given) => vec![given],
        None => FRACTIONS.map(|it| least.max(trace.footprint / it)).into(),
    };
    sizes.dedup();
    let tiers = |size: u64| match level {
        StorageLevel::MemoryOnly => (size, 0),
        StorageLevel::DiskOnly => (0, size),
        _ => (store.memory.unwrap_or(MIN_MEMORY_BYTES.max(size / MEMORY_FRACTION)), size),
    };
    sizes.into_iter().map(tiers).collect()
}

/// Asks for one block at a time, and gives the bytes that were loaded.
async fn replay(
    engine: &Engine,
    trace: &Trace,
    level: StorageLevel,
    progress: &ProgressBar,
) -> Result<(u64, Stats)> {
    let (contents, missed_bytes) = (trace.contents(), Arc::new(AtomicU64::new(0)));
    for requests in trace.requests.chunks(1024) {
        for &(key, size) in requests {
            let (block, missed_bytes) = (contents.slice(..size as usize), missed_bytes.clone());
            let load = async move || {
                missed_bytes.fetch_add(size.into(), Relaxed);
                anyhow::Ok(block)
            };
            engine.get_or_compute(itoa::Buffer::new().format(key), level, load).await?;
        }
        progress.inc(requests.len() as u64);
        // A run of hits never waits, and a signal must still be noticed.
        tokio::task::yield_now().await;
    }
    engine.flush().await?;
    Ok((missed_bytes.load(Relaxed), engine.stats().await?))
}
