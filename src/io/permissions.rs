//! Who owns a store's files, and who else may use them.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use super::op::Access;
use crate::{Error, Result};

/// Refuses a writer whose files, like `sample`, the store's owner might be unable to use.
pub(super) fn check_owner(folder: &Path, sample: &fs::Metadata, access: Access) -> Result<()> {
    let owner = folder.metadata().map_err(|cause| Error::io("inspect", cause).at(folder))?.uid();
    let writer = sample.uid();
    // Others get into a shared store through its group, and root's files would have another.
    if writer == owner || (access == Access::Shared && writer != 0) {
        return Ok(());
    }
    let message = format!(
        "belongs to user {owner}, who could not use the files that user {writer} would add; \
         run as its owner, or open it read-only"
    );
    Err(Error::invalid_config(message).at(folder))
}

/// Makes a shared tree private, or a private one shared, as `new_mode` is. The folder goes last, so a
/// crash leaves the rest to the next open.
pub(super) fn apply(folder: &Path, new_mode: u32) -> io::Result<()> {
    let is_private = |mode: u32| mode & 0o077 == 0;
    match is_private(folder.metadata()?.mode()) == is_private(new_mode) {
        true => Ok(()),
        false => set_tree(folder, new_mode & 0o077),
    }
}

fn set_tree(path: &Path, others: u32) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            match set_tree(&entry?.path(), others) {
                // Compaction deletes files meanwhile.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                outcome => outcome?,
            }
        }
    } else if !metadata.is_file() {
        return Ok(());
    }
    let others = if metadata.is_dir() { others } else { others & 0o666 };
    fs::set_permissions(path, Permissions::from_mode(metadata.mode() & 0o7700 | others))
}
