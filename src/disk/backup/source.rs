//! Reading the files of a cut, whichever shard they belong to.

use std::collections::BTreeMap;
use std::io::ErrorKind::NotFound;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use futures_util::{StreamExt, stream};

use super::contents::Blob;
use crate::arena::PAGE;
use crate::disk::context::Context;
use crate::disk::dirs::backup_folder::{BackupFolder, name_of};
use crate::disk::format::backup::FileName;
use crate::disk::format::{Catalog, MarkerState, Put};
use crate::disk::read::scan::SegmentReader;
use crate::disk::segment::SegmentFile;
use crate::disk::settings::DiskSettings;
use crate::io::File;
use crate::stats::FindingKind::TornTail;
use crate::{Error, ErrorKind, Result};

/// Tables of one segment that are read at once.
const TABLE_DEPTH: usize = 8;

/// The directory and path of each file.
pub(super) type Paths = BTreeMap<FileName, (usize, PathBuf)>;

#[derive(Clone, Copy)]
pub(super) struct Source<'a>(pub &'a Context);

impl Source<'_> {
    /// A segment's fingerprint and its number of records.
    pub async fn summarize(self, segment: &SegmentFile) -> Result<(u32, usize)> {
        if let Some(&summary) = segment.summary.get() {
            return Ok(summary);
        }
        let (file, catalog) = self.open_segment(segment).await?;
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        catalog.pages.iter().for_each(|page| digest.update(page));
        // The header of a large packed block has no checksum of its payload.
        let puts = catalog.records().filter_map(|record| record?.put);
        let large = puts.filter(|put| put.file.is_none() && put.layout().has_table());
        let tables = stream::iter(large).map(|put| read(self.0, &file, table_of(&put)));
        let mut tables = tables.buffered(TABLE_DEPTH);
        while let Some(table) = tables.next().await {
            match table {
                Ok(table) => digest.update(&table),
                // Copying the record shows whether this matters.
                Err(error) if !error.is_host_limit() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(*segment.summary.get_or_init(|| (digest.finalize() as u32, catalog.records().count())))
    }

    /// The segment, with the records that a read-only open would find in it.
    pub async fn open_segment(self, segment: &SegmentFile) -> Result<(File, Catalog)> {
        let ctx = self.0;
        let file = self.open(segment.dir, &segment.path).await?;
        // Only a read-only store has segments that a crash left unsealed.
        let marker_state = match ctx.settings.is_read_only {
            true => segment.marker_state,
            false => Some(MarkerState::Sealed),
        };
        let settings =
            &DiskSettings { is_read_only: true, allows_lost_records: false, ..ctx.settings };
        let reader = SegmentReader { settings, ..SegmentReader::of(ctx, segment, &file) };
        let found = SegmentFile::new(segment.name, segment.dir, &ctx.dirs, settings.placement);
        let contents = reader.recover(&SegmentFile { marker_state, ..found }).await?;
        let is_torn = contents.findings.iter().any(|finding| finding.kind == TornTail);
        if (is_torn && !ctx.settings.is_read_only)
            || contents.catalog.records().any(|it| it.is_none())
        {
            return Err(Error::corrupt(
                "some of its record headers are damaged; repair the store, and back it up again",
                &segment.path,
            ));
        }
        Ok((file, contents.catalog))
    }

    pub async fn blob_files(self) -> Result<Paths> {
        let (Context { io, buffers, dirs, .. }, mut paths) = (self.0, Paths::new());
        for (dir, root) in dirs.roots.iter().enumerate() {
            // The store may itself be a backup.
            let folder = BackupFolder { io, buffers, root: &root.path };
            let named = |path: PathBuf| Some((FileName::parse(name_of(&path))?, path));
            let files = match folder.committed_files().await? {
                Some(files) => files,
                None => folder.files().await?.into_iter().filter_map(named).collect(),
            };
            paths.extend(files.into_iter().map(|(name, path)| (name, (dir, path))));
        }
        Ok(paths)
    }

    pub async fn open_blob(self, paths: &Paths, blob: &Blob) -> Result<File> {
        match paths.get(&blob.listed.name) {
            Some((dir, path)) => self.open(*dir, path).await,
            None => Err(missing(Path::new(&blob.listed.name.to_string()))),
        }
    }

    /// The shard's cache of descriptors would keep another shard's file open after its deletion.
    async fn open(self, dir: usize, path: &Path) -> Result<File> {
        let opened = self.0.io.open(path, self.0.dirs.mode(dir)).await;
        opened.map_err(|error| if error.is_os(NotFound) { missing(path) } else { error })
    }
}

fn missing(path: &Path) -> Error {
    Error::io("open", NotFound.into()).with_kind(ErrorKind::Corrupt).at(path)
}

/// Where a put's table of checksums lies in its segment.
pub(super) fn table_of(put: &Put) -> Range<u64> {
    let (start, table) = (u64::from(put.offset), put.layout().table());
    start + table.start as u64..start + table.end as u64
}

/// Unverified bytes. The buffer is aligned for direct I/O if the range starts on a page.
pub(super) async fn read(ctx: &Context, file: &File, range: Range<u64>) -> Result<Bytes> {
    if range.is_empty() {
        return Ok(Bytes::new());
    }
    let start = range.start / PAGE as u64 * PAGE as u64;
    let wanted = (range.start - start) as usize..(range.end - start) as usize;
    match ctx.io.read(file, start, ctx.buffers.take(wanted.end)?).await? {
        (buffer, count) if count >= wanted.end => Ok(Bytes::from_owner(buffer).slice(wanted)),
        _ => Err(Error::corrupt("the file is cut short", file.path())),
    }
}
