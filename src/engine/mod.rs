//! The public handle: configuration, routing, start and stop, readers and writers.
//!
//! [`Engine`] owns the threads, and a reference to what the shards share. It keeps no block's
//! state: each call is answered from the shared index or sent to the shard that owns the id. The
//! shards run until `stop`, or until the last handle is dropped.
//!
//! Users call it, and so do `storage` and `stream`.

pub mod blocking;
pub(crate) mod config;
mod ops;
pub(crate) mod runtime;
mod stats;
mod streaming;

use std::any::Any;
use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytes::Bytes;
use tracing::{Instrument, debug_span};

pub use self::config::builder::{Config, IoMode, Pinning, SyncMode};
pub use self::streaming::block_stream::BlockStream;

use self::config::host::Host;
pub use self::ops::compute::Computed;
pub use self::ops::maintenance::Verification;
pub use self::ops::put::PendingPut;
pub use self::ops::shard_task::ShardTask;
use self::runtime::launcher::Threads;
pub use self::streaming::reader::BlockReader;
pub use self::streaming::writer::BlockWriter;
use crate::io::CallerIo;
use crate::memory::UnrollTable;
use crate::offload::on_shard_thread;
use crate::serial::Serial;
use crate::shard::{
    Answer, ColdRead, DirectReads, Extent, Lookup, Mailbox, Reply, Request, Shared, Target, Tier,
    Weight,
};
use crate::single_flight::SingleFlight;
use crate::{Block, BlockId, BlockStatus, Result};

/// A handle to a running block store. Clones are cheap and share the store.
///
/// Operations on one id are linearizable, and dropping any future at any point is safe: the
/// operation happens whole or not at all. Dropping the last handle, reader and writer stops the
/// engine and waits for its threads; [`stop`](Self::stop) does the same and reports errors.
///
/// ```
/// use blockyard::{Config, Engine, StorageLevel};
///
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch().memory(64 << 20)).await?;
/// let handle = engine.clone();
/// let put = async move { handle.put("logs/1", "started", StorageLevel::DiskOnly).await };
/// tokio::spawn(put).await.expect("it does not panic")?;
///
/// assert_eq!(engine.list("logs/").await?.len(), 1);
/// assert_eq!(engine.get_range("logs/1", ..5).await?.unwrap().into_bytes(), "start");
/// assert!(engine.remove("logs/1").await?);
/// engine.stop().await
/// # }
/// ```
#[derive(Clone)]
pub struct Engine(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    threads: Threads,

    fetches: SingleFlight<Arc<dyn Any + Send + Sync>>,
    unroll_table: UnrollTable,
    /// When a prefix was last listed, by the calendar.
    listed_at: AtomicU64,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.shared.close();
        self.threads.join();
    }
}

impl Engine {
    /// Starts the shards, and creates the store or recovers it.
    pub async fn open(config: Config) -> Result<Self> {
        let (plan, lost_dirs) = runtime::probe::plan(config, &Host::inspect()).await?;
        let random = || uuid::Uuid::new_v4().as_u128();
        let mut shared = Shared::new(plan.settings, random(), random());
        shared.retired = plan.retired.clone();
        shared.lost_dirs = lost_dirs;
        let shared = Arc::new(shared);
        let (threads, started) = runtime::launcher::launch(plan, &shared)?;
        // The handle exists from here on, so dropping this future stops the threads.
        let engine = Self::new(shared, threads);
        started.await?;
        Ok(engine)
    }

    /// Finishes the operations under way, syncs a persistent store or deletes a scratch one, and
    /// ends the shards. Later operations on any handle fail with
    /// [`Stopped`](crate::ErrorKind::Stopped). Blocks already read stay valid.
    pub async fn stop(&self) -> Result<()> {
        self.shared().close();
        self.0.threads.finished().await
    }

    /// Reads a whole block. A block in memory is lent without a copy, and one on disk is read and checked
    /// on the calling thread.
    ///
    /// A block above [`Config::max_get_size`] needs a [`reader`](Self::reader).
    pub async fn get(&self, id: impl AsRef<str>) -> Result<Option<Block>> {
        self.read(id.as_ref(), Extent::WHOLE, false).await
    }

    /// Reads part of a block, verifying only the checksums that cover it. A range that reaches
    /// past the end is an error.
    pub async fn get_range(
        &self,
        id: impl AsRef<str>,
        range: impl RangeBounds<u64>,
    ) -> Result<Option<Block>> {
        self.read(id.as_ref(), Extent::of(range), false).await
    }

