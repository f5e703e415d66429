//! The store's directories: which ones belong to it, and which have failed.
//!
//! [`Directories`] owns the manifest, the epoch and each directory's failure, and all shards share it. A
//! directory that has failed takes no writes until the next open. The epoch grows at each open, and is
//! durable in every directory before any record of that epoch is written.
//!
//! `membership` checks the directories at open, `manifests` reads and writes their manifests, and `inventory`
//! records which segments each should have. `backup_folder` replaces the files of a store that is a backup.
//! Any other part of the disk store may call this folder.

pub(super) mod backup_folder;
pub(super) mod inventory;
pub(super) mod manifests;
pub(super) mod membership;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use self::manifests::{ManifestFiles, mark_epoch};
use super::format::names::SEGMENTS;
use super::format::{FORMAT_VERSION, Manifest, Seed, Serial};
use super::placement::Slot;
use super::settings::DiskSettings;
use super::space::{Priority, Space};
use crate::activity::Activity;
use crate::io::{Buffers, Io, OpenMode, Root};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Directories {
    pub(super) id: u128,
    pub(super) epoch: u32,
    /// In the order of placement.
    pub roots: Vec<Root>,
    pub(super) space: Arc<Space>,
    /// The gets that read each directory.
    pub(super) reads: Vec<Activity>,
    /// How many logs are being synced in each directory.
    pub(super) syncing: Vec<AtomicUsize>,
    /// A backup is copying the files of a cut, and the store has not needed their space.
    pub(super) keeps_cut: AtomicBool,
    /// `None` for a scratch store. It is locked while its files are written.
    manifest: tokio::sync::Mutex<Option<Manifest>>,
    /// The manifests still say format 1.
    needs_upgrade: AtomicBool,
    /// For each directory, the failed write or sync that stopped writes there.
    failures: Vec<OnceLock<Error>>,
    /// The number of shards that have not yet stopped cleanly.
    running: AtomicUsize,
}

impl Directories {
    /// `entropy` is the id of a scratch store, which has no manifest.
    pub(super) fn new(
        roots: Vec<Root>,
        manifest: Option<Manifest>,
        settings: DiskSettings,
        entropy: u128,
    ) -> Self {
        Self {
            id: manifest.as_ref().map_or(entropy, |manifest| manifest.store),
            epoch: manifest.as_ref().map_or(0, |manifest| manifest.epoch),
            needs_upgrade: manifest.as_ref().is_some_and(|it| it.format < FORMAT_VERSION).into(),
            manifest: manifest.into(),
            keeps_cut: false.into(),
            failures: roots.iter().map(|_| OnceLock::new()).collect(),
            reads: roots.iter().map(|_| Activity::default()).collect(),
            syncing: roots.iter().map(|_| 0.into()).collect(),
            space: Arc::new(Space::new(settings, &roots)),
            running: settings.placement.shards.into(),
            roots,
        }
    }

    #[inline]
    pub(super) fn needs_upgrade(&self) -> bool {
        self.needs_upgrade.load(Ordering::Acquire)
    }

    pub(super) async fn manifest(&self) -> Option<Manifest> {
        self.manifest.lock().await.clone()
    }

    /// Whether the files of a backup's cut still stay. They are given up once space runs short.
    pub(super) fn can_keep_cut(&self) -> bool {
        if self.keeps_cut.load(Ordering::SeqCst) && self.space.shortage() > 0.0 {
            self.keeps_cut.store(false, Ordering::SeqCst);
        }
        self.keeps_cut.load(Ordering::SeqCst)
    }

    /// Moves the store to the newest format, which must be durable before its first such record.
    pub(super) async fn upgrade(&self, io: &Io, buffers: &Buffers) -> Result<()> {
        self.update_manifest(io, buffers, |manifest| manifest.format = FORMAT_VERSION).await?;
        self.needs_upgrade.store(false, Ordering::Release);
        Ok(())
    }

