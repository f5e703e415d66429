//! One shard's log in one directory: write-behind, group commit, and the turnover of segments.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use futures_util::FutureExt;
use tokio::sync::{Mutex, MutexGuard, Notify};

use super::Durability;
use super::appender::{Appender, Lack, Pages, page_at, segment_len_for};
use super::census::Entry;
use super::format::Serial;
use super::format::names::{SegmentName, Standing};
use super::format::record::Record;
use super::segment::{Phase, Segment, SegmentFile};
use super::site::Site;
use super::space::Right;

use crate::io::{File, Written};
use crate::stats::DiskUsage;
use crate::{Error, Result};

/// How a lane buffers its writes.
#[derive(Clone, Copy)]
struct Pacing {
    /// One write to the device. It has room for whole blocks of 1 MiB, with their headers.
    batch_bytes: usize,
    /// Appends wait while this much is on its way to the device.
    write_behind_bytes: usize,
}

/// A shard's lanes share one pool of buffers, so only one that is alone can afford the faster way.
const ALONE: Pacing = Pacing { batch_bytes: 2080 << 10, write_behind_bytes: 8 << 20 };
const ONE_OF_SEVERAL: Pacing = Pacing { batch_bytes: 1040 << 10, write_behind_bytes: 6 << 20 };

/// Segments start this small, so that a small store takes little space, and grow quickly, because
/// appends wait for each new one.
const FIRST_SEGMENT_BYTES: u64 = 1 << 20;
const SEGMENT_GROWTH: u64 = 8;

/// Appends wait while this many segments are being sealed, each with a descriptor.
const MAX_SEALING: usize = 2;

pub(super) struct Lane {
    site: Rc<Site>,
    dir: usize,
    pacing: Pacing,
    state: RefCell<State>,
    /// Held by the append that is getting a new batch or segment.
    room_turn: Mutex<()>,
    /// Held by the task that is syncing for everyone.
    sync_turn: Mutex<()>,
    /// A write has landed, or a seal has ended.
    progress: Notify,
    seal_wanted: Notify,
}

#[derive(Default)]
struct State {
    appender: Option<Appender>,
    /// The open segment, and its entry in the census.
    census_entry: Option<(Serial, File)>,
    /// The right by which the open segment took its space from the reserve, until that is paid back.
    borrowed: Option<Right>,
    /// Writes that have started, in order, and the task that waits for the first.
    flights: VecDeque<(Extent, Written)>,
    lander: Option<Waker>,
    held_bytes: usize,
    /// Writes that failed. Their blocks were acknowledged, so they are still read from here. Unless the
    /// directory has failed, the next commit tries them again.
    stranded: Vec<Extent>,
    /// How many writes have started, how many of the first have landed, and how many are durable.
    started: u64,
    landed: u64,
    synced: u64,
    /// How many had started with the last write of zeros. None may start until it has landed.
    blanking: u64,
    /// The segments with landed writes that are not yet durable, and where those end.
    unsynced: Vec<Tail>,
    /// Segments whose index has been sent.
    sealing: VecDeque<Tail>,
    /// Those whose seal failed for a cause that may pass.
    unsealed: Vec<(Tail, Error)>,
}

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

impl Lane {
    pub fn new(site: Rc<Site>, dir: usize) -> Self {
        let is_alone = site.settings.placement.has_one_dir_per_shard();
        Self {
            site,
            dir,
            pacing: if is_alone { ALONE } else { ONE_OF_SEVERAL },
            state: RefCell::default(),
            room_turn: Mutex::new(()),
            sync_turn: Mutex::new(()),
            progress: Notify::new(),
            seal_wanted: Notify::new(),
        }
    }

    /// Whether `record` can be pushed at once, whatever its right.
    pub fn has_room(&self, record: &Record<'_>) -> bool {
        let state = self.state.borrow();
        state.borrowed.is_none()
            && state.stranded.is_empty()
            && self.site.store.failure(self.dir).is_none()
            && state.appender.as_ref().is_some_and(|open| open.lack(record) == Lack::Nothing)
    }

