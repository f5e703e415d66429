//! The batches that wait for the consumer.

use std::collections::BTreeMap;
use std::future::pending;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_lite::future::or;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::stream::BlockInfo;
use crate::stream::runtime::Runtime;

/// The delay before a dropped batch comes again. It doubles with each attempt.
const FIRST_REDELIVERY_DELAY: Duration = Duration::from_millis(100);
const LONGEST_REDELIVERY_DELAY: Duration = Duration::from_secs(30);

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
}

/// One attempt to have a batch processed.
#[derive(Clone)]
pub(in crate::stream) struct Delivery {
    pub allocation: Arc<Allocation>,
    /// From 1.
    pub attempt: u32,
    /// On the monotonic clock.
    due_at: Duration,
}

/// The batches that are ready. The backlog's limits bound their number.
#[derive(Default)]
pub(in crate::stream) struct Outbox {
    waiting: Mutex<Waiting>,
    consumer: AtomicWaker,
    /// Notified when a batch that is not due yet may have become the oldest.
    reordered: Notify,
}

#[derive(Default)]
struct Waiting {
    by_time: BTreeMap<u64, Delivery>,
    is_closed: bool,
    ends_when_empty: bool,
}

impl Outbox {
    pub fn offer(&self, allocation: Allocation) {
        self.insert(Delivery { allocation: allocation.into(), attempt: 1, due_at: Duration::ZERO });
    }

    /// Takes back a batch that was dropped unacknowledged. Later batches wait behind it.
    pub fn offer_again(&self, Delivery { allocation, attempt, .. }: Delivery, now: Duration) {
        let delay = FIRST_REDELIVERY_DELAY.saturating_mul(2u32.saturating_pow(attempt - 1));
        let due_at = now + delay.min(LONGEST_REDELIVERY_DELAY);
        self.insert(Delivery { allocation, attempt: attempt.saturating_add(1), due_at });
        self.reordered.notify_one();
    }

    /// Runs for ever, because the consumer's executor may have no timers.
    pub async fn wake_when_due(&self, runtime: &dyn Runtime) {
        loop {
            let due_at = self.waiting.lock().by_time.values().next().map(|oldest| oldest.due_at);
            let timer = async {
                match due_at.map(|due_at| due_at.saturating_sub(runtime.now())) {
                    None | Some(Duration::ZERO) => {}
                    Some(delay) => runtime.sleep(delay).await,
                }
                self.consumer.wake();
                pending().await
            };
            or(self.reordered.notified(), timer).await;
        }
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

    pub fn poll_take(&self, cx: &Context<'_>, now: Duration) -> Poll<Option<Delivery>> {
        self.consumer.register(cx.waker());
        let mut waiting = self.waiting.lock();
        if waiting.is_closed || (waiting.ends_when_empty && waiting.by_time.is_empty()) {
            return Poll::Ready(None);
        }
        match waiting.by_time.first_entry() {
            Some(oldest) if oldest.get().due_at <= now => {
                self.reordered.notify_one();
                Poll::Ready(Some(oldest.remove()))
            }
            _ => Poll::Pending,
        }
    }

    fn insert(&self, delivery: Delivery) {
        self.waiting.lock().by_time.insert(delivery.allocation.time_ms, delivery);
        self.consumer.wake();
    }
}
