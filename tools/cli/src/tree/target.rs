//! Writing under one directory, and never outside it.
//!
//! Every call names a single component relative to an open directory, and follows no link, so
//! neither an id nor anything already in the target can lead elsewhere.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{
    AtFlags, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, chmodat, mkdirat, openat, renameat,
    symlinkat, syncfs, unlinkat, utimensat,
};
use rustix::io::Errno;

use super::StoreFolders;
use super::imported::Imported;
use crate::modes::{Modes, kept_out_by, narrowed};

/// `O_PATH` needs no permission to list the directory.
const DIR_FLAGS: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

const OWNER: u32 = 0o700;
const STICKY: u32 = 0o1000;

/// A relative path in its only spelling, so that no two of them mean the same file. A directory's
/// ends in a slash.
#[derive(Clone, Copy)]
pub struct SafePath<'a> {
    parent: &'a str,
    name: &'a str,
}

impl<'a> SafePath<'a> {
    pub fn new(id: &'a str) -> io::Result<Self> {
        let problem = if id.contains('\0') {
            "its id holds a NUL byte"
        } else if id.starts_with('/') {
            "its id is an absolute path"
        } else if id.split_terminator('/').any(|part| matches!(part, "" | "." | "..")) {
            "its id has an empty, \".\" or \"..\" component"
        } else {
            let (parent, name) = id.rsplit_once('/').unwrap_or(("", id));
            return Ok(Self { parent, name });
        };
        Err(io::Error::other(problem))
    }

    pub fn is_dir(self) -> bool {
        self.name.is_empty()
    }
}

pub struct Target {
    root: Arc<File>,
    /// Whether the root holds nothing of anyone else's, so that its mode is ours to narrow.
    owns_root: bool,
    store: StoreFolders,
    /// It is held while directories' modes change, so that no thread undoes another's narrowing.
    dirs: Mutex<Dirs>,
}

#[derive(Default)]
struct Dirs {
    /// The last one opened, by its path and modes. Ids come sorted, so the next is likely the same.
    recent: Option<(String, Vec<u32>, Parent)>,
    /// Those that deny their owner something, with the bits to clear once they have been filled.
    unlocked: BTreeMap<String, u32>,
    /// One in each filesystem, by device, or `None` if it may not be listed.
    filesystems: HashMap<u64, Option<File>>,
}

#[derive(Clone)]
struct Parent {
    dir: Arc<File>,
    /// The bits to clear in its entries, because it lets in those whom its source kept out.
    mask: u32,
}

impl Target {
    /// `modes` are those of any one block, and give a new root its mode from the start.
    pub fn create(path: &Path, modes: &Modes, store: StoreFolders) -> io::Result<Self> {
        if !path.exists() {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            DirBuilder::new().recursive(true).mode(modes.dir(0) | OWNER).create(path)?;
        }
        let root = Arc::new(File::from(rustix::fs::open(path, DIR_FLAGS, Mode::empty())?));
        let is_empty = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        let owns_root = is_empty && root.metadata()?.mode() & STICKY == 0;
        Ok(Self { root, owns_root, store, dirs: Mutex::default() })
    }

    pub fn create_dir(&self, path: SafePath, dir: &Imported) -> io::Result<()> {
        set_time(&self.parent_of(path, &dir.modes)?.dir, ".", dir)
    }

