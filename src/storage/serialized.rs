//! Unrolling an iterator into a block of serialized bytes.

use std::collections::VecDeque;
use std::{fmt, io, mem};

use bytes::Bytes;

use super::serializer::{Decoded, Decoder, encode};
use super::shape::Recorder;
use super::unroll::{Unroll, check_thread};
use super::{Postcard, PutOutcome, Serializer};
use crate::memory::Payload;
use crate::{BlockId, BlockWriter, Error, MemoryMode, Result};

/// Values are serialized this much at a time, which stays in a core's cache until it is copied.
const STAGE_BYTES: usize = 256 << 10;

/// The staged bytes are not in the budget yet, so they are at most this fraction of it.
const STAGE_FRACTION: usize = 64;

/// Bytes on their way to becoming a block, in the memory of either mode.
pub(super) struct ByteSink<'t> {
    heap: Vec<Box<[u8]>>,
    pub unroll: Unroll<'t>,
    len: usize,
    /// The arena piece that the next byte goes to, and its offset there.
    cursor: (usize, usize),
}

impl<'t> ByteSink<'t> {
    pub fn new(unroll: Unroll<'t>) -> Self {
        Self { heap: Vec::new(), unroll, len: 0, cursor: (0, 0) }
    }

    /// Moves `staged` into memory that has been granted, and leaves it empty.
    pub fn take(&mut self, staged: &mut Vec<u8>) {
        match self.unroll.mode() {
            MemoryMode::OffHeap => self.copy_to_arena(staged),
            MemoryMode::OnHeap if staged.is_empty() => {}
            MemoryMode::OnHeap => {
                self.len += staged.len();
                self.heap.push(mem::take(staged).into());
            }
        }
        staged.clear();
    }

    pub fn copy_to_arena(&mut self, mut bytes: &[u8]) {
        self.len += bytes.len();
        while !bytes.is_empty() {
            let (index, offset) = self.cursor;
            let piece = &mut self.unroll.pieces[index];
            piece.populate(offset..piece.len().min(offset + bytes.len()));
            let room = &mut piece[offset..];
            let (now, later) = bytes.split_at(room.len().min(bytes.len()));
            room[..now.len()].copy_from_slice(now);
            self.cursor =
                if now.len() == room.len() { (index + 1, 0) } else { (index, offset + now.len()) };
            bytes = later;
        }
    }

    pub async fn commit<R>(mut self) -> Result<PutOutcome<R>> {
        let payload = self.payload();
        self.unroll.commit(payload).await.map(PutOutcome::of_commit)
    }

    /// Takes what has been written, and frees the arena pages beyond it.
    fn payload(&mut self) -> Payload {
        if self.unroll.mode() == MemoryMode::OnHeap {
            return Payload::Heap(mem::take(&mut self.heap));
        }
        let ((index, offset), mut pieces) = (self.cursor, mem::take(&mut self.unroll.pieces));
        pieces.truncate(index + usize::from(offset > 0));
        pieces.get_mut(index).into_iter().for_each(|last| last.truncate(offset));
        Payload::Arena(pieces)
    }
}

/// A block that outgrew memory while it was serialized: the bytes so far, and the rest of its
/// iterator. Dropping it discards both. It holds its unroll memory until those bytes have been used.
pub struct PartiallySerialized<'t, I, S = Postcard> {
    id: BlockId,
    /// The bytes are dropped before the reservation that pays for them.
    held: Option<(VecDeque<Bytes>, Unroll<'t>)>,
    /// Serialized values that found no room.
    staged: Vec<u8>,
    rest: Option<I>,
    serializer: S,
    recorder: Recorder,
}

pub(super) async fn unroll_bytes<'t, I: Iterator, S: Serializer<I::Item>>(
    unroll: Unroll<'t>,
    mut rest: I,
    serializer: S,
) -> Result<PutOutcome<PartiallySerialized<'t, I, S>>> {
    let (id, stage) = (unroll.id().clone(), STAGE_BYTES.min(unroll.budget() / STAGE_FRACTION));
    let (mut sink, mut staged) = (ByteSink::new(unroll), Vec::new());
    let mut recorder = Recorder::default();
    let more = loop {
        // The extra sixteenth keeps the last value from doubling the buffer.
        staged.reserve_exact(stage + stage / 16);
        let more = encode::<I::Item>(&serializer, &mut rest, &mut staged, &mut recorder, stage)
            .map_err(|error| error.during("put", &id))?;
        let total = sink.len + staged.len();
        let granted = match more {
            true => sink.unroll.reserve_ahead(total).await?,
            false => {
                let shape = recorder.finish().map_err(|error| error.during("put", &id))?;
                sink.unroll.set_shape(shape);
                sink.unroll.reserve_exactly(total).await?
            }
        };
        if !granted {
            break more;
        }
        sink.take(&mut staged);
        if !more {
            return sink.commit().await;
        }
    };
    let chunks = match sink.payload() {
        Payload::Arena(pieces) => pieces.into_iter().map(Bytes::from_owner).collect(),
        Payload::Heap(pieces) => pieces.into_iter().map(Bytes::from).collect(),
        Payload::Values(_) => unreachable!("a sink holds bytes"),
    };
    let (held, rest) = (Some((chunks, sink.unroll)), more.then_some(rest));
    Ok(PutOutcome::NoRoom(PartiallySerialized { id, held, staged, rest, serializer, recorder }))
}

