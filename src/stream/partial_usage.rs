//! The memory and disk space that all connections' unfinished records take.

use parking_lot::Mutex;
use tokio::sync::Notify;

pub(super) const MEMORY_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Partials {
    pub usage: Mutex<Usage>,
    pub freed: Notify,
}

#[derive(Default)]
pub(super) struct Usage {
    pub in_memory: usize,
    pub on_disk: u64,
    /// Whether some connection has the right to pass the bound.
    pub is_overdrawn: bool,
}

impl Partials {
    pub fn is_over_bound(&self) -> bool {
        self.usage.lock().in_memory > MEMORY_BYTES
    }
}
