//! A block as a stream of `Bytes`.

use std::ops::RangeBounds;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::stream::{FusedStream, Stream};

use crate::shard::Extent;
use crate::{Block, BlockReader, Result};

/// A block, or a range of one, as a [`Stream`] of [`Bytes`] that are lent and not copied. It suits an
/// HTTP body, such as axum's `Body::from_stream`. It ends after an error.
///
/// ```
/// # use blockyard::{Bytes, Config, Engine, StorageLevel};
/// use futures_util::TryStreamExt;
///
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// engine.put("digits", "0123456789", StorageLevel::MemoryAndDisk).await?;
/// let reader = engine.reader("digits").await?.expect("it was just stored");
/// let stream = reader.into_stream(2..5)?;
/// assert_eq!(stream.remaining(), 3);
/// let chunks: Vec<Bytes> = stream.try_collect().await?;
/// assert_eq!(chunks.concat(), b"234");
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a stream does nothing unless it is polled"]
pub struct BlockStream(Option<BlockReader>);

impl BlockReader {
    /// Streams a range of the block, whatever the position; `..` is all of it. A range that reaches
    /// past the end is an error.
    pub fn into_stream(mut self, range: impl RangeBounds<u64>) -> Result<BlockStream> {
        self.confine(Extent::of(range).resolve(self.size(), u64::MAX)?);
        Ok(BlockStream(Some(self)))
    }
}

impl Block {
    /// Streams the pieces, without a copy. This stream never waits and never fails.
    pub fn into_stream(self) -> BlockStream {
        BlockStream(Some(BlockReader::over(self)))
    }
}

impl BlockStream {
    /// The number of bytes still to come.
    pub fn remaining(&self) -> u64 {
        self.0.as_ref().map_or(0, BlockReader::remaining)
    }
}

impl Stream for BlockStream {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(reader) = &mut self.0 else { return Poll::Ready(None) };
        let chunk = ready!(reader.poll_chunk(cx));
        // The block is let go at once, however long the stream itself is kept.
        if chunk.is_err() || reader.remaining() == 0 {
            self.0 = None;
        }
        Poll::Ready(chunk.transpose())
    }
}

impl FusedStream for BlockStream {
    fn is_terminated(&self) -> bool {
        self.0.is_none()
    }
}
