//! Waiting for shared state to change, on any thread and without a runtime.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::Notify;

/// A flag that is raised once.
#[derive(Default)]
pub(super) struct Signal {
    raised: AtomicBool,
    changed: Notify,
}

impl Signal {
    pub fn raise(&self) {
        self.raised.store(true, Ordering::Release);
        self.changed.notify_waiters();
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Acquire)
    }

    pub async fn wait(&self) {
        until(&self.changed, || self.is_raised().then_some(())).await;
    }
}

/// Runs `check` now and after each `notify_waiters`, until it gives a value.
pub(super) async fn until<T>(changed: &Notify, mut check: impl FnMut() -> Option<T>) -> T {
    loop {
        // A change from here on wakes it, even before it is polled.
        let notified = changed.notified();
        if let Some(value) = check() {
            return value;
        }
        notified.await;
    }
}
