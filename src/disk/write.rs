//! Puts and removals. Each is staged, which makes it as durable as the store promises, and then
//! applied, which makes it visible. The shard runs one at a time for any id.

use std::rc::Rc;

use bytes::Buf;

use super::format::body::join_metadata;
use super::format::record::{Extension, FileRef, Namespace, Put, Record, is_protected};
use super::format::{Serial, names};
use super::index::Location;
use super::key::{Key, Name};
use super::lane::Lane;
use super::own_file::{FileWriter, OwnFile};
use super::placement::Slot;
use super::segment::{Hold, Phase};
use super::space::Right;
use super::{DiskStore, Durability};
use crate::{BlockId, Error, ErrorKind, Result, StorageLevel};

/// What a put stores beside a block's id and bytes.
#[derive(Clone, Copy)]
pub(crate) struct Attributes<'a> {
    pub level: StorageLevel,
    pub metadata: &'a [u8],
    pub shape: &'a [u8],
    pub expires_at: Option<u64>,
    pub is_protected: bool,
    /// The version that the block has already, if it comes from memory.
    pub version: Option<Serial>,
}

/// A change that the index does not show yet.
#[must_use]
pub(crate) struct Staged<'a> {
    pub(super) record: Record<'a>,
    /// `None` for a removal that needed no tombstone.
    pub(super) hold: Option<Hold>,
    file: Option<OwnFile>,
}

impl<'a> Staged<'a> {
    pub(super) fn of(record: Record<'a>, hold: Option<Hold>) -> Self {
        Self { record, hold, file: None }
    }

    /// The directory of its record, if it has one.
    pub(super) fn dir(&self) -> Option<usize> {
        self.hold.as_ref().map(|hold| hold.segment.file.dir)
    }
}

impl Drop for Staged<'_> {
    /// A put that was never applied is in its segment all the same.
    fn drop(&mut self) {
        if let (Some(hold), Some(_)) = (&self.hold, self.record.put) {
            hold.segment.note_dead(self.record.version);
        }
    }
}

