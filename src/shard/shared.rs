//! What an engine's shards and callers share: routing, the memory index and the budget.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use tokio::sync::{Mutex, OnceCell};

use super::mailbox::Mailbox;
use super::report::Report;
use super::request::{Extent, Target, Unsettled};
use super::settings::ShardSettings;
use crate::arena::AddressSpace;
use crate::barrier::Barrier;
use crate::disk::Store;
use crate::expiry::Calendar;
use crate::io::Root;
use crate::memory::{Entry, HitCounts, HitIndex, Ledger};
use crate::single_flight::SingleFlight;
use crate::stats::Finding;
use crate::{Block, BlockId, Error, Result};

/// Enough that two threads seldom meet on one, few enough to stay in a core's cache.
const STRIPES_PER_SHARD: usize = 32;
/// Room for one writer of the largest block that can be packed.
const MIN_WRITER_BYTES: u64 = 16 << 20;

pub(crate) struct Shared {
    settings: ShardSettings,
    mailboxes: Vec<Arc<Mailbox>>,
    pub(super) entropy: u128,
    /// Directories that the store may open without.
    pub retired: Vec<PathBuf>,
    /// The directories that a cache was given, and could not use.
    pub lost_dirs: Vec<Finding>,
    pub calendar: Calendar,
    pub(super) hasher: ahash::RandomState,
    pub(super) hits: Arc<HitIndex<Entry>>,
    pub(super) hit_counts: HitCounts,
    /// What each shard had to report when it stopped serving.
    last_reports: parking_lot::Mutex<Vec<Option<Report>>>,
    pub ledger: Arc<Ledger>,
    /// Bounds the buffers of open writers. Cached blocks would leave them none of the budget.
    pub writer_buffers: Arc<Ledger>,
    /// Held while a shard collects memory from the others. If two did so at once, neither might get
    /// enough.
    pub(super) gathering: Mutex<()>,
    /// Held by the one receiver tracker that may use the store's stream state.
    pub tracking: Arc<Mutex<()>>,
    pub(super) barrier: Barrier,
    /// By shard, the loads under way. Each gives its block, and whether that is in the store.
    pub loads: Vec<SingleFlight<(Block, bool)>>,
    /// These two are made by whichever shard starts first.
    pub(super) store: OnceCell<Result<Arc<Store>>>,
    pub(super) address_space: OnceLock<Result<AddressSpace>>,
}

impl Shared {
    /// The only randomness that an engine uses: `entropy` names a new store, and `key` keys hashes.
    pub fn new(settings: ShardSettings, entropy: u128, key: u128) -> Self {
        let (shards, low, high) = (settings.disk.placement.shards, key as u64, (key >> 64) as u64);
        Self {
            settings,
            mailboxes: (0..shards).map(|_| Mailbox::new()).collect(),
            entropy,
            retired: Vec::new(),
            lost_dirs: Vec::new(),
            calendar: Calendar::system(),
            hasher: ahash::RandomState::with_seeds(low, high, low.rotate_left(32), !high),
            hits: Arc::new(HitIndex::new(STRIPES_PER_SHARD * shards.max(2))),
            hit_counts: HitCounts::new(shards),
            last_reports: Vec::from_iter((0..shards).map(|_| None)).into(),
            ledger: Ledger::new(settings.memory_budget, shards),
            writer_buffers: Ledger::new(MIN_WRITER_BYTES.max(settings.memory_budget / 4), 1),
            gathering: Mutex::new(()),
            tracking: Arc::default(),
            barrier: Barrier::new(shards),
            loads: (0..shards).map(|_| SingleFlight::default()).collect(),
            store: OnceCell::new(),
            address_space: OnceLock::new(),
        }
    }

    pub fn settings(&self) -> &ShardSettings {
        &self.settings
    }

    pub fn mailboxes(&self) -> &[Arc<Mailbox>] {
        &self.mailboxes
    }

    pub fn shard_of(&self, name: &str) -> usize {
        self.settings.disk.placement.shard(name)
    }

    pub fn route(&self, id: BlockId) -> (&Arc<Mailbox>, Target) {
        (&self.mailboxes[self.shard_of(id.as_str())], Target { hash: self.hash(id.as_str()), id })
    }

    /// Answers a read on the calling thread, if the block is in memory. Otherwise its shard knows.
    #[inline]
    pub fn hit(&self, name: &str, extent: Extent) -> Option<Result<Block>> {
        let entry = self.pin(name, |entry| entry.values().is_none())?;
        Some(match extent.resolve(entry.len() as u64, self.settings.max_get_size) {
            Ok(range) => Ok(Block::in_memory(entry).narrowed(range)),
            Err(error) => Err(error.during("get", entry.label().id)),
        })
    }

    /// A block that is in memory, whatever its size.
    pub fn lend(&self, name: &str) -> Option<Block> {
        self.pin(name, |entry| entry.values().is_none()).map(Block::in_memory)
    }

    pub fn size_in_memory(&self, name: &str) -> Option<u64> {
        let hash = self.hash(name);
        let size = |entry: &Arc<Entry>| self.is_alive(entry).then(|| entry.len() as u64);
        self.hits.is_settled(hash).then(|| self.hits.inspect(hash, name, size))??
    }

    /// Sends reads of `target` to its shard, where they queue behind a put that nobody waits for.
    pub fn unsettle(&self, target: &Target) -> Unsettled {
        self.hits.unsettle(target.hash);
        Unsettled { hits: self.hits.clone(), hash: target.hash }
    }

    pub fn close(&self) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.close());
    }

    pub fn is_closing(&self) -> bool {
        self.mailboxes[0].is_closing()
    }

    /// Fails the callers of a shard that could not run.
    pub fn shut_down(&self, shard: usize, failure: Error) {
        self.barrier.abort(failure.clone());
        self.mailboxes[shard].shut_down(Some(failure));
    }

    pub(super) fn leave_report(&self, report: Report) {
        let index = report.info.index;
        self.last_reports.lock()[index] = Some(report);
    }

    /// `None` if a shard has failed.
    #[cfg(feature = "metrics")]
    pub fn take_last_reports(&self) -> Option<Vec<Report>> {
        let mut reports = self.last_reports.lock();
        reports.iter_mut().map(Option::take).collect()
    }

    pub fn roots(&self) -> &[Root] {
        self.opened().map_or(&[], |store| &store.dirs.roots)
    }

    #[inline]
    pub(super) fn pin_hashed(&self, hash: u64, name: &str) -> Option<Arc<Entry>> {
        self.use_entry(hash, name, |_| true)
    }

    #[inline]
    pub fn pin(&self, name: &str, wanted: impl FnOnce(&Entry) -> bool) -> Option<Arc<Entry>> {
        let hash = self.hash(name);
        self.hits.is_settled(hash).then(|| self.use_entry(hash, name, wanted))?
    }

    #[inline]
    fn use_entry(
        &self,
        hash: u64,
        name: &str,
        wanted: impl FnOnce(&Entry) -> bool,
    ) -> Option<Arc<Entry>> {
        let entry = self.hits.pin_if(hash, name, |entry| wanted(entry) && self.is_alive(entry))?;
        self.hit_counts.count(entry.shard());
        entry.touch();
        Some(entry)
    }

    #[inline]
    pub(super) fn is_alive(&self, entry: &Entry) -> bool {
        !self.calendar.has_passed(entry.expires_at())
    }

    #[inline]
    pub(super) fn hash(&self, name: &str) -> u64 {
        self.hasher.hash_one(name)
    }

    pub fn opened(&self) -> Option<&Store> {
        self.store.get()?.as_deref().ok()
    }
}
