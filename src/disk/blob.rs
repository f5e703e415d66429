//! Files that hold one large block each: writing them, and deleting them once nothing needs them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};

use super::context::Context;
use super::file_cache::Descriptor;
use super::format::body::CHUNK;
use super::format::{Serial, body, names};
use super::placement::Slot;
use super::space::Allotment;
use crate::arena::{PAGE, Piece};
use crate::compression::{Codec, Encoder, Encoding};
use crate::io::{OpenMode, Written};
use crate::limits::{MAX_BLOCK_BYTES, shard_share};
use crate::offload::off_shard;
use crate::{Error, ErrorKind, Result};

/// The largest write. Each is a whole number of checksum chunks.
const WRITE_BYTES: usize = 1 << 20;
/// Writes in flight to all of a shard's blob files.
const WRITE_DEPTH: usize = 6;

pub(super) struct BlobFile {
    pub name: Serial,
    pub dir: usize,
    /// The file's numbered path, which no other file ever has.
    pub path: PathBuf,
    /// The path that Spark would give the file, while it is there. The lock is held while the file
    /// is opened or renamed.
    alias: Mutex<Option<PathBuf>>,
    pub size: u64,
    /// Set while no record needs it. It is then deleted once its last reader is done.
    pub is_garbage: Cell<bool>,
    pub allotment: Allotment,
    garbage: Rc<Garbage>,
}

/// Files that are waiting to be deleted.
#[derive(Default)]
pub(super) struct Garbage {
    pub files: RefCell<Vec<GarbageFile>>,
    pub added: Notify,
}

pub(super) struct GarbageFile {
    pub name: Serial,
    pub dir: usize,
    pub path: PathBuf,
    pub allotment: Allotment,
}

impl BlobFile {
    pub async fn open(&self, ctx: &Context) -> Result<Rc<Descriptor>> {
        let alias = self.alias.lock().await;
        let (path, mode) = (alias.as_ref().unwrap_or(&self.path), ctx.dirs.mode(self.dir));
        ctx.descriptors.get(&ctx.io, self.name, path, mode, false).await
    }

    /// Where the file is now, for a message.
    pub fn current_path(&self) -> PathBuf {
        self.alias
            .try_lock()
            .ok()
            .and_then(|alias| alias.clone())
            .unwrap_or_else(|| self.path.clone())
    }

    /// Moves the file to Spark's path for `id`.
    pub async fn take_alias(&mut self, ctx: &Context, id: &str) -> Result<()> {
        let alias = self.path.with_file_name(id);
        ctx.io.rename(&self.path, &alias).await?;
        // The cached descriptor would name the wrong path in errors.
        ctx.descriptors.close(self.name);
        *self.alias.get_mut() = Some(alias);
        Ok(())
    }

    /// Renames the file back to its numbered path, so that a new version can take Spark's path.
    /// Readers of this version still find it.
    pub async fn give_up_alias(&self, ctx: &Context) -> Result<()> {
        let mut alias = self.alias.lock().await;
        if let Some(from) = &*alias {
            match ctx.io.rename(from, &self.path).await {
                // A block whose file has been deleted can still be removed or replaced.
                Err(error) if !error.is_os(std::io::ErrorKind::NotFound) => return Err(error),
                _ => *alias = None,
            }
        }
        Ok(())
    }
}

impl Drop for BlobFile {
    fn drop(&mut self) {
        if self.is_garbage.get() {
            let (path, allotment) = (std::mem::take(&mut self.path), self.allotment.take());
            let file = GarbageFile { name: self.name, dir: self.dir, path, allotment };
            self.garbage.files.borrow_mut().push(file);
            self.garbage.added.notify_one();
        }
    }
}

/// Creates one shard's blob files, and queues them for deletion.
pub(super) struct BlobFiles {
    ctx: Rc<Context>,
    pub garbage: Rc<Garbage>,
    /// Sub-directories known to exist, durably.
    ready_slots: RefCell<BTreeSet<Slot>>,
    write_permits: Arc<Semaphore>,
}

impl BlobFiles {
    pub fn new(ctx: Rc<Context>) -> Self {
        let depth = shard_share(WRITE_DEPTH, ctx.settings.placement.shards).max(1);
        let write_permits = Arc::new(Semaphore::new(depth));
        Self { ctx, garbage: Rc::default(), ready_slots: RefCell::default(), write_permits }
    }

    pub fn adopt(&self, name: Serial, (dir, path): (usize, PathBuf), size: u64) -> BlobFile {
        let allotment = self.ctx.dirs.space.allotment();
        allotment.set(size.next_multiple_of(PAGE as u64));
        let ((alias, is_garbage), garbage) = (Default::default(), self.garbage.clone());
        BlobFile { name, dir, path, size, alias, is_garbage, allotment, garbage }
    }

    /// Where a file for `id` belongs.
    pub fn place(&self, id: &str, name: Serial) -> (usize, PathBuf) {
        self.place_in(self.ctx.settings.placement.slot(id), name)
    }

