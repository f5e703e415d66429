//! When blocks expire. Times are milliseconds since the Unix epoch, as records hold them.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use nix::time::ClockId;

/// The time of day, which unlike a shard's timers means the same after a restart. It follows the
/// system's clock forward but never back: from there it goes on at the same pace, and stays ahead.
#[derive(Clone)]
pub(crate) struct Calendar(Arc<Clocks<dyn Fn() -> Reading + Send + Sync>>);

struct Clocks<F: ?Sized> {
    /// The latest time of day, in nanoseconds, at which any reading has put the start of the uptime.
    origin: AtomicI64,
    read: F,
}

#[derive(Clone, Copy)]
pub(crate) struct Reading {
    pub time_of_day: Duration,
    /// It is read second, so that a delay between the two cannot put the origin late.
    pub uptime: Duration,
}

impl Calendar {
    pub fn new(read: impl Fn() -> Reading + Send + Sync + 'static) -> Self {
        let calendar = Self(Arc::new(Clocks { origin: i64::MIN.into(), read }));
        calendar.read();
        calendar
    }

    pub fn system() -> Self {
        Self::new(|| Reading {
            time_of_day: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            // rustix's way to this clock crashes under valgrind.
            uptime: ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default(),
        })
    }

    pub fn now(&self) -> u64 {
        millis(self.read().0)
    }

    /// Rounded down, so that no block outlives `time_to_live`.
    pub fn after(&self, time_to_live: Duration) -> u64 {
        millis(self.read().0.saturating_add(time_to_live))
    }

    /// Reads the clock only for a block that expires.
    #[inline]
    pub fn has_passed(&self, expiry: Option<u64>) -> bool {
        expiry.is_some_and(|expiry| expiry <= self.now())
    }

    /// What the system's clock will show at `time`.
    pub fn to_system_clock(&self, time: u64) -> u64 {
        time.saturating_sub(self.lead())
    }

    pub fn at_system_clock(&self, time: u64) -> u64 {
        time.saturating_add(self.lead())
    }

    /// In whole seconds, so that the delay between two clocks' readings does not show.
    fn lead(&self) -> u64 {
        millis(Duration::from_secs((self.read().1 + Duration::from_millis(500)).as_secs()))
    }

    /// The time, and how far it is ahead of the system's clock.
    fn read(&self) -> (Duration, Duration) {
        let Reading { time_of_day, uptime } = (self.0.read)();
        let origin = (time_of_day.as_nanos() as i64).wrapping_sub(uptime.as_nanos() as i64);
        // Readers on many threads would fight over the cache line if each wrote to it.
        let latest = match self.0.origin.load(Relaxed) {
            latest if latest >= origin => latest,
            _ => self.0.origin.fetch_max(origin, Relaxed).max(origin),
        };
        let lead = Duration::from_nanos(latest.abs_diff(origin));
        (time_of_day + lead, lead)
    }
}

pub(crate) fn system_time(expiry: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(expiry)
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
