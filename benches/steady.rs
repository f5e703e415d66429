//! A store that has been full for long, and one with many shards.
//!
//! Callers are tasks on an ordinary multi-thread tokio runtime. `BENCH_DIR` picks the filesystem.

#[allow(dead_code, reason = "nothing here has a peer")]
mod support;

use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fs};

use blockyard::{Bytes, Config, Engine, ErrorKind, StorageLevel, SyncMode};
use fastrand::Rng;
use tempfile::TempDir;
use tokio::task::JoinSet;

const MIB: u64 = 1 << 20;
const CALLERS: usize = 64;
const SMALL_QUOTA: u64 = 256 * MIB;
const QUOTA: u64 = 1024 * MIB;
const BUDGET: u64 = 256 * MIB;
/// How often the data is overwritten before anything is measured.
const WARM_UP_LAPS: usize = 3;
/// A process that has this variable measures the footprint of that many shards.
const SHARDS_VARIABLE: &str = "STEADY_SHARDS";

static NOISE: LazyLock<Vec<u8>> =
    LazyLock::new(|| Vec::from_iter((0..4 * MIB).map(|_| fastrand::u8(..))));

/// Gives a number below its second argument.
type Choice = fn(&mut Rng, usize) -> usize;

#[tokio::main]
async fn main() {
    if let Ok(shards) = env::var(SHARDS_VARIABLE) {
        return footprint(shards.parse().unwrap()).await;
    }
    for size in [2048, 2049, 4096, 4097, 5000, 8193, 65_537, (1 << 20) + 1] {
        fill(size).await;
    }
    for size in [100, 2048, 4097] {
        cache(size).await;
    }
    let uniform: Choice = |random, count| random.usize(..count);
    let skewed: Choice = |random, count| match random.u8(..10) {
        0 => random.usize(count / 10..count),
        _ => random.usize(..count / 10),
    };
    overwrite("overwrite, 256 B to 16 KiB", 256, uniform, CALLERS).await;
    overwrite("overwrite, 16 KiB", 16 << 10, uniform, CALLERS).await;
    overwrite("overwrite, 16 KiB, skewed", 16 << 10, skewed, CALLERS).await;
    overwrite("overwrite, 16 KiB, one caller", 16 << 10, uniform, 1).await;
    for shards in ["2", "64"].into_iter().filter(|_| support::is_chosen("shards")) {
        let mut child = Command::new(env::current_exe().unwrap());
        assert!(child.env(SHARDS_VARIABLE, shards).status().unwrap().success());
    }
}

async fn fill(size: usize) {
    let row = format!("fill, {size} B");
    if !support::is_chosen(&row) {
        return;
    }
    let (engine, _dir) = open(lazy().disk_quota(SMALL_QUOTA)).await;
    let mut count = 0;
    let refusal = loop {
        match engine.put(id(count), value(size), StorageLevel::DiskOnly).await {
            Ok(()) => count += 1,
            Err(error) => break error,
        }
    };
    assert_eq!(refusal.kind(), ErrorKind::DiskFull);
    println!("{row:<32} {:.1}% of the quota", (100 * count * size) as f64 / SMALL_QUOTA as f64);
}

async fn cache(size: usize) {
    let (row, quota) = (format!("cache, {size} B"), SMALL_QUOTA / 2);
    if !support::is_chosen(&row) {
        return;
    }
    let (engine, _dir) = open(Config::new().shards(2).cache(quota)).await;
    let lap = quota as usize / size;
    let blocks = |numbers: std::ops::Range<usize>| numbers.map(|it| (it, size)).collect();
    put_all(&engine, blocks(0..2 * lap), StorageLevel::DiskOnly, CALLERS).await;
    let phase = put_all(&engine, blocks(2 * lap..3 * lap), StorageLevel::DiskOnly, CALLERS).await;
    let held = engine.stats().await.unwrap().blocks() * size as u64;
    println!("{row:<32} {:.1}% of the quota, {phase}", (100 * held) as f64 / quota as f64);
}

/// Keeps blocks from `least` bytes to 16 KiB in four fifths of a quota.
async fn overwrite(row: &str, least: usize, choose: Choice, callers: usize) {
    if !support::is_chosen(row) {
        return;
    }
    let ((engine, _dir), sizes) = (open(lazy().disk_quota(QUOTA)).await, least..=16 << 10);
    let (count, mut random) =
        (QUOTA as usize * 8 / 10 / least.midpoint(*sizes.end()), Rng::with_seed(1));
    let mut blocks = Vec::from_iter((0..count).map(|it| (it, random.usize(sizes.clone()))));
    random.shuffle(&mut blocks);
    let first = put_all(&engine, blocks, StorageLevel::DiskOnly, callers).await;
    let mut laps = |laps: usize| {
        let block = |_| (choose(&mut random, count), random.usize(sizes.clone()));
        put_all(&engine, (0..laps * count).map(block).collect(), StorageLevel::DiskOnly, callers)
    };
    laps(WARM_UP_LAPS).await;
    let steady = laps(2).await;
    let ratio = steady.tail.div_duration_f64(first.tail);
    println!("{row:<32} {steady}, {ratio:.1} times that of the fill\n{:>32} {first}", "the fill:");
}

