//! Writing a block whose length is not known in advance.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io, mem};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::io::AsyncWrite;
use tracing::{Instrument, debug_span};

use crate::engine::Engine;
use crate::engine::ops::put::check_size;
use crate::memory::Charge;
use crate::shard::{Answer, Handle, Mailbox, Request, Target, Weight, WhenPresent};
use crate::{Error, PutOptions, Result, StorageLevel};

/// What one request carries, once the block is known to be too large to pack.
const CHUNK_BYTES: usize = 1 << 20;
/// A writer may always buffer this much. It sends multiples of it, which are whole checksum chunks,
/// so that the shard need keep no part of one.
const UNIT_BYTES: usize = 64 << 10;

/// Writes a block of any size. Nothing is visible until it is committed, and dropping it leaves
/// nothing behind.
///
/// It holds up to [`Config::pack_below`](crate::Config::pack_below) bytes, and 2 MiB once the block
/// has outgrown that. All writers together hold a quarter of the memory budget, or 16 MiB if that is
/// more. Past that, each writes out every 64 KiB.
///
/// It implements tokio's [`AsyncWrite`], on any executor. Neither `flush` nor `shutdown` commits, so
/// an adapter that shuts it down when its source ends early cannot store half a block. Lend an
/// encoder `&mut writer`, and commit once that has finished.
///
/// ```
/// # use blockyard::{Config, Engine, StorageLevel};
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let mut writer = engine.writer("upload", StorageLevel::DiskOnly)?;
/// writer.write_all(b"from a slice, ").await?;
/// tokio::io::copy(&mut "or from any AsyncRead".as_bytes(), &mut writer).await?;
/// assert!(!engine.contains("upload").await?);
/// writer.commit().await?;
/// assert_eq!(engine.size("upload").await?, Some(35));
/// # Ok(()) }
/// ```
#[must_use = "a writer stores nothing until it is committed"]
pub struct BlockWriter {
    engine: Engine,
    mailbox: Arc<Mailbox>,
    target: Target,
    options: PutOptions,
    size: u64,
    buffer: Buffer,
    /// The shard's handle for this block. It exists once the block has outgrown the buffer.
    upload: Option<Arc<Handle>>,
    /// A full buffer on its way to the shard. It lives here, so that a dropped call loses nothing.
    sending: Option<Sending>,
    /// The chunk that the shard is storing while the caller fills the next.
    in_flight: Option<Answer<()>>,
    /// Why the bytes so far may have a gap. A block with a gap must never be committed.
    broken: Option<Error>,
    mid_write: bool,
    bypasses_memory: bool,
}

/// Bytes that count against the bound on writers' buffers until the shard has stored them.
struct Buffer {
    bytes: Vec<u8>,
    charge: Charge,
}

impl Buffer {
    fn new(engine: &Engine) -> Self {
        Self { bytes: Vec::new(), charge: Charge::empty(&engine.shared().writer_buffers) }
    }

