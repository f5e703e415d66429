//! What a job writes.

use anyhow::{Context, Result, ensure};

use super::syntax::Surroundings;

const MAX_PATTERN_BYTES: usize = 4096;

/// By default each block has random bytes of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Buffers {
    pub are_zero: bool,
    /// It fills each block, or else the part that `compressible` gives.
    pub pattern: Vec<u8>,
    /// The percentage of each chunk that is not random.
    pub compressible: u64,
    /// Bytes. By default they are 512, and 0 stands for the block's size.
    pub chunk: Option<u64>,
    /// The percentage of the blocks that repeat another.
    pub duplicates: u64,
}

/// A run of `0xHEX`, `"TEXT"`, `'FILE'` and 32-bit numbers. `%o` asks for other bytes at each offset,
/// which the default gives, so it makes the pattern empty.
pub(super) fn pattern(mut text: &str, surroundings: &dyn Surroundings) -> Result<Vec<u8>> {
    let (mut pattern, mut has_offset) = (Vec::new(), false);
    while !text.is_empty() {
        let up_to = |from: usize, belongs: fn(&u8) -> bool| {
            text.split_at(from + text.bytes().skip(from).take_while(belongs).count())
        };
        let part;
        if let Some(rest) = text.strip_prefix("%o") {
            (has_offset, text) = (true, rest);
        } else if let Some(rest) = text.strip_prefix('"') {
            (part, text) = rest.split_once('"').context("a \" has no second one")?;
            pattern.extend(part.bytes());
        } else if let Some(rest) = text.strip_prefix('\'') {
            (part, text) = rest.split_once('\'').context("a ' has no second one")?;
            pattern.extend(surroundings.include("".as_ref(), part)?.1);
        } else if text.starts_with("0x") || text.starts_with("0X") {
            (part, text) = up_to(2, u8::is_ascii_hexdigit);
            for start in (2..part.len()).step_by(2) {
                pattern.push(u8::from_str_radix(&part[start..part.len().min(start + 2)], 16)?);
            }
        } else {
            (part, text) = up_to(usize::from(text.starts_with('-')), u8::is_ascii_digit);
            let number: i32 =
                part.parse().ok().context("it must be 0xHEX, \"TEXT\" or a number")?;
            let bytes = number.to_le_bytes();
            pattern.extend(&bytes[..=bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0)]);
        }
        ensure!(
            pattern.len() <= MAX_PATTERN_BYTES,
            "the pattern is over {MAX_PATTERN_BYTES} bytes long"
        );
    }
    ensure!(has_offset || !pattern.is_empty(), "the pattern is empty");
    Ok(if has_offset { Vec::new() } else { pattern })
}