    /// Gives the file its name only once `fill` has succeeded.
    pub fn write_file(
        &self,
        path: SafePath,
        file: &Imported,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        self.replace(path, file, |Parent { dir, mask }, draft| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(openat(
                dir,
                draft,
                flags,
                Mode::from_raw_mode(file.modes.file & !mask),
            )?);
            fill(&mut file)?;
            // NFS reports a failed write only here.
            Ok(nix::unistd::close(file)?)
        })
    }

    /// The link may lead anywhere, since nothing here follows it.
    pub fn create_link(&self, path: SafePath, link: &Imported, target: &[u8]) -> io::Result<()> {
        self.replace(path, link, |parent, draft| Ok(symlinkat(target, &parent.dir, draft)?))
    }

    /// Has `make` create a draft, and renames that. The rename replaces a link of that name, hard or
    /// symbolic, rather than writing through it.
    fn replace(
        &self,
        path: SafePath,
        imported: &Imported,
        make: impl FnOnce(&Parent, &str) -> io::Result<()>,
    ) -> io::Result<()> {
        let parent = self.parent_of(path, &imported.modes)?;
        let (dir, draft) = (&parent.dir, format!(".blockyard-{:016x}.part", fastrand::u64(..)));
        let complete = || {
            make(&parent, &draft)?;
            set_time(dir, &draft, imported)?;
            match renameat(dir, &draft, dir, path.name) {
                // An empty directory holds nothing to lose.
                Err(Errno::ISDIR) if unlinkat(dir, path.name, AtFlags::REMOVEDIR).is_ok() => {
                    Ok(renameat(dir, &draft, dir, path.name)?)
                }
                renamed => Ok(renamed?),
            }
        };
        complete().inspect_err(|_| {
            let _ = unlinkat(dir, &draft, AtFlags::empty());
        })
    }

    /// Makes read-only directories so, and everything durable.
    pub fn finish(&self) -> io::Result<()> {
        let dirs = self.dirs.lock();
        // From the bottom up, while the way down is still open.
        for (path, denied) in dirs.unlocked.iter().rev() {
            let descend = |dir: Arc<File>, name| self.descend(&dir, name, OWNER).map(Arc::new);
            let dir = path.split_terminator('/').try_fold(self.root.clone(), descend)?;
            set_mode(&dir, dir.metadata()?.mode() & !denied)?;
        }
        for dir in dirs.filesystems.values() {
            match dir {
                Some(dir) => syncfs(dir)?,
                None => rustix::fs::sync(),
            }
        }
        Ok(())
    }

    /// Opens the directory that `path` lies in. None on the way is left more open than `modes` say.
    fn parent_of(&self, path: SafePath, modes: &Modes) -> io::Result<Parent> {
        let names = Vec::from_iter(path.parent.split_terminator('/'));
        let wanted = Vec::from_iter((0..=names.len()).map(|depth| modes.dir(depth)));
        let mut dirs = self.dirs.lock();
        if let Some((recent, its_modes, parent)) = &dirs.recent
            && (recent.as_str(), its_modes) == (path.parent, &wanted)
        {
            return Ok(parent.clone());
        }
        let mut parent = self.enter_root(wanted[0])?;
        for (depth, name) in (1..).zip(&names) {
            let mode = wanted[depth] & !parent.mask;
            let dir = self.descend(&parent.dir, name, mode | OWNER)?;
            let (existing, denied) = (dir.metadata()?.mode(), !mode & OWNER);
            let changed = narrowed(existing, mode) | denied;
            if changed != existing {
                set_mode(&dir, changed)?;
            }
            if denied != 0 {
                *dirs.unlocked.entry(names[..depth].join("/")).or_default() |= denied;
            }
            parent = Parent { dir: Arc::new(dir), mask: 0 };
        }
        dirs.filesystems.entry(parent.dir.metadata()?.dev()).or_insert_with(|| {
            openat(&parent.dir, ".", OFlags::CLOEXEC, Mode::empty()).ok().map(File::from)
        });
        dirs.recent = Some((path.parent.to_owned(), wanted, parent.clone()));
        Ok(parent)
    }

    fn enter_root(&self, mode: u32) -> io::Result<Parent> {
        let mut existing = self.root.metadata()?.mode();
        let changed = narrowed(existing, mode);
        if changed != existing && self.owns_root && set_mode(&self.root, changed).is_ok() {
            existing = changed;
        }
        Ok(Parent { dir: self.root.clone(), mask: kept_out_by(mode) & !kept_out_by(existing) })
    }

    /// Creates the directory with `mode` if it is missing.
    fn descend(&self, parent: &File, name: &str, mode: u32) -> io::Result<File> {
        let open = || openat(parent, name, DIR_FLAGS | OFlags::NOFOLLOW, Mode::empty());
        let opened = match open() {
            Err(Errno::NOENT) => match mkdirat(parent, name, Mode::from_raw_mode(mode)) {
                Ok(()) | Err(Errno::EXIST) => open(),
                Err(cause) => Err(cause),
            },
            opened => opened,
        };
        let dir = File::from(opened.map_err(|cause| match cause {
            Errno::NOTDIR | Errno::LOOP => {
                io::Error::other(format!("{name:?} is a file or a link, not a directory"))
            }
            cause => cause.into(),
        })?);
        if self.store.contains(&dir.metadata()?) {
            return Err(io::Error::other(format!("{name:?} is the store's own folder")));
        }
        Ok(dir)
    }
}

fn set_time(dir: &File, name: &str, imported: &Imported) -> io::Result<()> {
    let Some(last_modification) = imported.modified else { return Ok(()) };
    let times =
        Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, last_modification };
    match utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW) {
        // Some filesystems have no times, and a directory that was there may be another user's.
        Err(Errno::PERM | Errno::NOSYS | Errno::OPNOTSUPP) => Ok(()),
        set => Ok(set?),
    }
}

/// `fchmod` does not take a descriptor opened with `O_PATH`.
fn set_mode(dir: &File, mode: u32) -> io::Result<()> {
    chmodat(dir, ".", Mode::from_raw_mode(mode), AtFlags::empty()).map_err(|cause| {
        io::Error::new(cause.kind(), format!("cannot give a directory its imported mode: {cause}"))
    })
}
