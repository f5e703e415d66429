//! The shards' threads: panics, code that runs on them, fairness and wake-ups.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{hint, thread};

use blockyard::ErrorKind::{Busy, InvalidInput, Panicked};
use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use blockyard::blocking::Engine;
use blockyard::{Bytes, ShardTask};
use futures_lite::future::{block_on, yield_now};

use crate::support::*;

fn spawn_on<T: Send + 'static, F: Future<Output = T> + 'static>(
    engine: &Engine,
    shard: usize,
    make: impl FnOnce() -> F + Send + 'static,
) -> ShardTask<T> {
    block_on(engine.as_async().spawn_on(shard, make)).unwrap()
}

/// A put's bytes are dropped by its shard, so these make that shard panic.
struct PanicsWhenDropped;

impl AsRef<[u8]> for PanicsWhenDropped {
    fn as_ref(&self) -> &[u8] {
        b"bytes"
    }
}

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("this panic is part of the test");
    }
}

#[test]
fn a_shards_panic_fails_its_callers_and_loses_nothing_stored() {
    for io in BACK_ENDS {
        let sandbox = Sandbox::new();
        let engine = open(sandbox.persistent().io(io));
        put_blocks(&engine, 0..100, 10 * KIB, MemoryAndDisk);
        let [doomed, survivor] = [0, 1].map(|shard| ids_on(&engine, shard).next().unwrap());
        let bystander = spawn_on(&engine, 0, std::future::pending::<()>);

        let thaw = freeze(&engine, 0);
        let culprit =
            engine.try_put(&doomed, Bytes::from_owner(PanicsWhenDropped), DiskOnly).unwrap();
        let queued: Vec<_> =
            (0..).map_while(|_| engine.try_put(&doomed, "queued", DiskOnly).ok()).collect();
        thread::scope(|scope| {
            let unadmitted = scope.spawn(|| engine.put(&doomed, "waits for room", DiskOnly));
            drop(thaw);
            assert_fails(unadmitted.join().unwrap(), Panicked, &["panicked"]);
        });
        for put in queued.into_iter().chain([culprit]) {
            assert_fails(put.wait(), Panicked, &["panicked"]);
        }
        assert_fails(engine.get(&doomed), Panicked, &["panicked"]);
        assert_fails(engine.flush(), Panicked, &["panicked"]);
        bystander.wait().unwrap_err();

        // This needs the memory that the dead shard held.
        engine.put(&survivor, payload(0, 8 * MIB - 64 * KIB), MemoryOnly).unwrap();
        assert_fails(engine.stop(), Panicked, &["panicked"]);
        assert_blocks(&open(sandbox.persistent()), 0..100, 10 * KIB);
    }
}

#[test]
fn a_tasks_panic_harms_only_itself() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().shards(1));
    let (wake, woken) = tokio::sync::oneshot::channel();
    let neighbour = spawn_on(&engine, 0, || woken);
    let when_made =
        spawn_on(&engine, 0, || -> std::future::Ready<()> { panic!("part of the test") });
    let when_run = spawn_on::<(), _>(&engine, 0, || async { panic!("part of the test") });
    assert_fails(when_made.wait(), Panicked, &["task"]);
    assert_fails(when_run.wait(), Panicked, &["task"]);
    wake.send(7).unwrap();
    assert_eq!(neighbour.wait().unwrap(), Ok(7));
    put_blocks(&engine, 0..10, KIB, DiskOnly);
    engine.stop().unwrap();
}

#[test]
fn a_task_runs_on_the_shard_that_it_names() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch());
    for shard in 0..2 {
        let handle = engine.as_async().clone();
        let task = spawn_on(&engine, shard, move || async move {
            tokio::time::sleep(Duration::from_millis(1)).await;
            for number in 0..10 {
                handle.put(block_id(number), payload(number, KIB), DiskOnly).await.unwrap();
            }
            test_name()
        });
        assert_eq!(task.wait().unwrap(), format!("blockyard-{shard}"));
    }
    assert_blocks(&engine, 0..10, KIB);
    assert_fails(
        block_on(engine.as_async().spawn_on(2, || async {})),
        InvalidInput,
        &["no shard 2"],
    );
}

