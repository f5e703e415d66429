//! Gathering records into blocks, which then queue for the pusher.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem};

use bytes::{Bytes, BytesMut};
use futures_lite::future::or;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::block::block_id;
use super::context::{Context, is_worth_a_warning};
use super::framing::{PREFIX_BYTES, Run, check_push_size, encode, prefix_of};
use super::input::Input;
use super::position::PositionChanges;
use super::runtime::until_next_tick;
use super::signal::until;
use super::{BlockInfo, Framing, WaitReason};
use crate::limits::MAX_METADATA_BYTES;
use crate::{BlockId, Error, ErrorKind, Result};

/// Blocks that may wait for the pusher before adding does.
const QUEUE_BLOCKS: usize = 2;

/// A new block's buffer starts with at most this capacity.
pub(super) const FIRST_CAPACITY: usize = 1 << 20;

/// Gathers records, cuts a block at each block interval or at the size cap, and stores and reports
/// its blocks in the order that it cut them. Clones are cheap and work on any thread and executor.
///
/// ```
/// # use blockyard::{BoxError, Config, Engine};
/// use blockyard::stream::{Exit, Receiver, ReceiverSupervisor, ReceiverTracker};
///
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// struct Sensor;
///
/// impl Receiver for Sensor {
///     async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
///         let generator = supervisor.create_block_generator(());
///         generator.start()?;
///         generator.add("21.5").await?;
///         generator.stop().await?;
///         Ok(Exit::Finished)
///     }
/// }
///
/// let (_tracker, mut batches) = ReceiverTracker::builder().receiver(Sensor).start(&engine).await?;
/// assert_eq!(batches.recv().await?.expect("it added a record").records(), 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct BlockGenerator(pub(super) Arc<Generator>);

/// The life of a [`BlockGenerator`], in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GeneratorState {
    /// Created, and not yet started.
    #[default]
    Initialized,
    /// Taking records. In every other state adding is an error.
    Active,
    /// Storing its last blocks.
    Stopping,
    /// Every block is stored and reported, or a push has failed.
    Stopped,
}

/// Told of what a [`BlockGenerator`] does. Its methods must not block.
///
/// `on_add` and `on_generate` run under the generator's lock, so the records added between two
/// calls of `on_generate` are exactly the later block's. Those two must not call the generator.
#[allow(unused_variables)]
pub trait BlockGeneratorListener: Send + Sync + 'static {
    /// Records were added.
    fn on_add(&self, records: u64, metadata: Option<&Bytes>) {}

    /// A block was cut.
    fn on_generate(&self, id: &BlockId) {}

    /// A block was stored and reported.
    fn on_push(&self, block: &BlockInfo) {}

    /// An attempt to store or report a block failed. It is tried again, or the streams stop.
    fn on_error(&self, error: &Error) {}
}

impl BlockGeneratorListener for () {}

pub(super) struct Generator {
    pub context: Arc<Context>,
    pub listener: Box<dyn BlockGeneratorListener>,
    stream: u32,
    inner: Mutex<Inner>,
    /// Notified when the state or the queue changes, and when a block gets its first record.
    changed: Notify,
}

#[derive(Default)]
struct Inner {
    state: GeneratorState,
    failure: Option<Error>,
    buffer: BytesMut,
    contents: Contents,
    queue: VecDeque<CutBlock>,
    /// The buffers of stored blocks. Reusing one avoids the page faults of a new one.
    spares: Vec<BytesMut>,
    /// Whether a block has reached the size cap in this interval, so that spares are in demand.
    is_busy: bool,
}

#[derive(Default)]
struct Contents {
    framing: Framing,
    records: u64,
    metadata: Option<Bytes>,
}

/// One without records is not stored. It keeps its positions in their place among the blocks.
pub(super) struct CutBlock {
    pub info: BlockInfo,
    pub data: Bytes,
    pub origin: Origin,
}

/// What comes with a block, beside its records.
#[derive(Default)]
pub(super) struct Origin {
    /// Whether a caller made its buffer, which is then not used again.
    pub is_callers: bool,
    pub positions: PositionChanges,
    /// For a caller's ready block: told once it is reported.
    pub reported: Option<oneshot::Sender<()>>,
}

