//! What a caller may ask of an engine.

use std::path::PathBuf;
use std::time::Duration;

use crate::Compression;

const CACHE_SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// As long as Kubernetes gives a process to stop.
const CACHE_LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// The settings of an engine, which are checked at open. It needs a [`dir`](Self::dir), and one of
/// [`scratch`](Self::scratch), [`persistent`](Self::persistent) and [`cache`](Self::cache).
///
/// ```
/// use blockyard::{Config, SyncMode};
///
/// let config = Config::new()
///     .dirs(["/mnt/nvme0/blocks", "/mnt/nvme1/blocks"])
///     .memory(4 << 30)
///     .persistent(SyncMode::Always);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) dirs: Vec<PathBuf>,
    pub(crate) scratch: bool,
    pub(crate) persistence: Option<SyncMode>,
    pub(crate) create_if_missing: bool,
    pub(crate) shards: Option<usize>,
    pub(crate) pinning: Pinning,
    pub(crate) busy_poll: Duration,
    pub(crate) index_memory: Option<u64>,
    pub(crate) memory: Option<u64>,
    pub(crate) io: IoMode,
    pub(crate) direct_io: bool,
    pub(crate) compression: Compression,
    pub(crate) sub_dirs: Option<usize>,
    pub(crate) pack_below: u64,
    pub(crate) segment_size: u64,
    pub(crate) max_get_size: u64,
    pub(crate) disk_quota: Option<u64>,
    pub(crate) retired: Vec<PathBuf>,
    pub(crate) cache: bool,
    pub(crate) write_budget: Option<u64>,
    /// A [`Cache`](crate::Cache) opens it, so it needs no directory, and its budget may grow.
    pub(crate) is_for_cache_handle: bool,
    pub(crate) shared: bool,
    pub(crate) read_only: bool,
    pub(crate) allow_lost_records: bool,
    pub(crate) lock_timeout: Option<Duration>,
    #[cfg(feature = "metrics")]
    pub(crate) metrics: Option<String>,
}

/// When a persistent store makes changes durable.
///
/// ```
/// use blockyard::{Config, StorageLevel, SyncMode, blocking::Engine};
///
/// # let dir = tempfile::tempdir()?;
/// let config = Config::new().dir(dir.path()).persistent(SyncMode::OnFlush);
/// let engine = Engine::open(config.clone())?;
/// engine.put("kept", "bytes", StorageLevel::DiskOnly)?;
/// engine.flush()?; // From here on it survives a power loss.
/// engine.stop()?;
/// assert!(Engine::open(config)?.contains("kept")?);
/// # Ok::<(), blockyard::BoxError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SyncMode {
    /// Before each put or remove returns. Concurrent ones share a sync.
    #[default]
    Always,
    /// This long after a change at the latest, and at `flush` and `stop`.
    Interval(Duration),
    /// At `flush` and `stop`.
    OnFlush,
}

/// Which I/O back end to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum IoMode {
    /// io_uring where the host allows it, and otherwise the blocking back end.
    #[default]
    Auto,
    /// io_uring, or an error that says why it is not available.
    Uring,
    /// Ordinary system calls on a pool of threads, and Linux AIO for reads where the host allows it.
    Blocking,
}

/// Which CPUs the shards' threads are bound to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pinning {
    /// One CPU each if there are exactly as many shards as allowed CPUs, and otherwise none.
    #[default]
    Auto,
    /// None: the kernel moves them freely.
    Off,
    /// One shard on each of these CPUs.
    Cpus(Vec<usize>),
}

impl Default for Config {
    fn default() -> Self {
        Self {
            dirs: Vec::new(),
            scratch: false,
            persistence: None,
            create_if_missing: true,
            shards: None,
            pinning: Pinning::Auto,
            busy_poll: Duration::ZERO,
            index_memory: None,
            memory: None,
            io: IoMode::Auto,
            direct_io: true,
            compression: Compression::None,
            sub_dirs: None,
            pack_below: 4 << 20,
            segment_size: 64 << 20,
            max_get_size: 256 << 20,
            disk_quota: None,
            retired: Vec::new(),
            cache: false,
            write_budget: None,
            is_for_cache_handle: false,
            shared: false,
            read_only: false,
            allow_lost_records: false,
            lock_timeout: None,
            #[cfg(feature = "metrics")]
            metrics: None,
        }
    }
}

impl Config {
    /// The default settings, with no directory and no kind of store yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a local directory, ideally one per disk. The store lives in a folder inside it.
    pub fn dir(self, dir: impl Into<PathBuf>) -> Self {
        self.dirs([dir])
    }

