//! The list of a backup's files, as `docs/backup.md` describes it.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use super::{SegmentName, Serial, crc32c, names};

/// The list's name while it is written, once it counts, and once its files are in their places.
pub(in crate::disk) const PARTIAL_LIST: &str = "backup.part";
pub(in crate::disk) const NEXT_LIST: &str = "backup.next";
pub(in crate::disk) const LAST_LIST: &str = "backup";

/// Ends the name of a copy that is not complete.
pub(in crate::disk) const PARTIAL: &str = ".part";

/// A blob file may lie in any sub-directory. A backup spreads them over this many.
const SUB_DIRS: u32 = 64;

#[derive(Debug, Default, PartialEq, Eq)]
pub(in crate::disk) struct FileList {
    /// No record in these files has a later one.
    pub epoch: u32,
    pub files: BTreeSet<Listed>,
}

/// One file of a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::disk) struct Listed {
    pub name: FileName,
    /// Two copies of a store give out the same names, to files with other contents.
    pub fingerprint: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::disk) enum FileName {
    Segment(SegmentName),
    Blob(Serial),
}

impl FileList {
    pub fn encode(&self) -> String {
        let mut text = names::epoch_marker(self.epoch) + "\n";
        text.extend(self.files.iter().map(|file| format!("{file}\n")));
        let checksum = crc32c(text.as_bytes());
        text + &format!("{checksum:08x}\n")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (text, checksum) = bytes.split_last_chunk::<9>()?;
        if checksum != format!("{:08x}\n", crc32c(text)).as_bytes() {
            return None;
        }
        let mut lines = str::from_utf8(text).ok()?.lines();
        let epoch = names::parse_epoch_marker(lines.next()?)?;
        Some(Self { epoch, files: lines.map(Listed::parse).collect::<Option<_>>()? })
    }
}

impl Listed {
    pub fn parse(text: &str) -> Option<Self> {
        let (name, fingerprint) = text.rsplit_once('.')?;
        let fingerprint = u32::from_str_radix(fingerprint, 16).ok()?;
        Some(Self { name: FileName::parse(name)?, fingerprint }).filter(|it| it.to_string() == text)
    }

    pub fn folder(self, root: &Path) -> PathBuf {
        match self.name {
            FileName::Segment(_) => root.join(names::SEGMENTS),
            FileName::Blob(_) => root.join(format!("{:02x}", self.fingerprint % SUB_DIRS)),
        }
    }

    /// Where it belongs in the store at `root`.
    pub fn place(self, root: &Path) -> PathBuf {
        self.folder(root).join(self.name.to_string())
    }

    /// Where it waits for that place, unseen by the store.
    pub fn staged(self, root: &Path) -> PathBuf {
        self.folder(root).join(self.to_string())
    }
}

impl FileName {
    pub fn parse(name: &str) -> Option<Self> {
        SegmentName::parse(name).map(Self::Segment).or(names::parse_blob_file(name).map(Self::Blob))
    }
}

impl fmt::Display for Listed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:08x}", self.name, self.fingerprint)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(name) => name.fmt(f),
            Self::Blob(name) => f.write_str(&names::blob_file(*name)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_whole_or_not_at_all_and_names_only_a_stores_files() {
        let names = [
            "00000003-00000000000000ff-64-1of2.seg.0000002a",
            "00000003-0000000000000100.blk.fffffff0",
        ];
        let list = FileList { epoch: 3, files: names.map(|it| Listed::parse(it).unwrap()).into() };
        let bytes = list.encode().into_bytes();
        assert_eq!(FileList::decode(&bytes), Some(list));
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1;
            assert_eq!((FileList::decode(&damaged), FileList::decode(&bytes[..at])), (None, None));
        }
        assert_eq!(Listed::parse(&format!("../{}", names[1])), None);
    }
}
