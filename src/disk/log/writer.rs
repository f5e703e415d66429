//! One of a shard's logs in one directory: write-behind, group commit, and starting and sealing segments.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker, ready};

use futures_lite::future::yield_now;
use futures_util::FutureExt;
use futures_util::future::join;
use tokio::sync::{Mutex, MutexGuard, Notify};

use super::batch::{Appender, Lack, Pages, page_at, segment_len_for};
use super::grant::{Grant, worst_case};
use crate::arena::PAGE;
use crate::disk::context::Context;
use crate::disk::dirs::inventory::Marker;
use crate::disk::format::{MarkerState, Record, SegmentName, Serial};
use crate::disk::segment::{Phase, Segment, SegmentFile};
use crate::disk::settings::Durability;
use crate::disk::space::{FIRST_SEGMENT_BYTES, Priority};
use crate::io::{File, OpenMode, Written};
use crate::limits::shard_share;
use crate::{Error, Result};

/// A shard's log writers share one pool of buffers, so only a shard with one directory gets the
/// larger sizes.
const ALONE: Buffering = Buffering { batch_bytes: 2080 << 10, write_behind_bytes: 8 << 20 };
const ONE_OF_SEVERAL: Buffering =
    Buffering { batch_bytes: 1040 << 10, write_behind_bytes: 6 << 20 };
/// Compaction keeps little in the device's queue, where reads would wait behind it.
const SURVIVORS: Buffering = Buffering { batch_bytes: 1040 << 10, write_behind_bytes: 2 << 20 };
/// A smaller batch would lose too much to its header pages.
const MIN_BATCH_BYTES: usize = 264 << 10;
/// Segments grow quickly, because appends wait for each new one.
const SEGMENT_GROWTH: u64 = 8;
/// Appends wait while this many segments are being sealed, each with a descriptor.
const MAX_SEALING: usize = 2;
/// So many syncs at once share the filesystem's work on extents, which zeroing ahead would save.
const MAX_SYNCS_FOR_ZEROING: usize = 4;
/// Before a segment is retired, the puts that have claimed space get this many ticks to be appended.
const DRAIN_TICKS: usize = 16;

/// What a log takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contents {
    Changes,
    /// The records that compaction moves. They are likely to stay, so they are kept apart from new
    /// ones, which would soon make their segments worth compacting again.
    Survivors,
}

/// How a log writer buffers its writes.
#[derive(Clone, Copy)]
struct Buffering {
    /// One write to the device. It has room for whole blocks of 1 MiB, with their headers.
    batch_bytes: usize,
    /// Appends wait while this much is on its way to the device.
    write_behind_bytes: usize,
}

pub(in crate::disk) struct LogWriter {
    ctx: Rc<Context>,
    pub(super) dir: usize,
    contents: Contents,
    buffering: Buffering,
    state: RefCell<State>,
    pub(super) grant: Grant,
    /// Held by the append that is getting a new batch or segment.
    append_lock: Mutex<()>,
    /// Held by the task that is syncing for everyone.
    sync_lock: Mutex<()>,
    /// A write has completed, or a seal has ended.
    progress: Notify,
    seal_wanted: Notify,
}

#[derive(Default)]
struct State {
    appender: Option<Appender>,
    /// The open segment's serial and its marker file, in a store that commits every change.
    open_marker: Option<(Serial, File)>,
    /// The priority with which the open segment took space from the reserve, until the reserve is
    /// refilled.
    borrowed: Option<Priority>,
    /// Writes that have started, in order, and the task that waits for the first.
    in_flight: VecDeque<(Extent, Written)>,
    completion_waker: Option<Waker>,
    held_bytes: usize,
    /// Writes that failed. Their blocks were acknowledged, so they are still read from here. Unless the
    /// directory has failed, the next commit tries them again.
    failed_writes: Vec<Extent>,
    /// Three counts of writes: those started, those completed in order, and those that are durable.
    started: u64,
    completed: u64,
    synced: u64,
    /// The value of `started` after the last write of zeros. No other write may start until that
    /// one completes.
    zeroing: u64,
    /// The segments with completed writes that are not yet durable, and where those writes end.
    unsynced: Vec<Tail>,
    /// Segments whose index has been sent.
    sealing: VecDeque<Tail>,
    /// The segments whose seal failed for a cause that may pass.
    unsealed: Vec<(Tail, Error)>,
}