impl DiskStore {
    pub async fn stage_put<'a>(
        &self,
        name: impl Into<Name<'a>>,
        attributes: Attributes<'_>,
        data: impl Buf,
    ) -> Result<Staged<'a>> {
        let (name, size) = (name.into(), data.remaining() as u64);
        if size >= self.site.settings.pack_below {
            return Box::pin(async {
                let _space = match &self.site.store.cache {
                    Some(cache) => cache.admit(size).await,
                    None => None,
                };
                let _descriptor = self.file_puts.acquire().await;
                let mut writer = self.own_files.create(name.id).await?;
                writer.append(data).await?;
                self.stage_file(name, attributes, writer).await
            })
            .await;
        }
        let metadata = join_metadata(attributes.shape, attributes.metadata);
        let put = self.draft(name, size, attributes, &metadata);
        let staged = self.append(name, Some(put), attributes.version, |body, record| {
            let seed = self.site.store.seed(record.version);
            if let Some(put) = &mut record.put {
                put.checksum = put.layout().write_packed(body, data, &metadata, seed);
            }
        });
        let staged = staged.await?;
        self.settle(&staged).await.map(|()| staged)
    }

    pub async fn create_file(&self, id: &BlockId) -> Result<FileWriter> {
        self.own_files.create(id.as_str()).await
    }

    pub async fn stage_file<'a>(
        &self,
        name: impl Into<Name<'a>>,
        attributes: Attributes<'_>,
        writer: FileWriter,
    ) -> Result<Staged<'a>> {
        let name = name.into();
        let (mut file, crcs) = writer.finish().await?;
        let metadata = join_metadata(attributes.shape, attributes.metadata);
        let unsummed = Some(FileRef { name: file.name, table_checksum: 0 });
        let put = Put { file: unsummed, ..self.draft(name, file.size, attributes, &metadata) };
        let staged = self.append(name, Some(put), attributes.version, |body, record| {
            let seed = self.site.store.seed(record.version);
            if let Some(put) = &mut record.put {
                let (checksum, table_checksum) =
                    put.layout().write_filed(body, &crcs, &metadata, seed);
                put.checksum = checksum;
                put.file = Some(FileRef { name: file.name, table_checksum });
            }
        });
        let mut staged = staged.await?;
        if !self.site.is_persistent()
            && self.site.settings.pack_below == 0
            && name.namespace == Namespace::User
            && names::is_safe_file_name(name.id)
        {
            self.vacate_sparks_path(name).await?;
            file.take_alias(&self.site, name.id).await?;
        }
        // Even if the sync fails, the record may survive; the next open then decides.
        file.doomed.set(false);
        staged.file = Some(file);
        self.settle(&staged).await.map(|()| staged)
    }

    /// Stages the removal of whatever the disk has for `name`, which may be nothing.
    pub async fn stage_removal<'a>(&self, name: impl Into<Name<'a>>) -> Result<Staged<'a>> {
        let name = name.into();
        if self.site.is_persistent() && (self.locate(name).is_some() || self.may_have_failed_puts())
        {
            let staged = self.append(name, None, None, |_, _| ()).await?;
            return self.settle(&staged).await.map(|()| staged);
        }
        self.vacate_sparks_path(name).await?;
        Ok(Staged::of(record_of(name, Serial::default(), None), None))
    }

    /// Removes a block that has expired, so that no crash brings it back, and says whether it was there.
    pub async fn remove_expired(&self, id: &BlockId) -> Result<bool> {
        let staged = self.stage_removal(id).await?;
        // A cache's journal has seen to that.
        if let Some(dir) = staged.dir().filter(|_| !self.site.settings.is_cache) {
            self.commit_change(dir).await?;
        }
        Ok(self.apply(staged))
    }

    /// Fails if the block that is there for `id` cannot be promised to survive: its directory has
    /// failed.
    pub fn check_sound(&self, id: &BlockId) -> Result<()> {
        let (store, preferred) =
            (&self.site.store, self.site.settings.placement.slot(id.as_str()).dir);
        let home =
            self.locate(id.into()).map(|location| self.site.segment(location.segment).file.dir);
        match self.site.is_persistent() {
            true => store.check_writable(home.unwrap_or(preferred)),
            false => Ok(()),
        }
    }

    /// Makes a change visible, and says whether the disk had the block before.
    pub fn apply(&self, mut staged: Staged<'_>) -> bool {
        let record = staged.record;
        let replaced = self.enter(&record, staged.hold.take().as_ref().map(|hold| &*hold.segment));
        let mut files = self.files.borrow_mut();
        if let Some(file) = staged.file.take() {
            files.insert(record.version, Rc::new(file));
            self.mind_headroom();
        }
        if let Some(file) = replaced.and_then(|old| files.remove(&old.version())) {
            file.doomed.set(true);
        }
        replaced.is_some()
    }

    /// Makes `record`, which lies in `segment`, the current one for its id. Returns the put that it
    /// displaces, which is now garbage.
    pub(super) fn enter(
        &self,
        record: &Record<'_>,
        segment: Option<&super::segment::Segment>,
    ) -> Option<Location> {
        let (key, mut index) = (Key::new(record.namespace, record.id), self.index.borrow_mut());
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
        self.hand.note_change(&self.site, record, old);
        let old = old?;
        if record.put.is_some() && old.is_used() {
            // A block that is moved or replaced stays as hot as it was.
            index.set_at(position, |location| _ = location.set_used(true));
        }
        let (segment, footprint) = (self.site.segment(old.segment), old.footprint(record.id));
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
            self.compaction.note_garbage(&self.site, &segment, footprint);
        }
        Some(old)
    }

    /// A lane that `record` can be pushed to, which must then happen without an await.
    pub(super) async fn lane_with_room(&self, record: &Record<'_>, right: Right) -> Result<&Lane> {
        let slot = self.site.settings.placement.slot(record.id);
        let in_dir = async |slot: Slot| {
            let lane = &self.lanes[slot.dir];
            lane.make_room(record, right).await.map(|()| lane)
        };
        self.site.store.with_failover(slot, in_dir).await
    }

    /// On a full disk, garbage goes first. Only then does a put take scraps, or a removal the part of
    /// the reserve that compaction needs.
    async fn find_room(&self, record: &Record<'_>) -> Result<&Lane> {
        let (right, last_resort) = match (record.put, record.namespace) {
            (Some(_), Namespace::User) => (Right::Usual, Right::Scraps),
            // The engine's state is small, and must change before a batch's blocks can be removed.
            _ => (Right::Removal, Right::Relief(0)),
        };
        match self.site.with_relief(async || self.lane_with_room(record, right).await).await {
            Err(error) if error.kind() == ErrorKind::DiskFull => {
                self.lane_with_room(record, last_resort).await
            }
            outcome => outcome,
        }
    }

    pub(super) async fn vacate_sparks_path(&self, name: Name<'_>) -> Result<()> {
        match self.locate(name).and_then(|location| self.file_of(&location)) {
            Some(file) => file.give_up_alias(&self.site).await,
            None => Ok(()),
        }
    }

    async fn append<'a>(
        &self,
        name: Name<'a>,
        put: Option<Put>,
        version: Option<Serial>,
        fill: impl FnOnce(&mut [u8], &mut Record<'_>),
    ) -> Result<Staged<'a>> {
        self.site.check_changeable()?;
        if let Some(put) = put {
            if put.extension.is_some() && self.site.store.needs_upgrade() {
                Box::pin(self.site.store.upgrade(&self.site)).await?;
            }
            if self.index.borrow().is_full() {
                return Err(Error::new(
                    ErrorKind::DiskFull,
                    "the shard holds as many blocks as it can index",
                ));
            }
            self.compaction.wait_while_behind().await;
        }
        let mut record = record_of(name, Serial::default(), put);
        let mut lane = match &self.lanes[..] {
            [only] => only,
            lanes => &lanes[self.site.settings.placement.slot(name.id).dir],
        };
        if !lane.has_room(&record) {
            lane = Box::pin(self.find_room(&record)).await?;
        }
        record.version = version.unwrap_or_else(|| self.next_version());
        let hold = Hold::for_staging(lane.push(&mut record, fill));
        Ok(Staged::of(record, Some(hold)))
    }

    /// Makes a change that has been appended as durable as the store promises.
    async fn settle(&self, staged: &Staged<'_>) -> Result<()> {
        let Some(dir) = staged.dir() else { return Ok(()) };
        let Record { namespace, id, .. } = staged.record;
        if self.site.settings.durability == Durability::Always {
            return self.commit_change(dir).await;
        }
        if let Durability::Interval(_) = self.site.settings.durability {
            self.changed.notify_one();
        }
        if !self.site.settings.is_cache || namespace != Namespace::User {
            return Ok(());
        }
        // No crash may bring back a cache's old version. After a power loss a journal voids only the
        // evictable blocks, so a change to any other is committed.
        if !self.may_have_failed_puts() {
            let Some(old) = self.locate(Name { namespace, id }) else { return Ok(()) };
            if !is_protected(id, old.extension()) {
                if self.journal.invalidate(old.version()).await {
                    return Ok(());
                }
                // This empties the journal too. Only the error of the change's own directory counts.
                let _ = Box::pin(self.commit()).await;
            }
        }
        self.commit_change(dir).await
    }

    /// A put's header before it has a place and checksums. `metadata` includes the shape.
    fn draft(&self, name: Name<'_>, size: u64, attributes: Attributes<'_>, metadata: &[u8]) -> Put {
        let Attributes { level, shape, expires_at, is_protected, .. } = attributes;
        let expires_at = expires_at.map(|expiry| self.calendar.to_system_clock(expiry));
        let extension = Extension { is_protected, has_shape: !shape.is_empty() }.if_needed(name.id);
        let metadata_len = metadata.len() as u16;
        Put { offset: 0, size, metadata_len, checksum: 0, level, file: None, expires_at, extension }
    }

    async fn commit_change(&self, dir: usize) -> Result<()> {
        // Boxed, since every put's future would otherwise have its size.
        let outcome = Box::pin(self.lanes[dir].commit()).await;
        outcome.inspect_err(|_| self.has_failed_change.set(true))
    }

    /// A put that failed is in no index, and may be on disk all the same.
    fn may_have_failed_puts(&self) -> bool {
        self.has_failed_change.get() || self.has_failed_dir()
    }
}

fn record_of(name: Name<'_>, version: Serial, put: Option<Put>) -> Record<'_> {
    Record { id: name.id, namespace: name.namespace, version, put }
}
