//! A reservation that grows on the caller's thread, and then becomes a block's storage.

use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;

use super::Task;
use crate::arena::{PAGE, Pieces};
use crate::memory::{Charge, Contents, Demand, Payload, Reservation};
use crate::offload::on_shard_thread;
use crate::shard::{Mailbox, Need, Put, Request, Weight, WhenPresent};
use crate::{BlockId, Engine, Error, MemoryMode, PutOptions, Result};

/// The least that a growing reservation asks for. Arena pages cost a round trip to the shard.
const HEAP_STEP_BYTES: usize = 64 << 10;
const ARENA_STEP_BYTES: usize = 1 << 20;

/// A step is a guess that may evict blocks, so it is at most this fraction of the budget.
const STEP_FRACTION: usize = 16;

pub(super) struct Unroll<'t> {
    grant: Grant,
    mailbox: Arc<Mailbox>,
    put: Put,
    mode: MemoryMode,
    /// The payload bytes that have been granted.
    pub granted: usize,
    /// How much of the entry's own overhead has been reserved.
    overhead: usize,
    pub pieces: Pieces,
    _task: PhantomData<&'t Task>,
}

/// A row of the engine's unroll table.
struct Grant {
    engine: Engine,
    key: u64,
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.engine.unroll_table().close(self.key);
    }
}

/// Refuses to run a caller's iterator or closure where it would stall a shard.
pub(super) fn check_thread() -> Result<()> {
    match on_shard_thread() {
        true => Err(Error::invalid_input("values cannot be unrolled on a shard's thread")),
        false => Ok(()),
    }
}

impl<'t> Unroll<'t> {
    /// `None` if the block exists.
    pub async fn begin(
        engine: &Engine,
        task: Option<&'t Task>,
        id: &str,
        options: PutOptions,
        mode: MemoryMode,
    ) -> Result<Option<Self>> {
        if task.is_some_and(|task| !task.is_of(engine)) {
            return Err(Error::invalid_input("the task belongs to another engine"));
        }
        let (mailbox, target) = engine.route_put(id, 0, &options)?;
        if engine.contains(id).await? {
            return Ok(None);
        }
        let charge = Charge::empty(&engine.shared().ledger);
        let key = engine.unroll_table().open(task.map(Task::key), mode, charge);
        Ok(Some(Self {
            grant: Grant { engine: engine.clone(), key },
            mailbox: mailbox.clone(),
            put: engine.queue_put(target, options, WhenPresent::Keep),
            mode,
            granted: 0,
            overhead: 0,
            pieces: Pieces::new(),
            _task: PhantomData,
        }))
    }

    pub fn id(&self) -> &BlockId {
        &self.put.target.id
    }

    pub fn mode(&self) -> MemoryMode {
        self.mode
    }

    pub fn budget(&self) -> usize {
        self.grant.engine.memory_budget() as usize
    }

    /// The shape is part of the entry's overhead, so [`Self::reserve_exactly`] must follow.
    pub fn set_shape(&mut self, shape: Bytes) {
        self.put.options = self.put.options.clone().shape(shape);
    }

    /// Grows to at least `total` bytes, and by half again if there is room. `false` if there is not
    /// enough.
    pub async fn reserve_ahead(&mut self, total: usize) -> Result<bool> {
        let least = match self.mode {
            MemoryMode::OnHeap => HEAP_STEP_BYTES,
            MemoryMode::OffHeap => ARENA_STEP_BYTES,
        };
        if total > self.budget() {
            return Ok(false);
        }
        let mut step = least.max(self.granted / 2).min(self.budget() / STEP_FRACTION);
        while total > self.granted {
            let needed = total - self.granted;
            // Whole pages, so that the arena's pieces leave no gaps between them.
            if !self.grow(step.max(needed).next_multiple_of(PAGE)).await? && step <= needed {
                return Ok(false);
            }
            step /= 2;
        }
        Ok(true)
    }

    /// Grows to the block's final size.
    pub async fn reserve_exactly(&mut self, total: usize) -> Result<bool> {
        match total <= self.granted && self.overhead == self.put.overhead() {
            true => Ok(true),
            false => self.grow(total.saturating_sub(self.granted)).await,
        }
    }

    /// Stores `payload`, which the reservation covers, unless the block has come to exist. The
    /// budget passes from one to the other without ever being free.
    pub async fn commit(self, payload: Payload) -> Result<bool> {
        let Self { grant, mailbox, put, .. } = self;
        let empty = || Charge::empty(&grant.engine.shared().ledger);
        let on_heap = if payload.mode() == MemoryMode::OnHeap { payload.len() } else { 0 };
        let mut charge = grant.engine.unroll_table().close(grant.key).unwrap_or_else(empty);
        charge.shrink_to((put.overhead() + on_heap) as u64);
        let contents = Box::new(Contents { payload, charge });
        mailbox.call(Weight::Write(0), |reply| Request::CommitContents(put, contents, reply)).await
    }

    async fn grow(&mut self, bytes: usize) -> Result<bool> {
        if bytes > self.budget() {
            return Ok(false);
        }
        let overhead = self.put.overhead() - self.overhead;
        let (payload, overhead) = match self.mode {
            MemoryMode::OnHeap => (0, overhead + bytes),
            MemoryMode::OffHeap => (bytes, overhead),
        };
        let demand = Demand { payload, overhead, rdd: self.id().rdd() };
        let Some(room) = self.reserve(demand).await? else { return Ok(false) };
        self.grant.engine.unroll_table().grow(self.grant.key, bytes, room.overhead);
        self.pieces.extend(room.pieces);
        (self.granted, self.overhead) = (self.granted + bytes, self.put.overhead());
        Ok(true)
    }

    async fn reserve(&self, demand: Demand) -> Result<Option<Reservation>> {
        if demand.payload == 0 {
            // The caller can take free budget by itself, without asking the shard.
            let mut room = Reservation::empty(&self.grant.engine.shared().ledger);
            if room.overhead.top_up(demand.overhead as u64) == 0 {
                return Ok(Some(room));
            }
        }
        let need = if self.put.options.level.uses_disk() { Need::Optional } else { Need::Required };
        let room =
            self.mailbox.call(Weight::Write(0), |reply| Request::Reserve(demand, need, reply));
        room.await.map_err(|error| error.during("put", self.id()))
    }
}
