//! Opening a store after a stop or a crash, and repairing it.
//!
//! One shard opens the [`Store`] for all. Each then runs its own [`Recovery`], which replays the segments into
//! the index, drops a cache's blocks that may be stale, and owns the findings. What an open finds is
//! durable before it is served, and nothing is given up until two reads agree.
//!
//! Only the disk store calls this folder, but for the shard's requests to verify and repair.

pub(super) mod history;
pub(super) mod open;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::mem;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_lite::future::yield_now;
use futures_util::{StreamExt, stream};
use smol_str::SmolStr;

use self::open::Store;
use super::blob::BlobFiles;
use super::context::Context;
use super::dirs::inventory::Inventory;
use super::format::{Extension, Manifest, Namespace, Put, Record, Serial, is_protected};
use super::index::{BlockIndex, Location, Locations, Name};
use super::log::journal::journal_len;
use super::log::{Log, journal};
use super::read::scan::{Contents, SegmentReader};
use super::reclaim::compaction::Compactor;
use super::segment::{Hold, Phase, Segment, SegmentFile};
use super::space::Priority;
use super::write::Writer;
use crate::barrier::Barrier;
use crate::stats::{Finding, FindingKind};
use crate::{Error, ErrorKind, Result};

/// Segments whose indexes are read ahead of the one being entered.
const READ_DEPTH: usize = 2;
/// Blocks dropped under one commit.
const BATCH: usize = 16 << 10;

/// Recovers one shard, and keeps what it found until a repair.
pub(crate) struct Recovery {
    ctx: Rc<Context>,
    index: Rc<BlockIndex>,
    log: Rc<Log>,
    writer: Rc<Writer>,
    blobs: Rc<BlobFiles>,
    compactor: Rc<Compactor>,
    store: Arc<Store>,
    /// From recovery until a cache starts, the ids with a protected put that is no longer current.
    superseded: Cell<HashSet<SmolStr>>,
    findings: RefCell<Vec<Finding>>,
}

/// What recovery remembers beyond the index.
struct Replay {
    /// The newest tombstone of each id. Only its version is set.
    tombstones: Locations,
    /// By version, the blob files of the puts that are current so far.
    files: BTreeMap<Serial, (Serial, u64, String)>,
    /// In a cache, the ids that have a protected put which is no longer current.
    superseded: HashSet<SmolStr>,
}

impl Recovery {
    pub(super) fn new(
        ctx: Rc<Context>,
        index: Rc<BlockIndex>,
        log: Rc<Log>,
        writer: Rc<Writer>,
        blobs: Rc<BlobFiles>,
        compactor: Rc<Compactor>,
        store: Arc<Store>,
    ) -> Self {
        let (superseded, findings) = Default::default();
        Self { ctx, index, log, writer, blobs, compactor, store, superseded, findings }
    }

    pub(super) fn has_void_blocks(&self) -> bool {
        self.store.doubts.eras.void_before > 0
    }

    pub fn findings(&self) -> Vec<Finding> {
        self.findings.borrow().clone()
    }

    pub(super) async fn recover(&self, hasher: ahash::RandomState) -> Result<()> {
        let ctx = self.ctx.clone();
        let (files, superseded) = Default::default();
        let mut replay = Replay {
            tombstones: Locations::new(hasher, ctx.settings.placement.shards),
            files,
            superseded,
        };
        let mut findings = if ctx.shard == 0 { self.store.findings.clone() } else { Vec::new() };
        let segments = self.store.segments.iter();
        let ours = segments.filter(|file| file.owner.is_none_or(|owner| owner == ctx.shard));
        let load = async |file: &Arc<SegmentFile>| {
            let descriptor = ctx.open_segment(file).await?;
            let reader = SegmentReader::of(&ctx, file, &descriptor.file);
            // A shared segment was sealed when the store opened, unless that is read-only.
            let contents = match file.owner.is_some() || ctx.settings.is_read_only {
                true => reader.recover(file).await?,
                false => reader.contents().await?,
            };
            Ok::<_, Error>((file.clone(), contents))
        };
        let mut loaded = stream::iter(ours.map(&load)).buffered(READ_DEPTH);
        while let Some(next) = loaded.next().await {
            let (file, contents) = next?;
            self.replay_segment(file, &contents, &mut replay).await?;
            findings.extend(contents.findings);
        }

        for (version, (name, size, id)) in replay.files {
            // A file that is missing reads as corrupt, from the place where it should be.
            let place = self.store.claim_file(name).unwrap_or_else(|| self.blobs.place(&id, name));
            self.index.insert_blob(version, self.blobs.adopt(name, place, size));
        }
        let records_lost = findings.iter().any(|finding| finding.kind == FindingKind::LostRecords);
        self.store.doubts.has_lost_changes.fetch_or(records_lost && ctx.settings.is_cache, Relaxed);
        for (name, place) in self.store.finish_recovery(records_lost && !ctx.settings.is_cache) {
            // An orphan that cannot be measured can still be deleted.
            let measure =
                async { ctx.io.len(&ctx.io.open(&place.1, ctx.dirs.mode(place.0)).await?).await };
            let size = measure.await.unwrap_or(0);
            self.blobs.adopt(name, place, size).is_garbage.set(true);
        }
        findings.iter().for_each(|finding| tracing::warn!(%finding, "recovery found a fault"));
        tracing::debug!(blocks = self.index.len(), "recovered");
        self.findings.replace(findings);
        self.superseded.set(replay.superseded);
        Ok(())
    }

