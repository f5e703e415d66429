//! One shard's two stores, its locks and its counters.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Instant;

use super::key_locks::KeyLocks;
use super::report::Report;
use super::request::{Put, Target};
use super::settings::{ShardInfo, ShardSettings};
use super::shared::{ShardView, Shared, summary};
use crate::disk::{Attributes, Copies, DiskStore, Found, Serial, Store};
use crate::io::{Clock, Io, Root};
use crate::memory::{Entry, Label, MemoryStore};
use crate::stats::ShardStats;
use crate::{BlockStatus, Error, ErrorKind, PutOptions, Result};

/// The state that every part of one shard uses.
pub(super) struct Shard {
    pub index: usize,
    pub info: ShardInfo,
    pub settings: ShardSettings,
    pub shared: Arc<Shared>,
    pub memory: RefCell<MemoryStore>,
    pub disk: DiskStore,
    pub locks: KeyLocks,

    counters: RefCell<ShardStats>,
    /// For statistics only. One reading of the clock serves all the requests of a tick.
    pub tick_began: Cell<Instant>,
}

impl Shard {
    pub async fn open(
        shared: Arc<Shared>,
        info: ShardInfo,
        roots: Vec<Root>,
        io: &Io,
        clock: Rc<dyn Clock>,
    ) -> Result<Self> {
        let (index, settings) = (info.index, shared.settings().disk);
        let doorbell = Waker::from(shared.mailboxes()[index].clone());
        let ShardSettings { max_memory_budget, is_cache, .. } = *shared.settings();
        let map = || MemoryStore::address_space(max_memory_budget, settings.placement.shards);
        let space = shared.address_space.get_or_init(map).clone()?;
        let memory = MemoryStore::new(
            index,
            shared.hits.clone(),
            shared.ledger.clone(),
            space,
            doorbell,
            is_cache,
        );
        let open_store = async || {
            Store::open(io, roots, settings, &shared.retired, shared.entropy).await.map(Arc::new)
        };
        let store = shared.store.get_or_init(open_store).await.clone()?;
        let (hasher, calendar) = (shared.hasher.clone(), shared.calendar.clone());
        let disk =
            DiskStore::open(index, settings, store, io.clone(), clock, hasher, calendar).await?;
        Ok(Self {
            index,
            info,
            settings: *shared.settings(),
            shared,
            memory: RefCell::new(memory),
            disk,
            locks: KeyLocks::default(),

            counters: RefCell::default(),
            tick_began: Instant::now().into(),
        })
    }

    /// Lets callers answer what they can on their own threads.
    pub fn open_to_callers(&self) {
        let ((disk, claims), payloads) =
            (self.disk.for_callers(), self.memory.borrow().payloads.clone());
        self.shared.views[self.index].get_or_init(|| ShardView {
            disk,
            claims,
            payloads,
            has_ended: false.into(),
        });
    }

    /// Finds a block in memory for a reader.
    pub fn pin(&self, target: &Target) -> Option<Entry> {
        let entry = self.shared.hits.inspect(target.hash, target.id.as_str(), Entry::clone);
        let entry = entry.filter(|entry| self.shared.is_alive(entry))?;
        self.count(|stats| stats.memory_hits += 1);
        entry.touch();
        Some(entry)
    }

    /// The label of a block that is stored now.
    pub fn label<'a>(&self, put: &'a Put) -> Label<'a> {
        put.label(put.options.ttl.map(|ttl| self.shared.calendar.after(ttl)))
    }

    /// `None` also for a block that has expired, and has not been reclaimed yet.
    pub fn describe(&self, target: &Target) -> Option<BlockStatus> {
        let in_memory = self.shared.hits.inspect(target.hash, target.id.as_str(), summary);
        self.shared.status(in_memory, self.disk.index.describe(&target.id))
    }

    /// The block's version, even if it has expired.
    pub fn version_of(&self, target: &Target) -> Option<Serial> {
        let in_memory =
            || self.shared.hits.inspect(target.hash, target.id.as_str(), |it| it.version());
        self.disk.index.version_of(&target.id).or_else(in_memory)
    }

    pub fn remove_from_memory(&self, hash: u64, id: impl AsRef<str>) -> bool {
        let mut memory = self.memory.borrow_mut();
        memory.slot_of(hash, id.as_ref()).map(|slot| memory.remove(slot)).is_some()
    }

    /// A read ends in a later tick than it began, so the ticks' start times give its latency.
    #[inline]
    pub fn time_read(&self, found: &Found, began: Instant) {
        self.disk.reader.time_read(found, self.tick_began.get() - began);
    }

    #[inline]
    pub fn count(&self, change: impl FnOnce(&mut ShardStats)) {
        change(&mut self.counters.borrow_mut());
    }

    /// A caller's own mistake says nothing of the store's health.
    #[cold]
    pub fn count_error(&self, error: &Error) {
        tracing::debug!(%error, "a request failed");
        if !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::TooLarge) {
            self.count(|stats| stats.errors += 1);
            self.disk.count_error(error);
        }
    }

    /// `queue_depth` is the number of other requests under way.
    pub fn report(&self, queue_depth: usize) -> Report {
        self.memory.borrow_mut().tidy();
        let (memory, dirs) = (self.memory.borrow(), self.disk.index.usage());
        let mut stats = ShardStats {
            cpu: self.info.cpu,
            blocks: (self.disk.index.len() + memory.only_copies()) as u64,
            memory_blocks: memory.len() as u64,
            memory_bytes: memory.payload_bytes(),
            on_heap_bytes: memory.on_heap_bytes(),
            disk_blocks: self.disk.index.len() as u64,
            disk_bytes: self.disk.index.payload_bytes(),

            disk_evictions: dirs.iter().map(|dir| dir.evictions).sum(),
            compactions: dirs.iter().map(|dir| dir.compactions).sum(),
            queue_depth: queue_depth as u64,
            dirs,
            ..self.counters.borrow().clone()
        };
        let (findings, mut dir_latency) = (self.disk.recovery.findings(), self.disk.latency());
        self.shared.per_thread.add_to(self.index, &mut stats, &mut dir_latency);
        Report { stats, info: self.info.clone(), findings, dir_latency }
    }
}

/// What the disk keeps of a label.
pub(super) fn attributes(label: Label<'_>) -> Attributes<'_> {
    let Label { level, metadata, shape, expires_at, is_protected, compression, .. } = label;
    let (version, compressed) = (None, None);
    Attributes {
        level,
        metadata,
        shape,
        expires_at,
        is_protected,
        version,
        compression,
        compressed,
    }
}

/// The same for a put whose caller may have compressed it.
pub(super) fn attributes_of_put<'a>(label: Label<'a>, options: &'a PutOptions) -> Attributes<'a> {
    Attributes { compressed: options.compressed.as_deref(), ..attributes(label) }
}

impl Drop for Shard {
    fn drop(&mut self) {
        if let Some(view) = self.shared.views[self.index].get() {
            view.has_ended.store(true, Ordering::Release);
            view.disk.release();
        }
    }
}

impl Copies for Shard {
    fn was_read(&self, id: &str) -> bool {
        let hash = self.shared.hash(id);
        self.shared.hits.inspect(hash, id, |entry| entry.take_was_read()).unwrap_or(false)
    }

    fn discard(&self, id: &str) {
        self.remove_from_memory(self.shared.hash(id), id);
    }

    fn misses(&self) -> u64 {
        self.counters.borrow().misses + self.shared.per_thread.misses(self.index)
    }
}
