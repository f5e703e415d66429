//! What an engine takes from its process: CPU time, descriptors and resident memory.

use std::io::Write;
use std::time::Duration;
use std::{fs, thread};

use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use blockyard::SyncMode;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::child::isolated;
use crate::support::*;

/// The context switches and CPU time of each thread but the calling one.
fn activity() -> Vec<String> {
    let own = rustix::thread::gettid().as_raw_nonzero().to_string();
    let threads =
        fs::read_dir("/proc/self/task").unwrap().flatten().filter(|it| it.file_name() != *own);
    let describe = |thread: fs::DirEntry| {
        let read = |file| fs::read_to_string(thread.path().join(file)).ok();
        let (status, stat) = (read("status")?, read("stat")?);
        let switches = status
            .lines()
            .filter(|line| line.starts_with("Name") || line.contains("ctxt_switches"));
        let user_and_system_time = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
        Some(Vec::from_iter(switches.chain(user_and_system_time)).join(" "))
    };
    threads.filter_map(describe).collect()
}

#[test]
fn an_idle_engines_threads_never_run() {
    isolated(|dir| {
        let interval = SyncMode::Interval(Duration::from_millis(10));
        let engines = BACK_ENDS.map(|io| {
            let scratch = small().dir(dir.join(format!("{io:?}"))).io(io);
            [open(scratch.clone()), open(scratch.persistent(interval))]
        });
        for engine in engines.as_flattened() {
            put_blocks(engine, 0..200, 64 * KIB, MemoryAndDisk);
            assert_blocks(engine, 0..200, 64 * KIB);
        }
        // The first seconds may see the end of that work.
        let sleeps_for_a_second = |_| {
            let before = activity();
            thread::sleep(Duration::from_secs(1));
            before.iter().any(|thread| thread.contains("blockyard-1")) && activity() == before
        };
        thread::sleep(Duration::from_millis(200));
        assert!((0..20).any(sleeps_for_a_second), "{:#?}", activity());
    });
}

fn limit_descriptors(limit: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
}

#[test]
#[ignore = "slow"]
fn a_store_of_100_000_blocks_needs_few_descriptors() {
    isolated(|dir| {
        limit_descriptors(256);
        let config =
            small().dir(dir).persistent(SyncMode::OnFlush).segment_size(64 << 10).pack_below(4096);
        let (packed, filed) = (0..99_500, 99_500..100_000);
        let engine = open(config.clone());
        put_blocks(&engine, packed.clone(), 200, DiskOnly);
        put_blocks(&engine, filed.clone(), 4096, DiskOnly);
        engine.stop().unwrap();
        assert!(files_ending(dir, "seg").len() > 256);

        let engine = open(config.shards(3));
        // In strides, so that each batch of reads needs more segments than may be open.
        assert_blocks(&engine, packed.clone().map(|number| number * 211 % packed.end), 200);
        assert_blocks(&engine, filed, 4096);
        engine.stop().unwrap();
    });
}

#[test]
fn a_caller_reads_segments_that_cannot_all_stay_open_without_the_shard() {
    isolated(|dir| {
        limit_descriptors(64);
        let engine = open(small().dir(dir).shards(1).segment_size(64 << 10));
        put_blocks(&engine, 0..200, 16 * KIB, DiskOnly);
        engine.flush().unwrap();
        assert!(files_ending(dir, "seg").len() > 64);
        assert_blocks(&engine, 0..200, 16 * KIB);
        let _thaw = freeze(&engine, 0);
        (0..200).for_each(|it| assert_holds(&engine, &block_id(it), &payload(it, 16 * KIB)));
    });
}

#[test]
fn many_reads_at_once_in_sparks_layout_need_few_descriptors() {
    isolated(|dir| {
        limit_descriptors(256);
        let engine = open(small().dir(dir).pack_below(0));
        put_blocks(&engine, 0..1000, KIB, DiskOnly);
        assert_blocks(&engine, 0..1000, KIB);
    });
}

/// Each reader must still give the version that it opened, after all have been replaced.
fn stall_readers(pack_below: u64) {
    isolated(|dir| {
        limit_descriptors(256);
        let engine = open(small().dir(dir).pack_below(pack_below));
        put_blocks(&engine, 0..400, 8 * KIB, DiskOnly);
        let readers = Vec::from_iter((0..400).map(|number| engine.reader(block_id(number))));
        put_blocks(&engine, 0..400, 9 * KIB, DiskOnly);
        assert_blocks(&engine, 0..400, 9 * KIB);
        for (number, reader) in readers.into_iter().enumerate() {
            let chunk = reader.unwrap().unwrap().next_chunk().unwrap();
            assert!(chunk == Some(payload(number, 8 * KIB)));
        }
    });
}

