//! The state that every part of one shard's disk store uses: its I/O, its segments and its counters.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use slab::Slab;
use tokio::sync::{Mutex, Notify};

use super::dirs::Directories;
use super::file_cache::{Descriptor, FileCache, Readable};
use super::format::{Record, Serial};
use super::published::Published;
use super::segment::{Phase, Segment, SegmentFile};
use super::settings::{DiskSettings, Durability};
use super::space::{Allocator, Pressure};
use crate::io::{Buffers, Clock, Io, Root};
use crate::stats::{DiskUsage, Latency};
use crate::{Error, Result};

pub(super) struct Context {
    pub shard: usize,
    pub settings: DiskSettings,
    pub dirs: Arc<Directories>,
    pub pressure: Arc<Pressure>,
    pub allocator: Allocator,
    pub io: Io,
    pub clock: Rc<dyn Clock>,
    pub buffers: Arc<Buffers>,
    pub published: Arc<Published<Readable>>,
    pub descriptors: FileCache,
    pub segments: RefCell<Slab<Rc<Segment>>>,
    /// The I/O done in each directory.
    pub traffic: RefCell<Vec<DiskUsage>>,
    /// How long reads of blocks, and syncs, have taken in each directory.
    pub reads: RefCell<Vec<Latency>>,
    pub syncs: RefCell<Vec<Latency>>,
    /// Held by the writer that is asking for space.
    pub reclaim_lock: Mutex<()>,
    pub stopping: Cell<bool>,
    /// The files of the last backup's cut have names below this.
    pub cut_at: Cell<Serial>,
    /// How many directories had failed at the last check, and the first serial given out after it.
    frozen: Cell<(usize, Option<Serial>)>,
    next_counter: Cell<u64>,
}

impl Context {
    pub fn new(
        shard: usize,
        settings: DiskSettings,
        dirs: Arc<Directories>,
        pressure: Arc<Pressure>,
        buffers: Arc<Buffers>,
        io: Io,
        clock: Rc<dyn Clock>,
    ) -> Self {
        let published = Arc::new(Published::new());
        Self {
            shard,
            settings,
            traffic: vec![DiskUsage::default(); dirs.roots.len()].into(),
            reads: vec![Latency::default(); dirs.roots.len()].into(),
            syncs: vec![Latency::default(); dirs.roots.len()].into(),
            allocator: Allocator { shard, io: io.clone(), space: dirs.space.clone(), settings },
            dirs,
            pressure,
            io,
            stopping: false.into(),
            cut_at: Cell::default(),
            frozen: Cell::default(),
            buffers,
            clock,
            descriptors: FileCache::new(settings.descriptors, published.clone()),
            published,
            segments: RefCell::default(),
            reclaim_lock: Mutex::new(()),
            next_counter: Cell::new(shard as u64),
        }
    }

    pub fn is_persistent(&self) -> bool {
        self.settings.durability != Durability::Scratch
    }

    #[inline]
    pub fn check_changeable(&self) -> Result<()> {
        match self.settings.is_read_only {
            true => Err(Error::invalid_input("the store was opened read-only")),
            false => Ok(()),
        }
    }

    /// Each shard counts in steps of the number of shards, so serials are unique without
    /// coordination.
    pub fn next_serial(&self) -> Serial {
        let counter = self.next_counter.get();
        self.next_counter.set(counter + self.settings.placement.shards as u64);
        Serial { epoch: self.dirs.epoch, counter }
    }

    /// How many serials this shard has given out since `serial`, or else since the open.
    pub fn age_of(&self, serial: Serial) -> u64 {
        let since = if serial.epoch == self.dirs.epoch { serial.counter } else { 0 };
        self.next_counter.get().saturating_sub(since)
    }

    /// The size that new segments grow to, with the space that is free now.
    pub fn full_segment_size(&self) -> u64 {
        let most = if self.settings.is_cache {
            self.settings.max_segment_size
        } else {
            self.settings.segment_size
        };
        most.min(self.dirs.space.segment_limit())
    }

    pub fn add_segment(&self, file: Arc<SegmentFile>, phase: Phase, len: u64) -> Rc<Segment> {
        let mut segments = self.segments.borrow_mut();
        let slot = segments.vacant_entry();
        let segment = Segment::new(slot.key() as u32, file, phase, len);
        self.publish(&segment, if phase == Phase::Open { 0 } else { len });
        slot.insert(Rc::new(segment)).clone()
    }

