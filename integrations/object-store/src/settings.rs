//! What a cache was built with.

use std::time::Duration;

#[derive(Debug)]
pub struct Settings {
    pub name: String,
    pub part_size: u64,
    pub max_age: Duration,
}
