//! The positions of a source that has many parts, such as files or partitions.

use std::collections::BTreeMap;

use bytes::Bytes;
use smol_str::SmolStr;

use super::MAX_PUSH_BYTES;
use crate::{Error, Result};

const MAX_KEY_BYTES: usize = 512;
const MAX_VALUE_BYTES: usize = 16 << 10;

/// Says which position is meant. It is also a part of the position's name in the store.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PositionKey {
    pub stream: SmolStr,
    pub key: String,
}

/// New values of positions. `None` removes one.
pub(super) type PositionChanges = BTreeMap<PositionKey, Option<Bytes>>;

/// A receiver's changes, if they are within the limits.
pub(super) fn checked_changes(
    stream: &SmolStr,
    changes: impl IntoIterator<Item = (String, Option<Bytes>)>,
) -> Result<PositionChanges> {
    let mut total = 0;
    let check = |(key, value): (String, Option<Bytes>)| {
        let len = value.as_ref().map_or(0, Bytes::len);
        total += key.len() + len;
        let (what, len, limit) = match () {
            () if key.len() > MAX_KEY_BYTES => ("a position's key", key.len(), MAX_KEY_BYTES),
            () if len > MAX_VALUE_BYTES => ("a position", len, MAX_VALUE_BYTES),
            () if total > MAX_PUSH_BYTES => ("one push's positions", total, MAX_PUSH_BYTES),
            () => return Ok((PositionKey { stream: stream.clone(), key }, value)),
        };
        Err(Error::invalid_input(format!("{len} bytes in {what}; the limit is {limit}")))
    };
    changes.into_iter().map(check).collect()
}
