//! Puts and removals.
//!
//! [`Writer`] stages a change: it appends the record to the log, and makes it as durable as the store
//! promises. The shard then applies it to the index, which makes it visible. The shard runs one change at a
//! time for any id.

use std::rc::Rc;

use bytes::Buf;
use futures_lite::future::yield_now;
use tokio::sync::Semaphore;

use super::blob::{BlobFiles, FileWriter};
use super::context::Context;
use super::format::body::join_metadata;
use super::format::{Extension, FileRef, Namespace, Put, Record, Serial, is_protected, names};
use super::index::{BlockIndex, Name, Staged};
use super::log::Log;
use super::log::writer::LogWriter;
use super::pacer::Pacer;
use super::segment::Hold;
use super::settings::Durability;
use super::space::Priority;
use crate::compression::{Compressed, Encoding, compress};
use crate::offload::off_shard;
use crate::{BlockId, Compression, Error, ErrorKind, Result, StorageLevel};

/// Blob files written at once for blocks that are already in hand. Each takes a descriptor.
const FILE_PUTS: usize = 8;
/// Blocks removed under one commit.
const EXPIRY_BATCH: usize = 16 << 10;
/// Tombstones are written or applied this many at a time, between yields to the shard's other work.
const BATCH: usize = 1024;

/// Stages one shard's puts and removals.
pub(crate) struct Writer {
    ctx: Rc<Context>,
    index: Rc<BlockIndex>,
    log: Rc<Log>,
    blobs: Rc<BlobFiles>,
    file_puts: Semaphore,
    pub(super) pacer: Pacer,
}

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
    /// `None` leaves it to the store.
    pub compression: Option<Compression>,
    /// The block's form on disk, if that has been made already.
    pub compressed: Option<&'a Compressed>,
}

impl Attributes<'_> {
    pub(super) fn extension(self, encoding: Option<Encoding>) -> Extension {
        Extension { is_protected: self.is_protected, has_shape: !self.shape.is_empty(), encoding }
    }
}

impl Writer {
    pub(super) fn new(
        ctx: Rc<Context>,
        index: Rc<BlockIndex>,
        log: Rc<Log>,
        blobs: Rc<BlobFiles>,
    ) -> Self {
        let (file_puts, pacer) = (Semaphore::new(FILE_PUTS), Pacer::new(ctx.clone()));
        Self { ctx, index, log, blobs, file_puts, pacer }
    }