    /// Adds several local directories.
    pub fn dirs(mut self, dirs: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.dirs.extend(dirs.into_iter().map(Into::into));
        self
    }

    /// Makes a temporary store: it never syncs, and is deleted when the engine stops. A later
    /// [`persistent`](Self::persistent) or [`cache`](Self::cache) replaces this choice.
    pub fn scratch(mut self) -> Self {
        (self.scratch, self.persistence, self.cache) = (true, None, false);
        self
    }

    /// Keeps blocks across restarts.
    pub fn persistent(mut self, sync: SyncMode) -> Self {
        (self.scratch, self.persistence) = (false, Some(sync));
        self
    }

    /// Makes the store a cache whose files take at most `quota_bytes`.
    ///
    /// It is persistent, and evicts cold blocks to make room for new ones, but never
    /// [protected](crate::PutOptions::protected) ones. A crash can cost it blocks, and never brings
    /// back a value that was removed or replaced. It opens without a directory that is lost, and says
    /// so in [`Stats::findings`](crate::Stats::findings). It syncs every second and waits 30 seconds
    /// for another engine to stop, unless [`persistent`](Self::persistent) or
    /// [`lock_timeout`](Self::lock_timeout) says otherwise. A block may take half of the quota.
    ///
    /// The store remembers that it is a cache, and its quota, for every later open.
    ///
    /// ```
    /// use blockyard::{Config, StorageLevel, blocking::Engine};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// let cache = Engine::open(Config::new().dir(dir.path()).shards(1).cache(8 << 20))?;
    /// for number in 0..200 {
    ///     cache.put(format!("page-{number}"), vec![0; 64 << 10], StorageLevel::MemoryAndDisk)?;
    /// }
    /// assert!(cache.contains("page-199")? && !cache.contains("page-0")?);
    /// # Ok::<(), blockyard::BoxError>(())
    /// ```
    pub fn cache(mut self, quota_bytes: u64) -> Self {
        (self.scratch, self.cache) = (false, true);
        self.persistence.get_or_insert(SyncMode::Interval(CACHE_SYNC_INTERVAL));
        self.lock_timeout.get_or_insert(CACHE_LOCK_TIMEOUT);
        self.disk_quota(quota_bytes)
    }

    /// Holds a [cache](Self::cache) to this many bytes of device writes a second, on average, by keeping
    /// loaded blocks off its disk. Puts and compaction count against it, and are written all the same.
    /// There is no limit by default.
    pub fn write_budget(mut self, bytes_per_second: u64) -> Self {
        self.write_budget = Some(bytes_per_second);
        self
    }

    /// How long an open waits for another engine to let go of the store, before it fails with
    /// [`InUse`](crate::ErrorKind::InUse). By default only a [`cache`](Self::cache) waits.
    ///
    /// ```
    /// use std::time::Duration;
    /// use blockyard::{Config, SyncMode, blocking::Engine};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// let config = Config::new().dir(dir.path()).persistent(SyncMode::Always);
    /// let old = Engine::open(config.clone())?;
    /// std::thread::spawn(move || old.stop());
    /// let new = Engine::open(config.lock_timeout(Duration::from_secs(60)))?;
    /// # Ok::<(), blockyard::BoxError>(())
    /// ```
    pub fn lock_timeout(mut self, timeout: Duration) -> Self {
        self.lock_timeout = Some(timeout);
        self
    }

    /// Publishes the engine's [`Stats`](crate::Stats) to the global recorder of the `metrics` crate,
    /// with the label `store` set to `name`: at open, every second, and at stop. Install the recorder
    /// first. It needs the cargo feature `metrics`.
    ///
    /// ```
    /// use blockyard::{Config, blocking::Engine};
    ///
    /// let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch().metrics("thumbnails"))?;
    /// # Ok::<(), blockyard::Error>(())
    /// ```
    #[cfg(feature = "metrics")]
    pub fn metrics(mut self, name: impl Into<String>) -> Self {
        self.metrics = Some(name.into());
        self
    }

    /// Lets other users at the store's files, as far as the umask allows. By default they are for
    /// their owner alone, and an open makes an existing store so.
    pub fn shared(mut self, shared: bool) -> Self {
        self.shared = shared;
        self
    }

