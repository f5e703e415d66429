//! Instances that run at once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::runtime::{self, Handle, Runtime};
use tokio::time::{MissedTickBehavior, interval_at, sleep_until};

use super::blocks::Blocks;
use super::callers::{Placement, Running, State};
use super::meter::{Meter, Usage};
use super::{Outcome, StageResult, ingest};
use crate::bench::job::{Callers, Instance, IoEngine, Plan, Stage};

pub struct RunningStage {
    instances: Vec<Arc<Running>>,
    blocks: Arc<Blocks>,
    /// Those of the instances that have `cpus_allowed`.
    _runtimes: Vec<Runtime>,
}

/// How often to report while running, and to whom.
pub type Status<'a> = Option<(Duration, &'a dyn Fn(StageResult) -> Result<()>)>;

impl RunningStage {
    /// It must be dropped outside `runtime`.
    pub fn new(
        plan: &Plan,
        stage: &Stage,
        blocks: Arc<Blocks>,
        runtime: &Handle,
        syncs_each_put: bool,
    ) -> Result<Self> {
        let (mut runtimes, mut stops) = (Vec::new(), BTreeMap::<_, Arc<AtomicBool>>::new());
        let mut instances = Vec::new();
        for instance in stage {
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
            let invalidates = plan.invalidates(instance);
            instances.push(Arc::new(Running {
                instance: instance.clone(),
                blocks: blocks.clone(),
                must_stop: stops.entry(instance.group).or_default().clone(),
                placement,
                invalidates,
                flushes_each_write: instance.job.sync.is_some() && !syncs_each_put,
                state: State::new(instance, invalidates),
            }));
        }
        Ok(Self { instances, blocks, _runtimes: runtimes })
    }

    /// Lays out what the stage reads, and starts it cold. None of this is timed.
    pub async fn prepare(&self) -> Result<()> {
        let extents_of = |is_wanted: fn(&Running) -> bool| {
            let wanted = self.instances.iter().filter(|it| is_wanted(it));
            let mut extents = Vec::from_iter(wanted.flat_map(|it| it.instance.extents.clone()));
            extents.dedup();
            extents
        };
        let missing = extents_of(|it| it.instance.job.needs_layout());
        self.blocks.lay_out(&missing).await.context("cannot lay out the files")?;
        self.blocks.invalidate(&extents_of(|it| it.invalidates)).await
    }

    pub async fn run(&self, status: Status<'_>) -> Result<StageResult> {
        let hits_before = self.blocks.engine.stats().await?;
        let (mut usage_before, started) = (Usage::of_process(), Instant::now());
        let begin = |running: &Arc<Running>| {
            let mut state = running.state();
            state.schedule.begin(started);
            state.meter.origin = state.schedule.start + running.instance.job.ramp_time;
            state.meter.origin
        };
        let mut first_origin = self.instances.iter().map(begin).min().filter(|&it| it > started);
        let result = async |usage_before| -> Result<StageResult> {
            let outcomes = self.outcomes(Usage::of_process().plus(usage_before, -1.0));
            Ok(StageResult::new(outcomes, &hits_before, self.blocks.engine.stats().await?))
        };

        let period = status.map_or(Duration::from_secs(3600), |status| status.0);
        let mut ticks = interval_at((started + period).into(), period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut work = Box::pin(self.work());
        loop {
            tokio::select! {
                outcome = &mut work => break outcome?,
                () = sleep_until(first_origin.unwrap_or(started).into()), if first_origin.is_some() => {
                    (usage_before, first_origin) = (Usage::of_process(), None);
                }
                _ = ticks.tick() => if let Some((_, report)) = status {
                    report(result(usage_before).await?)?;
                }
            }
        }
        result(usage_before).await
    }

    async fn work(&self) -> Result<()> {
        let (streams, others): (Vec<_>, Vec<_>) = self
            .instances
            .iter()
            .cloned()
            .partition(|it| it.instance.job.ioengine == IoEngine::Stream);
        let teams = others.into_iter().map(|it| vec![it]).chain([streams]);
        let tasks = teams.filter(|team| !team.is_empty()).map(|team| {
            tokio::spawn(async move {
                let first = team[0].clone();
                let job = &first.instance.job;
                let outcome = match job.ioengine {
                    IoEngine::Stream => ingest::run(team).await,
                    _ => first.run().await,
                };
                first.must_stop.fetch_or(job.exitall, Ordering::Relaxed);
                outcome.with_context(|| format!("job {:?}", job.name))
            })
        });
        try_join_all(tasks.map(async |task| task.await?)).await.map(drop)
    }

    /// Shards work for all instances at once, so each is charged by its share of the operations.
    fn outcomes(&self, usage: Usage) -> Vec<Outcome> {
        let now = Instant::now();
        let meters = Vec::from_iter(self.instances.iter().map(|it| it.state().snapshot(now)));
        let total: u64 = meters.iter().map(|meter| meter.measured.operations()).sum();
        let outcome = |(running, Meter { mut measured, timeline, .. }): (&Arc<Running>, Meter)| {
            let share = measured.operations() as f64 / total.max(1) as f64;
            measured.usage = Usage::default().plus(usage, share);
            Outcome { instance: running.instance.clone(), measured, timeline }
        };
        self.instances.iter().zip(meters).map(outcome).collect()
    }
}

/// An error or a signal leaves callers at work.
impl Drop for RunningStage {
    fn drop(&mut self) {
        self.instances.iter().for_each(|it| it.must_stop.store(true, Ordering::Relaxed));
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
