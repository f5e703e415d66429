//! Compaction: choosing a segment, moving its live records out, and deleting it.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Mutex, Notify};

use crate::arena::PAGE;
use crate::disk::context::Context;
use crate::disk::format::{Record, Serial};
use crate::disk::index::BlockIndex;
use crate::disk::log::Log;
use crate::disk::read::Reader;
use crate::disk::segment::{Phase, Segment, SegmentFile};
use crate::disk::space::Priority;
use crate::disk::write::Writer;

use crate::{Error, ErrorKind, Result};

pub(in crate::disk) const MIN_GAIN_BYTES: u64 = 4 * PAGE as u64;
/// Live records this close together are read in one go.
const WINDOW_BYTES: u64 = 1 << 20;
/// A tiny segment counts as this large, so that many of them get merged.
const MIN_WEIGHT_BYTES: u64 = 256 << 10;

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

/// The segment most worth compacting.
pub(in crate::disk) struct Due {
    victim: Rc<Segment>,
    /// There is so much garbage that writers must wait.
    is_urgent: bool,
    /// It frees enough to justify using the reserve. Merging tiny segments on the reserve could go
    /// on for ever, since refilling the reserve seals another.
    is_gainful: bool,
}

/// The two lowest of the segments' oldest dead versions, each with its segment. Whichever segment is left
/// out, one of them is the oldest dead version in the rest.
pub(in crate::disk) struct OldestDead([Option<(Serial, u32)>; 2]);

impl OldestDead {
    pub fn of(ctx: &Context) -> Self {
        let mut oldest = [None; 2];
        for (_, segment) in ctx.segments.borrow().iter() {
            let mut candidate = segment.oldest_dead.get().map(|version| (version, segment.key));
            for place in &mut oldest {
                if candidate.is_some() && (place.is_none() || candidate < *place) {
                    std::mem::swap(place, &mut candidate);
                }
            }
        }
        Self(oldest)
    }

    /// The footprint of the records that compacting `segment` would have to move.
    pub fn kept(&self, segment: &Segment) -> u64 {
        match self.needs(segment, segment.newest_tombstone.get()) {
            true => segment.live_bytes.get() + segment.tombstone_bytes.get(),
            false => segment.live_bytes.get(),
        }
    }

    pub fn is_in(&self, segment: &Segment) -> bool {
        self.0[0].is_some_and(|(_, key)| key == segment.key)
    }

    /// Whether a tombstone in `segment` may be all that hides a put in another.
    fn needs(&self, segment: &Segment, tombstone: Serial) -> bool {
        self.0.iter().flatten().any(|&(dead, key)| key != segment.key && dead <= tombstone)
    }
}

impl Compactor {
    pub fn new((ctx, index, log, reader, writer): Parts) -> Self {
        let (lock, stalled, merged_in_vain) = Default::default();
        Self { ctx, index, log, reader, writer, lock, stalled, merged_in_vain }
    }

    /// Compacts the segments that are due now. `true` if there were any.
    pub async fn compact_due(&self) -> Result<bool> {
        let outcome = self.compact_in_turn().await;
        // Writers must not wait for a pass that has ended, however it did.
        self.writer.throttle.set_behind(false);
        outcome
    }

    async fn compact_in_turn(&self) -> Result<bool> {
        let mut any = false;
        let is_undeleted = |it: &Segment| {
            it.phase.get() == Phase::Undeleted && self.ctx.may_free(it.file.dir, it.file.serial)
        };
        for segment in self.ctx.all_segments().into_iter().filter(|it| is_undeleted(it)) {
            let _guard = self.lock.lock().await;
            if is_undeleted(&segment) {
                self.delete(&segment).await?;
            }
        }
        let most = self.ctx.segments.borrow().len();
        for _ in 0..2 * most {
            let _guard = self.lock.lock().await;
            let Some(Due { victim, is_urgent, is_gainful }) = self.assess() else { break };
            self.writer.throttle.set_behind(is_urgent);
            let outcome = match is_gainful {
                true => self.compact_segment(&victim).await,
                false => match self.compact_with_priority(&victim, Priority::Normal).await {
                    Err(error) if error.kind() == ErrorKind::DiskFull => break,
                    outcome => outcome,
                },
            };
            self.skip_if_unreadable(&victim, outcome)?;
            any = true;
        }
        Ok(any)
    }

