//! Deserializing with postcard, and checking each request against the shape that was written.

use std::{fmt, mem};

use postcard::Error;
use postcard::de_flavors::Slice;
use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Visitor};
use serde::{Deserialize, Serialize};

use super::{Kind, LAST_ELEMENT, Node, Part, Recorder, Result, Shape, describe};
use crate::BoxError;

/// A message shows this many of the innermost steps to a difference.
const MAX_PATH: usize = 8;

/// Reads values that have a recorded shape.
pub struct Checker {
    shape: Shape,
    /// For each node, the reader's field names that were last found to match.
    matched_fields: Vec<Option<&'static [&'static str]>>,
    /// The shape of the values that [`Self::round_trip`] has accepted.
    rewritten: Option<Recorder>,
}

/// How the reader's type differs from what was written.
#[derive(Debug)]
pub(crate) struct Mismatch {
    written: String,
    read: String,
    /// Innermost first.
    path: Vec<String>,
}

impl Checker {
    /// `None` for a block that has no shape.
    pub(crate) fn new(shape: &[u8]) -> crate::Result<Option<Self>> {
        if shape.is_empty() {
            return Ok(None);
        }
        let shape = Shape::decode(shape)?;
        Ok(Some(Self { matched_fields: vec![None; shape.nodes.len()], shape, rewritten: None }))
    }

    /// How much input is sure to hold a whole value.
    #[inline]
    pub(crate) fn longest(&self) -> usize {
        self.shape.longest
    }

    /// Reads a value from `input`, which is all that is left or at least [`Self::longest`] bytes.
    #[inline]
    pub(crate) fn deserialize<T: Serialize + DeserializeOwned>(
        &mut self,
        input: &mut &[u8],
    ) -> Result<Option<T>, BoxError> {
        if self.rewritten.is_some()
            && let Some(value) = self.round_trip(input)
        {
            return Ok(Some(value));
        }
        let mut reader = Reader {
            wire: postcard::Deserializer::from_bytes(input),
            shape: &self.shape,
            matched_fields: &mut self.matched_fields,
            is_unread: false,
            mismatch: None,
        };
        let outcome = reader.read(&self.shape.nodes[0].parts[0], std::marker::PhantomData);
        // A type may swallow an error, so a mismatch counts whatever the outcome.
        let error: BoxError = match (outcome, reader.mismatch) {
            (_, Some(mismatch)) => mismatch,
            (Ok(value), None) => {
                *input = reader.wire.finalize()?;
                return Ok(Some(value));
            }
            (Err(Error::DeserializeUnexpectedEnd), None) => return Ok(None),
            (Err(error), None) => error.into(),
        };
        self.round_trip(input).map(Some).ok_or(error)
    }

    /// Some types ask for other things than they write: they have aliases, rename one way, or write
    /// bytes and read a sequence. Such a value is right if it serializes to the same bytes and shape.
    #[cold]
    fn round_trip<T: Serialize + DeserializeOwned>(&mut self, input: &mut &[u8]) -> Option<T> {
        let mut recorder = self.rewritten.take().unwrap_or_default();
        let window = &input[..input.len().min(self.shape.longest)];
        let (value, rest) = postcard::take_from_bytes(window).ok()?;
        let (read, rest) = input.split_at(window.len() - rest.len());
        let mut written = Vec::with_capacity(read.len());
        recorder.serialize(&value, &mut written).ok()?;
        // A hash table comes back in another order.
        let is_same = written == read || histogram(&written) == histogram(read);
        if !is_same || (mem::take(&mut recorder.has_grown) && !self.shape.includes(&recorder.shape))
        {
            return None;
        }
        (*input, self.rewritten) = (rest, Some(recorder));
        Some(value)
    }
}

fn histogram(bytes: &[u8]) -> [usize; 256] {
    let mut counts = [0; 256];
    bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    counts
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} was written, and {} is read", self.written, self.read)?;
        self.path.iter().try_for_each(|step| write!(f, ", in {step}"))
    }
}

impl std::error::Error for Mismatch {}

/// The state of reading one of the block's values.
struct Reader<'s, 'de> {
    wire: postcard::Deserializer<'de, Slice<'de>>,
    shape: &'s Shape,
    matched_fields: &'s mut [Option<&'static [&'static str]>],
    /// Whether the current part has yet to be asked for.
    is_unread: bool,
    mismatch: Option<Box<Mismatch>>,
}

impl<'s, 'de> Reader<'s, 'de> {
    #[inline]
    fn read<S: DeserializeSeed<'de>>(&mut self, part: &'s Part, seed: S) -> Result<S::Value> {
        self.is_unread = true;
        let value = seed.deserialize(Value { reader: self, part });
        if self.is_unread && value.is_ok() && part.kinds != Kind::Unit.bit() {
            return Err(self.differ(describe(part.kinds), "nothing".to_owned()));
        }
        self.is_unread = false;
        value
    }

