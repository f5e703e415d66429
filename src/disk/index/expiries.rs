//! When the blocks on disk expire.

use std::collections::{BTreeMap, BTreeSet};

/// Expiry times by position in the index. They are kept apart, so that other blocks pay nothing.
#[derive(Default)]
pub(in crate::disk) struct Expiries {
    by_position: BTreeMap<u32, u64>,
    by_time: BTreeSet<(u64, u32)>,
}

impl Expiries {
    pub fn get(&self, position: u32) -> Option<u64> {
        self.by_position.get(&position).copied()
    }

    pub fn insert(&mut self, position: u32, expiry: u64) {
        self.by_position.insert(position, expiry);
        self.by_time.insert((expiry, position));
    }

    pub fn earliest(&self) -> Option<u64> {
        self.by_time.first().map(|&(expiry, _)| expiry)
    }

    /// The positions of the blocks that have expired by `now`, earliest first.
    pub fn due(&self, now: u64) -> impl Iterator<Item = u32> {
        self.by_time.range(..=(now, u32::MAX)).map(|&(_, position)| position)
    }

    pub fn remove(&mut self, position: u32) {
        if let Some(expiry) = self.by_position.remove(&position) {
            self.by_time.remove(&(expiry, position));
        }
    }
}
