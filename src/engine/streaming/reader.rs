//! Reading a block piece by piece.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, SeekFrom};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncSeek, ReadBuf};
use tracing::{Instrument, debug_span};

use crate::engine::Engine;
use crate::shard::{Extent, Handle, Lookup, Mailbox, Opened, Request, Weight};
use crate::{Block, Error, Result};

/// The size of one read. Reads end on multiples of it, so no checksummed chunk is read twice.
const WINDOW_BYTES: u64 = 1 << 20;

/// Reads one version of a block, of any size. Later puts and removes do not affect it.
///
/// It implements tokio's [`AsyncRead`], [`AsyncBufRead`] and [`AsyncSeek`], on any executor. A read
/// that fails or is dropped unfinished consumes nothing. It holds a block that is in memory or packed
/// whole, and 2 MiB of a larger one.
///
/// ```
/// # use blockyard::{Config, Engine, StorageLevel};
/// use std::io::SeekFrom;
/// use tokio::io::{AsyncReadExt, AsyncSeekExt};
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// engine.put("digits", "0123456789", StorageLevel::DiskOnly).await?;
/// let mut reader = engine.reader("digits").await?.expect("it was just stored");
/// reader.seek(SeekFrom::End(-3)).await?;
/// let mut tail = String::new();
/// reader.read_to_string(&mut tail).await?;
/// assert_eq!(tail, "789");
/// # Ok(()) }
/// ```
pub struct BlockReader {
    size: u64,
    position: u64,
    /// The part of the block that is of interest. Nothing outside it is fetched.
    bounds: Range<u64>,
    /// The bytes last fetched, and where in the block they start.
    window: (u64, Block),
    /// The window from the position on. Empty if the position is outside it.
    rest: Block,
    file: Option<RemoteFile>,
}

/// A block in a file of its own, held open by its shard.
struct RemoteFile {
    mailbox: Arc<Mailbox>,
    handle: Arc<Handle>,
    /// The windows asked for, by their start: the one that a read waits for, and the next.
    wanted: Option<(u64, Fetch)>,
    ahead: Option<(u64, Fetch)>,
    _keeps_running: Engine,
}

type Fetch = Pin<Box<dyn Future<Output = Result<Block>> + Send + Sync>>;

impl Engine {
    /// Opens a block for streaming and seeking.
    pub async fn reader(&self, id: impl AsRef<str>) -> Result<Option<BlockReader>> {
        let whole = match self.direct().look_up(id.as_ref()) {
            Lookup::Found(block) => Some(block),
            Lookup::Absent => {
                self.shared().cooperate().await;
                return Ok(None);
            }
            Lookup::OnDisk(cold) if cold.block.is_packed() => {
                self.read_cold(id.as_ref(), &cold, Extent::WHOLE, false).await
            }
            Lookup::OnDisk(_) | Lookup::AskShard => None,
        };
        let opened = match whole {
            Some(block) => Some(Opened::Whole(block)),
            None => {
                self.shared().pass_fences().await;
                let (mailbox, target) = self.route(id.as_ref())?;
                let span = debug_span!("reader", id = ?target.id);
                let open = |reply| Request::Open(target, reply);
                mailbox.call(Weight::Read, open).instrument(span).await?
            }
        };
        Ok(opened.map(|opened| match opened {
            Opened::Whole(block) => BlockReader::over(block),
            Opened::File { size, head, handle } => {
                let mailbox = self.shared().mailboxes()[self.shard_of(&id)].clone();
                let _keeps_running = self.clone();
                let file =
                    RemoteFile { mailbox, handle, wanted: None, ahead: None, _keeps_running };
                BlockReader { size, bounds: 0..size, file: Some(file), ..BlockReader::over(head) }
            }
        }))
    }
}

impl BlockReader {
    /// The size of the block.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The metadata that the block was stored with.
    pub fn metadata(&self) -> &[u8] {
        self.window.1.metadata()
    }

    pub(crate) fn shape(&self) -> &[u8] {
        self.window.1.shape()
    }

    /// The offset of the next byte to read.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Moves to another offset. As with a file, reading past the end gives nothing.
    pub fn set_position(&mut self, position: u64) {
        let (start, window) = &self.window;
        let skipped = position.checked_sub(*start).unwrap_or(u64::MAX).min(window.len() as u64);
        self.rest = window.clone();
        self.rest.advance(skipped as usize);
        self.position = position;
    }

