//! The table of blocks in memory, which any thread reads and each entry's owner writes.
//!
//! An entry is pinned by holding its `Arc`. A reader takes its reference under the stripe's read
//! lock, and eviction counts references under the write lock, so one of them always sees the other.

use crossbeam_utils::CachePadded;
use hashbrown::HashTable;

use super::prefetch::prefetch;
use crate::sync::{Arc, AtomicU32, Ordering, RwLock};

/// The references to an entry that nobody is reading: this index's and its owner's.
const UNPINNED_REFERENCES: usize = 2;

/// A table that empties shrinks, but not below this many entries.
const SMALL_TABLE: usize = 256;

pub(crate) trait Named {
    fn name(&self) -> &str;
    /// The keyed hash of the name.
    fn hash(&self) -> u64;
    /// The address that a reader will want first.
    fn contents_address(&self) -> usize;
}

struct Slot<T> {
    entry: Arc<T>,
    /// Kept here so that the entry and its contents can be fetched into the cache side by side.
    contents_address: usize,
}

pub(crate) struct HitIndex<T> {
    stripes: Box<[CachePadded<Stripe<T>>]>,
}

struct Stripe<T> {
    table: RwLock<HashTable<Slot<T>>>,
    /// Puts that were accepted without waiting, and that the table does not show yet.
    unsettled: AtomicU32,
}

pub(crate) fn is_pinned<T>(entry: &Arc<T>) -> bool {
    Arc::strong_count(entry) > UNPINNED_REFERENCES
}

impl<T: Named> HitIndex<T> {
    pub fn new(stripes: usize) -> Self {
        let stripe =
            |_| Stripe { table: RwLock::new(HashTable::new()), unsettled: AtomicU32::new(0) };
        Self {
            stripes: (0..stripes.next_power_of_two()).map(stripe).map(CachePadded::new).collect(),
        }
    }

    /// Looks at an entry, which stays in the index while `look` runs.
    #[inline]
    pub fn inspect<R>(&self, hash: u64, name: &str, look: impl FnOnce(&Arc<T>) -> R) -> Option<R> {
        let table = self.stripe(hash).table.read();
        table.find(hash, |slot| slot.entry.name() == name).map(|slot| look(&slot.entry))
    }

    /// Finds an entry, and pins it if it is `wanted`.
    #[inline]
    pub fn pin_if(&self, hash: u64, name: &str, wanted: impl FnOnce(&T) -> bool) -> Option<Arc<T>> {
        let table = self.stripe(hash).table.read();
        let is_named = |slot: &Slot<T>| {
            prefetch(slot.contents_address);
            slot.entry.name() == name
        };
        let entry = &table.find(hash, is_named)?.entry;
        wanted(entry).then(|| entry.clone())
    }

    /// Adds `entry`, and returns the one with its name that it replaced.
    pub fn insert(&self, entry: Arc<T>) -> Option<Arc<T>> {
        let hash = entry.hash();
        let mut table = self.stripe(hash).table.write();
        let new = Slot { contents_address: entry.contents_address(), entry };
        if let Some(old) = table.find_mut(hash, |old| old.entry.name() == new.entry.name()) {
            return Some(std::mem::replace(old, new).entry);
        }
        table.insert_unique(hash, new, |slot| slot.entry.hash());
        None
    }

    /// Removes `entry`, which is its owner's reference, unless it is pinned and `evicting` is set.
    pub fn remove(&self, entry: &Arc<T>, evicting: bool) -> bool {
        let hash = entry.hash();
        let mut table = self.stripe(hash).table.write();
        if evicting && is_pinned(entry) {
            return false;
        }
        let found = table.find_entry(hash, |slot| Arc::ptr_eq(&slot.entry, entry));
        let was_present = found.map(|found| found.remove()).is_ok();
        let room = SMALL_TABLE.max(2 * table.len());
        if table.num_buckets() > 4 * room {
            table.shrink_to(room, |slot| slot.entry.hash());
        }
        was_present
    }

    /// Whether the table shows every put that has been accepted for names with this hash.
    #[inline]
    pub fn is_settled(&self, hash: u64) -> bool {
        self.stripe(hash).unsettled.load(Ordering::Acquire) == 0
    }

    pub fn unsettle(&self, hash: u64) {
        self.stripe(hash).unsettled.fetch_add(1, Ordering::Relaxed);
    }

    pub fn settle(&self, hash: u64) {
        self.stripe(hash).unsettled.fetch_sub(1, Ordering::Release);
    }

    #[inline]
    fn stripe(&self, hash: u64) -> &Stripe<T> {
        // The table itself uses the lowest and the highest bits.
        &self.stripes[(hash >> 32) as usize & (self.stripes.len() - 1)]
    }
}