/// Serializes all of `values` into `writer`, after those that `recorder` has seen, and gives the block
/// their shape.
pub(super) async fn write_values<T>(
    mut values: impl Iterator<Item = T>,
    serializer: &(impl Serializer<T> + ?Sized),
    mut recorder: Recorder,
    writer: &mut BlockWriter,
) -> Result<()> {
    let (mut staged, mut more) = (Vec::new(), true);
    while more {
        staged.clear();
        more = encode::<T>(serializer, &mut values, &mut staged, &mut recorder, STAGE_BYTES)
            .map_err(|error| writer.abandon(error))?;
        writer.write_all(&staged).await?;
    }
    let shape = recorder.finish().map_err(|error| writer.abandon(error))?;
    writer.set_shape(shape);
    Ok(())
}

impl<'t, I: Iterator, S: Serializer<I::Item>> PartiallySerialized<'t, I, S> {
    /// Writes the whole block to `writer`, for the caller to commit. No value is serialized twice.
    pub async fn finish(mut self, writer: &mut BlockWriter) -> Result<()> {
        check_thread()?;
        let is_whole_block = writer.size() == 0;
        while let Some(chunk) = self.next_serialized() {
            writer.write_all(&chunk).await?;
        }
        let rest = self.rest.into_iter().flatten();
        write_values(rest, &self.serializer, self.recorder, writer).await?;
        if !is_whole_block {
            // The shape would not cover the bytes that were already written, so none is kept.
            writer.set_shape(Bytes::new());
        }
        Ok(())
    }

    /// Writes the whole block's bytes to any blocking writer, without their shape.
    pub fn finish_writing_to(mut self, mut writer: impl io::Write) -> Result<()> {
        let id = self.id.clone();
        let mut write =
            |bytes: &[u8]| writer.write_all(bytes).map_err(|cause| Error::io("write", cause));
        let mut write_all = || {
            while let Some(chunk) = self.next_serialized() {
                write(&chunk)?;
            }
            while let Some(rest) = &mut self.rest {
                let (staged, recorder) = (&mut self.staged, &mut self.recorder);
                if !encode::<I::Item>(&self.serializer, rest, staged, recorder, STAGE_BYTES)? {
                    self.rest = None;
                }
                write(&self.staged)?;
                self.staged.clear();
            }
            Ok(())
        };
        write_all().map_err(|error: Error| error.during("put", &id))
    }

    /// Every value, once and in order: those that were serialized, and then the rest.
    pub fn into_values(self) -> SerializedValues<'t, I, S> {
        SerializedValues { decoder: Decoder::default(), block: self }
    }

    /// Drops the block, and releases its memory.
    pub fn discard(self) {}

    /// The next of the bytes that have been serialized already.
    fn next_serialized(&mut self) -> Option<Bytes> {
        self.held.take_if(|(chunks, _)| chunks.is_empty());
        let Some((chunks, _)) = &mut self.held else {
            return (!self.staged.is_empty()).then(|| mem::take(&mut self.staged).into());
        };
        // A decoder may copy a chunk, so none is large.
        match chunks.front_mut() {
            Some(chunk) if chunk.len() > 2 * STAGE_BYTES => Some(chunk.split_to(STAGE_BYTES)),
            _ => chunks.pop_front(),
        }
    }
}

impl<I, S> fmt::Debug for PartiallySerialized<'_, I, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PartiallySerialized").field("id", &self.id).finish_non_exhaustive()
    }
}

/// The values of a [`PartiallySerialized`] block. An error is its last item.
pub struct SerializedValues<'t, I, S = Postcard> {
    decoder: Decoder,
    block: PartiallySerialized<'t, I, S>,
}

impl<I: Iterator, S: Serializer<I::Item>> Iterator for SerializedValues<'_, I, S> {
    type Item = Result<I::Item>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.decoder.next(&self.block.serializer) {
                Ok(Decoded::Value(value)) => return Some(Ok(value)),
                Ok(Decoded::NeedsInput) => self.decoder.feed(self.block.next_serialized()),
                Ok(Decoded::End) => return self.block.rest.as_mut()?.next().map(Ok),
                Err(error) => {
                    (self.block.held, self.block.rest) = (None, None);
                    return Some(Err(error.during("get", &self.block.id)));
                }
            }
        }
    }
}

impl<I, S> fmt::Debug for SerializedValues<'_, I, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SerializedValues").field("id", &self.block.id).finish_non_exhaustive()
    }
}
