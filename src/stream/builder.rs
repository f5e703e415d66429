//! Choosing the receivers and the settings, and starting them.

use std::fmt::{self, Debug};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::context::Context;
use super::names::Names;
use super::runtime::{Runtime, ShardRuntime};
use super::settings::Settings;
use super::store::Store;
use super::supervisor::SupervisorTask;
use super::{Batches, PidRateEstimator, Receiver, ReceiverTracker, tracker};
use crate::engine::blocking::wait;
use crate::{Engine, Error, ErrorKind, Result};

type Supervise = Box<dyn FnOnce(SupervisorTask) -> LocalBoxFuture<'static, ()> + Send>;

/// The receivers and settings of a [`ReceiverTracker`]. All are checked at the start.
#[must_use]
pub struct Builder {
    settings: Settings,
    names: Names,
    receivers: Vec<Supervise>,
}

impl ReceiverTracker {
    /// The default settings, with no receivers yet. Started like that, it delivers what earlier
    /// streams left in the store, and ends.
    pub fn builder() -> Builder {
        Builder::new()
    }
}

impl Builder {
    pub(super) fn new() -> Self {
        let settings = Settings {
            batch_interval: Duration::from_secs(1),
            block_interval: Duration::from_millis(200),
            restart_delay: Duration::from_secs(1),
            max_block_bytes: 1 << 20,
            max_record_bytes: None,
            max_backlog_bytes: None,
            max_batch_bytes: None,
            max_rate: None,
            estimator: None,
            discarded_states: Vec::new(),
        };
        Self { settings, names: Names::default(), receivers: Vec::new() }
    }

    /// Adds an input stream. Streams are numbered from 0 in the order that they are added.
    ///
    /// The store keeps the stream's metadata and positions under `name`, so receivers can come, go
    /// and change places between starts. A name is up to 128 ASCII letters, digits, `-`, `_` or `.`.
    pub fn named_receiver(self, name: impl AsRef<str>, receiver: impl Receiver) -> Self {
        self.add(Some(name.as_ref()), receiver)
    }

    /// Adds an input stream that is called by its place among those without a name: `0`, `1` and so
    /// on. If they keep state they must keep their order, and a start with fewer of them is refused.
    pub fn receiver(self, receiver: impl Receiver) -> Self {
        self.add(None, receiver)
    }

    fn add(mut self, name: Option<&str>, receiver: impl Receiver) -> Self {
        self.names.push(name);
        self.receivers.push(Box::new(|task| task.supervise(receiver).boxed_local()));
        self
    }

    /// How often reported blocks become a batch, from 1 ms to a day. The default is 1 s.
    pub fn batch_interval(mut self, interval: Duration) -> Self {
        self.settings.batch_interval = interval;
        self
    }

    /// How often a generator cuts a block, from 1 ms to a day. The default is 200 ms.
    pub fn block_interval(mut self, interval: Duration) -> Self {
        self.settings.block_interval = interval;
        self
    }

    /// How long a receiver rests before it starts again, from 1 ms to a day. The default is 1 s.
    pub fn restart_delay(mut self, delay: Duration) -> Self {
        self.settings.restart_delay = delay;
        self
    }

    /// The size at which a block is cut early. Only a single record or push makes a larger one.
    /// The default is 1 MiB, and it is at most an eighth of a disk quota.
    pub fn max_block_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_block_bytes = bytes;
        self
    }

    /// The longest record that the built-in receivers accept. The default is 16 MiB, or less if a
    /// disk quota leaves no room for that.
    ///
    /// A longer one is skipped, and the others go on arriving. [`Batch::skipped_records`] counts it,
    /// and the batches end with a [`TooLarge`](ErrorKind::TooLarge) error.
    ///
    /// [`Batch::skipped_records`]: super::Batch::skipped_records
    pub fn max_record_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_record_bytes = Some(bytes);
        self
    }

    /// Receivers wait while this many bytes have been received and not acknowledged. What does not
    /// fit in the memory budget goes to disk.
    ///
    /// The default is three quarters of the disk quota or of the free space at the start, whichever
    /// is less. A scratch store adds half of its memory budget.
    pub fn max_backlog_bytes(mut self, bytes: u64) -> Self {
        self.settings.max_backlog_bytes = Some(bytes);
        self
    }

    /// A batch is made early rather than grow beyond this size. Only a single block makes a larger
    /// one. The default is 64 MiB, or a quarter of the backlog's limit if that is less.
    pub fn max_batch_bytes(mut self, bytes: u64) -> Self {
        self.settings.max_batch_bytes = Some(bytes);
        self
    }

    /// The most records per second for each input stream, until
    /// [`set_max_rate`](ReceiverTracker::set_max_rate) changes it. The default is no limit.
    pub fn max_rate(mut self, records_per_second: NonZeroU64) -> Self {
        self.settings.max_rate = Some(records_per_second);
        self
    }

    /// Limits each input stream to the rate that a copy of `estimator` derives from the time
    /// between the delivery of each batch and its acknowledgement.
    pub fn backpressure(mut self, estimator: PidRateEstimator) -> Self {
        self.settings.estimator = Some(estimator);
        self
    }

    /// Gives up a piece of the tracker's stored state, such as `stream/head`, if it cannot be read.
    /// Otherwise the start fails, with an error that has this name.
    ///
    /// Every stream block in the store is then delivered, so records can come twice or out of order.
    pub fn discard_state(mut self, name: impl Into<String>) -> Self {
        self.settings.discarded_states.push(name.into());
        self
    }

    /// Recovers what earlier streams left in the store, and starts the receivers on the shards.
    ///
    /// An engine runs one tracker at a time: a second fails with [`InUse`](ErrorKind::InUse).
    pub async fn start(self, engine: &Engine) -> Result<(ReceiverTracker, Batches)> {
        let runtime = Arc::new(ShardRuntime::new(engine.clone()));
        self.start_on(Arc::new(engine.clone()), runtime).await
    }

    /// [`start`](Self::start) for plain threads.
    pub fn blocking_start(self, engine: &Engine) -> Result<(ReceiverTracker, Batches)> {
        wait(self.start(engine))
    }

    pub(crate) async fn start_on(
        self,
        store: Arc<dyn Store>,
        runtime: Arc<dyn Runtime>,
    ) -> Result<(ReceiverTracker, Batches)> {
        self.settings.check()?;
        self.names.check()?;
        let context = Arc::new(Context::new(self.settings, store, runtime.clone(), &self.names));
        let (asked, message) = (context.clone(), "the engine's streams are already running");
        let claim = context.store.claim(Box::new(move || asked.stats()));
        let claim = claim.ok_or_else(|| Error::new(ErrorKind::InUse, message))?;
        let (reporter, batches) = tracker::start(&context, &self.names, claim).await?;
        for (stream, supervise) in self.receivers.into_iter().enumerate() {
            let task = SupervisorTask::new(&context, stream as u32, reporter.clone());
            runtime.spawn(stream % runtime.cores(), Box::new(move || supervise(task))).await?;
        }
        Ok((ReceiverTracker::new(context), batches))
    }
}

impl Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("settings", &self.settings)
            .field("receivers", &self.names.all)
            .finish()
    }
}
