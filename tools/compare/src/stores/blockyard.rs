//! blockyard through its public API, with its defaults but for what a variant names.

use anyhow::Result;
use blockyard::{Compression, Config, Engine, IoMode, StorageLevel, SyncMode};
use bytes::Bytes;

use super::{Callers, Check, Found, Role, Setup, Store};
use crate::plan::{CORES, Codec, Contender};

pub struct Blockyard {
    engine: Engine,
    level: StorageLevel,
    variant: Contender,
}

impl Blockyard {
    pub async fn open(setup: Setup, variant: Contender) -> Result<Self> {
        let config = Config::new()
            .scratch()
            .dir(setup.dir)
            .memory(setup.memory_bytes as u64)
            .shards(if variant == Contender::OneShard { 1 } else { CORES })
            // Not `Auto`: a silent fallback would be reported as io_uring's figure.
            .io(if variant == Contender::Blocking { IoMode::Blocking } else { IoMode::Uring })
            .compression(match setup.codec {
                Codec::None => Compression::None,
                Codec::Lz4 => Compression::Lz4,
                Codec::Zstd => Compression::Zstd,
            })
            .direct_io(variant != Contender::Buffered);
        let (config, level) = match setup.role {
            Role::Overwritten if variant == Contender::NearlyFull => {
                let config = config.disk_quota(setup.data_bytes as u64 / 4 * 5);
                (config.persistent(SyncMode::OnFlush), StorageLevel::DiskOnly)
            }
            Role::Disk | Role::Overwritten => {
                (config.persistent(SyncMode::OnFlush), StorageLevel::DiskOnly)
            }
            Role::Durable => (config.persistent(SyncMode::Always), StorageLevel::DiskOnly),
            // With the default segments, so small a set would hardly ever be due for compaction.
            Role::Tiered => {
                let segment_size = (setup.memory_bytes as u64 / 4).min(64 << 20);
                (config.segment_size(segment_size), StorageLevel::MemoryAndDisk)
            }
            Role::Memory => (config, StorageLevel::MemoryOnly),
        };
        Ok(Self { engine: Engine::open(config).await?, level, variant })
    }
}

impl Store for Blockyard {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        Ok(self.engine.put(key, value, self.level).await?)
    }

    async fn get(&self, key: &str, check: impl Check) -> Result<Found> {
        Ok(self.engine.get(key).await?.map(|block| check.accepts(block)))
    }

    async fn flush(&self) -> Result<()> {
        Ok(self.engine.flush().await?)
    }

    fn callers(&self) -> Callers {
        match self.variant {
            Contender::ShardLocal | Contender::OneShard => Callers::Shards(self.engine.clone()),
            _ => Callers::Tasks,
        }
    }

    fn uses_page_cache(&self) -> bool {
        self.variant == Contender::Buffered
    }

    async fn compactions(&self) -> Result<Option<u64>> {
        Ok(Some(self.engine.stats().await?.shards.iter().map(|shard| shard.compactions).sum()))
    }

    fn engine(&self) -> Option<&Engine> {
        Some(&self.engine)
    }
}
