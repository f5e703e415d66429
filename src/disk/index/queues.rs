//! The two queues of a cache's [`Policy`], for one shard's blocks on disk.
//!
//! A block's queue is a mark in the index. A packed block has no place of its own in that queue: it has its
//! segment's. A block in a blob file does, because one segment can name a whole cache of them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use crc_fast::crc32_iscsi as crc32c;
use smol_str::SmolStr;

use super::location::Location;
use super::locations::{Locations, Marks};
use crate::disk::context::Context;
use crate::disk::format::history::History;
use crate::disk::format::{Layout, Namespace, Record, Serial, footprint, is_protected};
use crate::disk::segment::{Phase, Segment};
use crate::policy::{GHOST_BYTES_PER_BLOCK, Policy, Queue};

/// The newest such fraction of the blocks is young: they have had no chance to be read.
const YOUNG_FRACTION: u64 = 32;
/// The ghosts take at most this fraction of the index's memory.
const GHOST_FRACTION: u64 = 4;

pub(in crate::disk) struct Queues {
    ctx: Rc<Context>,
    locations: Arc<Locations>,
    policy: RefCell<Policy>,
    /// The most blocks to keep ghosts for.
    max_capacity: usize,
    /// The evictable blocks, those of them in blob files, and their bytes in each queue.
    blocks: Cell<usize>,
    file_count: Cell<usize>,
    bytes: [Cell<u64>; 2],
    /// It may still have versions that are no longer current.
    files: [RefCell<VecDeque<Candidate>>; 2],
}

/// A block that may be evicted.
pub(in crate::disk) struct Candidate {
    pub id: SmolStr,
    pub version: Serial,
    pub bytes: u64,
    pub dir: usize,
    pub queued_at: u64,
}

/// What is at the front of a queue.
pub(in crate::disk) enum Front {
    Segment(Rc<Segment>),
    Files(Vec<Candidate>),
}

impl Queues {
    /// The shard's index may take `index_bytes`.
    pub(super) fn new(ctx: &Rc<Context>, locations: Arc<Locations>, index_bytes: u64) -> Self {
        let max_capacity = (index_bytes / GHOST_FRACTION) as usize / GHOST_BYTES_PER_BLOCK;
        let (policy, blocks, file_count, bytes, files) = Default::default();
        Self { ctx: ctx.clone(), locations, policy, max_capacity, blocks, file_count, bytes, files }
    }

    pub fn evictable_bytes(&self) -> u64 {
        self.bytes().iter().sum()
    }

    pub fn ghost_bytes(&self) -> u64 {
        self.policy.borrow().ghost_bytes()
    }

    /// Follows the index, in which `record` in `segment` has replaced `old`, if there was one.
    pub(super) fn note_change(
        &self,
        record: &Record<'_>,
        segment: Option<&Segment>,
        old: Option<(Location, Queue)>,
    ) {
        let (id, version) = (record.id, record.version);
        let Some(cache) =
            self.ctx.pressure.cache.as_ref().filter(|_| record.namespace == Namespace::User)
        else {
            return;
        };
        if let Some((old, queue)) = old.filter(|(old, _)| !is_protected(id, old.extension())) {
            self.count(id, old.layout(), &self.ctx.segment(old.segment), queue, -1);
        }
        if let Some((put, segment)) = record.put.filter(|_| record.is_evictable()).zip(segment) {
            let place = || self.policy.borrow_mut().place(hash(id), self.blocks.get());
            let queue = old.map_or_else(place, |(_, queue)| queue);
            if old.is_none() && queue == Queue::Main {
                self.locations.marks(id, version, |_, marks| marks.move_to_main());
            }
            self.count(id, put.layout(), segment, queue, 1);
            match old.filter(|(old, _)| old.version == version) {
                Some((moved, _)) => {
                    let queued_at = self.ctx.segment(moved.segment).queued_at.get();
                    segment.queued_at.update(|newest| newest.max(queued_at));
                }
                None if put.file.is_none() => {
                    segment.queued_at.set(self.policy.borrow_mut().tick())
                }
                None => {
                    let (bytes, dir) = (weight(id, put.layout()), segment.file.dir);
                    let queued_at = self.policy.borrow_mut().tick();
                    self.push_file(
                        queue,
                        Candidate { id: id.into(), version, bytes, dir, queued_at },
                    );
                }
            }
        }
        cache.set_holding(self.ctx.shard, self.evictable_bytes());
    }

