//! Block names, and the meaning that Spark gives to some of them.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;

use smol_str::SmolStr;

use crate::limits::MAX_ID_BYTES;
use crate::{Error, Result};

/// A valid block name: any non-empty string of at most [`MAX_ID_BYTES`]. Cheap to clone.
///
/// The engine's methods take this or a plain `&str`.
///
/// ```
/// use blockyard::{BlockId, BlockKind};
///
/// assert_eq!(BlockId::new("rdd_7_1")?.kind(), BlockKind::Rdd { rdd: 7, partition: 1 });
/// assert_eq!(BlockId::new("rdd_007_1")?.kind(), BlockKind::Plain);
/// # Ok::<(), blockyard::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(SmolStr);

/// What a name means to Spark. Only the spelling that Spark itself prints has a kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's pattern explains its fields")]
pub enum BlockKind<'a> {
    /// `rdd_<rdd>_<partition>`
    Rdd { rdd: u32, partition: u32 },
    /// `shuffle_<shuffle>_<map>_<reduce>`
    Shuffle { shuffle: u32, map: u64, reduce: u32 },
    /// `shuffle_<shuffle>_<map>_<reduce>.data`
    ShuffleData { shuffle: u32, map: u64, reduce: u32 },
    /// `shuffle_<shuffle>_<map>_<reduce>.index`
    ShuffleIndex { shuffle: u32, map: u64, reduce: u32 },
    /// `broadcast_<broadcast>`, where `field` is empty, or `broadcast_<broadcast>_<field>`
    Broadcast { broadcast: u64, field: &'a str },
    /// `taskresult_<task>`
    TaskResult { task: u64 },
    /// `input-<stream>-<number>`
    Stream { stream: u32, number: u64 },
    /// `temp_local_<uuid>`
    TempLocal { uuid: &'a str },
    /// `temp_shuffle_<uuid>`
    TempShuffle { uuid: &'a str },
    /// `test_<name>`
    Test { name: &'a str },
    /// Any other name.
    Plain,
}

impl BlockId {
    /// Checks that `name` is neither empty nor too long.
    pub fn new(name: impl AsRef<str>) -> Result<Self> {
        let name = name.as_ref();
        match name.len() {
            0 => Err(Error::invalid_input("a block id cannot be empty")),
            1..=MAX_ID_BYTES => Ok(Self(SmolStr::new(name))),
            len => Err(Error::invalid_input(format!(
                "the block id that starts with {:?} is {len} bytes long; the limit is {MAX_ID_BYTES}",
                name.chars().take(32).collect::<String>()
            ))),
        }
    }

    /// The name.
    #[inline]
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The kind and fields that Spark reads from this name.
    pub fn kind(&self) -> BlockKind<'_> {
        BlockKind::of(self.as_str())
    }

    /// A name built on one of Spark's patterns, whose numbers must fit Java's types.
    pub(crate) fn sparks(name: String) -> Result<Self> {
        match BlockKind::of(&name) {
            BlockKind::Plain => {
                Err(Error::invalid_input(format!("{name:?} is beyond Spark's range of ids")))
            }
            _ => Self::new(name),
        }
    }

    /// The RDD that this block is a partition of.
    pub(crate) fn rdd(&self) -> Option<u32> {
        self.kind().rdd()
    }
}

impl<'a> BlockKind<'a> {
    pub(crate) fn rdd(self) -> Option<u32> {
        if let Self::Rdd { rdd, .. } = self { Some(rdd) } else { None }
    }

    pub(crate) fn of(name: &'a str) -> Self {
        Self::parse(name).unwrap_or(Self::Plain)
    }

    fn parse(name: &'a str) -> Option<Self> {
        let (family, rest) = name.split_once(['_', '-'])?;
        match (family, name.as_bytes()[family.len()]) {
            ("rdd", b'_') => {
                let (rdd, partition) = rest.split_once('_')?;
                Some(Self::Rdd { rdd: java_int(rdd)?, partition: java_int(partition)? })
            }
            ("shuffle", b'_') => Self::parse_shuffle(rest),
            ("broadcast", b'_') => {
                let is_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
                let (number, field) = match rest.split_once('_') {
                    Some((_, field)) if field.is_empty() || !field.bytes().all(is_word) => None,
                    split => split.or(Some((rest, ""))),
                }?;
                Some(Self::Broadcast { broadcast: java_long(number)?, field })
            }
            ("taskresult", b'_') => Some(Self::TaskResult { task: java_long(rest)? }),
            ("input", b'-') => {
                let (stream, number) = rest.split_once('-')?;
                Some(Self::Stream { stream: java_int(stream)?, number: java_long(number)? })
            }
            ("temp", b'_') => match rest.split_once('_')? {
                ("local", uuid) if is_printed_uuid(uuid) => Some(Self::TempLocal { uuid }),
                ("shuffle", uuid) if is_printed_uuid(uuid) => Some(Self::TempShuffle { uuid }),
                _ => None,
            },
            // Spark's pattern is `test_(.*)`, and Java's dot matches no line terminator.
            ("test", b'_') if !rest.contains(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}']) => {
                Some(Self::Test { name: rest })
            }
            _ => None,
        }
    }

    fn parse_shuffle(fields: &str) -> Option<Self> {
        let (shuffle, rest) = fields.split_once('_')?;
        let (map, rest) = rest.split_once('_')?;
        let (reduce, suffix) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
        let (shuffle, map, reduce) = (java_int(shuffle)?, java_long(map)?, java_int(reduce)?);
        match suffix {
            "" => Some(Self::Shuffle { shuffle, map, reduce }),
            ".data" => Some(Self::ShuffleData { shuffle, map, reduce }),
            ".index" => Some(Self::ShuffleIndex { shuffle, map, reduce }),
            _ => None,
        }
    }
}

/// A non-negative `long` as Java prints it: no sign and no leading zero.
pub(crate) fn java_long(digits: &str) -> Option<u64> {
    match digits.as_bytes() {
        [b'0'] | [b'1'..=b'9', ..] => digits.parse::<i64>().ok()?.try_into().ok(),
        _ => None,
    }
}

fn java_int(digits: &str) -> Option<u32> {
    i32::try_from(java_long(digits)?).ok()?.try_into().ok()
}

fn is_printed_uuid(text: &str) -> bool {
    let mut printed = uuid::Uuid::encode_buffer();
    uuid::Uuid::try_parse(text).is_ok_and(|id| id.hyphenated().encode_lower(&mut printed) == text)
}

impl AsRef<str> for BlockId {
    #[inline]
    fn as_ref(&self) -> &str {
        self.as_str()
    }
}

impl Borrow<str> for BlockId {
    fn borrow(&self) -> &str {
        self.as_str()
    }
}

impl FromStr for BlockId {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::new(name)
    }
}

impl PartialEq<str> for BlockId {
    fn eq(&self, name: &str) -> bool {
        self.as_str() == name
    }
}

impl PartialEq<&str> for BlockId {
    fn eq(&self, name: &&str) -> bool {
        self.as_str() == *name
    }
}

impl fmt::Display for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}
