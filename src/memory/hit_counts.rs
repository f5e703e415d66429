//! Hits per shard, counted where the threads that read do not share a cache line.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Threads beyond this many share rows.
const ROWS: usize = 64;

/// Counters between two rows: two cache lines, because processors fetch them in pairs.
const GAP: usize = 16;

/// A row for each thread, with a counter for each shard.
pub(crate) struct HitCounts {
    row_len: usize,
    counters: Box<[AtomicU64]>,
}

impl HitCounts {
    pub fn new(shards: usize) -> Self {
        let row_len = shards + GAP;
        Self { row_len, counters: (0..ROWS * row_len).map(|_| AtomicU64::new(0)).collect() }
    }

    #[inline]
    pub fn count(&self, shard: usize) {
        self.counters[own_row() * self.row_len + shard].fetch_add(1, Relaxed);
    }

    pub fn of(&self, shard: usize) -> u64 {
        self.counters[shard..].iter().step_by(self.row_len).map(|it| it.load(Relaxed)).sum()
    }
}

#[inline]
fn own_row() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static ROW: Cell<usize> = const { Cell::new(ROWS) };
    }
    if ROW.get() == ROWS {
        ROW.set(THREADS.fetch_add(1, Relaxed) % ROWS);
    }
    ROW.get()
}
