//! Spark's MemoryStore for one shard: its blocks in memory, and which of them to evict.
//!
//! [`MemoryStore`] owns the shard's arena and its recency order. The [`HitIndex`] and the
//! [`Ledger`] are shared by all shards. Every byte of an entry is charged to the ledger until its
//! last reader lets go, and a pinned entry is never evicted.
//!
//! Only the owning shard calls a store. Any thread may look an entry up in the index.

mod entry;
mod heap;
mod hit_counts;
mod hit_index;
mod ledger;
mod prefetch;
mod stamp;
mod unrolling;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use slab::Slab;

pub(crate) use self::entry::{Contents, Entry, Label, Payload, Reservation};
pub(crate) use self::hit_counts::HitCounts;
pub(crate) use self::hit_index::HitIndex;
use self::hit_index::is_pinned;
pub(crate) use self::ledger::{Charge, Ledger};
pub(crate) use self::unrolling::UnrollTable;
pub(crate) use self::values::{Encoder, Rest, ValueList, Values};
use crate::arena::{AddressSpace, Arena};
use crate::serial::Serial;
use crate::{BlockId, Error, MemoryMode, Result};

/// Freed memory that a shard keeps resident, so that the put after an eviction takes no page faults.
const WARM_BYTES: usize = 4 << 20;

/// The memory that a new block needs.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub payload: usize,
    pub overhead: usize,
    /// The RDD being stored. Evicting its other partitions would only make it thrash.
    pub rdd: Option<u32>,
}

impl Demand {
    pub fn for_block(label: Label<'_>, payload: usize) -> Self {
        Self { payload, overhead: label.overhead(), rdd: label.id.rdd() }
    }
}

/// Blocks that could be evicted, least recently used first, and the budget that would free.
#[derive(Default)]
pub(crate) struct Victims {
    /// Their positions in the store, which are valid until it next changes.
    pub slots: Vec<usize>,
    pub gain: u64,
}

pub(crate) struct MemoryStore {
    shard: usize,
    index: Arc<HitIndex<Entry>>,
    ledger: Arc<Ledger>,
    arena: Arena,
    /// Pays for the arena's pages in use.
    pages: Charge,
    residents: Slab<Resident>,
    /// The most residents since the heap was last trimmed.
    peak_len: usize,
    /// Each resident's last use as of when it was queued, and its slot.
    recency: BTreeSet<(u64, usize)>,
    partitions_by_rdd: BTreeMap<u32, usize>,
    expiries: BTreeSet<(u64, BlockId)>,
    /// The residents that are on disk too.
    on_disk: usize,
    /// The freed memory that stays resident beyond [`WARM_BYTES`], as last reported to the ledger.
    spare_bytes: u64,
    /// The least of that since the last [`release_idle`](Self::release_idle).
    idle_bytes: u64,
    payload_bytes: u64,
    on_heap_bytes: u64,
    footprint_bytes: u64,
    /// Entries of values that have left the store, and that must be dropped on another thread.
    retired: Vec<Arc<Entry>>,
}

struct Resident {
    entry: Arc<Entry>,
    queued_at: u64,
    rdd: Option<u32>,
}

impl MemoryStore {
    /// The address space for the stores of all `shards`.
    pub fn address_space(budget: u64, shards: usize) -> Result<AddressSpace> {
        // One shard can take the whole budget while another still has as many freed pages warm.
        let len = 2 * budget as usize + shards * 2 * WARM_BYTES;
        AddressSpace::new(len)
            .map_err(|cause| Error::io("reserve address space for the memory budget", cause))
    }

