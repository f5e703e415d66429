//! When a shard with nothing to do stays awake, because waking it would take longer than waiting.

use std::time::{Duration, Instant};

/// Lone reads in a row before polling starts. A busy shard meets one now and then, and its callers
/// need the CPU.
const LEAST_RUN: u64 = 4;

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

/// Keeps a shard awake for a lone read, on a device that answers within the window.
pub(in crate::shard) struct ReadPoller {
    window: Duration,
    /// The read under way, by its place in the run, and when it began.
    awaited: Option<(u64, Instant)>,
    was_quick: bool,
}

impl ReadPoller {
    pub fn new(window: Duration) -> Self {
        Self { window, awaited: None, was_quick: false }
    }

    /// Takes [`Io::lone_read`](crate::io::Io::lone_read) after each tick.
    pub fn stays_awake(&mut self, read: Option<u64>, now: impl FnOnce() -> Instant) -> bool {
        if read.is_none() && self.awaited.is_none() {
            return false;
        }
        let now = now();
        if let Some((_, began)) = self.awaited.take_if(|(place, _)| Some(*place) != read) {
            self.was_quick = now - began < self.window;
        }
        read.is_some_and(|place| {
            let (_, began) = *self.awaited.get_or_insert((place, now));
            place >= LEAST_RUN && self.was_quick && now - began < self.window
        })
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

    #[test]
    fn a_lone_read_is_polled_only_in_a_run_and_after_a_quick_one() {
        let start = Instant::now();
        let ticks = [
            (Some(2), 0, false, "no read has been timed"),
            (Some(3), 50, false, "the run is too short"),
            (None, 100, false, "nothing is being read"),
            (Some(4), 1000, true, "the last read was quick, however long ago"),
            (Some(4), 1099, true, "within the window"),
            (Some(4), 1100, false, "the window is over"),
            (Some(5), 1500, false, "the last read was slow"),
            (None, 1599, false, "nothing is being read"),
            (Some(6), 1600, true, "the device is quick again"),
            (None, 1610, false, "other I/O has started"),
            (Some(1), 1700, false, "the run starts over"),
        ];
        let mut poller = ReadPoller::new(Duration::from_micros(100));
        let mut turned_off = ReadPoller::new(Duration::ZERO);
        for (read, micros, expected, why) in ticks {
            let now = || start + Duration::from_micros(micros);
            assert_eq!(poller.stays_awake(read, now), expected, "{why}");
            assert!(!turned_off.stays_awake(read, now));
        }
    }
}
