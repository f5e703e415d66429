//! Spark's TorrentBroadcast: one value, kept and moved as checksummed pieces.

use std::any::{Any, type_name};
use std::fmt;
use std::future::pending;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;

use super::pieces::{Pieces, Trailer};
use super::serializer::{Decoded, Decoder, encode};
use super::shape::Recorder;
use super::unroll::Unroll;
use super::values::TypedList;
use super::{HeapSize, Postcard, Serializer, SharedValues};
use crate::memory::{Payload, Values};
use crate::offload::off_shard;
use crate::{BlockId, Engine, Error, ErrorKind, MemoryMode, Result, StorageLevel};

/// A handle to the broadcast with one id, from [`Engine::broadcast`].
///
/// Its pieces are the blocks `broadcast_<id>_piece<n>`, in memory and on disk, spread over the
/// shards. The reassembled value is the memory-only block `broadcast_<id>`.
///
/// ```
/// # use blockyard::{Config, Engine};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let driver = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// # let executor = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let (original, copy) = (driver.broadcast::<Vec<u32>>(1), executor.broadcast::<Vec<u32>>(1));
/// for index in 0..original.store(&vec![2, 3, 5]).await? {
///     copy.add_piece(original.piece(index).await?).await?;
/// }
/// assert_eq!(*copy.fetch().await?, [2, 3, 5]);
/// # Ok(()) }
/// ```
pub struct Broadcast<T, S = Postcard> {
    pieces: Pieces,
    serializer: Arc<S>,
    _value: PhantomData<fn() -> T>,
}

/// A broadcast's value, shared by all who fetch it. Holding it pins it in memory.
pub struct BroadcastValue<T>(SharedValues<T>);

/// A value, and if it found no room in memory, the first of the pieces that it came from.
type Fetched<T> = (SharedValues<T>, Option<Trailer>);

impl Engine {
    /// A handle to a broadcast of a `T`, serialized by [`Postcard`]. It need not exist yet.
    pub fn broadcast<T>(&self, id: u64) -> Broadcast<T> {
        self.broadcast_with(id, Postcard)
    }

    /// The same with another serializer.
    pub fn broadcast_with<T, S>(&self, id: u64, serializer: S) -> Broadcast<T, S> {
        let pieces = Pieces { engine: self.clone(), id };
        Broadcast { pieces, serializer: Arc::new(serializer), _value: PhantomData }
    }
}

impl<T: HeapSize + Send + Sync + 'static, S: Serializer<T>> Broadcast<T, S> {
    /// Stores `value` as pieces of 4 MiB, and returns how many. The id must be unused, unless
    /// this completes a store of the same value that was cut short.
    pub async fn store(&self, value: &T) -> Result<u32> {
        let (name, mut bytes, mut recorder) =
            (self.pieces.name("")?, Vec::new(), Recorder::default());
        let values = &mut std::iter::once(value);
        let shape = encode::<T>(&*self.serializer, values, &mut bytes, &mut recorder, usize::MAX)
            .and_then(|_| recorder.finish())
            .map_err(|error| error.during("put", &name))?;
        self.pieces.store(bytes, &shape).await
    }

    /// The value. It is reassembled once however many ask, and stays in memory until it is evicted
    /// or unpersisted. A piece that is not here is [`Missing`](ErrorKind::Missing).
    pub async fn fetch(&self) -> Result<BroadcastValue<T>> {
        let (engine, name) = (&self.pieces.engine, self.pieces.name("")?);
        let mut work = Some(|_| self.clone().reassemble(name.clone()));
        loop {
            if let Some(entry) = engine.direct().pin(name.as_str(), |_| true) {
                return BroadcastValue::of(SharedValues::of(entry)?, &name);
            }
            // No caller's code runs in it that could hang, so it is waited for to its end.
            let Some(fetched) =
                engine.fetches().join(&name, &mut work, pending::<()>()).await.transpose()?
            else {
                continue;
            };
            let Some((values, source)) = fetched.downcast_ref::<Fetched<T>>() else {
                let message =
                    format!("it is being fetched as another type than {}", type_name::<T>());
                return Err(Error::new(ErrorKind::WrongType, message).during("get", &name));
            };
            if work.is_none() || (source.is_some() && *source == Some(self.pieces.read(0).await?.0))
            {
                return BroadcastValue::of(values.clone(), &name);
            }
        }
    }

    async fn reassemble(self, name: BlockId) -> Result<Arc<dyn Any + Send + Sync>> {
        let engine = &self.pieces.engine;
        let store = engine.memory_store();
        let done = |fetched: Fetched<T>| Ok(Arc::new(fetched) as Arc<dyn Any + Send + Sync>);
        // Another fetch may have ended since the first look.
        if let Some(values) = store.get_values::<T>(&name).await? {
            return done((values, None));
        }
        let (trailer, bytes, shape) = self.pieces.join().await?;
        let serializer = self.serializer.clone();
        let value = off_shard(move || decode(&*serializer, bytes, &shape)).await.flatten();
        let value = value.map_err(|error| error.during("get", &name))?;
        let size = size_of::<T>() + value.heap_size();
        let list =
            Arc::new(TypedList { values: vec![value], serializer: Some(self.serializer.clone()) });

        let options = StorageLevel::MemoryOnly.into();
        if let Some(mut unroll) =
            Unroll::begin(engine, None, name.as_str(), options, MemoryMode::OnHeap).await?
            && unroll.reserve_exactly(size).await?
            && unroll.commit(Payload::Values(Values::new(list.clone(), size))).await?
            && !self.pieces.read(0).await.is_ok_and(|(now, _)| now == trailer)
        {
            // It was destroyed meanwhile, and must not live on in memory.
            engine.remove(&name).await?;
        }
        let cached = store.get_values::<T>(&name).await?;
        done(cached.map_or_else(|| (SharedValues::loose(list), Some(trailer)), |it| (it, None)))
    }
}

