//! Writes that fail, and receivers that do.

use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::world::{Clock, World, ms, numbers};
use crate::BoxError;
use crate::ErrorKind;
use crate::stream::runtime::Runtime;
use crate::stream::{Exit, Receiver, ReceiverSupervisor, ReceiverTracker};

/// Pushes 0 to 49 over five seconds.
struct Count(Clock);

impl Receiver for Count {
    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        for record in numbers(0..50) {
            supervisor.push(record).await?;
            self.0.sleep(ms(100)).await;
        }
        Ok(Exit::Finished)
    }
}

const WRITES: [&str; 4] = ["input-", "stream/report", "stream/batch", "stream/head"];

#[test]
fn a_write_that_fails_for_a_while_is_visible_and_each_record_is_in_one_batch() {
    let faults = [(ErrorKind::Io, 1), (ErrorKind::Io, 8), (ErrorKind::DiskFull, 100)];
    for (name, (kind, times)) in WRITES.into_iter().flat_map(|it| faults.map(|fault| (it, fault))) {
        let mut world = World::new(times as u64);
        let count = Count(world.clock.clone());
        let (tracker, mut batches) = world.start(ReceiverTracker::builder().receiver(count));
        world.store.disk().fault = Some((name, kind, times));
        let (records, outcome) = world.drain(&mut batches);
        assert_eq!((records, outcome.ok()), (numbers(0..50), Some(())), "{name} {kind:?}");
        let stats = tracker.stats();
        assert_eq!((stats.store_errors, stats.backlog_bytes), (times as u64, 0));
        assert!(stats.last_store_error.unwrap().to_string().contains(name));
    }
}

#[test]
fn a_write_that_keeps_failing_ends_the_batches_with_its_error_and_leaves_no_gap() {
    for (name, seed) in WRITES.into_iter().flat_map(|name| (0..8).map(move |seed| (name, seed))) {
        let mut world = World::new(seed);
        let count = Count(world.clock.clone());
        let (tracker, mut batches) = world.start(ReceiverTracker::builder().receiver(count));
        world.pass(ms(1500));
        world.store.disk().fault = Some((name, ErrorKind::Io, usize::MAX));
        let (mut records, outcome) = world.drain(&mut batches);
        assert!(outcome.unwrap_err().to_string().contains("injected fault"));
        drop(batches);
        assert_eq!(world.run(tracker.finished()).unwrap_err().kind(), ErrorKind::Io);

        world.store.disk().fault = None;
        let (_, mut batches) = world.start(ReceiverTracker::builder());
        let (recovered, outcome) = world.drain(&mut batches);
        // The batch whose acknowledgement failed may come again.
        let fresh: Vec<_> = recovered.into_iter().filter(|it| !records.contains(it)).collect();
        records.extend(fresh);
        let reported = tracker.stats().inputs[0].records;
        assert!(outcome.is_ok() && reported >= 10 && records.len() as u64 >= reported, "{name}");
        assert_eq!(records, numbers(0..records.len() as u64), "{name}");
    }
}

#[test]
fn a_block_that_cannot_be_stored_holds_back_the_later_ones() {
    let mut world = World::new(0);
    let builder = ReceiverTracker::builder().max_block_bytes(1);
    let (_tracker, mut batches, supervisor) = world.start_remote(builder);
    world.store.disk().fault = Some(("input-0-1000000000", ErrorKind::Corrupt, 1));
    let pushed = world.run(async {
        supervisor.push("lost").await?;
        supervisor.push_block(["after"], None).await
    });
    assert!(pushed.unwrap_err().to_string().contains("injected fault"));
    let (records, outcome) = world.drain(&mut batches);
    assert!(records.is_empty() && outcome.is_err());
}

#[test]
fn a_report_that_waits_for_space_does_not_hold_up_acknowledgements() {
    let mut world = World::new(0);
    let (_tracker, mut batches, supervisor) = world.start_remote(ReceiverTracker::builder());
    world.run(supervisor.push("first")).unwrap();
    let batch = world.next_batch(&mut batches);
    world.store.disk().fault = Some(("stream/report", ErrorKind::DiskFull, usize::MAX));
    world.run(supervisor.push("second")).unwrap();
    world.pass(ms(60_000));
    world.run(batch.ack()).unwrap();
    world.store.disk().fault = None;
    assert_eq!(world.next_batch(&mut batches).records(), 1);
}

