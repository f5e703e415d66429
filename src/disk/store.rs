//! Opening a store's directories: what one shard does, once, for all of them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use tokio::sync::Notify;

use super::census::Census;
use super::eviction::Cache;
use super::format::names::{self, CENSUS, SEGMENTS, SegmentName};
use super::format::{Seed, Serial};
use super::membership::{self, Membership};
use super::placement::Slot;
use super::relief::Relief;
use super::scan::SegmentReader;
use super::segment::SegmentFile;
use super::space::Space;
use super::{DiskSettings, Durability};
use crate::io::{Buffers, Io, OpenMode, Root};
use crate::stats::Finding;
use crate::{BlockKind, Error, Result};

/// What the shards share of a store on disk.
pub(crate) struct Store {
    pub(super) id: u128,
    pub(super) epoch: u32,
    /// Evictable blocks from earlier epochs may have been replaced in a directory that was lost.
    pub(super) void_before: u32,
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
    /// The shards that have not yet charged all their files to the quota.
    counting: AtomicUsize,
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
        let persistent = settings.durability != Durability::Scratch;
        let Membership { store, epoch, void_before, roots, findings } = match persistent {
            true => {
                membership::begin_epoch(io, &buffers, roots, settings, retired, entropy).await?
            }
            false => {
                Membership { store: entropy, epoch: 0, void_before: 0, roots, findings: Vec::new() }
            }
        };
        let shards = settings.placement.shards;
        let mut store = Self {
            id: store,
            epoch,
            void_before,
            cache: Cache::new(settings),
            failures: roots.iter().map(|_| OnceLock::new()).collect(),
            space: Space::new(settings, &roots),
            relief: Relief::new(shards),
            roots,
            segments: Vec::new(),
            findings,
            unclaimed: Mutex::default(),
            recovering: AtomicUsize::new(shards),
            counting: AtomicUsize::new(shards),
            records_lost: AtomicBool::new(false),
            compactors: (0..shards).map(|_| Notify::new()).collect(),
        };
        for dir in 0..store.roots.len() {
            io.create_dir(&store.segments_folder(dir)).await?;
            if persistent {
                store.take_inventory(io, dir, settings).await?;
            }
        }
        store.segments.sort_by_key(|file| file.serial);
        // A segment of another layout has no one shard to seal it.
        for file in store.segments.iter().filter(|file| file.owner.is_none()) {
            let opened = io.open(&file.path, store.mode(file.dir)).await?;
            let reader = SegmentReader {
                io,
                buffers: &buffers,
                file: &opened,
                seed: store.seed(file.serial),
            };
            store.findings.extend(reader.recover(file).await?.findings);
        }
        Ok(store)
    }

    async fn take_inventory(&mut self, io: &Io, dir: usize, settings: DiskSettings) -> Result<()> {
        let (root, folder) = (&self.roots[dir].path, self.segments_folder(dir));
        io.create_dir(&root.join(CENSUS)).await?;
        // A killed process may have left entries, or deletions, that a power loss would still undo.
        io.sync_dir(root).await?;
        io.sync_dir(&folder).await?;
        let mut census = Census::read(io, root).await?;
        for name in io.list(&folder).await?.iter().filter_map(|name| SegmentName::parse(name)) {
            self.space.count_segments(dir, 1);
            let file = SegmentFile::new(name, dir, self, settings.placement);
            self.segments.push(Arc::new(SegmentFile { standing: census.find(name), ..file }));
        }
        self.findings.extend(census.into_findings(&folder));
        self.space.find_reserve(io, dir).await?;
        let unclaimed = self.unclaimed.get_mut().unwrap_or_else(PoisonError::into_inner);
        for slot in io.list(root).await?.into_iter().filter(|name| Slot::is_folder_name(name)) {
            let folder = root.join(slot);
            for name in io.list(&folder).await? {
                if let BlockKind::TempLocal { .. } | BlockKind::TempShuffle { .. } =
                    BlockKind::of(&name)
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

    pub(super) fn finish_counting(&self) {
        self.counting.fetch_sub(1, Ordering::AcqRel);
        self.compactors.iter().for_each(Notify::notify_one);
    }

    pub(super) fn is_counted(&self) -> bool {
        self.counting.load(Ordering::Acquire) == 0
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
