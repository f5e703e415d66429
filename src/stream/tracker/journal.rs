//! Changing the tracker's stored state, in the order that makes a crash at any point safe.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::outbox::Allocation;
use super::state::{Head, Name, State};
use crate::Result;
use crate::stream::BlockInfo;
use crate::stream::context::Context;
use crate::stream::store::{Step, Store};

/// Removals under way at once. They share their syncs.
const REMOVE_DEPTH: usize = 256;

/// Each write is repeated with the same name and bytes until it succeeds, so one that failed and
/// yet reached the disk does no harm.
pub(super) struct Journal<'a> {
    context: &'a Context,
    /// It is updated only after the change is durable.
    head: RefCell<Head>,
    /// The last batch that the stored head knows of.
    saved_batch_ms: Cell<u64>,
}

impl<'a> Journal<'a> {
    /// `head` is the one that is stored.
    pub fn new(context: &'a Context, head: Head) -> Self {
        Self { context, saved_batch_ms: head.last_batch_ms.into(), head: head.into() }
    }

    /// Records blocks that have been stored.
    pub async fn report(&self, blocks: &[BlockInfo]) -> Result<()> {
        let sequence = self.head.borrow().next_report;
        self.context.retry(|| self.context.store.sync()).await?;
        self.write(Name::Report(sequence), State::Report(blocks.to_vec())).await?;
        self.head.borrow_mut().note_report(sequence, blocks);
        Ok(())
    }

    /// Records a batch of all the reports since the last, and returns its time and those reports.
    pub async fn allocate(&self, wanted_ms: u64) -> Result<(u64, Range<u64>)> {
        let (time_ms, reports) = {
            let head = self.head.borrow();
            (wanted_ms.max(head.last_batch_ms + 1), head.first_unbatched..head.next_report)
        };
        self.write(Name::Batch(time_ms), State::Batch(reports.clone())).await?;
        self.head.borrow_mut().note_batch(time_ms, &reports);
        Ok((time_ms, reports))
    }

    /// Records a batch's acknowledgement, and then removes what it held.
    pub async fn acknowledge(&self, batch: &Allocation) -> Result<()> {
        let (context, store) = (self.context, &*self.context.store);
        // The head is saved first. Otherwise the batch's reports would look unbatched once the
        // batch is removed.
        if self.saved_batch_ms.get() < batch.time_ms {
            let head = self.head.borrow().clone();
            let last_batch_ms = head.last_batch_ms;
            self.write(Name::Head, State::Head(head)).await?;
            self.saved_batch_ms.set(last_batch_ms);
        }
        let name = Name::Batch(batch.time_ms).print();
        context.retry(|| synced(store, store.remove_state(&name))).await?;

        let reports: Vec<_> = batch.reports.clone().map(|it| Name::Report(it).print()).collect();
        context.retry(|| remove_all(store, &reports, &batch.blocks)).await
    }

    async fn write(&self, name: Name, state: State) -> Result<()> {
        let (store, name, bytes) = (&*self.context.store, name.print(), state.encode());
        self.context.retry(|| synced(store, store.put_state(&name, bytes.clone()))).await
    }
}

pub(super) async fn synced(store: &dyn Store, change: Step<'_>) -> Result<()> {
    change.await?;
    store.sync().await
}

/// Removes what nothing refers to any more, in any order. The next start sweeps what a crash leaves.
pub(super) fn remove_all<'a>(
    store: &'a dyn Store,
    states: &'a [String],
    blocks: &'a [BlockInfo],
) -> Step<'a> {
    let blocks = blocks.iter().map(|block| store.remove_block(&block.id));
    let removals: Vec<_> = blocks.chain(states.iter().map(|it| store.remove_state(it))).collect();
    Box::pin(stream::iter(removals).buffer_unordered(REMOVE_DEPTH).try_collect())
}
