//! Getting space back: choosing a segment, moving what still matters out of it, and deleting it.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use tokio::sync::{Mutex, Notify};

use super::DiskStore;
use super::eviction::is_evictable;
use super::format::Serial;
use super::format::body::is_whole;
use super::format::page::Catalog;
use super::format::record::Record;
use super::key::Key;
use super::relief::MIN_GAIN_BYTES;
use super::segment::{Phase, Segment};
use super::site::Site;
use super::space::Right;
use crate::arena::PAGE;
use crate::stats::DiskUsage;
use crate::{Error, ErrorKind, Result};

/// Live records this close together are read in one go.
const WINDOW_BYTES: u64 = 1 << 20;

/// A tiny segment counts as this large, so that many of them get merged.
const MIN_WEIGHT_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub(super) struct Compaction {
    pub turn: Mutex<()>,
    /// Garbage made since the compactor was last woken. Each look costs a pass over the segments.
    unseen_bytes: Cell<u64>,
    /// Writers have made garbage faster than it is reclaimed. Set only while a pass is running.
    behind: Cell<bool>,
    caught_up: Notify,
    /// Some work has failed, for a cause that may pass.
    pub stalled: Notify,
    /// The number of segments that a merge last failed to lower. The next merge waits until there are
    /// more, so that merging cannot go on for ever.
    pub merged_in_vain: Cell<usize>,
}

impl Compaction {
    pub fn note_garbage(&self, site: &Site, segment: &Segment, bytes: u64) {
        self.unseen_bytes.update(|unseen| unseen + bytes);
        if segment.live_bytes.get() == 0
            || self.unseen_bytes.get() >= site.settings.segment_size / 16
        {
            self.unseen_bytes.set(0);
            site.wake_compactor();
        }
    }

    pub async fn wait_while_behind(&self) {
        while self.behind.get() {
            self.caught_up.notified().await;
        }
    }

    fn set_behind(&self, behind: bool) {
        if self.behind.replace(behind) && !behind {
            self.caught_up.notify_waiters();
        }
    }
}

/// The segment most worth compacting.
pub(super) struct Due {
    victim: Rc<Segment>,
    /// There is so much garbage that writers must wait.
    is_urgent: bool,
    /// It frees enough to be worth the reserve. Merging tiny segments there could go on for ever,
    /// since repaying the reserve seals another.
    is_gainful: bool,
}

/// The two oldest dead puts in different segments: enough to know the oldest outside any one.
pub(super) struct OldestDead([Option<(Serial, u32)>; 2]);

