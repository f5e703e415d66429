//! What the index keeps for a block.

use bytes::{Buf, BufMut};

use crate::StorageLevel;
use crate::compression::{Codec, Encoding};
use crate::disk::format::{Extension, Layout, Put, Record, Serial, footprint};

const SIZE_BITS: u32 = 41;
const METADATA_BITS: u32 = 15;
const PACKED: u64 = 1 << (SIZE_BITS + METADATA_BITS);
const CACHEABLE: u64 = PACKED << 1;
const EXTENDED: u64 = PACKED << 2;
const PROTECTED: u64 = PACKED << 3;
const SHAPED: u64 = PACKED << 4;
const SHORT: u64 = PACKED << 5;
/// The top two bits are the number of a codec, or 0.
const CODEC_SHIFT: u32 = SIZE_BITS + METADATA_BITS + 6;
/// An encoded location takes 8 bytes less if the block does not expire, and again if it is not compressed.
const MAX_LEN: usize = 48;

/// Where a block's record is, and enough of its header to read the body in one go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::disk) struct Location {
    pub version: Serial,
    /// The lengths of the payload and the metadata, the flags and the codec.
    bits: u64,
    /// The size of the block as its readers get it.
    pub size: u64,
    pub segment: u32,
    pub offset: u32,
    pub checksum: u32,
    /// By the engine's calendar, which may be ahead of the system's clock.
    pub expires_at: Option<u64>,
}

impl Location {
    pub fn new(record: &Record<'_>, segment: u32, put: &Put) -> Self {
        let flag = |flag: u64, set: bool| if set { flag } else { 0 };
        let extension = |it: Extension| {
            EXTENDED
                | flag(PROTECTED, it.is_protected)
                | flag(SHAPED, it.has_shape)
                | it.encoding.map_or(0, |it| (it.codec as u64) << CODEC_SHIFT)
        };
        let bits = put.size
            | u64::from(put.metadata_len) << SIZE_BITS
            | flag(PACKED, put.file.is_none())
            | flag(CACHEABLE, put.level.uses_memory())
            | flag(SHORT, record.is_short)
            | put.extension.map_or(0, extension);
        let Put { offset, checksum, expires_at, .. } = *put;
        Self {
            version: record.version,
            bits,
            size: put.block_size(),
            segment,
            offset,
            checksum,
            expires_at,
        }
    }

    pub fn encoded<R>(&self, look: impl FnOnce(&[u8]) -> R) -> R {
        let mut bytes = [0; MAX_LEN];
        let mut rest = &mut bytes[..];
        self.version.encode(&mut rest);
        rest.put_u64_le(self.bits);
        self.encoding().inspect(|encoding| rest.put_u64_le(encoding.size));
        [self.segment, self.offset, self.checksum].into_iter().for_each(|it| rest.put_u32_le(it));
        self.expires_at.inspect(|&expiry| rest.put_u64_le(expiry));
        let len = MAX_LEN - rest.len();
        look(&bytes[..len])
    }

    #[inline]
    pub fn decode(mut bytes: &[u8]) -> Self {
        let (version, bits) = (Serial::decode(&mut bytes).unwrap_or_default(), bytes.get_u64_le());
        Self {
            version,
            bits,
            size: if bits >> CODEC_SHIFT == 0 {
                bits % (1 << SIZE_BITS)
            } else {
                bytes.get_u64_le()
            },
            segment: bytes.get_u32_le(),
            offset: bytes.get_u32_le(),
            checksum: bytes.get_u32_le(),
            expires_at: bytes.try_get_u64_le().ok(),
        }
    }

    pub fn layout(&self) -> Layout {
        Layout {
            size: self.bits % (1 << SIZE_BITS),
            metadata_len: (self.bits >> SIZE_BITS) as usize % (1 << METADATA_BITS),
            packed: self.bits & PACKED != 0,
        }
    }

    pub fn footprint(&self, id: &str) -> u64 {
        let is_short = self.bits & SHORT != 0;
        footprint(id, self.layout(), self.expires_at.is_some(), self.extension(), is_short)
    }

    #[inline]
    pub fn encoding(&self) -> Option<Encoding> {
        let codec = Codec::from_number((self.bits >> CODEC_SHIFT) as u8)?;
        Some(Encoding { codec, size: self.size })
    }

    pub fn extension(&self) -> Option<Extension> {
        (self.bits & EXTENDED != 0).then_some(Extension {
            is_protected: self.bits & PROTECTED != 0,
            has_shape: self.bits & SHAPED != 0,
            encoding: self.encoding(),
        })
    }

    pub fn level(&self) -> StorageLevel {
        match self.bits & CACHEABLE {
            0 => StorageLevel::DiskOnly,
            _ => StorageLevel::MemoryAndDisk,
        }
    }
}
