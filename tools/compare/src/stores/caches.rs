//! The caches that live only in memory, each bounded by the bytes that it holds.
//!
//! moka and foyer get aHash, which is faster on short keys than their defaults.

use ahash::RandomState;
use anyhow::Result;
use bytes::Bytes;

use super::{Check, Found, Setup, Store};
use crate::plan::HIT_KEYS;

#[derive(Clone)]
pub struct ByLength;

impl quick_cache::Weighter<String, Bytes> for ByLength {
    fn weight(&self, _: &String, value: &Bytes) -> u64 {
        value.len() as u64
    }
}

type QuickCache = quick_cache::sync::Cache<String, Bytes, ByLength>;
type Moka = moka::sync::Cache<String, Bytes, RandomState>;
type Foyer = foyer::Cache<String, Bytes, RandomState>;

pub fn quick_cache(setup: Setup) -> QuickCache {
    QuickCache::with_weighter(HIT_KEYS, setup.memory_bytes as u64, ByLength)
}

pub fn moka(setup: Setup) -> Moka {
    moka::sync::Cache::builder()
        .max_capacity(setup.memory_bytes as u64)
        .initial_capacity(HIT_KEYS)
        .weigher(|_, value: &Bytes| value.len() as u32)
        // Its default, TinyLFU, also updates a sketch for each hit.
        .eviction_policy(moka::policy::EvictionPolicy::lru())
        .build_with_hasher(RandomState::new())
}

pub fn foyer(setup: Setup) -> Foyer {
    foyer::CacheBuilder::new(setup.memory_bytes)
        .with_shards(64)
        // A hit then takes a shared lock, where LRU takes an exclusive one twice.
        .with_eviction_config(foyer::S3FifoConfig::default())
        .with_weighter(|_, value: &Bytes| value.len())
        .with_hash_builder(RandomState::new())
        .build()
}

impl Store for QuickCache {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        self.insert(key.to_owned(), value);
        Ok(())
    }

    async fn get(&self, key: &str, check: impl Check) -> Result<Found> {
        Ok(QuickCache::get(self, key).map(|value| check.accepts(value)))
    }
}

impl Store for Moka {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        self.insert(key.to_owned(), value);
        Ok(())
    }

    async fn get(&self, key: &str, check: impl Check) -> Result<Found> {
        Ok(Moka::get(self, key).map(|value| check.accepts(value)))
    }

    fn settle(&self) -> Result<()> {
        self.run_pending_tasks();
        Ok(())
    }
}

impl Store for Foyer {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        self.insert(key.to_owned(), value);
        Ok(())
    }

    async fn get(&self, key: &str, check: impl Check) -> Result<Found> {
        Ok(Foyer::get(self, key).map(|entry| check.accepts(&entry.value()[..])))
    }
}
