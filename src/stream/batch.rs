//! The consumer's end: micro-batches, their records, and their acknowledgement.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{self, Poll};
use std::time::{Duration, SystemTime};

use futures_util::{Stream, TryStreamExt};
use tokio::sync::{mpsc, oneshot};

use super::context::Context;
use super::tracker::{Ack, Delivery, Outbox};
use super::{BlockInfo, Records};
use crate::Result;
use crate::engine::blocking::wait;

/// The micro-batches, oldest first, as a [`Stream`]. An interval without records makes no batch.
///
/// It ends once the receivers have and every batch is acknowledged. If the streams fail, its last
/// item is the error, even while earlier batches are held. If they skipped a record, its last item
/// is an error too. Dropping it stops the receivers, and leaves what is unacknowledged in the store
/// for the next tracker.
pub struct Batches {
    link: Link,
    has_ended: bool,
}

/// [`Batches`] as an iterator for plain threads.
#[derive(Debug)]
pub struct BlockingBatches(Batches);

/// The blocks that were reported in one batch interval, up to a
/// [size limit](super::Builder::max_batch_bytes).
///
/// Dropping it without [acknowledging](Self::ack) it has it delivered again, with the same time and
/// contents. That is after 100 ms, which doubles with each [attempt](Self::attempt) up to 30 s, and
/// later batches wait behind it.
///
/// ```
/// # use blockyard::{Config, Engine};
/// use blockyard::stream::{ReaderReceiver, ReceiverTracker};
///
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let input = ReaderReceiver::new(&b"one line\n"[..]);
/// let (_tracker, mut batches) = ReceiverTracker::builder().receiver(input).start(&engine).await?;
/// let batch = batches.recv().await?.expect("there was a record");
/// let records = batch.read(&batch.blocks()[0]).await?;
/// assert!(records.iter().eq([b"one line"]));
/// batch.ack().await?;
/// # Ok(()) }
/// ```
#[must_use = "a batch that is not acknowledged is delivered again"]
pub struct Batch {
    link: Link,
    delivery: Delivery,
    delivered_at: Duration,
    is_acknowledged: bool,
}

#[derive(Clone)]
struct Link {
    context: Arc<Context>,
    outbox: Arc<Outbox>,
    acks: mpsc::UnboundedSender<Ack>,
}

impl Batches {
    pub(super) fn new(
        context: Arc<Context>,
        outbox: Arc<Outbox>,
        acks: mpsc::UnboundedSender<Ack>,
    ) -> Self {
        Self { link: Link { context, outbox, acks }, has_ended: false }
    }

    /// The next batch, or `None` at the end. Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Result<Option<Batch>> {
        self.try_next().await
    }

    /// An iterator that blocks its thread.
    pub fn blocking(self) -> BlockingBatches {
        BlockingBatches(self)
    }
}

impl Stream for Batches {
    type Item = Result<Batch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let delivered_at = self.link.context.runtime.now();
        self.link.outbox.poll_take(cx, delivered_at).map(|delivery| {
            let link = self.link.clone();
            let Some(delivery) = delivery else {
                self.has_ended = true;
                return link.context.outcome().err().map(Err);
            };
            link.context.redeliveries.fetch_add((delivery.attempt > 1).into(), Relaxed);
            Some(Ok(Batch { link, delivery, delivered_at, is_acknowledged: false }))
        })
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        self.link.context.abandon();
    }
}

impl Iterator for BlockingBatches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        wait(self.0.recv()).transpose()
    }
}

impl Batch {
    /// The end of its interval, or when it was made if that was earlier, in whole milliseconds. It
    /// identifies the batch: each has a later time than the one before, also across restarts and when
    /// the clock steps back.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.delivery.allocation.time_ms)
    }

    /// How many times this tracker has delivered it, from 1. A consumer that keeps failing can give
    /// up by this, and acknowledge the batch.
    pub fn attempt(&self) -> u32 {
        self.delivery.attempt
    }

    /// Its blocks, by input stream and then in the order that they were cut.
    pub fn blocks(&self) -> &[BlockInfo] {
        &self.delivery.allocation.blocks
    }

    /// Its blocks from one input stream.
    pub fn blocks_of(&self, stream: u32) -> &[BlockInfo] {
        self.delivery.allocation.blocks_of(stream)
    }

    /// The number of records in all its blocks.
    pub fn records(&self) -> u64 {
        self.blocks().iter().map(BlockInfo::records).sum()
    }

    /// The number of records that were skipped since the batch before it, for being over
    /// [the limit](super::Builder::max_record_bytes). It is 0 for a batch of an earlier tracker's.
    pub fn skipped_records(&self) -> u64 {
        self.delivery.allocation.skipped
    }

    /// The size of all its blocks.
    pub fn size(&self) -> u64 {
        self.blocks().iter().map(BlockInfo::size).sum()
    }

    /// The records of one of its blocks, without a copy if that is in memory.
    ///
    /// A failed read is tried twice more. A damaged or missing block is then a
    /// [`Corrupt`](crate::ErrorKind::Corrupt) error. The other blocks can still be read. Dropping
    /// the batch keeps that one for another try, and acknowledging the batch destroys it.
    pub async fn read(&self, block: &BlockInfo) -> Result<Records> {
        Ok(Records::new(self.link.context.read(block).await?, block.framing))
    }

    /// Frees its blocks. Once this returns `Ok` the batch never comes back, even after a crash.
    ///
    /// An error stops the streams, and the batch may come back at the next start.
    pub async fn ack(mut self) -> Result<()> {
        let Link { context, acks, .. } = &self.link;
        let (done, outcome) = oneshot::channel();
        let (allocation, delivered_at) = (self.delivery.allocation.clone(), self.delivered_at);
        self.is_acknowledged = true;
        let _ = acks.send(Ack { allocation, delivered_at, done_at: context.runtime.now(), done });
        outcome.await.unwrap_or_else(|_| Err(context.why_stopped()))
    }

    /// [`read`](Self::read) for plain threads.
    pub fn blocking_read(&self, block: &BlockInfo) -> Result<Records> {
        wait(self.read(block))
    }

    /// [`ack`](Self::ack) for plain threads.
    pub fn blocking_ack(self) -> Result<()> {
        wait(self.ack())
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if !self.is_acknowledged {
            self.link.outbox.offer_again(self.delivery.clone(), self.link.context.runtime.now());
        }
    }
}

impl fmt::Debug for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").finish_non_exhaustive()
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("time", &self.time()).field("blocks", &self.blocks()).finish()
    }
}
