//! A record's body: the payload if it is packed, then the metadata, then a table of checksums.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Buf;

use super::{Seed, crc32c, extend_crc32c};
use crate::arena::{PAGE, copy_uncached};

/// The span of one checksum in a table, and so the least that a range read reads.
pub(in crate::disk) const CHUNK: usize = 64 << 10;
pub(in crate::disk) const SUM_LEN: usize = 4;

/// A shape follows its length.
pub(in crate::disk) const SHAPE_PREFIX_LEN: usize = 2;

/// A shorter copy gains nothing from bypassing the cache.
const UNCACHED_FROM_BYTES: usize = 16 << 10;

/// The positions that seed the checksums of the head and the table. No chunk has them.
const HEAD_POSITION: u64 = u64::MAX;
const TABLE_POSITION: u64 = u64::MAX - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Layout {
    pub size: u64,
    pub metadata_len: usize,
    pub packed: bool,
}

impl Layout {
    /// Whether all of `body` passes these checksums. Only a blob's table has a checksum of its own.
    pub(super) fn is_whole(
        self,
        body: &[u8],
        head_sum: u32,
        table_sum: Option<u32>,
        seed: Seed,
    ) -> bool {
        let table = &body[self.table()];
        head_checksum(&body[self.head()], seed) == head_sum
            && match table_sum {
                Some(sum) => seed.checksum(TABLE_POSITION, table) == sum,
                None => {
                    !self.has_table()
                        || first_bad_chunk(&body[..self.size as usize], table, 0, seed).is_none()
                }
            }
    }

    /// A packed block of one chunk has no table, which lets a 4 KiB block be one 4 KiB read.
    pub fn has_table(self) -> bool {
        !self.packed || self.size > CHUNK as u64
    }

    /// Whether the body starts on a page, so that a read of whole pages of the payload takes no
    /// more. Any other body would pay for that with up to a page of padding.
    pub fn is_aligned(self) -> bool {
        self.packed
            && self.size > 0
            && self.size.is_multiple_of(PAGE as u64)
            && (self.metadata_len == 0 || self.has_table())
    }

    pub fn metadata(self) -> Range<usize> {
        let start = if self.packed { self.size as usize } else { 0 };
        start..start + self.metadata_len
    }

    /// Where the checksums of these chunks are.
    pub fn sums(self, chunks: Range<usize>) -> Range<usize> {
        let table = self.metadata().end;
        table + chunks.start * SUM_LEN..table + chunks.end * SUM_LEN
    }

    pub fn table(self) -> Range<usize> {
        self.sums(0..if self.has_table() { (self.size as usize).div_ceil(CHUNK) } else { 0 })
    }

    pub fn len(self) -> usize {
        self.table().end
    }

    /// What the header's checksum covers: whatever the table does not.
    pub fn head(self) -> Range<usize> {
        if self.has_table() { self.metadata() } else { 0..self.len() }
    }

    /// Fills a packed body, and returns the header's checksum.
    pub fn write_packed(
        self,
        body: &mut [u8],
        mut data: impl Buf,
        metadata: &[u8],
        seed: Seed,
    ) -> u32 {
        let (payload, rest) = body.split_at_mut(self.size as usize);
        let mut sums = rest[metadata.len()..].chunks_exact_mut(SUM_LEN);
        let mut head_crc = 0;
        for (index, chunk) in payload.chunks_mut(CHUNK).enumerate() {
            let crc = fill_chunk(chunk, &mut data, 0);
            match sums.next() {
                Some(sum) => sum.copy_from_slice(&seed.bind(index as u64, crc).to_le_bytes()),
                None => head_crc = crc,
            }
        }
        body[self.metadata()].copy_from_slice(metadata);
        seed.bind(HEAD_POSITION, extend_crc32c(head_crc, metadata))
    }

