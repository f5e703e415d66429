//! A queue of operations in the kernel: a ring, or a context of Linux AIO.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::op::{Completion, Op};

/// It owns each operation until that has completed, and dropping it waits for them all.
pub(super) trait KernelQueue: Send {
    /// Adds an operation for the next [`exchange`](Self::exchange).
    fn push(&mut self, ticket: usize, op: Op);

    /// Submits what fits, and appends what has completed. It says whether it should be called again
    /// without waiting for a completion.
    fn exchange(&mut self, completed: &mut Vec<Completion>) -> io::Result<bool>;

    /// Blocks until something may have completed, or for `timeout`.
    fn wait(&mut self, timeout: Duration);

    fn is_empty(&self) -> bool;
}

/// A queue whose completions wake a task of the shard's runtime.
pub(super) struct Watched<Q> {
    /// Declared first, so that it leaves epoll before the queue closes its descriptor.
    readiness: AsyncFd<RawFd>,
    pub queue: Q,
}

impl<Q: KernelQueue + AsRawFd> Watched<Q> {
    #[allow(unsafe_code)]
    pub fn new(queue: Q) -> io::Result<Self> {
        // SAFETY: the queue keeps its descriptor open and the same, and is dropped after this.
        let readiness =
            unsafe { AsyncFd::register_with_interest(queue.as_raw_fd(), Interest::READABLE) }?;
        Ok(Self { readiness, queue })
    }

    /// As [`Backend::poll`](super::op::Backend::poll).
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        completed: &mut Vec<Completion>,
    ) -> io::Result<()> {
        if self.queue.is_empty() {
            return Ok(());
        }
        // Readiness is cleared before reaping, so a completion that lands later wakes us again.
        while let Poll::Ready(ready) = self.readiness.poll_read_ready(cx) {
            ready?.clear_ready();
        }
        if self.queue.exchange(completed)? {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }
}