impl BlockGenerator {
    pub(super) fn new(
        context: Arc<Context>,
        stream: u32,
        listener: Box<dyn BlockGeneratorListener>,
    ) -> Self {
        let (inner, changed) = Default::default();
        Self(Arc::new(Generator { context, listener, stream, inner, changed }))
    }

    /// Where it is in its life.
    pub fn state(&self) -> GeneratorState {
        self.0.inner.lock().state
    }

    /// Makes it active. A generator starts only once.
    pub fn start(&self) -> Result<()> {
        let mut inner = self.0.inner.lock();
        if inner.state != GeneratorState::Initialized {
            let message = format!("cannot start a block generator that is {:?}", inner.state);
            return Err(Error::invalid_input(message));
        }
        inner.state = GeneratorState::Active;
        Ok(())
    }

    /// Takes no more records, and waits until those that it has are stored and reported.
    pub async fn stop(&self) -> Result<()> {
        self.0.begin_stop();
        self.0
            .when(|inner| {
                let outcome = || inner.failure.clone().map_or(Ok(()), Err);
                (inner.state == GeneratorState::Stopped).then(outcome)
            })
            .await
    }

    /// Adds a record of any bytes. It returns before the record is stored.
    pub async fn add(&self, record: impl AsRef<[u8]>) -> Result<()> {
        let record = record.as_ref();
        check_push_size(PREFIX_BYTES + record.len())?;
        let contents = Contents { framing: Framing::LengthPrefixed, records: 1, metadata: None };
        self.0.admit().await?;
        self.0.append(&[&prefix_of(record), record], contents).await
    }

    /// Adds records that all go into one block. `metadata`, of at most [`MAX_METADATA_BYTES`],
    /// replaces that block's.
    ///
    /// With no records it does nothing, and the metadata is not kept.
    pub async fn add_all(
        &self,
        records: impl IntoIterator<Item: AsRef<[u8]>>,
        metadata: Option<Bytes>,
    ) -> Result<()> {
        let (bytes, records) = encode(records)?;
        let contents = Contents::checked(Framing::LengthPrefixed, records, metadata)?;
        if records == 0 {
            return self.0.inner.lock().check_active();
        }
        self.0.admit().await?;
        self.0.append(&[&bytes], contents).await
    }

    /// Adds a connection's records, in as many steps as the rate and the size cap need. Records
    /// that fill most of a block, and lie in `source`, become one without a copy.
    pub(super) async fn add_run(&self, mut run: Run<'_>, source: &Bytes) -> Result<()> {
        let (generator, cap) = (&self.0, self.0.context.settings.max_block_bytes);
        while run.records > 0 {
            let Run { bytes, records, framing } = run.take(generator.admit().await?, cap);
            let contents = Contents { framing, records, metadata: None };
            if bytes.as_ptr() == source.as_ptr() && bytes.len() > cap.max(FIRST_CAPACITY) / 2 {
                generator.add_whole(source.slice_ref(bytes), contents, Origin::default()).await?;
            } else {
                generator.append(&[bytes], contents).await?;
            }
        }
        Ok(())
    }

    /// An empty buffer to read into, for [`add_run`](Self::add_run).
    pub(super) fn spare_buffer(&self) -> BytesMut {
        let mut buffer = self.0.inner.lock().spares.pop().unwrap_or_default();
        buffer.reserve(FIRST_CAPACITY);
        buffer
    }

    /// Queues a ready block behind the records added so far, and waits until it is reported.
    pub(super) async fn add_block(
        &self,
        data: Bytes,
        records: u64,
        framing: Framing,
        metadata: Option<Bytes>,
    ) -> Result<()> {
        check_push_size(data.len())?;
        let (generator, contents) = (&self.0, Contents::checked(framing, records, metadata)?);
        if records == 0 {
            return generator.inner.lock().check_active();
        }
        generator.admit().await?;
        let (reported, answer) = oneshot::channel();
        let origin = Origin { is_callers: true, reported: Some(reported), ..Origin::default() };
        generator.add_whole(data, contents, origin).await?;
        answer.await.map_err(|_| generator.context.why_stopped())
    }

