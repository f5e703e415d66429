//! Signs of a version that was written around the cache: none may be followed by the old bytes.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;

use blockyard_object_store::CachedStore;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{Error, GetOptions, GetRange, ObjectMeta, ObjectStore, ObjectStoreExt};

use crate::origin::Quirk;
use crate::rig::*;

const SIZE: u64 = 2 * PART;
const LISTINGS: [&str; 3] = ["plain", "offset", "delimiter"];

async fn list(store: &Store, kind: &str) -> Vec<ObjectMeta> {
    match kind {
        "plain" => store.list(None).try_collect().await.unwrap(),
        "offset" => store.list_with_offset(None, &"a".into()).try_collect().await.unwrap(),
        _ => store.list_with_delimiter(None).await.unwrap().objects,
    }
}

/// Caches all of an object, and then replaces it at the origin with one of `size` bytes.
async fn outdate(rig: &Rig, store: &Store, path: &Path, size: u64) -> (Bytes, ObjectMeta) {
    store.put(path, payload(1, SIZE).into()).await.unwrap();
    read(store, path).await.unwrap();
    (rig.plant(path, 2, size).await, rig.origin.objects.head(path).await.unwrap())
}

#[tokio::test]
async fn every_kind_of_listing_ends_the_old_version() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    let quirks = [Quirk::ListsUnquotedETags, Quirk::ListsOnlySizes, Quirk::ReusesETags];
    for quirk in quirks.map(Some).into_iter().chain([None]) {
        rig.origin.set_quirk(quirk);
        for (kind, size) in LISTINGS.into_iter().flat_map(|it| [(it, SIZE), (it, SIZE + 9)]) {
            let (new, _) = outdate(&rig, &store, &path, size).await;
            assert_eq!(list(&store, kind).await[0].size, size);
            assert_eq!(store.get_range(&path, 0..9).await.unwrap(), new[..9], "{quirk:?} {kind}");
            assert_eq!(rig.blocks().await, 2, "no old part is left");
        }
    }
}

#[tokio::test]
async fn a_listing_of_the_cached_version_costs_no_request() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    rig.plant(&path, 1, SIZE).await;
    read(&store, &path).await.unwrap();
    for quirk in [None, Some(Quirk::ListsUnquotedETags)] {
        rig.origin.set_quirk(quirk);
        for kind in LISTINGS {
            list(&store, kind).await;
            read(&store, &path).await.unwrap();
        }
    }
    assert_eq!((rig.origin.heads(), rig.origin.gets()), (1, 2));
}

#[tokio::test]
async fn a_slow_listing_of_an_older_version_neither_revives_it_nor_drops_the_newer() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    rig.plant(&path, 1, 10).await;
    let mut slow = store.list(None);
    let new = rig.plant(&path, 2, SIZE).await;
    read(&store, &path).await.unwrap();
    assert_eq!(slow.next().await.unwrap().unwrap().size, 10);
    assert!(read(&store, &path).await.unwrap() == new);
    assert_eq!(rig.origin.gets(), 2);
}

#[tokio::test]
async fn a_slow_head_from_before_a_listing_is_not_served_after_it() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    rig.plant(&path, 1, 10).await;
    let gate = rig.origin.head_gate.write().await;
    let overtake = async {
        wait_until(|| rig.origin.heads() == 1).await;
        rig.plant(&path, 2, 20).await;
        list(&store, "plain").await;
        drop(gate);
    };
    assert_eq!(tokio::join!(store.head(&path), overtake).0.unwrap().size, 10);
    assert_eq!(store.head(&path).await.unwrap().size, 20);
}

#[tokio::test]
async fn a_head_that_is_overtaken_by_an_earlier_one_is_not_kept() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let (store, origin) = (rig.store(), &rig.origin);
    rig.plant(&path, 1, 10).await;
    let (mut early, mut late) = (pin!(store.head(&path)), pin!(store.head(&path)));
    let (entrance, gate) = (origin.entrance.write().await, origin.head_gate.write().await);
    tokio::select! {
        _ = &mut early => panic!("the entrance is shut"),
        () = wait_until(|| origin.arrivals.load(SeqCst) == 1) => drop(entrance),
    }
    store.invalidate(&path).await;
    tokio::select! {
        _ = &mut late => panic!("the gate is shut"),
        () = wait_until(|| origin.heads() == 1) => drop(gate),
    }
    rig.plant(&path, 2, 20).await;
    assert_eq!((early.await.unwrap().size, late.await.unwrap().size), (20, 10));
    assert_eq!(store.head(&path).await.unwrap().size, 20);
}