    /// Starts a search for blocks to evict, and gives the most steps that a lap of both queues takes.
    pub fn begin_eviction(&self, misses: impl FnOnce() -> u64) -> usize {
        self.policy.borrow_mut().begin_eviction(self.blocks.get(), misses);
        self.ctx.segments.borrow().len()
            + self.files.iter().map(|it| it.borrow().len()).sum::<usize>()
    }

    /// What to look at next. Files leave their queue, and must be [put back](Self::requeue_files).
    pub fn take_front(&self) -> Option<(Queue, Front)> {
        let (due, now) =
            (self.policy.borrow().queue_to_evict(self.bytes()), self.policy.borrow().now());
        let young_from = now.saturating_sub(self.blocks.get() as u64 / YOUNG_FRACTION + 1);
        let choices = [(due, young_from), (due.other(), young_from)];
        let choices = choices.into_iter().chain([
            (Queue::Main, now),
            (Queue::Probation, u64::MAX),
            (Queue::Main, u64::MAX),
        ]);
        choices.filter_map(|(queue, before)| Some((queue, self.front_of(queue, before)?))).next()
    }

    /// The front of `queue`, if it was queued `before` that tick.
    fn front_of(&self, queue: Queue, before: u64) -> Option<Front> {
        let may_sweep = |segment: &&Rc<Segment>| {
            segment.queued_bytes[queue as usize].get() > 0
                && matches!(segment.phase.get(), Phase::Open | Phase::Sealed)
                && self.ctx.may_free(segment.file.dir, segment.file.serial)
        };
        let segments = self.ctx.segments.borrow();
        let oldest = segments.iter().map(|(_, it)| it).filter(may_sweep);
        let oldest =
            oldest.min_by_key(|it| it.queued_at.get()).filter(|it| it.queued_at.get() < before);
        let before = oldest.map_or(before, |segment| segment.queued_at.get());
        let (mut queued, mut files) = (self.files[queue as usize].borrow_mut(), Vec::new());
        let mut room = self.ctx.full_segment_size();
        while room > 0 && queued.front().is_some_and(|file| file.queued_at < before) {
            files.extend(queued.pop_front().inspect(|file| room = room.saturating_sub(file.bytes)));
        }
        let (queued_at, front) = match files.first() {
            Some(first) => (first.queued_at, Front::Files(files)),
            None => (before, Front::Segment(oldest?.clone())),
        };
        self.policy.borrow_mut().note_front(queue, queued_at);
        Some(front)
    }

    /// The tick for what goes to the back of a queue. The newest put stays behind it.
    pub fn back(&self) -> u64 {
        self.policy.borrow().now().saturating_sub(1)
    }

    pub fn requeue_files(&self, files: Vec<Candidate>) {
        for file in files {
            if let Some(queue) = self.queue_of(&file) {
                self.push_file(queue, Candidate { queued_at: self.back(), ..file });
            }
        }
    }

    /// `None` if it is no longer current.
    pub fn queue_of(&self, block: &Candidate) -> Option<Queue> {
        self.locations.marks(&block.id, block.version, |_, marks| marks.queue())
    }

