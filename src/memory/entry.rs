//! A block in memory, and the reservation that it is made from.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use bytes::Buf;
use smallvec::SmallVec;

use super::hit_index::{Counted, Named};
use super::ledger::{Charge, Ledger};
use super::stamp;
use super::values::Values;
use crate::arena::{Arena, ArenaArc, Piece, Pieces};
use crate::serial::Serial;
use crate::{BlockId, BlockKind, Compression, MemoryMode, PutOptions, StorageLevel};

/// The bytes of an entry's places in the index and the order of eviction.
const ORDER_OVERHEAD: usize = 64;

/// The bytes of a place in the order of expiry.
const EXPIRY_OVERHEAD: usize = 32;

/// A read sets both bits in the entry's `last_used`. A cache's disk clears the first, and its memory the
/// second.
const READ: u64 = 1;
const USED: u64 = 2;

/// A reference to a block in memory, which pins it there. Its contents never change, so readers on any
/// thread share it. Beside the fields lie its shape, metadata and id.
#[derive(Clone)]
pub(crate) struct Entry(ArenaArc<Fields>);

/// Those that a hit reads come first, so that with the id and the count they span the fewest cache lines.
#[repr(C)]
struct Fields {
    len: usize,
    last_used: AtomicU64,
    expires_at: Option<NonZeroU64>,
    shard: u16,
    id_len: u16,
    /// Only the owner changes this, the version and `slot`.
    is_on_disk: AtomicBool,
    level: StorageLevel,
    metadata_len: u16,
    payload: Payload,
    hash: u64,
    version_counter: AtomicU64,
    version_epoch: AtomicU32,
    slot: AtomicU32,
    is_protected: bool,
    needs_admission: bool,
    compression: Option<Compression>,
    /// Pays for everything but the payload's pages, for as long as a reader holds the entry.
    charge: Charge,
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
    pub id: &'a str,
    pub hash: u64,
    pub level: StorageLevel,
    pub metadata: &'a [u8],
    /// The shape of its values. It is empty if they are not checked.
    pub shape: &'a [u8],
    pub expires_at: Option<u64>,
    pub is_protected: bool,
    /// A cache writes it to disk only if it earns that.
    pub needs_admission: bool,
    /// How it is compressed on disk. `None` leaves that to the store.
    pub compression: Option<Compression>,
}

/// The memory that a new block needs.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub payload: usize,
    pub overhead: usize,
    /// The RDD being stored. Evicting its other partitions would only make it thrash.
    pub rdd: Option<u32>,
}

impl Demand {
    pub fn for_block(label: Label<'_>, payload: usize) -> Self {
        Self { payload, overhead: label.overhead(), rdd: BlockKind::of(label.id).rdd() }
    }
}

impl<'a> Label<'a> {
    pub fn new(
        id: &'a BlockId,
        hash: u64,
        options: &'a PutOptions,
        expires_at: Option<u64>,
    ) -> Self {
        let PutOptions { level, ref metadata, ref shape, is_protected, needs_admission, .. } =
            *options;
        Self {
            id: id.as_str(),
            hash,
            level,
            metadata,
            shape,
            expires_at,
            is_protected,
            needs_admission,
            compression: options.compression,
        }
    }

    /// Whether a cache keeps it off the disk for now.
    pub fn waits_in_memory(&self) -> bool {
        self.needs_admission && self.level.uses_memory()
    }

    pub fn overhead(&self) -> usize {
        let expiry = if self.expires_at.is_some() { EXPIRY_OVERHEAD } else { 0 };
        ORDER_OVERHEAD + expiry + Arena::footprint(self.entry_len())
    }

    /// The length of the piece that its entry lies in.
    pub(super) fn entry_len(&self) -> usize {
        ArenaArc::<Fields>::piece_len(self.id.len() + self.metadata.len() + self.shape.len())
    }
}

impl Entry {
    /// `piece` is for the entry itself. It has no version until its shard [adopts](super::MemoryStore::adopt) it.
    pub(super) fn new(label: Label<'_>, contents: Contents, shard: usize, piece: Piece) -> Self {
        let fields = Fields {
            len: contents.payload.len(),
            last_used: AtomicU64::new(stamp::now()),
            expires_at: label.expires_at.map(|at| NonZeroU64::new(at).unwrap_or(NonZeroU64::MIN)),
            shard: shard as u16,
            id_len: label.id.len() as u16,
            is_on_disk: false.into(),
            level: label.level,
            metadata_len: label.metadata.len() as u16,
            payload: contents.payload,
            hash: label.hash,
            version_counter: 0.into(),
            version_epoch: 0.into(),
            slot: 0.into(),
            is_protected: label.is_protected,
            needs_admission: label.needs_admission,
            compression: label.compression,
            charge: contents.charge,
        };
        Self(ArenaArc::new(fields, &[label.shape, label.metadata, label.id.as_bytes()], piece))
    }

