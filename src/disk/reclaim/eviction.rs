//! Choosing which blocks leave a cache's disk.
//!
//! A sweep takes the segment at the front of one of the policy's queues. It spares the blocks that were read,
//! writes tombstones for the rest, and compacts the segment, which moves the spared blocks to the survivors'
//! log. A segment with few cold blocks stays where it is, and keeps them for another lap.

use std::rc::Rc;

use futures_lite::future::yield_now;

use super::compaction::{Compactor, Parts};
use super::reaper::Reaper;
use super::victims::Candidates;
use crate::disk::context::Context;
use crate::disk::index::{BlockIndex, Candidate, Front, weight};
use crate::disk::log::Log;
use crate::disk::read::Reader;
use crate::disk::segment::Segment;
use crate::disk::space::Priority;
use crate::disk::write::Writer;
use crate::policy::Queue;
use crate::{ErrorKind, Result};

/// A segment is compacted before any block is evicted if this fraction of it is garbage. A lower
/// threshold would rewrite the cache many times over.
const GARBAGE_FRACTION: u64 = 4;
/// A segment is rewritten if this fraction of its packed blocks is cold.
const COLD_FRACTION: u64 = 8;
/// Once tombstones take this fraction of the blocks' space, the puts that they hide are purged, so
/// that they can be dropped.
const TOMBSTONE_FRACTION: u64 = 8;
/// A shard leaves eviction to the largest if it holds this fraction less.
const UNEVEN_FRACTION: u64 = 16;
/// A sweep yields to the shard's other work after this many blocks.
const BATCH: usize = 1024;

/// Evicts one shard's part of a cache.
pub(in crate::disk) struct Evictor {
    ctx: Rc<Context>,
    index: Rc<BlockIndex>,
    log: Rc<Log>,
    reader: Rc<Reader>,
    writer: Rc<Writer>,
    compactor: Rc<Compactor>,
    reaper: Rc<Reaper>,
}

/// The copies of blocks that a shard keeps in memory.
pub(crate) trait Copies {
    /// Whether the copy has been read since this was last asked.
    fn was_read(&self, id: &str) -> bool;
    fn discard(&self, id: &str);
    /// How many of the shard's reads have found nothing.
    fn misses(&self) -> u64;
}

/// One search for blocks to evict.
#[derive(Clone, Copy)]
struct Search<'a> {
    copies: &'a dyn Copies,
    /// The queue whose front it has reached.
    queue: Queue,
    /// Whether recently read blocks are spared. Readers can mark blocks as fast as sweeps clear
    /// them, so the last lap spares none.
    spares_hot: bool,
}

impl Evictor {
    pub fn new(parts: Parts, compactor: Rc<Compactor>, reaper: Rc<Reaper>) -> Self {
        let (ctx, index, log, reader, writer) = parts;
        Self { ctx, index, log, reader, writer, compactor, reaper }
    }

    /// Evicts ahead of need. `true` if that freed something.
    pub async fn regain_headroom(&self, copies: &dyn Copies) -> Result<bool> {
        if self.index.lacks_headroom() {
            let _guard = self.compactor.lock.lock().await;
            let outcome = self.evict(copies).await;
            self.index.evictions.update(|count| count + u64::from(matches!(outcome, Ok(true))));
            self.index.eviction_ended.notify_waiters();
            if outcome? {
                return Ok(true);
            }
        }
        self.index.eviction_ended.notify_waiters();
        if !self.ctx.lacks_headroom() || self.index.queues.evictable_bytes() == 0 {
            return Ok(false);
        }
        self.reaper.reap().await?;
        let _guard = self.compactor.lock.lock().await;
        let has_freed = self.ctx.lacks_headroom() && self.reclaim_cache(copies).await?;
        if has_freed {
            // Another shard may now be the largest, and so the one to evict.
            self.ctx.check_headroom();
        }
        Ok(has_freed)
    }

    /// Frees some of a cache's space, unless a larger shard should do it. Returns `true` if it
    /// did. The caller holds the compactor's lock.
    pub async fn reclaim_cache(&self, copies: &dyn Copies) -> Result<bool> {
        let Some(cache) = &self.ctx.pressure.cache else { return Ok(false) };
        if let Some(victim) = Candidates::of(&self.ctx).most_gainful(GARBAGE_FRACTION) {
            match self.compactor.compact_or_skip(&victim).await {
                // Compaction found no space, but evicting blob files needs almost none.
                Err(error) if error.kind() == ErrorKind::DiskFull => {}
                outcome => return outcome.map(|()| true),
            }
        }
        let most = cache.largest_holding();
        if self.index.queues.evictable_bytes() < most - most / UNEVEN_FRACTION {
            return Ok(false);
        }
        let outcome = self.evict(copies).await;
        match outcome {
            // A reader may still hold an evicted file, but the writer has reason to ask again.
            Ok(true) => self.ctx.pressure.note_gain(),
            _ => self.ctx.stop_offering_evictions(),
        }
        outcome
    }