#[derive(Clone)]
struct Extent {
    tail: Tail,
    pages: Pages,
}

#[derive(Clone)]
struct Tail {
    segment: Rc<Segment>,
    file: File,
    end: u64,
}

impl LogWriter {
    pub(super) fn new(ctx: Rc<Context>, dir: usize, contents: Contents) -> Self {
        let placement = ctx.settings.placement;
        let full = match contents {
            Contents::Changes if placement.has_one_dir_per_shard() => ALONE,
            Contents::Changes => ONE_OF_SEVERAL,
            Contents::Survivors => SURVIVORS,
        };
        let share = |bytes| shard_share(bytes, placement.shards).next_multiple_of(PAGE);
        let buffering = Buffering {
            batch_bytes: share(full.batch_bytes).max(MIN_BATCH_BYTES),
            write_behind_bytes: share(full.write_behind_bytes).max(MIN_BATCH_BYTES + 1),
        };
        let grant = Grant::new(placement.shards);
        let (state, append_lock, sync_lock, progress, seal_wanted) = Default::default();
        Self {
            ctx,
            dir,
            contents,
            buffering,
            state,
            grant,
            append_lock,
            sync_lock,
            progress,
            seal_wanted,
        }
    }

    /// Whether it has yet to seal `segment`.
    pub fn is_writing(&self, segment: &Segment) -> bool {
        let State { appender, sealing, unsealed, .. } = &*self.state.borrow();
        let retired = sealing.iter().chain(unsealed.iter().map(|(tail, _)| tail));
        let open = appender.iter().map(|open| &open.segment);
        retired.map(|tail| &tail.segment).chain(open).any(|it| it.key == segment.key)
    }

    pub fn writes_started(&self) -> u64 {
        self.state.borrow().started
    }

    /// Whether it may be about to add a segment.
    pub fn is_busy(&self) -> bool {
        self.append_lock.try_lock().is_err()
    }

    /// Whether `record` can be pushed at once, whatever its priority.
    pub fn has_capacity(&self, record: &Record<'_>) -> bool {
        let state = self.state.borrow();
        state.borrowed.is_none()
            && state.failed_writes.is_empty()
            && self.ctx.dirs.failure(self.dir).is_none()
            && state
                .appender
                .as_ref()
                .is_some_and(|open| open.lack(record, self.grant.promised()) == Lack::Nothing)
    }

    /// Waits until `record` can be [pushed](Self::push), which must then happen without an await.
    pub async fn make_capacity(&self, record: &Record<'_>, priority: Priority) -> Result<()> {
        let (mut lock, mut ticks) = (None, 0..DRAIN_TICKS);
        loop {
            self.ctx.dirs.check_writable(self.dir)?;
            if !self.state.borrow().failed_writes.is_empty() {
                lock = None;
                Box::pin(self.commit()).await?;
                continue;
            }
            let (lack, held_bytes, sealing) = {
                let state = self.state.borrow();
                let lack = || {
                    state
                        .appender
                        .as_ref()
                        .map_or(Lack::Segment, |it| it.lack(record, self.grant.promised()))
                };
                if lack() == Lack::Segment {
                    self.grant.revoke();
                }
                (lack(), state.held_bytes, state.sealing.len())
            };
            let must_repay = matches!(priority, Priority::Normal | Priority::AnySize)
                && self.state.borrow().borrowed.is_some();
            match lack {
                _ if must_repay && lock.is_some() => {
                    Box::pin(self.ctx.allocator.fill_reserve(self.dir, 0)).await?;
                    self.state.borrow_mut().borrowed = None;
                }
                Lack::Nothing if !must_repay => return Ok(()),
                _ if lock.is_none() => lock = Some(self.lock_appends().await),
                _ if held_bytes >= self.buffering.write_behind_bytes => {
                    self.progress.notified().await
                }
                // Claims are for the worst case, so the segment often has room once they are appended.
                Lack::Segment if self.grant.promised() > 0 && ticks.next().is_some() => {
                    yield_now().await
                }
                Lack::Segment if sealing >= MAX_SEALING => self.progress.notified().await,
                Lack::Segment => {
                    Box::pin(self.start_segment(segment_len_for(record.body_len()), priority))
                        .await?
                }
                Lack::Nothing => unreachable!("it has been repaid"),
                Lack::Batch(len) => self.start_batch(len)?,
            }
        }
    }

