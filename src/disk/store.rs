//! Opening a store's directories: what one shard does, once, for all of them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use tokio::sync::Notify;

use super::census::{self, Census};
use super::eviction::Cache;
use super::format::manifest::Manifest;
use super::format::names::{self, CENSUS, SEGMENTS, SegmentName};
use super::format::{FORMAT_VERSION, Seed, Serial};
use super::journal::{self, journal_len};
use super::manifests::{ManifestFiles, mark_epoch};
use super::membership::Membership;
use super::placement::Slot;
use super::relief::Relief;
use super::scan::SegmentReader;
use super::segment::SegmentFile;
use super::site::Site;
use super::space::{Right, Space};
use super::stale::Doubts;
use super::{DiskSettings, Durability};
use crate::io::{Buffers, Io, OpenMode, Root};
use crate::stats::{Finding, FindingKind};
use crate::{BlockKind, Error, ErrorKind, Result};

/// What the shards share of a store on disk.
pub(crate) struct Store {
    pub(super) id: u128,
    pub(super) epoch: u32,
    /// `None` for a scratch store. It is locked while its files are written.
    manifest: tokio::sync::Mutex<Option<Manifest>>,
    /// The manifests still say format 1.
    needs_upgrade: AtomicBool,
    pub(super) doubts: Doubts,
    pub(super) cache: Option<Cache>,
    /// In the order of placement.
    pub roots: Vec<Root>,
    /// For each directory, the failed write or sync that stopped writes there.
    failures: Vec<OnceLock<Error>>,
    pub(super) space: Space,
    pub(super) relief: Relief,
    /// The segments that were there at open, oldest first.
    pub(super) segments: Vec<Arc<SegmentFile>>,
    pub(super) findings: Vec<Finding>,
    /// The own files that were there at open, and that no shard has yet found a live record for.
    unclaimed: Mutex<BTreeMap<Serial, (usize, PathBuf)>>,
    recovering: AtomicUsize,
    /// The shards that have not yet stopped cleanly.
    running: AtomicUsize,
    records_lost: AtomicBool,
    /// Wakes each shard's compactor.
    pub(super) compactors: Vec<Notify>,
}

impl Store {
    /// `entropy` names a new store and new directories.
    pub async fn open(
        io: &Io,
        roots: Vec<Root>,
        settings: DiskSettings,
        retired: &[PathBuf],
        entropy: u128,
    ) -> Result<Self> {
        let buffers = Buffers::new()?;
        let membership = match settings.durability {
            Durability::Scratch => None,
            _ => Some(
                Membership::check(io, &buffers, roots.clone(), settings, retired, entropy).await?,
            ),
        };
        let roots = membership.as_ref().map_or(roots, Membership::roots);
        let (manifest, shards) =
            (membership.as_ref().map(|it| &it.manifest), settings.placement.shards);
        let mut store = Self {
            id: manifest.map_or(entropy, |manifest| manifest.store),
            epoch: manifest.map_or(0, |manifest| manifest.epoch),
            manifest: manifest.cloned().into(),
            needs_upgrade: manifest.is_some_and(|manifest| manifest.format < FORMAT_VERSION).into(),
            doubts: Doubts::default(),
            cache: Cache::new(settings),
            failures: roots.iter().map(|_| OnceLock::new()).collect(),
            space: Space::new(settings, &roots),
            relief: Relief::new(shards),
            roots,
            segments: Vec::new(),
            findings: Vec::new(),
            unclaimed: Mutex::default(),
            recovering: AtomicUsize::new(shards),
            running: AtomicUsize::new(shards),
            records_lost: AtomicBool::new(false),
            compactors: (0..shards).map(|_| Notify::new()).collect(),
        };
        let Some(membership) = membership else {
            for dir in 0..store.roots.len() {
                io.create_dir(&store.segments_folder(dir)).await?;
            }
            return Ok(store);
        };
        for dir in 0..store.roots.len() {
            store.space.find_reserve(io, dir, settings.is_read_only).await?;
        }
        if !settings.is_read_only {
            membership.begin_epoch(io, &store.space).await?;
        }
        for dir in
            (0..store.roots.len()).filter(|&dir| !settings.is_read_only || !membership.is_void(dir))
        {
            store.take_inventory(io, dir, settings).await?;
        }
        if let Some(loss) = store.findings.first().filter(|_| !settings.opens_with_lost_records()) {
            return Err(census::refusal(loss));
        }
        store.read_journals(io, &buffers, &membership.manifest, settings).await?;
        store.findings.extend(membership.findings);
        store.segments.sort_by_key(|file| file.serial);
        // A segment of another layout has no one shard to seal it.
        for file in store.segments.iter().filter(|file| file.owner.is_none()) {
            let opened = io.open(&file.path, store.mode(file.dir)).await?;
            let reader = SegmentReader {
                io,
                buffers: &buffers,
                file: &opened,
                seed: store.seed(file.serial),
                settings: &settings,
            };
            store.findings.extend(reader.recover(file).await?.findings);
        }
        Ok(store)
    }

