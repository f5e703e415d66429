//! Settings and directories that open must refuse, saying why and changing nothing.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use blockyard::ErrorKind::{Corrupt, InUse, InvalidConfig, NoStore, Unsupported};
use blockyard::StorageLevel::DiskOnly;
use blockyard::blocking::Engine;
use blockyard::limits::{MAX_DIRS, MAX_SHARDS, MIN_MEMORY_BYTES};
use blockyard::{Config, ErrorKind, Pinning, SyncMode};

use crate::support::*;

fn persistent(dirs: &[&Path]) -> Config {
    small().dirs(dirs).persistent(SyncMode::Always)
}

fn create_store(dirs: &[&Path]) {
    put_blocks(&open(persistent(dirs)), 0..50, 100, DiskOnly);
}

#[track_caller]
fn assert_refused(sandbox: &Sandbox, config: Config, kind: ErrorKind, phrases: &[&str]) {
    let before = snapshot(sandbox.path());
    assert_fails(Engine::open(config), kind, phrases);
    assert_eq!(snapshot(sandbox.path()), before, "a refused open changed the files");
}

/// As a scratch store and as a persistent one.
#[track_caller]
fn assert_invalid(sandbox: &Sandbox, config: Config, phrases: &[&str]) {
    assert_refused(sandbox, config.clone(), InvalidConfig, phrases);
    assert_refused(sandbox, config.persistent(SyncMode::Always), InvalidConfig, phrases);
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[test]
fn no_directories_or_too_many() {
    let sandbox = Sandbox::new();
    assert_invalid(&sandbox, small(), &["no directory"]);
    assert_invalid(&sandbox, small().dir(sandbox.join("new")).dir(""), &["path is empty"]);
    let many = (0..=MAX_DIRS).map(|dir| sandbox.join(dir.to_string()));
    assert_invalid(&sandbox, small().dirs(many), &["number of directories", "257"]);
}

#[test]
fn a_file_in_a_directorys_place() {
    let sandbox = Sandbox::new();
    let (good, file) = (sandbox.join("new/nested"), sandbox.join("file"));
    fs::write(&file, "precious").unwrap();
    assert_invalid(&sandbox, small().dirs([&good, &file]), &[text(&file), "not a directory"]);
    assert_invalid(
        &sandbox,
        small().dirs([good, file.join("below")]),
        &[text(&file), "Not a directory"],
    );
}

#[test]
fn the_same_directory_twice_by_any_name() {
    let sandbox = Sandbox::new();
    let (dir, new) = (sandbox.join("dir"), sandbox.join("new"));
    fs::create_dir(&dir).unwrap();
    symlink(&dir, sandbox.join("link")).unwrap();
    for alias in ["dir", "dir/", "dir/../dir", "link"] {
        assert_invalid(
            &sandbox,
            small().dir(&dir).dir(sandbox.join(alias)),
            &[text(&dir), "twice"],
        );
    }
    assert_invalid(&sandbox, small().dirs([&new, &new]), &[text(&new), "twice"]);
}

#[test]
fn zero_and_absurd_numbers() {
    let sandbox = Sandbox::new();
    let config = || small().dir(sandbox.join("new"));
    for budget in [0, MIN_MEMORY_BYTES - 1, 1 << 60, u64::MAX] {
        assert_invalid(&sandbox, config().memory(budget), &["memory budget", &budget.to_string()]);
    }
    for shards in [0, MAX_SHARDS + 1, usize::MAX] {
        assert_invalid(&sandbox, config().shards(shards), &[&format!("shards is {shards}")]);
    }
    for (config, phrase) in [
        (config().sub_dirs(0), "sub_dirs is 0"),
        (config().sub_dirs(usize::MAX), "sub_dirs"),
        (config().sub_dirs(1), "without a slot"),
        (config().pack_below(u64::MAX), "pack_below"),
        (config().segment_size(0), "segment_size is 0"),
        (config().segment_size(u64::MAX), "segment_size"),
        (config().busy_poll(Duration::from_secs(2)), "busy_poll is 2s"),
        (config().index_memory(1), "index_memory is 1"),
        (config().max_get_size(0), "max_get_size is 0"),
        (config().shards(1).pinning(Pinning::Cpus(vec![usize::MAX])), "not among those allowed"),
        (config().pinning(Pinning::Cpus(Vec::new())), "0 CPUs were named for 2 shards"),
    ] {
        assert_invalid(&sandbox, config, &[phrase]);
    }
    let never = config().persistent(SyncMode::Interval(Duration::ZERO));
    assert_refused(&sandbox, never, InvalidConfig, &["sync interval"]);
}

#[test]
fn the_extremes_that_are_allowed_work() {
    let sandbox = Sandbox::new();
    let config =
        sandbox.scratch().memory(MIN_MEMORY_BYTES).segment_size(64 << 10).shards(1).sub_dirs(1);
    let engine = open(config.pack_below(16 << 20).persistent(SyncMode::Interval(Duration::MAX)));
    put_blocks(&engine, 0..2, 16 * MIB - 1, DiskOnly);
    assert_blocks(&engine, 0..2, 16 * MIB - 1);
    engine.stop().unwrap();
}

#[test]
fn a_store_in_use_by_this_process() {
    let sandbox = Sandbox::new();
    let (dir, new) = (sandbox.join("dir"), sandbox.join("new"));
    create_store(&[&dir]);
    let owner = open(persistent(&[&dir]));
    assert_refused(&sandbox, persistent(&[&dir]), InUse, &[text(&dir), "in use"]);
    assert_refused(&sandbox, persistent(&[&new, &dir]), InUse, &[text(&dir), "in use"]);
    put_blocks(&owner, 50..60, 100, DiskOnly);
    owner.stop().unwrap();
    assert_blocks(&open(persistent(&[&dir])), 0..60, 100);
}

#[test]
fn no_store_where_none_may_be_created() {
    let sandbox = Sandbox::new();
    for dir in [sandbox.path(), &sandbox.join("new")] {
        let config = persistent(&[dir]).create_if_missing(false);
        assert_refused(&sandbox, config, NoStore, &[text(dir), "no store"]);
    }
}

#[test]
fn a_missing_directory_is_named() {
    let sandbox = Sandbox::new();
    let [a, b, away] = ["a", "b", "away"].map(|name| sandbox.join(name));
    create_store(&[&a, &b]);
    assert_refused(&sandbox, persistent(&[&a]), InvalidConfig, &[text(&b), "missing"]);

    // An unmounted disk leaves no directory, or an empty one.
    fs::rename(&b, &away).unwrap();
    assert_refused(&sandbox, persistent(&[&a, &b]), InvalidConfig, &[text(&b), "missing"]);
    fs::create_dir(&b).unwrap();
    assert_refused(&sandbox, persistent(&[&b, &a]), InvalidConfig, &[text(&b), "missing"]);
    assert_blocks(&open(persistent(&[&away, &a])), 0..50, 100);
}

#[test]
fn a_directory_of_another_store_or_a_copy() {
    let sandbox = Sandbox::new();
    let [ours, theirs, copy] = ["ours", "theirs", "copy"].map(|name| sandbox.join(name));
    create_store(&[&ours]);
    create_store(&[&theirs]);
    copy_tree(&ours, &copy);
    for (other, cause) in [(&theirs, "another store"), (&copy, "copy of")] {
        let phrases = [text(&ours), text(other), cause];
        assert_refused(&sandbox, persistent(&[&ours, other]), InvalidConfig, &phrases);
    }
    assert_blocks(&open(persistent(&[&ours])), 0..50, 100);
}

fn edit_manifests(dir: &Path, edit: impl Fn(&mut Vec<u8>)) {
    for name in ["manifest.0", "manifest.1"] {
        let path = dir.join("blockyard-store").join(name);
        let mut bytes = fs::read(&path).unwrap();
        edit(&mut bytes);
        fs::write(&path, bytes).unwrap();
    }
}

#[test]
fn a_newer_format() {
    let sandbox = Sandbox::new();
    let [a, b] = ["a", "b"].map(|name| sandbox.join(name));
    create_store(&[&a, &b]);
    // A manifest is its magic, its contents' length and checksum, and the contents, version first.
    edit_manifests(&b, |bytes| {
        bytes[16..18].copy_from_slice(&999u16.to_le_bytes());
        let len = u32::from_le_bytes(bytes[8..12].try_into().unwrap()) as usize;
        let checksum = crc32c(&bytes[16..][..len]);
        bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    });
    assert_refused(&sandbox, persistent(&[&a, &b]), Unsupported, &[text(&b), "version 999"]);
}

#[test]
fn a_store_without_a_readable_manifest_is_not_started_afresh() {
    let sandbox = Sandbox::new();
    create_store(&[sandbox.path()]);
    edit_manifests(sandbox.path(), Vec::clear);
    assert_refused(&sandbox, sandbox.persistent(), Corrupt, &["manifest", "damaged"]);
}
