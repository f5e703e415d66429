//! Each job's figures over several rounds, on the engine and perhaps on fio.

pub mod chart;
mod confined;
mod context;
pub mod fio;
pub mod html;
pub mod text;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use blockyard::Stats;
use indicatif::HumanCount;

use super::job::{DIRECTIONS, Instance, Job, Plan, READ, WRITE};
use super::place::Place;
use super::run::StageResult;
use super::run::meter::{Measured, slot_of};
use crate::size::show;

/// As many as fio reports at once.
const PERCENTILES: [f64; 20] = [
    1., 10., 20., 30., 40., 50., 60., 70., 80., 90., 95., 97., 98., 99., 99.5, 99.7, 99.9, 99.95,
    99.97, 99.99,
];

const METRICS: [Metric; 6] = [
    Metric {
        label: "throughput",
        key: "bytes_per_second",
        unit: Unit::Bytes,
        of: |it| it.bandwidth,
    },
    Metric { label: "ops/s", key: "iops", unit: Unit::Count, of: |it| it.iops },
    Metric { label: "p50", key: "p50_ns", unit: Unit::Nanos, of: |it| it.percentile(50.0) },
    Metric { label: "p99", key: "p99_ns", unit: Unit::Nanos, of: |it| it.percentile(99.0) },
    Metric { label: "p99.9", key: "p99_9_ns", unit: Unit::Nanos, of: |it| it.percentile(99.9) },
    Metric {
        label: "CPU/op",
        key: "cpu_ns_per_op",
        unit: Unit::Nanos,
        of: |it| it.cpu_per_operation,
    },
];

pub struct Comparison<'a> {
    plan: &'a Plan,
    place: &'a Place,
    fio_version: Option<&'a str>,
    notes: &'a [String],
    /// By the number of the job's first instance, and the direction.
    rows: BTreeMap<(usize, usize), Row>,
    stats: Option<Stats>,
}

/// One direction of one job, with all its instances together.
struct Row {
    job: Arc<Job>,
    direction: usize,
    /// For each round.
    ours: Vec<Figures>,
    fio: Vec<Figures>,
    /// Of the gets in its stage in the last round, the percentage that memory answered.
    memory_share: u64,
}

#[derive(Clone, Default)]
pub struct Figures {
    bandwidth: f64,
    iops: f64,
    /// In nanoseconds, for each of [`PERCENTILES`].
    latencies: [f64; PERCENTILES.len()],
    /// In nanoseconds, over both directions.
    cpu_per_operation: f64,
    timeline: Vec<Sample>,
}

/// One slot of time, summed over a job's instances.
#[derive(Clone, Copy, Default)]
struct Sample {
    bytes_per_second: f64,
    /// The instances' mean latencies in nanoseconds, and how many had one.
    total_latency: f64,
    latencies: u32,
}

impl Sample {
    fn add_latency(&mut self, nanos: u64) {
        self.total_latency += nanos as f64;
        self.latencies += 1;
    }
}

struct Metric {
    label: &'static str,
    key: &'static str,
    unit: Unit,
    of: fn(&Figures) -> f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Bytes,
    Count,
    Nanos,
}

/// Over the rounds.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl<'a> Comparison<'a> {
    pub fn new(
        plan: &'a Plan,
        place: &'a Place,
        fio_version: Option<&'a str>,
        notes: &'a [String],
    ) -> Self {
        Self { plan, place, fio_version, notes, rows: BTreeMap::new(), stats: None }
    }

    pub fn add_ours(
        &mut self,
        StageResult { outcomes, hits: [memory, disk], stats, .. }: &StageResult,
    ) {
        self.stats = stats.first().cloned();
        for outcomes in outcomes.chunk_by(|_, next| next.instance.copy > 0) {
            let mut measured = Measured::new();
            outcomes.iter().for_each(|outcome| measured.add(&outcome.measured));
            let cpu = (measured.usage.user + measured.usage.system) * 1e9;
            for direction in directions_of(&outcomes[0].instance.job) {
                let flow = &measured.flows[direction];
                let mut figures = Figures {
                    bandwidth: flow.bandwidth(),
                    iops: flow.iops(),
                    latencies: PERCENTILES.map(|it| flow.latencies.percentile(it) as f64),
                    cpu_per_operation: cpu / measured.operations().max(1) as f64,
                    timeline: Vec::new(),
                };
                for outcome in outcomes {
                    for (index, slot) in outcome.whole_slots(direction).iter().enumerate() {
                        let sample = figures.sample(index);
                        sample.bytes_per_second +=
                            slot.bytes as f64 / outcome.timeline.slot.as_secs_f64();
                        if let Some(mean) = slot.total_latency.checked_div(slot.operations) {
                            sample.add_latency(mean);
                        }
                    }
                }
                let row = self.row(&outcomes[0].instance, direction);
                row.ours.push(figures);
                row.memory_share = (100 * memory).checked_div(memory + disk).unwrap_or(0);
            }
        }
    }

    pub fn add_fio(&mut self, first: &Instance, direction: usize, figures: Figures) {
        self.row(first, direction).fio.push(figures);
    }

    fn row(&mut self, first: &Instance, direction: usize) -> &mut Row {
        self.rows.entry((first.number, direction)).or_insert_with(|| Row {
            job: first.job.clone(),
            direction,
            ours: Vec::new(),
            fio: Vec::new(),
            memory_share: 0,
        })
    }

    fn rounds(&self) -> usize {
        self.rows.values().next().map_or(0, |row| row.ours.len())
    }
}

