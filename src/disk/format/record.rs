//! A record's header: one put or one removal.

use bytes::{Buf, BufMut};

use super::body::{Layout, SHAPE_PREFIX_LEN};
use super::{Seed, Serial};
use crate::arena::PAGE;
use crate::compression::{Codec, Encoding};
use crate::limits::{MAX_BLOCK_BYTES, MAX_ID_BYTES, MAX_METADATA_BYTES, MAX_SHAPE_BYTES};
use crate::{BlockKind, StorageLevel};

const PUT: u8 = 1;
const INTERNAL: u8 = 1 << 1;
const CACHEABLE: u8 = 1 << 2;
const BLOB: u8 = 1 << 3;
const EXPIRES: u8 = 1 << 4;
const EXTENDED: u8 = 1 << 5;
const SHORT: u8 = 1 << 6;
const KNOWN_FLAGS: u8 = PUT | INTERNAL | CACHEABLE | BLOB | EXPIRES | EXTENDED | SHORT;

const PROTECTED: u8 = 1;
const SHAPED: u8 = 1 << 1;
/// The extension's upper half is the number of a codec, or 0.
const CODEC_SHIFT: u32 = 4;
const KNOWN_EXTENSIONS: u8 = PROTECTED | SHAPED | u8::MAX << CODEC_SHIFT;

const LONG_FIELDS: Widths = Widths { id_len: 2, epoch: 4, counter: 8, size: 8, metadata_len: 2 };
const SHORT_FIELDS: Widths = Widths { id_len: 1, epoch: 2, counter: 6, size: 2, metadata_len: 0 };
const FLAGS_LEN: usize = 1;
/// The body's offset and the checksum.
const PUT_LEN: usize = 4 + 4;
const BLOB_LEN: usize = Serial::LEN + 4;
const EXPIRY_LEN: usize = 8;

/// The highest `pack_below`. A read takes a buffer for a packed body before it can check anything.
const MAX_PACKED_BYTES: u64 = 16 << 20;

/// A header is written twice in its frame, and once in its segment's index.
const HEADER_COPIES: usize = 3;

/// The bytes of the fields that a short header narrows.
struct Widths {
    id_len: usize,
    epoch: usize,
    counter: usize,
    size: usize,
    metadata_len: usize,
}

impl Widths {
    fn of(is_short: bool) -> &'static Self {
        if is_short { &SHORT_FIELDS } else { &LONG_FIELDS }
    }

    fn tombstone_len(&self, id: &str) -> usize {
        FLAGS_LEN + self.id_len + self.epoch + self.counter + id.len()
    }

    fn put_len(
        &self,
        id: &str,
        packed: bool,
        expires: bool,
        extension: Option<Extension>,
    ) -> usize {
        let optional = usize::from(!packed) * BLOB_LEN
            + usize::from(expires) * EXPIRY_LEN
            + extension.map_or(0, |it| 1 + usize::from(it.encoding.is_some()) * self.size);
        self.tombstone_len(id) + PUT_LEN + self.size + self.metadata_len + optional
    }
}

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
    /// Its header has the narrow fields of format 2.
    pub is_short: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Put {
    /// Where the body starts in the segment.
    pub offset: u32,
    /// The length of the payload, which is the block's size unless it is compressed.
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
    /// How the payload is compressed, if it is.
    pub encoding: Option<Encoding>,
}

impl Extension {
    /// `None` if a record of format 1 says the same.
    pub fn if_needed(self, id: &str) -> Option<Self> {
        (self.has_shape || self.encoding.is_some() || self.is_protected != is_protected(id, None))
            .then_some(self)
    }
}

