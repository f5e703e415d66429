//! What an engine's shards and callers share: routing, the memory index and the budget.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::sync::{Mutex, OnceCell};

use super::mailbox::Mailbox;
use super::per_thread::PerThread;
use super::report::Report;
use super::request::{Put, Target, WhenPresent};
use super::settings::ShardSettings;
use crate::arena::AddressSpace;
use crate::barrier::Barrier;
use crate::disk::{Claims, DiskView, Store};
use crate::expiry::{Calendar, system_time};
use crate::io::{CallerRings, Root};
use crate::memory::{Entry, HitIndex, Ledger, Payloads, Queued};
use crate::serial::Serial;
use crate::single_flight::SingleFlight;
use crate::stats::{Finding, StreamStatsSource};
use crate::{Block, BlockId, BlockStatus, Error, PutOptions, Result, StorageLevel, Version};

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
    pub(super) hits: Arc<HitIndex>,
    /// Each shard sets its own once it serves.
    pub(super) views: Vec<OnceLock<ShardView>>,
    pub(super) per_thread: PerThread,
    pub rings: CallerRings,
    /// What each shard had to report when it stopped serving.
    last_reports: parking_lot::Mutex<Vec<Option<Report>>>,
    pub ledger: Arc<Ledger>,
    /// Bounds the buffers of open writers. Cached blocks would leave them none of the budget.
    pub writer_buffers: Arc<Ledger>,
    /// Held while a shard collects memory from the others. If two did so at once, neither might get
    /// enough.
    pub(super) gathering: Mutex<()>,
    /// Held while a shard evicts for a lower budget. If two did, each would evict the whole excess.
    pub(super) shrinking: Mutex<()>,
    /// Held by the one backup or repair that may run.
    pub backups: Arc<Mutex<()>>,
    /// Set by the one receiver tracker that may use the store's stream state.
    pub tracking: parking_lot::Mutex<Option<StreamStatsSource>>,
    pub(super) barrier: Barrier,
    /// By shard, the loads under way. Each gives its block, and whether that is in the store.
    pub loads: Vec<SingleFlight<(Block, bool)>>,
    /// These two are made by whichever shard starts first.
    pub(super) store: OnceCell<Result<Arc<Store>>>,
    pub(super) address_space: OnceLock<Result<AddressSpace>>,
}

/// The parts of one shard that callers' threads use.
pub(super) struct ShardView {
    pub disk: DiskView,
    pub claims: Claims,
    pub payloads: Arc<parking_lot::Mutex<Payloads>>,
    /// It is set before the shard takes its blocks out of the index, so that none seems absent.
    pub has_ended: AtomicBool,
}

impl Shared {
    /// The only randomness that an engine uses: `entropy` names a new store, and `key` keys hashes.
    pub fn new(settings: ShardSettings, entropy: u128, key: u128) -> Self {
        let (shards, low, high) = (settings.disk.placement.shards, key as u64, (key >> 64) as u64);
        Self {
            settings,
            mailboxes: (0..shards).map(|_| Mailbox::new(shards)).collect(),
            entropy,
            retired: Vec::new(),
            lost_dirs: Vec::new(),
            calendar: Calendar::system(),
            hasher: ahash::RandomState::with_seeds(low, high, low.rotate_left(32), !high),
            hits: Arc::new(HitIndex::new(STRIPES_PER_SHARD * shards.max(2))),
            views: (0..shards).map(|_| OnceLock::new()).collect(),
            per_thread: PerThread::new(shards),
            rings: CallerRings::default(),
            last_reports: Vec::from_iter((0..shards).map(|_| None)).into(),
            ledger: Ledger::new(settings.memory_budget, shards),
            writer_buffers: Ledger::new(MIN_WRITER_BYTES.max(settings.memory_budget / 4), 1),
            gathering: Mutex::new(()),
            shrinking: Mutex::new(()),
            backups: Arc::default(),
            tracking: None.into(),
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

    /// A put that its shard will decide.
    pub fn queue_put(
        &self,
        target: Target,
        options: PutOptions,
        when_present: WhenPresent,
        kind: Queued,
    ) -> Put {
        self.hits.enqueue(target.hash, kind);
        Put { target, options, when_present, queued: (self.hits.clone(), kind) }
    }

    /// Waits for the promotions that this task's gets have left to the shards.
    pub async fn pass_fences(&self) {
        self.per_thread.row().pass_fences().await;
    }

    /// Lets the thread's other tasks run now and then, in a call that has not had to wait.
    #[inline]
    pub async fn cooperate(&self) {
        if self.per_thread.row().should_yield() {
            futures_lite::future::yield_now().await;
        }
    }

    /// `None` if the shard does not serve, and its callers must learn why from its mailbox.
    #[inline]
    pub(super) fn view(&self, shard: usize) -> Option<&ShardView> {
        let view =
            self.views[shard].get().filter(|view| !view.has_ended.load(Ordering::Acquire))?;
        (!self.mailboxes[shard].is_closing()).then_some(view)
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

    /// The status of a block that has these copies. It is `None` also if they have expired.
    pub(super) fn status(
        &self,
        in_memory: Option<Summary>,
        on_disk: Option<Summary>,
    ) -> Option<BlockStatus> {
        let (size, level, expires_at, version) = on_disk.or(in_memory)?;
        (!self.calendar.has_passed(expires_at)).then(|| BlockStatus {
            size,
            level,
            version: Version(version),
            in_memory: in_memory.is_some(),
            on_disk: on_disk.is_some(),
            expires_at: expires_at.map(|at| system_time(self.calendar.to_system_clock(at))),
        })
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

/// The size, level, expiry and version of one copy of a block.
pub(super) type Summary = (u64, StorageLevel, Option<u64>, Serial);

pub(super) fn summary(entry: &Entry) -> Summary {
    (entry.len() as u64, entry.level(), entry.expires_at(), entry.version())
}
