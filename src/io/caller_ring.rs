//! The reads that one caller's thread has in the kernel, and who collects them.
//!
//! Registering the ring with the caller's runtime would panic if that has no I/O driver, and tokio has no way
//! to ask. So a driver collects the completions instead. It lets every other task on its thread run first,
//! and then waits in the kernel for a moment. A watchdog stands in if no driver is being polled.

use std::mem;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use futures_lite::future::or;
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use tokio::sync::oneshot;

use super::op::{Completion, Op, Outcome};
use super::queue::KernelQueue;
use crate::arena::Piece;

/// Reads beyond these bounds go to the shards, whose queues are fair.
const MAX_READS: usize = 128;
const MAX_BYTES: usize = 8 << 20;
/// While a ring is busy, reads are submitted together: by the driver, or once there are this many.
const BATCH_READS: usize = 16;
const BATCH_BYTES: usize = 256 << 10;
/// The longest that one wait keeps a thread from new work. The first completion ends it, so on flash it takes
/// far less. With a shorter limit, a virtual CPU never sleeps, and its host may throttle it.
const WAIT: Duration = Duration::from_millis(1);
/// A yield that takes longer has run other tasks, and more of them may be ready.
const IDLE_YIELD: Duration = Duration::from_micros(20);
/// Once this many reads in a row have had the ring to themselves, the next ones wait in the kernel at once.
/// A yield would find nothing to run, and costs a third of a read.
const LONE_READS: u32 = 8;
/// They do so for this long, and then one yields again, in case the thread has other work by now.
const LONE_PERIOD: Duration = Duration::from_micros(400);
/// After this many waits in vain, the device is slow enough to be left to the watchdog.
const MAX_EMPTY_WAITS: u32 = 20;

/// A buffer, and the number of bytes that have been read into it.
pub(super) type Filled = (Piece, usize);

pub(super) struct Ring {
    state: Mutex<State>,
    /// Held by the read that drives the ring from its own future.
    leader: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// `None` if the host has refused one, and after the close.
    queue: Option<Box<dyn KernelQueue>>,
    replies: Slab<oneshot::Sender<Filled>>,
    bytes: usize,
    unsent_reads: usize,
    unsent_bytes: usize,
    completed: Vec<Completion>,
    /// The number of tasks that have been spawned to drive it, and whether the last still does.
    tasks: u64,
    has_task: bool,
    /// The task is not being polled, as when a caller blocks its runtime.
    is_task_stalled: bool,
    /// A driver has run since the watchdog last looked.
    was_driven: bool,
    lone_reads: u32,
    is_alone_until: Option<Instant>,
}

/// A task's duty to drive a ring. It ends when this is dropped, also by a runtime that shuts down.
struct Duty {
    ring: Arc<Ring>,
    number: u64,
    home: ThreadId,
}

impl Ring {
    pub fn new(queue: Option<Box<dyn KernelQueue>>) -> Arc<Self> {
        let state = Mutex::new(State { queue, ..State::default() });
        Arc::new(Self { state, leader: tokio::sync::Mutex::new(()) })
    }

    /// `None` if the ring is full or the read fails. `started` is called once it is under way.
    pub async fn read(self: &Arc<Self>, read: Op, started: impl FnOnce()) -> Option<Filled> {
        let (filled, is_driven) = self.start(read)?;
        started();
        if is_driven {
            return filled.await.ok();
        }
        let lead = async {
            let _leader = self.leader.lock().await;
            self.drive(None).await;
        };
        or(async { filled.await.ok() }, async {
            lead.await;
            std::future::pending().await
        })
        .await
    }

    pub fn is_idle(&self) -> bool {
        self.state.lock().replies.is_empty()
    }

    /// Collects the completions if no driver has run since the last call. It says whether the ring
    /// has been in use.
    pub fn watch(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else { return true };
        if mem::take(&mut state.was_driven) {
            return true;
        }
        if state.replies.is_empty() {
            return false;
        }
        state.exchange();
        state.is_task_stalled |= state.has_task && !state.completed.is_empty();
        deliver(state);
        true
    }

    /// Finishes the reads under way, and takes no more.
    pub fn close(&self) {
        loop {
            let mut state = self.state.lock();
            if state.replies.is_empty() {
                return state.queue = None;
            }
            state.wait();
            deliver(state);
        }
    }

