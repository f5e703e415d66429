//! The blocks on disk that expire, and removing them once they have.

use std::collections::{BTreeMap, BTreeSet};

use super::DiskStore;
use super::format::Serial;
use crate::{BlockId, Result};

/// Expiry times by position in the index. They are kept apart, so that other blocks pay nothing.
#[derive(Default)]
pub(super) struct Expiries {
    by_position: BTreeMap<u32, u64>,
    by_time: BTreeSet<(u64, u32)>,
}

impl Expiries {
    pub fn get(&self, position: u32) -> Option<u64> {
        self.by_position.get(&position).copied()
    }

    pub fn insert(&mut self, position: u32, expiry: u64) {
        self.by_position.insert(position, expiry);
        self.by_time.insert((expiry, position));
    }

    pub fn remove(&mut self, position: u32) {
        if let Some(expiry) = self.by_position.remove(&position) {
            self.by_time.remove(&(expiry, position));
        }
    }
}

impl DiskStore {
    #[inline]
    pub fn next_expiry(&self) -> Option<u64> {
        self.expiries.borrow().by_time.first().map(|&(expiry, _)| expiry)
    }

    /// The block that expires first, if it has by `now`.
    pub fn first_expired(&self, now: u64) -> Option<(BlockId, Serial)> {
        // Until every shard has counted its files, a tombstone could take room that is not there.
        if !self.site.store.is_counted() {
            return None;
        }
        let &(_, position) = self.expiries.borrow().by_time.first().filter(|it| it.0 <= now)?;
        let index = self.index.borrow();
        let (key, location) = index.at(position);
        Some((BlockId::new(key.user_name()?).ok()?, location.version()))
    }

    /// Removes a version that has expired, and says whether it was still the current one. It waits
    /// for no sync: if a crash brings the block back, it has expired all the same.
    pub async fn expire(&self, id: &BlockId, version: Serial) -> Result<bool> {
        let burial = self.stage_burial(id.as_str(), version, None).await?;
        Ok(burial.is_some_and(|burial| self.apply_burial(burial, true)))
    }
}
