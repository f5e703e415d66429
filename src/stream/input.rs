//! What one input stream keeps across the restarts of its receiver.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_lite::future::poll_once;
use parking_lot::Mutex;
use smol_str::SmolStr;

use super::limiter::RateLimiter;
use super::position::PositionChanges;
use super::{BlockInfo, InputStats, WaitReason};

#[derive(Default)]
pub(super) struct Input {
    pub name: SmolStr,
    pub limiter: RateLimiter,
    pub stats: Mutex<InputStats>,
    pub last_metadata: Mutex<Option<Bytes>>,
    pub positions: Mutex<BTreeMap<String, Bytes>>,
    /// How many of its tasks wait, by reason.
    waiters: [AtomicU32; WaitReason::ALL.len()],
}

/// Counts as a waiter until it is dropped.
pub(super) struct Waiter<'a>(&'a AtomicU32);

impl Input {
    pub fn new(name: SmolStr) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn note_report(&self, block: BlockInfo, changes: PositionChanges) {
        if block.records > 0 && block.metadata.is_some() {
            *self.last_metadata.lock() = block.metadata;
        }
        let mut positions = self.positions.lock();
        for (position, value) in changes {
            match value {
                Some(value) => positions.insert(position.key, value),
                None => positions.remove(&position.key),
            };
        }
    }

    pub fn begin_wait(&self, reason: WaitReason) -> Waiter<'_> {
        let waiters = &self.waiters[reason as usize];
        waiters.fetch_add(1, Relaxed);
        Waiter(waiters)
    }

    /// Awaits `future`, and shows `reason` in the statistics while that is not ready.
    pub async fn wait<T>(&self, reason: WaitReason, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        if let Some(output) = poll_once(&mut future).await {
            return output;
        }
        let _waiter = self.begin_wait(reason);
        future.await
    }

    pub fn snapshot(&self) -> InputStats {
        let has_waiters = |&reason: &WaitReason| self.waiters[reason as usize].load(Relaxed) > 0;
        InputStats {
            name: self.name.to_string(),
            waits_for: WaitReason::ALL.into_iter().find(has_waiters),
            rate_limit: self.limiter.rate(),
            ..self.stats.lock().clone()
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
