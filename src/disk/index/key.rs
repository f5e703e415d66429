//! A block's id in 16 bytes, for an index that may hold many millions.

use std::borrow::Cow;
use std::fmt::Write;
use std::hash::{Hash, Hasher};

use crate::BlockId;
use crate::disk::format::Namespace;

const INLINE_LEN: usize = 15;
/// Spark's names, as the text before each number and after the last.
///
/// A tag below `INLINE_LEN` is the length of a name that follows. The next tags stand for these
/// patterns, whose numbers follow as varints.
const PATTERNS: [(&[&str], &str); 7] = [
    (&["rdd_", "_"], ""),
    (&["shuffle_", "_", "_"], ""),
    (&["shuffle_", "_", "_"], ".data"),
    (&["shuffle_", "_", "_"], ".index"),
    (&["broadcast_", "_piece"], ""),
    (&["taskresult_"], ""),
    (&["input-", "-"], ""),
];

/// An id in its namespace.
#[derive(Clone, Copy)]
pub(crate) struct Name<'a> {
    pub(in crate::disk) namespace: Namespace,
    pub(in crate::disk) id: &'a str,
}

impl<'a> Name<'a> {
    /// A piece of the engine's own state, which no user's id can name.
    pub fn internal(id: &'a BlockId) -> Self {
        Self { namespace: Namespace::Internal, id: id.as_str() }
    }
}

impl<'a> From<&'a BlockId> for Name<'a> {
    fn from(id: &'a BlockId) -> Self {
        Self { namespace: Namespace::User, id: id.as_str() }
    }
}

/// A name has exactly one key, so keys compare and hash as their names do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::disk) enum Key {
    /// A tag, then its fields, then zeros. Only user blocks are inline.
    Inline([u8; INLINE_LEN]),
    Boxed(Box<(Namespace, smol_str::SmolStr)>),
}

impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Inline(bytes) => {
                let word = |at: usize| u64::from_le_bytes(std::array::from_fn(|it| bytes[at + it]));
                state.write_u64(word(0));
                state.write_u64(word(INLINE_LEN - 8));
            }
            Self::Boxed(long) => long.hash(state),
        }
    }
}

impl Key {
    pub fn new(namespace: Namespace, name: &str) -> Self {
        let inline = (namespace == Namespace::User).then(|| inline(name)).flatten();
        inline.map_or_else(|| Self::Boxed(Box::new((namespace, name.into()))), Self::Inline)
    }

    /// The name, if this is the engine's own state.
    pub fn internal_name(&self) -> Option<&str> {
        match self {
            Self::Boxed(long) if long.0 == Namespace::Internal => Some(&long.1),
            _ => None,
        }
    }

    /// The name, if this is a user's block.
    pub fn user_name(&self) -> Option<Cow<'_, str>> {
        let (tag, mut fields) = match self {
            Self::Boxed(long) => {
                return (long.0 == Namespace::User).then(|| long.1.as_str().into());
            }
            Self::Inline([tag, fields @ ..]) => (*tag, &fields[..]),
        };
        let Some(pattern) = usize::from(tag).checked_sub(INLINE_LEN) else {
            return str::from_utf8(&fields[..tag.into()]).ok().map(Cow::from);
        };
        let (leads, suffix) = PATTERNS[pattern];
        let mut name = String::new();
        for lead in leads {
            write!(name, "{lead}{}", take_varint(&mut fields)).ok()?;
        }
        Some(Cow::from(name + suffix))
    }
}

fn inline(name: &str) -> Option<[u8; INLINE_LEN]> {
    if name.len() < INLINE_LEN {
        let mut key = [0; INLINE_LEN];
        key[0] = name.len() as u8;
        key[1..][..name.len()].copy_from_slice(name.as_bytes());
        return Some(key);
    }
    let (pattern, fields) =
        PATTERNS.iter().enumerate().find_map(|(pattern, (leads, suffix))| {
            Some((pattern, pack(strip_front(name.as_bytes(), leads[0])?, &leads[1..], suffix)?))
        })?;
    (fields << 8 | (INLINE_LEN + pattern) as u128).to_le_bytes().first_chunk().copied()
}

/// The varints of numbers that have these separators and suffix, if they fit beside a tag. Opening a
/// store does this for each block, where `BlockKind`'s parser would take a fifth of the time.
fn pack(mut text: &[u8], separators: &[&str], suffix: &str) -> Option<u128> {
    let (mut packed, mut len) = (0, 0);
    for follower in separators.iter().chain([&suffix]) {
        let mut number = take_decimal(&mut text)?;
        text = strip_front(text, follower)?;
        loop {
            if len == INLINE_LEN - 1 {
                return None;
            }
            let more = if number >= 0x80 { 0x80 } else { 0 };
            packed |= u128::from(number as u8 | more) << (8 * len);
            (number, len) = (number >> 7, len + 1);
            if more == 0 {
                break;
            }
        }
    }
    text.is_empty().then_some(packed)
}

/// For a few bytes, this is faster than the call to `memcmp` in `strip_prefix`.
fn strip_front<'a>(text: &'a [u8], front: &str) -> Option<&'a [u8]> {
    let (head, rest) = text.split_at_checked(front.len())?;
    head.iter().zip(front.bytes()).all(|(&ours, theirs)| ours == theirs).then_some(rest)
}

/// Only a number that prints the same again: it has no sign and no leading zero.
fn take_decimal(text: &mut &[u8]) -> Option<u64> {
    let digits = text.split_off(..text.iter().take_while(|byte| byte.is_ascii_digit()).count())?;
    let is_printed = matches!(digits, [_] | [b'1'..=b'9', ..]) && digits.len() <= 19;
    is_printed.then(|| digits.iter().fold(0, |number, digit| 10 * number + u64::from(digit - b'0')))
}

fn take_varint(input: &mut &[u8]) -> u64 {
    let len = input.iter().position(|byte| byte & 0x80 == 0).map_or(0, |last| last + 1);
    let digits = input.split_off(..len).unwrap_or_default();
    digits.iter().rev().fold(0, |number, digit| number << 7 | u64::from(digit & 0x7f))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_back_and_spark_names_stay_inline() {
        for (name, is_inline) in [
            ("a", true),
            ("a\0", true),
            ("fourteen bytes", true),
            ("fifteen  bytes.", false),
            ("rdd_2147483647_2147483647", true),
            ("rdd_02147483647_1", false),
            ("shuffle_12_123456789012_0", true),
            ("shuffle_12_128_16384.data", true),
            ("shuffle_12_127_0.index", true),
            ("shuffle_2147483647_9223372036854775807_1", false),
            ("broadcast_7_piece12", true),
            ("broadcast_7_piece012", false),
            ("taskresult_9223372036854775807", true),
            ("input-3-1798215280000", true),
            ("input-3-99999999999999999999", false),
            ("shuffle_12_128_16384.datum", false),
            ("shuffle_123456__1", false),
        ] {
            let key = Key::new(Namespace::User, name);
            assert_eq!(key.user_name().as_deref(), Some(name));
            assert_eq!(matches!(key, Key::Inline(_)), is_inline, "{name}");
            assert_ne!(key, Key::new(Namespace::Internal, name));
        }
        assert_eq!(Key::new(Namespace::Internal, "a").user_name(), None);
    }
}
