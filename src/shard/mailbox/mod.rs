//! The way into a shard: admission, delivery and the reply.
//!
//! A [`Mailbox`] owns the shard's queue and its credits. Any thread may send. A request that has been admitted
//! runs to its end whatever its caller does, and every request is either answered or dropped, which its
//! caller sees as an error.
//!
//! The engine and other shards send, and only the owning shard receives.

mod admission;
mod inbox;

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake};

use futures_util::FutureExt;
use tokio::sync::oneshot;

use self::admission::Admission;
use self::inbox::Inbox;
use super::request::{Reply, Request};
use crate::limits::shard_share;
use crate::{Error, ErrorKind, Result};

/// The most reads, and the most writes, that a shard has queued or under way.
const CREDITS: u32 = 1024;
/// A write takes a credit for each this many bytes, so a shard holds at most 16 MiB of them, or one
/// larger block. Many shards each hold their share.
const CREDIT_BYTES: usize = 16 << 10;
/// A write that nobody waits for counts as one more for each this many bytes, towards waking the shard.
const LAZY_WEIGHT_BYTES: usize = 8 << 10;

/// What a request takes of its shard's queue until it is done. Reads and writes are admitted
/// apart, so that a slow disk holding up writers does not shut readers out.
#[derive(Clone, Copy)]
pub(crate) enum Weight {
    Read,
    Write(usize),
    /// Between shards, for statistics, and to let go of a handle. Each sender has a bounded number
    /// outstanding.
    Exempt,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Credits {
    reads: u32,
    writes: u32,
}

impl Credits {
    pub fn add(&mut self, other: Self) {
        self.reads += other.reads;
        self.writes += other.writes;
    }
}

/// A request that waits for credit. Dropping the sender tells its caller that the wait is over.
type Parked = ((Request, Credits), oneshot::Sender<()>);

/// Withdraws a parked request if its caller goes away.
struct Ticket<'a> {
    mailbox: &'a Mailbox,
    admission: &'a Admission<Parked>,
    number: u64,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.admission.withdraw(self.number, |parked| self.mailbox.admit(parked));
    }
}

/// The credit for one write that nobody will wait for. Dropping it tells the shard of the request, or
/// returns the credit if none was queued.
pub(super) struct Admitted<'a> {
    mailbox: &'a Mailbox,
    credits: Credits,
    bytes: usize,
    is_sent: bool,
}

impl Admitted<'_> {
    /// It wakes nobody, so it may be called under a lock.
    pub fn queue(&mut self, request: Request) {
        self.mailbox.inbox.push((request, self.credits));
        self.is_sent = true;
    }
}

impl Drop for Admitted<'_> {
    fn drop(&mut self) {
        if self.is_sent {
            return self.mailbox.inbox.ring_lazily(1 + (self.bytes / LAZY_WEIGHT_BYTES) as u32);
        }
        self.mailbox.refund(self.credits);
        // A shard that is closing waits for this credit.
        if self.mailbox.writes.is_closed() {
            self.mailbox.inbox.ring();
        }
    }
}

pub(crate) struct Mailbox {
    pub(super) inbox: Inbox<(Request, Credits)>,
    reads: Admission<Parked>,
    writes: Admission<Parked>,
    credit_bytes: usize,
    closing: AtomicBool,
    failure: OnceLock<Error>,
}

impl Mailbox {
    pub(super) fn new(shards: usize) -> Arc<Self> {
        Arc::new(Self {
            inbox: Inbox::new(),
            reads: Admission::new(CREDITS),
            writes: Admission::new(CREDITS),
            credit_bytes: shard_share(CREDIT_BYTES, shards),
            closing: AtomicBool::new(false),
            failure: OnceLock::new(),
        })
    }

    /// Waits for credit, and sends the request. From then on it runs whatever the caller does.
    pub async fn send<T>(
        self: &Arc<Self>,
        weight: Weight,
        request: impl FnOnce(Reply<T>) -> Request,
    ) -> Answer<T> {
        let (admission, count) = self.admission(self.credits(weight));
        if admission.try_pass(count) {
            return self.deliver(weight, request);
        }
        let ((reply, receiver), (waiting, admitted)) = (oneshot::channel(), oneshot::channel());
        let parked = ((request(reply), self.credits(weight)), waiting);
        let number = admission.park(count, parked, |parked| self.admit(parked));
        let _ticket = Ticket { mailbox: self, admission, number };
        let _ = admitted.await;
        Answer(Awaited::Sent(receiver, self.clone()))
    }

    pub async fn call<T>(
        self: &Arc<Self>,
        weight: Weight,
        request: impl FnOnce(Reply<T>) -> Request,
    ) -> Result<T> {
        self.send(weight, request).await.await
    }