    /// Queues a ready block, which may be empty, and the positions that it leads to.
    pub(super) async fn add_with_positions(
        &self,
        data: Bytes,
        framing: Framing,
        metadata: Option<Bytes>,
        positions: PositionChanges,
    ) -> Result<()> {
        check_push_size(data.len())?;
        let contents = Contents::checked(framing, framing.count(&data)?, metadata)?;
        match contents.records {
            0 if positions.is_empty() => return self.0.inner.lock().check_active(),
            0 => {}
            _ => drop(self.0.admit().await?),
        }
        self.0
            .add_whole(data, contents, Origin { is_callers: true, positions, reported: None })
            .await
    }
}

impl Generator {
    /// Cuts a block at each multiple of the interval, for ever. It sets no timer while it is empty.
    pub async fn cut_at_intervals(&self) {
        let Context { runtime, settings, .. } = &*self.context;
        loop {
            self.when(|inner| (inner.contents.records > 0).then_some(())).await;
            runtime.sleep(until_next_tick(runtime.now(), settings.block_interval)).await;
            let cut = |inner: &mut Inner| {
                self.cut(inner);
                if !mem::take(&mut inner.is_busy) {
                    inner.spares.clear();
                }
            };
            self.when(|inner| (inner.queue.len() < QUEUE_BLOCKS).then(|| cut(inner))).await;
        }
    }

    /// The next block to store, or `None` once there will be no more.
    pub async fn next_block(&self) -> Option<CutBlock> {
        let block = self.when(|inner| match inner.queue.pop_front() {
            None if !inner.has_stopped_adding() => None,
            block => Some(block),
        });
        block.await.inspect(|_| self.changed.notify_waiters())
    }

    pub fn recycle(&self, data: Bytes) {
        let mut inner = self.inner.lock();
        if data.len() <= self.context.settings.max_block_bytes
            && let Ok(mut buffer) = data.try_into_mut()
        {
            buffer.clear();
            inner.spares.push(buffer);
        }
    }

    pub fn begin_stop(&self) {
        let mut inner = self.inner.lock();
        if !inner.has_stopped_adding() {
            inner.state = GeneratorState::Stopping;
            self.cut(&mut inner);
            self.changed.notify_waiters();
        }
    }

    /// The pusher has ended. Records that are still here are lost, and `stop` says why.
    pub fn close(&self, failure: Option<Error>) {
        let mut inner = self.inner.lock();
        let failure = inner.failure.take().or(failure);
        *inner = Inner { state: GeneratorState::Stopped, failure, ..Inner::default() };
        self.changed.notify_waiters();
    }

    /// Waits for the backlog and the rate, and returns how many records the rate allows.
    pub async fn admit(&self) -> Result<u64> {
        let (input, backlog) = (self.input(), &self.context.backlog);
        let admitted = async {
            if backlog.is_full() {
                self.warn_of_stall();
                input.wait(WaitReason::Backlog, backlog.room()).await;
            }
            Ok(input.wait(WaitReason::Rate, input.limiter.allowance()).await)
        };
        or(admitted, self.when(|inner| inner.check_active().err().map(Err))).await
    }

    pub fn input(&self) -> &Input {
        self.context.input(self.stream)
    }

    fn warn_of_stall(&self) {
        let count = self.context.stalls.fetch_add(1, Relaxed) + 1;
        if is_worth_a_warning(count) {
            let size = bytesize::ByteSize(self.context.backlog.bytes());
            tracing::warn!(
                stream = self.stream,
                count,
                "the backlog is full at {size}; input waits until a batch is acknowledged"
            );
        }
    }

