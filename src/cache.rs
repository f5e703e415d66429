//! The typed handle for those who only want a cache.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::shard::WhenPresent;
use crate::storage::{decode_one, encode_one};
use crate::{
    Block, BoxError, Computed, Config, Engine, Error, ErrorKind, PutOptions, Result, Stats,
    StorageLevel,
};

/// A cache of serde values by text key, in memory and perhaps on disk. Clones are cheap and share it.
///
/// A new value stays in memory, and reaches the disk only if it is asked for again, or at a stop. A stored
/// value that is damaged, or has the shape of another type, counts as absent. Plain threads call these
/// methods through [`blocking::wait`](crate::blocking::wait).
///
/// ```
/// use blockyard::{Cache, Config};
///
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// let scores: Cache<Vec<u32>> = Cache::open(Config::new().memory(64 << 20)).await?;
/// scores.insert("ada", &vec![3, 5]).await?;
/// assert_eq!(scores.get("ada").await, Some(vec![3, 5]));
/// let load = || async { Ok::<_, std::io::Error>(vec![8]) };
/// assert_eq!(scores.get_or_compute("grace", load).await?, [8]);
/// # Ok(()) }
/// ```
pub struct Cache<V> {
    engine: Engine,
    level: StorageLevel,
    _value: PhantomData<fn() -> V>,
}

impl<V: Serialize + DeserializeOwned> Cache<V> {
    /// Opens a cache in memory alone, or with a [`dir`](Config::dir) and a [quota](Config::cache) one that
    /// also uses the disk and is warm after a restart.
    pub async fn open(mut config: Config) -> Result<Self> {
        config.is_for_cache_handle = true;
        let (config, level) = match (config.dirs.is_empty(), config.cache) {
            (false, true) => (config, StorageLevel::MemoryAndDisk),
            (true, false) if config.persistence.is_none() && config.disk_quota.is_none() => {
                (config.scratch(), StorageLevel::MemoryOnly)
            }
            _ => {
                let message = "a cache on disk needs both dir(..) and cache(quota); one in memory \
                               takes neither, nor persistent(..) or disk_quota(..)";
                return Err(Error::invalid_config(message));
            }
        };
        Ok(Self { engine: Engine::open(config).await?, level, _value: PhantomData })
    }

    /// The value of `key`. Any failure to read it is a miss.
    pub async fn get(&self, key: impl AsRef<str>) -> Option<V> {
        decode(self.engine.get_if_readable(key.as_ref()).await?).ok()
    }

    /// Sets the value of `key`. If it does not fit, that is an error, and the old value is removed.
    pub async fn insert(&self, key: impl AsRef<str>, value: &V) -> Result<()> {
        self.store(key.as_ref(), encode(value, self.level, None)).await
    }

    /// As [`insert`](Self::insert), for a value that expires after `ttl`.
    pub async fn insert_with_ttl(
        &self,
        key: impl AsRef<str>,
        value: &V,
        ttl: Duration,
    ) -> Result<()> {
        self.store(key.as_ref(), encode(value, self.level, Some(ttl))).await
    }

    /// The value of `key`, or else the one that `load` gives. Callers that miss together share one load,
    /// and no failure of the cache fails the call: see [`Engine::get_or_compute`].
    pub async fn get_or_compute<F, E>(
        &self,
        key: impl AsRef<str>,
        load: impl FnOnce() -> F + Send + 'static,
    ) -> Result<V>
    where
        F: Future<Output = Result<V, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        self.get_or_compute_with_ttl(key, async || Ok::<_, E>((load().await?, None))).await
    }

    /// The same with a loader that also gives the value's time to live. With zero, it is not stored.
    pub async fn get_or_compute_with_ttl<F, E>(
        &self,
        key: impl AsRef<str>,
        load: impl FnOnce() -> F + Send + 'static,
    ) -> Result<V>
    where
        F: Future<Output = Result<(V, Option<Duration>), E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let (key, level) = (key.as_ref(), self.level);
        if let Some(block) = self.engine.get_if_readable(key).await {
            match decode(block) {
                Ok(value) => return Ok(value),
                Err(error) => tracing::debug!(%error, key, "a value of another type is replaced"),
            }
            // If this fails, the load is not stored.
            let _ = self.engine.remove(key).await;
        }
        let load = async move || {
            let (value, ttl) = load().await.map_err(E::into)?;
            let (bytes, options) = encode(&value, level, ttl)?;
            Ok::<_, BoxError>(Computed::new(bytes, options))
        };
        let is_usable = |block: &Block| decode::<V>(block.clone()).is_ok();
        let block = self.engine.compute(key, level.into(), load, is_usable).await?;
        decode(block).map_err(|error| error.during("get", key))
    }

    /// Removes `key`, and says whether it had a value. No crash brings that value back.
    pub async fn remove(&self, key: impl AsRef<str>) -> Result<bool> {
        self.engine.remove(key).await
    }

    /// Changes the memory budget, up to what the process may use. It returns once the excess is evicted.
    pub async fn set_memory(&self, bytes: u64) -> Result<()> {
        self.engine.set_memory(bytes).await
    }

    /// Changes the disk quota. It returns once the files are within it.
    pub async fn set_quota(&self, bytes: u64) -> Result<()> {
        self.engine.set_quota(bytes).await
    }

    /// Usage and counters, with the [hit ratio](Stats::hit_ratio).
    pub async fn stats(&self) -> Result<Stats> {
        self.engine.stats().await
    }

    /// Saves the cache for the next open, and ends its threads. Dropping the last handle does the same,
    /// but reports no error.
    pub async fn stop(&self) -> Result<()> {
        self.engine.stop().await
    }

    async fn store(&self, key: &str, encoded: Result<(Vec<u8>, PutOptions)>) -> Result<()> {
        let (bytes, mut options) = encoded.map_err(|error| error.during("put", key))?;
        options.needs_admission = self.level.uses_disk();
        match self.engine.store(key, bytes.into(), options, WhenPresent::Replace).await {
            Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::DiskFull) => {
                self.engine.remove(key).await.and(Err(error))
            }
            stored => stored.map(drop),
        }
    }
}

fn encode<V: Serialize>(
    value: &V,
    level: StorageLevel,
    ttl: Option<Duration>,
) -> Result<(Vec<u8>, PutOptions)> {
    let (bytes, shape) = encode_one(value)?;
    Ok((bytes, PutOptions { ttl, ..PutOptions::new(level).shape(shape) }))
}

fn decode<V: Serialize + DeserializeOwned>(block: Block) -> Result<V> {
    decode_one(&block.clone().into_bytes(), block.shape())
}

impl<V> Clone for Cache<V> {
    fn clone(&self) -> Self {
        Self { engine: self.engine.clone(), ..*self }
    }
}

impl<V> fmt::Debug for Cache<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("level", &self.level).finish_non_exhaustive()
    }
}
