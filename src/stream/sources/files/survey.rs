//! One look at the files that match, and at those beside them that rotation may have made.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};

use super::FileReceiver;
use super::bookmark::Bookmark;
use super::opener::Opener;
use super::pattern::list;
use super::rotation::{Origins, rotations_of};
use super::status::{Inode, Status};
use crate::io::{SCRATCH_PREFIX, STORE_FOLDER};
use crate::{Error, ErrorKind, Result};

const MAX_FILES: usize = 100_000;

pub(super) struct Found {
    /// Without symbolic links.
    pub path: PathBuf,
    /// The path that a pattern matches, if one does.
    pub matched: Option<PathBuf>,
    pub status: Status,
}

#[derive(Default)]
pub(super) struct Survey {
    /// A file with several links is here once.
    pub files: HashMap<Inode, Found>,
    /// What each matching path leads to.
    pub matches: HashMap<PathBuf, Inode>,
    /// Those of the bookmarks, and the files that match.
    pub origins: Origins,
}

struct Surveyor<'a> {
    receiver: &'a FileReceiver,
    opener: &'a mut Opener,
    survey: Survey,
    /// The directories to search for rotated files, with the inode numbers that were seen there.
    dirs: HashMap<PathBuf, HashSet<u64>>,
    /// Directories as the patterns spell them, and without symbolic links.
    resolved: HashMap<PathBuf, PathBuf>,
}

impl Survey {
    pub fn take<'a>(
        receiver: &FileReceiver,
        bookmarks: impl Iterator<Item = &'a Bookmark>,
        opener: &mut Opener,
    ) -> Result<Self> {
        let (survey, dirs, resolved) = Default::default();
        let mut surveyor = Surveyor { receiver, opener, survey, dirs, resolved };
        for pattern in &receiver.patterns {
            pattern.expand(&mut |path, listed| {
                if let Err(error) = listed.and_then(|()| surveyor.add_match(&path)) {
                    surveyor.opener.note_failed_look(&path, &error);
                }
                surveyor.survey.matches.len() <= MAX_FILES
            });
        }
        if surveyor.survey.matches.len() > MAX_FILES {
            let message = format!("more than {MAX_FILES} files match {}", receiver.describe());
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        surveyor.add_rotated(bookmarks);
        Ok(surveyor.survey)
    }

    /// The file with a bookmark's inode, whose contents may yet be others.
    pub fn find(&self, bookmark: &Bookmark) -> Option<&Found> {
        let remounted = || {
            let inode = self.matches.get(&bookmark.name)?;
            self.files.get(inode).filter(|_| inode.is_remounted(&bookmark.inode))
        };
        self.files.get(&bookmark.inode).or_else(remounted)
    }
}

impl Surveyor<'_> {
    fn add_match(&mut self, matched: &Path) -> io::Result<()> {
        let (mut metadata, dir) = (fs::symlink_metadata(matched)?, dir_of(matched));
        let path = if metadata.is_symlink() {
            metadata = fs::metadata(matched)?;
            fs::canonicalize(matched)?
        } else {
            if !self.resolved.contains_key(dir) {
                self.resolved.insert(dir.to_owned(), fs::canonicalize(dir)?);
            }
            self.resolved[dir].join(matched.file_name().unwrap_or_default())
        };
        if metadata.is_dir() || self.is_excluded(&path, &metadata) {
            return Ok(());
        }
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let status = Status::of(&metadata);
        self.survey.matches.insert(matched.to_owned(), status.inode);
        self.survey.origins.insert(&path);
        self.dirs.entry(dir_of(&path).to_owned()).or_default().insert(status.inode.number);
        let found = Found { path, matched: Some(matched.to_owned()), status };
        self.survey.files.entry(status.inode).or_insert(found);
        Ok(())
    }

    fn add_rotated<'a>(&mut self, bookmarks: impl Iterator<Item = &'a Bookmark>) {
        let mut wanted = HashSet::new();
        for bookmark in bookmarks {
            let found = self.survey.files.get(&bookmark.inode);
            if found.is_some_and(|found| found.path == bookmark.origin) {
                continue;
            }
            self.survey.origins.insert(&bookmark.origin);
            if bookmark.gone_at.is_none() {
                self.dirs.entry(dir_of(&bookmark.origin).to_owned()).or_default();
            }
            // An inode number alone may since have gone to any other file.
            if bookmark.is_recognisable() || bookmark.inode.born.is_some() {
                wanted.insert(bookmark.inode.number);
            }
        }
        for (dir, seen) in std::mem::take(&mut self.dirs) {
            let entries = list(&dir).inspect_err(|it| self.opener.note_failed_search(&dir, it));
            for entry in entries.iter().flatten().filter(|entry| !seen.contains(&entry.ino())) {
                let path = entry.path();
                if (wanted.contains(&entry.ino())
                    || self.survey.origins.source_of(&path, false).is_some())
                    && let Ok(metadata) = entry.metadata()
                    && metadata.is_file()
                    && !self.is_excluded(&path, &metadata)
                {
                    let status = Status::of(&metadata);
                    let found = Found { path, matched: None, status };
                    self.survey.files.entry(status.inode).or_insert(found);
                }
            }
        }
    }

    fn is_excluded(&self, path: &Path, metadata: &Metadata) -> bool {
        let is_store = |name: &[u8]| {
            name == STORE_FOLDER.as_bytes() || name.starts_with(SCRATCH_PREFIX.as_bytes())
        };
        dir_of(path).as_os_str().as_encoded_bytes().split(|&byte| byte == b'/').any(is_store)
            || self.receiver.exclusions.iter().any(|is_excluded| is_excluded(path, metadata))
    }
}

/// Sorts files from the oldest. Times can be equal, because a filesystem's clock is coarse.
pub(super) fn age_of(path: &Path, status: &Status) -> impl Ord + use<> {
    (status.modified, status.inode.born, Reverse(rotations_of(path)), path.to_owned())
}

pub(super) fn dir_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