    pub async fn create(&self, id: &str, codec: Option<Codec>) -> Result<FileWriter> {
        let (ctx, slot) = (&self.ctx, self.ctx.settings.placement.slot(id));
        ctx.check_changeable()?;
        let create = async |slot| self.create_in(slot, codec).await;
        ctx.with_reclaim(async || ctx.dirs.with_failover(slot, &create).await).await
    }

    fn place_in(&self, slot: Slot, name: Serial) -> (usize, PathBuf) {
        (slot.dir, slot.folder(&self.ctx.dirs.roots[slot.dir].path).join(names::blob_file(name)))
    }

    async fn create_in(&self, slot: Slot, codec: Option<Codec>) -> Result<FileWriter> {
        let ctx = &self.ctx;
        ctx.dirs.check_in_place(slot.dir)?;
        if !self.ready_slots.borrow().contains(&slot) {
            let root = &ctx.dirs.roots[slot.dir].path;
            ctx.io.create_dir(&slot.folder(root)).await?;
            ctx.must_sync(slot.dir, ctx.io.sync_dir(root)).await?;
            self.ready_slots.borrow_mut().insert(slot);
        }
        let name = ctx.next_serial();
        let own = self.adopt(name, self.place_in(slot, name), 0);
        let mode = OpenMode { create: true, ..ctx.dirs.mode(slot.dir) };
        ctx.descriptors.get(&ctx.io, name, &own.path, mode, false).await?;
        own.is_garbage.set(true);
        let (ctx, permits) = (ctx.clone(), self.write_permits.clone());
        Ok(FileWriter {
            ctx,
            permits,
            own,
            encoder: codec.map(Encoder::new),
            crcs: Vec::new(),
            partial: None,
            writes: VecDeque::new(),
        })
    }
}

/// Writes a blob file. Dropping the writer deletes the file. It holds no descriptor between calls,
/// because any number of callers may stall.
pub(crate) struct FileWriter {
    ctx: Rc<Context>,
    permits: Arc<Semaphore>,
    /// The file's `size` counts only the bytes that have been submitted.
    own: BlobFile,
    encoder: Option<Encoder>,
    crcs: Vec<u32>,
    /// A buffer that is not full yet, and the number of bytes in it.
    partial: Option<(Piece, usize)>,
    writes: VecDeque<Written>,
}

impl FileWriter {
    /// After a failure the writer must be dropped.
    pub async fn append(&mut self, mut data: impl Buf) -> Result<()> {
        let Some(mut encoder) = self.encoder.take() else { return self.append_payload(data).await };
        while data.has_remaining() {
            let part = data.copy_to_bytes(data.chunk().len().min(WRITE_BYTES));
            if encoder.pass_raw(&part) {
                self.append_payload(part).await?;
                continue;
            }
            let encode = move || {
                encoder.push(part);
                encoder
            };
            encoder = off_shard(encode).await?;
            // Only whole chunks are passed on, so that a caller that stalls holds no write buffer.
            let rest = encoder.output.split_off(encoder.output.len() / CHUNK * CHUNK);
            self.append_payload(&std::mem::replace(&mut encoder.output, rest)[..]).await?;
        }
        self.encoder = Some(encoder);
        Ok(())
    }

    async fn append_payload(&mut self, mut data: impl Buf) -> Result<()> {
        let partial_len = self.partial.as_ref().map_or(0, |(_, len)| *len);
        self.reserve(self.own.size + (partial_len + data.remaining()) as u64).await?;
        while data.has_remaining() {
            let (mut buffer, filled) = match self.partial.take() {
                Some(partial) => partial,
                None => {
                    // A caller that stalls after whole chunks then holds no buffer here.
                    let len = data.remaining().next_multiple_of(CHUNK).min(WRITE_BYTES);
                    (self.ctx.buffers.take(len)?, 0)
                }
            };
            let len = (filled + 1).next_multiple_of(CHUNK).min(filled + data.remaining());
            let begun = self.crcs.pop_if(|_| !filled.is_multiple_of(CHUNK)).unwrap_or(0);
            self.crcs.push(body::fill_chunk(&mut buffer[filled..len], &mut data, begun));
            match len == buffer.len() {
                true => self.send(buffer, len).await?,
                false => self.partial = Some((buffer, len)),
            }
        }
        Ok(())
    }

