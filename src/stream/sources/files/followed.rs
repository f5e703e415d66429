//! One file that is followed: its bookmark, and what the last survey said of it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;

use super::bookmark::{Bookmark, SAMPLE_BYTES, Sample, encode};
use super::opener::Opener;
use super::rotation::is_rotation_of;
use super::status::{Status, now};
use super::survey::{Found, Survey};

/// How files start in gzip, compress, bzip2, xz, Zstandard, LZ4 and zip.
const COMPRESSED: [&[u8]; 7] = [
    b"\x1f\x8b",
    b"\x1f\x9d",
    b"BZh91AY&SY",
    b"\xfd7zXZ\0",
    b"\x28\xb5\x2f\xfd",
    b"\x04\x22\x4d\x18",
    b"PK\x03\x04",
];

pub(super) struct Followed {
    /// The key of its position. A file that was found later has a higher one.
    pub id: u64,
    pub bookmark: Bookmark,
    pub is_saved: bool,
    pub presence: Presence,
    /// Where it was last seen, and the path that matched it then.
    pub path: PathBuf,
    pub matched: Option<PathBuf>,
    /// Its status when it last fitted its bookmark.
    pub status: Option<Status>,
    /// Its first bytes at that time, while the bookmark has too few to tell it from a successor with
    /// the same header.
    pub preview: Sample,
    /// There is no newline between its offset and this.
    pub searched: u64,
    /// Whether its contents were known before the last survey began.
    pub is_settled: bool,
    /// It is not read if the patterns have changed, and match it no more.
    pub is_wanted: bool,
    pub is_compressed: bool,
}

pub(super) enum Presence {
    Found,
    /// The last survey did not have it, or had other contents in its inode. It may still be open.
    Missing(Option<Rc<File>>),
    /// It was deleted or moved away, and is being finished through its descriptor.
    OnlyOpen(Rc<File>),
    /// Its bookmark is kept for a while, in case it comes back.
    Gone,
}

impl Followed {
    pub fn new(id: u64, bookmark: Bookmark) -> Self {
        Self {
            id,
            is_saved: false,
            presence: if bookmark.gone_at.is_some() { Presence::Gone } else { Presence::Found },
            path: bookmark.origin.clone(),
            matched: None,
            status: None,
            preview: Sample::default(),
            searched: 0,
            is_settled: false,
            is_wanted: true,
            is_compressed: false,
            bookmark,
        }
    }

    /// The change that stores `bookmark` as this file's.
    pub fn position(&self, bookmark: &Bookmark) -> (String, Option<Bytes>) {
        (self.id.to_string(), Some(encode(bookmark)))
    }

    /// What its blocks and warnings call it.
    pub fn label(&self) -> &Path {
        self.matched.as_ref().unwrap_or(&self.bookmark.name)
    }

    /// Whether it is the file that its name leads to.
    pub fn is_live(&self) -> bool {
        matches!(self.presence, Presence::Found) && !self.bookmark.is_rotated
    }

    pub fn unread_bytes(&self) -> u64 {
        let size = self.status.filter(|_| !self.is_compressed).map_or(0, |status| status.size);
        size.saturating_sub(self.bookmark.offset())
    }

    pub fn open(&self, opener: &mut Opener) -> io::Result<Rc<File>> {
        match &self.presence {
            Presence::OnlyOpen(file) => Ok(file.clone()),
            _ => opener.open(&self.path, self.bookmark.inode),
        }
    }

    /// Takes `found` for itself, if that has its contents.
    pub fn recognise(
        &mut self,
        found: &Found,
        survey: &Survey,
        opener: &mut Opener,
    ) -> io::Result<bool> {
        if self.status != Some(found.status) {
            let file = opener.open(&found.path, found.status.inode)?;
            if !self.examine(&file, found.status)? {
                return Ok(false);
            }
            if self.bookmark.offset() == 0 && !self.is_compressed && is_compressed(&file)? {
                self.is_compressed = true;
                // A rotated file that does not match is named only by the run that finds it.
                if found.matched.is_some() || !self.is_settled {
                    tracing::warn!("skipping {:?}: it is compressed", found.path);
                }
            }
        }
        self.place(found, survey);
        Ok(true)
    }

    /// Whether `file` fits the bookmark. If so, what it has gained since is sampled.
    fn examine(&mut self, file: &File, status: Status) -> io::Result<bool> {
        let is_short = self.bookmark.offset() < SAMPLE_BYTES;
        let preview = Sample::head(file, if is_short { status.size } else { 0 })?;
        if !self.bookmark.fits(file)? {
            return Ok(false);
        }
        if !self.bookmark.is_recognisable() && status.size > 0 {
            (self.bookmark.head, self.is_saved) = (preview, false);
        }
        if self.status.is_none_or(|it| it.inode != status.inode || it.size > status.size) {
            self.searched = 0;
        }
        (self.status, self.preview) = (Some(status), preview);
        Ok(true)
    }

    /// Records that it is the file that was found.
    pub fn place(&mut self, found: &Found, survey: &Survey) {
        let bookmark = &mut self.bookmark;
        let mut is_rotated = survey.matches.get(&bookmark.name) != Some(&found.status.inode);
        // Under a name that matches and is no sign of rotation, it is a log in its own right.
        if let Some(matched) = &found.matched
            && is_rotated
            && !is_rotation_of(&found.path, &bookmark.origin)
        {
            (bookmark.name, bookmark.origin) = (matched.clone(), found.path.clone());
            (is_rotated, self.is_saved) = (false, false);
        }
        let place = (found.status.inode, is_rotated, None);
        self.is_saved &= (bookmark.inode, bookmark.is_rotated, bookmark.gone_at) == place;
        (bookmark.inode, bookmark.is_rotated, bookmark.gone_at) = place;
        self.is_wanted |= found.matched.is_some();
        self.presence = Presence::Found;
        self.path.clone_from(&found.path);
        self.matched.clone_from(&found.matched);
    }

    /// Brings a file that is only open up to date, as a survey does for the others.
    pub fn refresh(&mut self) {
        let Presence::OnlyOpen(file) = &self.presence else { return };
        let file = file.clone();
        if !file.metadata().and_then(|it| self.examine(&file, Status::of(&it))).unwrap_or(false) {
            self.give_up();
        }
    }

    pub fn give_up(&mut self) {
        if self.is_wanted && self.unread_bytes() > 0 {
            let (path, bytes) = (self.label(), self.unread_bytes());
            tracing::warn!("{path:?} was deleted or truncated with at least {bytes} bytes unread");
        }
        (self.presence, self.status) = (Presence::Gone, None);
        (self.bookmark.gone_at, self.is_saved) = (Some(now()), false);
    }
}

fn is_compressed(file: &File) -> io::Result<bool> {
    let mut start = [0; 10];
    let len = file.read_at(&mut start, 0)?;
    if start.starts_with(b"BZh") {
        // This byte is bzip2's level.
        start[3] = b'9';
    }
    Ok(COMPRESSED.iter().any(|magic| start[..len].starts_with(magic)))
}
