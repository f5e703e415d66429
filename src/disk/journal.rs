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

use super::failover::is_device_fault;
use super::format::journal::{self, ENTRY_LEN, HEADER_LEN, Header};
use super::format::{Serial, names};
use super::site::Site;
use super::{DiskSettings, Durability};
use crate::Result;
use crate::arena::PAGE;
use crate::io::{Buffers, File, Io, OpenMode, Root};

/// Emptying the ring costs one commit, so it need not be larger.
const MAX_JOURNAL_BYTES: u64 = 1 << 20;

/// A journal takes this fraction of a segment, which keeps it a small part of the quota.
const SEGMENT_FRACTION: u64 = 4;

pub(super) struct Journal {
    site: Rc<Site>,
    /// Empty if the store keeps no journals.
    file: OnceCell<File>,
    /// How many entries have been added, how many of the first are in the file, and how many of the
    /// first are not needed any more.
    added: Cell<u64>,
    written: Cell<u64>,
    released: Cell<u64>,
    unwritten: RefCell<BytesMut>,
    /// Some task is about to write for everyone.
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
pub(super) fn journal_len(settings: DiskSettings) -> u64 {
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
pub(super) async fn read_all(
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
            Err(error) if is_device_fault(&error) => None,
            Err(error) => return Err(error),
        };
        let Some(versions) = versions else { return Ok(None) };
        invalidated.extend(versions);
    }
    Ok(Some(invalidated))
}

/// Deletes the journals in `root` but for the first `kept`.
pub(super) async fn delete_extra(io: &Io, root: &Path, kept: u16) -> Result<()> {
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
    pub fn new(site: Rc<Site>) -> Self {
        Self {
            site,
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

    /// Empties this shard's file, durably but for its name. What it held must not be needed.
    pub async fn reset(&self) -> Result<()> {
        let Site { io, store, settings, shard, .. } = &*self.site;
        let file = open(io, &store.roots[0].path, *shard, true).await?;
        // The header goes first, so that a kill leaves no doubt about the rest.
        self.write_header(&file, false).await?;
        io.set_len(&file, HEADER_LEN as u64).await?;
        io.allocate(&file, journal_len(*settings)).await?;
        io.sync(&file).await?;
        self.file.get_or_init(|| file);
        Ok(())
    }

    /// Has every change made durable instead, since the next open will not read the journals.
    pub fn give_up(&self) {
        self.is_broken.set(true);
    }

    /// Records that `version` no longer counts. If this gives `false`, the caller must make its
    /// change durable instead. Tasks that call it together share one write.
    pub async fn invalidate(&self, version: Serial) -> bool {
        let (used, capacity) =
            (self.added.get() - self.released.get(), capacity(self.site.settings));
        if used == capacity / 2 {
            self.became_half_full.notify_one();
        }
        let Some(file) = self.file.get().filter(|_| used < capacity && !self.is_broken.get())
        else {
            return false;
        };
        self.unwritten
            .borrow_mut()
            .extend_from_slice(&journal::encode_entry(version, self.site.store.id));
        self.added.update(|added| added + 1);
        let ours = self.added.get();
        if self.has_writer.replace(true) {
            self.has_written.notified().await;
        } else {
            // Requests that arrived with this one get to join it.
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
        let capacity = capacity(self.site.settings);
        while self.written < self.added {
            let slot = self.written.get() % capacity;
            let count = (self.added.get() - self.written.get()).min(capacity - slot);
            let entries = self.unwritten.borrow_mut().split_to(count as usize * ENTRY_LEN);
            let offset = HEADER_LEN as u64 + slot * ENTRY_LEN as u64;
            self.site.io.write_cached(file, offset, entries.freeze()).await?;
            self.written.update(|written| written + count);
        }
        Ok(())
    }

    async fn write_header(&self, file: &File, is_needed: bool) -> Result<()> {
        let Site { io, store, settings, .. } = &*self.site;
        let needs_cache = is_needed.then_some(store.roots[0].page_cache);
        let header = Header { capacity: capacity(*settings), needs_cache };
        io.write_cached(file, 0, header.encode(store.id).into()).await?;
        io.sync(file).await
    }
}
