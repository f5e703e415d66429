//! The preallocated file that lets a full directory still remove and compact.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use tokio::sync::RwLock;

use super::allotment::Allotment;
use crate::Result;
use crate::arena::PAGE;
use crate::disk::format::names::RESERVE;
use crate::disk::settings::DiskSettings;
use crate::io::{File, Io, OpenMode, Root};

/// The least that a segment takes from the reserve. A smaller one would be mostly headers.
pub(super) const LEAST_DRAW_BYTES: u64 = 64 << 10;
/// The first cut of the reserve when the filesystem is full. On ext4, a new name can need an index
/// block and two blocks of entries.
pub(super) const FIRST_CUT_BYTES: u64 = 4 * PAGE as u64;
/// The reserves hold at most this fraction of a quota for the filesystems' own needs.
const METADATA_FRACTION: u64 = 32;
const MAX_EXTENT_BYTES: u64 = 1 << 20;
/// Tombstones for tiny blocks all over the store take this much per segment before any segment holds
/// enough garbage to compact.
const TOMBSTONE_BYTES_PER_SEGMENT: u64 = 2 * PAGE as u64;

/// Which space a new segment may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::disk) enum Priority {
    /// Free space, for a segment of the usual size.
    Normal,
    /// Free space, for a segment of any size.
    AnySize,
    /// The part of the reserve that compaction does not need.
    Removal,
    /// All of the reserve, for a segment of this size. Deleting the compacted segment then refills
    /// the reserve.
    Compaction(u64),
}

pub(super) struct Reserve {
    pub path: PathBuf,
    /// The process may make no larger file.
    max_len: u64,
    /// The filesystem may free an extent only when none of it is left, as btrfs does.
    needs_small_extents: bool,
    /// What the filesystem may need for itself, and how much of that the quota lets it hold.
    metadata_bytes: u64,
    for_metadata: AtomicU64,
    pub held: Allotment,
    pub segments: AtomicU64,
    /// The length of each shard's largest segment here.
    pub largest_segments: Vec<AtomicU64>,
    /// What the filesystem had free when a file last grew, and what segments have freed since.
    pub free_on_disk: AtomicU64,
    /// Locked for writing while the file changes, so that no put takes the space that it frees.
    pub lock: RwLock<()>,
}

impl Reserve {
    pub fn new(root: &Root, held: Allotment, settings: DiskSettings) -> Self {
        let share = settings.quota.unwrap_or(u64::MAX) / settings.placement.dirs as u64;
        Self {
            path: root.path.join(RESERVE),
            max_len: whole_pages(settings.max_file_size),
            needs_small_extents: !root.overwrites_in_place,
            metadata_bytes: root.metadata_bytes,
            for_metadata: for_metadata(root.metadata_bytes, share).into(),
            held,
            segments: 0.into(),
            largest_segments: (0..settings.placement.shards).map(|_| 0.into()).collect(),
            free_on_disk: u64::MAX.into(),
            lock: RwLock::new(()),
        }
    }

    /// Follows a cache's quota, of which this directory now has `share`.
    pub fn resize(&self, share: u64, segment_size: u64) {
        self.for_metadata.store(for_metadata(self.metadata_bytes, share), Relaxed);
        self.largest_segments
            .iter()
            .for_each(|largest| _ = largest.fetch_min(segment_size, Relaxed));
    }

    pub fn largest_segment(&self) -> u64 {
        self.largest_segments.iter().map(|len| len.load(Relaxed)).max().unwrap_or(0)
    }

    /// The bytes needed to compact the largest segment, counting a new one of `segment_len`.
    pub fn for_compaction(&self, segment_len: u64) -> u64 {
        let largest = self.largest_segment().max(segment_len);
        (largest + largest / 16).next_multiple_of(PAGE as u64)
    }

    /// The reserve's full size: enough for compaction, for tombstones and for the filesystem's
    /// metadata.
    pub fn wanted(&self, segment_len: u64) -> u64 {
        let for_tombstones = self.segments.load(Relaxed) * TOMBSTONE_BYTES_PER_SEGMENT;
        match self.for_compaction(segment_len) {
            0 => 0,
            for_compaction => self.max_len.min(
                for_compaction
                    + 2 * LEAST_DRAW_BYTES
                    + for_tombstones
                    + self.for_metadata.load(Relaxed),
            ),
        }
    }

    /// How much of it `priority` may take.
    pub fn available(&self, priority: Priority) -> u64 {
        match priority {
            Priority::Normal | Priority::AnySize => 0,
            Priority::Removal => self.held.bytes().saturating_sub(self.for_compaction(0)),
            Priority::Compaction(_) => self.held.bytes(),
        }
    }

    pub fn deficit(&self) -> u64 {
        self.wanted(0).saturating_sub(self.held.bytes())
    }

    pub async fn open(&self, io: &Io) -> Result<File> {
        io.open(&self.path, OpenMode { create: true, direct: false }).await
    }

    pub async fn cut(&self, io: &Io, len: u64) -> Result<()> {
        io.set_len(&self.open(io).await?, len).await.map(|()| self.held.set(len))
    }

    /// Takes real space for `range`, which ends the file.
    pub async fn occupy(&self, io: &Io, file: &File, range: Range<u64>) -> Result<()> {
        let mut len = range.start;
        while len < range.end {
            // The last extents are the smallest, since cuts begin there.
            let left = range.end - len;
            let half =
                (left / 2).next_multiple_of(PAGE as u64).clamp(LEAST_DRAW_BYTES, MAX_EXTENT_BYTES);
            let end = len + if self.needs_small_extents { half.min(left) } else { left };
            match io.preallocate(file, end).await {
                Err(error) if error.is_os(std::io::ErrorKind::Unsupported) => {
                    return write_noise(io, file, len..range.end).await;
                }
                outcome => outcome?,
            }
            len = end;
        }
        Ok(())
    }
}

fn for_metadata(wanted: u64, share_of_quota: u64) -> u64 {
    whole_pages(wanted.min(share_of_quota / METADATA_FRACTION))
}

pub(super) fn whole_pages(bytes: u64) -> u64 {
    bytes / PAGE as u64 * PAGE as u64
}

/// Zeros would take no space on a filesystem that compresses.
async fn write_noise(io: &Io, file: &File, range: Range<u64>) -> Result<()> {
    let hasher = ahash::RandomState::with_seeds(1, 2, 3, 4);
    let words = 0..(range.end - range.start).min(MAX_EXTENT_BYTES).div_ceil(8);
    let noise = Bytes::from_iter(words.flat_map(|word| hasher.hash_one(word).to_le_bytes()));
    io.fill(file, range, noise).await?;
    io.sync(file).await
}
