//! Putting and removing whole blocks.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Buf, Bytes};

use super::get::ReadOps;
use crate::disk::{Attributes, Durability, Name, Staged};
use crate::memory::{Contents, Demand, Entry, Label, PendingWrite};
use crate::serial::Serial;
use crate::shard::budget::{Budget, Spiller};
use crate::shard::request::{Put, Target, Tier, WhenPresent};
use crate::shard::state::{Shard, attributes, attributes_of_put};
use crate::{Compression, Result, StorageLevel};

const STATE: Attributes = Attributes {
    level: StorageLevel::DiskOnly,
    metadata: &[],
    shape: &[],
    expires_at: None,
    is_protected: false,
    version: None,
    compression: Some(Compression::None),
    compressed: None,
};

/// One shard's changes.
#[derive(Clone, Copy)]
pub(in crate::shard) struct WriteOps<'s> {
    pub shard: &'s Shard,
    pub spiller: &'s Spiller<'s>,
    pub budget: Budget<'s>,
    pub reads: ReadOps<'s>,
}

impl WriteOps<'_> {
    pub async fn put(&self, put: &Put, data: Bytes) -> Result<bool> {
        let Shard { settings, locks, disk, .. } = self.shard;
        let shares_sync = settings.disk.durability == Durability::Always
            && put.options.level.uses_disk()
            && !put.options.needs_admission
            && matches!(put.when_present, WhenPresent::Replace)
            && (data.len() as u64) < settings.disk.pack_below;
        let mut guard = locks.acquire(put.target.hash, shares_sync).await;
        if self.loses(put)? {
            return Ok(false);
        }
        let label = self.shard.label(put);
        let attributes = attributes_of_put(label, &put.options);
        if shares_sync {
            let staged =
                disk.writer.append_packed(label.id.into(), attributes, data.clone()).await?;
            guard.share();
            disk.writer.settle(&staged).await?;
            // Only a put in another directory, after this one's has failed, can finish first.
            let is_newest = disk.index.apply_if_newest(staged);
            self.note_put(label);
            if is_newest {
                self.shard.remove_from_memory(label.hash, label.id);
                self.cache(label, data).await;
            }
            return Ok(true);
        }
        if self.shard.settings.starts_in_memory(label.level) || label.waits_in_memory() {
            let demand = Demand::for_block(label, data.len());
            if let Some(mut reservation) =
                self.budget.reserve_for(label.level, demand, Some(label.hash)).await?
            {
                let _busy = self.spiller.unfinished.begin();
                reservation.fill(data).await;
                if label.needs_admission
                    && matches!(put.when_present, WhenPresent::Replace)
                    && disk.log.may_have_failed_puts()
                    && disk.index.version_of(label.id).is_none()
                {
                    // This value may never reach the disk, where it would hide one whose write seemed to fail.
                    disk.index.apply(Box::pin(disk.writer.stage_removal(label.id)).await?);
                }
                return self.commit_to_memory(label, reservation.into()).await.map(|()| true);
            }
        }
        // A block that cannot wait in memory has no way to earn its place, so only the budget counts.
        if label.needs_admission && !disk.admission.admit(label.id, data.len() as u64, true) {
            // What it replaces must go all the same.
            self.commit_to_disk(label, Box::pin(disk.writer.stage_removal(label.id)).await?);
            return Ok(true);
        }
        let staged = self.shard.disk.writer.stage_put(label.id, attributes, data.clone()).await?;
        if label.needs_admission {
            disk.admission.refund(&staged);
        }
        self.commit_to_disk(label, staged);
        self.cache(label, data).await;
        Ok(true)
    }

    /// Takes over an entry that a caller has made and accepted.
    pub async fn adopt(&self, entry: Entry) {
        let label = entry.label();
        let _guard = self.shard.locks.lock(label.hash).await;
        // The caller has made sure that only a scratch store has a version on disk, which needs no tombstone.
        self.shard.disk.index.forget_user(label.id);
        self.note_put(label);
        self.shard.memory.borrow_mut().adopt(entry, self.shard.disk.next_version());
    }

    /// Appends a put that a caller has accepted.
    pub async fn write(&self, write: Arc<PendingWrite>, dir: usize) {
        let (label, Shard { locks, disk, shared, .. }) = (write.label(), self.shard);
        let _guard = locks.lock(label.hash).await;
        let attributes = attributes_of_put(label, &write.options);
        let staged = disk.writer.stage_claimed(label.id, dir, attributes, &write.data).await;
        self.commit_to_disk(label, staged);
        shared.hits.settle_write(&write);
        if write.was_read.load(Relaxed) {
            disk.index.note_read(label.id);
        }
        self.cache(label, &write.data[..]).await;
    }

    /// Keeps a copy of a block that a persistent store has just written, if its level says so.
    async fn cache(&self, label: Label<'_>, data: impl Buf) {
        if label.level.uses_memory()
            && self.shard.disk.is_persistent()
            && let Some(version) = self.shard.disk.index.version_of(label.id)
        {
            Box::pin(self.reads.cache(label, version, data)).await;
        }
    }

    /// Whether the put must not be stored, because its condition fails or its load is void. The caller
    /// holds the key lock.
    pub fn loses(&self, put: &Put) -> Result<bool> {
        let loses = match &put.when_present {
            WhenPresent::Replace => false,
            WhenPresent::ReplaceVersion(version) => {
                return Ok(self
                    .shard
                    .describe(&put.target)
                    .is_none_or(|it| it.version.0 != *version));
            }
            WhenPresent::Load(load) if load.is_void() => return Ok(true),
            WhenPresent::Keep | WhenPresent::Load(_) => self.shard.describe(&put.target).is_some(),
        };
        if loses {
            self.shard.disk.writer.check_sound(&put.target.id)?;
        }
        Ok(loses)
    }

    pub async fn commit_to_memory(&self, label: Label<'_>, contents: Contents) -> Result<()> {
        // An older version on disk would otherwise come back at the next open.
        let removal = match self.shard.disk.index.version_of(label.id) {
            Some(_) => Some(Box::pin(self.shard.disk.writer.stage_removal(label.id)).await?),
            None => None,
        };
        // In this order, callers never find the block absent.
        self.shard.memory.borrow_mut().commit(label, self.shard.disk.next_version(), contents);
        removal.map(|removal| self.shard.disk.index.apply(removal));
        self.note_put(label);
        Ok(())
    }

    pub fn commit_to_disk(&self, label: Label<'_>, staged: Staged<'_>) {
        self.shard.disk.index.apply(staged);
        self.shard.remove_from_memory(label.hash, label.id);
        self.note_put(label);
    }

    /// A load that is under way has an older value, which must not be stored if this one is evicted.
    fn note_put(&self, label: Label<'_>) {
        self.shard.shared.loads[self.shard.index].void(label.id);
        self.shard.count(|stats| stats.puts += 1);
    }

    /// Makes memory that a caller has reserved and filled into a block.
    pub async fn commit_contents(&self, put: &Put, contents: Contents) -> Result<bool> {
        let _guard = self.shard.locks.lock(put.target.hash).await;
        if self.loses(put)? {
            return Ok(false);
        }
        self.commit_to_memory(self.shard.label(put), contents).await.map(|()| true)
    }

    /// Makes a file that a caller has written into a block.
    pub async fn commit_file(&self, put: &Put, path: &Path) -> Result<bool> {
        let (_guard, label) = (self.shard.locks.lock(put.target.hash).await, self.shard.label(put));
        if self.loses(put)? {
            return Ok(false);
        }
        let mut writer =
            self.shard.disk.writer.create_file(label.id, Some(Compression::None)).await?;
        writer.absorb(path).await?;
        let staged = self.shard.disk.writer.stage_file(label.id, attributes(label), writer).await?;
        self.commit_to_disk(label, staged);
        Ok(true)
    }

    /// Removes a block, or with `only` just that version of it.
    pub async fn remove(&self, target: &Target, tier: Tier, only: Option<Serial>) -> Result<bool> {
        let _guard = self.shard.locks.lock(target.hash).await;
        if only.is_some() && self.shard.version_of(target) != only {
            return Ok(false);
        }
        self.shard.shared.loads[self.shard.index].void(target.id.as_str());
        let was_alive = self.shard.describe(target).is_some();
        let from_disk = tier != Tier::Memory
            && self.shard.disk.index.apply(self.shard.disk.writer.stage_removal(&target.id).await?);
        let from_memory =
            tier != Tier::Disk && self.shard.remove_from_memory(target.hash, &target.id);
        if tier == Tier::Disk {
            let left = |entry: &Entry| self.shard.memory.borrow_mut().set_on_disk(entry, false);
            self.shard.shared.hits.inspect(target.hash, target.id.as_str(), left);
        }
        let existed = was_alive && (from_disk || from_memory);
        self.shard.count(|stats| stats.removes += u64::from(existed));
        Ok(existed)
    }

    pub async fn set_state(&self, target: &Target, data: Option<Bytes>) -> Result<bool> {
        let _guard = self.shard.locks.lock(target.hash).await;
        let name = Name::internal(&target.id);
        let staged = match data {
            Some(data) => self.shard.disk.writer.stage_put(name, STATE, data).await?,
            None => self.shard.disk.writer.stage_removal(name).await?,
        };
        Ok(self.shard.disk.index.apply(staged))
    }
}
