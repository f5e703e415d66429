//! Operations on one of the two stores alone, for Spark's MemoryStore and DiskStore.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::Shard;
use super::blocks::attributes;
use super::request::{Extent, Put, Target};
use crate::memory::{Contents, Entry};
use crate::serial::Serial;
use crate::{Block, BlockId, Result};

/// Which copies of a block an operation is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tier {
    Memory,
    Disk,
    Both,
}

impl Shard {
    pub(super) async fn get_from_memory(&self, target: &Target) -> Option<Arc<Entry>> {
        let _turn = self.turns.take(target.hash).await;
        self.cluster.pin_hashed(target.hash, target.id.as_str())
    }

    /// Reads the copy on disk, and promotes nothing.
    pub(super) async fn get_from_disk(&self, target: &Target) -> Result<Option<Block>> {
        let turn = self.turns.take(target.hash).await;
        let Some(found) = self.find_on_disk(target) else {
            self.remove_if_expired(target).await;
            return Ok(None);
        };
        drop(turn);
        let range = Extent::WHOLE.resolve(found.size(), self.cluster.settings().max_get_size)?;
        let began = self.round_began.get();
        let loaded = self.disk.read(&found, range).await?;
        self.time_read(&found, began);
        Ok(Some(Block::from_disk(loaded)))
    }

    /// Makes memory that a caller has reserved and filled into a block.
    pub(super) async fn commit_contents(&self, put: &Put, contents: Contents) -> Result<bool> {
        let _turn = self.turns.take(put.target.hash).await;
        if self.loses(put)? {
            return Ok(false);
        }
        self.commit_to_memory(self.label(put), contents).await.map(|()| true)
    }

    /// Makes a file that a caller has written into a block.
    pub(super) async fn commit_file(&self, put: &Put, path: &Path) -> Result<bool> {
        let (_turn, label) = (self.turns.take(put.target.hash).await, self.label(put));
        if self.loses(put)? {
            return Ok(false);
        }
        let mut writer = self.disk.create_file(label.id).await?;
        writer.absorb(path).await?;
        let staged = self.disk.stage_file(label.id, attributes(label), writer).await?;
        self.commit_to_disk(label, staged);
        Ok(true)
    }

    /// Removes a block, or with `only` just that version of it.
    pub(super) async fn remove(
        &self,
        target: &Target,
        tier: Tier,
        only: Option<Serial>,
    ) -> Result<bool> {
        let _turn = self.turns.take(target.hash).await;
        if only.is_some() && self.version_of(target).is_some_and(|current| Some(current) != only) {
            return Ok(false);
        }
        self.cluster.loads[self.index].void(&target.id);
        let was_alive = self.describe(target).is_some();
        let from_disk =
            tier != Tier::Memory && self.disk.apply(self.disk.stage_removal(&target.id).await?);
        let from_memory = tier != Tier::Disk && self.remove_from_memory(target.hash, &target.id);
        if tier == Tier::Disk {
            let left = |entry: &Arc<Entry>| self.memory.borrow_mut().set_on_disk(entry, false);
            self.cluster.hits.inspect(target.hash, target.id.as_str(), left);
        }
        let existed = was_alive && (from_disk || from_memory);
        self.count(|stats| stats.removes += u64::from(existed));
        Ok(existed)
    }

    /// With `only_earlier`, it leaves out the blocks whose puts arrive after it.
    pub(super) async fn list(
        &self,
        prefix: &str,
        tier: Tier,
        only_earlier: bool,
    ) -> Vec<(BlockId, Serial)> {
        let arrival = self.disk.next_version();
        let awaited =
            HashMap::<_, _>::from_iter(self.turns.wait_for_all(|| self.disk.next_version()).await);
        let now = self.cluster.calendar.now();
        self.expire_on_disk(now).await;
        let (memory, mut ids) = (self.memory.borrow(), Vec::new());
        if tier != Tier::Disk {
            let listed = memory.entries().filter(|entry| {
                let label = entry.label();
                label.id.as_str().starts_with(prefix)
                    && label.expires_at.is_none_or(|expiry| expiry > now)
                    && (tier == Tier::Memory || self.disk.version_of(label.id).is_none())
            });
            ids.extend(listed.map(|entry| (entry.label().id.clone(), entry.version())));
        }
        if tier != Tier::Memory {
            ids.extend(self.disk.list(prefix, now));
        }
        if only_earlier {
            let limit = |id: &BlockId| awaited.get(&self.cluster.hash(id.as_str()));
            ids.retain(|(id, version)| {
                *version < arrival || limit(id).is_some_and(|it| version < it)
            });
        }
        ids
    }
}
