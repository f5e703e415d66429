//! Getting disk space back, in the background and when a writer finds the disk full.
//!
//! [`Reclaimer`] runs three parts: the [`Compactor`] rewrites the segments that `victims` chooses, the
//! [`Evictor`] drops a cache's cold blocks, and the [`Reaper`] deletes unused blob files. No file is deleted
//! until whatever replaced its records is durable and the shard's reads of it have ended. The compactor's
//! lock lets one segment be rewritten at a time.
//!
//! The disk store runs the background tasks, and repair calls the compactor.

pub(super) mod compaction;
pub(super) mod eviction;
mod reaper;
mod victims;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use self::compaction::Compactor;
use self::eviction::{Copies, Evictor};
use self::reaper::Reaper;
use self::victims::{Candidates, GAIN_FRACTION, Goal};
use super::blob::BlobFiles;
use super::context::Context;
use super::index::BlockIndex;
use super::log::Log;
use super::log::writer::LogWriter;
use super::read::Reader;
use super::segment::Segment;
use super::space::FIRST_SEGMENT_BYTES;
use super::write::Writer;
use crate::arena::PAGE;
use crate::io::Clock;
use crate::{Error, ErrorKind, Result};

/// Compaction that has failed is tried again after a delay that doubles between these.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);
/// A shard tidies up once it has made no garbage for this long, or at most twice that.
const QUIET_PERIOD: Duration = Duration::from_secs(5);
/// Sealing an open segment costs a few pages, so it must hold this much garbage.
const MIN_OPEN_GARBAGE_BYTES: u64 = 8 * PAGE as u64;
/// The next backup copies merged segments again, so it lets this many small ones gather.
const SMALL_SEGMENTS_BEFORE_BACKUP: usize = 32;

pub(crate) struct Reclaimer {
    ctx: Rc<Context>,
    index: Rc<BlockIndex>,
    log: Rc<Log>,
    should_tidy: Cell<bool>,
    /// How many writes of changes there had been when the survivors' logs were last sealed for space.
    sealed_survivors_at: Cell<Option<u64>>,
    pub(super) compactor: Rc<Compactor>,
    evictor: Evictor,
    pub(super) reaper: Rc<Reaper>,
}

impl Reclaimer {
    pub(super) fn new(
        ctx: &Rc<Context>,
        index: &Rc<BlockIndex>,
        log: &Rc<Log>,
        reader: &Rc<Reader>,
        writer: &Rc<Writer>,
        blobs: &BlobFiles,
    ) -> Self {
        let parts = || (ctx.clone(), index.clone(), log.clone(), reader.clone(), writer.clone());
        let compactor = Rc::new(Compactor::new(parts()));
        let reaper = Rc::new(Reaper::new(ctx, log, blobs.garbage.clone()));
        let evictor = Evictor::new(parts(), compactor.clone(), reaper.clone());
        let (ctx, index, log) = (ctx.clone(), index.clone(), log.clone());
        let (should_tidy, sealed_survivors_at) = Default::default();
        Self { ctx, index, log, should_tidy, sealed_survivors_at, compactor, evictor, reaper }
    }

    /// Wakes the background tasks, so that they see that the shard is stopping.
    pub(super) fn wake(&self) {
        self.ctx.wake_compactor();
        self.reaper.garbage.added.notify_one();
    }

    /// Reclaims all space that is worth it.
    pub async fn compact(&self) -> Result<()> {
        self.ctx.check_changeable()?;
        self.compactor.retry_stuck_segments();
        self.reaper.reap().await?;
        self.tidy(Goal::Thorough, |_| true).await
    }

    /// Each backup seals the open segments, however little they hold. This keeps those from piling up.
    pub(super) async fn merge_before_backup(&self) -> Result<()> {
        for dir in (0..self.ctx.dirs.roots.len()).filter(|_| !self.ctx.settings.is_read_only) {
            if Candidates::of(&self.ctx).small_segments(dir).len() >= SMALL_SEGMENTS_BEFORE_BACKUP {
                self.compactor.merge_small_segments(dir, Goal::Tidy.allowance(&self.ctx)).await?;
            }
        }
        Ok(())
    }

