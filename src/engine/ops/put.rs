//! The ways to store a block whose bytes the caller already has.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use tracing::{Instrument, debug_span};

use crate::compression::compress;
use crate::engine::{Engine, send_routed};
use crate::limits::{MAX_BLOCK_BYTES, MAX_METADATA_BYTES};
use crate::memory::Queued;
use crate::offload::on_shard_thread;
use crate::shard::{Answer, DirectPut, Mailbox, Put, Request, Target, Weight, WhenPresent};
use crate::{Compression, Error, PutOptions, Result};

/// Compressing a larger block would keep its caller's thread for too long.
const MAX_CALLER_COMPRESSED_BYTES: usize = 1 << 20;

impl Engine {
    /// Stores a block, atomically replacing any that has this id.
    ///
    /// It waits while the owning shard's queue is full. Once it returns `Ok`, the block is readable
    /// until it is removed or replaced, or evicted if it is memory-only.
    pub async fn put(
        &self,
        id: impl AsRef<str>,
        data: impl Into<Bytes>,
        options: impl Into<PutOptions>,
    ) -> Result<()> {
        self.store(id.as_ref(), data.into(), options.into(), WhenPresent::Replace).await.map(drop)
    }

    /// Stores a block unless one has this id, as Spark's put does. Returns whether it was stored:
    /// of several racing writers, exactly one gets `true`.
    pub async fn put_if_absent(
        &self,
        id: impl AsRef<str>,
        data: impl Into<Bytes>,
        options: impl Into<PutOptions>,
    ) -> Result<bool> {
        self.store(id.as_ref(), data.into(), options.into(), WhenPresent::Keep).await
    }

    /// Stores several blocks at once. Each succeeds or fails alone, and the results are in the
    /// order of `blocks`. If an id is repeated, the last one stays.
    pub async fn put_many(
        &self,
        blocks: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Bytes>)>,
        options: impl Into<PutOptions>,
    ) -> Vec<Result<()>> {
        let options = options.into();
        let mut answers = Vec::new();
        for (id, data) in blocks {
            let put =
                self.start_put(id.as_ref(), data.into(), options.clone(), WhenPresent::Replace);
            answers.push(put.await);
        }
        Answer::all(answers).await.into_iter().map(|stored| stored.map(drop)).collect()
    }

    /// Hands a [`put`](Self::put) to its shard without ever waiting, or fails with
    /// [`Busy`](crate::ErrorKind::Busy) if the shard's queue is full.
    ///
    /// Later operations on this id take effect after it. The put goes ahead whether or not the
    /// [`PendingPut`] is kept, but only awaiting that tells whether it succeeded, and is durable.
    pub fn try_put(
        &self,
        id: impl AsRef<str>,
        data: impl Into<Bytes>,
        options: impl Into<PutOptions>,
    ) -> Result<PendingPut> {
        let (data, options) = (data.into(), options.into());
        let (mailbox, target) = self.route_put(id.as_ref(), data.len() as u64, &options)?;
        let id = target.id.clone();
        let sent = mailbox.try_send(Weight::Write(data.len()), |reply| {
            let put =
                self.shared().queue_put(target, options, WhenPresent::Replace, Queued::Detached);
            Request::Put(put, data, reply)
        });
        sent.map(PendingPut).map_err(|error| error.during("put", &id))
    }

    pub(crate) async fn store(
        &self,
        id: &str,
        data: Bytes,
        options: PutOptions,
        when_present: WhenPresent,
    ) -> Result<bool> {
        let span = debug_span!("put", id, size = data.len(), level = ?options.level);
        async { self.start_put(id, data, options, when_present).await.await }.instrument(span).await
    }

    async fn start_put(
        &self,
        id: &str,
        data: Bytes,
        mut options: PutOptions,
        when_present: WhenPresent,
    ) -> Answer<bool> {
        let (shared, size) = (self.shared(), data.len());
        self.compress_here(&data, &mut options);
        shared.pass_fences().await;
        let route = self.route_put(id, size as u64, &options);
        if let Ok((_, target)) = &route
            && DirectPut::attempt(shared, target, &data, &options, &when_present)
        {
            shared.cooperate().await;
            return Answer::ready(Ok(true));
        }
        let request = |target, reply| {
            Request::Put(self.queue_put(target, options, when_present), data, reply)
        };
        send_routed(route, Weight::Write(size), request).await
    }

    /// Compresses a small block that goes straight to disk. The shard has a pool of threads for the others.
    fn compress_here(&self, data: &[u8], options: &mut PutOptions) {
        let settings = self.shared().settings();
        let Some(codec) = settings.disk.codec(options.compression) else { return };
        let waits_in_memory = settings.starts_in_memory(options.level)
            || (options.needs_admission && options.level.uses_memory());
        let is_small = data.len() <= MAX_CALLER_COMPRESSED_BYTES
            && (data.len() as u64) < settings.disk.pack_below;
        if is_small && !waits_in_memory && !on_shard_thread() {
            match compress(codec, data) {
                Some(compressed) => options.compressed = Some(Arc::new(compressed)),
                None => options.compression = Some(Compression::None),
            }
        }
    }

    /// A put that its caller will wait for.
    pub(crate) fn queue_put(
        &self,
        target: Target,
        options: PutOptions,
        when_present: WhenPresent,
    ) -> Put {
        // Its version may expire or be evicted after the check, and no read may see that before the put.
        let is_conditional = matches!(when_present, WhenPresent::ReplaceVersion(_));
        let kind = if is_conditional { Queued::Detached } else { Queued::Awaited };
        self.shared().queue_put(target, options, when_present, kind)
    }

    pub(crate) fn route_put(
        &self,
        id: &str,
        size: u64,
        options: &PutOptions,
    ) -> Result<(&Arc<Mailbox>, Target)> {
        let (mailbox, target) = self.route(id)?;
        let metadata = options.metadata.len();
        if metadata > MAX_METADATA_BYTES {
            let message =
                format!("{metadata} bytes of metadata; the limit is {MAX_METADATA_BYTES}");
            return Err(Error::invalid_input(message).during("put", &target.id));
        }
        check_size(&target, size)?;
        Ok((mailbox, target))
    }
}

pub(crate) fn check_size(target: &Target, size: u64) -> Result<()> {
    if size <= MAX_BLOCK_BYTES {
        return Ok(());
    }
    let message = format!("{size} bytes; the limit for a block is {MAX_BLOCK_BYTES}");
    Err(Error::invalid_input(message).during("put", &target.id))
}

/// The outcome of a [`try_put`](Engine::try_put), to await or to drop.
///
/// ```
/// # use blockyard::{Config, Engine, ErrorKind, StorageLevel};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// match engine.try_put("sample", "bytes", StorageLevel::MemoryAndDisk) {
///     Ok(pending) => pending.await?,
///     Err(error) if error.kind() == ErrorKind::Busy => println!("skipped under load"),
///     Err(error) => return Err(error),
/// }
/// # Ok(()) }
/// ```
pub struct PendingPut(Answer<bool>);

impl PendingPut {
    /// Blocks the calling thread until the put is done.
    pub fn wait(self) -> Result<()> {
        crate::engine::blocking::wait(self)
    }
}

impl Future for PendingPut {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_unpin(cx).map_ok(drop)
    }
}

impl fmt::Debug for PendingPut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingPut").finish_non_exhaustive()
    }
}
