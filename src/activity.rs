//! Noticing when something has fallen quiet, with no timer while it stays so.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use tokio::sync::Notify;

/// Whether something has happened since it was last asked.
#[derive(Default)]
pub(crate) struct Activity {
    has_happened: CachePadded<AtomicBool>,
    began: Notify,
}

impl Activity {
    /// Only the first call after a [`take`](Self::take) writes, so many threads may call it often.
    #[inline]
    pub fn note(&self) {
        if !self.has_happened.load(Relaxed) {
            self.has_happened.store(true, Relaxed);
            self.began.notify_one();
        }
    }

    pub fn take(&self) -> bool {
        self.has_happened.swap(false, Relaxed)
    }

    /// Waits until something has happened, and then nothing for a whole `pause`.
    pub async fn wait_for_lull<F: Future>(&self, pause: impl Fn() -> F) {
        while !self.has_happened.load(Relaxed) {
            self.began.notified().await;
        }
        while self.take() {
            pause().await;
        }
    }
}
