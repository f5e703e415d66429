//! Backups while the store is overwritten and compacted, and while streams run.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use blockyard::StorageLevel::DiskOnly;
use blockyard::blocking::Engine;
use blockyard::stream::{Exit, Receiver, ReceiverSupervisor, ReceiverTracker};
use blockyard::{BoxError, SyncMode};

use super::{open_verified, store_in};
use crate::support::{BACK_ENDS, Sandbox, number_of, numbered, open, total, wait_until};

const IDS: usize = 40;

/// Ends the writers' loops, also when a check panics.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// The id that a writer changes at this step, and whether it removes it.
fn change(writer: usize, step: usize) -> (String, bool) {
    let mut random = fastrand::Rng::with_seed(step as u64);
    (format!("{writer}/{}", random.usize(..IDS)), random.u8(..8) == 0)
}

/// Checks that the writer's blocks are just as they were after one of these numbers of steps.
fn assert_at_one_instant(backup: &Engine, writer: usize, least: usize, most: usize) {
    let read = |id| (format!("{id}"), number_of(&backup.get(id).unwrap().unwrap()));
    let found = BTreeMap::from_iter(backup.list(&format!("{writer}/")).unwrap().iter().map(read));
    let mut model = BTreeMap::new();
    let matches = (0..=most).any(|step| {
        let matches = step >= least && model == found;
        match change(writer, step) {
            (id, true) => model.remove(&id),
            (id, false) => model.insert(id, step),
        };
        matches
    });
    assert!(matches, "{found:?} was not the state between steps {least} and {most}");
}

fn back_up_under_overwrites(backups_each: usize) {
    let modes = [SyncMode::Always, SyncMode::OnFlush];
    for (io, sync) in BACK_ENDS.into_iter().flat_map(|io| modes.map(|sync| (io, sync))) {
        let sandbox = Sandbox::new();
        let (dest, config) = (sandbox.join("backup"), store_in(&sandbox.join("a")));
        let engine =
            open(config.dir(sandbox.join("b")).segment_size(256 << 10).io(io).persistent(sync));
        let (steps, is_done) = ([0, 0].map(AtomicUsize::new), AtomicBool::new(false));
        let progress = || [0, 1].map(|writer| steps[writer].load(SeqCst));
        thread::scope(|scope| {
            let (_done, engine, is_done) = (Done(&is_done), &engine, &is_done);
            for (writer, steps) in steps.iter().enumerate() {
                scope.spawn(move || {
                    for step in (0..).take_while(|_| !is_done.load(SeqCst)) {
                        match change(writer, step) {
                            (id, true) => drop(engine.remove(id).unwrap()),
                            (id, false) => engine.put(id, numbered(step), DiskOnly).unwrap(),
                        }
                        steps.store(step + 1, SeqCst);
                        if step % 200 == 199 {
                            engine.compact().unwrap();
                        }
                    }
                });
            }
            for round in 0..backups_each {
                wait_until(|| progress().iter().all(|&steps| steps > 50 * round));
                let before = progress();
                engine.backup(&dest).unwrap();
                let after = progress();
                let backup = open_verified(store_in(&dest).read_only(round % 3 != 2));
                for writer in 0..2 {
                    assert_at_one_instant(&backup, writer, before[writer], after[writer] + 1);
                }
            }
            wait_until(|| total(engine, |shard| shard.compactions) > 0);
        });
    }
}

#[test]
fn backups_under_overwrites_and_compaction_match_the_model() {
    back_up_under_overwrites(4);
}

#[test]
#[ignore = "slow"]
fn a_hundred_backups_under_overwrites_and_compaction_match_the_model() {
    back_up_under_overwrites(25);
}

/// Pushes numbers from where it was left. Without `is_live` it only pushes the next.
struct Counter {
    is_live: bool,
}

impl Receiver for Counter {
    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        let first = supervisor.last_metadata().map_or(0, |offset| parse(&offset));
        for number in first..if self.is_live { usize::MAX } else { first + 1 } {
            let offset = (number + 1).to_string().into();
            supervisor.push_block([number.to_string()], Some(offset)).await?;
        }
        Ok(Exit::Finished)
    }
}

fn parse(text: &[u8]) -> usize {
    str::from_utf8(text).unwrap().parse().unwrap()
}

/// Gives each batch's numbers to `take` before it acknowledges the batch, until that says `false`.
fn consume(engine: &Engine, is_live: bool, mut take: impl FnMut(Vec<usize>) -> bool) {
    let streams = ReceiverTracker::builder().batch_interval(Duration::from_millis(2));
    let started = streams.receiver(Counter { is_live }).blocking_start(engine.as_async());
    let (_tracker, batches) = started.unwrap();
    for batch in batches.blocking().map(Result::unwrap) {
        let mut numbers = Vec::new();
        for block in batch.blocks() {
            numbers.extend(batch.blocking_read(block).unwrap().iter().map(parse));
        }
        if !take(numbers) {
            return;
        }
        batch.blocking_ack().unwrap();
    }
}

#[test]
fn a_backup_of_running_streams_delivers_every_unacknowledged_record_once() {
    let sandbox = Sandbox::new();
    let engine = open(store_in(&sandbox.join("store")).shards(3));
    let (taken, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let _done = Done(&is_done);
        scope.spawn(|| {
            consume(&engine, true, |numbers| {
                taken.fetch_add(numbers.len(), SeqCst);
                !is_done.load(SeqCst)
            })
        });
        for round in 0..8 {
            wait_until(|| taken.load(SeqCst) > 3 * round);
            let (dest, reported) = (sandbox.join(round.to_string()), taken.load(SeqCst));
            engine.backup(&dest).unwrap();
            let (most_acknowledged, mut numbers) = (taken.load(SeqCst), Vec::new());
            consume(&open_verified(store_in(&dest)), false, |batch| {
                numbers.extend(batch);
                true
            });
            let (first, last) = (numbers[0], numbers[numbers.len() - 1]);
            assert!(first <= most_acknowledged && last >= reported, "{numbers:?}");
            assert!(numbers.iter().copied().eq(first..=last), "{numbers:?}");
        }
    });
}