    pub fn try_send<T>(
        self: &Arc<Self>,
        weight: Weight,
        request: impl FnOnce(Reply<T>) -> Request,
    ) -> Result<Answer<T>> {
        let (admission, count) = self.admission(self.credits(weight));
        match admission.try_pass(count) {
            true => Ok(self.deliver(weight, request)),
            false if self.is_closing() => Err(self.why_closed()),
            false => Err(Error::new(ErrorKind::Busy, "the shard's queue is full")),
        }
    }

    /// Takes the credit for a write that nobody will wait for, if it is free now.
    pub(super) fn try_admit(&self, bytes: usize) -> Option<Admitted<'_>> {
        let credits = self.credits(Weight::Write(bytes));
        self.writes.try_pass(credits.writes).then(|| Admitted {
            mailbox: self,
            credits,
            bytes,
            is_sent: false,
        })
    }

    /// Whether it is closed, and every write that was admitted is done. The shard must not end before, since such a write
    /// may have returned to its caller.
    pub(super) fn has_no_writes(&self) -> bool {
        self.writes.is_closed() && self.writes.free_credit() == CREDITS
    }

    /// The number of requests that wait for credit.
    pub fn waiting(&self) -> usize {
        self.reads.parked() + self.writes.parked()
    }

    /// Why a request was refused, or went unanswered.
    pub fn why_closed(&self) -> Error {
        match self.failure.get() {
            Some(failure) => failure.clone(),
            None if self.is_closing() => Error::new(ErrorKind::Stopped, "the engine has stopped"),
            // Unwinding drops the replies before the failure can be recorded.
            None => shard_panicked(),
        }
    }

    /// Sends a request that has been admitted, or is exempt.
    pub(super) fn deliver<T>(
        self: &Arc<Self>,
        weight: Weight,
        request: impl FnOnce(Reply<T>) -> Request,
    ) -> Answer<T> {
        let (reply, receiver) = oneshot::channel();
        self.inbox.send((request(reply), self.credits(weight)));
        Answer(Awaited::Sent(receiver, self.clone()))
    }

    pub(super) fn refund(&self, credits: Credits) {
        self.reads.refund(credits.reads, |parked| self.admit(parked));
        self.writes.refund(credits.writes, |parked| self.admit(parked));
    }

    /// Admits nothing more, and has the shard end once it has done what it has.
    pub(super) fn close(&self) {
        self.closing.store(true, Ordering::Release);
        self.reads.close();
        self.writes.close();
        self.inbox.ring();
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closing.load(Ordering::Acquire)
    }

    /// The shard has ended. Everyone who waits on it, or ever will, gets an error.
    pub(super) fn shut_down(&self, failure: Option<Error>) {
        if let Some(failure) = failure {
            self.failure.get_or_init(|| failure);
        }
        self.close();
        self.inbox.shut_down();
    }

    /// The size of the writes that took these credits.
    pub(super) fn write_bytes(&self, credits: Credits) -> usize {
        credits.writes as usize * self.credit_bytes
    }

    fn credits(&self, weight: Weight) -> Credits {
        let writes = |bytes: usize| (bytes / self.credit_bytes).clamp(1, CREDITS as usize) as u32;
        match weight {
            Weight::Read => Credits { reads: 1, writes: 0 },
            Weight::Write(bytes) => Credits { reads: 0, writes: writes(bytes) },
            Weight::Exempt => Credits::default(),
        }
    }

    fn admit(&self, (message, _waiting): Parked) {
        self.inbox.send(message);
    }

    fn admission(&self, credits: Credits) -> (&Admission<Parked>, u32) {
        match credits.writes {
            0 => (&self.reads, credits.reads),
            writes => (&self.writes, writes),
        }
    }
}

pub(crate) fn shard_panicked() -> Error {
    Error::new(ErrorKind::Panicked, "the shard has panicked")
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.inbox.ring();
    }
}

/// The reply to one request.
pub(crate) struct Answer<T>(Awaited<T>);

enum Awaited<T> {
    Known(std::future::Ready<Result<T>>),
    Sent(oneshot::Receiver<Result<T>>, Arc<Mailbox>),
}

impl<T> Answer<T> {
    pub fn ready(result: Result<T>) -> Self {
        Self(Awaited::Known(std::future::ready(result)))
    }

    /// The requests are all under way already, so awaiting them in turn loses nothing.
    pub async fn all(answers: Vec<Self>) -> Vec<Result<T>> {
        let mut results = Vec::with_capacity(answers.len());
        for answer in answers {
            results.push(answer.await);
        }
        results
    }
}

impl<T> Future for Answer<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        match &mut self.0 {
            Awaited::Known(result) => result.poll_unpin(cx),
            Awaited::Sent(receiver, mailbox) => receiver
                .poll_unpin(cx)
                .map(|reply| reply.unwrap_or_else(|_| Err(mailbox.why_closed()))),
        }
    }
}
