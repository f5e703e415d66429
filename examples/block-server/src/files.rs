//! The same handlers on `tokio::fs`, with a file for each block. They exist only for comparison.

use std::io::{self, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing;
use tokio::fs::{self, File};
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufWriter};
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use crate::http::{self, Failure, Selection};

/// Each read or write is a trip to another thread, so a block up to this size takes only one.
const BUFFER_BYTES: u64 = 1 << 20;

type Dir = State<Arc<PathBuf>>;

pub async fn routes(dir: PathBuf, max_body: u64) -> io::Result<Router> {
    fs::create_dir_all(&dir).await?;
    let put = move |dir, id, request| put(dir, id, request, max_body);
    let handlers = routing::get(get).put(put).delete(delete);
    Ok(Router::new().route(http::BLOCK, handlers).with_state(Arc::new(dir)))
}

/// Escaped, so that no id leaves the directory or names an unfinished upload.
fn file_of(dir: &Dir, id: &str) -> PathBuf {
    dir.join(format!("block-{}", id.replace('%', "%25").replace('/', "%2F")))
}

fn absence(error: io::Error) -> Failure {
    if error.kind() == io::ErrorKind::NotFound { Failure::NotFound } else { error.into() }
}

async fn get(dir: Dir, Path(id): Path<String>, request: Request) -> Result<Response, Failure> {
    let path = file_of(&dir, &id);
    // One trip to the pool, where `File::open` and `metadata` would take two.
    let (file, size) = unblock(move || {
        let file = std::fs::File::open(path)?;
        file.metadata().map(|metadata| (file, metadata.len()))
    })
    .await
    .map_err(absence)?;
    let (mut file, selection) = (File::from_std(file), Selection::of(&request, size)?);
    let length = selection.range.end - selection.range.start;
    if selection.range.start > 0 {
        file.seek(SeekFrom::Start(selection.range.start)).await?;
    }
    let bytes =
        ReaderStream::with_capacity(file.take(length), length.clamp(1, BUFFER_BYTES) as usize);
    Ok(selection.respond(Body::from_stream(bytes)))
}

async fn put(
    dir: Dir,
    Path(id): Path<String>,
    request: Request,
    max_body: u64,
) -> Result<StatusCode, Failure> {
    let parent = dir.0.clone();
    let (file, unfinished) =
        unblock(move || tempfile::NamedTempFile::new_in(&*parent)).await?.into_parts();
    let mut file = BufWriter::with_capacity(BUFFER_BYTES as usize, File::from_std(file));
    http::receive(request, max_body, &mut file).await?;
    file.flush().await?;
    file.get_ref().sync_data().await?;
    let path = file_of(&dir, &id);
    unblock(move || Ok(unfinished.persist(path)?)).await?;
    sync(&dir).await
}

async fn delete(dir: Dir, Path(id): Path<String>) -> Result<StatusCode, Failure> {
    fs::remove_file(file_of(&dir, &id)).await.map_err(absence)?;
    sync(&dir).await
}

async fn sync(dir: &Dir) -> Result<StatusCode, Failure> {
    File::open(&*dir.0).await?.sync_all().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    spawn_blocking(work).await?
}
