//! Files that hold one large block each: writing them, and deleting them once nothing needs them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};

use super::descriptors::Descriptor;
use super::format::body::{self, CHUNK};
use super::format::{Serial, names};
use super::placement::Slot;
use super::site::Site;
use super::space::Allotment;
use crate::arena::{PAGE, Piece};
use crate::io::{OpenMode, Written};
use crate::limits::MAX_BLOCK_BYTES;
use crate::stats::DiskUsage;
use crate::{Error, ErrorKind, Result};

/// The largest write. Each is a whole number of checksum chunks.
const WRITE_BYTES: usize = 1 << 20;

/// Writes in flight to all of a shard's own files.
const WRITE_DEPTH: usize = 6;

pub(super) struct OwnFile {
    pub name: Serial,
    pub dir: usize,
    /// Its numbered path, which no other file ever has.
    pub path: PathBuf,
    /// Spark's path, while the file is there instead. It is locked while the file is opened or moved.
    alias: Mutex<Option<PathBuf>>,
    pub size: u64,
    /// Set while no record needs it. It is then deleted once its last reader is done.
    pub doomed: Cell<bool>,
    pub allotment: Allotment,
    garbage: Rc<Garbage>,
}

/// Files that are waiting to be deleted.
#[derive(Default)]
pub(super) struct Garbage {
    pub files: RefCell<Vec<Doomed>>,
    pub added: Notify,
}

pub(super) struct Doomed {
    pub name: Serial,
    pub dir: usize,
    pub path: PathBuf,
    pub allotment: Allotment,
}

impl OwnFile {
    pub async fn open(&self, site: &Site) -> Result<Rc<Descriptor>> {
        let alias = self.alias.lock().await;
        let (path, mode) = (alias.as_ref().unwrap_or(&self.path), site.store.mode(self.dir));
        site.descriptors.get(&site.io, self.name, path, mode).await
    }

    /// Moves the file to Spark's path for `id`.
    pub async fn take_alias(&mut self, site: &Site, id: &str) -> Result<()> {
        let alias = self.path.with_file_name(id);
        site.io.rename(&self.path, &alias).await?;
        // The cached descriptor would name the wrong path in errors.
        site.descriptors.close(self.name);
        *self.alias.get_mut() = Some(alias);
        Ok(())
    }

    /// Makes way at Spark's path. Readers of this version find it under its number.
    pub async fn give_up_alias(&self, site: &Site) -> Result<()> {
        let mut alias = self.alias.lock().await;
        if let Some(from) = &*alias {
            match site.io.rename(from, &self.path).await {
                // A block whose file has been deleted can still be removed or replaced.
                Err(error) if !error.is_os(std::io::ErrorKind::NotFound) => return Err(error),
                _ => *alias = None,
            }
        }
        Ok(())
    }
}

impl Drop for OwnFile {
    fn drop(&mut self) {
        if self.doomed.get() {
            let (path, allotment) = (std::mem::take(&mut self.path), self.allotment.take());
            self.garbage.files.borrow_mut().push(Doomed {
                name: self.name,
                dir: self.dir,
                path,
                allotment,
            });
            self.garbage.added.notify_one();
        }
    }
}

/// What a shard's own files have in common.
pub(super) struct OwnFiles {
    site: Rc<Site>,
    pub garbage: Rc<Garbage>,
    /// Sub-directories known to exist, durably.
    ready_slots: RefCell<BTreeSet<Slot>>,
    write_permits: Arc<Semaphore>,
}

impl OwnFiles {
    pub fn new(site: Rc<Site>) -> Self {
        let write_permits = Arc::new(Semaphore::new(WRITE_DEPTH));
        Self { site, garbage: Rc::default(), ready_slots: RefCell::default(), write_permits }
    }

