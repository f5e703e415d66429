//! What a seed decides before anything runs. Each seed switches some operations, sizes and faults
//! off, because a fault that needs one thing to pile up is hidden by a mix of everything.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;

use crate::io::sim::{Fault, Step};
use crate::{Compression, Config, StorageLevel, SyncMode};

/// A budget that no scenario fills, so nothing may be evicted.
pub(super) const AMPLE_MEMORY: u64 = 256 << 20;

/// The largest is past what a writer buffers, and past one write to a blob file.
const SIZES: [Range<usize>; 7] =
    [0..1, 1..200, 200..5000, 4096..4097, 5000..30_000, 60_000..200_000, 1 << 20..5 << 19];

pub(super) const COMPRESSIONS: [Compression; 3] =
    [Compression::None, Compression::Lz4, Compression::Zstd];

#[derive(Debug)]
pub(super) struct Scenario {
    pub random: Rng,
    /// `None` for a scratch store.
    pub sync: Option<SyncMode>,
    pub memory: u64,
    /// Whether to crash a copy of the machine at every I/O step. Such a scenario is short.
    pub exhaustive: bool,
    /// A long scenario crashes copies after some of the steps of this kind.
    pub focus: Option<Step>,
    pub lives: usize,
    pub actions_per_life: usize,
    pub clients: usize,
    pub ids: Vec<String>,
    /// In these three, an element that is repeated is drawn more often.
    pub actions: Vec<Action>,
    pub levels: Vec<StorageLevel>,
    pub sizes: Vec<Range<usize>>,
    /// The chance that a caller drops a future before its end.
    pub impatience: f32,
    /// The faults, and the chance of each wherever it can strike.
    pub faults: Vec<(Fault, f32)>,
    /// The most bits that flip.
    pub flips: usize,
    /// The chance that an open has other shards, directories and sizes than the last.
    pub restlessness: f32,
    pub layout: Layout,
    pub limit: Option<Limit>,
    /// It evicts at its quota. Only its first id is ever protected.
    pub is_cache: bool,
    /// It is a cache whose budget and quota change while it runs.
    pub resizes: bool,
    pub write_budget: Option<u64>,
    /// The times to live of its puts.
    pub ttls: Vec<Option<Duration>>,
    /// The chances that a put is protected and that it has a shape. Either needs format 2.
    pub extensions: f32,
    /// The store's own, or `None` if no put compresses either.
    pub compression: Option<Compression>,
    /// Whether callers set the time of day back.
    pub rewinds_clock: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Put,
    PutIfAbsent,
    /// A read, and then a put or a removal on condition of its version.
    Swap,
    /// A `try_put`, and a get before its answer.
    TryPut,
    PutMany,
    Upload,
    AbandonUpload,
    Remove,
    RemovePrefix,
    /// A `get_or_compute`, perhaps with a removal while its loader runs.
    Load,
    Get,
    /// A get whose block is kept for a while.
    Hold,
    GetRange,
    Stream,
    Size,
    List,
    ListFrom,
    Flush,
    Compact,
    Verify,
    Repair,
    /// A put that a cache writes only if it admits it.
    Insert,
    Resize,
}

impl Action {
    pub const ALL: [Self; 22] = [
        Self::Put,
        Self::PutIfAbsent,
        Self::Swap,
        Self::TryPut,
        Self::PutMany,
        Self::Upload,
        Self::AbandonUpload,
        Self::Remove,
        Self::Remove,
        Self::RemovePrefix,
        Self::Load,
        Self::Get,
        Self::Hold,
        Self::GetRange,
        Self::Stream,
        Self::Size,
        Self::List,
        Self::ListFrom,
        Self::Flush,
        Self::Compact,
        Self::Verify,
        Self::Repair,
    ];
}

/// What the store runs out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Limit {
    Quota,
    Disk,
}

