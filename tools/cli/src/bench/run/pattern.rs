//! The operations of one instance, pass by pass, as many as fio would issue.

use std::ops::Range;
use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::offsets::{Draw, Map, by_percent};
use crate::bench::job::{Distribution, Extent, FileOrder, Instance, Job, READ, Sizes, WRITE};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Operation {
    pub direction: usize,
    pub file: usize,
    pub offset: u64,
    pub len: u64,
}

pub struct Pattern {
    job: Arc<Job>,
    pub rng: SmallRng,
    cursors: Vec<Cursor>,
    /// The cursors that this pass has not exhausted, and the place in that list of the next to use.
    open: Vec<usize>,
    turn: usize,
    /// For an order of files that favours some.
    favourites: Option<Draw>,
    /// The operations so far on the file whose turn it is.
    file_run: u64,
    pass_limit: u64,
    byte_limit: u64,
    operation_limit: u64,
    passes: u64,
    pass_bytes: u64,
    bytes: u64,
    operations: u64,
}

struct Cursor {
    extent: Extent,
    /// What each direction last read or wrote.
    last: [Range<u64>; 2],
    draws: Option<[Draw; 2]>,
    map: Option<Map>,
}

impl Pattern {
    pub fn new(instance: &Instance) -> Self {
        let (job, size) = (instance.job.clone(), instance.size());
        let seed =
            job.seed.unwrap_or_else(|| if job.is_repeatable { 0 } else { fastrand::u64(..) });
        let mut rng = SmallRng::seed_from_u64(seed ^ ((instance.number as u64) << 32));
        let cursors =
            Vec::from_iter(instance.extents.iter().map(|&it| Cursor::new(&job, it, &mut rng)));

        let all_loops =
            |limit: u64| if job.time_based { u64::MAX } else { limit.saturating_mul(job.loops) };
        let pass_limit = if job.time_based && job.verify.is_none() {
            u64::MAX
        } else if job.directions[WRITE] && job.is_random && !job.uses_map() {
            size.max(job.io_bytes().unwrap_or(0))
        } else {
            size
        };
        let favourites = match &job.file_order {
            FileOrder::Drawn(of) if *of != Distribution::Uniform => {
                Some(Draw::new(of, cursors.len().max(1) as u64, 1, 0))
            }
            _ => None,
        };
        Self {
            open: (0..cursors.len()).collect(),
            turn: 0,
            favourites,
            file_run: 0,
            pass_limit,
            byte_limit: all_loops(job.io_bytes().unwrap_or(size)),
            operation_limit: job.number_ios.map_or(u64::MAX, all_loops),
            passes: 1,
            pass_bytes: 0,
            bytes: 0,
            operations: 0,
            cursors,
            rng,
            job,
        }
    }

    pub fn direction(&mut self) -> usize {
        match self.job.directions {
            [true, true] if self.rng.random_range(0..100) < self.job.read_share => READ,
            [true, false] => READ,
            _ => WRITE,
        }
    }

    /// Whether the job has done all that it may, in whichever pass.
    pub fn is_spent(&self) -> bool {
        self.bytes >= self.byte_limit || self.operations >= self.operation_limit
    }

    /// What was done in the ramp does not count towards the job's limits.
    pub fn end_ramp(&mut self) {
        (self.bytes, self.operations) = (0, 0);
    }

    /// `None` ends the pass.
    pub fn next(&mut self, direction: usize) -> Option<Operation> {
        if self.is_spent() || self.pass_bytes >= self.pass_limit {
            return None;
        }
        let job = &*self.job;
        let starts_run = job.run_length == 1 || self.operations.is_multiple_of(job.run_length);
        while !self.open.is_empty() {
            let open = self.open.len().min(job.openfiles.map_or(usize::MAX, |it| it as usize));
            if let Some(favourites) = &self.favourites {
                self.turn = favourites.rank(&mut self.rng) as usize;
            } else if self.file_run == 0 && matches!(job.file_order, FileOrder::Drawn(_)) {
                self.turn = self.rng.random_range(0..open);
            } else if self.turn >= open {
                self.turn = 0;
            }
            let cursor = &mut self.cursors[self.open[self.turn]];
            let Some((offset, len)) = cursor.next(job, direction, starts_run, &mut self.rng) else {
                match self.favourites {
                    Some(_) => cursor.rewind(job),
                    None => drop(self.open.remove(self.turn)),
                }
                self.file_run = 0;
                continue;
            };
            cursor.last[direction] = offset..offset + len;
            self.file_run += 1;
            if self.file_run == job.file_run_length {
                self.file_run = 0;
                self.turn += usize::from(job.file_order == FileOrder::RoundRobin);
            }
            self.pass_bytes += len;
            self.bytes += len;
            self.operations += 1;
            let Extent { file, start, .. } = cursor.extent;
            return Some(Operation { direction, file, offset: start + offset, len });
        }
        None
    }

