//! `get_or_compute`.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs, future, io};

use blockyard::{Block, Computed, Engine, ErrorKind, PutOptions, Result, StorageLevel};
use futures_lite::future::poll_once;
use tokio::sync::{Semaphore, mpsc};

use crate::open;
use crate::support::{MIB, Sandbox, assert_fails, payload, total};

const LEVEL: StorageLevel = StorageLevel::MemoryAndDisk;

/// Starts a caller whose loader has begun, and waits for the gate, and then 20 that join it.
async fn crowd(engine: &Engine, outcome: io::Result<&'static str>) -> Vec<Result<Block>> {
    let (gate, (began, mut beginnings)) = (Arc::new(Semaphore::new(0)), mpsc::unbounded_channel());
    let inner = gate.clone();
    let mut first = Box::pin(engine.get_or_compute("a", LEVEL, move || async move {
        began.send(()).unwrap();
        inner.acquire().await.unwrap().forget();
        outcome
    }));
    tokio::select! {
        _ = &mut first => panic!("the gate is shut"),
        _ = beginnings.recv() => {}
    }
    let second = || async { Ok::<_, io::Error>("a second loader ran") };
    let mut others: Vec<_> =
        (0..20).map(|_| Box::pin(engine.get_or_compute("a", LEVEL, second))).collect();
    for other in &mut others {
        assert!(poll_once(&mut *other).await.is_none());
        // Requests on one id are answered in order, so after this the caller has had its miss.
        engine.status("a").await.unwrap();
        assert!(poll_once(other).await.is_none());
    }
    // The first is not polled again, so the others must drive its loader.
    gate.add_permits(1);
    futures_util::future::join_all(others).await
}

#[tokio::test]
async fn one_loader_serves_all_callers_and_caches_no_error() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch()).await;
    for result in crowd(&engine, Err(io::Error::other("origin down"))).await {
        let error = assert_fails(result, ErrorKind::Loader, &["\"a\"", "origin down"]);
        assert!(error.cause().unwrap().is::<io::Error>());
    }
    for result in crowd(&engine, Ok("loaded")).await {
        assert_eq!(result.unwrap().into_bytes(), "loaded");
    }
    let never = || -> Result<Vec<u8>, fmt::Error> { panic!("the block exists") };
    assert_eq!(engine.blocking().get_or_compute("a", LEVEL, never).unwrap().into_bytes(), "loaded");
}

#[test]
fn a_panic_is_an_error_and_a_block_without_room_is_still_returned() {
    let sandbox = Sandbox::new();
    let engine = crate::support::open(sandbox.scratch());
    let panics = || -> Result<Vec<u8>, fmt::Error> { panic!("as planned") };
    assert_fails(engine.get_or_compute("a", LEVEL, panics), ErrorKind::Panicked, &["\"a\""]);
    let huge = || Ok::<_, fmt::Error>(payload(0, 9 * MIB));
    assert!(
        engine.get_or_compute("a", StorageLevel::MemoryOnly, huge).unwrap()
            == payload(0, 9 * MIB)[..]
    );
    assert!(!engine.contains("a").unwrap());
}

#[tokio::test]
async fn a_removed_block_is_loaded_again_while_its_first_caller_lingers() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch()).await;
    let load = |text: &'static str| {
        engine.get_or_compute("a", LEVEL, move || async move { Ok::<_, io::Error>(text) })
    };
    let mut first = Box::pin(load("old"));
    while !engine.contains("a").await.unwrap() && poll_once(&mut first).await.is_none() {}
    assert!(engine.remove("a").await.unwrap());
    assert_eq!(load("new").await.unwrap().into_bytes(), "new");
}

#[tokio::test]
async fn a_hung_loader_holds_up_nobody_once_its_caller_has_gone() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch()).await;
    for (id, joins_first) in [("a", true), ("b", false)] {
        let hang = future::pending::<io::Result<&str>>;
        let (mut hung, mut waiting) = (
            Box::pin(engine.get_or_compute(id, LEVEL, hang)),
            Box::pin(engine.get_or_compute(id, LEVEL, hang)),
        );
        let mut good =
            Box::pin(engine.get_or_compute(id, LEVEL, async || Ok::<_, io::Error>("loaded")));
        for _ in 0..3 {
            assert!(
                poll_once(&mut hung).await.is_none() && poll_once(&mut waiting).await.is_none()
            );
            assert!(!joins_first || poll_once(&mut good).await.is_none());
        }
        drop(hung);
        assert_eq!(good.await.unwrap().into_bytes(), "loaded");
        assert_eq!(waiting.await.unwrap().into_bytes(), "loaded");
    }
}

#[test]
fn a_loader_chooses_the_time_to_live_and_the_metadata_and_counts_one_miss() {
    let sandbox = Sandbox::new();
    let engine = crate::support::open(sandbox.scratch());
    for (id, seconds) in [("kept", 3600), ("unstored", 0)] {
        let options = PutOptions::default().ttl(Duration::from_secs(seconds)).metadata("etag");
        let load = || Ok::<_, fmt::Error>(Computed::new("body", options));
        assert_eq!(engine.get_or_compute(id, LEVEL, load).unwrap().metadata(), b"etag");
    }
    assert_eq!(total(&engine, |shard| shard.misses), 2);
    assert!(engine.status("kept").unwrap().unwrap().expires_at.is_some());
    assert_eq!(engine.metadata("kept").unwrap().unwrap(), "etag");
    assert!(!engine.contains("unstored").unwrap());
}

#[test]
fn a_damaged_block_is_dropped_counted_and_loaded_again() {
    for is_cache in [false, true] {
        let (sandbox, bytes) = (Sandbox::new(), payload(1, 5000));
        let config = if is_cache { sandbox.scratch().cache(8 << 20) } else { sandbox.persistent() };
        crate::support::open(config.clone()).put("a", bytes.clone(), LEVEL).unwrap();
        for segment in fs::read_dir(sandbox.join("blockyard-store/segments")).unwrap() {
            let path = segment.unwrap().path();
            let mut contents = fs::read(&path).unwrap();
            let at = contents.windows(64).position(|it| it == &bytes[..64]).unwrap();
            contents[at] ^= 1;
            fs::write(path, contents).unwrap();
        }
        let engine = crate::support::open(config);
        for value in ["reloaded", "it is cached now"] {
            let block = engine.get_or_compute("a", LEVEL, move || Ok::<_, fmt::Error>(value));
            assert_eq!(block.unwrap().into_bytes(), "reloaded");
        }
        assert_eq!(total(&engine, |shard| shard.errors), 1);
    }
}

#[test]
fn a_store_that_is_full_read_only_or_stopped_fails_no_load() {
    let sandbox = Sandbox::new();
    let is_served = |engine: &blockyard::blocking::Engine| {
        let load = || Ok::<_, fmt::Error>(payload(1, 9 * MIB));
        engine.get_or_compute("a", LEVEL, load).unwrap() == payload(1, 9 * MIB)[..]
    };
    for is_read_only in [false, true] {
        let config = sandbox.persistent().disk_quota(4 << 20).read_only(is_read_only);
        let engine = crate::support::open(config);
        assert!(is_served(&engine) && !engine.contains("a").unwrap());
        engine.stop().unwrap();
        assert!(is_served(&engine));
    }
}