#[tokio::test]
async fn a_request_that_points_to_the_new_version_gets_the_origins_answer() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    let requests: [fn(GetOptions, ObjectMeta) -> GetOptions; 9] = [
        |get, new| get.with_if_none_match(new.e_tag.map(|tag| tag.replace('"', ""))),
        |get, new| get.with_if_none_match(new.e_tag.map(|tag| format!("W/{tag}"))),
        |get, new| get.with_if_none_match(new.e_tag),
        |get, new| get.with_if_match(new.e_tag),
        |get, new| get.with_if_modified_since(Some(new.last_modified)),
        |get, new| get.with_if_unmodified_since(Some(new.last_modified)),
        |get, new| get.with_range(Some(0..new.size)),
        |get, new| get.with_range(Some(SIZE..new.size)),
        |get, _| get.with_version(Some("latest")),
    ];
    for request in requests {
        let (new, meta) = outdate(&rig, &store, &path, SIZE + 9).await;
        let options = request(GetOptions::new(), meta);
        let get = async |store: &dyn ObjectStore| match store.get_opts(&path, options.clone()).await
        {
            Ok(found) => Ok(found.bytes().await.unwrap()),
            Err(error) => Err(error.to_string()),
        };
        assert!(get(&store).await == get(&rig.origin.objects).await, "{options:?}");
        assert!(read(&store, &path).await.unwrap() == new, "after {options:?}");
    }
    for range in [1..SIZE + 9, SIZE..SIZE + 9] {
        let (new, _) = outdate(&rig, &store, &path, SIZE + 9).await;
        let ranges = store.get_ranges(&path, &[0..1, range.clone()]).await.unwrap();
        assert!(ranges == [&new[..1], &new[range.start as usize..]]);
        assert!(read(&store, &path).await.unwrap() == new);
    }
}

#[tokio::test]
async fn conditions_on_the_cached_version_cost_no_head() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    rig.plant(&path, 1, 10).await;
    let tag = store.get(&path).await.unwrap().meta.e_tag;
    for _ in 0..2 {
        store.get_opts(&path, GetOptions::new().with_if_match(tag.clone())).await.unwrap();
        let poll = store.get_opts(&path, GetOptions::new().with_if_none_match(tag.clone())).await;
        assert!(matches!(poll, Err(Error::NotModified { .. })));
    }
    assert_eq!((rig.origin.heads(), rig.origin.gets()), (1, 3));
}

#[tokio::test]
async fn an_object_that_the_origin_says_is_gone_is_not_served() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = rig.store();
    for by_copy in [true, false] {
        outdate(&rig, &store, &path, SIZE).await;
        let tag = store.head(&path).await.unwrap().e_tag;
        rig.origin.objects.delete(&path).await.unwrap();
        let outcome = match by_copy {
            true => store.copy(&path, &"copy".into()).await,
            false => {
                store.get_opts(&path, GetOptions::new().with_if_none_match(tag)).await.map(drop)
            }
        };
        assert!(matches!(outcome, Err(Error::NotFound { .. })));
        assert!(matches!(read(&store, &path).await, Err(Error::NotFound { .. })));
    }
}

#[tokio::test]
async fn by_default_a_reader_that_starts_with_a_head_or_a_suffix_starts_on_the_new_version() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let store = CachedStore::builder(rig.origin.clone(), rig.engine.clone(), "b").build().unwrap();
    let get = GetOptions::new;
    for start in [get().with_head(true), get().with_range(Some(GetRange::Suffix(8)))] {
        let (new, meta) = outdate(&rig, &store, &path, SIZE).await;
        assert_eq!(store.get_opts(&path, start).await.unwrap().meta, meta);
        assert_eq!(store.get_range(&path, 0..9).await.unwrap(), new[..9]);
    }
}

#[tokio::test]
async fn ranges_that_the_cache_does_not_serve_are_of_one_version_too() {
    const FAR: usize = 2 << 20;
    for quirk in [Some(Quirk::HasNoETags), Some(Quirk::HasWeakETags), None] {
        let (rig, path) = (Rig::new().await, Path::from("object"));
        rig.origin.set_quirk(quirk);
        if quirk.is_none() {
            rig.engine.stop().await.unwrap();
        }
        rig.plant(&path, 1, FAR as u64 + 9).await;
        let new = payload(2, FAR as u64 + 9);
        *rig.origin.after_next_get.lock().unwrap() = Some(new.clone().into());
        let store = rig.store();
        let ranges = store.get_ranges(&path, &[0..9, FAR as u64..FAR as u64 + 9]).await.unwrap();
        assert_eq!(ranges, [&new[..9], &new[FAR..]], "{quirk:?}");
        let past_the_end = [FAR as u64..FAR as u64 + 1, FAR as u64 + 20..FAR as u64 + 30];
        assert!(store.get_ranges(&path, &past_the_end).await.is_err());
    }
}
