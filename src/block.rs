//! What a read returns.

use std::fmt;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use bytes::{Buf, Bytes};

use crate::StorageLevel;
use crate::disk::Loaded;
use crate::memory::Entry;
use crate::serial::Serial;

/// The bytes of a block, or of a range of one, with the block's metadata. Cheap to clone.
///
/// They may lie in several pieces: read them as a [`Buf`] or through [`chunks`](Self::chunks), or
/// call [`into_bytes`](Self::into_bytes). They stay valid after the block is removed and after the
/// engine stops. Holding a block that came from memory pins it there, and counts against the budget.
///
/// ```
/// # use blockyard::{Config, Engine, PutOptions, StorageLevel};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let options = PutOptions::new(StorageLevel::MemoryOnly).metadata("text/plain");
/// engine.put("note", "some bytes", options).await?;
/// let block = engine.get("note").await?.expect("it was just stored");
/// engine.remove("note").await?;
/// assert_eq!((block.len(), block.metadata()), (10, &b"text/plain"[..]));
/// assert_eq!(block.into_bytes(), "some bytes");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Block {
    source: Source,
    /// The piece that holds the next byte, and that byte's offset in it.
    piece: usize,
    offset: usize,
    remaining: usize,
}

#[derive(Clone)]
enum Source {
    Memory(Entry),
    /// With the copy that promotion has made since, which this pins as it would a block from memory.
    Disk(Arc<(Loaded, OnceLock<Entry>)>),
}

/// Where a block is, from [`Engine::status`](crate::Engine::status).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockStatus {
    /// Its size in bytes: an estimate for typed values that are only in memory.
    pub size: u64,
    /// The level that it was stored at.
    pub level: StorageLevel,
    /// Whether it is in memory now.
    pub in_memory: bool,
    /// Whether it is on disk now.
    pub on_disk: bool,
    /// When its [time to live](crate::PutOptions::ttl) ends, if it has one.
    pub expires_at: Option<SystemTime>,
    /// Which put of its id it is.
    pub version: Version,
}

/// Names one put of a block, for [`put_if_version`](crate::Engine::put_if_version). No other put has
/// it, even with the same bytes. Compaction leaves it as it is, and so does a restart if the block is on
/// disk. Removing only the disk's copy of a block can change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version(pub(crate) Serial);

impl Source {
    #[inline]
    fn piece(&self, index: usize) -> Option<&[u8]> {
        match self {
            Self::Memory(entry) => entry.piece(index),
            Self::Disk(loaded) => loaded.0.pieces.get(index).map(|piece| &piece[..]),
        }
    }
}

impl Block {
    #[inline]
    pub(crate) fn in_memory(entry: Entry) -> Self {
        Self { remaining: entry.len(), source: Source::Memory(entry), piece: 0, offset: 0 }
    }

    pub(crate) fn from_disk(loaded: Loaded) -> Self {
        let remaining = loaded.pieces.iter().map(Bytes::len).sum();
        Self {
            source: Source::Disk(Arc::new((loaded, OnceLock::new()))),
            piece: 0,
            offset: 0,
            remaining,
        }
    }

    pub(crate) fn from_bytes(bytes: Bytes, metadata: &[u8], shape: &[u8]) -> Self {
        let pieces = Some(bytes).filter(|bytes| !bytes.is_empty()).into_iter().collect();
        Self::from_disk(Loaded { pieces, metadata: metadata.into(), shape: shape.into() })
    }

    pub(crate) fn pin_copy(&self, entry: Entry) {
        if let Source::Disk(loaded) = &self.source {
            loaded.1.get_or_init(|| entry);
        }
    }

    /// Keeps only `range`, which lies within the block.
    #[inline]
    pub(crate) fn narrowed(mut self, range: Range<u64>) -> Self {
        self.remaining = range.end as usize;
        if range.start > 0 {
            self.advance(range.start as usize);
        }
        self
    }

    /// The number of bytes, less any consumed through [`Buf`].
    #[inline]
    pub fn len(&self) -> usize {
        self.remaining
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.remaining == 0
    }

    /// The metadata that the block was stored with.
    pub fn metadata(&self) -> &[u8] {
        match &self.source {
            Source::Memory(entry) => entry.metadata(),
            Source::Disk(loaded) => &loaded.0.metadata,
        }
    }

    /// The shape of the block's values. It is empty if they are not checked.
    pub(crate) fn shape(&self) -> &[u8] {
        match &self.source {
            Source::Memory(entry) => entry.shape(),
            Source::Disk(loaded) => &loaded.0.shape,
        }
    }

    /// The pieces, in order. None is empty.
    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        let (mut skip, mut remaining) = (self.offset, self.remaining);
        (self.piece..).map_while(move |index| {
            let piece = &self.source.piece(index).filter(|_| remaining > 0)?[skip..];
            let piece = &piece[..piece.len().min(remaining)];
            (skip, remaining) = (0, remaining - piece.len());
            Some(piece)
        })
    }

    /// The bytes as one slice: without a copy if they are in one piece, as they usually are.
    pub fn into_bytes(mut self) -> Bytes {
        self.copy_to_bytes(self.remaining)
    }

    /// A copy of the bytes, which pins nothing.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.remaining);
        self.chunks().for_each(|chunk| bytes.extend_from_slice(chunk));
        bytes
    }
}

impl Buf for Block {
    #[inline]
    fn remaining(&self) -> usize {
        self.remaining
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        let piece = &self.source.piece(self.piece).unwrap_or_default()[self.offset..];
        &piece[..piece.len().min(self.remaining)]
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        slices
            .iter_mut()
            .zip(self.chunks())
            .map(|(slice, chunk)| *slice = IoSlice::new(chunk))
            .count()
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        assert!(count <= self.remaining, "cannot advance past the end of a block");
        self.remaining -= count;
        self.offset += count;
        while let Some(len) = self.source.piece(self.piece).map(<[u8]>::len)
            && self.offset >= len
        {
            (self.piece, self.offset) = (self.piece + 1, self.offset - len);
        }
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        let head = Self { remaining: len, ..self.clone() };
        self.advance(len);
        match &head.source {
            _ if len == 0 || head.chunk().len() < len => head.to_vec().into(),
            Source::Disk(loaded) => {
                loaded.0.pieces[head.piece].slice(head.offset..head.offset + len)
            }
            Source::Memory(_) => Bytes::from_owner(OnePiece(head)),
        }
    }
}

/// Keeps an entry pinned for as long as a [`Bytes`] points into it.
struct OnePiece(Block);

impl AsRef<[u8]> for OnePiece {
    fn as_ref(&self) -> &[u8] {
        self.0.chunk()
    }
}

impl From<Block> for Bytes {
    fn from(block: Block) -> Self {
        block.into_bytes()
    }
}

impl PartialEq<[u8]> for Block {
    fn eq(&self, mut other: &[u8]) -> bool {
        self.len() == other.len()
            && self.chunks().all(|chunk| other.split_off(..chunk.len()) == Some(chunk))
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("len", &self.remaining).finish_non_exhaustive()
    }
}