    async fn take_inventory(&mut self, io: &Io, dir: usize, settings: DiskSettings) -> Result<()> {
        let (root, folder) = (&self.roots[dir].path, self.segments_folder(dir));
        if !settings.is_read_only {
            io.create_dir(&folder).await?;
            io.create_dir(&root.join(CENSUS)).await?;
            // A killed process may have left entries, or deletions, that a power loss would still undo.
            io.sync_dir(root).await?;
            io.sync_dir(&folder).await?;
        }
        let mut census = Census::read(io, root).await?;
        for name in
            io.list_if_there(&folder).await?.iter().filter_map(|name| SegmentName::parse(name))
        {
            self.space.count_segments(dir, 1);
            let file = SegmentFile::new(name, dir, self, settings.placement);
            self.segments.push(Arc::new(SegmentFile { standing: census.find(name), ..file }));
        }
        self.findings.extend(census.into_findings(&folder));
        let unclaimed = self.unclaimed.get_mut().unwrap_or_else(PoisonError::into_inner);
        for slot in io.list(root).await?.into_iter().filter(|name| Slot::is_folder_name(name)) {
            let folder = root.join(slot);
            for name in io.list(&folder).await? {
                if let BlockKind::TempLocal { .. } | BlockKind::TempShuffle { .. } =
                    BlockKind::of(&name)
                    && !settings.is_read_only
                {
                    io.remove(&folder.join(&name)).await?;
                }
                unclaimed.extend(
                    names::parse_own_file(&name).map(|serial| (serial, (dir, folder.join(name)))),
                );
            }
        }
        Ok(())
    }