    pub fn adopt(&self, name: Serial, (dir, path): (usize, PathBuf), size: u64) -> OwnFile {
        let allotment = self.site.store.space.allotment();
        allotment.set(size.next_multiple_of(PAGE as u64));
        OwnFile {
            name,
            dir,
            path,
            size,
            alias: Mutex::new(None),
            doomed: false.into(),
            allotment,
            garbage: self.garbage.clone(),
        }
    }

    /// Where a file for `id` belongs.
    pub fn place(&self, id: &str, name: Serial) -> (usize, PathBuf) {
        self.place_in(self.site.settings.placement.slot(id), name)
    }

    pub async fn create(&self, id: &str) -> Result<FileWriter> {
        let (site, slot) = (&self.site, self.site.settings.placement.slot(id));
        site.check_changeable()?;
        let create = async |slot| self.create_in(slot).await;
        site.with_relief(async || site.store.with_failover(slot, &create).await).await
    }

    fn place_in(&self, slot: Slot, name: Serial) -> (usize, PathBuf) {
        (slot.dir, slot.folder(&self.site.store.roots[slot.dir].path).join(names::own_file(name)))
    }

    async fn create_in(&self, slot: Slot) -> Result<FileWriter> {
        let site = &self.site;
        site.store.check_in_place(slot.dir)?;
        if !self.ready_slots.borrow().contains(&slot) {
            let root = &site.store.roots[slot.dir].path;
            site.io.create_dir(&slot.folder(root)).await?;
            site.must_sync(slot.dir, site.io.sync_dir(root)).await?;
            self.ready_slots.borrow_mut().insert(slot);
        }
        let name = site.next_serial();
        let own = self.adopt(name, self.place_in(slot, name), 0);
        let mode = OpenMode { create: true, ..site.store.mode(slot.dir) };
        site.descriptors.get(&site.io, name, &own.path, mode).await?;
        own.doomed.set(true);
        Ok(FileWriter {
            site: site.clone(),
            permits: self.write_permits.clone(),
            own,
            crcs: Vec::new(),
            partial: None,
            writes: VecDeque::new(),
        })
    }
}

/// Writes a block's own file. Dropping it deletes the file. It holds no descriptor between calls,
/// since any number of callers may stall.
pub(crate) struct FileWriter {
    site: Rc<Site>,
    permits: Arc<Semaphore>,
    /// Its size counts the bytes that have been sent.
    own: OwnFile,
    crcs: Vec<u32>,
    /// Bytes short of a whole write, and how many.
    partial: Option<(Piece, usize)>,
    writes: VecDeque<Written>,
}

