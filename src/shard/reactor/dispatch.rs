//! Turning the inbox's requests into tasks, and answering them.

use std::cell::Cell;
use std::future::poll_fn;

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_lite::future::or;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use crate::io::Clock;
use crate::shard::budget::{Budget, Spiller};
use crate::shard::mailbox::Credits;
use crate::shard::ops::backup::back_up;
use crate::shard::ops::expiry::{Alarm, Expirer};
use crate::shard::ops::get::ReadOps;
use crate::shard::ops::handles::Handles;
use crate::shard::ops::pages::Pages;
use crate::shard::ops::put::WriteOps;
use crate::shard::request::{Put, Reply, Request, Target};
use crate::shard::state::Shard;
use crate::{Error, ErrorKind, Result};

/// After finishing this much, the shard submits its I/O before it goes on.
const TICK_WRITE_BYTES: usize = 1 << 20;
/// Freed memory that goes unused for this long, or at most twice that, returns to the kernel.
const SPARE_LIFE: Duration = Duration::from_secs(2);

/// The longest that a request which nobody waits for stays in the queue of a sleeping shard.
const BATCH_DELAY: Duration = Duration::from_millis(1);

/// Gives each of one shard's requests to the right operation.
struct Dispatcher<'s> {
    shard: &'s Shard,
    clock: &'s dyn Clock,
    spiller: &'s Spiller<'s>,
    budget: Budget<'s>,
    expirer: Expirer<'s>,
    reads: ReadOps<'s>,
    writes: WriteOps<'s>,
    handles: Handles<'s>,
    pages: &'s Pages<'s>,
    /// The requests under way when this tick began.
    under_way: Cell<usize>,
    is_expiring: Cell<bool>,
}

/// Serves until the mailbox is closed and every admitted request is done.
pub(in crate::shard) async fn serve(shard: &Shard, clock: &dyn Clock) {
    let spiller = &Spiller { shard, unfinished: Default::default() };
    let (budget, expirer) = (Budget { shard, spiller }, Expirer { shard, spiller });
    let reads = ReadOps { shard, spiller, budget, expirer };
    let writes = WriteOps { shard, spiller, budget, reads };
    let handles = Handles { shard, spiller, budget, reads, writes, held: Default::default() };
    let (under_way, is_expiring) = Default::default();
    let pages = &Pages::new(shard, expirer);
    let dispatcher = Dispatcher {
        shard,
        clock,
        spiller,
        budget,
        expirer,
        reads,
        writes,
        handles,
        pages,
        under_way,
        is_expiring,
    };
    // In this set, the task costs nothing until it is woken.
    let mut idle = FuturesUnordered::from_iter([pages.drop_sorted_ids_when_idle(clock)]);
    or(dispatcher.run(), idle.next().map(drop)).await;
}

