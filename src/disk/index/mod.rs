//! The index: where the current version of each block is.
//!
//! [`BlockIndex`] owns the map from id to record, the order of expiry and the current blob files. Only
//! [`enter`](BlockIndex::enter) changes the map, and it updates each segment's live bytes in the same step, so
//! compaction can trust them. Nothing here does I/O.
//!
//! The shard looks blocks up and applies staged changes. Compaction and recovery also enter records. Callers'
//! threads only read, and only the [`Locations`].

mod key;
mod location;
mod locations;
mod queues;
mod staged;
mod table;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_lite::future::yield_now;
use tokio::sync::Notify;

pub(crate) use self::key::Name;
#[cfg(any(test, fuzzing))]
pub(super) use self::key::unpack;
pub(super) use self::location::Location;
pub(super) use self::locations::Locations;
use self::queues::Queues;
pub(super) use self::queues::{Candidate, Front, weight};
pub(crate) use self::staged::Staged;
use super::blob::BlobFile;
use super::context::Context;
use super::format::{Namespace, Record, Serial};
use super::segment::{Phase, Segment};
use crate::activity::Activity;
use crate::arena::{PAGE, SortedPairs};
use crate::expiry::Calendar;
use crate::policy::Queue;
use crate::sorted_ids::SortedIds;
use crate::stats::DiskUsage;
use crate::{BlockId, StorageLevel};

/// The memory that a block takes in the order of expiry, and for a blob file.
const EXPIRY_BYTES: isize = 32;
const BLOB_BYTES: isize = 350;
/// A cache starts to evict this fraction below the index's bound, so that puts seldom wait for it.
const HEADROOM_FRACTION: u64 = 16;
/// A scan yields to the shard's other work at the first stripe's end after this many blocks.
const SCAN_BATCH: usize = 1024;
/// While gets read the disk, a scan pauses after each such slice of time.
const SCAN_SLICE: Duration = Duration::from_micros(300);
const SCAN_PAUSE: Duration = Duration::from_millis(1);

/// The current version of each of one shard's blocks on disk.
pub(crate) struct BlockIndex {
    ctx: Rc<Context>,
    pub(super) locations: Arc<Locations>,
    /// The memory that the index takes, and the most that it may.
    bytes: Cell<u64>,
    max_bytes: u64,
    /// How often a cache has evicted ahead of need, and the end of each attempt.
    pub(super) evictions: Cell<u64>,
    pub(super) eviction_ended: Notify,
    /// The expiry and hash of each block that has one.
    expiries: RefCell<SortedPairs>,
    /// Only the users' blocks.
    pub sorted_ids: RefCell<SortedIds>,
    pub(super) calendar: Calendar,
    pub(super) queues: Queues,
    /// The blob files of the current blocks that have one, by version.
    files: RefCell<BTreeMap<Serial, Rc<BlobFile>>>,
    /// The number and total size of users' blocks.
    blocks: Cell<usize>,
    payload_bytes: Cell<u64>,
    /// The bytes of garbage since the compactor was last woken. It is woken seldom, because it then
    /// scans all segments.
    unseen_garbage: Cell<u64>,
    /// The changes that make garbage. Compaction's moves do not count, or it could keep itself busy.
    pub(super) discards: Activity,
}

impl BlockIndex {
    pub(super) fn new(ctx: &Rc<Context>, hasher: ahash::RandomState, calendar: Calendar) -> Self {
        let shards = ctx.settings.placement.shards;
        let locations = Arc::new(Locations::new(hasher, shards));
        let max_bytes = (ctx.settings.index_memory / shards as u64).min(locations.capacity());
        Self {
            ctx: ctx.clone(),
            max_bytes,
            queues: Queues::new(ctx, locations.clone(), max_bytes),
            locations,
            bytes: 0.into(),
            evictions: 0.into(),
            eviction_ended: Notify::new(),
            expiries: RefCell::default(),
            sorted_ids: RefCell::default(),
            calendar,
            files: RefCell::default(),
            blocks: 0.into(),
            payload_bytes: 0.into(),
            unseen_garbage: 0.into(),
            discards: Activity::default(),
        }
    }

    /// Whether it may take no new id.
    pub(super) fn is_full(&self) -> bool {
        self.bytes.get() + self.queues.ghost_bytes() >= self.max_bytes
    }

    pub(super) fn is_nearly_full(&self) -> bool {
        self.bytes.get() + self.queues.ghost_bytes()
            > self.max_bytes - self.max_bytes / HEADROOM_FRACTION
    }

    /// Whether this is a cache that should evict for the index's sake.
    pub(super) fn lacks_headroom(&self) -> bool {
        self.ctx.settings.is_cache && self.is_nearly_full()
    }

