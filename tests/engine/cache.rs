//! A store on cache duty: eviction, lost directories, and the wait for the lock.

use std::time::Duration;
use std::{fs, thread};

use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk};
use blockyard::blocking::Engine;
use blockyard::stats::FindingKind::LostDirectory;
use blockyard::{Config, ErrorKind, PutOptions, SyncMode};
use futures_util::FutureExt;

use crate::support::{
    KIB, MIB, Sandbox, allocated_bytes, assert_blocks, assert_fails, assert_holds, block_id, open,
    payload, put_blocks, small, total, wait_until,
};

const QUOTA: usize = 24 * MIB;

fn cache(sandbox: &Sandbox) -> Config {
    sandbox.scratch().cache(QUOTA as u64)
}

/// The numbers of the blocks that are there.
fn cached(engine: &Engine) -> Vec<usize> {
    let ids = engine.list("block-").unwrap();
    ids.iter().map(|id| id.as_str()["block-".len()..].parse().unwrap()).collect()
}

/// The bytes of the blocks that are there, once eviction is at rest.
fn cached_bytes(engine: &Engine, quota: usize) -> usize {
    wait_until(|| engine.stats().unwrap().disk_used as usize <= quota - quota / 16);
    // This waits for an eviction that another shard had already begun.
    engine.compact().unwrap();
    total(engine, |shard| shard.disk_bytes) as usize
}

#[test]
#[ignore = "slow"]
fn puts_of_any_size_keep_succeeding_and_the_newest_stay_across_a_restart() {
    for size in [2 * KIB, 64 * KIB, 700 * KIB] {
        let sandbox = Sandbox::new();
        let (engine, count) = (open(cache(&sandbox)), 3 * QUOTA / size);
        put_blocks(&engine, 0..count, size, DiskOnly);
        assert!(allocated_bytes(sandbox.path()) <= QUOTA + 256 * KIB);
        let bytes = cached_bytes(&engine, QUOTA);
        assert!(bytes > QUOTA * 7 / 10, "only {bytes} bytes of blocks of {size} stay");
        assert_eq!(total(&engine, |shard| shard.blocks + shard.disk_evictions), count as u64);
        let written = engine.stats().unwrap().dirs[0].usage.written_bytes as usize;
        assert!(
            written < count * size * 5 / 4,
            "{written} bytes were written for blocks of {size}"
        );

        drop(engine);
        let engine = open(cache(&sandbox));
        let kept = cached(&engine);
        assert!(kept.len() * size > QUOTA * 7 / 10 && kept.iter().all(|&it| it > count / 3));
        assert_blocks(&engine, kept, size);
    }
}

#[test]
#[ignore = "slow"]
fn blocks_that_are_read_survive_a_scan_even_if_memory_takes_every_hit() {
    for (level, size) in
        [DiskOnly, MemoryAndDisk].map(|it| [(it, 32 * KIB), (it, 512 * KIB)]).concat()
    {
        let sandbox = Sandbox::new();
        let engine = open(cache(&sandbox).memory(16 << 20));
        let (hot, step) = (QUOTA / 6 / size, QUOTA / 8 / size);
        put_blocks(&engine, 0..hot, size, level);
        for round in 0..32 {
            put_blocks(&engine, hot + round * step..hot + (round + 1) * step, size, DiskOnly);
            assert_blocks(&engine, 0..hot, size);
        }
        assert!(total(&engine, |shard| shard.disk_evictions) as usize > 20 * step);
        assert_eq!(total(&engine, |shard| shard.disk_hits) == 0, level == MemoryAndDisk);

        // They go, from memory too, only once other blocks are read in their place.
        let later = 1 << 20..(1 << 20) + 3 * QUOTA / size;
        put_blocks(&engine, later.clone(), size, DiskOnly);
        assert_eq!(cached(&engine).iter().filter(|&&number| number < hot).count(), hot);
        for number in later.map(|number| 2 * number + (1 << 30)) {
            put_blocks(&engine, number..number + 1, size, DiskOnly);
            assert_blocks(&engine, [number], size);
        }
        assert_eq!(cached(&engine).iter().find(|&&number| number < hot), None, "{level:?} {size}");
        assert_eq!(total(&engine, |shard| shard.memory_blocks), 0);
    }
}

