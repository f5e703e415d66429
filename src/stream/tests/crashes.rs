//! Power failures at every step, and damaged state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::world::{Clock, World, ms, numbers, time_ms, try_texts};
use crate::stream::runtime::Runtime;
use crate::stream::store::Store;
use crate::stream::{Batch, Exit, Framing, Receiver, ReceiverSupervisor, ReceiverTracker};
use crate::{BoxError, ErrorKind, Result};

const RECORDS: u64 = 60;

/// A log that resumes from the stored offset, and forgets what it has been told is safe.
struct Log {
    clock: Clock,
    trimmed_to: Arc<AtomicU64>,
}

impl Receiver for Log {
    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        let stored = supervisor.last_metadata().map(|bytes| bytes[0].into());
        let resume_at = stored.unwrap_or(0);
        // Every third push moves a position to a new key, which must match the metadata.
        let positions: Vec<_> = supervisor.positions().into_keys().collect();
        let moved_at = (0..resume_at).rfind(|start| start % 6 == 2);
        if positions != Vec::from_iter(moved_at.map(|start| start.to_string())) {
            return Ok(Exit::Failed(format!("{positions:?} at {resume_at}").into()));
        }
        if resume_at < self.trimmed_to.load(SeqCst) {
            return Ok(Exit::Failed("a reported block was lost".into()));
        }
        for start in (resume_at..RECORDS).step_by(2) {
            let (records, offset) = (numbers(start..start + 2), Some(vec![start as u8 + 2].into()));
            if start % 6 == 2 {
                let old = start.checked_sub(6).map(|old| (old.to_string(), None));
                let changes = old.into_iter().chain([(start.to_string(), offset.clone())]);
                let lines = records.join("\n");
                supervisor.push_with_positions(lines, Framing::Lines, offset, changes).await?;
                continue;
            }
            if start % 12 < 10 {
                supervisor.push_all(records, offset).await?;
                continue;
            }
            supervisor.push_block(records, offset).await?;
            self.trimmed_to.store(start + 2, SeqCst);
            self.clock.sleep(ms(700)).await;
        }
        Ok(Exit::Finished)
    }
}

/// What a consumer has seen, across crashes.
#[derive(Default)]
pub struct Seen {
    by_time: BTreeMap<u64, Vec<String>>,
    acknowledged: BTreeSet<u64>,
    last_block: u64,
    trimmed_to: Arc<AtomicU64>,
}

impl Seen {
    fn check(&mut self, batch: &Batch, records: Vec<String>) {
        let time = time_ms(batch);
        assert!(!self.acknowledged.contains(&time), "an acknowledged batch came back");
        if let Some(before) = self.by_time.get(&time) {
            return assert_eq!(*before, records, "a batch came back changed");
        }
        assert!(self.by_time.keys().all(|&earlier| earlier < time), "batch times went back");
        self.by_time.insert(time, records);
        for block in batch.blocks() {
            assert!(block.number() > self.last_block, "block numbers went back");
            self.last_block = block.number();
        }
    }

    /// One process's life. Returns whether it reached its end.
    fn live(&mut self, world: &mut World, steps: Option<usize>) -> bool {
        world.store.disk().steps_left = steps;
        let life = self.consume(world.store.clone(), world.clock.clone());
        world.try_run(life).map(Result::unwrap).is_some()
    }

    /// Receives the log from where it was left, until its end.
    pub async fn consume(&mut self, store: Arc<dyn Store>, clock: Clock) -> Result<()> {
        let log = Log { clock: clock.clone(), trimmed_to: self.trimmed_to.clone() };
        let builder =
            ReceiverTracker::builder().max_block_bytes(10).max_batch_bytes(40).receiver(log);
        let (_tracker, mut batches) = builder.start_on(store, Arc::new(clock)).await?;
        let mut held = Vec::new();
        while let Some(batch) = batches.recv().await? {
            self.check(&batch, try_texts(&batch).await?);
            held.push(batch);
            // Every other batch is acknowledged after its successor.
            let is_last = self.by_time.values().flatten().count() as u64 == RECORDS;
            while let Some(batch) = held.pop_if(|_| is_last || self.by_time.len().is_multiple_of(2))
            {
                let time = time_ms(&batch);
                batch.ack().await?;
                self.acknowledged.insert(time);
            }
        }
        Ok(())
    }

    pub fn assert_complete(self) {
        assert_eq!(self.by_time.into_values().flatten().collect::<Vec<_>>(), numbers(0..RECORDS));
    }
}

