//! Serializing with postcard, and recording the shape on the way.

use std::any::TypeId;
use std::collections::HashMap;
use std::fmt::Display;

use bytes::Bytes;
use serde::ser::{self, Serialize, Serializer};

use super::{Kind, LAST_ELEMENT, Node, Part, Result, Shape};
use crate::BoxError;
use crate::storage::serializer::Append;

/// The shape of the values that have been serialized so far.
#[derive(Default)]
pub struct Recorder {
    pub(super) shape: Shape,
    /// Values of one type share a node, which keeps the shape of a recursive type finite.
    nodes_by_type: HashMap<TypeId, usize>,
    /// Set whenever the graph gains something.
    pub(super) has_grown: bool,
    skipped_field: Option<&'static str>,
}

impl Recorder {
    #[inline]
    pub(crate) fn serialize<T: Serialize>(
        &mut self,
        value: &T,
        out: &mut Vec<u8>,
    ) -> Result<(), BoxError> {
        if self.shape.nodes.is_empty() {
            self.add_node();
        }
        let start = out.len();
        let mut root = Compound { recorder: self, out, node: 0, length: 0 };
        root.write(0, "", value).map_err(|error| self.explain(error))?;
        self.shape.longest = self.shape.longest.max(out.len() - start);
        Ok(())
    }

    /// postcard's errors carry no message.
    #[cold]
    fn explain(&mut self, error: postcard::Error) -> BoxError {
        match self.skipped_field.take() {
            Some(name) => {
                format!("it leaves out field {name:?}, so it could not be read back").into()
            }
            None => error.into(),
        }
    }

    /// The bytes to keep with the block: none if nothing was recorded.
    pub(crate) fn finish(&self) -> crate::Result<Bytes> {
        if self.shape.nodes.is_empty() { Ok(Bytes::new()) } else { self.shape.encode() }
    }

    #[cold]
    fn add_node(&mut self) -> usize {
        self.shape.nodes.push(Node::default());
        self.shape.nodes.len() - 1
    }

    /// The position of a part in its node, which holds until the node gains another.
    #[inline(always)]
    fn position(&mut self, node: usize, index: u32, name: &'static str) -> usize {
        match self.shape.nodes[node].parts.get(index as usize) {
            Some(part) if part.index == index && has_name(part, name) => index as usize,
            _ => self.find_or_add_part(node, index, name),
        }
    }

    #[cold]
    fn find_or_add_part(&mut self, node: usize, index: u32, name: &'static str) -> usize {
        let node = &mut self.shape.nodes[node];
        let mut position = node.seek(index);
        while let Some(part) = node.parts.get(position).filter(|part| part.index == index) {
            if has_name(part, name) {
                return position;
            }
            position += 1;
        }
        node.parts
            .insert(position, Part { index, name: name.as_bytes().into(), kinds: 0, node: 0 });
        position
    }

    #[cold]
    fn node_for(&mut self, type_id: Option<TypeId>) -> usize {
        let Some(type_id) = type_id else { return self.add_node() };
        let node = self.nodes_by_type.get(&type_id).copied().unwrap_or_else(|| self.add_node());
        self.nodes_by_type.insert(type_id, node);
        node
    }
}

#[inline(always)]
fn has_name(part: &Part, name: &str) -> bool {
    part.name.len() == name.len()
        && (name.is_empty()
            || part.name.as_ptr() == name.as_ptr()
            || *part.name == *name.as_bytes())
}

/// Writes one value, which belongs to one part.
struct Value<'a> {
    recorder: &'a mut Recorder,
    out: &'a mut Vec<u8>,
    node: usize,
    position: usize,
    /// `None` for a variant's fields, which have no type of their own.
    type_id: Option<fn() -> TypeId>,
}

/// Writes what is inside a value.
struct Compound<'a> {
    recorder: &'a mut Recorder,
    out: &'a mut Vec<u8>,
    node: usize,
    length: usize,
}

#[inline]
fn wire(out: &mut Vec<u8>) -> postcard::Serializer<Append<'_>> {
    postcard::Serializer { output: Append(out) }
}

impl<'a> Value<'a> {
    /// Returns the part's node.
    #[inline(always)]
    fn record(&mut self, kind: Kind) -> usize {
        let part = &mut self.recorder.shape.nodes[self.node].parts[self.position];
        if part.kinds & kind.bit() == 0 {
            part.kinds |= kind.bit();
            self.recorder.has_grown = true;
        }
        part.node
    }

    #[inline(always)]
    fn enter(mut self, kind: Kind) -> Compound<'a> {
        let mut node = self.record(kind);
        if node == 0 {
            node = self.recorder.node_for(self.type_id.map(|type_id| type_id()));
            self.recorder.shape.nodes[self.node].parts[self.position].node = node;
        }
        Compound { recorder: self.recorder, out: self.out, node, length: 0 }
    }

    /// Writes a variant's tag, and returns the writer of its contents.
    #[inline(always)]
    fn variant(self, index: u32, name: &'static str) -> Result<Self> {
        let Compound { recorder, out, node, .. } = self.enter(Kind::Enum);
        wire(out).serialize_unit_variant("", index, name)?;
        let position = recorder.position(node, index, name);
        Ok(Self { recorder, out, node, position, type_id: None })
    }
}

