//! fjall with its values separated from its keys.

use anyhow::{Result, bail};
use bytes::Bytes;
use fjall::config::CompressionPolicy;
use fjall::{
    CompressionType, Database, Keyspace, KeyspaceCreateOptions, KvSeparationOptions, PersistMode,
};

use super::{Check, Found, Role, Setup, Store};
use crate::plan::Codec;

pub struct Fjall {
    keyspace: Keyspace,
    database: Database,
    role: Role,
}

impl Fjall {
    pub fn open(setup: Setup) -> Result<Self> {
        let compression = match setup.codec {
            Codec::None => CompressionType::None,
            Codec::Lz4 => CompressionType::Lz4,
            Codec::Zstd => bail!("fjall has no Zstandard"),
        };
        let database = Database::builder(&setup.dir)
            .cache_size(setup.memory_bytes as u64)
            .journal_compression(compression)
            // The journal cannot be turned off. This at least saves a system call per put.
            .manual_journal_persist(true)
            .open()?;
        let keyspace = database.keyspace("blocks", || {
            let separation = KvSeparationOptions::default().compression(compression);
            KeyspaceCreateOptions::default()
                .with_kv_separation(Some(separation))
                .data_block_compression_policy(CompressionPolicy::disabled())
                .expect_point_read_hits(true)
                .manual_journal_persist(true)
                // One is filled while another is flushed.
                .max_memtable_size(setup.buffer_bytes() as u64 / 2)
        })?;
        Ok(Self { keyspace, database, role: setup.role })
    }
}

impl Store for Fjall {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        self.keyspace.insert(key, &value[..])?;
        if self.role == Role::Durable {
            self.database.persist(PersistMode::SyncData)?;
        }
        Ok(())
    }

    async fn get(&self, key: &str, check: impl Check) -> Result<Found> {
        Ok(self.keyspace.get(key)?.map(|value| check.accepts(&value[..])))
    }

    /// A synced journal is enough: the memtables need not have been written out.
    async fn flush(&self) -> Result<()> {
        Ok(self.database.persist(PersistMode::SyncData)?)
    }

    fn settle(&self) -> Result<()> {
        Ok(self.keyspace.rotate_memtable_and_wait()?)
    }

    fn uses_page_cache(&self) -> bool {
        true
    }
}
