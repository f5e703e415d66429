//! Writes through the cache and around it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use object_store::path::Path;
use object_store::{Error, GetOptions, ObjectStore, ObjectStoreExt};

use crate::origin::Quirk;
use crate::rig::*;

#[tokio::test]
async fn each_kind_of_write_drops_the_parts_that_it_overtakes() {
    let (rig, a, b) = (Rig::new().await, Path::from("a"), Path::from("b"));
    let store = rig.store();
    for (write, objects_left) in
        [("put", 1), ("multipart", 1), ("delete", 1), ("copy", 1), ("rename", 0)]
    {
        for (seed, path) in [(1, &a), (2, &b)] {
            store.put(path, payload(seed, 3 * PART).into()).await.unwrap();
            read(&store, path).await.unwrap();
        }
        assert_eq!(rig.blocks().await, 8);
        match write {
            "put" => drop(store.put(&a, "new".into()).await.unwrap()),
            "multipart" => {
                let mut upload = store.put_multipart(&a).await.unwrap();
                upload.put_part("new".into()).await.unwrap();
                upload.complete().await.unwrap();
            }
            "delete" => store.delete(&a).await.unwrap(),
            "copy" => store.copy(&b, &a).await.unwrap(),
            _ => store.rename(&b, &a).await.unwrap(),
        }
        assert_eq!(rig.blocks().await, 4 * objects_left, "{write}");
        for path in [&a, &b] {
            let expected = read(&rig.origin.objects, path).await.ok();
            assert!(read(&store, path).await.ok() == expected, "{path} after {write}");
        }
    }
}

#[tokio::test]
async fn a_write_that_fails_or_is_dropped_may_have_happened() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    for quirk in [Quirk::HangsAfterWrites, Quirk::FailsAfterWrites] {
        rig.origin.set_quirk(None);
        store.put(&path, "old".into()).await.unwrap();
        assert_eq!(read(&store, &path).await.unwrap(), "old");
        rig.origin.set_quirk(quirk);
        assert!(store.put(&path, "new".into()).now_or_never().is_none_or(|put| put.is_err()));
        assert_eq!(read(&store, &path).await.unwrap(), "new");
        assert!(store.delete(&path).now_or_never().is_none_or(|delete| delete.is_err()));
        assert!(matches!(read(&store, &path).await, Err(Error::NotFound { .. })));
        assert_eq!(rig.blocks().await, 0);
    }
}

#[tokio::test]
async fn a_slow_answer_from_before_a_write_is_not_served_after_it() {
    for slow_head in [true, false] {
        let (rig, path) = (Rig::new().await, Path::from("object"));
        let (store, origin) = (rig.store(), &rig.origin);
        store.put(&path, "old".into()).await.unwrap();
        let gate = if slow_head { &origin.head_gate } else { &origin.get_gate }.write().await;
        let overtake = async {
            wait_until(|| if slow_head { origin.heads() } else { origin.gets() } == 1).await;
            store.put(&path, "newer".into()).await.unwrap();
            drop(gate);
        };
        let (early, ()) =
            tokio::join!(store.get_opts(&path, GetOptions::new().with_head(slow_head)), overtake);
        assert_eq!(early.unwrap().meta.size, 3);
        assert_eq!(read(&store, &path).await.unwrap(), "newer");
        assert_eq!(rig.blocks().await, 2, "no old part is left");
    }
}

