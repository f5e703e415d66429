//! How a shard shares its thread: when it works, lets other tasks run, and sleeps.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Instant;

use super::polling::{BusyPoller, ReadPoller};
use super::{Port, ShardSettings};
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
    settings: ShardSettings,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (mut work, bell) = (pin!(work), Waker::from(port.clone()));
    let ShardSettings { busy_poll, read_poll, .. } = settings;
    let mut busy = (!busy_poll.is_zero()).then(|| BusyPoller::new(busy_poll, Instant::now()));
    let mut reads = ReadPoller::new(read_poll);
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
            if reads.stays_awake(io.lone_read(), Instant::now) {
                // Yielding here could cost the read a busy thread's whole time slice.
                continue;
            }
            if busy.as_mut().is_some_and(|it| it.stays_awake(had_work, Instant::now())) {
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
