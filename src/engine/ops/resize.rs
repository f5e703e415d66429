//! Changing a cache's memory budget and quota while it runs.

use crate::engine::Engine;
use crate::limits::{MIN_MEMORY_BYTES, within};
use crate::shard::{Request, Weight};
use crate::{Error, Result};

impl Engine {
    pub(crate) async fn set_memory(&self, bytes: u64) -> Result<()> {
        let shared = self.shared();
        within("the memory budget", bytes, MIN_MEMORY_BYTES..=shared.settings().max_memory_budget)?;
        shared.ledger.set_budget(bytes);
        shared.mailboxes()[0].call(Weight::Read, Request::FitBudget).await
    }

    pub(crate) async fn set_quota(&self, bytes: u64) -> Result<()> {
        if !self.shared().settings().disk.is_cache {
            return Err(Error::invalid_config("a cache with no directory has no quota"));
        }
        let set = |reply| Request::SetQuota(bytes, reply);
        self.shared().mailboxes()[0].call(Weight::Read, set).await?;
        self.ask_all(Request::FitQuota).await.map(drop)
    }
}
