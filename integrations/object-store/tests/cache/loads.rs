//! What is read, and what that costs the origin.

use std::pin::pin;
use std::time::Duration;

use blockyard_object_store::CachedStore;
use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    Attribute, Attributes, Error, GetOptions, GetRange, ObjectStore, ObjectStoreExt,
};

use crate::origin::{Answered, Quirk};
use crate::rig::*;

#[tokio::test]
async fn every_range_gives_what_the_origin_gives() {
    let (rig, mut rng) = (Rig::new().await, fastrand::Rng::with_seed(1));
    let store = rig.store();
    for size in [0, 1, PART - 1, PART, PART + 1, 4 * PART, 9 * PART + 7] {
        let path = Path::from(size.to_string());
        rig.plant(&path, size, size).await;
        for _ in 0..200 {
            let mut offset = || match rng.u8(..20) {
                0 => u64::MAX,
                1..10 => (rng.u64(..=size / PART + 1) * PART + rng.u64(..3)).saturating_sub(1),
                _ => rng.u64(..=size + 1),
            };
            let (a, b) = (offset(), offset());
            let ranges = [GetRange::Bounded(a..b), GetRange::Offset(a), GetRange::Suffix(a)];
            let options = GetOptions::new().with_range(ranges.get(rng.usize(..4)).cloned());
            let get = async |store: &dyn ObjectStore| {
                let found = store.get_opts(&path, options.clone()).await.ok()?;
                Some((found.meta.clone(), found.range.clone(), found.bytes().await.unwrap()))
            };
            assert!(get(&store).await == get(&rig.origin.objects).await, "{options:?} of {size}");
            let ranges = [a..b, 0..a];
            let expected = rig.origin.objects.get_ranges(&path, &ranges).await.ok();
            if expected.is_some() {
                assert!(store.get_ranges(&path, &ranges).await.ok() == expected, "{ranges:?}");
            }
        }
    }
    assert_eq!(store.stats().loads, 1 + 1 + 1 + 2 + 4 + 10);
}

#[tokio::test]
async fn a_range_fetches_only_its_parts_and_a_head_none() {
    let (rig, path) = (Rig::new().await, Path::from("x".repeat(3000)));
    let (store, data) = (rig.store(), rig.plant(&path, 1, 100 * PART).await);
    assert_eq!(store.head(&path).await.unwrap().size, 100 * PART);
    assert_eq!(rig.origin.gets(), 0);
    let range = store.get_range(&path, 50 * PART - 1..51 * PART).await.unwrap();
    assert!(range == data[50 * PART as usize - 1..51 * PART as usize]);
    assert_eq!((rig.origin.heads(), rig.origin.gets()), (1, 2));
}