    /// Takes what it can of `data`, with room for at least `expected` bytes and at most `limit`. It
    /// gives how much it took, and whether it is now full.
    fn fill(&mut self, data: &[u8], expected: usize, mut limit: usize) -> (usize, bool) {
        let Self { bytes, charge } = self;
        let wanted = (bytes.len() + data.len()).next_power_of_two().max(expected).min(limit);
        if wanted > UNIT_BYTES && charge.top_up(wanted as u64) > 0 {
            limit = (charge.bytes() as usize / UNIT_BYTES).max(1) * UNIT_BYTES;
        }
        let count = data.len().min(limit - bytes.len());
        bytes.reserve_exact(wanted.min(limit) - bytes.len());
        bytes.extend_from_slice(&data[..count]);
        (count, bytes.len() == limit)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

type Sending = Pin<Box<dyn Future<Output = Result<(Arc<Handle>, Answer<()>)>> + Send + Sync>>;

impl Engine {
    /// Starts a block to be written piece by piece.
    pub fn writer(
        &self,
        id: impl AsRef<str>,
        options: impl Into<PutOptions>,
    ) -> Result<BlockWriter> {
        let options = options.into();
        let (mailbox, target) = self.route_put(id.as_ref(), 0, &options)?;
        Ok(BlockWriter {
            engine: self.clone(),
            mailbox: mailbox.clone(),
            target,
            options,
            size: 0,
            buffer: Buffer::new(self),
            upload: None,
            sending: None,
            in_flight: None,
            broken: None,
            mid_write: false,
            bypasses_memory: false,
        })
    }
}

impl BlockWriter {
    /// The number of bytes written so far.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Appends all of `data`. If this fails or is dropped unfinished, so does every later call.
    ///
    /// It takes the place of `AsyncWriteExt::write_all`, whose caller could not tell how much a
    /// dropped call had written. Its error converts into an [`io::Error`].
    pub async fn write_all(&mut self, data: &[u8]) -> Result<()> {
        self.check_whole()?;
        self.mid_write = true;
        let outcome = self.append(data).await;
        self.mid_write = false;
        outcome
    }

    /// Stores the block, atomically replacing any that has its id.
    pub async fn commit(self) -> Result<()> {
        self.finish(WhenPresent::Replace).await.map(drop)
    }

    /// Stores the block unless one has its id, and returns whether it was stored.
    pub async fn commit_if_absent(self) -> Result<bool> {
        self.finish(WhenPresent::Keep).await
    }

    /// For metadata that describes what has been written. It must be within the limit.
    pub(crate) fn set_metadata(&mut self, metadata: Bytes) {
        self.options.metadata = metadata;
    }

    /// For the shape of the values that have been written. It must be within the limit.
    pub(crate) fn set_shape(&mut self, shape: Bytes) {
        self.options.shape = shape;
    }

    /// For a block that memory has no room for: if it outgrows the buffer, it goes straight to a file.
    pub(crate) fn bypass_memory(&mut self, bypasses: bool) {
        self.bypasses_memory = bypasses;
    }

    /// Makes every later call fail with `error`, because the block would have a gap.
    pub(crate) fn abandon(&mut self, error: Error) -> Error {
        self.broken.insert(error.during("put", &self.target.id)).clone()
    }

    fn check_whole(&self) -> Result<()> {
        if self.mid_write {
            let message = "an earlier write was dropped unfinished, so the block is incomplete";
            return Err(Error::invalid_input(message).during("put", &self.target.id));
        }
        self.broken.clone().map_or(Ok(()), Err)
    }

    async fn append(&mut self, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            data = &data[poll_fn(|cx| self.poll_append(data, cx)).await?..];
        }
        poll_fn(|cx| self.poll_sent(cx)).await
    }

    /// Takes as much of `data` as the buffer has room for, or nothing if it must wait.
    fn poll_append(&mut self, data: &[u8], cx: &mut Context<'_>) -> Poll<Result<usize>> {
        ready!(self.poll_sent(cx))?;
        self.note(check_size(&self.target, self.size + data.len() as u64))?;
        let (expected, limit) = match self.upload {
            None => (0, CHUNK_BYTES.max(self.engine.shared().settings().disk.pack_below as usize)),
            Some(_) => (CHUNK_BYTES, CHUNK_BYTES),
        };
        let (count, is_full) = self.buffer.fill(data, expected, limit.next_multiple_of(UNIT_BYTES));
        self.size += count as u64;
        if is_full {
            let chunk = self.take_buffer();
            self.start_send(chunk);
            // The bytes are taken either way, so what is left of this is for the next call.
            let _ = self.poll_sent(cx)?;
            if count == 0 {
                return self.poll_append(data, cx);
            }
        }
        Poll::Ready(Ok(count))
    }

    fn take_buffer(&mut self) -> Bytes {
        Bytes::from_owner(mem::replace(&mut self.buffer, Buffer::new(&self.engine)))
    }

    fn start_send(&mut self, data: Bytes) {
        let (mailbox, target) = (self.mailbox.clone(), self.target.clone());
        let level = if self.bypasses_memory { StorageLevel::DiskOnly } else { self.options.level };
        let compression = self.options.compression;
        let (upload, previous) = (self.upload.clone(), self.in_flight.take());
        self.sending = Some(Box::pin(async move {
            let begin = |reply| Request::BeginUpload(target, level, compression, reply);
            let upload = match upload {
                Some(upload) => upload,
                None => mailbox.call(Weight::Write(0), begin).await?,
            };
            if let Some(previous) = previous {
                previous.await?;
            }
            let (handle, weight) = (upload.clone(), Weight::Write(data.len()));
            Ok((upload, mailbox.send(weight, |reply| Request::Append(handle, data, reply)).await))
        }));
    }

    /// Ready once the shard has been given every full chunk.
    fn poll_sent(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(sending) = &mut self.sending {
            let sent = ready!(sending.poll_unpin(cx));
            self.sending = None;
            let (upload, answer) = self.note(sent)?;
            (self.upload, self.in_flight) = (Some(upload), Some(answer));
        }
        Poll::Ready(Ok(()))
    }

    /// Ready once the shard has stored every full chunk.
    pub(crate) fn poll_settled(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.check_whole()?;
        ready!(self.poll_sent(cx))?;
        if let Some(answer) = &mut self.in_flight {
            let stored = ready!(answer.poll_unpin(cx));
            self.in_flight = None;
            self.note(stored)?;
        }
        Poll::Ready(Ok(()))
    }

    /// Keeps a failure for every later call.
    fn note<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| self.broken = Some(error.clone()))
    }

    async fn finish(mut self, when_present: WhenPresent) -> Result<bool> {
        self.check_whole()?;
        poll_fn(|cx| self.poll_sent(cx)).await?;
        let data = self.take_buffer();
        let Some(handle) = self.upload.clone() else {
            let id = self.target.id.as_str();
            return self.engine.store(id, data, self.options, when_present).await;
        };
        self.start_send(data);
        poll_fn(|cx| self.poll_settled(cx)).await?;
        let span = debug_span!("commit", id = ?self.target.id, size = self.size);
        let put = self.engine.queue_put(self.target, self.options, when_present);
        let commit = |reply| Request::CommitUpload(handle, put, reply);
        self.mailbox.call(Weight::Write(0), commit).instrument(span).await
    }
}

impl AsyncWrite for BlockWriter {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.check_whole()?;
        self.poll_append(data, cx).map_err(Into::into)
    }

    /// Reports an earlier write's failure. Only a commit makes the bytes visible or durable.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_settled(cx).map_err(Into::into)
    }

    /// The same as a flush: it does not commit.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

impl fmt::Debug for BlockWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockWriter")
            .field("id", &self.target.id)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
