//! The operations on files, and what a back end must do with them.

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::task::Context;

use bytes::Bytes;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, makedev, openat2, statx};

use crate::Error;
use crate::arena::Piece;

/// Carries out operations, in any order. It owns each one, buffer and all, until it completes.
pub(crate) trait Backend {
    fn start(&mut self, ticket: usize, op: Op);

    /// Submits what has been started, appends what has completed, and has `cx` woken when there is
    /// more. An error means that the back end itself has broken.
    fn poll(&mut self, cx: &mut Context<'_>, completed: &mut Vec<Completion>) -> io::Result<()>;
}

pub(crate) enum Op {
    Open {
        path: PathBuf,
        mode: OpenMode,
        access: Access,
    },
    /// Reads into `buffer[filled..]` from `offset + filled`. It may stop short.
    Read {
        file: File,
        offset: u64,
        buffer: Piece,
        filled: usize,
    },
    /// It may stop short.
    Write {
        file: File,
        offset: u64,
        data: Bytes,
    },
    /// Makes the file's length, and the writes that completed before this started, durable.
    Sync {
        file: File,
    },
    /// Reserves space for the file to be at least `len` long, and makes it so.
    Allocate {
        file: File,
        len: u64,
    },
    SetLen {
        file: File,
        len: u64,
    },
    Len {
        file: File,
    },
    Rename {
        from: PathBuf,
        to: PathBuf,
    },
    Remove {
        path: PathBuf,
    },
    CreateDir {
        path: PathBuf,
        access: Access,
    },
    SyncDir {
        path: PathBuf,
    },
    List {
        path: PathBuf,
    },
}

/// Who may do what with a store's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// They are opened for reading and writing, and new ones are for their owner alone.
    Private,
    /// The same, but the umask decides who else may use new ones.
    Shared,
    ReadOnly,
}

impl Access {
    pub fn file_mode(self) -> u32 {
        self.folder_mode() & 0o666
    }

    pub fn folder_mode(self) -> u32 {
        if self == Self::Shared { 0o777 } else { 0o700 }
    }
}
#[derive(Clone, Copy)]
pub(crate) struct OpenMode {
    pub create: bool,
    /// Bypasses the page cache. Buffers, offsets and lengths must then be page-aligned.
    pub direct: bool,
}

pub(crate) enum Outcome {
    /// Bytes moved, a length, or 0.
    Count(u64),
    Opened(Handle),
    Listed(Vec<String>),
}

pub(crate) struct Completion {
    pub ticket: usize,
    pub op: Op,
    pub result: io::Result<Outcome>,
}

/// Some kernels give `EAGAIN` for large direct I/O, and `ECANCELED` when they cannot start a worker.
pub(super) fn was_not_tried(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::ECANCELED))
}

pub(crate) enum Handle {
    Os(fs::File),
    #[cfg(any(test, fuzzing))]
    Simulated {
        inode: usize,
        direct: bool,
        /// Lets the machine count its open files.
        _descriptor: Arc<()>,
    },
}

/// An open file. It closes when its last clone and its last operation are gone.
#[derive(Clone)]
pub(crate) struct File(Arc<(Handle, PathBuf)>);

/// A reference that does not keep a file open.
#[derive(Clone)]
pub(crate) struct WeakFile(Weak<(Handle, PathBuf)>);

impl WeakFile {
    pub fn upgrade(&self) -> Option<File> {
        self.0.upgrade().map(File)
    }
}

impl File {
    pub fn downgrade(&self) -> WeakFile {
        WeakFile(Arc::downgrade(&self.0))
    }

    pub(super) fn new(handle: Handle, path: PathBuf) -> Self {
        Self(Arc::new((handle, path)))
    }

