//! What the streams report about themselves. Counters start at zero when they start.

/// A snapshot, from [`ReceiverTracker::stats`](super::ReceiverTracker::stats).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamStats {
    /// Bytes received and not yet acknowledged, with about 512 for each block.
    pub backlog_bytes: u64,
    /// Failed writes of blocks or of the tracker's state, and damaged state found at the start.
    pub store_errors: u64,
    /// The latest of those.
    pub last_store_error: Option<crate::Error>,
    /// Each input stream, in order.
    pub inputs: Vec<InputStats>,
}

/// One input stream.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InputStats {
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
