//! A block in memory, and the reservation that it is made from.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use bytes::Buf;

use super::hit_index::Named;
use super::ledger::{Charge, Ledger};
use super::stamp;
use super::values::Values;
use crate::arena::{Piece, Pieces};
use crate::serial::Serial;
use crate::{BlockId, MemoryMode, StorageLevel};

/// The heap bytes of an entry, with its places in the index and the recency order.
const ENTRY_OVERHEAD: usize = 256;

/// The heap bytes of a place in the order of expiry.
const EXPIRY_OVERHEAD: usize = 64;

/// A read sets this bit in the entry's `last_used`.
const READ: u64 = 1;

/// A block in memory. Its contents never change, so readers on any thread share it.
///
/// The fields that a hit reads come first, next to the reference count, so that they span the
/// fewest cache lines.
#[repr(C)]
pub(crate) struct Entry {
    id: BlockId,
    len: usize,
    last_used: AtomicU64,
    expires_at: Option<NonZeroU64>,
    shard: u16,
    level: StorageLevel,
    /// Only the owner uses this, and `slot`.
    pub(super) is_on_disk: AtomicBool,
    /// The version is split into two fields, so that this one fills padding.
    version_epoch: u32,
    payload: Payload,
    hash: u64,
    version_counter: u64,
    slot: AtomicU32,
    is_protected: bool,
    metadata_len: u16,
    /// The metadata, and then the shape.
    notes: Box<[u8]>,
    /// Pays for everything but the arena's pages, for as long as a reader holds the entry.
    pub(super) charge: Charge,
}

/// Where an entry's contents live. No piece is empty.
pub(crate) enum Payload {
    Arena(Pieces),
    Heap(Vec<Box<[u8]>>),
    Values(Values),
}

/// A payload, and the charge for the entry and for whatever the payload takes on the heap.
pub(crate) struct Contents {
    pub payload: Payload,
    pub charge: Charge,
}

impl Payload {
    pub fn len(&self) -> usize {
        match self {
            Self::Arena(pieces) => pieces.iter().map(|piece| piece.len()).sum(),
            Self::Heap(pieces) => pieces.iter().map(|piece| piece.len()).sum(),
            Self::Values(values) => values.estimated_size,
        }
    }

    #[inline]
    pub fn piece(&self, index: usize) -> Option<&[u8]> {
        match self {
            Self::Arena(pieces) => pieces.get(index).map(|piece| &piece[..]),
            Self::Heap(pieces) => pieces.get(index).map(|piece| &piece[..]),
            Self::Values(_) => None,
        }
    }

    pub fn mode(&self) -> MemoryMode {
        match self {
            Self::Arena(_) => MemoryMode::OffHeap,
            Self::Heap(_) | Self::Values(_) => MemoryMode::OnHeap,
        }
    }
}

impl From<Reservation> for Contents {
    fn from(reservation: Reservation) -> Self {
        Self { payload: Payload::Arena(reservation.pieces), charge: reservation.overhead }
    }
}

/// Everything about a block but its contents.
#[derive(Clone, Copy)]
pub(crate) struct Label<'a> {
    pub id: &'a BlockId,
    pub hash: u64,
    pub level: StorageLevel,
    pub metadata: &'a [u8],
    /// The shape of its values. It is empty if they are not checked.
    pub shape: &'a [u8],
    pub expires_at: Option<u64>,
    pub is_protected: bool,
}

impl Label<'_> {
    pub fn overhead(&self) -> usize {
        let expiry = if self.expires_at.is_some() { EXPIRY_OVERHEAD } else { 0 };
        ENTRY_OVERHEAD + expiry + self.id.heap_bytes() + self.metadata.len() + self.shape.len()
    }
}

impl Entry {
    pub(super) fn new(
        label: Label<'_>,
        version: Serial,
        contents: Contents,
        shard: usize,
        slot: usize,
    ) -> Self {
        Self {
            id: label.id.clone(),
            hash: label.hash,
            len: contents.payload.len(),
            last_used: AtomicU64::new(stamp::now()),
            expires_at: label.expires_at.map(|at| NonZeroU64::new(at).unwrap_or(NonZeroU64::MIN)),
            slot: (slot as u32).into(),
            version_epoch: version.epoch,
            version_counter: version.counter,
            is_protected: label.is_protected,
            is_on_disk: false.into(),
            shard: shard as u16,
            level: label.level,
            metadata_len: label.metadata.len() as u16,
            notes: [label.metadata, label.shape].concat().into(),
            payload: contents.payload,
            charge: contents.charge,
        }
    }

