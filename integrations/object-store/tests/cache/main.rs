//! The cache, between its callers and an origin in memory.

mod conformance;
mod failures;
mod loads;
mod newer;
mod origin;
mod parquet;
mod rig;
mod versions;
