//! fio's job files: from their [`syntax`], through their options, to a [`Plan`] of what to run.
//!
//! This module needs only `anyhow` and the standard library, so that the fuzzer can build it alone.

mod buffers;
mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub mod names;
mod options;
mod plan;
mod stage;
mod steady_state;
pub mod syntax;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub use self::buffers::Buffers;
pub use self::files::Extent;
pub use self::options::MAX_FILES;
pub use self::plan::Plan;
pub use self::stage::{File, Instance, Stage};
pub use self::steady_state::{Metric, SteadyState};

/// Directions, as indexes. They are also fio's numbers for them in its logs.
pub const READ: usize = 0;
pub const WRITE: usize = 1;
pub const DIRECTIONS: [&str; 2] = ["read", "write"];

/// One section of a job file, with the global options that it inherits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub name: String,
    pub description: Option<String>,
    /// For reports: its options as they were written, less those that are the plan's global ones.
    pub options: Vec<(String, String)>,

    /// Whether it reads, and whether it writes.
    pub directions: [bool; 2],
    pub is_random: bool,
    /// The percentage of each direction's offsets that a random job draws. The others follow on.
    pub random_share: [u64; 2],
    /// A random job draws one offset for this many operations.
    pub run_length: u64,
    /// Whether the rest of such a run repeats that offset.
    pub repeats_offset: bool,
    /// The bytes that a sequential job skips after each operation.
    pub stride: i64,
    /// The percentage of a mixed job's operations that are reads.
    pub read_share: u64,
    pub sizes: [Sizes; 2],
    /// What random offsets are multiples of, where that is not the least size.
    pub alignment: [Option<u64>; 2],
    pub distribution: Distribution,
    /// Whether a random pass touches each offset once.
    pub random_map: bool,
    /// That generator never repeats an offset, even without the map.
    pub is_lfsr: bool,
    pub seed: Option<u64>,
    pub is_repeatable: bool,

    pub directories: Vec<PathBuf>,
    /// Each is under the `directory` that was set when it was named.
    pub filenames: Vec<PathBuf>,
    pub opendir: Option<PathBuf>,
    pub filename_format: String,
    pub nrfiles: Option<u64>,
    pub file_order: FileOrder,
    /// The operations on one file before the next has its turn.
    pub file_run_length: u64,
    pub openfiles: Option<u64>,
    pub size: Option<Amount>,
    pub filesize: Option<(u64, u64)>,
    pub offset: Option<Amount>,
    pub offset_increment: Option<Amount>,
    pub offset_align: Option<u64>,
    pub file_append: bool,
    pub io_size: Option<Amount>,
    pub number_ios: Option<u64>,
    pub loops: u64,
    pub overwrite: bool,
    pub create_only: bool,
    pub pre_read: bool,

    pub ioengine: IoEngine,
    /// The options that fio is given as they were written, when it runs the job too.
    pub verbatim: Vec<(String, String)>,
    /// Its CPU and I/O priorities, as they were written.
    pub priorities: BTreeMap<String, String>,
    pub iodepth: u64,
    pub numjobs: u64,
    pub stonewall: bool,
    pub wait_for: Option<String>,
    pub new_group: bool,
    pub group_reporting: bool,
    pub exitall: bool,
    pub exit_what: ExitWhat,
    pub cpus: Vec<usize>,
    pub splits_cpus: bool,

    pub runtime: Option<Duration>,
    pub time_based: bool,
    pub ramp_time: Duration,
    pub ramp_size: Option<u64>,
    pub steady_state: SteadyState,
    pub startdelay: (Duration, Duration),
    /// Bytes a second, and operations a second. 0 is no limit.
    pub rate: [u64; 2],
    pub rate_iops: [u64; 2],
    pub is_poisson: bool,
    /// The job fails if it is slower than these over a `rate_cycle`, or if an operation is.
    pub rate_min: [u64; 2],
    pub rate_iops_min: [u64; 2],
    pub rate_cycle: Duration,
    pub max_latency: [Option<Duration>; 2],
    pub thinktime: Duration,
    pub thinktime_blocks: Option<u64>,
    pub thinktime_iotime: Option<Duration>,
    pub rate_ignore_thinktime: bool,

    pub direct: bool,
    pub invalidate: bool,
    /// The writes between syncs. 0 is never.
    pub fsync: u64,
    pub fdatasync: u64,
    /// The kind of `sync` under which each write is durable when it returns.
    pub sync: Option<&'static str>,
    pub end_fsync: bool,
    /// Planning turns it into `end_fsync`.
    syncs_on_close: bool,
    pub verify: Option<&'static str>,
    pub do_verify: bool,
    pub verify_backlog: Option<u64>,
    pub verify_backlog_batch: Option<u64>,
    pub buffers: Buffers,

    pub percentiles: Vec<f64>,
    pub clat_percentiles: bool,
    pub lat_percentiles: bool,
    pub stats: bool,
    pub disk_util: bool,
    /// Whether reports have each direction, and whether they have their sum.
    pub shows_directions: bool,
    pub shows_sum: bool,
    pub shows_errors: bool,
    /// How long a sample of bandwidth is, and one of operations a second.
    pub sample_times: [Duration; 2],
    pub logs: Logs,

    pub level: Option<Level>,
    pub persistent: bool,
    pub callers: Option<Callers>,
    pub batch_interval: Option<Duration>,
    pub block_interval: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Logs {
    /// What the names of the logs start with. An empty one stands for the job's name.
    pub bandwidth: Option<String>,
    pub iops: Option<String>,
    pub latency: Option<String>,
    pub histogram: Option<String>,
    /// Without one, each operation has a line.
    pub interval: Option<Duration>,
    pub histogram_interval: Option<Duration>,
    /// A histogram's line adds up 2 to this power of fio's bins in each number.
    pub histogram_coarseness: u64,
    /// Whether the instances write to the same files.
    pub are_shared: bool,
    /// Which of an interval's values a line has.
    pub omit_mean: bool,
    pub have_max: bool,
    pub have_offset: bool,
    pub have_priority: bool,
    pub have_issue_time: bool,
    pub have_unix_time: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Bytes(u64),
    /// Of the file's size.
    Percent(u64),
}

