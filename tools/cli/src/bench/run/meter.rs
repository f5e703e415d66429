//! What is measured of one instance.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::{TimeVal, TimeValLike};

use super::pattern::Operation;
use crate::bench::job::Job;

/// Percentiles are within 1%. fio's are within 1.6%.
const SIGNIFICANT_DIGITS: u8 = 2;

/// The length of a slot, unless the job asks for logs of another.
const SLOT: Duration = Duration::from_millis(100);

/// fio sorts latencies into this many bins: 64 for each power of two.
pub const BINS: u16 = 29 * 64;

/// The most entries in a log of single operations: 512 MiB of memory.
pub const MAX_LOG_ENTRIES: usize = 1 << 24;

#[derive(Clone)]
pub struct Measured {
    pub flows: [Flow; 2],
    pub syncs: Latencies,
    /// Operations by how many were in flight as they started: 1, 2 to 3, 4 to 7, up to 64 and more.
    pub depths: [u64; 7],
    pub runtime: Duration,
    /// Its share of what the whole process used.
    pub usage: Usage,
}

/// One direction.
#[derive(Clone)]
pub struct Flow {
    pub bytes: u64,
    pub runtime: Duration,
    pub latencies: Latencies,
}

#[derive(Clone)]
pub struct Latencies {
    /// Nanoseconds.
    pub histogram: Histogram<u64>,
    least: u64,
    pub most: u64,
    pub sum: f64,
    sum_of_squares: f64,
}

/// What ended when, counted from the end of the ramp.
#[derive(Clone)]
pub struct Timeline {
    pub slot: Duration,
    pub slots: [Vec<Slot>; 2],
    /// Kept only for a log of single operations.
    pub entries: Option<Vec<Entry>>,
    /// Kept only for a log of histograms, each of which spans the time that comes with them.
    pub histograms: Option<(Duration, Histograms)>,
}

/// By the number of the span and the direction: the last size, and the count in each of fio's bins.
pub type Histograms = BTreeMap<(u64, usize), (u64, BTreeMap<u16, u64>)>;

#[derive(Clone, Copy, Default)]
pub struct Slot {
    pub operations: u64,
    pub bytes: u64,
    pub total_latency: u64,
    pub most_latency: u64,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub nanos: u64,
    pub latency: u64,
    pub offset: u64,
    pub bytes: u32,
    pub direction: u8,
}

/// CPU seconds, and counts of events.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub user: f64,
    pub system: f64,
    pub switches: f64,
    pub major_faults: f64,
    pub minor_faults: f64,
}

#[derive(Clone)]
pub struct Meter {
    /// What ends earlier is not recorded.
    pub origin: Instant,
    pub measured: Measured,
    pub timeline: Timeline,
}

pub fn slot_of(job: &Job) -> Duration {
    job.logs.interval.unwrap_or(job.sample_times.into_iter().fold(SLOT, Duration::min))
}

impl Meter {
    pub fn new(job: &Job, origin: Instant) -> Self {
        let timeline = Timeline {
            slot: slot_of(job),
            slots: Default::default(),
            entries: (job.logs.have_series() && job.logs.interval.is_none()).then(Vec::new),
            histograms: job
                .logs
                .histogram
                .as_ref()
                .and(job.logs.histogram_interval)
                .map(|it| (it, BTreeMap::new())),
        };
        Self { origin, measured: Measured::new(), timeline }
    }

    /// Records `count` operations with one latency.
    pub fn record(&mut self, operation: Operation, count: u64, times: [Instant; 2]) {
        let Operation { direction, offset, len: size, .. } = operation;
        let Some(at) = times[1].checked_duration_since(self.origin) else { return };
        let (at, latency) = (at.as_nanos() as u64, (times[1] - times[0]).as_nanos() as u64);
        let flow = &mut self.measured.flows[direction];
        flow.bytes += count * size;
        flow.latencies.record(latency, count);

        let index = (at / self.timeline.slot.as_nanos() as u64) as usize;
        let slots = &mut self.timeline.slots[direction];
        if slots.len() <= index {
            slots.resize(index + 1, Slot::default());
        }
        slots[index].operations += count;
        slots[index].bytes += count * size;
        slots[index].total_latency += count * latency;
        slots[index].most_latency = slots[index].most_latency.max(latency);
        if let Some(entries) = &mut self.timeline.entries {
            let entry = Entry {
                nanos: at,
                latency,
                offset,
                bytes: size as u32,
                direction: direction as u8,
            };
            let count = (count as usize).min(MAX_LOG_ENTRIES - entries.len());
            entries.extend(std::iter::repeat_n(entry, count));
        }
        if let Some((span, histograms)) = &mut self.timeline.histograms {
            let histogram = histograms.entry((at / span.as_nanos() as u64, direction)).or_default();
            let dropped_bits = latency.max(64).ilog2() - 6;
            let bin = u64::from(dropped_bits) * 64 + (latency >> dropped_bits);
            *histogram.1.entry((bin as u16).min(BINS - 1)).or_default() += count;
            histogram.0 = size;
        }
    }

    pub fn record_sync(&mut self, [started, ended]: [Instant; 2]) {
        if ended >= self.origin {
            self.measured.syncs.record((ended - started).as_nanos() as u64, 1);
        }
    }

    /// Counts the time from `started` to `ended`, less any of the ramp, for these directions.
    pub fn add_time(&mut self, directions: [bool; 2], [started, ended]: [Instant; 2]) {
        let time = ended - started.max(self.origin);
        self.measured.runtime += time;
        for (flow, _) in self.measured.flows.iter_mut().zip(directions).filter(|it| it.1) {
            flow.runtime += time;
        }
    }
}

