//! The primitives of the modules that `tests/loom.rs` checks. That test compiles those modules
//! against a `sync` module of its own, so they import nothing else from this crate but the page
//! allocator.

pub(crate) use std::sync::Arc;
pub(crate) use std::sync::atomic::{AtomicU32, Ordering};

pub(crate) use crossbeam_queue::SegQueue;
pub(crate) use parking_lot::{Mutex, RwLock};
