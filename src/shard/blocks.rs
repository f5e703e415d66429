//! Reads and puts of whole blocks, and their movement between memory and disk.
//!
//! When a block is in both places, both hold the same version: each change alters the two in one
//! step, with no await between.

use std::sync::Arc;
use std::time::Instant;

use bytes::{Buf, Bytes};

use super::Shard;
use super::request::{Extent, Put, Target, WhenPresent};
use super::room::Need;
use crate::disk::{Attributes, Copies, Found, Serial, Staged};
use crate::expiry::system_time;
use crate::memory::{Contents, Demand, Entry, Label, Reservation};
use crate::{Block, BlockStatus, Error, ErrorKind, Result, StorageLevel};

/// Where a read found its block.
pub(super) enum Source {
    Memory(Arc<Entry>),
    Disk(Found),
}

impl Put {
    /// What its block takes of the budget, beside the payload.
    pub fn overhead(&self) -> usize {
        self.label(self.options.ttl.map(|_| u64::MAX)).overhead()
    }

    fn label(&self, expires_at: Option<u64>) -> Label<'_> {
        let (Target { id, hash }, options) = (&self.target, &self.options);
        Label {
            id,
            hash: *hash,
            level: options.level,
            metadata: &options.metadata,
            shape: &options.shape,
            expires_at,
            is_protected: options.is_protected,
        }
    }
}

