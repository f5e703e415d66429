//! What a shard's memory asks of the order in which its blocks leave.

use super::entry::Entry;
use super::slots::Slots;

pub(super) struct Resident {
    pub entry: Entry,
    /// Its place in the order, which only the order can interpret.
    pub queued_at: u64,
    pub rdd: Option<u32>,
}

/// A resident's `queued_at`, and its slot.
pub(super) type Place = (u64, u64);

/// One search for blocks to evict.
#[derive(Default)]
pub(super) struct Walk {
    /// The RDD that needs the room.
    pub rdd: Option<u32>,
    /// The order's time when it began. A block moves once per walk, or busy readers could keep the walk
    /// going for ever.
    pub began: u64,
    /// For each queue, the last place that it gave, and the bytes up to there.
    pub last: [Option<Place>; 2],
    pub passed_bytes: [u64; 2],
}

pub(super) trait Order {
    /// The `queued_at` of a new entry, which joins `blocks` others.
    fn place(&mut self, entry: &Entry, replaced: Option<&Resident>, blocks: usize) -> u64;

    fn insert(&mut self, slot: usize, resident: &Resident);

    fn remove(&mut self, slot: usize, resident: &Resident);

    /// `misses` counts the shard's reads that found nothing.
    fn begin_walk(&mut self, blocks: usize, misses: &dyn Fn() -> u64) -> Walk;

    /// The slot that should leave next. It moves the blocks that have been read out of the way.
    fn next(&mut self, walk: &mut Walk, residents: &mut Slots<Resident>) -> Option<usize>;

    fn note_evicted(&mut self, _: &Resident, _blocks: usize) {}

    /// Frees what it kept for more blocks than these.
    fn trim(&mut self, _blocks: usize) {}
}
