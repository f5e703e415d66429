//! One core: its inbox, per-block ordering, and movement between memory and disk.
//!
//! A shard is a plain future. It is given its I/O and its clock, and knows nothing of threads.

mod block;
mod blocks;
mod cluster;
mod expiry;
mod gate;
mod inbox;
mod polling;
mod port;
mod report;
mod request;
mod room;
mod rounds;
mod serve;
mod spill;
mod state;
mod streams;
mod tiers;
mod turns;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use slab::Slab;

pub use self::block::{Block, BlockStatus};
pub(crate) use self::cluster::Cluster;
pub(crate) use self::port::{Answer, Port, Reply, Weight, shard_panicked};
pub(crate) use self::report::Report;
pub(crate) use self::request::{Extent, Handle, Opened, Put, Request, Target, WhenPresent};
pub(crate) use self::room::Need;
use self::room::Unfinished;
use self::streams::Held;
pub(crate) use self::tiers::Tier;
use self::turns::Turns;
use crate::disk::{DiskSettings, DiskStore, Durability, Store};
use crate::io::{Access, Clock, Io, Root};
use crate::memory::MemoryStore;
use crate::stats::{IoPath, ShardStats};
use crate::{Result, StorageLevel};

#[derive(Clone, Copy)]
pub(crate) struct ShardSettings {
    pub memory_budget: u64,
    pub max_get_size: u64,
    pub busy_poll: Duration,
    pub read_poll: Duration,
    pub access: Access,
    pub disk: DiskSettings,
}

impl ShardSettings {
    /// A persistent store writes through, so only a scratch store spills.
    pub fn starts_in_memory(&self, level: StorageLevel) -> bool {
        !level.uses_disk() || (level.uses_memory() && self.disk.durability == Durability::Scratch)
    }
}

/// Where a shard runs. It only reports this.
#[derive(Clone)]
pub(crate) struct Seat {
    pub index: usize,
    pub cpu: Option<usize>,
    pub io: IoPath,
    pub io_fallback: Option<String>,
}

struct Shard {
    index: usize,
    seat: Seat,
    cluster: Arc<Cluster>,
    memory: RefCell<MemoryStore>,
    disk: DiskStore,
    turns: Turns,
    unfinished: Unfinished,
    held: RefCell<Slab<Held>>,
    counters: RefCell<ShardStats>,
    /// For statistics only. One reading of the clock serves all the requests of a round.
    round_began: Cell<Instant>,
    /// The requests under way when this round began.
    under_way: Cell<usize>,
    is_expiring: Cell<bool>,
}

/// A shard's whole life: it recovers, calls `started`, and serves until the cluster is closed.
/// However that ends, its callers are answered and its I/O has finished when this returns.
pub(crate) async fn run(
    cluster: Arc<Cluster>,
    seat: Seat,
    roots: Vec<Root>,
    io: Io,
    clock: &dyn Clock,
    started: impl FnOnce(),
) -> Result<()> {
    let port = cluster.ports()[seat.index].clone();
    let settings = *cluster.settings();
    io.set_access(settings.access);
    let life = async {
        let shard = Shard::open(cluster.clone(), seat, roots, &io).await?;
        let requests = async {
            started();
            shard.serve(clock).await
        };
        let outcome = shard.disk.run(clock, &shard, &cluster.barrier, requests).await;
        shard.cluster.leave_report(shard.report(0));
        outcome
    };
    let outcome = AssertUnwindSafe(rounds::drive(&port, &io, settings, life)).catch_unwind().await;
    let outcome = outcome.unwrap_or_else(|_| Err(shard_panicked()));
    port.bury(outcome.as_ref().err().cloned());
    if let Err(error) = &outcome {
        cluster.barrier.abort(error.clone());
    }
    let drained = poll_fn(|cx| match io.drive(cx) {
        Ok(()) if !io.is_idle() => Poll::Pending,
        done => Poll::Ready(done),
    });
    let drained = drained.await;
    outcome.and(drained)
}

impl Shard {
    async fn open(cluster: Arc<Cluster>, seat: Seat, roots: Vec<Root>, io: &Io) -> Result<Self> {
        let (index, settings) = (seat.index, cluster.settings().disk);
        let bell = Waker::from(cluster.ports()[index].clone());
        let map = || MemoryStore::address_space(cluster.ledger.budget(), settings.placement.shards);
        let space = cluster.address_space.get_or_init(map).clone()?;
        let memory =
            MemoryStore::new(index, cluster.hits.clone(), cluster.ledger.clone(), space, bell);
        let open_store = async || {
            Store::open(io, roots, settings, &cluster.retired, cluster.entropy).await.map(Arc::new)
        };
        let store = cluster.store.get_or_init(open_store).await.clone()?;
        let (hasher, calendar) = (cluster.hasher.clone(), cluster.calendar.clone());
        let disk = DiskStore::open(index, settings, store, io.clone(), hasher, calendar).await?;
        Ok(Self {
            index,
            seat,
            cluster,
            memory: RefCell::new(memory),
            disk,
            turns: Turns::default(),
            unfinished: Unfinished::default(),
            held: RefCell::default(),
            counters: RefCell::default(),
            round_began: Instant::now().into(),
            under_way: 0.into(),
            is_expiring: false.into(),
        })
    }
}
