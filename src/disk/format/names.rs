//! The names of a store's files.

use std::fmt;

use super::Serial;

pub(in crate::disk) const MANIFESTS: [&str; 2] = ["manifest.0", "manifest.1"];
pub(in crate::disk) const RESERVE: &str = "reserve";
pub(in crate::disk) const SEGMENTS: &str = "segments";
pub(in crate::disk) const INVENTORY: &str = "census";

/// A segment's name says which ids it can hold: those that `shard` owned under that layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::disk) struct SegmentName {
    pub serial: Serial,
    pub slots: usize,
    pub shard: usize,
    pub shards: usize,
}

impl SegmentName {
    pub fn parse(name: &str) -> Option<Self> {
        let (rest, owner) = name.strip_suffix(".seg")?.rsplit_once('-')?;
        let (serial, slots) = rest.rsplit_once('-')?;
        let (shard, shards) = owner.split_once("of")?;
        let parsed = Self {
            serial: parse_serial(serial)?,
            slots: slots.parse().ok()?,
            shard: shard.parse().ok()?,
            shards: shards.parse().ok()?,
        };
        (parsed.shard < parsed.shards && parsed.to_string() == name).then_some(parsed)
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}of{}.seg", self.serial, self.slots, self.shard, self.shards)
    }
}

/// What an entry in the inventory says of its segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) enum MarkerState {
    /// It exists, and has been given its space.
    Open,
    /// It ends with its index.
    Sealed,
    /// Some of its records are gone. This entry outlives the segment.
    Lost,
}

impl MarkerState {
    pub fn entry(self, segment: SegmentName) -> String {
        format!("{segment}.{}", self.suffix())
    }

    pub fn parse_entry(entry: &str) -> Option<(SegmentName, Self)> {
        let (segment, suffix) = entry.rsplit_once('.')?;
        let marker_state =
            [Self::Open, Self::Sealed, Self::Lost].into_iter().find(|it| it.suffix() == suffix)?;
        Some((SegmentName::parse(segment)?, marker_state))
    }

    fn suffix(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Sealed => "sealed",
            Self::Lost => "lost",
        }
    }
}

impl fmt::Display for Serial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}-{:016x}", self.epoch, self.counter)
    }
}

pub(in crate::disk) fn epoch_marker(epoch: u32) -> String {
    format!("epoch-{epoch:08x}")
}

pub(in crate::disk) fn parse_epoch_marker(name: &str) -> Option<u32> {
    u32::from_str_radix(name.strip_prefix("epoch-")?, 16)
        .ok()
        .filter(|&epoch| epoch_marker(epoch) == name)
}

pub(in crate::disk) fn journal(shard: usize) -> String {
    format!("journal.{shard}")
}

pub(in crate::disk) fn parse_journal(name: &str) -> Option<usize> {
    name.strip_prefix("journal.")?.parse().ok().filter(|&shard| journal(shard) == name)
}

pub(in crate::disk) fn history(shard: usize, shards: usize) -> String {
    format!("history.{shard}of{shards}")
}

pub(in crate::disk) fn parse_history(name: &str) -> Option<(usize, usize)> {
    let (shard, shards) = name.strip_prefix("history.")?.split_once("of")?;
    let (shard, shards) = (shard.parse().ok()?, shards.parse().ok()?);
    (history(shard, shards) == name).then_some((shard, shards))
}

pub(in crate::disk) fn blob_file(serial: Serial) -> String {
    format!("{serial}.blk")
}

pub(in crate::disk) fn parse_blob_file(name: &str) -> Option<Serial> {
    parse_serial(name.strip_suffix(".blk")?).filter(|&serial| blob_file(serial) == name)
}

/// Whether a block's id can be its file's name: one path component, and none of ours.
pub(crate) fn is_safe_file_name(id: &str) -> bool {
    const NAME_MAX: usize = 255;
    id.len() <= NAME_MAX
        && !id.contains(['/', '\0'])
        && id != "."
        && id != ".."
        && parse_blob_file(id).is_none()
}

fn parse_serial(text: &str) -> Option<Serial> {
    let (epoch, counter) = text.split_once('-')?;
    Some(Serial {
        epoch: u32::from_str_radix(epoch, 16).ok()?,
        counter: u64::from_str_radix(counter, 16).ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_spelling_parses() {
        let name = "00000003-00000000000000ff-64-1of2.seg";
        let serial = Serial { epoch: 3, counter: 255 };
        assert_eq!(
            SegmentName::parse(name),
            Some(SegmentName { serial, slots: 64, shard: 1, shards: 2 })
        );
        assert_eq!(SegmentName::parse("3-ff-64-1of2.seg"), None);
        assert_eq!(parse_blob_file("00000003-00000000000000ff.blk"), Some(serial));
        for unsafe_name in ["..", ".", "a/b", "a\0", &"x".repeat(256), &blob_file(serial)] {
            assert!(!is_safe_file_name(unsafe_name), "{unsafe_name:?}");
        }
    }
}
