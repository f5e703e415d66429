//! A broadcast's serialized value as blocks, each of which describes and checksums itself.

use bytes::{Buf, BufMut, Bytes};
use crc_fast::crc32_iscsi as crc32c;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{BlockId, Engine, Error, ErrorKind, Result, StorageLevel};

/// A piece, with its trailer.
const PIECE_BYTES: usize = 4 << 20;
const TRAILER_BYTES: usize = 32;
const PAYLOAD_BYTES: usize = PIECE_BYTES - TRAILER_BYTES;

/// Starts a trailer, and says whether the value is followed by its shape and that shape's length.
const MAGIC: u32 = u32::from_le_bytes(*b"BYb1");
const SHAPED_MAGIC: u32 = u32::from_le_bytes(*b"BYb2");

/// Pieces stored or read at once.
const DEPTH: usize = 4;

#[derive(Clone)]
pub(super) struct Pieces {
    pub engine: Engine,
    pub id: u64,
}

/// What a piece says about itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Trailer {
    broadcast: u64,
    index: u32,
    /// The length and checksum of the whole value, which keep two values' pieces from mixing.
    whole: (u64, u32),
    has_shape: bool,
}

impl Pieces {
    /// Stores a serialized value, and returns the number of pieces. The shape goes into their bytes,
    /// since only those reach another engine.
    pub async fn store(&self, mut bytes: Vec<u8>, shape: &[u8]) -> Result<u32> {
        let has_shape = !shape.is_empty();
        if has_shape {
            bytes.reserve_exact(shape.len() + size_of::<u32>());
            bytes.put_slice(shape);
            bytes.put_u32_le(shape.len() as u32);
        }
        let whole = (bytes.len() as u64, crc32c(&bytes));
        let first = Trailer { broadcast: self.id, index: 0, whole, has_shape };
        let put = |index: u32| {
            let (trailer, rest) =
                (Trailer { index, ..first }, &bytes[index as usize * PAYLOAD_BYTES..]);
            self.put(index, trailer.seal(&rest[..rest.len().min(PAYLOAD_BYTES)]))
        };
        let exists = || {
            let error = Error::new(ErrorKind::AlreadyExists, "the broadcast exists");
            Err(error.during("put", &self.name("")?))
        };
        let is_new = put(0).await?;
        // A store of the same value may have been cancelled or have failed, and is completed.
        if !is_new && self.read(0).await?.0 != first {
            return exists();
        }
        let others = stream::iter(1..first.count()).map(put).buffer_unordered(DEPTH);
        match others.try_fold(is_new, |any, stored| std::future::ready(Ok(any || stored))).await? {
            true => Ok(first.count()),
            false => exists(),
        }
    }

    pub async fn add(&self, piece: Bytes) -> Result<()> {
        let name = self.name("")?;
        let trailer = Trailer::open(&piece).map_err(|error| error.during("put", &name))?;
        let refuse = |kind, message| Err(Error::new(kind, message).during("put", &name));
        if trailer.broadcast != self.id {
            return refuse(
                ErrorKind::InvalidInput,
                format!("the piece is of broadcast {}", trailer.broadcast),
            );
        }
        if !self.put(trailer.index, piece).await? && self.read(trailer.index).await?.0 != trailer {
            return refuse(
                ErrorKind::AlreadyExists,
                "it holds a piece of another value".to_owned(),
            );
        }
        Ok(())
    }

    pub fn name(&self, suffix: &str) -> Result<BlockId> {
        BlockId::sparks(format!("broadcast_{}{suffix}", self.id))
    }

    async fn put(&self, index: u32, piece: Bytes) -> Result<bool> {
        let name = self.name(&format!("_piece{index}"))?;
        self.engine.put_if_absent(name, piece, StorageLevel::MemoryAndDisk).await
    }

    pub async fn read(&self, index: u32) -> Result<(Trailer, Bytes)> {
        let name = self.name(&format!("_piece{index}"))?;
        let missing =
            || Error::new(ErrorKind::Missing, "the broadcast lacks it").during("get", &name);
        let piece = self.engine.get(&name).await?.ok_or_else(missing)?.into_bytes();
        Ok((Trailer::open(&piece).map_err(|error| error.during("get", &name))?, piece))
    }

    /// The first piece's trailer, the whole serialized value, and its shape.
    pub async fn join(&self) -> Result<(Trailer, Bytes, Bytes)> {
        let (first, piece) = self.read(0).await?;
        let others = stream::iter(1..first.count()).map(|index| self.read(index)).buffered(DEPTH);
        let mut pieces = std::pin::pin!(stream::iter([Ok((first, piece))]).chain(others));
        let mut bytes = Vec::new();
        while let Some((_, piece)) = pieces.try_next().await? {
            bytes.extend_from_slice(&piece[..piece.len() - TRAILER_BYTES]);
        }
        let corrupt = |why| Err(Error::new(ErrorKind::Corrupt, why).during("get", &self.name("")?));
        if (bytes.len() as u64, crc32c(&bytes)) != first.whole {
            return corrupt("its pieces are of different values");
        }
        let mut bytes = Bytes::from(bytes);
        match if first.has_shape { split_off_shape(&mut bytes) } else { Some(Bytes::new()) } {
            Some(shape) => Ok((first, bytes, shape)),
            None => corrupt("its pieces are too short for its shape"),
        }
    }
}

fn split_off_shape(bytes: &mut Bytes) -> Option<Bytes> {
    let length = bytes.split_off(bytes.len().checked_sub(size_of::<u32>())?).get_u32_le();
    Some(bytes.split_off(bytes.len().checked_sub(length as usize)?))
}

impl Trailer {
    pub fn count(self) -> u32 {
        self.whole.0.div_ceil(PAYLOAD_BYTES as u64).try_into().unwrap_or(u32::MAX)
    }

    fn seal(self, payload: &[u8]) -> Bytes {
        let mut piece = Vec::with_capacity(payload.len() + TRAILER_BYTES);
        piece.put_slice(payload);
        piece.put_u32_le(if self.has_shape { SHAPED_MAGIC } else { MAGIC });
        piece.put_u64_le(self.broadcast);
        piece.put_u32_le(self.index);
        piece.put_u64_le(self.whole.0);
        piece.put_u32_le(self.whole.1);
        piece.put_u32_le(crc32c(&piece));
        piece.into()
    }

    fn open(piece: &[u8]) -> Result<Self> {
        let parse = || {
            let mut fields = &piece[piece.len().checked_sub(TRAILER_BYTES)?..];
            let (magic, broadcast, index) =
                (fields.get_u32_le(), fields.get_u64_le(), fields.get_u32_le());
            let whole = (fields.get_u64_le(), fields.get_u32_le());
            let trailer = Self { broadcast, index, whole, has_shape: magic == SHAPED_MAGIC };
            let is_intact = matches!(magic, MAGIC | SHAPED_MAGIC)
                && fields.get_u32_le() == crc32c(&piece[..piece.len() - 4]);
            (is_intact && index < trailer.count()).then_some(trailer)
        };
        parse().ok_or_else(|| Error::new(ErrorKind::Corrupt, "the piece fails its checksum"))
    }
}
