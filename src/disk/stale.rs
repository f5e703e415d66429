//! Opening a cache: dropping the blocks that may have been removed or replaced, and starting anew.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_lite::future::yield_now;
use smol_str::SmolStr;

use super::DiskStore;
use super::census::Census;
use super::format::Serial;
use super::format::manifest::{Eras, Manifest};
use super::format::record::is_protected;
use super::journal::{self, journal_len};
use super::key::Key;
use super::space::Right;
use crate::barrier::Barrier;
use crate::{ErrorKind, Result};

/// Blocks dropped under one commit.
const BATCH: usize = 16 << 10;

/// What a cache's shards find out between them while they open. A barrier orders the flags.
#[derive(Default)]
pub(super) struct Doubts {
    /// As the manifest had them.
    pub eras: Eras,
    /// The versions in the journals.
    pub invalidated: HashSet<Serial>,
    /// Some records or journal entries are lost.
    pub has_lost_changes: AtomicBool,
    /// Some records were written to another directory than their own, which had failed.
    pub has_failed_over: AtomicBool,
    /// A stale block could not be given the tombstone that it needs.
    pub lacks_tombstones: AtomicBool,
    /// Some shard could not make its journal.
    pub lacks_journals: AtomicBool,
}

impl Doubts {
    /// The eras, with all that has been found out so far.
    fn eras(&self, epoch: u32) -> Eras {
        let mut eras = self.eras;
        if self.has_lost_changes.load(Relaxed) {
            eras.void_before = epoch;
        }
        if self.has_failed_over.load(Relaxed) {
            eras.placed_since = epoch;
        }
        eras
    }
}

impl DiskStore {
    /// Every shard of a cache runs this once all have recovered, and before any serves or compacts.
    /// `superseded` has the ids with a protected put that is no longer current.
    pub(super) async fn start_cache(
        &self,
        barrier: &Barrier,
        superseded: HashSet<Key>,
    ) -> Result<()> {
        let (store, io, settings) = (&self.site.store, &self.site.io, self.site.settings);
        let (doubts, is_leader) = (&store.doubts, self.site.shard == 0);
        self.drop_stale_blocks(&superseded).await;
        if settings.is_read_only {
            return Ok(());
        }
        barrier.wait().await?;
        if is_leader {
            let mut eras = doubts.eras(store.epoch);
            if doubts.lacks_tombstones.load(Relaxed) {
                eras.void_all_before(store.epoch);
            }
            // Until this is durable, the journals and the census are the only signs of doubt.
            if eras != doubts.eras {
                store.update_manifest(&self.site, |manifest| manifest.eras = eras).await?;
                store.check_all_writable()?;
            }
            if doubts.has_lost_changes.load(Relaxed) {
                for root in &store.roots {
                    Census::accept_losses(io, &root.path).await?;
                }
            }
        }
        barrier.wait().await?;
        if journal_len(settings) > 0 {
            match self.journal.reset().await {
                Err(error) if error.kind() == ErrorKind::DiskFull => {
                    doubts.lacks_journals.store(true, Relaxed)
                }
                outcome => outcome?,
            }
        }
        barrier.wait().await?;
        if doubts.lacks_journals.load(Relaxed) {
            self.journal.give_up();
        }
        if is_leader {
            let has_journals = journal_len(settings) > 0 && !doubts.lacks_journals.load(Relaxed);
            let journals = if has_journals { settings.placement.shards as u16 } else { 0 };
            io.sync_dir(&store.roots[0].path).await?;
            let run =
                |it: &mut Manifest| (it.cache.is_running, it.cache.journals) = (true, journals);
            store.update_manifest(&self.site, run).await?;
            store.check_all_writable()?;
            journal::delete_extra(io, &store.roots[0].path, journals).await?;
        }
        barrier.wait().await
    }

    /// A void block needs a tombstone only to hide an older put that is not void. The manifest
    /// hides the others.
    pub(super) async fn drop_stale_blocks(&self, superseded: &HashSet<Key>) {
        let doubts = &self.site.store.doubts;
        let eras = doubts.eras(self.site.store.epoch);
        let is_suspect = |version: Serial| {
            version.epoch < eras.void_before || doubts.invalidated.contains(&version)
        };
        let suspects = Vec::from_iter(
            self.index
                .borrow()
                .iter()
                .filter(|(_, _, it)| is_suspect(it.version()))
                .map(|(position, ..)| position),
        );
        for positions in suspects.chunks(BATCH) {
            let (mut stale, mut buried) = (Vec::<(SmolStr, _)>::new(), Vec::new());
            for &position in positions {
                let index = self.index.borrow();
                let (key, location) = index.at(position);
                let (Some(id), version) = (key.user_name(), location.version()) else { continue };
                let is_void = match is_protected(&id, location.extension()) {
                    true => version.epoch < eras.protected_void_before,
                    false => version.epoch < eras.void_before,
                };
                if is_void || doubts.invalidated.contains(&version) {
                    buried.extend((!is_void || superseded.contains(key)).then_some(stale.len()));
                    stale.push((id.into(), version));
                }
            }
            let buried = buried.iter().map(|&at| (&*stale[at].0, stale[at].1));
            if !self.site.settings.is_read_only
                && let Err(error) = self.bury(buried, Right::Relief(0), |_| ()).await
            {
                tracing::warn!(%error, "the next open will drop every block that the cache has now");
                doubts.lacks_tombstones.store(true, Relaxed);
            }
            stale.iter().for_each(|(id, version)| self.forget(id, *version));
            yield_now().await;
        }
    }
}