/// Which jobs end with one that has `exitall`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ExitWhat {
    #[default]
    Group,
    Stage,
    All,
}

/// The sizes of one direction's operations: multiples of the least, or the most.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sizes {
    pub least: u64,
    pub most: u64,
    /// Each size with its percentage. Without any, all multiples are equally likely.
    pub split: Vec<(u64, u64)>,
    /// Whether `bsrange` or `bssplit` gave them. Those outrank a later `bs`.
    outranks_bs: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Distribution {
    #[default]
    Uniform,
    /// Each has its parameter, and perhaps a centre from 0 to 1.
    Zipf(f64, Option<f64>),
    Pareto(f64, Option<f64>),
    Normal(f64, Option<f64>),
    /// For each zone, the percentage of the operations and its part of the file.
    Zoned(Vec<(u64, Amount)>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum FileOrder {
    #[default]
    RoundRobin,
    Sequential,
    Drawn(Distribution),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IoEngine {
    Blocking(&'static str),
    Queued(&'static str),
    /// Does nothing, and so measures the benchmark itself.
    Null,
    /// Lines into micro-batches.
    Stream,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    MemoryOnly,
    MemoryAndDisk,
    DiskOnly,
}

/// Where a job's operations are called from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Callers {
    Tasks,
    Threads,
    Shards,
}

impl Default for IoEngine {
    fn default() -> Self {
        Self::Blocking("psync")
    }
}

impl IoEngine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Blocking(name) | Self::Queued(name) => name,
            Self::Null => "null",
            Self::Stream => "stream",
        }
    }
}

impl Logs {
    /// Whether there is a log of bandwidth, operations or latency.
    pub fn have_series(&self) -> bool {
        self.bandwidth.is_some() || self.iops.is_some() || self.latency.is_some()
    }
}

impl Amount {
    pub fn of(self, whole: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (u128::from(whole) * u128::from(percent) / 100) as u64,
        }
    }

    fn bytes(self) -> Option<u64> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }
}

impl Sizes {
    fn fixed(size: u64) -> Self {
        Self { least: size, most: size, ..Self::default() }
    }
}

