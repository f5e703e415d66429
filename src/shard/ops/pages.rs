//! Listing one shard's blocks in order, a page at a time.

use std::mem;
use std::time::Duration;

use futures_lite::future::yield_now;
use smol_str::SmolStr;
use tokio::sync::Mutex;

use super::expiry::Expirer;
use crate::BlockId;
use crate::activity::Activity;
use crate::io::Clock;
use crate::offload::drop_off_shard;
use crate::shard::request::{Page, PageRequest, Target};
use crate::shard::state::Shard;

/// The sorted ids are dropped once nobody has listed for this long, or at most twice that.
const IDLE_LIFE: Duration = Duration::from_secs(60);
/// Sorting yields to the shard's other work after this many blocks in memory.
const SORT_BATCH: usize = 1024;

/// Answers requests for pages from the two stores' sorted ids, which the first request makes.
pub(in crate::shard) struct Pages<'s> {
    shard: &'s Shard,
    expirer: Expirer<'s>,
    /// It is locked while they are made.
    has_sorted_ids: Mutex<bool>,
    listing: Activity,
}

impl<'s> Pages<'s> {
    pub fn new(shard: &'s Shard, expirer: Expirer<'s>) -> Self {
        Self { shard, expirer, has_sorted_ids: false.into(), listing: Activity::default() }
    }

    pub async fn page(&self, PageRequest { prefix, first, len }: PageRequest) -> Page {
        let Shard { locks, shared, memory, disk, .. } = self.shard;
        locks.wait_for_all(|| ()).await;
        self.expirer.expire_on_disk(shared.calendar.now()).await;
        let mut has_sorted_ids = self.has_sorted_ids.lock().await;
        if !mem::replace(&mut *has_sorted_ids, true) {
            self.sort_ids().await;
        }
        self.listing.note();
        let mut ids = Vec::<SmolStr>::new();
        for sorted in [&memory.borrow().sorted_ids, &disk.index.sorted_ids.borrow()] {
            ids.extend(
                sorted
                    .from(&first)
                    .take_while(|id| id.starts_with(&*prefix))
                    .take(len + 1)
                    .cloned(),
            );
        }
        ids.sort_unstable();
        ids.dedup();
        let describe = |id: &SmolStr| {
            let target = Target { id: BlockId::new(id).ok()?, hash: shared.hash(id) };
            self.shard.describe(&target).map(|status| (target.id, status))
        };
        Page {
            blocks: ids.iter().take(len).filter_map(describe).collect(),
            next: ids.get(len).cloned(),
        }
    }

    /// It never ends.
    pub async fn drop_sorted_ids_when_idle(&self, clock: &dyn Clock) {
        loop {
            self.listing.wait_for_lull(|| clock.sleep(IDLE_LIFE)).await;
            *self.has_sorted_ids.lock().await = false;
            let in_memory = mem::take(&mut self.shard.memory.borrow_mut().sorted_ids);
            drop_off_shard((in_memory, self.shard.disk.index.sorted_ids.take()));
        }
    }

    async fn sort_ids(&self) {
        let memory = &self.shard.memory;
        memory.borrow_mut().sorted_ids.start();
        let slots = memory.borrow_mut().begin_scan();
        for first in (0..slots).step_by(SORT_BATCH) {
            memory.borrow_mut().sort_ids(first..first + SORT_BATCH);
            yield_now().await;
        }
        memory.borrow_mut().end_scan();
        self.shard.disk.index.sort_ids().await;
    }
}
