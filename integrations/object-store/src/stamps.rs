//! Which of the origin's answers may have been overtaken by a write.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use object_store::path::Path;
use serde::{Deserialize, Serialize};

/// Paths that share a counter cost each other a request for their version, and nothing more.
const COUNTERS: usize = 1 << 16;

/// Counts writes in memory, so that noting one takes no I/O, cannot fail, and works in a `Drop`.
pub struct Stamps {
    run: u128,
    began: Instant,
    hasher: RandomState,
    by_path: Box<[AtomicU32]>,
    anywhere: AtomicU32,
}

/// A moment for one path, taken before the origin is asked about it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    /// A crash can undo a removal, so no run trusts what another has checked.
    run: u128,
    pub writes: u32,
    time: Duration,
}

impl Stamps {
    pub fn new() -> Self {
        Self {
            run: uuid::Uuid::new_v4().as_u128(),
            began: Instant::now(),
            hasher: RandomState::new(),
            by_path: (0..COUNTERS).map(|_| AtomicU32::new(0)).collect(),
            anywhere: AtomicU32::new(0),
        }
    }

    pub fn now(&self, path: &Path) -> Stamp {
        let writes = self.counter(path).load(SeqCst).wrapping_add(self.anywhere.load(SeqCst));
        Stamp { run: self.run, writes, time: self.began.elapsed() }
    }

    /// The object may have changed.
    pub fn doubt(&self, path: &Path) {
        self.counter(path).fetch_add(1, SeqCst);
    }

    /// Any object may have changed.
    pub fn doubt_all(&self) {
        self.anywhere.fetch_add(1, SeqCst);
    }

    fn counter(&self, path: &Path) -> &AtomicU32 {
        &self.by_path[self.hasher.hash_one(path) as usize % COUNTERS]
    }
}

impl Stamp {
    /// It differs between runs, and after each write.
    pub fn generation(self) -> u128 {
        self.run ^ u128::from(self.writes)
    }

    /// Whether what the origin said after this moment serves a read that began at `read`.
    pub fn holds_at(self, read: Self, max_age: Duration) -> bool {
        (self.run, self.writes) == (read.run, read.writes) && self.is_recent_at(read, max_age)
    }

    pub fn is_recent_at(self, read: Self, max_age: Duration) -> bool {
        read.time <= self.time.saturating_add(max_age)
    }
}
