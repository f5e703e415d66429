//! Taking sole possession of a store's folders, before any shard starts.

use std::fs;

use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use libc::{EXT4_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC};

use super::lock::FolderLock;
use super::op::{Access, Identity, identity, leads_to};
use super::{permissions, scratch};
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
    /// The free space that the filesystem may insist on before it makes or changes any file.
    pub metadata_bytes: u64,
    /// An id of the page cache that holds this folder's files. It changes whenever unwritten pages
    /// may have been lost, as at a reboot.
    pub page_cache: u128,
    /// The lock keeps the folder's inode from being reused. A simulated folder has none.
    pub identity: Option<Identity>,
}

impl Root {
    /// Whether the folder is still at its path.
    pub fn is_in_place(&self) -> bool {
        self.identity.is_none_or(|identity| leads_to(&self.path, identity))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ClaimKind {
    /// A fresh folder, deleted afterwards.
    Scratch,
    OpenOrCreate,
    OpenExisting,
}

/// The locks on a store's folders. Dropping it deletes a scratch store.
pub(crate) struct Claim {
    kind: ClaimKind,
    access: Access,
    roots: Vec<Root>,
    /// For each root, the permissions that a new file or folder gets there.
    new_modes: Vec<Option<u32>>,
    locks: Vec<FolderLock>,
    /// Directories made for a store that may yet fail to open, outermost first.
    created: Vec<PathBuf>,
}

impl Claim {
    pub fn take(
        dirs: &[PathBuf],
        kind: ClaimKind,
        access: Access,
        direct_io: bool,
    ) -> Result<Self> {
        let (roots, new_modes, locks, created) = Default::default();
        let mut claim = Self { kind, access, roots, new_modes, locks, created };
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
            let (path, lock) = match kind {
                ClaimKind::Scratch => {
                    scratch::create(dir, access).map_err(|cause| unusable(dir, cause))?
                }
                ClaimKind::OpenOrCreate | ClaimKind::OpenExisting => claim.lock_store(dir)?,
            };
            claim.locks.push(lock);
            let identity = path.metadata().ok().map(|metadata| identity(&metadata));
            let is_on = |filesystems| is_on(&path, filesystems);
            claim.roots.push(Root {
                // tmpfs takes `O_DIRECT`, but has no device to reach.
                direct_io: direct_io && !is_on(&[TMPFS_MAGIC]),
                overwrites_in_place: is_on(&[EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC]),
                // XFS wants about 200 KiB for a new file, and btrfs frees only whole extents.
                metadata_bytes: if is_on(&[EXT4_SUPER_MAGIC, TMPFS_MAGIC]) { 0 } else { 1 << 20 },
                page_cache: page_cache(identity),
                identity,
                path,
            });
        }
        for root in &mut claim.roots {
            let (is_direct, sample) = match access {
                Access::ReadOnly => (reads_directly(&root.path), None),
                _ => probe(&root.path, access).map_err(|cause| unusable(&root.path, cause))?,
            };
            if let Some(sample) = &sample {
                permissions::check_owner(&root.path, sample, access)?;
            }
            claim.new_modes.push(sample.map(|sample| sample.mode()));
            root.direct_io &= is_direct;
        }
        Ok(claim)
    }

    /// Why `dir` cannot hold a part of a store, if the fault is its own. It leaves nothing behind.
    pub fn fault_of(dir: &Path, kind: ClaimKind, access: Access) -> Option<Error> {
        let error = Self::take(&[dir.to_owned()], kind, access, false).err()?;
        let is_ours = error.is_host_limit();
        (error.path().is_some() && error.kind() != ErrorKind::InUse && !is_ours).then_some(error)
    }

    pub fn roots(&self) -> &[Root] {
        &self.roots
    }

    /// The store has opened, so what was made for it stays, and its files get their permissions.
    pub fn confirm(&mut self) {
        self.created.clear();
        self.locks.iter_mut().for_each(FolderLock::keep_file);
        for (root, new_mode) in self.roots.iter().zip(&self.new_modes) {
            let new_mode = if self.access == Access::Private { Some(0o700) } else { *new_mode };
            if let Some(Err(error)) = new_mode.map(|mode| permissions::apply(&root.path, mode)) {
                tracing::warn!(path = ?root.path, %error, "the store's permissions cannot be changed");
            }
        }
    }

    /// Deletes a scratch store, and lets others open a persistent one.
    pub fn release(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        // NFS and FUSE cannot delete a folder in which a file is open.
        self.locks.clear();
        for root in self.roots.drain(..).filter(|_| self.kind == ClaimKind::Scratch) {
            let deleted = scratch::delete(&root.path);
            outcome =
                outcome.and(deleted.map_err(|cause| Error::io("delete", cause).at(&root.path)));
        }
        for dir in self.created.drain(..).rev() {
            // This fails, rightly, if anything has been put there.
            let _ = fs::remove_dir(dir);
        }
        outcome
    }

    /// Makes sure that `dir` is a directory, and returns its real path and its identity.
    fn prepare(&mut self, dir: &Path) -> Result<(PathBuf, Identity)> {
        if dir.as_os_str().is_empty() {
            return Err(Error::invalid_config("a directory's path is empty"));
        }
        if dir.exists() && !dir.is_dir() {
            return Err(Error::invalid_config("is a file, not a directory").at(dir));
        }
        if self.kind == ClaimKind::OpenExisting
            && matches!(dir.join(STORE_FOLDER).try_exists(), Ok(false))
        {
            return Err(Error::new(ErrorKind::NoStore, "holds no store").at(dir));
        }
        let mut resolve = || -> io::Result<_> {
            self.create_dirs(&std::path::absolute(dir)?, 0o777)?;
            let real = dir.canonicalize()?;
            Ok((real.clone(), identity(&real.metadata()?)))
        };
        resolve().map_err(|cause| unusable(dir, cause))
    }

    fn create_dirs(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|dir| !dir.exists()).collect();
        for dir in missing.into_iter().rev() {
            match fs::DirBuilder::new().mode(mode).create(dir) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => continue,
                outcome => outcome?,
            }
            self.created.push(dir.to_owned());
            if let Some(parent) = dir.parent().filter(|_| self.kind != ClaimKind::Scratch) {
                fs::File::open(parent)?.sync_all()?;
            }
        }
        Ok(())
    }

    fn lock_store(&mut self, dir: &Path) -> Result<(PathBuf, FolderLock)> {
        let path = dir.join(STORE_FOLDER);
        self.create_dirs(&path, self.access.folder_mode()).map_err(|cause| unusable(dir, cause))?;
        match FolderLock::try_take(&path, self.access).map_err(|cause| unusable(&path, cause))? {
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

/// Makes a file in `folder` for a moment. It gives whether a real direct write works there, and the
/// file's owner and permissions if the disk has room for one.
fn probe(folder: &Path, access: Access) -> io::Result<(bool, Option<fs::Metadata>)> {
    let path = folder.join("probe");
    let open = |flags| {
        fs::File::options()
            .write(true)
            .create(true)
            .mode(access.folder_mode())
            .custom_flags(flags)
            .open(&path)
    };
    let _ = fs::remove_file(&path);
    let sample = match open(0).and_then(|file| file.metadata()) {
        // A full disk must still open, to serve reads and removes.
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)) => {
            return Ok((false, None));
        }
        sample => sample?,
    };
    let written =
        open(libc::O_DIRECT).and_then(|mut file| file.write_all(&Piece::standalone(PAGE)?));
    let _ = fs::remove_file(&path);
    match written.as_ref().map_err(io::Error::raw_os_error) {
        Ok(()) => Ok((true, Some(sample))),
        Err(Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSPC | libc::EDQUOT)) => {
            Ok((false, Some(sample)))
        }
        Err(_) => written.map(|()| (false, None)),
    }
}