#[test]
fn a_blocking_call_on_a_shard_is_an_error() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch());
    let (handle, config) = (engine.clone(), sandbox.scratch());
    let task = spawn_on(&engine, 0, move || async move {
        [
            handle.put("refused", "", DiskOnly),
            handle.put_many([("refused", "")], DiskOnly).remove(0),
            handle.get("any").map(drop),
            handle.get_many(["any"]).remove(0).map(drop),
            handle.writer("refused", DiskOnly).unwrap().commit(),
            handle.try_put("accepted", "", DiskOnly).unwrap().wait(),
            handle.flush(),
            handle.stop(),
            Engine::open(config).map(drop),
        ]
    });
    for outcome in task.wait().unwrap() {
        assert_fails(outcome, InvalidInput, &["blocking call", "shard"]);
    }
    assert_eq!(engine.list("").unwrap(), ["accepted"]);
}

#[test]
fn the_last_handle_may_be_dropped_on_a_shard_or_in_its_pool() {
    for (io, in_pool) in BACK_ENDS.into_iter().flat_map(|io| [(io, false), (io, true)]) {
        let sandbox = Sandbox::new();
        let engine = open(sandbox.scratch().io(io));
        put_blocks(&engine, 0..10, KIB, DiskOnly);
        let (hand_over, handed_over) = tokio::sync::oneshot::channel::<Engine>();
        spawn_on(&engine, 0, move || async move {
            let last = handed_over.await.unwrap();
            if in_pool { drop(tokio::task::spawn_blocking(|| drop(last))) } else { drop(last) }
        });
        hand_over.send(engine).unwrap();
        wait_until(|| tree(sandbox.path()).is_empty());
    }
}

/// Packed and own-file writes, syncs, and reads from the device.
fn assert_disk_io_completes(engine: &Engine) {
    put_blocks(engine, 0..50, 10 * KIB, DiskOnly);
    put_blocks(engine, 50..51, 5 * MIB, DiskOnly);
    assert_blocks(engine, 0..50, 10 * KIB);
    assert_blocks(engine, 50..51, 5 * MIB);
}

#[test]
fn disk_io_completes_beside_a_task_that_yields_for_ever() {
    for io in BACK_ENDS {
        let sandbox = Sandbox::new();
        let engine = open(sandbox.persistent().shards(1).io(io));
        spawn_on::<(), _>(&engine, 0, || async {
            loop {
                yield_now().await;
            }
        });
        assert_disk_io_completes(&engine);
        engine.stop().unwrap();
    }
}

#[test]
fn disk_io_and_timers_go_on_while_a_shard_is_flooded() {
    for io in BACK_ENDS {
        let sandbox = Sandbox::new();
        let engine = open(sandbox.persistent().shards(1).io(io));
        let handle = engine.as_async().clone();
        spawn_on(&engine, 0, move || async move { while handle.get("absent").await.is_ok() {} });
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    while !done.load(Ordering::Relaxed) {
                        engine.put_many(vec![("flood", ""); 4096], MemoryOnly);
                        engine.get_many(["absent"; 64]);
                    }
                });
            }
            let work = scope.spawn(|| {
                wait_until(|| total(&engine, |shard| shard.misses) > 10_000);
                assert_disk_io_completes(&engine);
                spawn_on(&engine, 0, || tokio::time::sleep(Duration::from_millis(1)))
                    .wait()
                    .unwrap();
            });
            let outcome = work.join();
            done.store(true, Ordering::Relaxed);
            outcome.unwrap();
        });
        engine.stop().unwrap();
    }
}

#[test]
fn a_polling_shard_serves_disk_io_and_timers_and_stops() {
    for io in BACK_ENDS {
        for window in [Duration::from_micros(20), Duration::from_secs(1)] {
            let sandbox = Sandbox::new();
            let engine = open(sandbox.persistent().shards(1).io(io).busy_poll(window));
            assert_disk_io_completes(&engine);
            spawn_on(&engine, 0, || tokio::time::sleep(Duration::from_millis(1))).wait().unwrap();
            engine.stop().unwrap();
        }
    }
}