/// The settings that may change between opens.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub dirs: Vec<PathBuf>,
    pub shards: usize,
    pub sub_dirs: usize,
    pub direct_io: bool,
    pub pack_below: u64,
    pub segment_size: u64,
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let interval = SyncMode::Interval(Duration::from_millis(100));
        let sync = [SyncMode::Always, SyncMode::Always, SyncMode::OnFlush, interval];
        let sync = Some(pick(random, &sync)).filter(|_| random.u8(..8) > 0);
        let exhaustive = sync.is_some() && random.u8(..8) == 0;

        let mut actions = some_of(random, &Action::ALL);
        actions.extend([Action::Put; 6]);
        let usual_sizes = &SIZES[..SIZES.len() - 1];
        let mut sizes = some_of(random, usual_sizes);
        sizes.extend(SIZES.last().cloned().filter(|_| !exhaustive && random.u8(..12) == 0));
        let limit = pick(random, &[None, None, None, None, Some(Limit::Quota), Some(Limit::Disk)]);
        let is_cache = sync.is_some() && random.u8(..4) == 0;
        let limit = if is_cache { Some(Limit::Quota) } else { limit };
        let resizes = is_cache && random.u8(..3) == 0;
        actions.extend(resizes.then_some(Action::Resize));
        // Admission shows only where many loads pass through a small memory.
        let admits = is_cache && random.bool();
        actions.extend([Action::Load, Action::Get, Action::Insert].repeat(if admits {
            12
        } else {
            0
        }));
        // A cache may refuse a block that is much of its quota, and must take any other.
        sizes.retain(|sizes| !is_cache || usual_sizes.contains(sizes));
        let ttls = [0, 50, 3000].map(|millis| Some(Duration::from_millis(millis)));
        let mut ttls = if random.u8(..4) == 0 { some_of(random, &ttls) } else { Vec::new() };
        ttls.extend([None; 2]);
        if limit.is_some() {
            sizes.extend(std::iter::repeat_n(60_000..200_000, sizes.len()));
        }
        let levels = [StorageLevel::DiskOnly, StorageLevel::MemoryAndDisk];
        let mut levels = some_of(random, &levels);
        levels.extend([StorageLevel::MemoryAndDisk].repeat(if admits { 4 } else { 0 }));
        levels.extend(random.bool().then_some(StorageLevel::MemoryOnly));

        let mut faults = Vec::new();
        for fault in Fault::ALL {
            let (odds, chances) = match fault {
                Fault::Short | Fault::Interrupt | Fault::Again => (3, [0.02, 0.1, 0.5]),
                Fault::NoSpace => (5, [0.02, 0.2, 0.7]),
                Fault::Misdirect => (16, [0.005, 0.02, 0.05]),
                Fault::NoDescriptor | Fault::NoMemory | Fault::NoSpaceInPlace => {
                    (12, [0.01, 0.05, 0.3])
                }
                _ => (6, [0.003, 0.02, 0.08]),
            };
            faults.extend((random.u8(..odds) == 0).then(|| (fault, pick(random, &chances))));
        }

        let id_count = if limit.is_some() { 24 } else { pick(random, &[1, 3, 8, 24]) };
        let id_count = if is_cache && !exhaustive { 64 } else { id_count };
        // Few ids come back soon enough to be admitted.
        let id_count = if admits { pick(random, &[10, id_count]) } else { id_count };
        let mut ids = Vec::from_iter((0..id_count).map(|number| id(random, number)));
        if is_cache {
            ids[0] = "shuffle_0_0_0".to_owned();
        }
        // An expiry that the disk refuses to record can be undone, and so can one that nobody saw.
        let rewinds_clock = limit != Some(Limit::Disk) && ttls.len() > 2 && random.bool();
        if rewinds_clock {
            faults.clear();
            ttls.retain(|&ttl| ttl != Some(Duration::ZERO));
        }
        let dirs = (0..pick(random, &[1, 1, 2, 3])).map(|number| dir(random, number)).collect();
        Self {
            sync,
            memory: if admits {
                600 << 10
            } else {
                pick(random, &[64 << 10, 300 << 10, 4 << 20, AMPLE_MEMORY])
            },
            exhaustive,
            focus: pick(
                random,
                &[None, None, Some(Step::Write), Some(Step::Resize), Some(Step::Delete)],
            )
            .filter(|_| sync.is_some()),
            lives: if exhaustive { 2 } else { random.usize(2..10) },
            actions_per_life: match (exhaustive, admits) {
                (true, _) => 24,
                (false, true) => 250,
                (false, false) => pick(random, &[10, 60, 250]),
            },
            clients: pick(random, &[1, 2, 4, 6]),
            ids,
            actions,
            levels,
            sizes,
            impatience: pick(random, &[0.0, 0.0, 0.1]),
            faults,
            flips: if random.u8(..6) == 0 { random.usize(1..4) } else { 0 },
            restlessness: pick(random, &[0.0, 0.3, 1.0]),
            layout: Layout::new(random, dirs),
            limit,
            is_cache,
            resizes,
            write_budget: pick(random, &[None, None, None, Some(0), Some(1 << 20)])
                .filter(|_| is_cache),
            ttls,
            extensions: pick(random, &[0.0, 0.0, 0.03, 0.5]),
            rewinds_clock,
            random: random.fork(),
            compression: Some(pick(random, &COMPRESSIONS)).filter(|_| random.u8(..3) == 0),
        }
    }

    pub fn config(&self, layout: &Layout) -> Config {
        let config = Config::new()
            .scratch()
            .dirs(&layout.dirs)
            .shards(layout.shards)
            .sub_dirs(layout.sub_dirs)
            .direct_io(layout.direct_io)
            .pack_below(layout.pack_below)
            .segment_size(layout.segment_size)
            .compression(self.compression.unwrap_or_default())
            .memory(self.memory);
        let limited = if self.is_cache { Config::cache } else { Config::disk_quota };
        let config = self.quota(layout).into_iter().fold(config, limited);
        let config = self.write_budget.into_iter().fold(config, Config::write_budget);
        self.sync.into_iter().fold(config, Config::persistent)
    }

    /// The quota at open, which is the most that it is changed to.
    pub fn quota(&self, layout: &Layout) -> Option<u64> {
        // Only so large a quota has larger segments than the least.
        let factor = if self.resizes { 12 } else { 1 };
        (self.limit == Some(Limit::Quota)).then(|| factor * self.least_quota(layout))
    }

    pub fn least_quota(&self, layout: &Layout) -> u64 {
        let for_readers = if self.is_cache { 1 << 20 } else { 0 };
        layout.least_space() + for_readers
    }
}

