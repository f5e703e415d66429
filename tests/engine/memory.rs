//! The budget: pinning, spilling, sharing it between shards, and getting it back.

use std::io::{Read, Write};
use std::thread;

use blockyard::ErrorKind::OutOfMemory;
use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use blockyard::blocking::Engine;

use crate::support::*;

fn is_in_memory(engine: &Engine, id: &str) -> bool {
    engine.status(id).unwrap().unwrap().in_memory
}

fn memory_used(engine: &Engine) -> usize {
    engine.stats().unwrap().memory_used as usize
}

#[test]
fn nothing_hangs_while_stalled_readers_pin_the_whole_budget() {
    const SIZE: usize = 8 * KIB;
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().memory(9 << 20));
    let mut readers = Vec::new();
    let refusal = loop {
        let number = readers.len();
        match engine.put(block_id(number), payload(number, SIZE), MemoryOnly) {
            Ok(()) => readers.push(engine.reader(block_id(number)).unwrap().unwrap()),
            refusal => break refusal,
        }
    };
    assert!((1000..=9 * MIB / SIZE).contains(&readers.len()), "{} readers", readers.len());
    assert_fails(refusal, OutOfMemory, &[&block_id(readers.len()), "budget", "being read"]);

    let (memory_and_disk, disk_only) = (2000..2200, 2200..2400);
    put_blocks(&engine, memory_and_disk.clone(), SIZE, MemoryAndDisk);
    put_blocks(&engine, disk_only.clone(), SIZE, DiskOnly);
    assert_blocks(&engine, memory_and_disk.chain(disk_only), SIZE);
    let mut writer = engine.writer("streamed", MemoryAndDisk).unwrap();
    writer.write_all(&payload(0, 6 * MIB)).unwrap();
    writer.commit().unwrap();
    assert_holds(&engine, "streamed", &payload(0, 6 * MIB));
    assert_eq!(total(&engine, |shard| shard.memory_blocks), readers.len() as u64);

    remove_all(&engine);
    assert_fails(engine.put("late", payload(0, SIZE), MemoryOnly), OutOfMemory, &["\"late\""]);
    for (number, mut reader) in readers.into_iter().enumerate() {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        assert!(bytes == payload(number, SIZE));
    }
    engine.put("late", payload(0, 8 * MIB), MemoryOnly).unwrap();
}

#[test]
fn a_block_outlives_its_removal_and_the_engine() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch());
    let mut held = Vec::new();
    for (seed, size) in [100, 64 * KIB, MIB].into_iter().enumerate() {
        for level in LEVELS {
            engine.put("held", payload(seed, size), level).unwrap();
            let block = engine.get("held").unwrap().unwrap();
            held.push((block.clone().into_bytes(), block, payload(seed, size)));
        }
    }
    assert!(engine.remove("held").unwrap());
    // These would take over the held blocks' memory, if it were free.
    put_blocks(&engine, 0..400, 64 * KIB, MemoryAndDisk);
    assert_blocks(&engine, 0..400, 64 * KIB);
    drop(engine);
    for (bytes, block, expected) in held {
        assert!(bytes == expected && block == expected[..]);
    }
}

#[test]
fn hits_lend_the_same_bytes_without_a_copy() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch());
    engine.put("lent", payload(0, 64 * KIB), MemoryOnly).unwrap();
    let whole = engine.get("lent").unwrap().unwrap().into_bytes();
    let part = engine.get_range("lent", 100..200).unwrap().unwrap().into_bytes();
    assert_eq!(part.as_ptr(), whole[100..].as_ptr());
    assert_eq!(engine.stats().unwrap().memory_hits, 2);
}

#[test]
fn a_block_may_take_more_than_its_shards_share() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().shards(4));
    put_blocks(&engine, 0..120, 64 * KIB, MemoryAndDisk);
    for shard in 0..4 {
        let (id, data) = (ids_on(&engine, shard).next().unwrap(), payload(shard, 7 * MIB));
        engine.put(&id, data.clone(), MemoryOnly).unwrap();
        assert_holds(&engine, &id, &data);
        assert!(memory_used(&engine) <= 8 * MIB);
    }
    assert_blocks(&engine, 0..120, 64 * KIB);
}

#[test]
fn scattered_pins_leave_room_for_a_large_block() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().shards(1));
    put_blocks(&engine, 0..120, 64 * KIB, MemoryOnly);
    let pins = engine.get_many((0..120).step_by(10).map(block_id));
    engine.put("wide", payload(9, 7 * MIB), MemoryOnly).unwrap();
    assert_holds(&engine, "wide", &payload(9, 7 * MIB));
    assert_blocks(&engine, (0..120).step_by(10), 64 * KIB);
    drop(pins);
}

#[test]
fn a_block_larger_than_the_budget_evicts_nothing() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch());
    put_blocks(&engine, 0..100, 64 * KIB, MemoryOnly);
    let huge = payload(0, 9 * MIB);
    assert_fails(engine.put(block_id(0), huge.clone(), MemoryOnly), OutOfMemory, &["too large"]);
    engine.put("huge", huge.clone(), MemoryAndDisk).unwrap();
    assert_holds(&engine, "huge", &huge);
    assert!(!is_in_memory(&engine, "huge"));
    assert_blocks(&engine, 0..100, 64 * KIB);
}

