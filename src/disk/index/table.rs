//! A compact hash map of bytes, which one thread writes and any thread reads.
//!
//! An item takes its key and value, 3 more bytes, and a slot of 9. The map is split into stripes, each with
//! its own lock, so that growing, shrinking or scanning one holds nobody up for long.

use crossbeam_utils::CachePadded;
use hashbrown::HashTable;

use crate::arena::{PagedVec, Pages};
use crate::sync::{AtomicU32, Ordering, RwLock};

/// The low bits of a slot's state, which are for an eviction policy. The others are the hash.
const MARKS: u32 = 0b1111;
/// The lengths of the key and the value.
const HEADER_LEN: usize = 3;
/// What a slot takes in a hash table that has just doubled.
const SLOT_BYTES: usize = 21;
/// A stripe is rewritten once this fraction of its records is garbage.
const GARBAGE_FRACTION: usize = 5;
/// Less garbage than this is not worth a rewrite.
const LEAST_GARBAGE_BYTES: usize = 1024;

pub(crate) struct Table {
    stripes: Box<[CachePadded<RwLock<Stripe>>]>,
}

#[derive(Default)]
struct Stripe {
    slots: HashTable<Slot, Pages>,
    records: Records,
    garbage_bytes: usize,
}

/// The items end to end, each as its header, key and value.
struct Records(PagedVec<u8>);

/// It keeps part of the hash, so that a miss or a resize reads no record.
struct Slot {
    state: AtomicU32,
    offset: u32,
}

/// One item, which stays in the map while this is borrowed.
#[derive(Clone, Copy)]
pub(crate) struct Item<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    state: &'a AtomicU32,
}

impl Item<'_> {
    /// The four bits that an eviction policy keeps for it. They survive a change of its value.
    pub fn marks(self) -> u32 {
        self.state.load(Ordering::Relaxed) & MARKS
    }

    /// Any reader may do this.
    #[inline]
    pub fn set_mark(self, mark: u32, is_set: bool) {
        match (self.marks() & mark != 0, is_set) {
            (false, true) => _ = self.state.fetch_or(mark & MARKS, Ordering::Relaxed),
            (true, false) => _ = self.state.fetch_and(!(mark & MARKS), Ordering::Relaxed),
            _ => {}
        }
    }

    /// The most memory that it takes, apart from garbage.
    pub fn footprint(self) -> usize {
        footprint(self.key, self.value)
    }

    fn record_len(self) -> usize {
        HEADER_LEN + self.key.len() + self.value.len()
    }
}

pub(crate) fn footprint(key: &[u8], value: &[u8]) -> usize {
    SLOT_BYTES + HEADER_LEN + key.len() + value.len()
}

impl Table {
    /// `stripes` is a power of two.
    pub fn new(stripes: usize) -> Self {
        Self { stripes: (0..stripes).map(|_| RwLock::new(Stripe::default()).into()).collect() }
    }

    pub fn stripes(&self) -> usize {
        self.stripes.len()
    }

    pub fn clear(&self) {
        self.stripes.iter().for_each(|stripe| *stripe.write() = Stripe::default());
    }

