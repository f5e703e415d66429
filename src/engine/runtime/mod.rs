//! Starting and stopping the engine's threads.
//!
//! `probe` looks at the directories first. `launcher` owns the threads, and holds the store's locks until
//! the last shard has ended. Only [`Engine`](super::Engine) calls them.

pub(crate) mod launcher;
pub(crate) mod probe;
