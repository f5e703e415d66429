//! Spark's DiskBlockManager: which directory a block belongs in, and so which shard owns it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub dirs: usize,
    pub sub_dirs: usize,
    pub shards: usize,
}

/// A sub-directory of one local directory. Each belongs to one shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot {
    pub dir: usize,
    pub sub_dir: usize,
}

impl Placement {
    pub fn slots(self) -> usize {
        self.dirs * self.sub_dirs
    }

    pub fn slot(self, name: &str) -> Slot {
        let number = self.slot_number(name);
        Slot { dir: number % self.dirs, sub_dir: number / self.dirs }
    }

    /// Slots are dealt in turn, directory by directory, so a shard gets whole directories whenever
    /// they divide evenly.
    pub fn shard(self, name: &str) -> usize {
        self.home(name).0
    }

    /// A name's shard and directory.
    #[inline]
    pub fn home(self, name: &str) -> (usize, usize) {
        let number = self.slot_number(name) as u32;
        ((number % self.shards as u32) as usize, (number % self.dirs as u32) as usize)
    }

    /// The pairs of a shard and a directory that has one of its slots.
    pub fn writers(self) -> usize {
        let pairs = (0..self.dirs * self.shards).map(|slot| (slot % self.dirs, slot % self.shards));
        pairs.collect::<BTreeSet<_>>().len()
    }

    pub fn has_one_dir_per_shard(self) -> bool {
        self.shards.is_multiple_of(self.dirs)
    }

    fn slot_number(self, name: &str) -> usize {
        let step = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
        let hash = match name.is_ascii() {
            true => name.bytes().map(u16::from).fold(0, step),
            false => name.encode_utf16().fold(0, step),
        };
        (hash.checked_abs().unwrap_or(0) as u32 % self.slots() as u32) as usize
    }
}

impl Slot {
    pub fn folder(self, root: &Path) -> PathBuf {
        root.join(format!("{:02x}", self.sub_dir))
    }

    pub fn is_folder_name(name: &str) -> bool {
        usize::from_str_radix(name, 16).is_ok_and(|sub_dir| name == format!("{sub_dir:02x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_minimum_hash_goes_to_the_first_slot() {
        let placement = Placement { dirs: 3, sub_dirs: 7, shards: 2 };
        assert_eq!(placement.slot("polygenelubricants"), Slot { dir: 0, sub_dir: 0 });
        assert_eq!(placement.slot("a"), Slot { dir: 97 % 3, sub_dir: 97 / 3 % 7 });
    }
}