    /// Moves an entry that nobody else refers to into `piece`, and with `cell` its payload too.
    pub(super) fn relocate(self, piece: Piece, cell: Option<Piece>) -> Self {
        let bytes = SmallVec::<[u8; 128]>::from_slice(self.0.bytes());
        let mut fields = self.0.into_inner().expect("nobody else refers to it");
        if let (Payload::Arena(pieces), Some(mut cell)) = (&mut fields.payload, cell) {
            cell.copy_from_slice(&pieces[0]);
            pieces[0] = cell;
        }
        Self(ArenaArc::new(fields, &[&bytes], piece))
    }

    pub(super) fn place(&self) -> (usize, usize) {
        self.0.place()
    }

    pub fn id(&self) -> &str {
        str::from_utf8(self.name()).unwrap_or_default()
    }

    pub fn level(&self) -> StorageLevel {
        self.0.level
    }

    pub fn label(&self) -> Label<'_> {
        Label {
            id: self.id(),
            hash: self.0.hash,
            level: self.0.level,
            metadata: self.metadata(),
            shape: self.shape(),
            expires_at: self.expires_at(),
            is_protected: self.0.is_protected,
            needs_admission: self.0.needs_admission,
            compression: self.0.compression,
        }
    }

    pub(super) fn swap_is_on_disk(&self, is_on_disk: bool) -> bool {
        self.0.is_on_disk.swap(is_on_disk, Relaxed)
    }

    pub fn version(&self) -> Serial {
        Serial {
            epoch: self.0.version_epoch.load(Relaxed),
            counter: self.0.version_counter.load(Relaxed),
        }
    }

    pub(super) fn set_version(&self, version: Serial) {
        self.0.version_epoch.store(version.epoch, Relaxed);
        self.0.version_counter.store(version.counter, Relaxed);
    }

    #[inline]
    pub fn expires_at(&self) -> Option<u64> {
        self.0.expires_at.map(NonZeroU64::get)
    }

    #[inline]
    pub fn shard(&self) -> usize {
        self.0.shard.into()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    pub fn metadata(&self) -> &[u8] {
        &self.0.bytes()[self.shape().len()..][..self.0.metadata_len.into()]
    }

    pub fn shape(&self) -> &[u8] {
        let bytes = self.0.bytes();
        &bytes[..bytes.len() - usize::from(self.0.metadata_len + self.0.id_len)]
    }

    #[inline]
    pub fn piece(&self, index: usize) -> Option<&[u8]> {
        self.0.payload.piece(index)
    }

    #[inline]
    pub fn values(&self) -> Option<&Values> {
        match &self.0.payload {
            Payload::Values(values) => Some(values),
            _ => None,
        }
    }

    pub fn mode(&self) -> MemoryMode {
        self.0.payload.mode()
    }

    pub(super) fn arena_pieces(&self) -> &[Piece] {
        match &self.0.payload {
            Payload::Arena(pieces) => pieces,
            _ => &[],
        }
    }

    /// About how much of the budget it takes.
    pub(super) fn footprint(&self) -> u64 {
        self.0.charge.bytes()
            + if self.mode() == MemoryMode::OffHeap { self.0.len as u64 } else { 0 }
    }

    /// Gives up this reference. If it was the last, that frees the payload and gives the charge.
    pub fn into_charge(self) -> Option<Charge> {
        Some(self.0.into_inner()?.charge)
    }

    pub(super) fn charged_bytes(&self) -> u64 {
        self.0.charge.bytes()
    }

    /// Records a use. The owner sorts out the order when it next evicts.
    #[inline]
    pub fn touch(&self) {
        self.0.last_used.store(stamp::now() | READ | USED, Relaxed);
    }

    /// Whether it has been read since that was last [taken](Self::take_was_read).
    pub fn was_read(&self) -> bool {
        self.last_used() & READ != 0
    }

    pub fn take_was_read(&self) -> bool {
        self.take_bit(READ)
    }

    /// Whether it has been read since this was last asked.
    pub(super) fn take_used(&self) -> bool {
        self.take_bit(USED)
    }

    fn take_bit(&self, bit: u64) -> bool {
        self.last_used() & bit != 0 && self.0.last_used.fetch_and(!bit, Relaxed) & bit != 0
    }

    pub(super) fn slot(&self) -> usize {
        self.0.slot.load(Relaxed) as usize
    }

    pub(super) fn move_to(&self, slot: usize) {
        self.0.slot.store(slot as u32, Relaxed);
    }

    pub(super) fn last_used(&self) -> u64 {
        self.0.last_used.load(Relaxed)
    }
}

impl Named for Entry {
    #[inline]
    fn name(&self) -> &[u8] {
        let bytes = self.0.bytes();
        &bytes[bytes.len() - usize::from(self.0.id_len)..]
    }

    fn hash(&self) -> u64 {
        self.0.hash
    }
}

impl Counted for Entry {
    fn references(&self) -> usize {
        self.0.references()
    }

    fn is(&self, other: &Self) -> bool {
        self.0.is(&other.0)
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

    /// The same for a short copy, which need not yield.
    pub fn fill_now(&mut self, mut data: &[u8]) {
        for piece in &mut self.pieces {
            piece.write(0, data.split_off(..piece.len()).unwrap_or_default());
        }
    }

    pub fn append(&mut self, more: Self) {
        self.pieces.extend(more.pieces);
        self.overhead.absorb(more.overhead);
    }
}
