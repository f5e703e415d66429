//! Turning values into bytes and back.

use bytes::{Buf, Bytes};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::shape::{Checker, Mismatch, Recorder};
use crate::{BoxError, Error, ErrorKind, Result};

/// A codec for values of one type. A block is their encodings end to end, so each must show where it
/// ends, and take at least one byte. Only [`Postcard`] records and checks the values' shape.
///
/// ```
/// # use blockyard::{Config, Engine, StorageLevel};
/// use blockyard::{BoxError, storage::Serializer};
///
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// struct BigEndian;
///
/// impl Serializer<u32> for BigEndian {
///     fn serialize(&self, value: &u32, out: &mut Vec<u8>) -> Result<(), BoxError> {
///         Ok(out.extend(value.to_be_bytes()))
///     }
///
///     fn deserialize(&self, input: &mut &[u8]) -> Result<Option<u32>, BoxError> {
///         let Some((value, rest)) = input.split_first_chunk() else { return Ok(None) };
///         *input = rest;
///         Ok(Some(u32::from_be_bytes(*value)))
///     }
/// }
///
/// let put = engine.put_iterator_with("ids", [1, 2], StorageLevel::DiskOnly, BigEndian).await?;
/// assert!(put.is_stored());
/// assert_eq!(engine.get("ids").await?.unwrap().to_vec(), [0, 0, 0, 1, 0, 0, 0, 2]);
/// # Ok(()) }
/// ```
pub trait Serializer<T>: Send + Sync + 'static {
    /// Appends `value` to `out`.
    fn serialize(&self, value: &T, out: &mut Vec<u8>) -> Result<(), BoxError>;

    /// Reads one value from the front of `input`, and moves `input` past it. `None` means that
    /// `input` ends before the value does; it will be asked again with more.
    fn deserialize(&self, input: &mut &[u8]) -> Result<Option<T>, BoxError>;

    // Other crates cannot name these two methods' last arguments, and so cannot override them.
    #[doc(hidden)]
    #[inline]
    fn serialize_recorded(
        &self,
        value: &T,
        out: &mut Vec<u8>,
        _: &mut Recorder,
    ) -> Result<(), BoxError> {
        self.serialize(value, out)
    }

    #[doc(hidden)]
    #[inline]
    fn deserialize_checked(
        &self,
        input: &mut &[u8],
        _: &mut Checker,
    ) -> Result<Option<T>, BoxError> {
        self.deserialize(input)
    }
}

/// The default serializer: serde, in [postcard](https://docs.rs/postcard)'s stable wire format.
///
/// A block keeps the shape of its values beside their bytes: primitives, structure, and the names and
/// order of fields and variants, but not the names of types. Reading a value as another shape is a
/// [`WrongType`](ErrorKind::WrongType) error that says what differs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Postcard;

impl<T: Serialize + DeserializeOwned> Serializer<T> for Postcard {
    #[inline]
    fn serialize(&self, value: &T, out: &mut Vec<u8>) -> Result<(), BoxError> {
        Ok(postcard::serialize_with_flavor(value, Append(out))?)
    }

