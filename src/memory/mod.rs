//! Spark's MemoryStore for one shard: its blocks in memory, and which of them to evict.
//!
//! [`MemoryStore`] owns the shard's arena and its order of eviction. The [`HitIndex`] and the
//! [`Ledger`] are shared by all shards. Every byte of an entry is charged to the ledger until its
//! last reader lets go, and a pinned entry is never evicted.
//!
//! Only the owning shard calls a store. Any thread may look an entry up in the index.

mod entry;

mod hit_index;
mod ledger;
mod order;
mod payloads;
mod prefetch;
mod queues;
mod recency;
mod slots;
mod stamp;
mod unrolling;
mod values;
mod write;

use std::ops::Range;
use std::sync::Arc;

use std::task::Waker;

use parking_lot::Mutex;
use smol_str::SmolStr;

pub(crate) use self::entry::{Contents, Demand, Entry, Label, Payload, Reservation};

pub(crate) use self::hit_index::Queued;
use self::hit_index::is_pinned;
pub(crate) use self::ledger::{Charge, Ledger};
use self::order::{Order, Resident, Walk};
pub(crate) use self::payloads::Payloads;
use self::queues::Queues;
use self::recency::Recency;
use self::slots::Slots;
pub(crate) use self::unrolling::UnrollTable;
pub(crate) use self::values::{Encoder, Rest, ValueList, Values};
pub(crate) use self::write::PendingWrite;
use crate::arena::{AddressSpace, SortedPairs};
use crate::limits::shard_share;
use crate::serial::Serial;
use crate::sorted_ids::SortedIds;
use crate::{BlockId, BlockKind, Error, MemoryMode, Result};

/// Freed memory that a shard keeps resident, so that the put after an eviction takes no page faults.
const WARM_BYTES: usize = 4 << 20;
const WARM_ENTRY_BYTES: usize = 2 << 20;
/// Cells are moved together once the free ones between them have grown by this fraction of the blocks' size,
/// and by at least this much.
const WASTE_FRACTION: u64 = 8;
const LEAST_WASTE_BYTES: u64 = 256 << 10;
/// The blocks that one tick looks at for that.
const DEFRAGMENT_BATCH: usize = 256;
/// The slots are renumbered once this many more than three quarters of them are free.
const LEAST_FREE_SLOTS: usize = 4096;

pub(crate) type HitIndex = hit_index::HitIndex<Entry, PendingWrite>;
pub(crate) type Accepted = hit_index::Accepted<Entry, PendingWrite>;
pub(crate) type Held<'a> = hit_index::Held<'a, Entry, PendingWrite>;

/// Blocks that could be evicted, in their order, and the budget that would free.
#[derive(Default)]
pub(crate) struct Victims {
    /// Their positions in the store, which are valid until it next changes.
    pub slots: Vec<usize>,
    pub gain: u64,
}

pub(crate) struct MemoryStore {
    shard: usize,
    index: Arc<HitIndex>,
    ledger: Arc<Ledger>,
    pub payloads: Arc<Mutex<Payloads>>,
    residents: Slots<Resident>,
    /// The slot that defragmenting has reached, and the waste that it last left.
    defragmenting: Option<usize>,
    waste_left: u64,
    order: Box<dyn Order>,
    /// The spills and scans under way, which need the residents to keep their slots.
    spills: usize,
    scans: usize,
    /// The blocks that have come during a scan, perhaps into slots that it had passed.
    newcomers: Vec<(SmolStr, Serial, Option<u64>)>,
    /// The expiry and slot of each block that has one.
    expiries: SortedPairs,
    pub sorted_ids: SortedIds,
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
    retired: Vec<Entry>,
}

impl MemoryStore {
    /// The address space for the stores of all `shards`.
    pub fn address_space(budget: u64, shards: usize) -> Result<AddressSpace> {
        // One shard can take the whole budget while another still has as many freed pages warm.
        let len = 2 * budget as usize + shards * 2 * (WARM_BYTES + WARM_ENTRY_BYTES);
        AddressSpace::new(len)
            .map_err(|cause| Error::io("reserve address space for the memory budget", cause))
    }