/// Whether a real direct read works on the first file in `folder` that has any bytes.
fn reads_directly(folder: &Path) -> bool {
    let read = |entry: io::Result<fs::DirEntry>| {
        let mut file = fs::File::options()
            .read(true)
            .custom_flags(libc::O_DIRECT | libc::O_NONBLOCK)
            .open(entry?.path())?;
        file.read(&mut Piece::standalone(PAGE)?)
    };
    fs::read_dir(folder).is_ok_and(|list| list.map(read).any(|count| matches!(count, Ok(1..))))
}

fn is_on(folder: &Path, filesystems: &[libc::c_long]) -> bool {
    let is_known = |kind| filesystems.iter().any(|&it| it as rustix::fs::FsWord == kind);
    rustix::fs::statfs(folder).is_ok_and(|filesystem| is_known(filesystem.f_type))
}

/// Names the boot, the folder's device, and that filesystem's time in the kernel where sysfs shows it.
/// A mount's own id would not do, since each container has another.
fn page_cache(folder: Option<Identity>) -> u128 {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    let boot = boot.and_then(|text| uuid::Uuid::try_parse(text.trim()).ok());
    let (Some(boot), Some((device, _))) = (boot, folder) else {
        return uuid::Uuid::new_v4().as_u128();
    };
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let disk = fs::read_link(format!("/sys/dev/block/{major}:{minor}")).unwrap_or_default();
    let entry = |kind| Path::new("/sys/fs").join(kind).join(disk.file_name()?).metadata().ok();
    let mounted =
        ["ext4", "xfs", "f2fs"].into_iter().find_map(entry).map_or(0, |entry| entry.ino());
    boot.as_u128() ^ (u128::from(device) << 64 | u128::from(mounted))
}

fn unusable(dir: &Path, cause: io::Error) -> Error {
    let error = Error::io("write to this directory", cause).at(dir);
    if error.kind() == ErrorKind::Io && !error.is_host_limit() {
        error.with_kind(ErrorKind::InvalidConfig)
    } else {
        error
    }
}