    /// Takes the file at `source` as the whole block, reading it once. It is moved into place, or
    /// across filesystems copied. The writer has no codec.
    pub async fn absorb(&mut self, source: &Path) -> Result<()> {
        let ctx = self.ctx.clone();
        // Its writer has most likely left it in the page cache.
        let file = ctx.io.open(source, OpenMode { create: false, direct: false }).await?;
        let len = ctx.io.len(&file).await?;
        if len > MAX_BLOCK_BYTES {
            let message = format!("{len} bytes; the limit for a block is {MAX_BLOCK_BYTES}");
            return Err(Error::invalid_input(message).at(source));
        }
        ctx.pressure.cache.as_ref().map_or(Ok(()), |cache| cache.check_size(len))?;
        let padded = len.next_multiple_of(PAGE as u64);
        ctx.with_reclaim(async || ctx.dirs.space.charge(&self.own.allotment, padded)).await?;
        let moved = match ctx.io.rename(source, &self.own.path).await {
            Err(error) if error.is_os(std::io::ErrorKind::CrossesDevices) => {
                self.own.allotment.set(0);
                false
            }
            outcome => outcome.map(|()| true)?,
        };
        for offset in (0..len).step_by(WRITE_BYTES) {
            let wanted = WRITE_BYTES.min((len - offset) as usize);
            let (buffer, count) = ctx.io.read(&file, offset, ctx.buffers.take(wanted)?).await?;
            if count != wanted {
                return Err(Error::invalid_input("changed while it was committed").at(source));
            }
            match moved {
                true => self.crcs.extend(body::chunk_crcs(&buffer[..count])),
                false => self.append(&buffer[..count]).await?,
            }
        }
        if moved {
            // The cached descriptor is of the empty file that it replaced.
            ctx.descriptors.close(self.own.name);
            self.own.size = len;
        }
        Ok(())
    }

    /// Completes the file, durably if the store is persistent, and gives its chunks' CRCs and its encoding.
    pub(super) async fn finish(mut self) -> Result<(BlobFile, Vec<u32>, Option<Encoding>)> {
        let (rest, encoding) = match self.encoder.take() {
            Some(encoder) => off_shard(move || encoder.finish()).await?,
            None => Default::default(),
        };
        if !rest.is_empty() {
            self.append_payload(&rest[..]).await?;
        }
        if let Some((buffer, len)) = self.partial.take() {
            self.send(buffer, len).await?;
        }
        self.wait_until_in_flight(0).await?;
        let Self { ctx, own, crcs, .. } = self;
        let file = &own.open(&ctx).await?.file;
        if own.allotment.bytes() != own.size {
            ctx.io.set_len(file, own.size).await.map_err(|error| ctx.dirs.blame(own.dir, error))?;
            own.allotment.set(own.size.next_multiple_of(PAGE as u64));
        }
        ctx.must_sync(own.dir, ctx.io.sync(file)).await?;
        if let Some(folder) = own.path.parent() {
            ctx.must_sync(own.dir, ctx.io.sync_dir(folder)).await?;
        }
        if !file.is_at(&own.path) {
            return Err(ctx.dirs.fail_as_deleted(own.dir));
        }
        Ok((own, crcs, encoding))
    }

    /// Direct writes that extend a file run one at a time, so its space is reserved ahead of them.
    async fn reserve(&mut self, len: u64) -> Result<()> {
        let (ctx, own) = (&self.ctx, &self.own);
        ctx.pressure.cache.as_ref().map_or(Ok(()), |cache| cache.check_size(len))?;
        let (needed, reserved) = (len.next_multiple_of(PAGE as u64), own.allotment.bytes());
        if needed <= reserved {
            return Ok(());
        }
        let allocate = async |len| {
            let descriptor = own.open(ctx).await?;
            let outcome =
                ctx.allocator.allocate(own.dir, &descriptor.file, &own.allotment, len).await;
            outcome.map_err(|error| ctx.dirs.blame(own.dir, error))
        };
        // The final size is unknown, so at most one segment's worth is reserved ahead.
        let ahead = reserved.min(ctx.settings.segment_size);
        match allocate(needed.max(reserved + ahead).next_multiple_of(PAGE as u64)).await {
            Err(error) if error.kind() == ErrorKind::DiskFull || error.is_host_limit() => {
                ctx.with_reclaim(async || allocate(needed).await).await
            }
            outcome => outcome,
        }
    }

    /// Waits until at most `left` writes are in flight.
    async fn wait_until_in_flight(&mut self, left: usize) -> Result<()> {
        while self.writes.len() > left
            && let Some(oldest) = self.writes.pop_front()
        {
            oldest.await.map_err(|error| self.ctx.dirs.blame(self.own.dir, error))?;
        }
        Ok(())
    }

    async fn send(&mut self, mut buffer: Piece, len: usize) -> Result<()> {
        let padded = len.next_multiple_of(PAGE);
        buffer[len..padded].fill(0);
        self.wait_until_in_flight(WRITE_DEPTH - 1).await?;
        let permit = self.permits.clone().acquire_owned().await.ok();
        let bytes = Bytes::from_owner(InFlight { buffer, _permit: permit }).slice(..padded);
        let descriptor = self.own.open(&self.ctx).await?;
        self.writes.push_back(self.ctx.io.write(&descriptor.file, self.own.size, bytes));
        self.ctx.count(self.own.dir, |usage| usage.written_bytes += padded as u64);
        self.own.size += len as u64;
        Ok(())
    }
}

/// A write's buffer. Its permit is released when the write completes, so a stalled caller holds
/// none.
struct InFlight {
    buffer: Piece,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for InFlight {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}
