//! One directory's two copies of the manifest, and its epoch marker.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use crate::disk::format::manifest::{Manifest, Unreadable};
use crate::disk::format::names::MANIFESTS;
use crate::disk::format::{FORMAT_VERSION, names};
use crate::io::{Buffers, File, Io, OpenMode};
use crate::limits::MAX_DIRS;
use crate::{Error, ErrorKind, Result};

/// Room for the most directories, each with the longest path.
const MAX_MANIFEST_BYTES: u64 = 4200 * MAX_DIRS as u64;

const MAX_READS: usize = 4;

pub(in crate::disk) struct ManifestFiles {
    root: PathBuf,
    /// The newer of the intact copies.
    pub manifest: Option<Manifest>,
    /// A copy that is missing, damaged or unreadable.
    pub damaged: Option<PathBuf>,
    /// The copy to overwrite last, because it is the one to fall back on.
    best_copy: usize,
    /// The other copy cannot be read, so it cannot be changed in place either.
    is_other_unreadable: bool,
}

impl ManifestFiles {
    pub async fn read(io: &Io, buffers: &Buffers, root: &Path) -> Result<Self> {
        let mut files = Self {
            root: root.to_owned(),
            manifest: None,
            damaged: None,
            best_copy: 0,
            is_other_unreadable: false,
        };
        let mut read_error = None;
        for (copy, path) in MANIFESTS.map(|name| root.join(name)).into_iter().enumerate() {
            let outcome = read_copy(io, buffers, &path).await;
            let too_new = |message: String| Error::new(ErrorKind::Unsupported, message).at(&path);
            match outcome {
                Ok(Ok(manifest)) => {
                    if files.manifest.as_ref().is_none_or(|best| best.epoch < manifest.epoch) {
                        (files.manifest, files.best_copy) = (Some(manifest), copy);
                    }
                }
                Ok(Err(Unreadable::Damaged)) => files.damaged = Some(path),
                Ok(Err(Unreadable::Version(version))) => {
                    return Err(too_new(format!(
                        "has format version {version}; this release reads up to {FORMAT_VERSION}"
                    )));
                }
                Ok(Err(Unreadable::Codecs(codecs))) => {
                    return Err(too_new(format!(
                        "uses codecs ({codecs:#b}) that this release cannot read"
                    )));
                }
                Err(error) if error.is_device_fault() => {
                    (files.damaged, read_error) = (Some(path), Some(error))
                }
                Err(error) => return Err(error),
            }
        }
        files.is_other_unreadable = read_error.is_some();
        read_error.filter(|_| files.manifest.is_none()).map_or(Ok(files), Err)
    }

    /// Rewrites and syncs the copy to fall back on, and syncs the names of both. What the open read
    /// may have existed only in the page cache, after a kill or a failed sync.
    pub async fn secure(&self, io: &Io, manifest: &Manifest) -> Result<()> {
        self.write_copy(io, self.best_copy, manifest).await?;
        if self.is_other_unreadable {
            io.remove(&self.root.join(MANIFESTS[1 - self.best_copy])).await?;
        }
        self.open_copy(io, 1 - self.best_copy).await?;
        io.sync_dir(&self.root).await
    }

    /// Overwrites one copy after the other in place, which needs no new name.
    pub async fn replace(&self, io: &Io, manifest: &Manifest) -> Result<()> {
        self.write_copy(io, 1 - self.best_copy, manifest).await?;
        self.write_copy(io, self.best_copy, manifest).await
    }

    async fn write_copy(&self, io: &Io, copy: usize, manifest: &Manifest) -> Result<()> {
        let file = self.open_copy(io, copy).await?;
        io.write(&file, 0, manifest.encode().into()).await?;
        io.sync(&file).await
    }

    async fn open_copy(&self, io: &Io, copy: usize) -> Result<File> {
        let mode = OpenMode { create: true, direct: false };
        io.open(&self.root.join(MANIFESTS[copy]), mode).await
    }
}

/// Records that every directory's manifest has reached `epoch`. One that is later found with an
/// earlier manifest has been put back from a copy.
pub(in crate::disk) async fn mark_epoch(io: &Io, root: &Path, epoch: u32) -> Result<()> {
    let marker = root.join(names::epoch_marker(epoch));
    let listed = io.list(root).await?;
    let marked = match listed.iter().rfind(|name| names::parse_epoch_marker(name).is_some()) {
        Some(old) => io.rename(&root.join(old), &marker).await,
        None => io.open(&marker, OpenMode { create: true, direct: false }).await.map(drop),
    };
    match marked {
        // A full disk must still open, and the name of the epoch's first segment also shows the
        // epoch.
        Err(error) if error.kind() == ErrorKind::DiskFull => Ok(()),
        Err(error) => Err(error),
        Ok(()) => io.sync_dir(root).await,
    }
}

/// One bad read may be the cable's fault, so a copy is damaged only if two reads give the same bytes.
async fn read_copy(
    io: &Io,
    buffers: &Buffers,
    path: &Path,
) -> Result<Result<Manifest, Unreadable>> {
    let read = async || {
        let file = io.open(path, OpenMode { create: false, direct: false }).await?;
        let len = io.len(&file).await?.min(MAX_MANIFEST_BYTES);
        let (buffer, count) = io.read(&file, 0, buffers.take(len as usize)?).await?;
        Ok::<_, Error>(buffer[..count].to_vec())
    };
    let mut last = None;
    let mut failure =
        Error::new(ErrorKind::Io, "the device gives other bytes at each read").at(path);
    for _ in 0..MAX_READS {
        match read().await {
            Ok(bytes) => match Manifest::decode(&bytes) {
                Err(Unreadable::Damaged) if last.as_ref() != Some(&bytes) => last = Some(bytes),
                decoded => return Ok(decoded),
            },
            Err(error) if error.is_os(NotFound) => return Ok(Err(Unreadable::Damaged)),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// The epoch and quota of the cache whose folder is `root`, if it is one. `read` gives the start of a
/// file. This takes no lock, so the open checks it again.
pub(crate) fn remembered_quota(
    root: &Path,
    read: impl Fn(&Path, u64) -> Option<Vec<u8>>,
) -> Option<(u32, u64)> {
    let copies = MANIFESTS.iter().filter_map(|name| read(&root.join(name), MAX_MANIFEST_BYTES));
    let manifests = copies.filter_map(|bytes| Manifest::decode(&bytes).ok());
    manifests.filter_map(|manifest| Some((manifest.epoch, manifest.cache.quota?))).max()
}
