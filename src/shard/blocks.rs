//! Reads and puts of whole blocks, and their movement between memory and disk.
//!
//! When a block is in both places, both hold the same version: each change alters the two in one
//! step, with no await between.

use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::Shard;
use super::request::{Extent, Put, Target, WhenPresent};
use super::room::Need;
use crate::disk::{Found, Serial, Staged};
use crate::memory::{Contents, Demand, Entry, Label, Reservation};
use crate::{Block, BlockId, BlockStatus, Error, ErrorKind, Result, StorageLevel};

/// Where a read found its block.
pub(super) enum Source {
    Memory(Arc<Entry>),
    Disk(Found),
}

impl Put {
    pub fn label(&self) -> Label<'_> {
        let Target { id, hash } = &self.target;
        Label { id, hash: *hash, level: self.options.level, metadata: &self.options.metadata }
    }
}

impl Shard {
    pub(super) async fn get(&self, target: &Target, extent: Extent) -> Result<Option<Block>> {
        match self.look_up(target).await {
            None => Ok(None),
            Some(Source::Memory(entry)) => {
                let block = self.bytes_of(entry).await?;
                let range =
                    extent.resolve(block.len() as u64, self.cluster.settings().max_get_size)?;
                Ok(Some(block.narrowed(range)))
            }
            Some(Source::Disk(found)) => {
                let range = extent.resolve(found.size(), self.cluster.settings().max_get_size)?;
                self.load(target, found, range).await.map(Some)
            }
        }
    }

    /// Finds a block, after the changes to it that arrived earlier.
    pub(super) async fn look_up(&self, target: &Target) -> Option<Source> {
        let _turn = self.turns.take(target.hash).await;
        if let Some(entry) = self.cluster.pin_hashed(target.hash, target.id.as_str()) {
            return Some(Source::Memory(entry));
        }
        self.find_on_disk(target).map(Source::Disk)
    }

    pub(super) fn find_on_disk(&self, target: &Target) -> Option<Found> {
        let found = self.disk.find(&target.id);
        self.count(|stats| if found.is_some() { stats.disk_hits += 1 } else { stats.misses += 1 });
        found
    }

    /// Reads from disk, and promotes a block that was read whole if its level says so.
    pub(super) async fn load(
        &self,
        target: &Target,
        found: Found,
        range: std::ops::Range<u64>,
    ) -> Result<Block> {
        let promotes = found.level().uses_memory() && range == (0..found.size());
        let block = Block::from_disk(self.disk.read(&found, range).await?);
        let (level, version) = (found.level(), found.version());
        // Making room may wait for a spill, and that for the compaction which `found` holds up.
        drop(found);
        if promotes {
            let label =
                Label { id: &target.id, hash: target.hash, level, metadata: block.metadata() };
            if let Some(entry) = Box::pin(self.cache(label, version, block.clone())).await {
                self.count(|stats| stats.promotions += 1);
                return Ok(Block::in_memory(entry));
            }
        }
        Ok(block)
    }

    /// Copies a block that is on disk into memory, if it fits and is still that version.
    async fn cache(&self, label: Label<'_>, version: Serial, data: impl Buf) -> Option<Arc<Entry>> {
        let is_wanted = || {
            self.disk.version_of(label.id) == Some(version)
                && self.memory.borrow().slot_of(label.hash, label.id.as_str()).is_none()
        };
        if !is_wanted() {
            return None;
        }
        // The block is safe on disk, so a victim that cannot be spilled is not this caller's failure.
        let mut room = self
            .reserve(Demand::for_block(label, data.remaining()), Need::Optional, None)
            .await
            .ok()??;
        let _busy = self.unfinished.begin();
        room.fill(data).await;
        is_wanted().then(|| self.memory.borrow_mut().commit(label, room.into()))
    }

    pub(super) async fn put(&self, put: &Put, data: Bytes) -> Result<bool> {
        let _turn = self.turns.take(put.target.hash).await;
        if self.loses(put)? {
            return Ok(false);
        }
        let label = put.label();
        if self.cluster.settings().starts_in_memory(label.level) {
            let demand = Demand::for_block(label, data.len());
            if let Some(mut room) = self.reserve_for(label.level, demand, Some(label.hash)).await? {
                let _busy = self.unfinished.begin();
                room.fill(data).await;
                return self.commit_to_memory(label, room.into()).await.map(|()| true);
            }
        }
        let staged = self.disk.stage_put(label.id, label.level, label.metadata, &data[..]).await?;
        self.commit_to_disk(label, staged);
        if label.level.uses_memory()
            && self.disk.is_persistent()
            && let Some(version) = self.disk.version_of(label.id)
        {
            Box::pin(self.cache(label, version, data)).await;
        }
        Ok(true)
    }

