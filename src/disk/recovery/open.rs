//! Opening a store's directories: what one shard does, once, for all of them.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::disk::dirs::backup_folder::BackupFolder;
use crate::disk::dirs::inventory::Inventory;
use crate::disk::dirs::membership::Membership;
use crate::disk::dirs::{Directories, inventory};
use crate::disk::format::backup::FileName;
use crate::disk::format::names::{INVENTORY, SegmentName};
use crate::disk::format::{Eras, Manifest, MarkerState, Serial, names};
use crate::disk::log::journal;
use crate::disk::log::journal::journal_len;
use crate::disk::placement::Slot;
use crate::disk::read::scan::SegmentReader;
use crate::disk::segment::SegmentFile;
use crate::disk::settings::{DiskSettings, Durability};
use crate::disk::space::Pressure;
use crate::io::{Buffers, Io, Root};
use crate::limits::FULL_SIZE_SHARDS;
use crate::stats::{Finding, FindingKind};
use crate::{BlockKind, Result};

/// What the shards share of a store on disk, and what they must know of it to recover.
pub(crate) struct Store {
    pub dirs: Arc<Directories>,
    pub(in crate::disk) pressure: Arc<Pressure>,
    /// The pools of I/O buffers, which the shards take in turn.
    pub(in crate::disk) buffers: Vec<Arc<Buffers>>,
    pub(in crate::disk) doubts: Doubts,
    /// The segments that were there at open, oldest first.
    pub(in crate::disk) segments: Vec<Arc<SegmentFile>>,
    pub(in crate::disk) findings: Vec<Finding>,
    /// The blob files that were there at open, and that no shard has yet found a live record for.
    unclaimed: Mutex<BTreeMap<Serial, (usize, PathBuf)>>,
    /// The number of shards that have not finished their recovery.
    recovering: AtomicUsize,
    records_lost: AtomicBool,
}

/// The reasons to distrust a cache's blocks, which its shards collect while they open. Barriers
/// order the accesses to the flags.
#[derive(Default)]
pub(in crate::disk) struct Doubts {
    /// As the manifest had them.
    pub eras: Eras,
    /// The versions in the journals.
    pub invalidated: HashSet<Serial>,
    /// Some records or journal entries are lost.
    pub has_lost_changes: AtomicBool,
    /// Some records were written to another directory than their own, which had failed.
    pub has_failed_over: AtomicBool,
    /// A stale block could not be given the tombstone that it needs.
    pub lacks_tombstones: AtomicBool,
    /// Some shard could not make its journal.
    pub lacks_journals: AtomicBool,
}

