//! What can be asked of a shard.

use std::ops::{Bound, Range, RangeBounds};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::cluster::Unsettled;
use super::port::{Credits, Port, Reply};
use super::report::Report;
use super::room::{Appeal, Need, Offer};
use super::tiers::Tier;
use crate::flights::Validity;
use crate::memory::{Charge, Contents, Demand, Entry, Reservation};
use crate::serial::Serial;
use crate::stats::Finding;
use crate::{Block, BlockId, BlockStatus, Error, ErrorKind, PutOptions, Result, StorageLevel};

pub(crate) enum Request {
    Get {
        target: Target,
        extent: Extent,
        reply: Reply<Option<Block>>,
    },
    Status {
        target: Target,
        reply: Reply<Option<BlockStatus>>,
    },
    /// Replies whether the block was stored.
    Put {
        put: Put,
        data: Bytes,
        unsettled: Option<Unsettled>,
        reply: Reply<bool>,
    },
    Remove {
        target: Target,
        tier: Tier,
        /// The one version to remove, if not any.
        only: Option<Serial>,
        reply: Reply<bool>,
    },
    List {
        prefix: String,
        tier: Tier,
        /// Leaves out the blocks whose puts arrive after this request.
        only_earlier: bool,
        reply: Reply<Vec<(BlockId, Serial)>>,
    },

    GetFromMemory {
        target: Target,
        reply: Reply<Option<Arc<Entry>>>,
    },
    GetFromDisk {
        target: Target,
        reply: Reply<Option<Block>>,
    },
    /// Memory for the caller to fill and commit.
    Reserve {
        demand: Demand,
        need: Need,
        reply: Reply<Option<Reservation>>,
    },
    CommitContents {
        put: Put,
        contents: Box<Contents>,
        reply: Reply<bool>,
    },
    CommitFile {
        put: Put,
        path: PathBuf,
        reply: Reply<bool>,
    },

    Open {
        target: Target,
        reply: Reply<Option<Opened>>,
    },
    ReadOpened {
        handle: Arc<Handle>,
        range: Range<u64>,
        reply: Reply<Block>,
    },
    BeginUpload {
        target: Target,
        level: StorageLevel,
        reply: Reply<Arc<Handle>>,
    },
    Append {
        handle: Arc<Handle>,
        data: Bytes,
        reply: Reply<()>,
    },
    CommitUpload {
        handle: Arc<Handle>,
        put: Put,
        reply: Reply<bool>,
    },
    Release {
        key: usize,
    },

    /// Stores a piece of the engine's own state, or with no data removes it. Replies whether it
    /// existed.
    SetState {
        target: Target,
        data: Option<Bytes>,
        reply: Reply<bool>,
    },
    LoadStates {
        prefix: String,
        reply: Reply<Vec<(BlockId, Result<Bytes>)>>,
    },

    Flush {
        reply: Reply<()>,
    },
    Compact {
        reply: Reply<()>,
    },
    Audit {
        repair: bool,
        reply: Reply<Vec<Finding>>,
    },
    /// Replies with the block's size, if it is on disk. A repair removes it if it is damaged.
    Verify {
        target: Target,
        repair: bool,
        reply: Reply<Option<u64>>,
    },
    Stats {
        reply: Reply<Report>,
    },

    /// The shard's own alarm: some blocks have expired.
    Expire,

    /// Another shard asks how much memory this one could give up.
    Survey {
        appeal: Appeal,
        reply: Reply<Offer>,
    },
    Reclaim {
        appeal: Appeal,
        reply: Reply<Charge>,
    },
}

/// A block's id with its keyed hash.
#[derive(Clone)]
pub(crate) struct Target {
    pub id: BlockId,
    pub hash: u64,
}

pub(crate) struct Put {
    pub target: Target,
    pub options: PutOptions,
    pub when_present: WhenPresent,
}

#[derive(Clone)]
pub(crate) enum WhenPresent {
    Replace,
    Keep,
    /// Keeps it, and stores nothing either if the id has changed since this load began.
    Load(Validity),
}

/// A range of a block whose size is not known yet.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub start: u64,
    pub end: Option<u64>,
}

impl Extent {
    pub const WHOLE: Self = Self { start: 0, end: None };

    #[inline]
    pub fn of(range: impl RangeBounds<u64>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => Some(last.saturating_add(1)),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => None,
        };
        Self { start, end }
    }

    #[inline]
    pub fn resolve(self, size: u64, max_len: u64) -> Result<Range<u64>> {
        let range = self.start..self.end.unwrap_or(size);
        if range.start <= range.end && range.end <= size && range.end - range.start <= max_len {
            Ok(range)
        } else {
            Err(Self::refusal(range, size, max_len))
        }
    }

    #[cold]
    fn refusal(range: Range<u64>, size: u64, max_len: u64) -> Error {
        if range.start.max(range.end) > size {
            Error::invalid_input(format!("the range {range:?} reaches past the end, at {size}"))
        } else if range.start > range.end {
            Error::invalid_input(format!("the range {range:?} ends before it starts"))
        } else {
            let len = range.end - range.start;
            let message =
                format!("{len} bytes is more than max_get_size, {max_len}; use Engine::reader");
            Error::new(ErrorKind::TooLarge, message)
        }
    }
}

/// What a streaming reader starts from.
pub(crate) enum Opened {
    Whole(Block),
    /// `head` is empty, and carries the metadata.
    File {
        size: u64,
        head: Block,
        handle: Arc<Handle>,
    },
}

/// Names something that a shard keeps for a reader or writer. Each request about it holds a
/// reference, so its release reaches the shard after them all.
pub(crate) struct Handle {
    pub(super) port: Arc<Port>,
    pub(super) key: usize,
}

impl Handle {
    pub fn port(&self) -> &Arc<Port> {
        &self.port
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.port.inbox.send((Request::Release { key: self.key }, Credits::default()));
    }
}
