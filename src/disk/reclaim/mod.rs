//! Getting disk space back, in the background and when a writer finds the disk full.
//!
//! [`Reclaimer`] runs three parts: the [`Compactor`] rewrites segments, the [`Evictor`] drops a cache's cold
//! blocks, and the [`Reaper`] deletes unused blob files. No file is deleted until whatever replaced its
//! records is durable and the shard's reads of it have ended. The compactor's lock lets one segment be
//! rewritten at a time.
//!
//! The disk store runs the background tasks, and repair calls the compactor.

pub(super) mod compaction;
pub(super) mod eviction;
mod reaper;

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use self::compaction::Compactor;
use self::eviction::{Copies, Evictor};
use self::reaper::Reaper;
use super::blob::BlobFiles;
use super::context::Context;
use super::index::BlockIndex;
use super::log::Log;
use super::log::writer::LogWriter;
use super::read::Reader;
use super::segment::Segment;
use super::write::Writer;
use crate::arena::PAGE;
use crate::io::Clock;
use crate::{ErrorKind, Result};

/// Compaction that has failed is tried again after a delay that doubles between these.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);
/// A segment is worth compacting if that frees this fraction of it, and more than a new one's headers.
const GAIN_FRACTION: u64 = 16;
/// Sealing an open segment costs a few pages, so it must hold this much garbage.
const MIN_OPEN_GARBAGE_BYTES: u64 = 8 * PAGE as u64;

pub(crate) struct Reclaimer {
    ctx: Rc<Context>,
    log: Rc<Log>,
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
        Self { ctx: ctx.clone(), log: log.clone(), compactor, evictor, reaper }
    }

    /// Wakes the background tasks, so that they see that the shard is stopping.
    pub(super) fn wake(&self) {
        self.ctx.wake_compactor();
        self.reaper.garbage.added.notify_one();
    }

    /// Reclaims the space that is due now.
    pub async fn compact(&self) -> Result<()> {
        self.ctx.check_changeable()?;
        self.compactor.retry_stuck_segments();
        join_all(self.log.log_writers.iter().map(|log_writer| log_writer.wait_for_seals())).await;
        self.reaper.reap().await?;
        self.compactor.compact_due().await.map(drop)
    }

    pub(super) fn after_seal(&self, is_sealed: bool) {
        if !is_sealed {
            return self.compactor.stalled.notify_one();
        }
        self.ctx.check_headroom();
        if self.compactor.assess().is_some() {
            self.ctx.wake_compactor();
        }
    }

    pub(super) async fn keep_compacting(&self, copies: &dyn Copies) {
        while !self.ctx.stopping.get() {
            self.answer_requests(copies).await;
            let mut has_freed = false;
            for outcome in
                [self.evictor.regain_headroom(copies).await, self.compactor.compact_due().await]
            {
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
            self.log.log_writers.iter().for_each(LogWriter::retry_seals);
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

    async fn free_some_space(&self, copies: &dyn Copies) -> Result<()> {
        self.reaper.reap().await?;
        let _guard = self.compactor.lock.lock().await;
        for log_writer in &self.log.log_writers {
            log_writer.wait_for_seals().await;
        }
        match self.evictor.reclaim_cache(copies).await {
            Ok(true) => return Ok(()),
            // The steps below refill the reserve, whose lack may have caused this error.
            Err(error) if error.kind() != ErrorKind::DiskFull => return Err(error),
            _ => {}
        }
        if self.compactor.most_gainful(GAIN_FRACTION).is_none() {
            let mut has_sealed = false;
            for log_writer in &self.log.log_writers {
                let is_wasteful = |segment: &Segment| {
                    let least =
                        MIN_OPEN_GARBAGE_BYTES.max(segment.written_bytes.get() / GAIN_FRACTION);
                    segment.dead_bytes() >= least
                };
                if log_writer.is_holding_back(is_wasteful) {
                    log_writer.seal().await?;
                    self.ctx.pressure.note_gain();
                    has_sealed = true;
                }
            }
            if !has_sealed {
                return self.compactor.merge_small_segments().await;
            }
        }
        match self.compactor.most_gainful(GAIN_FRACTION) {
            Some(victim) => self.compactor.compact_or_skip(&victim).await,
            None => Ok(()),
        }
    }
}
