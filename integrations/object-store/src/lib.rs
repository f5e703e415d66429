#![doc = include_str!("../README.md")]

mod builder;
mod cache;
mod flights;
mod head;
mod reads;
mod stamps;
mod store;
mod writes;

pub use builder::Builder;
pub use cache::CacheStats;
pub use store::CachedStore;
