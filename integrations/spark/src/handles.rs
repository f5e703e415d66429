//! The numbers that Java holds in place of pointers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use parking_lot::RwLock;

use crate::Result;

/// Unique across all tables and never reused, so a stale or misplaced one finds nothing.
pub type Handle = i64;

static NEXT: AtomicI64 = AtomicI64::new(1);

/// Values by handle. One that is removed lives until the calls that are using it return.
pub struct Handles<T> {
    when_absent: &'static str,
    values: RwLock<BTreeMap<Handle, Arc<T>>>,
}

impl<T> Handles<T> {
    pub const fn new(when_absent: &'static str) -> Self {
        Self { when_absent, values: RwLock::new(BTreeMap::new()) }
    }

    pub fn insert(&self, value: T) -> Handle {
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        self.values.write().insert(handle, value.into());
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        let values = self.values.read();
        Ok(values.get(&handle).ok_or(self.when_absent)?.clone())
    }

    pub fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        let mut values = self.values.write();
        Ok(values.remove(&handle).ok_or(self.when_absent)?)
    }

    pub fn count(&self) -> usize {
        self.values.read().len()
    }
}
