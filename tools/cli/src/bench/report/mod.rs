//! fio's reports and logs.

pub mod json;
pub mod logs;
pub mod normal;
pub mod terse;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::job::{DIRECTIONS, Job, Plan, READ, WRITE};
use super::place::Place;
use super::run::host::HostUse;
use super::run::meter::{Flow, Latencies, MAX_LOG_ENTRIES, Measured, Slot};
use super::run::watch::Steadiness;
use super::run::{Outcome, StageResult};

pub const VERSION: &str = concat!("blockyard-", env!("CARGO_PKG_VERSION"));

/// The release of fio whose interface this follows, in the form of a build between two releases.
pub const VERSION_AS_FIO: &str = concat!("fio-3.41-blockyard-", env!("CARGO_PKG_VERSION"));

/// Each call submits one operation and completes one, and fio counts 1 to 4 in the second.
const BATCHES: [&str; 7] = ["0", "4", "8", "16", "32", "64", ">=64"];

const DEPTHS: [&str; 7] = ["1", "2", "4", "8", "16", "32", ">=64"];

/// The upper ends of the bands of latency, within each unit.
const BANDS: [u64; 10] = [2, 4, 10, 20, 50, 100, 250, 500, 750, 1000];

/// The run so far, which each format prints.
pub struct Report<'a> {
    pub version: &'a str,
    pub plan: &'a Plan,
    pub place: &'a Place,
    /// Those of the plan's first stages.
    pub results: &'a [StageResult],
    /// What was known before the run.
    pub notes: &'a [String],
    pub idleness: Option<Idleness>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Idleness {
    System,
    Percpu,
}

/// One instance, or with `group_reporting` all those of a group.
struct Entry {
    job: Arc<Job>,
    group: usize,
    instances: usize,
    started: SystemTime,
    measured: Measured,
    steadiness: Steadiness,
    /// Reads, writes and trims, or their sum, or both.
    directions: Vec<Direction>,
}

struct Direction {
    name: &'static str,
    flow: Flow,
    /// In KiB a second, and in operations a second.
    bandwidth: Samples,
    iops: Samples,
    /// Its percentage of its group's bandwidth, if it has samples.
    share: f64,
}

#[derive(Clone, Copy, Default)]
struct Samples {
    least: f64,
    most: f64,
    mean: f64,
    deviation: f64,
    count: usize,
}

impl Report<'_> {
    /// As in fio, jobs that have not started are there too.
    fn entries(&self) -> Vec<Entry> {
        let started = Vec::from_iter(self.results.iter().flat_map(|stage| &stage.outcomes));
        let waiting =
            Vec::from_iter(self.plan.instances().skip(started.len()).map(Outcome::not_started));
        let outcomes = started.into_iter().chain(&waiting).filter(|it| it.instance.job.stats);
        let (outcomes, mut entries) = (Vec::from_iter(outcomes), Vec::new());
        for group in outcomes.chunk_by(|one, next| one.instance.group == next.instance.group) {
            let total = sum(group);
            let teams = group.chunk_by(|one, next| next.instance.is_reported_with(&one.instance));
            entries.extend(teams.map(|team| Entry::new(team, &total)));
        }
        entries
    }

    fn host(&self) -> HostUse {
        self.results.iter().fold(HostUse::default(), |sum, result| sum.plus(&result.host))
    }

    /// The percentage of idle time of all CPUs, and of each if that is asked for.
    fn idleness(&self) -> Option<(f64, Vec<(u32, f64)>)> {
        let (kind, idleness) = (self.idleness?, self.host().idleness());
        let each = idleness.iter().filter_map(|(&cpu, &idle)| Some((cpu?, idle)));
        let all = idleness.get(&None).copied().unwrap_or_default();
        Some((all, each.filter(|_| kind == Idleness::Percpu).collect()))
    }

    /// With those that the run has brought up.
    pub fn notes(&self) -> Vec<String> {
        let mut found = BTreeSet::new();
        for StageResult { outcomes, stats, .. } in self.results {
            found.extend(stats.iter().filter_map(|it| it.io_fallback.clone()));
            for Outcome { instance, is_ramping, measured, timeline, .. } in outcomes {
                let name = &instance.job.name;
                if *is_ramping && measured.operations() > 0 {
                    found.insert(format!(
                        "job {name:?} has not left its ramp, so its figures are the ramp's"
                    ));
                }
                if timeline.entries.as_ref().is_some_and(|it| it.len() == MAX_LOG_ENTRIES) {
                    found.insert(format!(
                        "the logs of {name:?} end after {MAX_LOG_ENTRIES} operations; set log_avg_msec"
                    ));
                }
            }
        }
        self.notes.iter().cloned().chain(found).collect()
    }
}

