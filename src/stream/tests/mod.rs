//! The real tracker, supervisor and generators on one thread, with an injected clock and store.

mod crashes;
mod deframing;
mod failures;
mod generators;
mod memory_store;
mod names;
mod simulated;
mod timing;
mod world;