    /// Lets callers read the first `written` bytes of a segment from its file.
    pub fn publish(&self, segment: &Segment, written: u64) {
        self.published.set_segment(segment.key, segment.file.serial, segment.file.dir, written);
    }

    pub fn segment(&self, key: u32) -> Rc<Segment> {
        self.segments.borrow()[key as usize].clone()
    }

    pub async fn open_segment(&self, file: &SegmentFile) -> Result<Rc<Descriptor>> {
        self.descriptors
            .get(&self.io, file.serial, &file.path, self.dirs.mode(file.dir), true)
            .await
    }

    #[inline]
    pub fn count(&self, dir: usize, change: impl FnOnce(&mut DiskUsage)) {
        change(&mut self.traffic.borrow_mut()[dir]);
    }

    /// Runs a sync, and stops writes to `dir` if its device fails it.
    pub async fn must_sync(
        &self,
        dir: usize,
        sync: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if !self.is_persistent() {
            return Ok(());
        }
        let began = Instant::now();
        let outcome = sync.await;
        self.syncs.borrow_mut()[dir].record(began.elapsed());
        outcome.map_err(|error| self.dirs.blame(dir, error))
    }

    pub fn wake_compactor(&self) {
        self.pressure.compactors[self.shard].notify_one();
    }

    /// Repeats `attempt` for as long as it finds the disk full and some shard frees space. The caller
    /// must hold no segment, since compaction would wait for it.
    pub async fn with_reclaim<T>(&self, attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.pressure.retry(&self.reclaim_lock, attempt).await
    }

    /// Counts an error against the directory of the file that it names.
    pub fn count_error(&self, error: &Error) {
        let is_there = |root: &Root| error.path().is_some_and(|path| path.starts_with(&root.path));
        if let Some(dir) = self.dirs.roots.iter().position(is_there) {
            self.count(dir, |usage| usage.errors += 1);
        }
    }

    pub fn all_segments(&self) -> Vec<Rc<Segment>> {
        self.segments.borrow().iter().map(|(_, segment)| segment.clone()).collect()
    }

    pub fn forget_deleted_segments(&self) {
        let mut segments = self.segments.borrow_mut();
        segments.retain(|_, segment| !segment.file.gone.load(Ordering::Acquire));
    }

    pub fn has_failed_dir(&self) -> bool {
        self.failed_dirs() > 0
    }

    /// Whether the file with this name may be deleted once it is garbage.
    ///
    /// What replaced or moved its records may have been lost with a directory, so a persistent store
    /// keeps the files that it had then, until the next open settles what is current.
    pub fn may_free(&self, dir: usize, name: Serial) -> bool {
        let failed = self.failed_dirs();
        if failed > self.frozen.get().0 && self.settings.durability != Durability::Scratch {
            self.frozen.set((failed, Some(self.next_serial())));
        }
        self.dirs.failure(dir).is_none() && Some(name) > self.frozen.get().1
    }

    /// Whether the file with this name should stay for a backup that is under way.
    pub fn is_kept_for_backup(&self, name: Serial) -> bool {
        name < self.cut_at.get() && self.dirs.can_keep_cut()
    }

    pub fn may_compact(&self, segment: &Segment) -> bool {
        segment.phase.get() == Phase::Sealed
            && !self.is_kept_for_backup(segment.file.serial)
            && !segment.file.gone.load(Ordering::Relaxed)
            && self.may_free(segment.file.dir, segment.file.serial)
    }

    fn failed_dirs(&self) -> usize {
        (0..self.dirs.roots.len()).filter(|&dir| self.dirs.failure(dir).is_some()).count()
    }

    /// Has the shards evict, if this is a cache that is close to its quota.
    pub fn check_headroom(&self) {
        if self.lacks_headroom() {
            self.pressure.compactors.iter().for_each(Notify::notify_one);
        }
    }

    pub fn lacks_headroom(&self) -> bool {
        self.pressure.cache.as_ref().is_some_and(|cache| cache.lacks_headroom())
    }

    /// Tells the other shards that this one cannot evict. They would otherwise leave the eviction
    /// to it, as the largest.
    pub fn stop_offering_evictions(&self) {
        if let Some(cache) = &self.pressure.cache {
            cache.set_holding(self.shard, 0);
        }
    }

    pub fn owns(&self, file: &SegmentFile, record: &Record<'_>) -> bool {
        file.owner.is_some() || self.settings.placement.shard(record.id) == self.shard
    }
}
