//! The figures of a run, and the medians and ratios drawn from them.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::plan::{Contender, Row, Scale};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Metric {
    Rate,
    Bandwidth,
    HitRate,
    Latency,
    P99,
    GetP999,
    PutP999,
    Amplification,
    Space,
    Worst,
    QuietWorst,
    Cpu,
    ReadBack,
    Resident,
    Compactions,
}

impl Metric {
    pub fn title(self) -> &'static str {
        match self {
            Self::Rate | Self::Bandwidth => "throughput",
            Self::Latency => "median latency",
            Self::HitRate => "memory hits",
            Self::Worst => "worst get",
            Self::QuietWorst => "worst get with no bulk call",
            Self::P99 => "get p99",
            Self::GetP999 => "get p99.9",
            Self::PutP999 => "put p99.9",
            Self::Amplification => "written",
            Self::Space => "disk space",
            Self::Cpu => "CPU per byte",
            Self::ReadBack => "read back",
            Self::Resident => "peak resident",
            Self::Compactions => "compactions",
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Rate | Self::HitRate => "op/s",
            Self::Bandwidth => "MiB/s",
            Self::Latency | Self::Worst | Self::QuietWorst | Self::P99 => "µs",
            Self::GetP999 | Self::PutP999 => "µs",
            Self::Amplification => "bytes a byte put",
            Self::Space => "bytes a byte held",
            Self::Cpu => "s/GiB",
            Self::ReadBack => "%",
            Self::Resident => "MiB",
            Self::Compactions => "segments",
        }
    }

    pub fn higher_is_better(self) -> bool {
        matches!(self, Self::Rate | Self::Bandwidth)
    }
}

pub type Figure = (Row, Metric, f64);

#[derive(Debug, Serialize, Deserialize)]
pub struct Sample {
    pub round: usize,
    pub contender: Contender,
    pub figure: Figure,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Results {
    pub host: String,
    pub scale: Scale,
    /// How many runs have been pooled, and their rounds in all.
    pub runs: usize,
    pub rounds: usize,
    /// Every run had every row and contender.
    pub is_whole: bool,
    /// The share of the CPUs' time that a hypervisor took in each run.
    pub stolen_percents: Vec<f64>,
    pub samples: Vec<Sample>,
    pub failures: Vec<String>,
}

/// A figure over the rounds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let (&low, &high, count) = (values.first()?, values.last()?, values.len());
        Some(Self { low, median: values[(count - 1) / 2].midpoint(values[count / 2]), high })
    }
}

/// One contender's measurements of one thing.
pub type Series = (Contender, Metric);

impl Results {
    /// Adds every round of another run.
    pub fn pool(mut self, other: Self) -> Result<Self> {
        ensure!(self.scale == other.scale, "the runs differ in size or time");
        let samples = other.samples.into_iter();
        self.samples.extend(samples.map(|it| Sample { round: self.rounds + it.round, ..it }));
        self.failures.extend(other.failures);
        self.stolen_percents.extend(other.stolen_percents);
        (self.runs, self.rounds) = (self.runs + other.runs, self.rounds + other.rounds);
        self.is_whole &= other.is_whole;
        Ok(self)
    }

    pub fn spread(&self, row: Row, series: Series) -> Option<Spread> {
        Spread::of((0..self.rounds).filter_map(|round| self.value(round, row, series)))
    }

    /// Divides within each round, because a device's speed drifts from one round to the next.
    pub fn ratio(&self, row: Row, ours: Series, theirs: Series) -> Option<Spread> {
        let ratio = |round| Some(self.value(round, row, ours)? / self.value(round, row, theirs)?);
        Spread::of((0..self.rounds).filter_map(ratio))
    }

    fn value(&self, round: usize, row: Row, (contender, metric): Series) -> Option<f64> {
        let is_it = |it: &&Sample| {
            (it.round, it.contender, it.figure.0, it.figure.1) == (round, contender, row, metric)
        };
        self.samples.iter().find(is_it).map(|sample| sample.figure.2)
    }
}