    async fn replay_segment(
        &self,
        file: Arc<SegmentFile>,
        contents: &Contents,
        replay: &mut Replay,
    ) -> Result<()> {
        file.allotment.set(contents.len);
        self.ctx.dirs.space.note_segment(self.ctx.shard, file.dir, contents.len);
        let is_sealed = contents.is_sealed || !self.ctx.settings.is_read_only;
        let phase = if is_sealed { Phase::Sealed } else { Phase::Open };
        let segment = self.ctx.add_segment(file, phase, contents.len);
        let (mut all_bytes, mut our_bytes) = (0, 0);
        for record in contents.catalog.records() {
            let record = record.ok_or_else(|| {
                Error::corrupt("its index has an invalid record", &segment.file.path)
            })?;
            all_bytes += record.footprint();
            if self.ctx.owns(&segment.file, &record) {
                our_bytes += record.footprint();
                self.replay_record(&segment, &record, replay);
            }
        }
        segment.written_bytes.set(our_bytes);
        if our_bytes == 0 {
            return match self.ctx.settings.is_read_only {
                true => Ok(()),
                false => self.compactor.release(&segment).await,
            };
        }
        segment
            .len
            .set((u128::from(contents.len) * u128::from(our_bytes) / u128::from(all_bytes)) as u64);
        Ok(())
    }

    /// The highest version wins. Of two copies that compaction left, either would serve.
    /// A tombstone wins over the put whose version it has.
    fn replay_record(&self, segment: &Segment, record: &Record<'_>, replay: &mut Replay) {
        let name = Name::from(record);
        let current = self.index.locate(name).map(|location| location.version);
        let is_superseded = match current {
            Some(current) => current > record.version,
            None => replay.tombstones.get(name).is_some_and(|it| it.version >= record.version),
        };
        let (doubts, settings) = (&self.store.doubts, &self.ctx.settings);
        if settings.is_cache
            && settings.placement.dirs > 1
            && record.version.epoch >= doubts.eras.placed_since
            && settings.placement.slot(record.id).dir != segment.file.dir
        {
            doubts.has_failed_over.store(true, Relaxed);
        }
        let mut note_dead = |extension: Option<Extension>| {
            if settings.is_cache && is_protected(record.id, extension) {
                replay.superseded.insert(record.id.into());
            }
        };
        if is_superseded {
            record.put.inspect(|put| note_dead(put.extension));
            return match record.put {
                Some(_) => segment.note_dead(record.version),
                None => segment.note_tombstone(record.version, record.footprint()),
            };
        }
        if let Some(replaced) = self.index.enter(record, Some(segment)) {
            note_dead(replaced.extension());
            replay.files.remove(&replaced.version);
        }
        match record.put {
            Some(Put { file: Some(file), size, .. }) => {
                _ = replay.files.insert(record.version, (file.name, size, record.id.to_owned()))
            }
            Some(_) => {}
            None => {
                let mut tombstone = Location::default();
                tombstone.version = record.version;
                replay.tombstones.set(replay.tombstones.hash(name), name, Some(tombstone));
            }
        }
    }

    /// Every shard of a cache runs this once all have recovered, and before any serves or compacts.
    pub(super) async fn start_cache(&self, barrier: &Barrier) -> Result<()> {
        let (dirs, io, settings) = (&self.ctx.dirs, &self.ctx.io, self.ctx.settings);
        let (doubts, is_leader) = (&self.store.doubts, self.ctx.shard == 0);
        if !settings.is_read_only {
            let warn = |error| tracing::warn!(%error, "the cache's history is left out");
            history::restore(&self.ctx, &self.index).await.unwrap_or_else(warn);
            barrier.wait().await?;
            if is_leader {
                history::delete_all(&self.ctx).await.unwrap_or_else(warn);
            }
            barrier.wait().await?;
        }
        self.drop_stale_blocks().await;
        if settings.is_read_only {
            return Ok(());
        }
        barrier.wait().await?;
        if is_leader {
            let mut eras = doubts.eras(dirs.epoch);
            if doubts.lacks_tombstones.load(Relaxed) {
                eras.void_all_before(dirs.epoch);
            }
            // Until the manifest has the new eras, only the journals and the markers show that
            // blocks are stale, so those are cleared afterwards.
            if eras != doubts.eras {
                dirs.update_manifest(io, &self.ctx.buffers, |it| it.eras = eras).await?;
                dirs.check_all_writable()?;
            }
            if doubts.has_lost_changes.load(Relaxed) {
                for root in &dirs.roots {
                    Inventory::accept_losses(io, &root.path).await?;
                }
            }
        }
        barrier.wait().await?;
        if journal_len(settings) > 0 {
            match self.log.journal.reset().await {
                Err(error) if error.kind() == ErrorKind::DiskFull => {
                    doubts.lacks_journals.store(true, Relaxed)
                }
                outcome => outcome?,
            }
        }
        barrier.wait().await?;
        if doubts.lacks_journals.load(Relaxed) {
            self.log.journal.give_up();
        }
        if is_leader {
            let has_journals = journal_len(settings) > 0 && !doubts.lacks_journals.load(Relaxed);
            let journals = if has_journals { settings.placement.shards as u16 } else { 0 };
            io.sync_dir(&dirs.roots[0].path).await?;
            let run =
                |it: &mut Manifest| (it.cache.is_running, it.cache.journals) = (true, journals);
            dirs.update_manifest(&self.ctx.io, &self.ctx.buffers, run).await?;
            dirs.check_all_writable()?;
            journal::delete_extra(io, &dirs.roots[0].path, journals).await?;
        }
        barrier.wait().await
    }