    /// The part of an option, sequence, map, tuple or struct.
    #[inline]
    fn part(&mut self, node: &'s Node, index: u32) -> Result<&'s Part> {
        match node.parts.get(index as usize) {
            Some(part) if part.index == index => Ok(part),
            _ => Err(self.differ("nothing".to_owned(), "a value".to_owned())),
        }
    }

    #[cold]
    fn differ(&mut self, written: String, read: String) -> Error {
        self.mismatch.get_or_insert(Box::new(Mismatch { written, read, path: Vec::new() }));
        Error::SerdeDeCustom
    }

    /// Adds a step to the path of a mismatch, as its error passes through a value of this kind.
    #[cold]
    fn leave(&mut self, kind: Kind, part: &Part) {
        let Some(mismatch) = self.mismatch.as_mut().filter(|it| it.path.len() < MAX_PATH) else {
            return;
        };
        let label = match part.name.is_empty() || self.shape.is_abridged {
            true => part.index.to_string(),
            false => self.shape.name_of(part),
        };
        mismatch.path.push(match kind {
            Kind::Struct => format!("field {label}"),
            Kind::Enum => format!("variant {label}"),
            Kind::Tuple => format!("element {label}"),
            Kind::Map if part.index == 0 => "a map's key".to_owned(),
            Kind::Map => "a map's value".to_owned(),
            _ => "a sequence".to_owned(),
        });
    }

    #[cold]
    fn match_fields(&mut self, node: usize, fields: &'static [&'static str]) -> Result<()> {
        let shape = self.shape;
        for part in &shape.nodes[node].parts {
            if let Some(name) = fields.get(part.index as usize)
                && !shape.is_named(part, name.as_bytes())
            {
                let written = format!("field {}", shape.name_of(part));
                return Err(self.differ(written, format!("field {name:?}")));
            }
        }
        self.matched_fields[node] = Some(fields);
        Ok(())
    }

    #[cold]
    fn differ_in_length(&mut self, kind: Kind, written: usize, read: usize) -> Error {
        let noun = if matches!(kind, Kind::Struct) { "fields" } else { "elements" };
        let describe = |length| format!("a {} of {length} {noun}", describe(kind.bit()));
        self.differ(describe(written), describe(read))
    }
}

/// Reads one value, which belongs to one part.
struct Value<'a, 's, 'de> {
    reader: &'a mut Reader<'s, 'de>,
    part: &'s Part,
}

/// Reads what is inside a sequence, map, tuple or struct.
struct Compound<'a, 's, 'de> {
    reader: &'a mut Reader<'s, 'de>,
    kind: Kind,
    node: &'s Node,
    length: usize,
    taken: usize,
}

impl<'a, 's, 'de> Value<'a, 's, 'de> {
    #[inline]
    fn expect(&mut self, kind: Kind) -> Result<()> {
        self.reader.is_unread = false;
        if self.part.kinds & kind.bit() == 0 { Err(self.differ(kind)) } else { Ok(()) }
    }

    #[cold]
    fn differ(&mut self, kind: Kind) -> Error {
        self.reader.differ(describe(self.part.kinds), describe(kind.bit()))
    }

    #[inline]
    fn node(&self) -> &'s Node {
        &self.reader.shape.nodes[self.part.node]
    }

    /// `length` is `None` if the bytes give it.
    #[inline]
    fn visit<T>(
        self,
        kind: Kind,
        length: Option<usize>,
        visit: impl FnOnce(&mut Compound<'a, 's, 'de>) -> Result<T>,
    ) -> Result<T> {
        let (node, reader) = (self.node(), self.reader);
        let length = match length {
            None => usize::deserialize(&mut reader.wire)?,
            Some(length) if node.admits_length(length) => length,
            Some(length) => {
                let (_, written) = node.lengths.unwrap_or_default();
                return Err(reader.differ_in_length(kind, written, length));
            }
        };
        let mut compound = Compound { reader, kind, node, length, taken: 0 };
        let value = visit(&mut compound)?;
        if compound.taken < length {
            return Err(compound.reader.differ_in_length(kind, length, compound.taken));
        }
        Ok(value)
    }
}

