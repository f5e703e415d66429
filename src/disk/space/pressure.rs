//! Requests for space in a full store. A writer asks every shard to reclaim, and fails only when
//! none can.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam_utils::CachePadded;
use tokio::sync::{Mutex, Notify, Semaphore, SemaphorePermit};

use super::quota::Space;
use crate::disk::settings::DiskSettings;
use crate::{Error, ErrorKind, Result};

/// Blob files that are being written may take a quarter of a cache's quota, in this many parts.
const UNFINISHED_PARTS: u32 = 1 << 20;

/// The writers' requests for space, and the shards' answers.
pub(in crate::disk) struct Pressure {
    requests: AtomicU64,
    /// The number of the last request that each shard has answered.
    answered: Vec<AtomicU64>,
    /// How often space has been freed.
    gains: AtomicU64,
    news: Notify,
    /// Held by the compaction that is using a reserve. If two shared it, neither might have enough.
    pub lock: Mutex<()>,
    /// These wake each shard's compactor.
    pub compactors: Vec<Notify>,
    pub cache: Option<Cache>,
}

impl Pressure {
    pub fn new(settings: DiskSettings, space: Arc<Space>) -> Self {
        let shards = settings.placement.shards;
        Self {
            requests: 0.into(),
            answered: (0..shards).map(|_| 0.into()).collect(),
            gains: 0.into(),
            news: Notify::new(),
            lock: Mutex::new(()),
            compactors: (0..shards).map(|_| Notify::new()).collect(),
            cache: Cache::new(settings, space),
        }
    }

    /// Repeats `attempt` while it finds the disk full and some shard frees space. The holder of
    /// `shard_lock` asks on behalf of its whole shard, whose other writers then mostly find the space.
    pub async fn retry<T>(
        &self,
        shard_lock: &Mutex<()>,
        mut attempt: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let mut guard = None;
        loop {
            let gains = self.gains.load(SeqCst);
            let full = match attempt().await {
                Err(error) if error.kind() == ErrorKind::DiskFull => error,
                outcome => return outcome,
            };
            if guard.is_none() {
                guard = Some(shard_lock.lock().await);
                continue;
            }
            let request = self.requests.fetch_add(1, SeqCst) + 1;
            self.compactors.iter().for_each(Notify::notify_one);
            loop {
                let news = self.news.notified();
                let is_answered = self.answered.iter().all(|last| last.load(SeqCst) >= request);
                if self.gains.load(SeqCst) > gains {
                    break;
                }
                // Each shard of a cache may have left the eviction to another, as their sizes changed.
                if is_answered && self.cache.as_ref().is_some_and(Cache::can_evict) {
                    break;
                }
                if is_answered {
                    return Err(full);
                }
                news.await;
            }
        }
    }

    /// The latest request, unless `shard` has answered it.
    pub fn unanswered(&self, shard: usize) -> Option<u64> {
        Some(self.requests.load(SeqCst))
            .filter(|&request| request > self.answered[shard].load(SeqCst))
    }

    pub fn note_gain(&self) {
        self.gains.fetch_add(1, SeqCst);
        self.news.notify_waiters();
    }

    /// A shard that has ended answers `u64::MAX`.
    pub fn answer(&self, shard: usize, request: u64) {
        self.answered[shard].store(request, SeqCst);
        self.news.notify_waiters();
    }
}

/// What a cache's shards share.
pub(in crate::disk) struct Cache {
    space: Arc<Space>,
    log_writers: u64,
    /// The bytes that each shard could evict.
    holdings: Vec<CachePadded<AtomicU64>>,
    /// Room for blob files that are being written. Those cannot be evicted, so they must never fill
    /// the quota.
    unfinished: Semaphore,
}

impl Cache {
    fn new(settings: DiskSettings, space: Arc<Space>) -> Option<Self> {
        settings.is_cache.then(|| Self {
            space,
            log_writers: (settings.placement.shards * settings.placement.dirs) as u64,
            holdings: (0..settings.placement.shards).map(|_| CachePadded::default()).collect(),
            unfinished: Semaphore::new(UNFINISHED_PARTS as usize),
        })
    }

    /// Eviction starts somewhat below the quota, so that puts seldom wait for it.
    pub fn lacks_headroom(&self) -> bool {
        let quota = self.space.quota();
        self.space.used()
            > quota - (2 * self.log_writers * self.space.segment_limit()).min(quota / 16)
    }

    /// Tells the other shards how many bytes `shard` could evict.
    pub fn set_holding(&self, shard: usize, bytes: u64) {
        self.holdings[shard].store(bytes, SeqCst);
    }

    pub fn can_evict(&self) -> bool {
        self.largest_holding() > 0
    }

    pub fn largest_holding(&self) -> u64 {
        self.holdings.iter().map(|it| it.load(SeqCst)).max().unwrap_or(0)
    }

    /// Refuses a block before the whole cache is evicted for it in vain.
    pub fn check_size(&self, size: u64) -> Result<()> {
        let quota = self.space.quota();
        if size <= quota / 2 {
            return Ok(());
        }
        let message = format!("a block may take half of the cache's quota of {quota} bytes");
        Err(Error::new(ErrorKind::DiskFull, message))
    }

    /// Waits until a blob file of this size may be written.
    pub async fn admit(&self, size: u64) -> Option<SemaphorePermit<'_>> {
        let share = (4.0 * size as f64 / self.space.quota() as f64).min(1.0);
        self.unfinished.acquire_many((share * f64::from(UNFINISHED_PARTS)) as u32).await.ok()
    }
}