/// Pushes 0 to 49 at once. They differ in size, so a later one can fit where an earlier does not.
struct Burst;

impl Receiver for Burst {
    const STOPS_ITSELF: bool = true;

    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        for number in 0..50 {
            supervisor.push(format!("{number:0width$}", width = 20 + number % 3 * 20)).await?;
        }
        Ok(Exit::Finished)
    }
}

#[test]
fn later_blocks_leave_room_for_the_earliest_also_during_a_stop() {
    for (seed, stops) in (0..20).zip([false, true].into_iter().cycle()) {
        let mut world = World::new(seed);
        world.store.disk().quota = 100;
        let builder = ReceiverTracker::builder().batch_interval(ms(60_000));
        let (tracker, mut batches) = world.start(builder.receiver(Burst).receiver(Burst));
        if stops {
            tracker.stop();
        }
        let (records, outcome) = world.drain(&mut batches);
        assert_eq!((records.len(), outcome.ok()), (100, Some(())), "seed {seed}");
        assert_eq!(world.store.names(), ["stream/head"]);
    }
}

#[test]
fn a_block_that_can_never_fit_is_an_error() {
    let mut world = World::new(0);
    world.store.disk().quota = 50;
    let (_tracker, mut batches) = world.start(ReceiverTracker::builder().receiver(Burst));
    let (records, outcome) = world.drain(&mut batches);
    assert_eq!((records.len(), outcome.unwrap_err().kind()), (2, ErrorKind::DiskFull));
}

/// Ends in each way in turn, and notes when it started and what it was told.
struct Fickle(Clock, Arc<Mutex<Vec<Start>>>);

type Start = (u128, Option<Bytes>);

impl Receiver for Fickle {
    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        self.1.lock().unwrap().push((self.0.now().as_millis(), supervisor.last_metadata()));
        let run = self.1.lock().unwrap().len().to_string();
        supervisor.push_all([&run], Some(run.clone().into())).await?;
        match &run[..] {
            "1" => Err("the line went dead".into()),
            "2" => Ok(Exit::Restart),
            _ => Ok(Exit::Failed("no such topic".into())),
        }
    }
}

#[test]
fn a_receiver_restarts_after_the_delay_with_its_metadata_and_the_reason_is_kept() {
    let (mut world, starts) = (World::new(0), Arc::default());
    let fickle = Fickle(world.clock.clone(), Arc::clone(&starts));
    let (tracker, mut batches) =
        world.start(ReceiverTracker::builder().restart_delay(ms(300)).receiver(fickle));
    for (restarts, reason) in [(1, "the line went dead"), (2, "the input ended")] {
        world.pass(ms(250));
        let input = tracker.stats().inputs.remove(0);
        assert_eq!((input.restarts, input.last_restart_reason.unwrap()), (restarts, reason.into()));
    }
    let (records, outcome) = world.drain(&mut batches);
    assert_eq!(records, numbers(1..4));
    assert_eq!(outcome.unwrap_err().to_string(), "input stream 0 failed: no such topic");
    let expected = [(0, None), (300, Some("1".into())), (600, Some("2".into()))];
    assert_eq!(*starts.lock().unwrap(), expected);
}

struct Panics;

impl Receiver for Panics {
    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        supervisor.push("0").await?;
        panic!("as the test expects");
    }
}

#[test]
fn a_receivers_panic_is_an_error_after_its_records() {
    let mut world = World::new(0);
    let (_tracker, mut batches) = world.start(ReceiverTracker::builder().receiver(Panics));
    let (records, outcome) = world.drain(&mut batches);
    assert_eq!((records, outcome.unwrap_err().kind()), (numbers(0..1), ErrorKind::Panicked));
}

/// Holds a record from before it runs, as a bound listener can.
struct Holder;

impl Receiver for Holder {
    const STOPS_ITSELF: bool = true;

    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        supervisor.stopping().await;
        supervisor.push("0").await?;
        Ok(Exit::Restart)
    }
}

#[test]
fn a_stop_that_comes_before_a_receiver_has_run_still_takes_what_it_holds() {
    let mut world = World::new(0);
    let (tracker, mut batches) = world.start(ReceiverTracker::builder().receiver(Holder));
    tracker.stop();
    assert_eq!(world.drain(&mut batches).0, numbers(0..1));
}
