//! Reading a block as values, wherever it is and in whichever form.

use std::fmt;

use bytes::Bytes;

use super::serializer::{Decoded, Decoder};
use super::{Postcard, Serializer, SharedValues};
use crate::{BlockId, BlockReader, Engine, Result, blocking};

/// The most that a decoder is given at once, since it may copy it.
const CHUNK_BYTES: usize = 256 << 10;

/// One version of a block, value by value. Plain threads use it as an iterator.
///
/// ```
/// # use blockyard::{Config, Engine, StorageLevel};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// assert!(engine.put_iterator("rdd_0_0", 1..=4_u64, StorageLevel::DiskOnly).await?.is_stored());
/// let mut values = engine.get_values::<u64>("rdd_0_0").await?.expect("it was just stored");
/// assert_eq!(values.next().await?, Some(1));
/// assert_eq!(values.collect().await?, [2, 3, 4]);
/// # Ok(()) }
/// ```
pub struct ValueReader<T, S = Postcard>(Source<T, S>);

enum Source<T, S> {
    /// With the index of the next value.
    Shared(SharedValues<T>, usize),
    Serialized(Box<Stream<S>>),
}

struct Stream<S> {
    id: BlockId,
    reader: BlockReader,
    unfed: Bytes,
    decoder: Decoder,
    serializer: S,
}

impl Engine {
    /// Reads a block as values: those that are in memory, or else its bytes through [`Postcard`].
    ///
    /// Values in memory must be asked for as their own type, and serialized ones as a type of the
    /// same shape. Anything else is a [`WrongType`](crate::ErrorKind::WrongType) error, from this call
    /// or from the first value that differs.
    pub async fn get_values<T>(&self, id: impl AsRef<str>) -> Result<Option<ValueReader<T>>>
    where
        T: Send + Sync + 'static,
        Postcard: Serializer<T>,
    {
        self.get_values_with(id, Postcard).await
    }

    /// The same with another serializer.
    pub async fn get_values_with<T: Send + Sync + 'static, S: Serializer<T>>(
        &self,
        id: impl AsRef<str>,
        serializer: S,
    ) -> Result<Option<ValueReader<T, S>>> {
        let id = BlockId::new(id)?;
        if let Some(entry) = self.direct().pin(id.as_str(), |entry| entry.values().is_some()) {
            return Ok(Some(ValueReader(Source::Shared(SharedValues::of(entry)?, 0))));
        }
        let Some(reader) = self.reader(&id).await? else { return Ok(None) };
        let decoder = Decoder::new(reader.shape()).map_err(|error| error.during("get", &id))?;
        let stream = Stream { id, reader, unfed: Bytes::new(), decoder, serializer };
        Ok(Some(ValueReader(Source::Serialized(Box::new(stream)))))
    }
}

impl<T: Clone, S: Serializer<T>> ValueReader<T, S> {
    /// The next value, cloned or deserialized, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<T>> {
        loop {
            match self.step()? {
                Decoded::Value(value) => return Ok(Some(value)),
                Decoded::End => return Ok(None),
                Decoded::NeedsInput => self.feed().await?,
            }
        }
    }

    /// All the values that are left.
    pub async fn collect(mut self) -> Result<Vec<T>> {
        let mut values = Vec::new();
        while let Some(value) = self.next().await? {
            values.push(value);
        }
        Ok(values)
    }

    #[inline]
    fn step(&mut self) -> Result<Decoded<T>> {
        match &mut self.0 {
            Source::Shared(values, next) => {
                let value = values.get(*next).cloned();
                *next += usize::from(value.is_some());
                Ok(value.map_or(Decoded::End, Decoded::Value))
            }
            Source::Serialized(stream) => stream
                .decoder
                .next(&stream.serializer)
                .map_err(|error| error.during("get", &stream.id)),
        }
    }

    async fn feed(&mut self) -> Result<()> {
        if let Source::Serialized(stream) = &mut self.0 {
            if stream.unfed.is_empty() {
                stream.unfed = stream.reader.next_chunk().await?.unwrap_or_default();
            }
            let chunk = stream.unfed.split_to(CHUNK_BYTES.min(stream.unfed.len()));
            stream.decoder.feed(Some(chunk).filter(|chunk| !chunk.is_empty()));
        }
        Ok(())
    }
}

impl<T, S> ValueReader<T, S> {
    /// The values that are left, without a copy, if the block is in memory as values.
    pub fn as_slice(&self) -> Option<&[T]> {
        match &self.0 {
            Source::Shared(values, next) => values.get(*next..),
            Source::Serialized(_) => None,
        }
    }
}

impl<T, S> fmt::Debug for ValueReader<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ValueReader").finish_non_exhaustive()
    }
}

/// A [`ValueReader`] that blocks its thread while it waits for the disk. An error is its last item.
#[derive(Debug)]
pub struct ValueIter<T, S = Postcard>(Option<ValueReader<T, S>>);

impl<T: Clone, S: Serializer<T>> IntoIterator for ValueReader<T, S> {
    type Item = Result<T>;
    type IntoIter = ValueIter<T, S>;

    fn into_iter(self) -> ValueIter<T, S> {
        ValueIter(Some(self))
    }
}

impl<T: Clone, S: Serializer<T>> Iterator for ValueIter<T, S> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        let reader = self.0.as_mut()?;
        let last = match reader.step() {
            Ok(Decoded::Value(value)) => return Some(Ok(value)),
            Ok(Decoded::NeedsInput) => blocking::wait(reader.next()).transpose(),
            Ok(Decoded::End) => None,
            Err(error) => Some(Err(error)),
        };
        self.0.take_if(|_| !matches!(last, Some(Ok(_))));
        last
    }
}