#[test]
#[ignore = "slow"]
fn a_crash_at_any_step_loses_and_repeats_nothing_though_the_clock_steps_back() {
    for seed in 0..8 {
        let mut crashes = 0;
        loop {
            let (mut world, mut seen) = (World::new(seed * 1000 + crashes), Seen::default());
            if seen.live(&mut world, Some(crashes as usize + 1)) {
                break;
            }
            let second_crash = world.store.disk().random.usize(1..30);
            for steps in [Some(second_crash), None, None] {
                world.crash();
                world.clock.timeline().wall = ms(5000);
                assert!(seen.live(&mut world, steps) || steps.is_some());
            }
            seen.assert_complete();
            let names = world.store.names();
            assert!(names.len() == 2 && names[1].contains("position"), "not swept: {names:?}");
            crashes += 1;
        }
        assert!(crashes > 100, "only {crashes} steps");
    }
}

/// Leaves two batches and an unbatched report, of one record each.
fn crashed_world() -> World {
    let mut world = World::new(1);
    let (_tracker, _batches, supervisor) = world.start_remote(ReceiverTracker::builder());
    for record in numbers(0..3) {
        world.pass(ms(1100));
        world.run(supervisor.push_block([record], None)).unwrap();
    }
    world.crash();
    world
}

fn states() -> Vec<String> {
    let mut names = crashed_world().store.names();
    names.retain(|name| name.starts_with("stream/"));
    assert_eq!(names.len(), 6);
    names
}

#[test]
fn state_that_cannot_be_read_for_a_while_is_left_as_it_is() {
    let faults = [(ErrorKind::Corrupt, 2), (ErrorKind::Corrupt, 3), (ErrorKind::Lost, 3)];
    for (name, (kind, times)) in states().iter().flat_map(|it| faults.map(|fault| (it, fault))) {
        let mut world = crashed_world();
        let before = world.store.disk().contents.clone();
        world.store.disk().read_fault = Some((name.clone(), kind, times));
        if times > 2 {
            let builder = ReceiverTracker::builder().discard_state("stream/other");
            let error = world.run(world.starting(builder)).unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(name), "{error}");
            assert_eq!(world.store.disk().contents, before);
        }
        let (tracker, mut batches) = world.start(ReceiverTracker::builder());
        assert_eq!(world.drain(&mut batches).0, numbers(0..3), "{name}");
        assert_eq!(tracker.stats().store_errors, 0);
    }
}

#[test]
fn damaged_state_that_is_discarded_by_name_costs_no_record() {
    for name in &states() {
        let mut world = crashed_world();
        world.store.disk().plant(name, b"\x01junk");
        let builder = || ReceiverTracker::builder().discard_state(name);
        if name.contains("report") {
            // The blocks that it named cannot be told from others while they are unreadable.
            world.store.disk().read_fault = Some(("input-".into(), ErrorKind::Lost, 3));
            assert_eq!(world.run(world.starting(builder())).unwrap_err().kind(), ErrorKind::Lost);
        }
        let (tracker, mut batches) = world.start(builder());
        assert_eq!(tracker.stats().last_store_error.unwrap().kind(), ErrorKind::Corrupt);
        let (mut records, outcome) = world.drain(&mut batches);
        records.sort();
        assert_eq!((records, outcome.ok()), (numbers(0..3), Some(())), "{name}");
        assert_eq!(world.store.names(), ["stream/head"]);
    }
}

#[test]
fn a_report_that_is_gone_from_its_batch_costs_no_record() {
    let mut world = crashed_world();
    world.store.disk().contents.remove("stream/report/00000000000000000000").unwrap();
    let (_tracker, mut batches) = world.start(ReceiverTracker::builder());
    let mut records = world.drain(&mut batches).0;
    records.sort();
    assert_eq!(records, numbers(0..3));
}

#[test]
fn a_piece_of_an_unfinished_record_is_swept_and_never_delivered() {
    let mut world = crashed_world();
    world.store.disk().plant("stream/head", b"\x01junk");
    let piece = ("half a li".into(), b"blockyard-stream\x01\0\0\0\0\0"[..].into());
    world.store.disk().contents.insert("input-0-7".into(), piece);
    let (_tracker, mut batches) =
        world.start(ReceiverTracker::builder().discard_state("stream/head"));
    assert_eq!(world.drain(&mut batches).0, numbers(0..3));
    assert_eq!(world.store.names(), ["stream/head"]);
}

#[test]
fn a_block_is_read_again_after_a_bad_read() {
    let mut world = crashed_world();
    let (_tracker, mut batches) = world.start(ReceiverTracker::builder());
    world.store.disk().read_fault = Some(("input-".into(), ErrorKind::Corrupt, 2));
    assert_eq!(world.drain(&mut batches).0, numbers(0..3));
}

#[test]
fn state_from_a_newer_release_is_refused_untouched() {
    for (name, bytes) in [("stream/head", b"\x03"), ("stream/window/1", b"\x01")] {
        let mut world = crashed_world();
        world.store.disk().plant(name, bytes);
        let before = world.store.disk().contents.clone();
        let error = world.run(world.starting(ReceiverTracker::builder())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert_eq!(world.store.disk().contents, before);
    }
}
