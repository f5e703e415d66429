//! Choosing the segments to compact.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use crate::arena::PAGE;
use crate::disk::context::Context;
use crate::disk::format::Serial;
use crate::disk::segment::Segment;

/// A segment is worth compacting if that frees this fraction of it, and more than a new one's headers.
pub(super) const GAIN_FRACTION: u64 = 16;
pub(super) const MIN_GAIN_BYTES: u64 = 4 * PAGE as u64;
/// The garbage that a quiet shard may keep beyond its live bytes.
const QUIET_SLACK_BYTES: u64 = 256 << 10;
/// A segment is small below this fraction of the full size.
const SMALL_FRACTION: u64 = 4;
/// A merge can leave four small segments, as its log grows from the first size.
const MERGE_FROM_SEGMENTS: usize = 5;

/// How much garbage compaction should leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// As much as the live bytes and a segment, if the store has room for that.
    KeepUp,
    /// Little more than the live bytes. No puts are coming that would make more garbage.
    Tidy,
    /// None that is worth compacting.
    Thorough,
}

impl Goal {
    /// The most bytes to move for it. Tidying holds up a stop.
    pub fn allowance(self, ctx: &Context) -> u64 {
        if self == Self::Tidy { ctx.settings.segment_size } else { u64::MAX }
    }
}

/// The segments of one shard that may be compacted now.
pub(super) struct Candidates<'a> {
    ctx: &'a Context,
    segments: Vec<Rc<Segment>>,
    oldest: OldestDead,
    /// By how much the segments exceed twice their live bytes.
    excess_bytes: u64,
    live_bytes: u64,
}

impl<'a> Candidates<'a> {
    pub fn of(ctx: &'a Context) -> Self {
        ctx.forget_deleted_segments();
        let mut segments = ctx.all_segments();
        segments.retain(|segment| ctx.may_compact(segment));
        let total: u64 = segments.iter().map(|segment| segment.len.get()).sum();
        let live_bytes: u64 = segments.iter().map(|segment| segment.live_bytes.get()).sum();
        let excess_bytes = total.saturating_sub(2 * live_bytes);
        Self { ctx, segments, oldest: OldestDead::of(ctx), excess_bytes, live_bytes }
    }

    /// 0 at twice the live bytes and a segment, and 1 at three times and four segments.
    pub fn garbage_need(&self) -> f64 {
        let segment_size = self.ctx.settings.segment_size;
        self.excess_bytes.saturating_sub(segment_size) as f64
            / (self.live_bytes + 3 * segment_size) as f64
    }

    pub fn kept(&self, segment: &Segment) -> u64 {
        self.oldest.kept(segment)
    }

    pub fn gain(&self, segment: &Segment) -> u64 {
        segment.gain(self.kept(segment))
    }

    /// The segment to compact next, unless `goal` has been reached.
    pub fn next(&self, goal: Goal) -> Option<Rc<Segment>> {
        let is_owed = |it: &&Rc<Segment>| self.kept(it) == 0 || it.file.draining.load(SeqCst);
        let slack = match goal {
            Goal::KeepUp => self.ctx.settings.segment_size,
            Goal::Tidy | Goal::Thorough => self.ctx.settings.segment_size.min(QUIET_SLACK_BYTES),
        };
        let victim = self.segments.iter().find(is_owed);
        let victim =
            victim.or_else(|| (self.excess_bytes > slack).then(|| self.most_wasteful())?);
        let wants_all = goal == Goal::Thorough || self.ctx.dirs.space.shortage() > 0.0;
        victim.or_else(|| wants_all.then(|| self.best_value())?).cloned()
    }

    /// The segment that frees the most for its size, if that is this `fraction` of it.
    pub fn most_gainful(&self, fraction: u64) -> Option<Rc<Segment>> {
        // Removing tiny blocks all over the store adds tombstones long before any segment is that empty.
        let is_desperate = self.ctx.dirs.space.are_removals_at_risk();
        let permille_gained = |segment: &Segment| {
            if segment.file.draining.load(SeqCst) {
                return Some(u64::MAX);
            }
            let is_worth_it = self.frees(segment, fraction)
                || (is_desperate && segment.dead_bytes() >= MIN_GAIN_BYTES);
            is_worth_it.then(|| self.gain(segment) * 1000 / segment.len.get())
        };
        let gains = self.segments.iter().filter_map(|it| Some((permille_gained(it)?, it)));
        gains.max_by_key(|(gain, _)| *gain).map(|(_, segment)| segment.clone())
    }

    /// The segment with the oldest dead put, if tombstones that are still needed take over `bytes`. One dead
    /// put in a segment that is otherwise alive makes every later tombstone necessary.
    pub fn keeping_tombstones(&self, bytes: u64) -> Option<Rc<Segment>> {
        let segments = self.ctx.segments.borrow();
        let needed: u64 = segments.iter().map(|(_, it)| self.kept(it) - it.live_bytes.get()).sum();
        self.segments.iter().find(|it| needed > bytes && self.oldest.is_in(it)).cloned()
    }

    /// Small segments in `dir` that are worth merging. None is more than half of them all, so a record is
    /// copied only as often as its segment can double.
    pub fn small_segments(mut self, dir: usize) -> Vec<Rc<Segment>> {
        let full_size = self.ctx.full_segment_size();
        self.segments.retain(|it| it.file.dir == dir && it.len.get() < full_size / SMALL_FRACTION);
        self.segments.sort_by_key(|segment| segment.len.get());
        let (mut total, mut count) = (0, 0);
        for (place, segment) in self.segments.iter().enumerate() {
            count = if segment.len.get() <= total { place + 1 } else { count };
            total += segment.len.get();
        }
        self.segments.truncate(if count >= MERGE_FROM_SEGMENTS { count } else { 0 });
        self.segments
    }

    fn frees(&self, segment: &Segment, fraction: u64) -> bool {
        self.gain(segment) >= MIN_GAIN_BYTES.max(segment.len.get() / fraction)
    }

    fn most_wasteful(&self) -> Option<&Rc<Segment>> {
        let permille_kept = |it: &&Rc<Segment>| self.kept(it) * 1000 / it.len.get().max(1);
        let emptiest = self.segments.iter().min_by_key(permille_kept);
        // Otherwise the waste is tombstones, which can be dropped only after the puts that they hide.
        let hidden = || self.segments.iter().find(|segment| self.oldest.is_in(segment));
        emptiest.filter(|best| permille_kept(best) < 500).or_else(hidden)
    }

    /// The cost-benefit rule of log-structured filesystems. An old segment goes with less garbage than
    /// a young one, which will soon have more.
    fn best_value(&self) -> Option<&Rc<Segment>> {
        let value = |segment: &Segment| {
            let (len, gain) = (segment.len.get() as f64, self.gain(segment) as f64);
            gain / (2.0 * len - gain) * self.ctx.age_of(segment.file.serial) as f64
        };
        let worth_it = self.segments.iter().filter(|segment| self.frees(segment, GAIN_FRACTION));
        worth_it.max_by(|a, b| value(a).total_cmp(&value(b)))
    }
}

/// The two lowest of the segments' oldest dead versions, each with its segment. Whichever segment is left
/// out, one of them is the oldest dead version in the rest.
pub(super) struct OldestDead([Option<(Serial, u32)>; 2]);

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
    pub fn needs(&self, segment: &Segment, tombstone: Serial) -> bool {
        self.0.iter().flatten().any(|&(dead, key)| key != segment.key && dead <= tombstone)
    }
}
