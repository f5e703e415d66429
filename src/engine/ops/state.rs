//! What the engine's own services keep in the store, and need to know about it.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::disk::Durability;
use crate::engine::{Engine, SyncMode};
use crate::shard::{Request, Weight};
use crate::stats::StreamStatsSource;
use crate::{BlockId, Result};

/// The sole right to the store's stream state.
pub(crate) struct StreamsClaim(Engine);

impl Drop for StreamsClaim {
    fn drop(&mut self) {
        // The source holds the engine, and is dropped after the lock is released.
        let _source = self.0.shared().tracking.lock().take();
    }
}

impl Engine {
    /// Stores a small block that users can neither see nor name, as durably as any put.
    pub(crate) async fn put_state(&self, name: &str, data: Bytes) -> Result<()> {
        self.set_state(name, Some(data)).await.map(drop)
    }

    pub(crate) async fn remove_state(&self, name: &str) -> Result<bool> {
        self.set_state(name, None).await
    }

    /// The state whose names start with `prefix`, sorted. A damaged piece is its error.
    pub(crate) async fn load_states(&self, prefix: &str) -> Result<Vec<(BlockId, Result<Bytes>)>> {
        let per_shard = self.ask_all(|reply| Request::LoadStates(prefix.to_owned(), reply)).await?;
        let mut states: Vec<_> = per_shard.into_iter().flatten().collect();
        states.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        Ok(states)
    }

    /// `None` on a scratch store.
    pub(crate) fn sync_mode(&self) -> Option<SyncMode> {
        match self.shared().settings().disk.durability {
            Durability::Scratch => None,
            Durability::Always => Some(SyncMode::Always),
            Durability::Interval(interval) => Some(SyncMode::Interval(interval)),
            Durability::OnFlush => Some(SyncMode::OnFlush),
        }
    }

    pub(crate) fn memory_budget(&self) -> u64 {
        self.shared().settings().memory_budget
    }

    /// What the filesystems of the store's directories have free, if all of them say.
    pub(crate) fn free_space(&self) -> Option<u64> {
        let mut by_device = BTreeMap::new();
        for root in self.shared().roots() {
            let device = root.identity.and_then(|_| rustix::fs::stat(&root.path).ok())?.st_dev;
            let usage = rustix::fs::statvfs(&root.path).ok().filter(|it| it.f_blocks > 0)?;
            by_device.insert(device, usage.f_bavail.saturating_mul(usage.f_frsize));
        }
        by_device.into_values().reduce(u64::saturating_add)
    }

    /// `None` while another claim is held. The engine's statistics include `stats` meanwhile.
    pub(crate) fn claim_streams(&self, stats: StreamStatsSource) -> Option<StreamsClaim> {
        let mut tracking = self.shared().tracking.lock();
        tracking.is_none().then(|| {
            *tracking = Some(stats);
            StreamsClaim(self.clone())
        })
    }

    async fn set_state(&self, name: &str, data: Option<Bytes>) -> Result<bool> {
        let (mailbox, target) = self.route(name)?;
        let weight = Weight::Write(data.as_ref().map_or(0, Bytes::len));
        mailbox.call(weight, |reply| Request::SetState(target, data, reply)).await
    }
}
