//! Sizes and byte ranges as people type and read them.

use std::ops::Range;
use std::str::FromStr;

use anyhow::{Result, ensure};
use bytesize::ByteSize;

/// See [`blockyard::parse_size`].
pub fn parse(text: &str) -> Result<u64, String> {
    blockyard::parse_size(text).map_err(|error| error.to_string())
}

/// A size in binary units, such as "1.5 MiB".
pub fn show(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// `START..END`, without the byte at `END`. Either side may be left out.
#[derive(Clone, Copy, Debug, Default)]
pub struct ByteRange {
    start: u64,
    end: Option<u64>,
}

impl ByteRange {
    /// The offsets that this range means in a block of `size` bytes.
    pub fn within(self, size: u64) -> Result<Range<u64>> {
        let furthest = self.end.unwrap_or(self.start);
        ensure!(
            furthest <= size,
            "the range reaches offset {furthest}, past the end of the block at {size}"
        );
        Ok(self.start..self.end.unwrap_or(size))
    }
}

impl FromStr for ByteRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (start, end) = text
            .split_once("..")
            .filter(|(_, end)| !end.starts_with(['.', '=']))
            .ok_or("a range is START..END, such as 0..100, 1MiB.. or ..512")?;
        let bound = |text: &str| (!text.trim().is_empty()).then(|| parse(text)).transpose();
        match (bound(start)?.unwrap_or(0), bound(end)?) {
            (start, Some(end)) if end < start => Err("the range ends before it starts".to_owned()),
            (start, end) => Ok(Self { start, end }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_may_be_open_but_not_backwards_or_past_the_end() {
        let within = |text: &str| text.parse::<ByteRange>().ok()?.within(2048).ok();
        assert_eq!(within("3..7"), Some(3..7));
        assert_eq!(within("1KiB.."), Some(1024..2048));
        assert_eq!(within("..5"), Some(0..5));
        assert_eq!(within(".."), Some(0..2048));
        assert_eq!(within("2048.."), Some(2048..2048));
        for text in ["7..3", "2049..", "..2049", "3-7", "0...5", "0..=5", "5"] {
            assert_eq!(within(text), None, "{text}");
        }
    }
}
