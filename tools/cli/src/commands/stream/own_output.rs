//! The files that this command writes, which it must not also follow.

use std::fs::{self, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::files::is_batch_name;

/// Picks stdout, stderr and the batches in `out`, which need not exist yet.
pub fn recogniser(out: Option<PathBuf>) -> impl Fn(&Path, &Metadata) -> bool {
    let streams = [io::stdout().as_fd(), io::stderr().as_fd()]
        .map(|stream| rustix::fs::fstat(stream).ok().map(|it| (it.st_dev, it.st_ino)));
    let resolved = OnceLock::new();
    move |path, metadata| {
        let out = resolved.get_or_init(|| fs::canonicalize(out.as_ref()?).ok());
        streams.contains(&Some((metadata.dev(), metadata.ino())))
            || (path.parent() == out.as_deref() && path.file_name().is_some_and(is_batch_name))
    }
}
