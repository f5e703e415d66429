//! One instance at work: its callers, each with one operation in flight.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{CpuSet, sched_setaffinity};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::blocks::Blocks;
use super::pattern::Operation;
use super::schedule::Turn;
use super::sleeper::Sleeper;
use super::state::State;
use crate::bench::job::{Callers, Instance, READ, WRITE};

/// How often a sleeping caller looks whether it should stop.
const LONGEST_NAP: Duration = Duration::from_millis(50);

/// A task that thinks for less than this needs a [`Sleeper`].
const SHORT_THOUGHT: Duration = Duration::from_millis(10);

pub struct Running {
    pub instance: Instance,
    pub blocks: Arc<Blocks>,
    /// It is also set once the instance has ended.
    pub must_stop: AtomicBool,
    pub placement: Placement,
    pub invalidates: bool,
    /// For a job with `sync`, on a store that does not sync each put by itself.
    pub flushes_each_write: bool,
    pub state: Mutex<State>,
}

/// Where callers run, unless that is on a shard.
pub struct Placement {
    pub runtime: Handle,
    pub cpus: Option<CpuSet>,
}

impl Running {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn must_stop(&self) -> bool {
        self.must_stop.load(Ordering::Relaxed)
    }

    pub fn stop(&self) {
        self.must_stop.store(true, Ordering::Relaxed);
    }

    /// Makes every pass. A write's time lasts until the device has it.
    pub async fn run(self: &Arc<Self>) -> Result<()> {
        let (job, start) = (&self.instance.job, self.state().schedule.start);
        self.nap_until(start).await;
        if job.create_only || self.must_stop() {
            return Ok(());
        }
        let drains = job.directions[WRITE] && job.uses_blocks();
        let drains_each_pass = drains && (job.end_fsync || job.reads_back());
        loop {
            self.state().switch_phase(Some(job.directions));
            self.run_callers().await?;
            if drains_each_pass {
                self.blocks.flush(&self.instance).await?;
            }
            if !self.must_stop() && self.state().schedule.start_reading_back() {
                self.state().switch_phase(Some([true, false]));
                self.run_callers().await?;
            }
            if self.must_stop() || !self.state().schedule.start_pass() {
                break;
            }
            if self.invalidates {
                self.blocks.invalidate(&self.instance.extents).await?;
            }
        }
        if drains && !drains_each_pass {
            self.blocks.flush(&self.instance).await?;
        }
        self.state().switch_phase(None);
        Ok(())
    }

    async fn run_callers(self: &Arc<Self>) -> Result<()> {
        let callers =
            Vec::from_iter((0..self.instance.job.depth()).map(|_| self.clone().place_caller()));
        try_join_all(callers).await.map(drop)
    }

    async fn place_caller(self: Arc<Self>) -> Result<()> {
        match self.instance.job.callers() {
            Callers::Tasks => self.placement.runtime.clone().spawn(self.call()).await?,
            Callers::Shards => {
                let (engine, shard) = (
                    self.blocks.engine_of(&self.instance).clone(),
                    self.blocks.home_of(&self.instance),
                );
                engine.spawn_on(shard, || self.call()).await?.await?
            }
            Callers::Threads => {
                let (done, outcome) = oneshot::channel();
                let call = move || {
                    self.placement
                        .cpus
                        .iter()
                        .try_for_each(|cpus| sched_setaffinity(None, cpus))?;
                    blockyard::blocking::wait(async { Ok(self.call().await) })?
                };
                let thread = thread::Builder::new().spawn(move || drop(done.send(call())));
                thread.context("cannot start a caller's thread")?;
                outcome.await?
            }
        }
    }

    /// Does one operation after another.
    async fn call(self: Arc<Self>) -> Result<()> {
        let sleeper = self.sleeper()?;
        let mut next = self.state().take_turn(Instant::now());
        while let Some(Turn { operation, not_before, then_syncs }) = next {
            if let Some(time) = not_before {
                let now = Box::pin(self.wait_for_turn(time, sleeper.as_ref())).await;
                let mut state = self.state();
                if state.schedule.is_too_late(now) {
                    break;
                }
                state.count_start();
            }
            // A memory hit never waits, and would keep other tasks off this thread.
            tokio::task::coop::consume_budget().await;
            if self.must_stop() {
                break;
            }
            let started = Instant::now();
            let ended = self.perform(operation).await?;
            let now = if then_syncs { Box::pin(self.sync()).await? } else { ended };

            if let Some(most) = self.instance.job.max_latency[operation.direction] {
                let latency = ended - started;
                ensure!(latency <= most, "an operation took {latency:?}, more than max_latency");
            }

            let mut state = self.state();
            state.count_end(operation, [started, ended]);
            next = state.take_turn(now);
        }
        Ok(())
    }

    /// Returns when the engine answered.
    async fn perform(&self, operation: Operation) -> Result<Instant> {
        let job = &self.instance.job;
        if job.uses_blocks() {
            if operation.direction == READ {
                return self.blocks.read(operation, job.verify.is_some()).await;
            }
            self.blocks.write(operation).await?;
            if self.flushes_each_write {
                Box::pin(self.blocks.flush(&self.instance)).await?;
            }
        }
        Ok(Instant::now())
    }

    async fn sync(&self) -> Result<Instant> {
        let started = Instant::now();
        if self.instance.job.uses_blocks() {
            self.blocks.flush(&self.instance).await?;
        }
        let ended = Instant::now();
        self.state().meter.record_sync([started, ended]);
        Ok(ended)
    }

    fn sleeper(self: &Arc<Self>) -> Result<Option<Sleeper>> {
        let (job, this) = (&self.instance.job, self.clone());
        let thinks_briefly = !job.thinktime.is_zero() && job.thinktime < SHORT_THOUGHT;
        let start = || Sleeper::start(move |time| this.block_until(time));
        (thinks_briefly && job.callers() != Callers::Threads).then(start).transpose()
    }

    /// Returns the time at which it woke, which is early if the job's time is up.
    async fn wait_for_turn(&self, time: Instant, sleeper: Option<&Sleeper>) -> Instant {
        let (job, deadline) = (&self.instance.job, self.state().schedule.deadline);
        let time = deadline.map_or(time, |deadline| deadline.min(time));
        if job.callers() == Callers::Threads {
            self.block_until(time);
        } else if let Some(sleeper) = sleeper {
            sleeper.sleep_until(time).await;
        } else {
            self.nap_until(time).await;
        }
        Instant::now()
    }

    async fn nap_until(&self, time: Instant) {
        while let Some(nap) = self.next_nap(time) {
            tokio::time::sleep(nap).await;
        }
    }

    pub fn block_until(&self, time: Instant) {
        while let Some(nap) = self.next_nap(time) {
            thread::sleep(nap);
        }
    }

    fn next_nap(&self, until: Instant) -> Option<Duration> {
        let left = until.checked_duration_since(Instant::now()).filter(|_| !self.must_stop());
        left.map(|left| left.min(LONGEST_NAP))
    }
}
