//! The settings of a disk store, which are the same on every shard.

use std::time::Duration;

use super::placement::Placement;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    Scratch,
    Always,
    Interval(Duration),
    OnFlush,
}

#[derive(Clone, Copy)]
pub(crate) struct DiskSettings {
    pub durability: Durability,
    pub create_if_missing: bool,
    pub placement: Placement,
    pub pack_below: u64,
    pub segment_size: u64,
    /// The process may make no larger file.
    pub max_file_size: u64,
    pub quota: Option<u64>,
    /// The most memory that the indexes of all shards take.
    pub index_memory: u64,
    /// It evicts at the quota, and drops what it cannot trust.
    pub is_cache: bool,
    /// It opens without a directory that is lost. A store that only remembers being a cache does not.
    pub may_lose_dirs: bool,
    /// The latest epoch in the directories that it can read, but must do without.
    pub lost_dirs_epoch: u32,
    pub allows_lost_records: bool,
    pub is_read_only: bool,
    /// How many files each shard may have open for reading.
    pub descriptors: usize,
}

impl DiskSettings {
    pub fn opens_with_lost_records(&self) -> bool {
        self.is_cache || self.allows_lost_records
    }
}
