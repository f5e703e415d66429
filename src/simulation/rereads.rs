//! A device that reads badly for a while, or in one place, costs nothing that was intact.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use super::cases::{
    fail_once, findings, get, holds, live, live_and_stop, open, persistent, refusal, three_commits,
};
use super::process::Process;
use crate::StorageLevel::DiskOnly;
use crate::arena::PAGE;
use crate::io::sim::{Crash, Fault, Machine};
use crate::stats::FindingKind::DamagedCopy;
use crate::{Engine, ErrorKind};

async fn assert_kept(engine: &Engine) {
    for number in 0..8 {
        assert_eq!(get(engine, &format!("kept-{number}")).await, holds(vec![number; PAGE]));
    }
}

#[test]
fn compaction_waits_out_bad_reads_and_refusals() {
    for fault in [Fault::BadRead, Fault::ReadError, Fault::NoDescriptor] {
        let machine = live_and_stop(&Machine::new(1), persistent(), async |engine| {
            for number in 0..8 {
                engine.put(format!("kept-{number}"), vec![number; PAGE], DiskOnly).await.unwrap();
                engine.put(format!("removed-{number}"), vec![9; 8 * PAGE], DiskOnly).await.unwrap();
            }
        });
        let mut process = open(&machine, persistent());
        let moved = async |engine: &Engine| engine.stats().await.unwrap().dirs[0].usage.moved_bytes;
        process.finish_in_no_time(async |engine| {
            engine.put("opens a segment", "", DiskOnly).await.unwrap();
            machine.inject(move |possible, _| possible == fault);
            engine.remove_prefix("removed").await.unwrap();
            let _ = engine.compact().await;
            assert!(moved(engine).await < PAGE as u64);
        });
        machine.inject(|_, _| false);
        let _ = process.rest(Duration::from_secs(60), &mut |_| ControlFlow::Continue(()));
        process.finish(async |engine| {
            assert!(moved(engine).await > PAGE as u64, "it never tried again after {fault:?}");
            assert_kept(engine).await;
        });
    }
}

#[test]
fn one_bad_read_anywhere_in_a_recovery_changes_nothing() {
    // A body this long is hit by any bad read of its page.
    let (killed, last) = (Machine::new(1), "three".repeat(40));
    open(&killed, persistent()).finish(async |engine| {
        for (id, bytes) in [("first", "one"), ("second", "two"), ("first", &last)] {
            engine.put(id, bytes.to_owned(), DiskOnly).await.unwrap();
        }
    });
    for (nth, seed) in (1..16).flat_map(|nth| (0..20).map(move |seed| (nth, seed))) {
        let machine = killed.after(Crash::Kill, seed);
        fail_once(&machine, Fault::BadRead, nth);
        let mut process = Process::start(&machine, persistent(), 1);
        let opened = process.opened();
        process.finish(async |_| opened.await).unwrap();
        live(&machine.after(Crash::Blackout, 1), persistent(), async |engine| {
            assert_eq!(get(engine, "first").await, holds(last.clone()), "read {nth}");
            assert_eq!(get(engine, "second").await, holds("two"), "read {nth}");
        });
    }
}

#[test]
fn a_repair_keeps_the_blocks_that_the_device_cannot_read() {
    let machine = live_and_stop(&Machine::new(1), persistent(), async |engine| {
        engine.put_many((0..8).map(|it| (format!("kept-{it}"), vec![it; PAGE])), DiskOnly).await;
    });
    live(&machine, persistent(), async |engine| {
        machine.inject(|fault, _| fault == Fault::ReadError);
        let _ = engine.repair(|_| ()).await;
        machine.inject(|_, _| false);
        assert_kept(engine).await;
    });
}

#[test]
fn an_unreadable_copy_of_the_manifest_is_rewritten() {
    let (machine, ..) = three_commits();
    machine.spoil_sector(Path::new("/a/manifest.0"), 0);
    live(&machine, persistent(), async |engine| {
        assert_eq!(findings(engine).await, [DamagedCopy]);
        assert_eq!(get(engine, "first").await, holds("three"));
    });
}

#[test]
fn an_unreadable_sector_of_an_unsealed_segment_never_needs_a_file_deleted() {
    let (killed, path, _) = three_commits();
    let last_body = 7;
    for page in 0..16 {
        let machine = killed.after(Crash::Kill, 1);
        machine.spoil_sector(&path, (page * PAGE) as u64);
        if page == last_body {
            assert_eq!(refusal(&machine, persistent()).kind(), ErrorKind::Corrupt);
        }
        let config = persistent().allow_lost_records(page == last_body);
        live(&machine, config, async |engine| {
            for error in engine.repair(|_| ()).await.unwrap().damaged {
                engine.remove(error.block().unwrap()).await.unwrap();
            }
            engine.repair(|_| ()).await.unwrap();
        });
        live(&machine, persistent(), async |engine| {
            let (first, second) = (get(engine, "first").await, get(engine, "second").await);
            assert_eq!(
                first,
                if page == last_body { Ok(None) } else { holds("three") },
                "page {page}"
            );
            assert_eq!(second, if page == 4 { Ok(None) } else { holds("two") }, "page {page}");
        });
    }
}

#[test]
fn an_open_for_repair_deletes_no_segment_that_it_cannot_read() {
    let (unsealed, ..) = three_commits();
    let sealed = live_and_stop(&unsealed.after(Crash::Kill, 1), persistent(), async |_| ());
    for machine in [unsealed, sealed] {
        machine.inject(|fault, path| fault == Fault::ReadError && path.starts_with("/a/segments"));
        assert_eq!(refusal(&machine, persistent().allow_lost_records(true)).kind(), ErrorKind::Io);
        live(&machine.after(Crash::Kill, 1), persistent(), async |engine| {
            assert_eq!(get(engine, "first").await, holds("three"));
        });
    }
}

#[test]
fn a_refusal_that_lasts_fails_one_operation() {
    let (machine, ..) = three_commits();
    live(&machine, persistent(), async |engine| {
        machine.inject(|fault, _| fault == Fault::Again);
        assert_eq!(get(engine, "first").await, Err(ErrorKind::Io));
        machine.inject(|_, _| false);
        assert_eq!(get(engine, "first").await, holds("three"));
    });
}