impl Layout {
    fn new(random: &mut Rng, dirs: Vec<PathBuf>) -> Self {
        Self {
            dirs,
            shards: pick(random, &[1, 2, 2, 3]),
            sub_dirs: pick(random, &[3, 3, 64]),
            direct_io: random.bool(),
            pack_below: pick(random, &[0, 8 << 10, 100 << 10, 4 << 20, 4 << 20]),
            segment_size: pick(random, &[64 << 10, 64 << 10, 200 << 10, 2 << 20]),
        }
    }

    /// The smallest quota that is accepted for any placement.
    pub fn least_space(&self) -> u64 {
        (self.shards * self.dirs.len()) as u64 * (1 << 20)
    }

    /// Any settings, with the same directories in any order and perhaps one more.
    pub fn changed(&self, random: &mut Rng) -> Self {
        let mut dirs = self.dirs.clone();
        if dirs.len() < 4 && random.u8(..4) == 0 {
            dirs.push(dir(random, dirs.len()));
        }
        random.shuffle(&mut dirs);
        Self::new(random, dirs)
    }
}

pub(super) fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

/// Leaves about a third out, but never all, and repeats some of the rest.
fn some_of<T: Clone>(random: &mut Rng, all: &[T]) -> Vec<T> {
    let mut some = vec![pick(random, all)];
    for one in all {
        some.extend(std::iter::repeat_n(one.clone(), pick(random, &[0, 1, 3])));
    }
    some
}

/// A long path makes the manifest span sectors, so that it can tear.
fn dir(random: &mut Rng, number: usize) -> PathBuf {
    let padding = if random.u8(..4) == 0 { "-".repeat(500) } else { String::new() };
    format!("/disk{number}{padding}").into()
}

/// A few long ids fill a page of headers.
fn id(random: &mut Rng, number: usize) -> String {
    match random.u8(..8) {
        0 => format!("long{number}{}", "-".repeat(1000)),
        1 | 2 => format!("rdd_{}_{number}", random.u8(..2)),
        3 => format!("not/a/file/name/{number}"),
        _ => format!("b{number}"),
    }
}