    /// Whether a block that is met at the front of `front` should go. If not, it is in the main queue
    /// afterwards. `take_was_read` asks its copy in memory.
    pub fn is_cold(
        &self,
        block: &Candidate,
        front: Queue,
        take_was_read: impl FnOnce() -> bool,
    ) -> bool {
        let is_spared = |location, marks: Marks<'_>| {
            let is_spared = match marks.queue() {
                Queue::Main if front == Queue::Probation => true,
                Queue::Probation
                    if self.policy.borrow_mut().fills_main(self.bytes(), block.bytes) =>
                {
                    true
                }
                _ if marks.is_used() | take_was_read() => {
                    marks.set_used(false);
                    true
                }
                _ => false,
            };
            if is_spared {
                self.move_to_main(&block.id, location, marks);
            }
            is_spared
        };
        self.locations.marks(&block.id, block.version, is_spared) == Some(false)
    }

    /// Moves a cold block to the main queue.
    pub fn keep(&self, block: &Candidate) {
        self.locations.marks(&block.id, block.version, |location, marks| {
            self.move_to_main(&block.id, location, marks)
        });
    }

    pub fn note_evicted(&self, block: &Candidate, queue: Queue) {
        let capacity = self.blocks.get().min(self.max_capacity);
        self.policy.borrow_mut().remember(hash(&block.id), Some(queue), block.queued_at, capacity);
    }

    pub fn has_returned_soon(&self, id: &str) -> bool {
        self.policy.borrow().has_returned_soon(hash(id))
    }

    /// Remembers a block that was not written. The disk may be far from full, so its room is estimated.
    pub fn note_turned_away(&self, id: &str, size: u64) {
        let mean = (self.evictable_bytes() + size) / (self.blocks.get() as u64 + 1);
        let share = self.ctx.dirs.space.quota() / self.ctx.settings.placement.shards as u64;
        let capacity = (share / mean.max(1)).min(self.max_capacity as u64) as usize;
        let policy = &mut *self.policy.borrow_mut();
        let now = policy.tick();
        policy.remember(hash(id), None, now, capacity);
    }

    /// What the policy has learnt.
    pub fn history(&self, with_ghosts: bool) -> History {
        let (mut main, mut used) = (Vec::new(), Vec::new());
        self.locations.scan_marks(|name, _, marks| {
            main.extend((marks.queue() == Queue::Main).then(|| hash(name.id)));
            used.extend(marks.is_used().then(|| hash(name.id)));
        });
        main.sort_unstable();
        used.sort_unstable();
        History { main, used, policy: self.policy.borrow().snapshot(with_ghosts) }
    }

    /// Marks the blocks that `history` names. Its ghosts count only if it is this shard's own.
    pub fn restore(&self, history: History, is_own: bool) {
        self.locations.scan_marks(|name, location, marks| {
            if name.namespace == Namespace::User && !is_protected(name.id, location.extension()) {
                let hash = hash(name.id);
                if history.main.binary_search(&hash).is_ok() {
                    self.move_to_main(name.id, location, marks);
                }
                marks.set_used(marks.is_used() || history.used.binary_search(&hash).is_ok());
            }
        });
        self.policy
            .borrow_mut()
            .restore(history.policy, if is_own { self.max_capacity } else { 0 });
    }

    fn move_to_main(&self, id: &str, location: Location, marks: Marks<'_>) {
        if marks.queue() == Queue::Probation {
            let segment = self.ctx.segment(location.segment);
            self.count(id, location.layout(), &segment, Queue::Probation, -1);
            self.count(id, location.layout(), &segment, Queue::Main, 1);
            marks.move_to_main();
        }
    }

    fn push_file(&self, queue: Queue, file: Candidate) {
        let mut files = self.files[queue as usize].borrow_mut();
        files.push_back(file);
        if files.len() > 2 * self.file_count.get() {
            files.retain(|file| self.queue_of(file).is_some());
        }
    }

    /// Adds a block to the counts, or with a `sign` of -1 takes it out.
    fn count(&self, id: &str, layout: Layout, segment: &Segment, queue: Queue, sign: isize) {
        let add = |bytes: u64| bytes.wrapping_add_signed(sign as i64 * weight(id, layout) as i64);
        self.blocks.update(|blocks| blocks.wrapping_add_signed(sign));
        self.bytes[queue as usize].update(add);
        match layout.packed {
            true => segment.queued_bytes[queue as usize].update(add),
            false => self.file_count.update(|files| files.wrapping_add_signed(sign)),
        }
    }

    fn bytes(&self) -> [u64; 2] {
        self.bytes.each_ref().map(Cell::get)
    }
}

/// Unlike the index's own hash, this is the same at every open.
fn hash(id: &str) -> u32 {
    crc32c(id.as_bytes())
}

/// The space that a block takes, in its segment and its own file.
pub(in crate::disk) fn weight(id: &str, layout: Layout) -> u64 {
    footprint(id, layout, false, None, false) + if layout.packed { 0 } else { layout.size }
}