#[tokio::test]
async fn attributes_come_from_the_cache_too() {
    let (rig, path) = (Rig::new().await, Path::from("page"));
    let attributes = Attributes::from_iter([
        (Attribute::ContentType, "text/html".to_owned()),
        (Attribute::StorageClass, "GLACIER_IR".to_owned()),
        (Attribute::Metadata("long".into()), "é".repeat(2000)),
    ]);
    let store = rig.store();
    store.put_opts(&path, "<p>".into(), attributes.clone().into()).await.unwrap();
    for _ in 0..2 {
        assert_eq!(store.get(&path).await.unwrap().attributes, attributes);
    }
    assert_eq!((rig.origin.heads(), rig.origin.gets()), (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_part_is_loaded_once_for_many_callers() {
    let (rig, path) = (Rig::new().await, Path::from("popular"));
    let (store, data) = (rig.store(), rig.plant(&path, 1, 3 * PART).await);
    let gate = rig.origin.get_gate.write().await;
    let readers = Vec::from_iter((0..100).map(|_| {
        let (store, path) = (store.clone(), path.clone());
        tokio::spawn(async move { read(&store, &path).await.unwrap() })
    }));
    // Every caller has missed each part before any load may end.
    while rig.engine.stats().await.unwrap().shards.iter().map(|it| it.misses).sum::<u64>() < 300 {
        tokio::task::yield_now().await;
    }
    drop(gate);
    assert!(join_all(readers).await.into_iter().all(|read| read.unwrap() == data));
    assert_eq!((rig.origin.heads(), rig.origin.gets()), (1, 3));
}

#[tokio::test]
async fn a_caller_that_stalls_or_leaves_holds_up_nobody() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let (store, data) = (rig.store(), rig.plant(&path, 1, PART).await);
    let gate = rig.origin.get_gate.write().await;
    let mut stalled = pin!(read(&store, &path));
    tokio::select! {
        _ = &mut stalled => panic!("the gate is shut"),
        () = wait_until(|| rig.origin.gets() == 1) => {}
    }
    assert!(read(&store, &path).now_or_never().is_none());
    drop(gate);
    assert!(read(&store, &path).await.unwrap() == data);
    assert!(stalled.await.unwrap() == data);
    assert_eq!(rig.origin.gets(), 1);
}

#[tokio::test]
async fn the_origins_errors_reach_every_caller_and_are_not_cached() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    let together = async |gate: &tokio::sync::RwLock<()>| {
        let gate = gate.write().await;
        let release = tokio::time::sleep(Duration::from_millis(20)).map(|()| drop(gate));
        join(join_all((0..5).map(|_| read(&store, &path))), release).await.0
    };
    for outcome in together(&rig.origin.head_gate).await {
        assert!(matches!(outcome, Err(Error::NotFound { .. })), "{outcome:?}");
    }
    let data = rig.plant(&path, 1, 100).await;
    rig.origin.set_quirk(Quirk::DeniesGets);
    for outcome in together(&rig.origin.get_gate).await {
        assert!(matches!(outcome, Err(Error::PermissionDenied { .. })), "{outcome:?}");
    }
    rig.origin.set_quirk(Quirk::CutsBodiesShort);
    assert_eq!(read(&store, &path).await.unwrap(), "", "as from the origin itself");
    rig.origin.set_quirk(None);
    assert_eq!(read(&store, &path).await.unwrap(), data);
}

#[tokio::test]
async fn origins_share_an_engine_under_different_names() {
    let (rig, path) = (Rig::new().await, Path::from("same"));
    let stores = ["a", "b"]
        .map(|name| (name, CachedStore::builder(InMemory::new(), rig.engine.clone(), name)))
        .map(|(name, builder)| (name, builder.build().unwrap()));
    for (name, store) in &stores {
        store.put(&path, (*name).into()).await.unwrap();
    }
    for (name, store) in stores.iter().cycle().take(4) {
        assert_eq!(read(store, &path).await.unwrap(), name);
    }
    assert_eq!(rig.engine.list("a/").await.unwrap().len(), 2);
}

#[tokio::test]
async fn another_part_size_replaces_the_old_parts() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let data = rig.plant(&path, 1, 6 * PART).await;
    for (part_size, parts) in [(PART, 6), (2 * PART, 3)] {
        let store = rig.builder().part_size(part_size).build().unwrap();
        assert!(read(&store, &path).await.unwrap() == data);
        assert_eq!(rig.blocks().await, 1 + parts);
    }
}

#[tokio::test]
async fn bad_settings_are_refused() {
    let rig = Rig::new().await;
    let unnamed = CachedStore::builder(rig.origin.clone(), rig.engine.clone(), "");
    for (builder, phrase) in [
        (rig.builder().part_size(0), "part size is 0"),
        (rig.builder().part_size(1 << 30), "64 MiB"),
        (unnamed, "the name has 0 bytes"),
    ] {
        assert!(builder.build().unwrap_err().to_string().contains(phrase), "{phrase}");
    }
}

#[tokio::test]
async fn what_the_origin_serves_is_served_whichever_of_our_requests_it_refuses() {
    for quirk in [Quirk::RefusesRanges, Quirk::RefusesIfMatch, Quirk::HasNoHead] {
        let rig = Rig::new().await;
        let store = rig.store();
        rig.origin.set_quirk(quirk);
        for size in [0, 12, PART, 9 * PART + 1].repeat(2) {
            let path = Path::from(size.to_string());
            let data = rig.plant(&path, size, size).await;
            assert!(read(&store, &path).await.unwrap() == data, "{quirk:?}");
            let ranges = [0..1, 3..5];
            let direct = rig.origin.get_ranges(&path, &ranges).await.ok();
            assert!(direct.is_none() || store.get_ranges(&path, &ranges).await.ok() == direct);
            assert_eq!(store.head(&path).await.is_ok(), quirk != Quirk::HasNoHead);
        }
        assert_eq!(
            store.stats().loads > 0,
            quirk == Quirk::RefusesRanges,
            "one part needs no range"
        );
    }
}

#[tokio::test]
async fn a_result_has_the_extensions_of_the_answers_that_it_was_made_from() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    rig.plant(&path, 1, 2 * PART).await;
    let answered = async |is_head| {
        let mut options = GetOptions::new().with_head(is_head);
        options.extensions.insert(7_u8);
        store.get_opts(&path, options).await.unwrap().extensions.get::<Answered>().copied()
    };
    for is_head in [true, false] {
        assert_eq!(answered(is_head).await, Some(Answered { request: Some(7), is_head }));
    }
    assert_eq!(answered(false).await, None, "a hit has no answer");
}

#[tokio::test]
async fn a_head_of_an_absent_object_costs_one_request() {
    let rig = Rig::new().await;
    assert!(matches!(rig.store().head(&"absent".into()).await, Err(Error::NotFound { .. })));
    assert_eq!((rig.origin.heads(), rig.origin.gets()), (1, 0));
}
