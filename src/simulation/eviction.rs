//! A cache under crashes, and over many laps of its quota.

use std::cell::Cell;
use std::time::Duration;

use futures_lite::future::zip;

use super::cases::{crashes_throughout, findings, get, holds, live, live_and_stop, open, scratch};
use crate::StorageLevel::{DiskOnly, MemoryOnly};
use crate::io::sim::Machine;
use crate::stats::FindingKind::LostDirectory;
use crate::{Config, Engine, PutOptions, SyncMode};

const QUOTA: u64 = 1 << 20;

fn cache() -> Config {
    scratch().cache(QUOTA)
}

/// Leaves the first version of "block" in a segment that no cache would free.
async fn put_among_shuffle_blocks(engine: &Engine) {
    engine.put("block", "old", DiskOnly).await.unwrap();
    let neighbours = (0..12).map(|map| (format!("shuffle_0_{map}_0"), vec![1; 4000]));
    engine.put_many(neighbours, PutOptions::new(DiskOnly).protected()).await;
    engine.flush().await.unwrap();
}

#[test]
#[ignore = "slow"]
fn no_crash_brings_back_what_an_evicted_block_replaced_nor_one_that_was_then_removed() {
    let modes = [SyncMode::Always, SyncMode::OnFlush];
    let sizes = [28_000, 60_000, 100_000, 200_000];
    for (sync, size) in modes.into_iter().flat_map(|mode| sizes.map(|size| (mode, size))) {
        let config = cache().persistent(sync);
        let machine = live(&Machine::new(1), config.clone(), put_among_shuffle_blocks);
        let machine = live(&machine, config.clone(), async |engine| {
            engine.put("block", vec![2; size], DiskOnly).await.unwrap();
            engine.flush().await.unwrap();
        });
        let is_removed = Cell::new(false);
        let flood = async |engine: &Engine| {
            let puts = async {
                for number in 0..3 * QUOTA as usize / 2 / size {
                    engine.put(number.to_string(), vec![3; size], DiskOnly).await.unwrap();
                }
            };
            // It acts the moment that the eviction shows, before any put has synced it by the way.
            let remover = async {
                while engine.contains("block").await.unwrap() {}
                // A remove would find nothing and return at once.
                is_removed.set(true);
                assert!(!engine.remove("block").await.unwrap());
            };
            zip(puts, remover).await;
        };
        let note = || is_removed.get();
        let crashes = crashes_throughout(&machine, config.clone(), Duration::ZERO, note, flood);
        assert!(is_removed.get(), "it was evicted");
        for (crashed, was_removed) in crashes {
            live(&crashed, config.clone(), async |engine| {
                let block = get(engine, "block").await;
                assert!(block == Ok(None) || (block == holds(vec![2; size]) && !was_removed));
                assert_eq!(engine.list("shuffle").await.unwrap().len(), 12);
            });
        }
    }
}

#[test]
fn a_block_that_is_replaced_while_it_is_evicted_keeps_the_new_version() {
    let config = cache().persistent(SyncMode::Always);
    for seed in 0..4 {
        let (machine, mut kept) = (Machine::new(seed), Vec::new());
        let ids = || (0..40).map(|number: u8| number.to_string());
        let machine = live(&machine, config.clone(), async |engine| {
            // Each round is more than the quota, so its puts wait for the last round's to be evicted.
            for round in 0..4 {
                let level = if round == 3 && seed == 0 { MemoryOnly } else { DiskOnly };
                let puts = engine.put_many(ids().map(|id| (id, vec![round; 20_000])), level).await;
                puts.into_iter().for_each(Result::unwrap);
            }
            kept = engine.list("").await.unwrap();
        });
        live(&machine, config.clone(), async |engine| {
            let found = engine.list("").await.unwrap();
            assert_eq!(found.len() > kept.len() / 2, seed > 0, "{found:?} of {kept:?}");
            for id in found {
                assert!(get(engine, id.as_str()).await == holds(vec![3; 20_000]), "{id}");
            }
        });
    }
}

#[test]
fn tombstones_do_not_crowd_out_tiny_blocks() {
    let mut process = open(&Machine::new(1), cache());
    process.finish(async |engine| {
        put_among_shuffle_blocks(engine).await;
        engine.remove("block").await.unwrap();
        let mut fewest = u64::MAX;
        for batch in 0..300 {
            let blocks = (0..100).map(|it| (format!("{batch}-{it}"), vec![1; 100]));
            engine.put_many(blocks, DiskOnly).await.into_iter().for_each(Result::unwrap);
            if batch > 50 {
                fewest = fewest.min(engine.stats().await.unwrap().blocks());
            }
        }
        assert!(fewest > 1300, "at one point only {fewest} blocks were cached");
    });
}

#[test]
fn no_crash_revives_a_directory_that_the_cache_has_gone_on_without() {
    let (one, two) = (scratch().cache(4 * QUOTA), scratch().dir("/b").cache(4 * QUOTA));
    let ids = ["a", "b", "c", "d"];
    let machine = live_and_stop(&Machine::new(1), two.clone(), async |engine| {
        engine.put_many(ids.map(|id| (id, vec![1; 40_000])), DiskOnly).await;
        engine.flush().await.unwrap();
    });
    // "b" and "d" belong in the first directory.
    let machine = live(&machine, one, async |engine| {
        assert_eq!(findings(engine).await, [LostDirectory]);
        assert_eq!(
            engine.list("").await.unwrap(),
            ["b", "d"].map(|id| crate::BlockId::new(id).unwrap())
        );
        engine.put("a", "new", DiskOnly).await.unwrap();
        assert!(!engine.remove("c").await.unwrap());
        engine.flush().await.unwrap();
    });
    let rejoin = async |engine: &Engine| assert_eq!(findings(engine).await, [LostDirectory]);
    for (crashed, ()) in crashes_throughout(&machine, two.clone(), Duration::ZERO, || (), rejoin) {
        live(&crashed, two.clone(), async |engine| {
            assert_eq!(get(engine, "a").await, holds("new"));
            assert_eq!(get(engine, "c").await, Ok(None));
            assert!(get(engine, "d").await == holds(vec![1; 40_000]));
        });
    }
}

#[test]
fn losing_a_directory_never_uncovers_a_version_from_before_it_was_added() {
    let (one, two) = (scratch().cache(4 * QUOTA), scratch().dir("/b").cache(4 * QUOTA));
    let machine = live(&Machine::new(1), one.clone(), async |engine| {
        engine.put("a", "old", DiskOnly).await.unwrap();
        put_among_shuffle_blocks(engine).await;
    });
    let machine = live_and_stop(&machine, two, async |engine| {
        engine.put_many([("a", "new"), ("b", "new")], DiskOnly).await;
        engine.flush().await.unwrap();
    });
    for (crashed, ()) in
        crashes_throughout(&machine, one.clone(), Duration::ZERO, || (), async |_| ())
    {
        live(&crashed, one.clone(), async |engine| {
            assert_eq!(get(engine, "a").await, Ok(None));
            assert_eq!(engine.list("").await.unwrap(), ["b"]);
            assert_eq!(get(engine, "b").await, holds("new"));
        });
    }
}
