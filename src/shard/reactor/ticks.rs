//! How a shard shares its thread: when it works, lets other tasks run, and sleeps.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use super::polling::BusyPoller;
use crate::Result;
use crate::io::Io;
use crate::offload::hosts_callers;
use crate::shard::mailbox::Mailbox;

/// Ticks that a busy shard runs before it lets its thread's timers have a go.
const TICKS_PER_POLL: usize = 8;

/// Runs `work` in ticks, and submits its I/O after each. Whatever would wake it rings the inbox's
/// doorbell instead, which costs nothing while the shard is awake.
pub(in crate::shard) async fn drive(
    mailbox: &Arc<Mailbox>,
    io: &Io,
    busy_poll: Duration,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (mut work, doorbell) = (pin!(work), Waker::from(mailbox.clone()));

    let mut busy = (!busy_poll.is_zero()).then(|| BusyPoller::new(busy_poll, Instant::now()));

    poll_fn(|task| {
        let cx = &mut Context::from_waker(&doorbell);
        // Callers on this thread can only follow up on their answers between polls.
        let ticks = if hosts_callers() { 1 } else { TICKS_PER_POLL };
        for _ in 0..ticks {
            let had_work = mailbox.inbox.begin_tick();
            if let Poll::Ready(outcome) = work.as_mut().poll(cx) {
                return Poll::Ready(outcome);
            }
            io.drive(cx)?;
            if busy.as_mut().is_some_and(|it| it.stays_awake(had_work, Instant::now())) {
                // A caller that shares this CPU cannot send its next request until it runs.
                if !mailbox.inbox.has_rung() {
                    thread::yield_now();
                }
            } else if mailbox.inbox.try_sleep(task.waker()) {
                return Poll::Pending;
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
