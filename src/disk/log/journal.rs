//! One shard's journal of invalidations, which keeps a cache from serving a value that was removed
//! or replaced, without a sync for each such change.
//!
//! Before the change returns, the old version's number goes into the page cache, which outlives a
//! killed process. A power loss may take the entries, so a durable header says beforehand which page
//! cache has them. An open that finds another drops every evictable block.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashSet;
use std::path::Path;
use std::rc::Rc;

use bytes::BytesMut;
use futures_lite::future::yield_now;
use tokio::sync::{Mutex, Notify};

use crate::Result;
use crate::arena::PAGE;
use crate::disk::context::Context;
use crate::disk::format::journal::{ENTRY_LEN, HEADER_LEN, Header};
use crate::disk::format::{Serial, journal, names};
use crate::disk::settings::{DiskSettings, Durability};
use crate::io::{Buffers, File, Io, OpenMode, Root};

/// Emptying the ring costs one commit, so it need not be larger.
const MAX_JOURNAL_BYTES: u64 = 1 << 20;
/// A journal takes this fraction of a segment, which keeps it a small part of the quota.
const SEGMENT_FRACTION: u64 = 4;

pub(in crate::disk) struct Journal {
    ctx: Rc<Context>,
    /// Empty if the store keeps no journals.
    file: OnceCell<File>,
    /// Three counts of entries: those added, those written to the file, and those whose changes are
    /// durable.
    added: Cell<u64>,
    written: Cell<u64>,
    released: Cell<u64>,
    unwritten: RefCell<BytesMut>,
    /// One task is about to write the entries of all that wait.
    has_writer: Cell<bool>,
    has_written: Notify,
    /// The header on disk says that the entries are needed.
    is_needed: Cell<bool>,
    became_needed: Notify,
    became_half_full: Notify,
    is_broken: Cell<bool>,
    /// Held while the file is written.
    lock: Mutex<()>,
}

/// The length of each shard's journal, or 0 if a store with these settings needs none.
pub(in crate::disk) fn journal_len(settings: DiskSettings) -> u64 {
    match settings.is_cache && settings.durability != Durability::Always && !settings.is_read_only {
        true => (settings.segment_size / SEGMENT_FRACTION)
            .min(MAX_JOURNAL_BYTES)
            .next_multiple_of(PAGE as u64),
        false => 0,
    }
}

fn capacity(settings: DiskSettings) -> u64 {
    journal_len(settings).saturating_sub(HEADER_LEN as u64) / ENTRY_LEN as u64
}

/// The versions that the first `count` journals in `root` invalidate, or `None` if any is in doubt.
pub(in crate::disk) async fn read_all(
    io: &Io,
    buffers: &Buffers,
    root: &Root,
    store: u128,
    count: u16,
) -> Result<Option<HashSet<Serial>>> {
    let mut invalidated = HashSet::new();
    for shard in 0..count.into() {
        let read = async {
            let file = open(io, &root.path, shard, false).await?;
            let len = io.len(&file).await?.min(MAX_JOURNAL_BYTES);
            io.read(&file, 0, buffers.take(len as usize)?).await
        };
        let versions = match read.await {
            Ok((bytes, len)) => journal::decode(&bytes[..len], store, root.page_cache),
            Err(error) if error.is_device_fault() => None,
            Err(error) => return Err(error),
        };
        let Some(versions) = versions else { return Ok(None) };
        invalidated.extend(versions);
    }
    Ok(Some(invalidated))
}

/// Deletes the journals in `root` but for the first `kept`.
pub(in crate::disk) async fn delete_extra(io: &Io, root: &Path, kept: u16) -> Result<()> {
    for name in io.list(root).await? {
        if names::parse_journal(&name).is_some_and(|shard| shard >= kept.into()) {
            io.remove(&root.join(name)).await?;
        }
    }
    Ok(())
}

async fn open(io: &Io, root: &Path, shard: usize, create: bool) -> Result<File> {
    io.open(&root.join(names::journal(shard)), OpenMode { create, direct: false }).await
}

impl Journal {
    pub fn new(ctx: Rc<Context>) -> Self {
        Self {
            ctx,
            file: OnceCell::new(),
            added: 0.into(),
            written: 0.into(),
            released: 0.into(),
            unwritten: RefCell::default(),
            has_writer: false.into(),
            has_written: Notify::new(),
            is_needed: false.into(),
            became_needed: Notify::new(),
            became_half_full: Notify::new(),
            is_broken: false.into(),
            lock: Mutex::new(()),
        }
    }

