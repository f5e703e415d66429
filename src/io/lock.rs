//! The lock on a store's folder. The kernel lets go of it if the process dies.

use std::fs::{self, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::op::{Access, identity, leads_to};

const LOCK_FILE: &str = "lock";

/// A `flock` on a folder, and one on a file in it. NFS, SMB and FUSE share only the second with
/// other mounts. The first needs no free space, and is all that format 1's release takes.
pub(super) struct FolderLock {
    folder: fs::File,
    file: Option<fs::File>,
    /// The file, if it was made for this lock and goes with it.
    temporary: Option<PathBuf>,
}

impl FolderLock {
    /// `None` if someone else holds it. Read-only holders share it.
    pub fn try_take(path: &Path, access: Access) -> io::Result<Option<Self>> {
        let folder = fs::File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)?;
        let mut lock = Self { folder, file: None, temporary: None };
        if !try_lock(&lock.folder, access)? {
            return Ok(None);
        }
        let path = path.join(LOCK_FILE);
        let Some((file, is_new)) = open_lock_file(&path, access)? else { return Ok(Some(lock)) };
        // The last holder may have deleted the file since it was opened.
        let is_ours = try_lock(&file, access)? && leads_to(&path, identity(&file.metadata()?));
        (lock.file, lock.temporary) = (Some(file), (is_new && is_ours).then_some(path));
        Ok(is_ours.then_some(lock))
    }

    /// Leaves the file in place for later holders. An open that fails leaves nothing behind.
    pub fn keep_file(&mut self) {
        self.temporary = None;
    }
}

impl Drop for FolderLock {
    /// Closing would not be enough while a child, between fork and exec, shares the descriptors.
    fn drop(&mut self) {
        if let Some(path) = &self.temporary {
            let _ = fs::remove_file(path);
        }
        for file in self.file.iter().chain([&self.folder]) {
            let _ = file.unlock();
        }
    }
}

/// The file and whether it is new, or `None` if there is none and none can be made. A store must
/// still open on a full disk.
fn open_lock_file(path: &Path, access: Access) -> io::Result<Option<(fs::File, bool)>> {
    use io::ErrorKind::{NotFound, QuotaExceeded, StorageFull};
    let writes = access != Access::ReadOnly;
    let open = |create| {
        fs::File::options()
            .read(true)
            .write(writes)
            .create(create)
            .mode(access.file_mode())
            .open(path)
    };
    match open(false) {
        Err(cause) if cause.kind() == NotFound && !writes => Ok(None),
        Err(cause) if cause.kind() == NotFound => match open(true) {
            Err(cause) if matches!(cause.kind(), StorageFull | QuotaExceeded) => Ok(None),
            created => Ok(Some((created?, true))),
        },
        opened => Ok(Some((opened?, false))),
    }
}

fn try_lock(file: &fs::File, access: Access) -> io::Result<bool> {
    match if access == Access::ReadOnly { file.try_lock_shared() } else { file.try_lock() } {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}