impl Measured {
    pub fn new() -> Self {
        let (depths, runtime, usage) = Default::default();
        Self { flows: [Flow::new(), Flow::new()], syncs: Latencies::new(), depths, runtime, usage }
    }

    pub fn operations(&self) -> u64 {
        self.flows.iter().map(|flow| flow.latencies.count()).sum()
    }

    /// As fio adds up a group: a direction takes as long as its slowest, and the runtimes add up.
    pub fn add(&mut self, other: &Self) {
        self.flows.iter_mut().zip(&other.flows).for_each(|(flow, other)| flow.add(other));
        self.syncs.add(&other.syncs);
        self.depths.iter_mut().zip(other.depths).for_each(|(count, other)| *count += other);
        self.runtime += other.runtime;
        self.usage = self.usage.plus(other.usage, 1.0);
    }
}

impl Flow {
    pub fn new() -> Self {
        Self { bytes: 0, runtime: Duration::ZERO, latencies: Latencies::new() }
    }

    pub fn add(&mut self, other: &Self) {
        self.bytes += other.bytes;
        self.runtime = self.runtime.max(other.runtime);
        self.latencies.add(&other.latencies);
    }

    pub fn per_second(&self, amount: u64) -> f64 {
        if self.runtime.is_zero() { 0.0 } else { amount as f64 / self.runtime.as_secs_f64() }
    }

    pub fn bandwidth(&self) -> f64 {
        self.per_second(self.bytes)
    }

    pub fn iops(&self) -> f64 {
        self.per_second(self.latencies.count())
    }
}

impl Latencies {
    pub fn new() -> Self {
        let histogram = Histogram::new(SIGNIFICANT_DIGITS).expect("it takes up to 5 digits");
        Self { histogram, least: u64::MAX, most: 0, sum: 0.0, sum_of_squares: 0.0 }
    }

    pub fn count(&self) -> u64 {
        self.histogram.len()
    }

    pub fn least(&self) -> u64 {
        self.least.min(self.most)
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.count().max(1) as f64
    }

    pub fn deviation(&self) -> f64 {
        let spread = (self.sum_of_squares - self.sum * self.mean()).max(0.0);
        (spread / (self.count().max(2) - 1) as f64).sqrt()
    }

    pub fn percentile(&self, percent: f64) -> u64 {
        let bucket = self.histogram.value_at_percentile(percent);
        self.histogram.median_equivalent(bucket).clamp(self.least(), self.most)
    }

    pub fn add(&mut self, other: &Self) {
        self.histogram += &other.histogram;
        (self.least, self.most) = (self.least.min(other.least), self.most.max(other.most));
        self.sum += other.sum;
        self.sum_of_squares += other.sum_of_squares;
    }

    fn record(&mut self, nanos: u64, count: u64) {
        self.histogram.record_n(nanos, count).expect("the histogram grows");
        (self.least, self.most) = (self.least.min(nanos), self.most.max(nanos));
        let total = nanos as f64 * count as f64;
        self.sum += total;
        self.sum_of_squares += total * nanos as f64;
    }
}

impl Usage {
    /// Of every thread so far: callers, shards, and the kernel's workers for their rings.
    pub fn of_process() -> Self {
        let seconds = |time: TimeVal| time.num_microseconds() as f64 / 1e6;
        getrusage(UsageWho::RUSAGE_SELF).map_or(Self::default(), |it| Self {
            user: seconds(it.user_time()),
            system: seconds(it.system_time()),
            switches: (it.voluntary_context_switches() + it.involuntary_context_switches()) as f64,
            major_faults: it.major_page_faults() as f64,
            minor_faults: it.minor_page_faults() as f64,
        })
    }

    /// This, and `other` times `factor`.
    pub fn plus(self, other: Self, factor: f64) -> Self {
        Self {
            user: self.user + other.user * factor,
            system: self.system + other.system * factor,
            switches: self.switches + other.switches * factor,
            major_faults: self.major_faults + other.major_faults * factor,
            minor_faults: self.minor_faults + other.minor_faults * factor,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_operations_give_known_figures_and_the_ramp_gives_none() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let plan = crate::bench::load::plan_of("size=1m write_hist_log log_hist_msec=150");
        let mut meter = Meter::new(plan.jobs().next().unwrap(), at(1000));
        let read = Operation { direction: 0, file: 0, offset: 0, len: 512 };
        meter.record(read, 1, [at(0), at(999)]);
        for millis in 1..=200 {
            meter.record(read, 1, [at(1000), at(1000 + millis)]);
        }
        meter.add_time([true, false], [at(0), at(1500)]);

        let Flow { latencies, .. } = &meter.measured.flows[0];
        assert_eq!((latencies.least(), latencies.most), (1_000_000, 200_000_000));
        assert_eq!((latencies.mean(), (latencies.deviation() / 1e3).round()), (100.5e6, 57_879.0));
        assert!(latencies.percentile(99.0).abs_diff(198_000_000) < 1_000_000);
        assert_eq!(
            Vec::from_iter(meter.timeline.slots[0].iter().map(|it| it.operations)),
            [99, 100, 1]
        );
        // 1 ms is 122 times 2^13 ns, and a bit.
        let histograms = &meter.timeline.histograms.as_ref().unwrap().1;
        assert_eq!(histograms[&(0, 0)].1.first_key_value(), Some((&(13 * 64 + 122), &1)));
        assert_eq!(histograms[&(1, 0)].1.values().sum::<u64>(), 51);
        let mut group = meter.measured.clone();
        group.add(&meter.measured);
        assert_eq!((group.flows[0].iops(), group.flows[0].bandwidth()), (800.0, 409_600.0));
    }
}