impl Compound<'_> {
    #[inline(always)]
    fn write<T: Serialize + ?Sized>(
        &mut self,
        index: u32,
        name: &'static str,
        value: &T,
    ) -> Result<()> {
        let (node, position) = (self.node, self.recorder.position(self.node, index, name));
        let type_id = Some(typeid::of::<T> as fn() -> TypeId);
        value.serialize(Value { recorder: self.recorder, out: self.out, node, position, type_id })
    }

    #[inline(always)]
    fn record_length(self) -> Result<()> {
        let (node, length) = (&mut self.recorder.shape.nodes[self.node], self.length);
        if !node.admits_length(length) {
            let (fewest, most) = node.lengths.unwrap_or((length, length));
            node.lengths = Some((fewest.min(length), most.max(length)));
            self.recorder.has_grown = true;
        }
        Ok(())
    }
}

macro_rules! primitives {
    ($($method:ident($type:ty) $kind:ident,)*) => {$(
        #[inline(always)]
        fn $method(mut self, value: $type) -> Result<()> {
            self.record(Kind::$kind);
            wire(self.out).$method(value)
        }
    )*};
}

impl<'a> Serializer for Value<'a> {
    type Ok = ();
    type Error = postcard::Error;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Compound<'a>;
    type SerializeStructVariant = Compound<'a>;

    primitives! {
        serialize_bool(bool) Bool,
        serialize_u8(u8) U8,
        serialize_u16(u16) U16,
        serialize_u32(u32) U32,
        serialize_u64(u64) U64,
        serialize_u128(u128) U128,
        serialize_i8(i8) I8,
        serialize_i16(i16) I16,
        serialize_i32(i32) I32,
        serialize_i64(i64) I64,
        serialize_i128(i128) I128,
        serialize_f32(f32) F32,
        serialize_f64(f64) F64,
        serialize_char(char) Char,
        serialize_str(&str) String,
        serialize_bytes(&[u8]) Bytes,
        serialize_unit_struct(&'static str) Unit,
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    fn collect_str<T: Display + ?Sized>(mut self, value: &T) -> Result<()> {
        self.record(Kind::String);
        wire(self.out).collect_str(value)
    }

    #[inline]
    fn serialize_unit(self) -> Result<()> {
        self.serialize_unit_struct("")
    }

    #[inline]
    fn serialize_none(self) -> Result<()> {
        wire(self.enter(Kind::Option).out).serialize_none()
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        wire(self.out).serialize_some(&())?;
        self.enter(Kind::Option).write(0, "", value)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result<()> {
        value.serialize(self)
    }

    #[inline]
    fn serialize_seq(self, length: Option<usize>) -> Result<Compound<'a>> {
        wire(self.out).serialize_seq(length)?;
        Ok(self.enter(Kind::Sequence))
    }

    #[inline]
    fn serialize_map(self, length: Option<usize>) -> Result<Compound<'a>> {
        wire(self.out).serialize_map(length)?;
        Ok(self.enter(Kind::Map))
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Compound<'a>> {
        Ok(self.enter(Kind::Tuple))
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Compound<'a>> {
        Ok(self.enter(Kind::Tuple))
    }

    #[inline]
    fn serialize_struct(self, _: &str, _: usize) -> Result<Compound<'a>> {
        Ok(self.enter(Kind::Struct))
    }

    #[inline]
    fn serialize_unit_variant(self, _: &str, index: u32, name: &'static str) -> Result<()> {
        self.variant(index, name)?.serialize_unit()
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        index: u32,
        name: &'static str,
        value: &T,
    ) -> Result<()> {
        value.serialize(Value { type_id: Some(typeid::of::<T>), ..self.variant(index, name)? })
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        _: &str,
        index: u32,
        name: &'static str,
        _: usize,
    ) -> Result<Compound<'a>> {
        Ok(self.variant(index, name)?.enter(Kind::Tuple))
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        _: &str,
        index: u32,
        name: &'static str,
        _: usize,
    ) -> Result<Compound<'a>> {
        Ok(self.variant(index, name)?.enter(Kind::Struct))
    }
}

impl ser::SerializeSeq for Compound<'_> {
    type Ok = ();
    type Error = postcard::Error;

    #[inline(always)]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.write(0, "", value)
    }

    #[inline]
    fn end(self) -> Result<()> {
        Ok(())
    }
}

impl ser::SerializeMap for Compound<'_> {
    type Ok = ();
    type Error = postcard::Error;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.write(0, "", key)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.write(1, "", value)
    }

    #[inline]
    fn end(self) -> Result<()> {
        Ok(())
    }
}

macro_rules! tuples {
    ($($trait:ident::$method:ident),*) => {$(
        impl ser::$trait for Compound<'_> {
            type Ok = ();
            type Error = postcard::Error;

            #[inline(always)]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
                self.length += 1;
                self.write((self.length - 1).min(LAST_ELEMENT as usize) as u32, "", value)
            }

            #[inline]
            fn end(self) -> Result<()> {
                self.record_length()
            }
        }
    )*};
}

tuples!(
    SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field,
    SerializeTupleVariant::serialize_field
);

macro_rules! structs {
    ($($trait:ident),*) => {$(
        impl ser::$trait for Compound<'_> {
            type Ok = ();
            type Error = postcard::Error;

            #[inline(always)]
            fn serialize_field<T>(&mut self, name: &'static str, value: &T) -> Result<()>
            where
                T: Serialize + ?Sized,
            {
                self.length += 1;
                self.write((self.length - 1) as u32, name, value)
            }

            /// Nothing in the bytes would show the gap, so a reader would take the next field for it.
            fn skip_field(&mut self, name: &'static str) -> Result<()> {
                self.recorder.skipped_field = Some(name);
                Err(postcard::Error::WontImplement)
            }

            #[inline]
            fn end(self) -> Result<()> {
                self.record_length()
            }
        }
    )*};
}

structs!(SerializeStruct, SerializeStructVariant);