    /// Opens an existing persistent store or cache without changing any file. That needs no free space,
    /// works on a read-only mount, and can be done by several engines at once, but not beside one
    /// that writes. What would write to disk fails with [`InvalidInput`](crate::ErrorKind::InvalidInput).
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.read_only = read_only;
        self
    }

    /// Opens a persistent store that has lost records, to [verify](crate::Engine::verify) or
    /// [repair](crate::Engine::repair) it. Values that were removed or replaced may be back, so by
    /// default it does not open until a repair has accepted that.
    pub fn allow_lost_records(mut self, allow: bool) -> Self {
        self.allow_lost_records = allow;
        self
    }

    /// Whether to create a persistent store where there is none. The default is true.
    pub fn create_if_missing(mut self, create: bool) -> Self {
        self.create_if_missing = create;
        self
    }

    /// The number of shards. The default is one per CPU that the affinity mask and the cgroup's
    /// quota allow, or fewer for a very small disk quota or tight limits on the process. It may change
    /// between opens of a persistent store.
    pub fn shards(mut self, shards: usize) -> Self {
        self.shards = Some(shards);
        self
    }

    /// Where the shards run.
    pub fn pinning(mut self, pinning: Pinning) -> Self {
        self.pinning = pinning;
        self
    }

    /// How long a shard that has run out of work looks for more before it sleeps, up to a second.
    /// The default is not at all.
    ///
    /// A window a little longer than a read, such as 200 µs, saves a lone request its wake-ups. It adds
    /// no throughput under load, and costs up to a CPU per shard, so it suits shards that have CPUs of
    /// their own and no cgroup quota.
    pub fn busy_poll(mut self, window: Duration) -> Self {
        self.busy_poll = window;
        self
    }

    /// The budget, in bytes, for blocks in memory across all shards. The default is a quarter of
    /// the least of the host's memory, the cgroup's limits, and what the process may still map.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = Some(bytes);
        self
    }

    /// The most memory that the index of the blocks on disk takes, beside the budget. The default is the
    /// same as the budget's, and a block takes 60 to 90 bytes of it with the usual ids.
    ///
    /// At the bound a [cache](Self::cache) evicts. Any other store refuses new ids with
    /// [`DiskFull`](crate::ErrorKind::DiskFull), and still opens with all that it holds.
    pub fn index_memory(mut self, bytes: u64) -> Self {
        self.index_memory = Some(bytes);
        self
    }

    /// The most that the store's files take in all its directories, in bytes. There is none by default.
    ///
    /// At the quota, puts wait for compaction, and fail with [`DiskFull`](crate::ErrorKind::DiskFull)
    /// once it can free no more: when blocks take about 90% of it. Reads and removes go on.
    pub fn disk_quota(mut self, bytes: u64) -> Self {
        self.disk_quota = Some(bytes);
        self
    }

    /// Lets a persistent store open without a directory that it last had at this path, and forget it
    /// for good. The blocks there are lost, and so are removals, which can bring back older versions
    /// that other directories hold. [`Stats::findings`](crate::Stats::findings) says when it happens.
    pub fn retire_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.retired.push(dir.into());
        self
    }

    /// The I/O back end.
    pub fn io(mut self, mode: IoMode) -> Self {
        self.io = mode;
        self
    }

    /// Whether to use `O_DIRECT` where the filesystem has it (the default), or the page cache.
    pub fn direct_io(mut self, direct: bool) -> Self {
        self.direct_io = direct;
        self
    }

    /// How blocks are compressed on disk, unless a put [says otherwise](crate::PutOptions::compression).
    /// The default is not at all. It may change between opens, and blocks that are stored stay as they are.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.compression = compression;
        self
    }

    /// Sub-directories per directory, from 1 to 4,096. The default is 64 up to 16 shards, and a
    /// larger prime above that, which keeps the shards' shares even.
    pub fn sub_dirs(mut self, count: usize) -> Self {
        self.sub_dirs = Some(count);
        self
    }

    /// Blocks smaller than this are packed into segments, and the others get a file each. The
    /// default is 4 MiB and the most is 16 MiB. With 0, a scratch store has Spark's layout.
    pub fn pack_below(mut self, bytes: u64) -> Self {
        self.pack_below = bytes;
        self
    }

    /// The size that segments grow to, from 64 KiB to 1 GiB. The default is 64 MiB.
    pub fn segment_size(mut self, bytes: u64) -> Self {
        self.segment_size = bytes;
        self
    }

    /// The most that one `get` or `get_range` returns. The default is 256 MiB. A reader has no limit.
    pub fn max_get_size(mut self, bytes: u64) -> Self {
        self.max_get_size = bytes;
        self
    }
}
