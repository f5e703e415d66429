//! Spark's DiskStore for one shard: blocks packed into segments, or in files of their own.

mod appender;
mod burial;
mod census;
mod chores;
mod compaction;
mod descriptors;
mod eviction;
mod expiry;
mod failover;
mod format;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod index;
mod journal;
mod key;
mod lane;
mod manifests;
mod membership;
mod own_file;
mod placement;
mod read;
mod read_room;
mod recovery;
mod relief;
mod repair;
mod scan;
mod segment;
mod site;
mod space;
mod stale;
mod store;
mod write;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::{Mutex, Notify, Semaphore};

use self::compaction::Compaction;
pub(crate) use self::eviction::Copies;
use self::eviction::Hand;
use self::expiry::Expiries;
pub(crate) use self::format::Serial;
pub(crate) use self::format::names::is_safe_file_name;
use self::format::record::Namespace;
use self::index::{Index, Location};
use self::journal::Journal;
use self::key::Key;
pub(crate) use self::key::Name;
use self::lane::Lane;
pub(crate) use self::manifests::remembered_quota;
pub(crate) use self::own_file::FileWriter;
use self::own_file::{OwnFile, OwnFiles};
pub(crate) use self::placement::Placement;
pub(crate) use self::read::{Found, Lease, Loaded};
use self::read_room::ReadRoom;
use self::site::Site;
pub(crate) use self::store::Store;
pub(crate) use self::write::{Attributes, Staged};
use crate::arena::PAGE;
use crate::expiry::Calendar;
use crate::io::{Io, Root};
use crate::stats::{DiskUsage, Finding, Latency};
use crate::{BlockId, Error, Result, StorageLevel};

/// Own files written at once for blocks that are already in hand. Each takes a descriptor.
const FILE_PUTS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    Scratch,
    Always,
    Interval(Duration),
    OnFlush,
}

#[derive(Clone, Copy)]
pub(crate) struct DiskSettings {
    pub durability: Durability,
    pub create_if_missing: bool,
    pub placement: Placement,
    pub pack_below: u64,
    pub segment_size: u64,
    /// The process may make no larger file.
    pub max_file_size: u64,
    pub quota: Option<u64>,
    /// It evicts at the quota, and drops what it cannot trust.
    pub is_cache: bool,
    /// It opens without a directory that is lost. A store that only remembers being a cache does not.
    pub may_lose_dirs: bool,
    /// The latest epoch in the directories that it can read, but must do without.
    pub lost_dirs_epoch: u32,
    pub allows_lost_records: bool,
    pub is_read_only: bool,
    /// How many files each shard may have open for reading.
    pub descriptors: usize,
}

impl DiskSettings {
    fn opens_with_lost_records(&self) -> bool {
        self.is_cache || self.allows_lost_records
    }
}

pub(crate) struct DiskStore {
    site: Rc<Site>,
    index: RefCell<Index>,
    expiries: RefCell<Expiries>,
    calendar: Calendar,
    hand: Hand,
    journal: Journal,
    /// From recovery until a cache starts, the ids with a protected put that is no longer current.
    superseded: Cell<HashSet<Key>>,
    /// The files of the current blocks that have one, by version.
    files: RefCell<BTreeMap<Serial, Rc<OwnFile>>>,
    /// The number and total size of users' blocks.
    blocks: Cell<usize>,
    payload_bytes: Cell<u64>,
    /// One per directory. A lane takes nothing until it is written to.
    lanes: Vec<Lane>,
    own_files: OwnFiles,
    compaction: Compaction,
    read_room: ReadRoom,
    file_puts: Semaphore,
    reap_turn: Mutex<()>,
    /// There is something to sync at the next interval.
    changed: Notify,
    stopping: Cell<bool>,
    /// Some put or removal was appended, and then failed.
    has_failed_change: Cell<bool>,
    /// How many directories had failed when it last looked, and the first serial given out since.
    frozen: Cell<(usize, Option<Serial>)>,
    findings: RefCell<Vec<Finding>>,
}

