//! Running a plan against temporary stores, through the engine's public API.

mod blocks;
mod callers;
mod contents;
mod ingest;
pub mod meter;
mod offsets;
mod pattern;
mod schedule;
mod sleeper;
mod stage;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use blockyard::{Config, Stats, SyncMode};
use indicatif::ProgressBar;

use self::blocks::Blocks;
use self::meter::{Measured, Slot, Timeline};
use self::stage::RunningStage;
pub use self::stage::Status;
use super::job::{Instance, Level, Plan, Stage, WRITE};
use super::place::Place;
use super::signals::Interruptible;
use crate::output::{printable, tell};
use crate::size::show;
use crate::store::with_engine;

/// What one instance did.
#[derive(Clone)]
pub struct Outcome {
    pub instance: Instance,
    pub measured: Measured,
    pub timeline: Timeline,
}

#[derive(Clone)]
pub struct StageResult {
    pub outcomes: Vec<Outcome>,
    /// The gets that memory answered, and those that the disk did. They include the ramp's.
    pub hits: [u64; 2],
    /// The store as the stage left it.
    pub stats: Stats,
}

pub struct Runner<'a> {
    pub plan: &'a Plan,
    pub config: Config,
    pub place: &'a Place,
    pub runtime: Interruptible,
    pub progress: ProgressBar,
}

impl Outcome {
    /// A direction's slots, without a last one that the end of the instance cut short.
    pub fn whole_slots(&self, direction: usize) -> &[Slot] {
        let slots = &self.timeline.slots[direction];
        let whole = self.measured.runtime.as_nanos() / self.timeline.slot.as_nanos();
        &slots[..slots.len().min(whole as usize)]
    }
}

impl StageResult {
    fn new(outcomes: Vec<Outcome>, before: &Stats, stats: Stats) -> Self {
        let disk_hits = |stats: &Stats| stats.shards.iter().map(|it| it.disk_hits).sum::<u64>();
        let hits = [stats.memory_hits - before.memory_hits, disk_hits(&stats) - disk_hits(before)];
        Self { outcomes, hits, stats }
    }
}

impl Runner<'_> {
    /// Refuses now what would fail only after some jobs had run.
    pub fn check(&self) -> Result<()> {
        self.plan.instances().try_for_each(|instance| stage::cpus_of(instance).map(drop))?;
        for stages in self.plan.sequences() {
            let mut longest = BTreeMap::new();
            let readers = stages.iter().flatten().filter(|it| it.job.needs_layout());
            for extent in readers.flat_map(|instance| &instance.extents) {
                if self.plan.files[extent.file].level() != Level::MemoryOnly {
                    let len = longest.entry(extent.file).or_insert(0);
                    *len = extent.len.max(*len);
                }
            }
            let (needed, free) =
                (longest.into_values().fold(0, u64::saturating_add), self.place.free_bytes()?);
            ensure!(
                needed <= free,
                "the files to read take {}, and {} is free",
                show(needed),
                show(free)
            );
        }
        Ok(())
    }

    /// Runs one of the plan's sequences on a store of its own, which is then deleted. `done` gets
    /// each stage's result.
    pub fn run(
        &self,
        stages: &[Stage],
        status: Status,
        mut done: impl FnMut(StageResult),
    ) -> Result<()> {
        let needs_persistence =
            |it: &Instance| it.job.persistent || it.job.syncs() || self.plan.invalidates(it);
        let is_persistent = stages.iter().flatten().any(needs_persistence);
        // A scratch store makes and deletes its own folders.
        let folders = if is_persistent { self.place.fresh_folders()? } else { Vec::new() };

        // The store is reopened where the way that it syncs has to change.
        for chunk in stages.chunk_by(|one, next| syncs_each_put(one) == syncs_each_put(next)) {
            let syncs_each_put = syncs_each_put(&chunk[0]);
            let (config, paths) = (self.config.clone(), folders.iter().map(|it| it.path()));
            let config = match (is_persistent, syncs_each_put) {
                (false, _) => config.dirs(self.place.dirs()),
                (true, true) => config.dirs(paths).persistent(SyncMode::Always),
                (true, false) => config.dirs(paths).persistent(SyncMode::OnFlush),
            };
            with_engine(config, |engine| {
                let blocks = Arc::new(Blocks::new(engine.as_async().clone(), self.plan, stages)?);
                for stage in chunk {
                    let handle = self.runtime.handle();
                    let running = RunningStage::new(
                        self.plan,
                        stage,
                        blocks.clone(),
                        handle,
                        syncs_each_put,
                    )?;
                    let name = printable(&stage[0].job.name);
                    self.progress.set_message(format!("laying out {name}"));
                    self.runtime.block_on(running.prepare())?;
                    self.progress.set_message(name.into_owned());
                    let result = self.runtime.block_on(running.run(status))?;
                    self.warn_of_idle_jobs(&result);
                    done(result);
                    self.progress.inc(1);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn warn_of_idle_jobs(&self, result: &StageResult) {
        for Outcome { instance, measured, .. } in &result.outcomes {
            if measured.operations() == 0 && !instance.job.ramp_time.is_zero() && instance.copy == 0
            {
                let name = &instance.job.name;
                let warning =
                    format!("warning: job {name:?} ended within its ramp_time; add time_based");
                self.progress.suspend(|| tell(warning));
            }
        }
    }
}

/// Whether the stage writes, and wants every write durable when it returns.
fn syncs_each_put(stage: &Stage) -> bool {
    let mut writers = stage.iter().filter(|it| it.job.directions[WRITE]).peekable();
    writers.peek().is_some() && writers.all(|it| it.job.sync.is_some())
}
