//! Waiting for shared state to change, on any thread and without a runtime.

use tokio::sync::{Notify, SetOnce};

/// A flag that is raised once.
#[derive(Default)]
pub(super) struct Signal(SetOnce<()>);

impl Signal {
    pub fn raise(&self) {
        let _ = self.0.set(());
    }

    pub fn is_raised(&self) -> bool {
        self.0.initialized()
    }

    pub async fn wait(&self) {
        self.0.wait().await;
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
