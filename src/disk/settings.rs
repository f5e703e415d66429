//! The settings of a disk store, which are the same on every shard.

use std::time::Duration;

use super::placement::Placement;
use crate::Compression;
use crate::compression::Codec;

/// A segment is at most this fraction of a log writer's share of the quota, so that the open
/// segments take a small part of it.
const SEGMENTS_PER_QUOTA: u64 = 32;
/// A cache is always full, so its segments are half that size, unless that is less than this.
const SMALL_CACHE_SEGMENT_BYTES: u64 = 1 << 20;
pub(crate) const MIN_QUOTA_BYTES_PER_LOG_WRITER: u64 = 1 << 20;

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
    pub compression: Compression,
    /// The size that suits the quota at open, and the most that any quota allows.
    pub segment_size: u64,
    pub max_segment_size: u64,
    /// The process may make no larger file.
    pub max_file_size: u64,
    /// As it was at open.
    pub quota: Option<u64>,
    /// The bytes a second that a cache admits blocks within.
    pub write_budget: Option<u64>,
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
    /// The codec for a put that has `chosen` one, or has left that to the store.
    pub fn codec(&self, chosen: Option<Compression>) -> Option<Codec> {
        chosen.unwrap_or(self.compression).codec()
    }

    pub fn least_quota(&self) -> u64 {
        self.placement.writers() as u64 * MIN_QUOTA_BYTES_PER_LOG_WRITER
    }

    pub fn segment_size_at(&self, quota: u64) -> u64 {
        let most = (quota / self.placement.writers() as u64 / SEGMENTS_PER_QUOTA).max(256 << 10);
        let most =
            if self.is_cache { most.min(SMALL_CACHE_SEGMENT_BYTES).max(most / 2) } else { most };
        self.max_segment_size.min(most)
    }

    pub fn opens_with_lost_records(&self) -> bool {
        self.is_cache || self.allows_lost_records
    }
}
