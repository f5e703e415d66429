//! Times to live, on a clock that moves only when it is told to.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use super::cases::{crashes_throughout, get, holds, live, open, persistent, scratch};
use super::process::Process;
use crate::StorageLevel::{self, DiskOnly, MemoryAndDisk, MemoryOnly};
use crate::expiry::system_time;
use crate::io::sim::{Crash, Machine};
use crate::{Config, Engine, PutOptions, SyncMode};

const HOUR: Duration = Duration::from_secs(3600);
const MILLISECOND: Duration = Duration::from_millis(1);

fn for_an_hour(level: StorageLevel) -> PutOptions {
    PutOptions::new(level).ttl(HOUR)
}

/// Every kind of store, with blocks packed and in files of their own.
fn configs() -> impl Iterator<Item = Config> {
    [scratch(), persistent()].into_iter().flat_map(|it| [it.clone().pack_below(0), it])
}

fn rest(process: &mut Process, duration: Duration) {
    let _ = process.rest(duration, &mut |_| ControlFlow::Continue(()));
}

/// Checks that every way to look agrees on whether `id` is there.
async fn assert_presence(engine: &Engine, id: &str, expected: bool) {
    let seen = [
        engine.status(id).await.unwrap().is_some(),
        engine.contains(id).await.unwrap(),
        engine.list("").await.unwrap().iter().any(|it| it.as_str() == id),
        engine.get(id).await.unwrap().is_some(),
        engine.get_many([id]).await.remove(0).unwrap().is_some(),
        engine.metadata(id).await.unwrap().is_some(),
        engine.reader(id).await.unwrap().is_some(),
    ];
    assert_eq!(seen, [expected; 7], "{id}");
}

#[test]
fn a_block_is_there_to_its_last_millisecond_and_then_absent() {
    for config in configs() {
        for level in [MemoryOnly, MemoryAndDisk, DiskOnly] {
            let machine = Machine::new(1);
            let mut process = open(&machine, config.clone());
            let ids = ["read", "removed", "lost-race", "computed"];
            let expiry = system_time(process.clock.calendar().now()) + HOUR;
            process.finish_in_no_time(async |engine| {
                engine.put_many(ids.map(|id| (id, "old")), for_an_hour(level)).await;
                machine.skip(HOUR - MILLISECOND);
                assert_presence(engine, "read", true).await;
                let status = engine.status("read").await.unwrap().unwrap();
                assert_eq!(
                    (status.expires_at, status.in_memory),
                    (Some(expiry), level != DiskOnly)
                );
                assert!(!engine.put_if_absent("lost-race", "new", level).await.unwrap());

                machine.skip(MILLISECOND);
                assert_presence(engine, "read", false).await;

                assert!(!engine.remove("removed").await.unwrap());
                assert!(engine.put_if_absent("lost-race", "new", level).await.unwrap());
                let load = || async { Ok::<_, std::io::Error>("new") };
                assert!(
                    engine.get_or_compute("computed", level, load).await.unwrap() == b"new"[..]
                );
            });
            rest(&mut process, HOUR);
            process.finish(async |engine| {
                assert_eq!(get(engine, "lost-race").await, holds("new"));
                assert_eq!(get(engine, "computed").await, holds("new"));
                let stats = engine.stats().await.unwrap();
                assert!(stats.blocks() == 2 && stats.shards[0].expirations > 0);
            });
        }
    }
}

#[test]
fn the_expiry_follows_a_block_through_spills_promotions_compaction_and_restarts() {
    for (config, restarts) in [(scratch(), false), (persistent(), true)] {
        let mut machine = Machine::new(1);
        let mut process = open(&machine, config.clone());
        process.finish_in_no_time(async |engine| {
            engine.put("put", "bytes", for_an_hour(MemoryAndDisk)).await.unwrap();
            let mut writer = engine.writer("written", for_an_hour(MemoryAndDisk)).unwrap();
            writer.write_all(&vec![1; 5 << 20]).await.unwrap();
            writer.commit().await.unwrap();
            engine.put("evictor", vec![1; 1_000_000], MemoryOnly).await.unwrap();
            for round in 0..40 {
                engine.put(format!("{round}"), vec![1; 30_000], MemoryOnly).await.unwrap();
            }
            for round in 0..400 {
                engine.put("churn", vec![1; 3000], DiskOnly).await.unwrap();
                engine.put(format!("kept-{round}"), "", DiskOnly).await.unwrap();
            }
            engine.compact().await.unwrap();
            assert!(engine.stats().await.unwrap().dirs[0].usage.moved_bytes > 0);
            assert!(!engine.status("put").await.unwrap().unwrap().in_memory);
        });
        if restarts {
            machine = machine.after(Crash::Blackout, 1);
            process = open(&machine, config.shards(2));
        }
        machine.skip(HOUR - Duration::from_secs(1800));
        process.finish_in_no_time(async |engine| {
            assert_presence(engine, "put", true).await;
            assert!(engine.status("put").await.unwrap().unwrap().in_memory);
            assert_presence(engine, "written", true).await;
            machine.skip(Duration::from_secs(1800));
            assert_presence(engine, "put", false).await;
            assert_presence(engine, "written", false).await;
        });
    }
}

#[test]
fn no_name_keeps_a_block_from_expiring() {
    let temp = "temp_local_0a0a0a0a-0a0a-0a0a-0a0a-0a0a0a0a0a0a";
    let ids = ["input-2024-10", "shuffle_1_2_3", "shuffle_1_2_0.data", temp];
    let mut process = open(&Machine::new(1), persistent());
    process.finish(async |engine| {
        engine.put_many(ids.map(|id| (id, "brief")), for_an_hour(MemoryAndDisk)).await;
        engine.put("long", "kept", PutOptions::default().ttl(Duration::MAX)).await.unwrap();
    });
    rest(&mut process, 2 * HOUR);
    process.finish(async |engine| assert_eq!(engine.list("").await.unwrap(), ["long"]));
}

