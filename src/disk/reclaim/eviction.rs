//! Choosing which blocks leave a cache's disk.
//!
//! The policy is CLOCK over segments, oldest first. A sweep spares the blocks that were read since
//! the last sweep, writes tombstones for the rest, and compacts the segment, which moves the spared
//! blocks to the survivors' log. A segment with few cold blocks stays where it is, and goes to the
//! back of the queue.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use futures_lite::future::yield_now;
use smol_str::SmolStr;

use super::compaction::{Compactor, Parts};
use super::reaper::Reaper;
use super::victims::{Candidates, OldestDead};
use crate::disk::context::Context;
use crate::disk::format::Serial;
use crate::disk::index::{BlockIndex, weight};
use crate::disk::log::Log;
use crate::disk::read::Reader;
use crate::disk::segment::{Phase, Segment};
use crate::disk::space::Priority;
use crate::disk::write::Writer;
use crate::{ErrorKind, Result};

/// A segment is compacted before any block is evicted if this fraction of it is garbage. A lower
/// threshold would rewrite the cache many times over.
const GARBAGE_FRACTION: u64 = 4;
/// A segment is rewritten if this fraction of its packed blocks is cold.
const COLD_FRACTION: u64 = 8;
/// Once tombstones take this fraction of the blocks' space, the puts that they hide are purged, so
/// that they can be dropped.
const TOMBSTONE_FRACTION: u64 = 8;
/// A sweep yields to the shard's other work after this many blocks.
const BATCH: usize = 1024;

/// Evicts one shard's part of a cache. A different eviction policy would replace this type.
pub(in crate::disk) struct Evictor {
    ctx: Rc<Context>,
    index: Rc<BlockIndex>,
    log: Rc<Log>,
    reader: Rc<Reader>,
    writer: Rc<Writer>,
    compactor: Rc<Compactor>,
    reaper: Rc<Reaper>,
    /// Cold blocks in blob files, oldest first. One segment can name a whole cache of them.
    cold_files: RefCell<VecDeque<Victim>>,
}

/// The copies of blocks that a shard keeps in memory.
pub(crate) trait Copies {
    /// Whether the copy has been read since this was last asked.
    fn was_read(&self, id: &str) -> bool;
    fn discard(&self, id: &str);
}

struct Victim {
    id: SmolStr,
    version: Serial,
    bytes: u64,
    dir: usize,
}

/// One search for blocks to evict.
#[derive(Clone, Copy)]
struct Search<'a> {
    copies: &'a dyn Copies,
    /// Whether recently read blocks are spared. Readers can mark blocks as fast as sweeps clear
    /// them, so the last lap spares none.
    spares_hot: bool,
}

