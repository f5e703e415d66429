//! A full store: writers ask every shard for garbage, and are refused only when none has any.

use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Mutex, Notify};

use super::DiskStore;
use super::compaction::OldestDead;
use super::eviction::{Cache, Copies};
use super::segment::{Segment, SegmentFile};
use super::site::Site;
use crate::arena::PAGE;
use crate::{ErrorKind, Result};

/// A segment is worth compacting if that frees this fraction of it, and more than a new one's headers.
const GAIN_FRACTION: u64 = 16;
pub(super) const MIN_GAIN_BYTES: u64 = 4 * PAGE as u64;

/// Sealing an open segment costs a few pages, so it must hold this much garbage.
const MIN_OPEN_GARBAGE_BYTES: u64 = 8 * PAGE as u64;

/// The appeals of a store's writers, and its shards' answers.
pub(super) struct Relief {
    appeals: AtomicU64,
    /// The last appeal that each shard has done what it can about.
    answered: Vec<AtomicU64>,
    /// How often space has been freed.
    gains: AtomicU64,
    news: Notify,
    /// Held by the compaction that is using a reserve. Two at once could each get half.
    pub turn: Mutex<()>,
}

impl Relief {
    pub fn new(shards: usize) -> Self {
        Self {
            appeals: 0.into(),
            answered: (0..shards).map(|_| 0.into()).collect(),
            gains: 0.into(),
            news: Notify::new(),
            turn: Mutex::new(()),
        }
    }

    pub fn note_gain(&self) {
        self.gains.fetch_add(1, SeqCst);
        self.news.notify_waiters();
    }

    /// A shard that has ended answers `u64::MAX`.
    pub fn answer(&self, shard: usize, appeal: u64) {
        self.answered[shard].store(appeal, SeqCst);
        self.news.notify_waiters();
    }
}

impl Site {
    /// Repeats `attempt` for as long as it finds the disk full and some shard frees space. The caller
    /// must hold no segment, since compaction would wait for it.
    pub async fn with_relief<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let (relief, mut turn) = (&self.store.relief, None);
        loop {
            let gains = relief.gains.load(SeqCst);
            let full = match attempt().await {
                Err(error) if error.kind() == ErrorKind::DiskFull => error,
                outcome => return outcome,
            };
            // One writer appeals for all, and the rest will mostly find the room that it made.
            if turn.is_none() {
                turn = Some(self.appeal_turn.lock().await);
                continue;
            }
            let appeal = relief.appeals.fetch_add(1, SeqCst) + 1;
            self.store.compactors.iter().for_each(Notify::notify_one);
            loop {
                let news = relief.news.notified();
                let is_answered = relief.answered.iter().all(|last| last.load(SeqCst) >= appeal);
                if relief.gains.load(SeqCst) > gains {
                    break;
                }
                // Each shard of a cache may have left it to another, as their sizes changed.
                if is_answered && self.store.cache.as_ref().is_some_and(Cache::can_evict) {
                    break;
                }
                if is_answered {
                    return Err(full);
                }
                news.await;
            }
        }
    }
}

impl DiskStore {
    /// Frees some space, if a writer is waiting for it and this shard can.
    pub(super) async fn answer_appeals(&self, copies: &dyn Copies) {
        let (relief, shard) = (&self.site.store.relief, self.site.shard);
        let appeal = relief.appeals.load(SeqCst);
        if appeal > relief.answered[shard].load(SeqCst) {
            if let Err(error) = self.free_some_space(copies).await {
                self.count_error(&error);
                self.stand_aside();
                tracing::warn!(%error, "the disk is full, and no space could be reclaimed");
            }
            relief.answer(shard, appeal);
        }
    }

    async fn free_some_space(&self, copies: &dyn Copies) -> Result<()> {
        self.reap().await?;
        let _turn = self.compaction.turn.lock().await;
        for lane in &self.lanes {
            lane.wait_for_seals().await;
        }
        match self.make_way(copies).await {
            Ok(true) => return Ok(()),
            // What follows repays the reserve, which may be what was lacking.
            Err(error) if error.kind() != ErrorKind::DiskFull => return Err(error),
            _ => {}
        }
        if self.most_gainful(GAIN_FRACTION).is_none() {
            let mut has_sealed = false;
            for lane in &self.lanes {
                let is_wasteful = |segment: &Segment| {
                    let least =
                        MIN_OPEN_GARBAGE_BYTES.max(segment.written_bytes.get() / GAIN_FRACTION);
                    segment.dead_bytes() >= least
                };
                if lane.is_holding_back(is_wasteful) {
                    lane.seal().await?;
                    self.site.store.relief.note_gain();
                    has_sealed = true;
                }
            }
            if !has_sealed {
                return self.merge_small_segments().await;
            }
        }
        match self.most_gainful(GAIN_FRACTION) {
            Some(victim) => {
                self.pass_over_if_at_fault(&victim, self.compact_segment(&victim).await)
            }
            None => Ok(()),
        }
    }