#[tokio::test]
async fn a_bypassing_write_shows_after_max_age_a_restart_or_an_invalidation() {
    let (mut rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    let first = rig.plant(&path, 1, 2 * PART).await;
    assert!(read(&store, &path).await.unwrap() == first);
    let second = rig.plant(&path, 2, 2 * PART).await;
    assert!(read(&store, &path).await.unwrap() == first);
    store.invalidate(&path).await;
    assert!(read(&store, &path).await.unwrap() == second);

    let third = rig.plant(&path, 3, 2 * PART).await;
    rig.restart().await;
    assert!(read(&rig.store(), &path).await.unwrap() == third);

    for max_age in [Duration::ZERO, Duration::from_millis(20)] {
        let store = rig.builder().max_age(max_age).build().unwrap();
        read(&store, &path).await.unwrap();
        let next = rig.plant(&path, 4 + max_age.as_millis() as u64, 2 * PART).await;
        tokio::time::sleep(max_age).await;
        assert!(read(&store, &path).await.unwrap() == next);
        assert_eq!(rig.blocks().await, 3);
    }
}

#[tokio::test]
async fn a_condition_that_names_the_new_version_finds_it() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    rig.plant(&path, 1, 10).await;
    read(&store, &path).await.unwrap();
    let new = rig.plant(&path, 2, 10).await;
    let listed = store.list(None).next().await.unwrap().unwrap();
    let found = store.get_opts(&path, GetOptions::new().with_if_match(listed.e_tag)).await;
    assert_eq!(found.unwrap().bytes().await.unwrap(), new);
    assert_eq!(read(&store, &path).await.unwrap(), new);
}

#[tokio::test]
async fn cached_parts_are_never_joined_to_a_newer_version() {
    for quirk in [None, Some(Quirk::IgnoresIfMatch), Some(Quirk::ReusesETags)] {
        let rig = Rig::new().await;
        let store = rig.store();
        rig.origin.set_quirk(quirk);
        let half_cache = async |name: &str, parts: u64| {
            let path = Path::from(name);
            let old = rig.plant(&path, 1, parts * PART).await;
            store.get_range(&path, 0..parts * PART / 2).await.unwrap();
            let new = rig.plant(&path, 2, parts * PART).await;
            (path, old, new)
        };

        let (path, _, new) = half_cache("short", 4).await;
        assert!(read(&store, &path).await.unwrap() == new);

        let (path, _, new) = half_cache("ranges", 4).await;
        let ranges = store.get_ranges(&path, &[0..9, 3 * PART..3 * PART + 9]).await.unwrap();
        assert_eq!(ranges, [&new[..9], &new[3 * PART as usize..][..9]]);

        let (path, old, new) = half_cache("long", 12).await;
        let mut pieces: Vec<_> = store.get(&path).await.unwrap().into_stream().collect().await;
        assert!(matches!(pieces.pop(), Some(Err(Error::Precondition { .. }))));
        assert!(old.starts_with(&Vec::from_iter(pieces.into_iter().map(Result::unwrap)).concat()));
        assert!(read(&store, &path).await.unwrap() == new, "the next read succeeds");
    }
}

#[tokio::test]
async fn an_object_without_a_strong_etag_is_not_cached() {
    for quirk in [Quirk::HasNoETags, Quirk::HasWeakETags] {
        let (rig, path) = (Rig::new().await, Path::from("object"));
        let store = rig.store();
        rig.origin.set_quirk(quirk);
        for seed in 0..2 {
            let data = rig.plant(&path, seed, 2 * PART).await;
            assert!(read(&store, &path).await.unwrap() == data);
        }
        assert_eq!((store.stats().loads, store.stats().bypasses), (0, 2));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn racing_reads_are_whole_and_never_older_than_a_finished_write() {
    const LAST: u64 = 200;
    let version = |number: u64| number.to_le_bytes().repeat(3 * PART as usize / 8);
    let (rig, path) = (Rig::new().await, Path::from("contended"));
    let (store, written) = (rig.store(), Arc::new(AtomicU64::new(0)));
    store.put(&path, version(0).into()).await.unwrap();
    let readers = Vec::from_iter((0..4).map(|_| {
        let (store, path, written) = (store.clone(), path.clone(), written.clone());
        tokio::spawn(async move {
            while let floor @ ..LAST = written.load(SeqCst) {
                let bytes = read(&store, &path).await.unwrap();
                let number = u64::from_le_bytes(*bytes.first_chunk().unwrap());
                assert!(number >= floor && bytes == version(number), "{number} after {floor}");
                tokio::task::yield_now().await;
            }
        })
    }));
    for number in 1..=LAST {
        store.put(&path, version(number).into()).await.unwrap();
        written.store(number, SeqCst);
        if number % 2 == 0 {
            assert!(read(&store, &path).await.unwrap() == version(number));
        }
    }
    for reader in readers {
        reader.await.unwrap();
    }
}
