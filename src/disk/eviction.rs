//! A cache at its quota: which blocks leave the disk.
//!
//! A hand sweeps the segments, oldest first. It spares the blocks that have been read since it last
//! passed, buries the rest, and compacts the segment, which moves the spared ones to the end of the
//! log. A segment with few cold blocks stays where it is, and goes to the back of the queue.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use futures_lite::future::yield_now;
use smol_str::SmolStr;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use super::compaction::OldestDead;
use super::format::Serial;
use super::format::body::Layout;
use super::format::record::{Namespace, Record, footprint, is_protected};
use super::index::Location;
use super::key::Key;
use super::segment::{Phase, Segment};
use super::site::Site;
use super::space::Right;
use super::{DiskSettings, DiskStore};
use crate::arena::PAGE;
use crate::stats::DiskUsage;
use crate::{Error, ErrorKind, Result};

/// Garbage goes before any block does, if it is this fraction of a segment. Chasing less would
/// rewrite the cache many times over.
const GARBAGE_FRACTION: u64 = 4;

/// A segment is rewritten if this fraction of its packed blocks is cold.
const COLD_FRACTION: u64 = 8;

/// The last puts, up to one or two such fractions of a shard, have had no chance to be read.
const YOUNG_FRACTION: u64 = 8;

/// Tombstones may take this fraction of what blocks do, before the puts that they hide are purged.
const TOMBSTONE_FRACTION: u64 = 8;

/// Blocks looked at before the shard's other work gets a turn.
const BATCH: usize = 1024;

/// The copies of blocks that a shard keeps in memory.
pub(crate) trait Copies {
    /// Whether the copy has been read since this was last asked.
    fn was_read(&self, id: &str) -> bool;
    fn discard(&self, id: &str);
}

/// What a cache's shards share.
pub(super) struct Cache {
    quota: u64,
    /// Eviction starts this far below the quota, so that puts seldom wait for it.
    headroom: u64,
    /// What each shard could evict.
    holdings: Vec<Holding>,
    /// Pages of own files that are being written. Those cannot be evicted, so they must never fill
    /// the quota.
    unfinished: Semaphore,
}

#[derive(Default)]
#[repr(align(64))]
struct Holding(AtomicU64);

/// One shard's state of eviction.
pub(super) struct Hand {
    evictable_bytes: Cell<u64>,
    /// Versions from the first of these on are young. The second is next in line.
    young_from: Cell<[Serial; 2]>,
    put_since: Cell<u64>,
    /// Cold blocks in own files, oldest first. One segment can name a whole cache of them.
    cold_files: RefCell<VecDeque<Victim>>,
}

struct Victim {
    id: SmolStr,
    version: Serial,
    bytes: u64,
    dir: usize,
}

/// One search for blocks to evict.
#[derive(Clone, Copy)]
struct Search<'a> {
    copies: &'a dyn Copies,
    /// Readers can heat blocks as fast as the hand cools them, so in the end it takes any.
    spares_hot: bool,
}

impl Cache {
    pub fn new(settings: DiskSettings) -> Option<Self> {
        let quota = settings.quota.filter(|_| settings.is_cache)?;
        let lanes = (settings.placement.shards * settings.placement.dirs) as u64;
        Some(Self {
            quota,
            headroom: (2 * lanes * settings.segment_size).min(quota / 16),
            holdings: (0..settings.placement.shards).map(|_| Holding::default()).collect(),
            unfinished: Semaphore::new(unfinished_pages(quota) as usize),
        })
    }

    pub fn can_evict(&self) -> bool {
        self.largest_holding() > 0
    }

    fn largest_holding(&self) -> u64 {
        self.holdings.iter().map(|it| it.0.load(SeqCst)).max().unwrap_or(0)
    }

    /// Refuses a block before the whole cache is evicted for it in vain.
    pub fn check_size(&self, size: u64) -> Result<()> {
        if size <= self.quota / 2 {
            return Ok(());
        }
        let message = format!("a block may take half of the cache's quota of {} bytes", self.quota);
        Err(Error::new(ErrorKind::DiskFull, message))
    }

    /// Waits until an own file of this size may be written.
    pub async fn admit(&self, size: u64) -> Option<SemaphorePermit<'_>> {
        let pages = size.div_ceil(PAGE as u64).min(unfinished_pages(self.quota).into());
        self.unfinished.acquire_many(pages as u32).await.ok()
    }
}

fn unfinished_pages(quota: u64) -> u32 {
    (quota / 4 / PAGE as u64).try_into().unwrap_or(u32::MAX)
}

impl Hand {
    pub fn new(epoch: u32) -> Self {
        Self {
            evictable_bytes: 0.into(),
            young_from: [Serial { epoch, counter: 0 }; 2].into(),
            put_since: 0.into(),
            cold_files: RefCell::default(),
        }
    }

