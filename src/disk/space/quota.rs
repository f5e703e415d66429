//! The quota and the reserves of a whole store.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::allotment::Allotment;
use super::reserve::{FIRST_CUT_BYTES, LEAST_DRAW_BYTES, Priority, Reserve};
use crate::arena::PAGE;
use crate::disk::settings::DiskSettings;
use crate::io::{Io, OpenMode, Root};
use crate::{Error, ErrorKind, Result};

/// Segments start this small, so that a small store takes little space.
pub(in crate::disk) const FIRST_SEGMENT_BYTES: u64 = 1 << 20;
/// Space that open segments have not used yet is of no help to compaction. So as a store fills up, a
/// new segment takes only this fraction of its writer's share of the free space...
const FREE_FRACTION: u64 = 8;
/// ...or this fraction of its share of all space, if that is more.
const CAPACITY_FRACTION: u64 = 256;
/// Compaction works ahead of need for at most this fraction of all space.
const HEADROOM_FRACTION: u64 = 16;

pub(in crate::disk) struct Space {
    /// The pairs of a shard and a directory that it writes to.
    writers: u64,
    quota: AtomicU64,
    /// A cache sizes its reserves for segments of this size, even if an earlier, larger quota left
    /// larger ones.
    cache_segment_size: Option<AtomicU64>,
    used: Arc<AtomicU64>,
    pub(super) reserves: Vec<Reserve>,
    /// The files and full reserves may exceed the quota, because no allocation has succeeded within
    /// it since the open. Removals may then overdraw it, since a store that shrinks to its quota
    /// arrives with empty reserves.
    pub(super) may_be_overdrawn: AtomicBool,
}

impl Space {
    pub fn new(settings: DiskSettings, roots: &[Root]) -> Self {
        let (quota, segment_size) = (settings.quota, settings.segment_size);
        let cache_segment_size =
            settings.is_cache.then(|| segment_size.next_multiple_of(PAGE as u64).into());
        let ((used, reserves), may_be_overdrawn) = (Default::default(), quota.is_some().into());
        let (writers, quota) =
            (settings.placement.writers() as u64, quota.unwrap_or(u64::MAX).into());
        let mut space =
            Self { writers, quota, cache_segment_size, used, reserves, may_be_overdrawn };
        for root in roots {
            space.reserves.push(Reserve::new(root, space.allotment(), settings));
        }
        space
    }

    /// `u64::MAX` if there is none.
    pub fn quota(&self) -> u64 {
        self.quota.load(Relaxed)
    }

    pub fn cache_segment_size(&self) -> Option<u64> {
        self.cache_segment_size.as_ref().map(|size| size.load(Relaxed))
    }

    /// Only a cache's quota changes.
    pub fn set_quota(&self, quota: u64, segment_size: u64) {
        let segment_size = segment_size.next_multiple_of(PAGE as u64);
        self.cache_segment_size.iter().for_each(|size| size.store(segment_size, Relaxed));
        self.reserves
            .iter()
            .for_each(|it| it.resize(quota / self.reserves.len() as u64, segment_size));
        self.quota.store(quota, Relaxed);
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
        if let Some(wanted) = self.cache_segment_size().map(|len| reserve.wanted(len))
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
        // If there is no space for it now, the next put tries again.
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
        priority: Priority,
        attempt: impl AsyncFn() -> Result<T>,
    ) -> Result<T> {
        let reserve = &self.reserves[dir];
        let (mut step, mut lock) = (FIRST_CUT_BYTES, None);
        loop {
            let full = match attempt().await {
                Err(error) if error.kind() == ErrorKind::DiskFull => error,
                outcome => return outcome,
            };
            if lock.is_none() {
                lock = Some(reserve.lock.write().await);
            }
            match reserve.available(priority).min(step) {
                0 => return Err(full),
                cut => reserve.cut(io, reserve.held.bytes() - cut).await?,
            }
            step *= 2;
        }
    }

