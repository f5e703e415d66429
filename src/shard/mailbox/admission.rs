//! Admission to a shard's queue.
//!
//! A message that finds no credit is parked whole, and whoever returns credit sends it on. A
//! semaphore would hand that credit to the waiting future instead, and one that its owner has stopped
//! polling, as `buffered` streams do, would keep it from everyone.

use std::collections::BTreeMap;

use crate::sync::{AtomicU32, Mutex, Ordering};

/// These share a word with the free credit, so that nobody slips past those who wait.
const PARKED: u32 = 1 << 30;
const CLOSED: u32 = 1 << 31;
const FREE: u32 = PARKED - 1;

pub(crate) struct Admission<T> {
    state: AtomicU32,
    /// The last ticket given out, and the messages by ticket with the credit that each needs.
    parked: Mutex<(u64, Queue<T>)>,
}

type Queue<T> = BTreeMap<u64, (u32, T)>;

impl<T> Admission<T> {
    pub fn new(credit: u32) -> Self {
        Self { state: AtomicU32::new(credit), parked: Mutex::new((0, BTreeMap::new())) }
    }

    /// Takes `credit` if it is free, nobody waits, and the queue is not closed.
    pub fn try_pass(&self, credit: u32) -> bool {
        let take = |state: u32| (credit..=FREE).contains(&state).then(|| state - credit);
        self.state.fetch_update(Ordering::AcqRel, Ordering::Relaxed, take).is_ok()
    }

    /// Keeps `message` until there is credit for it, and then passes it to `send`, perhaps at once.
    /// After a close, the message is dropped.
    pub fn park(&self, credit: u32, message: T, send: impl Fn(T)) -> u64 {
        let (last_ticket, parked) = &mut *self.parked.lock();
        *last_ticket += 1;
        if self.state.fetch_or(PARKED, Ordering::AcqRel) & CLOSED == 0 {
            parked.insert(*last_ticket, (credit, message));
            self.admit(parked, send);
        }
        *last_ticket
    }

    /// Takes a message back, if it is still parked.
    pub fn withdraw(&self, ticket: u64, send: impl Fn(T)) -> Option<T> {
        let parked = &mut self.parked.lock().1;
        let (_, message) = parked.remove(&ticket)?;
        self.admit(parked, send);
        Some(message)
    }

    pub fn refund(&self, credit: u32, send: impl Fn(T)) {
        if credit > 0 && self.state.fetch_add(credit, Ordering::AcqRel) & PARKED != 0 {
            self.admit(&mut self.parked.lock().1, send);
        }
    }

    pub fn free_credit(&self) -> u32 {
        self.state.load(Ordering::Acquire) & FREE
    }

    pub fn is_closed(&self) -> bool {
        self.state.load(Ordering::Acquire) & CLOSED != 0
    }

    pub fn parked(&self) -> usize {
        self.parked.lock().1.len()
    }

    /// Admits nothing more, and drops what is parked.
    pub fn close(&self) {
        self.state.fetch_or(CLOSED, Ordering::AcqRel);
        let parked = std::mem::take(&mut self.parked.lock().1);
        drop(parked);
    }

    fn admit(&self, parked: &mut Queue<T>, send: impl Fn(T)) {
        while let Some(first) = parked.first_entry() {
            let credit = first.get().0;
            if self.state.load(Ordering::Acquire) & FREE < credit {
                return;
            }
            self.state.fetch_sub(credit, Ordering::AcqRel);
            send(first.remove().1);
        }
        self.state.fetch_and(!PARKED, Ordering::AcqRel);
    }
}
