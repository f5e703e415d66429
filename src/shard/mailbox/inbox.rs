//! A shard's queue, with a doorbell that costs a wake-up only when the shard sleeps.
//!
//! Every party changes `state` with a read-modify-write. They are therefore in one order, in which
//! either the sender sees that the shard sleeps or has ended, or the shard sees the message.

use std::task::Waker;

use crate::sync::{AtomicU32, Mutex, Ordering, SegQueue};

/// Something has happened since the shard last began a tick.
const RUNG: u32 = 1;
const ASLEEP: u32 = 1 << 1;
const DEAD: u32 = 1 << 2;

/// The low bit of `backlog`: the shard has a timer running, and will look at the queue when it ends.
const HAS_TIMER: u32 = 1;
/// Even then, it is woken each time that the backlog passes a multiple of this.
const WAKE_BACKLOG: u32 = 64 << 1;

pub(crate) struct Inbox<T> {
    queue: SegQueue<T>,
    state: AtomicU32,
    /// The weight of the messages that nobody waits for, since the shard last looked.
    backlog: AtomicU32,
    sleeper: Mutex<Option<Waker>>,
}

impl<T> Inbox<T> {
    pub fn new() -> Self {
        Self {
            queue: SegQueue::new(),
            state: AtomicU32::new(0),
            backlog: AtomicU32::new(0),
            sleeper: Mutex::new(None),
        }
    }

    /// Either the shard receives `message`, or it is dropped. It is never left in the queue.
    pub fn send(&self, message: T) {
        // Dropping a message can send another, so this also keeps `discard` from recursing.
        if self.state.load(Ordering::Relaxed) & DEAD != 0 {
            return;
        }
        self.queue.push(message);
        if !self.ring() {
            self.discard();
        }
    }

    /// Queues a message that nobody waits for. [`ring_lazily`](Self::ring_lazily) must follow.
    pub fn push(&self, message: T) {
        self.queue.push(message);
    }

    /// Waking the shard costs more than such a message, so while they keep coming it is woken for many at
    /// once, and a timer finds the last few.
    pub fn ring_lazily(&self, weight: u32) {
        let before = self.backlog.fetch_add(weight << 1, Ordering::AcqRel);
        let is_due =
            before & HAS_TIMER == 0 || before % WAKE_BACKLOG + (weight << 1) >= WAKE_BACKLOG;
        if is_due && !self.ring() {
            self.discard();
        }
    }

    /// The shard calls this before it looks at the queue. It says whether lazy messages have come.
    pub fn take_backlog(&self, has_timer: bool) -> bool {
        self.backlog.swap(has_timer.into(), Ordering::AcqRel) > HAS_TIMER
    }

    /// Makes the shard run another tick, and returns `false` if it has ended. Of many callers, only
    /// the first since it fell asleep wakes it.
    pub fn ring(&self) -> bool {
        let before = self.state.fetch_or(RUNG, Ordering::AcqRel);
        if before == ASLEEP {
            let sleeper = self.sleeper.lock().take();
            sleeper.into_iter().for_each(Waker::wake);
        }
        before & DEAD == 0
    }

    /// The shard calls this before it looks at the queue, or at anything else that rings. It says
    /// whether anything has rung since the last tick began.
    pub fn begin_tick(&self) -> bool {
        self.state.fetch_and(DEAD, Ordering::AcqRel) & RUNG != 0
    }

    pub fn has_rung(&self) -> bool {
        self.state.load(Ordering::Relaxed) & RUNG != 0
    }

    pub fn receive(&self) -> Option<T> {
        self.queue.pop()
    }

    /// Has the next ring wake `waker`, unless there has been one during this tick.
    pub fn try_sleep(&self, waker: &Waker) -> bool {
        if self.has_rung() {
            return false;
        }
        *self.sleeper.lock() = Some(waker.clone());
        self.state.compare_exchange(0, ASLEEP, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// Ends the inbox for good, and drops what is in it.
    pub fn shut_down(&self) {
        self.state.fetch_or(DEAD, Ordering::AcqRel);
        self.take_backlog(false);
        self.discard();
    }

    fn discard(&self) {
        while self.queue.pop().is_some() {}
    }
}
