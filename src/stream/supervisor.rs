//! Running one receiver: taking its records, and starting it again when it ends.

use std::collections::BTreeMap;
use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, future};

use bytes::Bytes;
use futures_lite::future::{or, zip};
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::mpsc;

use super::context::{Context, Unfinished, is_worth_a_warning};
use super::framing::encode;
use super::position::checked_changes;
use super::pusher::Pusher;
use super::signal::Signal;
use super::tracker::Reporter;
use super::{BlockGenerator, BlockGeneratorListener, Exit, Framing, InputStats, Receiver};
use crate::{BoxError, Error, ErrorKind, Result};

/// Takes a [`Receiver`]'s records. Clones are cheap, work on any thread and executor, and are good
/// until the call of [`receive`](Receiver::receive) that they came from ends.
///
/// Pushes keep their order. Each waits while the rate limit, the backlog or the store holds it back,
/// and happens whole or not at all if its future is dropped.
#[derive(Clone)]
pub struct ReceiverSupervisor {
    pub(super) context: Arc<Context>,
    pub(super) generator: BlockGenerator,
    stream: u32,
    /// `None` ends the run.
    pushers: mpsc::UnboundedSender<Option<Pusher>>,
}

impl ReceiverSupervisor {
    /// The number of this input stream.
    pub fn stream(&self) -> u32 {
        self.stream
    }

    /// Adds a record to the block that is being filled. See [`BlockGenerator::add`].
    pub async fn push(&self, record: impl AsRef<[u8]>) -> Result<()> {
        self.generator.add(record).await
    }

    /// Adds records to the block that is being filled. See [`BlockGenerator::add_all`].
    pub async fn push_all(
        &self,
        records: impl IntoIterator<Item: AsRef<[u8]>>,
        metadata: Option<Bytes>,
    ) -> Result<()> {
        self.generator.add_all(records, metadata).await
    }

    /// Makes a block of a buffer or an iterator of records, and returns once it is stored and
    /// reported. On a persistent store it then survives a crash, so the source can be acknowledged.
    ///
    /// With no records it does nothing, and the metadata is not kept.
    pub async fn push_block(
        &self,
        records: impl IntoIterator<Item: AsRef<[u8]>>,
        metadata: Option<Bytes>,
    ) -> Result<()> {
        let (bytes, records) = encode(records)?;
        self.generator.add_block(bytes.into(), records, Framing::LengthPrefixed, metadata).await
    }

    /// [`push_block`](Self::push_block) for records that are already framed.
    pub async fn push_bytes(
        &self,
        bytes: impl Into<Bytes>,
        framing: Framing,
        metadata: Option<Bytes>,
    ) -> Result<()> {
        let bytes = bytes.into();
        let records = framing.count(&bytes)?;
        self.generator.add_block(bytes, records, framing, metadata).await
    }

    /// Makes a block of records that are already framed, and changes the stream's
    /// [positions](Self::positions) in the same durable step as the block's report. A value of
    /// `None` removes a position. With no bytes it changes only the positions.
    ///
    /// It returns once the block is queued, so the next can be read meanwhile. A crash loses only
    /// the latest pushes, each together with its changes.
    ///
    /// A key has at most 512 bytes, and a value 16 KiB.
    pub async fn push_with_positions(
        &self,
        bytes: impl Into<Bytes>,
        framing: Framing,
        metadata: Option<Bytes>,
        changes: impl IntoIterator<Item = (String, Option<Bytes>)>,
    ) -> Result<()> {
        let changes = checked_changes(&self.context.input(self.stream).name, changes)?;
        self.generator.add_with_positions(bytes.into(), framing, metadata, changes).await
    }

    /// Where to resume each part of a source that has many, such as files or partitions, as of the
    /// last reported push. A persistent store keeps a position until it is removed.
    pub fn positions(&self) -> BTreeMap<String, Bytes> {
        self.context.input(self.stream).positions.lock().clone()
    }

    /// Waits as a push does for the backlog and the rate limit, and gives the number of records that
    /// the rate allows now. A larger push is taken too, and the next then waits longer.
    pub async fn allowance(&self) -> Result<u64> {
        self.generator.0.admit().await
    }

    /// The [size of a block](super::Builder::max_block_bytes), for a receiver that makes its own.
    pub fn max_block_bytes(&self) -> usize {
        self.context.settings.max_block_bytes
    }

    /// The [longest record](super::Builder::max_record_bytes) that a receiver should push.
    pub fn max_record_bytes(&self) -> usize {
        self.context.max_record_bytes
    }

    /// Tells the consumer that a record from `source` was left out for being longer than that.
    pub fn skip_record(&self, source: impl fmt::Display) {
        let limit = self.max_record_bytes();
        let what = format!("skipped a record from {source}: it is longer than {limit} bytes");
        self.note(|stats| &mut stats.oversized_records, format_args!("{what}"));
        self.context.skipped.fetch_add(1, Relaxed);
        self.context.lose(Error::new(ErrorKind::TooLarge, what));
    }

