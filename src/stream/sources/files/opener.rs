//! Opening files with a bounded number of descriptors, and naming those that cannot be read.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::process::{Resource, getrlimit};

use super::status::{Inode, Status};

/// The part of `ulimit -n` that stays open, up to the maximum.
const DESCRIPTOR_SHARE: u64 = 8;
const MAX_OPEN: u64 = 4096;

/// The files that were used last stay open, so that they can be finished if they are deleted.
pub(super) struct Opener {
    /// With the count of uses at the last one.
    open: HashMap<Inode, (Rc<File>, u64)>,
    max_open: usize,
    uses: u64,
    /// What has failed in this pass, and in the one before.
    failures: [HashSet<Subject>; 2],
    is_short_of_resources: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Subject {
    File(Inode),
    Path(PathBuf),
}

impl Opener {
    pub fn new() -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            open: HashMap::new(),
            max_open: (limit / DESCRIPTOR_SHARE).min(MAX_OPEN) as usize,
            uses: 0,
            failures: Default::default(),
            is_short_of_resources: false,
        }
    }

    pub fn begin_pass(&mut self) {
        self.failures = [HashSet::new(), mem::take(&mut self.failures[0])];
        self.is_short_of_resources = false;
    }

    /// Whether this pass has missed files that are there, so that nothing follows from their absence.
    pub fn is_short_of_resources(&self) -> bool {
        self.is_short_of_resources
    }

    /// Fails with `NotFound` if `path` no longer leads to `inode`.
    pub fn open(&mut self, path: &Path, inode: Inode) -> io::Result<Rc<File>> {
        self.uses += 1;
        if let Some((file, used)) = self.open.get_mut(&inode) {
            *used = self.uses;
            return Ok(file.clone());
        }
        // Opening must not block if a FIFO has taken the file's place.
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = Rc::new(File::options().read(true).custom_flags(flags).open(path)?);
        if Status::of(&file.metadata()?).inode != inode {
            return Err(ErrorKind::NotFound.into());
        }
        if self.open.len() >= self.max_open {
            let unheld = self.open.iter().filter(|(_, (file, _))| Rc::strong_count(file) == 1);
            match unheld.min_by_key(|(_, (_, used))| used) {
                Some((&oldest, _)) => self.open.remove(&oldest),
                None => return Ok(file),
            };
        }
        self.open.insert(inode, (file.clone(), self.uses));
        Ok(file)
    }

    /// The file, if it is open. It stays so while it is held.
    pub fn hold(&self, inode: Inode) -> Option<Rc<File>> {
        self.open.get(&inode).map(|(file, _)| file.clone())
    }

    /// Closes those that nobody holds and that are no longer found, which frees a deleted one's space.
    pub fn close_unless(&mut self, is_found: impl Fn(&Inode) -> bool) {
        self.open.retain(|inode, (file, _)| Rc::strong_count(file) > 1 || is_found(inode));
    }

    /// Returns whether the failure is likely to pass, so that later files should wait for this one.
    pub fn note_failed_read(&mut self, path: &Path, inode: Inode, error: &io::Error) -> bool {
        has_moved(error) || error.kind() == ErrorKind::UnexpectedEof || {
            self.warn_once(Subject::File(inode), format_args!("skipping {path:?}: {error}"));
            is_shortage(error)
        }
    }

    pub fn note_failed_look(&mut self, path: &Path, error: &io::Error) {
        self.note_path(path, error, "skipping");
    }

    pub fn note_failed_search(&mut self, dir: &Path, error: &io::Error) {
        self.note_path(dir, error, "cannot look for rotated files in");
    }

    fn note_path(&mut self, path: &Path, error: &io::Error, action: &str) {
        self.is_short_of_resources |= is_shortage(error);
        if !has_moved(error) {
            self.warn_once(Subject::Path(path.into()), format_args!("{action} {path:?}: {error}"));
        }
    }

    fn warn_once(&mut self, subject: Subject, message: std::fmt::Arguments<'_>) {
        let [current, last] = &mut self.failures;
        if !last.contains(&subject) & current.insert(subject) {
            tracing::warn!("{message}");
        }
    }
}

fn has_moved(error: &io::Error) -> bool {
    use ErrorKind::{NotADirectory, NotFound, StaleNetworkFileHandle};
    matches!(error.kind(), NotFound | NotADirectory | StaleNetworkFileHandle)
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
        || crate::stream::sources::is_passing(error)
}