async fn footprint(shards: usize) {
    let beyond_budget =
        |before| (resident_bytes() - before) as f64 / MIB as f64 - (BUDGET / MIB) as f64;
    let count_in = |folder| fs::read_dir(folder).unwrap().count();
    let blocks = |count, size| Vec::from_iter((0..count).map(|number| (number, size)));
    let before = (value(1), resident_bytes()).1;
    let (engine, _dir) = open(lazy().shards(shards).memory(BUDGET)).await;
    let (count, mut busy) = (1 << 15, 0.0_f64);
    for _ in 0..2 {
        put_all(&engine, blocks(count, 64 << 10), StorageLevel::MemoryAndDisk, CALLERS).await;
        busy = busy.max(beyond_budget(before));
        let read = |first, engine: Engine| async move {
            for number in (first..count).step_by(CALLERS) {
                engine.get(id(number)).await.unwrap().expect("it was put");
            }
        };
        JoinSet::from_iter((0..CALLERS).map(|it| read(it, engine.clone()))).join_all().await;
        busy = busy.max(beyond_budget(before));
    }
    let (threads, descriptors) = (count_in("/proc/self/task"), count_in("/proc/self/fd"));
    tokio::time::sleep(Duration::from_secs(7)).await;
    println!(
        "{:<32} {busy:.0} MiB beyond the budget, {:.0} when idle, {threads} threads, {descriptors} descriptors",
        format!("{shards} shards"),
        beyond_budget(before),
    );
    drop(engine);

    let (engine, _dir) = open(Config::new().shards(shards).persistent(SyncMode::Always)).await;
    let phase = put_all(&engine, blocks(2 * count, 4096), StorageLevel::DiskOnly, CALLERS).await;
    let syncs: u64 = engine.stats().await.unwrap().dirs.iter().map(|it| it.usage.syncs).sum();
    let (row, per_put) = (format!("{shards} shards, durable"), syncs as f64 / (2 * count) as f64);
    println!(
        "{row:<32} {phase}, {per_put:.2} syncs a put, {} threads",
        count_in("/proc/self/task")
    );
}

/// What some puts cost.
struct Phase {
    mebibytes_per_second: f64,
    /// The device's bytes for each byte put.
    amplification: f64,
    /// The 99.9th percentile of their latency.
    tail: Duration,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { mebibytes_per_second: rate, amplification, tail } = self;
        write!(out, "{rate:.0} MiB/s, {amplification:.2} device bytes a byte, p99.9 {tail:.1?}")
    }
}

/// Puts a block of each number and size, and then flushes.
async fn put_all(
    engine: &Engine,
    blocks: Vec<(usize, usize)>,
    level: StorageLevel,
    callers: usize,
) -> Phase {
    let bytes = blocks.iter().map(|(_, size)| size).sum::<usize>() as f64;
    let (written, began) = (figure("/proc/self/io", "write_bytes:"), Instant::now());
    let call = |first| {
        let (engine, share) = (engine.clone(), blocks[first..].iter().step_by(callers));
        let share = Vec::from_iter(share.copied());
        async move {
            let mut latencies = Vec::with_capacity(share.len());
            for (number, size) in share {
                let began = Instant::now();
                engine.put(id(number), value(size), level).await.unwrap();
                latencies.push(began.elapsed());
            }
            latencies
        }
    };
    let latencies = JoinSet::from_iter((0..callers).map(call)).join_all().await;
    engine.flush().await.unwrap();
    let (seconds, mut latencies) = (began.elapsed().as_secs_f64(), latencies.concat());
    Phase {
        mebibytes_per_second: bytes / MIB as f64 / seconds,
        amplification: (figure("/proc/self/io", "write_bytes:") - written) as f64 / bytes,
        tail: *latencies.select_nth_unstable(blocks.len() * 999 / 1000).1,
    }
}

fn lazy() -> Config {
    Config::new().shards(2).persistent(SyncMode::OnFlush)
}

async fn open(config: Config) -> (Engine, TempDir) {
    let parent = env::var("BENCH_DIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").to_owned());
    let dir = tempfile::tempdir_in(parent).expect("BENCH_DIR is a writable directory");
    (Engine::open(config.dir(dir.path())).await.unwrap(), dir)
}

fn id(number: usize) -> String {
    format!("key-{number}")
}

fn value(size: usize) -> Bytes {
    Bytes::from_static(&NOISE[fastrand::usize(..NOISE.len() - size)..][..size])
}

fn resident_bytes() -> u64 {
    figure("/proc/self/status", "VmRSS:") << 10
}

/// The number that follows `name` in a file of the kernel's.
fn figure(path: &str, name: &str) -> u64 {
    let text = fs::read_to_string(path).unwrap();
    text.split_whitespace().skip_while(|word| *word != name).nth(1).unwrap().parse().unwrap()
}
