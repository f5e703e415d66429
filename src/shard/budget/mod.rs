//! Finding memory for a block: from the free budget, by evicting here, or by asking other shards to evict.
//!
//! [`Budget`] reserves, and its [`Spiller`] takes blocks out of memory. Nothing is evicted unless enough can
//! be freed, and nothing waits for memory that a caller holds.
//!
//! The shard's operations call it, and so do other shards, through requests.

mod spill;

use std::mem;

use futures_util::future::join_all;

pub(super) use self::spill::Spiller;
use super::mailbox::{Answer, Weight};
use super::request::{EvictRequest, Need, Offer, Reply, Request};
use super::state::Shard;
use crate::disk::Copies;
use crate::memory::{Charge, Demand, Reservation, Values, Victims};
use crate::{Error, ErrorKind, Result, StorageLevel};

/// How many times a put gathers memory that others keep taking first, before it gives up.
const GATHER_ROUNDS: usize = 256;
/// A shard over its share is asked for at least this fraction of it, to save round trips.
const REBALANCE_FRACTION: u64 = 64;
/// Small blocks evict this fraction of the budget at a time, within these bounds.
const SLACK_FRACTION: u64 = 256;
const MAX_SLACK_BYTES: u64 = 512 << 10;
const LEAST_BUDGET_WITH_SLACK: u64 = 16 << 20;

/// A lowered budget is reached in steps of at most this, with the shard's other work between them.
const MAX_SHRINK_BYTES: u64 = 4 << 20;

/// Reserves memory for one shard's blocks.
#[derive(Clone, Copy)]
pub(super) struct Budget<'s> {
    pub shard: &'s Shard,
    pub spiller: &'s Spiller<'s>,
}

