//! The cache's own errors, and what it makes of the origin's.

use blockyard::BoxError;
use object_store::Error;
use object_store::path::Path;

pub fn generic(source: impl Into<BoxError>) -> Error {
    Error::Generic { store: "CachedStore", source: source.into() }
}

pub fn changed(path: &Path) -> Error {
    let source = "the object changed while it was being read".into();
    Error::Precondition { path: path.to_string(), source }
}

/// Whether bytes could not be had because their version is no longer the origin's.
pub fn is_change(error: &Error) -> bool {
    matches!(error, Error::Precondition { .. } | Error::NotFound { .. })
}

/// One caller's copy of a shared load's error, in the variant that callers act on.
pub fn unshare(error: blockyard::Error) -> Error {
    let source = Box::new(error.clone());
    match error.cause().and_then(|cause| cause.downcast_ref()) {
        Some(Error::NotFound { path, .. }) => Error::NotFound { path: path.clone(), source },
        Some(Error::Precondition { path, .. }) => {
            Error::Precondition { path: path.clone(), source }
        }
        Some(Error::PermissionDenied { path, .. }) => {
            Error::PermissionDenied { path: path.clone(), source }
        }
        Some(Error::Unauthenticated { path, .. }) => {
            Error::Unauthenticated { path: path.clone(), source }
        }
        Some(Error::NotSupported { .. }) => Error::NotSupported { source },
        _ => generic(source),
    }
}
