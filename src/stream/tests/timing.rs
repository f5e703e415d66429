//! Intervals, rates and the backlog, on the injected clock.

use std::num::NonZeroU64;

use super::world::{START_MS, World, ms, numbers, texts, time_ms};
use crate::stream::framing::Run;
use crate::stream::runtime::Runtime;
use crate::stream::{Framing, PidRateEstimator, ReceiverSupervisor, ReceiverTracker, WaitReason};

/// Sends numbered 10-byte lines as fast as they are taken, a thousand to a read.
fn flood(world: &mut World, supervisor: ReceiverSupervisor) {
    world.spawn(async move {
        for first in (0..).step_by(1000) {
            let lines: String = (first..first + 1000).map(|n| format!("{n:09}\n")).collect();
            let run = Run { bytes: lines.as_bytes(), records: 1000, framing: Framing::Lines };
            if supervisor.generator.add_run(run, &Default::default()).await.is_err() {
                break;
            }
        }
    });
}

#[test]
fn blocks_and_batches_are_cut_at_their_intervals_and_never_empty() {
    let mut world = World::new(0);
    let (tracker, mut batches, supervisor) = world.start_remote(ReceiverTracker::builder());
    let blocks = || tracker.stats().inputs[0].blocks;
    for (record, pause, blocks_after) in [("a", 100, 0), ("b", 99, 0), ("c", 2, 1), ("d", 700, 2)] {
        world.run(supervisor.push(record)).unwrap();
        world.pass(ms(pause));
        assert_eq!(blocks(), blocks_after, "after {record}");
    }
    let batch = world.next_batch(&mut batches);
    assert_eq!((world.now(), time_ms(&batch)), (ms(1000), START_MS + 1000));
    assert_eq!(batch.blocks().iter().map(|it| it.records()).collect::<Vec<_>>(), [3, 1]);
    world.run(batch.ack()).unwrap();

    assert!(world.is_idle());
    world.pass(ms(5500));
    world.run(supervisor.push("e")).unwrap();
    assert_eq!(time_ms(&world.next_batch(&mut batches)), START_MS + 7000);
}

#[test]
fn a_record_waits_at_most_a_block_interval_and_a_batch_interval() {
    let mut world = World::new(0);
    let builder = ReceiverTracker::builder().block_interval(ms(30)).batch_interval(ms(100));
    let (_tracker, mut batches, supervisor) = world.start_remote(builder);
    let clock = world.clock.clone();
    world.spawn(async move {
        while supervisor.push(clock.now().as_millis().to_string()).await.is_ok() {
            clock.sleep(ms(1)).await;
        }
    });
    for _ in 0..30 {
        let batch = world.next_batch(&mut batches);
        let oldest = ms(world.run(texts(&batch))[0].parse().unwrap());
        assert!(world.now() - oldest <= ms(130), "{oldest:?} until {:?}", world.now());
        world.run(batch.ack()).unwrap();
    }
}

#[test]
fn batch_times_increase_and_keep_their_pace_when_the_wall_clock_steps() {
    let mut world = World::new(0);
    let (_tracker, mut batches, supervisor) = world.start_remote(ReceiverTracker::builder());
    let times = [START_MS, 0, 0, 2 * START_MS].map(|wall| {
        world.clock.timeline().wall = ms(wall);
        let pushed_at = world.now();
        world.run(supervisor.push_block(["x"], None)).unwrap();
        let batch = world.next_batch(&mut batches);
        assert_eq!(world.now() - pushed_at, ms(1000));
        let time = time_ms(&batch);
        world.run(batch.ack()).unwrap();
        time - START_MS
    });
    assert_eq!(times, [1000, 1001, 1002, START_MS + 1000]);
}

#[test]
fn a_dropped_batch_comes_again_before_later_ones_and_holds_off_the_end() {
    let mut world = World::new(0);
    let (tracker, mut batches, supervisor) = world.start_remote(ReceiverTracker::builder());
    world.run(supervisor.push("0")).unwrap();
    let first = world.next_batch(&mut batches);
    let time = first.time();
    world.run(supervisor.push("1")).unwrap();
    tracker.stop();
    world.pass(ms(1));
    drop(first);
    let (first, second) = (world.next_batch(&mut batches), world.next_batch(&mut batches));
    assert_eq!((first.time(), time_ms(&second)), (time, START_MS + 1001));
    assert_eq!(world.now(), ms(1101), "a stop waits for no interval");
    assert!(world.try_run(batches.recv()).is_none());
    drop((second, first));
    assert_eq!(world.drain(&mut batches).0, numbers(0..2));
}

#[test]
fn a_batch_that_keeps_being_dropped_counts_its_attempts_and_comes_ever_later() {
    let mut world = World::new(0);
    let (tracker, mut batches, supervisor) = world.start_remote(ReceiverTracker::builder());
    world.run(supervisor.push("0")).unwrap();
    assert_eq!(world.next_batch(&mut batches).attempt(), 1);
    world.run(supervisor.push("1")).unwrap();
    let delays =
        [100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600].into_iter().chain([30_000; 40]);
    for (attempt, delay) in (2..).zip(delays) {
        let dropped_at = world.now();
        let batch = world.next_batch(&mut batches);
        assert_eq!((batch.attempt(), world.now() - dropped_at), (attempt, ms(delay)));
    }
    assert_eq!(tracker.stats().redeliveries, 49);
    let batch = world.next_batch(&mut batches);
    world.run(batch.ack()).unwrap();
    assert_eq!(world.next_batch(&mut batches).attempt(), 1);
}

