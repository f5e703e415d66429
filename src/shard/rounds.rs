//! How a shard shares its thread: when it works, lets other tasks run, and sleeps.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use super::Port;
use crate::Result;
use crate::io::Io;
use crate::offload::hosts_callers;

/// Rounds that a busy shard runs before it lets its thread's timers have a go.
const ROUNDS_PER_POLL: usize = 8;

/// Runs `work` in rounds, and submits its I/O after each. Whatever would wake it rings the inbox's
/// bell instead, which costs nothing while the shard is awake.
pub(super) async fn drive(
    port: &Arc<Port>,
    io: &Io,
    busy_poll: Duration,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (mut work, bell) = (pin!(work), Waker::from(port.clone()));
    let mut poller = (!busy_poll.is_zero()).then(|| Poller::new(busy_poll, Instant::now()));
    poll_fn(|task| {
        let cx = &mut Context::from_waker(&bell);
        // Callers on this thread can only follow up on their answers between polls.
        let rounds = if hosts_callers() { 1 } else { ROUNDS_PER_POLL };
        for _ in 0..rounds {
            let had_work = port.inbox.begin_round();
            if let Poll::Ready(outcome) = work.as_mut().poll(cx) {
                return Poll::Ready(outcome);
            }
            io.drive(cx)?;
            if poller.as_mut().is_some_and(|it| it.stays_awake(had_work, Instant::now())) {
                // A caller that shares this CPU cannot send its next request until it runs.
                if !port.inbox.has_rung() {
                    thread::yield_now();
                }
            } else if port.inbox.try_sleep(task.waker()) {
                return Poll::Pending;
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// Keeps a shard running rounds for a while after the last one that had work.
struct Poller {
    window: Duration,
    last_work: Instant,
}

impl Poller {
    fn new(window: Duration, now: Instant) -> Self {
        Self { window, last_work: now }
    }

    fn stays_awake(&mut self, had_work: bool, now: Instant) -> bool {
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
        let mut poller = Poller::new(Duration::from_micros(100), start);
        let rounds = [(false, 99), (true, 150), (false, 249), (false, 250), (true, 900)];
        let awake = rounds.map(|(had_work, micros)| {
            poller.stays_awake(had_work, start + Duration::from_micros(micros))
        });
        assert_eq!(awake, [true, true, true, false, true]);
    }
}
