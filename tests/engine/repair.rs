//! Directories that fail or are retired, and repair.

use std::fs;
use std::os::unix::fs::FileExt;

use blockyard::blocking::Engine;
use blockyard::stats::FindingKind;
use blockyard::{Config, ErrorKind, StorageLevel, SyncMode};

use crate::support::{
    KIB, MIB, Sandbox, assert_blocks, assert_fails, block_id, copy_tree, files_ending, open,
    put_blocks, small,
};

const DISK: StorageLevel = StorageLevel::DiskOnly;

fn persistent_in(sandbox: &Sandbox, dirs: &[&str]) -> Config {
    small().dirs(dirs.iter().map(|dir| sandbox.join(dir))).persistent(SyncMode::Always)
}

#[test]
fn a_failing_directory_is_named_its_blocks_are_lost_and_new_ones_go_elsewhere() {
    for pack_below in [0, 4 << 20] {
        let sandbox = Sandbox::new();
        let config =
            persistent_in(&sandbox, &["a", "b", "c"]).pack_below(pack_below).segment_size(64 << 10);
        let engine = open(config.clone());
        put_blocks(&engine, 0..90, 8 * KIB, DISK);
        drop(engine);
        let engine = open(config.clone());
        // A file in its place fails every open there.
        fs::rename(sandbox.join("b"), sandbox.join("unplugged")).unwrap();
        fs::write(sandbox.join("b"), "").unwrap();

        put_blocks(&engine, 90..180, 8 * KIB, DISK);
        assert_blocks(&engine, 90..180, 8 * KIB);
        engine.flush().unwrap();
        let dirs = engine.stats().unwrap().dirs;
        let failed: Vec<_> =
            dirs.iter().filter(|dir| dir.failure.is_some()).map(|dir| &dir.path).collect();
        assert_eq!(failed, [&sandbox.join("b/blockyard-store")]);

        let (intact, lost): (Vec<_>, Vec<_>) =
            (0..90).partition(|&number| engine.get(block_id(number)).is_ok());
        assert_blocks(&engine, intact, 8 * KIB);
        // Segments that are open already still read.
        assert_eq!(lost.len(), if pack_below == 0 { 30 } else { 0 });
        for number in lost {
            assert_fails(
                engine.get(block_id(number)),
                ErrorKind::Lost,
                &[&block_id(number), "/b/"],
            );
        }
        for number in 0..45 {
            assert!(engine.remove(block_id(number)).unwrap());
        }
        assert!(engine.stop().is_err());

        fs::remove_file(sandbox.join("b")).unwrap();
        fs::rename(sandbox.join("unplugged"), sandbox.join("b")).unwrap();
        let engine = open(config);
        assert_eq!(engine.list("").unwrap().len(), 135);
        assert_blocks(&engine, 45..180, 8 * KIB);
    }
}

#[test]
fn a_retired_directory_costs_only_its_own_blocks_and_cannot_come_back() {
    let sandbox = Sandbox::new();
    put_blocks(&open(persistent_in(&sandbox, &["a", "b", "c"])), 0..90, KIB, DISK);
    let without_b = persistent_in(&sandbox, &["a", "c"]);
    let wrong = without_b.clone().retire_dir(sandbox.join("x"));
    assert_fails(Engine::open(wrong), ErrorKind::InvalidConfig, &["/b/", "missing"]);

    let engine = open(without_b.clone().retire_dir(sandbox.join("b")));
    let findings = engine.stats().unwrap().findings;
    assert!(
        matches!(&findings[..], [only] if only.kind == FindingKind::LostRecords && only.path.starts_with(sandbox.join("b")))
    );
    let kept: Vec<_> =
        (0..90).filter(|&number| engine.contains(block_id(number)).unwrap()).collect();
    assert_eq!(kept.len(), 60);
    drop(engine);

    assert_fails(
        Engine::open(persistent_in(&sandbox, &["a", "b", "c"])),
        ErrorKind::InvalidConfig,
        &["was retired"],
    );
    let engine = open(without_b);
    assert!(engine.verify(|_| ()).unwrap().findings.is_empty());
    assert_blocks(&engine, kept, KIB);
}

#[test]
fn repair_accepts_the_loss_of_a_whole_segment() {
    let sandbox = Sandbox::new();
    put_blocks(&open(sandbox.persistent()), 0..100, KIB, DISK);
    fs::remove_file(&files_ending(sandbox.path(), "seg")[0]).unwrap();
    assert_fails(Engine::open(sandbox.persistent()), ErrorKind::Corrupt, &["missing", "repair"]);
    let findings =
        open(sandbox.persistent().allow_lost_records(true)).repair(|_| ()).unwrap().findings;
    assert!(matches!(&findings[..], [only] if only.kind == FindingKind::LostRecords));
    let report = open(sandbox.persistent()).verify(|_| ()).unwrap();
    assert_eq!((report.blocks, report.findings), (50, vec![]));
}

