//! A place where all shards meet while the engine opens.

use futures_lite::future::or;
use futures_util::FutureExt;
use tokio::sync::SetOnce;

use crate::{Error, Result};

/// tokio's barrier, which also releases its waiters when a shard fails instead of arriving.
pub(crate) struct Barrier {
    arrivals: tokio::sync::Barrier,
    failure: SetOnce<Error>,
}

impl Barrier {
    pub fn new(shards: usize) -> Self {
        Self { arrivals: tokio::sync::Barrier::new(shards), failure: SetOnce::new() }
    }

    /// Waits until every shard has called this as often. It gives the error of one that never will.
    pub async fn wait(&self) -> Result<()> {
        or(self.arrivals.wait().map(|_| Ok(())), self.failure.wait().map(|it| Err(it.clone())))
            .await
    }

    pub fn abort(&self, failure: Error) {
        let _ = self.failure.set(failure);
    }
}
