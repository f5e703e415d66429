//! The engine's threads: one per shard, and one that starts them and cleans up after them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc as std_mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::runtime;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::coop::unconstrained;
use tokio::task::spawn_local;
use tracing::Instrument;

use crate::disk::Durability;
use crate::engine::config::builder::IoMode;
use crate::engine::config::host;
use crate::engine::config::plan::Plan;
#[cfg(feature = "metrics")]
use crate::engine::stats::publisher::Publisher;
use crate::engine::stats::socket;
use crate::io::{Claim, Root, Runtime};
use crate::limits::FULL_SIZE_SHARDS;
use crate::offload::{MakeTask, become_shard_thread, begin_hosting_callers, on_shard_thread};
use crate::pool::Pool;
use crate::shard::{self, ShardInfo, Shared, shard_panicked};
use crate::{Error, ErrorKind, Result};

/// Callers' tasks that wait to be started on one shard.
const TASK_QUEUE: usize = 64;

/// A lock that is waited for is tried this often. The kernel offers no wait that can be given up.
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// How the engine ended, once it has.
type Ending = watch::Receiver<Option<Result<()>>>;

/// The handle's side of the threads. The default has none, for shards that a test steps itself.
#[derive(Default)]
pub(crate) struct Threads {
    supervisor: Option<(JoinHandle<()>, Ending)>,
    spawners: Vec<mpsc::Sender<MakeTask>>,
    runtimes: Vec<Arc<OnceLock<runtime::Id>>>,
}

/// What one shard's thread is given.
struct Assignment {
    index: usize,
    cpu: Option<usize>,
    tasks: mpsc::Receiver<MakeTask>,
    io_pool: Arc<Pool>,
    runtime: Arc<OnceLock<runtime::Id>>,
}

/// Starts the threads. The future resolves once every shard serves, or all have ended again.
pub(crate) fn launch(
    plan: Plan,
    shared: &Arc<Shared>,
) -> Result<(Threads, impl Future<Output = Result<()>> + use<>)> {
    let (mut threads, mut assignments) = (Threads::default(), Vec::new());
    let io_pools: [Arc<Pool>; FULL_SIZE_SHARDS] = Default::default();
    for (index, &cpu) in plan.cpus.iter().enumerate() {
        let ((spawner, tasks), runtime) = (mpsc::channel(TASK_QUEUE), Arc::default());
        threads.spawners.push(spawner);
        threads.runtimes.push(Arc::clone(&runtime));
        let io_pool = io_pools[index % io_pools.len()].clone();
        assignments.push(Assignment { index, cpu, tasks, io_pool, runtime });
    }
    // The last shard that uses a pool ends its threads.
    drop(io_pools);
    let (report_start, started) = oneshot::channel();
    let (report_end, ended) = watch::channel(None);
    let shared = shared.clone();
    let supervisor = thread::Builder::new().name("blockyard".to_owned()).spawn(move || {
        host::survive_file_size_limit();
        let outcome =
            supervise(&plan, &shared, assignments, || report_start.send(()).unwrap_or_default());
        report_end.send_replace(Some(outcome));
    });
    threads.supervisor = Some((supervisor.map_err(cannot_spawn)?, ended.clone()));
    let started = async move {
        match started.await {
            Ok(()) => Ok(()),
            Err(_) => outcome_of(ended).await,
        }
    };
    Ok((threads, started))
}

impl Threads {
    pub fn spawner(&self, shard: usize) -> Option<&mpsc::Sender<MakeTask>> {
        self.spawners.get(shard)
    }

    pub async fn finished(&self) -> Result<()> {
        match &self.supervisor {
            Some((_, ended)) => outcome_of(ended.clone()).await,
            None => Ok(()),
        }
    }

    /// Waits for the threads, unless they would first have to wait for this one.
    pub fn join(&mut self) {
        let current = runtime::Handle::try_current().ok().map(|handle| handle.id());
        let in_own_pool =
            current.is_some_and(|id| self.runtimes.iter().any(|own| own.get() == Some(&id)));
        if let Some((supervisor, _)) =
            self.supervisor.take().filter(|_| !on_shard_thread() && !in_own_pool)
        {
            let _ = supervisor.join();
        }
    }
}

async fn outcome_of(mut ended: Ending) -> Result<()> {
    let outcome = ended.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
    outcome.unwrap_or_else(|| Err(shard_panicked()))
}

