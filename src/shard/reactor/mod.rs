//! A shard's event loop.
//!
//! `ticks` alternates between the shard's work and its I/O, and `polling` decides when it sleeps. Then
//! `dispatch` makes a task of each request. The shard never stops taking requests
//! in order to send one, so two shards cannot wait for each other.
//!
//! Only [`run`](super::run) calls this folder.

pub(super) mod dispatch;
mod polling;
pub(super) mod ticks;
