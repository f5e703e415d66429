//! Finding the whole records in bytes that arrive in arbitrary pieces.

use std::mem;

use bytes::BytesMut;
use memchr::{memchr, memrchr};

use super::framing::{Framing, PREFIX_BYTES, Run, count_lines, prefixed_len, without_cr};

pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A connection keeps at most this much buffer between records, so that one long line does not cost
/// it memory for good.
const KEPT_CAPACITY: usize = 4 << 10;

/// These first bytes of an unfinished record always stay in memory, because they may hold its
/// length.
const HEAD_BYTES: usize = PREFIX_BYTES;

#[derive(Debug)]
pub(super) enum Frame<'a> {
    Records(Run<'a>),
    /// A record over the limit, which is being skipped.
    Oversized,
    /// A record is about to end. Its middle was moved to disk, and the caller must first read that
    /// back.
    NeedsMiddle,
}

/// One connection's framing state. It copies only the records that span two pieces.
pub(super) struct Deframer {
    framing: Framing,
    limit: usize,
    /// The start of a record whose end has not arrived.
    partial: Vec<u8>,
    /// How many bytes after the head of `partial` have been moved to disk.
    forgotten: usize,
    /// The record that was last completed from `partial`.
    joined: Vec<u8>,
    is_skipping_line: bool,
    /// What is left of a length-prefixed record that is being skipped.
    skipping_bytes: usize,
    on_first_line: bool,
}

impl Deframer {
    /// `limit` is the longest record, without its line ending or prefix.
    pub fn new(framing: Framing, limit: usize) -> Self {
        Self {
            framing,
            limit,
            partial: Vec::new(),
            forgotten: 0,
            joined: Vec::new(),
            is_skipping_line: false,
            skipping_bytes: 0,
            on_first_line: true,
        }
    }

    /// Consumes `input` up to the end of the next frame, or all of it if that gives `None`.
    pub fn next<'a, 'i: 'a>(&'a mut self, input: &mut &'i [u8]) -> Option<Frame<'a>> {
        self.joined.clear();
        self.joined.shrink_to(KEPT_CAPACITY);
        match self.framing {
            Framing::Lines => self.next_lines(input),
            Framing::LengthPrefixed => self.next_prefixed(input),
        }
    }

    /// The bytes that a clean end of input stands for.
    pub fn implied_ending(&self) -> &'static [u8] {
        if self.framing == Framing::Lines && self.is_within_record() { b"\n" } else { b"" }
    }

    /// The part of the unfinished record that can be kept elsewhere, after any that already is.
    pub fn middle(&self) -> &[u8] {
        self.partial.get(HEAD_BYTES..).unwrap_or_default()
    }

    pub fn forget_middle(&mut self) {
        self.forgotten += self.middle().len();
        self.partial = self.partial.iter().take(HEAD_BYTES).copied().collect();
    }

    /// Takes all that was forgotten of this record.
    pub fn put_back(&mut self, middle: &[u8]) {
        let (head, tail) = self.partial.split_at(HEAD_BYTES);
        (self.partial, self.forgotten) = ([head, middle, tail].concat(), 0);
    }

    /// Gives up the start of a short record, to be fed again in one piece with what follows it.
    pub fn take_back(&mut self, buffer: &mut BytesMut) {
        if self.partial.len() <= KEPT_CAPACITY && self.forgotten == 0 {
            buffer.extend_from_slice(&self.partial);
            self.partial.clear();
        }
    }

    pub fn is_within_record(&self) -> bool {
        let only_a_mark = self.on_first_line && self.partial == BYTE_ORDER_MARK;
        !(self.partial.is_empty() || (self.framing == Framing::Lines && only_a_mark))
    }

    fn next_lines<'a, 'i: 'a>(&'a mut self, input: &mut &'i [u8]) -> Option<Frame<'a>> {
        if self.is_skipping_line {
            self.is_skipping_line = !take_line(input).ends_with(b"\n");
        }
        if self.partial.is_empty() && !self.on_first_line {
            let bytes;
            (bytes, *input) = input.split_at(short_lines_len(input, self.limit));
            if !bytes.is_empty() {
                return self.run(bytes, count_lines(bytes));
            }
        }
        let before = *input;
        let piece = take_line(input);
        let (is_ended, len) = (piece.ends_with(b"\n"), self.unfinished_len() + piece.len());
        if len > self.limit + BYTE_ORDER_MARK.len() + b"\r\n".len() {
            (self.partial, self.forgotten) = (Vec::new(), 0);
            (self.is_skipping_line, self.on_first_line) = (!is_ended, false);
            return Some(Frame::Oversized);
        }
        if is_ended && self.forgotten > 0 {
            *input = before;
            return Some(Frame::NeedsMiddle);
        }
        self.partial.extend_from_slice(piece);
        if !is_ended {
            return None;
        }
        mem::swap(&mut self.partial, &mut self.joined);
        let line = match mem::take(&mut self.on_first_line) {
            true => self.joined.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.joined),
            false => &self.joined,
        };
        match without_cr(&line[..line.len() - 1]).len() <= self.limit {
            true => self.run(line, 1),
            false => Some(Frame::Oversized),
        }
    }

    fn next_prefixed<'a, 'i: 'a>(&'a mut self, input: &mut &'i [u8]) -> Option<Frame<'a>> {
        let skipped = self.skipping_bytes.min(input.len());
        (self.skipping_bytes, *input) = (self.skipping_bytes - skipped, &input[skipped..]);
        if self.partial.is_empty() {
            let (mut end, mut records) = (0, 0);
            while let Some(len) = prefixed_len(&input[end..])
                && len <= self.limit
                && end + PREFIX_BYTES + len <= input.len()
            {
                (end, records) = (end + PREFIX_BYTES + len, records + 1);
            }
            if records > 0 {
                return self.run(input.split_off(..end)?, records);
            }
        }
        self.fill_to(PREFIX_BYTES, input);
        let len = prefixed_len(&self.partial)?;
        if len > self.limit {
            (self.partial, self.skipping_bytes) = (Vec::new(), len);
            return Some(Frame::Oversized);
        }
        if self.forgotten > 0 && self.unfinished_len() + input.len() >= PREFIX_BYTES + len {
            return Some(Frame::NeedsMiddle);
        }
        self.fill_to(PREFIX_BYTES + len, input);
        if self.partial.len() < PREFIX_BYTES + len {
            return None;
        }
        mem::swap(&mut self.partial, &mut self.joined);
        self.run(&self.joined, 1)
    }

    fn unfinished_len(&self) -> usize {
        self.partial.len() + self.forgotten
    }

    fn fill_to(&mut self, len: usize, input: &mut &[u8]) {
        let piece;
        (piece, *input) = input.split_at(len.saturating_sub(self.partial.len()).min(input.len()));
        self.partial.extend_from_slice(piece);
    }

    fn run<'a>(&self, bytes: &'a [u8], records: u64) -> Option<Frame<'a>> {
        Some(Frame::Records(Run { bytes, records, framing: self.framing }))
    }
}

/// Takes up to and including the first newline, or everything.
fn take_line<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let line;
    (line, *input) = input.split_at(memchr(b'\n', input).map_or(input.len(), |end| end + 1));
    line
}

/// The length of the whole lines at the start of `bytes` that are surely within `limit`. It hops a
/// limit at a time, and does not look at each line.
pub(super) fn short_lines_len(bytes: &[u8], limit: usize) -> usize {
    let mut end = 0;
    while let Some(last) = memrchr(b'\n', &bytes[end..bytes.len().min(end + limit + 1)]) {
        end += last + 1;
    }
    end
}