    /// Fills the body of a block that has its own file. Returns the header's and table's checksums.
    pub fn write_filed(
        self,
        body: &mut [u8],
        crcs: &[u32],
        metadata: &[u8],
        seed: Seed,
    ) -> (u32, u32) {
        let table = &mut body[self.table()];
        for (index, (sum, &crc)) in table.chunks_exact_mut(SUM_LEN).zip(crcs).enumerate() {
            sum.copy_from_slice(&seed.bind(index as u64, crc).to_le_bytes());
        }
        let table_checksum = seed.checksum(TABLE_POSITION, table);
        body[self.metadata()].copy_from_slice(metadata);
        (head_checksum(metadata, seed), table_checksum)
    }
}

/// A body's metadata: the block's shape, if it has one, and then the caller's own.
pub(in crate::disk) fn join_metadata<'a>(shape: &[u8], metadata: &'a [u8]) -> Cow<'a, [u8]> {
    match shape.len() as u16 {
        0 => metadata.into(),
        len => [&len.to_le_bytes(), shape, metadata].concat().into(),
    }
}

/// The shape and the caller's metadata, from a body that has both.
pub(in crate::disk) fn split_metadata(joined: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = joined.split_first_chunk::<SHAPE_PREFIX_LEN>()?;
    rest.split_at_checked(u16::from_le_bytes(*len).into())
}

/// Fills a chunk, or the next part of one, in a buffer for the device. Gives the chunk's plain CRC,
/// which was `crc` before this part.
pub(in crate::disk) fn fill_chunk(part: &mut [u8], data: &mut impl Buf, crc: u32) -> u32 {
    // The sum is taken from whichever copy is in the cache.
    match data.chunk().get(..part.len()) {
        Some(source) if source.len() >= UNCACHED_FROM_BYTES => {
            copy_uncached(part, source);
            let crc = extend_crc32c(crc, source);
            data.advance(part.len());
            crc
        }
        _ => {
            data.copy_to_slice(part);
            extend_crc32c(crc, part)
        }
    }
}

pub(in crate::disk) fn head_checksum(head: &[u8], seed: Seed) -> u32 {
    seed.checksum(HEAD_POSITION, head)
}

/// The plain CRC of each chunk of `data`, for [`Layout::write_filed`].
pub(in crate::disk) fn chunk_crcs(data: &[u8]) -> impl Iterator<Item = u32> {
    data.chunks(CHUNK).map(crc32c)
}

/// The first chunk of `data` that does not match `sums`. Both start at chunk `first`.
pub(in crate::disk) fn first_bad_chunk(
    data: &[u8],
    sums: &[u8],
    first: usize,
    seed: Seed,
) -> Option<usize> {
    let mut sums = sums.chunks_exact(SUM_LEN);
    let mut matches = |index: usize, chunk| {
        sums.next() == Some(&seed.checksum(index as u64, chunk).to_le_bytes())
    };
    (first..)
        .zip(data.chunks(CHUNK))
        .find(|&(index, chunk)| !matches(index, chunk))
        .map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::format::Serial;

    #[test]
    fn a_body_is_the_same_however_its_source_is_cut() {
        let seed = Seed { store: 7, serial: Serial { epoch: 1, counter: 2 } };
        let mut source = vec![0; 2 * CHUNK + 5];
        fastrand::Rng::with_seed(1).fill(&mut source);
        for size in [0, 1, UNCACHED_FROM_BYTES + 3, CHUNK, CHUNK + 1, source.len()] {
            for (cut, metadata) in [(0, &b""[..]), (0, b"label"), (size / 2, b"label")] {
                let layout =
                    Layout { size: size as u64, metadata_len: metadata.len(), packed: true };
                let (mut body, data) = (vec![0; layout.len()], &source[..size]);
                let pieces = Buf::chain(&data[..cut], &data[cut..]);
                let checksum = layout.write_packed(&mut body, pieces, metadata, seed);
                assert!(body[..size] == *data && body[layout.metadata()] == *metadata);
                assert_eq!(checksum, head_checksum(&body[layout.head()], seed));
                let bad_chunk = first_bad_chunk(data, &body[layout.table()], 0, seed);
                assert!(!layout.has_table() || bad_chunk.is_none());
            }
        }
    }
}
