//! Backing a store up while it runs.
//!
//! All shards seal their open segments at one instant, the [`Cut`], which leaves the store's state in files that
//! never change. One shard then copies those that the `destination` lacks, and commits their list. It reads
//! them through `source`, and `copy` checks and writes them. `contents` decides which blob files count.
//!
//! The store keeps the files of a cut unless it runs short of space. Nothing depends on that: if one is gone, the
//! backup takes another cut, and keeps what it has copied.
//!
//! Only the shard's requests call this folder.

mod contents;
mod copy;
mod cut;
mod destination;
mod source;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::{StreamExt, stream};
use tokio::sync::Notify;

use self::contents::{Blob, Doubts};
use self::copy::Copier;
pub(crate) use self::cut::Cut;
pub(crate) use self::destination::Destination;
use self::source::Source;
use super::DiskStore;
use super::context::Context;
use super::format::backup::{FileName, Listed};
use super::segment::SegmentFile;
use crate::{Error, ErrorKind, Result};

/// Files that are copied at once. A destination that hangs then leaves the shard one of its I/O threads.
const DEPTH: usize = 3;
const MAX_CUTS: usize = 16;

/// What [`Engine::backup`](crate::Engine::backup) has done.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Backup {
    /// The size of the backup's segments and blob files.
    pub total_bytes: u64,
    /// The size of those that this call wrote.
    pub copied_bytes: u64,
}

/// The copying of one cut.
struct Round<'a> {
    ctx: &'a Context,
    source: Source<'a>,
    copier: &'a Copier<'a>,
    destination: &'a Destination<'a>,
    /// The files that the destination has so far, with their lengths.
    files: RefCell<BTreeMap<Listed, u64>>,
    /// The store has freed a file before it was copied.
    is_outrun: Cell<bool>,
}

impl DiskStore {
    /// Makes `destination` a backup of the whole store. `take_cut` has every shard [join](Self::join_cut) a cut,
    /// and `check_wanted` fails once the backup should end. No I/O is under way when this returns.
    pub async fn back_up(
        &self,
        destination: &Destination<'_>,
        take_cut: impl AsyncFn(&Arc<Cut>) -> Result<()>,
        check_wanted: &dyn Fn() -> Result<()>,
    ) -> Result<Backup> {
        let ctx = &*self.ctx;
        let copier = &Copier { ctx, destination, check_wanted, copied_bytes: 0.into() };
        for _ in 0..MAX_CUTS {
            check_wanted()?;
            let (cut, source) = (Arc::new(Cut::new(ctx)), Source(ctx));
            let (files, is_outrun) = Default::default();
            let round = Round { ctx, source, copier, destination, files, is_outrun };
            ctx.dirs.keeps_cut.store(true, SeqCst);
            let copied = async {
                take_cut(&cut).await?;
                round.copy(cut.segments()).await
            };
            let copied = copied.await;
            ctx.dirs.keeps_cut.store(false, SeqCst);
            ctx.pressure.compactors.iter().for_each(Notify::notify_one);
            if copied.as_ref().is_err_and(|error| error.kind() == ErrorKind::DiskFull) {
                // The store may be on that disk too.
                destination.folder().delete_staged(|_| true).await?;
            }
            copied?;
            if !round.is_outrun.get() {
                let files = round.files.take();
                let total_bytes = files.values().sum();
                destination.commit(files.into_keys().collect()).await?;
                return Ok(Backup { total_bytes, copied_bytes: copier.copied_bytes.get() });
            }
        }
        let message = "the store is short of space, and frees files faster than the backup copies \
                       them; try again, or give it more space";
        Err(Error::new(ErrorKind::Busy, message))
    }
}