    pub async fn stage_put<'a>(
        &self,
        name: impl Into<Name<'a>>,
        attributes: Attributes<'_>,
        data: impl Buf + Clone + Send + 'static,
    ) -> Result<Staged<'a>> {
        let (name, size) = (name.into(), data.remaining() as u64);
        // A cache's segments shrink with its quota.
        let half_segment =
            self.ctx.dirs.space.cache_segment_size().map_or(u64::MAX, |size| size / 2);
        if size >= self.ctx.settings.pack_below.min(half_segment) {
            return Box::pin(async {
                let _space = match &self.ctx.pressure.cache {
                    Some(cache) => {
                        // A compressed file grows in steps, and would evict until it reached the limit.
                        cache.check_size(size)?;
                        cache.admit(size).await
                    }
                    None => None,
                };
                let _descriptor = self.file_puts.acquire().await;
                let mut writer = self.create_file(name.id, attributes.compression).await?;
                writer.append(data).await?;
                self.stage_file(name, attributes, writer).await
            })
            .await;
        }
        let staged = self.append_packed(name, attributes, data).await?;
        self.settle(&staged).await.map(|()| staged)
    }

    /// The first half of [`stage_put`](Self::stage_put) for a block below `pack_below`. The caller must
    /// [`settle`](Self::settle) it.
    pub async fn append_packed<'a>(
        &self,
        name: Name<'a>,
        attributes: Attributes<'_>,
        data: impl Buf + Clone + Send + 'static,
    ) -> Result<Staged<'a>> {
        let made = match self.ctx.settings.codec(attributes.compression) {
            Some(codec) if attributes.compressed.is_none() => {
                let data = data.clone();
                Box::pin(off_shard(move || compress(codec, data))).await?
            }
            _ => None,
        };
        let metadata = join_metadata(attributes.shape, attributes.metadata);
        let (payload, encoding) = payload_of(data, attributes.compressed.or(made.as_ref()));
        let put = self.draft(name, (payload.remaining() as u64, encoding), attributes, &metadata);
        self.append(name, Some(put), attributes.version, self.packer(payload, &metadata)).await
    }

    /// Stages a put whose caller has [claimed](super::Claims::claim) its space in `dir`, and has returned.
    pub async fn stage_claimed<'a>(
        &self,
        id: &'a str,
        dir: usize,
        attributes: Attributes<'_>,
        data: &[u8],
    ) -> Staged<'a> {
        let (name, log_writer) = (id.into(), &self.log.changes[dir]);
        let metadata = join_metadata(attributes.shape, attributes.metadata);
        let (payload, encoding) = payload_of(data, attributes.compressed);
        let put = self.draft(name, (payload.remaining() as u64, encoding), attributes, &metadata);
        let mut record = record_of(name, Serial::default(), Some(put));
        log_writer.redeem(&record).await;
        record.version = self.ctx.next_serial();
        let hold = Hold::for_staging(log_writer.push(&mut record, self.packer(payload, &metadata)));
        self.renew_grant(log_writer);
        self.note_change();
        Staged::of(record, Some(hold))
    }

    /// Copies a packed block into its record's body.
    fn packer(&self, data: impl Buf, metadata: &[u8]) -> impl FnOnce(&mut [u8], &mut Record<'_>) {
        move |body, record| {
            let seed = self.ctx.dirs.seed(record.version);
            if let Some(put) = &mut record.put {
                put.checksum = put.layout().write_packed(body, data, metadata, seed);
            }
        }
    }

    /// Lets further puts return before they reach the shard, unless they should wait or may fail.
    fn renew_grant(&self, log_writer: &LogWriter) {
        if self.ctx.settings.durability == Durability::Always {
            return;
        }
        match self.pacer.slows_puts()
            || self.index.is_nearly_full()
            || self.log.may_have_failed_puts()
        {
            true => log_writer.revoke_grant(),
            false => log_writer.renew_grant(),
        }
    }

    fn note_change(&self) {
        if let Durability::Interval(_) = self.ctx.settings.durability {
            self.log.changed.notify_one();
        }
    }

    /// Waits while a cache evicts for a new id's sake. Any other store refuses the id.
    async fn wait_for_index(&self, name: Name<'_>) -> Result<()> {
        while self.index.is_full()
            && name.namespace == Namespace::User
            && self.index.locate(name).is_none()
        {
            let evictions = self.index.evictions.get();
            if self.ctx.settings.is_cache && !self.ctx.stopping.get() {
                let tried = self.index.eviction_ended.notified();
                self.ctx.wake_compactor();
                tried.await;
            }
            if self.index.is_full() && self.index.evictions.get() == evictions {
                let bound = self.ctx.settings.index_memory;
                let message =
                    format!("the index has taken its {bound} bytes of memory; raise index_memory");
                return Err(Error::new(ErrorKind::DiskFull, message));
            }
        }
        Ok(())
    }

    pub async fn create_file(
        &self,
        id: impl AsRef<str>,
        compression: Option<Compression>,
    ) -> Result<FileWriter> {
        self.blobs.create(id.as_ref(), self.ctx.settings.codec(compression)).await
    }

    pub async fn stage_file<'a>(
        &self,
        name: impl Into<Name<'a>>,
        attributes: Attributes<'_>,
        writer: FileWriter,
    ) -> Result<Staged<'a>> {
        let name = name.into();
        let (mut file, crcs, encoding) = writer.finish().await?;
        let metadata = join_metadata(attributes.shape, attributes.metadata);
        let unsummed = Some(FileRef { name: file.name, table_checksum: 0 });
        let put = Put {
            file: unsummed,
            ..self.draft(name, (file.size, encoding), attributes, &metadata)
        };
        let staged = self.append(name, Some(put), attributes.version, |body, record| {
            let seed = self.ctx.dirs.seed(record.version);
            if let Some(put) = &mut record.put {
                let (checksum, table_checksum) =
                    put.layout().write_filed(body, &crcs, &metadata, seed);
                put.checksum = checksum;
                put.file = Some(FileRef { name: file.name, table_checksum });
            }
        });
        let mut staged = staged.await?;
        if !self.ctx.is_persistent()
            && self.ctx.settings.pack_below == 0
            && name.namespace == Namespace::User
            && names::is_safe_file_name(name.id)
        {
            self.vacate_sparks_path(name).await?;
            file.take_alias(&self.ctx, name.id).await?;
        }
        // Even if the sync fails, the record may survive; the next open then decides.
        file.is_garbage.set(false);
        staged.file = Some(file);
        self.settle(&staged).await.map(|()| staged)
    }

    /// Stages the removal of whatever the disk has for `name`, which may be nothing.
    pub async fn stage_removal<'a>(&self, name: impl Into<Name<'a>>) -> Result<Staged<'a>> {
        let name = name.into();
        if self.ctx.is_persistent()
            && (self.index.locate(name).is_some() || self.log.may_have_failed_puts())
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
        // In a cache, the journal already keeps a crash from bringing it back.
        if let Some(dir) = staged.dir().filter(|_| !self.ctx.settings.is_cache) {
            self.log.commit_change(dir).await?;
        }
        Ok(self.index.apply(staged))
    }

    /// Removes the next blocks that have expired by `now`, durably, so that no clock that is set back
    /// revives them. It gives `expired` each id, and says whether it found any.
    pub async fn expire_some(&self, now: u64, mut expired: impl FnMut(&BlockId)) -> Result<bool> {
        let due = self.index.expired_by(now, EXPIRY_BATCH);
        let blocks = || due.iter().map(|(id, version)| (id.as_str(), *version));
        let mut write_tombstones = async |priority| {
            self.write_tombstones(blocks(), priority, |place| expired(&due[place].0)).await
        };
        match self.ctx.with_reclaim(async || write_tombstones(Priority::Removal).await).await {
            Err(error) if error.kind() == ErrorKind::DiskFull => {
                write_tombstones(Priority::Compaction(0)).await?
            }
            outcome => outcome?,
        }
        Ok(!due.is_empty())
    }

    /// Fails if the existing block for `id` is in a directory that has failed, since it might not
    /// survive.
    pub fn check_sound(&self, id: &BlockId) -> Result<()> {
        let (dirs, preferred) = (&self.ctx.dirs, self.ctx.settings.placement.slot(id.as_str()).dir);
        let home = self.index.locate(id.into()).map(|it| self.ctx.segment(it.segment).file.dir);
        match self.ctx.is_persistent() {
            true => dirs.check_writable(home.unwrap_or(preferred)),
            false => Ok(()),
        }
    }

    /// Removes those of `blocks` that are still current, and calls `removed` with the position of
    /// each. It asks no shard for space, so compaction may call it.
    ///
    /// It needs no key lock: each tombstone has its put's version, so it cannot hide a newer put
    /// that is under way.
    pub(super) async fn write_tombstones<'a>(
        &self,
        blocks: impl Iterator<Item = (&'a str, Serial)>,
        priority: Priority,
        mut removed: impl FnMut(usize),
    ) -> Result<()> {
        let (mut tombstones, mut outcome) = (Vec::new(), Ok(()));
        for (place, (id, version)) in blocks.enumerate() {
            match self.stage_tombstone(Record::tombstone(id, version), priority).await {
                Ok(staged) => tombstones.extend(staged.map(|staged| (place, staged))),
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            }
            pause(place).await;
        }
        // The tombstones are made durable before they are applied, because a later remove would
        // find nothing and so write nothing.
        let durable = if tombstones.is_empty() { Ok(()) } else { self.log.make_durable().await };
        for (place, staged) in tombstones {
            let sound = staged.dir().map_or(Ok(()), |dir| self.ctx.dirs.check_writable(dir));
            if durable.is_ok() && sound.is_ok() && self.index.is_current_version(&staged.record) {
                self.index.apply(staged);
                removed(place);
            } else if let Some(hold) = &staged.hold {
                hold.segment.note_tombstone(staged.record.version, staged.record.footprint());
            }
            outcome = outcome.and(sound);
            pause(place).await;
        }
        outcome.and(durable)
    }

    async fn stage_tombstone<'a>(
        &self,
        mut record: Record<'a>,
        priority: Priority,
    ) -> Result<Option<Staged<'a>>> {
        if !self.index.is_current_version(&record) {
            return Ok(None);
        }
        if !self.ctx.is_persistent() {
            self.vacate_sparks_path(Name { namespace: record.namespace, id: record.id }).await?;
            return Ok(Some(Staged::of(record, None)));
        }
        let log_writer = self.log.writer_for_reclaim(&record, priority).await?;
        if !self.index.is_current_version(&record) {
            return Ok(None);
        }
        let hold = Hold::for_staging(log_writer.push(&mut record, |_, _| ()));
        Ok(Some(Staged::of(record, Some(hold))))
    }

    async fn vacate_sparks_path(&self, name: Name<'_>) -> Result<()> {
        match self.index.locate(name).and_then(|location| self.index.file_of(&location)) {
            Some(file) => file.give_up_alias(&self.ctx).await,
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
        self.ctx.check_changeable()?;
        let mut record = record_of(name, Serial::default(), put);
        if let Some(put) = put {
            if put.extension.is_some() && self.ctx.dirs.needs_upgrade() {
                Box::pin(self.ctx.dirs.upgrade(&self.ctx.io, &self.ctx.buffers)).await?;
            }
            if self.index.is_full() {
                Box::pin(self.wait_for_index(name)).await?;
            }
            if self.pacer.slows_puts() {
                Box::pin(self.pacer.admit(record.footprint())).await;
            }
        }
        let mut log_writer = match &self.log.changes[..] {
            [only] => only,
            log_writers => &log_writers[self.ctx.settings.placement.slot(name.id).dir],
        };
        if !log_writer.has_capacity(&record) {
            log_writer = Box::pin(self.log.find_capacity(&record)).await?;
            self.pacer.refresh();
        }
        record.version = version.unwrap_or_else(|| self.ctx.next_serial());
        let hold = Hold::for_staging(log_writer.push(&mut record, fill));
        self.renew_grant(log_writer);
        Ok(Staged::of(record, Some(hold)))
    }

    /// Makes a change that has been appended as durable as the store promises.
    pub async fn settle(&self, staged: &Staged<'_>) -> Result<()> {
        let Some(dir) = staged.dir() else { return Ok(()) };
        let Record { namespace, id, .. } = staged.record;
        if self.ctx.settings.durability == Durability::Always {
            return self.log.commit_change(dir).await;
        }
        self.note_change();
        if !self.ctx.settings.is_cache || namespace != Namespace::User {
            return Ok(());
        }
        // No crash may bring back a cache's old version. After a power loss a journal voids only the
        // evictable blocks, so a change to any other is committed.
        if !self.log.may_have_failed_puts() {
            let Some(old) = self.index.locate(Name { namespace, id }) else { return Ok(()) };
            if !is_protected(id, old.extension()) {
                if self.log.journal.invalidate(old.version).await {
                    return Ok(());
                }
                // This empties the journal too. Only the error of the change's own directory counts.
                let _ = Box::pin(self.log.commit()).await;
            }
        }
        self.log.commit_change(dir).await
    }

    /// A put's header before it has a place and checksums. `metadata` includes the shape.
    fn draft(
        &self,
        name: Name<'_>,
        (size, encoding): (u64, Option<Encoding>),
        attributes: Attributes<'_>,
        metadata: &[u8],
    ) -> Put {
        let Attributes { level, expires_at, .. } = attributes;
        let expires_at = expires_at.map(|expiry| self.index.calendar.to_system_clock(expiry));
        let extension = attributes.extension(encoding).if_needed(name.id);
        let metadata_len = metadata.len() as u16;
        Put { offset: 0, size, metadata_len, checksum: 0, level, file: None, expires_at, extension }
    }
}

/// The bytes that go to disk: `compressed` if there is one, and otherwise `data`.
fn payload_of(data: impl Buf, compressed: Option<&Compressed>) -> (impl Buf, Option<Encoding>) {
    match compressed {
        Some(it) => (data.take(0).chain(&it.payload[..]), Some(it.encoding)),
        None => (data.take(usize::MAX).chain(&[][..]), None),
    }
}

fn record_of(name: Name<'_>, version: Serial, put: Option<Put>) -> Record<'_> {
    Record { id: name.id, namespace: name.namespace, version, put, is_short: false }
}

async fn pause(place: usize) {
    if place % BATCH == BATCH - 1 {
        yield_now().await;
    }
}
