//! Heads and parts: from the engine if it has them, and otherwise from the origin, once.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use blockyard::{Engine, PutOptions, StorageLevel};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use object_store::path::Path;
use object_store::{Error, GetOptions, GetResult, ObjectMeta, ObjectStore, Result};

use crate::errors::{changed, generic, is_change, unshare};
use crate::exchange::Exchange;
use crate::head::Head;
use crate::settings::Settings;
use crate::stamps::{Stamp, Stamps};
use crate::versions;

const LEVEL: StorageLevel = StorageLevel::MemoryAndDisk;
const REMOVALS_AT_ONCE: usize = 64;

/// What a cache has done since it was built, from [`CachedStore::stats`](crate::CachedStore::stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Reads of a part, or of some of it, that the engine answered.
    pub hits: u64,
    /// Parts fetched from the origin.
    pub loads: u64,
    /// Reads that went to the origin as they were, and cached nothing.
    pub bypasses: u64,
    /// Operations that the engine failed. No caller saw these errors.
    pub failures: u64,
}

pub struct Cache {
    pub origin: Arc<dyn ObjectStore>,
    pub stamps: Stamps,
    engine: Engine,
    pub settings: Settings,
    counts: Counts,
}

#[derive(Default)]
struct Counts {
    hits: AtomicU64,
    loads: AtomicU64,
    bypasses: AtomicU64,
    failures: AtomicU64,
    /// The engine's own count, when it was last asked.
    engine_errors: AtomicU64,
}

impl Cache {
    pub fn new(origin: Arc<dyn ObjectStore>, engine: Engine, settings: Settings) -> Self {
        Self { origin, stamps: Stamps::new(), engine, settings, counts: Counts::default() }
    }

    pub fn stats(&self) -> CacheStats {
        CacheStats {
            hits: self.counts.hits.load(Relaxed),
            loads: self.counts.loads.load(Relaxed),
            bypasses: self.counts.bypasses.load(Relaxed),
            failures: self.counts.failures.load(Relaxed),
        }
    }

    /// Counts a read that the cache does not serve.
    pub fn count_bypass(&self) {
        self.counts.bypasses.fetch_add(1, Relaxed);
    }

    /// An object's version, no older than `max_age`, or `None` if the object cannot be cached now.
    pub async fn head(
        self: &Arc<Self>,
        path: &Path,
        max_age: Duration,
        exchange: &Arc<Exchange>,
    ) -> Option<Arc<Head>> {
        let began = self.stamps.now(path);
        let head = match self.stored_head(path).await {
            Some(head) if head.checked.holds_at(began, max_age) => head,
            _ => loop {
                let (cache, own_path, exchange) = (self.clone(), path.clone(), exchange.clone());
                let now = self.stamps.now(path);
                let check = async move || {
                    let record = cache.check(&own_path, now, max_age, &exchange).await;
                    record.ok_or("it cannot be cached now")
                };
                // The check stores the head under another id, so this load is only shared.
                let (id, unstored) = (
                    Head::check_id(&self.settings, path, now),
                    PutOptions::default().ttl(Duration::ZERO),
                );
                let record = self.engine.get_or_compute(id, unstored, check).await.ok()?;
                let head = Head::decode(path, &record.into_bytes())?;
                // A check that was already under way may be too old.
                if head.checked.is_recent_at(began, max_age) {
                    break head;
                }
            },
        };
        head.is_cacheable().then(|| Arc::new(head))
    }

    /// Takes note of a version that the origin has shown, before the caller sees it.
    ///
    /// It may be older than the cached one, so only the origin can say which to keep. Without a
    /// trusted head there is doubt too, since a check under way may yet store an older one.
    pub async fn observe(&self, path: &Path, seen: &ObjectMeta) {
        let is_known = self.stored_head(path).await.is_some_and(|head| {
            head.checked.holds_at(self.stamps.now(path), Duration::MAX)
                && versions::is_same(&head.meta, seen)
        });
        if !is_known {
            self.stamps.doubt(path);
        }
    }

    /// The bytes of `range` that lie in one part of this version.
    pub async fn piece(
        self: Arc<Self>,
        head: Arc<Head>,
        index: u64,
        range: Range<u64>,
        exchange: Arc<Exchange>,
    ) -> Result<Bytes> {
        let (id, part, path) = (head.part_id(index), head.part_range(index), &head.meta.location);
        let within = range.start.saturating_sub(part.start)..range.end.min(part.end) - part.start;
        // Asking first leaves it to the load to count the miss.
        if self.tolerate(self.engine.contains(&id).await) == Some(true)
            && let Some(Some(block)) =
                self.tolerate(self.engine.get_range(&id, within.clone()).await)
        {
            self.counts.hits.fetch_add(1, Relaxed);
            return Ok(block.into_bytes());
        }
        let (cache, version) = (self.clone(), head.clone());
        let load = async move || cache.fetch(&version, part, &exchange).await;
        let whole = self.engine.get_or_compute(&id, LEVEL, load).await.map_err(unshare);
        if whole.as_ref().is_err_and(is_change) {
            self.stamps.doubt(path);
        }
        let whole = whole?.into_bytes();
        // A write may have dropped this version's other parts meanwhile.
        if self.stamps.now(path).writes != head.checked.writes
            && self.stored_head(path).await.is_none_or(|now| now.parts != head.parts)
        {
            self.tolerate(self.engine.remove(&id).await);
        } else if matches!(self.engine.contains(&id).await, Ok(false)) {
            self.note_unstored().await;
        }
        let piece = whole.slice(within.start as usize..within.end as usize);
        // A caller that keeps a footer should not keep the whole part alive.
        Ok(if piece.len() < whole.len() / 2 { Bytes::copy_from_slice(&piece) } else { piece })
    }