macro_rules! primitives {
    ($($method:ident $kind:ident,)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
            self.expect(Kind::$kind)?;
            self.reader.wire.$method(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Value<'_, '_, 'de> {
    type Error = Error;

    primitives! {
        deserialize_unit Unit,
        deserialize_bool Bool,
        deserialize_u8 U8,
        deserialize_u16 U16,
        deserialize_u32 U32,
        deserialize_u64 U64,
        deserialize_u128 U128,
        deserialize_i8 I8,
        deserialize_i16 I16,
        deserialize_i32 I32,
        deserialize_i64 I64,
        deserialize_i128 I128,
        deserialize_f32 F32,
        deserialize_f64 F64,
        deserialize_char Char,
        deserialize_str String,
        deserialize_string String,
        deserialize_bytes Bytes,
        deserialize_byte_buf Bytes,
    }

    serde::forward_to_deserialize_any!(identifier ignored_any);

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.reader.wire.deserialize_any(visitor)
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.deserialize_unit(visitor)
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        self.expect(Kind::Option)?;
        if Option::<()>::deserialize(&mut self.reader.wire)?.is_none() {
            return visitor.visit_none();
        }
        let part = self.reader.part(self.node(), 0)?;
        self.reader.is_unread = true;
        visitor.visit_some(Value { part, ..self })
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        self.expect(Kind::Sequence)?;
        self.visit(Kind::Sequence, None, |items| visitor.visit_seq(items))
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        self.expect(Kind::Map)?;
        self.visit(Kind::Map, None, |entries| visitor.visit_map(entries))
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(mut self, length: usize, visitor: V) -> Result<V::Value> {
        self.expect(Kind::Tuple)?;
        self.visit(Kind::Tuple, Some(length), |elements| visitor.visit_seq(elements))
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.expect(Kind::Struct)?;
        if !self.reader.matched_fields[self.part.node].is_some_and(|it| std::ptr::eq(it, fields)) {
            self.reader.match_fields(self.part.node, fields)?;
        }
        self.visit(Kind::Struct, Some(fields.len()), |fields| visitor.visit_seq(fields))
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        mut self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.expect(Kind::Enum)?;
        let (node, shape, reader) = (self.node(), self.reader.shape, self.reader);
        let index = u32::deserialize(&mut reader.wire)?;
        let name = variants.get(index as usize).copied();
        let is_ours = |part: &&Part| name.is_some_and(|name| shape.is_named(part, name.as_bytes()));
        let (Some(name), Some(part)) = (name, node.parts_at(index).find(is_ours)) else {
            let written = node.parts_at(index).next().map(|part| shape.name_of(part));
            let written = format!("variant {}", written.unwrap_or_else(|| index.to_string()));
            let read = name.map_or("an enum without it".to_owned(), |it| format!("variant {it:?}"));
            return Err(reader.differ(written, read));
        };
        let variant = Variant { name, contents: Value { reader, part } };
        visitor.visit_enum(variant).inspect_err(|_| reader.leave(Kind::Enum, part))
    }
}

impl<'de> Compound<'_, '_, 'de> {
    #[inline]
    fn read<S: DeserializeSeed<'de>>(&mut self, index: u32, seed: S) -> Result<S::Value> {
        let part = self.reader.part(self.node, index)?;
        self.reader.read(part, seed).inspect_err(|_| self.reader.leave(self.kind, part))
    }
}

impl<'de> de::SeqAccess<'de> for Compound<'_, '_, 'de> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.taken == self.length {
            return Ok(None);
        }
        let index = match self.kind {
            Kind::Struct => self.taken,
            Kind::Tuple => self.taken.min(LAST_ELEMENT as usize),
            _ => 0,
        };
        self.taken += 1;
        self.read(index as u32, seed).map(Some)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.length - self.taken)
    }
}

impl<'de> de::MapAccess<'de> for Compound<'_, '_, 'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.read(1, seed)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        de::SeqAccess::size_hint(self)
    }
}

struct Variant<'a, 's, 'de> {
    name: &'static str,
    contents: Value<'a, 's, 'de>,
}

impl<'a, 's, 'de> de::EnumAccess<'de> for Variant<'a, 's, 'de> {
    type Error = Error;
    type Variant = Value<'a, 's, 'de>;

    /// It is chosen by name. A list of variants includes aliases, so a position in it is no index.
    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant)> {
        Ok((seed.deserialize(StrDeserializer::<Error>::new(self.name))?, self.contents))
    }
}

impl<'de> de::VariantAccess<'de> for Value<'_, '_, 'de> {
    type Error = Error;

    #[inline]
    fn unit_variant(mut self) -> Result<()> {
        self.expect(Kind::Unit)
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        self.reader.read(self.part, seed)
    }

    #[inline]
    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_struct("", fields, visitor)
    }
}
