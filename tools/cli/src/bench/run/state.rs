//! How far one instance has come.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::meter::{Meter, Usage};
use super::pattern::Operation;
use super::schedule::{Schedule, Turn};
use crate::bench::job::{Instance, Job};

/// Stands for the end of a ramp whose size is not reached yet.
const FAR_AWAY: Duration = Duration::from_secs(1 << 32);

/// A caller locks this once for each operation.
pub struct State {
    job: Arc<Job>,
    pub schedule: Schedule,
    /// As in fio, it starts again when the ramp ends, so a job that ends sooner still has figures.
    pub meter: Meter,
    pub ramp_end: Instant,
    /// What the process had used when the ramp ended. It is `None` until then.
    pub usage_before: Option<Usage>,
    /// The bytes done in the ramp, by all the instances that are reported together.
    ramp_bytes: Arc<AtomicU64>,
    in_flight: u64,
    /// The directions that are at work, and since when.
    phase: Option<([bool; 2], Instant)>,
}

impl State {
    pub fn new(instance: &Instance, invalidates: bool, ramp_bytes: Arc<AtomicU64>) -> Self {
        let (job, mut schedule) = (instance.job.clone(), Schedule::new(instance));
        schedule.pauses_between_passes |= invalidates;
        let meter = Meter::new(&job, schedule.start);
        let ramp_end = schedule.start;
        Self {
            job,
            schedule,
            meter,
            ramp_end,
            usage_before: None,
            ramp_bytes,
            in_flight: 0,
            phase: None,
        }
    }

    /// The instance starts its delay at `now`.
    pub fn begin(&mut self, now: Instant) {
        self.schedule.begin(now);
        let ramp = self.job.ramp_size.map_or(self.job.ramp_time, |_| FAR_AWAY);
        (self.meter.origin, self.ramp_end) = (self.schedule.start, self.schedule.start + ramp);
    }

    /// What has been measured, with the time of the phase that is under way.
    pub fn snapshot(&self, now: Instant) -> Meter {
        let mut meter = self.meter.clone();
        self.phase.inspect(|&(directions, since)| meter.add_time(directions, [since, now]));
        meter
    }

    pub fn switch_phase(&mut self, directions: Option<[bool; 2]>) {
        let now = Instant::now();
        self.phase.inspect(|&(earlier, since)| self.meter.add_time(earlier, [since, now]));
        self.phase = directions.map(|directions| (directions, now));
    }

    pub fn take_turn(&mut self, now: Instant) -> Option<Turn> {
        self.end_ramp_if_due(now);
        self.schedule.next(now).inspect(|turn| {
            if turn.not_before.is_none() {
                self.count_start();
            }
        })
    }

    pub fn count_start(&mut self) {
        self.in_flight += 1;
        self.meter.measured.depths[self.in_flight.min(64).ilog2() as usize] += 1;
    }

    pub fn count_end(&mut self, operation: Operation, times: [Instant; 2]) {
        self.in_flight -= 1;
        self.end_ramp_if_due(times[1]);
        self.meter.record(operation, 1, times);
        if self.usage_before.is_none() {
            self.ramp_bytes.fetch_add(operation.len, Ordering::Relaxed);
        }
    }

    pub fn end_ramp_if_due(&mut self, now: Instant) {
        if self.usage_before.is_some() {
            return;
        }
        if self.job.ramp_size.is_some_and(|size| self.ramp_bytes.load(Ordering::Relaxed) >= size) {
            self.ramp_end = now;
        }
        if now >= self.ramp_end {
            self.meter = Meter::new(&self.job, self.ramp_end);
            self.usage_before = Some(Usage::of_process());
            self.schedule.end_ramp(self.ramp_end);
        }
    }
}
