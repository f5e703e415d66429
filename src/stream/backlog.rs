//! What has been received and not yet acknowledged, and the limits on it.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::signal::{Signal, until};
use super::{BlockInfo, StreamStats};

/// Stands for the batch that reported blocks wait for, which is later than any other.
const NEXT_BATCH: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Backlog {
    bytes: AtomicU64,
    max_bytes: AtomicU64,
    /// Only those that are reported.
    blocks: AtomicU64,
    max_blocks: AtomicU64,
    /// By batch time, the wall clock at the batch's first report.
    begun: Mutex<BTreeMap<u64, Duration>>,
    lifted: Signal,
    shrunk: Notify,
}

impl Backlog {
    pub fn set_limits(&self, bytes: u64, blocks: u64) {
        self.max_bytes.store(bytes, SeqCst);
        self.max_blocks.store(blocks, SeqCst);
    }

    pub fn max_bytes(&self) -> u64 {
        self.max_bytes.load(SeqCst)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(SeqCst)
    }

    /// Whether an acknowledgement is still to come, which will free some space.
    pub fn has_reported_blocks(&self) -> bool {
        self.blocks.load(SeqCst) > 0
    }

    pub fn is_full(&self) -> bool {
        let has_too_many = self.blocks.load(SeqCst) >= self.max_blocks.load(SeqCst);
        (self.bytes() >= self.max_bytes() || has_too_many) && !self.lifted.is_raised()
    }

    /// Waits until it is below its limits. A push of any size then fits, so none can wait for ever.
    pub async fn room(&self) {
        until(&self.shrunk, || (!self.is_full()).then_some(())).await;
    }

    pub fn add(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, SeqCst);
    }

    pub fn note_report(&self, blocks: &[BlockInfo], wall: Duration) {
        if !blocks.is_empty() {
            self.blocks.fetch_add(blocks.len() as u64, SeqCst);
            self.begun.lock().entry(NEXT_BATCH).or_insert(wall);
        }
    }

    pub fn note_batch(&self, time_ms: u64) {
        let mut begun = self.begun.lock();
        if let Some(wall) = begun.remove(&NEXT_BATCH) {
            begun.insert(time_ms, wall);
        }
    }

    pub fn release(&self, time_ms: u64, blocks: &[BlockInfo]) {
        self.begun.lock().remove(&time_ms);
        self.blocks.fetch_sub(blocks.len() as u64, SeqCst);
        self.bytes.fetch_sub(blocks.iter().map(BlockInfo::weight).sum(), SeqCst);
        self.shrunk.notify_waiters();
    }

    /// Lets receivers hand over what they hold, when acknowledgements may never come.
    pub fn lift_limits(&self) {
        self.lifted.raise();
        self.shrunk.notify_waiters();
    }

    /// The part of the statistics that is about the backlog.
    pub fn stats(&self, wall: Duration) -> StreamStats {
        let begun = self.begun.lock();
        StreamStats {
            backlog_bytes: self.bytes(),
            max_backlog_bytes: self.max_bytes(),
            backlog_blocks: self.blocks.load(SeqCst),
            backlog_batches: (begun.len() - usize::from(begun.contains_key(&NEXT_BATCH))) as u64,
            backlog_age: begun.first_key_value().map(|(_, &oldest)| wall.saturating_sub(oldest)),
            ..StreamStats::default()
        }
    }
}