    #[inline]
    fn deserialize(&self, input: &mut &[u8]) -> Result<Option<T>, BoxError> {
        match postcard::take_from_bytes(input) {
            Ok((value, rest)) => {
                *input = rest;
                Ok(Some(value))
            }
            Err(postcard::Error::DeserializeUnexpectedEnd) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    #[inline]
    fn serialize_recorded(
        &self,
        value: &T,
        out: &mut Vec<u8>,
        recorder: &mut Recorder,
    ) -> Result<(), BoxError> {
        recorder.serialize(value, out)
    }

    #[inline]
    fn deserialize_checked(
        &self,
        input: &mut &[u8],
        checker: &mut Checker,
    ) -> Result<Option<T>, BoxError> {
        checker.deserialize(input)
    }
}

/// postcard's own ways to append to a `Vec` copy byte by byte, or take it by value.
pub(super) struct Append<'a>(pub &'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Append<'_> {
    type Output = ();

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// Appends values to `out` until it holds `enough`, and says whether there may be more.
#[inline]
pub(super) fn encode<T>(
    serializer: &(impl Serializer<T> + ?Sized),
    values: &mut impl Iterator<Item = impl std::borrow::Borrow<T>>,
    out: &mut Vec<u8>,
    recorder: &mut Recorder,
    enough: usize,
) -> Result<bool> {
    for value in values {
        let before = out.len();
        serializer
            .serialize_recorded(value.borrow(), out, recorder)
            .map_err(|cause| failure::<T>("serialize", cause))?;
        if out.len() <= before {
            return Err(failure::<T>(
                "serialize",
                "it takes no bytes, so it could not be read back",
            ));
        }
        if out.len() >= enough {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The bytes of a block that is one value, and their shape.
pub(crate) fn encode_one<T: Serialize>(value: &T) -> Result<(Vec<u8>, Bytes)> {
    let (mut bytes, mut recorder) = (Vec::new(), Recorder::default());
    recorder.serialize(value, &mut bytes).map_err(|cause| failure::<T>("serialize", cause))?;
    Ok((bytes, recorder.finish()?))
}

/// Reads what [`encode_one`] wrote. Bytes with no shape are no value.
pub(crate) fn decode_one<T: Serialize + DeserializeOwned>(
    mut bytes: &[u8],
    shape: &[u8],
) -> Result<T> {
    let checked = Checker::new(shape)?.map(|mut checker| checker.deserialize(&mut bytes));
    let value = checked.transpose().map_err(|cause| failure::<T>("deserialize", cause))?.flatten();
    value
        .filter(|_| bytes.is_empty())
        .ok_or_else(|| failure::<T>("deserialize", "it is not one value"))
}

/// Reads values from bytes that arrive in chunks, which may end anywhere.
#[derive(Default)]
pub(super) struct Decoder {
    current: Bytes,
    /// The start of a value that ran past its chunk, and the chunks since.
    carried: Vec<u8>,
    /// Waiting until the bytes have doubled keeps a huge value from being parsed over and over.
    retry_at: usize,
    ended: bool,
    checker: Option<Checker>,
}

pub(super) enum Decoded<T> {
    Value(T),
    /// The decoder needs more bytes, through [`Decoder::feed`].
    NeedsInput,
    End,
}

impl Decoder {
    /// Values are checked against `shape`, unless it is empty.
    pub fn new(shape: &[u8]) -> Result<Self> {
        Ok(Self { checker: Checker::new(shape)?, ..Self::default() })
    }

    pub fn of_whole(bytes: Bytes, shape: &[u8]) -> Result<Self> {
        Ok(Self { current: bytes, ended: true, ..Self::new(shape)? })
    }

    /// Any error ends the values.
    #[inline]
    pub fn next<T>(&mut self, serializer: &(impl Serializer<T> + ?Sized)) -> Result<Decoded<T>> {
        if self.current.is_empty() {
            return Ok(if self.ended { Decoded::End } else { Decoded::NeedsInput });
        }
        let mut input = &self.current[..];
        let outcome = match &mut self.checker {
            // Given part of a value, the checker could not tell it from a value of another shape.
            Some(checker) if input.len() < checker.longest() && !self.ended => Ok(None),
            Some(checker) => serializer.deserialize_checked(&mut input, checker),
            None => serializer.deserialize(&mut input),
        };
        let cause = match outcome {
            Ok(Some(value)) if input.len() < self.current.len() => {
                self.current.advance(self.current.len() - input.len());
                return Ok(Decoded::Value(value));
            }
            Ok(None) if !self.ended => {
                self.carried = std::mem::take(&mut self.current).to_vec();
                self.retry_at = 2 * self.carried.len();
                return Ok(Decoded::NeedsInput);
            }
            Ok(Some(_)) => "it takes no bytes".into(),
            Ok(None) => "the bytes end in the middle of it".into(),
            Err(cause) => cause,
        };
        *self = Self { ended: true, ..Self::default() };
        Err(failure::<T>("deserialize", cause))
    }

    /// Gives the next chunk, or `None` at the end.
    pub fn feed(&mut self, chunk: Option<Bytes>) {
        self.ended = chunk.is_none();
        let chunk = chunk.unwrap_or_default();
        if self.carried.is_empty() {
            self.current = chunk;
            return;
        }
        self.carried.extend_from_slice(&chunk);
        if self.ended || self.carried.len() >= self.retry_at {
            self.current = std::mem::take(&mut self.carried).into();
        }
    }
}

#[cold]
fn failure<T>(verb: &str, cause: impl Into<BoxError>) -> Error {
    let message = format!("cannot {verb} a value of type {}", std::any::type_name::<T>());
    let cause = cause.into();
    let kind = if cause.is::<Mismatch>() { ErrorKind::WrongType } else { ErrorKind::Serialization };
    Error::new(kind, message).caused_by(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8], shape: &[u8], chunk_len: usize) -> Result<Vec<String>> {
        let (mut chunks, mut decoder, mut values) =
            (bytes.chunks(chunk_len), Decoder::new(shape)?, vec![]);
        loop {
            match decoder.next(&Postcard)? {
                Decoded::Value(value) => values.push(value),
                Decoded::NeedsInput => decoder.feed(chunks.next().map(Bytes::copy_from_slice)),
                Decoded::End => return Ok(values),
            }
        }
    }

    #[test]
    fn values_come_back_wherever_the_chunks_end() {
        let values: Vec<_> = [0, 1, 300, 2, 0, 70].map(|len| "é".repeat(len)).into();
        let (mut bytes, mut recorder) = (Vec::new(), Recorder::default());
        let rest = &mut values.iter();
        assert!(!encode::<String>(&Postcard, rest, &mut bytes, &mut recorder, usize::MAX).unwrap());
        for shape in [Bytes::new(), recorder.finish().unwrap()] {
            for chunk_len in 1..=bytes.len() {
                assert_eq!(decode(&bytes, &shape, chunk_len).unwrap(), values);
                let error = decode(&bytes[..bytes.len() - 1], &shape, chunk_len).unwrap_err();
                assert!(error.to_string().contains("end in the middle"), "{error}");
            }
        }
    }

    #[test]
    fn a_value_of_no_bytes_is_refused() {
        let (units, recorder) = (&mut std::iter::repeat(()), &mut Recorder::default());
        let error = encode::<()>(&Postcard, units, &mut vec![], recorder, 1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Serialization);
    }
}