impl Dispatcher<'_> {
    async fn run(&self) {
        let (mailbox, clock) = (&self.shard.shared.mailboxes()[self.shard.index], self.clock);
        // Tasks are first polled in the order of arrival, so they queue for their key locks in that
        // order.
        let mut tasks = FuturesUnordered::new();
        let (mut idle_timer, mut batch_timer, mut alarm) = (None, None, Alarm::default());
        poll_fn(|cx| {
            let closing = mailbox.is_closing();
            self.await_backlog(&mut batch_timer, closing, cx);
            while let Some((request, credits)) = mailbox.inbox.receive() {
                tasks.push(self.handle(request, credits));
            }
            self.shard.tick_began.set(Instant::now());
            self.under_way.set(tasks.len());
            let mut refund = Credits::default();
            while let Poll::Ready(Some(credits)) = tasks.poll_next_unpin(cx) {
                refund.add(credits);
                if mailbox.write_bytes(refund) >= TICK_WRITE_BYTES {
                    cx.waker().wake_by_ref();
                    break;
                }
            }
            mailbox.refund(refund);
            self.tidy_memory(&mut idle_timer, cx);
            if !closing && !self.is_expiring.get() && alarm.poll(self.shard, clock, cx).is_ready() {
                self.is_expiring.set(true);
                tasks.push(self.handle(Request::Expire, Credits::default()));
                cx.waker().wake_by_ref();
            }
            if closing && tasks.is_empty() && mailbox.has_no_writes() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
        self.handles.release_all();
        if self.shard.settings.disk.is_cache {
            self.spiller.save_cache(clock).await;
        }
        // The clock may be set back before the next open.
        if self.shard.disk.is_persistent() {
            self.expirer.expire_on_disk(self.shard.shared.calendar.now()).await;
        }
    }

    /// Runs a timer for as long as requests that nobody waits for keep coming, so that they need not
    /// wake the shard. The caller then looks at the queue.
    fn await_backlog(
        &self,
        timer: &mut Option<LocalBoxFuture<'static, ()>>,
        closing: bool,
        cx: &mut Context<'_>,
    ) {
        let inbox = &self.shard.shared.mailboxes()[self.shard.index].inbox;
        timer.take_if(|timer| closing || timer.poll_unpin(cx).is_ready());
        if inbox.take_backlog(timer.is_some()) && timer.is_none() && !closing {
            *timer = Some(self.clock.sleep(BATCH_DELAY));
            // The next tick polls it, and tells the callers.
            cx.waker().wake_by_ref();
        }
    }

    fn tidy_memory(
        &self,
        idle_timer: &mut Option<LocalBoxFuture<'static, ()>>,
        cx: &mut Context<'_>,
    ) {
        let mut memory = self.shard.memory.borrow_mut();
        if memory.defragment() {
            cx.waker().wake_by_ref();
        }
        memory.tidy();
        while memory.has_spare()
            && idle_timer
                .get_or_insert_with(|| self.clock.sleep(SPARE_LIFE))
                .poll_unpin(cx)
                .is_ready()
        {
            *idle_timer = None;
            memory.release_idle();
        }
        if self.shard.shared.ledger.has_too_much_spare() {
            let peers = self.shard.shared.mailboxes().iter().enumerate();
            for (_, mailbox) in peers.filter(|&(peer, _)| peer != self.shard.index) {
                mailbox.inbox.ring();
            }
        }
    }

    /// Every request is a task of this future's size, so only the common ones are inline.
    async fn handle(&self, request: Request, credits: Credits) -> Credits {
        let (histogram, began) = (request.histogram(), self.shard.tick_began.get());
        match request {
            Request::Get(target, extent, reply) => {
                self.answer_about(reply, self.reads.get(&target, extent).await, "get", &target)
            }
            Request::Put(put, data, reply) => {
                let stored = self.writes.put(&put, data).await;
                let stored = stored.map_err(|error| error.during("put", &put.target.id));
                // The caller's next put must find this one gone.
                drop(put);
                self.answer(reply, stored);
            }
            Request::Adopt(entry) => self.writes.adopt(entry).await,
            Request::Write(write, dir) => self.writes.write(write, dir).await,
            other => Box::pin(self.handle_other(other)).await,
        }
        if let Some(histogram) = histogram {
            self.shard.count(|stats| histogram(stats).record(began.elapsed()));
        }
        if self.shard.memory.borrow().has_retired() {
            Box::pin(self.spiller.dispose()).await;
        }
        credits
    }

    async fn handle_other(&self, request: Request) {
        let Self { shard, budget, reads, writes, handles, .. } = self;
        match request {
            Request::Get(..) | Request::Put(..) | Request::Adopt(_) | Request::Write(..) => {
                unreachable!("these are handled inline")
            }
            Request::Promote(promotion) => {
                if let Some(entry) = reads.promote(&promotion).await {
                    promotion.block.pin_copy(entry);
                }
            }
            Request::Status(target, reply) => self.answer(reply, Ok(reads.status(&target).await)),
            Request::Remove { target, tier, only, reply } => {
                let removed = writes.remove(&target, tier, only).await;
                // The caller may count on the memory being free.
                self.spiller.dispose().await;
                self.answer_about(reply, removed, "remove", &target)
            }
            Request::List { prefix, tier, only_earlier, reply } => {
                self.answer(reply, Ok(reads.list(&prefix, tier, only_earlier).await))
            }
            Request::Page(wanted, reply) => self.answer(reply, Ok(self.pages.page(wanted).await)),
            Request::GetFromMemory(target, reply) => {
                self.answer(reply, Ok(reads.get_from_memory(&target).await))
            }
            Request::GetFromDisk(target, reply) => {
                self.answer_about(reply, reads.get_from_disk(&target).await, "get", &target)
            }
            Request::Reserve(demand, need, reply) => {
                self.answer(reply, budget.reserve(demand, need, None).await)
            }
            Request::CommitContents(put, contents, reply) => {
                self.answer_put(reply, writes.commit_contents(&put, *contents).await, &put)
            }
            Request::CommitFile(put, path, reply) => {
                self.answer_put(reply, writes.commit_file(&put, &path).await, &put)
            }
            Request::Open(target, reply) => {
                self.answer_about(reply, handles.open_reader(&target).await, "get", &target)
            }
            Request::ReadOpened(handle, range, reply) => {
                self.answer(reply, handles.read_opened(&handle, range).await)
            }
            Request::BeginUpload(target, level, compression, reply) => {
                let upload = handles.begin_upload(&target, level, compression).await;
                self.answer_about(reply, upload, "put", &target)
            }
            Request::Append(handle, data, reply) => {
                self.answer(reply, handles.append(&handle, data).await)
            }
            Request::CommitUpload(handle, put, reply) => {
                self.answer_put(reply, handles.commit_upload(&handle, &put).await, &put)
            }
            Request::Release(key) => handles.release(key),
            Request::SetState(target, data, reply) => {
                self.answer_about(reply, writes.set_state(&target, data).await, "update", &target)
            }
            Request::LoadStates(prefix, reply) => {
                self.answer(reply, Ok(reads.load_states(&prefix).await))
            }
            Request::Flush(reply) => {
                // Puts that nobody waits for may still be ahead of it.
                shard.locks.wait_for_all(|| ()).await;
                self.answer(reply, shard.disk.log.flush().await);
            }
            Request::Compact(reply) => self.answer(reply, shard.disk.reclaimer.compact().await),
            Request::Backup(request, reply) => {
                let backup = Box::pin(back_up(shard, request, || reply.is_closed())).await;
                self.answer(reply, backup)
            }
            Request::Cut(cut, reply) => {
                self.answer(reply, Box::pin(shard.disk.join_cut(&cut)).await)
            }
            Request::Audit(reply) => self.answer(reply, shard.disk.recovery.audit().await),
            Request::Repair(reply) => self.answer(reply, shard.disk.recovery.repair().await),
            Request::Verify { target, repair, reply } => {
                // A block that the device cannot read may be intact, so a repair leaves it.
                let is_corrupt: fn(&Error) -> bool = |error| error.kind() == ErrorKind::Corrupt;
                let size = reads.verify(&target, repair.then_some(is_corrupt)).await;
                self.answer_about(reply, size, "verify", &target)
            }
            Request::RemoveDamaged(target, reply) => {
                // The read that found the damage has counted it.
                let _ = reads.verify(&target, Some(Error::is_damage)).await;
                self.answer(reply, Ok(()));
            }
            Request::Sleep(duration, reply) => {
                self.clock.sleep(duration).await;
                self.answer(reply, Ok(()));
            }
            Request::FitBudget(reply) => self.answer(reply, budget.evict_excess().await),
            Request::SetQuota(quota, reply) => {
                self.answer(reply, shard.disk.set_quota(quota).await)
            }
            Request::FitQuota(reply) => self.answer(reply, shard.disk.reclaimer.fit_quota().await),
            Request::Stats(reply) => self.answer(reply, Ok(shard.report(self.under_way.get() - 1))),
            Request::Expire => {
                self.expirer.expire().await;
                self.is_expiring.set(false);
            }
            Request::Survey(wanted, reply) => self.answer(reply, Ok(budget.survey(wanted).await)),
            Request::Reclaim(wanted, reply) => self.answer(reply, budget.reclaim(wanted).await),
        }
    }

    fn answer_put(&self, reply: Reply<bool>, stored: Result<bool>, put: &Put) {
        self.answer_about(reply, stored, "put", &put.target);
    }

    fn answer<T>(&self, reply: Reply<T>, result: Result<T>) {
        // A caller that has gone no longer needs its answer.
        let _ = reply.send(result.inspect_err(|error| self.shard.count_error(error)));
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
