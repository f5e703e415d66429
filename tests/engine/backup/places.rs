//! What a backup holds, and which stores and directories it takes.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::time::Duration;

use blockyard::ErrorKind::{Corrupt, InUse, InvalidConfig, InvalidInput, Stopped};
use blockyard::PutOptions;
use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use futures_lite::future::{block_on, poll_once};

use super::{open_verified, store_in};
use crate::support::*;

#[test]
fn a_backup_keeps_what_each_block_was_put_with() {
    let sandbox = Sandbox::new();
    let (engine, dest) = (open(store_in(&sandbox.join("a"))), sandbox.join("new/backup"));
    engine.backup(&dest).unwrap();
    assert!(open_verified(store_in(&dest)).list("").unwrap().is_empty());

    let sizes = [0, 1, 4 * KIB, 70 * KIB, 3 * MIB + 1];
    let options = PutOptions::new(MemoryAndDisk).metadata("label").ttl(Duration::from_secs(3600));
    for size in sizes {
        // This takes the store to format 2.
        engine.put(block_id(size), payload(size, size), options.clone().protected()).unwrap();
    }
    engine.put("in memory", "old", DiskOnly).unwrap();
    engine.put("in memory", "new", MemoryOnly).unwrap();
    engine.backup(&dest).unwrap();

    let backup = open_verified(store_in(&dest).shards(3));
    assert_eq!(backup.list("").unwrap().len(), sizes.len());
    assert_eq!(fs::read(dest.join("blockyard-store/manifest.0")).unwrap()[16], 2);
    for (id, size) in sizes.map(|size| (block_id(size), size)) {
        assert_holds(&backup, &id, &payload(size, size));
        assert_eq!(backup.metadata(&id).unwrap().unwrap(), "label");
        let [theirs, ours] = [&engine, &backup].map(|it| it.status(&id).unwrap().unwrap());
        assert_eq!((ours.version, ours.level), (theirs.version, theirs.level));
        let left = ours.expires_at.unwrap().duration_since(std::time::SystemTime::now()).unwrap();
        assert!((3400..=3601).contains(&left.as_secs()));
    }
}

#[test]
fn the_next_backup_copies_only_what_is_new_and_drops_what_is_gone() {
    let sandbox = Sandbox::new();
    let (config, dest) = (store_in(&sandbox.join("a")), sandbox.join("backup"));
    let engine = open(config.clone());
    put_blocks(&engine, 0..50, 70 * KIB, DiskOnly);
    put_blocks(&engine, 50..60, 200 * KIB, DiskOnly);
    let first = engine.backup(&dest).unwrap();
    assert!(first.copied_bytes == first.total_bytes && first.total_bytes > 5500 << 10);
    engine.put("one more", "bytes", DiskOnly).unwrap();
    assert_eq!(engine.backup(&dest).unwrap().copied_bytes, 16 << 10);
    engine.stop().unwrap();

    let engine = open(config);
    assert_eq!(engine.backup(&dest).unwrap().copied_bytes, 0);
    for extension in ["seg", "blk"] {
        fs::remove_file(&files_ending(&dest, extension)[0]).unwrap();
    }
    assert!(engine.backup(&dest).unwrap().copied_bytes > 200 << 10);
    assert_blocks(&open_verified(store_in(&dest).read_only(true)), 50..60, 200 * KIB);

    remove_all(&engine);
    engine.compact().unwrap();
    engine.backup(&dest).unwrap();
    assert!(allocated_bytes(&dest) < 100 * KIB);
}

#[test]
fn nothing_but_an_unchanged_backup_of_the_same_store_is_replaced() {
    let sandbox = Sandbox::new();
    let [a, other, dest] = ["a", "other", "backup"].map(|name| sandbox.join(name));
    let engine = open(store_in(&a));
    engine.put("id", "bytes", DiskOnly).unwrap();
    let refuses = |dest: &Path, kind, phrase| {
        let before = snapshot(sandbox.path());
        assert_fails(engine.backup(dest), kind, &[phrase]);
        assert_eq!(snapshot(sandbox.path()), before);
    };
    fs::create_dir(&dest).unwrap();
    fs::write(dest.join("notes"), "mine").unwrap();
    engine.backup(&dest).unwrap();
    engine.backup(a.join("beside")).unwrap();
    assert_eq!(fs::read(dest.join("notes")).unwrap(), b"mine");

    symlink(&a, sandbox.join("link")).unwrap();
    for own in [a.clone(), a.join("blockyard-store/inside"), sandbox.join("link")] {
        refuses(&own, InvalidInput, "the store itself");
    }
    refuses(&dest.join("notes"), InvalidConfig, "is a file");
    open(store_in(&other)).stop().unwrap();
    refuses(&other, InvalidInput, "no backup of this one");
    let reader = open(store_in(&dest).read_only(true));
    refuses(&dest, InUse, "in use");
    reader.stop().unwrap();
    assert!(open(store_in(&dest)).remove("id").unwrap());
    engine.backup(&dest).unwrap();
    assert_holds(&open_verified(store_in(&dest)), "id", b"bytes");
    open(store_in(&dest)).put("its own", "bytes", DiskOnly).unwrap();
    refuses(&dest, InvalidInput, "of its own");

    engine.stop().unwrap();
    assert_fails(engine.backup(sandbox.join("late")), Stopped, &[]);
    assert_fails(open(store_in(&dest)).backup(&a), InvalidInput, &["of its own"]);
}

