//! Reading blocks. No byte leaves here before its checksum has matched.
//!
//! [`Reader`] finds a block as a [`Found`], which holds its segment. Compaction waits for every such hold
//! before it deletes a segment, so a file never goes away under a read. A [`Lease`] holds only a blob file, so
//! a slow caller delays nothing.
//!
//! The shard reads blocks. Compaction and eviction read the bytes and headers of segments, and `scan` finds
//! the records of a segment for them and for recovery.

mod limiter;
pub(super) mod scan;

use std::ops::{Deref, Range};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join;
use futures_util::{StreamExt, TryStreamExt, stream};
use smallvec::{SmallVec, smallvec};

use self::limiter::ReadLimiter;
use self::scan::SegmentReader;
use super::blob::BlobFile;
use super::context::Context;
use super::format::body::{CHUNK, SUM_LEN};
use super::format::{Catalog, Seed, Serial, body, is_protected};
use super::index::{BlockIndex, Location, Name};
use super::log::Log;
use super::segment::{Hold, Phase, Segment};
use crate::arena::{PAGE, Piece};
use crate::io::File;

use crate::{BlockId, Error, Result, StorageLevel};

/// A blob file is read in parts of this size, a few at a time.
const PART_BYTES: u64 = 1 << 20;
const PARTS_IN_FLIGHT: usize = 4;

/// Reads one shard's blocks.
pub(crate) struct Reader {
    ctx: Rc<Context>,
    index: Rc<BlockIndex>,
    log: Rc<Log>,
    limiter: ReadLimiter,
}

/// Verified bytes of a block.
#[derive(Clone, Default)]
pub(crate) struct Loaded {
    /// No piece is empty.
    pub pieces: SmallVec<[Bytes; 1]>,
    pub metadata: Box<[u8]>,
    pub shape: Box<[u8]>,
}

/// One version of a block. It stays readable while this is held, because compaction waits for it.
pub(crate) struct Found {
    location: Location,
    hold: Hold,
    file: Option<Rc<BlobFile>>,
}

/// One version of a block in a blob file. It delays no compaction, so it can be held for long.
pub(crate) struct Lease {
    own: Rc<BlobFile>,
    seed: Seed,
    /// The metadata and shape, with no bytes.
    head: Loaded,
    sums: Vec<u8>,
}

/// Some bytes of a file, in a buffer of whole pages.
pub(super) struct Window {
    buffer: Piece,
    range: Range<usize>,
}

impl Deref for Window {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

impl Found {
    pub fn size(&self) -> u64 {
        self.location.layout().size
    }

    pub fn level(&self) -> StorageLevel {
        self.location.level()
    }

    pub fn version(&self) -> Serial {
        self.location.version()
    }

    pub fn is_protected(&self, id: &BlockId) -> bool {
        is_protected(id.as_str(), self.location.extension())
    }

    /// A block with no bytes yet, from the verified metadata of its body.
    fn head(&self, metadata: &[u8]) -> Result<Loaded> {
        if !self.location.extension().is_some_and(|extension| extension.has_shape) {
            return Ok(Loaded { metadata: metadata.into(), ..Loaded::default() });
        }
        let invalid =
            || Error::corrupt("the block's shape is invalid", &self.hold.segment.file.path);
        let (shape, metadata) = body::split_metadata(metadata).ok_or_else(invalid)?;
        Ok(Loaded { metadata: metadata.into(), shape: shape.into(), ..Loaded::default() })
    }