    pub fn allotment(&self) -> Allotment {
        Allotment::empty(self.used.clone())
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn reserve_bytes(&self, dir: usize) -> u64 {
        self.reserves[dir].held.bytes()
    }

    /// The largest segment that the reserve of `dir` can stand in for.
    pub fn largest_segment(&self, dir: usize) -> u64 {
        self.reserves[dir].largest_segment()
    }

    pub fn is_reserve_short(&self, dir: usize) -> bool {
        self.reserves[dir].deficit() > 0
    }

    /// Whether removals have taken most of their part of some reserve.
    pub fn are_removals_at_risk(&self) -> bool {
        let is_low = |it: &Reserve| it.held.bytes() < it.for_compaction(0) + LEAST_DRAW_BYTES;
        self.reserves.iter().any(|it| it.deficit() > 0 && is_low(it))
    }

    pub fn count_segments(&self, dir: usize, change: i64) {
        self.reserves[dir].segments.fetch_add(change as u64, Relaxed);
    }

    pub fn note_segment(&self, shard: usize, dir: usize, len: u64) {
        let len = len.min(self.cache_segment_size().unwrap_or(len));
        self.reserves[dir].largest_segments[shard].fetch_max(len, Relaxed);
    }

    pub fn note_freed(&self, dir: usize, bytes: u64) {
        let more = |free: u64| Some(free.saturating_add(bytes));
        let _ = self.reserves[dir].free_on_disk.fetch_update(Relaxed, Relaxed, more);
    }

    /// The most that a new segment should take. A cache is always full, and evicts whole segments.
    pub fn segment_limit(&self) -> u64 {
        let free = self.free();
        let len = (free / FREE_FRACTION).max(free.saturating_add(self.used()) / CAPACITY_FRACTION);
        self.cache_segment_size().unwrap_or((len / self.writers).max(FIRST_SEGMENT_BYTES))
    }

    /// How much of the headroom is gone, from 0 to 1. With all of it, every log can start a segment
    /// without waiting for compaction. A cache keeps its own headroom, by evicting.
    pub fn shortage(&self) -> f64 {
        let largest = self.reserves.iter().map(Reserve::largest_segment).max().unwrap_or(0);
        let free = self.free();
        let headroom = (2 * (self.writers + 1) * largest)
            .min(free.saturating_add(self.used()) / HEADROOM_FRACTION);
        match self.cache_segment_size() {
            None if free < headroom => 1.0 - free as f64 / headroom as f64,
            _ => 0.0,
        }
    }

    /// What puts could still take. The directories fill evenly, so the fullest counts for all.
    fn free(&self) -> u64 {
        let on_disk = self.reserves.iter().map(|it| it.free_on_disk.load(Relaxed)).min();
        let on_disk = on_disk.unwrap_or(0).saturating_mul(self.reserves.len() as u64);
        let in_quota = self.quota().saturating_sub(self.used());
        in_quota.min(on_disk).saturating_sub(self.reserves.iter().map(Reserve::deficit).sum())
    }

    /// Grows `allotment` to `len`, if that leaves enough of the quota to refill every reserve.
    pub fn charge(&self, allotment: &Allotment, len: u64) -> Result<()> {
        self.charge_sparing(allotment, len, self.reserves.iter().map(Reserve::deficit).sum())
    }

    pub(super) fn charge_sparing(
        &self,
        allotment: &Allotment,
        len: u64,
        spared: u64,
    ) -> Result<()> {
        let (more, quota) = (len.saturating_sub(allotment.bytes()), self.quota());
        let grown = |used| Some(used + more).filter(|grown| more == 0 || grown + spared <= quota);
        if self.used.fetch_update(Relaxed, Relaxed, grown).is_err() {
            let message = format!("the store's disk quota of {quota} bytes is used up");
            return Err(Error::new(ErrorKind::DiskFull, message));
        }
        allotment.add_charged(more);
        Ok(())
    }
}