    async fn evict(&self, copies: &dyn Copies) -> Result<bool> {
        // Puts that wait for their sync take space, and cannot be evicted yet.
        for segment in self.ctx.all_segments() {
            if self.index.queues.evictable_bytes() == 0 {
                segment.staged.wait_for_none().await;
            }
        }
        let most = self.index.queues.evictable_bytes() / TOMBSTONE_FRACTION;
        if let Some(victim) = Candidates::of(&self.ctx).keeping_tombstones(most) {
            self.compactor.compact_or_skip(&victim).await?;
        }
        let (queues, mut step) = (&self.index.queues, 0);
        let lap = queues.begin_eviction(|| copies.misses());
        while step <= 3 * lap
            && !self.ctx.stopping.get()
            && let Some((queue, front)) = queues.take_front()
        {
            let search = Search { copies, queue, spares_hot: step < 2 * lap };
            match front {
                Front::Files(files) => {
                    let evicted = self.evict_cold(&files, search, Priority::Compaction(0)).await;
                    step += files.len();
                    queues.requeue_files(files);
                    if evicted? {
                        return self.reaper.reap().await.map(|()| true);
                    }
                    yield_now().await;
                }
                Front::Segment(segment) => {
                    step += 1;
                    match self.sweep(&segment, search).await {
                        Ok(true) => return Ok(true),
                        outcome => {
                            self.compactor.skip_if_unreadable(&segment, outcome.map(drop))?
                        }
                    }
                }
            }
        }
        Ok(false)
    }

    /// Evicts the cold packed blocks of `segment`, if there are enough. Returns `true` if it did.
    async fn sweep(&self, segment: &Rc<Segment>, search: Search<'_>) -> Result<bool> {
        let (queues, dir, queued_at) =
            (&self.index.queues, segment.file.dir, segment.queued_at.get());
        for log_writer in self.log.writers_in(dir).filter(|it| it.is_writing(segment)) {
            log_writer.seal().await?;
        }
        segment.staged.wait_for_none().await;
        let catalog = self.reader.read_catalog(segment).await?;
        let (mut cold, mut packed_bytes) = (Vec::new(), 0);
        for (number, record) in catalog.records().flatten().enumerate() {
            if number % BATCH == BATCH - 1 {
                yield_now().await;
            }
            if let Some(put) = record.put.filter(|put| put.file.is_none())
                && self.index.is_current(&record, segment)
                && record.is_evictable()
            {
                let (version, bytes) = (record.version, weight(record.id, put.layout()));
                let block = Candidate { id: record.id.into(), version, bytes, dir, queued_at };
                packed_bytes += bytes;
                cold.extend(Some(block).filter(|block| self.is_cold(block, search)));
            }
        }
        let cold_bytes: u64 = cold.iter().map(|block| block.bytes).sum();
        let stays = cold.is_empty() || cold_bytes < packed_bytes / COLD_FRACTION;
        if stays {
            cold.iter().for_each(|block| queues.keep(block));
        }
        // Segments that leave probation together keep their order. One whose headers are damaged still has
        // blocks there, and must not come up again at once.
        if !stays
            || search.queue == Queue::Main
            || segment.queued_bytes[Queue::Probation as usize].get() > 0
        {
            segment.queued_at.set(queues.back());
        }
        if stays {
            return Ok(false);
        }
        let evict_and_compact = async |priority| {
            self.evict_cold(&cold, search, priority).await?;
            self.compactor.compact_with_priority(segment, priority).await
        };
        self.compactor.with_space_for(segment, segment.len.get(), evict_and_compact).await?;
        Ok(true)
    }

    /// Removes those of `blocks` that are current and cold. `true` if there were any.
    async fn evict_cold(
        &self,
        blocks: &[Candidate],
        search: Search<'_>,
        priority: Priority,
    ) -> Result<bool> {
        let cold = blocks.iter().filter(|block| self.is_cold(block, search));
        let cold =
            Vec::from_iter(cold.filter_map(|it| Some((it, self.index.queues.queue_of(it)?))));
        let mut any = false;
        let evicted = |place: usize| {
            let (block, queue) = cold[place];
            search.copies.discard(&block.id);
            self.index.queues.note_evicted(block, queue);
            self.ctx.count(block.dir, |usage| usage.evictions += 1);
            any = true;
        };
        let blocks = cold.iter().map(|(block, _)| (&*block.id, block.version));
        self.writer.write_tombstones(blocks, priority, evicted).await?;
        Ok(any)
    }

    fn is_cold(&self, block: &Candidate, search: Search<'_>) -> bool {
        let take_was_read = || search.copies.was_read(&block.id);
        !search.spares_hot || self.index.queues.is_cold(block, search.queue, take_was_read)
    }
}
