//! Reading blocks. No byte leaves here before its checksum has matched.
//!
//! On the shard, [`Reader`] finds a block as a [`Found`], which holds its segment. Compaction waits for every
//! such hold before it deletes a segment. A [`Lease`] holds only a blob file, so a slow caller delays nothing.
//! On a caller's thread, [`DiskView`] reads from a file that is already open, which outlives its deletion.
//!
//! Compaction and eviction read the bytes and headers of segments, and `scan` finds the records of a segment
//! for them and for recovery.

mod body;
mod compressed;
mod limiter;
pub(super) mod scan;
mod view;

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

pub(crate) use self::body::Loaded;
use self::body::{Body, PART_BYTES, PARTS_IN_FLIGHT, Source, Window, chunks_of};
use self::compressed::Decoder;
use self::limiter::ReadLimiter;
use self::scan::SegmentReader;
pub(crate) use self::view::{DiskView, Located};
use super::blob::BlobFile;
use super::context::Context;
use super::format::body::{CHUNK, SUM_LEN};
use super::format::{Catalog, Serial, is_protected};
use super::index::{BlockIndex, Location, Name};
use super::log::Log;
use super::segment::{Hold, Phase, Segment};
use crate::arena::PAGE;
use crate::io::File;
use crate::{BlockId, Error, Result, StorageLevel};

/// Reads one shard's blocks.
pub(crate) struct Reader {
    ctx: Rc<Context>,
    index: Rc<BlockIndex>,
    log: Rc<Log>,
    limiter: ReadLimiter,
}

/// One version of a block. It stays readable while this is held, because compaction waits for it.
pub(crate) struct Found {
    location: Location,
    hold: Hold,
    blob: Option<Rc<BlobFile>>,
}

/// One version of a block in a blob file. It delays no compaction, so it can be held for long.
pub(crate) struct Lease {
    location: Location,
    blob: Rc<BlobFile>,
    /// The metadata and shape, with no bytes.
    pub head: Loaded,
    sums: Vec<u8>,
    /// Where its chunks lie, if it is compressed.
    offsets: Vec<u64>,
}

impl Found {
    pub fn size(&self) -> u64 {
        self.location.size
    }

    pub fn level(&self) -> StorageLevel {
        self.location.level()
    }

    pub fn version(&self) -> Serial {
        self.location.version
    }

    pub fn is_protected(&self, id: &BlockId) -> bool {
        is_protected(id.as_str(), self.location.extension())
    }
}

impl Reader {
    pub(super) fn new(ctx: Rc<Context>, index: Rc<BlockIndex>, log: Rc<Log>) -> Self {
        Self { limiter: ReadLimiter::new(ctx.settings.placement.shards), ctx, index, log }
    }

    /// Finds a block for a reader, unless it has expired.
    pub fn look_up(&self, id: &BlockId) -> Option<Found> {
        self.index.note_use(id.as_str()).map(|location| self.hold(location))
    }