    /// Lets callers claim more of the open segment, unless the log is short of space or behind.
    pub fn renew_grant(&self) {
        let state = self.state.borrow();
        // Whoever holds the lock may be starting a segment for just what is promised now.
        if self.grant.is_low()
            && state.borrowed.is_none()
            && state.failed_writes.is_empty()
            && state.held_bytes < self.buffering.write_behind_bytes
            && !self.is_busy()
            && let Some(appender) = &state.appender
        {
            self.grant.renew(appender.free_bytes());
        }
    }

    pub fn revoke_grant(&self) {
        self.grant.revoke();
    }

    /// As [`make_capacity`](Self::make_capacity), for a record whose caller has claimed its space. That
    /// put has returned, so it is appended even if the directory has failed, and is then read from memory.
    pub async fn redeem(&self, record: &Record<'_>) {
        loop {
            let lack = self.state.borrow_mut().appender().lack_of_promised(record);
            match lack {
                // Only a process that is out of address space has to wait for a buffer.
                Lack::Batch(len) if self.start_batch(len).is_err() => yield_now().await,
                Lack::Batch(_) => {}
                Lack::Nothing => return self.grant.redeem(worst_case(record.body_len())),
                Lack::Segment => unreachable!("the open segment has what is promised"),
            }
        }
    }

    fn start_batch(&self, len: usize) -> Result<()> {
        self.send_batch();
        let buffer = self.ctx.buffers.take(len)?;
        self.state.borrow_mut().appender().open_batch(buffer);
        Ok(())
    }

