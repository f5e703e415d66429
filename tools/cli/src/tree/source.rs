//! Finding what there is to import in a tree.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, io, iter};

use walkdir::WalkDir;

use super::StoreFolders;

/// The walk keeps what is left of any other directory in memory, and not a descriptor.
const OPEN_DIRS: usize = 2;

pub struct Entry {
    pub path: PathBuf,
    pub kind: Kind,
    /// The modes of the directories from the top of the tree down, with its own if it is one.
    pub dirs: Vec<u32>,
}

pub enum Kind {
    File,
    Link,
    EmptyDir,
    /// It cannot be imported, for this reason.
    Unusable(String),
}

/// Everything under `tree` but the store's folders, and the directories that their contents imply.
pub fn walk(tree: &Path, store: &StoreFolders) -> io::Result<impl Iterator<Item = Entry>> {
    let mut dirs = vec![tree.metadata()?.mode()];
    let mut entries = WalkDir::new(tree).min_depth(1).max_open(OPEN_DIRS).into_iter();
    Ok(iter::from_fn(move || {
        loop {
            let entry = match entries.next()? {
                Ok(entry) => entry,
                Err(error) => return Some(unusable(error.path().unwrap_or(tree), &error)),
            };
            dirs.truncate(entry.depth());
            let kind = match entry.file_type() {
                kind if kind.is_file() => Kind::File,
                kind if kind.is_symlink() => Kind::Link,
                kind if !kind.is_dir() => {
                    Kind::Unusable("it is a pipe, socket or device".to_owned())
                }
                _ => match inspect(entry.path()) {
                    Ok((dir, _)) if store.contains(&dir) => {
                        entries.skip_current_dir();
                        continue;
                    }
                    Ok((dir, is_empty)) => {
                        dirs.push(dir.mode());
                        if !is_empty {
                            continue;
                        }
                        Kind::EmptyDir
                    }
                    Err(error) => {
                        entries.skip_current_dir();
                        Kind::Unusable(error.to_string())
                    }
                },
            };
            return Some(Entry { path: entry.into_path(), kind, dirs: dirs.clone() });
        }
    }))
}

/// A directory's metadata, and whether it is empty.
fn inspect(dir: &Path) -> io::Result<(Metadata, bool)> {
    Ok((dir.symlink_metadata()?, dir.read_dir()?.next().transpose()?.is_none()))
}

fn unusable(path: &Path, error: &walkdir::Error) -> Entry {
    // walkdir's own message would show the path unescaped.
    let reason = error.io_error().map_or("it is a loop".to_owned(), ToString::to_string);
    Entry { path: path.into(), kind: Kind::Unusable(reason), dirs: Vec::new() }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}
