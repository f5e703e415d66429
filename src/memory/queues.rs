//! A cache's order of eviction: the two queues of its [`Policy`].

use super::entry::Entry;
use super::hit_index::Named;
use super::order::{Order, Resident, Walk};
use super::slots::Slots;
use crate::arena::SortedPairs;
use crate::policy::{Policy, Queue};

/// One walk moves at most this many unread blocks to the main queue, so that it holds nobody up for long.
const MAX_FILL_BLOCKS: u64 = 16 << 10;

/// A block's `queued_at` is twice its tick, and one more in the main queue.
#[derive(Default)]
pub(super) struct Queues {
    policy: Policy,
    places: [SortedPairs; 2],
    bytes: [u64; 2],
}

fn queue_of(resident: &Resident) -> Queue {
    if resident.queued_at % 2 == 1 { Queue::Main } else { Queue::Probation }
}

impl Queues {
    fn back_of(&mut self, queue: Queue) -> u64 {
        2 * self.policy.tick() + queue as u64
    }
}

impl Order for Queues {
    fn place(&mut self, entry: &Entry, replaced: Option<&Resident>, blocks: usize) -> u64 {
        let queue = match replaced {
            Some(old) if old.entry.take_used() => Queue::Main,
            Some(old) => queue_of(old),
            None => self.policy.place(entry.hash() as u32, blocks),
        };
        self.back_of(queue)
    }

    fn insert(&mut self, slot: usize, resident: &Resident) {
        let queue = queue_of(resident) as usize;
        self.places[queue].insert((resident.queued_at, slot as u64));
        self.bytes[queue] += resident.entry.footprint();
    }

    fn remove(&mut self, slot: usize, resident: &Resident) {
        let queue = queue_of(resident) as usize;
        if self.places[queue].remove((resident.queued_at, slot as u64)) {
            self.bytes[queue] -= resident.entry.footprint();
        }
    }

    fn begin_walk(&mut self, blocks: usize, misses: &dyn Fn() -> u64) -> Walk {
        self.policy.begin_eviction(blocks, misses);
        Walk { began: self.policy.now(), ..Walk::default() }
    }

    fn next(&mut self, walk: &mut Walk, residents: &mut Slots<Resident>) -> Option<usize> {
        loop {
            let left = [0, 1].map(|queue| self.bytes[queue] - walk.passed_bytes[queue]);
            let queue = self.policy.queue_to_evict(left);
            let place = self.places[queue as usize].next(walk.last[queue as usize])?;
            let (slot, resident) = (place.1 as usize, &mut residents[place.1 as usize]);
            let (queued_at, size) = (resident.queued_at / 2, resident.entry.footprint());
            self.policy.note_front(queue, queued_at);
            let may_fill =
                queue == Queue::Probation && self.policy.now() - walk.began < MAX_FILL_BLOCKS;
            let is_spared = (may_fill && self.policy.fills_main(left, size))
                || (queued_at <= walk.began && resident.entry.take_used());
            if !is_spared {
                walk.last[queue as usize] = Some(place);
                walk.passed_bytes[queue as usize] += size;
                return Some(slot);
            }
            self.remove(slot, resident);
            resident.queued_at = self.back_of(Queue::Main);
            self.insert(slot, resident);
        }
    }

    fn note_evicted(&mut self, resident: &Resident, blocks: usize) {
        let (hash, queue) = (resident.entry.hash() as u32, queue_of(resident));
        self.policy.remember(hash, Some(queue), resident.queued_at / 2, blocks);
    }

    fn trim(&mut self, blocks: usize) {
        self.policy.trim(blocks);
    }
}