    /// Appends a record, which is readable at once, and returns its segment.
    pub fn push(
        &self,
        record: &mut Record<'_>,
        fill: impl FnOnce(&mut [u8], &mut Record<'_>),
    ) -> Rc<Segment> {
        let mut state = self.state.borrow_mut();
        record.is_short = record.can_be_short() && !self.ctx.dirs.needs_upgrade();
        state.appender().push(record, fill);
        let segment = state.appender().segment.clone();
        segment.written_bytes.update(|bytes| bytes + record.footprint());
        segment
    }

    /// Calls `look` with bytes of `segment` that are still in this writer's buffers. The range must
    /// lie in one record.
    pub fn peek<T>(
        &self,
        segment: &Segment,
        offset: u64,
        len: usize,
        look: impl FnOnce(&[u8]) -> T,
    ) -> Option<T> {
        let state = self.state.borrow();
        let open = state.appender.as_ref().filter(|appender| appender.segment.key == segment.key);
        let sent = state.in_flight.iter().map(|(extent, _)| extent).chain(&state.failed_writes);
        let mut sent = sent
            .filter(|extent| extent.tail.segment.key == segment.key)
            .map(|extent| &extent.pages);
        open.and_then(|appender| appender.buffered(offset, len))
            .or_else(|| {
                sent.find_map(|pages| {
                    pages.bytes.get(offset.checked_sub(pages.offset)? as usize..)?.get(..len)
                })
            })
            .map(look)
    }

    /// Waits until everything pushed so far is on the device, and durable if the store is
    /// persistent. Tasks that wait together share one write and one sync.
    pub async fn commit(&self) -> Result<()> {
        let target = {
            let state = self.state.borrow();
            state.started + u64::from(state.appender.as_ref().is_some_and(Appender::has_open_batch))
        };
        if self.state.borrow().synced >= target {
            return Ok(());
        }
        let _guard = self.sync_lock.lock().await;
        if self.state.borrow().synced >= target {
            return Ok(());
        }
        // Yielding lets the requests that arrived with this one share its write and sync.
        yield_now().await;
        if let Some(batch_len) = self.send_batch() {
            self.zero_ahead(batch_len);
        }
        let started = self.state.borrow().started;
        while self.state.borrow().completed < started {
            self.progress.notified().await;
        }
        self.retry_failed_writes().await?;
        self.enter_new_segments().await?;
        let (completed, tails) = {
            let mut state = self.state.borrow_mut();
            (state.completed, std::mem::take(&mut state.unsynced))
        };
        for Tail { segment, file, end } in tails {
            self.sync(&file).await?;
            self.ctx.count(self.dir, |usage| usage.syncs += 1);
            if !file.is_at(file.path()) {
                return Err(self.ctx.dirs.fail_as_deleted(self.dir));
            }
            self.note_durable(&segment).await;
            segment.durable_pages.set(page_at(end));
        }
        self.state.borrow_mut().synced = completed;
        Ok(())
    }

    /// Makes the markers of the segments that are about to be synced. Doing that here keeps appends
    /// from waiting for it.
    async fn enter_new_segments(&self) -> Result<()> {
        let is_new = |tail: &&Tail| !tail.segment.has_marker.get();
        let next = || self.state.borrow().unsynced.iter().find(is_new).map(|it| it.segment.clone());
        while let Some(segment) = next() {
            self.ctx.dirs.check_in_place(self.dir)?;
            // If this fails and the directory does not, the next open writes the marker.
            let _ = self.record_marker(&segment.file, MarkerState::Open).await;
            segment.has_marker.set(true);
            self.retry_failed_writes().await?;
        }
        Ok(())
    }

    /// Any failure fails the directory, because the kernel may have dropped acknowledged records.
    async fn sync(&self, file: &File) -> Result<()> {
        let syncing = &self.ctx.dirs.syncing[self.dir];
        syncing.fetch_add(1, Relaxed);
        let outcome = self.ctx.must_sync(self.dir, self.ctx.io.sync(file)).await;
        syncing.fetch_sub(1, Relaxed);
        outcome.map_err(|error| self.ctx.dirs.fail(self.dir, error))
    }

    /// Repeats the writes that the host refused. The caller holds `sync_lock`.
    async fn retry_failed_writes(&self) -> Result<()> {
        loop {
            self.ctx.dirs.check_writable(self.dir)?;
            let first = self.state.borrow().failed_writes.first().cloned();
            let Some(Extent { tail, pages: Pages { offset, bytes, .. } }) = first else {
                return Ok(());
            };
            let write = async || self.ctx.io.write(&tail.file, offset, bytes.clone()).await;
            // Some filesystems need free space even where they have reserved it.
            let Context { io, dirs, .. } = &*self.ctx;
            let outcome =
                dirs.space.with_reserve(io, self.dir, Priority::Compaction(0), write).await;
            outcome.map_err(|error| dirs.blame(self.dir, error))?;
            let mut state = self.state.borrow_mut();
            state.failed_writes.remove(0);
            if let Some(open) =
                state.appender.as_mut().filter(|it| it.segment.key == tail.segment.key)
            {
                // Its next writes could also need the reserve. Only starting a new segment waits
                // for compaction, so this one is closed to new records.
                open.stop_taking_records();
            }
            if self.ctx.is_persistent() {
                state.note_unsynced(tail);
            }
        }
    }

    /// Writes into the segment's marker where the last commit began. Recovery takes damage to that
    /// commit for a torn write, and anything missing before it for lost records. It works without
    /// this count, so errors are ignored.
    async fn note_durable(&self, segment: &Segment) {
        let (io, serial) = (&self.ctx.io, segment.file.serial);
        if self.state.borrow().appender.as_ref().is_none_or(|it| it.segment.key != segment.key) {
            return;
        }
        let kept = self.state.borrow_mut().open_marker.take().filter(|(of, _)| *of == serial);
        let entry = match kept {
            Some((_, entry)) => Ok(entry),
            None => segment.file.marker.open(io).await,
        };
        let Ok(entry) = entry else { return };
        let seed = self.ctx.dirs.seed(serial);
        let _ = Marker::note_durable(io, &entry, segment.durable_pages.get(), seed).await;
        if self.ctx.settings.durability == Durability::Always {
            self.state.borrow_mut().open_marker = Some((serial, entry));
        }
    }

    /// Seals the open segment. The next append starts another.
    pub async fn seal(&self) -> Result<()> {
        let lock = self.lock_appends().await;
        self.grant.revoke();
        for _ in (0..DRAIN_TICKS).take_while(|_| self.grant.promised() > 0) {
            yield_now().await;
        }
        match self.grant.promised() {
            0 => self.retire_segment()?,
            // Those puts may be waiting for a key lock whose holder waits for this seal.
            _ => Box::pin(self.start_segment(segment_len_for(0), Priority::Compaction(0))).await?,
        }
        drop(lock);
        self.finish_seals().await
    }

    /// Waits until the segments that have been retired are sealed.
    pub async fn finish_seals(&self) -> Result<()> {
        self.retry_seals();
        self.wait_for_seals().await;
        self.ctx.dirs.check_writable(self.dir)?;
        self.state.borrow().unsealed.last().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    pub fn retry_seals(&self) {
        let State { sealing, unsealed, .. } = &mut *self.state.borrow_mut();
        sealing.extend(unsealed.drain(..).map(|(tail, _)| tail));
        self.seal_wanted.notify_one();
    }

    /// Whether sealing the open segment would free space: it is wasteful, or it has space that
    /// compaction borrowed from the reserve.
    pub fn is_holding_back(&self, is_wasteful: impl Fn(&Segment) -> bool) -> bool {
        let state = self.state.borrow();
        let is_owed = matches!(state.borrowed, Some(Priority::Compaction(1..)))
            && self.ctx.dirs.space.is_reserve_short(self.dir);
        self.ctx.dirs.failure(self.dir).is_none()
            && state.appender.as_ref().is_some_and(|open| is_owed || is_wasteful(&open.segment))
    }

    pub async fn wait_for_seals(&self) {
        let last = self.state.borrow().sealing.back().map(|tail| tail.segment.key);
        while self.state.borrow().sealing.iter().any(|tail| Some(tail.segment.key) == last) {
            self.progress.notified().await;
        }
    }

    /// Processes writes as they complete, in order. It runs for the life of the log writer.
    pub async fn complete_writes(&self) {
        poll_fn(|cx| {
            let mut state = self.state.borrow_mut();
            while let Some((_, written)) = state.in_flight.front_mut() {
                let outcome = ready!(written.poll_unpin(cx));
                let Some((extent, _)) = state.in_flight.pop_front() else { break };
                state.completed += 1;
                state.held_bytes -= extent.pages.held;
                self.progress.notify_waiters();
                let is_intact = |segment: &Segment| {
                    state.failed_writes.iter().all(|it| it.tail.segment.key != segment.key)
                };
                if outcome.is_ok() && is_intact(&extent.tail.segment) {
                    self.ctx.publish(&extent.tail.segment, extent.tail.end);
                }
                match outcome {
                    Ok(()) if self.ctx.is_persistent() => state.note_unsynced(extent.tail),
                    Ok(()) if extent.tail.file.is_at(extent.tail.file.path()) => {}
                    Ok(()) => {
                        self.ctx.dirs.fail_as_deleted(self.dir);
                        state.failed_writes.push(extent);
                    }
                    Err(error) => {
                        self.ctx.dirs.blame(self.dir, error);
                        // A failed write of zeros is not repeated, because it could then overwrite
                        // a later write.
                        if state.completed != state.zeroing {
                            state.failed_writes.push(extent);
                        }
                    }
                }
            }
            state.completion_waker = Some(cx.waker().clone());
            Poll::Pending
        })
        .await
    }

    /// Seals each retired segment, and tells `ended` whether that worked. It runs for the life of
    /// the log writer.
    pub async fn seal_segments(&self, ended: impl Fn(bool)) {
        loop {
            let next = self.state.borrow().sealing.front().cloned();
            let Some(tail) = next else {
                self.seal_wanted.notified().await;
                continue;
            };
            match self.finish_seal(&tail).await {
                Ok(()) => {
                    tail.segment.len.set(tail.end);
                    tail.segment.file.allotment.set(tail.end);
                    tail.segment.phase.set(Phase::Sealed);
                    self.ctx.publish(&tail.segment, tail.end);
                    ended(true);
                }
                Err(error) => {
                    let error = self.ctx.dirs.blame(self.dir, error);
                    if self.ctx.dirs.failure(self.dir).is_none() {
                        self.state.borrow_mut().unsealed.push((tail, error));
                        ended(false);
                    }
                }
            }
            self.state.borrow_mut().sealing.pop_front();
            self.progress.notify_waiters();
        }
    }

    /// Syncs the segment, and then truncates it after its index. An index counts only at the very
    /// end of its file, so the truncation declares the whole segment durable.
    async fn finish_seal(&self, tail: &Tail) -> Result<()> {
        if self.ctx.is_persistent() {
            self.commit().await?;
        }
        let is_ours = |(extent, _): &(Extent, _)| extent.tail.segment.key == tail.segment.key;
        while self.state.borrow().in_flight.iter().any(is_ours) {
            self.progress.notified().await;
        }
        if !self.state.borrow().failed_writes.is_empty() {
            self.commit().await?;
        }
        self.ctx.dirs.check_writable(self.dir)?;
        self.ctx.io.set_len(&tail.file, tail.end).await?;
        self.sync(&tail.file).await?;
        // If this fails, the next open writes the marker.
        let _ = self.record_marker(&tail.segment.file, MarkerState::Sealed).await;
        self.ctx.dirs.check_writable(self.dir)
    }

    async fn record_marker(&self, file: &SegmentFile, marker_state: MarkerState) -> Result<()> {
        self.ctx.must_sync(self.dir, file.marker.record(&self.ctx.io, marker_state)).await
    }

    /// Starts the write of the open batch, if it holds anything, and gives its length.
    fn send_batch(&self) -> Option<u64> {
        let pages = self.state.borrow_mut().appender.as_mut()?.close_batch()?;
        let len = pages.bytes.len() as u64;
        self.send(pages);
        Some(len)
    }

    /// Writes zeros where the next small commits will go. The first write to preallocated space
    /// changes the file's extents, and each sync would otherwise have to write those too.
    fn zero_ahead(&self, batch_len: u64) {
        let pays = self.ctx.settings.durability == Durability::Always
            && self.contents == Contents::Changes
            && self.ctx.dirs.syncing[self.dir].load(Relaxed) < MAX_SYNCS_FOR_ZEROING
            && self.ctx.dirs.roots[self.dir].overwrites_in_place;
        // No batch is open, so any other write would first need this lock.
        if !pays || self.is_busy() {
            return;
        }
        let zeros = self.state.borrow_mut().appender().zero_ahead(batch_len, &self.ctx.buffers);
        if let Some(zeros) = zeros {
            self.send(zeros);
            let mut state = self.state.borrow_mut();
            state.zeroing = state.started;
        }
    }

    /// Writes complete in any order, so zeros that are on their way could overwrite a later one.
    pub(super) async fn lock_appends(&self) -> MutexGuard<'_, ()> {
        let lock = self.append_lock.lock().await;
        while self.state.borrow().is_zeroing() {
            self.progress.notified().await;
        }
        lock
    }

    fn send(&self, pages: Pages) -> Tail {
        let mut state = self.state.borrow_mut();
        debug_assert!(!state.is_zeroing(), "this write could be overwritten with zeros");
        let (len, appender) = (pages.bytes.len() as u64, state.appender());
        let (segment, file) = (appender.segment.clone(), appender.file.clone());
        let tail = Tail { segment, file, end: appender.position() };
        let written = self.ctx.io.write(&tail.file, pages.offset, pages.bytes.clone());
        self.ctx.count(self.dir, |usage| usage.written_bytes += len);
        state.started += 1;
        state.held_bytes += pages.held;
        state.in_flight.push_back((Extent { tail: tail.clone(), pages }, written));
        state.completion_waker.take().into_iter().for_each(Waker::wake);
        tail
    }

    pub(super) fn retire_segment(&self) -> Result<()> {
        self.send_batch();
        let Some(index_len) = self.state.borrow().appender.as_ref().map(Appender::index_len) else {
            return Ok(());
        };
        let index = self.state.borrow_mut().appender().close(self.ctx.buffers.take(index_len)?);
        let tail = self.send(index);
        let mut state = self.state.borrow_mut();
        (state.appender, state.borrowed, state.open_marker) = (None, None, None);
        state.sealing.push_back(tail);
        self.seal_wanted.notify_one();
        Ok(())
    }

    /// Replaces the open segment with one of at least `least` bytes. If that fails, the old one
    /// stays, so that on a full disk smaller records can still use what is left of it.
    async fn start_segment(&self, least: u64, priority: Priority) -> Result<()> {
        let ctx = &self.ctx;
        ctx.dirs.check_in_place(self.dir)?;
        let placement = ctx.settings.placement;
        let serial = ctx.next_serial();
        let (slots, shards) = (placement.slots(), placement.shards);
        let name = SegmentName { serial, slots, shard: ctx.shard, shards };
        let new = Arc::new(SegmentFile::new(name, self.dir, &ctx.dirs, placement));

        let mode = OpenMode { create: true, ..ctx.dirs.mode(self.dir) };
        let create = async || ctx.io.open(&new.path, mode).await;
        let file = ctx.dirs.space.with_reserve(&ctx.io, self.dir, priority, create).await?;
        let last = self.state.borrow().appender.as_ref().map_or(0, Appender::used);
        // The puts that have claimed space in the old segment may be appended to the new one.
        let least = least
            + Some(self.grant.promised()).filter(|&it| it > 0).map_or(0, |it| it + 2 * PAGE as u64);
        let usual = FIRST_SEGMENT_BYTES.max(SEGMENT_GROWTH * last).min(ctx.full_segment_size());
        let prepare = async {
            let (allocator, lens) = (&ctx.allocator, least..=usual);
            let borrowed =
                allocator.allocate_segment(self.dir, &new.allotment, &file, lens, priority).await?;
            let folder = ctx.dirs.segments_folder(self.dir);
            let length = ctx.must_sync(self.dir, ctx.io.sync(&file));
            let (length, name) =
                join(length, ctx.must_sync(self.dir, ctx.io.sync_dir(&folder))).await;
            length.and(name)?;
            self.retire_segment().map(|()| borrowed)
        };
        match prepare.await {
            Ok(borrowed) => {
                let segment = ctx.add_segment(new.clone(), Phase::Open, new.allotment.bytes());
                ctx.dirs.space.count_segments(self.dir, 1);
                self.state.borrow_mut().borrowed = borrowed.then_some(priority);
                let (seed, batch_bytes) = (ctx.dirs.seed(serial), self.buffering.batch_bytes);
                self.state.borrow_mut().appender =
                    Some(Appender::new(segment, file, seed, batch_bytes));
                Ok(())
            }
            Err(error) => ctx.io.remove(&new.path).await.and(Err(error)),
        }
    }
}

impl State {
    fn note_unsynced(&mut self, tail: Tail) {
        match self.unsynced.iter_mut().find(|it| it.segment.key == tail.segment.key) {
            Some(known) => known.end = known.end.max(tail.end),
            None => self.unsynced.push(tail),
        }
    }

    fn is_zeroing(&self) -> bool {
        self.completed < self.zeroing
    }

    fn appender(&mut self) -> &mut Appender {
        self.appender.as_mut().expect("only an open segment is appended to")
    }
}
