//! The tracker's task: one loop takes reports and makes batches, and another takes acknowledgements.
//!
//! They are apart so that a report that waits for disk space does not hold up what would free it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::future::pending;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_lite::future::{or, zip};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::{mpsc, oneshot};

use super::journal::Journal;
use super::outbox::{Allocation, Outbox};
use super::recovery::{Recovered, recover};
use super::state::Report;
use super::stored::Pending;
use crate::Result;
use crate::stream::context::{Context, Unfinished};
use crate::stream::names::Names;
use crate::stream::position::PositionChanges;
use crate::stream::runtime::until_next_tick;
use crate::stream::signal::Signal;
use crate::stream::{Batches, BlockInfo, PidRateEstimator};

/// The most blocks in one stored report, which keeps it small.
const REPORT_BLOCKS: usize = 256;

/// The longest batch interval during a stop. Receivers may need acknowledgements in order to finish.
const STOP_INTERVAL: Duration = Duration::from_secs(1);

/// A pusher's block, which has no records if it stands only for its positions.
struct Push {
    block: BlockInfo,
    positions: PositionChanges,
    /// Told once its report is durable.
    done: oneshot::Sender<()>,
}

/// The reported blocks that are in no batch yet.
#[derive(Default)]
struct Unbatched {
    blocks: Vec<BlockInfo>,
    bytes: u64,
}

/// The pushers' way to the tracker. Each has a bounded number of reports outstanding. The last
/// batch is made when every clone is gone.
#[derive(Clone)]
pub(in crate::stream) struct Reporter {
    // Dropped first, so that it no longer holds the engine when the tracker sees the end.
    context: Arc<Context>,
    reports: mpsc::UnboundedSender<Push>,
}

/// A consumer's acknowledgement, with its times on the monotonic clock.
pub(in crate::stream) struct Ack {
    pub allocation: Arc<Allocation>,
    pub delivered_at: Duration,
    pub done_at: Duration,
    pub done: oneshot::Sender<Result<()>>,
}

/// What the task owns, in the order that it must be dropped. Whoever sees the task end can then
/// find the reason and start another tracker, and holds the last handles to the engine.
struct Task {
    unfinished: Unfinished,
    _claim: Box<dyn Send>,
    context: Arc<Context>,
    ending: Ending,
}

/// Tells the consumer that the task has ended, however it does.
struct Ending {
    outbox: Arc<Outbox>,
    finished: Arc<Signal>,
}

struct Tracker<'a> {
    context: &'a Context,
    outbox: &'a Outbox,
    journal: Journal<'a>,
    unacknowledged: Cell<usize>,
    made_last_batch: Signal,
}

impl Reporter {
    /// Blocks are reported in the order of these calls. The future tells when this one is.
    pub fn report(
        &self,
        block: BlockInfo,
        positions: PositionChanges,
    ) -> impl Future<Output = Result<()>> {
        let (done, reported) = oneshot::channel();
        let _ = self.reports.send(Push { block, positions, done });
        reported.map(|reported| reported.map_err(|_| self.context.why_stopped()))
    }
}