    /// Notes that the put `old`, if any, has given way to `record`.
    pub fn note_change(&self, site: &Site, record: &Record<'_>, old: Option<Location>) {
        let Some(cache) = site.store.cache.as_ref().filter(|_| record.namespace == Namespace::User)
        else {
            return;
        };
        let new = record.put.filter(|_| is_evictable(record));
        let old = old.filter(|old| !is_protected(record.id, old.extension()));
        let gained = new.map_or(0, |put| weight(record.id, put.layout()));
        let lost = old.map_or(0, |old| weight(record.id, old.layout()));
        self.evictable_bytes.update(|bytes| bytes + gained - lost);
        cache.holdings[site.shard].0.store(self.evictable_bytes.get(), SeqCst);

        let [_, next] = self.young_from.get();
        if record.version >= next && old.is_none_or(|old| old.version() != record.version) {
            self.put_since.update(|bytes| bytes + gained);
            if self.put_since.get() > self.evictable_bytes.get() / YOUNG_FRACTION {
                self.young_from.set([next, record.version]);
                self.put_since.set(0);
            }
        }
    }
}

pub(super) fn is_evictable(record: &Record<'_>) -> bool {
    record.namespace == Namespace::User
        && record.put.is_some_and(|put| !is_protected(record.id, put.extension))
}

/// The space that a block takes, in its segment and its own file.
fn weight(id: &str, layout: Layout) -> u64 {
    footprint(id, layout, false, false) + if layout.packed { 0 } else { layout.size }
}

impl DiskStore {
    /// Has the shards evict, if this is a cache that is close to its quota.
    pub(super) fn mind_headroom(&self) {
        if self.lacks_headroom() {
            self.site.store.compactors.iter().for_each(Notify::notify_one);
        }
    }

    /// Evicts ahead of need. `true` if that freed something.
    pub(super) async fn regain_headroom(&self, copies: &dyn Copies) -> Result<bool> {
        if !self.lacks_headroom() || self.hand.evictable_bytes.get() == 0 {
            return Ok(false);
        }
        self.reap().await?;
        let _turn = self.compaction.turn.lock().await;
        let has_freed = self.lacks_headroom() && self.make_way(copies).await?;
        if has_freed {
            // Another shard may hold the most now.
            self.mind_headroom();
        }
        Ok(has_freed)
    }

    /// Frees some of a cache, unless that is for a larger shard to do. `true` if it did. The caller
    /// holds the compaction's turn.
    pub(super) async fn make_way(&self, copies: &dyn Copies) -> Result<bool> {
        let Some(cache) = &self.site.store.cache else { return Ok(false) };
        if let Some(victim) = self.most_gainful(GARBAGE_FRACTION) {
            match self.pass_over_if_at_fault(&victim, self.compact_segment(&victim).await) {
                // Evicting own files takes next to no room.
                Err(error) if error.kind() == ErrorKind::DiskFull => {}
                outcome => return outcome.map(|()| true),
            }
        }
        let most = cache.largest_holding();
        if self.hand.evictable_bytes.get() < most - most / 4 {
            return Ok(false);
        }
        let outcome = self.evict(copies).await;
        match outcome {
            // A reader may still hold an evicted file, but the writer has reason to ask again.
            Ok(true) => self.site.store.relief.note_gain(),
            _ => self.stand_aside(),
        }
        outcome
    }

    /// This shard cannot evict, so smaller ones must not leave that to it.
    pub(super) fn stand_aside(&self) {
        if let Some(cache) = &self.site.store.cache {
            cache.holdings[self.site.shard].0.store(0, SeqCst);
        }
    }

    fn lacks_headroom(&self) -> bool {
        let store = &self.site.store;
        store.cache.as_ref().is_some_and(|it| store.used_bytes() > it.quota - it.headroom)
    }

    async fn evict(&self, copies: &dyn Copies) -> Result<bool> {
        // Puts that wait for their sync take space, and cannot be evicted yet.
        for segment in self.all_segments() {
            if self.hand.evictable_bytes.get() == 0 {
                segment.staged.wait_for_none().await;
            }
        }
        self.purge_for_tombstones().await?;
        let lap = self.site.segments.borrow().len();
        for step in 0..=3 * lap {
            let search = Search { copies, spares_hot: step < 2 * lap };
            if self.hand.evictable_bytes.get() == 0 || self.stopping.get() {
                break;
            }
            if self.evict_files(search).await? {
                return Ok(true);
            }
            let Some(segment) = self.next_to_sweep() else { break };
            match self.sweep(&segment, search).await {
                Ok(true) => return Ok(true),
                outcome => self.pass_over_if_at_fault(&segment, outcome.map(drop))?,
            }
        }
        Ok(false)
    }