    /// The next bytes, without a copy, or `None` at the end.
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        poll_fn(|cx| self.poll_chunk(cx)).await
    }

    pub(crate) fn over(block: Block) -> Self {
        let (size, rest) = (block.len() as u64, block.clone());
        Self { size, position: 0, bounds: 0..size, window: (0, block), rest, file: None }
    }

    /// Moves to the start of `range`, which lies within the block, and reads nothing beyond it.
    pub(crate) fn confine(&mut self, range: Range<u64>) {
        self.set_position(range.start);
        self.bounds = range;
    }

    pub(crate) fn remaining(&self) -> u64 {
        self.bounds.end.saturating_sub(self.position)
    }

    pub(crate) fn move_by(&mut self, to: SeekFrom) -> Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
            SeekFrom::End(delta) => self.size.checked_add_signed(delta),
        };
        let outside = || Error::invalid_input(format!("cannot seek to {to:?}: no such offset"));
        self.set_position(position.ok_or_else(outside)?);
        Ok(self.position)
    }

    pub(crate) fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>>> {
        ready!(self.poll_fill(cx))?;
        let count = self.buffered().len();
        self.position += count as u64;
        Poll::Ready(Ok((count > 0).then(|| self.rest.copy_to_bytes(count))))
    }

    /// Once this has succeeded, there are buffered bytes unless the position is at the end.
    pub(crate) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.rest.is_empty()
            && self.remaining() > 0
            && let Some(file) = &mut self.file
        {
            let start = (self.position - self.position % WINDOW_BYTES).max(self.bounds.start);
            let held_until = self.window.0 + self.window.1.len() as u64;
            let sequential = start == held_until || start == self.bounds.start;
            self.window =
                (start, ready!(file.poll_window(start..self.bounds.end, sequential, cx))?);
            self.set_position(self.position);
        }
        Poll::Ready(Ok(()))
    }

    /// The next bytes that have been fetched, as far as they are contiguous.
    pub(crate) fn buffered(&self) -> &[u8] {
        let piece = self.rest.chunk();
        &piece[..piece.len().min(self.remaining() as usize)]
    }

    pub(crate) fn skip_buffered(&mut self, count: usize) {
        let count = count.min(self.buffered().len());
        self.rest.advance(count);
        self.position += count as u64;
    }

    pub(crate) fn copy_buffered(&mut self, buffer: &mut ReadBuf<'_>) {
        while let count @ 1.. = self.buffered().len().min(buffer.remaining()) {
            buffer.put_slice(&self.buffered()[..count]);
            self.skip_buffered(count);
        }
    }
}

impl RemoteFile {
    /// The first window of `rest`. A sequential reader also asks for the second.
    fn poll_window(
        &mut self,
        rest: Range<u64>,
        sequential: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Block>> {
        let is_it = |(start, _): &(u64, Fetch)| *start == rest.start;
        let mut wanted = self.wanted.take().filter(is_it).unwrap_or_else(|| {
            let wanted = self.ahead.take().filter(is_it);
            let wanted = wanted.unwrap_or_else(|| self.request(rest.clone(), cx));
            let next = first_window(rest.clone()).end..rest.end;
            self.ahead = (sequential && !next.is_empty()).then(|| self.request(next, cx));
            wanted
        });
        let window = wanted.1.poll_unpin(cx);
        self.wanted = window.is_pending().then_some(wanted);
        window
    }

    /// Asks for the first window of `rest`, which the shard reads whether or not it is awaited.
    fn request(&self, rest: Range<u64>, cx: &mut Context<'_>) -> (u64, Fetch) {
        let (start, range, handle) = (rest.start, first_window(rest), self.handle.clone());
        let mailbox = self.mailbox.clone();
        let mut fetch: Fetch = Box::pin(async move {
            mailbox.call(Weight::Read, |reply| Request::ReadOpened(handle, range, reply)).await
        });
        if let Poll::Ready(window) = fetch.poll_unpin(cx) {
            fetch = Box::pin(std::future::ready(window));
        }
        (start, fetch)
    }
}

fn first_window(range: Range<u64>) -> Range<u64> {
    range.start..range.end.min((range.start + 1).next_multiple_of(WINDOW_BYTES))
}

impl AsyncRead for BlockReader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_fill(cx))?;
        self.copy_buffered(buffer);
        Poll::Ready(Ok(()))
    }
}

impl AsyncBufRead for BlockReader {
    fn poll_fill_buf(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        ready!(self.poll_fill(cx))?;
        Poll::Ready(Ok(self.get_mut().buffered()))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.skip_buffered(count);
    }
}

impl AsyncSeek for BlockReader {
    fn start_seek(mut self: Pin<&mut Self>, to: SeekFrom) -> io::Result<()> {
        Ok(self.move_by(to).map(drop)?)
    }

    fn poll_complete(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<u64>> {
        Poll::Ready(Ok(self.position))
    }
}

impl fmt::Debug for BlockReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockReader")
            .field("size", &self.size)
            .field("position", &self.position)
            .finish_non_exhaustive()
    }
}