/// Recovers the stored state and spawns the tracker.
pub(in crate::stream) async fn start(
    context: &Arc<Context>,
    names: &Names,
    claim: Box<dyn Send>,
) -> Result<(Reporter, Batches)> {
    let recovered = recover(context, names).await?;
    context.next_block.store(recovered.head.next_block, Relaxed);
    recovered.pending.count_in(&context.backlog, context.runtime.wall());
    context.limit_backlog();

    let ((reports, reported), (acks, acked)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let outbox = Arc::<Outbox>::default();
    let batches = Batches::new(context.clone(), outbox.clone(), acks);
    let ending = Ending { outbox, finished: context.finished.clone() };
    let (unfinished, own) = (Unfinished::new(context), context.clone());
    let task = Task { unfinished, _claim: claim, context: own, ending };
    let task = move || run(task, recovered, reported, acked).boxed_local();
    // The tracker runs on the last core, because the first receiver runs on the first.
    context.runtime.spawn(context.runtime.cores() - 1, Box::new(task)).await?;
    Ok((Reporter { context: context.clone(), reports }, batches))
}

async fn run(
    mut task: Task,
    Recovered { head, pending: Pending { batches, unbatched } }: Recovered,
    mut reports: mpsc::UnboundedReceiver<Push>,
    acks: mpsc::UnboundedReceiver<Ack>,
) {
    let tracker = Tracker {
        context: &task.context,
        outbox: &task.ending.outbox,
        journal: Journal::new(&task.context, head),
        unacknowledged: Cell::new(0),
        made_last_batch: Signal::default(),
    };
    batches.into_iter().for_each(|batch| tracker.deliver(batch));
    let intake = async {
        tracker.make_batches(&mut reports, unbatched).await;
        // After a failure the receivers may still be storing blocks. They are refused, and awaited.
        while reports.recv().await.is_some() {}
        tracker.made_last_batch.raise();
        tracker.expose_failure();
    };
    let redeliver = tracker.outbox.wake_when_due(&*task.context.runtime);
    or(zip(intake, tracker.take_acks(acks)).map(drop), redeliver).await;
    task.unfinished.finish();
}

impl Tracker<'_> {
    async fn make_batches(
        &self,
        reports: &mut mpsc::UnboundedReceiver<Push>,
        left: Vec<BlockInfo>,
    ) {
        let (mut unbatched, mut waiting, mut is_open) =
            (Unbatched::default(), VecDeque::new(), true);
        let (mut interval_end, max_bytes) = (None, self.context.max_batch_bytes());
        unbatched.extend(left);
        while is_open {
            if !unbatched.blocks.is_empty() && interval_end.is_none() {
                interval_end = Some(self.interval_end());
            }
            let timer = async {
                match &mut interval_end {
                    Some((_, timer)) => timer.await,
                    None => pending().await,
                }
                None
            };
            let arrival = async {
                if waiting.is_empty() {
                    let mut arrived = Vec::new();
                    reports.recv_many(&mut arrived, REPORT_BLOCKS).await;
                    waiting = arrived.into();
                }
                Some(waiting.len())
            };
            let mut is_whole = false;
            match or(timer, arrival).await {
                None => is_whole = !self.context.stopping.is_raised(),
                Some(0) => is_open = false,
                Some(_) => match unbatched.take_fitting(&mut waiting, max_bytes) {
                    group if group.is_empty() => {}
                    group => match self.record(group, &mut unbatched).await {
                        true => continue,
                        false => is_open = false,
                    },
                },
            }
            if let Some((end_ms, _)) = interval_end.take() {
                // A stop or the size limit ends an interval early, and its batch must not lie in the
                // future.
                let now_ms = self.context.runtime.wall().as_millis() as u64;
                let time_ms = if is_whole { end_ms } else { end_ms.min(now_ms) };
                is_open &= self.allocate(time_ms, mem::take(&mut unbatched).blocks).await;
            }
        }
    }

    /// The wall clock's next multiple of the batch interval, and a timer for it. A step of that
    /// clock cannot stretch the wait beyond one interval.
    fn interval_end(&self) -> (u64, LocalBoxFuture<'_, ()>) {
        let Context { runtime, settings, stopping, .. } = self.context;
        let now = runtime.wall();
        let wait = until_next_tick(now, settings.batch_interval);
        let cut_short = stopping.wait().then(|()| runtime.sleep(STOP_INTERVAL));
        ((now + wait).as_millis() as u64, or(runtime.sleep(wait), cut_short).boxed_local())
    }

    /// Makes a group of pushes durable and adds them to `unbatched`, or fails the streams.
    async fn record(&self, group: Vec<Push>, unbatched: &mut Unbatched) -> bool {
        let mut report = Report::default();
        for Push { block, positions, .. } in &group {
            report.blocks.extend((block.records > 0).then(|| block.clone()));
            report.positions.extend(positions.clone());
        }
        let fail = |error| self.context.fail(error);
        if self.journal.report(&report).await.map_err(fail).is_err() {
            return false;
        }
        self.context.backlog.note_report(&report.blocks, self.context.runtime.wall());
        unbatched.extend(report.blocks);
        for Push { block, positions, done } in group {
            self.context.input(block.stream).note_report(block, positions);
            let _ = done.send(());
        }
        !unbatched.blocks.is_empty() || self.journal.drop_unbatched().await.map_err(fail).is_ok()
    }

    /// Makes a batch durable and delivers it, or fails the streams.
    async fn allocate(&self, time_ms: u64, blocks: Vec<BlockInfo>) -> bool {
        let allocated = self.journal.allocate(time_ms).await.map(|(time_ms, reports)| {
            self.context.backlog.note_batch(time_ms);
            let batch = Allocation::new(time_ms, reports, blocks, self.context.runtime.now());
            self.deliver(Allocation { skipped: self.context.skipped.swap(0, Relaxed), ..batch });
        });
        allocated.map_err(|error| self.context.fail(error)).is_ok()
    }

    fn deliver(&self, batch: Allocation) {
        self.unacknowledged.update(|count| count + 1);
        self.outbox.offer(batch);
    }

    /// Runs until there is nothing left to acknowledge, or nobody left who could.
    async fn take_acks(&self, mut acks: mpsc::UnboundedReceiver<Ack>) {
        let Context { settings, inputs, backlog, .. } = self.context;
        let mut estimators: Vec<_> =
            inputs.iter().flat_map(|_| settings.estimator.clone()).collect();
        let all_done = async || {
            self.made_last_batch.wait().await;
            if self.unacknowledged.get() == 0 { None } else { pending().await }
        };
        while let Some(ack) = or(acks.recv(), all_done()).await {
            self.estimate_rates(&mut estimators, &ack);
            let outcome = self.journal.acknowledge(&ack.allocation).await;
            backlog.release(ack.allocation.time_ms, &ack.allocation.blocks);
            self.unacknowledged.update(|count| count - 1);
            let outcome = outcome.inspect_err(|error| self.context.fail(error.clone()));
            self.expose_failure();
            let _ = ack.done.send(outcome);
        }
    }

    /// Shows a failure at once to a consumer that holds a batch, since it may be waiting for the
    /// next before it acknowledges. Any other consumer learns of it when the tracker ends, and can
    /// then start another.
    fn expose_failure(&self) {
        let has_failed = self.made_last_batch.is_raised() && self.context.has_failed();
        self.outbox.end_when_empty(has_failed && self.unacknowledged.get() > 0);
    }

    fn estimate_rates(&self, estimators: &mut [PidRateEstimator], ack: &Ack) {
        let millis = |duration: Duration| duration.as_millis() as i64;
        // The estimator ignores a batch that took 0 ms, which would hold a fast consumer's rate down.
        let processing = millis(ack.done_at - ack.delivered_at).max(1);
        let scheduling = millis(ack.delivered_at - ack.allocation.made_at);
        for (stream, estimator) in (0..).zip(estimators) {
            let records: u64 = ack.allocation.blocks_of(stream).iter().map(|it| it.records).sum();
            if let Some(rate) =
                estimator.compute(millis(ack.done_at), records as i64, processing, scheduling)
            {
                self.context.input(stream).limiter.set_estimate(rate);
            }
        }
    }
}

impl Unbatched {
    fn extend(&mut self, blocks: Vec<BlockInfo>) {
        self.bytes += blocks.iter().map(BlockInfo::size).sum::<u64>();
        self.blocks.extend(blocks);
    }

    /// Takes the first pushes, as far as a batch has room for them. An empty one has room for any.
    fn take_fitting(&self, pushes: &mut VecDeque<Push>, max_bytes: u64) -> Vec<Push> {
        let mut bytes = self.bytes;
        let fits = |push: &&Push| {
            let was_empty = bytes == 0;
            bytes += push.block.size;
            was_empty || bytes <= max_bytes
        };
        let count = pushes.iter().take_while(fits).count();
        pushes.drain(..count).collect()
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.outbox.close();
        self.finished.raise();
    }
}