    pub fn label(&self) -> Label<'_> {
        Label {
            id: &self.id,
            hash: self.hash,
            level: self.level,
            metadata: self.metadata(),
            shape: self.shape(),
            expires_at: self.expires_at(),
            is_protected: self.is_protected,
        }
    }

    pub fn version(&self) -> Serial {
        Serial { epoch: self.version_epoch, counter: self.version_counter }
    }

    #[inline]
    pub fn expires_at(&self) -> Option<u64> {
        self.expires_at.map(NonZeroU64::get)
    }

    #[inline]
    pub fn shard(&self) -> usize {
        self.shard.into()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn metadata(&self) -> &[u8] {
        &self.notes[..self.metadata_len.into()]
    }

    pub fn shape(&self) -> &[u8] {
        &self.notes[self.metadata_len.into()..]
    }

    #[inline]
    pub fn piece(&self, index: usize) -> Option<&[u8]> {
        self.payload.piece(index)
    }

    #[inline]
    pub fn values(&self) -> Option<&Values> {
        match &self.payload {
            Payload::Values(values) => Some(values),
            _ => None,
        }
    }

    pub fn mode(&self) -> MemoryMode {
        self.payload.mode()
    }

    pub(super) fn arena_pieces(&self) -> &[Piece] {
        match &self.payload {
            Payload::Arena(pieces) => pieces,
            _ => &[],
        }
    }

    /// About how much of the budget it takes.
    pub(super) fn footprint(&self) -> u64 {
        self.charge.bytes() + if self.mode() == MemoryMode::OffHeap { self.len as u64 } else { 0 }
    }

    /// Frees the payload, and keeps the charge.
    pub fn into_charge(self) -> Charge {
        self.charge
    }

    /// Records a use. The owner sorts out the order when it next evicts.
    #[inline]
    pub fn touch(&self) {
        self.last_used.store(stamp::now() | READ, Relaxed);
    }

    /// Whether it has been read since this was last asked.
    pub fn take_was_read(&self) -> bool {
        self.last_used.fetch_and(!READ, Relaxed) & READ != 0
    }

    pub(super) fn slot(&self) -> usize {
        self.slot.load(Relaxed) as usize
    }

    pub(super) fn move_to(&self, slot: usize) {
        self.slot.store(slot as u32, Relaxed);
    }

    pub(super) fn last_used(&self) -> u64 {
        self.last_used.load(Relaxed)
    }
}

impl Named for Entry {
    #[inline]
    fn name(&self) -> &str {
        self.id.as_str()
    }

    fn hash(&self) -> u64 {
        self.hash
    }

    fn contents_address(&self) -> usize {
        self.piece(0).map_or(0, |piece| piece.as_ptr().addr())
    }
}

/// Granted memory that is not a block yet. It can be filled on any thread, grown, and committed.
pub(crate) struct Reservation {
    pub pieces: Pieces,
    pub overhead: Charge,
}

impl Reservation {
    pub fn empty(ledger: &Arc<Ledger>) -> Self {
        Self { pieces: Pieces::new(), overhead: Charge::empty(ledger) }
    }

    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        self.pieces.iter().map(|piece| &piece[..])
    }

    /// Fills the reservation from `data`, which is as long as it is.
    pub async fn fill(&mut self, mut data: impl Buf) {
        /// A longer copy would hold up the shard's other work.
        const STEP_BYTES: usize = 1 << 20;
        for piece in &mut self.pieces {
            for start in (0..piece.len()).step_by(STEP_BYTES) {
                let step = start..piece.len().min(start + STEP_BYTES);
                piece.populate(step.clone());
                let mut offset = start;
                while offset < step.end {
                    let len = data.chunk().len().min(step.end - offset);
                    piece.write(offset, &data.chunk()[..len]);
                    data.advance(len);
                    offset += len;
                }
                if step.len() == STEP_BYTES && data.has_remaining() {
                    futures_lite::future::yield_now().await;
                }
            }
        }
    }

    pub fn append(&mut self, more: Self) {
        self.pieces.extend(more.pieces);
        self.overhead.absorb(more.overhead);
    }
}
