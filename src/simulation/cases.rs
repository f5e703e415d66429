//! Faults aimed at one place, with the exact outcome that each must have.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_lite::future::zip;
use futures_util::future::join_all;

use super::process::Process;
use crate::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use crate::arena::PAGE;
use crate::io::sim::{Crash, Fault, Machine, Step};
use crate::stats::FindingKind::{self, DamagedCopy, LostRecords, TornTail};
use crate::{Config, Engine, Error, ErrorKind, SyncMode};

/// What a get gives.
pub(super) type Answer = Result<Option<Vec<u8>>, ErrorKind>;

pub(super) fn scratch() -> Config {
    Config::new().scratch().dir("/a").shards(1).memory(1 << 20).segment_size(64 << 10)
}

pub(super) fn persistent() -> Config {
    scratch().persistent(SyncMode::Always)
}

pub(super) fn open(machine: &Machine, config: Config) -> Process {
    let mut process = Process::start(machine, config, 1);
    let opened = process.opened();
    process.finish(async |_| opened.await).unwrap();
    process
}

/// Runs `work` on an engine, and gives the machine as it is after a blackout.
pub(super) fn live(machine: &Machine, config: Config, work: impl AsyncFnOnce(&Engine)) -> Machine {
    let mut process = open(machine, config);
    process.finish(work);
    machine.after(Crash::Blackout, 1)
}

/// Runs `work` on an engine, and stops it.
pub(super) fn live_and_stop(
    machine: &Machine,
    config: Config,
    work: impl AsyncFnOnce(&Engine),
) -> Machine {
    let mut process = open(machine, config);
    let stopped = process.stopped();
    process.finish(async |engine| {
        work(engine).await;
        stopped.await.unwrap();
    });
    machine.after(Crash::Blackout, 1)
}

pub(super) fn refusal(machine: &Machine, config: Config) -> Error {
    let mut process = Process::start(machine, config, 1);
    let opened = process.opened();
    process.finish(async |_| opened.await).unwrap_err()
}

/// What crashes leave just after each `step` of a life that runs `work` and stops.
fn crashes_after(
    (step, crash): (Step, Crash),
    machine: &Machine,
    config: Config,
    work: impl AsyncFnOnce(&Engine),
) -> Vec<Machine> {
    let machine = machine.after(Crash::Kill, 1);
    let (mut process, mut left) = (Process::start(&machine, config, 1), Vec::new());
    let (engine, opened, stopped) = (process.engine.clone(), process.opened(), process.stopped());
    let life = async {
        opened.await.unwrap();
        work(&engine).await;
        engine.compact().await.and(stopped.await).unwrap();
    };
    let tries = if crash == Crash::PowerLoss { 60 } else { 1 };
    let _ = process.run(life, &mut |done| {
        left.extend((0..tries).filter(|_| done == step).map(|seed| machine.after(crash, seed)));
        ControlFlow::Continue(())
    });
    assert!(!left.is_empty(), "no {step:?} happened");
    left
}

/// What each kind of crash leaves after each I/O step of a life that runs `work`, and then rests for
/// `rest`. Each comes with what `note` said at that moment.
pub(super) fn crashes_throughout<T: Clone>(
    machine: &Machine,
    config: Config,
    rest: Duration,
    note: impl Fn() -> T,
    work: impl AsyncFnOnce(&Engine),
) -> Vec<(Machine, T)> {
    let (mut process, mut left) = (Process::start(machine, config, 1), Vec::new());
    let (engine, opened) = (process.engine.clone(), process.opened());
    let mut watch = |step| {
        let crashes = [Crash::Kill, Crash::PowerLoss, Crash::Blackout];
        for crash in crashes.into_iter().filter(|_| step != Step::Look) {
            left.push((machine.after(crash, left.len() as u64), note()));
        }
        ControlFlow::Continue(())
    };
    let life = async {
        opened.await.unwrap();
        work(&engine).await;
    };
    let _ = process.run(life, &mut watch);
    let _ = process.rest(rest, &mut watch);
    left.push((machine.after(Crash::Blackout, 1), note()));
    left
}

pub(super) async fn get(engine: &Engine, id: &str) -> Answer {
    engine.get(id).await.map(|it| it.map(|block| block.to_vec())).map_err(|error| error.kind())
}

pub(super) async fn findings(engine: &Engine) -> Vec<FindingKind> {
    engine.stats().await.unwrap().findings.iter().map(|finding| finding.kind).collect()
}

