//! What callers do on their own threads, and what happens when those threads and runtimes misbehave.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use blockyard::blocking::Engine;
use blockyard::{Config, ErrorKind, SyncMode};
use futures_lite::future::{block_on, poll_once};
use futures_util::future::join_all;
use tokio::runtime::{Builder, Runtime};

use crate::races::{Access, is_linearizable};
use crate::support::*;

const SIZES: [usize; 4] = [100, 4 * KIB, 200 * KIB, 600 * KIB];

/// One shard with a block of each size in files that it has open. The last is a blob file.
fn filled(config: Config) -> Engine {
    let engine = open(config.shards(1).pack_below(512 << 10));
    for (number, size) in SIZES.into_iter().enumerate() {
        put_blocks(&engine, number..number + 1, size, DiskOnly);
        engine.flush().unwrap();
        assert_blocks(&engine, [number], size);
    }
    engine
}

async fn read_all(engine: blockyard::Engine) {
    for (number, size) in SIZES.into_iter().enumerate() {
        let (id, expected) = (block_id(number), payload(number, size));
        for block in join_all((0..8).map(|_| engine.get(&id))).await {
            assert!(block.unwrap().unwrap() == expected[..]);
        }
        assert!(engine.get_range(&id, 10..60).await.unwrap().unwrap() == expected[10..60]);
        assert_eq!(engine.size(&id).await.unwrap(), Some(size as u64));
    }
    assert!(engine.get("absent").await.unwrap().is_none());
    assert!(engine.status("absent").await.unwrap().is_none());
}

/// Neither has an I/O driver or a timer.
fn bare_runtimes() -> [Runtime; 2] {
    [Builder::new_current_thread().build(), Builder::new_multi_thread().worker_threads(2).build()]
        .map(Result::unwrap)
}

#[test]
fn reads_need_no_shard_on_any_executor() {
    for io in BACK_ENDS {
        let sandbox = Sandbox::new();
        let engine = filled(sandbox.scratch().io(io));
        let (thaw, read) = (freeze(&engine, 0), || read_all(engine.as_async().clone()));
        (0..4).for_each(|number| {
            assert_holds(&engine, &block_id(number), &payload(number, SIZES[number]))
        });
        block_on(read());
        for runtime in bare_runtimes() {
            runtime.block_on(read());
            runtime.block_on(runtime.spawn(read())).unwrap();
        }
        drop(thaw);
        assert_eq!(total(&engine, |shard| shard.disk_hits), 4 + 4 + 5 * 4 * 9);
        assert_eq!(total(&engine, |shard| shard.misses), 5);
    }
}

#[test]
fn a_caller_that_blocks_its_runtime_still_gets_its_block() {
    let sandbox = Sandbox::new();
    let engine = filled(sandbox.scratch());
    for runtime in bare_runtimes() {
        let read = read_all(engine.as_async().clone());
        runtime
            .block_on(runtime.spawn(async { block_on(tokio::task::coop::unconstrained(read)) }))
            .unwrap();
    }
}

#[test]
fn a_caller_that_stops_polling_holds_up_neither_compaction_nor_stop() {
    for io in BACK_ENDS {
        let sandbox = Sandbox::new();
        let engine = filled(sandbox.scratch().io(io).segment_size(MIB as u64));
        let mut stalled = pin!(engine.as_async().get(block_id(1)));
        let early = block_on(poll_once(&mut stalled));
        let first = files_ending(sandbox.path(), "seg");
        put_blocks(&engine, 10..110, 100 * KIB, DiskOnly);
        remove_all(&engine);
        engine.compact().unwrap();
        assert!(first.iter().all(|path| !path.exists()));
        let open_files = || {
            let links = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
            links.filter_map(|it| Some(it.path().read_link().ok()?.display().to_string()))
        };
        wait_until(|| !open_files().any(|it| it.starts_with(first[0].to_str().unwrap())));

        engine.stop().unwrap();
        assert!(
            early.unwrap_or_else(|| block_on(stalled)).unwrap().unwrap()
                == payload(1, SIZES[1])[..]
        );
        assert_fails(engine.get("absent"), ErrorKind::Stopped, &[]);
        assert_fails(engine.contains("absent"), ErrorKind::Stopped, &[]);
    }
}