#[test]
fn a_read_only_open_misses_a_whole_folder_of_segments() {
    let sandbox = Sandbox::new();
    put_blocks(&open(sandbox.persistent()), 0..10, KIB, DISK);
    fs::remove_dir_all(sandbox.join("blockyard-store/segments")).unwrap();
    assert_fails(
        Engine::open(sandbox.persistent().read_only(true)),
        ErrorKind::Corrupt,
        &["missing"],
    );
}

#[test]
fn a_directory_from_an_older_copy_is_refused_until_a_repair_and_empties_a_cache() {
    for is_cache in [false, true] {
        let sandbox = Sandbox::new();
        let config = persistent_in(&sandbox, &["a", "b"]);
        let config = if is_cache { config.cache(16 << 20) } else { config };
        let engine = open(config.clone());
        put_blocks(&engine, 0..20, KIB, DISK);
        copy_tree(&sandbox.join("b"), &sandbox.join("copy"));
        put_blocks(&engine, 0..20, 2 * KIB, DISK);
        engine.stop().unwrap();
        fs::remove_dir_all(sandbox.join("b")).unwrap();
        fs::rename(sandbox.join("copy"), sandbox.join("b")).unwrap();

        if is_cache {
            assert_eq!(open(config).list("").unwrap().len(), 0);
            continue;
        }
        let lenient = config.clone().allow_lost_records(true);
        assert_fails(Engine::open(config.clone()), ErrorKind::Corrupt, &["/b/", "older copy"]);
        assert_ne!(open(lenient.clone()).verify(|_| ()).unwrap().findings, []);
        assert_fails(Engine::open(config.clone()), ErrorKind::Corrupt, &["repair"]);
        open(lenient).repair(|_| ()).unwrap();
        assert_eq!(open(config).list("").unwrap().len(), 20);
    }
}

#[test]
fn a_put_to_a_store_whose_tree_is_deleted_names_the_directory() {
    for (size, is_recreated) in [(KIB, false), (KIB, true), (5 * MIB, false), (5 * MIB, true)] {
        let sandbox = Sandbox::new();
        let config = persistent_in(&sandbox, &["a"]).shards(1);
        let engine = open(config.clone());
        put_blocks(&engine, 0..1, size, DISK);
        fs::remove_dir_all(sandbox.join("a")).unwrap();
        let successor = is_recreated.then(|| open(config));
        let put = engine.put("later", vec![0; size], DISK);
        assert_fails(put, ErrorKind::Io, &["/a/blockyard-store", "deleted"]);
        drop(engine);
        assert!(successor.is_none_or(|it| it.verify(|_| ()).unwrap().findings.is_empty()));
    }
}

#[test]
fn repair_keeps_every_intact_block_lists_the_rest_and_leaves_a_store_that_verifies() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.persistent());
    put_blocks(&engine, 0..100, 4 * KIB, DISK);
    put_blocks(&engine, 100..102, 5 * MIB, DISK);
    drop(engine);
    for segment in files_ending(sandbox.path(), "seg") {
        let file = fs::File::options().write(true).open(segment).unwrap();
        // A page of headers, and the body after it.
        file.write_all_at(&[0xaa; 200], 4000).unwrap();
    }
    fs::remove_file(&files_ending(sandbox.path(), "blk")[0]).unwrap();

    let engine = open(sandbox.persistent());
    let report = engine.repair(|_| ()).unwrap();
    let lost: Vec<_> =
        report.damaged.iter().map(|error| error.block().unwrap().to_string()).collect();
    assert_eq!((lost.len(), report.findings.len()), (3, 2), "{report:?}");
    let is_clean = |engine: &Engine| {
        let report = engine.verify(|_| ()).unwrap();
        report.blocks == 99 && report.damaged.is_empty() && report.findings.is_empty()
    };
    assert!(is_clean(&engine));
    drop(engine);

    let engine = open(sandbox.persistent());
    assert!(is_clean(&engine));
    let is_kept = |number: &usize| !lost.contains(&block_id(*number));
    assert_blocks(&engine, (0..100).filter(is_kept), 4 * KIB);
    assert_blocks(&engine, (100..102).filter(is_kept), 5 * MIB);
}
