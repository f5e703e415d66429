//! Compaction: moving a segment's live records out, and deleting it.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Mutex, Notify};

use super::victims::{Candidates, Goal, MIN_GAIN_BYTES, OldestDead};
use crate::arena::PAGE;
use crate::disk::context::Context;
use crate::disk::format::Record;
use crate::disk::index::BlockIndex;
use crate::disk::log::Log;
use crate::disk::read::Reader;
use crate::disk::segment::{Phase, Segment, SegmentFile};
use crate::disk::space::Priority;
use crate::disk::write::Writer;
use crate::{Error, ErrorKind, Result};

/// Live records this close together are read in one go.
const WINDOW_BYTES: u64 = 1 << 20;

/// The parts of the disk store that reclaiming works on.
pub(super) type Parts = (Rc<Context>, Rc<BlockIndex>, Rc<Log>, Rc<Reader>, Rc<Writer>);

/// Compacts one shard's segments.
pub(in crate::disk) struct Compactor {
    ctx: Rc<Context>,
    index: Rc<BlockIndex>,
    log: Rc<Log>,
    reader: Rc<Reader>,
    writer: Rc<Writer>,
    pub lock: Mutex<()>,
    /// Some work has failed, for a cause that may pass.
    pub stalled: Notify,
    /// The number of segments that a merge last failed to lower. The next merge waits until there are
    /// more, so that merging cannot go on for ever.
    merged_in_vain: Cell<usize>,
}

impl Compactor {
    pub fn new((ctx, index, log, reader, writer): Parts) -> Self {
        let (lock, stalled, merged_in_vain) = Default::default();
        Self { ctx, index, log, reader, writer, lock, stalled, merged_in_vain }
    }

    /// Compacts towards `goal`. `true` if there was anything to do.
    pub(super) async fn compact(&self, goal: Goal) -> Result<bool> {
        let is_undeleted = |it: &Segment| {
            it.phase.get() == Phase::Undeleted && self.ctx.may_free(it.file.dir, it.file.serial)
        };
        for segment in self.ctx.all_segments().into_iter().filter(|it| is_undeleted(it)) {
            let _guard = self.lock.lock().await;
            if is_undeleted(&segment) {
                self.delete(&segment).await?;
            }
        }
        let outcome = self.compact_in_turn(goal).await;
        // Writers must not wait for a pass that has ended, however it did.
        self.writer.pacer.release();
        outcome
    }

    async fn compact_in_turn(&self, goal: Goal) -> Result<bool> {
        let (most, pacer) = (self.ctx.segments.borrow().len(), &self.writer.pacer);
        let (mut allowance, mut any) = (goal.allowance(&self.ctx), false);
        for _ in 0..2 * most {
            let _guard = self.lock.lock().await;
            let candidates = Candidates::of(&self.ctx);
            let Some(victim) = candidates.next(goal) else { break };
            let (kept, gain) = (candidates.kept(&victim), candidates.gain(&victim));
            if kept > allowance || self.ctx.stopping.get() {
                break;
            }
            allowance -= kept;
            pacer.begin_segment(candidates.garbage_need());
            drop(candidates);
            // Merging tiny segments on the reserve could go on for ever, since refilling the reserve
            // seals another.
            let may_use_reserve = gain >= MIN_GAIN_BYTES || victim.file.draining.load(SeqCst);
            let outcome = match may_use_reserve && goal != Goal::Tidy {
                true => self.compact_segment(&victim).await,
                false => match self.compact_with_priority(&victim, Priority::Normal).await {
                    Err(error) if error.kind() == ErrorKind::DiskFull => break,
                    outcome => outcome,
                },
            };
            self.skip_if_unreadable(&victim, outcome)?;
            pacer.end_segment(gain);
            self.shrink_reserve(victim.file.dir).await?;
            any = true;
        }
        Ok(any)
    }

    /// Merges the small segments of `dir`, if there are enough of them and the space is free.
    pub async fn merge_small_segments(&self, dir: usize, mut allowance: u64) -> Result<()> {
        let _guard = self.lock.lock().await;
        for victim in Candidates::of(&self.ctx).small_segments(dir) {
            let Some(rest) = allowance.checked_sub(victim.len.get()) else { break };
            allowance = rest;
            match self.compact_with_priority(&victim, Priority::Normal).await {
                Err(error) if error.kind() == ErrorKind::DiskFull => break,
                outcome => self.skip_if_unreadable(&victim, outcome)?,
            }
        }
        Ok(())
    }

