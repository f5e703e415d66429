//! What the streams ask of the engine, so that a test can make any step fail or forget.

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::shard::Tier;
use crate::stats::StreamStatsSource;
use crate::{BlockId, Engine, ErrorKind, PutOptions, Result, StorageLevel, SyncMode};

pub(crate) type Step<'a, T = ()> = BoxFuture<'a, Result<T>>;

pub(crate) trait Store: Send + Sync {
    /// The sole right to the streams' state, until it is dropped. `None` if it is taken.
    fn claim(&self, stats: StreamStatsSource) -> Option<Box<dyn Send>>;

    fn put_block<'a>(
        &'a self,
        id: &'a BlockId,
        data: Bytes,
        label: Bytes,
        level: StorageLevel,
    ) -> Step<'a>;
    fn get_block<'a>(&'a self, id: &'a BlockId) -> Step<'a, Option<Bytes>>;
    /// A block's label and size.
    fn describe_block<'a>(&'a self, id: &'a BlockId) -> Step<'a, Option<(Bytes, u64)>>;
    fn remove_block<'a>(&'a self, id: &'a BlockId) -> Step<'a>;
    fn list_blocks<'a>(&'a self, prefix: &'a str) -> Step<'a, Vec<BlockId>>;

    fn put_state<'a>(&'a self, name: &'a str, data: Bytes) -> Step<'a>;
    fn remove_state<'a>(&'a self, name: &'a str) -> Step<'a>;
    fn load_states<'a>(&'a self, prefix: &'a str) -> Step<'a, Vec<(BlockId, Result<Bytes>)>>;

    /// Makes the changes that have returned durable, if the store is persistent.
    fn sync(&self) -> Step<'_>;

    fn is_persistent(&self) -> bool;

    fn memory_budget(&self) -> u64;

    /// `u64::MAX` if there is none.
    fn disk_quota(&self) -> u64;

    /// What the disks have free, whatever the quota. `u64::MAX` if that is not known.
    fn free_space(&self) -> u64;

    /// The largest block that is sure to fit once the others are gone.
    fn largest_block(&self) -> u64;
}

impl Store for Engine {
    fn claim(&self, stats: StreamStatsSource) -> Option<Box<dyn Send>> {
        Some(Box::new(self.claim_streams(stats)?))
    }

    fn put_block<'a>(
        &'a self,
        id: &'a BlockId,
        data: Bytes,
        label: Bytes,
        level: StorageLevel,
    ) -> Step<'a> {
        self.put(id, data, PutOptions::new(level).protected().metadata(label)).boxed()
    }

    fn get_block<'a>(&'a self, id: &'a BlockId) -> Step<'a, Option<Bytes>> {
        Box::pin(async move {
            match self.get(id).await {
                Err(error) if error.kind() == ErrorKind::TooLarge => read_in_chunks(self, id).await,
                block => Ok(block?.map(Bytes::from)),
            }
        })
    }

    fn describe_block<'a>(&'a self, id: &'a BlockId) -> Step<'a, Option<(Bytes, u64)>> {
        Box::pin(async move { Ok(self.metadata(id).await?.zip(self.size(id).await?)) })
    }

    fn remove_block<'a>(&'a self, id: &'a BlockId) -> Step<'a> {
        Box::pin(async move { self.remove(id).await.map(drop) })
    }

    fn list_blocks<'a>(&'a self, prefix: &'a str) -> Step<'a, Vec<BlockId>> {
        self.list_in(prefix, Tier::Both).boxed()
    }

    fn put_state<'a>(&'a self, name: &'a str, data: Bytes) -> Step<'a> {
        Engine::put_state(self, name, data).boxed()
    }

    fn remove_state<'a>(&'a self, name: &'a str) -> Step<'a> {
        Box::pin(async move { Engine::remove_state(self, name).await.map(drop) })
    }

    fn load_states<'a>(&'a self, prefix: &'a str) -> Step<'a, Vec<(BlockId, Result<Bytes>)>> {
        Engine::load_states(self, prefix).boxed()
    }

    fn sync(&self) -> Step<'_> {
        Box::pin(async move {
            match self.sync_mode() {
                None | Some(SyncMode::Always) => Ok(()),
                Some(_) => self.flush().await,
            }
        })
    }

    fn is_persistent(&self) -> bool {
        self.sync_mode().is_some()
    }

    fn memory_budget(&self) -> u64 {
        Engine::memory_budget(self)
    }

    fn disk_quota(&self) -> u64 {
        self.shared().settings().disk.quota.unwrap_or(u64::MAX)
    }

    fn free_space(&self) -> u64 {
        Engine::free_space(self).unwrap_or(u64::MAX)
    }

    fn largest_block(&self) -> u64 {
        // A packed block needs its size once more, in the reserve for compacting its segment.
        let (quota, packed) = (self.disk_quota(), self.shared().settings().disk.pack_below);
        let on_disk = (quota / 4).max((quota / 4 * 3).saturating_sub(packed));
        on_disk.max(if self.is_persistent() { 0 } else { self.memory_budget() / 2 })
    }
}

/// A stream's blocks have a limit of their own, so a low `max_get_size` must not strand them.
async fn read_in_chunks(engine: &Engine, id: &BlockId) -> Result<Option<Bytes>> {
    let Some(mut reader) = engine.reader(id).await? else { return Ok(None) };
    let mut bytes = Vec::new();
    while let Some(chunk) = reader.next_chunk().await? {
        bytes.extend_from_slice(&chunk);
    }
    Ok(Some(bytes.into()))
}