#[test]
fn setting_the_clock_back_revives_nothing_and_lengthens_no_life() {
    for config in [persistent(), scratch().cache(4 << 20)] {
        for look in 0..3 {
            let machine = Machine::new(1);
            open(&machine, config.clone()).finish_in_no_time(async |engine| {
                engine.put("old", "bytes", for_an_hour(MemoryAndDisk)).await.unwrap();
                engine.flush().await.unwrap();
                machine.skip(HOUR);
                assert!(match look {
                    0 => engine.get("old").await.unwrap().is_none(),
                    1 => !engine.contains("old").await.unwrap(),
                    _ => engine.list("").await.unwrap().is_empty(),
                });
                machine.set_clock_back(24 * HOUR);
                let killed = machine.after(Crash::Kill, 1);
                live(&killed, config.clone(), async |engine| {
                    assert_presence(engine, "old", false).await
                });
            });
        }
        let machine = Machine::new(1);
        let mut process = open(&machine, config.clone());
        let ids = ["before", "after"];
        process.finish_in_no_time(async |engine| {
            for id in ids {
                engine.put(id, "bytes", for_an_hour(MemoryAndDisk)).await.unwrap();
                machine.set_clock_back(24 * HOUR);
            }
        });
        for (wait, expected) in [(HOUR - MILLISECOND, true), (MILLISECOND, false)] {
            rest(&mut process, wait);
            for id in ids {
                process
                    .finish_in_no_time(async |engine| assert_presence(engine, id, expected).await);
            }
        }
    }
}

#[test]
fn expired_blocks_give_back_their_memory_and_their_files_unasked() {
    for config in configs() {
        let machine = Machine::new(1);
        let mut process = open(&machine, config);
        process.finish_in_no_time(async |engine| {
            for (group, level) in [MemoryOnly, MemoryAndDisk, DiskOnly].into_iter().enumerate() {
                let blocks = (0..30).map(|it| (format!("{group}-{it}"), vec![1; 10_000]));
                engine.put_many(blocks, for_an_hour(level)).await;
            }
        });
        rest(&mut process, HOUR);
        let stats = process.finish(async |engine| engine.stats().await.unwrap());
        assert_eq!((stats.blocks(), stats.memory_used, stats.shards[0].expirations), (0, 0, 90));
        let files = machine.files().into_iter().filter(|(path, _)| !path.ends_with("reserve"));
        let left: u64 = files.map(|(_, len)| len).sum();
        assert!(left < 140_000, "{left} bytes are left: {:?}", machine.files());
    }
}

#[test]
fn no_crash_brings_back_what_an_expired_block_replaced() {
    for pack_below in [10_000, 4 << 20] {
        let config = persistent().persistent(SyncMode::OnFlush).pack_below(pack_below);
        let machine = Machine::new(1);
        // The old version's segment is full of blocks that stay, so it is never compacted.
        let machine = live(&machine, config.clone(), async |engine| {
            engine.put("block", "old", DiskOnly).await.unwrap();
            engine.put_many((0..12).map(|it| (it.to_string(), vec![1; 4000])), DiskOnly).await;
            engine.flush().await.unwrap();
        });
        let machine = live(&machine, config.clone(), async |engine| {
            engine.put("block", vec![2; 20_000], for_an_hour(DiskOnly)).await.unwrap();
            engine.flush().await.unwrap();
        });
        machine.skip(HOUR);
        let is_gone = Cell::new(false);
        let reclaim = async |engine: &Engine| {
            while engine.stats().await.unwrap().shards[0].expirations == 0 {}
            for _ in 0..12 {
                engine.put("churn", vec![3; 9000], DiskOnly).await.unwrap();
                engine.flush().await.unwrap();
            }
            engine.compact().await.unwrap();
            is_gone.set(engine.stats().await.unwrap().shards[0].compactions > 1);
        };
        for (crashed, ()) in crashes_throughout(&machine, config.clone(), HOUR, || (), reclaim) {
            live(&crashed, config.clone(), async |engine| {
                assert_eq!(get(engine, "block").await, Ok(None));
                assert_eq!(get(engine, "11").await, holds(vec![1; 4000]));
            });
        }
        assert!(is_gone.get(), "the expired record and its tombstone were compacted");
    }
}

/// Until then the quota seems to have the room that the other shard's files take.
#[test]
fn nothing_is_reclaimed_while_another_shard_is_still_recovering() {
    let (machine, config) = (Machine::new(1), persistent().shards(2));
    let machine = live(&machine, config.clone(), async |engine| {
        let ids_on = |shard| {
            let ids = (0..).map(|number: u32| number.to_string());
            ids.filter(move |id| engine.shared().shard_of(id) == shard)
        };
        engine.put(ids_on(0).next().unwrap(), "brief", for_an_hour(DiskOnly)).await.unwrap();
        for id in ids_on(1).take(100) {
            engine.put(id, vec![1; 40_000], DiskOnly).await.unwrap();
        }
    });
    machine.skip(HOUR);
    let (mut process, mut steps) = (Process::start(&machine, config, 1), 0);
    let (opened, clock) = (process.opened(), process.clock.clone());
    let outcome = process.run(opened, &mut |_| {
        clock.advance(Duration::from_secs(1));
        steps += 1;
        if steps < 200 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    assert!(outcome.is_break(), "the second shard is still recovering");
    let is_new = |path: &Path| path.to_string_lossy().contains("segments/00000002-");
    assert!(!machine.files().iter().any(|(path, _)| is_new(path)));
}
