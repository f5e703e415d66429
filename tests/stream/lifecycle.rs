//! Starting and ending streams on a real engine, and what stays in its store.

use std::fs::{self, File};
use std::io::{Cursor, Write};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use blockyard::blocking::wait;
use blockyard::stream::{Builder, PidRateEstimator, ReaderReceiver, ReceiverTracker, WaitReason};
use blockyard::{ErrorKind, StorageLevel, SyncMode};
use futures_util::TryStreamExt;

use crate::harness::{Running, listener, quick, send, texts};
use crate::support::{
    MIB, Sandbox, assert_fails, assert_holds, files_ending, open, total, wait_until,
};

fn reading(text: impl Into<String>) -> Builder {
    quick().receiver(ReaderReceiver::new(Cursor::new(text.into())))
}

/// Drops the consumer without acknowledging anything.
fn abandon(Running { tracker, batches }: Running) {
    drop(batches);
    wait(tracker.finished()).unwrap();
}

#[test]
fn an_unacknowledged_batch_comes_back_after_a_reopen_with_other_shards() {
    for sync in [SyncMode::Always, SyncMode::OnFlush] {
        let sandbox = Sandbox::new();
        let engine = open(sandbox.scratch().persistent(sync));
        engine.put("input-0-7", "a user's own", StorageLevel::DiskOnly).unwrap();
        let mut running = Running::start(&engine, reading("a\n"));
        let batch = running.batches.next().unwrap().unwrap();
        let (time, blocks) = (batch.time(), batch.blocks().to_vec());
        drop(batch);
        abandon(running);
        engine.stop().unwrap();

        let engine = open(sandbox.scratch().persistent(sync).shards(3));
        let mut running = Running::start(&engine, reading("b\n"));
        let batch = running.batches.next().unwrap().unwrap();
        assert_eq!(
            (batch.time(), batch.blocks(), texts(&batch)),
            (time, &blocks[..], vec!["a".into()])
        );
        batch.blocking_ack().unwrap();
        assert_eq!(running.rest(), ["b"]);
        assert_eq!(engine.list("").unwrap(), ["input-0-7"]);
        assert_holds(&engine, "input-0-7", b"a user's own");
    }
}

#[test]
fn a_damaged_block_is_an_error_that_costs_only_its_own_records() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.persistent());
    let running =
        Running::start(&engine, reading("before\nvictim-line\nafter\n").max_block_bytes(1));
    wait_until(|| running.input().records == 3);
    abandon(running);
    engine.stop().unwrap();
    for path in files_ending(sandbox.path(), "seg") {
        if let Some(at) = memchr::memmem::find(&fs::read(&path).unwrap(), b"victim-line") {
            File::options().write(true).open(path).unwrap().write_all_at(b"V", at as u64).unwrap();
        }
    }

    let mut reads = Vec::new();
    for batch in Running::start(&open(sandbox.persistent()), quick()).batches.map(Result::unwrap) {
        let read = |block| batch.blocking_read(block).map(|records| records.as_bytes().to_vec());
        reads.extend(batch.blocks().iter().map(|block| read(block).map_err(|error| error.kind())));
        batch.blocking_ack().unwrap();
    }
    assert_eq!(reads, [Ok(b"before\n".into()), Err(ErrorKind::Corrupt), Ok(b"after\n".into())]);
}

#[test]
fn a_backlog_beyond_the_budget_goes_to_disk_and_is_all_delivered() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().memory(2 << 20).max_get_size(4096));
    let lines: Vec<_> = (0..200_000).map(|n| format!("{n:099}")).collect();
    let mut running = Running::start(&engine, reading(lines.join("\n")));
    wait_until(|| running.input().records == 200_000);
    assert!(total(&engine, |shard| shard.disk_bytes) > 16 * MIB as u64);
    assert!(running.rest() == lines);
}

#[test]
fn by_default_the_backlog_takes_most_of_the_quota_and_the_engine_says_so() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.persistent().memory(2 << 20).disk_quota(48 << 20));
    let lines: Vec<_> = (0..400_000).map(|n| format!("{n:099}")).collect();
    let mut running = Running::start(&engine, reading(lines.join("\n")));
    wait_until(|| running.input().waits_for == Some(WaitReason::Backlog));
    let streams = engine.stats().unwrap().streams.unwrap();
    assert!(streams.max_backlog_bytes == 36 << 20 && streams.backlog_bytes >= 36 << 20);
    assert!(running.rest() == lines);
    assert!(engine.stats().unwrap().streams.is_none());
}

#[test]
fn a_full_store_holds_the_sender_until_acknowledgements_free_it() {
    let lines: Vec<_> = (0..400_000).map(|n| format!("{n:099}")).collect();
    for sync in [Some(SyncMode::Always), None] {
        let sandbox = Sandbox::new();
        let config = sandbox.scratch().disk_quota(16 << 20);
        let engine = open(sync.into_iter().fold(config, blockyard::Config::persistent));
        let builder = reading(lines.join("\n")).max_backlog_bytes(u64::MAX);
        let mut running = Running::start(&engine, builder);
        wait_until(|| running.tracker.stats().store_errors > 0);
        assert_eq!(running.tracker.stats().last_store_error.unwrap().kind(), ErrorKind::DiskFull);
        wait_until(|| running.input().waits_for == Some(WaitReason::DiskSpace));
        assert!(running.rest() == lines);
    }
}

