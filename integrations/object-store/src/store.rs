//! The public handle, and its implementations of object_store's traits.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartId, MultipartUpload, ObjectMeta,
    ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions, Result,
};

use crate::cache::{Cache, CacheStats};
use crate::writes::Upload;

/// An [`ObjectStore`] that caches what is read from another. Clones are cheap and share the cache.
///
/// The [crate's page](crate) has an example, and says what a read may see.
#[derive(Debug)]
pub struct CachedStore<S = Arc<dyn ObjectStore>> {
    pub(crate) origin: Arc<S>,
    pub(crate) cache: Arc<Cache>,
}

impl<S> CachedStore<S> {
    /// The store behind the cache. Writes made through this bypass the cache.
    pub fn origin(&self) -> &S {
        &self.origin
    }

    /// Drops what is cached of an object, for a caller who has learnt of a write that bypassed it.
    pub async fn invalidate(&self, location: &Path) {
        self.cache.stamps.doubt(location);
        self.cache.forget(location).await;
    }

    /// Its counters. Evictions and bytes are in the engine's own statistics.
    pub fn stats(&self) -> CacheStats {
        self.cache.stats()
    }

    fn observed(
        &self,
        listing: BoxStream<'static, Result<ObjectMeta>>,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        let cache = self.cache.clone();
        let observe = move |meta: ObjectMeta| {
            let cache = cache.clone();
            async move {
                cache.observe(&meta.location, &meta).await;
                Ok(meta)
            }
        };
        listing.and_then(observe).boxed()
    }
}

impl<S> Clone for CachedStore<S> {
    fn clone(&self) -> Self {
        Self { origin: self.origin.clone(), cache: self.cache.clone() }
    }
}

impl<S: fmt::Display> fmt::Display for CachedStore<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CachedStore({})", self.origin)
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl<S: ObjectStore> ObjectStore for CachedStore<S> {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.cache.get(location, options).await
    }

    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.cache.get_ranges(location, ranges).await
    }

    async fn put_opts(
        &self,
        location: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.cache.write(&[location], self.origin.put_opts(location, payload, options)).await
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let upload = self.origin.put_multipart_opts(location, options).await?;
        Ok(Box::new(Upload { cache: self.cache.clone(), path: location.clone(), upload }))
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let outcome = self.cache.write(&[to], self.origin.copy_opts(from, to, options)).await;
        // The copy, or its failure, shows the source as it is now.
        self.cache.stamps.doubt(from);
        outcome
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        self.cache.write(&[from, to], self.origin.rename_opts(from, to, options)).await
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.cache.clone().delete(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.observed(self.origin.list(prefix))
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.observed(self.origin.list_with_offset(prefix, offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let listing = self.origin.list_with_delimiter(prefix).await?;
        for meta in &listing.objects {
            self.cache.observe(&meta.location, meta).await;
        }
        Ok(listing)
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl<S: MultipartStore> MultipartStore for CachedStore<S> {
    async fn create_multipart(&self, path: &Path) -> Result<MultipartId> {
        self.origin.create_multipart(path).await
    }

    async fn create_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<MultipartId> {
        self.origin.create_multipart_opts(path, options).await
    }

    async fn put_part(
        &self,
        path: &Path,
        id: &MultipartId,
        index: usize,
        data: PutPayload,
    ) -> Result<PartId> {
        self.origin.put_part(path, id, index, data).await
    }

    async fn complete_multipart(
        &self,
        path: &Path,
        id: &MultipartId,
        parts: Vec<PartId>,
    ) -> Result<PutResult> {
        self.cache.write(&[path], self.origin.complete_multipart(path, id, parts)).await
    }

    async fn abort_multipart(&self, path: &Path, id: &MultipartId) -> Result<()> {
        self.origin.abort_multipart(path, id).await
    }
}
