//! Writes, which go to the origin and drop what they overtake.
//!
//! One that fails or is dropped may still have reached the origin, so it too casts doubt.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{MultipartUpload, PutPayload, PutResult, Result, UploadPart};

use crate::cache::Cache;

/// Deleted objects whose blocks are being removed.
const OBJECTS_AT_ONCE: usize = 32;

struct Writing<'a>(&'a Cache, &'a [&'a Path]);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|path| self.0.stamps.doubt(path));
    }
}

/// Counts the deletions that the origin has been given and has not confirmed.
struct Deleting(Arc<Cache>, Arc<AtomicUsize>);

impl Deleting {
    fn note(&self, outcome: &Result<Path>) {
        match outcome {
            Ok(path) => {
                self.0.stamps.doubt(path);
                self.1.fetch_sub(1, SeqCst);
            }
            // An error need not say which objects it is about.
            Err(_) => self.0.stamps.doubt_all(),
        }
    }
}

impl Drop for Deleting {
    fn drop(&mut self) {
        if self.1.load(SeqCst) > 0 {
            self.0.stamps.doubt_all();
        }
    }
}

impl Cache {
    /// Runs a write that changes the objects at `paths`.
    pub async fn write<T>(
        &self,
        paths: &[&Path],
        write: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let writing = Writing(self, paths);
        let done = write.await?;
        drop(writing);
        for path in paths {
            self.forget(path).await;
        }
        Ok(done)
    }

    pub fn delete(
        self: Arc<Self>,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let unconfirmed = Arc::new(AtomicUsize::new(0));
        let deleting = Deleting(self.clone(), unconfirmed.clone());
        let paths = paths.inspect_ok(move |_| _ = unconfirmed.fetch_add(1, SeqCst));
        let outcomes = self.origin.delete_stream(paths.boxed());
        let forget = move |outcome: Result<Path>| {
            deleting.note(&outcome);
            let cache = self.clone();
            async move {
                let path = outcome?;
                cache.forget(&path).await;
                Ok(path)
            }
        };
        outcomes.map(forget).buffered(OBJECTS_AT_ONCE).boxed()
    }
}

#[derive(Debug)]
pub struct Upload {
    pub cache: Arc<Cache>,
    pub path: Path,
    pub upload: Box<dyn MultipartUpload>,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        self.upload.put_part(data)
    }

    async fn complete(&mut self) -> Result<PutResult> {
        self.cache.write(&[&self.path], self.upload.complete()).await
    }

    async fn abort(&mut self) -> Result<()> {
        self.upload.abort().await
    }
}