#[test]
fn stalled_readers_need_few_descriptors() {
    stall_readers(4096);
}

#[test]
fn stalled_readers_in_sparks_layout_need_few_descriptors() {
    stall_readers(0);
}

#[test]
fn stalled_writers_need_few_descriptors() {
    isolated(|dir| {
        limit_descriptors(64);
        let engine = open(small().dir(dir).pack_below(4096));
        let start = |number| {
            let mut writer = engine.writer(block_id(number), DiskOnly).unwrap();
            writer.write_all(&payload(number, MIB + 1)).unwrap();
            writer
        };
        let writers = Vec::from_iter((0..80).map(start));
        writers.into_iter().for_each(|writer| writer.commit().unwrap());
        assert_blocks(&engine, 0..80, MIB + 1);
    });
}

#[test]
#[ignore = "slow"]
fn the_buffers_of_stalled_writers_are_bounded() {
    isolated(|dir| {
        let (data, before) = (payload(0, 3 * MIB + 5), memory_figure("VmRSS"));
        let engine = open(small().dir(dir).memory(32 << 20));
        let start = |number: usize| {
            let mut writer = engine.writer(block_id(number), DiskOnly).unwrap();
            data.chunks(1000 << (number % 12)).for_each(|it| writer.write_all(it).unwrap());
            writer
        };
        let writers = thread::scope(|scope| {
            let threads = Vec::from_iter((0..200).map(|number| scope.spawn(move || start(number))));
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        let (peak, counted) =
            (memory_figure("VmHWM") - before, engine.stats().unwrap().writer_bytes);
        assert!(peak < 100 * MIB && counted > 8 << 20, "{} MiB, {counted} counted", peak / MIB);
        writers.into_iter().for_each(|writer| writer.commit().unwrap());
        (0..200).for_each(|number| assert_holds(&engine, &block_id(number), &data));
        wait_until(|| engine.stats().unwrap().writer_bytes == 0);
    });
}

#[test]
fn an_engine_gives_back_its_descriptors_and_threads() {
    isolated(|dir| {
        let count = |folder| fs::read_dir(folder).unwrap().count();
        let in_use = || (count("/proc/self/fd"), count("/proc/self/task"));
        let use_engines = || {
            for io in BACK_ENDS {
                let engine = open(small().dir(dir).io(io).pack_below(4096));
                put_blocks(&engine, 0..10, KIB, DiskOnly);
                engine
                    .writer("dropped", DiskOnly)
                    .unwrap()
                    .write_all(&payload(0, 3 * MIB))
                    .unwrap();
            }
        };
        use_engines();
        let (descriptors, threads) = in_use();
        (0..5).for_each(|_| use_engines());
        wait_until(|| in_use().0 <= descriptors && in_use().1 <= threads);
    });
}

/// Writes as fast as the engine admits blocks, and compares the peak with what it may take.
fn flood(blocks: usize, size: usize) {
    const BUDGET: usize = 64 * MIB;
    // The I/O buffers, the queue and the warm pages, at their documented bounds.
    const PER_SHARD: usize = 54 * MIB;
    const PER_BLOCK_ON_DISK: usize = 128;
    isolated(|dir| {
        let before = memory_figure("VmRSS");
        let engine =
            open(blockyard::Config::new().scratch().dir(dir).shards(2).memory(BUDGET as u64));
        for start in (0..blocks).step_by(10_000) {
            put_blocks(&engine, start..blocks.min(start + 10_000), size, MemoryAndDisk);
        }
        engine.flush().unwrap();
        let peak = memory_figure("VmHWM") - before;
        let allowed = BUDGET + 2 * PER_SHARD + blocks * PER_BLOCK_ON_DISK;
        assert!(peak <= allowed, "{} MiB, where {} are allowed", peak / MIB, allowed / MIB);
        assert!(total(&engine, |shard| shard.disk_blocks) > blocks as u64 / 2);
        assert_blocks(&engine, (0..blocks).step_by(97), size);
    });
}

#[test]
#[ignore = "slow"]
fn resident_memory_is_bounded_under_a_flood_of_tiny_blocks() {
    flood(500_000, 100);
}

#[test]
#[ignore = "slow"]
fn resident_memory_is_bounded_under_a_flood_of_large_blocks() {
    flood(1024, MIB);
}

#[test]
#[ignore = "slow"]
fn freed_memory_stays_within_the_budget_and_returns_to_the_kernel_once_idle() {
    const BUDGET: usize = 256 * MIB;
    isolated(|dir| {
        let engine =
            open(blockyard::Config::new().scratch().dir(dir).shards(2).memory(BUDGET as u64));
        let (before, data) = (memory_figure("VmRSS"), payload(0, MIB));
        // The first shard sleeps on its spare memory while the second fills the budget.
        for shard in 0..2 {
            let ids: Vec<_> = ids_on(&engine, shard).take(250).collect();
            ids.iter().for_each(|id| engine.put(id, data.clone(), MemoryAndDisk).unwrap());
            ids.iter().for_each(|id| assert!(engine.remove(id).unwrap()));
        }
        assert!(memory_figure("VmHWM") < before + BUDGET + 64 * MIB);
        wait_until(|| memory_figure("VmRSS") < before + 32 * MIB);
    });
}

#[test]
#[ignore = "slow"]
fn resident_memory_is_bounded_when_large_blocks_take_the_place_of_tiny_ones() {
    const BUDGET: usize = 128 * MIB;
    const TINY: usize = 420_000;
    isolated(|dir| {
        let allowed = memory_figure("VmRSS") + BUDGET + BUDGET / 4;
        let engine =
            open(blockyard::Config::new().scratch().dir(dir).shards(2).memory(BUDGET as u64));
        for start in (0..TINY).step_by(10_000) {
            put_blocks(&engine, start..start + 10_000, 50, MemoryOnly);
        }
        // These are the last to have come, so they outlive a move to a smaller table.
        let kept = TINY - 100..TINY;
        for number in TINY..TINY + 2 * BUDGET / MIB {
            put_blocks(&engine, number..number + 1, MIB, MemoryOnly);
            assert_blocks(&engine, kept.clone(), 50);
        }
        let has_settled = |_| {
            thread::sleep(Duration::from_millis(10));
            memory_figure("VmRSS") <= allowed
        };
        assert!((0..1000).any(has_settled), "{} MiB", memory_figure("VmRSS") / MIB);
        remove_all(&engine);
        assert_eq!(engine.stats().unwrap().memory_used, 0);
    });
}

#[test]
#[ignore = "slow"]
fn removed_blocks_leave_no_memory_behind() {
    isolated(|dir| {
        let engine = open(blockyard::Config::new().scratch().dir(dir).shards(2).memory(512 << 20));
        // This touches the I/O buffers, which stay.
        put_blocks(&engine, 0..64, MIB, DiskOnly);
        let before = memory_figure("VmRSS");
        for start in (0..1_000_000).step_by(10_000) {
            put_blocks(&engine, start..start + 5000, 64, MemoryOnly);
            put_blocks(&engine, start + 5000..start + 10_000, 64, DiskOnly);
        }
        assert!(memory_figure("VmRSS") > before + 120 * MIB);
        remove_all(&engine);
        wait_until(|| memory_figure("VmRSS") < before + 40 * MIB);
    });
}

#[test]
#[ignore = "slow"]
fn small_blocks_that_outlive_their_neighbours_move_together() {
    let sandbox = Sandbox::new();
    let (engine, blocks) = (open(sandbox.scratch().memory(64 << 20)), 60_000);
    put_blocks(&engine, 0..blocks, 500, MemoryOnly);
    let used = || engine.stats().unwrap().memory_used;
    let full = used();
    for number in (0..blocks).filter(|number| number % 5 != 0) {
        assert!(engine.remove(block_id(number)).unwrap());
    }
    wait_until(|| used() < full / 4);
    assert_blocks(&engine, (0..blocks).step_by(5), 500);
}

#[test]
#[ignore = "slow"]
fn the_index_takes_under_100_bytes_for_a_digest_and_goes_at_stop() {
    isolated(|dir| {
        let (engine, mut random) = (open(small().dir(dir)), fastrand::Rng::with_seed(1));
        let mut put = |count| {
            for _ in 0..count {
                let digest = format!("{:032x}{:032x}", random.u128(..), random.u128(..));
                engine.put(digest, "", DiskOnly).unwrap();
            }
            engine.flush().unwrap();
            memory_figure("VmRSS")
        };
        let (before, after) = (put(200_000), put(600_000));
        assert!(after - before < 100 * 600_000, "{} bytes each", (after - before) / 600_000);
        engine.stop().unwrap();
        assert!(memory_figure("VmRSS") < before);
    });
}

#[test]
#[ignore = "slow"]
fn many_shards_share_their_buffers_and_give_them_back() {
    isolated(|dir| {
        let before = memory_figure("RssAnon");
        let engine = open(small().dir(dir).shards(32));
        for first in (0..4096).step_by(256) {
            put_blocks(&engine, first..first + 256, 64 * KIB, DiskOnly);
        }
        for number in 0..4096 {
            assert_holds(&engine, &block_id(number), &payload(number, 64 * KIB));
        }
        let growth = || memory_figure("RssAnon").saturating_sub(before);
        assert!(growth() < 200 * MIB, "{} MiB", growth() / MIB);
        wait_until(|| growth() < 64 * MIB);
    });
}
