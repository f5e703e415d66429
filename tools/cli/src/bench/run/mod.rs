//! Running a plan against temporary stores, through the engine's public API.

mod blocks;
mod callers;
mod contents;
pub mod host;
mod ingest;
pub mod meter;
mod offsets;
mod pattern;
mod schedule;
mod sleeper;
mod stage;
mod state;
mod stores;
pub mod watch;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::Result;
use blockyard::Stats;
use indicatif::ProgressBar;

use self::blocks::Blocks;
use self::host::HostUse;
use self::meter::{Measured, Meter, Slot, Timeline};
use self::stage::RunningStage;
pub use self::stage::Status;
pub use self::stores::Stores;
use self::watch::Steadiness;
use super::job::{ExitWhat, Instance, Plan, Stage};
use super::signals::{Interrupted, Interruptible};
use crate::output::printable;

/// What one instance did.
#[derive(Clone)]
pub struct Outcome {
    pub instance: Instance,
    /// The end of its ramp, or its start while it is still in that.
    pub started: SystemTime,
    pub is_ramping: bool,
    pub measured: Measured,
    pub timeline: Timeline,
    pub steadiness: Steadiness,
}

#[derive(Clone)]
pub struct StageResult {
    pub outcomes: Vec<Outcome>,
    /// The gets that memory answered, and those that the disk did. They include the ramp's.
    pub hits: [u64; 2],
    pub host: HostUse,
    /// Each store as the stage left it.
    pub stats: Vec<Stats>,
}

pub struct Runner<'a> {
    pub plan: &'a Plan,
    pub stores: Stores<'a>,
    pub runtime: Interruptible,
    pub progress: ProgressBar,
}

impl Outcome {
    pub fn not_started(instance: &Instance) -> Self {
        let Meter { measured, timeline, .. } = Meter::new(&instance.job, Instant::now());
        let (instance, started) = (instance.clone(), SystemTime::UNIX_EPOCH);
        Self {
            instance,
            started,
            is_ramping: false,
            measured,
            timeline,
            steadiness: Steadiness::default(),
        }
    }

    /// A direction's slots, without a last one that the end of the instance cut short.
    pub fn whole_slots(&self, direction: usize) -> &[Slot] {
        let slots = &self.timeline.slots[direction];
        let whole = self.measured.runtime.as_nanos() / self.timeline.slot.as_nanos();
        &slots[..slots.len().min(whole as usize)]
    }
}

impl StageResult {
    fn new(outcomes: Vec<Outcome>, host: HostUse, before: &[Stats], stats: Vec<Stats>) -> Self {
        let memory = |stats: &[Stats]| stats.iter().map(|it| it.memory_hits).sum::<u64>();
        let disk = |stats: &[Stats]| {
            stats.iter().flat_map(|it| &it.shards).map(|it| it.disk_hits).sum::<u64>()
        };
        let hits = [memory(&stats) - memory(before), disk(&stats) - disk(before)];
        Self { outcomes, hits, host, stats }
    }
}

impl Runner<'_> {
    /// Refuses now what would fail only after some jobs had run.
    pub fn check(&self) -> Result<()> {
        self.plan.instances().try_for_each(|instance| stage::cpus_of(instance).map(drop))?;
        self.plan.stages.iter().try_for_each(|stage| self.stores.check(stage))
    }

    /// Runs one of the plan's sequences on stores of its own, which are then deleted. `done` gets
    /// each stage's result, also that of one which a signal cuts short. Returns whether later
    /// sequences should run.
    pub fn run(
        &self,
        stages: &[Stage],
        status: Status,
        mut done: impl FnMut(StageResult),
    ) -> Result<bool> {
        let directories = self.stores.place.all_dirs(stages);
        self.stores.with_engines(&stages[0], |engines| {
            let blocks = Arc::new(Blocks::new(engines, stages)?);
            for stage in stages {
                let running = RunningStage::new(stage, blocks.clone(), self.runtime.handle())?;
                let jobs = || stage.instances.iter().map(|it| &it.job);
                let name = printable(&stage.instances[0].job.name);
                self.progress.set_message(format!("laying out {name}"));
                self.runtime.block_on(running.prepare())?;
                self.progress.set_message(name.into_owned());
                let mut work = pin!(running.run(&directories, status));
                match self.runtime.block_on(&mut work) {
                    Err(error) if error.is::<Interrupted>() => {
                        running.stop();
                        done(self.runtime.handle().block_on(work)?);
                        return Err(error);
                    }
                    result => done(result?),
                }
                self.progress.inc(1);
                if jobs().any(|it| it.exitall) && jobs().any(|it| it.exit_what == ExitWhat::All) {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }
}