    /// `owner` is woken when a reader lets go of a block that has left the store.
    pub fn new(
        shard: usize,
        index: Arc<HitIndex>,
        ledger: Arc<Ledger>,
        space: AddressSpace,
        owner: Waker,
        is_cache: bool,
    ) -> Self {
        Self {
            shard,
            index,
            payloads: Arc::new(Mutex::new(Payloads::new(shard, space, owner, &ledger, is_cache))),
            ledger,
            residents: Slots::new(),
            defragmenting: None,
            waste_left: 0,
            order: if is_cache { Box::<Queues>::default() } else { Box::<Recency>::default() },
            spills: 0,
            scans: 0,
            newcomers: Vec::new(),
            expiries: SortedPairs::default(),
            sorted_ids: SortedIds::default(),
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
        self.on_disk -= usize::from(entry.swap_is_on_disk(is_on_disk));
    }

    #[inline]
    pub fn next_expiry(&self) -> Option<u64> {
        self.expiries.next(None).map(|(expiry, _)| expiry)
    }

    /// The block that expires first, if it has by `now`.
    pub fn first_expired(&self, now: u64) -> Option<BlockId> {
        let (_, slot) = self.expiries.next(None).filter(|&(expiry, _)| expiry <= now)?;
        BlockId::new(self.entry(slot as usize).id()).ok()
    }

    pub fn payload_bytes(&self) -> u64 {
        self.payload_bytes
    }

    pub fn on_heap_bytes(&self) -> u64 {
        self.on_heap_bytes
    }

    /// Starts a scan, and gives the number of slots that it must [`visit`](Self::visit).
    pub fn begin_scan(&mut self) -> usize {
        self.scans += 1;
        self.residents.end()
    }

    pub fn visit(&self, slots: Range<usize>) -> impl Iterator<Item = &Entry> {
        slots.filter_map(|slot| Some(&self.residents.get(slot)?.entry))
    }

    /// Adds the blocks in these slots of a scan to the [`SortedIds`].
    pub fn sort_ids(&mut self, slots: Range<usize>) {
        for resident in slots.filter_map(|slot| self.residents.get(slot)) {
            self.sorted_ids.insert(resident.entry.id());
        }
    }

    /// Gives the id, version and expiry of each block that the scan may have missed.
    pub fn end_scan(&mut self) -> Vec<(SmolStr, Serial, Option<u64>)> {
        self.scans -= 1;
        if self.scans == 0 { std::mem::take(&mut self.newcomers) } else { self.newcomers.clone() }
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    pub fn take_retired(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.retired)
    }

    pub fn entry(&self, slot: usize) -> &Entry {
        &self.residents[slot].entry
    }

    pub fn slot_of(&self, hash: u64, name: &str) -> Option<usize> {
        self.index.inspect(hash, name, |entry| entry.slot())
    }

    /// Takes back what readers have let go of. Freed memory stays resident while the budget has room
    /// for it, because faulting it in again costs more than copying a block into it.
    pub fn tidy(&mut self) {
        self.payloads.lock().collect();
        self.renumber_slots();
        self.order.trim(self.residents.len());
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
        let Payloads { arena, entries, .. } = &mut *self.payloads.lock();
        let [warm, warm_entries] =
            [WARM_BYTES, WARM_ENTRY_BYTES].map(|it| shard_share(it, self.ledger.shards()));
        entries.trim(warm_entries);
        arena.trim(warm + most as usize);
        let spare = arena.warm_bytes().saturating_sub(warm) as u64;
        self.ledger.change_spare(self.spare_bytes, spare);
        (self.spare_bytes, self.idle_bytes) = (spare, self.idle_bytes.min(spare));
    }

    /// Makes `contents` the block `label.id`, in one step for readers.
    pub fn commit(&mut self, label: Label<'_>, version: Serial, contents: Contents) -> Entry {
        let make_entry = self.payloads.lock().place_entry(label);
        let entry = make_entry(contents);
        self.adopt(entry.clone(), version);
        entry
    }

    /// The same for an entry that has been made already.
    pub fn adopt(&mut self, entry: Entry, version: Serial) {
        entry.set_version(version);
        let replaced = self.index.insert(entry.clone()).map(|replaced| replaced.slot());
        let old = replaced.map(|slot| &self.residents[slot]);
        let queued_at = self.order.place(&entry, old, self.residents.len());
        self.enter(Resident {
            entry: entry.clone(),
            queued_at,
            rdd: BlockKind::of(entry.id()).rdd(),
        });
        self.sorted_ids.insert(entry.id());
        if self.scans > 0 {
            self.newcomers.push((entry.id().into(), version, entry.expires_at()));
        }
        self.payload_bytes += entry.len() as u64;
        self.on_heap_bytes += heap_len(&entry);
        self.footprint_bytes += entry.footprint();
        replaced.map(|slot| self.forget(slot));
        self.publish();
    }

    /// Removes a block. Readers that hold it keep its bytes.
    pub fn remove(&mut self, slot: usize) {
        self.index.remove(self.entry(slot), false);
        self.sorted_ids.remove(self.residents[slot].entry.id());
        self.forget(slot);
    }

    /// Removes a block unless a reader has pinned it, and adds what that frees to `proceeds`.
    pub fn evict(&mut self, slot: usize, proceeds: &mut Charge) -> bool {
        if !self.index.remove(self.entry(slot), true) {
            return false;
        }
        self.sorted_ids.remove(self.residents[slot].entry.id());
        self.order.note_evicted(&self.residents[slot], self.residents.len());
        let entry = self.forget(slot);
        // A caller that allocated in between would return the freed pages to the budget.
        let mut payloads = self.payloads.lock();
        entry.and_then(Entry::into_charge).into_iter().for_each(|charge| proceeds.absorb(charge));
        payloads.collect_into(proceeds);
        true
    }

    /// Takes a block out of the eviction order while it is spilled, or puts it back in its place.
    /// Every put would otherwise walk past all the others' victims.
    pub fn set_aside(&mut self, slot: usize, aside: bool) {
        if aside {
            self.order.remove(slot, &self.residents[slot]);
            self.spills += 1;
        } else {
            self.order.insert(slot, &self.residents[slot]);
            self.spills -= 1;
        }
    }

    /// The next blocks whose eviction would free `wanted` bytes for `demand`, or all that may be evicted
    /// if that is less. Evicts nothing. `misses` counts the shard's reads that found nothing.
    pub fn choose_victims(
        &mut self,
        wanted: u64,
        demand: Demand,
        misses: &dyn Fn() -> u64,
        mut may_evict: impl FnMut(&Entry) -> bool,
    ) -> Victims {
        let mut payloads = self.payloads.lock();
        payloads.collect();
        let (mut forecast, mut overhead) = (payloads.arena.forecast(demand.payload), 0);
        let mut walk =
            Walk { rdd: demand.rdd, ..self.order.begin_walk(self.residents.len(), misses) };
        let mut victims = Victims::default();
        while victims.gain < wanted
            && let Some(slot) = self.order.next(&mut walk, &mut self.residents)
        {
            let entry = &self.residents[slot].entry;
            if is_pinned(entry) || !may_evict(entry) {
                continue;
            }
            entry.arena_pieces().iter().for_each(|piece| forecast.add(piece));
            overhead += entry.charged_bytes();
            victims.slots.push(slot);
            victims.gain = forecast.gain_bytes() as u64 + overhead;
        }
        victims
    }

    /// Moves some small blocks from sparse pages into fuller ones, if removals have left many cells free. It
    /// says whether it should be called again.
    pub fn defragment(&mut self) -> bool {
        let mut payloads = self.payloads.lock();
        let waste = payloads.wasted_bytes();
        self.waste_left = self.waste_left.min(waste);
        let is_due =
            waste - self.waste_left >= LEAST_WASTE_BYTES.max(self.footprint_bytes / WASTE_FRACTION);
        let Some(first) = self.defragmenting.or(is_due.then_some(0)) else { return false };
        for slot in first..first + DEFRAGMENT_BATCH {
            if let Some(Resident { entry, .. }) = self.residents.get(slot)
                && !is_pinned(entry)
                && let Some((piece, cell)) = payloads.better_places(entry)
            {
                // The slot that is freed last is used first, so the entry gets its own back.
                let resident = self.residents.remove(slot);
                let entry =
                    self.index.relocate(resident.entry, |entry| entry.relocate(piece, cell));
                self.residents.insert(Resident { entry, ..resident });
            }
        }
        self.defragmenting =
            Some(first + DEFRAGMENT_BATCH).filter(|&next| next < self.residents.end());
        if self.defragmenting.is_none() {
            payloads.collect();
            self.waste_left = payloads.wasted_bytes();
        }
        true
    }

    /// Frees the slots of blocks that have gone. Their budget can now pay for payloads, so the process
    /// would otherwise exceed it.
    fn renumber_slots(&mut self) {
        if self.spills + self.scans == 0 && self.residents.end() > 4 * self.len() + LEAST_FREE_SLOTS
        {
            for slot in 0..self.residents.end() {
                self.residents.get(slot).inspect(|resident| self.order.remove(slot, resident));
            }
            self.expiries = SortedPairs::default();
            self.defragmenting = self.defragmenting.and(Some(0));
            self.residents.drain().for_each(|resident| self.enter(resident));
        }
    }

    /// Gives a resident a slot, and its places in the orders of eviction and expiry.
    fn enter(&mut self, resident: Resident) {
        let expires_at = resident.entry.expires_at();
        let slot = self.residents.insert(resident);
        self.entry(slot).move_to(slot);
        self.order.insert(slot, &self.residents[slot]);
        expires_at.map(|expiry| self.expiries.insert((expiry, slot as u64)));
    }

    /// Drops the owner's records of an entry that has left the index, and returns it unless it is
    /// retired.
    fn forget(&mut self, slot: usize) -> Option<Entry> {
        self.order.remove(slot, &self.residents[slot]);
        let entry = self.residents.remove(slot).entry;
        if let Some(expiry) = entry.expires_at() {
            self.expiries.remove((expiry, slot as u64));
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
        let mut payloads = self.payloads.lock();
        payloads.collect();
        payloads.arena.trim(0);
        payloads.entries.trim(0);
        drop(payloads);
        self.keep_spare(0);
    }
}
