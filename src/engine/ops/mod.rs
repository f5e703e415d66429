//! The methods of [`Engine`](super::Engine) that change blocks or the whole store.
//!
//! They keep no state. Each checks its arguments, sends requests to the shards, and puts the answers
//! together, so dropping its future at any point is safe.

mod backup;
pub(crate) mod compute;
mod conditional;
mod listing;
pub(crate) mod maintenance;
pub(crate) mod put;
pub(crate) mod removal;
mod resize;
pub(crate) mod shard_task;
pub(crate) mod state;
