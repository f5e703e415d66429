//! One shard's blocks on disk, as callers' threads see them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::Semaphore;

use super::body::{Body, Loaded, Source, Window};
use super::compressed::Decoder;
use crate::disk::context::Context;
use crate::disk::dirs::Directories;
use crate::disk::file_cache::Readable;
use crate::disk::format::{Serial, is_protected};
use crate::disk::index::{Location, Locations, Name};
use crate::disk::published::Published;
use crate::io::{Buffers, CallerIo, File};
use crate::{Error, ErrorKind, Result, StorageLevel};

/// Finds and reads blocks without the shard. It takes only the easy cases: on any failure the
/// caller asks the shard, which knows what an error means.
pub(crate) struct DiskView {
    locations: Arc<Locations>,
    published: Arc<Published<Readable>>,
    /// The segments that callers may have open for themselves.
    descriptors: Semaphore,
    dirs: Arc<Directories>,
    buffers: Arc<Buffers>,
}

/// One version of a block. It holds up nothing, and so its file may be gone by the time of the read.
pub(crate) struct Located {
    location: Location,
    /// The files and their directories. The segment is `None` if only the shard can read the block now.
    segment: Option<(Readable, usize)>,
    blob: Option<(Readable, usize)>,
}

struct CallerSource<'a> {
    view: &'a DiskView,
    file: &'a (Readable, usize),
    io: CallerIo<'a>,
    read_bytes: &'a AtomicU64,
}

impl DiskView {
    pub(in crate::disk) fn new(ctx: &Context, locations: Arc<Locations>) -> Self {
        let (published, dirs, buffers) =
            (ctx.published.clone(), ctx.dirs.clone(), ctx.buffers.clone());
        let descriptors = Semaphore::new(ctx.settings.descriptors / 4);
        Self { locations, published, descriptors, dirs, buffers }
    }

    /// Gives back the memory of a shard that has ended. Every block is absent afterwards.
    pub fn release(&self) {
        self.locations.clear();
        self.buffers.release();
    }

    /// Finds a block, even one that has expired, and does not count that as a use.
    #[inline]
    pub fn peek(&self, hash: u64, id: &str) -> Option<Located> {
        let located = |location| Located { location, segment: None, blob: None };
        self.locations.look(hash, Name::user(id), false, located)
    }

    /// Finds a block to [`read`](Self::read), even one that has expired.
    #[inline]
    pub fn look_up(&self, hash: u64, id: &str) -> Option<Located> {
        self.locations.look(hash, Name::user(id), true, |location| {
            let layout = location.layout();
            let end = u64::from(location.offset) + layout.len() as u64;
            let blob = (!layout.packed).then(|| self.published.blob(location.version)).flatten();
            let segment = self.published.segment(location.segment, end);
            Located { location, segment: segment.filter(|_| layout.packed || blob.is_some()), blob }
        })
    }

    /// Reads `range`, which lies within the block. It also gives the block's directory, and how many
    /// bytes it read there.
    pub async fn read(
        &self,
        block: &Located,
        range: Range<u64>,
        io: CallerIo<'_>,
    ) -> Option<(Loaded, usize, u64)> {
        let (location, read_bytes) = (block.location, &AtomicU64::new(0));
        let body =
            Body { location, seed: self.dirs.seed(location.version), buffers: &self.buffers };
        let segment = CallerSource { view: self, file: block.segment.as_ref()?, io, read_bytes };
        let blob = block.blob.as_ref().map(|file| CallerSource { file, ..segment });
        let read = |range| read_payload(&body, &segment, blob.as_ref(), range);
        let loaded = match Decoder::new(&body, segment.path(), read) {
            None => read(range).await,
            Some(decoder) => Box::pin(decoder.read(range)).await,
        };
        Some((loaded.ok()?, blob.unwrap_or(segment).file.1, read_bytes.load(Relaxed)))
    }
}

async fn read_payload(
    body: &Body<'_>,
    segment: &CallerSource<'_>,
    blob: Option<&CallerSource<'_>>,
    range: Range<u64>,
) -> Result<Loaded> {
    let Some(blob) = blob else { return body.read_packed(segment, range).await };
    let (head, sums) = Box::pin(body.read_trailer(segment, &range)).await?;
    Ok(Loaded { pieces: Box::pin(body.read_blob(blob, &sums, range)).await?, ..head })
}

impl Located {
    pub fn size(&self) -> u64 {
        self.location.size
    }

    pub fn is_packed(&self) -> bool {
        self.location.layout().packed
    }

    pub fn level(&self) -> StorageLevel {
        self.location.level()
    }

    pub fn version(&self) -> Serial {
        self.location.version
    }

    pub fn expires_at(&self) -> Option<u64> {
        self.location.expires_at
    }

    pub fn is_protected(&self, id: &str) -> bool {
        is_protected(id, self.location.extension())
    }
}

impl Source for CallerSource<'_> {
    async fn read(&self, range: Range<u64>) -> Result<Window> {
        let (DiskView { dirs, buffers, descriptors, .. }, (file, dir)) = (self.view, self.file);
        let declined = || Error::new(ErrorKind::Busy, "the read is left to the shard");
        let (file, _permit) = match file {
            Readable::Open(file) => (file.upgrade(), None),
            Readable::Closed(path) => {
                let permit = descriptors.try_acquire().map_err(|_| declined())?;
                (File::open_at_once(path, dirs.mode(*dir)), Some(permit))
            }
        };
        let file = file.ok_or_else(declined)?;
        let (offset, buffer) = Window::prepare(buffers, dirs.roots[*dir].direct_io, &range)?;
        let filled = self.io.read(file, offset, buffer).await.ok_or_else(declined)?;
        dirs.reads[*dir].note();
        self.read_bytes.fetch_add(filled.1 as u64, Relaxed);
        Window::filled(filled, range, self.path())
    }

    /// Nobody sees a caller's errors.
    fn path(&self) -> &Path {
        Path::new("")
    }
}