pub(super) fn holds(bytes: impl Into<Vec<u8>>) -> Answer {
    Ok(Some(bytes.into()))
}

pub(super) fn only_segment(machine: &Machine) -> PathBuf {
    let mut paths = machine.files().into_iter().map(|(path, _)| path);
    paths.find(|path| path.starts_with("/a/segments")).unwrap()
}

/// Fails the `nth` chance of `fault`, counting from 1.
pub(super) fn fail_once(machine: &Machine, fault: Fault, nth: usize) {
    let mut chances = 0;
    machine.inject(move |possible, _| {
        chances += usize::from(possible == fault);
        possible == fault && chances == nth
    });
}

#[test]
fn a_failed_write_in_an_eviction_leaves_all_five_victims_usable() {
    for pack_below in [0, 4 << 20] {
        let machine = Machine::new(1);
        live(&machine, scratch().pack_below(pack_below), async |engine| {
            let victims = || (0..5).map(|number| (number.to_string(), vec![number; 200_000]));
            for (id, bytes) in victims() {
                engine.put(id, bytes, MemoryAndDisk).await.unwrap();
            }
            fail_once(&machine, Fault::WriteError, 2);
            let put = engine.put("large", vec![9; 1_000_000], MemoryOnly).await;
            // Packed blocks are written behind, so it may be the flush that meets the failure.
            assert!(put.is_err() || pack_below > 0);
            assert_eq!(put.and(engine.flush().await).unwrap_err().kind(), ErrorKind::Io);
            for (id, bytes) in victims() {
                assert!(get(engine, &id).await == holds(bytes), "block {id}");
                assert!(engine.remove(id).await.unwrap());
            }
            engine.remove("large").await.unwrap();
            assert_eq!(engine.stats().await.unwrap().memory_used, 0);
        });
    }
}

#[test]
fn a_failed_sync_stops_writes_to_its_directory_until_the_next_open() {
    // "b" and "d" belong in the first directory, and "a" in the second.
    let (machine, config) = (Machine::new(1), persistent().dir("/b"));
    let machine = live(&machine, config.clone(), async |engine| {
        engine.put("b", "old", DiskOnly).await.unwrap();
        fail_once(&machine, Fault::SyncError, 1);
        for outcome in [
            engine.put("b", "new", DiskOnly).await,
            engine.put_if_absent("b", "new", DiskOnly).await.map(drop),
        ] {
            assert!(outcome.unwrap_err().to_string().contains("cannot sync"));
        }
        let written = engine.stats().await.unwrap().dirs[0].usage.written_bytes;
        engine.put("d", "moved", DiskOnly).await.unwrap();
        engine.flush().await.unwrap();
        assert_eq!(engine.stats().await.unwrap().dirs[0].usage.written_bytes, written);
        assert_eq!(get(engine, "b").await, holds("old"));
        engine.put("a", "elsewhere", DiskOnly).await.unwrap();
        let dirs = engine.stats().await.unwrap().dirs;
        assert!(dirs[0].failure.is_some() && dirs[1].failure.is_none());
    });
    live(&machine, config, async |engine| {
        assert!([holds("old"), holds("new")].contains(&get(engine, "b").await));
        assert_eq!(get(engine, "a").await, holds("elsewhere"));
        assert_eq!(get(engine, "d").await, holds("moved"));
        engine.put("d", "again", DiskOnly).await.unwrap();
    });
}

#[test]
fn what_an_open_finds_after_a_failed_sync_survives_a_blackout() {
    let config = persistent().direct_io(false);
    for seed in 0..8 {
        let machine = Machine::new(seed);
        let mut process = open(&machine, config.clone());
        process.finish(async |engine| {
            engine.put("block", "old", DiskOnly).await.unwrap();
            fail_once(&machine, Fault::SyncError, 1);
            engine.put("block", "new", DiskOnly).await.unwrap_err();
        });
        // The page cache still shows the put, though the kernel has given up on writing it.
        let mut machine = machine.after(Crash::Kill, seed);
        for _ in 0..2 {
            machine = live(&machine, config.clone(), async |engine| {
                assert_eq!(get(engine, "block").await, holds("new"));
            });
        }
    }
}

