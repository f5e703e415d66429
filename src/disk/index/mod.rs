//! The index: where the current version of each block is.
//!
//! [`BlockIndex`] owns the map from id to record, the expiry times and the current blob files. Only
//! [`enter`](BlockIndex::enter) changes the map, and it updates each segment's live bytes in the same step, so
//! compaction can trust them. Nothing here does I/O or waits.
//!
//! The shard looks blocks up and applies staged changes. Compaction and recovery also enter records.

mod ages;
mod expiries;
mod key;
mod staged;
mod table;

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use self::ages::Ages;
pub(super) use self::ages::weight;
use self::expiries::Expiries;
pub(super) use self::key::Key;
pub(crate) use self::key::Name;
pub(crate) use self::staged::Staged;
pub(super) use self::table::{Location, Table};
use super::blob::BlobFile;
use super::context::Context;
use super::format::{Namespace, Record, Serial};
use super::segment::{Phase, Segment};
use crate::arena::PAGE;
use crate::expiry::Calendar;
use crate::stats::DiskUsage;
use crate::{BlockId, StorageLevel};

/// The current version of each of one shard's blocks on disk.
pub(crate) struct BlockIndex {
    ctx: Rc<Context>,
    table: RefCell<Table>,
    expiries: RefCell<Expiries>,
    pub(super) calendar: Calendar,
    pub(super) ages: Ages,
    /// The blob files of the current blocks that have one, by version.
    files: RefCell<BTreeMap<Serial, Rc<BlobFile>>>,
    /// The number and total size of users' blocks.
    blocks: Cell<usize>,
    payload_bytes: Cell<u64>,
    /// The bytes of garbage since the compactor was last woken. It is woken seldom, because it then
    /// scans all segments.
    unseen_garbage: Cell<u64>,
}

impl BlockIndex {
    pub(super) fn new(ctx: &Rc<Context>, hasher: ahash::RandomState, calendar: Calendar) -> Self {
        Self {
            ctx: ctx.clone(),
            table: Table::new(hasher).into(),
            expiries: RefCell::default(),
            calendar,
            ages: Ages::new(ctx.dirs.epoch),
            files: RefCell::default(),
            blocks: 0.into(),
            payload_bytes: 0.into(),
            unseen_garbage: 0.into(),
        }
    }

