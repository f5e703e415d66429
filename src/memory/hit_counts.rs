//! Hits per shard, counted where the threads that read do not share a cache line.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Rows that one thread has to itself while it lives. It counts without a locked instruction, which
/// would hold up the cache misses of its next hit.
const OWN_ROWS: usize = u64::BITS as usize;

/// Any further threads share as many again.
const ROWS: usize = 2 * OWN_ROWS;

/// Counters between two rows: two cache lines, because processors fetch them in pairs.
const GAP: usize = 16;

/// A bit for each own row that a thread has.
static LEASED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static ROW: Cell<Option<usize>> = const { Cell::new(None) };
    static LEASE: Option<Lease> = Lease::take();
}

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
        let row = ROW.get().unwrap_or_else(choose_row);
        let counter = &self.counters[row * self.row_len + shard];
        if row < OWN_ROWS {
            counter.store(counter.load(Relaxed) + 1, Relaxed);
        } else {
            counter.fetch_add(1, Relaxed);
        }
    }

    pub fn of(&self, shard: usize) -> u64 {
        self.counters[shard..].iter().step_by(self.row_len).map(|it| it.load(Relaxed)).sum()
    }
}

#[cold]
fn choose_row() -> usize {
    static SHARERS: AtomicUsize = AtomicUsize::new(0);
    // A thread that is ending may have given up its lease already.
    let own = LEASE.try_with(|lease| lease.as_ref().map(|lease| lease.row)).unwrap_or(None);
    let row = own.unwrap_or_else(|| OWN_ROWS + SHARERS.fetch_add(1, Relaxed) % (ROWS - OWN_ROWS));
    ROW.set(Some(row));
    row
}

struct Lease {
    row: usize,
}

impl Lease {
    fn take() -> Option<Self> {
        let with_lowest_free = |leased: u64| Some(leased | leased.checked_add(1)?);
        let before = LEASED.fetch_update(Acquire, Relaxed, with_lowest_free).ok()?;
        Some(Self { row: before.trailing_ones() as usize })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        ROW.set(None);
        LEASED.fetch_and(!(1 << self.row), Release);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn threads_beyond_the_rows_lose_no_hit_and_own_rows_are_used_again() {
        const THREADS: usize = 2 * ROWS;
        let (counts, all_alive) = (HitCounts::new(2), Barrier::new(THREADS));
        let count = || {
            (0..1000).for_each(|hit| counts.count(hit % 2));
            all_alive.wait();
            ROW.get().unwrap()
        };
        for wave in 1..=2 {
            let rows = thread::scope(|scope| {
                let threads = Vec::from_iter((0..THREADS).map(|_| scope.spawn(count)));
                Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
            });
            let own = Vec::from_iter(rows.into_iter().filter(|&row| row < OWN_ROWS));
            assert!(!own.is_empty(), "ended threads gave their rows back");
            assert_eq!(BTreeSet::from_iter(&own).len(), own.len(), "no own row is shared");
            assert_eq!([counts.of(0), counts.of(1)], [wave * 500 * THREADS as u64; 2]);
        }
    }
}
