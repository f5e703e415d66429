//! Finding the whole records in bytes that arrive in arbitrary pieces.

use std::mem;

use bytes::BytesMut;
use memchr::{memchr, memrchr};

use super::framing::{Framing, PREFIX_BYTES, Run, count_lines, prefixed_len, without_cr};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Room that a connection keeps between records. One long line must not cost it for good.
const KEPT_CAPACITY: usize = 4 << 10;

#[derive(Debug)]
pub(super) enum Frame<'a> {
    Records(Run<'a>),
    /// A line over the limit, which is being skipped.
    LongLine,
    /// A length over the limit. Where the next record starts can no longer be trusted.
    BadPrefix(usize),
    /// A length-prefixed record that the input ended within.
    CutOff,
}

/// One connection's framing state. It copies only the records that span two pieces.
pub(super) struct Deframer {
    framing: Framing,
    limit: usize,
    /// The start of a record whose end has not arrived.
    partial: Vec<u8>,
    /// The record that was last completed from `partial`.
    joined: Vec<u8>,
    skipping: bool,
    on_first_line: bool,
}

impl Deframer {
    /// `limit` is the longest record, without its line ending or prefix.
    pub fn new(framing: Framing, limit: usize) -> Self {
        let (partial, joined) = Default::default();
        Self { framing, limit, partial, joined, skipping: false, on_first_line: true }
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

    /// What is left at a clean end of input.
    pub fn finish(&mut self) -> Option<Frame<'_>> {
        match self.framing {
            _ if !self.is_within_record() => None,
            Framing::Lines => self.next(&mut &b"\n"[..]),
            Framing::LengthPrefixed => Some(Frame::CutOff),
        }
    }

    /// Gives up the start of a short record, to be fed again in one piece with what follows it.
    pub fn take_back(&mut self, buffer: &mut BytesMut) {
        if self.partial.len() <= KEPT_CAPACITY {
            buffer.extend_from_slice(&self.partial);
            self.partial.clear();
        }
    }

    pub fn is_within_record(&self) -> bool {
        let only_a_mark = self.on_first_line && self.partial == BYTE_ORDER_MARK;
        !(self.partial.is_empty() || (self.framing == Framing::Lines && only_a_mark))
    }

    fn next_lines<'a, 'i: 'a>(&'a mut self, input: &mut &'i [u8]) -> Option<Frame<'a>> {
        if self.skipping {
            self.skipping = !take_line(input).ends_with(b"\n");
        }
        if self.partial.is_empty() && !self.on_first_line {
            let bytes;
            (bytes, *input) = input.split_at(short_lines_len(input, self.limit));
            if !bytes.is_empty() {
                return self.run(bytes, count_lines(bytes));
            }
        }
        let piece = take_line(input);
        let is_ended = piece.ends_with(b"\n");
        if self.partial.len() + piece.len() > self.limit + BYTE_ORDER_MARK.len() + b"\r\n".len() {
            (self.partial, self.skipping, self.on_first_line) = (Vec::new(), !is_ended, false);
            return Some(Frame::LongLine);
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
            false => Some(Frame::LongLine),
        }
    }

    fn next_prefixed<'a, 'i: 'a>(&'a mut self, input: &mut &'i [u8]) -> Option<Frame<'a>> {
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
            return Some(Frame::BadPrefix(len));
        }
        self.fill_to(PREFIX_BYTES + len, input);
        if self.partial.len() < PREFIX_BYTES + len {
            return None;
        }
        mem::swap(&mut self.partial, &mut self.joined);
        self.run(&self.joined, 1)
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
fn short_lines_len(bytes: &[u8], limit: usize) -> usize {
    let mut end = 0;
    while let Some(last) = memrchr(b'\n', &bytes[end..bytes.len().min(end + limit + 1)]) {
        end += last + 1;
    }
    end
}
