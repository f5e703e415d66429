//! The `blockyard` binary, run as its users run it.

mod bench;
mod blocks;
mod config;
mod host;
mod in_use;
mod sandbox;
mod stream;
mod trees;