#[test]
fn an_index_never_vouches_for_frames_that_are_not_durable() {
    let config = scratch().persistent(SyncMode::OnFlush);
    let (stopped, at_the_cut) = (store_of_one_block(), (Step::Resize, Crash::PowerLoss));
    let replace = async |engine: &Engine| engine.put("hi", "again", DiskOnly).await.unwrap();
    let mut machines = crashes_after(at_the_cut, &stopped, config.clone(), replace);
    let mut killed = crashes_after((Step::Write, Crash::Kill), &stopped, config.clone(), replace);
    // The last two writes are the frame and the index.
    for killed in killed.drain(..).rev().take(2) {
        machines.extend(crashes_after(at_the_cut, &killed, config.clone(), async |_| ()));
    }
    for machine in machines {
        live(&machine, config.clone(), async |engine| {
            assert!([holds("hello"), holds("again")].contains(&get(engine, "hi").await));
        });
    }
}

#[test]
fn a_tombstone_outlives_a_deletion_that_a_kill_left_unsynced() {
    let remove = async |engine: &Engine| assert!(engine.remove("hi").await.unwrap());
    let stopped = store_of_one_block();
    let killed = crashes_after((Step::Delete, Crash::Kill), &stopped, persistent(), remove);
    let puts_segment = only_segment(&stopped);
    let killed = killed.iter().find(|it| only_segment(it) != puts_segment).unwrap();
    for machine in
        crashes_after((Step::Delete, Crash::PowerLoss), killed, persistent(), async |_| ())
    {
        live(&machine, persistent(), async |engine| assert_eq!(get(engine, "hi").await, Ok(None)));
    }
}

#[test]
fn a_full_disk_refuses_puts_opens_after_a_crash_and_recovers_by_itself() {
    let fill = |machine: &Machine| machine.inject(|fault, _| fault == Fault::NoSpace);
    let machine = Machine::new(1);
    let machine = live(&machine, persistent(), async |engine| {
        engine.put("kept", "bytes", DiskOnly).await.unwrap();
        engine.put("removed", "bytes", DiskOnly).await.unwrap();
        fill(&machine);
        let refused = engine.put("large", vec![1; 100_000], DiskOnly).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::DiskFull);
        assert!(engine.remove("removed").await.unwrap());
    });
    // A segment that a crash caught before it had any space.
    machine.overwrite(Path::new("/a/segments/00000001-00000000000000ff-64-0of1.seg"), &[]);
    fill(&machine);
    live(&machine, persistent(), async |engine| {
        assert_eq!(get(engine, "kept").await, holds("bytes"));
        assert_eq!(get(engine, "removed").await, Ok(None));
        machine.inject(|_, _| false);
        engine.put("large", vec![1; 100_000], DiskOnly).await.unwrap();
    });
}

#[test]
fn open_files_stay_bounded() {
    let machine = Machine::new(1);
    let (mut process, mut most) = (open(&machine, persistent().pack_below(0)), 0);
    let (engine, ids) = (process.engine.clone(), || (0..300).map(|id: u32| id.to_string()));
    let work = async {
        let puts = engine.put_many(ids().map(|id| (id.clone(), id)), DiskOnly).await;
        puts.into_iter().for_each(Result::unwrap);
        let gets = join_all(ids().map(async |id| get(&engine, &id).await == holds(id))).await;
        assert!(gets.into_iter().all(|is_right| is_right));
    };
    let _ = process.run(work, &mut |_| {
        most = most.max(machine.open_files());
        ControlFlow::Continue(())
    });
    assert!((8..=20).contains(&most), "{most} files were open at once");
}

/// A store that was killed after three commits, each a frame of three pages.
pub(super) fn three_commits() -> (Machine, PathBuf, Vec<u8>) {
    let machine = Machine::new(1);
    open(&machine, persistent()).finish(async |engine| {
        for (id, bytes) in [("first", "one"), ("second", "two"), ("first", "three")] {
            engine.put(id, bytes, DiskOnly).await.unwrap();
        }
    });
    let machine = machine.after(Crash::Kill, 1);
    let path = only_segment(&machine);
    let bytes = machine.read_file(&path);
    (machine, path, bytes)
}

/// Opens a copy of `machine` in which the segment has `bytes`. Checks that it keeps the early
/// commits, takes a write and stays the same at the next open, and gives "first" and the findings.
fn open_with(machine: &Machine, path: &Path, bytes: &[u8]) -> (Answer, Vec<FindingKind>) {
    let (machine, mut outcome) = (machine.after(Crash::Kill, 1), (Ok(None), Vec::new()));
    machine.overwrite(path, bytes);
    let machine = live(&machine, persistent(), async |engine| {
        outcome = (get(engine, "first").await, findings(engine).await);
        engine.put("third", "four", DiskOnly).await.unwrap();
    });
    live(&machine, persistent(), async |engine| {
        assert_eq!(get(engine, "first").await, outcome.0);
        assert_eq!(get(engine, "second").await, holds("two"));
        assert_eq!(get(engine, "third").await, holds("four"));
        assert_eq!(findings(engine).await, []);
    });
    outcome
}

