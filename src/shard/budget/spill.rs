//! Taking blocks out of memory: writing them to disk first, and disposing of callers' values.

use std::cell::Cell;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;

use crate::disk::{Attributes, Staged};
use crate::io::Clock;
use crate::memory::{Charge, Entry, Label, Rest, Values, Victims};
use crate::offload::off_shard;
use crate::shard::state::{Shard, attributes};
use crate::{Block, Result};

/// Values are serialized this much at a time, since memory is short when they are spilled.
const SERIALIZE_STEP_BYTES: usize = 1 << 20;

/// A cache that stops writes its memory out for at most this long.
const SAVE_TIME: Duration = Duration::from_secs(5);

/// Counts operations whose memory cannot be evicted now, but can be once they finish.
#[derive(Default)]
pub(in crate::shard) struct Unfinished {
    pub count: Cell<usize>,
    pub one_finished: Notify,
}

pub(in crate::shard) struct Busy<'a>(&'a Unfinished);

impl Unfinished {
    pub fn begin(&self) -> Busy<'_> {
        self.count.update(|count| count + 1);
        Busy(self)
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.count.update(|count| count - 1);
        self.0.one_finished.notify_waiters();
    }
}

/// Evicts one shard's blocks from memory.
pub(in crate::shard) struct Spiller<'s> {
    pub shard: &'s Shard,
    pub unfinished: Unfinished,
}

