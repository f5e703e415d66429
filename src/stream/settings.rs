//! The streams' settings, and their limits.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{MAX_PUSH_BYTES, PidRateEstimator};
use crate::Result;
use crate::limits::within;

const INTERVALS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(86_400);

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub batch_interval: Duration,
    pub block_interval: Duration,
    pub restart_delay: Duration,
    pub max_block_bytes: usize,
    pub max_record_bytes: Option<usize>,
    pub max_backlog_bytes: Option<u64>,
    pub max_batch_bytes: Option<u64>,
    pub max_rate: Option<NonZeroU64>,
    pub estimator: Option<PidRateEstimator>,
    pub discarded_states: Vec<String>,
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        within("batch_interval", self.batch_interval, INTERVALS)?;
        within("block_interval", self.block_interval, INTERVALS)?;
        within("restart_delay", self.restart_delay, INTERVALS)?;
        within("max_block_bytes", self.max_block_bytes, 1..=MAX_PUSH_BYTES)?;
        within("max_record_bytes", self.max_record_bytes.unwrap_or(1), 1..=MAX_PUSH_BYTES)?;
        within("max_backlog_bytes", self.max_backlog_bytes.unwrap_or(1), 1..=u64::MAX)?;
        within("max_batch_bytes", self.max_batch_bytes.unwrap_or(1), 1..=u64::MAX)?;
        self.estimator.as_ref().map_or(Ok(()), PidRateEstimator::check)
    }
}
