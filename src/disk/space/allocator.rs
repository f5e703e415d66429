//! Preallocating files from free space, or from the reserve.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::allotment::Allotment;
use super::quota::{FIRST_SEGMENT_BYTES, Space};
use super::reserve::{FIRST_CUT_BYTES, LEAST_DRAW_BYTES, Priority, whole_pages};
use crate::arena::PAGE;
use crate::disk::settings::DiskSettings;
use crate::io::{File, Io};
use crate::{ErrorKind, Result};

/// One shard's access to the store's [`Space`].
pub(in crate::disk) struct Allocator {
    pub shard: usize,
    pub io: Io,
    pub space: Arc<Space>,
    pub settings: DiskSettings,
}

impl Allocator {
    /// Makes `file` at least `len` long with free space, once the reserve is whole.
    pub async fn allocate(
        &self,
        dir: usize,
        file: &File,
        allotment: &Allotment,
        len: u64,
    ) -> Result<()> {
        self.fill_reserve(dir, 0).await?;
        let _guard = self.space.reserves[dir].lock.read().await;
        let before = allotment.bytes();
        self.space.charge(allotment, len)?;
        let outcome = self.extend(file, allotment, before).await;
        self.space.reserves[dir].free_on_disk.store(file.free_space().unwrap_or(u64::MAX), Relaxed);
        outcome
    }

    /// Preallocates a new segment of up to the last of `lens`, and says whether the reserve paid.
    pub async fn allocate_segment(
        &self,
        dir: usize,
        allotment: &Allotment,
        file: &File,
        lens: RangeInclusive<u64>,
        priority: Priority,
    ) -> Result<bool> {
        let (least, usual) = lens.into_inner();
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
                    self.space.may_be_overdrawn.store(false, Relaxed);
                    return Ok(false);
                }
            };
            if allotment.bytes() > 0 {
                self.io.set_len(file, 0).await?;
                allotment.set(0);
            }
            if self.draw_on_reserve(dir, allotment, file, least, priority).await? {
                return Ok(true);
            }
            // Two cases may overdraw the quota: a store that opened above it has no other way to
            // get below, and a full cache has no other way to make room for a new directory's
            // reserve.
            if let Priority::Compaction(victim_len) = priority
                && len == least
                && (self.settings.is_cache
                    || (victim_len == 0 && self.space.may_be_overdrawn.load(Relaxed)))
            {
                let len = victim_len.min(self.settings.segment_size).max(least);
                allotment.set(len.max(LEAST_DRAW_BYTES).next_multiple_of(PAGE as u64));
                return self.extend(file, allotment, 0).await.map(|()| true);
            }
            if priority == Priority::Normal || len == least {
                return Err(full);
            }
            len = (len / 4).next_multiple_of(PAGE as u64).max(least);
        }
    }

    /// Makes the reserve whole, and large enough for a new segment of `segment_len`.
    pub async fn fill_reserve(&self, dir: usize, segment_len: u64) -> Result<()> {
        let space = &self.space;
        self.grow_reserve(dir, space.reserves[dir].wanted(segment_len)).await?;
        space.note_segment(self.shard, dir, segment_len);
        Ok(())
    }

    /// Notes that this shard's largest segment in `dir` now has `largest` bytes, and cuts the
    /// reserve if that leaves it much larger than it need be.
    pub async fn shrink_reserve(&self, dir: usize, largest: u64) -> Result<()> {
        let reserve = &self.space.reserves[dir];
        reserve.largest_segments[self.shard].store(largest.min(reserve.largest_segment()), Relaxed);
        let first = FIRST_SEGMENT_BYTES.min(self.space.segment_limit());
        let wanted = || reserve.wanted(first);
        let is_oversized = || reserve.held.bytes() > wanted() + wanted() / 2;
        if !is_oversized() {
            return Ok(());
        }
        let _guard = reserve.lock.write().await;
        if is_oversized() { reserve.cut(&self.io, wanted()).await } else { Ok(()) }
    }

    /// Gives the reserve as much of what it lacks as is free.
    pub async fn top_up_reserve(&self, dir: usize) -> Result<()> {
        let reserve = &self.space.reserves[dir];
        let mut step = u64::MAX;
        loop {
            step = whole_pages(step.min(reserve.deficit()));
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
        let (space, reserve) = (&self.space, &self.space.reserves[dir]);
        if reserve.held.bytes() >= len {
            return Ok(());
        }
        let _guard = reserve.lock.write().await;
        let (file, before) = (reserve.open(&self.io).await?, reserve.held.bytes());
        space.charge_sparing(&reserve.held, len, 0)?;
        let outcome = reserve.occupy(&self.io, &file, before..reserve.held.bytes()).await;
        self.undo_on_error(outcome, &file, &reserve.held, before).await
    }

    async fn draw_on_reserve(
        &self,
        dir: usize,
        allotment: &Allotment,
        file: &File,
        least: u64,
        priority: Priority,
    ) -> Result<bool> {
        let reserve = &self.space.reserves[dir];
        let most = match priority {
            Priority::Normal | Priority::AnySize => return Ok(false),
            Priority::Removal => LEAST_DRAW_BYTES,
            Priority::Compaction(victim_len) => victim_len.max(LEAST_DRAW_BYTES),
        };
        self.top_up_reserve(dir).await?;
        let _guard = reserve.lock.write().await;
        let held = reserve.held.bytes();
        let mut len = whole_pages(most.max(least).min(reserve.available(priority)));
        if len < least {
            return Ok(false);
        }
        self.io.set_len(&reserve.open(&self.io).await?, held - len).await?;
        reserve.held.transfer(allotment, len);
        // The filesystem may keep some of what was given up, or need free space to allocate at all.
        let mut step = FIRST_CUT_BYTES;
        while let Err(error) = self.io.allocate(file, len).await {
            self.io.set_len(file, 0).await?;
            let cut = reserve.available(priority).min(step);
            if error.kind() != ErrorKind::DiskFull || (len == least && cut == 0) {
                return Err(error);
            } else if cut > 0 {
                reserve.cut(&self.io, reserve.held.bytes() - cut).await?;
                step *= 2;
            } else {
                len = whole_pages(len - len / 32 - 1).max(least);
                allotment.set(len);
            }
        }
        Ok(true)
    }

    /// Extends `file` to its allotment. On failure, both go back to `before`.
    async fn extend(&self, file: &File, allotment: &Allotment, before: u64) -> Result<()> {
        let outcome = self.io.allocate(file, allotment.bytes()).await;
        self.undo_on_error(outcome, file, allotment, before).await
    }

    async fn undo_on_error(
        &self,
        grown: Result<()>,
        file: &File,
        allotment: &Allotment,
        before: u64,
    ) -> Result<()> {
        if grown.is_err() {
            allotment.set(before);
            // A failed attempt may have kept what it got.
            self.io.set_len(file, before).await?;
        }
        grown
    }
}
