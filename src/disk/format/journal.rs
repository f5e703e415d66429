//! A cache's journal of invalidations: a header, and a ring of the versions that no longer count.

use bytes::{Buf, BufMut};

use super::{Seed, Serial};

pub(in crate::disk) const HEADER_LEN: usize = 32;
pub(in crate::disk) const ENTRY_LEN: usize = Serial::LEN + 4;

/// The positions that seed the journal's checksums. No segment or block is seeded with these and
/// the default serial.
const HEADER_POSITION: u64 = u64::MAX - 2;
const ENTRY_POSITION: u64 = u64::MAX - 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Header {
    /// The number of entries that the ring holds.
    pub capacity: u64,
    /// If the segments may lack changes that the entries record, the id of the page cache that
    /// holds the entries.
    pub needs_cache: Option<u128>,
}

impl Header {
    pub fn encode(self, store: u128) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_LEN);
        bytes.put_u64_le(self.capacity);
        bytes.put_u32_le(self.needs_cache.is_some().into());
        bytes.put_u128_le(self.needs_cache.unwrap_or(0));
        bytes.put_u32_le(checksum(store, HEADER_POSITION, &bytes));
        bytes
    }
}

pub(in crate::disk) fn encode_entry(version: Serial, store: u128) -> [u8; ENTRY_LEN] {
    let mut entry = [0; ENTRY_LEN];
    let (fields, mut sum) = entry.split_at_mut(Serial::LEN);
    version.encode(&mut &mut *fields);
    sum.put_u32_le(checksum(store, ENTRY_POSITION, fields));
    entry
}

/// The versions that a journal invalidates. `None` if it may lack some: it is damaged, or was
/// written through another page cache than `page_cache`.
pub(in crate::disk) fn decode(
    journal: &[u8],
    store: u128,
    page_cache: u128,
) -> Option<Vec<Serial>> {
    let (header, ring) = journal.split_at_checked(HEADER_LEN)?;
    let mut header = verified(header, store, HEADER_POSITION)?;
    let (capacity, is_needed) = (header.get_u64_le(), header.get_u32_le() != 0);
    if !is_needed {
        return Some(Vec::new());
    }
    let entries = ring.chunks_exact(ENTRY_LEN);
    if header.get_u128_le() != page_cache || entries.len() as u64 != capacity {
        return None;
    }
    let written = entries.filter(|entry| *entry != [0; ENTRY_LEN]);
    written.map(|entry| Serial::decode(&mut verified(entry, store, ENTRY_POSITION)?)).collect()
}

/// The bytes before the checksum that ends `bytes`, if it matches.
fn verified(bytes: &[u8], store: u128, position: u64) -> Option<&[u8]> {
    let (fields, sum) = bytes.split_last_chunk()?;
    (u32::from_le_bytes(*sum) == checksum(store, position, fields)).then_some(fields)
}

fn checksum(store: u128, position: u64, bytes: &[u8]) -> u32 {
    Seed { store, serial: Serial::default() }.checksum(position, bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_counts_only_whole_and_in_its_own_page_cache() {
        let version = Serial { epoch: 3, counter: 4 };
        let journal = |needs_cache| {
            let header = Header { capacity: 2, needs_cache }.encode(1);
            [&header[..], &encode_entry(version, 1), &[0; ENTRY_LEN]].concat()
        };
        assert_eq!(decode(&journal(None), 1, 8), Some(vec![]));
        let needed = journal(Some(7));
        assert_eq!(decode(&needed, 1, 7), Some(vec![version]));
        assert_eq!((decode(&needed, 1, 8), decode(&needed, 2, 7)), (None, None));
        for at in 0..needed.len() {
            let mut damaged = needed.clone();
            damaged[at] ^= 1;
            assert_eq!((decode(&damaged, 1, 7), decode(&needed[..at], 1, 7)), (None, None), "{at}");
        }
    }
}