/// Where the bytes are not zero, the edges of pages, and every `stride` bytes of the padding.
fn offsets(bytes: &[u8], stride: usize) -> impl Iterator<Item = usize> {
    let is_edge = |at: usize| (at + 1) % PAGE <= 2;
    (0..bytes.len()).filter(move |&at| bytes[at] != 0 || is_edge(at) || at % stride == 0)
}

fn cut_the_last_commit(stride: usize) {
    let (machine, path, bytes) = three_commits();
    let (start, body_end) = (6 * PAGE, 7 * PAGE + "three".len());
    for cut in offsets(&bytes[start..9 * PAGE], stride).map(|at| start + at) {
        let expected = holds(if cut < body_end { "one" } else { "three" });
        assert_eq!(open_with(&machine, &path, &bytes[..cut]), (expected, vec![TornTail]), "{cut}");
    }
}

#[test]
fn a_log_cut_in_its_last_record_keeps_every_whole_one() {
    cut_the_last_commit(499);
}

#[test]
fn zeros_or_noise_after_the_log_cost_nothing() {
    let (machine, path, open_log) = three_commits();
    let sealed_log =
        live(&machine.after(Crash::Kill, 1), persistent(), async |_| ()).read_file(&path);
    let mut noise = vec![0; 100_000];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    for log in [&open_log[..9 * PAGE], &open_log, &sealed_log] {
        for len in [1, 511, PAGE, 3 * PAGE + 1, noise.len()] {
            let (first, _) = open_with(&machine, &path, &[log, &vec![0; len]].concat());
            assert_eq!(first, holds("three"));
            let (first, findings) = open_with(&machine, &path, &[log, &noise[..len]].concat());
            assert_eq!(first, holds("three"));
            // Less than a page after an index is never read.
            assert_eq!(findings.is_empty(), log == sealed_log && len < PAGE, "{len}");
            assert!(!findings.contains(&LostRecords), "{len}");
        }
    }
}

#[test]
fn damage_before_the_last_commit_is_not_taken_for_a_torn_tail() {
    let (machine, path, log) = three_commits();
    let second_after_wiping = |pages: &[usize], expected: (Answer, &[FindingKind])| {
        let (machine, mut log) = (machine.after(Crash::Kill, 1), log.clone());
        pages.iter().for_each(|page| log[page * PAGE..][..PAGE].fill(0));
        machine.overwrite(&path, &log);
        live(
            &machine,
            persistent().allow_lost_records(expected.1 == [LostRecords]),
            async |engine| {
                assert_eq!((get(engine, "second").await, &findings(engine).await[..]), expected);
                assert_eq!(get(engine, "first").await, holds("three"));
            },
        );
    };
    second_after_wiping(&[3], (holds("two"), &[DamagedCopy]));
    second_after_wiping(&[4], (Err(ErrorKind::Corrupt), &[]));
    second_after_wiping(&[3, 5], (Ok(None), &[LostRecords]));
}

