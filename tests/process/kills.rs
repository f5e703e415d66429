//! `kill -9` at random moments, under load and during recovery. `BLOCKYARD_KILLS` sets how many.

use std::io::Write;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use blockyard::blocking::Engine;
use blockyard::stats::FindingKind;
use blockyard::{Block, Bytes, Config, SyncMode};

use crate::child::{await_kill, role, tell};
use crate::support::*;

const WRITERS: usize = 4;

/// Step `n` belongs to writer `n % WRITERS` and changes id `n % IDS`, so no two writers share an id.
const IDS: usize = 24 * WRITERS;

/// More steps than a child can take, which keeps the lives' numbers apart.
const STEPS_PER_LIFE: usize = IDS << 24;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Put,
    /// A block of several MiB, through a writer.
    Stream,
    /// It takes the old value off the disk, and dies with the process.
    PutInMemory,
    Remove,
}

impl Step {
    fn of(number: usize) -> Self {
        match fastrand::Rng::with_seed(!number as u64).u8(..100) {
            0..2 => Self::Stream,
            2..7 => Self::PutInMemory,
            7..22 => Self::Remove,
            _ => Self::Put,
        }
    }
}

fn value(number: usize) -> Bytes {
    match Step::of(number) {
        Step::Stream => [numbered(number), payload(number, 2 * MIB + 5)].concat().into(),
        _ => numbered(number),
    }
}

/// The step whose value a reopened store has, after step `number`.
fn survivor(number: usize) -> Option<usize> {
    matches!(Step::of(number), Step::Put | Step::Stream).then_some(number)
}

/// Panics unless `block` is the whole of one step's value.
fn step_that_wrote(block: Block) -> usize {
    let number = usize::from_le_bytes(*block.to_vec().first_chunk().unwrap());
    assert!(block == value(number)[..], "{block:?} is not what step {number} wrote");
    number
}

/// Small segments, so that there are always some to seal and compact.
fn config(dir: &Path, seed: usize) -> Config {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let mut dirs = [dir.join("a"), dir.join("b")];
    rng.shuffle(&mut dirs);
    let config = small().dirs(dirs).persistent(SyncMode::Always).memory(1 << 20);
    let config = config.segment_size(128 << 10).pack_below(64 << 10).shards(rng.usize(1..=4));
    config.io(BACK_ENDS[rng.usize(..2)]).direct_io(rng.u8(..4) > 0)
}

fn take_step(engine: &Engine, number: usize) -> blockyard::Result<()> {
    let id = block_id(number % IDS);
    match Step::of(number) {
        Step::Put => engine.put(id, value(number), [DiskOnly, MemoryAndDisk][number / IDS % 2]),
        Step::PutInMemory => engine.put(id, value(number), MemoryOnly),
        Step::Remove => engine.remove(id).map(drop),
        Step::Stream => {
            let mut writer = engine.writer(id, DiskOnly)?;
            writer.write_all(&value(number)).unwrap();
            writer.commit()
        }
    }
}

/// A child's life. It tells the number of each step that has returned.
fn work(dir: &Path) {
    let life: usize = fs::read_to_string(dir.join("life")).unwrap().parse().unwrap();
    tell("opening");
    let engine = &open(config(dir, life));
    thread::scope(|scope| {
        for writer in 0..WRITERS {
            scope.spawn(move || {
                for number in (life * STEPS_PER_LIFE + writer..).step_by(WRITERS) {
                    if let Err(error) = take_step(engine, number) {
                        return tell(error);
                    }
                    tell(number);
                }
            });
        }
        let mut told = 0;
        loop {
            engine.compact().unwrap_or_else(tell);
            let done = total(engine, |shard| shard.compactions);
            (told..done).for_each(|_| tell("compacted"));
            told = done;
            thread::sleep(Duration::from_millis(5));
        }
    })
}

/// For each id, the values that it may hold: the last acknowledged, and any under way at a kill since.
struct Expected(Vec<Vec<Option<usize>>>);

