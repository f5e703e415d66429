//! Getting space back: choosing a segment, moving what still matters out of it, and deleting it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use tokio::sync::{Mutex, Notify};

use super::DiskStore;
use super::failover::is_device_fault;
use super::format::Serial;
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
            pass_over_if_at_fault(&victim, outcome)?;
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
        self.with_room_for(segment, async |right| self.compact_by_right(segment, right).await).await
    }

    /// Runs `work`, which frees `segment`, on free space or else on the reserve.
    pub(super) async fn with_room_for(
        &self,
        segment: &Segment,
        work: impl AsyncFn(Right) -> Result<()>,
    ) -> Result<()> {
        match work(Right::Usual).await {
            Err(error) if error.kind() == ErrorKind::DiskFull => {
                let _turn = self.site.store.relief.turn.lock().await;
                if self.is_reserve_promised(segment) {
                    return Err(error);
                }
                work(Right::Relief(segment.len.get() + PAGE as u64)).await?;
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
        self.make_durable().await;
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
        let body = |record: &Record<'_>| {
            let start = record.put.map_or(0, |put| u64::from(put.offset));
            start..start + record.body_len() as u64
        };
        records.sort_by_key(|record| body(record).start);

        let (mut rest, mut window_bytes) = (&records[..], WINDOW_BYTES);
        while let Some(first) = rest.first() {
            if self.stopping.get() {
                return Ok(false);
            }
            let start = body(first).start;
            let count =
                rest.iter().take_while(|record| body(record).end <= start + window_bytes).count();
            let (group, later) = rest.split_at(count.max(1));
            let end = group.iter().map(|record| body(record).end).max().unwrap_or(start);
            let window = match self.read_segment(segment, start..end).await {
                // A bad sector may lie between the records.
                Err(error) if window_bytes > 0 && is_device_fault(&error) => {
                    window_bytes = 0;
                    continue;
                }
                window => window?,
            };
            for mut record in group.iter().copied() {
                let lane = self.lane_with_room(&record, right).await?;
                if matters(&record) {
                    // The body moves with its checksums, so damage to it stays visible.
                    let bytes =
                        &window[(body(&record).start - start) as usize..][..record.body_len()];
                    let home = lane.push(&mut record, |body, _| body.copy_from_slice(bytes));
                    home.note_moved(segment, record.footprint());
                    self.enter(&record, Some(&home));
                }
            }
            rest = later;
        }
        if segment.live_bytes.get() > 0 || tombstone_bytes < segment.tombstone_bytes.get() {
            return Err(Error::corrupt(
                "some of its record headers are damaged",
                &segment.file.path,
            ));
        }
        Ok(true)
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
        let (site, file) = (&self.site, &segment.file);
        segment.phase.set(Phase::Released);
        site.descriptors.close(file.serial);
        if file.holders.fetch_sub(1, Ordering::AcqRel) == 1 {
            if site.is_persistent() {
                file.census.strike(&site.io).await?;
                site.must_sync(file.dir, file.census.sync(&site.io)).await?;
            }
            site.io.remove(&file.path).await?;
            // Tombstones are dropped on the strength of this deletion.
            site.must_sync(file.dir, site.io.sync_dir(&site.store.segments_folder(file.dir)))
                .await?;
            file.allotment.set(0);
            site.store.space.count_segments(file.dir, -1);
            file.gone.store(true, Ordering::Release);
        }
        site.store.relief.note_gain();
        if file.owner.is_none() {
            site.store.compactors.iter().for_each(Notify::notify_one);
        }
        Ok(())
    }
}

/// Only a fault in the segment itself is a reason to go on with others.
pub(super) fn pass_over_if_at_fault(victim: &Segment, outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error)
            if error.path() == Some(&victim.file.path) && error.kind() != ErrorKind::DiskFull =>
        {
            tracing::warn!(%error, "this segment cannot be compacted");
            if victim.phase.get() == Phase::Sealed {
                victim.phase.set(Phase::Stuck);
            }
            Ok(())
        }
        outcome => outcome,
    }
}
