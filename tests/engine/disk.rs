//! Where bytes go, how many are read, and how much space they take.

use std::io::{self, Write};

use blockyard::StorageLevel::{DiskOnly, MemoryOnly};
use blockyard::blocking::Engine;
use blockyard::stats::IoPath;
use blockyard::{Config, IoMode, SyncMode};

use crate::support::*;

#[test]
fn with_four_directories_and_two_shards_each_directory_has_one_writer() {
    let sandbox = Sandbox::new();
    let dirs = ["a", "b", "c", "d"].map(|name| sandbox.join(name));
    let engine = open(small().dirs(&dirs).pack_below(8 << 10).persistent(SyncMode::OnFlush));
    put_blocks(&engine, 0..400, KIB, DiskOnly);
    put_blocks(&engine, 400..440, 10 * KIB, DiskOnly);
    engine.flush().unwrap();
    let stats = engine.stats().unwrap();
    let mut dirs_of_shard = [0; 2];
    for (index, dir) in stats.dirs.iter().enumerate() {
        let has_written = |shard: &usize| stats.shards[*shard].dirs[index].written_bytes > 0;
        let [writer] = Vec::from_iter((0..2).filter(has_written))[..] else { panic!("{stats:?}") };
        dirs_of_shard[writer] += 1;
        // A segment's name says who wrote it, whatever the counters do.
        let (segments, suffix) = (files_ending(&dir.path, "seg"), format!("-{writer}of2.seg"));
        assert!(
            segments.iter().all(|path| path.to_str().unwrap().ends_with(&suffix)),
            "{segments:?}"
        );
        assert!(!segments.is_empty() && !files_ending(&dir.path, "blk").is_empty());
    }
    assert_eq!(dirs_of_shard, [2, 2]);
}

#[test]
fn the_stats_say_which_io_path_was_chosen() {
    let sandbox = Sandbox::new();
    let stats = open(sandbox.scratch().io(IoMode::Blocking).direct_io(false)).stats().unwrap();
    assert_eq!(
        (stats.io, stats.io_fallback, stats.dirs[0].direct_io),
        (IoPath::Blocking, None, false)
    );
    let stats = open(sandbox.scratch()).stats().unwrap();
    let has_uring = Engine::open(sandbox.scratch().io(IoMode::Uring)).is_ok();
    assert_eq!((stats.io == IoPath::Uring, stats.io_fallback.is_none()), (has_uring, has_uring));
}

#[test]
fn only_small_synced_puts_have_their_space_written_twice() {
    let times_written = |sync, size: usize| {
        let sandbox = Sandbox::new();
        let engine = open(sandbox.scratch().persistent(sync).shards(1));
        for number in 0..100 {
            put_blocks(&engine, number..number + 1, size, DiskOnly);
            engine.flush().unwrap();
        }
        assert_blocks(&engine, 0..100, size);
        // A commit has two pages of headers.
        let written = engine.stats().unwrap().dirs[0].usage.written_bytes;
        (written as f64 / (100 * (size + 8 * KIB)) as f64).round() as u32
    };
    let filesystem = rustix::fs::statfs(Sandbox::new().path()).unwrap().f_type;
    let is_blanked = [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC]
        .map(|magic| magic as rustix::fs::FsWord)
        .contains(&filesystem);
    assert_eq!(times_written(SyncMode::Always, 4 * KIB), if is_blanked { 2 } else { 1 });
    assert_eq!(times_written(SyncMode::Always, 300 * KIB), 1);
    assert_eq!(times_written(SyncMode::OnFlush, 4 * KIB), 1);
}

fn bytes_read_by(engine: &Engine, read: impl FnOnce()) -> usize {
    let so_far = || engine.stats().unwrap().dirs[0].usage.read_bytes as usize;
    let before = so_far();
    read();
    so_far() - before
}

#[test]
fn a_read_fetches_little_more_than_it_returns() {
    let sandbox = Sandbox::new();
    let sizes = [4 * KIB, 3 * MIB, 20 * MIB];
    let engine = open(sandbox.persistent().persistent(SyncMode::OnFlush));
    // These leave the next body in the middle of a page, unless it is aligned.
    put_blocks(&engine, 10..20, 5000, DiskOnly);
    (0..3).for_each(|number| put_blocks(&engine, number..number + 1, sizes[number], DiskOnly));
    drop(engine);

    let engine = open(sandbox.persistent());

    assert_eq!(bytes_read_by(&engine, || assert_blocks(&engine, [0], 4 * KIB)), 4 * KIB);
    for number in [1, 2] {
        let (start, data) = (2 * MIB + 1000, payload(number, sizes[number]));
        let fetched = bytes_read_by(&engine, || {
            let block = engine.get_range(block_id(number), start as u64..start as u64 + 100);
            assert!(block.unwrap().unwrap() == data[start..][..100]);
        });
        assert!((100..=80 * KIB).contains(&fetched), "{fetched} bytes for 100 of block {number}");
    }
}