    async fn read_journals(
        &mut self,
        io: &Io,
        buffers: &Buffers,
        manifest: &Manifest,
        settings: DiskSettings,
    ) -> Result<()> {
        self.doubts.eras = manifest.eras;
        // A store that has opened keeps its journals, so they are charged for good.
        let journals = self.space.allotment();
        journals.set(journal_len(settings) * settings.placement.shards as u64);
        journals.abandon();
        let root = &self.roots[0];
        match journal::read_all(io, buffers, root, self.id, manifest.cache.journals).await? {
            Some(invalidated) => self.doubts.invalidated = invalidated,
            None => {
                let detail = "the last removals and replacements may be lost, as in a power loss, so the cache drops its evictable blocks";
                self.findings.push(Finding::new(
                    FindingKind::TornTail,
                    &root.path,
                    detail.to_owned(),
                ));
                *self.doubts.has_lost_changes.get_mut() = true;
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn needs_upgrade(&self) -> bool {
        self.needs_upgrade.load(Ordering::Acquire)
    }

    /// Moves the store to the newest format, which must be durable before its first such record.
    pub(super) async fn upgrade(&self, site: &Site) -> Result<()> {
        self.update_manifest(site, |manifest| manifest.format = FORMAT_VERSION).await?;
        self.needs_upgrade.store(false, Ordering::Release);
        Ok(())
    }

    /// Makes a change to the manifest durable in every directory that has not failed.
    pub(super) async fn update_manifest(
        &self,
        site: &Site,
        change: impl FnOnce(&mut Manifest),
    ) -> Result<()> {
        let mut current = self.manifest.lock().await;
        let Some(mut next) = current.clone() else { return Ok(()) };
        change(&mut next);
        if current.as_ref() == Some(&next) {
            return Ok(());
        }
        for (dir, member) in next.members.iter().enumerate() {
            let write = async || {
                self.check_in_place(dir)?;
                let files = ManifestFiles::read(&site.io, &site.buffers, &member.path).await?;
                files.replace(&site.io, &Manifest { dir: member.dir, ..next.clone() }).await
            };
            let written = self.space.with_reserve(&site.io, dir, Right::Relief(0), write).await;
            match written.map_err(|error| self.blame(dir, error)) {
                Err(error) if self.failure(dir).is_none() => return Err(error),
                _ => {}
            }
        }
        *current = Some(next);
        Ok(())
    }

    /// Notes that a shard has stopped with all that it wrote durable or refused. The last one records
    /// what the next open needs to know of that.
    pub(super) async fn finish_shard(&self, site: &Site) -> Result<()> {
        let failed = || (0..self.roots.len()).filter(|&dir| self.failure(dir).is_some()).count();
        // With two failures, the changes of one id may lie in any two directories.
        if self.running.fetch_sub(1, Ordering::AcqRel) > 1 || failed() > 1 {
            return Ok(());
        }
        // A further epoch tells a copy that was taken while the store ran from the directory itself.
        let marked = self.epoch.checked_add(1).filter(|_| self.roots.len() > 1 && failed() == 0);
        let stop = |manifest: &mut Manifest| {
            (manifest.cache.is_running, manifest.cache.journals) = (false, 0);
            manifest.epoch = marked.unwrap_or(manifest.epoch);
        };
        self.update_manifest(site, stop).await?;
        if let Some(epoch) = marked.filter(|_| failed() == 0) {
            for root in &self.roots {
                mark_epoch(&site.io, &root.path, epoch).await?;
            }
        }
        Ok(())
    }

    /// The bytes of all the store's files that count against its quota.
    pub fn used_bytes(&self) -> u64 {
        self.space.used()
    }

    pub fn reserve_bytes(&self, dir: usize) -> u64 {
        self.space.reserve_bytes(dir)
    }

    pub fn failure(&self, dir: usize) -> Option<&Error> {
        self.failures[dir].get()
    }

    pub(super) fn check_writable(&self, dir: usize) -> Result<()> {
        self.failure(dir).cloned().map_or(Ok(()), Err)
    }

    pub(super) fn check_all_writable(&self) -> Result<()> {
        (0..self.roots.len()).try_for_each(|dir| self.check_writable(dir))
    }

    /// Also fails `dir` if its folder is gone. Another store may have been made at its path.
    pub(super) fn check_in_place(&self, dir: usize) -> Result<()> {
        self.check_writable(dir)?;
        if self.roots[dir].is_in_place() { Ok(()) } else { Err(self.fail_as_deleted(dir)) }
    }

    pub(super) fn fail_as_deleted(&self, dir: usize) -> Error {
        let message = "the store's files here were deleted or moved while it was open";
        self.fail(dir, Error::new(ErrorKind::Io, message).at(&self.roots[dir].path))
    }

    /// Stops writes to `dir`. After a failed sync the kernel may have dropped the data, so a later
    /// sync that succeeds proves nothing.
    pub(super) fn fail(&self, dir: usize, error: Error) -> Error {
        if self.failures[dir].set(error.clone()).is_ok() {
            tracing::error!(%error, "writes to this directory have stopped");
        }
        error
    }

    pub(super) fn seed(&self, serial: Serial) -> Seed {
        Seed { store: self.id, serial }
    }

    pub(super) fn mode(&self, dir: usize) -> OpenMode {
        OpenMode { create: false, direct: self.roots[dir].direct_io }
    }

    pub(super) fn segments_folder(&self, dir: usize) -> PathBuf {
        self.roots[dir].path.join(SEGMENTS)
    }

    /// The directory and path of an own file that a live record names.
    pub(super) fn claim_file(&self, name: Serial) -> Option<(usize, PathBuf)> {
        self.unclaimed.lock().unwrap_or_else(PoisonError::into_inner).remove(&name)
    }

    /// Gives the last shard to recover the own files that nothing names. If records were lost, such
    /// a file may be all that is left of a block, so none is given.
    pub(super) fn finish_recovery(&self, records_lost: bool) -> BTreeMap<Serial, (usize, PathBuf)> {
        self.records_lost.fetch_or(records_lost, Ordering::Relaxed);
        let is_last = self.recovering.fetch_sub(1, Ordering::AcqRel) == 1;
        if !is_last || self.records_lost.load(Ordering::Relaxed) {
            return BTreeMap::new();
        }
        std::mem::take(&mut self.unclaimed.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
