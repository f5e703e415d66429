//! A store at its disk quota.

use std::fs::File;
use std::path::PathBuf;

use blockyard::blocking::Engine;
use blockyard::{ErrorKind, StorageLevel, SyncMode};

use crate::support::*;

const QUOTA: usize = 48 * MIB;
const DISK: StorageLevel = StorageLevel::DiskOnly;

/// Puts blocks from number `first` on until one is refused, and returns its number.
fn fill(engine: &Engine, first: usize, size: usize) -> usize {
    let put = |number| engine.put(block_id(number), payload(number, size), DISK);
    let refused = (first..).find(|&number| put(number).is_err()).unwrap();
    assert_fails(put(refused), ErrorKind::DiskFull, &[&block_id(refused), "quota"]);
    refused
}

fn reserves(sandbox: &Sandbox) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(tree(sandbox.path()));
    paths.retain(|path| path.ends_with("reserve"));
    assert!(!paths.is_empty());
    paths
}

#[track_caller]
fn assert_within_quota(engine: &Engine, sandbox: &Sandbox) {
    assert!(engine.stats().unwrap().disk_used <= QUOTA as u64);
    // Manifests and the filesystem's own extent blocks are not counted.
    assert!(allocated_bytes(sandbox.path()) <= QUOTA + 1216 * KIB);
}

#[test]
#[ignore = "slow"]
fn a_full_store_refuses_puts_serves_the_rest_and_recovers_by_itself() {
    for (size, persistent) in
        [(16 * KIB, true), (16 * KIB, false), (200 * KIB, true), (200 * KIB, false)]
    {
        let sandbox = Sandbox::new();
        let config = if persistent { sandbox.persistent() } else { sandbox.scratch() };
        let config = config.disk_quota(QUOTA as u64).pack_below(100 << 10);
        let mut engine = open(config.clone());
        let count = fill(&engine, 0, size);
        assert!(count * size > QUOTA * 8 / 10, "only {count} blocks of {size} bytes fit");
        assert_within_quota(&engine, &sandbox);
        if persistent {
            drop(engine);
            engine = open(config.shards(3));
        }
        assert_blocks(&engine, 0..count, size);

        // No segment dies whole, so only compaction can free their space.
        for number in (0..count).step_by(2) {
            assert!(engine.remove(block_id(number)).unwrap());
        }
        let end = fill(&engine, count, size);
        // Draining for another shard count leaves smaller segments, with more headers.
        let least = if persistent { count / 3 } else { count * 4 / 10 };
        assert!(end - count > least, "{} of {count} were replaced", end - count);
        assert_blocks(&engine, (1..count).step_by(2).chain(count..end), size);
        assert_within_quota(&engine, &sandbox);
    }
}

#[test]
#[ignore = "slow"]
fn tiny_blocks_can_all_be_removed_from_a_full_store_in_any_order() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().persistent(SyncMode::OnFlush).disk_quota(8 << 20));
    let mut numbers = Vec::from_iter(0..fill(&engine, 0, 100));
    fastrand::Rng::with_seed(1).shuffle(&mut numbers);
    for &number in &numbers {
        assert!(engine.remove(block_id(number)).unwrap());
    }
    assert!(fill(&engine, 0, 100) > numbers.len() * 9 / 10);
}

#[test]
#[ignore = "slow"]
fn a_store_that_is_opened_above_its_quota_can_be_emptied() {
    let sandbox = Sandbox::new();
    let config = sandbox.persistent().segment_size(256 << 10);
    put_blocks(&open(config.clone()), 0..400, 16 * KIB, DISK);
    let engine = open(config.disk_quota(4 << 20));
    assert_fails(engine.put("more", "", DISK), ErrorKind::DiskFull, &["quota"]);
    let mut numbers = Vec::from_iter(0..400);
    fastrand::Rng::with_seed(1).shuffle(&mut numbers);
    numbers.into_iter().for_each(|number| assert!(engine.remove(block_id(number)).unwrap()));
    engine.put("more", "", DISK).unwrap();
}