    /// Makes a change to the manifest durable in every directory that has not failed.
    pub(super) async fn update_manifest(
        &self,
        io: &Io,
        buffers: &Buffers,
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
                let files = ManifestFiles::read(io, buffers, &member.path).await?;
                files.replace(io, &Manifest { dir: member.dir, ..next.clone() }).await
            };
            let written = self.space.with_reserve(io, dir, Priority::Compaction(0), write).await;
            match written.map_err(|error| self.blame(dir, error)) {
                Err(error) if self.failure(dir).is_none() => return Err(error),
                _ => {}
            }
        }
        *current = Some(next);
        Ok(())
    }

    /// Notes that a shard has stopped, and that each of its changes is durable or was refused. The
    /// last shard records the clean stop in the manifest.
    pub(super) async fn finish_shard(&self, io: &Io, buffers: &Buffers) -> Result<()> {
        let failed = || (0..self.roots.len()).filter(|&dir| self.failure(dir).is_some()).count();
        // After two failures, an id's changes may be in any directory, so the stop does not count
        // as clean.
        if self.running.fetch_sub(1, Ordering::AcqRel) > 1 || failed() > 1 {
            return Ok(());
        }
        // A clean stop takes one more epoch, so a copy that was made while the store ran is seen to
        // be older.
        let marked = self.epoch.checked_add(1).filter(|_| self.roots.len() > 1 && failed() == 0);
        let stop = |manifest: &mut Manifest| {
            (manifest.cache.is_running, manifest.cache.journals) = (false, 0);
            manifest.epoch = marked.unwrap_or(manifest.epoch);
        };
        self.update_manifest(io, buffers, stop).await?;
        if let Some(epoch) = marked.filter(|_| failed() == 0) {
            for root in &self.roots {
                mark_epoch(io, &root.path, epoch).await?;
            }
        }
        Ok(())
    }

    /// The bytes of all the store's files that count against its quota.
    pub fn used_bytes(&self) -> u64 {
        self.space.used()
    }

    pub fn quota(&self) -> u64 {
        self.space.quota()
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

    /// Checks that `dir` is writable, and fails it if its folder is gone. Another store may now be
    /// at that path.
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
            // However full it is, that no longer limits the others.
            self.space.note_freed(dir, u64::MAX);
        }
        error
    }

    /// Takes `dir` out of use if `error`, from creating or writing a file there, is its fault.
    pub(super) fn blame(&self, dir: usize, error: Error) -> Error {
        use std::io::ErrorKind::{
            ExecutableFileBusy, PermissionDenied, ResourceBusy, TooManyLinks,
        };
        let refusals = [PermissionDenied, ResourceBusy, ExecutableFileBusy, TooManyLinks];
        let may_pass = refusals.into_iter().any(|it| error.is_os(it));
        if error.is_device_fault() && !may_pass { self.fail(dir, error) } else { error }
    }

    /// Returns `slot`, or the same sub-directory of a healthy directory if that one has failed.
    pub(super) fn healthy_slot(&self, slot: Slot) -> Result<Slot> {
        let Some(failure) = self.failure(slot.dir) else { return Ok(slot) };
        let healthy: Vec<_> =
            (0..self.roots.len()).filter(|&dir| self.failure(dir).is_none()).collect();
        match healthy.len() {
            0 => Err(failure.clone()),
            count => Ok(Slot { dir: healthy[slot.sub_dir % count], ..slot }),
        }
    }

    /// Runs `attempt` on `slot`, and again elsewhere for as long as it finds a directory failing.
    pub(super) async fn with_failover<T>(
        &self,
        slot: Slot,
        mut attempt: impl AsyncFnMut(Slot) -> Result<T>,
    ) -> Result<T> {
        loop {
            let slot = self.healthy_slot(slot)?;
            match attempt(slot).await.map_err(|error| self.blame(slot.dir, error)) {
                Err(_) if self.failure(slot.dir).is_some() => continue,
                outcome => return outcome,
            }
        }
    }

    /// Reclassifies a read's error as `Lost` if the device is at fault, and leaves damage as
    /// `Corrupt`.
    pub(super) fn explain_read(&self, dir: usize, error: Error) -> Error {
        let has_failed = error.kind() == ErrorKind::Corrupt && self.failure(dir).is_some();
        if has_failed || error.is_device_fault() { error.with_kind(ErrorKind::Lost) } else { error }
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
}