    /// Waits until `record` can be [pushed](Self::push), which must then happen without an await.
    pub async fn make_room(&self, record: &Record<'_>, right: Right) -> Result<()> {
        let mut turn = None;
        loop {
            self.site.store.check_writable(self.dir)?;
            if !self.state.borrow().stranded.is_empty() {
                turn = None;
                Box::pin(self.commit()).await?;
                continue;
            }
            let (lack, held_bytes, sealing) = {
                let state = self.state.borrow();
                let lack =
                    state.appender.as_ref().map_or(Lack::Segment, |appender| appender.lack(record));
                (lack, state.held_bytes, state.sealing.len())
            };
            let must_repay = matches!(right, Right::Usual | Right::Scraps)
                && self.state.borrow().borrowed.is_some();
            match lack {
                _ if must_repay && turn.is_some() => {
                    Box::pin(self.site.fill_reserve(self.dir, 0)).await?;
                    self.state.borrow_mut().borrowed = None;
                }
                Lack::Nothing if !must_repay => return Ok(()),
                _ if turn.is_none() => turn = Some(self.take_room_turn().await),
                _ if held_bytes >= self.pacing.write_behind_bytes => self.progress.notified().await,
                Lack::Segment if sealing >= MAX_SEALING => self.progress.notified().await,
                Lack::Segment => {
                    Box::pin(self.start_segment(segment_len_for(record), right)).await?
                }
                Lack::Nothing => unreachable!("it has been repaid"),
                Lack::Batch(len) => {
                    self.send_batch();
                    let buffer = self.site.buffers.take(len)?;
                    self.state.borrow_mut().appender().open_batch(buffer);
                }
            }
        }
    }

