//! Reading a block's body and checking it, the same way on a shard and on a caller's thread.

use std::ops::{Deref, Range};
use std::path::Path;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::try_join;
use futures_util::stream::FuturesOrdered;
use smallvec::{SmallVec, smallvec};

use crate::arena::{PAGE, Piece};
use crate::disk::format::Seed;
use crate::disk::format::body::{self, CHUNK, SUM_LEN};
use crate::disk::index::Location;
use crate::io::Buffers;
use crate::{Error, Result};

/// A blob file is read in parts of this size, a few at a time.
pub(super) const PART_BYTES: u64 = 1 << 20;
pub(super) const PARTS_IN_FLIGHT: usize = 4;

/// One file, and a way to read it.
pub(super) trait Source {
    async fn read(&self, range: Range<u64>) -> Result<Window>;
    fn path(&self) -> &Path;
}

/// Verified bytes of a block.
#[derive(Clone, Default)]
pub(crate) struct Loaded {
    /// No piece is empty.
    pub pieces: SmallVec<[Bytes; 1]>,
    pub metadata: Box<[u8]>,
    pub shape: Box<[u8]>,
}

/// Some unverified bytes of a file, in a buffer of whole pages.
pub(in crate::disk) struct Window {
    pub(super) buffer: Piece,
    pub(super) range: Range<usize>,
}

impl Window {
    /// The offset of the pages that hold `range` of a file, and a buffer to read them into.
    pub(super) fn prepare(
        buffers: &Buffers,
        is_direct: bool,
        range: &Range<u64>,
    ) -> Result<(u64, Piece)> {
        let offset = range.start - range.start % PAGE as u64;
        let len = (range.end - offset) as usize;
        Ok((offset, if is_direct { buffers.take_rested(len)? } else { buffers.take(len)? }))
    }

    /// The window on `range`, once `count` bytes have been read into such a buffer.
    pub(super) fn filled(
        (buffer, count): (Piece, usize),
        range: Range<u64>,
        path: &Path,
    ) -> Result<Self> {
        let start = range.start as usize % PAGE;
        let end = start + (range.end - range.start) as usize;
        if count < end {
            return Err(Error::corrupt(format!("the file ends before byte {}", range.end), path));
        }
        Ok(Self { buffer, range: start..end })
    }
}

impl Deref for Window {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

/// One version of a block, and what it takes to check its bytes.
pub(super) struct Body<'a> {
    pub location: Location,
    pub seed: Seed,
    pub buffers: &'a Buffers,
}

