//! Running a caller's code on a shard's own thread.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use tokio::sync::oneshot;

use crate::engine::Engine;
use crate::{Error, ErrorKind, Result};

/// The result of a task started by [`Engine::spawn_on`]. Dropping it lets the task run on.
///
/// ```
/// # use blockyard::{Config, Engine, StorageLevel};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let local = engine.clone();
/// let work = || async move { local.put("near", "bytes", StorageLevel::MemoryOnly).await };
/// let task = engine.spawn_on(engine.shard_of("near"), work).await?;
/// task.await??;
/// assert!(engine.contains("near").await?);
/// # Ok(()) }
/// ```
pub struct ShardTask<T>(oneshot::Receiver<Result<T>>);

impl Engine {
    /// Runs a future on a shard's thread, where operations on that shard's blocks cross no core.
    ///
    /// The future need not be `Send`, and may use tokio's timers and sockets. It shares the thread
    /// with the shard, so it must not block: calls to a [`blocking::Engine`](crate::engine::blocking::Engine)
    /// fail there. [`stop`](Self::stop) cancels it, and its panic harms only itself.
    pub async fn spawn_on<F, T>(
        &self,
        shard: usize,
        make: impl FnOnce() -> F + Send + 'static,
    ) -> Result<ShardTask<T>>
    where
        F: Future<Output = T> + 'static,
        T: Send + 'static,
    {
        let (done, result) = oneshot::channel();
        let task = move || {
            async move {
                let outcome = AssertUnwindSafe(async { make().await }).catch_unwind().await;
                let panicked = |_| Error::new(ErrorKind::Panicked, "a task on a shard panicked");
                let _ = done.send(outcome.map_err(panicked));
            }
            .boxed_local()
        };
        let Some(spawner) = self.0.threads.spawner(shard) else {
            let message = format!("there is no shard {shard}; the engine has {}", self.shards());
            return Err(Error::invalid_input(message));
        };
        let sent = spawner.send(Box::new(task)).await;
        sent.map_err(|_| self.shared().mailboxes()[shard].why_closed())?;
        Ok(ShardTask(result))
    }
}

impl<T> ShardTask<T> {
    /// Blocks the calling thread until the task is done.
    pub fn wait(self) -> Result<T> {
        crate::engine::blocking::wait(self)
    }
}

impl<T> Future for ShardTask<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let cancelled =
            |_| Err(Error::new(ErrorKind::Stopped, "the shard stopped before the task ended"));
        self.0.poll_unpin(cx).map(|result| result.unwrap_or_else(cancelled))
    }
}

impl<T> fmt::Debug for ShardTask<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardTask").finish_non_exhaustive()
    }
}
