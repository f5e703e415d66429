//! Where a put keeps its block, and what it attaches to it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::Compression;
use crate::compression::Compressed;

/// Where a block is kept.
///
/// ```
/// # use blockyard::{Config, Engine, StorageLevel};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// engine.put("cold", "bytes", StorageLevel::DiskOnly).await?;
/// let status = engine.status("cold").await?.expect("it was just stored");
/// assert!(status.on_disk && !status.in_memory);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StorageLevel {
    /// In memory until evicted, and then nowhere. It never outlives the engine.
    MemoryOnly,
    /// In memory while there is room, and otherwise on disk. A persistent store always writes it.
    #[default]
    MemoryAndDisk,
    /// On disk, and never cached in memory.
    DiskOnly,
}

impl StorageLevel {
    /// Whether blocks at this level may be in memory.
    pub fn uses_memory(self) -> bool {
        self != Self::DiskOnly
    }

    /// Whether blocks at this level may be on disk.
    pub fn uses_disk(self) -> bool {
        self != Self::MemoryOnly
    }
}

/// Where in memory a block's contents are. Both draw on the one budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryMode {
    /// In the process's allocator. Typed values are always here.
    OnHeap,
    /// In a shard's arena, where every plain put goes.
    OffHeap,
}

/// How to store a block. A bare [`StorageLevel`] converts into this.
///
/// ```
/// use blockyard::{PutOptions, StorageLevel};
///
/// let options = PutOptions::new(StorageLevel::DiskOnly).metadata("etag=42");
/// ```
#[derive(Clone, Debug, Default)]
pub struct PutOptions {
    pub(crate) level: StorageLevel,
    pub(crate) metadata: Bytes,
    pub(crate) serialized: Option<MemoryMode>,
    pub(crate) ttl: Option<Duration>,
    pub(crate) is_protected: bool,
    pub(crate) shape: Bytes,
    /// The store is a cache, and writes the block to disk only if it earns that.
    pub(crate) needs_admission: bool,
    /// `None` leaves it to the store.
    pub(crate) compression: Option<Compression>,
    /// The block's form on disk, if its caller's thread has made that.
    pub(crate) compressed: Option<Arc<Compressed>>,
}

impl PutOptions {
    /// Options for a put at `level`, with no metadata.
    pub fn new(level: StorageLevel) -> Self {
        Self { level, ..Self::default() }
    }

    /// Attaches up to [`MAX_METADATA_BYTES`](crate::limits::MAX_METADATA_BYTES) to the block. Every
    /// read returns them with the bytes of the same put.
    #[must_use]
    pub fn metadata(mut self, metadata: impl Into<Bytes>) -> Self {
        self.metadata = metadata.into();
        self
    }

    /// Has the block expire this long after it is stored, by the system's clock. From then on it is
    /// absent, also after a restart, and its space is reclaimed. Reads do not extend its life.
    ///
    /// ```
    /// use std::time::Duration;
    /// use blockyard::{Config, PutOptions, blocking::Engine};
    ///
    /// let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch())?;
    /// engine.put("token", "secret", PutOptions::default().ttl(Duration::from_secs(3600)))?;
    /// assert!(engine.status("token")?.is_some_and(|status| status.expires_at.is_some()));
    /// # Ok::<(), blockyard::Error>(())
    /// ```
    #[must_use]
    pub fn ttl(mut self, time_to_live: Duration) -> Self {
        self.ttl = Some(time_to_live);
        self
    }

    /// Keeps a [cache](crate::Config::cache) from evicting the block from its disk. It is for a block
    /// that has no second source. Stream blocks and map outputs are put this way.
    #[must_use]
    pub fn protected(mut self) -> Self {
        self.is_protected = true;
        self
    }

    /// Compresses the block on disk in this way, whatever the [store's](crate::Config::compression) is.
    #[must_use]
    pub fn compression(mut self, compression: Compression) -> Self {
        self.compression = Some(compression);
        self
    }

    /// Keeps the shape of the block's values with it, in at most
    /// [`MAX_SHAPE_BYTES`](crate::limits::MAX_SHAPE_BYTES).
    pub(crate) fn shape(mut self, shape: Bytes) -> Self {
        self.shape = shape;
        self
    }

    /// Has [`put_iterator`](crate::Engine::put_iterator) keep serialized bytes in memory, as Spark's
    /// `_SER` and `OFF_HEAP` levels do, and not the values themselves. Other puts ignore it.
    #[must_use]
    pub fn serialized(mut self, mode: MemoryMode) -> Self {
        self.serialized = Some(mode);
        self
    }
}

impl From<StorageLevel> for PutOptions {
    fn from(level: StorageLevel) -> Self {
        Self::new(level)
    }
}
