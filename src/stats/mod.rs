//! What an engine reports about itself. Counters start at zero when it opens.

mod latency;
mod streams;

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};

pub use self::latency::Latency;
pub(crate) use self::streams::StreamStatsSource;
pub use self::streams::{InputStats, StreamStats, WaitReason};

/// A snapshot of an engine, from [`Engine::stats`](crate::Engine::stats).
///
/// ```
/// # use blockyard::{Config, Engine, StorageLevel};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// engine.put("a", "bytes", StorageLevel::MemoryOnly).await?;
/// engine.get("a").await?;
/// let stats = engine.stats().await?;
/// assert_eq!((stats.blocks(), stats.memory_hits), (1, 1));
/// println!("{}: {} of {} bytes in use", stats.io, stats.memory_used, stats.memory_budget);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// The I/O path taken. It is [`IoPath::Uring`] only if every shard has a ring.
    pub io: IoPath,
    /// Why io_uring could not be used, and what would allow it.
    pub io_fallback: Option<String>,
    /// The memory budget, in bytes.
    pub memory_budget: u64,
    /// How much of the budget is in use, bytes lent to readers included.
    pub memory_used: u64,
    /// What open [writers](crate::BlockWriter) have buffered, beside the budget.
    #[serde(default)]
    pub writer_bytes: u64,
    /// Reads answered from memory.
    pub memory_hits: u64,
    /// The disk quota, in bytes.
    pub disk_quota: Option<u64>,
    /// What the store's files take, which is what counts against the quota.
    pub disk_used: u64,
    /// Each shard, in order.
    pub shards: Vec<ShardStats>,
    /// Each directory, in the store's own order.
    pub dirs: Vec<DirStats>,
    /// What recovery found when the store was opened. Empty after a clean stop.
    pub findings: Vec<Finding>,
    /// The [streams](crate::stream), while a tracker runs.
    #[serde(default)]
    pub streams: Option<StreamStats>,
}

impl Stats {
    /// The number of blocks in the store.
    pub fn blocks(&self) -> u64 {
        self.shards.iter().map(|shard| shard.blocks).sum()
    }

    /// The share of reads that found their block, in memory or on disk. `None` before the first read.
    pub fn hit_ratio(&self) -> Option<f64> {
        let hits: u64 = self.shards.iter().map(|shard| shard.memory_hits + shard.disk_hits).sum();
        let reads = hits + self.shards.iter().map(|shard| shard.misses).sum::<u64>();
        (reads > 0).then(|| hits as f64 / reads as f64)
    }
}

/// How a shard reaches its files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[serde(rename_all = "snake_case")]
pub enum IoPath {
    /// Through its own io_uring.
    Uring,
    /// Through ordinary system calls on a pool of threads, and Linux AIO for reads.
    Blocking,
}

impl fmt::Display for IoPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Uring => "io_uring",
            Self::Blocking => "blocking",
        })
    }
}

