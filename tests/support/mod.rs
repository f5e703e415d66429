//! What the test binaries share: a temporary directory with a watchdog, payloads and assertions.

#![allow(dead_code, reason = "each test binary uses a part of this")]

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, io, process, thread};

use blockyard::blocking::Engine;
use blockyard::stats::ShardStats;
use blockyard::{Bytes, Config, Error, ErrorKind, IoMode, StorageLevel, SyncMode};
use tempfile::TempDir;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// `Auto` takes io_uring wherever the host allows it.
pub const BACK_ENDS: [IoMode; 2] = [IoMode::Auto, IoMode::Blocking];

pub const LEVELS: [StorageLevel; 3] =
    [StorageLevel::MemoryOnly, StorageLevel::MemoryAndDisk, StorageLevel::DiskOnly];

/// Far longer than any test takes on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(120);

/// Ends the process if it is not dropped in time, because a thread that hangs cannot be failed.
pub struct Watchdog(mpsc::Sender<()>);

impl Watchdog {
    pub fn start() -> Self {
        let test = test_name();
        let (alive, dropped) = mpsc::channel();
        thread::spawn(move || {
            if dropped.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                // The harness would capture `eprintln!`, and never show it.
                let _ = writeln!(io::stderr(), "{test} has hung for {PATIENCE:?}");
                process::exit(101);
            }
        });
        Self(alive)
    }
}

/// The harness names each test's thread after it.
pub fn test_name() -> String {
    thread::current().name().unwrap_or("a test").to_owned()
}

/// The number in an environment variable that makes a test run longer.
pub fn setting(name: &str, default: usize) -> usize {
    let Ok(text) = std::env::var(name) else { return default };
    text.trim().parse().unwrap_or_else(|_| panic!("{name} is {text:?}, not a whole number"))
}

/// One test's directory and watchdog.
pub struct Sandbox {
    dir: TempDir,
    _watchdog: Watchdog,
}

impl Sandbox {
    /// It lies under `target`, because `/tmp` is often a tmpfs, which has no direct I/O.
    pub fn new() -> Self {
        let parent = Path::new(env!("CARGO_TARGET_TMPDIR"));
        fs::create_dir_all(parent).unwrap();
        let dir = TempDir::new_in(parent.canonicalize().unwrap()).unwrap();
        Self { dir, _watchdog: Watchdog::start() }
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }

    pub fn scratch(&self) -> Config {
        small().dir(self.path())
    }

    pub fn persistent(&self) -> Config {
        self.scratch().persistent(SyncMode::Always)
    }
}

/// Two shards and 8 MiB on every host, and no directory yet.
pub fn small() -> Config {
    Config::new().scratch().shards(2).memory(8 << 20).segment_size(4 << 20)
}

#[track_caller]
pub fn open(config: Config) -> Engine {
    Engine::open(config).unwrap()
}

/// Bytes that differ with the seed and never repeat, so that a misplaced piece shows.
pub fn payload(seed: usize, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes.into()
}

/// Distinct ids that `shard` owns.
pub fn ids_on(engine: &Engine, shard: usize) -> impl Iterator<Item = String> {
    (0..).map(|n| format!("owned-{n}")).filter(move |id| engine.as_async().shard_of(id) == shard)
}

/// The sum of one counter over the shards.
pub fn total(engine: &Engine, counter: impl Fn(&ShardStats) -> u64) -> u64 {
    engine.stats().unwrap().shards.iter().map(counter).sum()
}

/// Waits for work that the engine does unasked. The watchdog ends a wait that is in vain.
pub fn wait_until(mut is_done: impl FnMut() -> bool) {
    while !is_done() {
        thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn assert_holds(engine: &Engine, id: &str, expected: &[u8]) {
    let Some(block) = engine.get(id).unwrap() else { panic!("{id:?} is absent") };
    assert!(block == *expected, "{id:?} gave {block:?}, not the {} bytes put", expected.len());
}

/// Checks an error's kind, and that its message holds each of `phrases`.
#[track_caller]
pub fn assert_fails<T: Debug>(
    result: blockyard::Result<T>,
    kind: ErrorKind,
    phrases: &[&str],
) -> Error {
    let error = result.expect_err(&format!("expected {kind:?} with {phrases:?}"));
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "{phrase:?} is not in: {error}");
    }
    error
}

