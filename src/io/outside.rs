//! What callers' threads do to a store's folders themselves, for files that callers write.

use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Access;
use crate::{Error, Result};

/// Creates `folder` unless it exists. Its parent must: a stopped scratch store stays deleted.
pub(crate) fn ensure_folder(folder: &Path, access: Access) -> Result<()> {
    if access == Access::ReadOnly {
        return Err(Error::invalid_input("the store was opened read-only"));
    }
    match fs::DirBuilder::new().mode(access.folder_mode()).create(folder) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
            Err(Error::io("create the directory", cause).at(folder))
        }
        _ => Ok(()),
    }
}

pub(crate) fn create_empty_file(path: &Path, access: Access) -> Result<()> {
    let created =
        fs::File::options().write(true).create_new(true).mode(access.file_mode()).open(path);
    created.map(drop).map_err(|cause| Error::io("create", cause).at(path))
}

/// The access that makes new files as private as `folder` is.
pub(crate) fn access_like(folder: &Path) -> Result<Access> {
    let mode = folder.metadata().map_err(|cause| Error::io("inspect", cause).at(folder))?.mode();
    Ok(if mode & 0o077 == 0 { Access::Private } else { Access::Shared })
}

/// Up to `len` bytes from the start of a file, if it can be read.
pub(crate) fn read_start(path: &Path, len: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path).ok()?.take(len).read_to_end(&mut bytes).ok().map(|_| bytes)
}

/// Deletes a file, if it exists.
pub(crate) fn delete_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Error::io("delete", cause).at(path))
        }
        _ => Ok(()),
    }
}

/// The files in the folders that lie directly in `root`.
pub(crate) fn files_in_folders(root: &Path) -> Result<Vec<PathBuf>> {
    let entries = |folder: &Path| {
        let paths = fs::read_dir(folder).and_then(|list| list.map(|it| Ok(it?.path())).collect());
        paths.map_err(|cause| Error::io("list", cause).at(folder))
    };
    let (folders, mut files): (Vec<PathBuf>, _) = (entries(root)?, Vec::new());
    for folder in folders.iter().filter(|path| path.is_dir()) {
        files.extend(entries(folder)?);
    }
    Ok(files)
}

/// `path` with its links resolved, as far as it still exists.
pub(crate) fn real_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolve = |base: &Path| Some(base.canonicalize().ok()?.join(path.strip_prefix(base).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.clone())
}
