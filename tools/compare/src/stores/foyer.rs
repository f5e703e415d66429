//! foyer's hybrid cache on a direct-I/O device, paced so that it drops no writes.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ahash::RandomState;
use anyhow::Result;
use bytes::Bytes;
use foyer::{
    BlockEngineConfig, DeviceBuilder, FsDeviceBuilder, HybridCache, HybridCacheBuilder,
    HybridCachePolicy, HybridCacheProperties, IoEngineConfig, Load, Location, PsyncIoEngineConfig,
    RecoverMode, S3FifoConfig, UringIoEngineConfig,
};
use tokio::sync::Semaphore;

use super::{Callers, Check, Found, Role, Setup, Store};
use crate::host;
use crate::plan::{CORES, Contender, IN_FLIGHT, KIB, MIB};

const PAGE: usize = 4 * KIB;

pub struct Foyer {
    cache: HybridCache<String, Bytes, RandomState>,
    dir: PathBuf,
    role: Role,
    /// Pages of a flusher's buffer. foyer drops an insert that does not fit, so puts wait for these.
    room: Arc<Semaphore>,
    /// Pages taken that nothing is yet waiting to give back.
    taken: AtomicUsize,
    batch_pages: usize,
}

impl Foyer {
    pub async fn open(setup: Setup, variant: Contender) -> Result<Self> {
        // It makes room by evicting, which loses values. So it gets more than it can fill, unless the
        // row is about making room.
        let capacity = match setup.role {
            Role::Overwritten => (setup.data_bytes / 2 * 5).max(256 * MIB),
            _ => (setup.memory_bytes * 64).max(4096 * MIB),
        };
        let device =
            FsDeviceBuilder::new(&setup.dir).with_capacity(capacity).with_direct(true).build()?;
        let buffer_bytes = setup.buffer_bytes() / CORES;
        let engine = BlockEngineConfig::new(device)
            .with_flushers(CORES)
            .with_buffer_pool_size(CORES * buffer_bytes)
            .with_submit_queue_size_threshold(2 * CORES * buffer_bytes);
        let io: Box<dyn IoEngineConfig> = match variant {
            // Each of its threads spins, so a second would leave the callers no core.
            Contender::FoyerUring => {
                Box::new(UringIoEngineConfig::new().with_io_depth(2 * IN_FLIGHT))
            }
            _ => Box::new(PsyncIoEngineConfig::new()),
        };
        let cache = HybridCacheBuilder::new()
            .with_policy(match setup.role {
                Role::Tiered => HybridCachePolicy::WriteOnEviction,
                _ => HybridCachePolicy::WriteOnInsertion,
            })
            .with_flush_on_close(false)
            .memory(setup.memory_bytes)
            .with_eviction_config(S3FifoConfig::default())
            .with_hash_builder(RandomState::new())
            .with_weighter(|_, value: &Bytes| value.len())
            .storage()
            .with_io_engine_config(io)
            .with_engine_config(engine)
            .with_recover_mode(RecoverMode::None)
            .build()
            .await?;
        let pages = buffer_bytes / PAGE;
        let (room, taken) = (Arc::new(Semaphore::new(pages)), AtomicUsize::new(0));
        Ok(Self { cache, dir: setup.dir, role: setup.role, room, taken, batch_pages: pages / 4 })
    }

    /// Gives pages back, a batch at a time, once the flushers have written them.
    fn release_when_written(&self, pages: usize) {
        if self.taken.fetch_add(pages, Ordering::AcqRel) + pages < self.batch_pages {
            return;
        }
        let batch = self.taken.swap(0, Ordering::AcqRel);
        let (storage, room) = (self.cache.storage().clone(), self.room.clone());
        tokio::spawn(async move {
            storage.wait().await;
            room.add_permits(batch);
        });
    }
}

impl Store for Foyer {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        // The entry's header and key spill into one more page.
        let pages = value.len() / PAGE + 1;
        self.room.acquire_many(pages as u32).await?.forget();
        let location = if self.role == Role::Tiered { Location::Default } else { Location::OnDisk };
        let properties = HybridCacheProperties::default().with_location(location);
        self.cache.insert_with_properties(key.to_owned(), value, properties);
        self.release_when_written(pages);
        Ok(())
    }

    async fn get(&self, key: &str, check: impl Check) -> Result<Found> {
        if self.role == Role::Tiered {
            return Ok(self.cache.get(key).await?.map(|entry| check.accepts(&entry.value()[..])));
        }
        // Straight from its disk tier, which spares it a task and an insert into memory.
        Ok(match self.cache.storage().load(key).await? {
            Load::Entry { value, .. } => Some(check.accepts(value)),
            Load::Piece { piece, .. } => Some(check.accepts(&piece.value()[..])),
            Load::Miss | Load::Throttled => None,
        })
    }

    async fn flush(&self) -> Result<()> {
        self.cache.storage().wait().await;
        // It never syncs by itself.
        host::sync_filesystem(&self.dir)
    }

    fn callers(&self) -> Callers {
        Callers::Tasks
    }
}