    /// Borrows the map, which must be given back before any await.
    pub(super) fn table(&self) -> Ref<'_, Table> {
        self.table.borrow()
    }

    /// Up to `limit` of the blocks that have expired by `now`, earliest first.
    pub(super) fn expired_by(&self, now: u64, limit: usize) -> Vec<(BlockId, Serial)> {
        let (expiries, table) = (self.expiries.borrow(), self.table.borrow());
        let block = |(key, location): &(Key, Location)| {
            Some((BlockId::new(key.user_name()?).ok()?, location.version()))
        };
        expiries.due(now).take(limit).filter_map(|position| block(table.at(position))).collect()
    }

    /// Says whether this version was read since the last call, or `None` if it is not current.
    pub(super) fn take_used(&self, id: &str, version: Serial) -> Option<bool> {
        let mut table = self.table.borrow_mut();
        let (_, location) = table.get_mut(&Key::new(Namespace::User, id))?;
        (location.version() == version).then(|| location.set_used(false))
    }

    pub(super) fn insert_blob(&self, version: Serial, file: BlobFile) {
        self.files.borrow_mut().insert(version, Rc::new(file));
    }

    /// Leaves the blob files charged to the quota, because they outlive this shard.
    pub(super) fn abandon_blobs(&self) {
        self.files.borrow().values().for_each(|file| file.allotment.abandon());
    }

    pub fn len(&self) -> usize {
        self.blocks.get()
    }

    pub fn payload_bytes(&self) -> u64 {
        self.payload_bytes.get()
    }

    pub fn version_of(&self, id: &BlockId) -> Option<Serial> {
        self.locate(id.into()).map(|location| location.version())
    }

    /// A block's size, level and expiry, even if that has passed.
    pub fn describe(&self, id: &BlockId) -> Option<(u64, StorageLevel, Option<u64>)> {
        let mut index = self.table.borrow_mut();
        let (position, location) = index.get_mut(&Key::new(Namespace::User, id.as_str()))?;
        Some((location.layout().size, location.level(), self.expiry_at(position, location)))
    }

    /// Whether it still has a block that has expired.
    #[inline]
    pub fn holds_expired(&self, id: &BlockId) -> bool {
        self.calendar.has_passed(self.expiry_of(id))
    }

    pub fn expiry_of(&self, id: &BlockId) -> Option<u64> {
        self.next_expiry().and_then(|_| self.describe(id)?.2)
    }

    #[inline]
    pub fn next_expiry(&self) -> Option<u64> {
        self.expiries.borrow().earliest()
    }

    /// Marks a block as recently used, for a read that memory answered.
    pub fn note_read(&self, id: &BlockId) {
        self.note_use(id);
    }

    pub fn list(&self, prefix: &str, now: u64) -> Vec<(BlockId, Serial)> {
        let index = self.table.borrow();
        let alive = index
            .iter()
            .filter(|&(position, _, it)| self.expiry_at(position, it).is_none_or(|at| at > now));
        let listed = alive.filter_map(|(_, key, location)| {
            let name = key.user_name().filter(|name| name.starts_with(prefix))?;
            Some((BlockId::new(name).ok()?, location.version()))
        });
        listed.collect()
    }

    pub fn list_internal(&self, prefix: &str) -> Vec<BlockId> {
        let index = self.table.borrow();
        let names = index.iter().filter_map(|(_, key, _)| key.internal_name());
        names.filter(|name| name.starts_with(prefix)).flat_map(BlockId::new).collect()
    }

    /// This shard's use of each directory.
    pub fn usage(&self) -> Vec<DiskUsage> {
        let mut usage = self.ctx.traffic.borrow().clone();
        for (_, segment) in self.ctx.segments.borrow().iter() {
            if !segment.file.gone.load(Ordering::Relaxed) {
                // Small bodies that fill a large one's padding are counted twice.
                usage[segment.file.dir].live_bytes +=
                    segment.live_bytes.get().min(segment.len.get());
                usage[segment.file.dir].allocated_bytes += segment.len.get();
            }
        }
        for file in self.files.borrow().values() {
            let bytes = file.size.next_multiple_of(PAGE as u64);
            usage[file.dir].live_bytes += bytes;
            usage[file.dir].allocated_bytes += bytes;
        }
        usage
    }

    /// Makes a change visible, and says whether the disk had the block before.
    pub fn apply(&self, mut staged: Staged<'_>) -> bool {
        let record = staged.record;
        let replaced = self.enter(&record, staged.hold.take().as_ref().map(|hold| &*hold.segment));
        let mut files = self.files.borrow_mut();
        if let Some(file) = staged.file.take() {
            files.insert(record.version, Rc::new(file));
            self.ctx.check_headroom();
        }
        if let Some(file) = replaced.and_then(|old| files.remove(&old.version())) {
            file.is_garbage.set(true);
        }
        replaced.is_some()
    }

    /// Makes `record`, which lies in `segment`, the current one for its id. Returns the put that it
    /// displaces, which is now garbage.
    pub(super) fn enter(&self, record: &Record<'_>, segment: Option<&Segment>) -> Option<Location> {
        let (key, mut index) = (Key::new(record.namespace, record.id), self.table.borrow_mut());
        let is_users = record.namespace == Namespace::User;
        let (position, old) = match (&record.put, segment) {
            (Some(put), Some(segment)) => {
                segment.live_bytes.update(|bytes| bytes + record.footprint());
                if is_users {
                    self.blocks.update(|blocks| blocks + 1);
                    self.payload_bytes.update(|bytes| bytes + put.size);
                }
                index.insert(key, Location::new(record.version, segment.key, put))
            }
            _ => {
                segment
                    .inspect(|segment| segment.note_tombstone(record.version, record.footprint()));
                index.remove(&key).map(|(position, old)| (position, Some(old)))?
            }
        };
        let is_move =
            record.put.is_some() && old.is_some_and(|old| old.version() == record.version);
        if !is_move && old.is_some_and(|old| old.expires()) {
            self.expiries.borrow_mut().remove(position);
        }
        if let Some(expiry) =
            record.put.and_then(|put| put.expires_at).filter(|_| is_users && !is_move)
        {
            self.expiries.borrow_mut().insert(position, self.calendar.at_system_clock(expiry));
        }
        self.ages.note_change(&self.ctx, record, old);
        let old = old?;
        if record.put.is_some() && old.is_used() {
            // A block that is moved or replaced keeps its recently-used bit.
            index.set_at(position, |location| _ = location.set_used(true));
        }
        let (segment, footprint) = (self.ctx.segment(old.segment), old.footprint(record.id));
        segment.live_bytes.update(|bytes| bytes - footprint);
        segment.note_dead(old.version());
        if is_users {
            self.blocks.update(|blocks| blocks - 1);
            self.payload_bytes.update(|bytes| bytes - old.layout().size);
        }
        if segment.phase.get() == Phase::Stuck && segment.live_bytes.get() == 0 {
            segment.phase.set(Phase::Sealed);
        }
        if segment.phase.get() == Phase::Sealed {
            self.unseen_garbage.update(|bytes| bytes + footprint);
            if segment.live_bytes.get() == 0
                || self.unseen_garbage.get() >= self.ctx.settings.segment_size / 16
            {
                self.unseen_garbage.set(0);
                self.ctx.wake_compactor();
            }
        }
        Some(old)
    }

    /// Takes a version out of the index, if it is current, and writes nothing.
    pub(super) fn forget(&self, id: &str, version: Serial) {
        let record = Record::tombstone(id, version);
        if self.is_current_version(&record) {
            self.apply(Staged::of(record, None));
        }
    }

    pub(super) fn locate(&self, name: Name<'_>) -> Option<Location> {
        self.table.borrow().get(&Key::new(name.namespace, name.id)).copied()
    }

    /// Whether the index points to this put, in this segment.
    pub(super) fn is_current(&self, record: &Record<'_>, segment: &Segment) -> bool {
        let place = record.put.map(|put| (segment.key, put.offset, record.version));
        let index = self.table.borrow();
        let current = index.get(&Key::new(record.namespace, record.id));
        current.is_some_and(|it| Some((it.segment, it.offset, it.version())) == place)
    }

    pub(super) fn is_current_version(&self, record: &Record<'_>) -> bool {
        let name = Name { namespace: record.namespace, id: record.id };
        self.locate(name).is_some_and(|location| location.version() == record.version)
    }

    /// Marks a block as recently used, and gives its location unless it has expired.
    pub(super) fn note_use(&self, id: &BlockId) -> Option<Location> {
        let mut index = self.table.borrow_mut();
        let (position, location) = index.get_mut(&Key::new(Namespace::User, id.as_str()))?;
        location.set_used(true);
        (!self.has_expired(position, location)).then_some(*location)
    }

    pub(super) fn file_of(&self, location: &Location) -> Option<Rc<BlobFile>> {
        (!location.layout().packed)
            .then(|| self.files.borrow().get(&location.version()).cloned())?
    }

    fn expiry_at(&self, position: u32, location: &Location) -> Option<u64> {
        location.expires().then(|| self.expiries.borrow().get(position))?
    }

    fn has_expired(&self, position: u32, location: &Location) -> bool {
        self.calendar.has_passed(self.expiry_at(position, location))
    }
}
