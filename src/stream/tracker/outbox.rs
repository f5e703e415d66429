//! The batches that wait for the consumer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use crate::stream::BlockInfo;

/// The blocks of one batch.
pub(in crate::stream) struct Allocation {
    pub time_ms: u64,
    pub reports: Range<u64>,
    pub blocks: Vec<BlockInfo>,
    /// When it was ready, on the monotonic clock.
    pub made_at: Duration,
    /// Records over the limit since the batch before it.
    pub skipped: u64,
}

impl Allocation {
    pub fn new(
        time_ms: u64,
        reports: Range<u64>,
        mut blocks: Vec<BlockInfo>,
        made_at: Duration,
    ) -> Self {
        blocks.sort_by_key(|block| (block.stream, block.number));
        Self { time_ms, reports, blocks, made_at, skipped: 0 }
    }

    pub fn blocks_of(&self, stream: u32) -> &[BlockInfo] {
        let from = &self.blocks[self.blocks.partition_point(|block| block.stream < stream)..];
        &from[..from.partition_point(|block| block.stream == stream)]
    }

    pub fn weight(&self) -> u64 {
        self.blocks.iter().map(BlockInfo::weight).sum()
    }
}

/// The batches that are ready. The backlog's cap bounds their number.
#[derive(Default)]
pub(in crate::stream) struct Outbox {
    waiting: Mutex<Waiting>,
    consumer: AtomicWaker,
}

#[derive(Default)]
struct Waiting {
    by_time: BTreeMap<u64, Arc<Allocation>>,
    is_closed: bool,
    ends_when_empty: bool,
}

impl Outbox {
    /// Adds a new batch, or one that came back unacknowledged.
    pub fn offer(&self, allocation: Arc<Allocation>) {
        self.waiting.lock().by_time.insert(allocation.time_ms, allocation);
        self.consumer.wake();
    }

    /// The tracker has ended, so no batch could be acknowledged any more.
    pub fn close(&self) {
        self.waiting.lock().is_closed = true;
        self.consumer.wake();
    }

    /// Whether to end once no batch waits, though the consumer still holds some.
    pub fn end_when_empty(&self, ends: bool) {
        self.waiting.lock().ends_when_empty = ends;
        self.consumer.wake();
    }

    pub fn poll_take(&self, cx: &Context<'_>) -> Poll<Option<Arc<Allocation>>> {
        self.consumer.register(cx.waker());
        let mut waiting = self.waiting.lock();
        if waiting.is_closed || (waiting.ends_when_empty && waiting.by_time.is_empty()) {
            return Poll::Ready(None);
        }
        waiting.by_time.pop_first().map_or(Poll::Pending, |(_, oldest)| Poll::Ready(Some(oldest)))
    }
}
