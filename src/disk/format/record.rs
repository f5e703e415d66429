//! A record's header: one put or one removal.

use bytes::{Buf, BufMut};

use super::body::{Layout, SHAPE_PREFIX_LEN};
use super::{Seed, Serial};
use crate::arena::PAGE;
use crate::limits::{MAX_BLOCK_BYTES, MAX_ID_BYTES, MAX_METADATA_BYTES, MAX_SHAPE_BYTES};
use crate::{BlockKind, StorageLevel};

const PUT: u8 = 1;
const INTERNAL: u8 = 1 << 1;
const CACHEABLE: u8 = 1 << 2;
const BLOB: u8 = 1 << 3;
const EXPIRES: u8 = 1 << 4;
const EXTENDED: u8 = 1 << 5;
const KNOWN_FLAGS: u8 = PUT | INTERNAL | CACHEABLE | BLOB | EXPIRES | EXTENDED;

const PROTECTED: u8 = 1;
const SHAPED: u8 = 1 << 1;
/// The extension's upper half names a codec. A store that uses one says so in its manifest.
const KNOWN_EXTENSIONS: u8 = PROTECTED | SHAPED;

/// Flags, the id's length and the version.
const COMMON_LEN: usize = 1 + 2 + Serial::LEN;
/// The body's offset, the size, the metadata's length and the checksum.
const PUT_LEN: usize = 4 + 8 + 2 + 4;
const BLOB_LEN: usize = Serial::LEN + 4;
const EXPIRY_LEN: usize = 8;

/// The highest `pack_below`. A read takes a buffer for a packed body before it can check anything.
const MAX_PACKED_BYTES: u64 = 16 << 20;

/// A header is written twice in its frame, and once in its segment's index.
const HEADER_COPIES: usize = 3;

/// The same id in two namespaces names two blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::disk) enum Namespace {
    User,
    /// The engine's own state, which callers cannot see or name.
    Internal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Record<'a> {
    pub id: &'a str,
    pub namespace: Namespace,
    pub version: Serial,
    /// `None` makes this a tombstone.
    pub put: Option<Put>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Put {
    /// Where the body starts in the segment.
    pub offset: u32,
    pub size: u64,
    pub metadata_len: u16,
    pub checksum: u32,
    pub level: StorageLevel,
    pub file: Option<FileRef>,
    /// Milliseconds since the Unix epoch.
    pub expires_at: Option<u64>,
    pub extension: Option<Extension>,
}

/// What format 2 adds to a put.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Extension {
    /// No cache evicts the block.
    pub is_protected: bool,
    /// The metadata in the body starts with the shape of the block's values.
    pub has_shape: bool,
}

impl Extension {
    /// `None` if a record of format 1 says the same.
    pub fn if_needed(self, id: &str) -> Option<Self> {
        (self.has_shape || self.is_protected != is_protected(id, None)).then_some(self)
    }
}

impl Put {
    pub fn layout(&self) -> Layout {
        Layout {
            size: self.size,
            metadata_len: self.metadata_len.into(),
            packed: self.file.is_none(),
        }
    }

    /// Whether all of `body` passes the checksums in this header.
    pub fn matches(&self, body: &[u8], seed: Seed) -> bool {
        self.layout().is_whole(body, self.checksum, self.file.map(|file| file.table_checksum), seed)
    }
}

/// Whether a cache must keep this block. A record of format 1 has no extension, and its name
/// decides.
pub(in crate::disk) fn is_protected(id: &str, extension: Option<Extension>) -> bool {
    use BlockKind::{Shuffle, ShuffleData, ShuffleIndex, Stream, TempLocal, TempShuffle};
    extension.map(|it| it.is_protected).unwrap_or_else(|| match BlockKind::of(id) {
        Shuffle { .. } | ShuffleData { .. } | ShuffleIndex { .. } => true,
        kind => matches!(kind, Stream { .. } | TempLocal { .. } | TempShuffle { .. }),
    })
}

/// The file that holds a large block's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) struct FileRef {
    pub name: Serial,
    /// Lets recovery tell a torn table without reading the file.
    pub table_checksum: u32,
}

/// The room that a put takes in a densely written segment.
pub(in crate::disk) fn footprint(id: &str, layout: Layout, expires: bool, extended: bool) -> u64 {
    let optional = usize::from(!layout.packed) * BLOB_LEN
        + usize::from(expires) * EXPIRY_LEN
        + usize::from(extended);
    let header = COMMON_LEN + PUT_LEN + optional + id.len();
    let body = if layout.len() < PAGE { layout.len() } else { layout.len().next_multiple_of(PAGE) };
    (HEADER_COPIES * header + body) as u64
}

impl<'a> Record<'a> {
    /// The tombstone that ends this version of a user's block, and no later one.
    pub fn tombstone(id: &'a str, version: Serial) -> Self {
        Self { id, namespace: Namespace::User, version, put: None }
    }

    /// Whether it is a user's put that a cache may evict.
    pub fn is_evictable(&self) -> bool {
        self.namespace == Namespace::User
            && self.put.is_some_and(|put| !is_protected(self.id, put.extension))
    }

    pub fn encoded_len(&self) -> usize {
        let put_len = |put: Put| {
            PUT_LEN
                + put.file.map_or(0, |_| BLOB_LEN)
                + put.expires_at.map_or(0, |_| EXPIRY_LEN)
                + usize::from(put.extension.is_some())
        };
        COMMON_LEN + self.put.map_or(0, put_len) + self.id.len()
    }

    pub fn body_len(&self) -> usize {
        self.put.map_or(0, |put| put.layout().len())
    }