/// One shard's contents and work.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
#[serde(default)]
pub struct ShardStats {
    /// The CPU that its thread is pinned to.
    pub cpu: Option<usize>,
    /// Its blocks. One that is both in memory and on disk counts once.
    pub blocks: u64,
    /// Its blocks in memory.
    pub memory_blocks: u64,
    /// The total size of its blocks in memory.
    pub memory_bytes: u64,
    /// The part of `memory_bytes` that is on the heap. The rest is in its arena.
    pub on_heap_bytes: u64,
    /// Its blocks on disk.
    pub disk_blocks: u64,
    /// The total size of its blocks on disk.
    pub disk_bytes: u64,
    /// Blocks stored.
    pub puts: u64,
    /// Blocks removed.
    pub removes: u64,
    /// Reads answered from memory.
    pub memory_hits: u64,
    /// Reads answered from disk.
    pub disk_hits: u64,
    /// Reads of blocks that do not exist.
    pub misses: u64,
    /// Blocks that left memory to make room.
    pub memory_evictions: u64,
    /// Blocks that a [cache](crate::Config::cache) dropped to make room on disk.
    pub disk_evictions: u64,
    /// Expired blocks that have been reclaimed. Until then they count among its blocks.
    pub expirations: u64,
    /// Blocks written to disk in order to be evicted.
    pub spills: u64,
    /// Blocks that a read brought back into memory.
    pub promotions: u64,
    /// Segments whose space was reclaimed.
    pub compactions: u64,
    /// Requests that failed, other than for a bad range or size.
    pub errors: u64,
    /// Requests that it has taken up and not finished.
    pub queue_depth: u64,
    /// Requests whose callers wait for room in its queue.
    pub waiting: u64,
    /// Reads from its disk, and any others that reached it. Memory hits and misses seldom do.
    pub get_latency: Latency,
    /// Puts and commits, from when it took them up.
    pub put_latency: Latency,
    /// Removes, from when it took them up.
    pub remove_latency: Latency,
    /// Its use of each directory, in the order of [`Stats::dirs`].
    pub dirs: Vec<DiskUsage>,
}

/// One local directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DirStats {
    /// The folder, inside the configured directory, that holds the store's files.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// Whether its files are read and written with `O_DIRECT`.
    pub direct_io: bool,
    /// Its use by all shards together.
    pub usage: DiskUsage,
    /// Space set aside so that removes and compaction work on a full disk. It is not in `usage`.
    pub reserve_bytes: u64,
    /// The failure that took it out of use. New blocks go to the other directories.
    pub failure: Option<String>,
    /// Reads of the blocks there, with their checksums.
    pub read_latency: Latency,
    /// Syncs of its files and folders.
    pub sync_latency: Latency,
}

/// Space taken and I/O done in one directory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[serde(default)]
pub struct DiskUsage {
    /// Bytes that current blocks take, with their headers, checksums and padding.
    pub live_bytes: u64,
    /// Bytes that the files take, with garbage and preallocated room.
    pub allocated_bytes: u64,
    /// Bytes read from the files.
    pub read_bytes: u64,
    /// Bytes written to the files.
    pub written_bytes: u64,
    /// Group commits: syncs of segments.
    pub syncs: u64,
    /// Blocks that a cache evicted.
    pub evictions: u64,
    /// Segments whose space was reclaimed.
    pub compactions: u64,
    /// Bytes of current blocks that were moved out of those segments.
    pub moved_bytes: u64,
    /// Failed requests and background work whose error names a file there.
    pub errors: u64,
}

impl DiskUsage {
    #[inline]
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            live_bytes: self.live_bytes + other.live_bytes,
            allocated_bytes: self.allocated_bytes + other.allocated_bytes,
            read_bytes: self.read_bytes + other.read_bytes,
            written_bytes: self.written_bytes + other.written_bytes,
            syncs: self.syncs + other.syncs,
            evictions: self.evictions + other.evictions,
            compactions: self.compactions + other.compactions,
            moved_bytes: self.moved_bytes + other.moved_bytes,
            errors: self.errors + other.errors,
        }
    }
}

/// Something wrong with a store's files, other than a block's own bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// What it cost.
    pub kind: FindingKind,
    /// The file.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// What was found, and where in the file.
    pub detail: String,
}

/// What a [`Finding`] cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    /// Writes from just before a crash were incomplete, and were dropped.
    TornTail,
    /// One copy of some bookkeeping is damaged. Another is intact, so nothing was lost.
    DamagedCopy,
    /// Every copy of some records' headers is damaged. Their puts and removes are lost.
    LostRecords,
    /// A [cache](crate::Config::cache) has opened without one of its directories, or has emptied it.
    LostDirectory,
}

impl Finding {
    pub(crate) fn new(kind: FindingKind, path: &Path, detail: String) -> Self {
        Self { kind, path: path.to_owned(), detail }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.path, self.detail)
    }
}

/// serde's own form fails on a path that is not UTF-8.
fn lossy<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}