impl Body<'_> {
    /// Reads `range` of a packed block, and its metadata.
    pub async fn read_packed(&self, segment: &impl Source, range: Range<u64>) -> Result<Loaded> {
        let layout = self.location.layout();
        let span = if layout.has_table() { span_of(&range, layout.size) } else { 0..layout.size };
        let (span, path) = (span.start as usize..span.end as usize, segment.path());
        let (window, head) = if span.end as u64 == layout.size {
            // The metadata and the table follow the payload, so one read gets everything.
            let window = self.read_part(segment, span.start..layout.len()).await?;
            let part = |part: Range<usize>| &window[part.start - span.start..part.end - span.start];
            self.check_head(part(layout.head()), path)?;
            if layout.has_table() {
                let sums = part(layout.sums(chunks_of(&range)));
                check_chunks(part(span.clone()), sums, span.start, self.seed, path)?;
            }
            let head = self.head(part(layout.metadata()), path)?;
            (window, head)
        } else {
            let reads =
                try_join(self.read_part(segment, span.clone()), self.read_trailer(segment, &range));
            let (window, (head, sums)) = Box::pin(reads).await?;
            check_chunks(&window, &sums, span.start, self.seed, path)?;
            (window, head)
        };
        let pieces = match range.is_empty() {
            true => SmallVec::new(),
            false => smallvec![self.lend(window, span.start as u64, &range)],
        };
        Ok(Loaded { pieces, ..head })
    }

    /// The verified metadata, and the checksums of the chunks that `range` touches.
    pub async fn read_trailer(
        &self,
        segment: &impl Source,
        range: &Range<u64>,
    ) -> Result<(Loaded, Vec<u8>)> {
        let layout = self.location.layout();
        let (metadata, sums) = (layout.metadata(), layout.sums(chunks_of(range)));
        let (metadata, sums): (Box<[u8]>, _) = if sums.start - metadata.end < PAGE {
            let both = self.read_part(segment, metadata.start..sums.end).await?;
            (both[..metadata.len()].into(), both[sums.start - metadata.start..].to_vec())
        } else {
            let (metadata, sums) =
                try_join(self.read_part(segment, metadata), self.read_part(segment, sums)).await?;
            (metadata[..].into(), sums.to_vec())
        };
        self.check_head(&metadata, segment.path())?;
        Ok((self.head(&metadata, segment.path())?, sums))
    }

    /// Reads `range` of a blob file. `sums` starts with the checksum of the first chunk that it touches.
    pub async fn read_blob(
        &self,
        blob: &impl Source,
        sums: &[u8],
        range: Range<u64>,
    ) -> Result<SmallVec<[Bytes; 1]>> {
        let span = span_of(&range, self.location.layout().size);
        let (mut reads, mut pieces) = (FuturesOrdered::new(), SmallVec::new());
        let mut starts = span.clone().step_by(PART_BYTES as usize);
        loop {
            for start in starts.by_ref().take(PARTS_IN_FLIGHT - reads.len()) {
                let sums = &sums[(start - span.start) as usize / CHUNK * SUM_LEN..];
                reads.push_back(self.read_blob_part(
                    blob,
                    sums,
                    start..span.end.min(start + PART_BYTES),
                    &range,
                ));
            }
            let Some(piece) = reads.next().await else { return Ok(pieces) };
            pieces.push(piece?);
        }
    }

    async fn read_blob_part(
        &self,
        blob: &impl Source,
        sums: &[u8],
        part: Range<u64>,
        range: &Range<u64>,
    ) -> Result<Bytes> {
        let window = blob.read(part.clone()).await?;
        check_chunks(&window, sums, part.start as usize, self.seed, blob.path())?;
        Ok(self.lend(window, part.start, &(range.start.max(part.start)..range.end.min(part.end))))
    }

    async fn read_part(&self, segment: &impl Source, part: Range<usize>) -> Result<Window> {
        if part.is_empty() {
            return Ok(Window { buffer: self.buffers.take(0)?, range: 0..0 });
        }
        let start = u64::from(self.location.offset);
        segment.read(start + part.start as u64..start + part.end as u64).await
    }

    /// A block with no bytes yet, from its verified metadata.
    fn head(&self, metadata: &[u8], path: &Path) -> Result<Loaded> {
        if !self.location.extension().is_some_and(|extension| extension.has_shape) {
            return Ok(Loaded { metadata: metadata.into(), ..Loaded::default() });
        }
        let invalid = || Error::corrupt("the block's shape is invalid", path);
        let (shape, metadata) = body::split_metadata(metadata).ok_or_else(invalid)?;
        Ok(Loaded { metadata: metadata.into(), shape: shape.into(), ..Loaded::default() })
    }

    /// The block's bytes `range`, from a window that starts at the block's byte `start`.
    fn lend(&self, window: Window, start: u64, range: &Range<u64>) -> Bytes {
        let at = |offset: u64| window.range.start + (offset - start) as usize;
        self.buffers.lend(window.buffer, at(range.start)..at(range.end))
    }

    fn check_head(&self, head: &[u8], path: &Path) -> Result<()> {
        if body::head_checksum(head, self.seed) == self.location.checksum {
            return Ok(());
        }
        let message = format!("the record at byte {} fails its checksum", self.location.offset);
        Err(Error::corrupt(message, path))
    }
}

/// Checks whole chunks that start at the block's byte `start`.
fn check_chunks(data: &[u8], sums: &[u8], start: usize, seed: Seed, path: &Path) -> Result<()> {
    let Some(bad) = body::first_bad_chunk(data, sums, start / CHUNK, seed) else { return Ok(()) };
    let (from, to) = (bad * CHUNK, (start + data.len()).min((bad + 1) * CHUNK));
    Err(Error::corrupt(format!("the block's bytes {from}..{to} fail their checksum"), path))
}

/// The chunks that `range` touches: none if it is empty.
pub(super) fn chunks_of(range: &Range<u64>) -> Range<usize> {
    if range.is_empty() {
        0..0
    } else {
        range.start as usize / CHUNK..(range.end as usize).div_ceil(CHUNK)
    }
}

/// The bytes of those chunks.
fn span_of(range: &Range<u64>, size: u64) -> Range<u64> {
    let chunks = chunks_of(range);
    (chunks.start * CHUNK) as u64..size.min((chunks.end * CHUNK) as u64)
}
