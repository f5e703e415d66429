//! Turning the inbox's requests into tasks, and answering them.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::Shard;
use super::expiry::Alarm;
use super::port::{Credits, Reply};
use super::report::Timed;
use super::request::{Request, Target};
use crate::Result;
use crate::io::Clock;

/// After finishing this much, the shard submits its I/O before it goes on.
const ROUND_WRITE_BYTES: usize = 1 << 20;

/// Freed memory that goes unused for this long, or at most twice that, returns to the kernel.
const SPARE_LIFE: Duration = Duration::from_secs(2);

impl Shard {
    /// Serves until the port is closed and every admitted request is done.
    pub(super) async fn serve(&self, clock: &dyn Clock) {
        let port = &self.cluster.ports()[self.index];
        // They are first polled in the order of arrival, which is how they queue for their turns.
        let mut tasks = FuturesUnordered::new();
        let (mut idle_timer, mut alarm) = (None, Alarm::default());
        poll_fn(|cx| {
            let closing = port.is_closing();
            while let Some((request, credits)) = port.inbox.receive() {
                tasks.push(self.handle(request, credits));
            }
            self.round_began.set(Instant::now());
            self.under_way.set(tasks.len());
            let mut refund = Credits::default();
            while let Poll::Ready(Some(credits)) = tasks.poll_next_unpin(cx) {
                refund.add(credits);
                if refund.write_bytes() >= ROUND_WRITE_BYTES {
                    cx.waker().wake_by_ref();
                    break;
                }
            }
            port.refund(refund);
            self.tidy_memory(&mut idle_timer, clock, cx);
            if !closing && !self.is_expiring.get() && alarm.poll(self, clock, cx).is_ready() {
                self.is_expiring.set(true);
                tasks.push(self.handle(Request::Expire, Credits::default()));
                cx.waker().wake_by_ref();
            }
            if closing && tasks.is_empty() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        self.held.borrow_mut().clear();
        // The clock may be set back before the next open.
        if self.disk.is_persistent() {
            self.expire_on_disk(self.cluster.calendar.now()).await;
        }
    }

    fn tidy_memory(
        &self,
        idle_timer: &mut Option<LocalBoxFuture<'static, ()>>,
        clock: &dyn Clock,
        cx: &mut Context<'_>,
    ) {
        let mut memory = self.memory.borrow_mut();
        memory.tidy();
        while memory.has_spare()
            && idle_timer.get_or_insert_with(|| clock.sleep(SPARE_LIFE)).poll_unpin(cx).is_ready()
        {
            *idle_timer = None;
            memory.release_idle();
        }
        if self.cluster.ledger.has_too_much_spare() {
            let peers = self.cluster.ports().iter().enumerate();
            for (_, port) in peers.filter(|&(peer, _)| peer != self.index) {
                port.inbox.ring();
            }
        }
    }

    /// Every request is a task of this future's size, so only the common ones are inline.
    async fn handle(&self, request: Request, credits: Credits) -> Credits {
        let (timed, began) = (Timed::of(&request), self.round_began.get());
        match request {
            Request::Get { target, extent, reply } => {
                self.answer_about(reply, self.get(&target, extent).await, "get", &target)
            }
            Request::Put { put, data, unsettled, reply } => {
                let stored = self.put(&put, data).await;
                drop(unsettled);
                self.answer_about(reply, stored, "put", &put.target);
            }
            other => Box::pin(self.handle_other(other)).await,
        }
        if let Some(timed) = timed {
            self.time(timed, began);
        }
        if self.memory.borrow().has_retired() {
            Box::pin(self.dispose()).await;
        }
        credits
    }

    async fn handle_other(&self, request: Request) {
        match request {
            Request::Get { .. } | Request::Put { .. } => unreachable!("these are handled inline"),
            Request::Status { target, reply } => self.answer(reply, Ok(self.status(&target).await)),
            Request::Remove { target, tier, only, reply } => {
                let removed = self.remove(&target, tier, only).await;
                // The caller may count on the memory being free.
                self.dispose().await;
                self.answer_about(reply, removed, "remove", &target)
            }
            Request::List { prefix, tier, only_earlier, reply } => {
                self.answer(reply, Ok(self.list(&prefix, tier, only_earlier).await))
            }

            Request::GetFromMemory { target, reply } => {
                self.answer(reply, Ok(self.get_from_memory(&target).await))
            }
            Request::GetFromDisk { target, reply } => {
                self.answer_about(reply, self.get_from_disk(&target).await, "get", &target)
            }
            Request::Reserve { demand, need, reply } => {
                self.answer(reply, self.reserve(demand, need, None).await)
            }
            Request::CommitContents { put, contents, reply } => self.answer_about(
                reply,
                self.commit_contents(&put, *contents).await,
                "put",
                &put.target,
            ),
            Request::CommitFile { put, path, reply } => {
                self.answer_about(reply, self.commit_file(&put, &path).await, "put", &put.target)
            }

            Request::Open { target, reply } => {
                self.answer_about(reply, self.open_reader(&target).await, "get", &target)
            }
            Request::ReadOpened { handle, range, reply } => {
                self.answer(reply, self.read_opened(&handle, range).await)
            }
            Request::BeginUpload { target, level, reply } => {
                self.answer_about(reply, self.begin_upload(&target, level).await, "put", &target);
            }
            Request::Append { handle, data, reply } => {
                self.answer(reply, self.append(&handle, data).await)
            }
            Request::CommitUpload { handle, put, reply } => {
                self.answer_about(
                    reply,
                    self.commit_upload(&handle, &put).await,
                    "put",
                    &put.target,
                );
            }
            Request::Release { key } => drop(self.held.borrow_mut().try_remove(key)),

            Request::SetState { target, data, reply } => {
                self.answer_about(reply, self.set_state(&target, data).await, "update", &target)
            }
            Request::LoadStates { prefix, reply } => {
                self.answer(reply, Ok(self.load_states(&prefix).await))
            }

            Request::Flush { reply } => {
                // Puts that nobody waits for may still be ahead of it.
                self.turns.wait_for_all(|| ()).await;
                self.answer(reply, self.disk.flush().await);
            }
            Request::Compact { reply } => self.answer(reply, self.disk.compact().await),
            Request::Audit { repair: false, reply } => self.answer(reply, self.disk.audit().await),
            Request::Audit { repair: true, reply } => self.answer(reply, self.disk.repair().await),
            Request::Verify { target, repair, reply } => {
                self.answer_about(reply, self.verify(&target, repair).await, "verify", &target)
            }
            Request::Stats { reply } => {
                self.answer(reply, Ok(self.report(self.under_way.get() - 1)))
            }
            Request::Expire => {
                self.expire().await;
                self.is_expiring.set(false);
            }

            Request::Survey { appeal, reply } => self.answer(reply, Ok(self.survey(appeal).await)),
            Request::Reclaim { appeal, reply } => self.answer(reply, self.reclaim(appeal).await),
        }
    }

    fn answer<T>(&self, reply: Reply<T>, result: Result<T>) {
        // A caller that has gone no longer needs its answer.
        let _ = reply.send(result.inspect_err(|error| self.count_error(error)));
    }

    fn answer_about<T>(
        &self,
        reply: Reply<T>,
        result: Result<T>,
        operation: &'static str,
        target: &Target,
    ) {
        self.answer(reply, result.map_err(|error| error.during(operation, &target.id)));
    }
}
