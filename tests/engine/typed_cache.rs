//! The `Cache` handle.

use std::io;
use std::time::Duration;

use blockyard::{Cache, Config, ErrorKind};
use serde::{Deserialize, Serialize};

use crate::support::{KIB, MIB, Sandbox, allocated_bytes, assert_fails};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct User {
    name: String,
    age: u8,
}

fn text(number: usize) -> String {
    format!("{number:8}").repeat(4 * KIB)
}

/// Each value is read once, so that it earns its place on disk.
async fn fill(cache: &Cache<String>, numbers: std::ops::Range<usize>) {
    for number in numbers {
        cache.insert(number.to_string(), &text(number)).await.unwrap();
        assert_eq!(cache.get(number.to_string()).await, Some(text(number)));
    }
}

#[tokio::test]
async fn it_works_with_no_directory() {
    let cache = Cache::open(Config::new().memory(MIB as u64)).await.unwrap();
    let ada = User { name: "Ada".to_owned(), age: 36 };
    cache.insert("ada", &ada).await.unwrap();
    let never = || async { Err(io::Error::other("it is cached")) };
    assert_eq!(cache.get_or_compute("ada", never).await.unwrap(), ada);
    assert_fails(cache.get_or_compute("bob", never).await, ErrorKind::Loader, &["it is cached"]);
    let stats = cache.stats().await.unwrap();
    assert_eq!((stats.hit_ratio(), stats.dirs.len()), (Some(0.5), 0));

    let huge = User { name: "a".repeat(2 * MIB), age: 0 };
    assert_fails(cache.insert("ada", &huge).await, ErrorKind::OutOfMemory, &["ada"]);
    assert_eq!(cache.get("ada").await, None, "the old value is out of date");
    for (ttl, is_kept) in [(Duration::ZERO, false), (Duration::from_secs(3600), true)] {
        let loaded = ada.clone();
        let load = async move || Ok::<_, io::Error>((loaded, Some(ttl)));
        assert_eq!(cache.get_or_compute_with_ttl("a", load).await.unwrap(), ada);
        cache.insert_with_ttl("b", &ada, ttl).await.unwrap();
        assert_eq!(
            [cache.remove("a").await.unwrap(), cache.remove("b").await.unwrap()],
            [is_kept; 2]
        );
    }
    assert_fails(cache.set_quota(1 << 30).await, ErrorKind::InvalidConfig, &["no directory"]);
    cache.stop().await.unwrap();
}

#[tokio::test]
async fn a_disk_takes_both_a_directory_and_a_quota() {
    for config in [Config::new().cache(1 << 30), Sandbox::new().scratch()] {
        assert_fails(Cache::<()>::open(config).await, ErrorKind::InvalidConfig, &["both dir"]);
    }
}

#[tokio::test]
async fn a_value_outlives_a_restart_and_one_of_another_type_is_a_miss() {
    let sandbox = Sandbox::new();
    let config = sandbox.scratch().cache(8 << 20);
    let old = Cache::<(u8, u8)>::open(config.clone()).await.unwrap();
    for key in ["kept", "changed"] {
        old.insert(key, &(1, 65)).await.unwrap();
    }
    drop(old);
    // The same two bytes are also the string "A".
    let new = Cache::<String>::open(config.clone()).await.unwrap();
    assert_eq!(new.get("changed").await, None);
    let load = || async { Ok::<_, io::Error>("new".to_owned()) };
    assert_eq!(new.get_or_compute("changed", load).await.unwrap(), "new");
    assert_eq!(new.get("changed").await.unwrap(), "new");
    drop(new);
    assert_eq!(Cache::<(u8, u8)>::open(config).await.unwrap().get("kept").await, Some((1, 65)));
}

#[tokio::test]
async fn the_memory_budget_changes_while_it_runs() {
    let cache = Cache::open(Config::new().shards(2).memory(MIB as u64)).await.unwrap();
    for budget in [64 * MIB, 4 * MIB, 16 * MIB].map(|bytes| bytes as u64) {
        cache.set_memory(budget).await.unwrap();
        assert!(cache.stats().await.unwrap().memory_used <= budget);
        fill(&cache, 0..2500).await;
        let stats = cache.stats().await.unwrap();
        assert_eq!(stats.memory_budget, budget);
        assert!((budget * 9 / 10..=budget).contains(&stats.memory_used), "{stats:?}");
    }
    for budget in [0, u64::MAX] {
        assert_fails(cache.set_memory(budget).await, ErrorKind::InvalidConfig, &["memory budget"]);
    }
}

#[tokio::test]
async fn the_quota_changes_while_it_runs_and_is_remembered() {
    let sandbox = Sandbox::new();
    let config = Config::new().dir(sandbox.path()).shards(2).memory(MIB as u64).cache(1 << 40);
    let cache = Cache::open(config).await.unwrap();
    fill(&cache, 0..1500).await;
    for (round, quota) in [16 * MIB, 40 * MIB, 20 * MIB].into_iter().enumerate() {
        cache.set_quota(quota as u64).await.unwrap();
        assert!(allocated_bytes(sandbox.path()) <= quota + 256 * KIB);
        fill(&cache, 2000 * (round + 1)..2000 * (round + 1) + 1500).await;
        let stats = cache.stats().await.unwrap();
        let held = stats.shards.iter().map(|shard| shard.disk_bytes as usize).sum::<usize>();
        assert!(held > quota / 2 && stats.disk_used <= quota as u64, "{held} of {quota}");
    }
    assert_fails(cache.set_quota(MIB as u64).await, ErrorKind::InvalidConfig, &["disk quota"]);
    drop(cache);
    let engine = blockyard::Engine::open(sandbox.persistent()).await.unwrap();
    assert_eq!(engine.stats().await.unwrap().disk_quota, Some(20 * MIB as u64));
}
