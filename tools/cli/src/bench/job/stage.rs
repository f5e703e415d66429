//! Instances that run at once, and the stores that they need. Later jobs have no say in either.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::files::MAX_BLOCKS;
use super::syntax::Location;
use super::{Amount, Buffers, Callers, Extent, IoEngine, Job, Level, READ, WRITE};

const MAX_BLOCKS_PER_OPERATION: u64 = 1 << 16;

/// A smaller block still takes about this many bytes, with its id and headers.
const LEAST_BLOCK_SPACE: u64 = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stage {
    pub instances: Vec<Instance>,
    pub files: Vec<File>,
    /// A directory on each filesystem that its jobs use. Each gets a store.
    pub places: Vec<PathBuf>,
    pub store: StoreKind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StoreKind {
    pub is_persistent: bool,
    pub syncs_each_put: bool,
    /// Whether it gets a quota, because blocks are replaced. A stream has no size to base one on.
    pub is_bounded: bool,
}

/// One of a job's `numjobs` copies.
#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub job: Arc<Job>,
    /// Counts from 0 within its job.
    pub copy: usize,
    /// Counts from 1 within the plan, as in the names of logs.
    pub number: usize,
    pub group: usize,
    pub extents: Vec<Extent>,
    /// Which of its stage's places it uses. There is at least one.
    pub places: BTreeSet<usize>,
    /// Whether its blocks must exist before it starts.
    pub lays_out: bool,
}

/// A set of blocks, as one stage has it.
#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub path: PathBuf,
    /// An index into the stage's places.
    pub place: usize,
    /// Every write is of whole blocks.
    pub block_size: u64,
    /// What the first block has before the file's first byte, so that writes start where blocks do.
    pub padding: u64,
    pub blocks: u64,
    /// Whether its ids are chosen so that one shard owns them all.
    pub is_shard_local: bool,
    pub level: Level,
    pub buffers: Buffers,
}

/// What the stages so far have done to a file.
#[derive(Clone, Default)]
struct Past {
    exists: bool,
    /// Where the first writer started, and the common divisor of the sizes written and of the offsets
    /// from there, or 0.
    origin: u64,
    write_grain: u64,
    buffers: Option<Buffers>,
    level: Option<Level>,
}

/// Makes the stages, in their order.
#[derive(Default)]
pub(super) struct Stages {
    pub list: Vec<Stage>,
    pasts: HashMap<usize, Past>,
}

impl Instance {
    pub fn is_reported_with(&self, earlier: &Self) -> bool {
        self.job.group_reporting && self.group == earlier.group
    }

    /// The bytes of one pass.
    pub fn size(&self) -> u64 {
        let part = self.job.io_size.filter(|it| it.bytes().is_none());
        let lengths = self.extents.iter().map(|it| part.unwrap_or(Amount::Percent(100)).of(it.len));
        lengths.fold(0, u64::saturating_add).min(self.job.size_bytes().unwrap_or(u64::MAX))
    }
}

impl Stage {
    /// Whether an instance drops its blocks from memory before each pass, as fio drops its pages.
    pub fn invalidates(&self, Instance { job, extents, .. }: &Instance) -> bool {
        let is_cached = |extent: &Extent| self.files[extent.file].level == Level::MemoryAndDisk;
        let reads = job.uses_blocks() && job.directions[READ] && !job.create_only;
        job.invalidate && !job.pre_read && reads && extents.iter().any(is_cached)
    }

    /// The most that the blocks of some instances take on the disk of one place.
    pub fn bytes_in(&self, place: usize, counts: fn(&Instance) -> bool) -> u64 {
        let counted = self.instances.iter().filter(|it| it.job.uses_blocks() && counts(it));
        let mut blocks = BTreeMap::<_, u64>::new();
        for &Extent { file, start, len } in BTreeSet::from_iter(counted.flat_map(|it| &it.extents))
        {
            let (size, start) = (self.files[file].block_size, self.files[file].padding + start);
            *blocks.entry(file).or_default() += (start + len).div_ceil(size) - start / size;
        }
        let files = blocks.into_iter().map(|(file, blocks)| (&self.files[file], blocks));
        let stored = files.filter(|it| it.0.place == place && it.0.level != Level::MemoryOnly);
        stored
            .map(|(it, blocks)| blocks.min(it.blocks) * it.block_size.max(LEAST_BLOCK_SPACE))
            .fold(0, u64::saturating_add)
    }

    pub(super) fn has_same_stores_as(&self, other: &Self) -> bool {
        (&self.files, &self.places, self.store) == (&other.files, &other.places, other.store)
    }

    /// The kind that its own jobs ask for.
    fn store_kind(&self) -> StoreKind {
        let writers = || self.instances.iter().filter(|it| it.job.writes() && it.job.uses_blocks());
        let persists = |it: &Instance| it.job.persistent || it.job.syncs() || self.invalidates(it);
        let rewrites = |Instance { job, lays_out, .. }: &Instance| {
            *lays_out || job.time_based || job.loops > 1 || job.io_size.is_some() || job.revisits()
        };
        let written = Vec::from_iter(writers().flat_map(|it| &it.extents).map(|it| it.file));
        let are_shared = BTreeSet::from_iter(&written).len() < written.len();
        let mut syncs = self.instances.iter().filter(|it| it.job.writes()).map(|it| it.job.sync);
        let is_stream = |it: &Instance| it.job.ioengine == IoEngine::Stream;
        StoreKind {
            is_persistent: self.instances.iter().any(persists),
            syncs_each_put: syncs.clone().next().is_some() && syncs.all(|it| it.is_some()),
            is_bounded: (are_shared || writers().any(rewrites))
                && !self.instances.iter().any(is_stream),
        }
    }
}

