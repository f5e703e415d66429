//! The blocks in memory and the puts under way, which any thread reads.
//!
//! An entry is pinned by holding a reference to it. A reader takes its reference under the stripe's read
//! lock, and eviction counts references under the write lock, so one of them always sees the other.
//!
//! A pending put hides the entry of its name, and an entry hides what is on disk. A reader holds the stripe's
//! lock while it looks further down, so it sees all three at one moment. Each change therefore only has to
//! write the lower layer before it clears the upper one.

use crossbeam_utils::CachePadded;
use hashbrown::HashTable;

use super::prefetch::prefetch;
use crate::arena::Pages;
use crate::sync::{Arc, RwLock};

/// The references to an entry that nobody is reading: this index's and its owner's.
const UNPINNED_REFERENCES: usize = 2;
/// A table that empties shrinks, but not below this many entries.
const SMALL_TABLE: usize = 64;

pub(crate) trait Named {
    fn name(&self) -> &[u8];
    /// The keyed hash of the name.
    fn hash(&self) -> u64;
}

/// A counted reference to an entry.
pub(crate) trait Counted: Named + Clone {
    fn references(&self) -> usize;
    fn is(&self, other: &Self) -> bool;
    /// The address that a reader will want first.
    fn contents_address(&self) -> usize;
}

/// `T` is an entry, and `W` a put on its way to the disk.
pub(crate) struct HitIndex<T, W> {
    stripes: Box<[LockedStripe<T, W>]>,
}

type LockedStripe<T, W> = CachePadded<RwLock<Stripe<T, W>>>;

struct Stripe<T, W> {
    entries: HashTable<Slot<T>, Pages>,
    pending: HashTable<Pending<T, W>>,
}

struct Slot<T> {
    entry: T,
    /// Kept here so that the entry and its contents can be fetched into the cache side by side.
    contents_address: usize,
}

/// The puts of one hash that its shard has not finished.
struct Pending<T, W> {
    hash: u64,
    /// How many are of each [`Queued`] kind.
    queued: [u32; 2],
    /// The last that has returned.
    accepted: Option<Accepted<T, W>>,
}

/// A put that has returned to its caller before its shard has seen it.
pub(crate) enum Accepted<T, W> {
    Entry(T),
    Write(Arc<W>),
}

/// A put that only its shard can decide.
#[derive(Clone, Copy)]
pub(crate) enum Queued {
    /// Its caller waits, so a read may still come before it.
    Awaited,
    /// Its caller has gone on, or it has a condition, so a read must queue behind it.
    Detached,
}

