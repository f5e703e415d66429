//! What the handlers share: ranges, limited bodies, and errors as responses.

use std::io;
use std::ops::Range;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use http_range_header::{RangeUnsatisfiableError, parse_range_header};
use tokio::io::{AsyncWrite, AsyncWriteExt};

/// An id may hold slashes.
pub const BLOCK: &str = "/blocks/{*id}";

/// The bytes of a block that a request asks for.
pub struct Selection {
    pub range: Range<u64>,
    size: u64,
    is_partial: bool,
}

impl Selection {
    /// As RFC 9110 allows, a malformed `Range` or one with several parts selects the whole block. So
    /// does `If-Range`, which can never match where there are no ETags.
    pub fn of(request: &Request, size: u64) -> Result<Self, Failure> {
        let headers = request.headers();
        let applies = request.method() == Method::GET && !headers.contains_key(header::IF_RANGE);
        let asked = headers.get(header::RANGE).filter(|_| applies);
        let asked = asked.and_then(|it| parse_range_header(it.to_str().ok()?).ok());
        match asked.map(|ranges| ranges.validate(size)).as_ref().map(Result::as_deref) {
            Some(Ok([one])) => {
                Ok(Self { range: *one.start()..one.end() + 1, size, is_partial: true })
            }
            Some(Err(RangeUnsatisfiableError::Unsatisfiable)) => Err(Failure::NoSuchRange { size }),
            _ => Ok(Self { range: 0..size, size, is_partial: false }),
        }
    }

    pub fn respond(self, body: Body) -> Response {
        let Self { range: Range { start, end }, size, is_partial } = self;
        let headers = [
            (header::CONTENT_LENGTH, HeaderValue::from(end - start)),
            (header::ACCEPT_RANGES, HeaderValue::from_static("bytes")),
            // A browser must not run a block as a page.
            (header::CONTENT_TYPE, HeaderValue::from_static("application/octet-stream")),
            (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        ];
        if !is_partial {
            return (headers, body).into_response();
        }
        let part = [(header::CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1))];
        (StatusCode::PARTIAL_CONTENT, headers, part, body).into_response()
    }
}

/// Streams a request's body into `sink`.
pub async fn receive(
    request: Request,
    limit: u64,
    sink: &mut (impl AsyncWrite + Unpin),
) -> Result<(), Failure> {
    if request.headers().contains_key(header::CONTENT_RANGE) {
        return Err(Failure::BadRequest("a PUT takes a whole block, not a Content-Range".into()));
    }
    // The declared length refuses a body before it is sent. A chunked one must be counted.
    if request.body().size_hint().lower() > limit {
        return Err(Failure::TooLarge { limit });
    }
    let (mut chunks, mut room) = (request.into_body().into_data_stream(), limit);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| Failure::BadRequest(error.to_string()))?;
        room = room.checked_sub(chunk.len() as u64).ok_or(Failure::TooLarge { limit })?;
        sink.write_all(&chunk).await?;
    }
    Ok(())
}

pub enum Failure {
    BadRequest(String),
    NotFound,
    TooLarge { limit: u64 },
    NoSuchRange { size: u64 },
    Store(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidFilename => {
                Self::BadRequest(error.to_string())
            }
            _ => Self::Store(error),
        }
    }
}

impl From<blockyard::Error> for Failure {
    fn from(error: blockyard::Error) -> Self {
        io::Error::from(error).into()
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (status, message) = match self {
            Self::BadRequest(message) => (StatusCode::BAD_REQUEST, message),
            Self::NotFound => (StatusCode::NOT_FOUND, "there is no such block".into()),
            Self::TooLarge { limit } => {
                (StatusCode::PAYLOAD_TOO_LARGE, format!("a block may have up to {limit} bytes"))
            }
            Self::NoSuchRange { size } => {
                let whole = [(header::CONTENT_RANGE, format!("bytes */{size}"))];
                return (StatusCode::RANGE_NOT_SATISFIABLE, whole).into_response();
            }
            // The full message names files, so it goes to the log and not to the client.
            Self::Store(error) => {
                eprintln!("{error}");
                match error.kind() {
                    io::ErrorKind::StorageFull => {
                        (StatusCode::INSUFFICIENT_STORAGE, "the store is full".into())
                    }
                    _ => (StatusCode::INTERNAL_SERVER_ERROR, "the store failed".into()),
                }
            }
        };
        (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], message + "\n").into_response()
    }
}
