//! The blocks on disk that expire, and removing them once they have.

use std::collections::{BTreeMap, BTreeSet};

use super::DiskStore;
use super::space::Right;
use crate::{BlockId, ErrorKind, Result};

/// Blocks removed under one commit.
const BATCH: usize = 16 << 10;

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

    /// Removes the next blocks that have expired by `now`, durably, so that no clock that is set back
    /// revives them. It gives `expired` each id, and says whether it found any.
    pub async fn expire_some(&self, now: u64, mut expired: impl FnMut(&BlockId)) -> Result<bool> {
        let due: Vec<_> = {
            let (expiries, index) = (self.expiries.borrow(), self.index.borrow());
            let due = expiries.by_time.range(..=(now, u32::MAX)).take(BATCH);
            let block = |&(_, position): &(u64, u32)| {
                let (key, location) = index.at(position);
                Some((BlockId::new(key.user_name()?).ok()?, location.version()))
            };
            due.filter_map(block).collect()
        };
        let blocks = || due.iter().map(|(id, version)| (id.as_str(), *version));
        let mut bury =
            async |right| self.bury(blocks(), right, |place| expired(&due[place].0)).await;
        match self.site.with_relief(async || bury(Right::Removal).await).await {
            Err(error) if error.kind() == ErrorKind::DiskFull => bury(Right::Relief(0)).await?,
            outcome => outcome?,
        }
        Ok(!due.is_empty())
    }
}
