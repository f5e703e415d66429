//! Disk space: the quota, and the reserve that lets a full store still remove and compact.
//!
//! Each directory keeps a preallocated file of somewhat more than its largest segment. A put gets
//! space only while that file is whole. What frees space may cut it down, and take its place.

use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytes::Bytes;
use tokio::sync::RwLock;

use super::DiskSettings;
use super::format::names::RESERVE;
use super::segment::SegmentFile;
use super::site::Site;
use crate::arena::PAGE;
use crate::io::{File, Io, OpenMode, Root};
use crate::{Error, ErrorKind, Result};

/// The least that is drawn from the reserve at once. A smaller segment would be mostly headers.
const LEAST_DRAW_BYTES: u64 = 64 << 10;

/// What a folder may need for one more name: on ext4, an index and two blocks of entries.
const FIRST_CUT_BYTES: u64 = 4 * PAGE as u64;

/// The reserves hold at most this fraction of a quota for the filesystems' own needs.
const METADATA_FRACTION: u64 = 32;
const MAX_EXTENT_BYTES: u64 = 1 << 20;
/// Tombstones for tiny blocks all over the store take this much per segment before any segment holds
/// enough garbage to compact.
const TOMBSTONE_BYTES_PER_SEGMENT: u64 = 2 * PAGE as u64;

/// How far a new segment may go to get its space.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Right {
    /// Free space, for a segment of the usual size.
    Usual,
    /// Free space, for a segment of any size.
    Scraps,
    /// The part of the reserve that compaction does not need.
    Removal,
    /// All of the reserve, for a segment of this size: that of the victim, whose space repays it.
    Relief(u64),
}

pub(super) struct Space {
    quota: Option<u64>,
    /// A cache's reserves provide for segments of this size, even if a larger quota has left larger.
    cache_segment_size: Option<u64>,
    used: Arc<AtomicU64>,
    reserves: Vec<Reserve>,
    /// There is a quota, and since the open it has not been seen to cover the files and whole
    /// reserves. A store that comes down from above it reaches it with its reserves spent.
    may_be_overdrawn: AtomicBool,
}

/// The part of the quota that one file takes. It is given back when dropped.
pub(super) struct Allotment {
    used: Arc<AtomicU64>,
    bytes: AtomicU64,
}

struct Reserve {
    path: PathBuf,
    /// The process may make no larger file.
    max_len: u64,
    /// The filesystem may free an extent only when none of it is left, as btrfs does.
    needs_small_extents: bool,
    /// What it holds for the filesystem's own needs.
    for_metadata: u64,
    held: Allotment,
    segments: AtomicU64,
    largest_segment: AtomicU64,
    /// Written while the file changes, so that no put takes the space that it gives up.
    turn: RwLock<()>,
}

impl Allotment {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Records what the file takes, whatever the quota says.
    pub fn set(&self, bytes: u64) {
        self.used.fetch_add(bytes.wrapping_sub(self.bytes.swap(bytes, Relaxed)), Relaxed);
    }

    /// Leaves its bytes charged for good, because the file outlives it.
    pub fn abandon(&self) {
        self.bytes.store(0, Relaxed);
    }

    /// Moves its bytes to a new allotment.
    pub fn take(&self) -> Self {
        Self { used: self.used.clone(), bytes: self.bytes.swap(0, Relaxed).into() }
    }
}

impl Drop for Allotment {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl Reserve {
    /// Room to compact any one segment, if there is one of `segment_len` too.
    fn for_compaction(&self, segment_len: u64) -> u64 {
        let largest = self.largest_segment.load(Relaxed).max(segment_len);
        (largest + largest / 16).next_multiple_of(PAGE as u64)
    }

    /// That, and room for removals.
    fn wanted(&self, segment_len: u64) -> u64 {
        let for_tombstones = self.segments.load(Relaxed) * TOMBSTONE_BYTES_PER_SEGMENT;
        match self.for_compaction(segment_len) {
            0 => 0,
            for_compaction => self
                .max_len
                .min(for_compaction + 2 * LEAST_DRAW_BYTES + for_tombstones + self.for_metadata),
        }
    }

    /// How much of it `right` may take.
    fn available(&self, right: Right) -> u64 {
        match right {
            Right::Usual | Right::Scraps => 0,
            Right::Removal => self.held.bytes().saturating_sub(self.for_compaction(0)),
            Right::Relief(_) => self.held.bytes(),
        }
    }