impl Stages {
    /// Each instance comes with the directory that it uses if it has no files to store.
    pub fn add(&mut self, instances: Vec<(Instance, Location)>, files: &[Location]) -> Result<()> {
        let (mut stage, mut filesystems) = (Stage::default(), Vec::new());
        let mut place_of = |location: &Location| {
            filesystems.iter().position(|&it| it == location.filesystem).unwrap_or_else(|| {
                filesystems.push(location.filesystem);
                stage.places.push(location.folder.clone());
                filesystems.len() - 1
            })
        };
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for (mut instance, directory) in instances {
            let job = instance.job.clone();
            let existed = |it: &Extent| self.pasts.get(&it.file).is_some_and(|past| past.exists);
            instance.lays_out = job.needs_layout()
                || (job.uses_blocks() && job.writes() && instance.extents.iter().any(existed));
            if !job.uses_blocks() {
                instance.places.insert(place_of(&directory));
            }
            for extent in &instance.extents {
                let place =
                    place_of(if job.uses_blocks() { &files[extent.file] } else { &directory });
                instance.places.insert(place);
                users.entry(extent.file).or_default().push((job.clone(), *extent, place));
            }
            stage.instances.push(instance);
        }
        let numbers = Vec::from_iter(users.keys().copied());
        for extent in stage.instances.iter_mut().flat_map(|it| &mut it.extents) {
            extent.file = numbers.partition_point(|&it| it < extent.file);
        }
        for (file, users) in users {
            stage.files.push(self.pasts.entry(file).or_default().divide(&files[file], &users)?);
        }
        stage.store = stage.store_kind();
        // Jobs that only read do as well on the stores that hold their blocks already.
        if let Some(last) = self.list.last()
            && !stage.instances.iter().any(|it| it.job.writes())
            && (&last.files, &last.places) == (&stage.files, &stage.places)
            && last.store.is_persistent >= stage.store.is_persistent
        {
            stage.store = last.store;
        }
        self.list.push(stage);
        Ok(())
    }
}

impl Past {
    /// Divides a file into blocks for the jobs that use it at once, each with its extent and place.
    fn divide(&mut self, location: &Location, users: &[(Arc<Job>, Extent, usize)]) -> Result<File> {
        let path = location.path.clone();
        let jobs = || users.iter().map(|user| &user.0);
        if self.write_grain == 0 {
            self.origin = users.iter().find(|it| it.0.writes()).unwrap_or(&users[0]).1.start;
        }
        let origin = self.origin;
        let grain = |direction, is_counted: fn(&Job) -> bool| {
            let counted = users.iter().filter(|it| it.0.directions[direction] && is_counted(&it.0));
            counted.map(|it| grain(&it.0, it.1, origin, direction)).fold(0, common_divisor)
        };
        self.write_grain = common_divisor(self.write_grain, grain(WRITE, Job::writes));
        let grains = [self.write_grain, grain(READ, |_| true), grain(WRITE, |_| true)];
        let block_size = grains.into_iter().find(|&it| it > 0).unwrap_or(1);
        ensure!(
            jobs().all(|job| job.most_size() / block_size <= MAX_BLOCKS_PER_OPERATION),
            "the sizes and offsets used on {path:?} divide it into blocks of {block_size} bytes, \
             and an operation covers at most {MAX_BLOCKS_PER_OPERATION}"
        );
        let end = users.iter().map(|it| it.1.start + it.1.len).max().unwrap_or(0);
        let padding = origin.next_multiple_of(block_size) - origin;
        let blocks = (padding + end).div_ceil(block_size);
        ensure!(blocks <= MAX_BLOCKS, "{path:?} has more than {MAX_BLOCKS} blocks");

        let mut levels = jobs().filter_map(|job| job.level);
        self.level = levels.next().or(self.level);
        ensure!(
            levels.all(|it| Some(it) == self.level),
            "jobs keep {path:?} at two levels at once"
        );
        // A block's level is set when it is written, so one direct job decides for all.
        let is_direct = jobs().any(|job| job.direct);
        let level =
            self.level.unwrap_or(if is_direct { Level::DiskOnly } else { Level::MemoryAndDisk });

        let mut written = jobs().filter(|job| job.writes()).map(|job| &job.buffers);
        self.buffers = written.next().cloned().or(self.buffers.take());
        let buffers = self.buffers.clone().unwrap_or(users[0].0.buffers.clone());
        ensure!(written.all(|it| *it == buffers), "jobs write other contents to {path:?} at once");
        self.exists |= jobs().any(|job| job.uses_blocks() && !job.create_only);
        let is_shard_local = jobs().any(|job| job.callers() == Callers::Shards);
        Ok(File {
            path,
            place: users[0].2,
            block_size,
            padding,
            blocks,
            is_shard_local,
            level,
            buffers,
        })
    }
}

/// What all of a direction's sizes, and its offsets from `origin`, are multiples of.
fn grain(job: &Job, Extent { start, len, .. }: Extent, origin: u64, direction: usize) -> u64 {
    let sizes = &job.sizes[direction];
    // A map cuts operations short where the other direction has been.
    let map_unit = if job.uses_map() { job.least_size() } else { 0 };
    // A split's sizes are rounded to the least, and going backwards counts from the end.
    let most = if sizes.split.is_empty() { sizes.most } else { 0 };
    let end = if job.stride < 0 { len } else { 0 };
    [
        sizes.least,
        most,
        job.step(direction),
        job.stride.unsigned_abs(),
        start.abs_diff(origin),
        end,
        map_unit,
    ]
    .into_iter()
    .fold(0, common_divisor)
}

fn common_divisor(one: u64, other: u64) -> u64 {
    if other == 0 { one } else { common_divisor(other, one % other) }
}
