//! One engine on a simulated machine: its shards, its callers and the disk, taking random turns.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{LocalBoxFuture, join_all};
use futures_util::{FutureExt, StreamExt, TryFutureExt, stream};
use tokio::sync::{mpsc, oneshot};

use crate::disk::remembered_quota;
use crate::engine::Engine;
use crate::engine::config::host::Host;
use crate::engine::config::plan::Plan;
use crate::engine::runtime::launcher::Threads;
use crate::io::sim::{Machine, Step, VirtualClock};
use crate::io::{Io, Root, SimulatedRead};
use crate::shard::{self, ShardInfo, Shared};
use crate::stats::IoPath;
use crate::{Config, Result};

/// Far more than any run needs. One that gets here is spinning.
const MAX_STEPS: u64 = 5_000_000;

type Outcome<T> = futures_util::future::Shared<LocalBoxFuture<'static, T>>;

/// Called after each I/O step. Breaking ends the run there.
pub(crate) type Watcher<'a> = &'a mut dyn FnMut(Step) -> ControlFlow<()>;

/// Dropping it is the end of the process, however abrupt.
pub(crate) struct Process {
    pub engine: Engine,
    machine: Machine,
    pub clock: Rc<VirtualClock>,
    shards: Vec<Task>,
    started: Outcome<bool>,
    ended: Outcome<Result<()>>,
    random: Rng,
    /// The chance that the disk moves when a task could too. A slow disk lets work pile up.
    disk_speed: f32,
    steps: u64,
    /// How long each I/O operation takes. Without that, time jumps to the next timer at random.
    io_time: Option<Duration>,
}

