//! A task's share of the unroll memory.

use std::fmt;

use crate::{Engine, MemoryMode};

/// A task's right to unroll blocks, from [`MemoryStore::task`](super::MemoryStore::task). Dropping
/// it, in a panic too, releases the task's unroll memory; partial blocks cannot outlive it.
pub struct Task {
    engine: Engine,
    id: u64,
    serial: u64,
}

impl Task {
    pub(super) fn new(engine: &Engine, id: u64) -> Self {
        Self { engine: engine.clone(), id, serial: engine.unroll_table().next_serial() }
    }

    /// The id that it was given.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The unroll memory that this guard holds, in bytes.
    pub fn unroll_memory(&self, mode: MemoryMode) -> u64 {
        self.engine.unroll_table().sum(mode, |task| task == Some(self.key()))
    }

    pub(super) fn key(&self) -> (u64, u64) {
        (self.id, self.serial)
    }

    pub(super) fn is_of(&self, engine: &Engine) -> bool {
        std::ptr::eq(self.engine.unroll_table(), engine.unroll_table())
    }
}

impl Drop for Task {
    /// Anything left belongs to a partial block that was leaked.
    fn drop(&mut self) {
        self.engine.unroll_table().close_all_of(self.key());
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("id", &self.id).finish_non_exhaustive()
    }
}