#[test]
fn a_store_whose_segment_loses_its_end_or_vanishes_stays_shut_until_the_loss_is_accepted() {
    let for_repair = || persistent().allow_lost_records(true);
    let (crashed, path, open_log) = three_commits();
    let (without_power, zeroed_commits) =
        (crashed.after(Crash::Blackout, 1), [&open_log[..3 * PAGE], &[0; 9 * PAGE]].concat());
    let recovered = live(&crashed.after(Crash::Kill, 1), persistent(), async |_| ());
    let log = recovered.read_file(&path);
    let stopped = store_of_one_block();
    let zeroed_end = [&log[..6 * PAGE], &[0; 4 * PAGE]].concat();
    let noisy_end = [&log[..6 * PAGE], &[7; 4 * PAGE]].concat();
    for (machine, contents) in [
        (&crashed, None),
        (&crashed, Some(&[][..])),
        (&crashed, Some(&open_log[..5 * PAGE])),
        (&crashed, Some(&zeroed_commits)),
        (&without_power, Some(&open_log[..3 * PAGE])),
        (&stopped, None),
        (&stopped, Some(&[0; 4 * PAGE])),
        (&recovered, Some(&log[..3 * PAGE])),
        (&recovered, Some(&log[..4 * PAGE + 1])),
        (&recovered, Some(&zeroed_end)),
        (&recovered, Some(&noisy_end)),
    ] {
        let (mut machine, orphan) =
            (machine.after(Crash::Kill, 1), Path::new("/a/00/00000001-00000000000000ff.blk"));
        match contents {
            Some(contents) => machine.overwrite(&path, contents),
            None => machine.delete(&path),
        }
        machine.mount(orphan.parent().unwrap());
        machine.overwrite(orphan, b"all that is left of a block");
        assert_eq!(refusal(&machine, persistent()).kind(), ErrorKind::Corrupt);
        assert!(contents.is_none_or(|contents| machine.read_file(&path) == contents));
        for crashed in
            crashes_after((Step::Delete, Crash::Kill), &machine, for_repair(), async |engine| {
                engine.put("new", "", DiskOnly).await.unwrap()
            })
        {
            assert_eq!(refusal(&crashed, persistent()).kind(), ErrorKind::Corrupt);
        }
        for _ in 0..2 {
            machine = live(&machine, for_repair(), async |engine| {
                engine.compact().await.unwrap();
                assert!(findings(engine).await.contains(&LostRecords));
            });
        }
        assert!(machine.files().iter().any(|(path, _)| path == orphan));
        machine =
            live(&machine, for_repair(), async |engine| drop(engine.repair(|_| ()).await.unwrap()));
        live(&machine, persistent(), async |engine| {
            assert_eq!(findings(engine).await, []);
            engine.compact().await.unwrap();
            assert!(machine.files().iter().all(|(path, _)| path != orphan));
        });
    }
}

fn flip_each_byte(stride: usize) {
    let (machine, config) = (Machine::new(1), persistent().pack_below(10));
    let blocks = [("replaced", "new"), ("packed", "bytes"), ("filed", "in a file of its own")];
    let mut process = open(&machine, config.clone());
    let stopped = process.stopped();
    process.finish(async |engine| {
        engine.put_many([("replaced", "old"), ("removed", "old")], DiskOnly).await;
        engine.remove("removed").await.unwrap();
        engine.put_many(blocks, DiskOnly).await;
        stopped.await.unwrap();
    });
    for (path, _) in machine.files() {
        for at in offsets(&machine.read_file(&path), stride) {
            let damaged = machine.after(Crash::Blackout, 1);
            damaged.flip(&path, at as u64, at as u8 % 8);
            live(&damaged, config.clone(), async |engine| {
                let mut corrupt = 0;
                for (id, bytes) in blocks {
                    match get(engine, id).await {
                        Err(ErrorKind::Corrupt) => corrupt += 1,
                        answer => assert_eq!(answer, holds(bytes), "byte {at} of {path:?}"),
                    }
                }
                assert!(corrupt <= 1, "byte {at} of {path:?}");
                assert_eq!(get(engine, "removed").await, Ok(None), "byte {at} of {path:?}");
                assert_eq!(engine.verify(|_| ()).await.unwrap().damaged.len(), corrupt);
            });
        }
    }
}

#[test]
fn a_flipped_byte_costs_one_block_at_most() {
    flip_each_byte(499);
}

#[test]
#[ignore = "cuts and flips at every byte of the padding too"]
fn every_offset() {
    cut_the_last_commit(1);
    flip_each_byte(1);
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let (machine, ..) = three_commits();
    let path = Path::new("/a/manifest.1");
    let mut manifest = machine.read_file(path);
    manifest[16] = 3;
    let checksum = crc_fast::crc32_iscsi(&manifest[16..]);
    manifest[12..16].copy_from_slice(&checksum.to_le_bytes());
    machine.overwrite(path, &manifest);
    let contents = || machine.files().iter().map(|it| machine.read_file(&it.0)).collect::<Vec<_>>();
    let (before, mut process) = (contents(), Process::start(&machine, persistent(), 1));
    let opened = process.opened();
    assert_eq!(process.finish(async |_| opened.await).unwrap_err().kind(), ErrorKind::Unsupported);
    assert!(contents() == before);
}

/// The example in `docs/format.md`.
fn store_of_one_block() -> Machine {
    live_and_stop(&Machine::new(1), persistent(), async |engine| {
        engine.put("hi", "hello", DiskOnly).await.unwrap()
    })
}