/// What a name holds above the disk.
pub(crate) enum Held<'a, T, W> {
    Nothing,
    Entry(&'a T),
    Accepted(&'a Accepted<T, W>),
    /// Only the shard knows.
    Unknown,
}

pub(crate) fn is_pinned<T: Counted>(entry: &T) -> bool {
    entry.references() > UNPINNED_REFERENCES
}

impl<T: Counted, W: Named> HitIndex<T, W> {
    pub fn new(stripes: usize) -> Self {
        let stripe = |_| {
            RwLock::new(Stripe { entries: HashTable::default(), pending: HashTable::new() }).into()
        };
        Self { stripes: (0..stripes.next_power_of_two()).map(stripe).collect() }
    }

    /// Shows a caller what a name holds, which does not change while `look` runs.
    #[inline]
    pub fn look<R>(&self, hash: u64, name: &str, look: impl FnOnce(Held<'_, T, W>) -> R) -> R {
        look(self.stripe(hash).read().held(hash, name.as_bytes()))
    }

    /// Shows the shard an entry. It ignores pending puts, which come later in its queue.
    pub fn inspect<R>(&self, hash: u64, name: &str, look: impl FnOnce(&T) -> R) -> Option<R> {
        self.stripe(hash).read().entry(hash, name.as_bytes()).map(look)
    }

    /// Makes a put readable if `send` queues it for its shard, which under this lock keeps the two in one
    /// order. `send` is told what the name holds, and whether a put that is awaited may yet change that.
    pub fn accept(
        &self,
        put: Accepted<T, W>,
        send: impl FnOnce(Held<'_, T, W>, bool) -> bool,
    ) -> bool {
        let (hash, name) = (put.named().hash(), put.named().name());
        let mut stripe = self.stripe(hash).write();
        let pending = stripe.pending.find(hash, |it| it.hash == hash);
        let is_contested = pending.is_some_and(|it| it.queued != [0; 2]);
        let held = stripe.held(hash, name);
        if matches!(held, Held::Unknown) || !send(held, is_contested) {
            return false;
        }
        let _superseded = stripe.change_pending(hash, |pending| pending.accepted.replace(put));
        drop(stripe);
        true
    }

    /// Stops showing an accepted write, which the disk's index now has.
    pub fn settle_write(&self, write: &Arc<W>) {
        let is_it =
            |it: &mut Accepted<T, W>| matches!(it, Accepted::Write(it) if Arc::ptr_eq(it, write));
        self.stripe(write.hash())
            .write()
            .change_pending(write.hash(), |it| it.accepted.take_if(is_it));
    }

    /// Notes a put before it is sent to its shard.
    pub fn enqueue(&self, hash: u64, kind: Queued) {
        self.stripe(hash).write().change_pending(hash, |it| it.queued[kind as usize] += 1);
    }

    pub fn dequeue(&self, hash: u64, kind: Queued) {
        self.stripe(hash).write().change_pending(hash, |it| it.queued[kind as usize] -= 1);
    }

    /// Adds `entry`, which is then no longer pending, and returns the one that it replaced.
    pub fn insert(&self, entry: T) -> Option<T> {
        let hash = entry.hash();
        let mut stripe = self.stripe(hash).write();
        if !stripe.pending.is_empty() {
            let is_it =
                |it: &mut Accepted<T, W>| matches!(it, Accepted::Entry(it) if it.is(&entry));
            stripe.change_pending(hash, |pending| pending.accepted.take_if(is_it));
        }
        let new = Slot { contents_address: entry.contents_address(), entry };
        if let Some(old) = stripe.entries.find_mut(hash, |old| old.entry.name() == new.entry.name())
        {
            return Some(std::mem::replace(old, new).entry);
        }
        stripe.entries.insert_unique(hash, new, |slot| slot.entry.hash());
        None
    }

    /// Removes `entry`, which is its owner's reference, unless it is pinned and `evicting` is set.
    pub fn remove(&self, entry: &T, evicting: bool) -> bool {
        let hash = entry.hash();
        let table = &mut self.stripe(hash).write().entries;
        if evicting && is_pinned(entry) {
            return false;
        }
        let found = table.find_entry(hash, |slot| slot.entry.is(entry));
        let was_present = found.map(|found| found.remove()).is_ok();
        let room = SMALL_TABLE.max(2 * table.len());
        if table.num_buckets() > 4 * room {
            table.shrink_to(room, |slot| slot.entry.hash());
        }
        was_present
    }

    /// Replaces an entry that is not pinned with what `relocate` makes of the only reference to it. It
    /// takes and returns the owner's.
    pub fn relocate(&self, entry: T, relocate: impl FnOnce(T) -> T) -> T {
        let hash = entry.hash();
        let table = &mut self.stripe(hash).write().entries;
        let found = table.find_entry(hash, |slot| slot.entry.is(&entry)).ok();
        let Some((slot, vacant)) = found.filter(|_| !is_pinned(&entry)).map(|it| it.remove())
        else {
            return entry;
        };
        drop(slot);
        let entry = relocate(entry);
        vacant.insert(Slot { contents_address: entry.contents_address(), entry: entry.clone() });
        entry
    }

    #[inline]
    fn stripe(&self, hash: u64) -> &RwLock<Stripe<T, W>> {
        // The table itself uses the lowest and the highest bits.
        &self.stripes[(hash >> 32) as usize & (self.stripes.len() - 1)]
    }
}

impl<T: Counted, W: Named> Stripe<T, W> {
    #[inline]
    fn held(&self, hash: u64, name: &[u8]) -> Held<'_, T, W> {
        if !self.pending.is_empty()
            && let Some(pending) = self.pending.find(hash, |it| it.hash == hash)
        {
            match &pending.accepted {
                _ if pending.queued[Queued::Detached as usize] > 0 => return Held::Unknown,
                Some(put) if put.named().name() == name => return Held::Accepted(put),
                Some(_) => return Held::Unknown,
                None => {}
            }
        }
        self.entry(hash, name).map_or(Held::Nothing, Held::Entry)
    }

    #[inline]
    fn entry(&self, hash: u64, name: &[u8]) -> Option<&T> {
        let is_named = |slot: &Slot<T>| {
            prefetch(slot.contents_address);
            slot.entry.name() == name
        };
        Some(&self.entries.find(hash, is_named)?.entry)
    }

    fn change_pending<R>(&mut self, hash: u64, change: impl FnOnce(&mut Pending<T, W>) -> R) -> R {
        let found = self.pending.entry(hash, |it| it.hash == hash, |it| it.hash);
        let mut pending = found.or_insert(Pending { hash, queued: [0; 2], accepted: None });
        let outcome = change(pending.get_mut());
        if pending.get().queued == [0; 2] && pending.get().accepted.is_none() {
            pending.remove();
        }
        outcome
    }
}

impl<T: Counted, W: Named> Accepted<T, W> {
    fn named(&self) -> &dyn Named {
        match self {
            Self::Entry(entry) => entry,
            Self::Write(write) => &**write,
        }
    }
}
