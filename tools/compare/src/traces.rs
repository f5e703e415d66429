//! Hit ratios and device writes on traces of reads, beside foyer and moka.

#[path = "../../cli/src/bench/trace/file.rs"]
mod file;

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use blockyard::{Config, Engine, StorageLevel};
use bytes::Bytes;
use foyer::{
    BlockEngineConfig, CacheBuilder, DeviceBuilder, FsDeviceBuilder, HybridCacheBuilder,
    RecoverMode, S3FifoConfig,
};

use self::file::Trace;
use crate::host;
use crate::plan::{CORES, KIB, MIB};

/// foyer pads each entry to whole pages. With its header, one of this size wastes almost none.
const DEFAULT_BLOCK_BYTES: u64 = 8000;
/// The caches hold these fractions of a trace's keys.
const FRACTIONS: [u64; 2] = [10, 4];
/// With a disk, memory is this fraction of it.
const MEMORY_FRACTION: u64 = 10;
/// foyer drops the writes that outrun its buffer, so it is waited for after this many bytes.
const FOYER_BATCH_BYTES: usize = 256 * KIB;

/// Prints a table with a line for each trace and capacity.
pub fn compare(paths: &[PathBuf], dir: &Path) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    println!(
        "| Trace | Keys held | Memory: blockyard | foyer | moka | With disk: blockyard | foyer \
         | Written per byte missed: blockyard | foyer | Bytes written, against foyer |\n{}|",
        "|---".repeat(10)
    );
    for path in paths {
        let read = || Trace::read(BufReader::new(File::open(path)?), DEFAULT_BLOCK_BYTES);
        let trace = read().with_context(|| format!("cannot read the trace {path:?}"))?;
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let name = name.replace(|c: char| !c.is_alphanumeric(), "-");
        for fraction in FRACTIONS {
            let row = runtime.block_on(row(&trace, trace.footprint / fraction, dir))?;
            println!("| {name} | 1/{fraction} | {row} |");
        }
    }
    Ok(())
}

async fn row(trace: &Trace, capacity: u64, dir: &Path) -> Result<String> {
    let (memory, folder) = (capacity / MEMORY_FRACTION, || tempfile::tempdir_in(dir));
    let in_memory = [
        blockyard(trace, capacity, None, folder()?.path()).await?,
        foyer_in_memory(trace, capacity).await?,
        moka(trace, capacity).await?,
    ];
    let ours = blockyard(trace, memory, Some(capacity), folder()?.path()).await?;
    let theirs = foyer_on_disk(trace, memory, capacity, folder()?.path()).await?;
    let hits = in_memory.iter().chain([&ours, &theirs]).map(|it| format!("{:.3}", it.hit_ratio));
    let writes =
        [ours.written / ours.missed, theirs.written / theirs.missed, ours.written / theirs.written];
    Ok(Vec::from_iter(hits.chain(writes.map(|it| format!("{it:.2}")))).join(" | "))
}

struct Outcome {
    hit_ratio: f64,
    /// In bytes.
    missed: f64,
    written: f64,
}

/// `ask` stores the value if the cache lacks the key, and says whether it had it.
async fn replay(
    trace: &Trace,
    mut ask: impl AsyncFnMut(u32, Bytes) -> Result<bool>,
    drain: impl Future<Output = Result<()>>,
) -> Result<Outcome> {
    let (contents, before) = (trace.contents(), host::device_bytes_written()?);
    let (mut hits, mut missed) = (0, trace.bytes());
    for &(key, size) in &trace.requests {
        if ask(key, contents.slice(..size as usize)).await? {
            (hits, missed) = (hits + 1, missed - u64::from(size));
        }
    }
    drain.await?;
    let written = (host::device_bytes_written()? - before) as f64;
    Ok(Outcome {
        hit_ratio: f64::from(hits) / trace.requests.len() as f64,
        missed: missed as f64,
        written,
    })
}

async fn blockyard(trace: &Trace, memory: u64, disk: Option<u64>, dir: &Path) -> Result<Outcome> {
    let engine =
        Engine::open(Config::new().dir(dir).memory(memory).cache(disk.unwrap_or(1 << 30))).await?;
    let level = disk.map_or(StorageLevel::MemoryOnly, |_| StorageLevel::MemoryAndDisk);
    let ask = async |key: u32, value: Bytes| {
        let (report_miss, missed) = std::sync::mpsc::channel();
        let load = async move || report_miss.send(()).map(|()| value);
        engine.get_or_compute(key.to_string(), level, load).await?;
        Ok(missed.try_recv().is_err())
    };
    let outcome = replay(trace, ask, async { Ok(engine.flush().await?) }).await;
    engine.stop().await?;
    outcome
}

/// With its default policy, TinyLFU.
async fn moka(trace: &Trace, capacity: u64) -> Result<Outcome> {
    let builder = moka::sync::Cache::builder().max_capacity(capacity);
    let cache = builder.weigher(|_, value: &Bytes| value.len() as u32).build();
    let ask = async |key: u32, value| {
        let is_hit = !cache.entry(key).or_insert(value).is_fresh();
        // It would otherwise stay above its capacity until its next housekeeping.
        cache.run_pending_tasks();
        Ok(is_hit)
    };
    replay(trace, ask, async { Ok(()) }).await
}

async fn foyer_in_memory(trace: &Trace, capacity: u64) -> Result<Outcome> {
    let cache: foyer::Cache<_, _> = CacheBuilder::new(capacity as usize)
        .with_shards(1)
        .with_eviction_config(S3FifoConfig::default())
        .with_weighter(|_, value: &Bytes| value.len())
        .build();
    let ask =
        async |key: u32, value| Ok(cache.get(&key).ok_or_else(|| cache.insert(key, value)).is_ok());
    replay(trace, ask, async { Ok(()) }).await
}

async fn foyer_on_disk(trace: &Trace, memory: u64, disk: u64, dir: &Path) -> Result<Outcome> {
    let device =
        FsDeviceBuilder::new(dir).with_capacity(disk as usize).with_direct(true).build()?;
    // It evicts whole blocks and refuses an entry that is larger, and its default is 16 MiB.
    let least = (2 * trace.contents().len()).max(128 * KIB);
    let block_size = (disk as usize / 64).min(16 * MIB).max(least).next_multiple_of(4 * KIB);
    let cache = HybridCacheBuilder::new()
        .with_flush_on_close(false)
        .memory(memory as usize)
        .with_shards(CORES)
        .with_eviction_config(S3FifoConfig::default())
        .with_weighter(|_, value: &Bytes| value.len())
        .storage()
        .with_engine_config(BlockEngineConfig::new(device).with_block_size(block_size))
        .with_recover_mode(RecoverMode::None)
        .build()
        .await?;
    let mut unwritten = 0;
    let ask = async |key: u32, value: Bytes| {
        let is_hit = cache.get(&key).await?.is_some();
        if !is_hit {
            unwritten += value.len();
            cache.insert(key, value);
        }
        if unwritten >= FOYER_BATCH_BYTES {
            cache.storage().wait().await;
            unwritten = 0;
        }
        Ok(is_hit)
    };
    let drain = async {
        cache.storage().wait().await;
        Ok(())
    };
    let outcome = replay(trace, ask, drain).await;
    cache.close().await?;
    outcome
}
