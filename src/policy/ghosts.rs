//! The blocks that have left a cache, in eight bytes each.
//!
//! The table is set-associative, and each set drops its oldest. It grows and shrinks by linear hashing, a
//! set at a time, so that no eviction waits for a rehash.

use super::Queue;
use crate::arena::{PagedVec, Pages};

/// A set is one cache line.
const WAYS: usize = 8;
/// A growing table gains a set for this many ghosts, which seldom fill one.
const GHOSTS_PER_NEW_SET: usize = 3;
const TICK_BITS: u32 = 31;
const TICK_MASK: u64 = (1 << TICK_BITS) - 1;
const FINGERPRINT_SHIFT: u32 = TICK_BITS + 2;

/// From the top: 31 bits of the id's hash, 2 for the queue that it left, and the low 31 of the tick at which
/// it was queued. Zero is no ghost.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Ghost(u64);

impl Ghost {
    pub fn new(hash: u32, queue: Option<Queue>, queued_at: u64) -> Self {
        let queue = queue.map_or(3, |queue| queue as u64 + 1);
        // Multiplying spreads a checksum's bits, which similar ids leave alike.
        let fingerprint = u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> FINGERPRINT_SHIFT;
        Self(fingerprint << FINGERPRINT_SHIFT | queue << TICK_BITS | queued_at & TICK_MASK)
    }

    /// `None` for a block that was turned away.
    pub fn queue(self) -> Option<Queue> {
        [None, Some(Queue::Probation), Some(Queue::Main), None][(self.0 >> TICK_BITS) as usize % 4]
    }

    pub fn age(self, now: u64) -> u64 {
        now.wrapping_sub(self.0) & TICK_MASK
    }

    fn fingerprint(self) -> usize {
        (self.0 >> FINGERPRINT_SHIFT) as usize
    }
}

pub(super) struct Ghosts {
    /// Each has its newest first.
    sets: PagedVec<[Ghost; WAYS]>,
    inserted: usize,
}

impl Default for Ghosts {
    fn default() -> Self {
        Self { sets: PagedVec::new_in(Pages), inserted: 0 }
    }
}

impl Ghosts {
    /// The table that gave these [`words`](Self::words), with its ticks `shift` later.
    pub fn from_words(words: &[u64], shift: u64) -> Self {
        let ghost = |word: u64| match word {
            0 => Ghost(0),
            _ => Ghost(word & !TICK_MASK | word.wrapping_add(shift) & TICK_MASK),
        };
        let mut ghosts = Self::default();
        ghosts.sets.extend(words.as_chunks().0.iter().map(|set: &[u64; WAYS]| set.map(ghost)));
        ghosts
    }

    pub fn words(&self) -> impl Iterator<Item = u64> {
        self.sets.iter().flatten().map(|ghost| ghost.0)
    }

    pub fn bytes(&self) -> u64 {
        size_of_val(&self.sets[..]) as u64
    }

    pub fn find(&self, hash: u32) -> Option<Ghost> {
        self.position(Ghost::new(hash, None, 0)).map(|(set, way)| self.sets[set][way])
    }

    pub fn take(&mut self, hash: u32) -> Option<Ghost> {
        let (set, way) = self.position(Ghost::new(hash, None, 0))?;
        self.sets[set][way..].rotate_left(1);
        Some(std::mem::take(&mut self.sets[set][WAYS - 1]))
    }

    /// Adds or replaces a ghost, and takes a step towards room for `capacity`.
    pub fn insert(&mut self, ghost: Ghost, capacity: usize) {
        let wanted = capacity / WAYS + 1;
        if self.sets.len() > wanted + wanted / 8 {
            self.truncate(self.sets.len() - 1);
        } else if self.sets.len() < wanted && self.inserted.is_multiple_of(GHOSTS_PER_NEW_SET) {
            self.split_a_set();
        }
        self.inserted += 1;
        let (set, way) = self.position(ghost).unwrap_or((self.set_of(ghost), WAYS - 1));
        self.sets[set][..=way].rotate_right(1);
        self.sets[set][0] = ghost;
    }

    /// Shrinks at once, if it is well above `capacity`.
    pub fn trim(&mut self, capacity: usize) {
        let wanted = capacity / WAYS + 1;
        if self.sets.len() > wanted + wanted / 4 {
            self.truncate(wanted);
        }
    }

    fn truncate(&mut self, sets: usize) {
        self.sets.truncate(sets);
        if sets < self.sets.capacity() / 2 {
            self.sets.shrink_to_fit();
        }
    }

    fn split_a_set(&mut self) {
        let new = self.sets.len();
        self.sets.push(Default::default());
        let old = new - self.sets.len().next_power_of_two() / 2;
        let ghosts = std::mem::take(&mut self.sets[old]);
        for ghost in ghosts.into_iter().rev().filter(|&it| it != Ghost::default()) {
            let set = self.set_of(ghost);
            self.sets[set].rotate_right(1);
            self.sets[set][0] = ghost;
        }
    }

    fn set_of(&self, ghost: Ghost) -> usize {
        let span = self.sets.len().next_power_of_two();
        let set = ghost.fingerprint() & (span - 1);
        if set < self.sets.len() { set } else { set - span / 2 }
    }

    fn position(&self, like: Ghost) -> Option<(usize, usize)> {
        let is_it = |it: &Ghost| it.fingerprint() == like.fingerprint() && it.0 != 0;
        let set = self.set_of(like);
        Some((set, self.sets.get(set)?.iter().position(is_it)?))
    }
}

#[test]
fn it_keeps_the_newest_while_it_grows_and_shrinks_to_its_capacity() {
    let mut ghosts = Ghosts::default();
    let mut fill = |hashes: std::ops::Range<u32>, capacity| {
        hashes.clone().for_each(|it| ghosts.insert(Ghost::new(it, None, it.into()), capacity));
        let newest = hashes.rev().take(capacity / 4);
        let found = newest.filter(|&it| ghosts.find(it).is_some_and(|g| g.age(it.into()) == 0));
        assert!(found.count() > capacity / 4 * 98 / 100);
        assert!(ghosts.bytes() <= 10 * capacity as u64);
    };
    fill(0..3000, 12_000);
    fill(3000..50_000, 12_000);
    fill(50_000..55_000, 1000);
    assert!(ghosts.take(54_999).is_some() && ghosts.take(54_999).is_none());
    assert!(ghosts.find(0).is_none());
}
