//! Scratch folders, and the three ways they go: with their engine, at exit, or at the next open.

#![allow(unsafe_code)]

use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, io, mem, process};

use parking_lot::Mutex;

use super::lock::FolderLock;
use super::op::Access;

pub(crate) const PREFIX: &str = "blockmgr-";

/// Spark's own folders have the same kind of name. This file tells ours from them.
const MARKER: &str = ".blockyard-scratch";

/// At exit the shards still run, and can add a file to a folder that is being emptied.
const DELETE_ATTEMPTS: usize = 100;

/// The folders that this process must delete when it exits.
static LIVE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// The process that [`LIVE`] belongs to. A forked child inherits the list, but not the folders.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Creates and locks a fresh folder in `dir`, after sweeping those whose owners died.
pub(super) fn create(dir: &Path, access: Access) -> io::Result<(PathBuf, FolderLock)> {
    sweep(dir)?;
    let path = dir.join(format!("{PREFIX}{}", uuid::Uuid::new_v4()));
    delete_at_exit(&path);
    let make = || -> io::Result<FolderLock> {
        fs::DirBuilder::new().mode(access.folder_mode()).create(&path)?;
        // Locked before it is marked, so that no sweep can take it for abandoned.
        let lock = FolderLock::try_take(&path, access)?.ok_or(io::ErrorKind::ResourceBusy)?;
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(access.file_mode())
            .open(path.join(MARKER))?;
        Ok(lock)
    };
    let lock = make().inspect_err(|_| drop(delete(&path)))?;
    Ok((path, lock))
}

pub(super) fn delete(folder: &Path) -> io::Result<()> {
    let mut outcome = Ok(());
    for _ in 0..DELETE_ATTEMPTS {
        outcome =
            delete_once(folder).or_else(|cause| if folder.exists() { Err(cause) } else { Ok(()) });
        let raced = [io::ErrorKind::DirectoryNotEmpty, io::ErrorKind::NotFound];
        if !outcome.as_ref().is_err_and(|cause| raced.contains(&cause.kind())) {
            break;
        }
    }
    LIVE.lock().retain(|live| live != folder);
    outcome
}

/// The marker goes last, so that a folder whose deletion is cut short still gets swept.
fn delete_once(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        } else if entry.file_name() != MARKER {
            fs::remove_file(entry.path())?;
        }
    }
    fs::remove_dir_all(folder)
}

fn sweep(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)?.flatten() {
        let path = entry.path();
        let is_ours = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && path.join(MARKER).is_file();
        // The lock goes at once: its owner is dead, and NFS cannot delete a file that is open.
        if is_ours && FolderLock::try_take(&path, Access::Private).is_ok_and(|lock| lock.is_some())
        {
            match delete(&path) {
                Ok(()) => tracing::info!(?path, "swept a dead process's scratch store"),
                Err(error) => {
                    tracing::warn!(?path, %error, "cannot sweep a dead process's scratch store")
                }
            }
        }
    }
    Ok(())
}

fn delete_at_exit(folder: &Path) {
    extern "C" fn delete_all() {
        if OWNER.load(Ordering::Relaxed) == process::id() {
            let folders = mem::take(&mut *LIVE.lock());
            folders.iter().for_each(|folder| drop(delete(folder)));
        }
    }

    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        // SAFETY: the hook is a plain function that does not unwind.
        unsafe { libc::atexit(delete_all) };
    });
    let mut live = LIVE.lock();
    if OWNER.swap(process::id(), Ordering::Relaxed) != process::id() {
        live.clear();
    }
    live.push(folder.to_owned());
}
