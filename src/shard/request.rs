//! What can be asked of a shard.

use std::ops::{Bound, Range, RangeBounds};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use smol_str::SmolStr;
use tokio::sync::{OwnedMutexGuard, oneshot};

use super::per_thread::Fence;
use super::report::Report;
use crate::disk::{Backup, Cut};
use crate::io::{Access, Claim, Root};
use crate::memory::{
    Charge, Contents, Demand, Entry, HitIndex, Label, PendingWrite, Queued, Reservation,
};
use crate::serial::Serial;
use crate::single_flight::Validity;
use crate::stats::{Finding, Latency, ShardStats};
use crate::{
    Block, BlockId, BlockStatus, Compression, Error, ErrorKind, PutOptions, Result, StorageLevel,
};

pub(crate) type Reply<T> = oneshot::Sender<Result<T>>;

pub(crate) enum Request {
    Get(Target, Extent, Reply<Option<Block>>),
    Status(Target, Reply<Option<BlockStatus>>),
    /// Replies whether the block was stored.
    Put(Put, Bytes, Reply<bool>),
    /// A put that has returned, with its bytes in memory already.
    Adopt(Entry),
    /// A put that has returned, having claimed its space in this directory.
    Write(Arc<PendingWrite>, usize),
    Promote(Box<Promotion>),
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

    Page(PageRequest, Reply<Page>),

    GetFromMemory(Target, Reply<Option<Entry>>),
    GetFromDisk(Target, Reply<Option<Block>>),
    /// Memory for the caller to fill and commit.
    Reserve(Demand, Need, Reply<Option<Reservation>>),
    CommitContents(Put, Box<Contents>, Reply<bool>),
    CommitFile(Put, PathBuf, Reply<bool>),

    Open(Target, Reply<Option<Opened>>),
    ReadOpened(Arc<Handle>, Range<u64>, Reply<Block>),
    BeginUpload(Target, StorageLevel, Option<Compression>, Reply<Arc<Handle>>),
    Append(Arc<Handle>, Bytes, Reply<()>),
    CommitUpload(Arc<Handle>, Put, Reply<bool>),
    /// The last reference to a handle with this key is gone.
    Release(usize),

    /// Stores a piece of the engine's own state, or with no data removes it. Replies whether it
    /// existed.
    SetState(Target, Option<Bytes>, Reply<bool>),
    /// Replies with the pieces of state whose names have this prefix.
    LoadStates(String, Reply<Vec<(BlockId, Result<Bytes>)>>),

    Flush(Reply<()>),
    Compact(Reply<()>),
    /// One shard leads a backup, and asks each to join its cuts.
    Backup(BackupRequest, Reply<Backup>),
    Cut(Arc<Cut>, Reply<()>),
    Audit(Reply<Vec<Finding>>),
    Repair(Reply<Vec<Finding>>),
    /// Replies with the block's size, if it is on disk. A repair removes it if it is damaged.
    Verify {
        target: Target,
        repair: bool,
        reply: Reply<Option<u64>>,
    },
    /// Removes the block if it cannot be read, so that a load can replace it.
    RemoveDamaged(Target, Reply<()>),
    Stats(Reply<Report>),
    /// Replies after this time. Callers' executors may have no timer.
    Sleep(Duration, Reply<()>),

    /// Evicts from all shards what exceeds the memory budget.
    FitBudget(Reply<()>),
    /// One shard sets a cache's quota, and then each fits into it.
    SetQuota(u64, Reply<()>),
    FitQuota(Reply<()>),

    /// The shard's own alarm: some blocks have expired.
    Expire,

    /// Another shard asks how much memory this one could give up.
    Survey(EvictRequest, Reply<Offer>),
    Reclaim(EvictRequest, Reply<Charge>),
}

/// Chooses one of a shard's histograms.
pub(super) type Histogram = fn(&mut ShardStats) -> &mut Latency;

impl Request {
    /// Where its duration is recorded, if it is timed.
    #[inline]
    pub(super) fn histogram(&self) -> Option<Histogram> {
        use Request::*;
        match self {
            Get(..) | GetFromDisk(..) | Open(..) => Some(|stats| &mut stats.get_latency),
            Put(..) | Adopt(..) | Write(..) | CommitContents(..) | CommitFile(..)
            | CommitUpload(..) => Some(|stats| &mut stats.put_latency),
            Remove { .. } => Some(|stats| &mut stats.remove_latency),
            _ => None,
        }
    }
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
    /// Tells callers that it is under way.
    pub(super) queued: (Arc<HitIndex>, Queued),
}

impl Drop for Put {
    fn drop(&mut self) {
        self.queued.0.dequeue(self.target.hash, self.queued.1);
    }
}

/// A block that has been read from disk, and that belongs in memory.
pub(crate) struct Promotion {
    pub(super) target: Target,
    pub(super) version: Serial,
    pub(super) expires_at: Option<u64>,
    pub(super) is_protected: bool,
    pub(super) block: Block,
    pub(super) _fence: Option<Fence>,
}

#[derive(Clone)]
pub(crate) enum WhenPresent {
    Replace,
    Keep,
    /// Keeps it, and stores nothing either if the id has changed since this load began.
    Load(Validity),
    /// Replaces this version, and stores nothing if the block has another or is absent.
    ReplaceVersion(Serial),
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

/// Asks for up to `len` of a shard's ids that have `prefix`, from `first` on.
#[derive(Clone)]
pub(crate) struct PageRequest {
    pub prefix: SmolStr,
    pub first: SmolStr,
    pub len: usize,
}

pub(crate) struct Page {
    pub blocks: Vec<(BlockId, BlockStatus)>,
    /// The id that would come next.
    pub next: Option<SmolStr>,
}

pub(crate) struct BackupRequest {
    /// It may block.
    pub lock_folder: Box<dyn FnOnce() -> Result<LockedFolder> + Send>,
    /// The next backup waits for this one to end, even if its caller has gone.
    pub turn: OwnedMutexGuard<()>,
}

/// Where a backup goes, who may use its files, and its lock. A simulated folder has no lock.
pub(crate) type LockedFolder = (Root, Access, Option<Claim>);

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
    pub(super) key: usize,
    pub(super) release: Box<dyn Fn() + Send + Sync>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        (self.release)();
    }
}

/// Which copies of a block an operation is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tier {
    Memory,
    Disk,
    Both,
}

/// How hard a reservation of memory tries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// The block can go to disk instead, which is better than waiting.
    Optional,
    /// It waits for other puts to finish, but never for memory that callers hold.
    Required,
}

/// A request to evict blocks.
#[derive(Clone, Copy)]
pub(crate) struct EvictRequest {
    pub(super) bytes: u64,
    /// Nothing is evicted unless it frees this much.
    pub(super) at_least: u64,
    pub(super) demand: Demand,
    pub(super) need: Need,
    /// The hash of an id whose key lock the asker holds.
    pub(super) own_lock: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Offer {
    pub(super) bytes: u64,
    /// Puts were under way, so asking again may find more.
    pub(super) was_busy: bool,
}

impl Put {
    /// What its block takes of the budget, beside the payload.
    pub fn overhead(&self) -> usize {
        self.label(self.options.ttl.map(|_| u64::MAX)).overhead()
    }

    pub(super) fn label(&self, expires_at: Option<u64>) -> Label<'_> {
        Label::new(&self.target.id, self.target.hash, &self.options, expires_at)
    }
}