    fn deficit(&self) -> u64 {
        self.wanted(0).saturating_sub(self.held.bytes())
    }

    async fn open(&self, io: &Io) -> Result<File> {
        io.open(&self.path, OpenMode { create: true, direct: false }).await
    }

    async fn cut(&self, io: &Io, len: u64) -> Result<()> {
        io.set_len(&self.open(io).await?, len).await.map(|()| self.held.set(len))
    }

    /// Takes real space for `range`, which ends the file.
    async fn occupy(&self, io: &Io, file: &File, range: Range<u64>) -> Result<()> {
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

/// Zeros would take no space on a filesystem that compresses.
async fn write_noise(io: &Io, file: &File, range: Range<u64>) -> Result<()> {
    let hasher = ahash::RandomState::with_seeds(1, 2, 3, 4);
    let words = 0..(range.end - range.start).min(MAX_EXTENT_BYTES).div_ceil(8);
    let noise = Bytes::from_iter(words.flat_map(|word| hasher.hash_one(word).to_le_bytes()));
    io.fill(file, range, noise).await?;
    io.sync(file).await
}

impl Space {
    pub fn new(settings: DiskSettings, roots: &[Root]) -> Self {
        let (quota, segment_size) = (settings.quota, settings.segment_size);
        let cache_segment_size =
            settings.is_cache.then(|| segment_size.next_multiple_of(PAGE as u64));
        let ((used, reserves), may_be_overdrawn) = (Default::default(), quota.is_some().into());
        let mut space = Self { quota, cache_segment_size, used, reserves, may_be_overdrawn };
        for root in roots {
            let (path, held) = (root.path.join(RESERVE), space.allotment());
            space.reserves.push(Reserve {
                path,
                max_len: settings.max_file_size / PAGE as u64 * PAGE as u64,
                needs_small_extents: !root.overwrites_in_place,
                for_metadata: root
                    .metadata_bytes
                    .min(quota.unwrap_or(u64::MAX) / METADATA_FRACTION / roots.len() as u64)
                    / PAGE as u64
                    * PAGE as u64,
                held,
                segments: 0.into(),
                largest_segment: 0.into(),
                turn: RwLock::new(()),
            });
        }
        space
    }

    /// Counts the reserve that an earlier open left.
    pub async fn find_reserve(&self, io: &Io, dir: usize, is_read_only: bool) -> Result<()> {
        let reserve = &self.reserves[dir];
        let file = match io.open(&reserve.path, OpenMode { create: false, direct: false }).await {
            Err(error) if error.is_os(std::io::ErrorKind::NotFound) => return Ok(()),
            opened => opened?,
        };
        reserve.held.set(io.len(&file).await?);
        if is_read_only {
            return Ok(());
        }
        if let Some(wanted) = self.cache_segment_size.map(|len| reserve.wanted(len))
            && reserve.held.bytes() > 2 * wanted
        {
            reserve.cut(io, wanted).await?;
        }
        // Copying a store can turn the reserve into a hole.
        if !file.is_sparse() {
            return Ok(());
        }
        let len = reserve.held.bytes();
        reserve.cut(io, 0).await?;
        // A put will try again.
        match reserve.occupy(io, &file, 0..len).await {
            Ok(()) => reserve.held.set(len),
            Err(_) => reserve.cut(io, 0).await?,
        }
        Ok(())
    }

    /// Repeats `attempt` while the filesystem is full, each time with more of the reserve given up to it.
    pub async fn with_reserve<T>(
        &self,
        io: &Io,
        dir: usize,
        right: Right,
        attempt: impl AsyncFn() -> Result<T>,
    ) -> Result<T> {
        let reserve = &self.reserves[dir];
        let (mut step, mut turn) = (FIRST_CUT_BYTES, None);
        loop {
            let full = match attempt().await {
                Err(error) if error.kind() == ErrorKind::DiskFull => error,
                outcome => return outcome,
            };
            if turn.is_none() {
                turn = Some(reserve.turn.write().await);
            }
            match reserve.available(right).min(step) {
                0 => return Err(full),
                cut => reserve.cut(io, reserve.held.bytes() - cut).await?,
            }
            step *= 2;
        }
    }

    pub fn allotment(&self) -> Allotment {
        Allotment { used: self.used.clone(), bytes: 0.into() }
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn reserve_bytes(&self, dir: usize) -> u64 {
        self.reserves[dir].held.bytes()
    }

    /// The largest segment that the reserve of `dir` can stand in for.
    pub fn largest_segment(&self, dir: usize) -> u64 {
        self.reserves[dir].largest_segment.load(Relaxed)
    }

    pub fn is_reserve_short(&self, dir: usize) -> bool {
        self.reserves[dir].deficit() > 0
    }

    /// Whether removals have taken most of their part of some reserve.
    pub fn are_removals_at_risk(&self) -> bool {
        self.reserves
            .iter()
            .any(|it| it.deficit() > 0 && it.held.bytes() < it.for_compaction(0) + LEAST_DRAW_BYTES)
    }

    pub fn count_segments(&self, dir: usize, change: i64) {
        self.reserves[dir].segments.fetch_add(change as u64, Relaxed);
    }

    pub fn note_segment(&self, dir: usize, len: u64) {
        let len = len.min(self.cache_segment_size.unwrap_or(len));
        self.reserves[dir].largest_segment.fetch_max(len, Relaxed);
    }

    /// Grows `allotment` to `len`, if the quota then still has what every reserve lacks.
    pub fn charge(&self, allotment: &Allotment, len: u64) -> Result<()> {
        self.charge_sparing(allotment, len, self.reserves.iter().map(Reserve::deficit).sum())
    }

    fn charge_sparing(&self, allotment: &Allotment, len: u64, spared: u64) -> Result<()> {
        let (more, quota) = (len.saturating_sub(allotment.bytes()), self.quota.unwrap_or(u64::MAX));
        let grown = |used| Some(used + more).filter(|grown| more == 0 || grown + spared <= quota);
        if self.used.fetch_update(Relaxed, Relaxed, grown).is_err() {
            let message = format!("the store's disk quota of {quota} bytes is used up");
            return Err(Error::new(ErrorKind::DiskFull, message));
        }
        allotment.bytes.fetch_add(more, Relaxed);
        Ok(())
    }
}

impl Site {
    /// Makes `file` at least `len` long with free space, once the reserve is whole.
    pub async fn allocate(
        &self,
        dir: usize,
        file: &File,
        allotment: &Allotment,
        len: u64,
    ) -> Result<()> {
        self.fill_reserve(dir, 0).await?;
        let _turn = self.store.space.reserves[dir].turn.read().await;
        let before = allotment.bytes();
        self.store.space.charge(allotment, len)?;
        self.extend(file, allotment, before).await
    }

    /// Creates a segment's empty file.
    pub async fn create_segment(&self, segment: &SegmentFile, right: Right) -> Result<File> {
        let mode = OpenMode { create: true, ..self.store.mode(segment.dir) };
        let create = async || self.io.open(&segment.path, mode).await;
        self.store.space.with_reserve(&self.io, segment.dir, right, create).await
    }

    /// Preallocates a new segment of up to the last of `lens`, and says whether the reserve paid.
    pub async fn allocate_segment(
        &self,
        segment: &SegmentFile,
        file: &File,
        lens: RangeInclusive<u64>,
        right: Right,
    ) -> Result<bool> {
        let ((least, usual), dir, allotment) = (lens.into_inner(), segment.dir, &segment.allotment);
        let mut len = usual.next_multiple_of(PAGE as u64).max(least);
        loop {
            let mut outcome = self.allocate(dir, file, allotment, len).await;
            if outcome.is_ok() {
                outcome = self.fill_reserve(dir, len).await;
            }
            let full = match outcome {
                Err(error) if error.kind() == ErrorKind::DiskFull => error,
                Err(error) => return Err(error),
                Ok(()) => {
                    self.store.space.may_be_overdrawn.store(false, Relaxed);
                    return Ok(false);
                }
            };
            if allotment.bytes() > 0 {
                self.io.set_len(file, 0).await?;
                allotment.set(0);
            }
            if self.draw_on_reserve(segment, file, least, right).await? {
                return Ok(true);
            }
            // A store that was opened above its quota has no other way back under it, and a full
            // cache with a new directory no other way to a reserve there.
            if let Right::Relief(victim_len) = right
                && len == least
                && (self.settings.is_cache
                    || (victim_len == 0 && self.store.space.may_be_overdrawn.load(Relaxed)))
            {
                let len =
                    victim_len.min(self.settings.segment_size).max(least).max(LEAST_DRAW_BYTES);
                allotment.set(len.next_multiple_of(PAGE as u64));
                return self.extend(file, allotment, 0).await.map(|()| true);
            }
            if right == Right::Usual || len == least {
                return Err(full);
            }
            len = (len / 4).next_multiple_of(PAGE as u64).max(least);
        }
    }

    /// Makes the reserve whole, and large enough for a new segment of `segment_len`.
    pub async fn fill_reserve(&self, dir: usize, segment_len: u64) -> Result<()> {
        let space = &self.store.space;
        self.grow_reserve(dir, space.reserves[dir].wanted(segment_len)).await?;
        space.note_segment(dir, segment_len);
        Ok(())
    }

    /// Gives the reserve as much of what it lacks as is free.
    pub async fn top_up_reserve(&self, dir: usize) -> Result<()> {
        let reserve = &self.store.space.reserves[dir];
        let mut step = u64::MAX;
        loop {
            step = step.min(reserve.deficit()) / PAGE as u64 * PAGE as u64;
            if step == 0 {
                return Ok(());
            }
            match self.grow_reserve(dir, reserve.held.bytes() + step).await {
                Err(error) if error.kind() == ErrorKind::DiskFull => step /= 2,
                outcome => outcome?,
            }
        }
    }

    async fn grow_reserve(&self, dir: usize, len: u64) -> Result<()> {
        let (space, reserve) = (&self.store.space, &self.store.space.reserves[dir]);
        if reserve.held.bytes() >= len {
            return Ok(());
        }
        let _turn = reserve.turn.write().await;
        let (file, before) = (reserve.open(&self.io).await?, reserve.held.bytes());
        space.charge_sparing(&reserve.held, len, 0)?;
        let outcome = reserve.occupy(&self.io, &file, before..reserve.held.bytes()).await;
        if outcome.is_err() {
            reserve.held.set(before);
            self.io.set_len(&file, before).await?;
        }
        outcome
    }

    async fn draw_on_reserve(
        &self,
        segment: &SegmentFile,
        file: &File,
        least: u64,
        right: Right,
    ) -> Result<bool> {
        let (dir, allotment) = (segment.dir, &segment.allotment);
        let reserve = &self.store.space.reserves[dir];
        let most = match right {
            Right::Usual | Right::Scraps => return Ok(false),
            Right::Removal => LEAST_DRAW_BYTES,
            Right::Relief(victim_len) => victim_len.max(LEAST_DRAW_BYTES),
        };
        self.top_up_reserve(dir).await?;
        let _turn = reserve.turn.write().await;
        let held = reserve.held.bytes();
        let mut len = most.max(least).min(reserve.available(right)) / PAGE as u64 * PAGE as u64;
        if len < least {
            return Ok(false);
        }
        self.io.set_len(&reserve.open(&self.io).await?, held - len).await?;
        // In one step, so that the quota is neither overdrawn nor free for another to take.
        reserve.held.bytes.fetch_sub(len, Relaxed);
        allotment.bytes.fetch_add(len, Relaxed);
        // The filesystem may keep some of what was given up, or need free space to allocate at all.
        let mut step = FIRST_CUT_BYTES;
        while let Err(error) = self.io.allocate(file, len).await {
            self.io.set_len(file, 0).await?;
            let cut = reserve.available(right).min(step);
            if error.kind() != ErrorKind::DiskFull || (len == least && cut == 0) {
                return Err(error);
            } else if cut > 0 {
                reserve.cut(&self.io, reserve.held.bytes() - cut).await?;
                step *= 2;
            } else {
                len = ((len - len / 32 - 1) / PAGE as u64 * PAGE as u64).max(least);
                allotment.set(len);
            }
        }
        Ok(true)
    }

    /// Brings `file` to the length that has been allotted, or else both back to `before`.
    async fn extend(&self, file: &File, allotment: &Allotment, before: u64) -> Result<()> {
        let outcome = self.io.allocate(file, allotment.bytes()).await;
        if outcome.is_err() {
            allotment.set(before);
            // A failed attempt may have kept what it got.
            self.io.set_len(file, before).await?;
        }
        outcome
    }
}