/// What the disk keeps of a label.
pub(super) fn attributes(label: Label<'_>) -> Attributes<'_> {
    let Label { level, metadata, shape, expires_at, is_protected, .. } = label;
    Attributes { level, metadata, shape, expires_at, is_protected, version: None }
}

impl Copies for Shard {
    fn was_read(&self, id: &str) -> bool {
        let hash = self.cluster.hash(id);
        self.cluster.hits.inspect(hash, id, |entry| entry.take_was_read()).unwrap_or(false)
    }

    fn discard(&self, id: &str) {
        self.remove_from_memory(self.cluster.hash(id), id);
    }
}

impl Shard {
    /// The label of a block that is stored now.
    pub(super) fn label<'a>(&self, put: &'a Put) -> Label<'a> {
        put.label(put.options.ttl.map(|ttl| self.cluster.calendar.after(ttl)))
    }

    pub(super) async fn get(&self, target: &Target, extent: Extent) -> Result<Option<Block>> {
        match self.look_up(target).await {
            None => Ok(None),
            Some(Source::Memory(entry)) => {
                let block = self.bytes_of(entry).await?;
                let range =
                    extent.resolve(block.len() as u64, self.cluster.settings().max_get_size)?;
                Ok(Some(block.narrowed(range)))
            }
            Some(Source::Disk(found)) => {
                let range = extent.resolve(found.size(), self.cluster.settings().max_get_size)?;
                self.load(target, found, range).await.map(Some)
            }
        }
    }

    /// Finds a block, after the changes to it that arrived earlier.
    pub(super) async fn look_up(&self, target: &Target) -> Option<Source> {
        let _turn = self.turns.take(target.hash).await;
        if let Some(entry) = self.cluster.pin_hashed(target.hash, target.id.as_str()) {
            return Some(Source::Memory(entry));
        }
        let found = self.find_on_disk(target);
        if found.is_none() {
            self.remove_if_expired(target).await;
        }
        found.map(Source::Disk)
    }

    pub(super) fn find_on_disk(&self, target: &Target) -> Option<Found> {
        let found = self.disk.look_up(&target.id);
        self.count(|stats| if found.is_some() { stats.disk_hits += 1 } else { stats.misses += 1 });
        found
    }

    /// Reads from disk, and promotes a block that was read whole if its level says so.
    pub(super) async fn load(
        &self,
        target: &Target,
        found: Found,
        range: std::ops::Range<u64>,
    ) -> Result<Block> {
        let promotes = found.level().uses_memory() && range == (0..found.size());
        let began = self.round_began.get();
        let block = Block::from_disk(self.disk.read(&found, range).await?);
        self.time_read(&found, began);
        let (level, version) = (found.level(), found.version());
        let is_protected = promotes && found.is_protected(&target.id);
        // Making room may wait for a spill, and that for the compaction which `found` holds up.
        drop(found);
        if promotes {
            let (id, expires_at) = (&target.id, self.disk.expiry_of(&target.id));
            let (hash, metadata, shape) = (target.hash, block.metadata(), block.shape());
            let label = Label { id, hash, level, metadata, shape, expires_at, is_protected };
            if let Some(entry) = Box::pin(self.cache(label, version, block.clone())).await {
                self.count(|stats| stats.promotions += 1);
                return Ok(Block::in_memory(entry));
            }
        }
        Ok(block)
    }

    /// A read ends in a round of its own, so this needs no look at the clock.
    #[inline]
    pub(super) fn time_read(&self, found: &Found, began: Instant) {
        self.disk.time_read(found, self.round_began.get() - began);
    }

    /// Copies a block that is on disk into memory, if it fits and is still that version.
    async fn cache(&self, label: Label<'_>, version: Serial, data: impl Buf) -> Option<Arc<Entry>> {
        let is_wanted = || {
            self.disk.version_of(label.id) == Some(version)
                && self.memory.borrow().slot_of(label.hash, label.id.as_str()).is_none()
        };
        if !is_wanted() {
            return None;
        }
        // The block is safe on disk, so a victim that cannot be spilled is not this caller's failure.
        let mut room = self
            .reserve(Demand::for_block(label, data.remaining()), Need::Optional, None)
            .await
            .ok()??;
        let _busy = self.unfinished.begin();
        room.fill(data).await;
        let entry =
            is_wanted().then(|| self.memory.borrow_mut().commit(label, version, room.into()))?;
        self.memory.borrow_mut().set_on_disk(&entry, true);
        Some(entry)
    }

    pub(super) async fn put(&self, put: &Put, data: Bytes) -> Result<bool> {
        let _turn = self.turns.take(put.target.hash).await;
        if self.loses(put)? {
            return Ok(false);
        }
        let label = self.label(put);
        if self.cluster.settings().starts_in_memory(label.level) {
            let demand = Demand::for_block(label, data.len());
            if let Some(mut room) = self.reserve_for(label.level, demand, Some(label.hash)).await? {
                let _busy = self.unfinished.begin();
                room.fill(data).await;
                return self.commit_to_memory(label, room.into()).await.map(|()| true);
            }
        }
        let staged = self.disk.stage_put(label.id, attributes(label), &data[..]).await?;
        self.commit_to_disk(label, staged);
        if label.level.uses_memory()
            && self.disk.is_persistent()
            && let Some(version) = self.disk.version_of(label.id)
        {
            Box::pin(self.cache(label, version, data)).await;
        }
        Ok(true)
    }

    /// Whether the put must give way to a block that exists. The caller holds the turn.
    pub(super) fn loses(&self, put: &Put) -> Result<bool> {
        let loses = match &put.when_present {
            WhenPresent::Replace => false,
            WhenPresent::Load(load) if load.is_void() => return Ok(true),
            WhenPresent::Keep | WhenPresent::Load(_) => self.describe(&put.target).is_some(),
        };
        if loses {
            self.disk.check_sound(&put.target.id)?;
        }
        Ok(loses)
    }

    /// Room for a block at `level`. `None` means that it goes to disk instead.
    pub(super) async fn reserve_for(
        &self,
        level: StorageLevel,
        demand: Demand,
        own_turn: Option<u64>,
    ) -> Result<Option<Reservation>> {
        if level.uses_disk() {
            return self.reserve(demand, Need::Optional, own_turn).await;
        }
        let no_room = || {
            let (wanted, budget) = (demand.payload, self.cluster.ledger.budget());
            let message = format!(
                "no room for {wanted} more bytes in the memory budget of {budget}: \
                 the block is too large, or the others are being read or belong to its RDD"
            );
            Error::new(ErrorKind::OutOfMemory, message)
        };
        self.reserve(demand, Need::Required, own_turn).await?.ok_or_else(no_room).map(Some)
    }

    pub(super) async fn commit_to_memory(
        &self,
        label: Label<'_>,
        contents: Contents,
    ) -> Result<()> {
        // An older version on disk would otherwise come back at the next open.
        if self.disk.version_of(label.id).is_some() {
            self.disk.apply(Box::pin(self.disk.stage_removal(label.id)).await?);
        }
        self.memory.borrow_mut().commit(label, self.disk.next_version(), contents);
        self.note_put(label);
        Ok(())
    }

    pub(super) fn commit_to_disk(&self, label: Label<'_>, staged: Staged<'_>) {
        self.disk.apply(staged);
        self.remove_from_memory(label.hash, label.id);
        self.note_put(label);
    }

    /// A load that is under way has an older value, which must not be stored if this one is evicted.
    fn note_put(&self, label: Label<'_>) {
        self.cluster.loads[self.index].void(label.id);
        self.count(|stats| stats.puts += 1);
    }

    pub(super) async fn status(&self, target: &Target) -> Option<BlockStatus> {
        let _turn = self.turns.take(target.hash).await;
        let status = self.describe(target);
        if status.is_none() {
            self.remove_if_expired(target).await;
        }
        status
    }

    pub(super) async fn verify(&self, target: &Target, repair: bool) -> Result<Option<u64>> {
        // A repair keeps the turn, so that it never removes a version that it has not checked.
        let _turn = Some(self.turns.take(target.hash).await).filter(|_| repair);
        let check = async || {
            let Some(found) = self.disk.find(&target.id) else { return Ok(None) };
            let size = found.size();
            self.disk.verify(found).await.map(|()| Some(size))
        };
        let is_damaged = |outcome: &Result<_>| outcome.as_ref().is_err_and(Error::is_damage);
        let mut outcome = check().await;
        if is_damaged(&outcome) {
            // One bad read may be the cable's fault, and not the block's.
            outcome = check().await;
        }
        // A block that the device cannot read may be intact, so only a caller who names it removes it.
        if repair && outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Corrupt) {
            self.disk.check_sound(&target.id)?;
            self.disk.apply(self.disk.stage_removal(&target.id).await?);
            self.remove_from_memory(target.hash, &target.id);
        }
        outcome
    }

    /// `None` also for a block that has expired, and has not been reclaimed yet.
    pub(super) fn describe(&self, target: &Target) -> Option<BlockStatus> {
        let describe = |it: &Arc<Entry>| (it.len() as u64, it.label().level, it.expires_at());
        let in_memory = self.cluster.hits.inspect(target.hash, target.id.as_str(), describe);
        let on_disk = self.disk.describe(&target.id);
        let (size, level, expires_at) = on_disk.or(in_memory)?;
        (!self.cluster.calendar.has_passed(expires_at)).then(|| BlockStatus {
            size,
            level,
            in_memory: in_memory.is_some(),
            on_disk: on_disk.is_some(),
            expires_at: expires_at.map(|at| system_time(self.cluster.calendar.to_system_clock(at))),
        })
    }

    /// The block's version, even if it has expired.
    pub(super) fn version_of(&self, target: &Target) -> Option<Serial> {
        let in_memory =
            || self.cluster.hits.inspect(target.hash, target.id.as_str(), |it| it.version());
        self.disk.version_of(&target.id).or_else(in_memory)
    }

    pub(super) fn remove_from_memory(&self, hash: u64, id: impl AsRef<str>) -> bool {
        let mut memory = self.memory.borrow_mut();
        memory.slot_of(hash, id.as_ref()).map(|slot| memory.remove(slot)).is_some()
    }
}