impl Job {
    /// A job with fio's defaults.
    fn new() -> Self {
        let percentiles = [1., 5., 10., 20., 30., 40., 50., 60., 70., 80., 90., 95.];
        Self {
            directions: [true, false],
            read_share: 50,
            random_share: [100; 2],
            run_length: 1,
            file_run_length: 1,
            rate_cycle: Duration::from_secs(1),
            stats: true,
            disk_util: true,
            shows_directions: true,
            sample_times: [Duration::from_millis(500); 2],
            sizes: [4096; 2].map(Sizes::fixed),
            random_map: true,
            is_repeatable: true,
            filename_format: "$jobname.$jobnum.$filenum".to_owned(),
            loops: 1,
            iodepth: 1,
            numjobs: 1,
            invalidate: true,
            do_verify: true,
            percentiles: [&percentiles[..], &[99., 99.5, 99.9, 99.95, 99.99]].concat(),
            clat_percentiles: true,
            ..Self::default()
        }
    }

    /// The value of `rw`.
    pub fn rw(&self) -> String {
        let kind = match self.directions {
            [true, true] => "rw",
            [true, false] => "read",
            [false, _] => "write",
        };
        format!("{}{kind}", if self.is_random { "rand" } else { "" })
    }

    /// The directions that it uses.
    pub fn used(&self) -> impl Iterator<Item = usize> {
        [READ, WRITE].into_iter().filter(|&direction| self.directions[direction])
    }

    /// The least size of any of its operations.
    pub fn least_size(&self) -> u64 {
        self.used().map(|direction| self.sizes[direction].least).min().unwrap_or(1)
    }

    pub fn most_size(&self) -> u64 {
        self.used().map(|direction| self.sizes[direction].most).max().unwrap_or(1)
    }

    /// What a direction's offsets within an extent are multiples of.
    pub fn step(&self, direction: usize) -> u64 {
        self.alignment[direction].filter(|_| self.is_random).unwrap_or(self.sizes[direction].least)
    }

    pub fn uses_map(&self) -> bool {
        let is_aligned = |direction| self.step(direction) == self.sizes[direction].least;
        self.is_random
            && (self.random_map || self.is_lfsr)
            && self.distribution == Distribution::Uniform
            && self.used().all(is_aligned)
    }

    /// Whether a pass can come to an offset twice.
    pub fn revisits(&self) -> bool {
        let follows_on = self.random_share != [100; 2] || self.run_length > 1;
        if self.is_random { !self.uses_map() || follows_on } else { self.stride != 0 }
    }

    pub fn size_bytes(&self) -> Option<u64> {
        self.size?.bytes()
    }

    pub fn io_bytes(&self) -> Option<u64> {
        self.io_size?.bytes()
    }

    /// The operations between two of its `thinktime`s, if it counts them.
    pub fn thinks_every(&self) -> Option<u64> {
        let default = self.thinktime_iotime.is_none().then_some(1);
        self.thinktime_blocks.or(default).filter(|_| !self.thinktime.is_zero())
    }

    /// The operations that each instance keeps in flight.
    pub fn depth(&self) -> u64 {
        match self.ioengine {
            IoEngine::Blocking(_) | IoEngine::Stream => 1,
            // fio lets its queue drain before it thinks.
            _ => self.iodepth.min(self.thinks_every().unwrap_or(u64::MAX)),
        }
    }

    pub fn callers(&self) -> Callers {
        self.callers.unwrap_or(match self.ioengine {
            IoEngine::Blocking(_) => Callers::Threads,
            _ => Callers::Tasks,
        })
    }

    /// Whether its operations are gets and puts.
    pub fn uses_blocks(&self) -> bool {
        matches!(self.ioengine, IoEngine::Blocking(_) | IoEngine::Queued(_))
    }

    pub fn writes(&self) -> bool {
        self.directions[WRITE] && !self.create_only
    }

    /// Whether its files must exist before it starts. A backlog can read a block whose write is
    /// still in flight.
    pub fn needs_layout(&self) -> bool {
        let reads = self.directions[READ] || (self.reads_back() && self.verify_backlog.is_some());
        self.uses_blocks() && !self.create_only && (reads || self.overwrite || self.pre_read)
    }

    /// Whether each pass is followed by reading back what it wrote.
    pub fn reads_back(&self) -> bool {
        self.directions[WRITE] && self.verify.is_some() && self.do_verify
    }

    pub fn syncs(&self) -> bool {
        self.writes() && (self.sync.is_some() || self.end_fsync || self.fsync + self.fdatasync > 0)
    }
}
