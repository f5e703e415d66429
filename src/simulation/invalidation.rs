//! A cache after a crash: never stale, and warm wherever that leaves no doubt.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::time::Duration;

use super::cases::{crashes_throughout, get, holds, live, live_and_stop, open, scratch};
use crate::StorageLevel::{DiskOnly, MemoryOnly};
use crate::io::sim::{Crash, Fault, Machine};
use crate::{Config, Engine, PutOptions, SyncMode};

const IDS: [&str; 4] = ["kept", "removed", "replaced", "replaced in memory"];

fn cache() -> Config {
    scratch().cache(4 << 20).persistent(SyncMode::OnFlush)
}

fn filled(config: Config, options: PutOptions) -> Machine {
    live_and_stop(&Machine::new(1), config, async |engine| {
        engine.put_many(IDS.map(|id| (id, "old")), options).await;
    })
}

async fn invalidate(engine: &Engine) {
    assert!(engine.remove("removed").await.unwrap());
    engine.put("replaced", "new", DiskOnly).await.unwrap();
    engine.put("replaced in memory", "new", MemoryOnly).await.unwrap();
}

/// Checks that nothing is stale, and says whether the cache is warm.
fn is_warm(machine: &Machine, config: Config) -> bool {
    let mut is_warm = false;
    live(machine, config, async |engine| {
        for id in &IDS[1..] {
            assert_ne!(get(engine, id).await, holds("old"), "{id}");
        }
        is_warm = get(engine, "kept").await == holds("old");
    });
    is_warm
}

#[test]
fn a_kill_leaves_it_warm_and_a_power_loss_spares_only_protected_blocks() {
    for options in [PutOptions::new(DiskOnly), PutOptions::new(DiskOnly).protected()] {
        let machine = filled(cache(), options.clone());
        open(&machine, cache()).finish_in_no_time(invalidate);
        let killed = || machine.after(Crash::Kill, 1);
        assert!(is_warm(&killed(), cache().shards(3)));
        assert_eq!(is_warm(&machine.after(Crash::Blackout, 1), cache()), options.is_protected);
        // It remembers that it is a cache, and no crash while it opens loses what it knows.
        let plain = scratch().persistent(SyncMode::OnFlush);
        for (crashed, ()) in
            crashes_throughout(&killed(), plain.clone(), Duration::ZERO, || (), async |_| ())
        {
            let was_killed = crashed.page_cache() == machine.page_cache();
            assert!(is_warm(&crashed, plain.clone()) || !was_killed);
        }
    }
}

#[test]
fn a_flush_or_a_quiet_while_keeps_it_warm_through_a_power_loss() {
    for flushes in [false, true] {
        let machine = filled(cache(), DiskOnly.into());
        let mut process = open(&machine, cache());
        process.finish_in_no_time(invalidate);
        for _ in 0..2 {
            match flushes {
                true => process.finish_in_no_time(async |engine| engine.flush().await.unwrap()),
                false => {
                    _ = process.rest(Duration::from_secs(5), &mut |_| ControlFlow::Continue(()))
                }
            }
        }
        process.finish_in_no_time(async |engine| engine.put("new id", "", DiskOnly).await.unwrap());
        assert!(is_warm(&machine.after(Crash::Blackout, 1), cache()));
    }
}

#[test]
fn a_missing_journal_is_doubt() {
    let machine = filled(cache(), DiskOnly.into());
    open(&machine, cache()).finish_in_no_time(invalidate);
    let killed = machine.after(Crash::Kill, 1);
    killed.delete("/a/journal.0".as_ref());
    assert!(!is_warm(&killed, cache()));
}

#[test]
fn overwrites_sync_only_when_the_journal_is_full() {
    let config = cache().segment_size(128 << 10);
    let (machine, last) = (filled(config.clone(), DiskOnly.into()), Cell::new(0u32));
    open(&machine, config.clone()).finish_in_no_time(async |engine| {
        let syncs = machine.syncs();
        for number in 0..5000u32 {
            engine.put("counter", number.to_le_bytes().to_vec(), DiskOnly).await.unwrap();
            last.set(number);
        }
        assert!(machine.syncs() - syncs < 100, "{} syncs", machine.syncs() - syncs);
    });
    live(&machine.after(Crash::Kill, 1), config, async |engine| {
        assert!(
            [Ok(None), holds(last.get().to_le_bytes())].contains(&get(engine, "counter").await)
        );
        assert_eq!(get(engine, "kept").await, holds("old"));
    });
}

#[test]
fn voiding_an_evictable_block_never_uncovers_the_protected_one_that_it_replaced() {
    let machine = filled(cache(), PutOptions::new(DiskOnly).protected());
    let mut machine = live(&machine, cache(), async |engine| {
        invalidate(engine).await;
        engine.put("replaced", vec![1; 30_000], DiskOnly).await.unwrap();
    });
    for _ in 0..3 {
        assert!(is_warm(&machine.after(Crash::Kill, 1), cache()));
        machine = live_and_stop(&machine, cache(), async |engine| engine.compact().await.unwrap());
    }
}

#[test]
fn a_directory_that_failed_is_not_trusted_once_another_is_lost() {
    let (only_a, both) = (cache(), cache().dir("/b"));
    for is_given_back in [false, true] {
        let machine = filled(both.clone(), DiskOnly.into());
        let mut process = open(&machine, both.clone());
        let stopped = process.stopped();
        process.finish(async |engine| {
            engine.put("b", "belongs in /a", DiskOnly).await.unwrap();
            engine.flush().await.unwrap();
            machine.inject(|fault, path| fault == Fault::SyncError && path.starts_with("/a"));
            engine.put("d", "so does this", DiskOnly).await.unwrap();
            engine.flush().await.unwrap_err();
            assert!(engine.remove("b").await.unwrap());
            stopped.await.unwrap_err();
        });
        let mut machine = machine.after(Crash::Kill, 1);
        if is_given_back {
            machine = live_and_stop(&machine, both.clone(), async |_| ());
        }
        live(&machine, only_a.clone(), async |engine| assert_eq!(get(engine, "b").await, Ok(None)));
    }
}

#[test]
fn directories_that_have_run_apart_keep_not_even_protected_blocks() {
    let only_b = Config::new().dir("/b").shards(1).memory(1 << 20).cache(4 << 20);
    let mut machine = live_and_stop(&Machine::new(1), cache().dir("/b"), async |_| ());
    for (config, value) in [(cache(), "old"), (cache(), "old"), (only_b, "new")] {
        machine = live_and_stop(&machine, config, async |engine| {
            engine.put("id", value, PutOptions::new(DiskOnly).protected()).await.unwrap();
        });
    }
    live(&machine, cache().dir("/b"), async |engine| assert_eq!(get(engine, "id").await, Ok(None)));
}