    /// Lets the reserve of `dir` follow the largest segment down.
    pub async fn shrink_reserve(&self, dir: usize) -> Result<()> {
        // A segment that is being started is not in the table yet.
        if self.log.writers_in(dir).any(|it| it.is_busy())
            || self.ctx.dirs.check_in_place(dir).is_err()
        {
            return Ok(());
        }
        let largest = {
            let segments = self.ctx.segments.borrow();
            let files = segments.iter().map(|(_, it)| &it.file).filter(|file| file.dir == dir);
            files.map(|file| file.allotment.bytes()).max().unwrap_or(0)
        };
        self.ctx.allocator.shrink_reserve(dir, largest).await
    }

    /// Compaction on the reserve leaves segments no larger than its victims, and each has a fixed cost.
    /// This moves the smallest of one directory into one, on the reserve if need be.
    pub async fn merge_for_space(&self) -> Result<()> {
        let mut segments = self.ctx.all_segments();
        let count = segments.len();
        if count <= self.merged_in_vain.get() {
            return Ok(());
        }
        segments.retain(|segment| segment.file.owner.is_some() && self.ctx.may_compact(segment));
        segments.sort_by_key(|segment| segment.len.get());
        let group_in = |dir| {
            let most = self.ctx.dirs.space.largest_segment(dir).min(self.ctx.settings.segment_size);
            let (mut group, mut room) = (Vec::new(), MIN_GAIN_BYTES);
            for segment in segments.iter().filter(|segment| segment.file.dir == dir) {
                if room + segment.len.get() <= most {
                    room += segment.len.get();
                    group.push(segment);
                }
            }
            (group.len() > 1).then_some((group, room))
        };
        let Some((group, room)) = (0..self.log.changes.len()).find_map(group_in) else {
            return Ok(());
        };
        let merge = async {
            for victim in group {
                let work = async |priority| self.compact_with_priority(victim, priority).await;
                self.skip_if_unreadable(victim, self.with_space_for(victim, room, work).await)?;
            }
            Ok(())
        };
        let outcome = merge.await;
        self.ctx.forget_deleted_segments();
        if self.ctx.segments.borrow().len() >= count {
            self.merged_in_vain.set(count);
        }
        outcome
    }

    /// Compacts `victim`, or leaves it for later if it cannot be read. The caller holds the compactor's lock.
    pub async fn compact_or_skip(&self, victim: &Rc<Segment>) -> Result<()> {
        self.skip_if_unreadable(victim, self.compact_segment(victim).await)
    }

    async fn compact_segment(&self, segment: &Rc<Segment>) -> Result<()> {
        let work = async |priority| self.compact_with_priority(segment, priority).await;
        self.with_space_for(segment, segment.len.get(), work).await
    }