/// Every file and directory under `dir`, sorted. What vanishes meanwhile is left out.
pub fn tree(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths: Vec<_> =
        entries.flat_map(|path| tree(&path).into_iter().chain([path])).collect();
    paths.sort();
    paths
}

pub fn files_ending(dir: &Path, extension: &str) -> Vec<PathBuf> {
    tree(dir)
        .into_iter()
        .filter(|path| path.extension().is_some_and(|it| it == extension))
        .collect()
}

/// The space that the filesystem has given to the files under `dir`.
pub fn allocated_bytes(dir: &Path) -> usize {
    let files = tree(dir).into_iter().flat_map(fs::metadata).filter(fs::Metadata::is_file);
    files.map(|file| file.blocks() as usize * 512).sum()
}

/// Every path under `dir` with its contents' checksum, to show that nothing changed.
pub fn snapshot(dir: &Path) -> BTreeMap<PathBuf, Option<u32>> {
    let checksum = |path: &Path| fs::read(path).ok().map(|bytes| crc32c(&bytes));
    tree(dir).into_iter().map(|path| (path.clone(), checksum(&path))).collect()
}

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, bytes) as u32
}

pub fn block_id(number: usize) -> String {
    format!("block-{number}")
}

/// Stores `payload(n, size)` as `block_id(n)` for each number, as fast as the engine admits them.
#[track_caller]
pub fn put_blocks(engine: &Engine, numbers: Range<usize>, size: usize, level: StorageLevel) {
    let blocks = numbers.map(|number| (block_id(number), payload(number, size)));
    engine.put_many(blocks, level).into_iter().for_each(Result::unwrap);
}

/// Reads back what [`put_blocks`] stored.
#[track_caller]
pub fn assert_blocks(engine: &Engine, numbers: impl IntoIterator<Item = usize>, size: usize) {
    for batch in Vec::from_iter(numbers).chunks(512) {
        for (&number, block) in
            batch.iter().zip(engine.get_many(batch.iter().copied().map(block_id)))
        {
            let is_intact = block.unwrap().is_some_and(|block| block == payload(number, size)[..]);
            assert!(is_intact, "block {number} is absent or has other bytes");
        }
    }
}

pub fn remove_all(engine: &Engine) {
    for id in engine.list("").unwrap() {
        engine.remove(id).unwrap();
    }
}

/// Holds a shard's thread still until the returned sender is dropped.
pub fn freeze(engine: &Engine, shard: usize) -> mpsc::Sender<()> {
    let ((thaw, thawed), (has_frozen, frozen)) = (mpsc::channel(), mpsc::channel());
    let hold = move || async move {
        has_frozen.send(()).unwrap();
        thawed.recv().unwrap_err();
    };
    futures_lite::future::block_on(engine.as_async().spawn_on(shard, hold)).unwrap();
    frozen.recv().unwrap();
    thaw
}

pub fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for path in tree(from) {
        let copy = to.join(path.strip_prefix(from).unwrap());
        match path.is_dir() {
            true => fs::create_dir(copy).unwrap(),
            false => drop(fs::copy(path, copy).unwrap()),
        }
    }
}

/// A value of up to 128 KiB, mostly far less, from which [`number_of`] recovers `number`.
pub fn numbered(number: usize) -> Bytes {
    let mut rng = fastrand::Rng::with_seed(number as u64);
    let filler = payload(number, rng.usize(..128 * KIB) >> rng.u8(..16));
    [&number.to_le_bytes()[..], &filler].concat().into()
}

/// Panics unless `block` is the whole of one [`numbered`] value.
#[track_caller]
pub fn number_of(block: &blockyard::Block) -> usize {
    let bytes = block.to_vec();
    let number = usize::from_le_bytes(*bytes.first_chunk().unwrap());
    assert!(bytes == numbered(number), "{block:?} is not the whole of value {number}");
    number
}

/// One of this process's memory figures, such as `VmRSS`, in bytes.
pub fn memory_figure(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * KIB
}
