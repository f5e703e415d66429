//! The tracker: it takes reports of blocks, makes batches of them, and frees those on request.
//!
//! Its `task` owns the stored state, and changes it only through the `journal`. A block is durable
//! before its report, a report before its batch, and a batch before it is delivered.
//!
//! Pushers report to it, and the consumer acknowledges through [`Batch`](super::Batch).

#[cfg(any(test, fuzzing))]
pub(super) mod fuzz;
mod journal;
mod outbox;
mod recovery;
mod state;
mod stored;
mod task;

use std::fmt;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub(super) use self::outbox::{Delivery, Outbox};
pub(super) use self::state::label_of;
use self::stored::Stored;
pub(super) use self::task::{Ack, Reporter, start};
use super::StreamStats;
use super::backlog::Backlog;
use super::context::Context;
use crate::{Engine, Error, Result};

/// A handle to an engine's running streams. Clones are cheap, and dropping them stops nothing.
///
/// ```
/// # use blockyard::{Config, Engine};
/// use std::time::Duration;
/// use blockyard::stream::{ReceiverTracker, TcpListenerReceiver};
///
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let listener = TcpListenerReceiver::bind("127.0.0.1:0")?;
/// let (tracker, mut batches) = ReceiverTracker::builder()
///     .receiver(listener)
///     .batch_interval(Duration::from_millis(500))
///     .start(&engine)
///     .await?;
///
/// tracker.stop();
/// while let Some(batch) = batches.recv().await? {
///     batch.ack().await?;
/// }
/// tracker.finished().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct ReceiverTracker(Arc<Context>);

impl ReceiverTracker {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self(context)
    }

    /// Begins a graceful stop, and returns at once. The receivers end, and all that they have
    /// received is still delivered: go on taking batches until there are no more.
    pub fn stop(&self) {
        self.0.stop();
    }

    /// Waits until the streams have ended and another tracker can start. That needs every batch to
    /// be acknowledged, or else the [`Batches`](super::Batches) and every batch to be dropped.
    ///
    /// It gives the error that the batches end with. From then on only the caller's own handles
    /// keep the engine open.
    pub async fn finished(&self) -> Result<()> {
        self.0.finished.wait().await;
        self.0.outcome()
    }

    /// Changes the most records per second of one input stream. `None` is no limit.
    pub fn set_max_rate(&self, stream: u32, records_per_second: Option<NonZeroU64>) -> Result<()> {
        let inputs = &self.0.inputs;
        let input = inputs.get(stream as usize).ok_or_else(|| {
            let count = inputs.len();
            Error::invalid_input(format!("there is no input stream {stream}; there are {count}"))
        })?;
        input.limiter.set_max_rate(records_per_second);
        Ok(())
    }

    /// The backlog, and each input stream's counters.
    pub fn stats(&self) -> StreamStats {
        self.0.stats()
    }

    /// The backlog that earlier streams left in a store where no tracker runs. It changes nothing,
    /// so the engine may be read-only. Only the fields about the backlog's contents are set.
    pub async fn stored_backlog(engine: &Engine) -> Result<StreamStats> {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (backlog, mut stored) = (Backlog::default(), Stored::load(engine, &[]).await?);
        stored.take_pending(Duration::ZERO).count_in(&backlog, wall);
        Ok(backlog.stats(wall))
    }
}

impl fmt::Debug for ReceiverTracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiverTracker").field("streams", &self.0.inputs.len()).finish()
    }
}
