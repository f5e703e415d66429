//! The settings of a cache.

use std::sync::Arc;
use std::time::Duration;

use blockyard::Engine;
use object_store::{ObjectStore, Result};

use crate::cache::Cache;
use crate::errors::generic;
use crate::settings::Settings;
use crate::store::CachedStore;

const PART_BYTES: std::ops::RangeInclusive<u64> = 4 << 10..=64 << 20;
const MAX_NAME_BYTES: usize = 256;

/// The settings of a [`CachedStore`], from [`CachedStore::builder`].
#[derive(Debug)]
#[must_use]
pub struct Builder<S> {
    origin: S,
    engine: Engine,
    settings: Settings,
}

impl<S: ObjectStore> CachedStore<S> {
    /// Starts a cache of `origin` in `engine`, which is best opened with
    /// [`Config::cache`](blockyard::Config::cache).
    ///
    /// `name`, such as the bucket's URL, starts the id of each of its blocks. Give it the same name
    /// after a restart, and give each origin that shares the engine its own.
    pub fn builder(origin: S, engine: Engine, name: impl Into<String>) -> Builder<S> {
        let settings =
            Settings { name: name.into(), part_size: 4 << 20, max_age: Duration::from_secs(60) };
        Builder { origin, engine, settings }
    }
}

impl<S: ObjectStore> Builder<S> {
    /// The unit that is fetched and cached, from 4 KiB to 64 MiB. The default is 4 MiB. Parts that
    /// were cached at another size are not used.
    pub fn part_size(mut self, bytes: u64) -> Self {
        self.settings.part_size = bytes;
        self
    }

    /// How long a write that bypasses this cache may go unnoticed. The default is a minute. With zero
    /// every read asks the origin for the object's version, and with [`Duration::MAX`] only the first.
    ///
    /// A `head` and a read of a suffix always ask, unless this is [`Duration::MAX`].
    pub fn max_age(mut self, age: Duration) -> Self {
        self.settings.max_age = age;
        self
    }

    /// Checks the settings, and makes the cache. It does no I/O.
    pub fn build(self) -> Result<CachedStore<S>> {
        let refuse = |message: String| Err(generic(message));
        let (part_size, name_bytes) = (self.settings.part_size, self.settings.name.len());
        if !PART_BYTES.contains(&part_size) {
            return refuse(format!("the part size is {part_size}; it must be 4 KiB to 64 MiB"));
        }
        if !(1..=MAX_NAME_BYTES).contains(&name_bytes) {
            return refuse(format!("the name has {name_bytes} bytes, not 1 to {MAX_NAME_BYTES}"));
        }
        let origin = Arc::new(self.origin);
        let cache = Arc::new(Cache::new(origin.clone(), self.engine, self.settings));
        Ok(CachedStore { origin, cache })
    }
}
