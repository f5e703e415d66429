//! Instances that run at once.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use blockyard::Stats;
use futures_util::future::{OptionFuture, try_join, try_join_all};
use parking_lot::Mutex;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::runtime::{self, Handle, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Interval, MissedTickBehavior, interval_at};

use super::blocks::Blocks;
use super::callers::{Placement, Running};
use super::host::HostUse;
use super::meter::Usage;
use super::state::State;
use super::watch::{self, Steadiness};
use super::{Outcome, StageResult, ingest};
use crate::bench::job::{Callers, ExitWhat, Instance, IoEngine, Stage};

pub struct RunningStage {
    instances: Vec<Arc<Running>>,
    /// One for each instance. Of those that are reported together, the first has theirs.
    steadiness: Vec<Mutex<Steadiness>>,
    blocks: Arc<Blocks>,
    /// Those of the instances that have `cpus_allowed`.
    _runtimes: Vec<Runtime>,
}

/// How often to report while running, besides at each SIGUSR1, and to whom.
pub type Status<'a> = Option<(Option<Duration>, &'a dyn Fn(StageResult) -> Result<()>)>;

impl RunningStage {
    /// It must be dropped outside `runtime`.
    pub fn new(stage: &Stage, blocks: Arc<Blocks>, runtime: &Handle) -> Result<Self> {
        let (mut runtimes, mut instances) = (Vec::new(), Vec::<Arc<Running>>::new());
        let mut ramp_bytes = Arc::default();
        for instance in &stage.instances {
            if !instances.last().is_some_and(|last| instance.is_reported_with(&last.instance)) {
                ramp_bytes = Arc::default();
            }
            let mut placement = Placement { runtime: runtime.clone(), cpus: cpus_of(instance)? };
            if let Some(cpus) = placement.cpus.filter(|_| instance.job.callers() == Callers::Tasks)
            {
                let own = runtime::Builder::new_multi_thread()
                    .worker_threads(u64::from(cpus.count()).min(instance.job.depth()) as usize)
                    .on_thread_start(move || sched_setaffinity(None, &cpus).unwrap_or_default())
                    .enable_time()
                    .build()
                    .context("cannot start the callers' threads")?;
                placement.runtime = own.handle().clone();
                runtimes.push(own);
            }
            let invalidates = stage.invalidates(instance);
            instances.push(Arc::new(Running {
                instance: instance.clone(),
                blocks: blocks.clone(),
                must_stop: false.into(),
                placement,
                invalidates,
                flushes_each_write: instance.job.sync.is_some() && !stage.store.syncs_each_put,
                state: State::new(instance, invalidates, Arc::clone(&ramp_bytes)).into(),
            }));
        }
        let steadiness = instances.iter().map(|_| Mutex::default()).collect();
        Ok(Self { instances, steadiness, blocks, _runtimes: runtimes })
    }

    /// Lays out what the stage reads, and starts it cold. None of this is timed.
    pub async fn prepare(&self) -> Result<()> {
        let extents_of = |is_wanted: fn(&Running) -> bool| {
            let wanted = self.instances.iter().filter(|it| is_wanted(it));
            let mut extents = Vec::from_iter(wanted.flat_map(|it| it.instance.extents.clone()));
            extents.dedup();
            extents
        };
        let missing = extents_of(|it| it.instance.lays_out);
        self.blocks.lay_out(&missing).await.context("cannot lay out the files")?;
        self.blocks.invalidate(&extents_of(|it| it.invalidates)).await?;
        self.blocks
            .pre_read(&extents_of(|it| it.instance.lays_out && it.instance.job.pre_read))
            .await
    }

    /// `directories` are those of its stores.
    pub async fn run(&self, directories: &[PathBuf], status: Status<'_>) -> Result<StageResult> {
        let has_disks = self.instances.iter().any(|it| it.instance.job.disk_util);
        let directories = if has_disks { directories } else { &[] };
        let (stats_before, usage_before) = (self.stats().await?, Usage::of_process());
        let (host_before, started) = (HostUse::read(directories, Duration::ZERO), Instant::now());
        self.instances.iter().for_each(|it| it.state().begin(started));
        let result = async || -> Result<StageResult> {
            let host = HostUse::read(directories, started.elapsed()).since(&host_before);
            Ok(StageResult::new(
                self.outcomes(usage_before),
                host,
                &stats_before,
                self.stats().await?,
            ))
        };

        let period = status.and_then(|status| status.0);
        let mut ticks = period.map(|period| interval_at((started + period).into(), period));
        ticks.iter_mut().for_each(|it| it.set_missed_tick_behavior(MissedTickBehavior::Delay));
        let mut requests = signal(SignalKind::user_defined1())?;
        let (mut work, mut watching) = (Box::pin(self.work()), Box::pin(self.watch()));
        loop {
            tokio::select! {
                outcome = &mut work => break outcome?,
                outcome = &mut watching => outcome?,
                Some(_) = OptionFuture::from(ticks.as_mut().map(Interval::tick)) => {}
                _ = requests.recv() => {}
            }
            if let Some((_, report)) = status {
                report(result().await?)?;
            }
        }
        result().await
    }

