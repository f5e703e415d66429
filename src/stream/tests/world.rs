//! An executor whose clock moves only when every task waits.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, UNIX_EPOCH};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, LocalBoxFuture};
use tokio::sync::{Notify, mpsc};

use super::memory_store::MemoryStore;
use crate::offload::MakeTask;
use crate::stream::runtime::Runtime;
use crate::stream::signal::until;
use crate::stream::{Batch, Batches, Builder, Exit, Receiver, ReceiverSupervisor, ReceiverTracker};
use crate::{BoxError, Result};

/// The wall clock when a world begins.
pub const START_MS: u64 = 1_000_000;

pub struct World {
    pub store: Arc<MemoryStore>,
    pub clock: Clock,
    tasks: Vec<LocalBoxFuture<'static, ()>>,
}

#[derive(Clone, Default)]
pub struct Clock(Arc<(Mutex<Timeline>, Notify)>);

#[derive(Default)]
pub struct Timeline {
    pub wall: Duration,
    now: Duration,
    deadlines: BTreeSet<Duration>,
    spawned: Vec<MakeTask>,
}

struct Woken(AtomicBool);

/// A receiver that hands its supervisor to the test, and runs until the streams stop.
pub struct Remote(pub mpsc::UnboundedSender<ReceiverSupervisor>);

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

impl World {
    pub fn new(seed: u64) -> Self {
        let clock = Clock::default();
        clock.timeline().wall = ms(START_MS);
        Self { store: Arc::new(MemoryStore::new(seed)), clock, tasks: Vec::new() }
    }

    pub fn starting(
        &self,
        builder: Builder,
    ) -> impl Future<Output = Result<(ReceiverTracker, Batches)>> + use<> {
        builder.start_on(self.store.clone(), Arc::new(self.clock.clone()))
    }

    pub fn start(&mut self, builder: Builder) -> (ReceiverTracker, Batches) {
        self.run(self.starting(builder)).unwrap()
    }

    /// Starts with one more input stream, which the test pushes to.
    pub fn start_remote(
        &mut self,
        builder: Builder,
    ) -> (ReceiverTracker, Batches, ReceiverSupervisor) {
        let (hand_over, mut handed) = mpsc::unbounded_channel();
        let (tracker, batches) = self.start(builder.receiver(Remote(hand_over)));
        (tracker, batches, self.run(handed.recv()).unwrap())
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + 'static) {
        self.tasks.push(task.boxed_local());
    }

    #[track_caller]
    pub fn run<T>(&mut self, future: impl Future<Output = T>) -> T {
        self.try_run(future).expect("every task waits for another")
    }

    /// `None` if it is stuck, or has not finished within a day.
    pub fn try_run<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        let (mut future, woken) = (pin!(future), Arc::new(Woken(true.into())));
        let waker = Waker::from(woken.clone());
        let (cx, give_up) = (&mut Context::from_waker(&waker), self.now() + ms(86_400_000));
        while self.now() < give_up {
            while woken.0.swap(false, SeqCst) {
                if let Poll::Ready(output) = future.as_mut().poll(cx) {
                    return Some(output);
                }
                self.poll_tasks(cx);
            }
            self.clock.jump_to_next_deadline()?;
        }
        None
    }

    pub fn poll_tasks(&mut self, cx: &mut Context<'_>) {
        self.tasks.retain_mut(|task| task.poll_unpin(cx).is_pending());
        for make in std::mem::take(&mut self.clock.timeline().spawned) {
            self.tasks.push(make());
            cx.waker().wake_by_ref();
        }
    }

    pub fn pass(&mut self, duration: Duration) {
        self.run(self.clock.sleep(duration));
    }

    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    /// Whether everything sleeps without a timer.
    pub fn is_idle(&mut self) -> bool {
        let before = self.now();
        self.try_run(poll_fn(|_| Poll::<()>::Pending));
        self.now() - before < ms(10_000)
    }

    /// Ends every task at once, and loses what was not synced.
    pub fn crash(&mut self) {
        self.tasks.clear();
        self.clock.timeline().spawned.clear();
        self.store.lose_power();
    }

    pub fn next_batch(&mut self, batches: &mut Batches) -> Batch {
        self.run(batches.recv()).unwrap().unwrap()
    }

    /// Reads and acknowledges every batch. Gives their records, and how they ended.
    pub fn drain(&mut self, batches: &mut Batches) -> (Vec<String>, Result<()>) {
        let mut records = Vec::new();
        let outcome = self.run(async {
            while let Some(batch) = batches.recv().await? {
                records.extend(texts(&batch).await);
                batch.ack().await?;
            }
            Ok(())
        });
        (records, outcome)
    }
}

pub async fn texts(batch: &Batch) -> Vec<String> {
    try_texts(batch).await.unwrap()
}

pub async fn try_texts(batch: &Batch) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for block in batch.blocks() {
        let records = batch.read(block).await?;
        assert_eq!(records.iter().count() as u64, block.records());
        texts.extend(records.iter().map(|record| String::from_utf8_lossy(record).into_owned()));
    }
    Ok(texts)
}

pub fn time_ms(batch: &Batch) -> u64 {
    batch.time().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64
}

pub fn numbers(range: std::ops::Range<u64>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

impl Clock {
    pub fn timeline(&self) -> MutexGuard<'_, Timeline> {
        self.0.0.lock().unwrap()
    }

    pub fn jump_to_next_deadline(&self) -> Option<()> {
        let timeline = &mut *self.timeline();
        let step = timeline.deadlines.pop_first()?.saturating_sub(timeline.now);
        (timeline.now, timeline.wall) = (timeline.now + step, timeline.wall + step);
        self.0.1.notify_waiters();
        Some(())
    }
}

impl Runtime for Clock {
    fn now(&self) -> Duration {
        self.timeline().now
    }

    fn wall(&self) -> Duration {
        self.timeline().wall
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        let (clock, deadline) = (self.clone(), self.now() + duration);
        self.timeline().deadlines.insert(deadline);
        Box::pin(async move { until(&clock.0.1, || (clock.now() >= deadline).then_some(())).await })
    }

    fn cores(&self) -> usize {
        1
    }

    fn spawn(&self, _core: usize, task: MakeTask) -> BoxFuture<'_, Result<()>> {
        self.timeline().spawned.push(task);
        Box::pin(async { Ok(()) })
    }
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl Receiver for Remote {
    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        self.0.send(supervisor.clone())?;
        std::future::pending().await
    }
}
