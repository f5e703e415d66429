//! The file that says which store a directory belongs to, and which others belong with it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytes::{Buf, BufMut};

use super::{FORMAT_VERSION, crc32c};

const MAGIC: &[u8; 8] = b"BYstore\0";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Manifest {
    pub store: u128,
    /// This directory's id.
    pub dir: u128,
    pub epoch: u32,
    /// Every directory of the store, in the order of placement.
    pub members: Vec<Member>,
    pub eras: Eras,
}

/// What tells a cache that loses a directory which of the remaining blocks may have been replaced
/// or removed there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::disk) struct Eras {
    /// The epoch since which the members have been the same. Each id has had one directory since.
    pub placed_since: u32,
    /// Evictable blocks from earlier epochs no longer count.
    pub void_before: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Member {
    pub dir: u128,
    /// Where it was last seen, to name it when it is missing.
    pub path: PathBuf,
}

#[derive(Debug, PartialEq, Eq)]
pub(in crate::disk) enum Unreadable {
    Damaged,
    /// An intact manifest of this other format version.
    Version(u16),
}

impl Manifest {
    pub fn encode(&self) -> Vec<u8> {
        let mut contents = Vec::new();
        contents.put_u16_le(FORMAT_VERSION);
        contents.put_u128_le(self.store);
        contents.put_u128_le(self.dir);
        contents.put_u32_le(self.epoch);
        contents.put_u16_le(self.members.len() as u16);
        for member in &self.members {
            let path = member.path.as_os_str().as_bytes();
            contents.put_u128_le(member.dir);
            contents.put_u16_le(path.len() as u16);
            contents.put_slice(path);
        }
        contents.put_u32_le(self.eras.placed_since);
        contents.put_u32_le(self.eras.void_before);
        envelope(&contents)
    }

    /// Bytes after the manifest are ignored: it is rewritten in place, and may have been longer.
    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let mut contents = open_envelope(bytes).ok_or(Unreadable::Damaged)?;
        match contents.try_get_u16_le() {
            Ok(FORMAT_VERSION) => Self::decode_fields(contents).ok_or(Unreadable::Damaged),
            Ok(other) => Err(Unreadable::Version(other)),
            Err(_) => Err(Unreadable::Damaged),
        }
    }

    fn decode_fields(mut input: &[u8]) -> Option<Self> {
        let (store, dir) = (input.try_get_u128_le().ok()?, input.try_get_u128_le().ok()?);
        let epoch = input.try_get_u32_le().ok()?;
        let count = input.try_get_u16_le().ok()?;
        let member = |_| {
            let (dir, len) = (input.try_get_u128_le().ok()?, input.try_get_u16_le().ok()?);
            Some(Member { dir, path: OsStr::from_bytes(input.split_off(..len.into())?).into() })
        };
        let members = (0..count).map(member).collect::<Option<_>>()?;
        let placed_since = input.try_get_u32_le().unwrap_or(epoch);
        let eras = Eras { placed_since, void_before: input.try_get_u32_le().unwrap_or(0) };
        Some(Self { store, dir, epoch, members, eras })
    }
}

/// The same in every format version, so that a newer store can be told from a damaged one.
fn envelope(contents: &[u8]) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    bytes.put_u32_le(contents.len() as u32);
    bytes.put_u32_le(crc32c(contents));
    bytes.put_slice(contents);
    bytes
}

fn open_envelope(bytes: &[u8]) -> Option<&[u8]> {
    let mut input = bytes.strip_prefix(MAGIC)?;
    let (len, checksum) = (input.try_get_u32_le().ok()?, input.try_get_u32_le().ok()?);
    input.get(..len as usize).filter(|contents| crc32c(contents) == checksum)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_byte_is_damage_and_never_another_version() {
        let members =
            vec![Member { dir: 2, path: "/a".into() }, Member { dir: 3, path: "/b".into() }];
        let eras = Eras { placed_since: 5, void_before: 3 };
        let manifest = Manifest { store: 1, dir: 2, epoch: 7, members, eras };
        let bytes = manifest.encode();
        assert_eq!(Manifest::decode(&bytes), Ok(manifest));
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1;
            assert_eq!(Manifest::decode(&damaged), Err(Unreadable::Damaged), "byte {at}");
        }
        assert_eq!(Manifest::decode(&envelope(&[2, 0, 9])), Err(Unreadable::Version(2)));
    }
}
