//! The streams' only source of time and of threads, so that a test can step them on its own.

use std::time::{Duration, Instant, SystemTime};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, LocalBoxFuture};

use crate::offload::MakeTask;
use crate::{Engine, Result};

pub(crate) trait Runtime: Send + Sync {
    /// The monotonic clock.
    fn now(&self) -> Duration;

    /// The time since the Unix epoch. It may step either way.
    fn wall(&self) -> Duration;

    /// A timer on the monotonic clock. Only spawned tasks may ask for one.
    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()>;

    fn cores(&self) -> usize;

    fn spawn(&self, core: usize, task: MakeTask) -> BoxFuture<'_, Result<()>>;
}

/// An engine's shard threads, with the host's clocks.
pub(super) struct ShardRuntime {
    engine: Engine,
    origin: Instant,
}

impl ShardRuntime {
    pub fn new(engine: Engine) -> Self {
        Self { engine, origin: Instant::now() }
    }
}

impl Runtime for ShardRuntime {
    fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    fn wall(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        tokio::time::sleep(duration).boxed_local()
    }

    fn cores(&self) -> usize {
        self.engine.shards()
    }

    fn spawn(&self, core: usize, task: MakeTask) -> BoxFuture<'_, Result<()>> {
        async move { self.engine.spawn_on(core, task).await.map(drop) }.boxed()
    }
}

/// How long after `now` the next multiple of `interval` comes.
pub(super) fn until_next_tick(now: Duration, interval: Duration) -> Duration {
    interval - Duration::from_nanos((now.as_nanos() % interval.as_nanos()) as u64)
}
