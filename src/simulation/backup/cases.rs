//! Crashes and faults aimed at a backup, with the exact outcome that each must have.

use std::cell::Cell;
use std::ops::{ControlFlow, Range};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, yield_now, zip};
use futures_util::FutureExt;

use super::{Blocks, DEST, back_up, backup_config, restore};
use crate::StorageLevel::DiskOnly;
use crate::io::sim::{Crash, Fault, Machine};
use crate::simulation::cases::{crashes_throughout, live_and_stop, open, persistent};
use crate::{Config, Engine, ErrorKind, SyncMode};

fn config() -> Config {
    persistent().pack_below(100_000)
}

/// The second has a table of checksums, and the third a blob file.
fn bytes(number: usize, round: u8) -> Vec<u8> {
    vec![round; [9000, 70_000, 110_000][number % 3]]
}

async fn put_all(engine: &Engine, numbers: Range<usize>, round: u8) {
    for number in numbers {
        engine.put(number.to_string(), bytes(number, round), DiskOnly).await.unwrap();
    }
}

fn blocks(numbers: Range<usize>, round: u8) -> Blocks {
    numbers.map(|number| (number.to_string(), (bytes(number, round), Vec::new()))).collect()
}

/// Opens the store, runs `work`, backs it up and stops.
fn backed_up(machine: &Machine, work: impl AsyncFnOnce(&Engine)) -> Machine {
    let machine = machine.after(Crash::Kill, 1);
    live_and_stop(&machine, config(), async |engine| {
        work(engine).await;
        back_up(engine, &machine).await.unwrap();
    })
}

fn leftovers(machine: &Machine) -> Vec<PathBuf> {
    let is_ours = |path: &PathBuf| {
        let kinds = ["seg", "blk", "sealed", "0", "1"];
        path.starts_with(DEST) && path.extension().is_some_and(|it| kinds.iter().all(|&k| it != k))
    };
    machine.files().into_iter().map(|(path, _)| path).filter(is_ours).collect()
}

/// Crashes at each step of a backup of `new`, where there was one of `old`.
fn crash_throughout(machine: &Machine, old: Option<Blocks>, new: Blocks) {
    let has_returned = Cell::new(false);
    let work = async |engine: &Engine| {
        back_up(engine, machine).await.unwrap();
        has_returned.set(true);
    };
    let crashes =
        crashes_throughout(machine, config(), Duration::ZERO, || has_returned.get(), work);
    for (number, (machine, has_returned)) in crashes.into_iter().enumerate() {
        let found = restore(&machine, true).map_err(|error| error.kind());
        let is_old = found == old.clone().ok_or(ErrorKind::NoStore);
        assert!(found.as_ref() == Ok(&new) || (is_old && !has_returned), "crash {number}");
        assert!(restore(&machine, false).map_err(|error| error.kind()) == found);
        if found.is_ok() && number % 4 == 0 {
            let opened = live_and_stop(&machine, backup_config(), async |_| ());
            assert_eq!(leftovers(&opened), [""; 0].map(PathBuf::from));
        }
        if number % 2 == 0 {
            let again = backed_up(&machine, async |_| ());
            assert!(restore(&again, true).unwrap() == new && leftovers(&again).is_empty());
        }
    }
}

#[test]
fn a_first_backup_is_no_store_until_it_is_whole() {
    let machine = live_and_stop(&Machine::new(1), config(), async |it| put_all(it, 0..3, 1).await);
    crash_throughout(&machine, None, blocks(0..3, 1));
}

#[test]
fn a_crash_at_any_step_leaves_the_last_backup_or_the_next() {
    let machine = backed_up(&Machine::new(1), async |it| put_all(it, 0..3, 1).await);
    let machine = live_and_stop(&machine, config(), async |engine| {
        engine.remove("0").await.unwrap();
        put_all(engine, 1..4, 2).await;
        engine.compact().await.unwrap();
    });
    crash_throughout(&machine, Some(blocks(0..3, 1)), blocks(1..4, 2));
}

#[test]
fn files_of_the_same_name_from_another_copy_of_the_store_are_replaced() {
    let ancestor = live_and_stop(&Machine::new(1), config(), async |_| ());
    let machine = backed_up(&ancestor, async |it| put_all(it, 1..3, 1).await);
    // The same puts with other bytes make files with the same names and headers.
    let twin = live_and_stop(&ancestor, config(), async |it| put_all(it, 1..3, 2).await);
    machine.put_back("/a".as_ref(), &twin);
    crash_throughout(&machine, Some(blocks(1..3, 1)), blocks(1..3, 2));
}

#[test]
fn a_change_is_in_a_backup_only_with_all_that_came_before_it() {
    const IDS: usize = 5;
    for seed in 0..20 {
        let (machine, puts) = (Machine::new(seed), Cell::new(0));
        let sync = [SyncMode::Always, SyncMode::OnFlush][seed as usize % 2];
        let config = persistent().dir("/b").shards(3).segment_size(1 << 20).persistent(sync);
        let writer = async |engine: &Engine| loop {
            let (id, number) = (puts.get() % IDS, puts.get().to_string());
            engine.put(id.to_string(), number, DiskOnly).await.unwrap();
            puts.update(|puts| puts + 1);
            yield_now().await;
        };
        let backups = async |engine: &Engine| {
            for _ in 0..3 {
                let before = puts.get();
                back_up(engine, &machine).await.unwrap();
                let number = |(bytes, _)| String::from_utf8(bytes).unwrap().parse().unwrap();
                let found = restore(&machine, true).unwrap().into_values().map(number);
                let found = std::collections::BTreeSet::<usize>::from_iter(found);
                let end = found.last().map_or(0, |last| last + 1);
                let is_one_instant = found.iter().copied().eq(end.saturating_sub(IDS)..end);
                assert!(end >= before && is_one_instant, "seed {seed}: {found:?} after {before}");
            }
        };
        open(&machine, config).finish(async |engine| or(backups(engine), writer(engine)).await);
    }
}

