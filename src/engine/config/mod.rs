//! From what the caller asks for to what the engine runs with.
//!
//! `builder` and `file` make a `Config`. `plan` checks it against the `host`'s limits and fills in every
//! default, so no later code sees a setting that is missing or invalid.

pub(crate) mod builder;
mod file;
pub(crate) mod host;
pub(crate) mod plan;