    async fn append(&self, parts: &[&[u8]], mut added: Contents) -> Result<()> {
        let (len, cap) =
            (parts.iter().map(|it| it.len()).sum(), self.context.settings.max_block_bytes);
        let append = |inner: &mut Inner| {
            inner.is_busy |= inner.buffer.len() + len >= cap;
            if inner.contents.framing != added.framing || inner.buffer.len() + len > cap {
                self.cut(inner);
            }
            if inner.contents.records == 0 {
                let fresh = || BytesMut::with_capacity(cap.min(FIRST_CAPACITY));
                inner.buffer = inner.spares.pop().unwrap_or_else(fresh);
                self.changed.notify_waiters();
            }
            self.account(len, &added);
            parts.iter().for_each(|part| inner.buffer.extend_from_slice(part));
            added.records += inner.contents.records;
            added.metadata = added.metadata.or(inner.contents.metadata.take());
            inner.contents = added;
            if inner.buffer.len() >= cap {
                self.cut(inner);
            }
        };
        self.with_room(append).await
    }

    /// Queues a block behind the records added so far.
    async fn add_whole(&self, data: Bytes, contents: Contents, origin: Origin) -> Result<()> {
        let queue = |inner: &mut Inner| {
            inner.is_busy |= !origin.is_callers;
            self.cut(inner);
            if contents.records > 0 {
                self.account(data.len(), &contents);
            }
            self.enqueue(inner, data, contents, origin);
        };
        self.with_room(queue).await
    }

    /// Makes a change once the queue has room, unless the generator is not active.
    async fn with_room(&self, change: impl FnOnce(&mut Inner)) -> Result<()> {
        let mut change = Some(change);
        let changed = self.when(|inner| match inner.check_active() {
            Ok(()) if inner.queue.len() >= QUEUE_BLOCKS => None,
            Ok(()) => change.take().map(|change| change(inner)).map(Ok),
            inactive => Some(inactive),
        });
        self.input().wait(WaitReason::Store, changed).await
    }

    fn account(&self, len: usize, added: &Contents) {
        self.listener.on_add(added.records, added.metadata.as_ref());
        self.context.backlog.add(len as u64);
        self.input().limiter.spend(added.records);
    }

    fn cut(&self, inner: &mut Inner) {
        if inner.contents.records == 0 {
            return;
        }
        let (data, contents) = (mem::take(&mut inner.buffer), mem::take(&mut inner.contents));
        self.enqueue(inner, data.freeze(), contents, Origin::default());
    }

    fn enqueue(
        &self,
        inner: &mut Inner,
        data: Bytes,
        Contents { framing, records, metadata }: Contents,
        origin: Origin,
    ) {
        let (stream, number) = (self.stream, self.context.next_block.fetch_add(1, Relaxed));
        let (id, size) = (block_id(stream, number), data.len() as u64);
        let stream_name = self.input().name.clone();
        let info = BlockInfo { id, stream, stream_name, number, framing, records, size, metadata };
        if records > 0 {
            self.context.backlog.add(info.weight() - size);
            self.listener.on_generate(&info.id);
        }
        inner.queue.push_back(CutBlock { info, data, origin });
        self.changed.notify_waiters();
    }

    async fn when<T>(&self, mut check: impl FnMut(&mut Inner) -> Option<T>) -> T {
        until(&self.changed, || check(&mut self.inner.lock())).await
    }
}

impl Inner {
    fn has_stopped_adding(&self) -> bool {
        matches!(self.state, GeneratorState::Stopping | GeneratorState::Stopped)
    }

    fn check_active(&self) -> Result<()> {
        match (self.state, &self.failure) {
            (GeneratorState::Active, _) => Ok(()),
            (GeneratorState::Initialized, _) => {
                Err(Error::invalid_input("the block generator has not been started"))
            }
            (_, Some(failure)) => Err(failure.clone()),
            (_, None) => Err(Error::new(ErrorKind::Stopped, "the block generator has stopped")),
        }
    }
}

impl Contents {
    fn checked(framing: Framing, records: u64, metadata: Option<Bytes>) -> Result<Self> {
        match metadata.as_ref().map_or(0, Bytes::len) {
            0..=MAX_METADATA_BYTES => Ok(Self { framing, records, metadata }),
            len => Err(Error::invalid_input(format!(
                "{len} bytes of metadata; the limit is {MAX_METADATA_BYTES}"
            ))),
        }
    }
}

impl fmt::Debug for BlockGenerator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockGenerator").field("stream", &self.0.stream).finish_non_exhaustive()
    }
}