    /// Starts another pass, if the job has one. To fio, the bytes `read_back` count as part of
    /// `io_size` here.
    pub fn start_pass(&mut self, read_back: u64) -> bool {
        let job = &self.job;
        let has_io_left =
            job.io_bytes().is_some_and(|it| self.bytes + read_back + job.most_size() <= it);
        if self.is_spent() || !(job.time_based || self.passes < job.loops || has_io_left) {
            return false;
        }
        self.cursors.iter_mut().for_each(|cursor| cursor.rewind(job));
        self.open.clear();
        self.open.extend(0..self.cursors.len());
        (self.passes, self.pass_bytes, self.turn) = (self.passes + 1, 0, 0);
        true
    }
}

impl Cursor {
    fn new(job: &Job, extent: Extent, rng: &mut SmallRng) -> Self {
        // Reads and writes favour the same slots.
        let shift = rng.random::<u32>().into();
        let draw = |direction: usize| {
            let step = job.step(direction);
            let slots = extent.len.saturating_sub(job.sizes[direction].least) / step + 1;
            Draw::new(&job.distribution, slots, step, shift)
        };
        let draws = job.is_random.then(|| [READ, WRITE].map(draw));
        let map = job.uses_map().then(|| Map::new(extent.len / job.least_size()));
        Self { extent, last: [0..0, 0..0], draws, map }
    }

    /// An offset within the extent, and a length.
    fn next(
        &mut self,
        job: &Job,
        direction: usize,
        starts_run: bool,
        rng: &mut SmallRng,
    ) -> Option<(u64, u64)> {
        let share = job.random_share[direction];
        if job.is_random && starts_run && (share == 100 || rng.random_range(0..100) < share) {
            return self.draw(job, direction, rng);
        }
        let (last, len) = (&self.last[direction], self.extent.len);
        let offset = match last.end.checked_add_signed(job.stride) {
            _ if !starts_run && job.repeats_offset => last.start,
            _ if last.end == 0 || last.end == len => last.end,
            Some(next) if next < len => next,
            // A stride that leaves the file comes in at its other end.
            _ if job.stride > 0 => 0,
            _ => len.saturating_add_signed(job.stride),
        };
        let size = draw_size(&job.sizes[direction], len - offset, rng);
        size.map(|size| (offset, size)).or_else(|| self.draw(job, direction, rng))
    }

    fn draw(&mut self, job: &Job, direction: usize, rng: &mut SmallRng) -> Option<(u64, u64)> {
        let sizes = &job.sizes[direction];
        let offset = self.draws.as_ref()?[direction].slot(rng) * job.step(direction);
        let Some(map) = &mut self.map else {
            return Some((offset, draw_size(sizes, self.extent.len - offset, rng)?));
        };
        // As in fio, it moves on to what is free, and stops short of what is not.
        let unit = job.least_size();
        let first = map.next_free(offset / unit)?;
        let len = draw_size(sizes, self.extent.len - first * unit, rng).unwrap_or(unit);
        Some((first * unit, len.min(map.take(first, len.div_ceil(unit)) * unit)))
    }

    fn rewind(&mut self, job: &Job) {
        for (last, sizes) in self.last.iter_mut().zip(&job.sizes) {
            // Against the clock, the rarer direction of a mix goes on from where it is.
            let is_stuck = last.end + sizes.least > self.extent.len || job.stride != 0;
            if !job.time_based || is_stuck {
                *last = 0..0;
            }
        }
        self.map.iter_mut().for_each(Map::clear);
    }
}