    /// Also says whether a task will drive the ring.
    fn start(self: &Arc<Self>, read: Op) -> Option<(oneshot::Receiver<Filled>, bool)> {
        // Any other thread would have to wake a worker, and the worker would have to wake it.
        let is_worker = tokio::runtime::worker_index().is_some() && tokio::task::try_id().is_some();
        let (mut guard, (reply, filled)) = (self.state.lock(), oneshot::channel());
        let state = &mut *guard;
        let has_room = state.replies.len() < MAX_READS && state.bytes < MAX_BYTES;
        let queue = state.queue.as_mut().filter(|_| has_room)?;
        state.bytes += read.read_bytes();
        (state.unsent_reads, state.unsent_bytes) =
            (state.unsent_reads + 1, state.unsent_bytes + read.read_bytes());
        queue.push(state.replies.insert(reply), read);
        if state.replies.len() == 1 {
            state.lone_reads = state.lone_reads.saturating_add(1);
            state.exchange();
            if state.completed.is_empty() && state.is_alone_until > Some(Instant::now()) {
                state.was_driven = true;
                state.wait();
            }
        } else {
            (state.lone_reads, state.is_alone_until) = (0, None);
            if state.unsent_reads >= BATCH_READS || state.unsent_bytes >= BATCH_BYTES {
                state.exchange();
            }
        }

        let needs_task =
            is_worker && !state.has_task && state.completed.len() < state.replies.len();
        if needs_task {
            (state.tasks, state.has_task, state.is_task_stalled) = (state.tasks + 1, true, false);
        }
        let (number, is_driven) = (state.tasks, is_worker && !state.is_task_stalled);
        deliver(guard);
        if needs_task {
            let duty = Duty { ring: self.clone(), number, home: thread::current().id() };
            tokio::spawn(async move { duty.ring.drive(Some(&duty)).await });
        }
        Some((filled, is_driven))
    }

    /// Collects completions until the ring is empty.
    async fn drive(&self, duty: Option<&Duty>) {
        let mut empty_waits = 0;
        while empty_waits < MAX_EMPTY_WAITS {
            let yielded = Instant::now();
            tokio::task::yield_now().await;
            let (is_idle, mut state) = (yielded.elapsed() < IDLE_YIELD, self.state.lock());
            if duty.is_some_and(|duty| duty.number != state.tasks) {
                return;
            }
            state.was_driven = true;
            state.exchange();
            if is_idle && state.completed.is_empty() && !state.replies.is_empty() {
                state.wait();
                empty_waits += 1;
            }
            if !state.completed.is_empty() {
                empty_waits = 0;
            }
            let is_done = state.completed.len() == state.replies.len();
            if is_done && is_idle && state.lone_reads >= LONE_READS {
                state.is_alone_until = Some(Instant::now() + LONE_PERIOD);
            }
            if let Some(duty) = duty {
                // A task that another worker has stolen goes on only until the ring's thread spawns one.
                state.has_task = !is_done && duty.home == thread::current().id();
                state.is_task_stalled = false;
            }
            deliver(state);
            if is_done {
                return;
            }
        }
    }
}

impl State {
    fn exchange(&mut self) {
        (self.unsent_reads, self.unsent_bytes) = (0, 0);
        if self.queue.as_mut().is_some_and(|it| it.exchange(&mut self.completed).is_err()) {
            // The queue is broken. Dropping the replies sends their callers to the shards.
            (self.queue, self.bytes) = (None, 0);
            self.completed.clear();
            self.replies.clear();
        }
    }

    fn wait(&mut self) {
        self.queue.iter_mut().for_each(|queue| queue.wait(WAIT));
        self.exchange();
    }
}

/// Answers the reads that have completed. A waker may run any code, so the lock is released first.
fn deliver(mut state: MutexGuard<'_, State>) {
    let State { completed, replies, bytes, .. } = &mut *state;
    let answers = smallvec::SmallVec::<[_; 8]>::from_iter(completed.drain(..).map(|it| {
        *bytes -= it.op.read_bytes();
        (replies.remove(it.ticket), it)
    }));
    drop(state);
    for (reply, Completion { op, result, .. }) in answers {
        if let (Op::Read { buffer, .. }, Ok(Outcome::Count(count))) = (op, result) {
            let _ = reply.send((buffer, count as usize));
        }
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        let mut state = self.ring.state.lock();
        state.has_task &= state.tasks != self.number;
    }
}
