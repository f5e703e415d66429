//! The file that says which store a directory belongs to, and which others belong with it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytes::{Buf, BufMut};

use super::{FORMAT_VERSION, crc32c};

const MAGIC: &[u8; 8] = b"BYstore\0";

/// A later release may add codecs to the format's own, and say so with a bit for each.
const NO_CODECS: u16 = 0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Manifest {
    /// Version 1 has nothing after [`Eras::void_before`].
    pub format: u16,
    pub store: u128,
    /// This directory's id.
    pub dir: u128,
    pub epoch: u32,
    /// Every directory of the store, in the order of placement.
    pub members: Vec<Member>,
    pub eras: Eras,
    pub cache: CacheState,
}

/// What a store remembers of being a cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::disk) struct CacheState {
    /// `None` if the store is not a cache.
    pub quota: Option<u64>,
    /// The cache has served, and has not stopped cleanly since.
    pub is_running: bool,
    /// How many journals of invalidations the next open must find.
    pub journals: u16,
}

/// Epochs that tell a cache which blocks it must drop, because records that replaced or removed
/// them may be lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::disk) struct Eras {
    /// The set of directories has not changed since this epoch, so each id has stayed in one
    /// directory.
    pub placed_since: u32,
    /// Evictable blocks from earlier epochs are dropped at open.
    pub void_before: u32,
    /// Protected blocks from earlier epochs are dropped at open.
    pub protected_void_before: u32,
}

impl Eras {
    /// Voids every user's block from the epochs before `epoch`.
    pub fn void_all_before(&mut self, epoch: u32) {
        *self =
            self.latest(Self { placed_since: 0, void_before: epoch, protected_void_before: epoch });
    }

    /// The later of the two in each field.
    pub fn latest(self, other: Self) -> Self {
        Self {
            placed_since: self.placed_since.max(other.placed_since),
            void_before: self.void_before.max(other.void_before),
            protected_void_before: self.protected_void_before.max(other.protected_void_before),
        }
    }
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
    /// An intact manifest of a store that has records with these codecs.
    Codecs(u16),
}

impl Manifest {
    pub fn encode(&self) -> Vec<u8> {
        let mut contents = Vec::new();
        contents.put_u16_le(self.format);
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
        if self.format > 1 {
            contents.put_u32_le(self.eras.protected_void_before);
            contents.put_u64_le(self.cache.quota.unwrap_or(0));
            contents.put_u8(self.cache.is_running.into());
            contents.put_u16_le(self.cache.journals);
            contents.put_u16_le(NO_CODECS);
        }
        envelope(&contents)
    }

    /// Bytes after the manifest are ignored: it is rewritten in place, and may have been longer.
    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let mut contents = open_envelope(bytes).ok_or(Unreadable::Damaged)?;
        match contents.try_get_u16_le() {
            Ok(format @ 1..=FORMAT_VERSION) => match Self::decode_fields(format, contents) {
                Some((manifest, NO_CODECS)) => Ok(manifest),
                Some((_, codecs)) => Err(Unreadable::Codecs(codecs)),
                None => Err(Unreadable::Damaged),
            },
            Ok(other) => Err(Unreadable::Version(other)),
            Err(_) => Err(Unreadable::Damaged),
        }
    }

    /// The manifest, and the codecs that its store uses.
    fn decode_fields(format: u16, mut input: &[u8]) -> Option<(Self, u16)> {
        let (store, dir) = (input.try_get_u128_le().ok()?, input.try_get_u128_le().ok()?);
        let epoch = input.try_get_u32_le().ok()?;
        let count = input.try_get_u16_le().ok()?;
        let member = |_| {
            let (dir, len) = (input.try_get_u128_le().ok()?, input.try_get_u16_le().ok()?);
            Some(Member { dir, path: OsStr::from_bytes(input.split_off(..len.into())?).into() })
        };
        let members = (0..count).map(member).collect::<Option<_>>()?;
        // The first stores of version 1 end here.
        let (placed_since, void_before) = match format == 1 && input.is_empty() {
            true => (epoch, 0),
            false => (input.try_get_u32_le().ok()?, input.try_get_u32_le().ok()?),
        };
        let mut eras = Eras { placed_since, void_before, protected_void_before: 0 };
        let (mut cache, mut codecs) = (CacheState::default(), NO_CODECS);
        if format > 1 {
            eras.protected_void_before = input.try_get_u32_le().ok()?;
            cache.quota = Some(input.try_get_u64_le().ok()?).filter(|&quota| quota > 0);
            cache.is_running = input.try_get_u8().ok()? != 0;
            cache.journals = input.try_get_u16_le().ok()?;
            codecs = input.try_get_u16_le().ok()?;
        }
        Some((Self { format, store, dir, epoch, members, eras, cache }, codecs))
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
    fn version_1_may_end_after_its_directories() {
        let (members, cache) = (vec![Member { dir: 2, path: "/a".into() }], CacheState::default());
        let eras = Eras { placed_since: 7, ..Eras::default() };
        let manifest = Manifest { format: 1, store: 1, dir: 2, epoch: 7, members, eras, cache };
        let bytes = manifest.encode();
        assert_eq!(Manifest::decode(&envelope(&bytes[16..bytes.len() - 8])), Ok(manifest));
    }

    #[test]
    fn any_flipped_byte_is_damage_and_never_another_version() {
        let members =
            vec![Member { dir: 2, path: "/a".into() }, Member { dir: 3, path: "/b".into() }];
        let eras = Eras { placed_since: 5, void_before: 3, protected_void_before: 2 };
        let cache = CacheState { quota: Some(9), is_running: true, journals: 4 };
        let manifest = Manifest { format: 2, store: 1, dir: 2, epoch: 7, members, eras, cache };
        let bytes = manifest.encode();
        assert_eq!(Manifest::decode(&bytes), Ok(manifest));
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1;
            assert_eq!(Manifest::decode(&damaged), Err(Unreadable::Damaged), "byte {at}");
        }
        assert_eq!(Manifest::decode(&envelope(&[3, 0, 9])), Err(Unreadable::Version(3)));
        let compressed = envelope(&[&bytes[16..bytes.len() - 2], &[2, 0]].concat());
        assert_eq!(Manifest::decode(&compressed), Err(Unreadable::Codecs(2)));
    }
}