    /// Appends a record, which is readable at once, and returns its segment.
    pub fn push(
        &self,
        record: &mut Record<'_>,
        fill: impl FnOnce(&mut [u8], &mut Record<'_>),
    ) -> Rc<Segment> {
        let mut state = self.state.borrow_mut();
        state.appender().push(record, fill);
        let segment = state.appender().segment.clone();
        segment.written_bytes.update(|bytes| bytes + record.footprint());
        segment
    }

    /// Shows `look` bytes of `segment` that the file may not have yet. They lie in one record.
    pub fn peek<T>(
        &self,
        segment: &Segment,
        offset: u64,
        len: usize,
        look: impl FnOnce(&[u8]) -> T,
    ) -> Option<T> {
        let state = self.state.borrow();
        let open = state.appender.as_ref().filter(|appender| appender.segment.key == segment.key);
        let sent = state.flights.iter().map(|(extent, _)| extent).chain(&state.stranded);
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
        let _turn = self.sync_turn.lock().await;
        if self.state.borrow().synced >= target {
            return Ok(());
        }
        // Requests that arrived with this one get to join it.
        futures_lite::future::yield_now().await;
        if let Some(batch_len) = self.send_batch() {
            self.blank_ahead(batch_len);
        }
        let started = self.state.borrow().started;
        while self.state.borrow().landed < started {
            self.progress.notified().await;
        }
        self.rewrite_stranded().await?;
        let (landed, tails) = {
            let mut state = self.state.borrow_mut();
            (state.landed, std::mem::take(&mut state.unsynced))
        };
        for Tail { segment, file, end } in tails {
            self.sync(&file).await?;
            self.site.count(self.dir, DiskUsage { syncs: 1, ..DiskUsage::default() });
            if !file.is_at(file.path()) {
                return Err(self.site.store.fail_as_deleted(self.dir));
            }
            self.note_durable(&segment).await;
            segment.durable_pages.set(page_at(end));
        }
        self.state.borrow_mut().synced = landed;
        Ok(())
    }

    /// Whatever its cause, a failure may have dropped acknowledged records for good.
    async fn sync(&self, file: &File) -> Result<()> {
        let outcome = self.site.must_sync(self.dir, self.site.io.sync(file)).await;
        outcome.map_err(|error| self.site.store.fail(self.dir, error))
    }

    /// Repeats the writes that the host refused. The caller holds the turn to sync.
    async fn rewrite_stranded(&self) -> Result<()> {
        loop {
            self.site.store.check_writable(self.dir)?;
            let first = self
                .state
                .borrow()
                .stranded
                .first()
                .map(|it| (it.tail.clone(), it.pages.offset, it.pages.bytes.clone()));
            let Some((tail, offset, bytes)) = first else { return Ok(()) };
            let write = async || self.site.io.write(&tail.file, offset, bytes.clone()).await;
            // Some filesystems need free space even where they have reserved it.
            let outcome = self
                .site
                .store
                .space
                .with_reserve(&self.site.io, self.dir, Right::Relief(0), write)
                .await;
            outcome.map_err(|error| self.site.store.blame(self.dir, error))?;
            let mut state = self.state.borrow_mut();
            state.stranded.remove(0);
            if let Some(open) =
                state.appender.as_mut().filter(|it| it.segment.key == tail.segment.key)
            {
                // Its next writes could need the reserve too, and only a new segment waits for compaction.
                open.stop_taking_records();
            }
            if self.site.is_persistent() {
                state.note_unsynced(tail);
            }
        }
    }

    /// Tells the census where the last commit to the open segment began. Damage to that commit is
    /// taken for a torn write, and anything missing before it for a loss.
    async fn note_durable(&self, segment: &Segment) {
        let entry = self.state.borrow().census_entry.clone();
        if let Some((_, entry)) = entry.filter(|(serial, _)| *serial == segment.file.serial) {
            let seed = self.site.store.seed(segment.file.serial);
            // Recovery does without the note.
            let _ =
                Entry::note_durable(&self.site.io, &entry, segment.durable_pages.get(), seed).await;
        }
    }

    /// Seals the open segment. The next append starts another.
    pub async fn seal(&self) -> Result<()> {
        let turn = self.take_room_turn().await;
        self.retire_segment()?;
        drop(turn);
        self.retry_seals();
        self.wait_for_seals().await;
        self.site.store.check_writable(self.dir)?;
        self.state.borrow().unsealed.last().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    pub fn retry_seals(&self) {
        let State { sealing, unsealed, .. } = &mut *self.state.borrow_mut();
        sealing.extend(unsealed.drain(..).map(|(tail, _)| tail));
        self.seal_wanted.notify_one();
    }

    /// Whether the open segment keeps space from a full store: it is wasteful, or compaction has
    /// borrowed it from the reserve.
    pub fn is_holding_back(&self, is_wasteful: impl Fn(&Segment) -> bool) -> bool {
        let state = self.state.borrow();
        let is_owed = matches!(state.borrowed, Some(Right::Relief(1..)))
            && self.site.store.space.is_reserve_short(self.dir);
        self.site.store.failure(self.dir).is_none()
            && state.appender.as_ref().is_some_and(|open| is_owed || is_wasteful(&open.segment))
    }

    pub async fn wait_for_seals(&self) {
        let last = self.state.borrow().sealing.back().map(|tail| tail.segment.key);
        while self.state.borrow().sealing.iter().any(|tail| Some(tail.segment.key) == last) {
            self.progress.notified().await;
        }
    }

    /// Notes each write as it lands. It runs for as long as the lane is used.
    pub async fn land_writes(&self) {
        poll_fn(|cx| {
            let mut state = self.state.borrow_mut();
            while let Some((_, written)) = state.flights.front_mut() {
                let outcome = ready!(written.poll_unpin(cx));
                let Some((extent, _)) = state.flights.pop_front() else { break };
                state.landed += 1;
                state.held_bytes -= extent.pages.held;
                self.progress.notify_waiters();
                match outcome {
                    Ok(()) if self.site.is_persistent() => state.note_unsynced(extent.tail),
                    Ok(()) if extent.tail.file.is_at(extent.tail.file.path()) => {}
                    Ok(()) => {
                        self.site.store.fail_as_deleted(self.dir);
                        state.stranded.push(extent);
                    }
                    Err(error) => {
                        self.site.store.blame(self.dir, error);
                        // Zeros that were written again could land on a later write.
                        if state.landed != state.blanking {
                            state.stranded.push(extent);
                        }
                    }
                }
            }
            state.lander = Some(cx.waker().clone());
            Poll::Pending
        })
        .await
    }

    /// Seals each retired segment, and tells `ended` whether that worked. It runs for as long as the
    /// lane is used.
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
                    ended(true);
                }
                Err(error) => {
                    let error = self.site.store.blame(self.dir, error);
                    if self.site.store.failure(self.dir).is_none() {
                        self.state.borrow_mut().unsealed.push((tail, error));
                        ended(false);
                    }
                }
            }
            self.state.borrow_mut().sealing.pop_front();
            self.progress.notify_waiters();
        }
    }

    /// An index counts only at the very end of its file, so the cut is what declares all of the
    /// segment durable.
    async fn finish_seal(&self, tail: &Tail) -> Result<()> {
        if self.site.is_persistent() {
            self.commit().await?;
        }
        while self
            .state
            .borrow()
            .flights
            .iter()
            .any(|(extent, _)| extent.tail.segment.key == tail.segment.key)
        {
            self.progress.notified().await;
        }
        if !self.state.borrow().stranded.is_empty() {
            self.commit().await?;
        }
        self.site.store.check_writable(self.dir)?;
        self.site.io.set_len(&tail.file, tail.end).await?;
        self.sync(&tail.file).await?;
        // The next open brings the census up to date.
        let _ = self.enter_in_census(&tail.segment.file, Standing::Sealed).await;
        self.site.store.check_writable(self.dir)
    }

    async fn enter_in_census(&self, file: &SegmentFile, standing: Standing) -> Result<()> {
        self.site.must_sync(self.dir, file.census.record(&self.site.io, standing)).await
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
    fn blank_ahead(&self, batch_len: u64) {
        let pays = self.site.settings.durability == Durability::Always
            && self.site.store.roots[self.dir].overwrites_in_place;
        // No batch is open, so any further write needs this turn.
        if !pays || self.room_turn.try_lock().is_err() {
            return;
        }
        let zeros = self.state.borrow_mut().appender().blank_ahead(batch_len, &self.site.buffers);
        if let Some(zeros) = zeros {
            self.send(zeros);
            let mut state = self.state.borrow_mut();
            state.blanking = state.started;
        }
    }

    /// Writes complete in any order, so zeros that are on their way could overwrite a later one.
    async fn take_room_turn(&self) -> MutexGuard<'_, ()> {
        let turn = self.room_turn.lock().await;
        while self.state.borrow().is_blanking() {
            self.progress.notified().await;
        }
        turn
    }

    fn send(&self, pages: Pages) -> Tail {
        let mut state = self.state.borrow_mut();
        debug_assert!(!state.is_blanking(), "this write could be overwritten with zeros");
        let (len, appender) = (pages.bytes.len() as u64, state.appender());
        let tail = Tail {
            segment: appender.segment.clone(),
            file: appender.file.clone(),
            end: appender.position(),
        };
        let written = self.site.io.write(&tail.file, pages.offset, pages.bytes.clone());
        self.site.count(self.dir, DiskUsage { written_bytes: len, ..DiskUsage::default() });
        state.started += 1;
        state.held_bytes += pages.held;
        state.flights.push_back((Extent { tail: tail.clone(), pages }, written));
        state.lander.take().into_iter().for_each(Waker::wake);
        tail
    }

    fn retire_segment(&self) -> Result<()> {
        self.send_batch();
        let Some(index_len) = self.state.borrow().appender.as_ref().map(Appender::index_len) else {
            return Ok(());
        };
        let index = self.state.borrow_mut().appender().close(self.site.buffers.take(index_len)?);
        let tail = self.send(index);
        let mut state = self.state.borrow_mut();
        (state.appender, state.borrowed, state.census_entry) = (None, None, None);
        state.sealing.push_back(tail);
        self.seal_wanted.notify_one();
        Ok(())
    }

    /// Replaces the open segment with one of at least `least` bytes. If that fails, the old one
    /// stays, so that on a full disk smaller records can still use what is left of it.
    async fn start_segment(&self, least: u64, right: Right) -> Result<()> {
        let site = &self.site;
        site.store.check_in_place(self.dir)?;
        let placement = site.settings.placement;
        let serial = site.next_serial();
        let name = SegmentName {
            serial,
            slots: placement.slots(),
            shard: site.shard,
            shards: placement.shards,
        };
        let folder = site.store.segments_folder(self.dir);
        let new = Arc::new(SegmentFile::new(name, self.dir, &site.store, placement));

        let file = site.create_segment(&new, right).await?;
        let last = self.state.borrow().appender.as_ref().map_or(0, Appender::used);
        let usual = FIRST_SEGMENT_BYTES.max(SEGMENT_GROWTH * last).min(site.settings.segment_size);
        let prepare = async {
            let borrowed = site.allocate_segment(&new, &file, least..=usual, right).await?;
            site.must_sync(self.dir, site.io.sync(&file)).await?;
            site.must_sync(self.dir, site.io.sync_dir(&folder)).await?;
            self.retire_segment().map(|()| borrowed)
        };
        match prepare.await {
            Ok(borrowed) => {
                let segment = site.add_segment(new.clone(), Phase::Open, new.allotment.bytes());
                site.store.space.count_segments(self.dir, 1);
                self.state.borrow_mut().borrowed = borrowed.then_some(right);
                self.state.borrow_mut().appender = Some(Appender::new(
                    segment,
                    file,
                    site.store.seed(serial),
                    self.pacing.batch_bytes,
                ));
                self.enter_in_census(&new, Standing::Open).await?;
                if site.is_persistent() {
                    let entry = new.census.open(&site.io).await.ok();
                    self.state.borrow_mut().census_entry = entry.map(|entry| (serial, entry));
                }
                Ok(())
            }
            Err(error) => site.io.remove(&new.path).await.and(Err(error)),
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

    fn is_blanking(&self) -> bool {
        self.landed < self.blanking
    }

    fn appender(&mut self) -> &mut Appender {
        self.appender.as_mut().expect("only an open segment is appended to")
    }
}
