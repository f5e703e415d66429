//! Removing many blocks at once.

use crate::engine::Engine;
use crate::shard::{Answer, Request, Tier, Weight};
use crate::{BlockId, BlockKind, Result};

/// Removals sent before their answers are collected.
const BATCH: usize = 4096;

/// Each of these returns how many blocks it removed. It looks at every id in the store, leaves
/// blocks that are put while it runs, and voids the matching [loads](Self::get_or_compute).
/// After an error, some of the blocks may remain.
impl Engine {
    /// Removes every block whose id starts with `prefix`.
    pub async fn remove_prefix(&self, prefix: &str) -> Result<u64> {
        self.remove_where(prefix, Tier::Both, |_| true).await
    }

    /// Removes every partition of an RDD.
    pub async fn remove_rdd(&self, rdd: u32) -> Result<u64> {
        self.remove_where(&format!("rdd_{rdd}_"), Tier::Both, is_sparks).await
    }

    /// Removes every map output and block of a shuffle.
    pub async fn remove_shuffle(&self, shuffle: u32) -> Result<u64> {
        self.remove_where(&format!("shuffle_{shuffle}_"), Tier::Both, is_sparks).await
    }

    /// Removes a broadcast's pieces and its value.
    pub async fn remove_broadcast(&self, broadcast: u64) -> Result<u64> {
        let value = format!("broadcast_{broadcast}");
        let pieces = self.remove_where(&format!("{value}_"), Tier::Both, is_sparks).await?;
        // The value goes last, so that a fetch which has just cached one sees that it is too late.
        Ok(pieces + u64::from(self.remove(value).await?))
    }

    pub(crate) async fn remove_where(
        &self,
        prefix: &str,
        tier: Tier,
        chosen: fn(&BlockId) -> bool,
    ) -> Result<u64> {
        // First, so that a load either is void or has stored its block in time to be listed.
        for loads in &self.shared().loads {
            loads.void_where(|id| id.as_str().starts_with(prefix) && chosen(id));
        }
        let (mut blocks, mut removed) = (self.list_versions(prefix, tier, true).await?, 0);
        blocks.retain(|(id, _)| chosen(id));
        for batch in blocks.chunks(BATCH) {
            let mut answers = Vec::with_capacity(batch.len());
            for (id, version) in batch {
                let ((mailbox, target), only) = (self.shared().route(id.clone()), Some(*version));
                let remove = |reply| Request::Remove { target, tier, only, reply };
                answers.push(mailbox.send(Weight::Write(0), remove).await);
            }
            for existed in Answer::all(answers).await {
                removed += u64::from(existed?);
            }
        }
        Ok(removed)
    }
}

fn is_sparks(id: &BlockId) -> bool {
    id.kind() != BlockKind::Plain
}