/// Those that a job's report has figures for.
fn directions_of(job: &Job) -> impl Iterator<Item = usize> {
    [READ, WRITE].into_iter().filter(|&it| job.directions[it] || (it == READ && job.reads_back()))
}

impl Row {
    /// Ours, and then fio's.
    fn medians(&self, metric: &Metric) -> [Option<f64>; 2] {
        [&self.ours, &self.fio].map(|it| Some(Spread::of(it.iter().map(metric.of))?.median))
    }

    /// Ours to fio's, round by round.
    fn ratio(&self, metric: &Metric) -> Option<Spread> {
        let pairs = self.ours.iter().zip(&self.fio);
        Spread::of(pairs.map(|(ours, fio)| (metric.of)(ours) / (metric.of)(fio)))
    }

    fn slot(&self) -> Duration {
        slot_of(&self.job)
    }

    fn size(&self) -> String {
        let sizes = &self.job.sizes
            [if self.job.directions[self.direction] { self.direction } else { WRITE }];
        match sizes.least == sizes.most {
            true => show(sizes.least),
            false => format!("{} to {}", show(sizes.least), show(sizes.most)),
        }
    }

    fn in_flight(&self) -> u64 {
        self.job.depth() * self.job.numjobs
    }

    /// Such as "random read, 4.0 KiB, 64 in flight".
    fn describe(&self) -> String {
        let order = if self.job.is_random { "random" } else { "sequential" };
        format!(
            "{order} {}, {}, {} in flight",
            DIRECTIONS[self.direction],
            self.size(),
            self.in_flight()
        )
    }
}

impl Figures {
    fn percentile(&self, percent: f64) -> f64 {
        self.latencies[PERCENTILES.partition_point(|&it| it < percent)]
    }

    fn sample(&mut self, index: usize) -> &mut Sample {
        self.timeline.resize(self.timeline.len().max(index + 1), Sample::default());
        &mut self.timeline[index]
    }
}

impl Unit {
    fn show(self, value: f64) -> String {
        match self {
            Self::Bytes => format!("{}/s", show(value as u64)),
            Self::Count => HumanCount(value.round() as u64).to_string(),
            Self::Nanos if value < 1e3 => format!("{value:.0}ns"),
            Self::Nanos => format!("{:.1?}", Duration::from_nanos(value as u64)),
        }
    }

    fn is_more_better(self) -> bool {
        self != Self::Nanos
    }
}

impl Spread {
    /// A round in which fio did nothing has no ratio.
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values.filter(|value| value.is_finite()));
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Some(Self { least: values[0], median, most: values[last] })
    }

    /// The median, and the range.
    fn show(ratio: Option<Self>) -> [String; 2] {
        let Some(Self { least, median, most }) = ratio else { return Default::default() };
        let decimals = if median < 0.1 { 3 } else { 2 };
        [format!("{median:.decimals$}"), format!("{least:.decimals$}-{most:.decimals$}")]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_ours_to_fios_within_each_round() {
        let rounds = |iops: &[f64]| {
            Vec::from_iter(iops.iter().map(|&iops| Figures { iops, ..Figures::default() }))
        };
        let (ours, fio) = (rounds(&[10., 90., 40., 30., 5.]), rounds(&[20., 30., 40., 15., 0.]));
        let row = Row { job: Arc::default(), direction: READ, ours, fio, memory_share: 0 };
        assert_eq!(row.ratio(&METRICS[1]), Some(Spread { least: 0.5, median: 1.5, most: 3.0 }));
        assert_eq!(row.medians(&METRICS[1]), [Some(30.0), Some(20.0)]);
    }
}