#[test]
fn a_full_queue_refuses_try_put_and_drops_nothing() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().shards(1));
    let thaw = freeze(&engine, 0);
    let put = |number| engine.try_put(block_id(number), payload(number, 64 * KIB), DiskOnly);
    let accepted = (0..1000).take_while(|&number| put(number).is_ok()).count();
    assert_fails(put(accepted), Busy, &[&block_id(accepted), "queue is full"]);
    drop(thaw);
    assert_eq!(engine.list("").unwrap().len(), accepted);
    assert_blocks(&engine, 0..accepted, 64 * KIB);
}

#[test]
fn hits_are_answered_while_their_shard_is_stuck() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().shards(1));
    put_blocks(&engine, 0..10, KIB, MemoryAndDisk);
    let _thaw = freeze(&engine, 0);
    assert_blocks(&engine, 0..10, KIB);
}

/// One caller per shard, so that no other request can rescue a lost wake-up.
#[test]
#[ignore = "slow"]
fn no_wake_up_is_lost_in_100_000_requests_with_idle_gaps() {
    for io in BACK_ENDS {
        let sandbox = Sandbox::new();
        let engine = &open(sandbox.scratch().io(io));
        thread::scope(|scope| {
            for shard in 0..2 {
                scope.spawn(move || {
                    let id = ids_on(engine, shard).next().unwrap();
                    let mut rng = fastrand::Rng::with_seed(shard as u64);
                    for _ in 0..25_000 {
                        assert!(!engine.remove(&id).unwrap());
                        idle(&mut rng);
                    }
                });
            }
        });
        assert_eq!(total(engine, |shard| shard.remove_latency.count()), 50_000);
    }
}

/// Most gaps end while the shard is going to sleep, and a few long after.
fn idle(rng: &mut fastrand::Rng) {
    if rng.u8(..100) == 0 {
        return thread::sleep(Duration::from_micros(rng.u64(..1000)));
    }
    let end = Instant::now() + Duration::from_nanos(rng.u64(..60_000) >> rng.u8(..6));
    while Instant::now() < end {
        hint::spin_loop();
    }
}

/// Uses every kind of future, so that requiring this one to be `Send` covers them all.
async fn use_everything(config: blockyard::Config) -> blockyard::Result<()> {
    let engine = blockyard::Engine::open(config).await?;
    let data = payload(0, 5 * MIB);
    engine.put("a", "1", DiskOnly).await?;
    assert!(!engine.put_if_absent("a", "2", DiskOnly).await?);
    engine.try_put("b", "3", DiskOnly)?.await?;
    engine.put_many([("c", "4")], MemoryAndDisk).await.remove(0)?;
    let mut writer = engine.writer("d", DiskOnly)?;
    writer.write_all(&data).await?;
    writer.commit().await?;
    let mut reader = engine.reader("d").await?.unwrap();
    let head = reader.next_chunk().await?.unwrap();
    assert!(data.starts_with(&head) && reader.next_chunk().await?.is_some());
    assert_eq!(engine.get("a").await?.unwrap().into_bytes(), "1");
    assert_eq!(engine.get_range("b", ..1).await?.unwrap().into_bytes(), "3");
    assert_eq!(engine.get_many(["c"]).await.remove(0)?.unwrap().into_bytes(), "4");
    assert_eq!(engine.metadata("c").await?.unwrap(), "");
    assert!(engine.remove("c").await? && !engine.contains("c").await?);
    assert_eq!(engine.spawn_on(0, || async { 7 }).await?.await?, 7);
    engine.flush().await?;
    engine.compact().await?;
    assert_eq!(engine.verify(|_| ()).await?.blocks, engine.stats().await?.blocks());
    assert_eq!(engine.list("").await?, ["a", "b", "d"]);
    engine.stop().await
}

#[test]
fn futures_are_send_and_run_on_any_executor() {
    let sandbox = Sandbox::new();
    block_on(use_everything(sandbox.scratch())).unwrap();
    let runtime = tokio::runtime::Builder::new_multi_thread().build().unwrap();
    runtime.block_on(runtime.spawn(use_everything(sandbox.scratch()))).unwrap().unwrap();
}

#[tokio::test]
async fn blocking_calls_work_inside_another_runtime() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch());
    // More calls than tokio lets a task make without yielding.
    for number in 0..500 {
        engine.put(block_id(number), payload(number, 10), DiskOnly).unwrap();
    }
    assert_blocks(&engine, 0..500, 10);
}
