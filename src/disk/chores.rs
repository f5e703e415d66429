//! The work that a disk store does unasked, and how it ends.

use std::time::Duration;

use futures_lite::future::or;
use futures_util::future::{join, join_all, pending};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::eviction::Copies;
use super::lane::Lane;
use super::placement::Slot;
use super::{DiskStore, Durability};
use crate::barrier::Barrier;
use crate::io::Clock;
use crate::{ErrorKind, Result};

/// Compaction that has failed is tried again after a delay that doubles between these.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

/// A cache that has had no removal or replacement for this long survives a power loss warm. The
/// next one then waits for a sync.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

impl DiskStore {
    /// Waits for the other shards to recover, runs the store for as long as `requests` does, and
    /// then leaves it whole on disk.
    pub async fn run(
        &self,
        clock: &dyn Clock,
        copies: &dyn Copies,
        barrier: &Barrier,
        requests: impl Future<Output = ()>,
    ) -> Result<()> {
        // In these sets, a task costs nothing until it is woken.
        let plumbing = FuturesUnordered::new();
        for lane in &self.lanes {
            plumbing.push(lane.land_writes().boxed_local());
            plumbing.push(lane.seal_segments(|is_sealed| self.after_seal(is_sealed)).boxed_local());
        }
        if let Durability::Interval(interval) = self.site.settings.durability {
            plumbing.push(self.sync_after_changes(clock, interval).boxed_local());
        }
        plumbing.push(self.retry_compaction(clock).boxed_local());
        plumbing.push(self.empty_journal_early().boxed_local());
        plumbing.push(self.retire_journal_when_quiet(clock).boxed_local());
        let chores = FuturesUnordered::from_iter([
            self.keep_compacting(copies).boxed_local(),
            self.keep_reaping().boxed_local(),
        ]);

        let requests = requests.map(|()| {
            self.stopping.set(true);
            self.site.wake_compactor();
            self.own_files.garbage.added.notify_one();
        });
        let life = async {
            // Until every shard has counted its files, the quota has room that is not there.
            barrier.wait().await?;
            if self.site.settings.is_cache {
                self.start_cache(barrier, self.superseded.take()).await?;
            } else if self.site.store.doubts.eras.void_before > 0 {
                // A cache of format 1 has void blocks, and does not remember that it is a cache.
                self.drop_stale_blocks(&self.superseded.take()).await;
            }
            if self.site.settings.is_read_only {
                requests.await;
                return Ok(());
            }
            join(requests, chores.count()).await;
            self.close().await
        };
        or(life, plumbing.count().then(|_| pending())).await
    }

    /// Waits until all changes so far are on the device, durably if the store is persistent.
    pub async fn flush(&self) -> Result<()> {
        let outcome = self.commit().await;
        self.journal.retire_entries().await;
        outcome
    }

    /// The same, but it leaves the journal in use.
    pub(super) async fn commit(&self) -> Result<()> {
        let invalidations = self.journal.added();
        let outcomes = join_all(self.lanes.iter().map(|lane| lane.commit())).await;
        if outcomes.iter().all(Result::is_ok) {
            self.journal.release(invalidations);
        }
        match self.site.settings.durability {
            // Each change that a failed directory lost was refused to its own caller.
            Durability::Always
                if self.site.store.healthy_slot(Slot { dir: 0, sub_dir: 0 }).is_ok() =>
            {
                Ok(())
            }
            _ => outcomes.into_iter().collect(),
        }
    }

    /// Reclaims the space that is due now.
    pub async fn compact(&self) -> Result<()> {
        self.site.check_changeable()?;
        self.retry_stuck_segments();
        join_all(self.lanes.iter().map(|lane| lane.wait_for_seals())).await;
        self.reap().await?;
        self.compact_due().await.map(drop)
    }

    /// Commits in every directory but those that have failed, which [`may_free`](Self::may_free) sees.
    pub(super) async fn make_durable(&self) -> Result<()> {
        if !self.site.is_persistent() {
            return Ok(());
        }
        let outcomes = join_all(self.lanes.iter().map(|lane| lane.commit())).await;
        let is_healthy = |(dir, _): &(usize, _)| self.site.store.failure(*dir).is_none();
        outcomes.into_iter().enumerate().filter(is_healthy).try_for_each(|(_, outcome)| outcome)
    }

