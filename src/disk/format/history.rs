//! What a cache's policy has learnt of one shard's blocks, as a clean stop leaves it for the next open.

use crc_fast::crc32_iscsi as crc32c;
use serde::{Deserialize, Serialize};

use crate::policy::Snapshot;

/// It is stored in postcard's format, so its fields are fixed.
#[derive(Serialize, Deserialize)]
pub(in crate::disk) struct History {
    /// The sorted CRC32Cs of the ids in the main queue, and of those read since eviction last looked.
    pub main: Vec<u32>,
    pub used: Vec<u32>,
    pub policy: Snapshot,
}

impl History {
    pub fn encode(&self) -> Option<Vec<u8>> {
        let mut bytes = postcard::to_stdvec(self).ok()?;
        bytes.extend(crc32c(&bytes).to_le_bytes());
        Some(bytes)
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (bytes, checksum) = bytes.split_last_chunk()?;
        (crc32c(bytes) == u32::from_le_bytes(*checksum))
            .then(|| postcard::from_bytes(bytes).ok())?
    }
}