    /// Calls `look` with the item that has this hash and passes `is_it`.
    #[inline]
    pub fn find<R>(
        &self,
        hash: u64,
        mut is_it: impl FnMut(Item<'_>) -> bool,
        look: impl FnOnce(Item<'_>) -> R,
    ) -> Option<R> {
        let Stripe { slots, records, .. } = &*self.stripe(hash).read();
        let slot = slots.find(spread(hash), |slot| slot.has(hash) && is_it(records.item(slot)))?;
        Some(look(records.item(slot)))
    }

    /// Adds or replaces an item, and gives what `old` makes of the one that it replaces. A key has up
    /// to 64 KiB, and a value up to 255 bytes.
    pub fn insert<R>(
        &self,
        hash: u64,
        key: &[u8],
        value: &[u8],
        old: impl FnOnce(Item<'_>) -> R,
    ) -> Option<R> {
        let stripe = &mut *self.stripe(hash).write();
        let Stripe { slots, records, garbage_bytes } = stripe;
        let is_it = |slot: &Slot| slot.has(hash) && records.item(slot).key == key;
        let Some(slot) = slots.find_mut(spread(hash), is_it) else {
            let (state, offset) = (AtomicU32::new(hash as u32 & !MARKS), records.push(key, value));
            slots.insert_unique(spread(hash), Slot { state, offset }, Slot::hash);
            return None;
        };
        let item = records.item(slot);
        let (old, old_len, is_same_len) =
            (old(item), item.record_len(), item.value.len() == value.len());
        if is_same_len {
            records.0[slot.offset as usize + old_len - value.len()..][..value.len()]
                .copy_from_slice(value);
        } else {
            (slot.offset, *garbage_bytes) = (records.push(key, value), *garbage_bytes + old_len);
            stripe.collect_garbage();
        }
        Some(old)
    }

    pub fn remove<R>(&self, hash: u64, key: &[u8], old: impl FnOnce(Item<'_>) -> R) -> Option<R> {
        let stripe = &mut *self.stripe(hash).write();
        let Stripe { slots, records, garbage_bytes } = stripe;
        let is_it = |slot: &Slot| slot.has(hash) && records.item(slot).key == key;
        let (slot, _) = slots.find_entry(spread(hash), is_it).ok()?.remove();
        *garbage_bytes += records.item(&slot).record_len();
        let old = old(records.item(&slot));
        stripe.collect_garbage();
        Some(old)
    }

    /// Visits the items of one stripe. An item never moves to another.
    pub fn scan(&self, stripe: usize, mut visit: impl FnMut(Item<'_>)) {
        let Stripe { slots, records, .. } = &*self.stripes[stripe].read();
        slots.iter().for_each(|slot| visit(records.item(slot)));
    }

    #[inline]
    fn stripe(&self, hash: u64) -> &RwLock<Stripe> {
        &self.stripes[(hash >> 44) as usize & (self.stripes.len() - 1)]
    }
}

impl Stripe {
    fn collect_garbage(&mut self) {
        let len = self.records.0.len();
        if self.garbage_bytes < LEAST_GARBAGE_BYTES.max(len / GARBAGE_FRACTION) {
            return;
        }
        let mut kept = Records(PagedVec::with_capacity_in(len - self.garbage_bytes, Pages));
        for slot in &mut self.slots {
            let Item { key, value, .. } = self.records.item(slot);
            slot.offset = kept.push(key, value);
        }
        (self.records, self.garbage_bytes) = (kept, 0);
        self.slots.shrink_to(self.slots.len() * 3 / 2, Slot::hash);
    }
}

impl Default for Records {
    fn default() -> Self {
        Self(PagedVec::new_in(Pages))
    }
}

impl Records {
    #[inline]
    fn item<'a>(&'a self, slot: &'a Slot) -> Item<'a> {
        let (header, rest) = self.0[slot.offset as usize..].split_at(HEADER_LEN);
        let (key, rest) = rest.split_at(u16::from_le_bytes([header[0], header[1]]).into());
        Item { key, value: &rest[..header[2].into()], state: &slot.state }
    }

    fn push(&mut self, key: &[u8], value: &[u8]) -> u32 {
        let (offset, [low, high]) = (self.0.len(), (key.len() as u16).to_le_bytes());
        for part in [&[low, high, value.len() as u8], key, value] {
            self.0.extend_from_slice(part);
        }
        offset as u32
    }
}

impl Slot {
    #[inline]
    fn has(&self, hash: u64) -> bool {
        (self.state.load(Ordering::Relaxed) ^ hash as u32) & !MARKS == 0
    }

    fn hash(&self) -> u64 {
        spread(self.state.load(Ordering::Relaxed).into())
    }
}

/// Puts the bits that a slot keeps where hashbrown looks, which is at both ends.
#[inline]
fn spread(hash: u64) -> u64 {
    let kept = u64::from(hash as u32 & !MARKS);
    kept << 32 | kept >> MARKS.count_ones()
}