    fn after_seal(&self, is_sealed: bool) {
        if !is_sealed {
            return self.compaction.stalled.notify_one();
        }
        self.mind_headroom();
        if self.assess().is_some() {
            self.site.wake_compactor();
        }
    }

    async fn keep_compacting(&self, copies: &dyn Copies) {
        while !self.stopping.get() {
            self.answer_appeals(copies).await;
            let mut has_freed = false;
            for outcome in [self.regain_headroom(copies).await, self.compact_due().await] {
                has_freed |= outcome.unwrap_or_else(|error| {
                    tracing::warn!(%error, "compaction has paused");
                    self.count_error(&error);
                    if error.kind() != ErrorKind::DiskFull {
                        self.compaction.stalled.notify_one();
                    }
                    false
                });
            }
            if has_freed {
                continue;
            }
            self.site.store.compactors[self.site.shard].notified().await;
        }
    }

    async fn retry_compaction(&self, clock: &dyn Clock) {
        let mut delay = FIRST_RETRY;
        loop {
            self.compaction.stalled.notified().await;
            clock.sleep(delay).await;
            delay = LAST_RETRY.min(2 * delay);
            self.retry_stuck_segments();
            self.lanes.iter().for_each(Lane::retry_seals);
            self.site.wake_compactor();
            self.own_files.garbage.added.notify_one();
        }
    }

    /// A change that found the journal full would have to wait for the commit.
    async fn empty_journal_early(&self) {
        loop {
            self.journal.wait_until_half_full().await;
            // A failure is reported to the next caller that needs a commit.
            let _ = self.commit().await;
        }
    }

    async fn retire_journal_when_quiet(&self, clock: &dyn Clock) {
        while !self.has_failed_dir() {
            self.journal.wait_until_needed().await;
            let invalidations = self.journal.added();
            clock.sleep(QUIET_PERIOD).await;
            if self.journal.added() == invalidations {
                // A failure is reported to the next caller that needs a commit.
                let _ = self.flush().await;
            }
        }
    }

    async fn keep_reaping(&self) {
        while !self.stopping.get() {
            self.own_files.garbage.added.notified().await;
            if let Err(error) = self.reap().await {
                tracing::warn!(%error, "an unused file stays for now");
                self.compaction.stalled.notify_one();
                self.count_error(&error);
            }
        }
    }

    /// Deletes own files that nothing needs, once what replaced them is durable.
    pub(super) async fn reap(&self) -> Result<()> {
        let _turn = self.reap_turn.lock().await;
        let garbage = &self.own_files.garbage.files;
        let files = garbage.take();
        if files.is_empty() {
            return Ok(());
        }
        if let Err(error) = self.make_durable().await {
            garbage.borrow_mut().extend(files);
            return Err(error);
        }
        let removals = files.into_iter().map(async |file| {
            self.site.descriptors.close(file.name);
            if self.site.store.check_in_place(file.dir).is_ok()
                && self.may_free(file.dir, file.name)
            {
                if let Err(error) = self.site.io.remove(&file.path).await {
                    garbage.borrow_mut().push(file);
                    return Err(error);
                }
                drop(file.allotment);
                self.site.store.relief.note_gain();
            }
            Ok(())
        });
        join_all(removals).await.into_iter().collect()
    }

    async fn sync_after_changes(&self, clock: &dyn Clock, interval: Duration) {
        loop {
            self.changed.notified().await;
            clock.sleep(interval).await;
            // Later calls report a directory that has failed. Any other cause may pass.
            if let Err(error) = self.commit().await {
                self.count_error(&error);
                if !self.has_failed_dir() {
                    self.changed.notify_one();
                }
            }
        }
    }

    async fn close(&self) -> Result<()> {
        if !self.site.is_persistent() {
            return Ok(());
        }
        let sealed: Result<()> =
            Result::from_iter(join_all(self.lanes.iter().map(|lane| lane.seal())).await);
        // What a failed directory has lost is in doubt whatever the others say.
        let finished = match self.make_durable().await {
            Ok(()) => self.site.store.finish_shard(&self.site).await,
            unsettled => unsettled,
        };
        sealed.and(finished).and(self.reap().await)
    }
}