#[test]
fn a_store_that_has_come_down_to_its_quota_with_no_reserve_left_can_be_emptied() {
    let sandbox = Sandbox::new();
    let config = sandbox.persistent().segment_size(256 << 10);
    put_blocks(&open(config.clone()), 0..400, 16 * KIB, DISK);
    reserves(&sandbox).iter().for_each(|path| std::fs::write(path, "").unwrap());
    let used = open(config.clone()).stats().unwrap().disk_used;
    let engine = open(config.disk_quota(used));
    (0..400).for_each(|number| assert!(engine.remove(block_id(number)).unwrap()));
    engine.put("more", "", DISK).unwrap();
    assert!(engine.stats().unwrap().disk_used <= used);
}

#[test]
fn a_reserve_that_a_copy_left_as_a_hole_takes_its_space_again() {
    let sandbox = Sandbox::new();
    put_blocks(&open(sandbox.persistent()), 0..10, 16 * KIB, DISK);
    let before = allocated_bytes(sandbox.path());
    for path in reserves(&sandbox) {
        let len = path.metadata().unwrap().len();
        File::create(path).unwrap().set_len(len).unwrap();
    }
    assert!(allocated_bytes(sandbox.path()) < before / 2);
    assert_blocks(&open(sandbox.persistent()), 0..10, 16 * KIB);
    assert!(allocated_bytes(sandbox.path()) > before * 9 / 10);
}

#[test]
#[ignore = "slow"]
fn churn_at_four_fifths_of_the_quota_is_never_refused() {
    const SIZE: usize = 16 * KIB;
    const BLOCKS: usize = QUOTA * 8 / 10 / SIZE;
    let sandbox = Sandbox::new();
    let config = small().dirs(["a", "b"].map(|dir| sandbox.join(dir)));
    let engine = open(config.persistent(SyncMode::OnFlush).disk_quota(QUOTA as u64));
    put_blocks(&engine, 0..BLOCKS, SIZE, DISK);
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let engine = &engine;
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for _ in 0..BLOCKS / 2 {
                    let number = random.usize(..BLOCKS);
                    if random.bool() {
                        engine.remove(block_id(number)).unwrap();
                    }
                    engine.put(block_id(number), payload(number, SIZE), DISK).unwrap();
                }
            });
        }
    });
    assert_blocks(&engine, 0..BLOCKS, SIZE);
    engine.compact().unwrap();
    assert_within_quota(&engine, &sandbox);
}

#[test]
#[ignore = "slow"]
fn overwrites_are_never_refused_as_the_number_of_shards_changes() {
    const SIZE: usize = 1000;
    const BLOCKS: usize = 19 * MIB / 2 / SIZE;
    let _watchdog = Watchdog::start();
    // It takes thousands of syncs, which cost nothing on a tmpfs.
    let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let config = small().dir(dir.path()).persistent(SyncMode::Always).disk_quota(16 << 20);
    let mut random = fastrand::Rng::with_seed(1);
    put_blocks(&open(config.clone()), 0..BLOCKS, SIZE, DISK);
    for shards in [2, 3, 1, 2] {
        let engine = open(config.clone().shards(shards));
        for number in (0..2000).map(|_| random.usize(..BLOCKS)) {
            engine.put(block_id(number), payload(number, SIZE), DISK).unwrap();
        }
        assert_blocks(&engine, 0..BLOCKS, SIZE);
    }
}

#[test]
fn a_block_larger_than_the_quota_is_refused_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.persistent().disk_quota(QUOTA as u64));
    let mut writer = engine.writer("huge", DISK).unwrap();
    let error = std::io::copy(&mut std::io::repeat(1), &mut writer).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    drop(writer);
    engine.put("large", payload(0, 40 * MIB), DISK).unwrap();
    assert_holds(&engine, "large", &payload(0, 40 * MIB));
    assert_fails(
        Engine::open(sandbox.scratch().disk_quota(1000)),
        ErrorKind::InvalidConfig,
        &["disk quota"],
    );
}