#[test]
fn small_puts_return_before_their_shard_has_seen_them_and_survive_a_stop() {
    let sandbox = Sandbox::new();
    let config = sandbox.scratch().persistent(SyncMode::OnFlush).shards(1);
    let engine = open(config.clone());
    put_blocks(&engine, 0..1, KIB, DiskOnly);
    let thaw = freeze(&engine, 0);
    put_blocks(&engine, 1..20, KIB, DiskOnly);
    put_blocks(&engine, 20..40, KIB, MemoryOnly);
    assert!(engine.put_if_absent("new", "first", MemoryAndDisk).unwrap());
    assert_blocks(&engine, 1..40, KIB);
    // This one's tombstone must be written first, and its caller must wait.
    let mut replacement = pin!(engine.as_async().put(block_id(0), "in memory", MemoryOnly));
    assert!(block_on(poll_once(&mut replacement)).is_none());
    drop(thaw);
    engine.stop().unwrap();
    let engine = open(config);
    assert_blocks(&engine, 1..20, KIB);
    assert_holds(&engine, "new", b"first");
    assert_eq!(engine.list("").unwrap().len(), 20);
}

#[test]
fn a_put_waits_wherever_the_store_promises_more() {
    let sandbox = Sandbox::new();
    let (always, cache) = (
        small().dir(sandbox.join("a")).persistent(SyncMode::Always),
        small().dir(sandbox.join("b")).cache(64 << 20),
    );
    for (config, id) in [(always, "new"), (cache, "old")] {
        let engine = open(config.shards(1));
        engine.put("old", "bytes", DiskOnly).unwrap();
        let _thaw = freeze(&engine, 0);
        assert!(block_on(poll_once(engine.as_async().put(id, "later", DiskOnly))).is_none());
    }
}

#[test]
fn a_put_that_nobody_waits_for_holds_up_only_its_own_id() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().shards(1));
    put_blocks(&engine, 0..500, 100, MemoryOnly);
    let _thaw = freeze(&engine, 0);
    drop(engine.try_put("pending", "bytes", DiskOnly).unwrap());
    assert_blocks(&engine, 0..500, 100);
    assert!(block_on(poll_once(engine.as_async().get("pending"))).is_none());
}

#[test]
fn a_cold_get_does_not_wait_for_its_promotion_and_its_next_call_sees_it() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().shards(1).memory(250 << 10));
    put_blocks(&engine, 0..3, 100 * KIB, MemoryAndDisk);
    engine.flush().unwrap();
    assert!(engine.get_range(block_id(0), ..1).unwrap().is_some());
    let thaw = freeze(&engine, 0);
    assert_holds(&engine, &block_id(0), &payload(0, 100 * KIB));
    let mut status = pin!(engine.as_async().status(block_id(1)));
    assert!(block_on(poll_once(&mut status)).is_none());
    drop(thaw);
    assert!(!block_on(status).unwrap().unwrap().in_memory);
    assert!(engine.status(block_id(0)).unwrap().unwrap().in_memory);
}

#[test]
fn a_promotion_holds_up_no_other_task_of_its_thread() {
    let sandbox = Sandbox::new();
    let config = sandbox.scratch().shards(1).persistent(SyncMode::OnFlush);
    put_blocks(&open(config.clone()), 0..2, KIB, MemoryAndDisk);
    let engine = open(config);
    assert_blocks(&engine, [0], KIB);
    let (_thaw, [runtime, _]) = (freeze(&engine, 0), bare_runtimes());
    for number in [1, 0] {
        let engine = engine.as_async().clone();
        let get = runtime.spawn(async move { engine.get(block_id(number)).await });
        assert!(runtime.block_on(get).unwrap().unwrap().unwrap() == payload(number, KIB)[..]);
    }
}