impl Put {
    /// The size of the block as its readers get it.
    pub fn block_size(&self) -> u64 {
        self.extension.and_then(|it| it.encoding).map_or(self.size, |encoding| encoding.size)
    }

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
pub(in crate::disk) fn footprint(
    id: &str,
    layout: Layout,
    expires: bool,
    extension: Option<Extension>,
    is_short: bool,
) -> u64 {
    let header = Widths::of(is_short).put_len(id, layout.packed, expires, extension);
    let body = if layout.is_aligned() { layout.len().next_multiple_of(PAGE) } else { layout.len() };
    (HEADER_COPIES * header + body) as u64
}

impl<'a> Record<'a> {
    /// The tombstone that ends this version of a user's block, and no later one.
    pub fn tombstone(id: &'a str, version: Serial) -> Self {
        Self { id, namespace: Namespace::User, version, put: None, is_short: false }
    }

    /// Whether it is a user's put that a cache may evict.
    pub fn is_evictable(&self) -> bool {
        self.namespace == Namespace::User
            && self.put.is_some_and(|put| !is_protected(self.id, put.extension))
    }

    /// Whether a short header can hold it.
    pub fn can_be_short(&self) -> bool {
        let fits = |value: u64, width: usize| value >> (8 * width) == 0;
        let Widths { id_len, epoch, counter, size, .. } = SHORT_FIELDS;
        fits(self.id.len() as u64, id_len)
            && fits(self.version.epoch.into(), epoch)
            && fits(self.version.counter, counter)
            && self.put.is_none_or(|put| {
                fits(put.size.max(put.block_size()), size) && put.metadata_len == 0
            })
    }

    pub fn encoded_len(&self) -> usize {
        let widths = Widths::of(self.is_short);
        self.put.map_or(
            widths.tombstone_len(self.id),
            |Put { file, expires_at, extension, .. }| {
                widths.put_len(self.id, file.is_none(), expires_at.is_some(), extension)
            },
        )
    }

    pub fn body_len(&self) -> usize {
        self.put.map_or(0, |put| put.layout().len())
    }

