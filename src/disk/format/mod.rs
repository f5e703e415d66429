//! The bytes of a store's files, as `docs/format.md` describes them. Nothing here does I/O.

pub(super) mod backup;
pub(super) mod body;
pub(super) mod history;
pub(super) mod journal;
pub(super) mod manifest;
pub(super) mod names;
pub(super) mod page;
pub(super) mod record;

use bytes::{Buf, BufMut};
use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi as crc32c};

pub(super) use self::body::Layout;
pub(super) use self::manifest::{Eras, Manifest};
pub(super) use self::names::{MarkerState, SegmentName};
pub(super) use self::page::Catalog;
pub(super) use self::record::{
    Extension, FileRef, Namespace, Put, Record, footprint, is_protected,
};
pub(crate) use crate::serial::Serial;

/// The newest version. A store stays at version 1 until it needs more.
pub(super) const FORMAT_VERSION: u16 = 2;

impl Serial {
    const LEN: usize = 12;

    pub(super) fn encode(self, out: &mut impl BufMut) {
        out.put_u32_le(self.epoch);
        out.put_u64_le(self.counter);
    }

    pub(super) fn decode(input: &mut &[u8]) -> Option<Self> {
        Some(Self { epoch: input.try_get_u32_le().ok()?, counter: input.try_get_u64_le().ok()? })
    }
}

/// Ties checksums to one store and one file or version, so that bytes from elsewhere never pass.
#[derive(Clone, Copy)]
pub(super) struct Seed {
    pub store: u128,
    pub serial: Serial,
}

impl Seed {
    /// The checksum to store for `bytes` at `position`.
    pub fn checksum(self, position: u64, bytes: &[u8]) -> u32 {
        self.bind(position, crc32c(bytes))
    }

    /// The same from a plain CRC, which can be taken before the serial is known.
    pub fn bind(self, position: u64, crc: u32) -> u32 {
        let mut context = [0; 16 + Serial::LEN + 8];
        let mut out = &mut context[..];
        out.put_u128_le(self.store);
        self.serial.encode(&mut out);
        out.put_u64_le(position);
        crc ^ crc32c(&context)
    }
}

/// The CRC of some bytes whose CRC is `crc`, followed by `more`.
fn extend_crc32c(crc: u32, more: &[u8]) -> u32 {
    match (crc, more) {
        (_, []) => crc,
        (0, _) => crc32c(more),
        _ => {
            let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!crc).into());
            digest.update(more);
            digest.finalize() as u32
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_crc32c() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
        for (front, back) in (0..=9).map(|middle| b"123456789".split_at(middle)) {
            assert_eq!(extend_crc32c(crc32c(front), back), 0xe306_9283);
        }
    }
}
