//! The handlers, on blockyard.

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing;
use blockyard::{Engine, StorageLevel};

use crate::http::{self, Failure, Selection};

pub fn routes(engine: Engine, max_body: u64) -> Router {
    let put = move |engine, id, request| put(engine, id, request, max_body);
    Router::new().route(http::BLOCK, routing::get(get).put(put).delete(delete)).with_state(engine)
}

async fn get(
    State(engine): State<Engine>,
    Path(id): Path<String>,
    request: Request,
) -> Result<Response, Failure> {
    // The reader stays on this version, so the size and the bytes agree whatever is put meanwhile.
    let reader = engine.reader(id).await?.ok_or(Failure::NotFound)?;
    let selection = Selection::of(&request, reader.size())?;
    let bytes = reader.into_stream(selection.range.clone())?;
    Ok(selection.respond(Body::from_stream(bytes)))
}

async fn put(
    State(engine): State<Engine>,
    Path(id): Path<String>,
    request: Request,
    max_body: u64,
) -> Result<StatusCode, Failure> {
    let mut writer = engine.writer(id, StorageLevel::MemoryAndDisk)?;
    // An early return drops the writer, which leaves any older block in place.
    http::receive(request, max_body, &mut writer).await?;
    writer.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete(
    State(engine): State<Engine>,
    Path(id): Path<String>,
) -> Result<StatusCode, Failure> {
    engine.remove(id).await?.then_some(StatusCode::NO_CONTENT).ok_or(Failure::NotFound)
}
