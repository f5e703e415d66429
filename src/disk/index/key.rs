//! Block ids packed into few bytes, for an index that may hold many millions.
//!
//! A key is a tag, the fields that the tag implies, and then any text that precedes them in the name. A name
//! has exactly one key, so keys compare as their names do.

use std::fmt::Write;

use smallvec::SmallVec;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::BlockId;
use crate::disk::format::{Namespace, Record};
use crate::limits::MAX_ID_BYTES;

const TEXT: u8 = 0;
const INTERNAL: u8 = 1;
/// The name ends in hex digits. Their number of pairs follows, and then the pairs.
const HEX: u8 = 2;
/// The name ends in a UUID, whose 16 bytes follow.
const UUID: u8 = 4;
/// Added to either of those two if the digits are in upper case.
const UPPER: u8 = 1;
/// This tag and those after it stand for [`PATTERNS`], whose numbers follow as varints.
const FIRST_PATTERN: u8 = 6;
/// A shorter name is not worth the time that packing takes.
const LEAST_PACKED_LEN: usize = 15;
const LEAST_HEX_PAIRS: usize = 8;

/// Spark's names, as the text before each number and after the last.
const PATTERNS: [(&[&str], &str); 7] = [
    (&["rdd_", "_"], ""),
    (&["shuffle_", "_", "_"], ""),
    (&["shuffle_", "_", "_"], ".data"),
    (&["shuffle_", "_", "_"], ".index"),
    (&["broadcast_", "_piece"], ""),
    (&["taskresult_"], ""),
    (&["input-", "-"], ""),
];

/// It has room for the longest key, so making one allocates nothing.
type Buffer = SmallVec<[u8; MAX_ID_BYTES + 8]>;

/// An id in its namespace.
#[derive(Clone, Copy)]
pub(crate) struct Name<'a> {
    pub(in crate::disk) namespace: Namespace,
    pub(in crate::disk) id: &'a str,
}

impl<'a> Name<'a> {
    pub(in crate::disk) fn user(id: &'a str) -> Self {
        Self { namespace: Namespace::User, id }
    }

    /// A piece of the engine's own state, which no user's id can name.
    pub fn internal(id: &'a BlockId) -> Self {
        Self { namespace: Namespace::Internal, id: id.as_str() }
    }

    pub(in crate::disk) fn with_key<R>(self, look: impl FnOnce(&[u8]) -> R) -> R {
        let (mut key, name) = (Buffer::new(), self.id.as_bytes());
        let is_user = self.namespace == Namespace::User;
        let packed = (is_user && name.len() >= LEAST_PACKED_LEN).then(|| pack(name, &mut key));
        let text = packed.flatten().unwrap_or_else(|| {
            key.push(if is_user { TEXT } else { INTERNAL });
            name
        });
        key.extend_from_slice(text);
        look(&key)
    }
}

impl<'a> From<&'a BlockId> for Name<'a> {
    fn from(id: &'a BlockId) -> Self {
        Self::user(id.as_str())
    }
}

impl<'a> From<&'a str> for Name<'a> {
    fn from(id: &'a str) -> Self {
        Self::user(id)
    }
}

impl<'a> From<&Record<'a>> for Name<'a> {
    fn from(record: &Record<'a>) -> Self {
        Self { namespace: record.namespace, id: record.id }
    }
}

/// The name that `key` stands for, if it starts with `prefix`. It is printed into `name`.
pub(in crate::disk) fn unpack<'a>(
    key: &[u8],
    prefix: &str,
    name: &'a mut String,
) -> Option<Name<'a>> {
    let (&tag, mut fields) = key.split_first()?;
    // A scan gives up on most names before it has printed them whole.
    let may_match = |start: &[u8]| start.iter().zip(prefix.bytes()).all(|(&ours, it)| ours == it);
    name.clear();
    if let Some(pattern) = tag.checked_sub(FIRST_PATTERN) {
        let (leads, suffix) = PATTERNS[usize::from(pattern)];
        for lead in leads {
            name.push_str(lead);
            may_match(name.as_bytes()).then_some(())?;
            write!(name, "{}", take_varint(&mut fields)).ok()?;
        }
        name.push_str(suffix);
    } else {
        let len = match tag & !UPPER {
            HEX => usize::from(*fields.split_off_first()?),
            UUID => size_of::<Uuid>(),
            _ => 0,
        };
        let (pairs, text) = fields.split_at(len);
        name.push_str(str::from_utf8(Some(text).filter(|text| may_match(text))?).ok()?);
        let digits = if tag & UPPER == 0 { b"0123456789abcdef" } else { b"0123456789ABCDEF" };
        for (place, pair) in pairs.iter().enumerate() {
            name.extend((tag >= UUID && matches!(place, 4 | 6 | 8 | 10)).then_some('-'));
            name.extend([pair >> 4, pair & 15].map(|it| char::from(digits[usize::from(it)])));
        }
    }
    let namespace = if tag == INTERNAL { Namespace::Internal } else { Namespace::User };
    name.starts_with(prefix).then_some(Name { namespace, id: name })
}

