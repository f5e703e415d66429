//! The system's RocksDB with blob files and direct I/O.

use anyhow::Result;
use bytes::Bytes;
use rocksdb::{
    BlockBasedOptions, Cache, DB, DBCompressionType, DataBlockIndexType, Options, ReadOptions,
    WriteOptions,
};

use super::{Check, Found, Role, Setup, Store};
use crate::plan::{Codec, KIB, MIB};

/// The bindings mention this where they drop `Options`, but RocksDB 7.8, which Debian 12 has, lacks
/// it. Nothing here makes a write buffer manager.
#[expect(unsafe_code, reason = "the linker needs this name")]
#[unsafe(no_mangle)]
extern "C" fn rocksdb_write_buffer_manager_destroy(_: *mut std::ffi::c_void) {
    unreachable!("there is no write buffer manager");
}

pub struct Rocksdb {
    db: DB,
    read: ReadOptions,
    write: WriteOptions,
}

impl Rocksdb {
    pub fn open(setup: Setup) -> Result<Self> {
        let cache = Cache::new_lru_cache(setup.memory_bytes);
        let mut table = BlockBasedOptions::default();
        table.set_block_cache(&cache);
        table.set_bloom_filter(10.0, false);
        table.set_data_block_index_type(DataBlockIndexType::BinaryAndHash);

        let mut options = Options::default();
        options.create_if_missing(true);
        options.set_block_based_table_factory(&table);
        options.set_compression_type(DBCompressionType::None);
        options.set_optimize_filters_for_hits(true);
        options.set_level_compaction_dynamic_level_bytes(true);
        options.set_use_direct_reads(true);
        options.set_use_direct_io_for_flush_and_compaction(true);
        options.set_writable_file_max_buffer_size(4 * MIB as u64);
        options.set_compaction_readahead_size(2 * MIB);
        // Several small memtables let flushes overlap, and keep the device busy.
        options.set_write_buffer_size(setup.buffer_bytes() / 4);
        options.set_max_write_buffer_number(4);
        options.set_max_background_jobs(8);

        options.set_enable_blob_files(true);
        options.set_blob_compression_type(match setup.codec {
            Codec::None => DBCompressionType::None,
            Codec::Lz4 => DBCompressionType::Lz4,
            Codec::Zstd => DBCompressionType::Zstd,
        });
        options.set_min_blob_size(KIB as u64);
        options.set_blob_compaction_readahead_size(2 * MIB as u64);
        // Only these roles overwrite. Elsewhere, collection would move live blobs for nothing.
        options.set_enable_blob_gc(matches!(setup.role, Role::Tiered | Role::Overwritten));
        if setup.role == Role::Tiered {
            options.set_blob_cache(&cache);
        }

        let mut write = WriteOptions::default();
        write.set_sync(setup.role == Role::Durable);
        // A flush makes the other roles' puts durable without writing them twice.
        write.disable_wal(setup.role != Role::Durable);
        Ok(Self { db: DB::open(&options, setup.dir)?, read: ReadOptions::default(), write })
    }
}

impl Store for Rocksdb {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        Ok(self.db.put_opt(key, value, &self.write)?)
    }

    async fn get(&self, key: &str, check: impl Check) -> Result<Found> {
        Ok(self.db.get_pinned_opt(key, &self.read)?.map(|value| check.accepts(&value[..])))
    }

    async fn flush(&self) -> Result<()> {
        Ok(self.db.flush()?)
    }

    /// Its reads are fastest from one level. This moves only keys, not blobs.
    fn settle(&self) -> Result<()> {
        self.db.compact_range(None::<&[u8]>, None::<&[u8]>);
        Ok(())
    }
}
