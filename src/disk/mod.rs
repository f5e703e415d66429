//! Spark's DiskStore for one shard: blocks packed into segments, or in files of their own.
//!
//! [`DiskStore`] connects the parts below and runs their background tasks. Each part imports only those
//! that are listed before it.
//!
//! | Part | Job |
//! |---|---|
//! | `format`, `placement`, `settings` | The bytes of the files, where an id belongs, and the configuration |
//! | `space`, `dirs` | The quota and the directories, which all shards share |
//! | `segment`, `published`, `file_cache`, `context`, `blob` | One shard's files and I/O |
//! | `index`, `log` | Where each block is, and appending records |
//! | `read`, `pacer`, `write`, `claims`, `admission` | Gets, puts and removals |
//! | `reclaim` | Compaction, eviction and deletion |
//! | `recovery` | Opening and repair |
//! | `backup` | Copying the store while it runs. It drives the whole [`DiskStore`]. |
//!
//! Only the shard that owns a `DiskStore` calls it, on its own thread. Callers' threads use [`DiskView`] and
//! [`Claims`].

mod admission;
mod backup;
mod blob;
mod claims;
mod context;
mod dirs;
mod file_cache;
mod format;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod index;
mod log;
mod pacer;
mod placement;
mod published;
mod read;
mod reclaim;
mod recovery;
mod segment;
mod settings;
mod space;
mod write;

use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::or;
use futures_util::future::{join, join_all, pending};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use self::admission::Admission;
pub use self::backup::Backup;
pub(crate) use self::backup::{Cut, Destination};
use self::blob::BlobFiles;
pub(crate) use self::blob::FileWriter;
pub(crate) use self::claims::Claims;
use self::context::Context;
pub(crate) use self::dirs::manifests::remembered_quota;
pub(crate) use self::format::Serial;
pub(crate) use self::format::names::is_safe_file_name;
use self::index::BlockIndex;
pub(crate) use self::index::{Name, Staged};
use self::log::Log;
pub(crate) use self::placement::Placement;
use self::read::Reader;
pub(crate) use self::read::{DiskView, Found, Lease, Loaded, Located};
use self::reclaim::Reclaimer;
pub(crate) use self::reclaim::eviction::Copies;
use self::recovery::Recovery;
pub(crate) use self::recovery::open::Store;
pub(crate) use self::settings::{DiskSettings, Durability, MIN_QUOTA_BYTES_PER_LOG_WRITER};
pub(crate) use self::write::Attributes;
use self::write::Writer;
use crate::barrier::Barrier;
use crate::expiry::Calendar;
use crate::io::{Clock, Io};
use crate::limits::{FULL_SIZE_SHARDS, within};
use crate::stats::Latency;
use crate::{Error, Result};

pub(crate) struct DiskStore {
    ctx: Rc<Context>,
    pub index: Rc<BlockIndex>,
    pub log: Rc<Log>,
    pub reader: Rc<Reader>,
    pub writer: Rc<Writer>,
    pub admission: Admission,
    pub reclaimer: Reclaimer,
    pub recovery: Recovery,
}

impl DiskStore {
    /// Recovers this shard's part of `store`. Nothing else works until [`run`](Self::run) is polled.
    pub async fn open(
        shard: usize,
        settings: DiskSettings,
        store: Arc<Store>,
        io: Io,
        clock: Rc<dyn Clock>,
        hasher: ahash::RandomState,
        calendar: Calendar,
    ) -> Result<Self> {
        let (dirs, pressure) = (store.dirs.clone(), store.pressure.clone());
        let buffers = store.buffers[shard % store.buffers.len()].clone();
        let ctx = Rc::new(Context::new(shard, settings, dirs, pressure, buffers, io, clock));
        let index = Rc::new(BlockIndex::new(&ctx, hasher.clone(), calendar));
        let (log, blobs) = (Rc::new(Log::new(&ctx)), Rc::new(BlobFiles::new(ctx.clone())));
        let reader = Rc::new(Reader::new(ctx.clone(), index.clone(), log.clone()));
        let writer = Rc::new(Writer::new(ctx.clone(), index.clone(), log.clone(), blobs.clone()));
        let reclaimer = Reclaimer::new(&ctx, &index, &log, &reader, &writer, &blobs);
        let recovery = {
            let (ctx, index, log, writer) =
                (ctx.clone(), index.clone(), log.clone(), writer.clone());
            Recovery::new(ctx, index, log, writer, blobs, reclaimer.compactor.clone(), store)
        };
        let admission = Admission::new(ctx.clone(), index.clone());
        let disk = Self { ctx, index, log, reader, writer, admission, reclaimer, recovery };
        disk.recovery.recover(hasher).await?;
        Ok(disk)
    }

    /// What callers' threads need in order to read, and to claim space.
    pub fn for_callers(&self) -> (DiskView, Claims) {
        let (settings, dirs) = (self.ctx.settings, self.ctx.dirs.clone());
        let (allowances, has_failed_change) =
            (self.log.allowances(), self.log.has_failed_change.clone());
        let claims = Claims { settings, dirs, allowances, has_failed_change };
        (DiskView::new(&self.ctx, self.index.locations.clone()), claims)
    }

