//! Callers' code and the shards' threads, where slow work would stall every block that they own.

use std::cell::Cell;

use futures_util::future::LocalBoxFuture;

use crate::{Error, ErrorKind, Result};

/// Makes a caller's task, on the thread that will run it.
pub(crate) type MakeTask = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

thread_local! {
    static IS_SHARD: Cell<bool> = const { Cell::new(false) };
    static HOSTS_CALLERS: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn become_shard_thread() {
    IS_SHARD.set(true);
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

/// Runs `work` here, or on the runtime's pool if this is a shard's thread.
pub(crate) async fn off_shard<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    if !on_shard_thread() {
        return Ok(work());
    }
    let panicked =
        |_| Error::new(ErrorKind::Panicked, "a value's serializer or destructor panicked");
    tokio::task::spawn_blocking(work).await.map_err(panicked)
}

/// Drops `value` here, or soon on the runtime's pool if this is a shard's thread.
pub(crate) fn drop_off_shard(value: impl Send + 'static) {
    if on_shard_thread()
        && let Ok(runtime) = tokio::runtime::Handle::try_current()
    {
        runtime.spawn_blocking(move || drop(value));
    }
}