impl FileWriter {
    pub async fn append(&mut self, mut data: impl Buf) -> Result<()> {
        let partial_len = self.partial.as_ref().map_or(0, |(_, len)| *len);
        self.reserve(self.own.size + (partial_len + data.remaining()) as u64).await?;
        while data.has_remaining() {
            let (mut buffer, filled) = match self.partial.take() {
                Some(partial) => partial,
                None => {
                    // A caller that stalls after whole chunks then holds no buffer here.
                    let len = data.remaining().next_multiple_of(CHUNK).min(WRITE_BYTES);
                    (self.site.buffers.take(len)?, 0)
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
    /// across filesystems copied.
    pub async fn absorb(&mut self, source: &Path) -> Result<()> {
        let site = self.site.clone();
        // Its writer has most likely left it in the page cache.
        let file = site.io.open(source, OpenMode { create: false, direct: false }).await?;
        let len = site.io.len(&file).await?;
        if len > MAX_BLOCK_BYTES {
            let message = format!("{len} bytes; the limit for a block is {MAX_BLOCK_BYTES}");
            return Err(Error::invalid_input(message).at(source));
        }
        site.store.cache.as_ref().map_or(Ok(()), |cache| cache.check_size(len))?;
        let padded = len.next_multiple_of(PAGE as u64);
        site.with_relief(async || site.store.space.charge(&self.own.allotment, padded)).await?;
        let moved = match site.io.rename(source, &self.own.path).await {
            Err(error) if error.is_os(std::io::ErrorKind::CrossesDevices) => {
                self.own.allotment.set(0);
                false
            }
            outcome => outcome.map(|()| true)?,
        };
        for offset in (0..len).step_by(WRITE_BYTES) {
            let wanted = WRITE_BYTES.min((len - offset) as usize);
            let (buffer, count) = site.io.read(&file, offset, site.buffers.take(wanted)?).await?;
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
            site.descriptors.close(self.own.name);
            self.own.size = len;
        }
        Ok(())
    }

    /// Completes the file, durably if the store is persistent, and gives its chunks' CRCs.
    pub(super) async fn finish(mut self) -> Result<(OwnFile, Vec<u32>)> {
        if let Some((buffer, len)) = self.partial.take() {
            self.send(buffer, len).await?;
        }
        self.land_until(0).await?;
        let Self { site, own, crcs, .. } = self;
        let file = &own.open(&site).await?.file;
        if own.allotment.bytes() != own.size {
            site.io
                .set_len(file, own.size)
                .await
                .map_err(|error| site.store.blame(own.dir, error))?;
            own.allotment.set(own.size.next_multiple_of(PAGE as u64));
        }
        site.must_sync(own.dir, site.io.sync(file)).await?;
        if let Some(folder) = own.path.parent() {
            site.must_sync(own.dir, site.io.sync_dir(folder)).await?;
        }
        if !file.is_at(&own.path) {
            return Err(site.store.fail_as_deleted(own.dir));
        }
        Ok((own, crcs))
    }

    /// Direct writes that extend a file run one at a time, so its space is reserved ahead of them.
    async fn reserve(&mut self, len: u64) -> Result<()> {
        let (site, own) = (&self.site, &self.own);
        site.store.cache.as_ref().map_or(Ok(()), |cache| cache.check_size(len))?;
        let (needed, reserved) = (len.next_multiple_of(PAGE as u64), own.allotment.bytes());
        if needed <= reserved {
            return Ok(());
        }
        let allocate = async |len| {
            let descriptor = own.open(site).await?;
            let outcome = site.allocate(own.dir, &descriptor.file, &own.allotment, len).await;
            outcome.map_err(|error| site.store.blame(own.dir, error))
        };
        // It is a guess, so it takes no more than a segment would.
        let ahead = reserved.min(site.settings.segment_size);
        match allocate(needed.max(reserved + ahead).next_multiple_of(PAGE as u64)).await {
            Err(error) if error.kind() == ErrorKind::DiskFull || error.is_host_limit() => {
                site.with_relief(async || allocate(needed).await).await
            }
            outcome => outcome,
        }
    }

    /// Waits until at most `left` writes are in flight.
    async fn land_until(&mut self, left: usize) -> Result<()> {
        while self.writes.len() > left
            && let Some(oldest) = self.writes.pop_front()
        {
            oldest.await.map_err(|error| self.site.store.blame(self.own.dir, error))?;
        }
        Ok(())
    }

    async fn send(&mut self, mut buffer: Piece, len: usize) -> Result<()> {
        let padded = len.next_multiple_of(PAGE);
        buffer[len..padded].fill(0);
        self.land_until(WRITE_DEPTH - 1).await?;
        let permit = self.permits.clone().acquire_owned().await.ok();
        let bytes = Bytes::from_owner(InFlight { buffer, _permit: permit }).slice(..padded);
        let descriptor = self.own.open(&self.site).await?;
        self.writes.push_back(self.site.io.write(&descriptor.file, self.own.size, bytes));
        self.site.count(
            self.own.dir,
            DiskUsage { written_bytes: padded as u64, ..DiskUsage::default() },
        );
        self.own.size += len as u64;
        Ok(())
    }
}

/// The permit goes when the write lands, so a writer whose caller has stalled holds none.
struct InFlight {
    buffer: Piece,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for InFlight {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}