    pub fn assess(&self) -> Option<Due> {
        let segment_size = self.ctx.settings.segment_size;
        self.ctx.forget_deleted_segments();
        let oldest = OldestDead::of(&self.ctx);
        let segments = self.ctx.segments.borrow();
        let sealed = || segments.iter().map(|(_, it)| it).filter(|it| self.ctx.may_compact(it));
        let weight =
            |segment: &Segment| segment.len.get().max(MIN_WEIGHT_BYTES.min(segment_size / 4));
        let kept = |segment: &Segment| oldest.kept(segment);
        let total: u64 = sealed().map(|segment| weight(segment)).sum();
        let live: u64 = sealed().map(|segment| segment.live_bytes.get()).sum();

        let most_wasteful = || {
            let permille_kept = |segment: &&Rc<Segment>| kept(segment) * 1000 / weight(segment);
            sealed().min_by_key(permille_kept).filter(|best| permille_kept(best) < 500).or_else(
                || {
                    // The waste is tombstones, which can be dropped only after the puts that they
                    // hide, so those are compacted first.
                    sealed().find(|segment| oldest.is_in(segment))
                },
            )
        };
        let victim = sealed()
            .find(|segment| kept(segment) == 0 || segment.file.draining.load(Ordering::Relaxed))
            .or_else(|| (total > 2 * live + segment_size).then(most_wasteful)?)
            .filter(|_| !self.ctx.stopping.get())?;
        Some(Due {
            victim: victim.clone(),
            is_urgent: total > 3 * live + 4 * segment_size,
            is_gainful: victim.gain(kept(victim)) >= MIN_GAIN_BYTES
                || victim.file.draining.load(Ordering::Relaxed),
        })
    }

    /// The segment that frees the most for its size, if that is this `fraction` of it.
    pub fn most_gainful(&self, fraction: u64) -> Option<Rc<Segment>> {
        self.ctx.forget_deleted_segments();
        let (oldest, segments) = (OldestDead::of(&self.ctx), self.ctx.segments.borrow());
        let segments = || segments.iter().map(|(_, segment)| segment);
        // Removing tiny blocks all over the store adds tombstones long before any segment is that empty.
        let is_desperate = self.ctx.dirs.space.are_removals_at_risk();
        let permille_gained = |segment: &Segment| {
            let (len, gain) = (segment.len.get(), segment.gain(oldest.kept(segment)));
            if segment.file.draining.load(SeqCst) {
                return Some(u64::MAX);
            }
            let is_worth_it = gain >= MIN_GAIN_BYTES.max(len / fraction)
                || (is_desperate && segment.dead_bytes() >= MIN_GAIN_BYTES);
            is_worth_it.then(|| gain * 1000 / len)
        };
        let candidates = segments().filter(|segment| self.ctx.may_compact(segment));
        let gains = candidates.filter_map(|segment| Some((permille_gained(segment)?, segment)));
        gains.max_by_key(|(gain, _)| *gain).map(|(_, segment)| segment.clone())
    }

    /// Compaction on the reserve leaves segments no larger than its victims, and each has a fixed cost.
    /// This moves the smallest of one directory into one.
    pub async fn merge_small_segments(&self) -> Result<()> {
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
        let Some((group, room)) = (0..self.log.log_writers.len()).find_map(group_in) else {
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
        if !self.ctx.may_free(segment.file.dir, segment.file.serial) {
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
            let log_writer = self.log.writer_with_capacity(&record, priority).await?;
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
