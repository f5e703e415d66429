//! The `blockyard` binary, run as its users run it.

mod backup;
mod bench;
mod blocks;
mod changing;
mod config;
mod follow;
mod host;
mod in_use;
mod limits;
mod modes;
mod operating;
mod sandbox;
mod stream;
mod trees;