    /// One dead put in a hot segment keeps every later tombstone, and a cache makes them for ever.
    async fn purge_for_tombstones(&self) -> Result<()> {
        self.forget_deleted_segments();
        let (oldest, segments) = (OldestDead::of(&self.site), self.all_segments());
        let needed: u64 = segments.iter().map(|it| oldest.kept(it) - it.live_bytes.get()).sum();
        match segments.iter().find(|it| oldest.is_in(it) && self.may_compact(it)) {
            Some(victim) if needed > self.hand.evictable_bytes.get() / TOMBSTONE_FRACTION => {
                self.pass_over_if_at_fault(victim, self.compact_segment(victim).await)
            }
            _ => Ok(()),
        }
    }

    fn next_to_sweep(&self) -> Option<Rc<Segment>> {
        let may_sweep = |segment: &&Rc<Segment>| {
            matches!(segment.phase.get(), Phase::Open | Phase::Sealed)
                && segment.live_bytes.get() > 0
                && self.may_free(segment.file.dir, segment.file.serial)
        };
        let segments = self.site.segments.borrow();
        let candidates = segments.iter().map(|(_, segment)| segment).filter(may_sweep);
        candidates.min_by_key(|segment| segment.swept.get()).cloned()
    }

    /// Cools the blocks of `segment`, and evicts the packed ones that were cold. `true` if it did.
    async fn sweep(&self, segment: &Rc<Segment>, search: Search<'_>) -> Result<bool> {
        segment.swept.set(self.site.next_serial());
        if segment.phase.get() == Phase::Open {
            self.lanes[segment.file.dir].seal().await?;
        }
        segment.staged.wait_for_none().await;
        let catalog = self.read_catalog(segment).await?;
        let (mut packed, mut files, mut packed_bytes) = (Vec::new(), Vec::new(), 0);
        for (number, record) in catalog.records().flatten().enumerate() {
            if number % BATCH == BATCH - 1 {
                yield_now().await;
            }
            if let Some(put) = record.put
                && self.is_current(&record, segment)
                && is_evictable(&record)
            {
                let (version, bytes) = (record.version, weight(record.id, put.layout()));
                let victim = Victim { id: record.id.into(), version, bytes, dir: segment.file.dir };
                packed_bytes += if put.file.is_none() { bytes } else { 0 };
                if self.is_cold(&victim, search) {
                    if put.file.is_none() { &mut packed } else { &mut files }.push(victim);
                }
            }
        }
        // Compaction may have put old records after new ones.
        files.sort_by_key(|victim| victim.version);
        self.hand.cold_files.borrow_mut().extend(files);

        let cold_bytes: u64 = packed.iter().map(|victim| victim.bytes).sum();
        if packed.is_empty() || cold_bytes < packed_bytes / COLD_FRACTION {
            return Ok(false);
        }
        let evict_and_compact = async |right| {
            self.evict_cold(&packed, search, right).await?;
            self.compact_by_right(segment, right).await
        };
        self.with_room_for(segment, segment.len.get(), evict_and_compact).await.map(|()| true)
    }

    /// Evicts about a segment's worth of the own files that were found cold. `true` if there were any.
    async fn evict_files(&self, search: Search<'_>) -> Result<bool> {
        loop {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while bytes < self.site.settings.segment_size
                && batch.len() < BATCH
                && let Some(victim) = self.hand.cold_files.borrow_mut().pop_front()
            {
                bytes += victim.bytes;
                batch.push(victim);
            }
            if batch.is_empty() {
                return Ok(false);
            }
            if self.evict_cold(&batch, search, Right::Relief(0)).await? {
                return self.reap().await.map(|()| true);
            }
        }
    }

    /// Removes those of `victims` that are still current and cold. `true` if there were any.
    async fn evict_cold(
        &self,
        victims: &[Victim],
        search: Search<'_>,
        right: Right,
    ) -> Result<bool> {
        let cold = Vec::from_iter(victims.iter().filter(|victim| self.is_cold(victim, search)));
        let mut any = false;
        let evicted = |place: usize| {
            search.copies.discard(&cold[place].id);
            self.site.count(cold[place].dir, DiskUsage { evictions: 1, ..DiskUsage::default() });
            any = true;
        };
        self.bury(cold.iter().map(|victim| (&*victim.id, victim.version)), right, evicted).await?;
        Ok(any)
    }

    /// Whether it is current, and has not been read since this was last asked.
    fn is_cold(&self, victim: &Victim, search: Search<'_>) -> bool {
        let mut index = self.index.borrow_mut();
        let current = index.get_mut(&Key::new(Namespace::User, &victim.id));
        let Some((_, location)) = current.filter(|(_, it)| it.version() == victim.version) else {
            return false;
        };
        let was_read = location.set_used(false) | search.copies.was_read(&victim.id);
        !search.spares_hot || !(was_read || victim.version >= self.hand.young_from.get()[0])
    }
}