impl Evictor {
    pub fn new(parts: Parts, compactor: Rc<Compactor>, reaper: Rc<Reaper>) -> Self {
        let (ctx, index, log, reader, writer) = parts;
        Self { ctx, index, log, reader, writer, compactor, reaper, cold_files: RefCell::default() }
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
        if !self.ctx.lacks_headroom() || self.index.ages.evictable_bytes() == 0 {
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

    /// Frees some of a cache's space, unless a much larger shard should do it. Returns `true` if it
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
        if self.index.ages.evictable_bytes() < most - most / 4 {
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
            if self.index.ages.evictable_bytes() == 0 {
                segment.staged.wait_for_none().await;
            }
        }
        self.purge_for_tombstones().await?;
        let lap = self.ctx.segments.borrow().len();
        for step in 0..=3 * lap {
            let search = Search { copies, spares_hot: step < 2 * lap };
            if self.index.ages.evictable_bytes() == 0 || self.ctx.stopping.get() {
                break;
            }
            if self.evict_files(search).await? {
                return Ok(true);
            }
            let Some(segment) = self.next_to_sweep() else { break };
            match self.sweep(&segment, search).await {
                Ok(true) => return Ok(true),
                outcome => self.compactor.skip_if_unreadable(&segment, outcome.map(drop))?,
            }
        }
        Ok(false)
    }

    /// Compacts the segment with the oldest dead put, if tombstones have piled up. One dead put in
    /// a hot segment makes every later tombstone necessary.
    async fn purge_for_tombstones(&self) -> Result<()> {
        self.ctx.forget_deleted_segments();
        let (oldest, segments) = (OldestDead::of(&self.ctx), self.ctx.all_segments());
        let needed: u64 = segments.iter().map(|it| oldest.kept(it) - it.live_bytes.get()).sum();
        match segments.iter().find(|it| oldest.is_in(it) && self.ctx.may_compact(it)) {
            Some(victim) if needed > self.index.ages.evictable_bytes() / TOMBSTONE_FRACTION => {
                self.compactor.compact_or_skip(victim).await
            }
            _ => Ok(()),
        }
    }

    fn next_to_sweep(&self) -> Option<Rc<Segment>> {
        let may_sweep = |segment: &&Rc<Segment>| {
            matches!(segment.phase.get(), Phase::Open | Phase::Sealed)
                && segment.live_bytes.get() > 0
                && self.ctx.may_free(segment.file.dir, segment.file.serial)
        };
        let segments = self.ctx.segments.borrow();
        let candidates = segments.iter().map(|(_, segment)| segment).filter(may_sweep);
        candidates.min_by_key(|segment| segment.swept.get()).cloned()
    }

    /// Clears the recently-used bits in `segment`, and evicts the packed blocks that had none.
    /// Returns `true` if it evicted.
    async fn sweep(&self, segment: &Rc<Segment>, search: Search<'_>) -> Result<bool> {
        segment.swept.set(self.ctx.next_serial());
        for log_writer in self.log.writers_in(segment.file.dir).filter(|it| it.is_writing(segment))
        {
            log_writer.seal().await?;
        }
        segment.staged.wait_for_none().await;
        let catalog = self.reader.read_catalog(segment).await?;
        let (mut packed, mut files, mut packed_bytes) = (Vec::new(), Vec::new(), 0);
        for (number, record) in catalog.records().flatten().enumerate() {
            if number % BATCH == BATCH - 1 {
                yield_now().await;
            }
            if let Some(put) = record.put
                && self.index.is_current(&record, segment)
                && record.is_evictable()
            {
                let (version, bytes) = (record.version, weight(record.id, put.layout()));
                let victim = Victim { id: record.id.into(), version, bytes, dir: segment.file.dir };
                packed_bytes += if put.file.is_none() { bytes } else { 0 };
                if self.is_cold(&victim, search) {
                    if put.file.is_none() { &mut packed } else { &mut files }.push(victim);
                }
            }
        }
        // Compaction may have put old records after new ones.
        files.sort_by_key(|victim| victim.version);
        self.cold_files.borrow_mut().extend(files);

        let cold_bytes: u64 = packed.iter().map(|victim| victim.bytes).sum();
        if packed.is_empty() || cold_bytes < packed_bytes / COLD_FRACTION {
            return Ok(false);
        }
        let evict_and_compact = async |priority| {
            self.evict_cold(&packed, search, priority).await?;
            self.compactor.compact_with_priority(segment, priority).await
        };
        self.compactor.with_space_for(segment, segment.len.get(), evict_and_compact).await?;
        Ok(true)
    }

    /// Evicts about a segment's worth of the blob files that were found cold. `true` if there were any.
    async fn evict_files(&self, search: Search<'_>) -> Result<bool> {
        loop {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while bytes < self.ctx.settings.segment_size
                && batch.len() < BATCH
                && let Some(victim) = self.cold_files.borrow_mut().pop_front()
            {
                bytes += victim.bytes;
                batch.push(victim);
            }
            if batch.is_empty() {
                return Ok(false);
            }
            if self.evict_cold(&batch, search, Priority::Compaction(0)).await? {
                return self.reaper.reap().await.map(|()| true);
            }
        }
    }

    /// Removes those of `victims` that are still current and cold. `true` if there were any.
    async fn evict_cold(
        &self,
        victims: &[Victim],
        search: Search<'_>,
        priority: Priority,
    ) -> Result<bool> {
        let cold = Vec::from_iter(victims.iter().filter(|victim| self.is_cold(victim, search)));
        let mut any = false;
        let evicted = |place: usize| {
            search.copies.discard(&cold[place].id);
            self.ctx.count(cold[place].dir, |usage| usage.evictions += 1);
            any = true;
        };
        let blocks = cold.iter().map(|victim| (&*victim.id, victim.version));
        self.writer.write_tombstones(blocks, priority, evicted).await?;
        Ok(any)
    }

    /// Whether it is current, and has not been read since this was last asked.
    fn is_cold(&self, victim: &Victim, search: Search<'_>) -> bool {
        let Some(was_used) = self.index.take_used(&victim.id, victim.version) else { return false };
        let was_read = was_used | search.copies.was_read(&victim.id);
        !search.spares_hot || !(was_read || self.index.ages.is_young(victim.version))
    }
}