impl Expected {
    fn note_life(&mut self, life: usize, acknowledged: &[usize]) {
        let mut under_way = Vec::from_iter((0..WRITERS).map(|it| life * STEPS_PER_LIFE + it));
        for &number in acknowledged {
            self.0[number % IDS] = vec![survivor(number)];
            under_way[number % WRITERS] = number + WRITERS;
        }
        under_way.into_iter().for_each(|number| self.0[number % IDS].push(survivor(number)));
    }

    /// What an open finds is settled, so later ones must find the same.
    fn check(&mut self, engine: &Engine, life: usize) {
        for (id, allowed) in self.0.iter_mut().enumerate() {
            let found = engine.get(block_id(id)).unwrap().map(step_that_wrote);
            assert!(allowed.contains(&found), "life {life}, id {id}: {found:?}, not {allowed:?}");
            *allowed = vec![found];
        }
        let report = engine.verify(|_| ()).unwrap();
        assert_eq!(report.blocks as usize, self.0.iter().filter(|it| it[0].is_some()).count());
        let is_only_torn = report.findings.iter().all(|it| it.kind == FindingKind::TornTail);
        assert!(report.damaged.is_empty() && is_only_torn, "life {life}: {report:?}");
    }
}

#[test]
fn a_killed_cache_is_warm_and_serves_nothing_that_was_removed_or_replaced() {
    let cache = |dir: &Path| small().dir(dir).cache(16 << 20).persistent(SyncMode::OnFlush);
    let worker = role(|dir| {
        let engine = open(cache(dir));
        put_blocks(&engine, 0..30, KIB, DiskOnly);
        engine.flush().unwrap();
        put_blocks(&engine, 0..10, 2 * KIB, DiskOnly);
        (10..20).for_each(|number| assert!(engine.remove(block_id(number)).unwrap()));
        await_kill()
    });
    let sandbox = Sandbox::new();
    worker.start_until_ready(sandbox.path()).kill();
    let engine = open(sandbox.persistent());
    for number in 0..20 {
        let size = engine.size(block_id(number)).unwrap();
        assert!(size.is_none_or(|size| number < 10 && size == 2 * KIB as u64), "{number}");
    }
    assert_blocks(&engine, 20..30, KIB);
}

#[test]
#[ignore = "slow"]
fn kills_keep_every_acknowledged_put_and_remove() {
    let worker = role(work);
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (kills, mut rng) = (setting("BLOCKYARD_KILLS", 16), fastrand::Rng::with_seed(1));
    let mut expected = Expected(vec![vec![None]; IDS]);
    let (mut steps, mut compactions, mut early) = (0, 0, 0);
    for life in 0..kills {
        let _watchdog = Watchdog::start();
        fs::write(dir.path().join("life"), life.to_string()).unwrap();
        let mut child = worker.start(dir.path());
        // A quarter of the kills come while the store opens, or just after.
        let (count, micros) = if rng.u8(..4) == 0 { (1, 20_000) } else { (rng.usize(2..500), 500) };
        let mut messages = Vec::from_iter(child.messages().take(count));
        thread::sleep(Duration::from_micros(rng.u64(..micros)));
        child.kill();
        messages.extend(child.messages());

        compactions += messages.extract_if(.., |message| message == "compacted").count();
        let numbers = messages[1..].iter().map(|message| message.parse().expect(message));
        let acknowledged = Vec::from_iter(numbers);
        expected.note_life(life, &acknowledged);
        (steps, early) = (steps + acknowledged.len(), early + usize::from(acknowledged.is_empty()));
        // Otherwise the next child does the recovery, and may be killed in it.
        if rng.bool() || life + 1 == kills {
            expected.check(&open(config(dir.path(), rng.usize(..))), life);
        }
    }
    println!(
        "{kills} kills, {early} before a first step; {steps} steps, {compactions} compactions"
    );
    assert!(compactions > 0 || steps < 1000);
}
