//! When blocks expire. Times are milliseconds since the Unix epoch, as records hold them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// The time of day, which unlike a shard's timers means the same after a restart.
#[derive(Clone)]
pub(crate) struct Calendar(Arc<dyn Fn() -> Duration + Send + Sync>);

impl Calendar {
    pub fn new(since_epoch: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self(Arc::new(since_epoch))
    }

    pub fn system() -> Self {
        Self::new(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    pub fn now(&self) -> u64 {
        millis((self.0)())
    }

    /// Rounded down, so that no block outlives `time_to_live`.
    pub fn after(&self, time_to_live: Duration) -> u64 {
        millis((self.0)().saturating_add(time_to_live))
    }

    /// Reads the clock only for a block that expires.
    #[inline]
    pub fn has_passed(&self, expiry: Option<u64>) -> bool {
        expiry.is_some_and(|expiry| expiry <= self.now())
    }
}

pub(crate) fn system_time(expiry: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(expiry)
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