#[test]
#[ignore = "slow"]
fn a_small_quota_does_not_stall_a_fast_sender() {
    let lines = format!("{:099}\n", 0).repeat(400_000);
    for (shards, quota, sync) in
        [(2, 8, SyncMode::Always), (3, 8, SyncMode::OnFlush), (1, 2, SyncMode::Always)]
    {
        let sandbox = Sandbox::new();
        let config = sandbox.scratch().persistent(sync).shards(shards).disk_quota(quota << 20);
        let (address, listener) = listener();
        let builder = quick().max_backlog_bytes(u64::MAX).receiver(listener);
        let mut running = Running::start(&open(config), builder);
        thread::scope(|scope| {
            scope.spawn(|| send(address, &lines));
            assert_eq!(running.take(400_000).len(), 400_000);
        });
    }
}

#[test]
fn the_store_reopens_once_the_streams_have_finished_and_every_handle_is_dropped() {
    let sandbox = Sandbox::new();
    for round in 0..60 {
        let (address, listener) = listener();
        let mut running = Running::start(&open(sandbox.persistent()), quick().receiver(listener));
        send(address, "line\n");
        if round % 2 == 0 {
            assert!(running.stop().contains(&"line".to_owned()));
        } else {
            abandon(running);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_are_a_stream_that_can_move_between_threads() {
    let sandbox = Sandbox::new();
    let engine = blockyard::Engine::open(sandbox.scratch()).await.unwrap();
    let consumer = tokio::spawn(async move {
        let (_, batches) = reading("ab\ncde\n").start(&engine).await?;
        let add = async |sum, batch: blockyard::stream::Batch| {
            let mut records = 0;
            for block in batch.blocks() {
                records += batch.read(block).await?.iter().count();
            }
            batch.ack().await.map(|()| sum + records)
        };
        batches.try_fold(0, add).await
    });
    assert_eq!(consumer.await.unwrap().unwrap(), 2);
}

#[test]
fn an_engine_runs_one_tracker_and_its_stop_ends_the_batches_with_an_error() {
    let sandbox = Sandbox::new();
    let (engine, (address, listener)) = (open(sandbox.scratch()), listener());
    let mut running = Running::start(&engine, quick().receiver(listener));
    assert_fails(quick().blocking_start(engine.as_async()), ErrorKind::InUse, &["already running"]);

    let mut socket = send(address, "held\n");
    let held = running.batches.next().unwrap().unwrap();
    socket.write_all(b"under way\n").unwrap();
    engine.stop().unwrap();
    assert_fails(held.blocking_ack(), ErrorKind::Stopped, &[]);
    assert_fails(running.batches.next().unwrap(), ErrorKind::Stopped, &[]);
    assert!(running.batches.next().is_none());
}

#[test]
fn a_bad_setting_is_named() {
    let sandbox = Sandbox::new();
    let (engine, builder) = (open(sandbox.scratch()), ReceiverTracker::builder);
    let estimator = || PidRateEstimator::new(Duration::from_secs(1));
    for (builder, phrase) in [
        (builder().batch_interval(Duration::ZERO), "batch_interval is 0ns"),
        (builder().block_interval(Duration::MAX), "block_interval"),
        (builder().restart_delay(Duration::ZERO), "restart_delay"),
        (builder().max_block_bytes(0), "max_block_bytes"),
        (builder().max_record_bytes(usize::MAX), "max_record_bytes"),
        (builder().max_batch_bytes(0), "max_batch_bytes"),
        (builder().max_backlog_bytes(0), "max_backlog_bytes"),
        (builder().backpressure(estimator().gains(f64::NAN, 0.0, 0.0)), "gains"),
        (builder().backpressure(estimator().min_rate(0.0)), "minimum rate"),
    ] {
        assert_fails(
            builder.blocking_start(engine.as_async()),
            ErrorKind::InvalidConfig,
            &[phrase],
        );
    }
}

#[test]
fn a_store_that_compresses_keeps_its_backlog_compressed() {
    let (sandbox, lines) = (Sandbox::new(), 20_000);
    let engine = open(sandbox.persistent().compression(blockyard::Compression::Lz4));
    let mut running = Running::start(&engine, reading("a line of text\n".repeat(lines)));
    drop(running.batches.next());
    wait_until(|| running.input().records == lines as u64);
    abandon(running);
    let [size, live] =
        [total(&engine, |it| it.disk_bytes), total(&engine, |it| it.dirs[0].live_bytes)];
    assert!(size == 15 * lines as u64 && live < size / 4, "{live} bytes for {size}");
    engine.stop().unwrap();

    let engine = open(sandbox.persistent());
    assert_eq!(Running::start(&engine, quick()).take(lines), ["a line of text"].repeat(lines));
}
