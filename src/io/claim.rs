//! Taking sole possession of a store's folders, before any shard starts.

use std::fs::{self, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::scratch;
use crate::arena::{PAGE, Piece};
use crate::{Error, ErrorKind, Result};

/// A persistent store's folder, inside each configured directory.
pub(crate) const STORE_FOLDER: &str = "blockyard-store";

/// The folder that holds a store's files in one local directory.
#[derive(Clone)]
pub(crate) struct Root {
    pub path: PathBuf,
    pub direct_io: bool,
    /// Whether space that has been written once can be written again with no change to metadata.
    pub overwrites_in_place: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tenure {
    /// A fresh folder, deleted afterwards.
    Scratch,
    OpenOrCreate,
    OpenExisting,
}

/// The locks on a store's folders. Dropping it deletes a scratch store.
pub(crate) struct Claim {
    tenure: Tenure,
    roots: Vec<Root>,
    locks: Vec<FolderLock>,
    /// Directories made for a store that may yet fail to open, outermost first.
    created: Vec<PathBuf>,
}

impl Claim {
    pub fn take(dirs: &[PathBuf], tenure: Tenure, direct_io: bool) -> Result<Self> {
        let mut claim = Self { tenure, roots: Vec::new(), locks: Vec::new(), created: Vec::new() };
        let mut seen = Vec::new();
        for dir in dirs {
            let (dir, identity) = claim.prepare(dir)?;
            if let Some((first, _)) = seen.iter().find(|(_, other)| *other == identity) {
                return Err(
                    Error::invalid_config(format!("is given twice, also as {first:?}")).at(&dir)
                );
            }
            seen.push((dir, identity));
        }
        for (dir, _) in &seen {
            let (path, lock) = match tenure {
                Tenure::Scratch => scratch::create(dir).map_err(|cause| unusable(dir, cause))?,
                Tenure::OpenOrCreate | Tenure::OpenExisting => claim.lock_store(dir)?,
            };
            claim.locks.push(lock);
            claim.roots.push(Root { path, direct_io: false, overwrites_in_place: false });
        }
        for root in &mut claim.roots {
            let supported =
                probe_direct_io(&root.path).map_err(|cause| unusable(&root.path, cause))?;
            root.direct_io = direct_io && supported;
            root.overwrites_in_place = overwrites_in_place(&root.path);
        }
        Ok(claim)
    }

    /// Why `dir` cannot hold a part of a store, if the fault is its own. It leaves nothing behind.
    pub fn fault_of(dir: &Path, tenure: Tenure) -> Option<Error> {
        let error = Self::take(&[dir.to_owned()], tenure, false).err()?;
        let code = error.io_error().and_then(io::Error::raw_os_error);
        let is_ours = matches!(code, Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM));
        (error.path().is_some() && error.kind() != ErrorKind::InUse && !is_ours).then_some(error)
    }

    pub fn roots(&self) -> &[Root] {
        &self.roots
    }

    /// The store has opened, so the directories made for it stay.
    pub fn confirm(&mut self) {
        self.created.clear();
    }

    /// Deletes a scratch store, and lets others open a persistent one.
    pub fn release(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for root in self.roots.drain(..).filter(|_| self.tenure == Tenure::Scratch) {
            let deleted = scratch::delete(&root.path);
            outcome =
                outcome.and(deleted.map_err(|cause| Error::io("delete", cause).at(&root.path)));
        }
        for dir in self.created.drain(..).rev() {
            // This fails, rightly, if anything has been put there.
            let _ = fs::remove_dir(dir);
        }
        self.locks.clear();
        outcome
    }

    /// Makes sure that `dir` is a directory, and returns its real path and its identity.
    fn prepare(&mut self, dir: &Path) -> Result<(PathBuf, (u64, u64))> {
        if dir.as_os_str().is_empty() {
            return Err(Error::invalid_config("a directory's path is empty"));
        }
        if dir.exists() && !dir.is_dir() {
            return Err(Error::invalid_config("is a file, not a directory").at(dir));
        }
        if self.tenure == Tenure::OpenExisting
            && matches!(dir.join(STORE_FOLDER).try_exists(), Ok(false))
        {
            return Err(Error::new(ErrorKind::NoStore, "holds no store").at(dir));
        }
        let mut resolve = || -> io::Result<_> {
            self.create_dirs(&std::path::absolute(dir)?)?;
            let real = dir.canonicalize()?;
            let metadata = real.metadata()?;
            Ok((real, (metadata.dev(), metadata.ino())))
        };
        resolve().map_err(|cause| unusable(dir, cause))
    }

    fn create_dirs(&mut self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|dir| !dir.exists()).collect();
        for dir in missing.into_iter().rev() {
            match fs::create_dir(dir) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => continue,
                outcome => outcome?,
            }
            self.created.push(dir.to_owned());
            if let Some(parent) = dir.parent().filter(|_| self.tenure != Tenure::Scratch) {
                fs::File::open(parent)?.sync_all()?;
            }
        }
        Ok(())
    }

    fn lock_store(&mut self, dir: &Path) -> Result<(PathBuf, FolderLock)> {
        let path = dir.join(STORE_FOLDER);
        self.create_dirs(&path).map_err(|cause| unusable(dir, cause))?;
        match FolderLock::try_take(&path).map_err(|cause| unusable(&path, cause))? {
            Some(lock) => Ok((path, lock)),
            None => {
                // The holder may have begun to use a folder that we made.
                self.created.retain(|created| !path.starts_with(created));
                Err(Error::new(ErrorKind::InUse, "the store is in use by another engine").at(&path))
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Err(error) = self.release() {
            tracing::warn!(%error, "a scratch store was left behind");
        }
    }
}

/// An exclusive `flock` on a folder. The kernel lets go of it if the process dies.
pub(super) struct FolderLock(fs::File);

impl FolderLock {
    /// `None` if someone else holds it.
    pub fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let folder = fs::File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(Self(folder))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    }
}

impl Drop for FolderLock {
    /// Closing would not be enough while a child, between fork and exec, shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Whether a real direct write works in `folder`. It fails if nothing can be written there.
fn probe_direct_io(folder: &Path) -> io::Result<bool> {
    let path = folder.join("probe");
    let open = |flags| fs::File::options().write(true).create(true).custom_flags(flags).open(&path);
    let written =
        open(libc::O_DIRECT).and_then(|mut file| file.write_all(&Piece::standalone(PAGE)?));
    let _ = fs::remove_file(&path);
    match written {
        // tmpfs takes the flag, but has no device to reach.
        Ok(()) => Ok(rustix::fs::statfs(folder)?.f_type != libc::TMPFS_MAGIC as rustix::fs::FsWord),
        Err(cause) => match cause.raw_os_error() {
            // A full disk must still open, to serve reads.
            Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSPC | libc::EDQUOT) => Ok(false),
            _ => Err(cause),
        },
    }
}

fn overwrites_in_place(folder: &Path) -> bool {
    let known = [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC].map(|it| it as rustix::fs::FsWord);
    rustix::fs::statfs(folder).is_ok_and(|filesystem| known.contains(&filesystem.f_type))
}

fn unusable(dir: &Path, cause: io::Error) -> Error {
    let error = Error::io("write to this directory", cause).at(dir);
    if error.kind() == ErrorKind::Io { error.with_kind(ErrorKind::InvalidConfig) } else { error }
}