    /// Up to `limit` of the blocks that have expired by `now`, earliest first.
    pub(super) fn expired_by(&self, now: u64, limit: usize) -> Vec<(BlockId, Serial)> {
        let block = |name: Name<'_>, it: Location| Some((BlockId::new(name.id).ok()?, it.version));
        let expiries = self.expiries.borrow();
        let due = std::iter::successors(expiries.next(None), |&last| expiries.next(Some(last)));
        let due = due.take_while(|&(expiry, _)| expiry <= now).take(limit);
        due.filter_map(|(expiry, hash)| self.locations.find_expiring(hash, expiry, block)?)
            .collect()
    }

    pub(super) fn insert_blob(&self, version: Serial, file: BlobFile) {
        self.ctx.published.add_blob(version, file.name, file.dir);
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

    pub fn version_of<'a>(&self, id: impl Into<Name<'a>>) -> Option<Serial> {
        self.locate(id.into()).map(|location| location.version)
    }

    /// A block's size, level, expiry and version, even if its expiry has passed.
    pub fn describe(&self, id: &BlockId) -> Option<(u64, StorageLevel, Option<u64>, Serial)> {
        self.locate(id.into()).map(|it| (it.size, it.level(), it.expires_at, it.version))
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
        self.expiries.borrow().next(None).map(|(expiry, _)| expiry)
    }

    /// Marks a block as recently used, for a read that memory answered.
    pub fn note_read(&self, id: &str) {
        self.note_use(id);
    }

    /// The users' blocks that have this prefix and are alive at `now`. It yields as it goes, and
    /// finds every block that is there throughout.
    pub async fn list(&self, prefix: &str, now: u64) -> Vec<(BlockId, Serial)> {
        self.collect(Namespace::User, prefix, |it| it.expires_at.is_none_or(|at| at > now)).await
    }

    pub async fn list_internal(&self, prefix: &str) -> Vec<(BlockId, Serial)> {
        self.collect(Namespace::Internal, prefix, |_| true).await
    }

    /// Starts the [`SortedIds`], and fills them.
    pub async fn sort_ids(&self) {
        self.sorted_ids.borrow_mut().start();
        self.scan(Namespace::User, "", |_| true, |id, _| self.sorted_ids.borrow_mut().insert(id))
            .await;
    }

    async fn collect(
        &self,
        namespace: Namespace,
        prefix: &str,
        wanted: impl Fn(&Location) -> bool,
    ) -> Vec<(BlockId, Serial)> {
        let mut blocks = Vec::new();
        let add = |id: &str, version| blocks.extend(BlockId::new(id).map(|id| (id, version)));
        self.scan(namespace, prefix, wanted, add).await;
        blocks
    }

    async fn scan(
        &self,
        namespace: Namespace,
        prefix: &str,
        wanted: impl Fn(&Location) -> bool,
        mut visit: impl FnMut(&str, Serial),
    ) {
        let (seen, mut resumed) = (Cell::new(0), self.ctx.clock.now());
        let wanted = |location: &Location| {
            seen.update(|seen| seen + 1);
            wanted(location)
        };
        for stripe in 0..self.locations.stripes() {
            self.locations.scan(stripe, prefix, wanted, |name, location| {
                if name.namespace == namespace {
                    visit(name.id, location.version);
                }
            });
            if seen.get() >= SCAN_BATCH {
                seen.set(0);
                self.yield_scan(&mut resumed).await;
            }
        }
    }

    /// Lets the shard's other work run. A scan keeps its core busy, and callers read on their own
    /// threads, so it also makes way for those.
    async fn yield_scan(&self, resumed: &mut Duration) {
        yield_now().await;
        std::thread::yield_now();
        if self.ctx.clock.now() - *resumed >= SCAN_SLICE {
            if self.ctx.dirs.reads.iter().any(Activity::take) {
                self.ctx.clock.sleep(SCAN_PAUSE).await;
            }
            *resumed = self.ctx.clock.now();
        }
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
        if let Some(file) = staged.file.take() {
            self.insert_blob(record.version, file);
            self.ctx.check_headroom();
        }
        let replaced = self.enter(&record, staged.hold.take().as_ref().map(|hold| &*hold.segment));
        if let Some(old) = replaced
            && let Some(file) = self.files.borrow_mut().remove(&old.version)
        {
            self.ctx.published.remove_blob(old.version);
            file.is_garbage.set(true);
        }
        replaced.is_some()
    }

    /// As [`apply`](Self::apply), unless a later version has overtaken the change. It says whether it did.
    pub fn apply_if_newest(&self, staged: Staged<'_>) -> bool {
        let is_newest = self
            .locate((&staged.record).into())
            .is_none_or(|it| it.version < staged.record.version);
        if is_newest {
            self.apply(staged);
        }
        is_newest
    }