impl Budget<'_> {
    /// Room for a block at `level`. `None` means that it goes to disk instead.
    pub async fn reserve_for(
        &self,
        level: StorageLevel,
        demand: Demand,
        own_lock: Option<u64>,
    ) -> Result<Option<Reservation>> {
        if level.uses_disk() {
            return self.reserve(demand, Need::Optional, own_lock).await;
        }
        let no_room = || {
            let (wanted, budget) = (demand.payload, self.shard.shared.ledger.budget());
            let message = format!(
                "no room for {wanted} more bytes in the memory budget of {budget}: \
                 the block is too large, or the others are being read or belong to its RDD"
            );
            Error::new(ErrorKind::OutOfMemory, message)
        };
        self.reserve(demand, Need::Required, own_lock).await?.ok_or_else(no_room).map(Some)
    }

    /// Room for `demand`, or `None` with nothing evicted if there cannot be enough.
    pub async fn reserve(
        &self,
        demand: Demand,
        need: Need,
        own_lock: Option<u64>,
    ) -> Result<Option<Reservation>> {
        let (ledger, payloads) =
            (&self.shard.shared.ledger, self.shard.memory.borrow().payloads.clone());
        let mut funds = Charge::empty(ledger);
        if payloads.lock().cost(demand) > ledger.budget() {
            return Ok(None);
        }
        // Blocks that were in use may have kept a lowered budget from holding.
        if ledger.excess() > 0 && self.shard.shared.shrinking.try_lock().is_ok() {
            Box::pin(self.evict_excess()).await?;
        }
        // A caller may take the cell that this counted on, so it can need more than one round.
        loop {
            let bytes = match payloads.lock().reserve(demand, &mut funds) {
                Ok(reservation) => return Ok(Some(reservation)),
                Err(bytes) => bytes,
            };
            let wanted = EvictRequest { bytes, at_least: 0, demand, need, own_lock };
            if bytes == 0 || !Box::pin(self.raise(wanted, &mut funds)).await? {
                return Ok(None);
            }
        }
    }

    /// Evicts until a budget that has been lowered holds, or all that is left is in use. The largest
    /// shard gives first.
    pub async fn evict_excess(&self) -> Result<()> {
        let ledger = &self.shard.shared.ledger;
        let _guard = self.shard.shared.shrinking.lock().await;
        let mut shards = Vec::from_iter(0..ledger.shards());
        while let excess @ 1.. = ledger.excess()
            && let Some(&shard) = shards.iter().max_by_key(|&&shard| ledger.holding(shard))
        {
            let wanted = EvictRequest {
                bytes: excess
                    .min(ledger.holding(shard) / REBALANCE_FRACTION + 1)
                    .min(MAX_SHRINK_BYTES),
                at_least: 1,
                demand: Demand { payload: 0, overhead: 0, rdd: None },
                need: Need::Optional,
                own_lock: None,
            };
            if self.ask(shard, wanted, Request::Reclaim).await?.bytes() == 0 {
                shards.retain(|&it| it != shard);
            }
        }
        Ok(())
    }

    /// Takes what the budget has free towards `demand`, and returns what is still missing.
    fn shortfall(&self, demand: Demand, funds: &mut Charge) -> u64 {
        self.shard.memory.borrow().payloads.lock().top_up(demand, funds)
    }

    /// What to evict beyond the need of a small block, so that the next puts find free budget and need not
    /// wait for the shard.
    fn slack_for(&self, demand: Demand) -> u64 {
        let budget = self.shard.shared.ledger.budget();
        let slack = (budget / SLACK_FRACTION).min(MAX_SLACK_BYTES);
        if budget >= LEAST_BUDGET_WITH_SLACK && demand.payload as u64 <= slack / 4 {
            slack
        } else {
            0
        }
    }

    /// Evicts until `funds` cover the demand. Freed memory goes straight into `funds`, so no other
    /// put can take it first.
    async fn raise(&self, mut wanted: EvictRequest, funds: &mut Charge) -> Result<bool> {
        let ledger = &self.shard.shared.ledger;
        if let Some(peer) = ledger.overdrawn_peer(self.shard.index) {
            let bytes = wanted.bytes.max(ledger.fair_share() / REBALANCE_FRACTION);
            // This counts as busy, so that a put on another shard waits for the block that will
            // result, and can evict it.
            let _busy = self.spiller.unfinished.begin();
            let share = EvictRequest { bytes, at_least: wanted.bytes, ..wanted };
            self.reclaim_from(peer, share, funds).await;
        }
        loop {
            wanted.bytes = self.shortfall(wanted.demand, funds);
            if wanted.bytes == 0 {
                return Ok(true);
            }
            let bytes = wanted.bytes + self.slack_for(wanted.demand);
            let victims = self.choose_victims(EvictRequest { bytes, ..wanted });
            if victims.gain < wanted.bytes {
                funds.shrink_to(0);
                return self.gather(wanted, funds).await;
            }
            self.spiller.evict(victims, funds).await?;
        }
    }

    /// Collects memory from all shards, after a survey has shown that together they can free
    /// enough.
    async fn gather(&self, mut wanted: EvictRequest, funds: &mut Charge) -> Result<bool> {
        let _guard = match (wanted.need, self.shard.shared.gathering.try_lock()) {
            (_, Ok(guard)) => guard,
            (Need::Required, Err(_)) => self.shard.shared.gathering.lock().await,
            (Need::Optional, Err(_)) => return Ok(false),
        };
        let peers =
            || (0..self.shard.shared.mailboxes().len()).filter(|&peer| peer != self.shard.index);
        // The shards answer at different moments, so one survey can miss memory that is changing hands.
        let mut may_look_again = wanted.need == Need::Required;
        for _ in 0..GATHER_ROUNDS {
            wanted.bytes = self.shortfall(wanted.demand, funds);
            if wanted.bytes == 0 {
                return Ok(true);
            }
            let surveys = join_all(peers().map(|peer| self.ask(peer, wanted, Request::Survey)));
            let mut offers = vec![self.survey(wanted).await];
            offers.extend(surveys.await.into_iter().map(Result::unwrap_or_default));

            if offers.iter().map(|offer| offer.bytes).sum::<u64>()
                < self.shortfall(wanted.demand, funds)
            {
                if offers.iter().any(|offer| offer.was_busy) {
                    continue;
                }
                if !mem::take(&mut may_look_again) {
                    return Ok(false);
                }
                // Accepted puts can be evicted only once their shard has seen them. This queues behind them.
                let _ = self.ask(self.shard.index, wanted, Request::Survey).await;
                continue;
            }
            may_look_again = wanted.need == Need::Required;
            for shard in [self.shard.index].into_iter().chain(peers()) {
                wanted.bytes = self.shortfall(wanted.demand, funds);
                match shard {
                    _ if wanted.bytes == 0 => return Ok(true),
                    _ if shard == self.shard.index => funds.absorb(self.reclaim(wanted).await?),
                    peer => self.reclaim_from(peer, wanted, funds).await,
                }
            }
        }
        Ok(self.shortfall(wanted.demand, funds) == 0)
    }

    /// How much evicting could free, up to what is asked for.
    pub async fn survey(&self, wanted: EvictRequest) -> Offer {
        let is_short = self.choose_victims(wanted).gain < wanted.bytes;
        let was_busy =
            is_short && wanted.need == Need::Required && self.spiller.unfinished.count.get() > 0;
        if was_busy {
            self.spiller.unfinished.one_finished.notified().await;
        }
        Offer { bytes: self.choose_victims(wanted).gain, was_busy }
    }

    /// Evicts up to what is asked for, and returns the budget that it freed.
    pub async fn reclaim(&self, wanted: EvictRequest) -> Result<Charge> {
        let mut proceeds = Charge::empty(&self.shard.shared.ledger);
        let victims = self.choose_victims(wanted);
        if victims.gain >= wanted.at_least {
            self.spiller.evict(victims, &mut proceeds).await?;
        }
        Ok(proceeds)
    }

    /// Best effort: a peer that has ended, or cannot spill, gives nothing.
    async fn reclaim_from(&self, peer: usize, wanted: EvictRequest, funds: &mut Charge) {
        if let Ok(proceeds) = self.ask(peer, wanted, Request::Reclaim).await {
            funds.absorb(proceeds);
        }
    }

    fn ask<T>(
        &self,
        peer: usize,
        wanted: EvictRequest,
        request: impl FnOnce(EvictRequest, Reply<T>) -> Request,
    ) -> Answer<T> {
        // A free cell in another shard's arena is of no use here; only whole pages are.
        let demand = Demand { payload: 0, ..wanted.demand };
        let wanted = EvictRequest { demand, own_lock: None, ..wanted };
        self.shard.shared.mailboxes()[peer].deliver(Weight::Exempt, |reply| request(wanted, reply))
    }

    fn choose_victims(&self, wanted: EvictRequest) -> Victims {
        self.shard.memory.borrow_mut().choose_victims(
            wanted.bytes,
            wanted.demand,
            &|| self.shard.misses(),
            |entry| {
                let label = entry.label();
                // A spill takes its block's key lock, and waiting for one here could deadlock.
                let is_unlocked =
                    wanted.own_lock == Some(label.hash) || !self.shard.locks.is_locked(label.hash);
                (is_unlocked && !entry.values().is_some_and(Values::is_unspillable))
                    || !self.spiller.needs_spill(label)
            },
        )
    }
}
