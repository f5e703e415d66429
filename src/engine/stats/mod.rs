//! The engine's statistics: gathered from the shards, served to other processes, and published as metrics.
//!
//! Gathering does not wait in a full queue, so it works on an overloaded engine.

pub(crate) mod gather;
#[cfg(feature = "metrics")]
pub(crate) mod publisher;
pub(crate) mod socket;