    /// The directory that holds its bytes.
    pub(super) fn dir(&self) -> usize {
        self.file.as_ref().map_or(self.hold.segment.file.dir, |file| file.dir)
    }
}

impl Lease {
    /// The block's metadata and shape, with none of its bytes.
    pub fn head(&self) -> Loaded {
        self.head.clone()
    }
}

/// Checks whole chunks that start at the block's byte `start`.
fn check_chunks(data: &[u8], sums: &[u8], start: usize, seed: Seed, path: &Path) -> Result<()> {
    let Some(bad) = body::first_bad_chunk(data, sums, start / CHUNK, seed) else { return Ok(()) };
    let (from, to) = (bad * CHUNK, (start + data.len()).min((bad + 1) * CHUNK));
    Err(Error::corrupt(format!("the block's bytes {from}..{to} fail their checksum"), path))
}

/// The chunks that `range` touches: none if it is empty.
fn chunks_of(range: &Range<u64>) -> Range<usize> {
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

impl Reader {
    pub(super) fn new(ctx: Rc<Context>, index: Rc<BlockIndex>, log: Rc<Log>) -> Self {
        Self { ctx, index, log, limiter: ReadLimiter::new() }
    }

    /// Finds a block for a reader, unless it has expired.
    pub fn look_up(&self, id: &BlockId) -> Option<Found> {
        self.index.note_use(id).map(|location| self.hold(location))
    }

    pub fn find<'a>(&self, name: impl Into<Name<'a>>) -> Option<Found> {
        Some(self.hold(self.index.locate(name.into())?))
    }

    /// Reads `range`, which lies within the block, and the metadata.
    pub async fn read(&self, found: &Found, range: Range<u64>) -> Result<Loaded> {
        let Some(own) = &found.file else {
            let loaded = self.read_packed(found, range).await;
            return loaded.map_err(|error| self.explain(found, error));
        };
        Box::pin(async {
            let trailer = self.read_trailer(found, chunks_of(&range)).await;
            let (head, sums) = trailer.map_err(|error| self.explain(found, error))?;
            let seed = self.ctx.dirs.seed(found.version());
            Ok(Loaded { pieces: self.read_file(own, seed, &sums, range).await?, ..head })
        })
        .await
    }

    /// `None` if the block is packed, and so small enough to read whole.
    pub async fn lease(&self, found: &Found) -> Result<Option<Lease>> {
        let Some(own) = &found.file else { return Ok(None) };
        let trailer = self.read_trailer(found, chunks_of(&(0..found.size()))).await;
        let (head, sums) = trailer.map_err(|error| self.explain(found, error))?;
        Ok(Some(Lease { own: own.clone(), seed: self.ctx.dirs.seed(found.version()), head, sums }))
    }

    pub async fn read_leased(&self, lease: &Lease, range: Range<u64>) -> Result<Loaded> {
        let sums = &lease.sums[chunks_of(&range).start * SUM_LEN..];
        let pieces = self.read_file(&lease.own, lease.seed, sums, range).await?;
        Ok(Loaded { pieces, ..lease.head() })
    }

    /// Checks all of a block, of any size.
    pub async fn verify(&self, found: Found) -> Result<()> {
        let size = found.size();
        let Some(lease) = self.lease(&found).await? else {
            return self.read(&found, 0..size).await.map(drop);
        };
        drop(found);
        let step = PART_BYTES * PARTS_IN_FLIGHT as u64;
        for start in (0..size).step_by(step as usize) {
            self.read_leased(&lease, start..size.min(start + step)).await?;
        }
        Ok(())
    }

    #[inline]
    pub fn time_read(&self, found: &Found, duration: Duration) {
        self.ctx.reads.borrow_mut()[found.dir()].record(duration);
    }

    pub(super) async fn read_catalog(&self, segment: &Segment) -> Result<Catalog> {
        let descriptor = self.ctx.open_segment(&segment.file).await?;
        Ok(SegmentReader::of(&self.ctx, &segment.file, &descriptor.file).contents().await?.catalog)
    }

    /// Unverified bytes of a segment. If it is still open, they must lie in one record.
    pub(super) async fn read_segment(
        &self,
        segment: &Segment,
        range: Range<u64>,
    ) -> Result<Window> {
        let (dir, len) = (segment.file.dir, (range.end - range.start) as usize);
        let copy = |bytes: &[u8]| {
            let mut buffer = self.ctx.buffers.take(len)?;
            buffer[..len].copy_from_slice(bytes);
            Ok(Window { buffer, range: 0..len })
        };
        if len == 0 {
            return copy(&[]);
        }
        if segment.phase.get() == Phase::Open
            && let Some(window) = self.log.log_writers[dir].peek(segment, range.start, len, copy)
        {
            return window;
        }
        self.read_pages(dir, &self.ctx.open_segment(&segment.file).await?.file, range).await
    }

    fn hold(&self, location: Location) -> Found {
        let hold = Hold::for_reading(self.ctx.segment(location.segment));
        Found { location, hold, file: self.index.file_of(&location) }
    }

    async fn read_packed(&self, found: &Found, range: Range<u64>) -> Result<Loaded> {
        let layout = found.location.layout();
        let span = if layout.has_table() { span_of(&range, layout.size) } else { 0..layout.size };
        let span = span.start as usize..span.end as usize;
        let (window, head) = if span.end as u64 == layout.size {
            // The metadata and the table follow the payload, so one read gets everything.
            let window = self.read_body(found, span.start..layout.len()).await?;
            let part = |part: Range<usize>| &window[part.start - span.start..part.end - span.start];
            self.check_head(found, part(layout.head()))?;
            if layout.has_table() {
                let sums = part(layout.sums(chunks_of(&range)));
                self.check_packed(found, part(span.clone()), sums, span.start)?;
            }
            let head = found.head(part(layout.metadata()))?;
            (window, head)
        } else {
            let reads = try_join(
                self.read_body(found, span.clone()),
                self.read_trailer(found, chunks_of(&range)),
            );
            let (window, (head, sums)) = Box::pin(reads).await?;
            self.check_packed(found, &window, &sums, span.start)?;
            (window, head)
        };
        let pieces = match range.is_empty() {
            true => SmallVec::new(),
            false => smallvec![self.lend(window, span.start as u64, &range)],
        };
        Ok(Loaded { pieces, ..head })
    }

    fn explain(&self, found: &Found, error: Error) -> Error {
        self.ctx.dirs.explain_read(found.hold.segment.file.dir, error)
    }

    /// `sums` starts with the checksum of the first chunk that `range` touches.
    async fn read_file(
        &self,
        own: &BlobFile,
        seed: Seed,
        sums: &[u8],
        range: Range<u64>,
    ) -> Result<SmallVec<[Bytes; 1]>> {
        let (span, range) = (span_of(&range, own.size), &range);
        let read_part = async |start: u64| {
            let part = start..span.end.min(start + PART_BYTES);
            let file = &own.open(&self.ctx).await?.file;
            let window = self.read_pages(own.dir, file, part.clone()).await?;
            let sums = &sums[(start - span.start) as usize / CHUNK * SUM_LEN..];
            check_chunks(&window, sums, start as usize, seed, file.path())?;
            Ok(self.lend(window, start, &(range.start.max(start)..range.end.min(part.end))))
        };
        let parts = span.clone().step_by(PART_BYTES as usize).map(&read_part);
        let pieces = stream::iter(parts).buffered(PARTS_IN_FLIGHT).try_collect().await;
        pieces.map_err(|error| self.ctx.dirs.explain_read(own.dir, error))
    }

    /// The verified metadata, and the checksums of `chunks`.
    async fn read_trailer(&self, found: &Found, chunks: Range<usize>) -> Result<(Loaded, Vec<u8>)> {
        let layout = found.location.layout();
        let (metadata, sums) = (layout.metadata(), layout.sums(chunks));
        let (metadata, sums): (Box<[u8]>, _) = if sums.start - metadata.end < PAGE {
            let both = self.read_body(found, metadata.start..sums.end).await?;
            (both[..metadata.len()].into(), both[sums.start - metadata.start..].to_vec())
        } else {
            let (metadata, sums) =
                try_join(self.read_body(found, metadata), self.read_body(found, sums)).await?;
            (metadata[..].into(), sums.to_vec())
        };
        self.check_head(found, &metadata)?;
        Ok((found.head(&metadata)?, sums))
    }

    async fn read_body(&self, found: &Found, part: Range<usize>) -> Result<Window> {
        let body = u64::from(found.location.offset);
        self.read_segment(&found.hold.segment, body + part.start as u64..body + part.end as u64)
            .await
    }

    async fn read_pages(&self, dir: usize, file: &File, range: Range<u64>) -> Result<Window> {
        let offset = range.start - range.start % PAGE as u64;
        let wanted = (range.start - offset) as usize..(range.end - offset) as usize;
        let _place = self.limiter.enter(wanted.end.div_ceil(PAGE)).await;
        let buffer = match self.ctx.dirs.roots[dir].direct_io {
            true => self.ctx.buffers.take_rested(wanted.end)?,
            false => self.ctx.buffers.take(wanted.end)?,
        };
        let (buffer, count) = self.ctx.io.read(file, offset, buffer).await?;
        self.ctx.count(dir, |usage| usage.read_bytes += count as u64);
        if count < wanted.end {
            let message = format!("the file ends before byte {}", range.end);
            return Err(Error::corrupt(message, file.path()));
        }
        Ok(Window { buffer, range: wanted })
    }

    /// The block's bytes `range`, from a window that starts at the block's byte `start`.
    fn lend(&self, window: Window, start: u64, range: &Range<u64>) -> Bytes {
        let at = |offset: u64| window.range.start + (offset - start) as usize;
        self.ctx.buffers.lend(window.buffer, at(range.start)..at(range.end))
    }

    fn check_head(&self, found: &Found, head: &[u8]) -> Result<()> {
        if body::head_checksum(head, self.ctx.dirs.seed(found.version())) == found.location.checksum
        {
            return Ok(());
        }
        let message = format!("the record at byte {} fails its checksum", found.location.offset);
        Err(Error::corrupt(message, &found.hold.segment.file.path))
    }

    fn check_packed(&self, found: &Found, data: &[u8], sums: &[u8], start: usize) -> Result<()> {
        let seed = self.ctx.dirs.seed(found.version());
        check_chunks(data, sums, start, seed, &found.hold.segment.file.path)
    }
}