    /// Frees an object's blocks. Reads are kept from them by [`Stamps`], whether or not this works.
    pub async fn forget(&self, path: &Path) {
        if let Some(head) = self.stored_head(path).await {
            self.tolerate(self.engine.remove(Head::id(&self.settings, path)).await);
            self.remove_parts(&head).await;
        }
    }

    async fn stored_head(&self, path: &Path) -> Option<Head> {
        let block = self.tolerate(self.engine.get(Head::id(&self.settings, path)).await)??;
        Head::decode(path, &block.into_bytes())
    }

    /// Asks the origin for an object's head, and gives its record if that could be stored.
    async fn check(
        &self,
        path: &Path,
        asked: Stamp,
        max_age: Duration,
        exchange: &Exchange,
    ) -> Option<Bytes> {
        let old = match self.stored_head(path).await {
            // Another check has ended since the caller looked.
            Some(old) if old.checked.holds_at(asked, max_age) => return old.encode(),
            old => old,
        };
        let head = match exchange.get(&self.origin, path, GetOptions::new().with_head(true)).await {
            Ok(found) => {
                let meta = ObjectMeta { location: path.clone(), ..found.meta };
                Head::new(&self.settings, meta, found.attributes, asked)
            }
            Err(error) => {
                if old.is_some() && matches!(error, Error::NotFound { .. }) {
                    self.stamps.doubt(path);
                    self.forget(path).await;
                }
                *exchange.head_failure.lock() = Some(error);
                return None;
            }
        };
        // A check from before the last doubt may have reached the origin after this one.
        let is_disputed = self.stored_head(path).await.is_some_and(|rival| {
            rival.parts != head.parts && old.as_ref().is_none_or(|old| old.checked != rival.checked)
        });
        if is_disputed {
            self.stamps.doubt(path);
        }
        let id = Head::id(&self.settings, path);
        let stored = match head.encode() {
            Some(record) => {
                self.tolerate(self.engine.put(id, record.clone(), LEVEL).await).map(|()| record)
            }
            None => None,
        };
        if let Some(old) = old.filter(|old| old.parts != head.parts) {
            if stored.is_none() {
                self.stamps.doubt(path);
            }
            self.remove_parts(&old).await;
        }
        stored
    }

    async fn fetch(&self, head: &Head, range: Range<u64>, exchange: &Exchange) -> Result<Bytes> {
        let path = &head.meta.location;
        // Some servers answer a range that is the whole object with 200, which clients refuse.
        let options = GetOptions::new()
            .with_range(Some(range.clone()).filter(|range| *range != (0..head.meta.size)))
            .with_if_match(head.meta.e_tag.clone());
        let found = exchange.get(&self.origin, path, options).await?;
        // Some servers ignore If-Match.
        if !versions::is_same(&found.meta, &head.meta) {
            return Err(changed(path));
        }
        body(found, range).await.inspect(|_| _ = self.counts.loads.fetch_add(1, Relaxed))
    }

    async fn remove_parts(&self, head: &Head) {
        let remove = |index| async move {
            self.tolerate(self.engine.remove(head.part_id(index)).await);
        };
        let parts = stream::iter(head.parts_of(&(0..head.meta.size)));
        parts.for_each_concurrent(REMOVALS_AT_ONCE, remove).await;
    }

    /// A load does not say why its block was not stored. An engine that has only evicted it, or turned it
    /// away, has counted no error.
    async fn note_unstored(&self) {
        let Some(stats) = self.tolerate(self.engine.stats().await) else { return };
        let errors = stats.shards.iter().map(|shard| shard.errors).sum();
        if self.counts.engine_errors.fetch_max(errors, Relaxed) < errors {
            self.count_failure(&"a part could not be stored");
        }
    }

    /// The engine's failures are counted and logged, and never reach a caller.
    fn tolerate<T>(&self, outcome: blockyard::Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.count_failure(error)).ok()
    }

    fn count_failure(&self, error: &dyn fmt::Display) {
        let failures = self.counts.failures.fetch_add(1, Relaxed) + 1;
        // A dead disk fails every read, and must not flood the log.
        if failures.is_power_of_two() {
            tracing::warn!(cache = ?self.settings.name, failures, %error, "the cache failed");
        }
    }
}

/// The bytes of an answer, which must be those of `range`.
pub async fn body(found: GetResult, range: Range<u64>) -> Result<Bytes> {
    let (path, given) = (found.meta.location.clone(), found.range.clone());
    let bytes = found.bytes().await?;
    let count = bytes.len() as u64;
    if given != range || range.start + count != range.end {
        let message =
            format!("asked for {range:?} of {path:?}, and got {count} bytes as {given:?}");
        return Err(generic(message));
    }
    Ok(bytes)
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}
