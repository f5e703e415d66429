//! When a shard with nothing to do stays awake, because waking it would take longer than waiting.

use std::time::{Duration, Instant};

/// Keeps a shard running ticks for a while after the last one that had work.
pub(in crate::shard) struct BusyPoller {
    window: Duration,
    last_work: Instant,
}

impl BusyPoller {
    pub fn new(window: Duration, now: Instant) -> Self {
        Self { window, last_work: now }
    }

    pub fn stays_awake(&mut self, had_work: bool, now: Instant) -> bool {
        if had_work {
            self.last_work = now;
        }
        now - self.last_work < self.window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_ends_one_window_after_the_last_work() {
        let start = Instant::now();
        let mut poller = BusyPoller::new(Duration::from_micros(100), start);
        let ticks = [(false, 99), (true, 150), (false, 249), (false, 250), (true, 900)];
        let awake = ticks.map(|(had_work, micros)| {
            poller.stays_awake(had_work, start + Duration::from_micros(micros))
        });
        assert_eq!(awake, [true, true, true, false, true]);
    }
}