#[test]
#[ignore = "slow"]
fn a_block_can_be_read_after_its_put_though_every_other_is_hot() {
    for size in [100 * KIB, MIB] {
        let sandbox = Sandbox::new();
        let engine = open(cache(&sandbox));
        for number in 0..3 * QUOTA / size {
            put_blocks(&engine, number..number + 1, size, DiskOnly);
            engine.compact().unwrap();
            assert_blocks(&engine, [number], size);
        }
    }
}

#[test]
fn protected_blocks_stay_and_only_they_can_fill_a_cache() {
    let sandbox = Sandbox::new();
    let engine = open(cache(&sandbox));
    let id = |number: usize| format!("protected-{number}");
    let bytes = |number: usize| {
        payload(number, if number.is_multiple_of(5) { 300 * KIB } else { 20 * KIB })
    };
    let put = |number| {
        engine.put(id(number), bytes(number), PutOptions::new(DiskOnly).protected())?;
        engine.put(block_id(number), payload(number, 100 * KIB), DiskOnly)
    };
    let refused = (0..).find(|&number| put(number).is_err()).unwrap();
    let kept: usize = (0..refused).map(|number| bytes(number).len()).sum();
    assert!(kept > QUOTA * 3 / 4, "it was full at {kept} bytes");
    assert_fails(engine.put("more", vec![0; 4 * MIB], DiskOnly), ErrorKind::DiskFull, &["quota"]);
    (0..refused).for_each(|number| assert_holds(&engine, &id(number), &bytes(number)));
}

#[test]
fn a_name_protects_no_block() {
    let sandbox = Sandbox::new();
    let engine = open(cache(&sandbox));
    for id in ["input-2024-10", "shuffle_1_2_3"] {
        engine.put(id, "", PutOptions::new(DiskOnly).ttl(Duration::ZERO)).unwrap();
        assert!(!engine.contains(id).unwrap());
    }
    for number in 0..2 * QUOTA / MIB {
        engine.put(format!("input-0-{number}"), payload(number, MIB), DiskOnly).unwrap();
    }
}

#[test]
fn a_store_remembers_that_it_is_a_cache_and_its_quota() {
    let sandbox = Sandbox::new();
    drop(open(cache(&sandbox)));
    let engine = open(sandbox.persistent());
    put_blocks(&engine, 0..2 * QUOTA / MIB, MIB, DiskOnly);
    assert_eq!(engine.stats().unwrap().disk_quota, Some(QUOTA as u64));
    assert!(allocated_bytes(sandbox.path()) <= QUOTA + 256 * KIB);
}

#[test]
fn a_block_may_take_half_of_the_quota_and_a_larger_one_evicts_nothing() {
    let sandbox = Sandbox::new();
    let engine = open(cache(&sandbox));
    put_blocks(&engine, 0..256, 64 * KIB, DiskOnly);
    let refused = engine.put("large", vec![0; QUOTA / 2 + 1], DiskOnly);
    assert_fails(refused, ErrorKind::DiskFull, &["large", "half of the cache's quota"]);
    assert_eq!(cached(&engine).len(), 256);
    put_blocks(&engine, 256..260, QUOTA / 2, DiskOnly);
}

/// Eviction ahead of need may still take some of the blocks that are listed.
fn assert_cached_blocks(engine: &Engine, size: usize) {
    let listed = Vec::from_iter(cached(engine));
    let read = |&number: &usize| {
        engine
            .get(block_id(number))
            .unwrap()
            .map(|block| assert!(block == payload(number, size)[..]))
    };
    assert!(listed.iter().filter_map(read).count() > listed.len() / 2);
}