    /// Drops the blocks that the eras or the journals invalidate. A void block needs a tombstone
    /// only if it hides an older protected put, since the manifest hides the rest.
    pub(super) async fn drop_stale_blocks(&self) {
        let superseded = self.superseded.take();
        let doubts = &self.store.doubts;
        let eras = doubts.eras(self.ctx.dirs.epoch);
        let is_suspect = |version: Serial| {
            version.epoch < eras.void_before || doubts.invalidated.contains(&version)
        };
        let (locations, mut stale, mut removed) =
            (&self.index.locations, Vec::<(SmolStr, _)>::new(), Vec::new());
        for stripe in 0..locations.stripes() {
            locations.scan(
                stripe,
                "",
                |it| is_suspect(it.version),
                |name, location| {
                    let version = location.version;
                    let is_void = match is_protected(name.id, location.extension()) {
                        true => version.epoch < eras.protected_void_before,
                        false => version.epoch < eras.void_before,
                    };
                    if name.namespace == Namespace::User
                        && (is_void || doubts.invalidated.contains(&version))
                    {
                        removed.extend(
                            (!is_void || superseded.contains(name.id)).then_some(stale.len()),
                        );
                        stale.push((name.id.into(), version));
                    }
                },
            );
            if stale.len() < BATCH && stripe + 1 < locations.stripes() {
                continue;
            }
            let (stale, removed) = (mem::take(&mut stale), mem::take(&mut removed));
            let removed = removed.iter().map(|&at| (&*stale[at].0, stale[at].1));
            if !self.ctx.settings.is_read_only
                && let Err(error) =
                    self.writer.write_tombstones(removed, Priority::Compaction(0), |_| ()).await
            {
                tracing::warn!(%error, "the next open will drop every block that the cache has now");
                doubts.lacks_tombstones.store(true, Relaxed);
            }
            stale.iter().for_each(|(id, version)| self.index.forget(id, *version));
            yield_now().await;
        }
    }

    /// What recovery found, and any damage to the headers of the sealed segments now.
    pub async fn audit(&self) -> Result<Vec<Finding>> {
        let mut findings = self.findings();
        for segment in self.ctx.all_segments() {
            findings.extend(self.audit_segment(&segment).await?);
        }
        Ok(findings)
    }

    /// Compacts every segment that an audit finds fault with, accepts what is lost for good, and
    /// returns the faults.
    pub async fn repair(&self) -> Result<Vec<Finding>> {
        self.ctx.check_changeable()?;
        let _guard = self.compactor.lock.lock().await;
        let mut findings = self.findings();
        for segment in self.ctx.all_segments() {
            let faults = self.audit_segment(&segment).await?;
            if !faults.is_empty() || segment.phase.get() == Phase::Stuck {
                self.ctx.dirs.check_writable(segment.file.dir)?;
                // A block that the device cannot read stays, and so does its segment.
                self.compactor.compact_or_skip(&segment).await?;
            }
            findings.extend(faults);
        }
        if self.ctx.shard == 0 && self.ctx.is_persistent() {
            for root in &self.ctx.dirs.roots {
                Inventory::accept_losses(&self.ctx.io, &root.path).await?;
            }
        }
        self.findings.take();
        Ok(findings)
    }

    async fn audit_segment(&self, segment: &Rc<Segment>) -> Result<Vec<Finding>> {
        if !matches!(segment.phase.get(), Phase::Sealed | Phase::Stuck) {
            return Ok(Vec::new());
        }
        let _hold = Hold::for_reading(segment.clone());
        let descriptor = self.ctx.open_segment(&segment.file).await?;
        SegmentReader::of(&self.ctx, &segment.file, &descriptor.file).audit().await
    }
}
