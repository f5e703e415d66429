//! What an engine reports, to its caller and to other processes.

use std::{fs, thread};

use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use blockyard::{Stats, SyncMode};
use futures_util::FutureExt;

use crate::support::{KIB, Sandbox, files_ending, ids_on, open, put_blocks, small, snapshot};

#[test]
fn work_is_counted_for_the_shard_and_the_directory_that_did_it() {
    let sandbox = Sandbox::new();
    // Each shard has a directory of its own.
    let config = small().dirs([sandbox.join("a"), sandbox.join("b")]).pack_below(0);
    let engine = open(config.persistent(SyncMode::Always));
    let ids = Vec::from_iter(ids_on(&engine, 1).take(4));
    for (id, level) in ids.iter().zip([MemoryOnly, MemoryAndDisk, DiskOnly]) {
        engine.put(id, "bytes", level).unwrap();
    }
    thread::scope(|scope| {
        for _ in 0..100 {
            scope.spawn(|| engine.get_many(&ids));
        }
    });
    engine.get_range(&ids[2], 0..100).unwrap_err();
    files_ending(sandbox.path(), "blk").iter().for_each(|path| fs::write(path, "BYTES").unwrap());
    engine.get(&ids[2]).unwrap_err();
    assert!(engine.remove(&ids[2]).unwrap());

    let Stats { shards, dirs, memory_hits, .. } = engine.stats().unwrap();
    let counts = |shard: usize| {
        let it = &shards[shard];
        let timed = [&it.get_latency, &it.put_latency, &it.remove_latency].map(|it| it.count());
        ([it.blocks, it.memory_hits, it.disk_hits, it.misses, it.errors], timed)
    };
    assert_eq!(counts(0), ([0; 5], [0; 3]));
    assert_eq!((counts(1), memory_hits), (([2, 200, 102, 100, 1], [102, 3, 1]), 200));
    let counts = |dir: usize| (dirs[dir].read_latency.count(), dirs[dir].usage.errors);
    assert_eq!([counts(0), counts(1)], [(0, 0), (100, 1)]);
    assert!(dirs[0].sync_latency.count() == 0 && dirs[1].sync_latency.count() >= 3);
    assert!(!dirs[1].read_latency.total().is_zero() && !shards[1].put_latency.total().is_zero());
}

#[test]
fn a_full_queue_shows_and_does_not_hold_up_the_question() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.persistent().shards(1));
    let (engine, handle) = (engine.as_async(), engine.as_async().clone());
    // On the shard's own thread, everything is sent before the shard takes any of it up.
    let burst = async move || {
        let mut puts = Vec::from_iter((0..1100).map(|_| handle.put("id", "x", DiskOnly).boxed()));
        puts.iter_mut().for_each(|put| assert!(put.now_or_never().is_none()));
        handle.stats().await.unwrap().shards.remove(0)
    };
    let shard = futures_lite::future::block_on(engine.spawn_on(0, burst)).unwrap().wait().unwrap();
    assert_eq!(shard.queue_depth, 1024);
    assert!((1..=76).contains(&shard.waiting), "{}", shard.waiting);
}

#[test]
fn a_running_store_answers_in_each_of_its_directories_and_is_not_touched() {
    let sandbox = Sandbox::new();
    let dirs = [sandbox.join("a"), sandbox.join("long-".repeat(40))];
    assert!(Stats::of_running(&dirs[0]).unwrap().is_none());
    let engine = open(small().dirs(&dirs).persistent(SyncMode::Always));
    put_blocks(&engine, 0..10, KIB, DiskOnly);
    let before = snapshot(sandbox.path());
    for dir in &dirs {
        let (theirs, ours) = (Stats::of_running(dir).unwrap().unwrap(), engine.stats().unwrap());
        assert_eq!((theirs.blocks(), format!("{theirs:?}")), (10, format!("{ours:?}")));
    }
    assert_eq!(snapshot(sandbox.path()), before);
    engine.stop().unwrap();
    assert!(Stats::of_running(&dirs[0]).unwrap().is_none());
}
