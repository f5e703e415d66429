//! Callers' code and the shards' threads, where slow work would stall every block that they own.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use tokio::sync::oneshot;

use crate::pool::{MAX_THREADS, Pool};
use crate::{Error, ErrorKind, Result};

/// Makes a caller's task, on the thread that will run it.
pub(crate) type MakeTask = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

thread_local! {
    static IS_SHARD: Cell<bool> = const { Cell::new(false) };
    static HOSTS_CALLERS: Cell<bool> = const { Cell::new(false) };
    static POOL: RefCell<Option<Rc<Pool>>> = const { RefCell::new(None) };
}

pub(crate) fn become_shard_thread() {
    IS_SHARD.set(true);
}

/// Runs `work` with a pool for this thread, and waits for all that was given to the pool.
pub(crate) fn with_pool<T>(work: impl FnOnce() -> T) -> T {
    POOL.set(Some(Rc::default()));
    let outcome = work();
    drop(POOL.take());
    outcome
}

/// Starts `work` on this thread's pool, or without one does it now. The receiver fails if it panics.
fn on_pool<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> oneshot::Receiver<T> {
    // The work may run here, and call this again.
    match POOL.try_with(|pool| pool.borrow().clone()).ok().flatten() {
        Some(pool) => pool.spawn(MAX_THREADS, work),
        None => {
            let (sender, receiver) = oneshot::channel();
            drop(sender.send(work()));
            receiver
        }
    }
}

pub(crate) fn on_shard_thread() -> bool {
    IS_SHARD.get()
}

pub(crate) fn begin_hosting_callers() {
    HOSTS_CALLERS.set(true);
}

/// Whether a caller has started a task on this shard's thread. It may have started others, so this
/// stays true.
pub(crate) fn hosts_callers() -> bool {
    HOSTS_CALLERS.get()
}

/// Runs `work` here, or on the pool if this is a shard's thread.
pub(crate) async fn off_shard<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let panicked = |_| {
        Error::new(ErrorKind::Panicked, "a value's serializer or destructor, or a codec, panicked")
    };
    on_pool(work).await.map_err(panicked)
}

/// Drops `value` here, or soon on the pool if this is a shard's thread.
pub(crate) fn drop_off_shard(value: impl Send + 'static) {
    if on_shard_thread() {
        drop(on_pool(move || drop(value)));
    }
}