impl Spiller<'_> {
    pub async fn evict(&self, victims: Victims, proceeds: &mut Charge) -> Result<()> {
        let _busy = self.unfinished.begin();
        let mut spills = Vec::new();
        for slot in victims.slots {
            let entry = self.shard.memory.borrow().entry(slot).clone();
            if self.needs_spill(entry.label()) && self.is_admitted(&entry, entry.was_read()) {
                self.shard.memory.borrow_mut().set_aside(slot, true);
                // The key lock keeps this slot from being reused. If it is taken, the put that
                // asked holds it.
                spills.push((slot, self.shard.locks.try_lock(entry.label().hash), entry));
            } else {
                drop(entry);
                self.drop_from_memory(slot, proceeds);
            }
        }
        let mut outcome = Ok(());
        for (slot, _guard, entry) in spills {
            let spilled = match outcome {
                Ok(()) => self.spill(&entry).await,
                Err(_) => Ok(false),
            };
            drop(entry);
            self.shard.memory.borrow_mut().set_aside(slot, false);
            match spilled {
                Ok(true) => self.drop_from_memory(slot, proceeds),
                Ok(false) => {}
                Err(error) => outcome = Err(error),
            }
        }
        proceeds.absorb(self.dispose().await);
        outcome
    }

    pub fn needs_spill(&self, label: Label<'_>) -> bool {
        label.level.uses_disk() && self.shard.disk.index.version_of(label.id).is_none()
    }

    fn is_admitted(&self, entry: &Entry, has_earned: bool) -> bool {
        !entry.label().needs_admission
            || self.shard.disk.admission.admit(entry.id(), entry.len() as u64, has_earned)
    }

    /// Before a cache stops, tells its disk which blocks were read, and writes those that are only in
    /// memory. The ones that were read come first, in case time or the write budget runs out.
    pub async fn save_cache(&self, clock: &dyn Clock) {
        let (began, slots) = (clock.now(), self.shard.memory.borrow_mut().begin_scan());
        for (only_read, slot) in
            [true, false].into_iter().flat_map(|it| (0..slots).map(move |slot| (it, slot)))
        {
            let entry = self.shard.memory.borrow().visit(slot..slot + 1).next().cloned();
            let Some(entry) = entry.filter(|it| it.was_read() == only_read) else { continue };
            if self.needs_spill(entry.label())
                && self.shard.shared.is_alive(&entry)
                && clock.now() - began < SAVE_TIME
                && self.is_admitted(&entry, true)
            {
                // A failure has been counted, and costs only this block.
                let _ = self.spill(&entry).await;
            }
            if only_read {
                self.shard.disk.index.note_read(entry.id());
            }
        }
        self.shard.memory.borrow_mut().end_scan();
    }

    /// Drops the values that have left the store, and only then gives up the budget that they took.
    pub async fn dispose(&self) -> Charge {
        let mut freed = Charge::empty(&self.shard.shared.ledger);
        let retired = self.shard.memory.borrow_mut().take_retired();
        if !retired.is_empty() {
            let _busy = self.unfinished.begin();
            let free =
                move || -> Vec<_> { retired.into_iter().filter_map(Entry::into_charge).collect() };
            // A panic gives the charges back as it unwinds.
            off_shard(free).await.into_iter().flatten().for_each(|charge| freed.absorb(charge));
        }
        freed
    }

    /// An entry's bytes, which for values means serializing them.
    pub async fn bytes_of(&self, entry: Entry) -> Result<Block> {
        let Some(values) = entry.values() else { return Ok(Block::in_memory(entry)) };
        let (bytes, Rest::Done(shape)) = Box::pin(values.serialize(None, usize::MAX)).await? else {
            unreachable!("no buffer holds `usize::MAX` bytes");
        };
        Ok(Block::from_bytes(bytes.into(), entry.metadata(), &shape))
    }

    /// Says whether the block may leave memory. It may not if its serializer has failed, and the put that
    /// needs the memory then finds other victims.
    async fn spill(&self, entry: &Entry) -> Result<bool> {
        match self.stage_spill(entry).await {
            Ok(staged) => {
                if entry.label().needs_admission {
                    self.shard.disk.admission.refund(&staged);
                }
                self.shard.disk.index.apply(staged);
                self.shard.memory.borrow_mut().set_on_disk(entry, true);
                self.shard.count(|stats| stats.spills += 1);
                Ok(true)
            }
            Err(error) if entry.values().is_some_and(Values::is_unspillable) => {
                tracing::warn!(id = ?entry.id(), %error, "this block stays in memory");
                Ok(false)
            }
            Err(error) if entry.label().needs_admission => {
                self.shard.count_error(&error);
                Ok(true)
            }
            Err(error) => Err(error),
        }
    }

    async fn stage_spill<'a>(&self, entry: &'a Entry) -> Result<Staged<'a>> {
        // Any other block that a persistent store spills had its copy on disk removed, and the new record
        // must outrank that tombstone.
        let keeps_version = entry.label().needs_admission || !self.shard.disk.is_persistent();
        let version = keeps_version.then(|| entry.version());
        let (id, attributes) = (entry.id(), Attributes { version, ..attributes(entry.label()) });
        let writer = &self.shard.disk.writer;
        let Some(values) = entry.values() else {
            return writer.stage_put(id, attributes, Block::in_memory(entry.clone())).await;
        };
        let packable = SERIALIZE_STEP_BYTES.max(self.shard.settings.disk.pack_below as usize);
        let (bytes, mut rest) = values.serialize(None, packable).await?;
        let bytes = Bytes::from(bytes);
        if let Rest::Done(shape) = &rest {
            return writer.stage_put(id, Attributes { shape, ..attributes }, bytes).await;
        }
        let mut file = writer.create_file(id, attributes.compression).await?;
        file.append(bytes).await?;
        let shape = loop {
            let bytes;
            (bytes, rest) = match rest {
                Rest::More(encoder) => {
                    values.serialize(Some(encoder), SERIALIZE_STEP_BYTES).await?
                }
                Rest::Done(shape) => break shape,
            };
            file.append(Bytes::from(bytes)).await?;
        };
        writer.stage_file(id, Attributes { shape: &shape, ..attributes }, file).await
    }

    /// A block that a reader has pinned meanwhile stays.
    fn drop_from_memory(&self, slot: usize, proceeds: &mut Charge) {
        let mut memory = self.shard.memory.borrow_mut();
        let entry = memory.entry(slot);
        // A cache's disk must still learn of the hits that memory took.
        if self.shard.settings.disk.is_cache && entry.take_was_read() {
            self.shard.disk.index.note_read(entry.id());
        }
        if memory.evict(slot, proceeds) {
            self.shard.count(|stats| stats.memory_evictions += 1);
        }
    }
}
