//! The contenders behind one interface, each tuned in its own file.

pub mod blockyard;
pub mod caches;
pub mod files;
pub mod fjall;
pub mod foyer;
pub mod rocksdb;

use std::path::PathBuf;

use anyhow::Result;
use bytes::{Buf, Bytes};

use crate::plan::{Codec, MIB};

/// What a workload asks of a store.
#[derive(Clone)]
pub struct Setup {
    pub dir: PathBuf,
    pub role: Role,
    /// Only blockyard, RocksDB and fjall are asked for one.
    pub codec: Codec,
    /// The size of the cache.
    pub memory_bytes: usize,
    /// The size of the data in the role `Overwritten`.
    pub data_bytes: usize,
}

impl Setup {
    /// What a peer's write buffers may take beside its cache. Less would make them flush too often.
    fn buffer_bytes(&self) -> usize {
        self.memory_bytes.max(64 * MIB)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Values bypass the cache, and are durable after a flush.
    Disk,
    /// As `Disk`, but a value is durable when its put returns.
    Durable,
    /// As `Disk`, but values are replaced all the time, and the store must reclaim their space.
    Overwritten,
    /// Values are in the cache or on disk, and never need to be durable.
    Tiered,
    /// Values are only in memory.
    Memory,
}

/// Where a store is best called from.
pub enum Callers {
    /// Tasks on a multi-thread tokio runtime.
    Tasks,
    /// A thread each, since its calls block. This spares it the hand-off of `spawn_blocking`.
    Threads,
    /// Tasks on the shards that own their keys.
    Shards(::blockyard::Engine),
}

pub trait Store: Send + Sync + 'static {
    fn put(&self, key: &str, value: Bytes) -> impl Future<Output = Result<()>> + Send;

    /// Shows a value to `check` in the cheapest form that the store has.
    fn get(&self, key: &str, check: impl Check) -> impl Future<Output = Result<Found>> + Send;

    /// Waits until every put has reached the device, and is durable if the role asks for that.
    async fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Moves what is still in write buffers to its files, so that reads must go there.
    fn settle(&self) -> Result<()> {
        Ok(())
    }

    fn callers(&self) -> Callers {
        Callers::Threads
    }

    fn uses_page_cache(&self) -> bool {
        false
    }

    /// The compactions finished so far, if the store counts them in segments.
    async fn compactions(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// The engine's handle, for what only blockyard is asked.
    fn engine(&self) -> Option<&::blockyard::Engine> {
        None
    }
}

pub trait Check: Send {
    fn accepts(self, value: impl Buf) -> bool;
}

/// `None` for a missing value, and otherwise what the check said.
pub type Found = Option<bool>;
