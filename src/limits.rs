//! The limits past which the engine refuses a request or a configuration.

use std::fmt::Debug;
use std::ops::RangeInclusive;

use crate::{Error, Result};

/// The longest block id, in bytes of UTF-8.
pub const MAX_ID_BYTES: usize = 1024;

/// The most metadata that a block carries, in bytes.
pub const MAX_METADATA_BYTES: usize = 1024;

/// The longest description of a block's typed values, in bytes.
pub(crate) const MAX_SHAPE_BYTES: usize = 16 << 10;

/// The largest block: 1 TiB.
pub const MAX_BLOCK_BYTES: u64 = 1 << 40;

/// The most shards in one engine.
pub const MAX_SHARDS: usize = 256;

/// The most local directories in one store.
pub const MAX_DIRS: usize = 256;

/// The smallest memory budget: 64 KiB.
pub const MIN_MEMORY_BYTES: u64 = 64 << 10;

/// Refuses a setting outside `range`.
pub(crate) fn within<T>(name: &str, value: T, range: RangeInclusive<T>) -> Result<()>
where
    T: Debug + PartialOrd,
{
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Error::invalid_config(format!(
        "{name} is {value:?}; it must be from {least:?} to {most:?}"
    )))
}

/// Up to this many shards each have buffers of the full size. More shards divide as much among them.
pub(crate) const FULL_SIZE_SHARDS: usize = 4;

/// One of `shards` shards' part of a buffer that has `bytes` at its full size.
pub(crate) fn shard_share(bytes: usize, shards: usize) -> usize {
    bytes * FULL_SIZE_SHARDS / shards.max(FULL_SIZE_SHARDS)
}
