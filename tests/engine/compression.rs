//! Blocks that are compressed on disk.

use std::fs;
use std::io::{Read, Seek, SeekFrom, Write};

use blockyard::Compression::{self, Lz4, Zstd};
use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk};
use blockyard::blocking::Engine;
use blockyard::{Bytes, ErrorKind, PutOptions};

use crate::support::*;

const CHUNK: usize = 64 * KIB;

/// Lines that shrink to less than half.
fn text(len: usize) -> Bytes {
    let lines =
        (0..).flat_map(|it| format!("{{\"line\":{it},\"text\":\"one of many\"}}\n").into_bytes());
    lines.take(len).collect()
}

fn live_bytes(engine: &Engine) -> usize {
    total(engine, |shard| shard.dirs[0].live_bytes) as usize
}

#[test]
fn every_range_reads_back_after_compaction_a_restart_without_the_setting_and_a_backup() {
    // Raw and compressed chunks take turns.
    let mixed = Bytes::from([text(3 * CHUNK + 9), payload(1, 2 * CHUNK), text(9 * MIB)].concat());
    let sizes =
        [0, 1, 100, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK, 5 * CHUNK, MIB + 7, 4 * MIB, 9 * MIB];
    for (compression, io) in [Lz4, Zstd].into_iter().zip(BACK_ENDS) {
        let sandbox = Sandbox::new();
        let check = |engine: &Engine| {
            let mut random = fastrand::Rng::with_seed(1);
            for size in sizes {
                let id = &size.to_string();
                assert_holds(engine, id, &mixed[..size]);
                assert_eq!(engine.size(id).unwrap(), Some(size as u64));
                assert_eq!(engine.metadata(id).unwrap().unwrap(), "label");
                assert!(engine.get_many([id]).remove(0).unwrap().unwrap() == mixed[..size]);
                let mut reader = engine.reader(id).unwrap().unwrap();
                for _ in 0..8 {
                    let start = random.usize(..=size);
                    let most = 1 << random.u32(..24);
                    let end = size.min(start + random.usize(..most));
                    let block = engine.get_range(id, start as u64..end as u64).unwrap().unwrap();
                    assert!(block == mixed[start..end], "{start}..{end} of {size}");
                    assert_eq!(block.metadata(), b"label");
                    let mut streamed = vec![0; end - start];
                    reader.seek(SeekFrom::Start(start as u64)).unwrap();
                    reader.read_exact(&mut streamed).unwrap();
                    assert!(streamed == mixed[start..end], "{start}..{end} of {size}");
                }
            }
            assert_eq!(total(engine, |it| it.disk_bytes), sizes.iter().sum::<usize>() as u64);
            assert!(engine.verify(|_| ()).unwrap().damaged.is_empty());
        };
        let engine = open(sandbox.persistent().io(io).compression(compression));
        for size in sizes.into_iter().chain(sizes) {
            let options = PutOptions::new(DiskOnly).metadata("label");
            engine.put(size.to_string(), mixed.slice(..size), options).unwrap();
        }
        check(&engine);
        engine.compact().unwrap();
        engine.stop().unwrap();
        let engine = open(sandbox.persistent().shards(3));
        check(&engine);
        let backup = Sandbox::new();
        assert!(engine.backup(backup.path()).unwrap().total_bytes < 5 * MIB as u64);
        check(&open(backup.persistent()));
    }
}

#[test]
fn every_way_to_the_disk_follows_the_put_and_then_the_store() {
    type Way = fn(&Engine, Bytes, PutOptions);
    let ways: [Way; 3] = [
        |engine, data, options| engine.put("a", data, options).unwrap(),
        |engine, data, options| engine.try_put("a", data, options).unwrap().wait().unwrap(),
        |engine, data, options| {
            let mut writer = engine.writer("a", options).unwrap();
            data.chunks(70_001).for_each(|part| writer.write_all(part).unwrap());
            writer.commit().unwrap();
        },
    ];
    let (sandbox, text) = (Sandbox::new(), text(3 * MIB));
    for (of_store, of_put, shrinks) in [
        (Lz4, None, true),
        (Compression::None, Some(Zstd), true),
        (Zstd, Some(Compression::None), false),
    ] {
        let config = sandbox.scratch().pack_below(2 << 20).memory(4 << 20);
        let engine = open(config.compression(of_store));
        for (way, size, level) in ways.into_iter().flat_map(|way| {
            [20 * KIB, 3 * MIB / 2, 3 * MIB]
                .into_iter()
                .flat_map(move |size| [DiskOnly, MemoryAndDisk].map(|level| (way, size, level)))
        }) {
            let options = of_put.into_iter().fold(PutOptions::new(level), PutOptions::compression);
            way(&engine, text.slice(..size), options);
            engine
                .put("spills it", vec![0; 4 * MIB - 16 * KIB], blockyard::StorageLevel::MemoryOnly)
                .unwrap();
            engine.remove("spills it").unwrap();
            assert_eq!(live_bytes(&engine) < size / 2, shrinks, "{size} at {level:?}");
            assert_holds(&engine, "a", &text[..size]);
        }
    }
}

#[test]
fn blocks_that_do_not_shrink_are_stored_as_without_compression() {
    let stored = |compression| {
        let sandbox = Sandbox::new();
        let engine = open(sandbox.persistent().compression(compression));
        for size in [4 * KIB, 100 * KIB, 2 * MIB, 5 * MIB] {
            engine.put(size.to_string(), payload(size, size), DiskOnly).unwrap();
            assert_holds(&engine, &size.to_string(), &payload(size, size));
        }
        live_bytes(&engine)
    };
    assert_eq!([stored(Lz4), stored(Zstd)], [stored(Compression::None); 2]);
}

#[test]
fn a_cache_refuses_a_block_by_its_own_size_and_budgets_what_it_stores() {
    let sandbox = Sandbox::new();
    let config = sandbox.scratch().shards(1).cache(32 << 20).write_budget(200 << 10);
    let engine = open(config.compression(Lz4));
    // At its own size, each of these would take seconds of the budget.
    for id in ["a", "b", "c", "d"] {
        engine.get_or_compute(id, DiskOnly, || Ok::<_, std::io::Error>(vec![0; MIB])).unwrap();
    }
    assert_eq!(total(&engine, |shard| shard.disk_blocks), 4);
    let refused = engine.put("large", vec![0; 16 * MIB + 1], DiskOnly);
    assert_fails(refused, ErrorKind::DiskFull, &["half of the cache's quota"]);
}

#[test]
fn a_range_reads_only_its_part_and_damage_elsewhere_leaves_it() {
    let sandbox = Sandbox::new();
    let (engine, text) = (open(sandbox.persistent().compression(Lz4)), text(16 * MIB));
    engine.put("log", text.clone(), DiskOnly).unwrap();
    let file = files_ending(sandbox.path(), "blk").remove(0);
    let mut stored = fs::read(&file).unwrap();
    stored[100] ^= 1;
    fs::write(&file, &stored).unwrap();

    let range = 8 * MIB..8 * MIB + 100;
    let block = engine.get_range("log", range.start as u64..range.end as u64).unwrap().unwrap();
    assert!(block == text[range]);
    let read = total(&engine, |shard| shard.dirs[0].read_bytes) as usize;
    assert!(read <= 4 * CHUNK + 16 * KIB && stored.len() > 2 * MIB, "{read} of {}", stored.len());
    for outcome in [engine.get("log"), engine.get_range("log", ..1)] {
        assert_fails(outcome, ErrorKind::Corrupt, &["\"log\"", "checksum"]);
    }
}
