//! What a generator reports about a block that it has stored.

use bytes::Bytes;
use smol_str::SmolStr;

use super::Framing;
use crate::BlockId;

pub(super) const ID_PREFIX: &str = "input-";

/// Each block counts for this much more than its bytes, so that the cap also bounds a backlog of
/// tiny blocks.
const OVERHEAD_BYTES: u64 = 512;

/// One stored block of an input stream: Spark's `ReceivedBlockInfo`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockInfo {
    pub(super) id: BlockId,
    pub(super) stream: u32,
    pub(super) stream_name: SmolStr,
    pub(super) number: u64,
    pub(super) framing: Framing,
    pub(super) records: u64,
    pub(super) size: u64,
    pub(super) metadata: Option<Bytes>,
}

impl BlockInfo {
    /// Its id in the store: `input-<stream>-<number>`.
    pub fn id(&self) -> &BlockId {
        &self.id
    }

    /// The number that its input stream has in this tracker, which can differ from the one in its
    /// id. If an earlier tracker received it and the stream is gone, no receiver has this number.
    pub fn stream(&self) -> u32 {
        self.stream
    }

    /// The [name](super::Builder::named_receiver) of the input stream that it came from.
    pub fn stream_name(&self) -> &str {
        &self.stream_name
    }

    /// The number in its id. A block that is cut later has a higher one.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// How many records it holds, which is never 0.
    pub fn records(&self) -> u64 {
        self.records
    }

    /// Its size in the store, with line endings or length prefixes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The last metadata that was pushed with its records.
    pub fn metadata(&self) -> Option<&Bytes> {
        self.metadata.as_ref()
    }

    /// The bytes that this block adds to the backlog.
    pub(super) fn weight(&self) -> u64 {
        self.size + OVERHEAD_BYTES + self.metadata.as_ref().map_or(0, Bytes::len) as u64
    }
}

pub(super) fn block_id(stream: u32, number: u64) -> BlockId {
    BlockId::new(format!("{ID_PREFIX}{stream}-{number}")).expect("it is neither empty nor long")
}