    /// The metadata of this stream's last reported block that had any, such as the offset to resume
    /// from. A persistent store keeps it across restarts, also once that block is acknowledged.
    pub fn last_metadata(&self) -> Option<Bytes> {
        self.context.input(self.stream).last_metadata.lock().clone()
    }

    /// A further generator for this stream, to be [started](BlockGenerator::start). It is stopped
    /// when the receiver ends. `()` is the listener that does nothing.
    pub fn create_block_generator(&self, listener: impl BlockGeneratorListener) -> BlockGenerator {
        let generator = BlockGenerator::new(self.context.clone(), self.stream, Box::new(listener));
        // A pusher that comes too late is dropped, which stops its generator.
        let _ = self.pushers.send(Some(Pusher::new(generator.clone())));
        generator
    }

    /// Resolves once the streams have been asked to stop. Pushes work until the receiver returns.
    pub async fn stopping(&self) {
        self.context.stopping.wait().await;
    }

    pub(super) fn count<T>(&self, change: impl FnOnce(&mut InputStats) -> T) -> T {
        change(&mut self.context.input(self.stream).stats.lock())
    }

    /// Counts a fault of the source's, and warns of it.
    pub(super) fn note(&self, counter: fn(&mut InputStats) -> &mut u64, what: fmt::Arguments<'_>) {
        let count = self.count(|stats| {
            *counter(stats) += 1;
            *counter(stats)
        });
        if is_worth_a_warning(count) {
            tracing::warn!(stream = self.stream, count, "{what}");
        }
    }
}

impl fmt::Debug for ReceiverSupervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiverSupervisor").field("stream", &self.stream).finish_non_exhaustive()
    }
}

/// The task that supervises one input stream.
pub(super) struct SupervisorTask {
    // Dropped before the reporter, so the tracker knows of a failure before it sees the end.
    unfinished: Unfinished,
    context: Arc<Context>,
    stream: u32,
    reporter: Reporter,
}

impl SupervisorTask {
    pub fn new(context: &Arc<Context>, stream: u32, reporter: Reporter) -> Self {
        Self { unfinished: Unfinished::new(context), context: context.clone(), stream, reporter }
    }

    pub async fn supervise(mut self, receiver: impl Receiver) {
        let refill = self.context.input(self.stream).limiter.refill(&*self.context.runtime);
        or(self.run_and_restart(receiver), refill).await;
        self.unfinished.finish();
    }

    async fn run_and_restart(&self, mut receiver: impl Receiver) {
        let context = &self.context;
        // It runs once even if the stop came first: a listener's peers may have sent records already.
        loop {
            let (supervisor, exit) = self.run(&mut receiver).await;
            let reason = match exit {
                Ok(Exit::Finished) => return,
                Ok(Exit::Failed(cause)) => {
                    let message = format!("input stream {} failed: {cause}", self.stream);
                    return context.fail(Error::new(ErrorKind::ReceiverFailed, message));
                }
                _ if context.stopping.is_raised() => return,
                Ok(Exit::Restart) => "the input ended".to_owned(),
                Err(cause) => cause.to_string(),
            };
            let delay = context.settings.restart_delay;
            supervisor.count(|stats| stats.last_restart_reason = Some(reason.clone()));
            supervisor.note(|it| &mut it.restarts, format_args!("{reason}; retrying in {delay:?}"));
            or(context.stopping.wait(), context.runtime.sleep(delay)).await;
            if context.stopping.is_raised() {
                return;
            }
        }
    }

    /// Runs the receiver once, and then until all that it has pushed is reported.
    async fn run(
        &self,
        receiver: &mut impl Receiver,
    ) -> (ReceiverSupervisor, Result<Exit, BoxError>) {
        let (context, stream) = (self.context.clone(), self.stream);
        let generator = BlockGenerator::new(context.clone(), stream, Box::new(()));
        let own = Pusher::new(generator.clone());
        let (pushers, mut created) = mpsc::unbounded_channel();
        let supervisor = ReceiverSupervisor { context, generator, stream, pushers };

        let ended = Signal::default();
        let receive = async {
            let exit = self.receive(receiver, &supervisor).await;
            ended.raise();
            let _ = supervisor.pushers.send(None);
            exit
        };
        let push = stream::once(future::ready(own))
            .chain(stream::poll_fn(|cx| created.poll_recv(cx).map(Option::flatten)))
            .for_each_concurrent(None, |pusher| pusher.run(&self.reporter, &ended));
        let (exit, ()) = zip(receive, push).await;
        (supervisor, exit)
    }

    async fn receive<R: Receiver>(
        &self,
        receiver: &mut R,
        supervisor: &ReceiverSupervisor,
    ) -> Result<Exit, BoxError> {
        supervisor.generator.start()?;
        let cancel = async {
            if R::STOPS_ITSELF {
                pending().await
            } else {
                supervisor.stopping().await
            }
            Ok(Exit::Finished)
        };
        let run = async { or(cancel, receiver.receive(supervisor)).await };
        AssertUnwindSafe(run).catch_unwind().await.unwrap_or_else(|_| {
            let message = format!("the receiver of input stream {} panicked", self.stream);
            self.context.fail(Error::new(ErrorKind::Panicked, message));
            Ok(Exit::Finished)
        })
    }
}