    /// Empties this shard's journal and syncs it. The caller syncs the directory, and must no
    /// longer need the old entries.
    pub async fn reset(&self) -> Result<()> {
        let Context { io, dirs, settings, shard, .. } = &*self.ctx;
        let file = open(io, &dirs.roots[0].path, *shard, true).await?;
        // The header is written first, so that after a kill the next open ignores the old entries.
        self.write_header(&file, false).await?;
        io.set_len(&file, HEADER_LEN as u64).await?;
        io.allocate(&file, journal_len(*settings)).await?;
        io.sync(&file).await?;
        self.file.get_or_init(|| file);
        Ok(())
    }

    /// Stops using the journal, because the next open will not read it. Each change is then
    /// committed instead.
    pub fn give_up(&self) {
        self.is_broken.set(true);
    }

    /// Records that `version` no longer counts. If this gives `false`, the caller must make its
    /// change durable instead. Tasks that call it together share one write.
    pub async fn invalidate(&self, version: Serial) -> bool {
        let (used, capacity) =
            (self.added.get() - self.released.get(), capacity(self.ctx.settings));
        if used == capacity / 2 {
            self.became_half_full.notify_one();
        }
        let Some(file) = self.file.get().filter(|_| used < capacity && !self.is_broken.get())
        else {
            return false;
        };
        self.unwritten
            .borrow_mut()
            .extend_from_slice(&journal::encode_entry(version, self.ctx.dirs.id));
        self.added.update(|added| added + 1);
        let ours = self.added.get();
        if self.has_writer.replace(true) {
            self.has_written.notified().await;
        } else {
            // Yielding lets the requests that arrived with this one share its write.
            yield_now().await;
            if let Err(error) = Box::pin(self.write_entries(file)).await {
                tracing::warn!(%error, "each removal and replacement is synced until the next open");
                self.is_broken.set(true);
            }
            self.has_writer.set(false);
            self.has_written.notify_waiters();
        }
        self.written.get() >= ours
    }

    /// The number of entries so far, to [release](Self::release) once their changes are durable.
    pub fn added(&self) -> u64 {
        self.added.get()
    }

    pub fn release(&self, entries: u64) {
        self.released.update(|released| released.max(entries));
    }

    pub async fn wait_until_half_full(&self) {
        self.became_half_full.notified().await;
    }

    /// Waits until a power loss would cost the cache its evictable blocks.
    pub async fn wait_until_needed(&self) {
        while !self.is_needed.get() {
            self.became_needed.notified().await;
        }
    }

    /// If every entry has been released, says so in the header. The next entry then waits for a sync.
    pub async fn retire_entries(&self) {
        let _lock = self.lock.lock().await;
        if let Some(file) = self.file.get().filter(|_| self.released == self.added)
            && self.is_needed.replace(false)
            && let Err(error) = self.write_header(file, false).await
        {
            tracing::warn!(%error, "a power loss may still empty the cache");
        }
    }

    async fn write_entries(&self, file: &File) -> Result<()> {
        let _lock = self.lock.lock().await;
        if !self.is_needed.get() {
            Box::pin(self.write_header(file, true)).await?;
            self.is_needed.set(true);
            self.became_needed.notify_waiters();
        }
        let capacity = capacity(self.ctx.settings);
        while self.written.get() < self.added.get() {
            let slot = self.written.get() % capacity;
            let count = (self.added.get() - self.written.get()).min(capacity - slot);
            let entries = self.unwritten.borrow_mut().split_to(count as usize * ENTRY_LEN);
            let offset = HEADER_LEN as u64 + slot * ENTRY_LEN as u64;
            self.ctx.io.write_cached(file, offset, entries.freeze()).await?;
            self.written.update(|written| written + count);
        }
        Ok(())
    }

    async fn write_header(&self, file: &File, is_needed: bool) -> Result<()> {
        let Context { io, dirs, settings, .. } = &*self.ctx;
        let needs_cache = is_needed.then_some(dirs.roots[0].page_cache);
        let header = Header { capacity: capacity(*settings), needs_cache };
        io.write_cached(file, 0, header.encode(dirs.id).into()).await?;
        io.sync(file).await
    }
}