    pub fn footprint(&self) -> u64 {
        match self.put {
            Some(put @ Put { expires_at, extension, .. }) => {
                footprint(self.id, put.layout(), expires_at.is_some(), extension, self.is_short)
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
        let flags =
            flag(INTERNAL, self.namespace == Namespace::Internal) | flag(SHORT, self.is_short);
        out.put_u8(flags | self.put.map_or(0, put_flags));
        let widths = Widths::of(self.is_short);
        out.put_uint_le(self.id.len() as u64, widths.id_len);
        out.put_uint_le(self.version.epoch.into(), widths.epoch);
        out.put_uint_le(self.version.counter, widths.counter);
        if let Some(put) = self.put {
            out.put_u32_le(put.offset);
            out.put_uint_le(put.size, widths.size);
            out.put_uint_le(put.metadata_len.into(), widths.metadata_len);
            out.put_u32_le(put.checksum);
            if let Some(file) = put.file {
                file.name.encode(out);
                out.put_u32_le(file.table_checksum);
            }
            if let Some(expires_at) = put.expires_at {
                out.put_u64_le(expires_at);
            }
            if let Some(Extension { is_protected, has_shape, encoding }) = put.extension {
                let codec = encoding.map_or(0, |it| (it.codec as u8) << CODEC_SHIFT);
                out.put_u8(flag(PROTECTED, is_protected) | flag(SHAPED, has_shape) | codec);
                encoding.inspect(|it| out.put_uint_le(it.size, widths.size));
            }
        }
        out.put_slice(self.id.as_bytes());
    }

    /// Reads one record from the front of `input`.
    pub fn decode(input: &mut &'a [u8]) -> Option<Self> {
        let flags = input.try_get_u8().ok().filter(|flags| flags & !KNOWN_FLAGS == 0)?;
        let is_short = flags & SHORT != 0;
        let widths = Widths::of(is_short);
        let id_len = input.try_get_uint_le(widths.id_len).ok()? as usize;
        let epoch = input.try_get_uint_le(widths.epoch).ok()? as u32;
        let version = Serial { epoch, counter: input.try_get_uint_le(widths.counter).ok()? };
        let put = if flags & PUT == 0 { None } else { Some(decode_put(flags, input)?) };
        let id = str::from_utf8(input.split_off(..id_len)?).ok()?;
        let namespace = if flags & INTERNAL == 0 { Namespace::User } else { Namespace::Internal };
        (1..=MAX_ID_BYTES).contains(&id_len).then_some(Self {
            id,
            namespace,
            version,
            put,
            is_short,
        })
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
    let widths = Widths::of(flags & SHORT != 0);
    let mut put = Put {
        offset: input.try_get_u32_le().ok()?,
        size: input.try_get_uint_le(widths.size).ok()?,
        metadata_len: input.try_get_uint_le(widths.metadata_len).ok()? as u16,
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
        let encoding = match bits >> CODEC_SHIFT {
            0 => None,
            number => {
                let size = input.try_get_uint_le(widths.size).ok()?;
                Some(Encoding { codec: Codec::from_number(number)?, size })
            }
        };
        let (is_protected, has_shape) = (bits & PROTECTED != 0, bits & SHAPED != 0);
        put.extension = Some(Extension { is_protected, has_shape, encoding });
    }
    let has_shape = put.extension.is_some_and(|extension| extension.has_shape);
    let most_metadata =
        MAX_METADATA_BYTES + usize::from(has_shape) * (SHAPE_PREFIX_LEN + MAX_SHAPE_BYTES);
    let is_within_limits = usize::from(put.metadata_len) <= most_metadata
        && put.block_size()
            <= if put.file.is_some() { MAX_BLOCK_BYTES } else { MAX_PACKED_BYTES - 1 };
    let encoding = put.extension.and_then(|extension| extension.encoding);
    (is_within_limits && encoding.is_none_or(|it| it.fits(put.size))).then_some(put)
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
        let record = Record::tombstone("ab", VERSION);
        assert_eq!(encoded(&record), b"\0\x02\0\x02\0\0\0\x09\0\0\0\0\0\0\0ab");
        assert_eq!(
            encoded(&Record { is_short: true, ..record }),
            b"\x40\x02\x02\0\x09\0\0\0\0\0ab"
        );
    }

    #[test]
    fn every_optional_field_survives() {
        let extension = |size| {
            let encoding = Some(Encoding { codec: Codec::Zstd, size });
            Some(Extension { is_protected: true, has_shape: true, encoding })
        };
        let put = Put {
            offset: 4096,
            size: MAX_BLOCK_BYTES,
            metadata_len: 1024,
            checksum: 7,
            level: StorageLevel::MemoryAndDisk,
            file: Some(FileRef { name: VERSION, table_checksum: 8 }),
            expires_at: Some(1 << 41),
            extension: extension(MAX_BLOCK_BYTES),
        };
        let (namespace, is_short) = (Namespace::Internal, false);
        let record = Record { id: "é", namespace, version: VERSION, put: Some(put), is_short };
        assert_eq!(encoded(&record)[0], KNOWN_FLAGS & !SHORT);

        let small = Put { size: 9, metadata_len: 0, extension: extension(u16::MAX.into()), ..put };
        let (id, version) = (&"x".repeat(255), Serial { epoch: 0xffff, counter: (1 << 48) - 1 });
        let short = Record { id, version, put: Some(small), is_short: true, ..record };
        assert!(short.can_be_short());
        for too_large in [
            Record { id: &"x".repeat(256), ..short },
            Record { version: Serial { epoch: 1 << 16, ..version }, ..short },
            Record { version: Serial { counter: 1 << 48, ..version }, ..short },
            Record { put: Some(Put { size: 1 << 16, ..small }), ..short },
            Record { put: Some(Put { extension: extension(1 << 16), ..small }), ..short },
            Record { put: Some(Put { metadata_len: 1, ..small }), ..short },
        ] {
            assert!(!too_large.can_be_short(), "{too_large:?}");
        }
        assert_eq!(encoded(&short)[0], KNOWN_FLAGS);
    }
}