    pub fn stop(&self) {
        self.instances.iter().for_each(|it| it.stop());
    }

    async fn stats(&self) -> Result<Vec<Stats>> {
        Ok(try_join_all(self.blocks.engines.iter().map(|it| it.stats())).await?)
    }

    /// Returns only with an error.
    async fn watch(&self) -> Result<()> {
        let teams =
            self.instances.chunk_by(|one, next| next.instance.is_reported_with(&one.instance));
        let found = |team: &[Arc<Running>]| {
            &self.steadiness[team[0].instance.number - self.instances[0].instance.number]
        };
        let steady_states = try_join_all(teams.map(|team| watch::steady_state(team, found(team))));
        try_join(steady_states, try_join_all(self.instances.iter().map(watch::least_rate))).await?;
        std::future::pending().await
    }

    async fn work(&self) -> Result<()> {
        let (streams, others): (Vec<_>, Vec<_>) = self
            .instances
            .iter()
            .cloned()
            .partition(|it| it.instance.job.ioengine == IoEngine::Stream);
        let teams = others.into_iter().map(|it| vec![it]).chain([streams]);
        // As in fio, any job's end counts once one job has `exitall`.
        let exits_all = self.instances.iter().any(|it| it.instance.job.exitall);
        let tasks = teams.filter(|team| !team.is_empty()).map(async |team| {
            let (first, members) = (team[0].clone(), team.clone());
            let Instance { job, group, .. } = &team[0].instance;
            let outcome = match job.ioengine {
                IoEngine::Stream => tokio::spawn(ingest::run(members)).await?,
                _ => tokio::spawn(async move { first.run().await }).await?,
            };
            let ends = |it: &&Arc<Running>| {
                job.exit_what != ExitWhat::Group || it.instance.group == *group
            };
            let others = if exits_all { &self.instances[..] } else { &[] };
            others.iter().filter(ends).chain(&team).for_each(|it| it.stop());
            outcome.with_context(|| format!("job {:?}", job.name))
        });
        try_join_all(tasks).await.map(drop)
    }

    /// Shards work for all instances at once, so each is charged by its share of the operations.
    fn outcomes(&self, usage_before: Usage) -> Vec<Outcome> {
        let (now, clock) = (Instant::now(), SystemTime::now());
        let ramp_ends = self.instances.iter().filter_map(|running| {
            let state = running.state();
            Some((state.meter.origin, state.usage_before?))
        });
        let first = ramp_ends.min_by_key(|end| end.0);
        let usage = Usage::of_process().plus(first.map_or(usage_before, |it| it.1), -1.0);
        let outcome = |(running, steadiness): (&Arc<Running>, &Mutex<Steadiness>)| {
            let state = running.state();
            let meter = state.snapshot(now);
            Outcome {
                instance: running.instance.clone(),
                started: clock - now.duration_since(meter.origin),
                is_ramping: state.usage_before.is_none(),
                measured: meter.measured,
                timeline: meter.timeline,
                steadiness: steadiness.lock().clone(),
            }
        };
        let mut outcomes = Vec::from_iter(self.instances.iter().zip(&self.steadiness).map(outcome));
        let total: u64 = outcomes.iter().map(|it| it.measured.operations()).sum();
        for Outcome { measured, .. } in &mut outcomes {
            let share = measured.operations() as f64 / total.max(1) as f64;
            measured.usage = Usage::default().plus(usage, share);
        }
        outcomes
    }
}

/// An error leaves callers at work.
impl Drop for RunningStage {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The CPUs that an instance's callers are bound to.
pub fn cpus_of(Instance { job, copy, .. }: &Instance) -> Result<Option<CpuSet>> {
    if job.cpus.is_empty() {
        return Ok(None);
    }
    let (allowed, mut chosen) = (sched_getaffinity(None)?, CpuSet::new());
    for (index, &cpu) in job.cpus.iter().enumerate() {
        ensure!(
            allowed.is_set(cpu),
            "job {:?}: cpus_allowed: CPU {cpu} is not available",
            job.name
        );
        if !job.splits_cpus || index == copy % job.cpus.len() {
            chosen.set(cpu);
        }
    }
    Ok(Some(chosen))
}