impl Doubts {
    /// The eras, with all that has been found out so far.
    pub fn eras(&self, epoch: u32) -> Eras {
        let mut eras = self.eras;
        if self.has_lost_changes.load(Relaxed) {
            eras.void_before = epoch;
        }
        if self.has_failed_over.load(Relaxed) {
            eras.placed_since = epoch;
        }
        eras
    }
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
        let pools = 0..settings.placement.shards.min(FULL_SIZE_SHARDS);
        let pools = pools.map(|_| Buffers::new().map(Arc::new)).collect::<Result<Vec<_>>>()?;
        let buffers = pools[0].clone();
        let membership = match settings.durability {
            Durability::Scratch => None,
            _ => {
                for root in &roots {
                    BackupFolder { io, buffers: &buffers, root: &root.path }
                        .check_finished()
                        .await?;
                }
                Some(
                    Membership::check(io, &buffers, roots.clone(), settings, retired, entropy)
                        .await?,
                )
            }
        };
        let roots = membership.as_ref().map_or(roots, Membership::roots);
        let manifest = membership.as_ref().map(|it| it.manifest.clone());
        let dirs = Arc::new(Directories::new(roots, manifest, settings, entropy));
        let mut store = Self {
            pressure: Arc::new(Pressure::new(settings, dirs.space.clone())),
            dirs,
            buffers: pools,
            doubts: Doubts::default(),
            segments: Vec::new(),
            findings: Vec::new(),
            unclaimed: Mutex::default(),
            recovering: AtomicUsize::new(settings.placement.shards),
            records_lost: AtomicBool::new(false),
        };
        let Some(membership) = membership else {
            for dir in 0..store.dirs.roots.len() {
                io.create_dir(&store.dirs.segments_folder(dir)).await?;
            }
            return Ok(store);
        };
        for dir in 0..store.dirs.roots.len() {
            store.dirs.space.find_reserve(io, dir, settings.is_read_only).await?;
        }
        if !settings.is_read_only {
            membership.begin_epoch(io, &store.dirs.space).await?;
        }
        let is_used = |&dir: &usize| !settings.is_read_only || !membership.is_void(dir);
        for dir in (0..store.dirs.roots.len()).filter(is_used) {
            store.take_inventory(io, dir, settings).await?;
        }
        if let Some(loss) = store.findings.first().filter(|_| !settings.opens_with_lost_records()) {
            return Err(inventory::refusal(loss));
        }
        store.read_journals(io, &buffers, &membership.manifest, settings).await?;
        store.findings.extend(membership.findings);
        store.segments.sort_by_key(|file| file.serial);
        // A segment from another layout is shared by all shards, so it is sealed here, once.
        for file in store.segments.iter().filter(|file| file.owner.is_none()) {
            let opened = io.open(&file.path, store.dirs.mode(file.dir)).await?;
            let (buffers, settings, seed) = (&buffers, &settings, store.dirs.seed(file.serial));
            let reader = SegmentReader { io, buffers, file: &opened, seed, settings };
            store.findings.extend(reader.recover(file).await?.findings);
        }
        Ok(store)
    }

    async fn take_inventory(&mut self, io: &Io, dir: usize, settings: DiskSettings) -> Result<()> {
        let (root, folder) = (&self.dirs.roots[dir].path, self.dirs.segments_folder(dir));
        let backup = BackupFolder { io, buffers: &self.buffers[0], root };
        if !settings.is_read_only {
            backup.finish_commit().await?;
            backup.abandon().await?;
            io.create_dir(&folder).await?;
            io.create_dir(&root.join(INVENTORY)).await?;
            // A killed process may have left entries, or deletions, that a power loss would still undo.
            io.sync_dir(root).await?;
            io.sync_dir(&folder).await?;
        } else if let Some(files) = backup.committed_files().await? {
            files.into_iter().for_each(|(name, path)| self.add_file(dir, name, path, settings));
            return Ok(());
        }
        let mut inventory = Inventory::read(io, root).await?;
        for name in
            io.list_if_there(&folder).await?.iter().filter_map(|name| SegmentName::parse(name))
        {
            self.dirs.space.count_segments(dir, 1);
            let file = SegmentFile::new(name, dir, &self.dirs, settings.placement);
            self.segments
                .push(Arc::new(SegmentFile { marker_state: inventory.find(name), ..file }));
        }
        self.findings.extend(inventory.into_findings(&folder));
        let unclaimed = self.unclaimed.get_mut();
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
                    names::parse_blob_file(&name).map(|serial| (serial, (dir, folder.join(name)))),
                );
            }
        }
        Ok(())
    }

    /// Takes a file of a backup that is not in its place yet.
    fn add_file(&mut self, dir: usize, name: FileName, path: PathBuf, settings: DiskSettings) {
        match name {
            FileName::Segment(name) => {
                self.dirs.space.count_segments(dir, 1);
                let file = SegmentFile::new(name, dir, &self.dirs, settings.placement);
                let marker_state = Some(MarkerState::Sealed);
                self.segments.push(Arc::new(SegmentFile { path, marker_state, ..file }));
            }
            FileName::Blob(name) => _ = self.unclaimed.get_mut().insert(name, (dir, path)),
        }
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
        let journals = self.dirs.space.allotment();
        journals.set(journal_len(settings) * settings.placement.shards as u64);
        journals.abandon();
        let root = &self.dirs.roots[0];
        match journal::read_all(io, buffers, root, self.dirs.id, manifest.cache.journals).await? {
            Some(invalidated) => self.doubts.invalidated = invalidated,
            None => {
                let detail = "the last removals and replacements may be lost, as in a power loss, so the cache drops its evictable blocks";
                self.findings.push(Finding::new(FindingKind::TornTail, &root.path, detail.into()));
                *self.doubts.has_lost_changes.get_mut() = true;
            }
        }
        Ok(())
    }

    /// The directory and path of a blob file that a live record names.
    pub(in crate::disk) fn claim_file(&self, name: Serial) -> Option<(usize, PathBuf)> {
        self.unclaimed.lock().remove(&name)
    }

    /// Returns the blob files that no record names, to the last shard that finishes. If records
    /// were lost it returns none, because such a file may be all that is left of a block.
    pub(in crate::disk) fn finish_recovery(
        &self,
        records_lost: bool,
    ) -> BTreeMap<Serial, (usize, PathBuf)> {
        self.records_lost.fetch_or(records_lost, Ordering::Relaxed);
        let is_last = self.recovering.fetch_sub(1, Ordering::AcqRel) == 1;
        if !is_last || self.records_lost.load(Ordering::Relaxed) {
            return BTreeMap::new();
        }
        std::mem::take(&mut self.unclaimed.lock())
    }
}
