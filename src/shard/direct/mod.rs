//! The operations that a caller carries out on its own thread, with no wait for the shard.
//!
//! They keep no state, and take only the usual cases. Whatever they decline goes to the shard as a request, so
//! they report no error of the store's. A read takes effect when it looks the id up, and a put when it
//! enters the table of pending puts.
//!
//! Only the engine and its storage views call them.

mod get;
mod put;

pub(crate) use self::get::{ColdRead, DirectReads, Lookup};
pub(crate) use self::put::DirectPut;