impl<T, S> Broadcast<T, S> {
    /// The number of pieces.
    pub async fn piece_count(&self) -> Result<u32> {
        Ok(self.pieces.read(0).await?.0.count())
    }

    /// A piece, to send to another engine's [`add_piece`](Self::add_piece). It describes and
    /// checksums itself.
    pub async fn piece(&self, index: u32) -> Result<Bytes> {
        Ok(self.pieces.read(index).await?.1)
    }

    /// Checks and stores a piece of this broadcast from another engine. They may come in any order,
    /// and more than once.
    pub async fn add_piece(&self, piece: impl Into<Bytes>) -> Result<()> {
        self.pieces.add(piece.into()).await
    }

    /// Drops the reassembled value. The pieces stay, so it can be fetched again.
    pub async fn unpersist(&self) -> Result<()> {
        self.pieces.engine.remove(self.pieces.name("")?).await.map(drop)
    }

    /// Removes the value and its pieces. Those who hold the value keep it.
    pub async fn destroy(&self) -> Result<()> {
        self.pieces.engine.remove_broadcast(self.pieces.id).await.map(drop)
    }
}

fn decode<T>(serializer: &impl Serializer<T>, bytes: Bytes, shape: &[u8]) -> Result<T> {
    let mut decoder = Decoder::of_whole(bytes, shape)?;
    match (decoder.next(serializer)?, decoder.next(serializer)) {
        (Decoded::Value(value), Ok(Decoded::End)) => Ok(value),
        _ => {
            Err(Error::new(ErrorKind::Serialization, format!("it is not one {}", type_name::<T>())))
        }
    }
}

impl<T> BroadcastValue<T> {
    fn of(values: SharedValues<T>, name: &BlockId) -> Result<Self> {
        match values.len() {
            1 => Ok(Self(values)),
            _ => Err(Error::new(ErrorKind::WrongType, "it is not one value").during("get", name)),
        }
    }
}

impl<T> Deref for BroadcastValue<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0[0]
    }
}

impl<T> Clone for BroadcastValue<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: fmt::Debug> fmt::Debug for BroadcastValue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T, S> Clone for Broadcast<T, S> {
    fn clone(&self) -> Self {
        Self {
            pieces: self.pieces.clone(),
            serializer: self.serializer.clone(),
            _value: PhantomData,
        }
    }
}

impl<T, S> fmt::Debug for Broadcast<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broadcast").field("id", &self.pieces.id).finish_non_exhaustive()
    }
}