fn supervise(
    plan: &Plan,
    shared: &Arc<Shared>,
    assignments: Vec<Assignment>,
    started: impl FnOnce(),
) -> Result<()> {
    let mut claim = wait_for_claim(plan, shared)?;
    let roots = claim.roots().to_vec();
    let outcome = thread::scope(|scope| {
        let (report_start, starts) = std_mpsc::channel();
        // Nothing is sent: the channel closes when the last shard ends.
        let (alive, _running) = std_mpsc::channel::<()>();
        let spawn = |assignment: Assignment| {
            let (index, report_start, roots) =
                (assignment.index, report_start.clone(), roots.clone());
            let started = move || report_start.send(()).unwrap_or_default();
            let alive = alive.clone();
            let main = move || {
                let _alive = alive;
                // The other shards would wait for one that panicked before it had started.
                let run =
                    AssertUnwindSafe(|| run_shard(assignment, plan.io, shared, roots, started));
                let outcome = catch_unwind(run).unwrap_or_else(|_| Err(shard_panicked()));
                // Their watchdog has ended with this shard.
                if index == 0 {
                    shared.rings.close();
                }
                outcome.inspect_err(|error| shared.shut_down(index, error.clone()))
            };
            thread::Builder::new()
                .name(format!("blockyard-{index}"))
                .spawn_scoped(scope, main)
                .map_err(cannot_spawn)
                .inspect_err(|error| shared.shut_down(index, error.clone()))
        };
        let shards: Vec<_> = assignments.into_iter().map(spawn).collect();
        drop((report_start, alive));
        // Each shard drops its sender when it has started or failed.
        if starts.iter().count() == shards.len() {
            claim.confirm();
            tracing::info!(shards = shards.len(), dirs = ?plan.dirs, "the engine has opened");
            #[cfg(feature = "metrics")]
            let publisher = plan.metrics.as_ref().map(|name| Publisher::start(name, shared));
            started();
            #[cfg(feature = "metrics")]
            publisher.into_iter().for_each(|publisher| publisher.run(&_running));
        } else {
            shared.close();
        }
        let outcomes =
            shards.into_iter().map(|shard| shard?.join().unwrap_or_else(|_| Err(shard_panicked())));
        outcomes.fold(Ok(()), Result::and)
    });
    let released = claim.release();
    tracing::info!("the engine has stopped");
    outcome.and(released)
}

fn wait_for_claim(plan: &Plan, shared: &Shared) -> Result<Claim> {
    let (began, mut has_told) = (Instant::now(), false);
    loop {
        let in_use = match Claim::take(
            &plan.dirs,
            plan.claim_kind(),
            plan.settings.access,
            plan.direct_io,
        ) {
            Err(error) if error.kind() == ErrorKind::InUse && !plan.lock_timeout.is_zero() => error,
            outcome => return outcome,
        };
        if began.elapsed() >= plan.lock_timeout || shared.is_closing() {
            return Err(in_use.caused_by(format!("it did not stop within {:?}", plan.lock_timeout)));
        }
        if !std::mem::replace(&mut has_told, true) {
            tracing::info!(path = ?in_use.path(), "waiting for another engine to stop");
        }
        thread::sleep(LOCK_RETRY);
    }
}

fn run_shard(
    assignment: Assignment,
    mode: IoMode,
    shared: &Arc<Shared>,
    roots: Vec<Root>,
    started: impl FnOnce(),
) -> Result<()> {
    let Assignment { index, cpu, mut tasks, io_pool, runtime: runtime_id } = assignment;
    become_shard_thread();
    // The mask may have changed since it was read, and an unpinned shard works all the same.
    let cpu = cpu.filter(|&cpu| host::pin_thread(cpu).is_ok());
    let (runtime, io_fallback) = match mode {
        IoMode::Blocking => (Runtime::blocking()?, None),
        IoMode::Uring => (Runtime::uring()?, None),
        IoMode::Auto => match Runtime::uring() {
            Ok(runtime) => (runtime, None),
            Err(error) => (Runtime::blocking()?, Some(error.to_string())),
        },
    };
    if let Some(reason) = io_fallback.as_ref().filter(|_| index == 0) {
        tracing::warn!("using the blocking back end, because {reason}");
    }
    let info = ShardInfo { index, cpu, io: runtime.path(), io_fallback };
    runtime.run(io_pool, async |io| {
        runtime_id.get_or_init(|| runtime::Handle::current().id());
        spawn_local(async move {
            while let Some(make) = tasks.recv().await {
                begin_hosting_callers();
                spawn_local(make());
            }
        });
        if index == 0 {
            shared.rings.open(info.io, shared.settings().caller_rings);
            let shared = shared.clone();
            spawn_local(async move { shared.rings.watch().await });
        }
        let disk = shared.settings().disk;
        if index == 0 && disk.durability != Durability::Scratch && !disk.is_read_only {
            for root in &roots {
                spawn_local(socket::serve(root.path.clone(), shared.clone()));
            }
        }

        let life = shard::run(shared.clone(), info, roots, io, Runtime::clock(), started);
        // The shard schedules its own work. tokio's cooperative budget would only stall its
        // channels.
        unconstrained(life).instrument(tracing::info_span!("shard", index)).await
    })
}

pub(crate) fn cannot_spawn(cause: std::io::Error) -> Error {
    Error::io("start a thread", cause)
}
