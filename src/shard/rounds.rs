//! How a shard shares its thread: when it works, lets other tasks run, and sleeps.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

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
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (mut work, bell) = (pin!(work), Waker::from(port.clone()));
    poll_fn(|thread| {
        let cx = &mut Context::from_waker(&bell);
        // Callers on this thread can only follow up on their answers between polls.
        let rounds = if hosts_callers() { 1 } else { ROUNDS_PER_POLL };
        for _ in 0..rounds {
            port.inbox.begin_round();
            if let Poll::Ready(outcome) = work.as_mut().poll(cx) {
                return Poll::Ready(outcome);
            }
            io.drive(cx)?;
            if port.inbox.try_sleep(thread.waker()) {
                return Poll::Pending;
            }
        }
        thread.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