#[test]
fn a_batch_is_made_early_at_its_size_limit_and_only_a_single_block_passes_that() {
    let mut world = World::new(0);
    let (_tracker, mut batches, supervisor) =
        world.start_remote(ReceiverTracker::builder().max_batch_bytes(100));
    for size in [40, 40, 20, 1, 500, 60, 60] {
        world
            .run(supervisor.push_with_positions(vec![b'\n'; size], Framing::Lines, None, []))
            .unwrap();
    }
    for (size, after_ms) in [(100, 0), (1, 1), (500, 2), (60, 3), (60, 1000)] {
        let batch = world.next_batch(&mut batches);
        assert_eq!((batch.size(), time_ms(&batch) - START_MS), (size, after_ms));
        world.run(batch.ack()).unwrap();
    }
}

#[test]
fn the_statistics_have_the_backlog_its_age_and_what_a_receiver_waits_for() {
    let mut world = World::new(0);
    let builder = ReceiverTracker::builder().max_backlog_bytes(100_000).max_batch_bytes(1 << 20);
    let (tracker, mut batches, supervisor) =
        world.start_remote(builder.max_rate(NonZeroU64::new(4000).unwrap()));
    assert_eq!((tracker.stats().backlog_age, tracker.stats().inputs[0].waits_for), (None, None));
    flood(&mut world, supervisor);
    world.pass(ms(505));
    assert_eq!(tracker.stats().inputs[0].waits_for, Some(WaitReason::Rate));
    world.pass(ms(9495));
    let stats = tracker.stats();
    assert_eq!(stats.inputs[0].waits_for, Some(WaitReason::Backlog));
    assert_eq!((stats.backlog_batches, stats.backlog_age), (3, Some(ms(9800))));
    let batch = world.next_batch(&mut batches);
    world.run(batch.ack()).unwrap();
    assert!(tracker.stats().backlog_age <= Some(ms(9000)));
}

#[test]
fn the_maximum_rate_holds_and_can_change_while_running() {
    let mut world = World::new(0);
    let builder = ReceiverTracker::builder().max_rate(NonZeroU64::new(300).unwrap());
    let (tracker, mut batches, supervisor) = world.start_remote(builder);
    flood(&mut world, supervisor);
    for rate in [300, 20_000, 7] {
        tracker.set_max_rate(0, NonZeroU64::new(rate)).unwrap();
        let counts = [(); 5].map(|()| {
            let batch = world.next_batch(&mut batches);
            let records = batch.records();
            world.run(batch.ack()).unwrap();
            records
        });
        let steady: u64 = counts[1..].iter().sum();
        assert!(steady.abs_diff(4 * rate) <= 1 + rate / 20, "{counts:?} at {rate}");
    }
    assert!(tracker.set_max_rate(1, None).unwrap_err().to_string().contains("no input stream 1"));
}

#[test]
fn the_estimator_settles_on_the_consumers_speed() {
    let mut world = World::new(0);
    let builder = ReceiverTracker::builder().max_backlog_bytes(200_000);
    let (tracker, mut batches, supervisor) =
        world.start_remote(builder.backpressure(PidRateEstimator::new(ms(1000))));
    flood(&mut world, supervisor);
    // It takes 1 ms for two records, and then no time at all.
    for _ in 0..40 {
        let batch = world.next_batch(&mut batches);
        world.pass(ms(batch.records() / 2));
        world.run(batch.ack()).unwrap();
    }
    let stats = tracker.stats();
    assert!((1800.0..2100.0).contains(&stats.inputs[0].rate_limit.unwrap()), "{stats:?}");
    assert!(stats.backlog_bytes < 50_000, "{stats:?}");
    for _ in 0..3 {
        let batch = world.next_batch(&mut batches);
        world.run(batch.ack()).unwrap();
    }
    assert!(tracker.stats().inputs[0].rate_limit.unwrap() > 100_000.0);
}

#[test]
fn a_flood_from_the_first_moment_stays_within_the_cap_while_the_first_batch_takes_ten_seconds() {
    let mut world = World::new(0);
    let builder = ReceiverTracker::builder().max_backlog_bytes(100_000).max_block_bytes(4005);
    let builder = builder.max_batch_bytes(u64::MAX);
    let (tracker, mut batches, supervisor) =
        world.start_remote(builder.backpressure(PidRateEstimator::new(ms(1000))));
    flood(&mut world, supervisor);
    let first = world.next_batch(&mut batches);
    world.pass(ms(10_000));
    let stored: usize = world.store.disk().contents.values().map(|(data, _)| data.len()).sum();
    assert!((80_000..105_000).contains(&stored), "{stored}");
    assert!(first.blocks().iter().all(|block| block.size() <= 4005));

    let mut records = world.run(texts(&first));
    world.run(first.ack()).unwrap();
    world.pass(ms(1));
    tracker.stop();
    records.extend(world.drain(&mut batches).0);
    assert!(records.len() > 15_000);
    assert!(records.iter().zip(0..).all(|(record, n)| record.parse() == Ok(n)));
}
