//! How records lie in a connection's bytes. A block keeps that same layout.

use std::mem;

use bytes::Bytes;
use wide::u8x16;

use super::MAX_PUSH_BYTES;
use crate::{Error, Result};

pub(super) const PREFIX_BYTES: usize = 4;

/// Newlines are found in this many bytes at once. For short lines that takes half the time of a search
/// for each, which cannot start until the one before has ended.
const WINDOW_BYTES: usize = u64::BITS as usize;

/// How a sequence of bytes divides into records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Framing {
    /// Each record ends with LF or CRLF, which is not part of it. It need not be UTF-8.
    #[default]
    Lines,
    /// Each record follows its length, as four bytes with the most significant first.
    LengthPrefixed,
}

/// The records of one block. They are lent from the store, and pin the block while this is held.
#[derive(Clone, Debug)]
pub struct Records {
    bytes: Bytes,
    framing: Framing,
}

/// An iterator over [`Records`].
#[derive(Clone, Debug)]
pub struct RecordIter<'a> {
    bytes: &'a [u8],
    framing: Framing,
    /// Where the next record starts.
    start: usize,
    /// The end of the last window that was searched.
    searched: usize,
    /// A bit for each newline in that window, from `start` on.
    newlines: u64,
}

/// Whole records, back to back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run<'a> {
    pub bytes: &'a [u8],
    pub records: u64,
    pub framing: Framing,
}

impl Records {
    pub(super) fn new(bytes: Bytes, framing: Framing) -> Self {
        Self { bytes, framing }
    }

    /// Each record, without its line ending or length prefix.
    pub fn iter(&self) -> RecordIter<'_> {
        self.framing.split(&self.bytes)
    }

    /// The block as it was received, with its line endings or length prefixes.
    pub fn as_bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The layout of [`as_bytes`](Self::as_bytes).
    pub fn framing(&self) -> Framing {
        self.framing
    }
}

impl<'a> IntoIterator for &'a Records {
    type Item = &'a [u8];
    type IntoIter = RecordIter<'a>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a> Iterator for RecordIter<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        match self.framing {
            Framing::Lines => self.next_line().map(without_cr),
            Framing::LengthPrefixed => {
                let rest = &self.bytes[self.start..];
                let len = prefixed_len(rest)?;
                let record = rest[PREFIX_BYTES..].get(..len)?;
                self.start += PREFIX_BYTES + len;
                Some(record)
            }
        }
    }
}

impl<'a> RecordIter<'a> {
    #[inline]
    fn next_line(&mut self) -> Option<&'a [u8]> {
        while self.newlines == 0 {
            let Some(unsearched) = self.bytes.get(self.searched..) else {
                let unended = &self.bytes[mem::replace(&mut self.start, self.bytes.len())..];
                return (!unended.is_empty()).then_some(unended);
            };
            self.newlines = newline_bits(unsearched);
            self.searched += WINDOW_BYTES;
        }
        let end = self.searched - WINDOW_BYTES + self.newlines.trailing_zeros() as usize;
        self.newlines &= self.newlines - 1;
        Some(&self.bytes[mem::replace(&mut self.start, end + 1)..end])
    }
}

impl Framing {
    pub(super) fn split(self, bytes: &[u8]) -> RecordIter<'_> {
        RecordIter { bytes, framing: self, start: 0, searched: 0, newlines: 0 }
    }

    /// The number of records in a caller's ready block, which must end where a record does.
    pub(super) fn count(self, bytes: &[u8]) -> Result<u64> {
        if self == Self::Lines {
            let unended = bytes.last().is_some_and(|&last| last != b'\n');
            return Ok(count_lines(bytes) + u64::from(unended));
        }
        let mut records = self.split(bytes);
        let count = records.by_ref().count() as u64;
        match records.start {
            end if end == bytes.len() => Ok(count),
            start => Err(Error::invalid_input(format!(
                "the length-prefixed record at byte {start} runs past the end of the block"
            ))),
        }
    }
}

impl Run<'_> {
    /// Takes the first record, and as many more as stay within both limits.
    pub fn take(&mut self, max_records: u64, max_bytes: usize) -> Self {
        let mut head = *self;
        if self.records > max_records || self.bytes.len() > max_bytes {
            let mut records = self.framing.split(self.bytes);
            head.records = 0;
            while head.records < max_records && records.next().is_some() {
                let end = records.start;
                if end > max_bytes && head.records > 0 {
                    break;
                }
                (head.bytes, head.records) = (&self.bytes[..end], head.records + 1);
            }
        }
        (self.bytes, self.records) = (&self.bytes[head.bytes.len()..], self.records - head.records);
        head
    }
}

/// A caller's records with length prefixes, and how many there are.
pub(super) fn encode(records: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<(Vec<u8>, u64)> {
    let (mut bytes, mut count) = (Vec::new(), 0);
    for record in records {
        let record = record.as_ref();
        check_push_size(bytes.len() + PREFIX_BYTES + record.len())?;
        bytes.extend_from_slice(&prefix_of(record));
        bytes.extend_from_slice(record);
        count += 1;
    }
    Ok((bytes, count))
}

pub(super) fn check_push_size(bytes: usize) -> Result<()> {
    if bytes <= MAX_PUSH_BYTES {
        return Ok(());
    }
    let message = format!("a push of {bytes} bytes or more; the limit is {MAX_PUSH_BYTES}");
    Err(Error::invalid_input(message))
}

pub(super) fn prefix_of(record: &[u8]) -> [u8; PREFIX_BYTES] {
    (record.len() as u32).to_be_bytes()
}

#[inline]
pub(super) fn prefixed_len(bytes: &[u8]) -> Option<usize> {
    bytes.first_chunk().map(|&prefix| u32::from_be_bytes(prefix) as usize)
}

#[inline]
pub(super) fn without_cr(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// A bit for each newline in the first window of `bytes`, from the lowest up.
#[inline]
fn newline_bits(bytes: &[u8]) -> u64 {
    let Some(window) = bytes.first_chunk::<WINDOW_BYTES>() else {
        return bytes.iter().rfold(0, |bits, &byte| bits << 1 | u64::from(byte == b'\n'));
    };
    let bits_of = |part| u8x16::from_array(part).simd_eq(u8x16::splat(b'\n')).to_bitmask();
    window.as_chunks().0.iter().rfold(0, |bits, &part| bits << 16 | u64::from(bits_of(part)))
}

pub(super) fn count_lines(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}
