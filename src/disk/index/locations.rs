//! The map from id to location, which any thread may read.

use super::key::{self, Name};
use super::location::Location;
use super::table::{self, Item, Table};
use crate::disk::format::Serial;
use crate::policy::Queue;

/// The shards divide this many stripes between them, within the bounds below. Each stripe that
/// has grown takes two of the process's 65,000 mappings.
const STRIPES: usize = 1024;
const LEAST_STRIPES: usize = 16;
const MOST_STRIPES: usize = 256;
/// The mark of a block that has been read since eviction last looked.
const USED: u32 = 1;
/// The mark of a block in a cache's main queue.
const MAIN: u32 = 2;

/// What a cache's policy knows of a block. It survives a change of the block's location or version.
#[derive(Clone, Copy)]
pub(super) struct Marks<'a>(Item<'a>);

impl Marks<'_> {
    pub fn is_used(self) -> bool {
        self.0.marks() & USED != 0
    }

    pub fn set_used(self, is_used: bool) {
        self.0.set_mark(USED, is_used);
    }

    pub fn queue(self) -> Queue {
        if self.0.marks() & MAIN != 0 { Queue::Main } else { Queue::Probation }
    }

    pub fn move_to_main(self) {
        self.0.set_mark(MAIN, true);
    }
}

pub(in crate::disk) struct Locations {
    hasher: ahash::RandomState,
    table: Table,
}

impl Locations {
    /// A map for one of this many shards. `hasher` is the one that callers hash ids with.
    pub fn new(hasher: ahash::RandomState, shards: usize) -> Self {
        let stripes = (STRIPES / shards.next_power_of_two()).clamp(LEAST_STRIPES, MOST_STRIPES);
        Self { hasher, table: Table::new(stripes) }
    }

    /// The most bytes that it can hold. A stripe's offsets have 32 bits, and this leaves half for
    /// garbage and skew.
    pub fn capacity(&self) -> u64 {
        self.table.stripes() as u64 * u64::from(u32::MAX / 2)
    }

    pub fn clear(&self) {
        self.table.clear();
    }

    pub fn hash(&self, name: Name<'_>) -> u64 {
        self.hasher.hash_one(name.id)
    }

    pub fn get(&self, name: Name<'_>) -> Option<Location> {
        self.look(self.hash(name), name, false, |location| location)
    }

    /// Calls `look` with a block's location, which stays current meanwhile.
    #[inline]
    pub fn look<R>(
        &self,
        hash: u64,
        name: Name<'_>,
        is_use: bool,
        look: impl FnOnce(Location) -> R,
    ) -> Option<R> {
        self.find(hash, name, |item| {
            if is_use {
                Marks(item).set_used(true);
            }
            look(Location::decode(item.value))
        })
    }

    /// Calls `look` with the marks of a block, if it has this version.
    pub(super) fn marks<R>(
        &self,
        id: &str,
        version: Serial,
        look: impl FnOnce(Location, Marks<'_>) -> R,
    ) -> Option<R> {
        self.find(self.hash(id.into()), id.into(), |item| {
            let location = Location::decode(item.value);
            (location.version == version).then(|| look(location, Marks(item)))
        })?
    }

    pub(super) fn scan_marks(&self, mut visit: impl FnMut(Name<'_>, Location, Marks<'_>)) {
        let mut printed = String::new();
        for stripe in 0..self.stripes() {
            self.table.scan(stripe, |item| {
                if let Some(name) = key::unpack(item.key, "", &mut printed) {
                    visit(name, Location::decode(item.value), Marks(item));
                }
            });
        }
    }

    /// Sets or removes a block's location. It gives the old one with its queue, and the change in memory taken.
    pub fn set(
        &self,
        hash: u64,
        name: Name<'_>,
        new: Option<Location>,
    ) -> (Option<(Location, Queue)>, isize) {
        let old = |item: Item<'_>| {
            ((Location::decode(item.value), Marks(item).queue()), item.footprint())
        };
        let (old, added) = name.with_key(|key| match new {
            Some(new) => new.encoded(|value| {
                (self.table.insert(hash, key, value, old), table::footprint(key, value))
            }),
            None => (self.table.remove(hash, key, old), 0),
        });
        let (old, freed) = old.unzip();
        (old, added as isize - freed.unwrap_or(0) as isize)
    }

    /// Calls `look` with the block that has this hash and expiry.
    pub fn find_expiring<R>(
        &self,
        hash: u64,
        expiry: u64,
        look: impl FnOnce(Name<'_>, Location) -> R,
    ) -> Option<R> {
        let is_it = |item: Item<'_>| Location::decode(item.value).expires_at == Some(expiry);
        self.table.find(hash, is_it, |item| {
            Some(look(key::unpack(item.key, "", &mut String::new())?, Location::decode(item.value)))
        })?
    }

    pub fn stripes(&self) -> usize {
        self.table.stripes()
    }

    /// Visits the blocks in one stripe whose ids start with `prefix`, and whose locations are `wanted`.
    pub fn scan(
        &self,
        stripe: usize,
        prefix: &str,
        wanted: impl Fn(&Location) -> bool,
        mut visit: impl FnMut(Name<'_>, Location),
    ) {
        let mut printed = String::new();
        self.table.scan(stripe, |item| {
            let location = Location::decode(item.value);
            if wanted(&location)
                && let Some(name) = key::unpack(item.key, prefix, &mut printed)
            {
                visit(name, location);
            }
        });
    }

    #[inline]
    fn find<R>(&self, hash: u64, name: Name<'_>, look: impl FnOnce(Item<'_>) -> R) -> Option<R> {
        // Only a name whose hash matches is packed, so a miss seldom is.
        self.table.find(hash, |item| name.with_key(|key| key == item.key), look)
    }
}