#[test]
fn the_documented_example_has_the_documented_bytes() {
    let machine = store_of_one_block();
    let (_, example) = include_str!("../../docs/format.md").split_once("## Example").unwrap();
    let path = only_segment(&machine);
    assert!(example.contains(path.file_name().unwrap().to_str().unwrap()), "{path:?}");
    let bytes = machine.read_file(&path);
    assert_eq!(bytes.len(), 4 * PAGE);
    for line in example.split("```").nth(1).unwrap().trim().lines() {
        let offset = usize::from_str_radix(&line[..4], 16).unwrap();
        for (shown, byte) in line[4..50].split_whitespace().zip(&bytes[offset..]) {
            assert!(shown == "xx" || shown == format!("{byte:02x}"), "{line}");
        }
    }
}

#[test]
fn an_unreadable_sector_of_a_sealed_segment_costs_at_most_its_block_and_is_repaired() {
    let (machine, ids) = (Machine::new(1), ["a", "b", "c"]);
    let mut process = open(&machine, persistent());
    let stopped = process.stopped();
    process.finish(async |engine| {
        for id in ids {
            engine.put(id, id.repeat(PAGE), DiskOnly).await.unwrap();
        }
        stopped.await.unwrap();
    });
    let is_segment = |(path, _): &(PathBuf, u64)| path.starts_with("/a/segments");
    let (path, len) = machine.files().into_iter().find(is_segment).unwrap();
    let mut lost_in_all = 0;
    for offset in (0..len).step_by(PAGE) {
        let machine = machine.after(Crash::Kill, 1);
        machine.spoil_sector(&path, offset);
        open(&machine, persistent()).finish(async |engine| {
            let lost = engine.verify(|_| ()).await.unwrap();
            assert_eq!(lost.damaged.len() + lost.findings.len().min(1), 1, "at {offset}: {lost:?}");
            lost_in_all += lost.damaged.len();
            engine.repair(|_| ()).await.unwrap();
            for error in &lost.damaged {
                assert!(engine.remove(error.block().unwrap()).await.unwrap(), "a repair keeps it");
            }
            let after = engine.verify(|_| ()).await.unwrap();
            assert!(
                after.damaged.is_empty() && after.findings.is_empty(),
                "at {offset}: {after:?}"
            );
            let kept = engine.list("").await.unwrap();
            assert_eq!(kept.len(), ids.len() - lost.damaged.len());
            for id in kept {
                assert_eq!(get(engine, id.as_str()).await, holds(id.as_str().repeat(PAGE)));
            }
        });
    }
    assert_eq!(lost_in_all, ids.len());
}

#[test]
fn an_unreadable_index_does_not_revive_a_torn_put() {
    let machine = live(&Machine::new(1), persistent(), async |engine| {
        for value in ["1", "2"] {
            engine.put("a", value.repeat(PAGE), DiskOnly).await.unwrap();
        }
    });
    let segment =
        || machine.files().into_iter().find(|it| it.0.starts_with("/a/segments")).unwrap();
    let (path, _) = segment();
    let torn = machine.read_file(&path).chunks(PAGE).position(|page| page == [b'2'; PAGE]).unwrap();
    machine.flip(&path, (torn * PAGE) as u64, 0);
    open(&machine, persistent()).finish(async |engine| {
        assert_eq!(get(engine, "a").await, holds("1".repeat(PAGE)));
    });

    let spoilt = machine.after(Crash::Kill, 1);
    spoilt.spoil_sector(&path, segment().1 - 1);
    assert_eq!(refusal(&spoilt, persistent()).kind(), ErrorKind::Io);
}

#[test]
fn zeros_written_ahead_never_land_on_a_later_write() {
    let config = persistent().segment_size(4 << 20);
    let large = || (0..3).map(|number| (number.to_string(), vec![7; 600_000]));
    for seed in 0..12 {
        let machine = live(&Machine::new(seed), config.clone(), async |engine| {
            for _ in 0..3 {
                // The read delays the large puts until the small one's commit is under way.
                let late = async {
                    get(engine, "0").await.unwrap();
                    engine.put_many(large(), DiskOnly).await
                };
                let (small, late) = zip(engine.put("small", "bytes", DiskOnly), late).await;
                late.into_iter().chain([small]).for_each(Result::unwrap);
            }
        });
        live(&machine, config.clone(), async |engine| {
            for (id, bytes) in large() {
                assert!(get(engine, &id).await == holds(bytes));
            }
        });
    }
}