impl DiskStore {
    /// Recovers this shard's part of `store`. Nothing else works until [`run`](Self::run) is polled.
    pub async fn open(
        shard: usize,
        settings: DiskSettings,
        store: Arc<Store>,
        io: Io,
        hasher: ahash::RandomState,
        calendar: Calendar,
    ) -> Result<Self> {
        let site = Rc::new(Site::new(shard, settings, store, io)?);
        let mut disk = Self {
            index: RefCell::new(Index::new(hasher.clone())),
            expiries: RefCell::default(),
            calendar,
            hand: Hand::new(site.store.epoch),
            journal: Journal::new(site.clone()),
            superseded: Cell::default(),
            files: RefCell::default(),
            blocks: Cell::new(0),
            payload_bytes: Cell::new(0),
            lanes: (0..settings.placement.dirs).map(|dir| Lane::new(site.clone(), dir)).collect(),
            own_files: OwnFiles::new(site.clone()),
            compaction: Compaction::default(),
            read_room: ReadRoom::new(),
            file_puts: Semaphore::new(FILE_PUTS),
            reap_turn: Mutex::new(()),
            changed: Notify::new(),
            stopping: Cell::new(false),
            has_failed_change: Cell::new(false),
            frozen: Cell::default(),
            findings: RefCell::default(),
            site,
        };
        disk.recover(hasher).await?;
        Ok(disk)
    }

    pub fn is_persistent(&self) -> bool {
        self.site.is_persistent()
    }

    pub fn len(&self) -> usize {
        self.blocks.get()
    }

    pub fn payload_bytes(&self) -> u64 {
        self.payload_bytes.get()
    }

    pub fn findings(&self) -> Vec<Finding> {
        self.findings.borrow().clone()
    }

    /// A version above all that this shard has given out, in memory or on disk.
    pub fn next_version(&self) -> Serial {
        self.site.next_serial()
    }

    pub fn version_of(&self, id: &BlockId) -> Option<Serial> {
        self.locate(id.into()).map(|location| location.version())
    }

    /// A block's size, level and expiry, even if that has passed.
    pub fn describe(&self, id: &BlockId) -> Option<(u64, StorageLevel, Option<u64>)> {
        let mut index = self.index.borrow_mut();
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

    /// Finds a block for a reader, unless it has expired.
    pub fn look_up(&self, id: &BlockId) -> Option<Found> {
        self.note_use(id).map(|location| self.hold(location))
    }

    /// Makes a block hot, as a read from memory would have, had it come here.
    pub fn note_read(&self, id: &BlockId) {
        self.note_use(id);
    }

    pub fn list(&self, prefix: &str, now: u64) -> Vec<(BlockId, Serial)> {
        let index = self.index.borrow();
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
        let index = self.index.borrow();
        let names = index.iter().filter_map(|(_, key, _)| key.internal_name());
        names.filter(|name| name.starts_with(prefix)).flat_map(BlockId::new).collect()
    }

    /// This shard's use of each directory.
    pub fn usage(&self) -> Vec<DiskUsage> {
        let mut usage: Vec<_> = self.site.traffic.iter().map(Cell::get).collect();
        for (_, segment) in self.site.segments.borrow().iter() {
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

    /// For each directory, the latency of this shard's reads and of its syncs.
    pub fn latency(&self) -> Vec<[Latency; 2]> {
        let (reads, syncs) = (self.site.reads.borrow(), self.site.syncs.borrow());
        reads.iter().zip(&*syncs).map(|(reads, syncs)| [reads.clone(), syncs.clone()]).collect()
    }

    #[inline]
    pub fn time_read(&self, found: &Found, duration: Duration) {
        self.site.reads.borrow_mut()[found.dir()].record(duration);
    }

    /// Counts an error against the directory of the file that it names.
    pub fn count_error(&self, error: &Error) {
        let is_there = |root: &Root| error.path().is_some_and(|path| path.starts_with(&root.path));
        if let Some(dir) = self.site.store.roots.iter().position(is_there) {
            self.site.count(dir, DiskUsage { errors: 1, ..DiskUsage::default() });
        }
    }

    fn note_use(&self, id: &BlockId) -> Option<Location> {
        let mut index = self.index.borrow_mut();
        let (position, location) = index.get_mut(&Key::new(Namespace::User, id.as_str()))?;
        location.set_used(true);
        (!self.has_expired(position, location)).then_some(*location)
    }

    fn expiry_at(&self, position: u32, location: &Location) -> Option<u64> {
        location.expires().then(|| self.expiries.borrow().get(position))?
    }

    fn has_expired(&self, position: u32, location: &Location) -> bool {
        self.calendar.has_passed(self.expiry_at(position, location))
    }

    fn locate(&self, name: Name<'_>) -> Option<Location> {
        self.index.borrow().get(&Key::new(name.namespace, name.id)).copied()
    }

    fn file_of(&self, location: &Location) -> Option<Rc<OwnFile>> {
        (!location.layout().packed)
            .then(|| self.files.borrow().get(&location.version()).cloned())?
    }
}
