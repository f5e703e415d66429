//! One executor's engine, with the map outputs that it is writing and serving.

use std::ops::Range;
use std::sync::Mutex;

use blockyard::blocking::wait;
use blockyard::limits::MIN_MEMORY_BYTES;
use blockyard::stats::ShardStats;
use blockyard::storage::{MapOutput, MapOutputWriter};
use blockyard::{Config, Engine, Pinning, StorageLevel};
use bytes::{Buf, Bytes};

use crate::Result;
use crate::handles::{Handle, Handles};

const WRITER_CLOSED: &str = "the map output's writer is closed";

pub struct Store {
    engine: Engine,
    level: StorageLevel,
    /// `None` once its commit has begun.
    writers: Handles<Mutex<Option<MapOutputWriter>>>,
    outputs: Handles<MapOutput>,
}

impl Store {
    /// With no `memory`, every map output goes straight to disk.
    pub fn open(config: Config, memory: u64) -> Result<Self> {
        // Executors that share a host would pin their shards to the same CPUs.
        let config = config.pinning(Pinning::Off).memory(memory.max(MIN_MEMORY_BYTES));
        Ok(Self {
            engine: wait(Engine::open(config))?,
            level: if memory == 0 { StorageLevel::DiskOnly } else { StorageLevel::MemoryAndDisk },
            writers: Handles::new(WRITER_CLOSED),
            outputs: Handles::new("the map output has been removed"),
        })
    }

    pub fn stop(&self) -> Result<()> {
        Ok(wait(self.engine.stop())?)
    }

    pub fn begin(&self, shuffle: u32, map: u64, partitions: u32) -> Result<Handle> {
        let writer = self.engine.map_output_writer(shuffle, map, partitions, self.level)?;
        Ok(self.writers.insert(Mutex::new(Some(writer))))
    }

    pub fn write(&self, writer: Handle, partition: u32, bytes: &[u8]) -> Result<()> {
        let writer = self.writers.get(writer)?;
        // A panic in an earlier write poisons the lock, which keeps a gap from being committed.
        let mut writer = writer.lock().map_err(|_| WRITER_CLOSED)?;
        Ok(wait(writer.as_mut().ok_or(WRITER_CLOSED)?.write(partition, bytes))?)
    }

    /// Closes the writer, and returns the handle of its output.
    pub fn commit(&self, writer: Handle) -> Result<Handle> {
        let writer = self.writers.remove(writer)?.lock().ok().and_then(|mut writer| writer.take());
        Ok(self.serve(wait(writer.ok_or(WRITER_CLOSED)?.commit())?))
    }

    /// Takes a file of partitions as an output, and returns its handle.
    pub fn adopt(&self, shuffle: u32, map: u64, file: &str, lengths: &[u64]) -> Result<Handle> {
        let output = wait(self.engine.commit_map_output_file(shuffle, map, file, lengths))?;
        Ok(self.serve(output))
    }

    fn serve(&self, output: MapOutput) -> Handle {
        // Only a shard can read a block whose record is still in its buffers, and a large block's
        // record is too short to fill one. What fails to be written stays readable there.
        let _ = wait(self.engine.flush());
        self.outputs.insert(output)
    }

    /// Frees what a writer has stored, unless it is closed already.
    pub fn abort(&self, writer: Handle) {
        drop(self.writers.remove(writer));
    }

    pub fn lengths(&self, output: Handle) -> Result<Vec<i64>> {
        Ok(self.outputs.get(output)?.lengths().map(u64::cast_signed).collect())
    }

    /// Where a partition starts, which is where the one before it ends.
    pub fn offset(&self, output: Handle, partition: u32) -> Result<u64> {
        Ok(self.outputs.get(output)?.byte_range(partition..partition)?.start)
    }

    /// As much of `range` as lies in one piece, without a copy: the block's own memory, or the buffer
    /// that this thread has read from the disk and checked.
    pub fn read(&self, output: Handle, range: Range<u64>) -> Result<Bytes> {
        let mut block = self.outputs.get(output)?.blocking_read_bytes(range)?;
        Ok(block.copy_to_bytes(block.chunk().len()))
    }

    pub fn remove(&self, output: Handle) -> Result<()> {
        wait(self.engine.remove(self.outputs.remove(output)?.id()))?;
        Ok(())
    }

    /// The I/O path taken and the folders in use, for the executor's log.
    pub fn describe(&self) -> Result<String> {
        let stats = wait(self.engine.stats())?;
        let folders: Vec<_> = stats.dirs.iter().map(|dir| &dir.path).collect();
        let why = stats.io_fallback.map(|reason| format!(", because {reason}")).unwrap_or_default();
        Ok(format!("{folders:?} with the {} back end{why}", stats.io))
    }

    /// One `name=number` a line.
    pub fn stats(&self) -> Result<String> {
        let stats = wait(self.engine.stats())?;
        let total = |of: fn(&ShardStats) -> u64| stats.shards.iter().map(of).sum();
        let figures = [
            ("shards", stats.shards.len() as u64),
            ("mapOutputs", stats.blocks()),
            ("openWriters", self.writers.count() as u64),
            ("memoryBytes", total(|shard| shard.memory_bytes)),
            ("diskBytes", total(|shard| shard.disk_bytes)),
            ("memoryUsed", stats.memory_used),
            ("diskUsed", stats.disk_used),
            ("memoryReads", stats.memory_hits),
            ("diskReads", total(|shard| shard.disk_hits)),
            ("spills", total(|shard| shard.spills)),
        ];
        Ok(figures.map(|(name, figure)| format!("{name}={figure}")).join("\n"))
    }
}
