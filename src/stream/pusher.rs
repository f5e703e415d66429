//! Storing a generator's blocks and reporting them, while it goes on cutting.

use std::cell::{Cell, OnceCell};
use std::mem;
use std::pin::pin;

use bytes::Bytes;
use futures_lite::future::or;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, future, stream};
use tokio::sync::Notify;

use super::generator::{CutBlock, Generator};
use super::signal::{Signal, until};
use super::tracker::{Reporter, label_of};
use super::{BlockGenerator, BlockInfo, WaitReason};
use crate::{Error, ErrorKind, Result, StorageLevel};

/// Blocks that are being stored at once, on their several shards. They share syncs, and input goes on
/// while the device pauses, as it does to discard a deleted segment.
const STORE_DEPTH: usize = 16;

/// Stored blocks that wait for their reports to be durable. They share the writes.
const REPORT_DEPTH: usize = 64;

/// The task behind a generator. However it ends, the generator stops and its callers are answered.
pub(super) struct Pusher {
    generator: BlockGenerator,
    is_done: bool,
}

/// The blocks that are being stored, numbered in the order that they were cut.
#[derive(Default)]
struct Pipeline {
    /// The number of the first block that is not stored yet.
    earliest: Cell<usize>,
    /// Whether that one has found the store full.
    is_short_of_room: Cell<bool>,
    changed: Notify,
}

impl Pusher {
    pub fn new(generator: BlockGenerator) -> Self {
        Self { generator, is_done: false }
    }

    /// Runs until the generator is stopped, or `receiver_ended`, and every block is reported.
    pub async fn run(mut self, reporter: &Reporter, receiver_ended: &Signal) {
        let generator = &*self.generator.0;
        let cut = async {
            or(receiver_ended.wait(), generator.cut_at_intervals()).await;
            generator.begin_stop();
            future::pending().await
        };
        let failure = or(cut, push_all(generator, reporter)).await.err();
        generator.close(failure);
        self.is_done = true;
    }
}

impl Pipeline {
    /// Stores a block. Blocks are reported, and so freed, only in order. One that was stored early
    /// is therefore removed again if the earliest needs its disk space.
    async fn store(
        &self,
        generator: &Generator,
        place: usize,
        block: &BlockInfo,
        data: &Bytes,
    ) -> Result<()> {
        let (context, label) = (&generator.context, label_of(block));
        let is_earliest = || self.earliest.get() == place;
        let lacks_space = OnceCell::new();
        let put = || {
            let level = StorageLevel::MemoryAndDisk;
            let put = context.store.put_block(&block.id, data.clone(), label.clone(), level);
            put.inspect_err(|error| {
                generator.listener.on_error(error);
                if is_earliest() && error.kind() == ErrorKind::DiskFull {
                    lacks_space.get_or_init(|| generator.input().begin_wait(WaitReason::DiskSpace));
                    self.is_short_of_room.set(true);
                    self.changed.notify_waiters();
                }
            })
        };
        let mut is_stored = block.records == 0;
        if !is_stored && !is_earliest() && !self.is_short_of_room.get() {
            is_stored = put().await.inspect_err(|error| context.note_store_error(error)).is_ok();
            self.wait(|| is_earliest() || self.is_short_of_room.get()).await;
            if !is_earliest() {
                is_stored = false;
                context.retry(|| context.store.remove_block(&block.id)).await?;
            }
        }
        self.wait(is_earliest).await;
        if !is_stored {
            let expects_room = || {
                let awaits_acks =
                    context.backlog.has_reported_blocks() && !context.abandoned.is_raised();
                let can_fit = block.size <= context.store.largest_block();
                awaits_acks || (can_fit && !context.stopping.is_raised())
            };
            context.retry_while(expects_room, put).await?;
        }
        self.earliest.set(place + 1);
        self.is_short_of_room.set(false);
        self.changed.notify_waiters();
        Ok(())
    }

    async fn wait(&self, is_ready: impl Fn() -> bool) {
        until(&self.changed, || is_ready().then_some(())).await;
    }
}

impl Drop for Pusher {
    fn drop(&mut self) {
        if !self.is_done {
            self.generator.0.close(Some(self.generator.0.context.why_stopped()));
        }
    }
}

async fn push_all(generator: &Generator, reporter: &Reporter) -> Result<()> {
    // Reporting a block after one that failed would leave a gap in its connection's records.
    let mut failure: Option<Error> = None;
    let report = |stored: Result<CutBlock>| {
        let stored = failure.clone().map_or(stored, Err);
        let sent = stored.inspect_err(|error| failure = Some(error.clone())).map(|mut block| {
            let positions = mem::take(&mut block.origin.positions);
            let reported = reporter.report(block.info.clone(), positions);
            let reported = reported.inspect_err(|error| generator.listener.on_error(error));
            reported.map_ok(|()| block)
        });
        future::ready(sent).try_flatten()
    };
    let pipeline = Pipeline::default();
    let mut pushed = pin!(
        stream::unfold((), |()| async { Some((generator.next_block().await?, ())) })
            .enumerate()
            .map(|(place, block)| store(generator, &pipeline, place, block))
            .buffered(STORE_DEPTH)
            .map(report)
            .buffered(REPORT_DEPTH)
    );
    while let Some(block) = pushed.try_next().await? {
        if block.info.records > 0 {
            count(generator, &block.info);
            generator.listener.on_push(&block.info);
        }
        block.origin.reported.map(|caller| caller.send(()));
    }
    Ok(())
}

/// Returns the block without its bytes.
async fn store(
    generator: &Generator,
    pipeline: &Pipeline,
    place: usize,
    mut block: CutBlock,
) -> Result<CutBlock> {
    let data = mem::take(&mut block.data);
    let stored = pipeline.store(generator, place, &block.info, &data).await;
    // The failure is recorded before the block is dropped, because the block's waiter then looks
    // for the reason.
    stored.inspect_err(|error| generator.context.fail(error.clone()))?;
    if !block.origin.is_callers {
        generator.recycle(data);
    }
    Ok(block)
}

fn count(generator: &Generator, block: &BlockInfo) {
    let mut stats = generator.input().stats.lock();
    stats.blocks += 1;
    stats.records += block.records;
    stats.bytes += block.size;
}
