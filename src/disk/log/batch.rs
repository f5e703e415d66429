//! Laying records out in the open segment: frames in batches, and the index that will end it.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use crate::arena::{PAGE, Piece};
use crate::disk::format::page::{CAPACITY, Catalog, HEAD_LEN, Head, Kind};
use crate::disk::format::{Record, Seed};
use crate::disk::segment::Segment;
use crate::io::{Buffers, File};

/// A segment of tiny blocks is sealed early, which bounds the catalog that it keeps in memory.
const MAX_INDEX_PAGES: usize = 256;
/// A batch above this size is slowed more by writing its space twice than by the metadata in its sync.
const MAX_ZEROED_BATCH_BYTES: u64 = 256 << 10;
/// Space is zeroed ahead for this many batches of the last one's size, up to a limit.
const ZEROED_BATCHES: u64 = 16;
const MAX_ZEROED_BYTES: u64 = 2 << 20;

pub(in crate::disk) struct Appender {
    pub segment: Rc<Segment>,
    pub file: File,
    seed: Seed,
    batch_bytes: usize,
    /// Where the open batch, or else the next, starts in the segment.
    position: u64,
    /// How far zeros have been written.
    zeroed: u64,
    batch: Option<Batch>,
    catalog: Catalog,
    takes_records: bool,
}

struct Batch {
    buffer: Piece,
    /// The first byte not yet given to a header page or a body.
    end: usize,
    frame: Option<Frame>,
}

struct Frame {
    start: usize,
    records_len: usize,
    /// Padding before an aligned body, which small bodies can fill.
    gap: Range<usize>,
}

/// What must be allocated before a record can be pushed.
#[derive(PartialEq, Eq)]
pub(in crate::disk) enum Lack {
    Nothing,
    /// A new batch, with a buffer of this length.
    Batch(usize),
    Segment,
}

/// Whole pages, ready to be written at `offset` and never changed again.
#[derive(Clone)]
pub(in crate::disk) struct Pages {
    pub offset: u64,
    pub bytes: Bytes,
    /// The size of their buffer, which may be larger than the bytes to write.
    pub held: usize,
}

/// The length of a segment with room for just one record, whose body is this long.
pub(in crate::disk) fn segment_len_for(body_len: usize) -> u64 {
    (lone_frame_len(body_len) + index_reserve(0)) as u64
}

pub(super) fn lone_frame_len(body_len: usize) -> usize {
    body_len.next_multiple_of(PAGE) + 2 * PAGE
}

/// The bytes to keep free at a segment's end: its index, one more index page, and a blank page. The
/// blank page keeps the index from ending the file before it is durable.
fn index_reserve(pages: usize) -> usize {
    (pages + 2) * PAGE
}

impl Appender {
    pub fn new(segment: Rc<Segment>, file: File, seed: Seed, batch_bytes: usize) -> Self {
        Self {
            segment,
            file,
            seed,
            batch_bytes,
            position: 0,
            zeroed: 0,
            batch: None,
            catalog: Catalog::default(),
            takes_records: true,
        }
    }

    /// How much of the segment has been used.
    pub fn used(&self) -> u64 {
        self.position + self.batch.as_ref().map_or(0, |batch| batch.end as u64)
    }

    pub fn has_open_batch(&self) -> bool {
        self.batch.as_ref().is_some_and(|batch| batch.end > 0)
    }

    pub fn stop_taking_records(&mut self) {
        self.takes_records = false;
    }

    /// How much more it can promise to take.
    pub fn free_bytes(&self) -> u64 {
        // The open frame may need padding and its closing page, and the record that was last
        // pushed another page of the index.
        let room = self.room().saturating_sub((self.used() - self.position) as usize + 3 * PAGE);
        if self.is_closing() { 0 } else { room as u64 }
    }

    /// What `record` lacks if `spared` bytes must stay free.
    pub fn lack(&self, record: &Record<'_>, spared: u64) -> Lack {
        if self.is_closing() {
            return Lack::Segment;
        }
        let spared = if spared > 0 { spared as usize + PAGE } else { 0 };
        self.lack_within(record, self.room().saturating_sub(spared))
    }

    /// What a record lacks for which space has been promised.
    pub fn lack_of_promised(&self, record: &Record<'_>) -> Lack {
        self.lack_within(record, self.room())
    }

    fn is_closing(&self) -> bool {
        !self.takes_records || self.catalog.pages.len() > MAX_INDEX_PAGES
    }

    /// The space from the start of the open batch to that of the index.
    fn room(&self) -> usize {
        let len = (self.segment.len.get() - self.position) as usize;
        len.saturating_sub(index_reserve(self.catalog.pages.len()))
    }

    fn lack_within(&self, record: &Record<'_>, room: usize) -> Lack {
        let lone = lone_frame_len(record.body_len());
        let (used, added) = match &self.batch {
            Some(Batch { end, frame: Some(frame), .. }) => {
                // The open frame still needs its closing header page. A record that joins the frame
                // needs no header page of its own.
                let joins = frame.records_len + record.encoded_len() <= CAPACITY;
                (end.next_multiple_of(PAGE) + PAGE, if joins { lone - 2 * PAGE } else { lone })
            }
            _ => (0, lone),
        };
        let fits_batch =
            self.batch.as_ref().is_some_and(|batch| used + added <= batch.buffer.len().min(room));
        if !fits_batch && used + lone > room {
            Lack::Segment
        } else if fits_batch {
            Lack::Nothing
        } else {
            Lack::Batch(lone.max(self.batch_bytes.min(room - used)))
        }
    }

