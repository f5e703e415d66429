//! Listing in pages, and changes on condition of a version.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use blockyard::{ErrorKind, PutOptions};

use crate::support::{KIB, Sandbox, assert_fails, open, payload, put_blocks};

#[test]
fn any_page_matches_a_sorted_map_while_blocks_come_and_go() {
    let (sandbox, mut random) = (Sandbox::new(), fastrand::Rng::with_seed(1));
    let (engine, mut model) = (open(sandbox.persistent().shards(3)), BTreeMap::new());
    let any_id = |random: &mut fastrand::Rng| {
        let (kind, number) =
            (random.choice(["rdd_1_", "é/", "a", "a\0"]).unwrap(), random.u32(..2000));
        format!("{kind}{number}")
    };
    for _ in 0..30 {
        for _ in 0..300 {
            let (id, size) = (any_id(&mut random), random.u64(..50));
            let level = random.choice([MemoryOnly, MemoryAndDisk, DiskOnly]).unwrap();
            match random.u8(..5) {
                0 => assert_eq!(engine.remove(&id).unwrap(), model.remove(&id).is_some()),
                1 => {
                    engine.put(&id, "", PutOptions::new(level).ttl(Duration::ZERO)).unwrap();
                    model.remove(&id);
                }
                _ => {
                    engine.put(&id, vec![0; size as usize], level).unwrap();
                    model.insert(id, size);
                }
            }
        }
        let (prefix, first) = (random.choice(["", "a", "é/1", "b"]).unwrap(), any_id(&mut random));
        let listed = engine.list_from(prefix, &first).map(Result::unwrap);
        let expected = model.range(first..).filter(|(id, _)| id.starts_with(prefix));
        assert!(
            listed
                .map(|(id, status)| (id.to_string(), status.size))
                .eq(expected.map(|(id, &size)| (id.clone(), size)))
        );
        let ids = engine.list(prefix).unwrap();
        assert!(
            ids.iter().map(|id| id.as_str()).eq(model.keys().filter(|id| id.starts_with(prefix)))
        );
    }
    let mut blocks = engine.list_from("", "");
    engine.stop().unwrap();
    assert_fails(blocks.next().unwrap(), ErrorKind::Stopped, &[]);
    assert!(blocks.next().is_none());
}

#[test]
fn racing_increments_lose_none() {
    for level in [MemoryOnly, MemoryAndDisk, DiskOnly] {
        let sandbox = Sandbox::new();
        let engine = open(sandbox.scratch());
        engine.put("count", vec![], level).unwrap();
        let increment = || loop {
            let (old, version) = engine.get_with_version("count").unwrap().unwrap();
            if engine.put_if_version("count", version, vec![0; old.len() + 1], level).unwrap() {
                break;
            }
        };
        thread::scope(|scope| {
            (0..4).for_each(|_| _ = scope.spawn(|| (0..200).for_each(|_| increment())))
        });
        assert_eq!(engine.size("count").unwrap(), Some(800));
    }
}

#[test]
fn a_version_outlasts_compaction_and_a_restart_and_no_other_put_has_it() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.persistent());
    let versions = ["kept", "rewritten", "removed"].map(|id| {
        engine.put(id, payload(1, KIB), DiskOnly).unwrap();
        engine.get_with_version(id).unwrap().unwrap().1
    });
    put_blocks(&engine, 0..100, 20 * KIB, DiskOnly);
    engine.remove_prefix("block-").unwrap();
    engine.compact().unwrap();
    drop(engine);

    let engine = open(sandbox.persistent().shards(3));
    engine.put("rewritten", payload(1, KIB), DiskOnly).unwrap();
    engine.remove("removed").unwrap();
    for (id, version) in
        [("rewritten", versions[1]), ("removed", versions[2]), ("kept", versions[1])]
    {
        assert!(!engine.put_if_version(id, version, "new", DiskOnly).unwrap());
        assert!(!engine.remove_if_version(id, version).unwrap());
    }
    assert_eq!(engine.list("").unwrap(), ["kept", "rewritten"]);
    assert!(engine.remove_if_version("kept", versions[0]).unwrap());
    assert!(!engine.contains("kept").unwrap());
}