#[test]
fn a_large_put_can_evict_the_small_ones_that_were_accepted_behind_it() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().shards(1).memory(MIB as u64));
    let thaw = freeze(&engine, 0);
    let large = engine.as_async().try_put("large", payload(0, 900 * KIB), MemoryOnly).unwrap();
    // They fill the tick that takes the large put in.
    let filler = || engine.as_async().try_put("filler", "", DiskOnly).unwrap();
    let _fillers = Vec::from_iter((0..600).map(|_| filler()));
    put_blocks(&engine, 0..16, 16 * KIB, MemoryOnly);
    drop(thaw);
    block_on(large).unwrap();
}

#[test]
fn durable_puts_of_one_id_share_their_syncs_and_the_last_stays() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.persistent());
    let puts = (0..2000).map(|number| ("one", payload(number, 100)));
    engine.put_many(puts, MemoryAndDisk).into_iter().for_each(Result::unwrap);
    assert!(engine.stats().unwrap().dirs[0].usage.syncs < 500);
    assert_holds(&engine, "one", &payload(1999, 100));
    drop(engine);
    assert_holds(&open(sandbox.persistent()), "one", &payload(1999, 100));
}

#[test]
fn at_the_bound_of_its_index_a_store_refuses_new_ids_and_a_cache_evicts() {
    let sandbox = Sandbox::new();
    let config = |name| small().shards(1).dir(sandbox.join(name)).index_memory(256 << 10);
    let digest = |number: usize| format!("{number:064x}");
    let engine = open(config("store").persistent(SyncMode::OnFlush));
    let put = |number| engine.put(digest(number), "bytes", DiskOnly);
    let stored = (0..10_000).take_while(|&number| put(number).is_ok()).count();
    assert!((80..100).contains(&((256 << 10) / stored)), "{stored} ids");
    assert_fails(put(stored), ErrorKind::DiskFull, &["index_memory"]);
    put(0).unwrap();
    (0..stored / 4).for_each(|number| assert!(engine.remove(digest(number)).unwrap()));
    put(stored).unwrap();
    drop(engine);
    let engine = open(config("store").persistent(SyncMode::OnFlush).index_memory(64 << 10));
    assert_eq!(engine.list("").unwrap().len(), stored - stored / 4 + 1);

    let cache = open(config("cache").cache(1 << 30));
    (0..10_000).for_each(|number| cache.put(digest(number), "bytes", DiskOnly).unwrap());
    assert!((1..stored + stored / 8).contains(&cache.list("").unwrap().len()));
    assert_holds(&cache, &digest(9999), b"bytes");
}

#[test]
fn a_listing_finds_every_block_while_they_move_between_memory_and_disk() {
    let sandbox = Sandbox::new();
    let (engine, is_done) =
        (open(sandbox.scratch().shards(1).memory(2 << 20)), AtomicBool::new(false));
    put_blocks(&engine, 0..8000, 10, MemoryAndDisk);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut rng = fastrand::Rng::with_seed(1);
            while !is_done.load(SeqCst) {
                let level = rng.choice([MemoryAndDisk, DiskOnly]).unwrap();
                engine.put(block_id(rng.usize(..8000)), "moved", level).unwrap();
            }
        });
        let counts = [(); 20].map(|()| engine.list("").map(|ids| ids.len()).ok());
        is_done.store(true, SeqCst);
        assert_eq!(counts, [Some(8000); 20]);
    });
}

const RACED_IDS: usize = 4;

/// Callers that share a clock, and note what they see until the engine stops.
struct Race {
    engine: blockyard::Engine,
    clock: AtomicUsize,
    /// In a cache, a get may find nothing.
    evicts: bool,
    histories: parking_lot::Mutex<[Vec<Access>; RACED_IDS]>,
}

