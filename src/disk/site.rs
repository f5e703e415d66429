//! What every part of one shard's disk store works with.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;
use tokio::sync::Mutex;

use super::descriptors::{Descriptor, Descriptors};
use super::format::Serial;
use super::scan::SegmentReader;
use super::segment::{Phase, Segment, SegmentFile};
use super::store::Store;
use super::{DiskSettings, Durability};

use crate::io::{Buffers, File, Io};
use crate::stats::{DiskUsage, Latency};
use crate::{Error, Result};

pub(super) struct Site {
    pub shard: usize,
    pub settings: DiskSettings,
    pub store: Arc<Store>,
    pub io: Io,
    pub buffers: Buffers,
    pub descriptors: Descriptors,
    pub segments: RefCell<Slab<Rc<Segment>>>,
    /// The I/O done in each directory.
    pub traffic: Vec<Cell<DiskUsage>>,
    /// How long reads of blocks, and syncs, have taken in each directory.
    pub reads: RefCell<Vec<Latency>>,
    pub syncs: RefCell<Vec<Latency>>,
    /// Held by the writer that is asking for space.
    pub appeal_turn: Mutex<()>,
    next_counter: Cell<u64>,
}

impl Site {
    pub fn new(shard: usize, settings: DiskSettings, store: Arc<Store>, io: Io) -> Result<Self> {
        Ok(Self {
            shard,
            settings,
            traffic: store.roots.iter().map(|_| Cell::default()).collect(),
            reads: vec![Latency::default(); store.roots.len()].into(),
            syncs: vec![Latency::default(); store.roots.len()].into(),
            store,
            io,
            buffers: Buffers::new()?,
            descriptors: Descriptors::new(settings.descriptors),
            segments: RefCell::default(),
            appeal_turn: Mutex::new(()),
            next_counter: Cell::new(shard as u64),
        })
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

    /// The shards count in interleaved steps, so that none needs to ask another.
    pub fn next_serial(&self) -> Serial {
        let counter = self.next_counter.get();
        self.next_counter.set(counter + self.settings.placement.shards as u64);
        Serial { epoch: self.store.epoch, counter }
    }

    pub fn add_segment(&self, file: Arc<SegmentFile>, phase: Phase, len: u64) -> Rc<Segment> {
        let mut segments = self.segments.borrow_mut();
        let slot = segments.vacant_entry();
        let segment = Segment::new(slot.key() as u32, file, phase, len);
        slot.insert(Rc::new(segment)).clone()
    }

    pub fn segment(&self, key: u32) -> Rc<Segment> {
        self.segments.borrow()[key as usize].clone()
    }

    pub async fn open_segment(&self, file: &SegmentFile) -> Result<Rc<Descriptor>> {
        self.descriptors.get(&self.io, file.serial, &file.path, self.store.mode(file.dir)).await
    }

    pub fn segment_reader<'a>(
        &'a self,
        segment: &SegmentFile,
        file: &'a File,
    ) -> SegmentReader<'a> {
        SegmentReader {
            io: &self.io,
            buffers: &self.buffers,
            file,
            seed: self.store.seed(segment.serial),
            settings: &self.settings,
        }
    }

    #[inline]
    pub fn count(&self, dir: usize, traffic: DiskUsage) {
        self.traffic[dir].update(|total| total.plus(traffic));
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
        outcome.map_err(|error| self.store.blame(dir, error))
    }

    pub fn wake_compactor(&self) {
        self.store.compactors[self.shard].notify_one();
    }
}
