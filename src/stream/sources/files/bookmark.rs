//! What is stored about a file: how far it has been read, and how to know it again.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, checksum};
use serde::{Deserialize, Serialize};

use super::status::{Inode, Status, Time, now};

/// The most bytes in a [`Sample`].
pub(super) const SAMPLE_BYTES: u64 = 4096;

const VERSION: u8 = 1;

/// The checksum of some bytes of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Sample {
    start: u64,
    end: u64,
    checksum: u64,
}

/// It is stored by postcard after a version byte, so its fields can change only with that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Bookmark {
    /// The path that matched while the file was being written. Its successors have the same.
    #[serde(with = "path_as_bytes")]
    pub name: PathBuf,
    /// Where that led, without symbolic links.
    #[serde(with = "path_as_bytes")]
    pub origin: PathBuf,
    pub inode: Inode,
    /// Its first bytes. They are sampled before any line is read.
    pub head: Sample,
    /// The bytes that were read last. Their end is where to go on.
    tail: Sample,
    /// All its lines were written after this.
    pub since: Time,
    /// Its time of modification at the last read, and the time of that read.
    pub modified: Time,
    pub read_at: Time,
    /// Whether it has left its name.
    pub is_rotated: bool,
    /// When it was given up as deleted.
    pub gone_at: Option<Time>,
}

impl Sample {
    /// Of the first bytes of a file of this size.
    pub fn head(file: &File, size: u64) -> io::Result<Self> {
        Self::before(file, size.min(SAMPLE_BYTES))
    }

    pub fn before(file: &File, end: u64) -> io::Result<Self> {
        let (start, mut buffer) = (end.saturating_sub(SAMPLE_BYTES), [0; SAMPLE_BYTES as usize]);
        let bytes = &mut buffer[..(end - start) as usize];
        file.read_exact_at(bytes, start)?;
        Ok(Self { start, end, checksum: checksum(CrcAlgorithm::Crc64Nvme, bytes) })
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn is_in(&self, file: &File) -> io::Result<bool> {
        match Self::before(file, self.end) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
            sample => Ok(self.end == 0 || sample? == *self),
        }
    }
}

impl Bookmark {
    pub fn new(name: PathBuf, origin: PathBuf, inode: Inode, since: Time) -> Self {
        Self {
            name,
            origin,
            inode,
            head: Sample::default(),
            tail: Sample::default(),
            since,
            modified: since,
            read_at: since,
            is_rotated: false,
            gone_at: None,
        }
    }

    pub fn offset(&self) -> u64 {
        self.tail.end
    }

    /// Whether it knows any of its file's contents.
    pub fn is_recognisable(&self) -> bool {
        self.head.end > 0
    }

    /// Whether `file` has the bytes that this was made from.
    pub fn fits(&self, file: &File) -> io::Result<bool> {
        Ok(self.head.is_in(file)? && self.tail.is_in(file)?)
    }

    /// The bookmark for `file` once it is read up to `offset`.
    pub fn at(&self, file: &File, offset: u64) -> io::Result<Self> {
        let (head, tail) = (Sample::head(file, offset)?, Sample::before(file, offset)?);
        let modified = Status::of(&file.metadata()?).modified;
        Ok(Self { head, tail, modified, read_at: now().max(modified), ..self.clone() })
    }
}

pub(super) fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_extend(value, vec![VERSION]).expect("a vector takes any bytes").into()
}

pub(super) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()
}

/// serde's own form fails on a path that is not UTF-8.
mod path_as_bytes {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(path.as_os_str().as_bytes())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Vec::deserialize(deserializer).map(|bytes| OsString::from_vec(bytes).into())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn version_1_keeps_its_bytes() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"123456789").unwrap();
        let inode = Inode { device: 1, number: 2, born: Some(3) };
        let bookmark = Bookmark::new("/n".into(), "/o".into(), inode, 4).at(&file, 9).unwrap();
        let bookmark = Bookmark { modified: 5, read_at: 6, gone_at: Some(7), ..bookmark };
        // This is the check value of CRC-64/NVME.
        let sample = postcard::to_stdvec(&(0u8, 9u8, 0xae8b_1486_0a79_9888u64)).unwrap();
        let bytes =
            [b"\x01\x02/n\x02/o\x01\x02\x01\x06", &sample[..], &sample, &[8, 10, 12, 0, 1, 14]];
        assert_eq!(encode(&bookmark), bytes.concat());
        assert_eq!(decode(&bytes.concat()), Some(bookmark));
    }
}