    pub fn find<'a>(&self, name: impl Into<Name<'a>>) -> Option<Found> {
        Some(self.hold(self.index.locate(name.into())?))
    }

    /// Reads `range`, which lies within the block, and the metadata.
    pub async fn read(&self, found: &Found, range: Range<u64>) -> Result<Loaded> {
        let read = |range| self.read_payload(found, range);
        let path = found.blob.as_ref().map_or(&found.hold.segment.file.path, |blob| &blob.path);
        match Decoder::new(&self.body(found.location), path, read) {
            None => read(range).await,
            Some(decoder) => Box::pin(decoder.read(range)).await,
        }
    }

    async fn read_payload(&self, found: &Found, range: Range<u64>) -> Result<Loaded> {
        let (body, segment) = (self.body(found.location), (self, &*found.hold.segment));
        let Some(blob) = &found.blob else {
            return body.read_packed(&segment, range).await.map_err(|it| self.explain(found, it));
        };
        Box::pin(async {
            let trailer = body.read_trailer(&segment, &range).await;
            let (head, sums) = trailer.map_err(|error| self.explain(found, error))?;
            let pieces = body.read_blob(&(self, &**blob), &sums, range).await;
            Ok(Loaded { pieces: pieces.map_err(|it| self.explain_blob(blob, it))?, ..head })
        })
        .await
    }

    /// `None` if the block is packed, and so small enough to read whole.
    pub async fn lease(&self, found: &Found) -> Result<Option<Lease>> {
        let Some(blob) = found.blob.clone() else { return Ok(None) };
        let (location, segment) = (found.location, (self, &*found.hold.segment));
        let body = self.body(location);
        let trailer = body.read_trailer(&segment, &(0..location.layout().size)).await;
        let (head, sums) = trailer.map_err(|error| self.explain(found, error))?;
        let lease = Lease { location, blob, head, sums, offsets: Vec::new() };
        let read = |range| self.read_leased_payload(&lease, range);
        let offsets = match Decoder::new(&body, &lease.blob.path, read) {
            None => Vec::new(),
            Some(decoder) => decoder.offsets(&chunks_of(&(0..location.size))).await?,
        };
        Ok(Some(Lease { offsets, ..lease }))
    }

    /// `range` is not empty.
    pub async fn read_leased(&self, lease: &Lease, range: Range<u64>) -> Result<Loaded> {
        let read = |range| self.read_leased_payload(lease, range);
        match Decoder::new(&self.body(lease.location), &lease.blob.path, read) {
            None => read(range).await,
            Some(it) => it.read_at(&lease.offsets[chunks_of(&range).start..], range).await,
        }
    }

    async fn read_leased_payload(&self, lease: &Lease, range: Range<u64>) -> Result<Loaded> {
        let Lease { location, blob, head, sums, .. } = lease;
        let sums = &sums[range.start as usize / CHUNK * SUM_LEN..];
        let pieces = self.body(*location).read_blob(&(self, &**blob), sums, range).await;
        Ok(Loaded { pieces: pieces.map_err(|it| self.explain_blob(blob, it))?, ..head.clone() })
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
        let dir = found.blob.as_ref().map_or(found.hold.segment.file.dir, |blob| blob.dir);
        self.ctx.dirs.reads[dir].note();
        self.ctx.reads.borrow_mut()[dir].record(duration);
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
            && let Some(window) =
                self.log.writers_in(dir).find_map(|it| it.peek(segment, range.start, len, copy))
        {
            return window;
        }
        self.read_pages(dir, &self.ctx.open_segment(&segment.file).await?.file, range).await
    }

    fn hold(&self, location: Location) -> Found {
        let hold = Hold::for_reading(self.ctx.segment(location.segment));
        Found { location, hold, blob: self.index.file_of(&location) }
    }

    fn body(&self, location: Location) -> Body<'_> {
        Body { location, seed: self.ctx.dirs.seed(location.version), buffers: &self.ctx.buffers }
    }

    fn explain(&self, found: &Found, error: Error) -> Error {
        self.ctx.dirs.explain_read(found.hold.segment.file.dir, error)
    }

    fn explain_blob(&self, blob: &BlobFile, error: Error) -> Error {
        let is_ours = error.path() == Some(&blob.path);
        self.ctx
            .dirs
            .explain_read(blob.dir, if is_ours { error.at(&blob.current_path()) } else { error })
    }

    async fn read_pages(&self, dir: usize, file: &File, range: Range<u64>) -> Result<Window> {
        let pages = (range.end as usize).div_ceil(PAGE) - range.start as usize / PAGE;
        let _place = self.limiter.enter(pages).await;
        let is_direct = self.ctx.dirs.roots[dir].direct_io;
        let (offset, buffer) = Window::prepare(&self.ctx.buffers, is_direct, &range)?;
        let filled = self.ctx.io.read(file, offset, buffer).await?;
        self.ctx.count(dir, |usage| usage.read_bytes += filled.1 as u64);
        Window::filled(filled, range, file.path())
    }
}

impl Source for (&Reader, &Segment) {
    async fn read(&self, range: Range<u64>) -> Result<Window> {
        self.0.read_segment(self.1, range).await
    }

    fn path(&self) -> &Path {
        &self.1.file.path
    }
}

impl Source for (&Reader, &BlobFile) {
    async fn read(&self, range: Range<u64>) -> Result<Window> {
        let (reader, blob) = self;
        reader.read_pages(blob.dir, &blob.open(&reader.ctx).await?.file, range).await
    }

    fn path(&self) -> &Path {
        &self.1.path
    }
}