    /// Runs `work`, which frees `segment`, on free space or else on `room` bytes of the reserve.
    pub async fn with_space_for(
        &self,
        segment: &Segment,
        room: u64,
        work: impl AsyncFn(Priority) -> Result<()>,
    ) -> Result<()> {
        match work(Priority::Normal).await {
            Err(error) if error.kind() == ErrorKind::DiskFull => {
                let _guard = self.ctx.pressure.lock.lock().await;
                if self.is_reserve_promised(segment) {
                    return Err(error);
                }
                work(Priority::Compaction(room + PAGE as u64)).await?;
                // The reserve is refilled before another program takes the space. If that fails,
                // the next put tries again.
                let _ = self.ctx.allocator.top_up_reserve(segment.file.dir).await;
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Whether compacting `victim` must wait. A shared segment refills the reserve only once every
    /// shard has moved its records out, and those shards need the rest of the reserve to do so.
    fn is_reserve_promised(&self, victim: &Segment) -> bool {
        let is_owed = |file: &SegmentFile| {
            file.draining.load(SeqCst)
                && !file.gone.load(SeqCst)
                && self.ctx.dirs.failure(file.dir).is_none()
                && self.ctx.dirs.space.is_reserve_short(file.dir)
        };
        !self.ctx.settings.is_cache
            && !victim.file.draining.load(SeqCst)
            && self.ctx.segments.borrow().iter().any(|(_, it)| is_owed(&it.file))
    }

    pub async fn compact_with_priority(
        &self,
        segment: &Rc<Segment>,
        priority: Priority,
    ) -> Result<()> {
        segment.staged.wait_for_none().await;
        let (moved_bytes, oldest) = (segment.live_bytes.get(), OldestDead::of(&self.ctx));
        if oldest.kept(segment) > 0 && !self.evacuate(segment, &oldest, priority).await? {
            return Ok(());
        }
        // Whatever replaced or moved this segment's records must outlive a crash before it goes.
        self.log.make_durable().await?;
        segment.readers.wait_for_none().await;
        // A backup may have begun meanwhile. Space from the reserve must be repaid all the same.
        let is_kept =
            priority == Priority::Normal && self.ctx.is_kept_for_backup(segment.file.serial);
        if is_kept || !self.ctx.may_free(segment.file.dir, segment.file.serial) {
            return Ok(());
        }
        segment.file.draining.store(true, Ordering::Relaxed);
        self.release(segment).await?;
        self.ctx.count(segment.file.dir, |usage| usage.compactions += 1);
        self.ctx.count(segment.file.dir, |usage| usage.moved_bytes += moved_bytes);
        tracing::debug!(path = ?segment.file.path, moved_bytes, "compacted a segment");
        Ok(())
    }

    /// Appends the records that still matter to the open segments. `false` if the shard is stopping.
    async fn evacuate(
        &self,
        segment: &Segment,
        oldest: &OldestDead,
        priority: Priority,
    ) -> Result<bool> {
        let catalog = self.reader.read_catalog(segment).await?;
        let matters = |record: &Record<'_>| match record.put {
            Some(_) => self.index.is_current(record, segment),
            // A tombstone is not needed if the id has a later put, which hides the same records.
            None => {
                self.index.locate(record.into()).is_none() && oldest.needs(segment, record.version)
            }
        };
        let ours =
            catalog.records().flatten().filter(|record| self.ctx.owns(&segment.file, record));
        let (mut tombstone_bytes, mut records) = (0, Vec::new());
        for record in ours {
            tombstone_bytes += if record.put.is_none() { record.footprint() } else { 0 };
            records.extend(Some(record).filter(matters));
        }

        records.sort_by_key(|record| body(record).start);

        if priority != Priority::Normal {
            // The segment's space refills the reserve only if every record can be moved, so all are
            // checked first.
            let needed = records.iter().filter(|record| !self.may_drop(record));
            self.read_bodies(segment, &Vec::from_iter(needed.copied()), async |_, _| Ok(()))
                .await?;
        }
        let copy = async |mut record: Record<'_>, bytes: Option<&[u8]>| {
            let Some(bytes) = bytes else {
                let damaged = std::iter::once((record.id, record.version));
                return self.writer.write_tombstones(damaged, priority, |_| ()).await;
            };
            let log_writer = self.log.writer_for_reclaim(&record, priority).await?;
            if matters(&record) {
                let home = log_writer.push(&mut record, |body, _| body.copy_from_slice(bytes));
                home.moved_bytes.update(|bytes| bytes + record.footprint());
                self.index.enter(&record, Some(&home));
            }
            Ok(())
        };
        if !self.read_bodies(segment, &records, copy).await? {
            return Ok(false);
        }
        if segment.live_bytes.get() > 0 || tombstone_bytes < segment.tombstone_bytes.get() {
            let message = "some of its record headers are damaged";
            return Err(Error::corrupt(message, &segment.file.path));
        }
        Ok(true)
    }

    /// Calls `visit` with each of `records` and its verified body. The records are sorted by
    /// offset. If a body fails two reads, a cache's evictable record is visited with `None`, and
    /// any other current record is an error. Returns `false` if the shard is stopping.
    async fn read_bodies<'a>(
        &self,
        segment: &Segment,
        records: &[Record<'a>],
        visit: impl AsyncFn(Record<'a>, Option<&[u8]>) -> Result<()>,
    ) -> Result<bool> {
        let mut rest = records;
        while let Some(first) = rest.first() {
            if self.ctx.stopping.get() {
                return Ok(false);
            }
            let start = body(first).start;
            let count =
                rest.iter().take_while(|record| body(record).end <= start + WINDOW_BYTES).count();
            let (group, later) = rest.split_at(count.max(1));
            let end = group.iter().map(|record| body(record).end).max().unwrap_or(start);
            // A bad sector may lie between the records.
            let window = self.reader.read_segment(segment, start..end).await.ok();
            for record in group {
                let offset = (body(record).start - start) as usize;
                let bytes = window.as_ref().map(|window| &window[offset..][..record.body_len()]);
                if bytes.is_some_and(|bytes| self.is_intact(record, bytes)) {
                    visit(*record, bytes).await?;
                    continue;
                }
                let error = match self.reader.read_segment(segment, body(record)).await {
                    Ok(bytes) if self.is_intact(record, &bytes) => {
                        visit(*record, Some(&bytes)).await?;
                        continue;
                    }
                    Ok(_) => Error::corrupt(
                        format!("{:?} fails its checksum", record.id),
                        &segment.file.path,
                    ),
                    Err(error) => error,
                };
                if self.may_drop(record) && !error.is_host_limit() {
                    visit(*record, None).await?;
                } else if record.put.is_none() || self.index.is_current(record, segment) {
                    return Err(error);
                }
            }
            rest = later;
            self.writer.pacer.yield_to_reads(segment.file.dir).await;
        }
        Ok(true)
    }

    fn is_intact(&self, record: &Record<'_>, body: &[u8]) -> bool {
        record.put.is_none_or(|put| put.matches(body, self.ctx.dirs.seed(record.version)))
    }

    fn may_drop(&self, record: &Record<'_>) -> bool {
        self.ctx.settings.is_cache && record.is_evictable()
    }

    /// If the error is in `victim` itself, marks it to be tried later and returns `Ok`, so that
    /// other segments can be compacted.
    pub fn skip_if_unreadable(&self, victim: &Segment, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error)
                if error.path() == Some(&victim.file.path)
                    && error.kind() != ErrorKind::DiskFull =>
            {
                tracing::warn!(%error, "this segment cannot be compacted now");
                self.ctx.count_error(&error);
                if victim.phase.get() == Phase::Sealed {
                    victim.phase.set(Phase::Stuck);
                }
                self.stalled.notify_one();
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub fn retry_stuck_segments(&self) {
        for (_, segment) in self.ctx.segments.borrow().iter() {
            segment.phase.update(|phase| if phase == Phase::Stuck { Phase::Sealed } else { phase });
        }
    }

    /// Lets go of a segment, and deletes it if no other shard holds it.
    pub async fn release(&self, segment: &Segment) -> Result<()> {
        segment.phase.set(Phase::Released);
        self.ctx.descriptors.close(segment.file.serial);
        if segment.file.holders.fetch_sub(1, Ordering::AcqRel) == 1 {
            return self.delete(segment).await;
        }
        self.announce_gain(segment);
        Ok(())
    }

    async fn delete(&self, segment: &Segment) -> Result<()> {
        let (ctx, file) = (&self.ctx, &segment.file);
        segment.phase.set(Phase::Undeleted);
        ctx.dirs.check_in_place(file.dir)?;
        if ctx.is_persistent() {
            file.marker.delete(&ctx.io).await?;
            ctx.must_sync(file.dir, file.marker.sync(&ctx.io)).await?;
        }
        ctx.io.remove(&file.path).await?;
        // This sync is needed because later compactions drop the tombstones that hid this segment's
        // puts.
        ctx.must_sync(file.dir, ctx.io.sync_dir(&ctx.dirs.segments_folder(file.dir))).await?;
        segment.phase.set(Phase::Released);
        ctx.dirs.space.note_freed(file.dir, file.allotment.bytes());
        file.allotment.set(0);
        ctx.dirs.space.count_segments(file.dir, -1);
        file.gone.store(true, Ordering::Release);
        self.announce_gain(segment);
        Ok(())
    }

    fn announce_gain(&self, segment: &Segment) {
        self.ctx.pressure.note_gain();
        if segment.file.owner.is_none() {
            self.ctx.pressure.compactors.iter().for_each(Notify::notify_one);
        }
    }
}

/// Where a record's body lies in its segment.
pub(in crate::disk) fn body(record: &Record<'_>) -> Range<u64> {
    let start = record.put.map_or(0, |put| u64::from(put.offset));
    start..start + record.body_len() as u64
}
