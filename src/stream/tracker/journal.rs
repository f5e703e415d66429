//! Changing the tracker's stored state, in the order that makes a crash at any point safe.

use std::cell::RefCell;
use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Mutex;

use super::outbox::Allocation;
use super::state::{Head, Name, Report, State};
use crate::Result;
use crate::stream::BlockInfo;
use crate::stream::context::Context;
use crate::stream::store::{Step, Store};

/// Changes under way at once. They share their syncs.
const CHANGE_DEPTH: usize = 256;

/// Each write is repeated with the same name and bytes until it succeeds, so one that failed and
/// yet reached the disk does no harm.
pub(super) struct Journal<'a> {
    context: &'a Context,
    /// It is updated only after the change is durable.
    head: RefCell<Head>,
    /// The last batch that the stored head knows of. It is locked while the head is being saved, so
    /// that an older head never replaces a newer one.
    saved_batch_ms: Mutex<u64>,
}

impl<'a> Journal<'a> {
    /// `head` is the one that is stored.
    pub fn new(context: &'a Context, head: Head) -> Self {
        Self { context, saved_batch_ms: head.last_batch_ms.into(), head: head.into() }
    }

    /// Records blocks that have been stored.
    pub async fn report(&self, report: &Report) -> Result<()> {
        let sequence = self.head.borrow().next_report;
        self.context.retry(|| self.context.store.sync()).await?;
        self.write(Name::Report(sequence), State::Report(report.clone())).await?;
        self.head.borrow_mut().note_report(sequence, report);
        Ok(())
    }

    /// Removes the reports since the last batch, which must have no blocks. They would pile up
    /// otherwise, since only blocks make a batch.
    pub async fn drop_unbatched(&self) -> Result<()> {
        let reports = {
            let head = &mut *self.head.borrow_mut();
            std::mem::replace(&mut head.first_unbatched, head.next_report)..head.next_report
        };
        self.save_head(u64::MAX).await?;
        self.remove(reports, &[]).await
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
        self.save_head(batch.time_ms).await?;
        let name = Name::Batch(batch.time_ms).print();
        context.retry(|| synced(store, store.remove_state(&name))).await?;
        self.remove(batch.reports.clone(), &batch.blocks).await
    }

    /// Does nothing if the stored head knows of that batch.
    async fn save_head(&self, batch_ms: u64) -> Result<()> {
        let mut saved_batch_ms = self.saved_batch_ms.lock().await;
        if *saved_batch_ms < batch_ms {
            let saved = self.head.borrow().clone();
            self.context.retry(|| save(&*self.context.store, &saved)).await?;
            self.head
                .borrow_mut()
                .unsaved
                .retain(|key, value| saved.unsaved.get(key) != Some(value));
            *saved_batch_ms = saved.last_batch_ms;
        }
        Ok(())
    }

    async fn remove(&self, reports: Range<u64>, blocks: &[BlockInfo]) -> Result<()> {
        let reports: Vec<_> = reports.map(|it| Name::Report(it).print()).collect();
        self.context.retry(|| remove_all(&*self.context.store, &reports, blocks)).await
    }

    async fn write(&self, name: Name, state: State) -> Result<()> {
        let (store, name, bytes) = (&*self.context.store, name.print(), state.encode());
        self.context.retry(|| synced(store, store.put_state(&name, bytes.clone()))).await
    }
}

/// Stores the changed positions, and then the head. After a crash between the two, the old head has
/// the reports applied again, which gives the same positions.
pub(super) async fn save(store: &dyn Store, head: &Head) -> Result<()> {
    if !head.unsaved.is_empty() {
        let names: Vec<_> =
            head.unsaved.keys().map(|it| Name::Position(it.clone()).print()).collect();
        let changes = names.iter().zip(head.unsaved.values()).map(|(name, value)| match value {
            Some(value) => store.put_state(name, State::Position(value.clone()).encode()),
            None => store.remove_state(name),
        });
        synced(store, together(changes.collect())).await?;
    }
    synced(store, store.put_state(&Name::Head.print(), State::Head(head.clone()).encode())).await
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
    together(blocks.chain(states.iter().map(|it| store.remove_state(it))).collect())
}

fn together(changes: Vec<Step<'_>>) -> Step<'_> {
    Box::pin(stream::iter(changes).buffer_unordered(CHANGE_DEPTH).try_collect())
}