    /// Whether the put must give way to a block that exists. The caller holds the turn.
    pub(super) fn loses(&self, put: &Put) -> Result<bool> {
        let loses = put.when_present == WhenPresent::Keep && self.describe(&put.target).is_some();
        if loses {
            self.disk.check_sound(&put.target.id)?;
        }
        Ok(loses)
    }

    /// Room for a block at `level`. `None` means that it goes to disk instead.
    pub(super) async fn reserve_for(
        &self,
        level: StorageLevel,
        demand: Demand,
        own_turn: Option<u64>,
    ) -> Result<Option<Reservation>> {
        if level.uses_disk() {
            return self.reserve(demand, Need::Optional, own_turn).await;
        }
        let no_room = || {
            let (wanted, budget) = (demand.payload, self.cluster.ledger.budget());
            let message = format!(
                "no room for {wanted} more bytes in the memory budget of {budget}: \
                 the block is too large, or the others are being read or belong to its RDD"
            );
            Error::new(ErrorKind::OutOfMemory, message)
        };
        self.reserve(demand, Need::Required, own_turn).await?.ok_or_else(no_room).map(Some)
    }

    pub(super) async fn commit_to_memory(
        &self,
        label: Label<'_>,
        contents: Contents,
    ) -> Result<()> {
        // An older version on disk would otherwise come back at the next open.
        if self.disk.version_of(label.id).is_some() {
            self.disk.apply(Box::pin(self.disk.stage_removal(label.id)).await?);
        }
        self.memory.borrow_mut().commit(label, contents);
        self.count(|stats| stats.puts += 1);
        Ok(())
    }

    pub(super) fn commit_to_disk(&self, label: Label<'_>, staged: Staged<'_>) {
        self.disk.apply(staged);
        self.remove_from_memory(label.hash, label.id);
        self.count(|stats| stats.puts += 1);
    }

    pub(super) async fn status(&self, target: &Target) -> Option<BlockStatus> {
        let _turn = self.turns.take(target.hash).await;
        self.describe(target)
    }

    pub(super) async fn verify(&self, target: &Target, repair: bool) -> Result<Option<u64>> {
        // A repair keeps the turn, so that it never removes a version that it has not checked.
        let _turn = Some(self.turns.take(target.hash).await).filter(|_| repair);
        let check = async || {
            let Some(found) = self.disk.find(&target.id) else { return Ok(None) };
            let size = found.size();
            self.disk.verify(found).await.map(|()| Some(size))
        };
        let is_damaged = |outcome: &Result<_>| outcome.as_ref().is_err_and(Error::is_damage);
        let mut outcome = check().await;
        if repair && is_damaged(&outcome) {
            // One bad read may be the cable's fault, and not the block's.
            outcome = check().await;
        }
        if repair && is_damaged(&outcome) {
            self.disk.check_sound(&target.id)?;
            self.disk.apply(self.disk.stage_removal(&target.id).await?);
            self.remove_from_memory(target.hash, &target.id);
        }
        outcome
    }

    pub(super) fn only_in_memory(&self) -> Vec<BlockId> {
        let memory = self.memory.borrow();
        memory.ids().filter(|id| self.disk.version_of(id).is_none()).cloned().collect()
    }

    fn describe(&self, target: &Target) -> Option<BlockStatus> {
        let describe = |entry: &Arc<Entry>| (entry.len() as u64, entry.label().level);
        let in_memory = self.cluster.hits.inspect(target.hash, target.id.as_str(), describe);
        let on_disk = self.disk.size_and_level(&target.id);
        let (size, level) = on_disk.or(in_memory)?;
        Some(BlockStatus {
            size,
            level,
            in_memory: in_memory.is_some(),
            on_disk: on_disk.is_some(),
            expires_at: None,
        })
    }

    pub(super) fn remove_from_memory(&self, hash: u64, id: &BlockId) -> bool {
        let mut memory = self.memory.borrow_mut();
        memory.slot_of(hash, id.as_str()).map(|slot| memory.remove(slot)).is_some()
    }
}