impl Entry {
    fn new(outcomes: &[&Outcome], group: &Measured) -> Self {
        let (first, measured) = (outcomes[0], sum(outcomes));
        let direction = |name, parts: &[usize]| {
            let [flow, whole] = [&measured, group].map(|measured| {
                let mut flow = Flow::new();
                parts.iter().for_each(|&part| flow.add(&measured.flows[part]));
                flow
            });
            let samples = |time: Duration, amount: fn(&Slot) -> f64| {
                let each = outcomes.iter().flat_map(|outcome| {
                    parts.iter().map(move |&part| Samples::of(outcome, part, time, amount))
                });
                each.fold(Samples::default(), Samples::plus)
            };
            let times = first.instance.job.sample_times;
            let bandwidth = samples(times[0], |slot| slot.bytes as f64 / 1024.0);
            let iops = samples(times[1], |slot| slot.operations as f64);
            let share = percent(bandwidth.mean * 1024.0, whole.bandwidth()).min(100.0);
            Direction { name, flow, bandwidth, iops, share }
        };
        let (job, mut directions) = (first.instance.job.clone(), Vec::new());
        if job.shows_directions {
            directions.extend([READ, WRITE].map(|it| direction(DIRECTIONS[it], &[it])));
            directions.push(direction("trim", &[]));
        }
        directions.extend(job.shows_sum.then(|| direction("mixed", &[READ, WRITE])));
        let (group, steadiness) = (first.instance.group, first.steadiness.clone());
        Self {
            job,
            group,
            instances: outcomes.len(),
            started: first.started,
            measured,
            steadiness,
            directions,
        }
    }

    fn batches(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let share = if self.measured.operations() > 0 { 100.0 } else { 0.0 };
        BATCHES.into_iter().zip([0.0, share, 0.0, 0.0, 0.0, 0.0, 0.0])
    }

    /// User and system time, as percentages of the runtime.
    fn cpu(&self) -> [f64; 2] {
        let Measured { usage, runtime, .. } = self.measured;
        [usage.user, usage.system].map(|seconds| percent(seconds, runtime.as_secs_f64()))
    }

    fn depths(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let total = self.measured.depths.iter().sum::<u64>() as f64;
        DEPTHS.into_iter().zip(self.measured.depths.map(|count| percent(count as f64, total)))
    }

    /// The percentage of operations in each band of nanoseconds, microseconds and milliseconds.
    fn bands(&self) -> [Vec<(String, f64)>; 3] {
        let mut all = Latencies::new();
        self.measured.flows.iter().for_each(|flow| all.add(&flow.latencies));
        let mut recorded = all.histogram.iter_recorded().peekable();
        let mut band = |label: String, end: u64| {
            let below = std::iter::from_fn(|| recorded.next_if(|it| it.value_iterated_to() < end));
            let count: u64 = below.map(|bucket| bucket.count_at_value()).sum();
            (label, percent(count as f64, all.count() as f64))
        };
        let mut bands = [1, 1000, 1_000_000]
            .map(|unit| Vec::from(BANDS.map(|end| band(end.to_string(), end * unit))));
        bands[2].extend([band("2000".into(), 2_000_000_000), band(">=2000".into(), u64::MAX)]);
        bands
    }
}

impl Samples {
    /// Each sample spans about `time`, unless the job logs at an interval.
    fn of(outcome: &Outcome, direction: usize, time: Duration, amount: fn(&Slot) -> f64) -> Self {
        let (slots, slot) = (outcome.whole_slots(direction), outcome.timeline.slot);
        let is_logged = outcome.instance.job.logs.interval.is_some();
        let per_sample =
            if is_logged { 1 } else { time.div_duration_f64(slot).round().max(1.0) as usize };
        let idle = slots.iter().take_while(|slot| slot.operations == 0).count();
        let rate = |slots: &[Slot]| {
            slots.iter().map(amount).sum::<f64>() / (slot.as_secs_f64() * per_sample as f64)
        };
        let rates = Vec::from_iter(slots[idle..].chunks_exact(per_sample).map(rate));
        if rates.is_empty() {
            return Self::default();
        }
        let mean = rates.iter().sum::<f64>() / rates.len() as f64;
        let spread: f64 = rates.iter().map(|rate| (rate - mean).powi(2)).sum();
        Self {
            least: rates.iter().copied().fold(f64::MAX, f64::min),
            most: rates.iter().copied().fold(0.0, f64::max),
            mean,
            deviation: (spread / (rates.len() - 1).max(1) as f64).sqrt(),
            count: rates.len(),
        }
    }

    /// Instances run side by side, so their rates add up.
    fn plus(self, other: Self) -> Self {
        Self {
            least: self.least + other.least,
            most: self.most + other.most,
            mean: self.mean + other.mean,
            deviation: self.deviation.hypot(other.deviation),
            count: self.count + other.count,
        }
    }
}

fn sum(outcomes: &[&Outcome]) -> Measured {
    let mut sum = Measured::new();
    outcomes.iter().for_each(|outcome| sum.add(&outcome.measured));
    sum
}

fn unix_millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

fn percent(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { 100.0 * part / whole } else { 0.0 }
}

/// Rounded up, so that nothing that happened took no time.
fn millis(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000) as u64
}
