//! Spark's storage classes under their own names, as views of an [`Engine`](crate::Engine).
//!
//! | View | From | For |
//! |---|---|---|
//! | [`MemoryStore`] | `engine.memory_store()` | Bytes or typed values in memory, unrolled within the budget |
//! | [`DiskStore`] | `engine.disk_store()` | Bytes on disk |
//! | [`DiskBlockManager`] | `engine.disk_block_manager()` | Paths, and temporary files that can become blocks |
//! | [`Broadcast`] | `engine.broadcast(id)` | One value in checksummed pieces |
//! | [`MapOutputWriter`], [`MapOutput`] | `engine.map_output_writer(..)`, `engine.map_output(..)` | A map task's shuffle output |
//!
//! As in Spark, the first put of an id through these wins. Plain threads call them through
//! [`blocking::wait`](crate::blocking::wait).

mod broadcast;
mod disk_block_manager;
mod disk_store;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod iterators;
mod memory_store;
mod pieces;
mod serialized;
mod serializer;
mod shape;
mod shuffle;
mod size;
mod tasks;
mod unroll;
mod value_reader;
mod values;

pub use self::broadcast::{Broadcast, BroadcastValue};
pub use self::disk_block_manager::{DiskBlockManager, TempBlock};
pub use self::disk_store::DiskStore;
pub use self::iterators::Unstored;
pub use self::memory_store::MemoryStore;
pub use self::serialized::{PartiallySerialized, SerializedValues};
pub use self::serializer::{Postcard, Serializer};
pub(crate) use self::serializer::{decode_one, encode_one};
pub use self::shuffle::{MapOutput, MapOutputWriter};
pub use self::size::HeapSize;
pub use self::tasks::Task;

pub use self::value_reader::{ValueIter, ValueReader};
pub use self::values::{PartiallyUnrolled, SharedValues};

/// How a put that may run out of memory ended.
#[derive(Debug, PartialEq, Eq)]
#[must_use = "the block may not have been stored"]
pub enum PutOutcome<R = ()> {
    /// The block is stored.
    Stored,
    /// Another put of this id came first, and its block stays.
    AlreadyPresent,
    /// Memory ran out, and nothing was stored. This is what the caller gave, to use another way.
    NoRoom(R),
}

impl<R> PutOutcome<R> {
    /// Whether this put stored the block.
    pub fn is_stored(&self) -> bool {
        matches!(self, Self::Stored)
    }

    fn of_commit(stored: bool) -> Self {
        if stored { Self::Stored } else { Self::AlreadyPresent }
    }
}
