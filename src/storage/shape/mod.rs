//! The shape of a block's values in serde's data model, which keeps them from being read as another
//! type.
//!
//! It is the union of what was written, recorded while serializing. Tracing a type instead would need
//! made-up values, which a validating type refuses.

mod check;
mod record;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::HashSet;

use bytes::Bytes;
use crc_fast::crc32_iscsi as crc32c;
use serde::{Deserialize, Serialize};

pub use self::check::Checker;
pub(super) use self::check::Mismatch;
pub use self::record::Recorder;
use crate::limits::MAX_SHAPE_BYTES;
use crate::{Error, ErrorKind};

type Result<T, E = postcard::Error> = std::result::Result<T, E>;

const VERSION: u8 = 1;

/// A tuple's elements from this index on share a part, so that a long array has a small shape.
const LAST_ELEMENT: u32 = 127;

/// The order is stored: each is a bit of [`Part::kinds`].
#[derive(Clone, Copy)]
enum Kind {
    Unit,
    Bool,
    U8,
    U16,
    U32,
    U64,
    U128,
    I8,
    I16,
    I32,
    I64,
    I128,
    F32,
    F64,
    Char,
    String,
    Bytes,
    Option,
    Sequence,
    Map,
    Tuple,
    Struct,
    Enum,
}

impl Kind {
    #[inline]
    fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// Names a set of kinds.
fn describe(kinds: u32) -> String {
    const NAMES: &str = "unit bool u8 u16 u32 u64 u128 i8 i16 i32 i64 i128 f32 f64 char string \
                         bytes option sequence map tuple struct enum";
    let names = NAMES.split(' ').enumerate().filter(|(bit, _)| kinds >> bit & 1 == 1);
    names.map(|(_, name)| name).collect::<Vec<_>>().join(" or ")
}

/// A graph, since types recur. It is stored in postcard's format, so its fields are fixed.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Shape {
    /// The most bytes that one value took.
    longest: usize,
    /// Whether each name has been replaced by its checksum, to fit.
    is_abridged: bool,
    /// The first has one part, which is the values themselves.
    nodes: Vec<Node>,
}

/// What is inside a compound value.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Node {
    /// The fewest and the most parts that a tuple or struct had.
    lengths: Option<(usize, usize)>,
    /// Sorted by index.
    parts: Vec<Part>,
}

/// A field, an element or a variant; an option's or a sequence's contents; or a map's keys (0) or
/// values (1).
#[derive(Clone, Serialize, Deserialize)]
struct Part {
    index: u32,
    name: Cow<'static, [u8]>,
    /// What was written here. There are several only if a `Serialize` chooses by value.
    kinds: u32,
    /// What was inside it, or 0 for a primitive.
    node: usize,
}

impl Node {
    /// The position of the first part whose index is at least `index`.
    #[inline]
    fn seek(&self, index: u32) -> usize {
        self.parts.partition_point(|part| part.index < index)
    }

    fn parts_at(&self, index: u32) -> impl Iterator<Item = &Part> {
        self.parts[self.seek(index)..].iter().take_while(move |part| part.index == index)
    }

    #[inline]
    fn admits_length(&self, length: usize) -> bool {
        self.lengths.is_some_and(|(fewest, most)| (fewest..=most).contains(&length))
    }
}

impl Shape {
    fn encode(&self) -> crate::Result<Bytes> {
        let encode = |shape: &Self| {
            postcard::to_stdvec(&(VERSION, shape))
                .ok()
                .filter(|bytes| bytes.len() <= MAX_SHAPE_BYTES)
        };
        let bytes = encode(self).or_else(|| {
            let mut abridged = Self { is_abridged: true, ..self.clone() };
            let parts = abridged.nodes.iter_mut().flat_map(|node| &mut node.parts);
            for part in parts.filter(|part| !part.name.is_empty()) {
                part.name = crc32c(&part.name).to_le_bytes().to_vec().into();
            }
            encode(&abridged)
        });
        let message = "its values have too many different fields and variants to record";
        bytes.map(Bytes::from).ok_or_else(|| Error::new(ErrorKind::Serialization, message))
    }

    /// Every reference in the result leads to a node, and the first node has a part.
    fn decode(bytes: &[u8]) -> crate::Result<Self> {
        if bytes.first().is_some_and(|&version| version > VERSION) {
            let message = "the shape of its values is in a newer format";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let is_sound = |Self { nodes, .. }: &Self| {
            nodes.first().is_some_and(|root| root.parts.len() == 1)
                && nodes.iter().flat_map(|node| &node.parts).all(|part| part.node < nodes.len())
        };
        match postcard::take_from_bytes(&bytes[..bytes.len().min(MAX_SHAPE_BYTES)]) {
            Ok(((VERSION, shape), [])) if is_sound(&shape) => Ok(shape),
            _ => Err(Error::new(ErrorKind::Corrupt, "the shape of its values is malformed")),
        }
    }

    #[inline]
    fn is_named(&self, part: &Part, name: &[u8]) -> bool {
        match self.is_abridged && !name.is_empty() {
            true => *part.name == crc32c(name).to_le_bytes(),
            false => *part.name == *name,
        }
    }

    fn name_of(&self, part: &Part) -> String {
        match self.is_abridged {
            true => "another name".to_owned(),
            false => format!("{:?}", String::from_utf8_lossy(&part.name)),
        }
    }

    /// Whether everything in `other`, which has its names, is in this too.
    fn includes(&self, other: &Self) -> bool {
        let (mut seen, mut pending) = (HashSet::new(), vec![(0, 0)]);
        while let Some(pair) = pending.pop() {
            let (ours, theirs) = (&self.nodes[pair.0], &other.nodes[pair.1]);
            if theirs.lengths.is_some_and(|(a, b)| !ours.admits_length(a) || !ours.admits_length(b))
            {
                return false;
            }
            for their in &theirs.parts {
                let our = ours.parts_at(their.index).find(|our| self.is_named(our, &their.name));
                let Some(our) = our.filter(|our| their.kinds & !our.kinds == 0) else {
                    return false;
                };
                if their.node != 0 && seen.insert((our.node, their.node)) {
                    pending.push((our.node, their.node));
                }
            }
        }
        true
    }
}
