//! The log: appending records to segments, and making them durable.
//!
//! [`Log`] owns two [`LogWriter`]s for each directory, for changes and for compaction's survivors, and a cache's
//! journal. A record can be read as soon as it has been appended. It is durable once [`LogWriter::commit`] has
//! returned, which is the only place where a record is synced.
//!
//! The writer and compaction append, and the reader looks here for bytes that are not in the file yet.

pub(super) mod batch;
pub(super) mod grant;
pub(super) mod journal;
mod pause;
pub(super) mod writer;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;

use self::grant::Allowance;
use self::journal::Journal;
use self::writer::{Contents, LogWriter};
use super::context::Context;
use super::format::{Namespace, Record};
use super::placement::Slot;
use super::settings::Durability;
use super::space::Priority;
use crate::io::Clock;
use crate::{ErrorKind, Result};

/// A cache that has had no removal or replacement for this long survives a power loss warm. The
/// next one then waits for a sync.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

pub(crate) struct Log {
    ctx: Rc<Context>,
    /// Both have one per directory. Each takes no space until it is written to.
    pub(super) changes: Vec<LogWriter>,
    pub(super) survivors: Vec<LogWriter>,
    pub(super) journal: Journal,
    /// There is something to sync at the next interval.
    pub(super) changed: Notify,
    /// Some put or removal was appended, and then failed.
    pub(super) has_failed_change: Arc<AtomicBool>,
}

impl Log {
    pub(super) fn new(ctx: &Rc<Context>) -> Self {
        let [changes, survivors] = [Contents::Changes, Contents::Survivors].map(|contents| {
            Vec::from_iter(
                (0..ctx.dirs.roots.len()).map(|dir| LogWriter::new(ctx.clone(), dir, contents)),
            )
        });
        let (journal, (changed, has_failed_change)) =
            (Journal::new(ctx.clone()), Default::default());
        Self { ctx: ctx.clone(), changes, survivors, journal, changed, has_failed_change }
    }

    pub(super) fn writers(&self) -> impl Iterator<Item = &LogWriter> {
        self.changes.iter().chain(&self.survivors)
    }

    pub(super) fn writers_in(&self, dir: usize) -> impl Iterator<Item = &LogWriter> {
        [&self.changes[dir], &self.survivors[dir]].into_iter()
    }

    /// Waits until all changes so far are on the device, durably if the store is persistent.
    pub async fn flush(&self) -> Result<()> {
        let outcome = self.commit().await;
        self.journal.retire_entries().await;
        outcome
    }

    /// Commits in every directory, and releases the journal's entries without retiring the journal.
    pub(super) async fn commit(&self) -> Result<()> {
        let invalidations = self.journal.added();
        let outcomes = join_all(self.writers().map(LogWriter::commit)).await;
        if outcomes.iter().all(Result::is_ok) {
            self.journal.release(invalidations);
        }
        match self.ctx.settings.durability {
            // In this mode, each change that a failed directory lost has already failed for its own
            // caller.
            Durability::Always
                if self.ctx.dirs.healthy_slot(Slot { dir: 0, sub_dir: 0 }).is_ok() =>
            {
                Ok(())
            }
            _ => outcomes.into_iter().collect(),
        }
    }

    /// Commits in every directory that has not failed. [`Context::may_free`] protects the files
    /// that a failed one may need.
    pub(super) async fn make_durable(&self) -> Result<()> {
        if !self.ctx.is_persistent() {
            return Ok(());
        }
        let outcomes = join_all(self.writers().map(LogWriter::commit)).await;
        let is_healthy = |(it, _): &(&LogWriter, _)| self.ctx.dirs.failure(it.dir).is_none();
        self.writers().zip(outcomes).filter(is_healthy).try_for_each(|(_, outcome)| outcome)
    }

    pub(super) async fn commit_change(&self, dir: usize) -> Result<()> {
        // Boxed, since every put's future would otherwise have its size.
        let outcome = Box::pin(self.changes[dir].commit()).await;
        outcome.inspect_err(|_| {
            self.has_failed_change.store(true, Release);
            self.changes.iter().for_each(|log_writer| log_writer.grant.revoke());
        })
    }

    /// One for each directory.
    pub(super) fn allowances(&self) -> Vec<Allowance> {
        self.changes.iter().map(|log_writer| log_writer.grant.allowance.clone()).collect()
    }

    /// A put that failed is in no index, and may be on disk all the same.
    pub fn may_have_failed_puts(&self) -> bool {
        self.has_failed_change.load(Acquire) || self.ctx.has_failed_dir()
    }

    /// Returns a log writer that has capacity for a record that reclaiming writes. The caller must
    /// push it before any await. On a full disk all records share one log, which needs the least space.
    pub(super) async fn writer_for_reclaim(
        &self,
        record: &Record<'_>,
        priority: Priority,
    ) -> Result<&LogWriter> {
        let logs = if priority == Priority::Normal { &self.survivors } else { &self.changes };
        self.writer_with_capacity(logs, record, priority).await
    }

    async fn writer_with_capacity<'a>(
        &self,
        logs: &'a [LogWriter],
        record: &Record<'_>,
        priority: Priority,
    ) -> Result<&'a LogWriter> {
        let slot = self.ctx.settings.placement.slot(record.id);
        let in_dir = async |slot: Slot| {
            let log_writer = &logs[slot.dir];
            log_writer.make_capacity(record, priority).await.map(|()| log_writer)
        };
        self.ctx.dirs.with_failover(slot, in_dir).await
    }

    /// Finds capacity on a full disk. Garbage is reclaimed first. Only then may a put take a
    /// smaller segment, or a removal the part of the reserve that is kept for compaction.
    pub(super) async fn find_capacity(&self, record: &Record<'_>) -> Result<&LogWriter> {
        let (priority, last_resort) = match (record.put, record.namespace) {
            (Some(_), Namespace::User) => (Priority::Normal, Priority::AnySize),
            // The engine's own state counts as a removal: it is small, and must be written before a
            // stream's blocks can be removed.
            _ => (Priority::Removal, Priority::Compaction(0)),
        };
        let attempt = async || self.writer_with_capacity(&self.changes, record, priority).await;
        match self.ctx.with_reclaim(attempt).await {
            Err(error) if error.kind() == ErrorKind::DiskFull => {
                self.writer_with_capacity(&self.changes, record, last_resort).await
            }
            outcome => outcome,
        }
    }

    pub(super) async fn sync_after_changes(&self, clock: &dyn Clock, interval: Duration) {
        loop {
            self.changed.notified().await;
            clock.sleep(interval).await;
            // Later calls report a directory that has failed. Any other cause may pass.
            if let Err(error) = self.commit().await {
                self.ctx.count_error(&error);
                if !self.ctx.has_failed_dir() {
                    self.changed.notify_one();
                }
            }
        }
    }

    /// Commits when the journal is half full, because a change that found it full would have to
    /// wait.
    pub(super) async fn empty_journal_early(&self) {
        loop {
            self.journal.wait_until_half_full().await;
            // A failure is reported to the next caller that needs a commit.
            let _ = self.commit().await;
        }
    }

    pub(super) async fn retire_journal_when_quiet(&self, clock: &dyn Clock) {
        while !self.ctx.has_failed_dir() {
            self.journal.wait_until_needed().await;
            let invalidations = self.journal.added();
            clock.sleep(QUIET_PERIOD).await;
            if self.journal.added() == invalidations {
                // A failure is reported to the next caller that needs a commit.
                let _ = self.flush().await;
            }
        }
    }
}
