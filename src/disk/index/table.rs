//! One shard's map from id to record, at 48 bytes a block plus a 4-byte table slot.

use hashbrown::HashTable;
use slab::Slab;

use super::key::Key;
use crate::StorageLevel;
use crate::disk::format::{Extension, Layout, Put, Serial, footprint};

/// Growing one table of millions would stall the shard, so there are many that grow in turn.
const TABLES: usize = 64;
const SIZE_BITS: u32 = 41;
const METADATA_BITS: u32 = 16;
const PACKED: u64 = 1 << (SIZE_BITS + METADATA_BITS);
const CACHEABLE: u64 = PACKED << 1;
const EXPIRES: u64 = PACKED << 2;
const USED: u64 = PACKED << 3;
const EXTENDED: u64 = PACKED << 4;
const PROTECTED: u64 = PACKED << 5;
const SHAPED: u64 = PACKED << 6;

/// Where a block's record is, and enough of its header to read the body in one go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disk) struct Location {
    counter: u64,
    /// The size, the metadata's length and the flags.
    bits: u64,
    epoch: u32,
    pub segment: u32,
    pub offset: u32,
    pub checksum: u32,
}

impl Location {
    pub fn new(version: Serial, segment: u32, put: &Put) -> Self {
        let flag = |flag: u64, set: bool| if set { flag } else { 0 };
        let extension = |it: Extension| {
            EXTENDED | flag(PROTECTED, it.is_protected) | flag(SHAPED, it.has_shape)
        };
        let bits = put.size
            | u64::from(put.metadata_len) << SIZE_BITS
            | flag(PACKED, put.file.is_none())
            | flag(CACHEABLE, put.level.uses_memory())
            | flag(EXPIRES, put.expires_at.is_some())
            | put.extension.map_or(0, extension);
        let Serial { epoch, counter } = version;
        Self { counter, bits, epoch, segment, offset: put.offset, checksum: put.checksum }
    }

    pub fn version(&self) -> Serial {
        Serial { epoch: self.epoch, counter: self.counter }
    }

    pub fn layout(&self) -> Layout {
        Layout {
            size: self.bits % (1 << SIZE_BITS),
            metadata_len: (self.bits >> SIZE_BITS) as usize % (1 << METADATA_BITS),
            packed: self.bits & PACKED != 0,
        }
    }

    pub fn footprint(&self, id: &str) -> u64 {
        footprint(id, self.layout(), self.expires(), self.bits & EXTENDED != 0)
    }

    pub fn extension(&self) -> Option<Extension> {
        (self.bits & EXTENDED != 0).then_some(Extension {
            is_protected: self.bits & PROTECTED != 0,
            has_shape: self.bits & SHAPED != 0,
        })
    }

    pub fn expires(&self) -> bool {
        self.bits & EXPIRES != 0
    }

    /// Sets whether the block has been read since eviction last looked, and returns the old value.
    pub fn set_used(&mut self, used: bool) -> bool {
        let was_used = self.is_used();
        self.bits = self.bits & !USED | if used { USED } else { 0 };
        was_used
    }

    pub fn is_used(&self) -> bool {
        self.bits & USED != 0
    }

    pub fn level(&self) -> StorageLevel {
        if self.bits & CACHEABLE == 0 {
            StorageLevel::DiskOnly
        } else {
            StorageLevel::MemoryAndDisk
        }
    }
}

/// A map from [`Key`] whose table holds only positions in a dense slab. A key keeps its position.
pub(in crate::disk) struct Table<V = Location> {
    hasher: ahash::RandomState,
    tables: Box<[HashTable<u32>]>,
    entries: Slab<(Key, V)>,
}

impl<V> Table<V> {
    pub fn new(hasher: ahash::RandomState) -> Self {
        Self {
            hasher,
            tables: (0..TABLES).map(|_| HashTable::new()).collect(),
            entries: Slab::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether a new key would not fit the table's 32-bit positions.
    pub fn is_full(&self) -> bool {
        // The margin is for puts that have passed this test and are not in the table yet.
        self.len() > (u32::MAX - (1 << 20)) as usize
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &Key, &V)> {
        self.entries.iter().map(|(position, (key, value))| (position as u32, key, value))
    }

    pub fn at(&self, position: u32) -> &(Key, V) {
        &self.entries[position as usize]
    }

    pub fn get(&self, key: &Key) -> Option<&V> {
        Some(&self.at(self.position(key)?).1)
    }

    pub fn get_mut(&mut self, key: &Key) -> Option<(u32, &mut V)> {
        let position = self.position(key)?;
        Some((position, &mut self.entries[position as usize].1))
    }

    /// Returns the key's position, and the value that it had.
    pub fn insert(&mut self, key: Key, value: V) -> (u32, Option<V>) {
        let (hash, table) = self.place(&key);
        let Self { hasher, tables, entries } = self;
        let key_at = |at: &u32| &entries[*at as usize].0;
        match tables[table].entry(hash, |at| *key_at(at) == key, |at| hasher.hash_one(key_at(at))) {
            hashbrown::hash_table::Entry::Occupied(found) => {
                let position = *found.get();
                (position, Some(std::mem::replace(&mut entries[position as usize].1, value)))
            }
            hashbrown::hash_table::Entry::Vacant(vacant) => {
                (*vacant.insert(entries.insert((key, value)) as u32).get(), None)
            }
        }
    }

    pub fn remove(&mut self, key: &Key) -> Option<(u32, V)> {
        let (hash, table) = self.place(key);
        let found =
            self.tables[table].find_entry(hash, |&at| self.entries[at as usize].0 == *key).ok()?;
        let position = found.remove().0;
        Some((position, self.entries.remove(position as usize).1))
    }

    pub fn set_at(&mut self, position: u32, change: impl FnOnce(&mut V)) {
        change(&mut self.entries[position as usize].1);
    }

    fn position(&self, key: &Key) -> Option<u32> {
        // Recovery asks its index of tombstones about every record, and there are often none.
        if self.entries.is_empty() {
            return None;
        }
        let (hash, table) = self.place(key);
        self.tables[table].find(hash, |&at| self.entries[at as usize].0 == *key).copied()
    }

    fn place(&self, key: &Key) -> (u64, usize) {
        let hash = self.hasher.hash_one(key);
        // hashbrown uses the lowest and the highest bits, so the middle ones choose the table.
        (hash, (hash >> 40) as usize % TABLES)
    }
}

// The option stands for the slab's own tag, which must fit in the key's spare values.
const _: () = assert!(size_of::<Option<(Key, Location)>>() == 48);
