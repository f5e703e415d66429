//! The files of one shard that callers' threads may read for themselves.
//!
//! A read in the kernel keeps its file open. An open file outlives its deletion, and pages that have been
//! written never change, so compaction need not wait for such a read. A segment's key is reused only after
//! the index has no location in it, so a reader must hold its location's lock while it asks here.

use std::collections::BTreeMap;

use crate::serial::Serial;
use crate::sync::RwLock;

pub(crate) struct Published<F>(RwLock<State<F>>);

struct State<F> {
    /// By key.
    segments: Vec<Option<Stored>>,
    /// By the version of their blocks.
    blobs: BTreeMap<Serial, Stored>,
    /// The files that the shard has opened, by name.
    open: BTreeMap<Serial, F>,
}

#[derive(Clone, Copy)]
struct Stored {
    name: Serial,
    dir: usize,
    /// The bytes before this offset are in the file. Later ones may be only in the shard's buffers.
    written: u64,
}

impl<F: Clone> Published<F> {
    pub fn new() -> Self {
        let (segments, blobs, open) = Default::default();
        Self(RwLock::new(State { segments, blobs, open }))
    }

    /// A segment's file and directory, if the shard has opened it and written it up to `end`.
    pub fn segment(&self, key: u32, end: u64) -> Option<(F, usize)> {
        let state = self.0.read();
        let stored = state.segments.get(key as usize)?.filter(|it| end <= it.written)?;
        Some((state.open.get(&stored.name)?.clone(), stored.dir))
    }

    pub fn blob(&self, version: Serial) -> Option<(F, usize)> {
        let state = self.0.read();
        let stored = state.blobs.get(&version)?;
        Some((state.open.get(&stored.name)?.clone(), stored.dir))
    }

    pub fn set_segment(&self, key: u32, name: Serial, dir: usize, written: u64) {
        let segments = &mut self.0.write().segments;
        segments.resize(segments.len().max(key as usize + 1), None);
        segments[key as usize] = Some(Stored { name, dir, written });
    }

    pub fn add_blob(&self, version: Serial, name: Serial, dir: usize) {
        self.0.write().blobs.insert(version, Stored { name, dir, written: u64::MAX });
    }

    pub fn remove_blob(&self, version: Serial) {
        self.0.write().blobs.remove(&version);
    }

    pub fn open(&self, name: Serial, file: F) {
        let _old = self.0.write().open.insert(name, file);
    }

    pub fn close(&self, name: Serial) {
        // Closing a file can be slow, so it is dropped after the lock.
        let _file = self.0.write().open.remove(&name);
    }
}
