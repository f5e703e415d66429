//! Spark's order of eviction: the least recently used first, but never for a partition of the same RDD.

use std::collections::BTreeMap;

use super::entry::Entry;
use super::order::{Order, Resident, Walk};
use super::slots::Slots;
use super::stamp;
use crate::arena::SortedPairs;

/// A block's `queued_at` is its last use as of when it was queued.
#[derive(Default)]
pub(super) struct Recency {
    queue: SortedPairs,
    /// By RDD, the blocks that a put of that RDD has passed over. Its next put need not pass them again.
    passed: BTreeMap<u32, SortedPairs>,
}

impl Order for Recency {
    fn place(&mut self, entry: &Entry, _: Option<&Resident>, _: usize) -> u64 {
        entry.last_used()
    }

    fn insert(&mut self, slot: usize, resident: &Resident) {
        self.queue.insert((resident.queued_at, slot as u64));
    }

    fn remove(&mut self, slot: usize, resident: &Resident) {
        let place = (resident.queued_at, slot as u64);
        if !self.queue.remove(place)
            && let Some(rdd) = resident.rdd
            && let Some(passed) = self.passed.get_mut(&rdd)
            && passed.remove(place)
            && passed.is_empty()
        {
            self.passed.remove(&rdd);
        }
    }

    fn begin_walk(&mut self, _: usize, _: &dyn Fn() -> u64) -> Walk {
        Walk { began: stamp::now(), ..Walk::default() }
    }

    fn next(&mut self, walk: &mut Walk, residents: &mut Slots<Resident>) -> Option<usize> {
        loop {
            let others = self.passed.iter().filter(|&(&rdd, _)| Some(rdd) != walk.rdd);
            let queues = others.map(|(_, places)| places).chain([&self.queue]);
            let place = queues.filter_map(|places| places.next(walk.last[0])).min()?;
            walk.last[0] = Some(place);
            let (slot, resident) = (place.1 as usize, &mut residents[place.1 as usize]);
            let last_used = resident.entry.last_used();
            if let Some(rdd) = resident.rdd.filter(|&rdd| Some(rdd) == walk.rdd) {
                self.queue.remove(place);
                self.passed.entry(rdd).or_default().insert(place);
            } else if last_used > resident.queued_at && resident.queued_at < walk.began {
                self.remove(slot, resident);
                resident.queued_at = last_used;
                self.insert(slot, resident);
            } else {
                return Some(slot);
            }
        }
    }
}
