//! One memory bound for the unfinished records of all connections.
//!
//! Bytes beyond the bound are moved to the disk, so a peer that falls silent within a record keeps
//! nobody waiting. If the disk refuses them, one record at a time may exceed the bound, so that one
//! can always finish.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::block::block_id;
use super::context::Context;
use super::partial_usage::{MEMORY_BYTES, Partials, Usage};
use super::signal::until;
use super::tracker::label_of;
use super::{BlockInfo, Framing};
use crate::{Result, StorageLevel};

/// An unfinished record of up to this size is not counted, so a short one never waits.
const FREE_BYTES: usize = 4 << 10;

/// The part of a disk quota that unfinished records may take. Finished ones need the rest.
const QUOTA_FRACTION: u64 = 8;

/// What one connection's unfinished record takes.
pub(super) struct Share<'a> {
    context: &'a Context,
    stream: u32,
    in_memory: usize,
    on_disk: u64,
    /// The parts on disk. They are blocks with no records, which the next start deletes if they are
    /// left behind.
    pieces: Vec<BlockInfo>,
    may_overdraw: bool,
}

impl<'a> Share<'a> {
    pub fn new(context: &'a Context, stream: u32) -> Self {
        Self { context, stream, in_memory: 0, on_disk: 0, pieces: Vec::new(), may_overdraw: false }
    }

    /// Counts `bytes` as all that the connection holds in memory. Returns `true` if they were set
    /// aside instead, and the caller must let go of them.
    pub async fn hold(&mut self, bytes: &[u8]) -> bool {
        self.set_in_memory(if bytes.len() > FREE_BYTES { bytes.len() } else { 0 });
        let is_set_aside =
            self.needs_room() && self.context.partials.is_over_bound() && self.store(bytes).await;
        if is_set_aside {
            self.set_in_memory(0);
        }
        is_set_aside
    }

    /// Waits until the record may grow.
    pub async fn room(&mut self) {
        let Partials { usage, freed } = &self.context.partials;
        if self.needs_room() {
            let check = || match &mut *usage.lock() {
                Usage { in_memory: ..=MEMORY_BYTES, .. } => Some(false),
                Usage { is_overdrawn: true, .. } => None,
                Usage { is_overdrawn, .. } => {
                    *is_overdrawn = true;
                    Some(true)
                }
            };
            self.may_overdraw = until(freed, check).await;
        }
    }

    /// All that was set aside, which then leaves the store.
    pub async fn take_back(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.on_disk as usize);
        for piece in &self.pieces {
            bytes.extend_from_slice(&self.context.read(piece).await?);
        }
        self.discard().await;
        Ok(bytes)
    }

    pub async fn discard(&mut self) {
        let context = self.context;
        while let Some(piece) = self.pieces.pop() {
            // A failure is counted, and costs only space until the next start.
            let _ = context.retry(|| context.store.remove_block(&piece.id)).await;
        }
        context.partials.usage.lock().on_disk -= std::mem::take(&mut self.on_disk);
    }

    fn needs_room(&self) -> bool {
        self.in_memory > 0 && !self.may_overdraw
    }

    async fn store(&mut self, bytes: &[u8]) -> bool {
        let (context, stream, size) = (self.context, self.stream, bytes.len() as u64);
        {
            let mut usage = context.partials.usage.lock();
            if usage.on_disk + size > context.store.disk_quota() / QUOTA_FRACTION {
                return false;
            }
            (usage.on_disk, self.on_disk) = (usage.on_disk + size, self.on_disk + size);
        }
        let number = context.next_block.fetch_add(1, Relaxed);
        let (id, framing) = (block_id(stream, number), Framing::default());
        let stream_name = context.input(stream).name.clone();
        let piece = BlockInfo {
            id,
            stream,
            stream_name,
            number,
            framing,
            records: 0,
            size,
            metadata: None,
        };
        let (data, label) = (Bytes::copy_from_slice(bytes), label_of(&piece));
        let put = context.store.put_block(&piece.id, data, label, StorageLevel::DiskOnly);
        if let Err(error) = put.await {
            context.note_store_error(&error);
            context.partials.usage.lock().on_disk -= size;
            self.on_disk -= size;
            return false;
        }
        self.pieces.push(piece);
        true
    }

    fn set_in_memory(&mut self, len: usize) {
        let before = std::mem::replace(&mut self.in_memory, len);
        if len == before {
            return;
        }
        let Partials { usage, freed } = &self.context.partials;
        let mut usage = usage.lock();
        usage.in_memory = usage.in_memory - before + len;
        if len < before {
            usage.is_overdrawn &= !std::mem::take(&mut self.may_overdraw);
            freed.notify_waiters();
        }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.set_in_memory(0);
        self.context.partials.usage.lock().on_disk -= self.on_disk;
    }
}
