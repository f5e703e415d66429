//! Hits per shard. Each thread counts in its own memory, so readers share no cache line.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use thread_local::ThreadLocal;

/// A row for each thread, with a counter for each shard. A new thread takes over the row of one
/// that has ended.
pub(crate) struct HitCounts {
    shards: usize,
    rows: ThreadLocal<Box<[CachePadded<AtomicU64>]>>,
}

impl HitCounts {
    pub fn new(shards: usize) -> Self {
        Self { shards, rows: ThreadLocal::new() }
    }

    #[inline]
    pub fn count(&self, shard: usize) {
        let row = self.rows.get_or(|| (0..self.shards).map(|_| CachePadded::default()).collect());
        // A locked instruction here would hold up the cache misses of this thread's next hit.
        row[shard].store(row[shard].load(Relaxed) + 1, Relaxed);
    }

    pub fn of(&self, shard: usize) -> u64 {
        self.rows.iter().map(|row| row[shard].load(Relaxed)).sum()
    }
}

#[test]
fn threads_that_come_and_go_lose_no_hit() {
    let counts = HitCounts::new(2);
    let count = || (0..1000).for_each(|hit| counts.count(hit % 2));
    for wave in 1..=2 {
        std::thread::scope(|scope| (0..256).for_each(|_| _ = scope.spawn(count)));
        assert_eq!([counts.of(0), counts.of(1)], [wave * 500 * 256; 2]);
    }
}
