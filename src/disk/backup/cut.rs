//! The instant that a backup holds, and each shard's part in it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use parking_lot::Mutex;

use crate::barrier::Barrier;
use crate::disk::DiskStore;
use crate::disk::context::Context;
use crate::disk::dirs::inventory;
use crate::disk::format::Serial;
use crate::disk::segment::{Phase, SegmentFile};
use crate::stats::FindingKind::LostRecords;
use crate::{Error, Result};

/// The segments that hold the whole store at one instant.
pub(crate) struct Cut {
    barrier: Barrier,
    segments: Mutex<BTreeMap<Serial, Arc<SegmentFile>>>,
}

impl Cut {
    pub(super) fn new(ctx: &Context) -> Self {
        Self { barrier: Barrier::new(ctx.settings.placement.shards), segments: Mutex::default() }
    }

    /// Releases the shards that wait for one which has failed.
    pub fn abort(&self, failure: &Error) {
        self.barrier.abort(failure.clone());
    }

    /// In the order of their serials.
    pub(super) fn segments(&self) -> Vec<Arc<SegmentFile>> {
        self.segments.lock().values().cloned().collect()
    }
}

impl DiskStore {
    /// Seals this shard's segments at the same instant as the others do, and adds them to `cut`.
    pub async fn join_cut(&self, cut: &Cut) -> Result<()> {
        let ctx = &self.ctx;
        // The backup would not show the loss, and so would bring back old values unannounced.
        if let Some(loss) = self.recovery.findings().iter().find(|it| it.kind == LostRecords) {
            return Err(inventory::refusal(loss));
        }
        ctx.dirs.check_all_writable()?;
        ctx.cut_at.take();
        self.reclaimer.merge_before_backup().await?;

        let mut paused = self.log.stop_claims().await;
        // Waiting for the slowest shard here keeps the pause short.
        cut.barrier.wait().await?;
        paused.retire_segments().await?;
        ctx.cut_at.set(ctx.next_serial());
        let mut segments = ctx.all_segments();
        segments.retain(|it| !matches!(it.phase.get(), Phase::Released | Phase::Undeleted));
        // No shard appends until all have stopped, so no change in the cut follows one outside it.
        cut.barrier.wait().await?;
        // If a shared segment has gone since, another shard may have dropped the tombstones that hid its
        // puts. Its live records have been moved, and that was before the pause.
        let files = segments.iter().map(|it| &it.file).filter(|file| !file.gone.load(Acquire));
        cut.segments.lock().extend(files.map(|file| (file.serial, file.clone())));
        drop(paused);

        for log_writer in self.log.writers() {
            log_writer.finish_seals().await?;
        }
        Ok(())
    }
}
