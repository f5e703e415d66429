//! Streams through the public API, on real engines and loopback sockets. The tests of timing and of
//! failed writes are beside the code, where they have an injected clock and store.

#[allow(dead_code, reason = "these tests use a part of it")]
#[path = "../process/child.rs"]
mod child;
mod files;
mod harness;
mod lifecycle;
mod processes;
mod sources;
#[path = "../support/mod.rs"]
mod support;
