//! One core's share of the store: its requests, their order, and moving blocks between memory and disk.
//!
//! A shard is a plain future, which [`run`] makes. It is given its I/O and its clock, and knows nothing of
//! threads. A request comes through the `mailbox`, the `reactor` dispatches it, and one of the `ops` carries
//! it out, with memory from the `budget`. Most reads and small puts need no wait for it: they are `direct`.
//!
//! The engine starts the shards, and reaches them only through [`Shared`].

mod budget;
mod direct;
mod key_locks;
mod mailbox;
mod ops;
mod per_thread;
mod reactor;
mod report;
mod request;
mod settings;
mod shared;
mod state;

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use futures_util::FutureExt;

pub(crate) use self::direct::{ColdRead, DirectPut, DirectReads, Lookup};
pub(crate) use self::mailbox::{Answer, Mailbox, Weight, shard_panicked};
use self::reactor::{dispatch, ticks};
pub(crate) use self::report::Report;
pub(crate) use self::request::{
    BackupRequest, Extent, Handle, LockedFolder, Need, Opened, PageRequest, Put, Reply, Request,
    Target, Tier, WhenPresent,
};
pub(crate) use self::settings::{ShardInfo, ShardSettings};
pub(crate) use self::shared::Shared;
use self::state::Shard;
use crate::Result;
use crate::io::{Clock, Io, Root};

/// A shard's whole life: it recovers, calls `started`, and serves until the engine stops. However
/// that ends, its callers are answered and its I/O has finished when this returns.
pub(crate) async fn run(
    shared: Arc<Shared>,
    info: ShardInfo,
    roots: Vec<Root>,
    io: Io,
    clock: Rc<dyn Clock>,
    started: impl FnOnce(),
) -> Result<()> {
    let mailbox = shared.mailboxes()[info.index].clone();
    let settings = *shared.settings();
    let io = io.with_access(settings.access);
    let life = async {
        let shard = Shard::open(shared.clone(), info, roots, &io, clock.clone()).await?;
        let requests = async {
            shard.open_to_callers();
            started();
            dispatch::serve(&shard, &*clock).await
        };
        let outcome = shard.disk.run(&shard, &shared.barrier, requests).await;
        shard.shared.leave_report(shard.report(0));
        outcome
    };
    let outcome = AssertUnwindSafe(ticks::drive(&mailbox, &io, settings.busy_poll, life))
        .catch_unwind()
        .await;
    let outcome = outcome.unwrap_or_else(|_| Err(shard_panicked()));
    mailbox.shut_down(outcome.as_ref().err().cloned());
    if let Err(error) = &outcome {
        shared.barrier.abort(error.clone());
    }
    let drained = poll_fn(|cx| match io.drive(cx) {
        Ok(()) if !io.is_idle() => Poll::Pending,
        done => Poll::Ready(done),
    });
    let drained = drained.await;
    outcome.and(drained)
}
