//! What a shard reports about itself.

use super::settings::ShardInfo;
use crate::stats::{Finding, Latency, ShardStats};

pub(crate) struct Report {
    pub stats: ShardStats,
    pub info: ShardInfo,
    pub findings: Vec<Finding>,
    /// For each directory, the latency of reads and of syncs.
    pub dir_latency: Vec<[Latency; 2]>,
}