    /// Waits until a cache's files are within its quota, which has just changed.
    pub async fn fit_quota(&self) -> Result<()> {
        let (space, full_size) = (&self.ctx.dirs.space, self.ctx.full_segment_size());
        self.seal(self.log.writers(), |open| open.len.get() > full_size + PAGE as u64).await?;
        for dir in 0..self.ctx.dirs.roots.len() {
            self.ctx.allocator.shrink_reserve(dir, full_size).await?;
        }
        let message = "the blocks that cannot be evicted exceed the new quota";
        let fits = async || match space.used() <= space.quota() {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::DiskFull, message)),
        };
        self.ctx.with_reclaim(fits).await
    }

    /// The background tasks must have ended. A failure here loses nothing, so it does not fail the stop.
    pub(super) async fn tidy_before_close(&self) {
        self.ctx.stopping.set(false);
        if let Err(error) = self.tidy(Goal::Tidy, |_| true).await {
            tracing::warn!(%error, "some garbage stays until the next open");
        }
    }

    pub(super) async fn tidy_when_quiet(&self, clock: &dyn Clock) {
        loop {
            self.index.discards.wait_for_lull(|| clock.sleep(QUIET_PERIOD)).await;
            self.should_tidy.set(true);
            self.ctx.wake_compactor();
        }
    }

    async fn tidy_if_quiet(&self) -> Result<bool> {
        if self.should_tidy.take() {
            let live: u64 =
                self.ctx.segments.borrow().iter().map(|(_, it)| it.live_bytes.get()).sum();
            self.tidy(Goal::Tidy, |open| open.len.get() > FIRST_SEGMENT_BYTES.max(2 * live))
                .await?;
        }
        Ok(false)
    }

    /// Seals the open segments that are wasteful, compacts, merges, and cuts the reserves down.
    async fn tidy(&self, goal: Goal, is_wasteful: impl Fn(&Segment) -> bool) -> Result<()> {
        self.seal(self.log.writers(), &is_wasteful).await?;
        self.compactor.compact(goal).await?;
        let dirs = 0..self.ctx.dirs.roots.len();
        for dir in dirs.clone() {
            self.compactor.merge_small_segments(dir, goal.allowance(&self.ctx)).await?;
        }
        self.seal(self.log.writers(), &is_wasteful).await?;
        for dir in dirs {
            self.compactor.shrink_reserve(dir).await?;
        }
        Ok(())
    }

    /// Seals the open segments that hold space back, and says whether there were any.
    async fn seal(
        &self,
        log_writers: impl Iterator<Item = &LogWriter>,
        is_wasteful: impl Fn(&Segment) -> bool,
    ) -> Result<bool> {
        let mut has_sealed = false;
        for log_writer in log_writers {
            log_writer.wait_for_seals().await;
            if log_writer.is_holding_back(&is_wasteful) {
                log_writer.seal().await?;
                self.ctx.pressure.note_gain();
                has_sealed = true;
            }
        }
        Ok(has_sealed)
    }

    pub(super) fn after_seal(&self, is_sealed: bool) {
        if !is_sealed {
            return self.compactor.stalled.notify_one();
        }
        self.ctx.check_headroom();
        if Candidates::of(&self.ctx).next(Goal::KeepUp).is_some() {
            self.ctx.wake_compactor();
        }
    }

    pub(super) async fn keep_compacting(&self, copies: &dyn Copies) {
        while !self.ctx.stopping.get() {
            self.reaper.release_kept();
            self.answer_requests(copies).await;
            let mut has_freed = false;
            for outcome in [
                self.evictor.regain_headroom(copies).await,
                self.compactor.compact(Goal::KeepUp).await,
                self.tidy_if_quiet().await,
            ] {
                has_freed |= outcome.unwrap_or_else(|error| {
                    tracing::warn!(%error, "compaction has paused");
                    self.ctx.count_error(&error);
                    if error.kind() != ErrorKind::DiskFull {
                        self.compactor.stalled.notify_one();
                    }
                    false
                });
            }
            if has_freed {
                continue;
            }
            self.ctx.pressure.compactors[self.ctx.shard].notified().await;
        }
    }

    pub(super) async fn retry_compaction(&self, clock: &dyn Clock) {
        let mut delay = FIRST_RETRY;
        loop {
            self.compactor.stalled.notified().await;
            clock.sleep(delay).await;
            delay = LAST_RETRY.min(2 * delay);
            self.compactor.retry_stuck_segments();
            self.log.writers().for_each(LogWriter::retry_seals);
            self.ctx.wake_compactor();
            self.reaper.garbage.added.notify_one();
        }
    }

    pub(super) async fn keep_reaping(&self) {
        while !self.ctx.stopping.get() {
            self.reaper.garbage.added.notified().await;
            if let Err(error) = self.reaper.reap().await {
                tracing::warn!(%error, "an unused file stays for now");
                self.compactor.stalled.notify_one();
                self.ctx.count_error(&error);
            }
        }
    }

    /// Frees some space, if a writer is waiting for it and this shard can.
    async fn answer_requests(&self, copies: &dyn Copies) {
        let (pressure, shard) = (&self.ctx.pressure, self.ctx.shard);
        if let Some(request) = pressure.unanswered(shard) {
            if let Err(error) = self.free_some_space(copies).await {
                self.ctx.count_error(&error);
                self.ctx.stop_offering_evictions();
                tracing::warn!(%error, "the disk is full, and no space could be reclaimed");
            }
            pressure.answer(shard, request);
        }
    }

    /// Frees what is left of the survivors' segments, which puts cannot use. Compaction may then merge
    /// them into a new one, so this is not repeated until something has changed.
    async fn seal_survivors(&self) -> Result<bool> {
        let writes = Some(self.log.changes.iter().map(LogWriter::writes_started).sum());
        let is_news = self.sealed_survivors_at.replace(writes) != writes;
        self.seal(self.log.survivors.iter(), |_| is_news).await
    }

    async fn free_some_space(&self, copies: &dyn Copies) -> Result<()> {
        // A writer comes before a backup.
        self.ctx.dirs.keeps_cut.store(false, SeqCst);
        self.reaper.reap().await?;
        let _guard = self.compactor.lock.lock().await;
        for log_writer in self.log.writers() {
            log_writer.wait_for_seals().await;
        }
        match self.evictor.reclaim_cache(copies).await {
            Ok(true) => return Ok(()),
            // The steps below refill the reserve, whose lack may have caused this error.
            Err(error) if error.kind() != ErrorKind::DiskFull => return Err(error),
            _ => {}
        }
        let most_gainful = || Candidates::of(&self.ctx).most_gainful(GAIN_FRACTION);
        let is_wasteful = |open: &Segment| {
            open.dead_bytes()
                >= MIN_OPEN_GARBAGE_BYTES.max(open.written_bytes.get() / GAIN_FRACTION)
        };
        if most_gainful().is_none()
            && !self.seal(self.log.writers(), is_wasteful).await?
            && !self.seal_survivors().await?
        {
            let all: u64 = self.ctx.all_segments().iter().map(|segment| segment.len.get()).sum();
            return match Candidates::of(&self.ctx).keeping_tombstones(all / GAIN_FRACTION) {
                Some(victim) => self.compactor.compact_or_skip(&victim).await,
                None => self.compactor.merge_for_space().await,
            };
        }
        match most_gainful() {
            Some(victim) => self.compactor.compact_or_skip(&victim).await,
            None => Ok(()),
        }
    }
}