    pub fn open_batch(&mut self, buffer: Piece) {
        self.batch = Some(Batch { buffer, end: 0, frame: None });
    }

    /// Adds a record for which [`lack`](Self::lack) gave `Nothing`. `fill` writes its body, and
    /// completes its checksums.
    pub fn push(&mut self, record: &mut Record<'_>, fill: impl FnOnce(&mut [u8], &mut Record<'_>)) {
        let is_full = |frame: &Frame| frame.records_len + record.encoded_len() > CAPACITY;
        if self.batch.as_ref().is_some_and(|batch| batch.frame.as_ref().is_some_and(is_full)) {
            self.close_frame();
        }
        let Batch { buffer, end, frame } = self.batch.as_mut().expect("the record lacked no batch");
        let frame = frame.get_or_insert_with(|| {
            *end += PAGE;
            Frame { start: *end - PAGE, records_len: 0, gap: 0..0 }
        });

        let len = record.body_len();
        let is_aligned = record.put.is_some_and(|put| put.layout().is_aligned());
        let start = if len <= frame.gap.len() && len > 0 {
            frame.gap.start += len;
            frame.gap.start - len
        } else {
            let start = if is_aligned { end.next_multiple_of(PAGE) } else { *end };
            buffer[*end..start].fill(0);
            if start - *end > frame.gap.len() {
                frame.gap = *end..start;
            }
            *end = start + len;
            start
        };
        if let Some(put) = &mut record.put {
            put.offset = (self.position + start as u64) as u32;
        }
        fill(&mut buffer[start..start + len], record);

        let header = self.catalog.push(record);
        buffer[frame.start + HEAD_LEN + frame.records_len..][..header.len()]
            .copy_from_slice(header);
        frame.records_len += header.len();
    }

    /// The bytes at `offset`, if they are in the open batch.
    pub fn buffered(&self, offset: u64, len: usize) -> Option<&[u8]> {
        self.batch.as_ref()?.buffer.get(offset.checked_sub(self.position)? as usize..)?.get(..len)
    }

    /// Ends the open batch, if it holds anything.
    pub fn close_batch(&mut self) -> Option<Pages> {
        self.close_frame();
        let Batch { buffer, end, .. } = self.batch.take().filter(|batch| batch.end > 0)?;
        self.segment.batches.update(|batches| batches + 1);
        Some(self.advance(buffer, end))
    }

    /// Returns a write of zeros for the space ahead, unless another batch of this size would
    /// already land on zeros.
    pub fn zero_ahead(&mut self, batch_len: u64, buffers: &Buffers) -> Option<Pages> {
        let offset = self.zeroed.max(self.position);
        let room = self.segment.len.get() - offset;
        let len = (ZEROED_BATCHES * batch_len).min(MAX_ZEROED_BYTES).min(room);
        if batch_len > MAX_ZEROED_BATCH_BYTES || offset >= self.position + batch_len || len == 0 {
            return None;
        }
        let mut buffer = buffers.take(len as usize).ok()?;
        buffer.fill(0);
        self.zeroed = offset + len;
        let held = buffer.len();
        Some(Pages { offset, held, bytes: Bytes::from_owner(buffer).slice(..len as usize) })
    }

    /// Where the batches that have been closed end.
    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn index_len(&self) -> usize {
        self.catalog.index_len()
    }

    /// Writes the index, after the last batch has been closed, into a buffer of its length.
    pub fn close(&mut self, mut buffer: Piece) -> Pages {
        let first = page_at(self.position);
        self.catalog.write_index(&mut buffer, first, first, self.seed);
        self.advance(buffer, self.index_len())
    }

    fn advance(&mut self, buffer: Piece, len: usize) -> Pages {
        self.position += len as u64;
        Pages {
            offset: self.position - len as u64,
            held: buffer.len(),
            bytes: Bytes::from_owner(buffer).slice(..len),
        }
    }

    fn close_frame(&mut self) {
        let Some(Batch { buffer, end, frame }) = &mut self.batch else { return };
        let Some(Frame { start, records_len, .. }) = frame.take() else { return };
        let last = end.next_multiple_of(PAGE);
        buffer[*end..last].fill(0);
        buffer.copy_within(start..start + HEAD_LEN + records_len, last);
        *end = last + PAGE;
        let head = Head {
            kind: Kind::Frame,
            first: page_at(self.position + start as u64),
            pages: ((*end - start) / PAGE) as u32,
            durable: self.segment.durable_pages.get(),
        };
        for at in [start, last] {
            let number = page_at(self.position + at as u64);
            head.seal(&mut buffer[at..at + PAGE], number, records_len, self.seed);
        }
    }
}

pub(in crate::disk) fn page_at(offset: u64) -> u32 {
    (offset / PAGE as u64) as u32
}