    /// Compaction on the reserve leaves segments no larger than its victims, and each has a fixed cost.
    /// This moves the smallest of one directory into one.
    async fn merge_small_segments(&self) -> Result<()> {
        let mut segments = self.all_segments();
        let count = segments.len();
        if count <= self.compaction.merged_in_vain.get() {
            return Ok(());
        }
        segments.retain(|segment| segment.file.owner.is_some() && self.may_compact(segment));
        segments.sort_by_key(|segment| segment.len.get());
        let group_in = |dir| {
            let most =
                self.site.store.space.largest_segment(dir).min(self.site.settings.segment_size);
            let (mut group, mut room) = (Vec::new(), MIN_GAIN_BYTES);
            for segment in segments.iter().filter(|segment| segment.file.dir == dir) {
                if room + segment.len.get() <= most {
                    room += segment.len.get();
                    group.push(segment);
                }
            }
            (group.len() > 1).then_some((group, room))
        };
        let Some((group, room)) = (0..self.lanes.len()).find_map(group_in) else { return Ok(()) };
        let merge = async {
            for victim in group {
                let work = async |right| self.compact_by_right(victim, right).await;
                self.pass_over_if_at_fault(victim, self.with_room_for(victim, room, work).await)?;
            }
            Ok(())
        };
        let outcome = merge.await;
        self.forget_deleted_segments();
        if self.site.segments.borrow().len() >= count {
            self.compaction.merged_in_vain.set(count);
        }
        outcome
    }

    /// Whether compacting `victim` must wait. A shared segment repays the reserve only when every
    /// shard has moved out, and the others need what is left of it for that.
    pub(super) fn is_reserve_promised(&self, victim: &Segment) -> bool {
        let is_owed = |file: &SegmentFile| {
            file.draining.load(SeqCst)
                && !file.gone.load(SeqCst)
                && self.site.store.failure(file.dir).is_none()
                && self.site.store.space.is_reserve_short(file.dir)
        };
        !self.site.settings.is_cache
            && !victim.file.draining.load(SeqCst)
            && self.site.segments.borrow().iter().any(|(_, it)| is_owed(&it.file))
    }

    /// The segment that frees the most for its size, if that is this `fraction` of it.
    pub(super) fn most_gainful(&self, fraction: u64) -> Option<Rc<Segment>> {
        self.forget_deleted_segments();
        let (oldest, segments) = (OldestDead::of(&self.site), self.site.segments.borrow());
        let segments = || segments.iter().map(|(_, segment)| segment);
        // Removing tiny blocks all over the store adds tombstones long before any segment is that empty.
        let is_desperate = self.site.store.space.are_removals_at_risk();
        let permille_gained = |segment: &Segment| {
            let (len, gain) = (segment.len.get(), segment.gain(oldest.kept(segment)));
            if segment.file.draining.load(SeqCst) {
                return Some(u64::MAX);
            }
            let is_worth_it = gain >= MIN_GAIN_BYTES.max(len / fraction)
                || (is_desperate && segment.dead_bytes() >= MIN_GAIN_BYTES);
            is_worth_it.then(|| gain * 1000 / len)
        };
        let candidates = segments().filter(|segment| self.may_compact(segment));
        let gains = candidates.filter_map(|segment| Some((permille_gained(segment)?, segment)));
        gains.max_by_key(|(gain, _)| *gain).map(|(_, segment)| segment.clone())
    }
}

impl Drop for DiskStore {
    fn drop(&mut self) {
        // Other shards may still be writing, and this one's files stay.
        let segments = self.site.segments.borrow();
        let owned = segments.iter().map(|(_, it)| &it.file).filter(|file| file.owner.is_some());
        owned.for_each(|file| file.allotment.abandon());
        self.files.get_mut().values().for_each(|file| file.allotment.abandon());
        self.stand_aside();
        self.site.store.relief.answer(self.site.shard, u64::MAX);
    }
}