    pub fn count_error(&self, error: &Error) {
        self.ctx.count_error(error);
    }

    /// Waits for the other shards to recover, runs the store for as long as `requests` does, and
    /// then leaves it whole on disk.
    pub async fn run(
        &self,
        copies: &dyn Copies,
        barrier: &Barrier,
        requests: impl Future<Output = ()>,
    ) -> Result<()> {
        // In these sets, a task costs nothing until it is woken.
        let (log_tasks, clock) = (FuturesUnordered::new(), &*self.ctx.clock);
        for log_writer in self.log.writers() {
            log_tasks.push(log_writer.complete_writes().boxed_local());
            let after_seal = |is_sealed| self.reclaimer.after_seal(is_sealed);
            log_tasks.push(log_writer.seal_segments(after_seal).boxed_local());
        }
        if let Durability::Interval(interval) = self.ctx.settings.durability {
            log_tasks.push(self.log.sync_after_changes(clock, interval).boxed_local());
        }
        log_tasks.push(self.reclaimer.retry_compaction(clock).boxed_local());
        log_tasks.push(self.reclaimer.tidy_when_quiet(clock).boxed_local());
        if self.ctx.shard < FULL_SIZE_SHARDS {
            log_tasks.push(self.ctx.buffers.release_when_idle(clock).boxed_local());
        }
        log_tasks.push(self.log.empty_journal_early().boxed_local());
        log_tasks.push(self.log.retire_journal_when_quiet(clock).boxed_local());
        let background = FuturesUnordered::from_iter([
            self.reclaimer.keep_compacting(copies).boxed_local(),
            self.reclaimer.keep_reaping().boxed_local(),
        ]);

        let requests = requests.map(|()| {
            self.ctx.stopping.set(true);
            self.reclaimer.wake();
        });
        let life = async {
            // The quota's total is too low until every shard has counted its files.
            barrier.wait().await?;
            if self.ctx.settings.is_cache {
                self.recovery.start_cache(barrier).await?;
            } else if self.recovery.has_void_blocks() {
                // A cache of format 1 has void blocks, and does not remember that it is a cache.
                self.recovery.drop_stale_blocks().await;
            }
            if self.ctx.settings.is_read_only {
                requests.await;
                return Ok(());
            }
            join(requests, background.count()).await;
            self.close().await
        };
        or(life, log_tasks.count().then(|_| pending())).await
    }

    async fn close(&self) -> Result<()> {
        if !self.ctx.is_persistent() {
            return Ok(());
        }
        self.reclaimer.tidy_before_close().await;
        let seals = self.log.writers().map(|log_writer| log_writer.seal());
        let sealed: Result<()> = join_all(seals).await.into_iter().collect();
        if self.ctx.settings.is_cache
            && let Err(error) = recovery::history::save(&self.ctx, &self.index).await
        {
            tracing::warn!(%error, "the cache's history is lost");
        }
        // A failed directory does not prevent a clean stop, since its changes are in doubt either
        // way.
        let finished = match self.log.make_durable().await {
            Ok(()) => self.ctx.dirs.finish_shard(&self.ctx.io, &self.ctx.buffers).await,
            unsettled => unsettled,
        };
        sealed.and(finished).and(self.reclaimer.reaper.reap().await)
    }

    /// Changes a cache's quota for all shards, and for later opens. Each shard must then
    /// [fit](Reclaimer::fit_quota) into it.
    pub async fn set_quota(&self, quota: u64) -> Result<()> {
        let Context { settings, dirs, io, buffers, .. } = &*self.ctx;
        self.ctx.check_changeable()?;
        // The journals keep the size that they were made with.
        let journals = log::journal::journal_len(*settings) * settings.placement.shards as u64;
        within("the disk quota", quota, settings.least_quota().max(8 * journals)..=u64::MAX)?;
        dirs.update_manifest(io, buffers, |manifest| manifest.cache.quota = Some(quota)).await?;
        dirs.space.set_quota(quota, settings.segment_size_at(quota));
        Ok(())
    }

    pub fn is_persistent(&self) -> bool {
        self.ctx.is_persistent()
    }

    /// A version above all that this shard has given out, in memory or on disk.
    pub fn next_version(&self) -> Serial {
        self.ctx.next_serial()
    }

    /// For each directory, the latency of this shard's reads and of its syncs.
    pub fn latency(&self) -> Vec<[Latency; 2]> {
        let (reads, syncs) = (self.ctx.reads.borrow(), self.ctx.syncs.borrow());
        reads.iter().zip(&*syncs).map(|(reads, syncs)| [reads.clone(), syncs.clone()]).collect()
    }
}

impl Drop for DiskStore {
    fn drop(&mut self) {
        // The files outlive this shard, so they stay charged while other shards still write.
        let segments = self.ctx.segments.borrow();
        let owned = segments.iter().map(|(_, it)| &it.file).filter(|file| file.owner.is_some());
        owned.for_each(|file| file.allotment.abandon());
        self.index.abandon_blobs();
        self.ctx.stop_offering_evictions();
        self.ctx.pressure.answer(self.ctx.shard, u64::MAX);
    }
}
