//! What the engine's own services keep in the store, and need to know about it.

use bytes::Bytes;
use tokio::sync::OwnedMutexGuard;

use crate::disk::Durability;
use crate::engine::{Engine, SyncMode};
use crate::shard::{Request, Weight};
use crate::{BlockId, Result};

/// The sole right to the store's stream state.
pub(crate) type StreamsClaim = OwnedMutexGuard<()>;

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

    /// `None` while another claim is held.
    pub(crate) fn claim_streams(&self) -> Option<StreamsClaim> {
        self.shared().tracking.clone().try_lock_owned().ok()
    }

    async fn set_state(&self, name: &str, data: Option<Bytes>) -> Result<bool> {
        let (mailbox, target) = self.route(name)?;
        let weight = Weight::Write(data.as_ref().map_or(0, Bytes::len));
        mailbox.call(weight, |reply| Request::SetState(target, data, reply)).await
    }
}
