//! Copying one file into a backup, and checking each byte on the way.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::contents::{Blob, Doubts};
use super::destination::Destination;
use super::source::{read, table_of};
use crate::arena::PAGE;
use crate::disk::context::Context;
use crate::disk::format::Catalog;
use crate::disk::format::backup::{Listed, PARTIAL};
use crate::disk::format::body::{CHUNK, SUM_LEN, first_bad_chunk};
use crate::disk::log::batch::{Appender, Lack};
use crate::disk::reclaim::compaction::body;
use crate::disk::segment::{Phase, Segment, SegmentFile};
use crate::io::{File, OpenMode, Written};
use crate::{Error, ErrorKind, Result};

/// The size of a read or a write. It is a whole number of checksum chunks.
const TRANSFER_BYTES: usize = 1 << 20;
/// Bytes that fail this many reads are damaged.
const READS: usize = 3;

pub(super) struct Copier<'a> {
    pub ctx: &'a Context,
    pub destination: &'a Destination<'a>,
    pub check_wanted: &'a dyn Fn() -> Result<()>,
    pub copied_bytes: Cell<u64>,
}

/// A copy that is being written, one write behind its reads.
struct Output<'a> {
    copier: &'a Copier<'a>,
    file: File,
    len: u64,
    last_write: Option<Written>,
}

impl Copier<'_> {
    /// Writes a segment's intact records into new frames, and notes the others in `doubts`. That also
    /// leaves out damaged headers, torn writes and the padding of small commits.
    pub async fn copy_segment(
        &self,
        listed: Listed,
        segment: &SegmentFile,
        file: &File,
        catalog: &Catalog,
        doubts: &Doubts,
    ) -> Result<()> {
        let Context { dirs, buffers, settings, .. } = self.ctx;
        let mut records = Vec::from_iter(catalog.records().flatten());
        records.sort_by_key(|record| body(record).start);
        self.write_file(listed, async |output| {
            let copy = SegmentFile::new(segment.name, segment.dir, dirs, settings.placement);
            let copy = Rc::new(Segment::new(0, Arc::new(copy), Phase::Open, u32::MAX.into()));
            let seed = dirs.seed(segment.serial);
            let mut appender = Appender::new(copy, output.file.clone(), seed, TRANSFER_BYTES);
            let (mut window, mut start) = (Bytes::new(), 0);
            for (place, &(mut record)) in records.iter().enumerate() {
                let range = body(&record);
                if range.end > start + window.len() as u64 {
                    start = range.start;
                    let ends = records[place..].iter().map(|later| body(later).end);
                    let end = ends.take_while(|&end| end <= start + TRANSFER_BYTES as u64).max();
                    let wanted = start..end.unwrap_or(range.end);
                    window = read(self.ctx, file, wanted).await.unwrap_or_default();
                }
                let is_intact = |bytes: &[u8]| {
                    record.put.is_none_or(|put| put.matches(bytes, dirs.seed(record.version)))
                };
                let seen = window.get((range.start - start) as usize..(range.end - start) as usize);
                let bytes = match seen.filter(|bytes| is_intact(bytes)) {
                    Some(bytes) => window.slice_ref(bytes),
                    None => match self.read_intact(file, range, is_intact).await {
                        Err(error) if !error.is_host_limit() => {
                            doubts.note(&record, Some(dirs.explain_read(segment.dir, error)));
                            continue;
                        }
                        outcome => outcome?,
                    },
                };
                match appender.lack_of_promised(&record) {
                    Lack::Nothing => {}
                    Lack::Batch(len) => {
                        output.append(appender.close_batch().map(|it| it.bytes)).await?;
                        appender.open_batch(buffers.take(len)?);
                    }
                    Lack::Segment => {
                        return Err(Error::corrupt("its records overlap", file.path()));
                    }
                }
                appender.push(&mut record, |body, _| body.copy_from_slice(&bytes));
            }
            output.append(appender.close_batch().map(|it| it.bytes)).await?;
            let index = appender.close(buffers.take(appender.index_len())?);
            output.append(Some(index.bytes)).await
        })
        .await
    }

    pub async fn copy_blob(&self, blob: &Blob, file: &File) -> Result<()> {
        let Blob { put, version, .. } = *blob;
        let seed = self.ctx.dirs.seed(version);
        let record = {
            let segment = self.destination.open(blob.segment).await?;
            let segment = segment.ok_or_else(|| self.destination.unreadable(blob.segment))?;
            let range = put.offset.into()..table_of(&put).end;
            self.read_intact(&segment, range, |body| put.matches(body, seed)).await?
        };
        let table = &record[put.layout().table()];
        self.write_file(blob.listed, async |output| {
            for start in (0..put.size).step_by(TRANSFER_BYTES) {
                let first = start as usize / CHUNK;
                let sums = &table[first * SUM_LEN..];
                let is_intact = |bytes: &[u8]| first_bad_chunk(bytes, sums, first, seed).is_none();
                let range = start..put.size.min(start + TRANSFER_BYTES as u64);
                output.append(Some(self.read_intact(file, range, is_intact).await?)).await?;
            }
            Ok(())
        })
        .await
    }

    async fn read_intact(
        &self,
        file: &File,
        range: Range<u64>,
        is_intact: impl Fn(&[u8]) -> bool,
    ) -> Result<Bytes> {
        let message = "the block fails its checksum; repair the store, and back it up again";
        let mut failure = Error::new(ErrorKind::Corrupt, message).at(file.path());
        for _ in 0..READS {
            match read(self.ctx, file, range.clone()).await {
                Ok(bytes) if is_intact(&bytes) => return Ok(bytes),
                Ok(_) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Has `fill` write a file, which gets its staged name only once it is durable.
    async fn write_file(
        &self,
        listed: Listed,
        fill: impl AsyncFnOnce(&mut Output<'_>) -> Result<()>,
    ) -> Result<()> {
        let Destination { io, root, .. } = self.destination;
        let folder = listed.folder(&root.path);
        let partial = folder.join(format!("{listed}{PARTIAL}"));
        io.create_dir(&folder).await?;
        let file = io.open(&partial, OpenMode { create: true, direct: root.direct_io }).await?;
        let mut output = Output { copier: self, file, len: 0, last_write: None };
        let filled = fill(&mut output).await;
        if let Err(error) = filled.and(output.wait().await) {
            // The disk may be full. If this fails too, the next backup deletes it.
            let _ = io.remove(&partial).await;
            return Err(error);
        }
        io.set_len(&output.file, output.len).await?;
        io.sync(&output.file).await?;
        self.copied_bytes.update(|bytes| bytes + output.len);
        io.rename(&partial, &listed.staged(&root.path)).await
    }
}

impl Output<'_> {
    /// Only the last bytes of a file may end inside a page.
    async fn append(&mut self, bytes: Option<Bytes>) -> Result<()> {
        let Some(mut bytes) = bytes else { return Ok(()) };
        let (Copier { ctx, destination, check_wanted, .. }, len) = (self.copier, bytes.len());
        check_wanted()?;
        if !len.is_multiple_of(PAGE) {
            let mut padded = ctx.buffers.take(len)?;
            padded[..len].copy_from_slice(&bytes);
            padded[len..].fill(0);
            bytes = Bytes::from_owner(padded);
        }
        self.wait().await?;
        self.last_write = Some(destination.io.write(&self.file, self.len, bytes));
        self.len += len as u64;
        Ok(())
    }

    async fn wait(&mut self) -> Result<()> {
        match self.last_write.take() {
            Some(write) => write.await,
            None => Ok(()),
        }
    }
}
