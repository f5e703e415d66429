//! The pages of a segment that hold record headers. Each has its own checksum, so damage to one
//! leaves the others usable.

use bytes::{Buf, BufMut};

use super::Seed;
use super::record::Record;
use crate::arena::PAGE;

const MAGIC: &[u8; 4] = b"BYpg";

/// The version of a page's own layout. The manifest says which records a store may have.
const PAGE_VERSION: u16 = 1;
/// The magic and the checksum.
const UNCHECKED_LEN: usize = 8;
pub(in crate::disk) const HEAD_LEN: usize = 28;
/// The room for records in one page.
pub(in crate::disk) const CAPACITY: usize = PAGE - HEAD_LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) enum Kind {
    /// The first or last page of a frame. The two have the same records.
    Frame = 1,
    Index = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Head {
    pub kind: Kind,
    /// The first page and the number of pages of the frame or index that this page belongs to.
    pub first: u32,
    pub pages: u32,
    /// How many of the segment's pages were known to be durable. Damage among them is no torn tail.
    pub durable: u32,
}

impl Head {
    pub fn end(self) -> u64 {
        u64::from(self.first) + u64::from(self.pages)
    }

    /// Completes page `number`, which already holds `records_len` bytes of records after the head.
    pub fn seal(self, page: &mut [u8], number: u32, records_len: usize, seed: Seed) {
        page[HEAD_LEN + records_len..].fill(0);
        let mut out = &mut page[UNCHECKED_LEN..];
        out.put_u16_le(PAGE_VERSION);
        out.put_u16_le(self.kind as u16);
        for field in [records_len as u32, self.first, self.pages, self.durable] {
            out.put_u32_le(field);
        }
        let checksum = seed.checksum(number.into(), &page[UNCHECKED_LEN..]);
        let mut out = &mut page[..];
        out.put_slice(MAGIC);
        out.put_u32_le(checksum);
    }

    /// The head and records of page `number`, if it is an intact page of headers.
    pub fn parse(page: &[u8], number: u32, seed: Seed) -> Option<(Self, &[u8])> {
        let mut input = page.strip_prefix(MAGIC).filter(|_| page.len() == PAGE)?;
        if input.get_u32_le() != seed.checksum(number.into(), input)
            || input.get_u16_le() != PAGE_VERSION
        {
            return None;
        }
        let kind = [Kind::Frame, Kind::Index]
            .get(usize::from(input.get_u16_le()).checked_sub(1)?)
            .copied()?;
        let [records_len, first, pages, durable] = [(); 4].map(|()| input.get_u32_le());
        let head = Self { kind, first, pages, durable };
        let in_place = (first.into()..head.end()).contains(&number.into());
        input.get(..records_len as usize).filter(|_| in_place).map(|records| (head, records))
    }
}

/// All of a segment's record headers, in the pages that its index will have.
#[derive(Default)]
pub(in crate::disk) struct Catalog {
    pub pages: Vec<Vec<u8>>,
}

impl Catalog {
    /// Adds a record, and returns its bytes.
    pub fn push(&mut self, record: &Record<'_>) -> &[u8] {
        let len = record.encoded_len();
        if self.pages.last().is_none_or(|page| page.len() + len > CAPACITY) {
            self.pages.push(Vec::with_capacity(CAPACITY));
        }
        let last = self.pages.len() - 1;
        let page = &mut self.pages[last];
        record.encode(page);
        &page[page.len() - len..]
    }

    pub fn records(&self) -> impl Iterator<Item = Option<Record<'_>>> {
        self.pages.iter().flat_map(|page| Record::decode_all(page))
    }

    /// The index's length in bytes. Even an empty one has a page.
    pub fn index_len(&self) -> usize {
        self.pages.len().max(1) * PAGE
    }

    /// Writes the index that starts at page `first` into `out`, which is `index_len` long.
    pub fn write_index(&self, out: &mut [u8], first: u32, durable: u32, seed: Seed) {
        let head = Head { kind: Kind::Index, first, pages: (out.len() / PAGE) as u32, durable };
        for (index, page) in out.chunks_exact_mut(PAGE).enumerate() {
            let records = self.pages.get(index).map_or(&[][..], Vec::as_slice);
            page[HEAD_LEN..][..records.len()].copy_from_slice(records);
            head.seal(page, first + index as u32, records.len(), seed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::format::Serial;

    #[test]
    fn a_page_passes_only_whole_and_in_its_own_place() {
        let seed = Seed { store: 1, serial: Serial { epoch: 1, counter: 5 } };
        let head = Head { kind: Kind::Frame, first: 3, pages: 2, durable: 1 };
        let mut page = vec![7; PAGE];
        head.seal(&mut page, 3, 10, seed);
        assert_eq!(Head::parse(&page, 3, seed), Some((head, &[7; 10][..])));

        assert_eq!(Head::parse(&page, 4, seed), None);
        assert_eq!(Head::parse(&page, 3, Seed { store: 2, ..seed }), None);
        assert_eq!(Head::parse(&page, 3, Seed { serial: Serial::default(), ..seed }), None);
        for at in 0..PAGE {
            let mut damaged = page.clone();
            damaged[at] ^= 0x10;
            assert_eq!(Head::parse(&damaged, 3, seed), None, "byte {at}");
        }
    }
}
