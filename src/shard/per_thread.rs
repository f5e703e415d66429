//! What each caller's thread keeps for an engine, so that threads share no cache line.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::sync::Notify;
use tokio::task;

use crate::stats::{Latency, ShardStats};

const CALLS_PER_YIELD: u64 = 128;

/// A new thread takes over the row of one that has ended.
pub(super) struct PerThread {
    shards: usize,
    rows: ThreadLocal<Row>,
}

pub(super) struct Row {
    /// By shard.
    counts: Box<[CachePadded<Counts>]>,
    promotions: Arc<CachePadded<Promotions>>,
    calls: CachePadded<AtomicU64>,
}

#[derive(Default)]
struct Counts {
    /// By [`Answered`].
    reads: [AtomicU64; 3],
    /// By directory, the latency of reads and their bytes.
    dirs: Mutex<Vec<(Latency, u64)>>,
}

/// Where a read was answered.
#[derive(Clone, Copy)]
pub(super) enum Answered {
    Memory,
    Disk,
    Nowhere,
}

#[derive(Default)]
struct Promotions {
    begun: AtomicUsize,
    ended: AtomicUsize,
    one_ended: Notify,
    /// The task whose get began the last.
    task: Mutex<Option<task::Id>>,
}

/// Until this is dropped, its task's calls that use or change memory wait. A lone caller then finds
/// that its get has promoted the block, as in Spark, though the get did not wait for that.
pub(super) struct Fence(Arc<CachePadded<Promotions>>);

impl PerThread {
    pub fn new(shards: usize) -> Self {
        Self { shards, rows: ThreadLocal::new() }
    }

    #[inline]
    pub fn row(&self) -> &Row {
        self.rows.get_or(|| Row {
            counts: (0..self.shards).map(|_| CachePadded::default()).collect(),
            promotions: Arc::default(),
            calls: CachePadded::default(),
        })
    }

    pub fn misses(&self, shard: usize) -> u64 {
        let misses = |row: &Row| row.counts[shard].reads[Answered::Nowhere as usize].load(Relaxed);
        self.rows.iter().map(misses).sum()
    }

    /// Adds what callers have read of one shard to its report.
    pub fn add_to(&self, shard: usize, stats: &mut ShardStats, dir_latency: &mut [[Latency; 2]]) {
        for Counts { reads, dirs } in self.rows.iter().map(|row| &*row.counts[shard]) {
            let totals = [&mut stats.memory_hits, &mut stats.disk_hits, &mut stats.misses];
            totals.into_iter().zip(reads).for_each(|(total, it)| *total += it.load(Relaxed));
            for (dir, (latency, bytes)) in dirs.lock().iter().enumerate() {
                stats.dirs[dir].read_bytes += bytes;
                stats.get_latency.merge(latency);
                dir_latency[dir][0].merge(latency);
            }
        }
    }
}

impl Row {
    /// Only the row's own thread may call this.
    #[inline]
    pub fn count(&self, shard: usize, answered: Answered) {
        // A locked instruction here would hold up the cache misses of this thread's next hit.
        let count = &self.counts[shard].reads[answered as usize];
        count.store(count.load(Relaxed) + 1, Relaxed);
    }

    pub fn count_disk_read(&self, shard: usize, dir: usize, bytes: u64, duration: Duration) {
        self.count(shard, Answered::Disk);
        let mut dirs = self.counts[shard].dirs.lock();
        if dirs.len() <= dir {
            dirs.resize(dir + 1, Default::default());
        }
        dirs[dir].0.record(duration);
        dirs[dir].1 += bytes;
    }

    /// Counts a call that may end without a wait, and says whether it should yield. A loop of such calls
    /// would otherwise starve the other tasks of its thread.
    #[inline]
    pub fn should_yield(&self) -> bool {
        let calls = self.calls.load(Relaxed) + 1;
        self.calls.store(calls, Relaxed);
        calls.is_multiple_of(CALLS_PER_YIELD)
    }

    pub fn fence(&self) -> Fence {
        *self.promotions.task.lock() = task::try_id();
        self.promotions.begun.fetch_add(1, Relaxed);
        Fence(self.promotions.clone())
    }

    #[inline]
    pub fn is_fenced(&self) -> bool {
        let Promotions { begun, ended, task, .. } = &**self.promotions;
        ended.load(Acquire) != begun.load(Relaxed) && *task.lock() == task::try_id()
    }

    /// Later promotions do not make it wait longer.
    pub async fn pass_fences(&self) {
        let Promotions { begun, ended, one_ended, .. } = &**self.promotions;
        let awaited = if self.is_fenced() { begun.load(Relaxed) } else { return };
        loop {
            let one_ended = one_ended.notified();
            if ended.load(Acquire) >= awaited {
                return;
            }
            one_ended.await;
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Release);
        self.0.one_ended.notify_waiters();
    }
}