#[test]
fn a_scratch_store_a_cache_and_a_store_with_lost_records_have_no_backup() {
    let sandbox = Sandbox::new();
    let (config, dest) = (store_in(&sandbox.join("a")), sandbox.join("backup"));
    assert_fails(open(sandbox.scratch()).backup(&dest), InvalidInput, &["scratch"]);
    let cache = open(small().dir(sandbox.join("cache")).cache(64 << 20));
    assert_fails(cache.backup(&dest), InvalidInput, &["cache"]);
    assert!(!dest.exists());

    put_blocks(&open(config.clone()), 0..10, KIB, DiskOnly);
    fs::remove_file(&files_ending(&sandbox.join("a"), "seg")[0]).unwrap();
    let engine = open(config.allow_lost_records(true));
    assert_fails(engine.backup(&dest), Corrupt, &["missing", "repair"]);
    engine.repair(|_| ()).unwrap();
    engine.backup(&dest).unwrap();
    assert_eq!(open_verified(store_in(&dest)).list("").unwrap(), engine.list("").unwrap());
}

#[test]
fn stores_of_each_format_that_a_crash_left_are_backed_up_unchanged() {
    for format in [1, 2] {
        let sandbox = Sandbox::new();
        let (root, dest) = (sandbox.join("store"), sandbox.join("backup"));
        let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
        copy_tree(&data.join(format!("format-{format}")), &root);
        let before = snapshot(&root);
        let engine = open(store_in(&root.join("a")).dir(root.join("b")).shards(3).read_only(true));
        engine.backup(&dest).unwrap();
        assert_eq!(snapshot(&root), before);
        assert_eq!(fs::read(dest.join("blockyard-store/manifest.0")).unwrap()[16], format);

        let (backup, ids) = (open_verified(store_in(&dest)), engine.list("").unwrap());
        assert!(ids.len() > 6 && backup.list("").unwrap() == ids);
        for id in ids {
            assert_holds(&backup, id.as_str(), &engine.get(&id).unwrap().unwrap().to_vec());
        }
    }
}

#[test]
fn a_backup_is_as_private_as_its_store() {
    let sandbox = Sandbox::new();
    let (store, dest) = (sandbox.join("a"), sandbox.join("backup"));
    let others = |path: &Path| path.metadata().unwrap().mode() & 0o077;
    for is_shared in [true, false] {
        let engine = open(store_in(&store).shared(is_shared));
        put_blocks(&engine, 0..2, 200 * KIB, DiskOnly);
        engine.stop().unwrap();
        open(store_in(&store).read_only(true)).backup(&dest).unwrap();
        let [folder, file] = ["", "manifest.0"].map(|it| store.join("blockyard-store").join(it));
        for path in tree(&dest) {
            assert_eq!(
                others(&path),
                others(if path.is_dir() { &folder } else { &file }),
                "{path:?}"
            );
        }
    }
}

#[test]
fn a_dropped_backup_harms_neither_the_next_nor_a_stop() {
    let sandbox = Sandbox::new();
    let (engine, dest) = (open(store_in(&sandbox.join("a"))), sandbox.join("backup"));
    for round in 0..4 {
        put_blocks(&engine, 20 * round..20 * round + 20, 200 * KIB, DiskOnly);
        let mut backup = Box::pin(engine.as_async().backup(&dest));
        if block_on(poll_once(&mut backup)).is_none() {
            std::thread::sleep(Duration::from_millis(5 * round as u64));
        }
        drop(backup);
        engine.backup(&dest).unwrap();
    }
    put_blocks(&engine, 80..100, 200 * KIB, DiskOnly);
    let mut backup = Box::pin(engine.as_async().backup(&dest));
    block_on(poll_once(&mut backup));
    engine.stop().unwrap();
    assert_blocks(&open_verified(store_in(&dest).read_only(true)), 0..80, 200 * KIB);
}