#[test]
fn a_cache_shrinks_to_a_lower_quota_with_other_shards() {
    let sandbox = Sandbox::new();
    put_blocks(&open(cache(&sandbox)), 0..1000, 32 * KIB, DiskOnly);
    let engine = open(sandbox.scratch().shards(3).cache(QUOTA as u64 / 2));
    assert!(cached_bytes(&engine, QUOTA / 2) > QUOTA / 4);
    put_blocks(&engine, 1000..2000, 32 * KIB, DiskOnly);
    assert!(cached_bytes(&engine, QUOTA / 2) > QUOTA / 4);
    assert_cached_blocks(&engine, 32 * KIB);
}

#[test]
fn a_store_whose_segments_are_larger_than_the_quota_becomes_a_cache_with_a_new_directory() {
    let sandbox = Sandbox::new();
    let config = small().dir(sandbox.join("a")).segment_size(16 << 20);
    put_blocks(&open(config.clone().persistent(SyncMode::OnFlush)), 0..1200, 32 * KIB, DiskOnly);
    let engine = open(config.dir(sandbox.join("b")).cache(12 << 20));
    put_blocks(&engine, 2000..2600, 32 * KIB, DiskOnly);
    assert!(cached_bytes(&engine, 12 * MIB) > 6 * MIB);
    assert_cached_blocks(&engine, 32 * KIB);
}

#[test]
fn a_cache_starts_without_a_lost_directory_and_names_it() {
    let wipe = |dir: &_| fs::remove_dir_all(dir).unwrap();
    let block = |dir: &_| fs::remove_dir_all(dir).and_then(|()| fs::write(dir, "")).unwrap();
    let deface = |dir: &std::path::Path| {
        for copy in 0..2 {
            fs::write(dir.join(format!("blockyard-store/manifest.{copy}")), "noise").unwrap();
        }
    };
    for (lose, dirs_left) in [(&wipe as &dyn Fn(&_), 2), (&block, 1), (&deface, 2)] {
        let sandbox = Sandbox::new();
        let config = small().dirs([sandbox.join("a"), sandbox.join("b")]).cache(QUOTA as u64);
        put_blocks(&open(config.clone()), 0..100, KIB, DiskOnly);
        lose(sandbox.join("b").as_path());

        let engine = open(config.clone());
        let (stats, kept) = (engine.stats().unwrap(), cached(&engine));
        assert_eq!((stats.dirs.len(), kept.len()), (dirs_left, 50));
        assert!(!stats.findings.is_empty());
        for finding in stats.findings {
            assert!(finding.kind == LostDirectory && finding.path.starts_with(sandbox.join("b")));
        }
        assert_blocks(&engine, kept, KIB);
        put_blocks(&engine, 0..100, 2 * KIB, DiskOnly);

        drop(engine);
        let engine = open(config);
        assert_blocks(&engine, 0..100, 2 * KIB);
        assert_eq!(engine.stats().unwrap().findings.len(), 2 - dirs_left);
    }
}

#[test]
fn a_cache_with_no_usable_directory_says_why() {
    let sandbox = Sandbox::new();
    let dirs = [sandbox.join("a"), sandbox.join("b")];
    dirs.iter().for_each(|dir| fs::write(dir, "").unwrap());
    let opened = Engine::open(small().dirs(dirs).cache(QUOTA as u64));
    assert_fails(opened, ErrorKind::InvalidConfig, &["not a directory"]);
}

#[test]
fn an_open_waits_for_the_lock_until_its_timeout_or_until_it_is_dropped() {
    let sandbox = Sandbox::new();
    let old = open(cache(&sandbox));
    let impatient = cache(&sandbox).lock_timeout(Duration::from_millis(50));
    assert_fails(Engine::open(impatient), ErrorKind::InUse, &["in use", "within 50ms"]);
    let patient = cache(&sandbox).lock_timeout(Duration::MAX);
    assert!(blockyard::Engine::open(patient).now_or_never().is_none());

    thread::scope(|scope| {
        let new = scope.spawn(|| open(cache(&sandbox)));
        put_blocks(&old, 0..1000, 4 * KIB, DiskOnly);
        assert!(!new.is_finished());
        old.stop().unwrap();
        assert_blocks(&new.join().unwrap(), 0..1000, 4 * KIB);
    });
}