    /// Reads several blocks at once. The results are in the order of `ids`.
    pub async fn get_many(
        &self,
        ids: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Vec<Result<Option<Block>>> {
        let mut answers = Vec::new();
        for id in ids {
            let id = id.as_ref();
            answers.push(match self.direct().look_up(id) {
                Lookup::Found(block) => Answer::ready(self.narrow(block, id, Extent::WHOLE)),
                Lookup::Absent => {
                    self.shared().cooperate().await;
                    Answer::ready(Ok(None))
                }
                // One wake-up serves the whole batch, and the shards check it side by side.
                Lookup::OnDisk(_) | Lookup::AskShard => self.start_read(id, Extent::WHOLE).await,
            });
        }
        Answer::all(answers).await
    }

    /// The metadata that a block was stored with.
    pub async fn metadata(&self, id: impl AsRef<str>) -> Result<Option<Bytes>> {
        let block = self.get_range(id, 0..0).await?;
        Ok(block.map(|block| Bytes::copy_from_slice(block.metadata())))
    }

    /// A block's size, level and whereabouts. Asking does not count as a use of the block.
    pub async fn status(&self, id: impl AsRef<str>) -> Result<Option<BlockStatus>> {
        if let Some(status) = self.direct().status(id.as_ref()) {
            self.shared().cooperate().await;
            return Ok(status);
        }
        let (mailbox, target) = self.route(id.as_ref())?;
        self.shared().pass_fences().await;
        mailbox.call(Weight::Read, |reply| Request::Status(target, reply)).await
    }

    /// Whether a block exists.
    pub async fn contains(&self, id: impl AsRef<str>) -> Result<bool> {
        Ok(self.size(id).await?.is_some())
    }

    /// A block's size in bytes: an estimate for typed values that are only in memory.
    pub async fn size(&self, id: impl AsRef<str>) -> Result<Option<u64>> {
        Ok(self.status(id).await?.map(|status| status.size))
    }

    /// Removes a block from memory and disk, and says whether it existed.
    pub async fn remove(&self, id: impl AsRef<str>) -> Result<bool> {
        let id = id.as_ref();
        let removal = async { self.start_remove(id, Tier::Both, None).await.await };
        removal.instrument(debug_span!("remove", id)).await
    }

    /// The number of shards.
    pub fn shards(&self) -> usize {
        self.shared().mailboxes().len()
    }

    /// The shard that owns `id`.
    pub fn shard_of(&self, id: impl AsRef<str>) -> usize {
        self.shared().shard_of(id.as_ref())
    }

    pub(crate) fn new(shared: Arc<Shared>, threads: Threads) -> Self {
        let (fetches, unroll_table, listed_at) = Default::default();
        Self(Arc::new(Inner { shared, threads, fetches, unroll_table, listed_at }))
    }

    /// With `blocks`, the caller's thread may wait for the device.
    #[inline]
    async fn read(&self, id: &str, extent: Extent, blocks: bool) -> Result<Option<Block>> {
        let cold = match self.direct().look_up(id) {
            Lookup::Found(block) => return self.narrow(block, id, extent),
            Lookup::Absent => {
                self.shared().cooperate().await;
                return Ok(None);
            }
            Lookup::OnDisk(cold) => Some(cold),
            Lookup::AskShard => None,
        };
        let read = async {
            if let Some(cold) = cold
                && let Some(block) = self.read_cold(id, &cold, extent, blocks).await
            {
                self.shared().cooperate().await;
                return Ok(Some(block));
            }
            self.start_read(id, extent).await.await
        };
        // Boxed, since every hit would otherwise pay for the size of this future.
        Box::pin(read.instrument(debug_span!("get", id))).await
    }

    async fn read_cold(
        &self,
        id: &str,
        cold: &ColdRead,
        extent: Extent,
        blocks: bool,
    ) -> Option<Block> {
        let io = if blocks { CallerIo::Blocking } else { CallerIo::Ring(&self.shared().rings) };
        // A ring's driver waits in the kernel, which would hold a shard up. A shard has its own ring.
        if on_shard_thread() { None } else { self.direct().read(id, cold, extent, io).await }
    }

    #[inline]
    fn narrow(&self, block: Block, id: &str, extent: Extent) -> Result<Option<Block>> {
        match extent.resolve(block.len() as u64, self.shared().settings().max_get_size) {
            Ok(range) => Ok(Some(block.narrowed(range))),
            Err(error) => Err(error.during("get", id)),
        }
    }

    #[inline]
    pub(crate) fn direct(&self) -> DirectReads<'_> {
        DirectReads(self.shared())
    }

    async fn start_read(&self, id: &str, extent: Extent) -> Answer<Option<Block>> {
        self.shared().pass_fences().await;
        let get = |target, reply| Request::Get(target, extent, reply);
        send_routed(self.route(id), Weight::Read, get).await
    }

    /// With `only`, it removes no other version.
    pub(crate) async fn start_remove(
        &self,
        id: &str,
        tier: Tier,
        only: Option<Serial>,
    ) -> Answer<bool> {
        self.shared().pass_fences().await;
        let remove = |target, reply| Request::Remove { target, tier, only, reply };
        send_routed(self.route(id), Weight::Write(0), remove).await
    }

    /// Asks every shard at once, and waits for all of them even if one fails.
    async fn ask_all<T>(&self, request: impl Fn(Reply<T>) -> Request) -> Result<Vec<T>> {
        let mut answers = Vec::new();
        for mailbox in self.shared().mailboxes() {
            answers.push(mailbox.send(Weight::Read, &request).await);
        }
        Answer::all(answers).await.into_iter().collect()
    }

    pub(crate) fn route(&self, id: &str) -> Result<(&Arc<Mailbox>, Target)> {
        Ok(self.shared().route(BlockId::new(id)?))
    }

    /// The broadcasts that are being reassembled.
    pub(crate) fn fetches(&self) -> &SingleFlight<Arc<dyn Any + Send + Sync>> {
        &self.0.fetches
    }

    pub(crate) fn unroll_table(&self) -> &UnrollTable {
        &self.0.unroll_table
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }
}

/// Sends a request to its id's shard. If the id was refused, that error is the answer.
async fn send_routed<T>(
    route: Result<(&Arc<Mailbox>, Target)>,
    weight: Weight,
    request: impl FnOnce(Target, Reply<T>) -> Request,
) -> Answer<T> {
    match route {
        Ok((mailbox, target)) => mailbox.send(weight, |reply| request(target, reply)).await,
        Err(error) => Answer::ready(Err(error)),
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("shards", &self.shards()).finish_non_exhaustive()
    }
}