/// A size of at most `room`, if any fits.
fn draw_size(sizes: &Sizes, room: u64, rng: &mut SmallRng) -> Option<u64> {
    let Sizes { least, most, ref split, .. } = *sizes;
    if room < least || least == most {
        return (room >= least).then_some(least);
    }
    if !split.is_empty() {
        return Some(
            split[by_percent(split.iter().map(|it| it.1), rng)].0.min(room) / least * least,
        );
    }
    let bound = if most <= room { most } else { room / least * least };
    Some(most.min((rng.random_range(0..bound) / least + 1) * least))
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use super::*;
    use crate::bench::load::plan_of;

    fn operations(options: &str) -> Vec<Operation> {
        let mut pattern = Pattern::new(&plan_of(options).stages[0].instances[0]);
        let mut operations = Vec::new();
        loop {
            let direction = pattern.direction();
            match pattern.next(direction) {
                Some(operation) => operations.push(operation),
                None if pattern.start_pass(0) => {}
                None => return operations,
            }
        }
    }

    #[test]
    fn a_mapped_pass_touches_each_byte_once() {
        for (options, start, size) in [
            ("rw=randread size=20000k", 0, 20000 << 10),
            ("rw=randrw bsrange=1k-64k size=5001k offset=3k", 3 << 10, 5001 << 10),
            ("rw=randrw bs=4k,64k size=1m", 0, 1 << 20),
            ("rw=randwrite bssplit=512/50:8k size=32k", 0, 32 << 10),
        ] {
            let mut operations = operations(options);
            assert!(!operations.is_sorted_by_key(|it| it.offset), "{options}");
            operations.sort_by_key(|it| it.offset);
            let end = operations
                .iter()
                .try_fold(start, |end, it| (it.offset == end).then(|| end + it.len));
            assert_eq!(end, Some(start + size), "{options}");
        }
    }

    #[test]
    fn files_are_served_in_the_order_asked_for() {
        let files = |order| {
            let operations = operations(&format!("nrfiles=3 size=24k file_service_type={order}"));
            Vec::from_iter(operations.iter().map(|it| it.file))
        };
        assert_eq!(files("roundrobin"), [0, 1, 2, 0, 1, 2]);
        assert_eq!(files("sequential"), [0, 0, 1, 1, 2, 2]);
        assert_eq!(files("roundrobin:2"), [0, 0, 1, 1, 2, 2]);
        assert_eq!(files("roundrobin openfiles=2"), [0, 1, 0, 1, 2, 2]);
        assert_eq!(files("zipf:50"), [0; 6]);
    }

    #[test]
    fn strides_and_runs_decide_where_an_operation_follows_on() {
        let blocks =
            |options: &str| Vec::from_iter(operations(options).iter().map(|it| it.offset >> 12));
        assert_eq!(blocks("rw=read:4k size=24k"), [0, 2, 4, 0, 2, 4]);
        assert_eq!(blocks("rw=read:-8k size=16k"), [0, 2, 1, 0]);
        assert_eq!(blocks("rw=randread percentage_random=0 size=16k"), [0, 1, 2, 3]);
        for (sequencer, step) in [("sequential", 1), ("identical", 0)] {
            let blocks =
                blocks(&format!("rw=randread:2 size=1g number_ios=40 rw_sequencer={sequencer}"));
            assert!(blocks.chunks(2).all(|run| run[1] == run[0] + step) && !blocks.is_sorted());
        }
    }

    /// The counts are those of fio 3.33 and 3.41.
    #[test]
    fn a_skewed_job_touches_as_much_of_its_file_as_in_fio() {
        for (options, expected) in [
            ("size=100m random_distribution=zipf:0.8", 6558),
            ("size=64m random_distribution=zipf:1.2", 2323),
            ("size=100m random_distribution=pareto:0.2", 5625),
            ("size=100m random_distribution=pareto:0.9:0.5", 4071),
            ("size=100m random_distribution=normal:20", 7143),
            ("size=100m random_distribution=zoned_abs:90/1m:10/9m", 1824),
        ] {
            let operations = operations(&format!("rw=randrw {options}"));
            let touched = HashSet::<_>::from_iter(operations.iter().map(|it| it.offset)).len();
            assert!(touched.abs_diff(expected) < expected / 25, "{options}: {touched}");
        }
    }

    #[test]
    fn the_seed_decides_the_order() {
        let order = |seed| operations(&format!("rw=randread size=1m {seed}"));
        assert_eq!(order("randrepeat=1"), order("randrepeat=1"));
        assert_eq!(order("randseed=7"), order("randseed=7 randrepeat=0"));
        assert_ne!(order("randseed=7"), order("randseed=8"));
        assert_ne!(order("randrepeat=0"), order("randrepeat=0"));
    }

    #[test]
    fn distributions_mixes_and_splits_have_their_shares() {
        let draw = |options| operations(&format!("rw=randread size=4000k io_size=400m {options}"));
        let percent = |operations: Vec<Operation>, counts: fn(&Operation) -> bool| {
            (operations.iter().filter(|it| counts(it)).count() * 200 / operations.len()).div_ceil(2)
        };
        assert_eq!(percent(draw("rw=randrw rwmixwrite=30"), |it| it.direction == READ), 70);
        assert_eq!(percent(draw("rw=read bssplit=1k/15:2k/:4k"), |it| it.len == 1024), 15);
        assert_eq!(
            percent(draw("random_distribution=zoned:60/10:40/"), |it| it.offset < 400 << 10),
            60
        );

        // The share of the busiest fifth of the blocks.
        for (distribution, expected) in [
            ("size=4m random_distribution=zipf:1.2", 88..=91),
            ("size=4m random_distribution=pareto:0.2", 79..=82),
            ("size=4m random_distribution=normal", 74..=79),
            ("norandommap", 21..=24),
        ] {
            let (operations, mut counts) = (draw(distribution), HashMap::new());
            operations.iter().for_each(|it| *counts.entry(it.offset).or_insert(0) += 1);
            let mut counts = Vec::from_iter(counts.into_values());
            counts.sort();
            let share = counts.iter().rev().take(200).sum::<usize>() * 100 / operations.len();
            assert!(expected.contains(&share), "{distribution}: {share}");
        }
    }
}
