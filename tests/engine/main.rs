//! The engine through its public API, on real files.

mod access;
mod backup;
mod bad_config;
mod bad_requests;
mod cache;
mod cancellation;
mod compression;
mod config_files;
mod damage;
mod direct;
mod disk;
mod interfaces;
mod listing;
mod memory;
mod metrics;
mod model;
mod policy;
mod quota;
mod races;
mod repair;
mod shards;
mod stats;
mod stop;
#[path = "../support/mod.rs"]
mod support;
mod typed_cache;