impl OldestDead {
    pub fn of(site: &Site) -> Self {
        let mut oldest = [None; 2];
        for (_, segment) in site.segments.borrow().iter() {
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

impl DiskStore {
    /// Compacts the segments that are due now. `true` if there were any.
    pub(super) async fn compact_due(&self) -> Result<bool> {
        let outcome = self.compact_in_turn().await;
        // Writers must not wait for a pass that has ended, however it did.
        self.compaction.set_behind(false);
        outcome
    }

    async fn compact_in_turn(&self) -> Result<bool> {
        let mut any = false;
        let is_undeleted = |it: &Segment| {
            it.phase.get() == Phase::Undeleted && self.may_free(it.file.dir, it.file.serial)
        };
        for segment in self.all_segments().into_iter().filter(|it| is_undeleted(it)) {
            let _turn = self.compaction.turn.lock().await;
            if is_undeleted(&segment) {
                self.delete(&segment).await?;
            }
        }
        let most = self.site.segments.borrow().len();
        for _ in 0..2 * most {
            let _turn = self.compaction.turn.lock().await;
            let Some(Due { victim, is_urgent, is_gainful }) = self.assess() else { break };
            self.compaction.set_behind(is_urgent);
            let outcome = match is_gainful {
                true => self.compact_segment(&victim).await,
                false => match self.compact_by_right(&victim, Right::Usual).await {
                    Err(error) if error.kind() == ErrorKind::DiskFull => break,
                    outcome => outcome,
                },
            };
            self.pass_over_if_at_fault(&victim, outcome)?;
            any = true;
        }
        Ok(any)
    }

    pub(super) fn forget_deleted_segments(&self) {
        let mut segments = self.site.segments.borrow_mut();
        segments.retain(|_, segment| !segment.file.gone.load(Ordering::Acquire));
    }

    pub(super) fn assess(&self) -> Option<Due> {
        let segment_size = self.site.settings.segment_size;
        self.forget_deleted_segments();
        let oldest = OldestDead::of(&self.site);
        let segments = self.site.segments.borrow();
        let sealed = || segments.iter().map(|(_, it)| it).filter(|it| self.may_compact(it));
        let weight =
            |segment: &Segment| segment.len.get().max(MIN_WEIGHT_BYTES.min(segment_size / 4));
        let kept = |segment: &Segment| oldest.kept(segment);
        let total: u64 = sealed().map(|segment| weight(segment)).sum();
        let live: u64 = sealed().map(|segment| segment.live_bytes.get()).sum();

        let most_wasteful = || {
            let permille_kept = |segment: &&Rc<Segment>| kept(segment) * 1000 / weight(segment);
            sealed().min_by_key(permille_kept).filter(|best| permille_kept(best) < 500).or_else(
                || {
                    // The waste is tombstones, and they can go only once the puts that they hide have.
                    sealed().find(|segment| oldest.is_in(segment))
                },
            )
        };
        let victim = sealed()
            .find(|segment| kept(segment) == 0 || segment.file.draining.load(Ordering::Relaxed))
            .or_else(|| (total > 2 * live + segment_size).then(most_wasteful)?)
            .filter(|_| !self.stopping.get())?;
        Some(Due {
            victim: victim.clone(),
            is_urgent: total > 3 * live + 4 * segment_size,
            is_gainful: victim.gain(kept(victim)) >= MIN_GAIN_BYTES
                || victim.file.draining.load(Ordering::Relaxed),
        })
    }

    /// The caller holds the compaction's turn.
    pub(super) async fn compact_segment(&self, segment: &Rc<Segment>) -> Result<()> {
        self.with_room_for(segment, segment.len.get(), async |right| {
            self.compact_by_right(segment, right).await
        })
        .await
    }

    /// Runs `work`, which frees `segment`, on free space or else on `room` bytes of the reserve.
    pub(super) async fn with_room_for(
        &self,
        segment: &Segment,
        room: u64,
        work: impl AsyncFn(Right) -> Result<()>,
    ) -> Result<()> {
        match work(Right::Usual).await {
            Err(error) if error.kind() == ErrorKind::DiskFull => {
                let _turn = self.site.store.relief.turn.lock().await;
                if self.is_reserve_promised(segment) {
                    return Err(error);
                }
                work(Right::Relief(room + PAGE as u64)).await?;
                // Before anything else on the filesystem takes the space. A put will try again.
                let _ = self.site.top_up_reserve(segment.file.dir).await;
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(super) async fn compact_by_right(&self, segment: &Rc<Segment>, right: Right) -> Result<()> {
        segment.staged.wait_for_none().await;
        let (moved_bytes, oldest) = (segment.live_bytes.get(), OldestDead::of(&self.site));
        if oldest.kept(segment) > 0 && !self.evacuate(segment, &oldest, right).await? {
            return Ok(());
        }
        // Whatever replaced or moved this segment's records must outlive a crash before it goes.
        self.make_durable().await?;
        segment.readers.wait_for_none().await;
        if !self.may_free(segment.file.dir, segment.file.serial) {
            return Ok(());
        }
        segment.file.draining.store(true, Ordering::Relaxed);
        self.release(segment).await?;
        let work = DiskUsage { compactions: 1, moved_bytes, ..DiskUsage::default() };
        self.site.count(segment.file.dir, work);
        tracing::debug!(path = ?segment.file.path, moved_bytes, "compacted a segment");
        Ok(())
    }

    /// Appends the records that still matter to the open segments. `false` if the shard is stopping.
    async fn evacuate(&self, segment: &Segment, oldest: &OldestDead, right: Right) -> Result<bool> {
        let catalog = self.read_catalog(segment).await?;
        let matters = |record: &Record<'_>| match record.put {
            Some(_) => self.is_current(record, segment),
            // A later put hides whatever the tombstone did.
            None => {
                self.index.borrow().get(&Key::new(record.namespace, record.id)).is_none()
                    && oldest.needs(segment, record.version)
            }
        };
        let ours = catalog.records().flatten().filter(|record| self.owns(&segment.file, record));
        let (mut tombstone_bytes, mut records) = (0, Vec::new());
        for record in ours {
            tombstone_bytes += if record.put.is_none() { record.footprint() } else { 0 };
            records.extend(Some(record).filter(matters));
        }

        records.sort_by_key(|record| body(record).start);

        if right != Right::Usual {
            // The reserve is repaid only if every record can be moved.
            let needed = records.iter().filter(|record| !self.may_drop(record));
            self.read_bodies(segment, &Vec::from_iter(needed.copied()), async |_, _| Ok(()))
                .await?;
        }
        let copy = async |mut record: Record<'_>, bytes: Option<&[u8]>| {
            let Some(bytes) = bytes else {
                return self.bury([(record.id, record.version)].into_iter(), right, |_| ()).await;
            };
            let lane = self.lane_with_room(&record, right).await?;
            if matters(&record) {
                let home = lane.push(&mut record, |body, _| body.copy_from_slice(bytes));
                home.moved_bytes.update(|bytes| bytes + record.footprint());
                self.enter(&record, Some(&home));
            }
            Ok(())
        };
        if !self.read_bodies(segment, &records, copy).await? {
            return Ok(false);
        }
        if segment.live_bytes.get() > 0 || tombstone_bytes < segment.tombstone_bytes.get() {
            return Err(Error::corrupt(
                "some of its record headers are damaged",
                &segment.file.path,
            ));
        }
        Ok(true)
    }

    /// Gives `visit` each of `records`, which are in the order of their bodies, with its verified body.
    /// One that fails two reads has none if a cache may drop it, and is an error if it is still
    /// current. `false` if the shard is stopping.
    async fn read_bodies<'a>(
        &self,
        segment: &Segment,
        records: &[Record<'a>],
        visit: impl AsyncFn(Record<'a>, Option<&[u8]>) -> Result<()>,
    ) -> Result<bool> {
        let mut rest = records;
        while let Some(first) = rest.first() {
            if self.stopping.get() {
                return Ok(false);
            }
            let start = body(first).start;
            let count =
                rest.iter().take_while(|record| body(record).end <= start + WINDOW_BYTES).count();
            let (group, later) = rest.split_at(count.max(1));
            let end = group.iter().map(|record| body(record).end).max().unwrap_or(start);
            // A bad sector may lie between the records.
            let window = self.read_segment(segment, start..end).await.ok();
            for record in group {
                let offset = (body(record).start - start) as usize;
                let bytes = window.as_ref().map(|window| &window[offset..][..record.body_len()]);
                if bytes.is_some_and(|bytes| self.is_intact(record, bytes)) {
                    visit(*record, bytes).await?;
                    continue;
                }
                let error = match self.read_segment(segment, body(record)).await {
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
                } else if record.put.is_none() || self.is_current(record, segment) {
                    return Err(error);
                }
            }
            rest = later;
        }
        Ok(true)
    }

    fn is_intact(&self, record: &Record<'_>, body: &[u8]) -> bool {
        record.put.is_none_or(|put| is_whole(body, &put, self.site.store.seed(record.version)))
    }

    fn may_drop(&self, record: &Record<'_>) -> bool {
        self.site.settings.is_cache && is_evictable(record)
    }

    /// Only a fault in the segment itself is a reason to go on with others. It is tried again later.
    pub(super) fn pass_over_if_at_fault(
        &self,
        victim: &Segment,
        outcome: Result<()>,
    ) -> Result<()> {
        match outcome {
            Err(error)
                if error.path() == Some(&victim.file.path)
                    && error.kind() != ErrorKind::DiskFull =>
            {
                tracing::warn!(%error, "this segment cannot be compacted now");
                self.count_error(&error);
                if victim.phase.get() == Phase::Sealed {
                    victim.phase.set(Phase::Stuck);
                }
                self.compaction.stalled.notify_one();
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(super) fn retry_stuck_segments(&self) {
        for (_, segment) in self.site.segments.borrow().iter() {
            segment.phase.update(|phase| if phase == Phase::Stuck { Phase::Sealed } else { phase });
        }
    }

    pub(super) async fn read_catalog(&self, segment: &Segment) -> Result<Catalog> {
        let descriptor = self.site.open_segment(&segment.file).await?;
        Ok(self.site.segment_reader(&segment.file, &descriptor.file).contents().await?.catalog)
    }

    /// Whether the index points to this put, in this segment.
    pub(super) fn is_current(&self, record: &Record<'_>, segment: &Segment) -> bool {
        let place = record.put.map(|put| (segment.key, put.offset, record.version));
        let index = self.index.borrow();
        let current = index.get(&Key::new(record.namespace, record.id));
        current.is_some_and(|it| Some((it.segment, it.offset, it.version())) == place)
    }

    /// Lets go of a segment, and deletes it if no other shard holds it.
    pub(super) async fn release(&self, segment: &Segment) -> Result<()> {
        segment.phase.set(Phase::Released);
        self.site.descriptors.close(segment.file.serial);
        if segment.file.holders.fetch_sub(1, Ordering::AcqRel) == 1 {
            return self.delete(segment).await;
        }
        self.announce_gain(segment);
        Ok(())
    }

    async fn delete(&self, segment: &Segment) -> Result<()> {
        let (site, file) = (&self.site, &segment.file);
        segment.phase.set(Phase::Undeleted);
        site.store.check_in_place(file.dir)?;
        if site.is_persistent() {
            file.census.strike(&site.io).await?;
            site.must_sync(file.dir, file.census.sync(&site.io)).await?;
        }
        site.io.remove(&file.path).await?;
        // Tombstones are dropped on the strength of this deletion.
        site.must_sync(file.dir, site.io.sync_dir(&site.store.segments_folder(file.dir))).await?;
        segment.phase.set(Phase::Released);
        file.allotment.set(0);
        site.store.space.count_segments(file.dir, -1);
        file.gone.store(true, Ordering::Release);
        self.announce_gain(segment);
        Ok(())
    }

    fn announce_gain(&self, segment: &Segment) {
        self.site.store.relief.note_gain();
        if segment.file.owner.is_none() {
            self.site.store.compactors.iter().for_each(Notify::notify_one);
        }
    }
}

/// Where a record's body lies in its segment.
fn body(record: &Record<'_>) -> Range<u64> {
    let start = record.put.map_or(0, |put| u64::from(put.offset));
    start..start + record.body_len() as u64
}
