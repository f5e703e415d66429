//! The work that a disk store does unasked, and how it ends.

use std::time::Duration;

use futures_lite::future::or;
use futures_util::future::{join, join_all, pending};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::eviction::Copies;
use super::placement::Slot;
use super::{DiskStore, Durability};
use crate::Result;
use crate::io::Clock;

impl DiskStore {
    /// Runs the store for as long as `requests` does, and then leaves it whole on disk.
    pub async fn run(
        &self,
        clock: &dyn Clock,
        copies: &dyn Copies,
        requests: impl Future<Output = ()>,
    ) -> Result<()> {
        // In these sets, a task costs nothing until it is woken.
        let plumbing = FuturesUnordered::new();
        for lane in &self.lanes {
            plumbing.push(lane.land_writes().boxed_local());
            plumbing.push(lane.seal_segments(|| self.after_seal()).boxed_local());
        }
        if let Durability::Interval(interval) = self.site.settings.durability {
            plumbing.push(self.sync_after_changes(clock, interval).boxed_local());
        }
        let chores = FuturesUnordered::from_iter([
            self.keep_compacting(copies).boxed_local(),
            self.keep_reaping().boxed_local(),
        ]);

        let requests = requests.map(|()| {
            self.stopping.set(true);
            self.site.wake_compactor();
            self.own_files.garbage.added.notify_one();
        });
        let life = join(requests, chores.count()).then(|_| self.close());
        or(life, plumbing.count().then(|_| pending())).await
    }

    /// Waits until all changes so far are on the device, durably if the store is persistent.
    pub async fn flush(&self) -> Result<()> {
        let outcomes = join_all(self.lanes.iter().map(|lane| lane.commit())).await;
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
        join_all(self.lanes.iter().map(|lane| lane.wait_for_seals())).await;
        self.reap().await?;
        self.compact_due().await.map(drop)
    }

    /// A commit fails only with its directory, which [`may_free`](Self::may_free) then sees.
    pub(super) async fn make_durable(&self) {
        if self.site.is_persistent() {
            join_all(self.lanes.iter().map(|lane| lane.commit())).await;
        }
    }

    fn after_seal(&self) {
        self.mind_headroom();
        if self.assess().is_some() {
            self.site.wake_compactor();
        }
    }

    async fn keep_compacting(&self, copies: &dyn Copies) {
        // Until every shard has counted its files, the quota has room that is not there.
        while !self.site.store.is_counted() && !self.stopping.get() {
            self.site.store.compactors[self.site.shard].notified().await;
        }
        while !self.stopping.get() {
            self.answer_appeals(copies).await;
            let mut has_freed = false;
            for outcome in [self.regain_headroom(copies).await, self.compact_due().await] {
                has_freed |= outcome.unwrap_or_else(|error| {
                    tracing::warn!(%error, "compaction has paused");
                    self.count_error(&error);
                    false
                });
            }
            if has_freed {
                continue;
            }
            self.site.store.compactors[self.site.shard].notified().await;
        }
    }

    async fn keep_reaping(&self) {
        while !self.stopping.get() {
            self.own_files.garbage.added.notified().await;
            if let Err(error) = self.reap().await {
                tracing::warn!(%error, "an unused file stays until the next open");
                self.count_error(&error);
            }
        }
    }

    /// Deletes own files that nothing needs, once what replaced them is durable.
    pub(super) async fn reap(&self) -> Result<()> {
        let _turn = self.reap_turn.lock().await;
        let files = self.own_files.garbage.files.take();
        if files.is_empty() {
            return Ok(());
        }
        self.make_durable().await;
        let removals = files.into_iter().map(async |file| {
            self.site.descriptors.close(file.name);
            if self.may_free(file.dir, file.name) {
                self.site.io.remove(&file.path).await?;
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
            // A failure stops writes to its directory, which later calls report.
            if let Err(error) = self.flush().await {
                self.count_error(&error);
            }
        }
    }

    async fn close(&self) -> Result<()> {
        if !self.site.is_persistent() {
            return Ok(());
        }
        join_all(self.lanes.iter().map(|lane| lane.seal()))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
        self.reap().await
    }
}