    /// `owner` is woken when a reader lets go of a block that has left the store.
    pub fn new(
        shard: usize,
        index: Arc<HitIndex<Entry>>,
        ledger: Arc<Ledger>,
        space: AddressSpace,
        owner: Waker,
    ) -> Self {
        Self {
            shard,
            index,
            pages: Charge::empty(&ledger),
            ledger,
            arena: Arena::elastic(space, owner),
            residents: Slab::new(),
            peak_len: 0,
            recency: BTreeSet::new(),
            partitions_by_rdd: BTreeMap::new(),
            expiries: BTreeSet::new(),
            on_disk: 0,
            spare_bytes: 0,
            idle_bytes: 0,
            payload_bytes: 0,
            on_heap_bytes: 0,
            footprint_bytes: 0,
            retired: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.residents.len()
    }

    /// The number of blocks that are nowhere else.
    pub fn only_copies(&self) -> usize {
        self.len() - self.on_disk
    }

    /// Notes whether a resident is on disk too. A new one is not.
    pub fn set_on_disk(&mut self, entry: &Entry, is_on_disk: bool) {
        self.on_disk += usize::from(is_on_disk);
        self.on_disk -= usize::from(entry.is_on_disk.swap(is_on_disk, Relaxed));
    }

    #[inline]
    pub fn next_expiry(&self) -> Option<u64> {
        self.expiries.first().map(|(expiry, _)| *expiry)
    }

    /// The block that expires first, if it has by `now`.
    pub fn first_expired(&self, now: u64) -> Option<BlockId> {
        self.expiries.first().filter(|(expiry, _)| *expiry <= now).map(|(_, id)| id.clone())
    }

    pub fn payload_bytes(&self) -> u64 {
        self.payload_bytes
    }

    pub fn on_heap_bytes(&self) -> u64 {
        self.on_heap_bytes
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.residents.iter().map(|(_, resident)| &*resident.entry)
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    pub fn take_retired(&mut self) -> Vec<Arc<Entry>> {
        std::mem::take(&mut self.retired)
    }

    pub fn entry(&self, slot: usize) -> &Arc<Entry> {
        &self.residents[slot].entry
    }

    pub fn slot_of(&self, hash: u64, name: &str) -> Option<usize> {
        self.index.inspect(hash, name, |entry| entry.slot())
    }

    /// Takes back what readers have let go of. Freed memory stays resident while the budget has room
    /// for it, because faulting it in again costs more than copying a block into it.
    pub fn tidy(&mut self) {
        self.collect();
        self.release_overhead();
        self.keep_spare(self.ledger.spare_share());
    }

    pub fn has_spare(&self) -> bool {
        self.spare_bytes > 0
    }

    /// Returns to the kernel the spare memory that has gone unused since the last call.
    pub fn release_idle(&mut self) {
        self.keep_spare(self.spare_bytes - self.idle_bytes);
        self.idle_bytes = self.spare_bytes;
    }

    fn keep_spare(&mut self, most: u64) {
        self.arena.trim(WARM_BYTES + most as usize);
        let spare = self.arena.warm_bytes().saturating_sub(WARM_BYTES) as u64;
        self.ledger.change_spare(self.spare_bytes, spare);
        (self.spare_bytes, self.idle_bytes) = (spare, self.idle_bytes.min(spare));
    }

    /// The budget that `demand` would take now.
    pub fn cost(&mut self, demand: Demand) -> u64 {
        self.collect();
        (self.arena.cost(demand.payload) + demand.overhead) as u64
    }

    /// Allocates the memory for `demand`. `payment` must cover its [`cost`](Self::cost).
    pub fn reserve(&mut self, demand: Demand, mut payment: Charge) -> Option<Reservation> {
        let pieces = self.arena.allocate(demand.payload)?;
        let unpaid = self.arena.used_bytes() as u64 - self.pages.bytes();
        self.pages.take_from(&mut payment, unpaid);
        payment.shrink_to(demand.overhead as u64);
        Some(Reservation { pieces, overhead: payment })
    }

    /// Makes `contents` the block `label.id`, in one step for readers.
    pub fn commit(&mut self, label: Label<'_>, version: Serial, contents: Contents) -> Arc<Entry> {
        let slot = self.residents.vacant_key();
        let entry = Arc::new(Entry::new(label, version, contents, self.shard, slot));
        let (queued_at, rdd) = (entry.last_used(), label.id.rdd());
        self.residents.insert(Resident { entry: entry.clone(), queued_at, rdd });
        self.recency.insert((queued_at, slot));
        if let Some(rdd) = rdd {
            *self.partitions_by_rdd.entry(rdd).or_default() += 1;
        }
        self.payload_bytes += entry.len() as u64;
        self.on_heap_bytes += heap_len(&entry);
        self.footprint_bytes += entry.footprint();
        if let Some(replaced) = self.index.insert(entry.clone()) {
            self.forget(replaced.slot());
        }
        self.expiries.extend(entry.expires_at().map(|expiry| (expiry, label.id.clone())));
        self.peak_len = self.peak_len.max(self.len());
        self.publish();
        entry
    }

    /// Removes a block. Readers that hold it keep its bytes.
    pub fn remove(&mut self, slot: usize) {
        self.index.remove(self.entry(slot), false);
        self.forget(slot);
    }

    /// Removes a block unless a reader has pinned it, and adds what that frees to `proceeds`.
    pub fn evict(&mut self, slot: usize, proceeds: &mut Charge) -> bool {
        if !self.index.remove(self.entry(slot), true) {
            return false;
        }
        if let Some(entry) = self.forget(slot).and_then(Arc::into_inner) {
            proceeds.absorb(entry.into_charge());
        }
        self.arena.collect();
        let freed = self.pages.bytes() - self.arena.used_bytes() as u64;
        proceeds.take_from(&mut self.pages, freed);
        true
    }

    /// Takes a block out of the eviction order while it is spilled, or puts it back in its place.
    /// Every put would otherwise walk past all the others' victims.
    pub fn set_aside(&mut self, slot: usize, aside: bool) {
        let place = (self.residents[slot].queued_at, slot);
        if aside {
            self.recency.remove(&place)
        } else {
            self.recency.insert(place)
        };
    }

    /// The least recently used blocks whose eviction would free `wanted` bytes for `demand`, or all
    /// that may be evicted if that is less. Evicts nothing.
    pub fn choose_victims(
        &mut self,
        wanted: u64,
        demand: Demand,
        mut may_evict: impl FnMut(&Entry) -> bool,
    ) -> Victims {
        self.collect();
        let mut victims = Victims::default();
        // Caching an RDD that is larger than memory would otherwise scan it all for each partition.
        if demand.rdd.and_then(|rdd| self.partitions_by_rdd.get(&rdd))
            == Some(&self.residents.len())
        {
            return victims;
        }
        let (mut forecast, mut overhead) = (self.arena.forecast(demand.payload), 0);
        let (started, mut walk) = (stamp::now(), self.recency.range(..));
        while victims.gain < wanted
            && let Some(&(queued_at, slot)) = walk.next()
        {
            let resident = &mut self.residents[slot];
            let last_used = resident.entry.last_used();
            // An entry that was read since it was queued moves to its new place. It moves once per
            // walk, or busy readers could keep the walk going for ever.
            if last_used > queued_at && queued_at < started {
                resident.queued_at = last_used;
                self.recency.remove(&(queued_at, slot));
                self.recency.insert((last_used, slot));
                walk = self.recency.range((queued_at, slot)..);
                continue;
            }
            let protected = resident.rdd.is_some() && resident.rdd == demand.rdd;
            if protected || is_pinned(&resident.entry) || !may_evict(&resident.entry) {
                continue;
            }
            resident.entry.arena_pieces().iter().for_each(|piece| forecast.add(piece));
            overhead += resident.entry.charge.bytes();
            victims.slots.push(slot);
            victims.gain = forecast.gain_bytes() as u64 + overhead;
        }
        victims
    }

    /// Frees the heap that removed entries took. Their budget can now pay for arena pages, so the
    /// process would otherwise exceed it.
    fn release_overhead(&mut self) {
        // A spill holds on to its victim's slot.
        let is_spilling = self.recency.len() < self.len();
        if !is_spilling && self.residents.capacity() > 4 * self.len() + heap::WORTHWHILE_ENTRIES {
            self.residents.compact(|resident, from, to| {
                resident.entry.move_to(to);
                self.recency.remove(&(resident.queued_at, from));
                self.recency.insert((resident.queued_at, to))
            });
        }
        if self.peak_len - self.len() > heap::WORTHWHILE_ENTRIES.max(self.peak_len / 8) {
            self.peak_len = self.len();
            heap::trim_soon();
        }
    }

    fn collect(&mut self) {
        self.arena.collect();
        self.pages.shrink_to(self.arena.used_bytes() as u64);
    }

    /// Drops the owner's records of an entry that has left the index, and returns it unless it is
    /// retired.
    fn forget(&mut self, slot: usize) -> Option<Arc<Entry>> {
        let Resident { entry, queued_at, rdd } = self.residents.remove(slot);
        self.recency.remove(&(queued_at, slot));
        if let Some(rdd) = rdd
            && let Some(partitions) = self.partitions_by_rdd.get_mut(&rdd)
        {
            *partitions -= 1;
            if *partitions == 0 {
                self.partitions_by_rdd.remove(&rdd);
            }
        }
        if let Some(expiry) = entry.expires_at() {
            self.expiries.remove(&(expiry, entry.label().id.clone()));
        }
        self.set_on_disk(&entry, false);
        self.payload_bytes -= entry.len() as u64;
        self.on_heap_bytes -= heap_len(&entry);
        self.footprint_bytes -= entry.footprint();
        self.publish();
        if entry.values().is_none() {
            return Some(entry);
        }
        self.retired.push(entry);
        None
    }

    fn publish(&self) {
        self.ledger.publish(self.shard, self.footprint_bytes);
    }
}

fn heap_len(entry: &Entry) -> u64 {
    if entry.mode() == MemoryMode::OnHeap { entry.len() as u64 } else { 0 }
}

impl Drop for MemoryStore {
    /// A shard that has ended serves no more hits, and keeps no memory but what readers hold.
    fn drop(&mut self) {
        for resident in self.residents.drain() {
            self.index.remove(&resident.entry, false);
        }
        self.ledger.publish(self.shard, 0);
        self.arena.collect();
        self.arena.trim(0);
        self.keep_spare(0);
    }
}
