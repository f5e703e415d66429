#![doc = include_str!("../README.md")]

mod builder;
mod cache;
mod errors;
mod exchange;
mod head;
mod reads;
mod settings;
mod stamps;
mod store;
mod versions;
mod writes;

pub use builder::Builder;
pub use cache::CacheStats;
pub use store::CachedStore;
