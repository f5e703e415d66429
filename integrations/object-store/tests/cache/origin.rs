//! An origin that counts its requests, and can be slow or misbehave.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{fmt, future};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::*;
use tokio::sync::RwLock;

#[derive(Debug, Default)]
pub struct Origin {
    pub objects: InMemory,
    /// While a test holds one of these, such requests have read the object but do not answer.
    pub head_gate: RwLock<()>,
    pub get_gate: RwLock<()>,
    /// While a test holds this, requests have not read the object yet.
    pub entrance: RwLock<()>,
    pub arrivals: AtomicU64,
    /// Replaces the object as soon as the next request for data has read it.
    pub after_next_get: Mutex<Option<PutPayload>>,
    heads: AtomicU64,
    gets: AtomicU64,
    quirk: Mutex<Option<Quirk>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quirk {
    IgnoresIfMatch,
    HasNoETags,
    HasWeakETags,
    /// Every version has the same strong ETag.
    ReusesETags,
    /// As Azure does.
    ListsUnquotedETags,
    /// Listings have no ETags, and no answer has a time.
    ListsOnlySizes,
    CutsBodiesShort,
    DeniesGets,
    /// As object_store's HTTP client does with a server that answers 200.
    RefusesRanges,
    RefusesIfMatch,
    /// It says that the object is not there.
    HasNoHead,
    /// Puts and deletes take effect, and are never answered.
    HangsAfterWrites,
    /// Puts and deletes take effect, and are answered with an error.
    FailsAfterWrites,
}

/// The extension of each answer. `request` is the request's own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Answered {
    pub request: Option<u8>,
    pub is_head: bool,
}

impl Origin {
    pub fn heads(&self) -> u64 {
        self.heads.load(SeqCst)
    }

    /// Requests for data.
    pub fn gets(&self) -> u64 {
        self.gets.load(SeqCst)
    }

    pub fn set_quirk(&self, quirk: impl Into<Option<Quirk>>) {
        *self.quirk.lock().unwrap() = quirk.into();
    }

    fn quirk(&self) -> Option<Quirk> {
        *self.quirk.lock().unwrap()
    }
}

async fn answer_write<T>(quirk: Option<Quirk>, outcome: Result<T>) -> Result<T> {
    match quirk {
        Some(Quirk::HangsAfterWrites) => future::pending().await,
        Some(Quirk::FailsAfterWrites) => {
            Err(Error::Generic { store: "Origin", source: "timed out".into() })
        }
        _ => outcome,
    }
}

fn listed(quirk: Option<Quirk>, meta: &mut ObjectMeta) {
    match quirk {
        Some(Quirk::ListsUnquotedETags) => {
            meta.e_tag = meta.e_tag.as_ref().map(|tag| tag.replace('"', ""));
        }
        Some(Quirk::ListsOnlySizes) => (meta.e_tag, meta.last_modified) = Default::default(),
        Some(Quirk::ReusesETags) => meta.e_tag = Some("\"same\"".into()),
        _ => {}
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Origin")
    }
}

#[async_trait]
impl ObjectStore for Origin {
    async fn get_opts(&self, path: &Path, mut options: GetOptions) -> Result<GetResult> {
        self.arrivals.fetch_add(1, SeqCst);
        drop(self.entrance.read().await);
        let (is_head, quirk) = (options.head, self.quirk());
        let is_refused = match quirk {
            Some(Quirk::RefusesRanges) => options.range.is_some(),
            Some(Quirk::RefusesIfMatch) => options.if_match.is_some(),
            Some(Quirk::HasNoHead) if is_head => return self.objects.get(&"absent".into()).await,
            _ => false,
        };
        if is_refused {
            return Err(Error::Generic { store: "Origin", source: "refused".into() });
        }
        let request = options.extensions.get::<u8>().copied();
        options
            .if_match
            .take_if(|_| matches!(quirk, Some(Quirk::IgnoresIfMatch | Quirk::ReusesETags)));
        let found = self.objects.get_opts(path, options).await;
        let next = if is_head { None } else { self.after_next_get.lock().unwrap().take() };
        if let Some(data) = next {
            self.objects.put(path, data).await?;
        }
        let (count, gate) =
            if is_head { (&self.heads, &self.head_gate) } else { (&self.gets, &self.get_gate) };
        count.fetch_add(1, SeqCst);
        drop(gate.read().await);
        let mut found = found?;
        found.extensions.insert(Answered { request, is_head });
        match quirk {
            Some(Quirk::HasNoETags) => found.meta.e_tag = None,
            Some(Quirk::HasWeakETags) => found.meta.e_tag = Some("W/\"same\"".into()),
            Some(Quirk::ReusesETags) => found.meta.e_tag = Some("\"same\"".into()),
            Some(Quirk::ListsOnlySizes) => found.meta.last_modified = Default::default(),
            Some(Quirk::CutsBodiesShort) => {
                found.payload = GetResultPayload::Stream(futures_util::stream::empty().boxed());
            }
            Some(Quirk::DeniesGets) if !is_head => {
                return Err(Error::PermissionDenied {
                    path: path.to_string(),
                    source: "no".into(),
                });
            }
            _ => {}
        }
        Ok(found)
    }

    async fn put_opts(
        &self,
        path: &Path,
        data: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        answer_write(self.quirk(), self.objects.put_opts(path, data, options).await).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.objects.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let quirk = self.quirk();
        self.objects.delete_stream(paths).then(move |outcome| answer_write(quirk, outcome)).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let quirk = self.quirk();
        let describe = move |mut meta| {
            listed(quirk, &mut meta);
            meta
        };
        self.objects.list(prefix).map_ok(describe).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let mut list = self.objects.list_with_delimiter(prefix).await?;
        list.objects.iter_mut().for_each(|meta| listed(self.quirk(), meta));
        Ok(list)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.objects.copy_opts(from, to, options).await
    }
}
