//! How much of a cache a shard could evict, and which of its blocks are too new for that.

use std::cell::Cell;

use super::location::Location;
use crate::disk::context::Context;
use crate::disk::format::{Layout, Namespace, Record, Serial, footprint, is_protected};

/// The newest one or two such fractions of a shard's bytes count as young, because they have had no
/// chance to be read.
const YOUNG_FRACTION: u64 = 8;

/// One shard's count of evictable bytes, and the boundary between its young and old versions.
pub(in crate::disk) struct Ages {
    evictable_bytes: Cell<u64>,
    /// Versions from the first of these on are young. The second becomes that boundary after one
    /// more fraction has been put.
    young_from: Cell<[Serial; 2]>,
    put_since: Cell<u64>,
}

impl Ages {
    pub fn new(epoch: u32) -> Self {
        Self {
            evictable_bytes: 0.into(),
            young_from: [Serial { epoch, counter: 0 }; 2].into(),
            put_since: 0.into(),
        }
    }

    pub fn evictable_bytes(&self) -> u64 {
        self.evictable_bytes.get()
    }

    /// Whether `version` was put too recently to have had a chance to be read.
    pub fn is_young(&self, version: Serial) -> bool {
        version >= self.young_from.get()[0]
    }

    /// Updates the counts after `record` has replaced `old`, if there was one.
    pub fn note_change(&self, ctx: &Context, record: &Record<'_>, old: Option<Location>) {
        let Some(cache) =
            ctx.pressure.cache.as_ref().filter(|_| record.namespace == Namespace::User)
        else {
            return;
        };
        let new = record.put.filter(|_| record.is_evictable());
        let old = old.filter(|old| !is_protected(record.id, old.extension()));
        let gained = new.map_or(0, |put| weight(record.id, put.layout()));
        let lost = old.map_or(0, |old| weight(record.id, old.layout()));
        self.evictable_bytes.update(|bytes| bytes + gained - lost);
        cache.set_holding(ctx.shard, self.evictable_bytes.get());

        let [_, next] = self.young_from.get();
        if record.version >= next && old.is_none_or(|old| old.version != record.version) {
            self.put_since.update(|bytes| bytes + gained);
            if self.put_since.get() > self.evictable_bytes.get() / YOUNG_FRACTION {
                self.young_from.set([next, record.version]);
                self.put_since.set(0);
            }
        }
    }
}

/// The space that a block takes, in its segment and its own file.
pub(in crate::disk) fn weight(id: &str, layout: Layout) -> u64 {
    footprint(id, layout, false, false, false) + if layout.packed { 0 } else { layout.size }
}
