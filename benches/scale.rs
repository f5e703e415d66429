//! Whether costs stay level as a persistent store grows: 1 and 10 million small blocks on disk.
//!
//! Other counts can be given as arguments, in millions. Ten million take 3 GB under `target`.

use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use blockyard::blocking::Engine;
use blockyard::{Bytes, Config, Result, StorageLevel, SyncMode};

const BLOCK: [u8; 100] = [7; 100];
const MILLION: usize = 1_000_000;
const BATCH: usize = 1000;
const GETS: usize = 200_000;
const PAGE: usize = 10;
const REOPENS: usize = 3;

/// Set in the process that measures a reopen, where the heap has no earlier garbage to reuse.
const REOPEN_VARIABLE: &str = "BLOCKYARD_BENCH_REOPEN";

fn main() -> Result<()> {
    if let Some(dir) = env::var_os(REOPEN_VARIABLE) {
        return reopen(dir.as_ref());
    }
    let mut stages = Vec::from_iter(env::args().filter_map(|it| it.parse::<usize>().ok()));
    stages.extend(if stages.is_empty() { &[1, 10][..] } else { &[] });
    stages.retain(|&millions| millions > 0);
    stages.sort_unstable();
    stages.dedup();

    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("target is writable");
    let mut stored = 0;
    for blocks in stages.into_iter().map(|millions| millions * MILLION) {
        let engine = open(dir.path())?;
        put(&engine, stored..blocks - MILLION)?;
        let put = nanos_each(MILLION, || put(&engine, blocks - MILLION..blocks))?;
        let get = nanos_each(GETS, || get(&engine, blocks))?;
        let miss = nanos_each(MILLION, || miss(&engine, blocks..blocks + MILLION))?;
        let first_page = nanos_each(1, || list_pages(&engine, blocks, 1))? / 1e6;
        let page = nanos_each(BATCH, || list_pages(&engine, blocks, BATCH))? / 1e3;
        engine.stop()?;
        stored = blocks;
        println!("{blocks} blocks: put {put:.0} ns, random get {get:.0} ns, miss {miss:.0} ns");
        println!("  a page of {PAGE}: {first_page:.0} ms at first, and then {page:.0} µs");
        for _ in 0..REOPENS {
            let program = env::current_exe().expect("it is running");
            let status = Command::new(program).env(REOPEN_VARIABLE, dir.path()).status();
            assert!(status.is_ok_and(|status| status.success()));
        }
    }
    Ok(())
}

fn open(dir: &Path) -> Result<Engine> {
    Engine::open(Config::new().dir(dir).shards(2).memory(64 << 20).persistent(SyncMode::OnFlush))
}

fn id(number: usize) -> String {
    format!("shuffle_3_{}_{}", 100_000 + number / 2000, number % 2000)
}

fn put(engine: &Engine, numbers: Range<usize>) -> Result<()> {
    let blocks = numbers.map(|number| (id(number), Bytes::from_static(&BLOCK)));
    let mut blocks = blocks.peekable();
    while blocks.peek().is_some() {
        let results = engine.put_many(blocks.by_ref().take(BATCH), StorageLevel::DiskOnly);
        results.into_iter().collect::<Result<()>>()?;
    }
    engine.flush()
}

fn get(engine: &Engine, blocks: usize) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..GETS / BATCH {
        for block in engine.get_many((0..BATCH).map(|_| id(random.usize(..blocks)))) {
            assert!(block?.is_some_and(|block| block == BLOCK[..]));
        }
    }
    Ok(())
}

/// The cost of the index without that of the device.
fn miss(engine: &Engine, absent: Range<usize>) -> Result<()> {
    for first in absent.step_by(BATCH) {
        for block in engine.get_many((first..first + BATCH).map(id)) {
            assert!(block?.is_none());
        }
    }
    Ok(())
}

fn list_pages(engine: &Engine, blocks: usize, pages: usize) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..pages {
        let page = engine.list_from("", &id(random.usize(..blocks / 2))).take(PAGE);
        assert_eq!(page.collect::<Result<Vec<_>>>()?.len(), PAGE);
    }
    Ok(())
}

fn nanos_each(count: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_nanos() as f64 / count as f64)
}

fn reopen(dir: &Path) -> Result<()> {
    let read = || figure(&proc_file("io"), "read_bytes:");
    let (before, start) = ((resident().0, read()), Instant::now());
    let engine = open(dir)?;
    let seconds = start.elapsed().as_secs_f64();
    let ((heap, buffers), read) = (resident(), read() - before.1);
    let stats = engine.stats()?;
    let (blocks, on_disk) = (stats.blocks() as f64, stats.dirs[0].usage.allocated_bytes as f64);
    println!(
        "  reopen {:.2} million blocks/s; {:.0} MiB of I/O buffers; \
         per block {:.1} B of heap, {:.1} B read of {:.1} B on disk",
        blocks / seconds / 1e6,
        buffers / f64::from(1 << 20),
        (heap - before.0) / blocks,
        read / blocks,
        on_disk / blocks,
    );
    engine.stop()
}

/// The resident anonymous bytes outside the engine's arenas, and in them. Only the arenas are marked
/// as not copied by a fork.
fn resident() -> (f64, f64) {
    let (mut heap, mut arenas, mut mapping) = (0.0, 0.0, 0.0);
    for line in proc_file("smaps").lines() {
        match line.split_once(':') {
            Some(("Anonymous", _)) => mapping = figure(line, "Anonymous:") * 1024.0,
            Some(("VmFlags", flags)) if flags.contains(" dc") => arenas += mapping,
            Some(("VmFlags", _)) => heap += mapping,
            _ => {}
        }
    }
    (heap, arenas)
}

fn proc_file(name: &str) -> String {
    fs::read_to_string(Path::new("/proc/self").join(name)).unwrap_or_default()
}

fn figure(text: &str, name: &str) -> f64 {
    let line = text.lines().find_map(|line| line.strip_prefix(name));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(f64::NAN)
}
