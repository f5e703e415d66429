//! The settings that all shards have, and the details of one shard's thread.

use std::time::Duration;

use crate::StorageLevel;
use crate::disk::{DiskSettings, Durability};
use crate::io::Access;
use crate::stats::IoPath;

#[derive(Clone, Copy)]
pub(crate) struct ShardSettings {
    /// The budget at open, and the most that it can be raised to.
    pub memory_budget: u64,
    pub max_memory_budget: u64,
    /// Memory evicts by a cache's policy. There may be no disk.
    pub is_cache: bool,
    pub max_get_size: u64,
    pub busy_poll: Duration,
    /// How many callers' threads may have a ring.
    pub caller_rings: usize,
    pub access: Access,
    pub disk: DiskSettings,
}

impl ShardSettings {
    /// A persistent store writes through, so only a scratch store spills.
    pub fn starts_in_memory(&self, level: StorageLevel) -> bool {
        !level.uses_disk() || (level.uses_memory() && self.disk.durability == Durability::Scratch)
    }
}

/// The details of a shard's thread, which appear in the statistics.
#[derive(Clone)]
pub(crate) struct ShardInfo {
    pub index: usize,
    pub cpu: Option<usize>,
    pub io: IoPath,
    pub io_fallback: Option<String>,
}