/// Starts `key` with a tag and fields, if any suit the name, and gives the text that they leave out.
fn pack<'a>(name: &'a [u8], key: &mut Buffer) -> Option<&'a [u8]> {
    for (tag, (leads, suffix)) in (FIRST_PATTERN..).zip(PATTERNS) {
        if let Some(numbers) = strip_front(name, leads[0]) {
            key.push(tag);
            if pack_numbers(numbers, &leads[1..], suffix, key).is_some() {
                return Some(&[]);
            }
            key.clear();
        }
    }
    if let Some((text, printed)) = name.split_last_chunk::<{ Hyphenated::LENGTH }>()
        && let (Some(case), Ok(uuid)) = (case_of(printed), Uuid::try_parse_ascii(printed))
    {
        key.push(UUID + case);
        key.extend_from_slice(uuid.as_bytes());
        return Some(text);
    }
    let digits = name.iter().rev().take_while(|byte| byte.is_ascii_hexdigit()).count();
    let pairs = Some((digits / 2).min(u8::MAX.into())).filter(|&pairs| pairs >= LEAST_HEX_PAIRS)?;
    let (text, printed) = name.split_at(name.len() - 2 * pairs);
    key.extend_from_slice(&[HEX + case_of(printed)?, pairs as u8]);
    let value = |digit: u8| (digit & 15) + 9 * (digit >> 6);
    key.extend(printed.chunks_exact(2).map(|pair| value(pair[0]) << 4 | value(pair[1])));
    Some(text)
}

/// 0 or [`UPPER`], or `None` if the letters are of both cases.
fn case_of(digits: &[u8]) -> Option<u8> {
    let has = |case: fn(&u8) -> bool| digits.iter().fold(false, |any, digit| any | case(digit));
    match (has(u8::is_ascii_lowercase), has(u8::is_ascii_uppercase)) {
        (true, true) => None,
        (_, is_upper) => Some(is_upper.into()),
    }
}

/// Adds the varints of numbers that have these separators and suffix. Opening a store does this for
/// each block, where `BlockKind`'s parser would take a fifth of the time.
fn pack_numbers(
    mut text: &[u8],
    separators: &[&str],
    suffix: &str,
    key: &mut Buffer,
) -> Option<()> {
    for follower in separators.iter().chain([&suffix]) {
        let mut number = take_decimal(&mut text)?;
        text = strip_front(text, follower)?;
        while number >= 0x80 {
            key.push(number as u8 | 0x80);
            number >>= 7;
        }
        key.push(number as u8);
    }
    text.is_empty().then_some(())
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
    fn names_come_back_and_the_usual_ones_are_packed() {
        let digest = "0123456789abcdef".repeat(4);
        for (name, key_len) in [
            ("a", 2),
            ("a\0", 3),
            ("fifteen  bytes.", 16),
            ("rdd_2147483647_2147483647", 11),
            ("rdd_02147483647_1", 18),
            ("shuffle_12_128_16384.data", 7),
            ("shuffle_12_127_0.index", 4),
            ("shuffle_12_128_16384.datum", 27),
            ("shuffle_123456__1", 18),
            ("broadcast_7_piece12", 3),
            ("broadcast_7_piece012", 21),
            ("taskresult_9223372036854775807", 10),
            ("input-3-1798215280000", 8),
            ("input-3-99999999999999999999", 20),
            (&digest, 34),
            (&digest.to_uppercase(), 34),
            (&digest.replacen('a', "A", 1), 65),
            (&format!("sha256:{digest}"), 41),
            (&format!("éa{digest}"), 37),
            (&digest.repeat(16), 771),
            ("67e55044-10b1-426f-9247-bb680e5fe0c8", 17),
            ("temp_local_67E55044-10B1-426F-9247-BB680E5FE0C8", 28),
            ("67e55044-10b1-426f-9247-BB680E5FE0C8", 37),
        ] {
            Name::user(name).with_key(|key| {
                let unpacked =
                    |prefix| unpack(key, prefix, &mut String::new()).map(|it| it.id.to_owned());
                assert_eq!((unpacked(name).as_deref(), key.len()), (Some(name), key_len));
                assert_eq!([unpacked("?"), unpacked(&format!("{name}0"))], [None, None]);
                Name { namespace: Namespace::Internal, id: name }
                    .with_key(|it| assert_ne!(it, key));
            });
        }
    }
}
