//! An embedded block store for Linux: Spark's block manager, rebuilt thread-per-core on io_uring.
//!
//! An [`Engine`] keeps immutable blocks of bytes, by id, in memory and on local disks. Its futures
//! run on any executor, and [`blocking::Engine`] is its twin for plain threads.
//!
//! ```
//! use blockyard::{Config, Engine, StorageLevel};
//!
//! # #[tokio::main] async fn main() -> blockyard::Result<()> {
//! let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
//! engine.put("greeting", "hello", StorageLevel::MemoryAndDisk).await?;
//! let block = engine.get("greeting").await?.expect("it was just stored");
//! assert_eq!(block.into_bytes(), "hello");
//! engine.stop().await
//! # }
//! ```

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("blockyard needs 64-bit Linux");

mod activity;
mod arena;
mod barrier;
mod block;
mod block_id;
mod cache;
mod compression;
mod disk;
mod engine;
mod error;
mod expiry;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod io;
mod level;
pub mod limits;
mod memory;
mod offload;
mod policy;
mod pool;
mod serial;
mod shard;
#[cfg(test)]
mod simulation;
mod single_flight;
#[cfg(all(fuzzing, not(test)))]
#[allow(dead_code, reason = "the fuzzer needs a part of it")]
mod simulation {
    pub(crate) mod process;
}
mod size;
mod sorted_ids;
pub mod stats;
pub mod storage;
pub mod stream;
mod sync;

pub use block::{Block, BlockStatus, Version};
pub use block_id::{BlockId, BlockKind};
pub use bytes::Bytes;
pub use cache::Cache;
pub use compression::Compression;
pub use disk::Backup;
pub use engine::{
    BlockReader, BlockStream, BlockWriter, Computed, Config, Engine, IoMode, PendingPut, Pinning,
    ShardTask, SyncMode, Verification, blocking,
};
pub use error::{BoxError, Error, ErrorKind, Result};
pub use level::{MemoryMode, PutOptions, StorageLevel};

pub use size::parse_size;
pub use stats::Stats;

/// Runs the examples of the README and of the pages on typed values, caching and compression as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/values.md")]
#[doc = include_str!("../docs/cache.md")]
#[doc = include_str!("../docs/compression.md")]
struct Readme;