    /// Makes `record`, which lies in `segment`, the current one for its id. Returns the put that it
    /// displaces, which is now garbage.
    pub(super) fn enter(&self, record: &Record<'_>, segment: Option<&Segment>) -> Option<Location> {
        let (name, is_users) = (record.into(), record.namespace == Namespace::User);
        let new = match (&record.put, segment) {
            (Some(put), Some(segment)) => {
                segment.live_bytes.update(|bytes| bytes + record.footprint());
                if is_users {
                    self.blocks.update(|blocks| blocks + 1);
                    self.payload_bytes.update(|bytes| bytes + put.block_size());
                }
                let mut new = Location::new(record, segment.key, put);
                // A block that is only moved keeps its expiry, however the clock has been set since.
                new.expires_at = put.expires_at.map(|expiry| {
                    let moved = self.locate(name).filter(|old| old.version == record.version);
                    moved
                        .and_then(|old| old.expires_at)
                        .unwrap_or(self.calendar.at_system_clock(expiry))
                });
                Some(new)
            }
            _ => {
                segment
                    .inspect(|segment| segment.note_tombstone(record.version, record.footprint()));
                None
            }
        };
        let old = self.set_location(name, new);
        self.queues.note_change(record, segment, old);
        let (old, _) = old?;
        let (segment, footprint) = (self.ctx.segment(old.segment), old.footprint(record.id));
        segment.live_bytes.update(|bytes| bytes - footprint);
        segment.note_dead(old.version);
        if new.is_none_or(|new| new.version != old.version) {
            self.discards.note();
        }
        if is_users {
            self.blocks.update(|blocks| blocks - 1);
            self.payload_bytes.update(|bytes| bytes - old.size);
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

    /// Changes the map and the order of expiry, and counts their memory.
    fn set_location(&self, name: Name<'_>, new: Option<Location>) -> Option<(Location, Queue)> {
        let (hash, mut expiries) = (self.locations.hash(name), self.expiries.borrow_mut());
        let (replaced, mut growth) = self.locations.set(hash, name, new);
        let old = replaced.map(|(old, _)| old);
        match (name.namespace, old, new) {
            (Namespace::User, None, Some(_)) => self.sorted_ids.borrow_mut().insert(name.id),
            (Namespace::User, Some(_), None) => self.sorted_ids.borrow_mut().remove(name.id),
            _ => {}
        }
        let expiry =
            |it: Option<Location>| it?.expires_at.filter(|_| name.namespace == Namespace::User);
        let blobs = |it: Option<Location>| isize::from(it.is_some_and(|it| !it.layout().packed));
        growth -=
            EXPIRY_BYTES * isize::from(expiry(old).is_some_and(|at| expiries.remove((at, hash))));
        growth +=
            EXPIRY_BYTES * isize::from(expiry(new).is_some_and(|at| expiries.insert((at, hash))));
        growth += BLOB_BYTES * (blobs(new) - blobs(old));
        let had_headroom = !self.lacks_headroom();
        self.bytes.update(|bytes| bytes.wrapping_add_signed(growth as i64));
        if had_headroom && self.lacks_headroom() {
            self.ctx.wake_compactor();
        }
        replaced
    }

    /// Takes a version out of the index, if it is current, and writes nothing.
    pub(super) fn forget(&self, id: &str, version: Serial) {
        let record = Record::tombstone(id, version);
        if self.is_current_version(&record) {
            self.apply(Staged::of(record, None));
        }
    }

    /// Takes a block out of the index, whatever its version, and writes nothing.
    pub fn forget_user(&self, id: &str) {
        self.version_of(id).inspect(|&version| self.forget(id, version));
    }

    pub(super) fn locate(&self, name: Name<'_>) -> Option<Location> {
        self.locations.get(name)
    }

    /// Whether the index points to this put, in this segment.
    pub(super) fn is_current(&self, record: &Record<'_>, segment: &Segment) -> bool {
        let place = record.put.map(|put| (segment.key, put.offset, record.version));
        let current = self.locate(record.into());
        current.is_some_and(|it| Some((it.segment, it.offset, it.version)) == place)
    }

    pub(super) fn is_current_version(&self, record: &Record<'_>) -> bool {
        self.locate(record.into()).is_some_and(|location| location.version == record.version)
    }

    /// Marks a block as recently used, and gives its location unless it has expired.
    pub(super) fn note_use(&self, id: &str) -> Option<Location> {
        let found = self.locations.look(self.locations.hash(id.into()), id.into(), true, |it| it);
        found.filter(|location| !self.calendar.has_passed(location.expires_at))
    }

    pub(super) fn file_of(&self, location: &Location) -> Option<Rc<BlobFile>> {
        (!location.layout().packed).then(|| self.files.borrow().get(&location.version).cloned())?
    }
}
