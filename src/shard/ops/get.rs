//! Reading, listing and verifying blocks.

use std::collections::HashMap;
use std::ops::Range;

use bytes::{Buf, Bytes};
use futures_lite::future::yield_now;
use futures_util::{StreamExt, stream};

use super::expiry::Expirer;
use crate::disk::{Found, Name, Serial};
use crate::memory::{Demand, Entry, Label};
use crate::shard::budget::{Budget, Spiller};
use crate::shard::request::{Extent, Need, Promotion, Target, Tier};
use crate::shard::state::Shard;
use crate::{Block, BlockId, BlockStatus, Error, Result, StorageLevel};

/// Pieces of state read at once.
const LOAD_DEPTH: usize = 32;
/// A scan yields to the shard's other work after this many blocks in memory.
const SCAN_BATCH: usize = 1024;

/// Where a read found its block.
pub(in crate::shard) enum Source {
    Memory(Entry),
    Disk(Found),
}

/// One shard's reads.
#[derive(Clone, Copy)]
pub(in crate::shard) struct ReadOps<'s> {
    pub shard: &'s Shard,
    pub spiller: &'s Spiller<'s>,
    pub budget: Budget<'s>,
    pub expirer: Expirer<'s>,
}

impl ReadOps<'_> {
    pub async fn get(&self, target: &Target, extent: Extent) -> Result<Option<Block>> {
        match self.look_up(target).await {
            None => Ok(None),
            Some(Source::Memory(entry)) => {
                let block = self.spiller.bytes_of(entry).await?;
                let range = extent.resolve(block.len() as u64, self.shard.settings.max_get_size)?;
                Ok(Some(block.narrowed(range)))
            }
            Some(Source::Disk(found)) => {
                let range = extent.resolve(found.size(), self.shard.settings.max_get_size)?;
                self.load(target, found, range).await.map(Some)
            }
        }
    }

    /// Finds a block, after the changes to it that arrived earlier.
    pub async fn look_up(&self, target: &Target) -> Option<Source> {
        let _guard = self.shard.locks.lock(target.hash).await;
        if let Some(entry) = self.shard.pin(target) {
            return Some(Source::Memory(entry));
        }
        let found = self.find_on_disk(target);
        if found.is_none() {
            self.expirer.remove_if_expired(target).await;
        }
        found.map(Source::Disk)
    }

    fn find_on_disk(&self, target: &Target) -> Option<Found> {
        let found = self.shard.disk.reader.look_up(&target.id);
        self.shard
            .count(|stats| if found.is_some() { stats.disk_hits += 1 } else { stats.misses += 1 });
        found
    }

    /// Reads from disk, and promotes a block that was read whole if its level says so.
    pub async fn load(&self, target: &Target, found: Found, range: Range<u64>) -> Result<Block> {
        let promotes = found.level().uses_memory() && range == (0..found.size());
        let block = self.read(&found, range).await?;
        let version = found.version();
        let is_protected = promotes && found.is_protected(&target.id);
        // Reserving memory may wait for a spill, which may wait for a compaction, which waits for
        // `found`.
        drop(found);
        if promotes {
            let promotion = Promotion {
                target: target.clone(),
                version,
                expires_at: self.shard.disk.index.expiry_of(&target.id),
                is_protected,
                block: block.clone(),
                _fence: None,
            };
            if let Some(entry) = Box::pin(self.promote(&promotion)).await {
                return Ok(Block::in_memory(entry));
            }
        }
        Ok(block)
    }

    /// Copies into memory a block that has been read from disk.
    pub async fn promote(&self, promotion: &Promotion) -> Option<Entry> {
        let Promotion {
            target: Target { ref id, hash },
            ref block,
            version,
            expires_at,
            is_protected,
            ..
        } = *promotion;
        let (level, metadata, shape) =
            (StorageLevel::MemoryAndDisk, block.metadata(), block.shape());
        let label = Label {
            id: id.as_str(),
            hash,
            level,
            metadata,
            shape,
            expires_at,
            is_protected,
            needs_admission: false,
            compression: None,
        };
        let entry = self.cache(label, version, block.clone()).await?;
        self.shard.count(|stats| stats.promotions += 1);
        Some(entry)
    }

    /// Copies a block that is on disk into memory, if it fits and is still that version.
    pub async fn cache(&self, label: Label<'_>, version: Serial, data: impl Buf) -> Option<Entry> {
        let is_wanted = || {
            self.shard.disk.index.version_of(label.id) == Some(version)
                && self.shard.memory.borrow().slot_of(label.hash, label.id).is_none()
        };
        if !is_wanted() {
            return None;
        }
        // The block is safe on disk, so a victim that cannot be spilled is not this caller's failure.
        let demand = Demand::for_block(label, data.remaining());
        let mut reservation = self.budget.reserve(demand, Need::Optional, None).await.ok()??;
        let _busy = self.spiller.unfinished.begin();
        reservation.fill(data).await;
        let entry = is_wanted()
            .then(|| self.shard.memory.borrow_mut().commit(label, version, reservation.into()))?;
        self.shard.memory.borrow_mut().set_on_disk(&entry, true);
        Some(entry)
    }

    pub async fn get_from_memory(&self, target: &Target) -> Option<Entry> {
        let _guard = self.shard.locks.lock(target.hash).await;
        self.shard.pin(target)
    }

    /// Reads the copy on disk, and promotes nothing.
    pub async fn get_from_disk(&self, target: &Target) -> Result<Option<Block>> {
        let guard = self.shard.locks.lock(target.hash).await;
        let Some(found) = self.find_on_disk(target) else {
            self.expirer.remove_if_expired(target).await;
            return Ok(None);
        };
        drop(guard);
        let range = Extent::WHOLE.resolve(found.size(), self.shard.settings.max_get_size)?;
        self.read(&found, range).await.map(Some)
    }

    async fn read(&self, found: &Found, range: Range<u64>) -> Result<Block> {
        let began = self.shard.tick_began.get();
        let loaded = self.shard.disk.reader.read(found, range).await?;
        self.shard.time_read(found, began);
        Ok(Block::from_disk(loaded))
    }

    pub async fn status(&self, target: &Target) -> Option<BlockStatus> {
        let _guard = self.shard.locks.lock(target.hash).await;
        let status = self.shard.describe(target);
        if status.is_none() {
            self.expirer.remove_if_expired(target).await;
        }
        status
    }

    /// It may give a block twice. With `only_earlier`, it leaves out the blocks whose puts arrive after it.
    pub async fn list(
        &self,
        prefix: &str,
        tier: Tier,
        only_earlier: bool,
    ) -> Vec<(BlockId, Serial)> {
        let arrival = self.shard.disk.next_version();
        let awaited = HashMap::<_, _>::from_iter(
            self.shard.locks.wait_for_all(|| self.shard.disk.next_version()).await,
        );
        let now = self.shard.shared.calendar.now();
        self.expirer.expire_on_disk(now).await;
        // Memory comes first, because a block that is spilled meanwhile is then found on disk.
        let listed = |id: &str, version, expiry: Option<u64>| {
            let is_listed =
                tier != Tier::Disk && id.starts_with(prefix) && expiry.is_none_or(|it| it > now);
            is_listed.then(|| Some((BlockId::new(id).ok()?, version)))?
        };
        let (slots, mut ids) = (self.shard.memory.borrow_mut().begin_scan(), Vec::new());
        for first in (0..slots).step_by(SCAN_BATCH).filter(|_| tier != Tier::Disk) {
            for entry in self.shard.memory.borrow().visit(first..first + SCAN_BATCH) {
                ids.extend(listed(entry.id(), entry.version(), entry.expires_at()));
            }
            if first + SCAN_BATCH < slots {
                yield_now().await;
            }
        }
        if tier != Tier::Memory {
            ids.extend(self.shard.disk.index.list(prefix, now).await);
        }
        let newcomers = self.shard.memory.borrow_mut().end_scan().into_iter();
        ids.extend(newcomers.filter_map(|(id, version, expiry)| listed(&id, version, expiry)));
        if only_earlier {
            let limit = |id: &BlockId| awaited.get(&self.shard.shared.hash(id.as_str()));
            ids.retain(|(id, version)| {
                *version < arrival || limit(id).is_some_and(|it| version < it)
            });
        }
        ids
    }

    /// Checks a block on disk, and removes it if it has an error that it `repairs`.
    pub async fn verify(
        &self,
        target: &Target,
        repairs: Option<fn(&Error) -> bool>,
    ) -> Result<Option<u64>> {
        // A repair holds the key lock, so that it never removes a version that it has not checked.
        let _guard = Some(self.shard.locks.lock(target.hash).await).filter(|_| repairs.is_some());
        let check = async || {
            let Some(found) = self.shard.disk.reader.find(&target.id) else { return Ok(None) };
            let size = found.size();
            self.shard.disk.reader.verify(found).await.map(|()| Some(size))
        };
        let is_damaged = |outcome: &Result<_>| outcome.as_ref().is_err_and(Error::is_damage);
        let mut outcome = check().await;
        if is_damaged(&outcome) {
            // One bad read may be the cable's fault, and not the block's.
            outcome = check().await;
        }
        if repairs.is_some_and(|repairs| outcome.as_ref().is_err_and(repairs)) {
            self.shard.disk.writer.check_sound(&target.id)?;
            self.shard.disk.index.apply(self.shard.disk.writer.stage_removal(&target.id).await?);
            self.shard.remove_from_memory(target.hash, &target.id);
        }
        outcome
    }

    pub async fn load_states(&self, prefix: &str) -> Vec<(BlockId, Result<Bytes>)> {
        self.shard.locks.wait_for_all(|| ()).await;
        let load = async |(id, _): (BlockId, _)| {
            let found = self.shard.disk.reader.find(Name::internal(&id))?;
            let loaded = self.shard.disk.reader.read(&found, 0..found.size()).await;
            // A copy gives the read buffer back, however long the state is kept.
            let bytes = loaded.map(|loaded| Block::from_disk(loaded).to_vec().into());
            Some((id.clone(), bytes.map_err(|error| error.during("load", &id))))
        };
        let loads = stream::iter(self.shard.disk.index.list_internal(prefix).await).map(&load);
        loads.buffered(LOAD_DEPTH).filter_map(std::future::ready).collect().await
    }
}