#[test]
fn no_shard_takes_changes_while_another_has_yet_to_be_cut() {
    let (machine, refusals) = (Machine::new(1), Rc::new(Cell::new(0)));
    let wait_for = async |count| {
        while refusals.get() < count {
            yield_now().await;
        }
    };
    open(&machine, persistent().shards(2).persistent(SyncMode::OnFlush)).finish(async |engine| {
        let put = async |id, bytes| engine.put(id, bytes, DiskOnly).await.unwrap();
        assert_eq!(["0", "1", "3"].map(|id| engine.shard_of(id)), [0, 1, 1]);
        put("1", vec![0]).await;
        // Shard 1 is slow to start a segment, which holds its cut up. Its open batch still takes small puts.
        let (old, count) = (machine.files(), refusals.clone());
        machine.inject(move |fault, path| {
            let is_new = old.iter().all(|it| it.0 != path);
            let is_slow = is_new && path.to_string_lossy().ends_with("1of2.seg");
            let strikes = fault == Fault::Again && is_slow && count.get() < 900;
            count.update(|count| count + u32::from(strikes));
            strikes
        });
        let backup = wait_for(1).then(|()| back_up(engine, &machine));
        let in_order = async {
            wait_for(400).await;
            put("0", vec![1]).await;
            put("1", vec![1]).await;
        };
        zip(backup, zip(put("3", vec![0; 100_000]), in_order)).await.0.unwrap();
    });
    let found = restore(&machine, true).unwrap();
    assert!(found.contains_key("0") || found["1"].0 == [0], "it has only the later put");
}

#[test]
fn a_stalled_backup_holds_up_no_writer_and_catches_up() {
    for quota in [None, Some(1600 << 10)] {
        let machine = Machine::new(1);
        let mut process = open(&machine, quota.into_iter().fold(config(), Config::disk_quota));
        process.finish(async |engine| put_all(engine, 0..12, 0).await);
        // Each write is refused and repeated, hundreds of times.
        let (is_stalled, mut tries) = (Rc::new(Cell::new(true)), 0);
        let stalls = is_stalled.clone();
        machine.inject(move |fault, path| {
            let is_copy = path.extension().is_some_and(|it| it == "part");
            tries += u32::from(fault == Fault::Again && is_copy);
            fault == Fault::Again && is_copy && stalls.get() && tries % 900 != 0
        });
        let has_ended = Cell::new(false);
        process.finish(async |engine| {
            let backup = back_up(engine, &machine).inspect(|_| has_ended.set(true));
            let overwrite = async {
                for round in 1..=10 {
                    put_all(engine, 0..12, round).await;
                }
                assert!(!has_ended.get());
                is_stalled.set(false);
            };
            zip(backup, overwrite).await.0.unwrap();
        });
        // With room, the store has kept the first cut. Without, the backup has taken a later one.
        let rounds = restore(&machine, true).unwrap().into_values().map(|(bytes, _)| bytes[0]);
        let rounds = Vec::from_iter(rounds);
        let has_round = |round: &u8| if quota.is_some() { *round == 10 } else { *round <= 2 };
        assert!(rounds.len() == 12 && rounds.iter().all(has_round), "{rounds:?}");

        let _ = process.rest(Duration::ZERO, &mut |_| ControlFlow::Continue(()));
        let files = machine.files().into_iter().filter(|(path, _)| path.starts_with("/a"));
        let blobs = files.filter(|(path, _)| path.extension().is_some_and(|it| it == "blk"));
        assert_eq!(blobs.count(), 4, "what was kept for the backup is freed");
    }
}

#[test]
fn damage_fails_a_backup_only_while_its_block_is_current() {
    for (number, extension) in [(0, "seg"), (1, "seg"), (2, "blk")] {
        let machine = backed_up(&Machine::new(1), async |_| ());
        let config = config().segment_size(1 << 20);
        open(&machine, config).finish_in_no_time(async |engine| {
            put_all(engine, number..number + 1, 1).await;
            let is_it = |path: &PathBuf| path.extension().is_some_and(|it| it == extension);
            let path = machine.files().into_iter().map(|it| it.0).find(is_it).unwrap();
            machine.flip(&path, 5000, 0);
            for _ in 0..2 {
                let error = back_up(engine, &machine).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Corrupt);
                assert_eq!(error.block().unwrap().as_str(), number.to_string());
                assert!(restore(&machine, true).unwrap().is_empty());
            }
            put_all(engine, number..number + 1, 2).await;
            back_up(engine, &machine).await.unwrap();
            assert!(restore(&machine, true).unwrap() == blocks(number..number + 1, 2));
        });
    }
}

#[test]
fn frequent_backups_leave_few_segments() {
    let machine = Machine::new(1);
    open(&machine, persistent().segment_size(4 << 20)).finish_in_no_time(async |engine| {
        for number in 0..80 {
            engine.put(number.to_string(), "bytes", DiskOnly).await.unwrap();
            back_up(engine, &machine).await.unwrap();
        }
    });
    let segments = machine.files().into_iter().filter(|it| it.0.starts_with("/a/segments"));
    assert!(segments.count() <= 33 && restore(&machine, true).unwrap().len() == 80);
}