impl Round<'_> {
    async fn copy(&self, segments: Vec<Arc<SegmentFile>>) -> Result<()> {
        let folder = self.destination.folder();
        let is_outdated = |staged: Listed| match staged.name {
            FileName::Segment(name) => {
                segments.binary_search_by_key(&name.serial, |it| it.serial).is_err()
            }
            FileName::Blob(_) => false,
        };
        folder.delete_staged(is_outdated).await?;

        let eras = self.ctx.dirs.manifest().await.map(|it| it.eras).unwrap_or_default();
        let (doubts, copies) = (Doubts::new(eras), RefCell::new(Vec::new()));
        for_each(&segments, async |segment| {
            match self.copy_segment(segment, &doubts).await {
                Ok((listed, len)) => {
                    copies.borrow_mut().push(listed);
                    self.files.borrow_mut().insert(listed, len);
                }
                Err(error) if is_missing(&error) && segment.holders.load(SeqCst) == 0 => {
                    self.is_outrun.set(true)
                }
                Err(error) => return Err(error),
            }
            Ok(())
        })
        .await?;
        if self.is_outrun.get() {
            return Ok(());
        }

        for copy in copies.take().into_iter().take_while(|_| !doubts.is_empty()) {
            (self.copier.check_wanted)()?;
            doubts.settle(copy, &self.destination.read_copy(copy).await?);
        }
        let blobs = doubts.into_blobs()?;
        let mut wanted = BTreeSet::from_iter(blobs.iter().map(|blob| blob.listed));
        wanted.extend(self.files.borrow().keys());
        folder.delete_staged(|staged| !wanted.contains(&staged)).await?;
        self.copy_blobs(&blobs).await
    }

    async fn copy_segment(&self, segment: &SegmentFile, doubts: &Doubts) -> Result<(Listed, u64)> {
        (self.copier.check_wanted)()?;
        let (fingerprint, records) = self.source.summarize(segment).await?;
        let listed = Listed { name: FileName::Segment(segment.name), fingerprint };
        // A copy that left out a damaged record is made again, which judges that damage afresh.
        let kept = self.destination.find_segment(listed).await?;
        let (catalog, len) = match kept.filter(|(it, _)| it.records().count() == records) {
            Some(kept) => kept,
            None => {
                let (file, catalog) = self.source.open_segment(segment).await?;
                self.copier.copy_segment(listed, segment, &file, &catalog, doubts).await?;
                let copy = self.destination.find_segment(listed).await?;
                copy.ok_or_else(|| self.destination.unreadable(listed))?
            }
        };
        doubts.note_blobs(&catalog);
        Ok((listed, len))
    }

    async fn copy_blobs(&self, blobs: &[Blob]) -> Result<()> {
        let paths = self.source.blob_files().await?;
        for_each(blobs, async |blob| {
            (self.copier.check_wanted)()?;
            let copy = async {
                if self.destination.has_blob(blob.listed, blob.put.size).await? {
                    return Ok(());
                }
                self.copier.copy_blob(blob, &self.source.open_blob(&paths, blob).await?).await
            };
            match copy.await {
                Ok(()) => _ = self.files.borrow_mut().insert(blob.listed, blob.put.size),
                Err(error) if is_missing(&error) && !self.ctx.dirs.keeps_cut.load(SeqCst) => {
                    self.is_outrun.set(true)
                }
                Err(error) => return Err(error.during("backup", &blob.id)),
            }
            Ok(())
        })
        .await
    }
}

fn is_missing(error: &Error) -> bool {
    error.kind() == ErrorKind::Corrupt && error.is_os(std::io::ErrorKind::NotFound)
}

/// Works on a few items at once. After an error it starts no more, and finishes those under way.
async fn for_each<T>(items: &[T], work: impl AsyncFn(&T) -> Result<()>) -> Result<()> {
    let failure = RefCell::new(None);
    let wanted = items.iter().take_while(|_| failure.borrow().is_none());
    let run = async |item| {
        if let Err(error) = work(item).await {
            failure.borrow_mut().get_or_insert(error);
        }
    };
    stream::iter(wanted).for_each_concurrent(DEPTH, &run).await;
    failure.take().map_or(Ok(()), Err)
}
