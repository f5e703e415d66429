//! What the streams report about themselves. Counters start at zero when they start.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How an engine asks its running tracker.
pub(crate) type StreamStatsSource = Box<dyn Fn() -> StreamStats + Send>;

/// A snapshot, from [`ReceiverTracker::stats`](crate::stream::ReceiverTracker::stats) or in
/// [`Stats::streams`](super::Stats::streams).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
#[serde(default)]
pub struct StreamStats {
    /// Bytes received and not yet acknowledged, with about 512 for each block.
    pub backlog_bytes: u64,
    /// Receivers wait while the backlog has this many bytes.
    pub max_backlog_bytes: u64,
    /// Blocks that are reported and not yet acknowledged.
    pub backlog_blocks: u64,
    /// Batches that are not yet acknowledged, whether they wait for the consumer or it holds them.
    pub backlog_batches: u64,
    /// How long ago the oldest of those blocks was reported, or an earlier tracker's batch was made.
    pub backlog_age: Option<Duration>,
    /// Times that a batch was delivered again because it had been dropped.
    pub redeliveries: u64,
    /// Failed writes of blocks or of the tracker's state, and damaged state found at the start.
    pub store_errors: u64,
    /// The latest of those. It is not serialized.
    #[serde(skip)]
    pub last_store_error: Option<crate::Error>,
    /// Each input stream, in order.
    pub inputs: Vec<InputStats>,
}

/// What holds a receiver back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[serde(rename_all = "snake_case")]
pub enum WaitReason {
    /// The disk or the quota has no room for its next block.
    DiskSpace,
    /// The backlog is at its limit, until the consumer acknowledges a batch.
    Backlog,
    /// Its maximum rate, or the estimate of the consumer's.
    Rate,
    /// Its earlier blocks are still being stored and reported.
    Store,
}

impl WaitReason {
    /// The more telling reasons come first.
    pub(crate) const ALL: [Self; 4] = [Self::DiskSpace, Self::Backlog, Self::Rate, Self::Store];
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DiskSpace => "disk space",
            Self::Backlog => "room in the backlog",
            Self::Rate => "the rate limit",
            Self::Store => "the store's writes",
        })
    }
}

/// One input stream.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
#[serde(default)]
pub struct InputStats {
    /// Its name.
    pub name: String,
    /// What its receiver is waiting for now, other than input.
    pub waits_for: Option<WaitReason>,
    /// Blocks stored and reported.
    pub blocks: u64,
    /// The records in those blocks.
    pub records: u64,
    /// The size of those blocks.
    pub bytes: u64,
    /// Records that were skipped for being over the limit.
    pub oversized_records: u64,
    /// Records that were not delivered because their connection ended within them.
    pub cut_off_records: u64,
    /// Connections open now.
    pub connections: u64,
    /// Times that a client was not accepted at once, and waited, because too many were open.
    pub refused_connections: u64,
    /// Accepted connections that ended with an error, and failed attempts to accept one.
    pub failed_connections: u64,
    /// Times that the receiver ended and was due to start again.
    pub restarts: u64,
    /// Why it last did.
    pub last_restart_reason: Option<String>,
    /// The records per second allowed now: the lesser of the maximum and the estimate.
    pub rate_limit: Option<f64>,
}
