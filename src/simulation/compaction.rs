//! What compaction costs a full store, and what it leaves of a quiet one.

use std::cell::Cell;
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use fastrand::Rng;

use super::cases::{
    crashes_throughout, fail_once, get, holds, live, live_and_stop, open, persistent, scratch,
};
use super::process::Process;
use crate::StorageLevel::DiskOnly;
use crate::arena::PAGE;
use crate::io::Clock;
use crate::io::sim::{Fault, Machine};
use crate::{Config, Engine, SyncMode};

const MIB: u64 = 1 << 20;
const BLOCK: usize = 4 * PAGE;
const IO_TIME: Duration = Duration::from_millis(1);

fn lazy() -> Config {
    scratch().persistent(SyncMode::OnFlush).segment_size(64 * MIB)
}

async fn put_all(engine: &Engine, numbers: impl IntoIterator<Item = usize>) {
    for number in numbers {
        engine.put(number.to_string(), vec![number as u8; BLOCK], DiskOnly).await.unwrap();
    }
}

fn picks(count: usize, among: Range<usize>) -> impl Iterator<Item = usize> {
    let mut random = Rng::with_seed(count as u64);
    (0..count).map(move |_| random.usize(among.clone()))
}

async fn moved_bytes(engine: &Engine) -> u64 {
    engine.stats().await.unwrap().dirs.iter().map(|dir| dir.usage.moved_bytes).sum()
}

fn stored_bytes(machine: &Machine) -> u64 {
    machine.files().iter().map(|(_, len)| len).sum()
}

fn rest(process: &mut Process, seconds: u64) {
    for _ in 0..seconds {
        let _ = process.rest(Duration::from_secs(1), &mut |_| ControlFlow::Continue(()));
    }
}

#[test]
fn cold_blocks_are_not_copied_again_and_again() {
    let (hot, cold) = (0..100, 100..1650);
    let config = lazy().disk_quota(32 * MIB).segment_size(256 << 10);
    open(&Machine::new(1), config).finish_at_speed(IO_TIME, async |engine| {
        put_all(engine, hot.start..cold.end).await;
        let rounds = |count| picks(count, cold.clone()).zip(picks(count + 1, 0..hot.len() - 9));
        let puts = |count| rounds(count).flat_map(|(cold, hot)| (hot..hot + 9).chain([cold]));
        put_all(engine, puts(400)).await;
        let before = moved_bytes(engine).await;
        put_all(engine, puts(300)).await;
        let moved = (moved_bytes(engine).await - before) as f64 / (3000 * BLOCK) as f64;
        // With one log it is 6.
        assert!(moved < 3.5, "{moved} bytes were moved for each byte put");
    });
}

#[test]
fn puts_slow_down_before_a_full_store_has_to_stop_them() {
    let mut process = open(&Machine::new(1), lazy().disk_quota(64 * MIB).segment_size(512 << 10));
    let (clock, blocks) = (process.clock.clone(), 0..3200);
    process.finish_at_speed(IO_TIME, async |engine| {
        put_all(engine, blocks.clone().chain(picks(3000, blocks.clone()))).await;
        let mut waits = Vec::new();
        for number in picks(2000, blocks) {
            let began = clock.now();
            put_all(engine, [number]).await;
            waits.push(clock.now() - began);
        }
        waits.sort();
        let (mean, p99) = (waits.iter().sum::<Duration>() / 2000, waits[1980]);
        // With no pacing it is 12 times the mean.
        assert!(p99 < 6 * mean, "p99 is {p99:?}, and the mean {mean:?}");
    });
}

#[test]
fn a_quiet_store_gives_its_space_back_and_then_rests() {
    for config in [lazy(), lazy().scratch(), lazy().dir("/b")] {
        let machine = Machine::new(1);
        let mut process = open(&machine, config);
        process.finish_in_no_time(async |engine| {
            put_all(engine, 0..1400).await;
            for number in 200..1400 {
                engine.remove(number.to_string()).await.unwrap();
            }
        });
        assert!(stored_bytes(&machine) > 30 * MIB);
        rest(&mut process, 15);
        assert!(stored_bytes(&machine) < 12 * MIB, "{:?}", machine.files());
        assert_eq!(process.clock.next_alarm(), None);
        process.finish(async |engine| assert_eq!(get(engine, "7").await, holds(vec![7; BLOCK])));
    }
}

#[test]
fn no_crash_while_survivors_move_loses_one_or_revives_a_removed_block() {
    let machine =
        live_and_stop(&Machine::new(1), persistent(), async |it| put_all(it, 0..12).await);
    let (is_removed, removed) = (|number| number % 3 != 0, Cell::new(0));
    let work = async |engine: &Engine| {
        for number in (0..12).filter(|&number| is_removed(number)) {
            engine.remove(number.to_string()).await.unwrap();
            removed.set(number + 1);
        }
        engine.compact().await.unwrap();
        assert!(moved_bytes(engine).await > 0);
    };
    let crashes =
        crashes_throughout(&machine, persistent(), Duration::ZERO, || removed.get(), work);
    for (machine, removed) in crashes {
        // The first life compacts what the crash left twice.
        let machine = live(&machine, persistent(), async |it| it.compact().await.unwrap());
        live(&machine, persistent(), async |engine| {
            for number in (0..12).filter(|&number| number < removed || !is_removed(number)) {
                let expected = (!is_removed(number)).then(|| vec![number as u8; BLOCK]);
                assert_eq!(get(engine, &number.to_string()).await, Ok(expected));
            }
        });
    }
}

#[test]
fn blocks_whose_write_failed_stay_readable_after_their_segment_was_retired() {
    for nth in 1..6 {
        let machine = Machine::new(1);
        live(&machine, scratch(), async |engine| {
            fail_once(&machine, Fault::WriteError, nth);
            let mut count = 0;
            while engine.put(count.to_string(), vec![count; BLOCK], DiskOnly).await.is_ok() {
                count += 1;
            }
            engine.flush().await.unwrap_err();
            for number in 0..count {
                assert_eq!(get(engine, &number.to_string()).await, holds(vec![number; BLOCK]));
            }
        });
    }
}
