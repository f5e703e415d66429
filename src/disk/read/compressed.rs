//! Reading a range of a compressed block, from the checked bytes of its payload.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;

use super::body::{Body, Loaded, chunks_of};
use crate::compression::{CHUNK_BYTES, Encoding};
use crate::disk::format::body::CHUNK;
use crate::io::Buffers;
use crate::offload::off_shard;
use crate::{Error, Result};

/// A payload up to this long is read whole, which is quicker than reading its table first.
const SHORT_PAYLOAD_BYTES: u64 = 128 << 10;

/// A long range is decoded in parts of this many chunks, while the next part is read.
const PART_CHUNKS: usize = 64;
const PARTS_IN_FLIGHT: usize = 2;

// `chunks_of` serves both the checksums' chunks and the codec's.
const _: () = assert!(CHUNK == CHUNK_BYTES);

/// One compressed block.
pub(super) struct Decoder<'a, R> {
    encoding: Encoding,
    payload_len: u64,
    /// Reads and checks a range of the payload.
    read: R,
    buffers: &'a Buffers,
    path: &'a Path,
}

impl<'a, R: Fn(Range<u64>) -> F, F: Future<Output = Result<Loaded>>> Decoder<'a, R> {
    /// `None` if the block is not compressed.
    pub fn new(body: &Body<'a>, path: &'a Path, read: R) -> Option<Self> {
        let (encoding, payload_len) = (body.location.encoding()?, body.location.layout().size);
        Some(Self { encoding, payload_len, read, buffers: body.buffers, path })
    }

    /// Reads `range`, which lies within the block, and the metadata.
    pub async fn read(&self, range: Range<u64>) -> Result<Loaded> {
        let chunks = chunks_of(&range);
        let is_whole = chunks.len() == self.encoding.chunks();
        if range.is_empty() {
            (self.read)(0..0).await
        } else if chunks.len() <= PART_CHUNKS
            && (is_whole || self.payload_len <= SHORT_PAYLOAD_BYTES)
        {
            let (payload, head) = self.read_joined(0..self.payload_len).await?;
            let entries = self.encoding.entries(&chunks, self.payload_len);
            let offsets = self.parse(&chunks, &payload[entries.start as usize..])?;
            let stored = payload.slice(offsets[0] as usize..);
            let piece = self.decode(chunks, &offsets, stored, &range).await?;
            Ok(Loaded { pieces: [piece].into(), ..head })
        } else {
            self.read_at(&self.offsets(&chunks).await?, range).await
        }
    }

    /// Where each of `chunks` starts in the payload, and where the last ends.
    pub async fn offsets(&self, chunks: &Range<usize>) -> Result<Vec<u64>> {
        let (entries, _) =
            self.read_joined(self.encoding.entries(chunks, self.payload_len)).await?;
        self.parse(chunks, &entries)
    }

    /// [`read`](Self::read), given the `offsets` from the range's first chunk on.
    pub async fn read_at(&self, offsets: &[u64], range: Range<u64>) -> Result<Loaded> {
        let (chunks, mut reads) = (chunks_of(&range), FuturesOrdered::new());
        let (mut firsts, mut loaded) = (chunks.clone().step_by(PART_CHUNKS), Loaded::default());
        loop {
            for first in firsts.by_ref().take(PARTS_IN_FLIGHT - reads.len()) {
                let part = first..chunks.end.min(first + PART_CHUNKS);
                let offsets = &offsets[first - chunks.start..=part.end - chunks.start];
                reads.push_back(self.read_part(part, offsets, &range));
            }
            let Some(part) = reads.next().await else { return Ok(loaded) };
            let (piece, head) = part?;
            loaded = Loaded { pieces: loaded.pieces, ..head };
            loaded.pieces.push(piece);
        }
    }

    async fn read_part(
        &self,
        chunks: Range<usize>,
        offsets: &[u64],
        range: &Range<u64>,
    ) -> Result<(Bytes, Loaded)> {
        let (stored, head) = self.read_joined(offsets[0]..offsets[chunks.len()]).await?;
        Ok((self.decode(chunks, offsets, stored, range).await?, head))
    }

    /// A range of the payload in one piece, and the metadata.
    async fn read_joined(&self, range: Range<u64>) -> Result<(Bytes, Loaded)> {
        let mut head = (self.read)(range).await?;
        let mut pieces = std::mem::take(&mut head.pieces);
        Ok((if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() }, head))
    }

    fn parse(&self, chunks: &Range<usize>, entries: &[u8]) -> Result<Vec<u64>> {
        self.encoding.offsets(chunks, self.payload_len, entries).ok_or_else(|| self.invalid())
    }

    /// Gives what `chunks` have of `range`.
    async fn decode(
        &self,
        chunks: Range<usize>,
        offsets: &[u64],
        stored: Bytes,
        range: &Range<u64>,
    ) -> Result<Bytes> {
        let (encoding, start) = (self.encoding, chunks.start * CHUNK_BYTES);
        let len = (chunks.end * CHUNK_BYTES).min(encoding.size as usize) - start;
        let (mut buffer, offsets) = (self.buffers.take(len)?, offsets.to_vec());
        let decode =
            move || encoding.decode(&offsets, &stored, &mut buffer[..len]).map(|()| buffer);
        // One chunk takes less time than a trip to another thread.
        let decoded = if chunks.len() == 1 { decode() } else { off_shard(decode).await? };
        let at = |offset: u64| (offset as usize).saturating_sub(start).min(len);
        Ok(self
            .buffers
            .lend(decoded.ok_or_else(|| self.invalid())?, at(range.start)..at(range.end)))
    }

    fn invalid(&self) -> Error {
        Error::corrupt("the block passes its checksums, and cannot be decompressed", self.path)
    }
}
