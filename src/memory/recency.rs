//! The order in which one shard's blocks leave memory.

use std::collections::BTreeMap;

use crate::arena::SortedPairs;

/// A block's last use as of when it was queued, and its slot.
pub(super) type Place = (u64, u64);

/// The least recently used come first.
#[derive(Default)]
pub(super) struct Recency {
    queue: SortedPairs,
    /// By RDD, the blocks that a put of that RDD has passed over. Its next put need not pass them again.
    passed: BTreeMap<u32, SortedPairs>,
}

impl Recency {
    pub fn insert(&mut self, place: Place) {
        self.queue.insert(place);
    }

    /// `rdd` is that of the block.
    pub fn remove(&mut self, place: Place, rdd: Option<u32>) {
        if !self.queue.remove(place)
            && let Some(rdd) = rdd
            && let Some(passed) = self.passed.get_mut(&rdd)
            && passed.remove(place)
            && passed.is_empty()
        {
            self.passed.remove(&rdd);
        }
    }

    /// Keeps a partition of `rdd` in its place, but out of the way of that RDD's own puts.
    pub fn pass_over(&mut self, place: Place, rdd: u32) {
        self.queue.remove(place);
        self.passed.entry(rdd).or_default().insert(place);
    }

    /// The first place after `last` that a put of `rdd` has not passed over.
    pub fn next(&self, last: Option<Place>, rdd: Option<u32>) -> Option<Place> {
        let others =
            self.passed.iter().filter(|&(&it, _)| Some(it) != rdd).map(|(_, places)| places);

        others.chain([&self.queue]).filter_map(|places| places.next(last)).min()
    }
}
