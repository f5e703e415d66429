//! A place where all shards meet while the engine opens.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::Notify;

use crate::{Error, Result};

/// Unlike tokio's, it releases its waiters when a shard fails instead of arriving.
pub(crate) struct Barrier {
    shards: usize,
    arrivals: AtomicUsize,
    failure: OnceLock<Error>,
    changed: Notify,
}

impl Barrier {
    pub fn new(shards: usize) -> Self {
        Self { shards, arrivals: 0.into(), failure: OnceLock::new(), changed: Notify::new() }
    }

    /// Waits until every shard has called this as often. It gives the error of one that never will.
    pub async fn wait(&self) -> Result<()> {
        let all = (self.arrivals.fetch_add(1, Ordering::AcqRel) + 1).next_multiple_of(self.shards);
        self.changed.notify_waiters();
        loop {
            let changed = self.changed.notified();
            if self.arrivals.load(Ordering::Acquire) >= all {
                return Ok(());
            }
            if let Some(failure) = self.failure.get() {
                return Err(failure.clone());
            }
            changed.await;
        }
    }

    pub fn abort(&self, failure: Error) {
        self.failure.get_or_init(|| failure);
        self.changed.notify_waiters();
    }
}
