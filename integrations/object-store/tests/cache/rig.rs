//! An engine in a temporary directory, an origin, and caches that join them.

use std::sync::Arc;
use std::time::Duration;

use blockyard::{Config, Engine};
use blockyard_object_store::{Builder, CachedStore};
use bytes::Bytes;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, Result};
use tempfile::TempDir;

use crate::origin::Origin;

pub const PART: u64 = 16 << 10;

pub type Store = CachedStore<Arc<Origin>>;

pub struct Rig {
    pub engine: Engine,
    pub origin: Arc<Origin>,
    pub dir: TempDir,
    config: Config,
}

impl Rig {
    pub async fn new() -> Self {
        Self::with(|config| config.cache(256 << 20)).await
    }

    pub async fn with(configure: impl FnOnce(Config) -> Config) -> Self {
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let config = configure(Config::new().scratch().dir(dir.path()).shards(2).memory(1 << 20));
        let engine = Engine::open(config.clone()).await.unwrap();
        Self { engine, origin: Arc::default(), dir, config }
    }

    pub async fn restart(&mut self) {
        self.engine.stop().await.unwrap();
        self.engine = Engine::open(self.config.clone()).await.unwrap();
    }

    pub fn builder(&self) -> Builder<Arc<Origin>> {
        CachedStore::builder(self.origin.clone(), self.engine.clone(), "bucket")
            .part_size(PART)
            .max_age(Duration::MAX)
    }

    pub fn store(&self) -> Store {
        self.builder().build().unwrap()
    }

    /// Writes to the origin, behind every cache's back.
    pub async fn plant(&self, path: &Path, seed: u64, size: u64) -> Bytes {
        let data = payload(seed, size);
        self.origin.objects.put(path, data.clone().into()).await.unwrap();
        data
    }

    pub async fn blocks(&self) -> usize {
        self.engine.list("").await.unwrap().len()
    }
}

pub fn payload(seed: u64, size: u64) -> Bytes {
    let mut bytes = vec![0; size as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

pub async fn read(store: &impl ObjectStore, path: &Path) -> Result<Bytes> {
    store.get(path).await?.bytes().await
}

/// Lets other tasks run until something has happened. The limit only ends a test that hangs.
pub async fn wait_until(is_done: impl Fn() -> bool) {
    let wait = async {
        while !is_done() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), wait).await.unwrap();
}