impl Race {
    async fn call(&self, seed: usize) {
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        loop {
            match self.access(&mut rng).await {
                Err(error) => return assert_eq!(error.kind(), ErrorKind::Stopped, "{error}"),
                Ok(()) => futures_lite::future::yield_now().await,
            }
        }
    }

    async fn access(&self, rng: &mut fastrand::Rng) -> blockyard::Result<()> {
        let (engine, raced, start) =
            (&self.engine, rng.usize(..RACED_IDS), self.clock.fetch_add(1, SeqCst));
        let (id, level) =
            (block_id(raced), rng.choice([MemoryAndDisk, DiskOnly, DiskOnly]).unwrap());
        match rng.u8(..32) {
            0 => engine.flush().await?,
            1..4 => engine.put(block_id(rng.usize(10..200)), payload(0, 30 * KIB), level).await?,
            4..8 => drop(poll_once(engine.get(&id)).await),
            8..10 => assert!(engine.contains(&id).await? || self.evicts),
            10..13 => {
                // It stays unfinished in the history if its runtime shuts down meanwhile.
                let put = Access { value: start, is_put: true, start, end: usize::MAX };
                let place = {
                    let history = &mut self.histories.lock()[raced];
                    history.push(put);
                    history.len() - 1
                };
                engine.put(&id, numbered(start), level).await?;
                self.histories.lock()[raced][place].end = self.clock.fetch_add(1, SeqCst);
            }
            _ => {
                let (block, end) = (engine.get(&id).await?, self.clock.fetch_add(1, SeqCst));
                assert!(block.is_some() || self.evicts, "{id} is absent");
                let get = block.map(|block| Access {
                    value: number_of(&block),
                    is_put: false,
                    start,
                    end,
                });
                self.histories.lock()[raced].extend(get);
            }
        }
        Ok(())
    }
}

#[test]
fn histories_are_linearizable_through_compaction_eviction_shutdowns_and_a_stop() {
    let sandbox = Sandbox::new();
    let config = |name| {
        small()
            .dir(sandbox.join(name))
            .memory(MIB as u64)
            .segment_size(512 << 10)
            .pack_below(96 << 10)
    };
    let stores = [
        (config("a"), false),
        (config("b").persistent(SyncMode::OnFlush), false),
        (config("c").cache(4 << 20), true),
    ];
    for ((config, evicts), io) in stores.into_iter().zip(BACK_ENDS.into_iter().cycle()) {
        let engine = open(config.io(io));
        (0..RACED_IDS)
            .for_each(|raced| engine.put(block_id(raced), numbered(0), DiskOnly).unwrap());
        let histories = [(); RACED_IDS]
            .map(|()| vec![Access { value: 0, is_put: true, start: 0, end: 1 }])
            .into();
        let race = std::sync::Arc::new(Race {
            engine: engine.as_async().clone(),
            clock: 2.into(),
            evicts,
            histories,
        });
        let (last, reaches) = (setting("BLOCKYARD_RACE_CALLS", 8000), |ticks| {
            wait_until(|| race.clock.load(SeqCst) > ticks)
        });
        thread::scope(|scope| {
            for seed in 0..3 {
                let race = &race;
                scope.spawn(move || block_on(race.call(seed)));
            }
            for round in 1..=8 {
                let runtime =
                    Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap();
                let call = |seed, race: std::sync::Arc<Race>| async move {
                    race.call(100 * round + seed).await
                };
                let tasks =
                    Vec::from_iter((0..12).map(|seed| runtime.spawn(call(seed, race.clone()))));
                reaches(round * last / 8);
                if round == 8 {
                    let stats = engine.stats().unwrap();
                    engine.stop().unwrap();
                    assert!(stats.shards.iter().any(|it| it.compactions > 0 && it.disk_hits > 0));
                }
                drop(runtime);
                assert!(
                    block_on(join_all(tasks))
                        .iter()
                        .all(|end| !end.as_ref().is_err_and(|it| it.is_panic()))
                );
            }
        });
        assert!(race.histories.lock().iter().all(|history| is_linearizable(history)));
    }
}