struct Task {
    future: LocalBoxFuture<'static, ()>,
    woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Flag {
    fn raised() -> Arc<Self> {
        Arc::new(Self(true.into()))
    }

    fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    fn poll<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> Poll<F::Output> {
        self.0.store(false, Ordering::Relaxed);
        future.poll_unpin(&mut Context::from_waker(&Waker::from(self.clone())))
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Process {
    /// Each of the configuration's directories is a store's folder.
    pub fn start(machine: &Machine, config: Config, seed: u64) -> Self {
        // The fewest descriptors that a shard accepts, so that its cache of them turns over.
        let host = Host { descriptors: 0, ..Host::simulated() };
        let files = machine.files();
        let read =
            |path: &Path, _| files.iter().any(|it| it.0 == path).then(|| machine.read_file(path));
        let quota = config.dirs.iter().filter_map(|dir| remembered_quota(dir, read)).max();
        let plan =
            Plan::new(config, &host, quota.map(|it| it.1)).expect("the configuration is valid");
        plan.dirs.iter().for_each(|dir| machine.mount(dir));
        let root = |path: &PathBuf| Root {
            path: path.clone(),
            direct_io: plan.direct_io,
            overwrites_in_place: true,
            metadata_bytes: 0,
            page_cache: machine.page_cache(),
            identity: None,
        };
        let roots: Vec<_> = plan.dirs.iter().map(root).collect();

        let mut random = Rng::with_seed(seed);
        let mut shared = Shared::new(plan.settings, random.u128(..), random.u128(..));
        let clock = Rc::new(machine.clock());
        shared.calendar = clock.calendar();
        let shared = Arc::new(shared);
        let (mut shards, mut starts, mut ends) = (Vec::new(), Vec::new(), Vec::new());
        for index in 0..shared.mailboxes().len() {
            let ((report_start, start), (report_end, end)) =
                (oneshot::channel(), oneshot::channel());
            let info = ShardInfo { index, cpu: None, io: IoPath::Blocking, io_fallback: None };
            let (shared, roots, io, clock) =
                (shared.clone(), roots.clone(), machine.io(), clock.clone());
            let life = async move {
                let started = || report_start.send(()).unwrap_or_default();
                let _ = report_end.send(shard::run(shared, info, roots, io, clock, started).await);
            };
            shards.push(Task { future: life.boxed_local(), woken: Flag::raised() });
            starts.push(start);
            ends.push(end.unwrap_or_else(|_| unreachable!("a shard reports its end")));
        }
        let (io, (sender, reads)) = (machine.io(), mpsc::unbounded_channel());
        shared.rings.simulated.get_or_init(|| sender);
        shards.push(Task { future: serve_callers(io, reads).boxed_local(), woken: Flag::raised() });
        Self {
            engine: Engine::new(shared, Threads::default()),
            machine: machine.clone(),
            clock,
            shards,
            started: join_all(starts)
                .map(|all| all.iter().all(Result::is_ok))
                .boxed_local()
                .shared(),
            ended: join_all(ends).map(Result::from_iter).boxed_local().shared(),
            disk_speed: [0.05, 0.3, 0.8][random.usize(..3)],
            random,
            steps: 0,
            io_time: None,
        }
    }

    /// Resolves once every shard serves, or all have ended again.
    pub fn opened(&self) -> impl Future<Output = Result<()>> + use<> {
        let (started, stop) = (self.started.clone(), self.stopped());
        async { if started.await { Ok(()) } else { stop.await } }
    }

    /// Stops the engine when it is first polled.
    pub fn stopped(&self) -> impl Future<Output = Result<()>> + use<> {
        let (engine, ended) = (self.engine.clone(), self.ended.clone());
        async move { engine.stop().await.and(ended.await) }
    }

    /// Runs everything until `work` is done. It panics if that can never be.
    pub fn run<T>(&mut self, work: impl Future<Output = T>, watch: Watcher) -> ControlFlow<(), T> {
        let (mut work, woken) = (pin!(work), Flag::raised());
        loop {
            if woken.is_raised() && self.random.usize(..=self.shards.len()) == 0 {
                if let Poll::Ready(output) = woken.poll(&mut work) {
                    return ControlFlow::Continue(output);
                }
                continue;
            }
            let is_busy = self.step(watch)? || woken.is_raised();
            match self.clock.next_alarm().filter(|_| self.io_time != Some(Duration::ZERO)) {
                Some(wait) if !is_busy || (self.io_time.is_none() && self.random.u8(..64) == 0) => {
                    self.clock.advance(wait)
                }
                _ => assert!(is_busy, "a caller hangs: no task, I/O or timer is left to wake it"),
            }
        }
    }

    /// Runs `work` with no crash.
    pub fn finish<T>(&mut self, work: impl AsyncFnOnce(&Engine) -> T) -> T {
        let engine = self.engine.clone();
        let outcome = self.run(work(&engine), &mut |_| ControlFlow::Continue(()));
        outcome.continue_value().expect("nothing breaks the run")
    }

    /// Runs `work` with no crash, while the clock stands still.
    pub fn finish_in_no_time<T>(&mut self, work: impl AsyncFnOnce(&Engine) -> T) -> T {
        self.finish_at_speed(Duration::ZERO, work)
    }

    /// Runs `work` with no crash, on a disk that takes `io_time` for each operation.
    pub fn finish_at_speed<T>(
        &mut self,
        io_time: Duration,
        work: impl AsyncFnOnce(&Engine) -> T,
    ) -> T {
        self.io_time = Some(io_time);
        let output = self.finish(work);
        self.io_time = None;
        output
    }

    /// Lets `duration` pass, with all the work before and after it taking no time.
    pub fn rest(&mut self, duration: Duration, watch: Watcher) -> ControlFlow<()> {
        for wait in [Duration::ZERO, duration] {
            self.clock.advance(wait);
            while self.step(watch)? {}
        }
        ControlFlow::Continue(())
    }

    /// Polls a shard or completes an operation. `false` if there was none.
    fn step(&mut self, watch: Watcher) -> ControlFlow<(), bool> {
        self.steps += 1;
        assert!(self.steps < MAX_STEPS, "the engine is busy for ever");
        let woken = || (0..self.shards.len()).filter(|&shard| self.shards[shard].woken.is_raised());
        let shard = woken().nth(self.random.usize(..woken().count().max(1)));
        if !self.machine.is_idle() && (shard.is_none() || self.random.f32() < self.disk_speed) {
            self.io_time.inspect(|&time| self.clock.advance(time));
            watch(self.machine.step())?;
        } else if let Some(shard) = shard {
            let Task { future, woken } = &mut self.shards[shard];
            if woken.poll(future).is_ready() {
                self.shards.remove(shard);
            }
        } else {
            return ControlFlow::Continue(false);
        }
        let shared = self.engine.shared();
        assert!(shared.ledger.used() <= shared.settings().memory_budget, "over the budget");
        ControlFlow::Continue(true)
    }
}

/// Stands in for the callers' rings. Like them, it finishes a read whose caller has gone.
async fn serve_callers(io: Io, mut reads: mpsc::UnboundedReceiver<SimulatedRead>) {
    let read = async |(file, offset, buffer, reply): SimulatedRead| {
        if let Ok(filled) = io.read(&file, offset, buffer).await {
            let _ = reply.send(filled);
        }
    };
    let mut all = pin!(
        stream::poll_fn(|cx| reads.poll_recv(cx)).map(&read).buffer_unordered(usize::MAX).count()
    );
    poll_fn(|cx| {
        let polled = all.poll_unpin(cx).map(drop);
        io.drive(cx).expect("the simulated back end does not break");
        polled
    })
    .await
}
