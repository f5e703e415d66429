//! The engine's own state: small blocks on disk, in a namespace of their own.

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::Shard;
use super::request::Target;
use crate::disk::{Attributes, Name};
use crate::{Block, BlockId, Result, StorageLevel};

/// Pieces of state read at once.
const LOAD_DEPTH: usize = 32;

const STATE: Attributes = Attributes {
    level: StorageLevel::DiskOnly,
    metadata: &[],
    shape: &[],
    expires_at: None,
    is_protected: false,
    version: None,
};

impl Shard {
    pub(super) async fn set_state(&self, target: &Target, data: Option<Bytes>) -> Result<bool> {
        let _turn = self.turns.take(target.hash).await;
        let name = Name::internal(&target.id);
        let staged = match data {
            Some(data) => self.disk.stage_put(name, STATE, data).await?,
            None => self.disk.stage_removal(name).await?,
        };
        Ok(self.disk.apply(staged))
    }

    pub(super) async fn load_states(&self, prefix: &str) -> Vec<(BlockId, Result<Bytes>)> {
        self.turns.wait_for_all(|| ()).await;
        let load = async |id: BlockId| {
            let found = self.disk.find(Name::internal(&id))?;
            let loaded = self.disk.read(&found, 0..found.size()).await;
            // A copy gives the read buffer back, however long the state is kept.
            let bytes = loaded.map(|loaded| Block::from_disk(loaded).to_vec().into());
            Some((id.clone(), bytes.map_err(|error| error.during("load", &id))))
        };
        let loads = stream::iter(self.disk.list_internal(prefix)).map(&load).buffered(LOAD_DEPTH);
        loads.filter_map(std::future::ready).collect().await
    }
}
