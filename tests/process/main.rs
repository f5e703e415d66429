//! Tests that need a process of their own: to exit, be killed, have limits, or be measured.

mod child;
mod churn;
mod endings;
mod filesystems;
mod host;
mod kills;
mod limits;
mod logging;
mod resources;
#[path = "../support/mod.rs"]
mod support;