    /// Opens a file for reading, unless the kernel would have to wait for the device to find it.
    pub fn open_at_once(path: &Path, mode: OpenMode) -> Option<Self> {
        let flags = OFlags::from_bits_retain(mode.flags(Access::ReadOnly) as u32);
        let file = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED).ok()?;
        Some(Self::new(Handle::Os(file.into()), path.into()))
    }

    pub fn path(&self) -> &Path {
        &self.0.1
    }

    /// Whether `path` still leads to this file. It does not wait for the device, since the kernel has
    /// the names of an open file in memory.
    pub fn is_at(&self, path: &Path) -> bool {
        let own = self.os().and_then(|file| identity_at(file, Path::new("")));
        own.map_or(true, |own| leads_to(path, own))
    }

    /// The bytes that its filesystem has free, if that is known.
    pub fn free_space(&self) -> Option<u64> {
        let usage = rustix::fs::fstatvfs(self.os().ok()?).ok().filter(|it| it.f_blocks > 0)?;
        Some(usage.f_bavail.saturating_mul(usage.f_frsize))
    }

    /// Whether most of it takes no space.
    pub fn is_sparse(&self) -> bool {
        self.os().and_then(fs::File::metadata).is_ok_and(|it| it.blocks() * 512 < it.len() / 2)
    }

    pub(super) fn handle(&self) -> &Handle {
        &self.0.0
    }

    pub(super) fn os(&self) -> io::Result<&fs::File> {
        match self.handle() {
            Handle::Os(file) => Ok(file),
            #[cfg(any(test, fuzzing))]
            Handle::Simulated { .. } => Err(io::Error::other("not a real file")),
        }
    }
}

/// A file's device and inode.
pub(super) type Identity = (u64, u64);

pub(super) fn identity(metadata: &fs::Metadata) -> Identity {
    (metadata.dev(), metadata.ino())
}

/// Unlike `metadata`, this asks for no timestamps. Once those have been read, Linux must record the
/// time of the next write exactly, which slows each commit.
fn identity_at(base: impl AsFd, path: &Path) -> io::Result<Identity> {
    let found = statx(base, path, AtFlags::EMPTY_PATH, StatxFlags::INO)?;
    Ok((makedev(found.stx_dev_major, found.stx_dev_minor), found.stx_ino))
}

/// `false` only if `path` is known to lead elsewhere or nowhere.
pub(super) fn leads_to(path: &Path, expected: Identity) -> bool {
    use io::ErrorKind::{NotADirectory, NotFound, StaleNetworkFileHandle};
    match identity_at(CWD, path) {
        Ok(found) => found == expected,
        Err(cause) => !matches!(cause.kind(), NotFound | NotADirectory | StaleNetworkFileHandle),
    }
}

impl OpenMode {
    /// The flags for `open`.
    pub(super) fn flags(self, access: Access) -> libc::c_int {
        let access = if access == Access::ReadOnly { libc::O_RDONLY } else { libc::O_RDWR };
        let create = if self.create { libc::O_CREAT } else { 0 };
        let direct = if self.direct { libc::O_DIRECT } else { 0 };
        libc::O_CLOEXEC | access | create | direct
    }
}

impl Op {
    /// What this does, as a verb phrase, and to which file.
    pub fn describe(&self) -> (&'static str, &Path) {
        match self {
            Self::Open { path, .. } => ("open", path),
            Self::Read { file, .. } => ("read", file.path()),
            Self::Write { file, .. } => ("write", file.path()),
            Self::Sync { file } => ("sync", file.path()),
            Self::Allocate { file, .. } => ("reserve space", file.path()),
            Self::SetLen { file, .. } => ("set the length", file.path()),
            Self::Len { file } => ("find the length", file.path()),
            Self::Rename { from, .. } => ("rename", from),
            Self::Remove { path } => ("delete", path),
            Self::CreateDir { path, .. } => ("create the directory", path),
            Self::SyncDir { path } => ("sync the directory", path),
            Self::List { path } => ("list", path),
        }
    }

    /// How much this reads at most.
    pub(super) fn read_bytes(&self) -> usize {
        match self {
            Self::Read { buffer, filled, .. } => buffer.len() - filled,
            _ => 0,
        }
    }

    pub(super) fn failure(&self, cause: io::Error) -> Error {
        let (action, path) = self.describe();
        Error::io(action, cause).at(path)
    }
}