#[test]
fn a_block_far_beyond_memory_streams_in_and_out() {
    let sandbox = Sandbox::new();
    let config = sandbox.persistent().memory(64 << 10).max_get_size(1 << 20);
    let data = payload(0, 48 * MIB + 1);
    let mut writer =
        open(config.clone()).writer("vast", blockyard::StorageLevel::MemoryAndDisk).unwrap();
    data.chunks(700_001).for_each(|piece| writer.write_all(piece).unwrap());
    writer.commit().unwrap();
    let mut copy = Vec::new();
    io::copy(&mut open(config.shards(3)).reader("vast").unwrap().unwrap(), &mut copy).unwrap();
    assert!(copy == data);
}

/// The old values share segments with blocks that stay, so they are still in the files while the
/// segments that record their removal become garbage.
#[test]
fn a_removed_or_replaced_value_does_not_come_back() {
    let sandbox = Sandbox::new();
    let config = sandbox.scratch().persistent(SyncMode::OnFlush).segment_size(64 << 10);
    let mut engine = open(config.clone());
    let churn = |engine: &Engine| {
        for round in 0..100 {
            engine.put(format!("churn-{}", round % 4), payload(0, 30 * KIB), DiskOnly).unwrap();
        }
    };
    put_blocks(&engine, 0..200, 2000, DiskOnly);
    churn(&engine);
    for number in (0..200).step_by(10) {
        assert!(engine.remove(block_id(number)).unwrap());
        engine.put(block_id(number + 1), "gone at the next open", MemoryOnly).unwrap();
    }
    let kept = || (0..200).filter(|number| number % 10 > 1);
    for shards in [2, 3, 1, 2] {
        churn(&engine);
        engine.compact().unwrap();
        assert_ne!(total(&engine, |shard| shard.compactions), 0);
        engine.stop().unwrap();
        engine = open(config.clone().shards(shards));
        assert_eq!(engine.list("block-").unwrap().len(), kept().count());
        assert_blocks(&engine, kept(), 2000);
    }
}

#[test]
#[ignore = "slow"]
fn allocated_space_follows_live_bytes() {
    const SEGMENT: usize = MIB;
    const SIZE: usize = 16 * KIB;
    for sync in [None, Some(SyncMode::OnFlush)] {
        let sandbox = Sandbox::new();
        let config = sandbox.scratch().segment_size(SEGMENT as u64);
        let engine = open(sync.into_iter().fold(config, Config::persistent));
        // Each shard has the garbage that is tolerated and two open segments. The rest is the reserve.
        let slack = 2 * 3 * SEGMENT + 2 * SEGMENT;
        for end in (1000..=10_000).step_by(1000) {
            put_blocks(&engine, end - 1000..end, SIZE, DiskOnly);
            for number in (end - 1000..end).filter(|number| number % 100 != 0) {
                engine.remove(block_id(number)).unwrap();
            }
            // Nothing asks for compaction: it must come by itself.
            wait_until(|| allocated_bytes(sandbox.path()) <= 2 * (end / 100) * SIZE + slack);
        }
        assert_blocks(&engine, (0..10_000).step_by(100), SIZE);
        put_blocks(&engine, 0..4, 5 * MIB, DiskOnly);
        remove_all(&engine);
        wait_until(|| allocated_bytes(sandbox.path()) <= slack);
    }
}

#[test]
fn a_store_that_is_opened_for_each_put_does_not_pile_up_files() {
    let sandbox = Sandbox::new();
    let config = sandbox.persistent().shards(1).segment_size(64 << 20);
    for number in 0..60 {
        put_blocks(&open(config.clone()), number..number + 1, 100, DiskOnly);
    }
    let segments = files_ending(sandbox.path(), "seg").len();
    assert!(segments <= 8, "{segments} segments");
    assert_blocks(&open(config), 0..60, 100);
}

#[test]
fn blocks_of_any_size_fill_four_fifths_of_a_quota() {
    const QUOTA: usize = 24 * MIB;
    for size in [2048, 2049, 4097, 5000, 8193, 68 * KIB] {
        let sandbox = Sandbox::new();
        let config = sandbox.persistent().shards(1).persistent(SyncMode::OnFlush);
        let (engine, count) = (open(config.disk_quota(QUOTA as u64)), QUOTA / 5 * 4 / size + 1);
        put_blocks(&engine, 0..count, size, DiskOnly);
        assert_blocks(&engine, (0..count).step_by(97), size);
    }
}

#[test]
fn claims_for_tiny_puts_do_not_cut_segments_short() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().shards(1).segment_size(MIB as u64));
    (0..20_000).for_each(|it| engine.put(block_id(it), payload(it, 100), DiskOnly).unwrap());
    let segments = files_ending(sandbox.path(), "seg").len();
    assert!(segments <= 6, "{segments} segments");
}

#[test]
fn only_a_store_of_format_2_has_short_headers() {
    let has_short_header = |config: fn(Config) -> Config| {
        let sandbox = Sandbox::new();
        put_blocks(&open(config(sandbox.persistent())), 0..1, 100, DiskOnly);
        let segment = std::fs::read(&files_ending(sandbox.path(), "seg")[0]).unwrap();
        segment[28] & 64 != 0
    };
    assert!(!has_short_header(|config| config));
    assert!(has_short_header(|config| config.cache(64 << 20)));
}