#[test]
#[ignore = "slow"]
fn a_burst_far_above_the_budget_loses_nothing() {
    const BLOCKS: usize = 5000;
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch());
    let (noise, mut rng) = (payload(0, 3 * MIB + BLOCKS), fastrand::Rng::with_seed(1));
    // From 1 byte to 3 MiB, and mostly small.
    let mut block =
        |number| noise.slice(number..number + (3.0 * MIB as f64).powf(rng.f64().powi(2)) as usize);
    let blocks: Vec<_> = (0..BLOCKS).map(|number| (block_id(number), block(number))).collect();
    thread::scope(|scope| {
        for part in blocks.chunks(BLOCKS / 4) {
            scope.spawn(|| {
                engine.put_many(part.to_vec(), MemoryAndDisk).into_iter().for_each(Result::unwrap)
            });
        }
    });
    assert_ne!(total(&engine, |shard| shard.spills), 0);
    blocks.iter().for_each(|(id, data)| assert_holds(&engine, id, data));
}

#[test]
fn racing_memory_only_puts_evict_rather_than_fail() {
    let sandbox = Sandbox::new();
    let engine = &open(sandbox.scratch().shards(4));
    thread::scope(|scope| {
        for (thread, size) in [100, 64 * KIB, MIB, 3 * MIB].into_iter().enumerate() {
            let data = payload(thread, size);
            let blocks = (0..200).map(move |number| (block_id(4 * number + thread), data.clone()));
            scope
                .spawn(|| engine.put_many(blocks, MemoryOnly).into_iter().for_each(Result::unwrap));
        }
    });
    assert!(memory_used(engine) <= 8 * MIB);
}

#[test]
fn a_block_removed_during_its_spill_stays_removed() {
    let sandbox = Sandbox::new();
    // The spill is to a file of its own, so that it lasts as long as the device takes.
    let engine = open(sandbox.scratch().memory(400 << 10).pack_below(4096));
    let data = payload(0, 256 * KIB);
    for round in 0..200 {
        let evictor = block_id(round);
        engine.put("victim", data.clone(), MemoryAndDisk).unwrap();
        let eviction = engine.try_put(&evictor, data.clone(), MemoryOnly).unwrap();
        assert!(engine.remove("victim").unwrap());
        assert!(engine.get("victim").unwrap().is_none());
        eviction.wait().unwrap();
        assert_eq!(engine.list("").unwrap(), [&*evictor]);
        engine.remove(evictor).unwrap();
    }
    assert_ne!(total(&engine, |shard| shard.spills), 0);
    engine.compact().unwrap();
    assert_eq!(files_ending(sandbox.path(), "blk").len(), 0);
}

#[test]
fn memory_returns_to_zero_after_removals_with_spills_queued() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().memory(256 << 10));
    let (noise, mut rng) = (payload(0, 100 * KIB), fastrand::Rng::with_seed(2));
    for shuffle in 0..1000 {
        let ids: Vec<_> = (0..8).map(|map| format!("shuffle_{shuffle}_{map}_0")).collect();
        for id in &ids {
            let size = rng.usize(..noise.len()) >> rng.choice([0, 0, 8]).unwrap();
            engine.try_put(id, noise.slice(..size), MemoryAndDisk).unwrap();
        }
        ids.iter().for_each(|id| assert!(engine.remove(id).unwrap()));
    }
    assert_ne!(total(&engine, |shard| shard.spills), 0);
    assert_eq!(memory_used(&engine), 0);
    engine.put("all but its entry", payload(1, 252 * KIB), MemoryOnly).unwrap();
}

#[test]
fn a_put_that_cannot_fit_evicts_nothing_on_another_shard() {
    let sandbox = Sandbox::new();
    let (engine, level) = (open(sandbox.scratch()), blockyard::StorageLevel::MemoryOnly);
    let ids: Vec<_> = ids_on(&engine, 1).take(51).collect();
    engine.put(&ids[0], payload(0, MIB), level).unwrap();
    let _pin = engine.get(&ids[0]).unwrap();
    ids[1..].iter().for_each(|id| engine.put(id, payload(0, 100 * KIB), level).unwrap());
    let refused = engine.put(ids_on(&engine, 0).next().unwrap(), payload(0, 15 * MIB / 2), level);
    assert_fails(refused, blockyard::ErrorKind::OutOfMemory, &[]);
    assert_eq!(engine.stats().unwrap().blocks(), 51);
}

#[test]
#[ignore = "slow"]
fn racing_puts_always_find_room_when_nothing_is_pinned() {
    let sandbox = Sandbox::new();
    let (engine, data) = (&open(sandbox.scratch().shards(4)), &payload(0, 3 * MIB));
    let put = |number| {
        engine.put(block_id(number), data.clone(), blockyard::StorageLevel::MemoryOnly).unwrap()
    };
    std::thread::scope(|scope| {
        for first in 0..12 {
            scope.spawn(move || (first..600).step_by(12).for_each(put));
        }
    });
}
