//! Which blocks a cache keeps, and which it writes.

use std::convert::Infallible;
use std::fs;
use std::ops::Range;

use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use blockyard::blocking::Engine;
use blockyard::{Config, ErrorKind, PutOptions};

use crate::support::{KIB, MIB, Sandbox, assert_fails, block_id, open, payload, put_blocks, total};

const QUOTA: usize = 16 * MIB;
const SIZE: usize = 32 * KIB;
const BLOCKS: usize = QUOTA / SIZE;

fn cache(sandbox: &Sandbox, memory: usize) -> Config {
    sandbox.scratch().shards(2).memory(memory as u64).cache(QUOTA as u64)
}

fn load(engine: &Engine, numbers: Range<usize>, options: impl Into<PutOptions> + Clone) {
    for number in numbers {
        let load = move || Ok::<_, Infallible>(payload(number, SIZE));
        let block = engine.get_or_compute(block_id(number), options.clone(), load).unwrap();
        assert!(block == payload(number, SIZE)[..]);
    }
}

fn kept(engine: &Engine, numbers: Range<usize>) -> usize {
    numbers.filter(|&number| engine.contains(block_id(number)).unwrap()).count()
}

fn written(engine: &Engine) -> usize {
    engine.flush().unwrap();
    engine.stats().unwrap().dirs[0].usage.written_bytes as usize
}

fn scan(quotas: usize) -> Range<usize> {
    1 << 20..(1 << 20) + quotas * BLOCKS
}

#[test]
fn hot_blocks_survive_a_scan_of_ten_quotas_at_every_level() {
    for (level, memory) in [(MemoryOnly, QUOTA), (DiskOnly, MIB), (MemoryAndDisk, MIB)] {
        let (sandbox, hot) = (Sandbox::new(), 0..BLOCKS / 2);
        let engine = open(cache(&sandbox, memory));
        (0..3).for_each(|_| load(&engine, hot.clone(), level));
        load(&engine, scan(10), level);
        let kept = kept(&engine, hot.clone());
        assert!(kept >= hot.len() * 9 / 10, "{kept} of {} at {level:?}", hot.len());
    }
}

#[test]
fn one_read_keeps_a_block_in_memory_through_a_flood_of_puts() {
    let (sandbox, read) = (Sandbox::new(), BLOCKS / 4..BLOCKS / 2);
    let engine = open(cache(&sandbox, QUOTA));
    put_blocks(&engine, 0..read.end, SIZE, MemoryOnly);
    load(&engine, read.clone(), MemoryOnly);
    put_blocks(&engine, scan(3), SIZE, MemoryOnly);
    assert_eq!([kept(&engine, 0..read.start), kept(&engine, read.clone())], [0, read.len()]);
}

#[test]
fn any_other_store_evicts_the_least_recently_used() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().memory(QUOTA as u64));
    (0..3).for_each(|_| load(&engine, 0..BLOCKS / 2, MemoryOnly));
    load(&engine, scan(2), MemoryOnly);
    assert_eq!(kept(&engine, 0..BLOCKS / 2), 0);
}

#[test]
fn a_loop_that_is_larger_than_the_cache_gets_hits() {
    for (level, memory) in [(MemoryOnly, QUOTA), (DiskOnly, MIB)] {
        let sandbox = Sandbox::new();
        let engine = open(cache(&sandbox, memory));
        (0..4).for_each(|_| load(&engine, 0..BLOCKS * 3 / 2, level));
        let hit_ratio = engine.stats().unwrap().hit_ratio().unwrap();
        assert!(hit_ratio > 0.25, "{hit_ratio} at {level:?}");
    }
}

#[test]
fn what_the_policy_has_learnt_survives_a_clean_restart_with_any_shards() {
    let hot_after_restart = |shards, damage: fn(&mut Vec<u8>)| {
        let (sandbox, hot) = (Sandbox::new(), 0..BLOCKS / 4);
        let engine = open(cache(&sandbox, MIB));
        // The first half reaches the main queue before the stop, and the second is only marked.
        for half in [0..hot.end / 2, hot.end / 2..hot.end] {
            let fresh = half.end << 20;
            put_blocks(&engine, fresh..fresh + BLOCKS, SIZE, DiskOnly);
            (0..2).for_each(|_| load(&engine, half.clone(), DiskOnly));
        }
        drop(engine);
        for shard in 0..2 {
            let path = sandbox.join(format!("blockyard-store/history.{shard}of2"));
            let mut bytes = fs::read(&path).unwrap();
            damage(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
        let engine = open(cache(&sandbox, MIB).shards(shards));
        assert!(!sandbox.join("blockyard-store/history.0of2").exists());
        put_blocks(&engine, 2 << 20..(2 << 20) + 3 * BLOCKS, SIZE, DiskOnly);
        kept(&engine, hot.clone()) * 100 / hot.len()
    };
    assert_eq!([2, 3].map(|shards| hot_after_restart(shards, |_| ())), [100; 2]);
    assert_eq!(hot_after_restart(2, |bytes| bytes[9] ^= 1), 0);
}

#[test]
fn a_loaded_block_is_written_only_once_it_has_earned_that() {
    let sandbox = Sandbox::new();
    let engine = open(cache(&sandbox, MIB));
    let on_disk = |engine: &Engine, number| {
        engine.status(block_id(number)).unwrap().is_some_and(|it| it.on_disk)
    };
    load(&engine, scan(1), MemoryAndDisk);
    assert_eq!((written(&engine), total(&engine, |shard| shard.misses)), (0, BLOCKS as u64));

    // These come back after they have left memory, and a restart does not make the cache forget them.
    let returning = scan(1).start + 100..scan(1).start + 200;
    drop(engine);
    let engine = open(cache(&sandbox, MIB));
    load(&engine, returning.clone(), MemoryAndDisk);
    assert!(kept(&engine, returning.clone()) >= 95, "{}", kept(&engine, returning));

    put_blocks(&engine, 0..1, SIZE, MemoryAndDisk);
    load(&engine, 1..2, DiskOnly);
    load(&engine, 2..3, PutOptions::default().protected());
    load(&engine, 3..4, MemoryAndDisk);
    assert_eq!([0, 1, 2, 3].map(|number| on_disk(&engine, number)), [true, true, true, false]);
    drop(engine);
    assert!(on_disk(&open(cache(&sandbox, MIB)), 3), "a stop writes what is only in memory");
}

#[test]
fn a_write_budget_holds_back_loads_and_no_put() {
    let sandbox = Sandbox::new();
    // Each shard may start one write, and then owes for hours.
    let engine = open(cache(&sandbox, MIB).write_budget(2));
    for level in [MemoryAndDisk, DiskOnly].repeat(3) {
        load(&engine, 0..BLOCKS / 2, level);
    }
    assert_eq!(total(&engine, |shard| shard.disk_blocks), 2);
    put_blocks(&engine, scan(1).start..scan(1).start + 50, SIZE, MemoryAndDisk);
    assert_eq!(total(&engine, |shard| shard.disk_blocks), 52);

    let elsewhere = Sandbox::new().scratch().write_budget(MIB as u64);
    assert_fails(Engine::open(elsewhere), ErrorKind::InvalidConfig, &["write_budget"]);
}