    pub fn footprint(&self) -> u64 {
        match self.put {
            Some(put) => {
                footprint(self.id, put.layout(), put.expires_at.is_some(), put.extension.is_some())
            }
            None => (HEADER_COPIES * self.encoded_len()) as u64,
        }
    }

    pub fn encode(&self, out: &mut impl BufMut) {
        let flag = |flag: u8, set: bool| if set { flag } else { 0 };
        let put_flags = |put: Put| {
            PUT | flag(CACHEABLE, put.level.uses_memory())
                | flag(BLOB, put.file.is_some())
                | flag(EXPIRES, put.expires_at.is_some())
                | flag(EXTENDED, put.extension.is_some())
        };
        out.put_u8(
            flag(INTERNAL, self.namespace == Namespace::Internal) | self.put.map_or(0, put_flags),
        );
        out.put_u16_le(self.id.len() as u16);
        self.version.encode(out);
        if let Some(put) = self.put {
            out.put_u32_le(put.offset);
            out.put_u64_le(put.size);
            out.put_u16_le(put.metadata_len);
            out.put_u32_le(put.checksum);
            if let Some(file) = put.file {
                file.name.encode(out);
                out.put_u32_le(file.table_checksum);
            }
            if let Some(expires_at) = put.expires_at {
                out.put_u64_le(expires_at);
            }
            if let Some(Extension { is_protected, has_shape }) = put.extension {
                out.put_u8(flag(PROTECTED, is_protected) | flag(SHAPED, has_shape));
            }
        }
        out.put_slice(self.id.as_bytes());
    }

    /// Reads one record from the front of `input`.
    pub fn decode(input: &mut &'a [u8]) -> Option<Self> {
        let flags = input.try_get_u8().ok().filter(|flags| flags & !KNOWN_FLAGS == 0)?;
        let id_len = usize::from(input.try_get_u16_le().ok()?);
        let version = Serial::decode(input)?;
        let put = if flags & PUT == 0 { None } else { Some(decode_put(flags, input)?) };
        let id = str::from_utf8(input.split_off(..id_len)?).ok()?;
        let namespace = if flags & INTERNAL == 0 { Namespace::User } else { Namespace::Internal };
        (1..=MAX_ID_BYTES).contains(&id_len).then_some(Self { id, namespace, version, put })
    }

    /// The records of a page that has passed its checksum. `None` stands for bytes that are not one.
    pub fn decode_all(mut input: &'a [u8]) -> impl Iterator<Item = Option<Self>> {
        std::iter::from_fn(move || {
            let record = (!input.is_empty()).then(|| Self::decode(&mut input))?;
            if record.is_none() {
                input = &[];
            }
            Some(record)
        })
    }
}

fn decode_put(flags: u8, input: &mut &[u8]) -> Option<Put> {
    let mut put = Put {
        offset: input.try_get_u32_le().ok()?,
        size: input.try_get_u64_le().ok().filter(|&size| size <= MAX_BLOCK_BYTES)?,
        metadata_len: input.try_get_u16_le().ok()?,
        checksum: input.try_get_u32_le().ok()?,
        level: if flags & CACHEABLE == 0 {
            StorageLevel::DiskOnly
        } else {
            StorageLevel::MemoryAndDisk
        },
        file: None,
        expires_at: None,
        extension: None,
    };
    if flags & BLOB != 0 {
        put.file = Some(FileRef {
            name: Serial::decode(input)?,
            table_checksum: input.try_get_u32_le().ok()?,
        });
    }
    if flags & EXPIRES != 0 {
        put.expires_at = Some(input.try_get_u64_le().ok()?);
    }
    if flags & EXTENDED != 0 {
        let bits = input.try_get_u8().ok().filter(|bits| bits & !KNOWN_EXTENSIONS == 0)?;
        put.extension =
            Some(Extension { is_protected: bits & PROTECTED != 0, has_shape: bits & SHAPED != 0 });
    }
    let has_shape = put.extension.is_some_and(|extension| extension.has_shape);
    let most_metadata =
        MAX_METADATA_BYTES + usize::from(has_shape) * (SHAPE_PREFIX_LEN + MAX_SHAPE_BYTES);
    let is_within_limits = usize::from(put.metadata_len) <= most_metadata
        && (put.file.is_some() || put.size < MAX_PACKED_BYTES);
    is_within_limits.then_some(put)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION: Serial = Serial { epoch: 2, counter: 9 };

    fn encoded(record: &Record<'_>) -> Vec<u8> {
        let mut bytes = Vec::new();
        record.encode(&mut bytes);
        assert_eq!(bytes.len(), record.encoded_len());
        assert_eq!(Record::decode(&mut &bytes[..]).as_ref(), Some(record));
        for cut in 0..bytes.len() {
            assert_eq!(Record::decode(&mut &bytes[..cut]), None);
        }
        bytes
    }

    #[test]
    fn a_tombstone_has_the_documented_bytes() {
        let record = Record { id: "ab", namespace: Namespace::User, version: VERSION, put: None };
        assert_eq!(encoded(&record), b"\0\x02\0\x02\0\0\0\x09\0\0\0\0\0\0\0ab");
    }

    #[test]
    fn every_optional_field_survives() {
        let put = Put {
            offset: 4096,
            size: MAX_BLOCK_BYTES,
            metadata_len: 1024,
            checksum: 7,
            level: StorageLevel::MemoryAndDisk,
            file: Some(FileRef { name: VERSION, table_checksum: 8 }),
            expires_at: Some(1 << 41),
            extension: Some(Extension { is_protected: true, has_shape: true }),
        };
        let record =
            Record { id: "é", namespace: Namespace::Internal, version: VERSION, put: Some(put) };
        assert_eq!(encoded(&record)[0], KNOWN_FLAGS);
    }
}
