//! Reading and writing a block piece by piece.
//!
//! Each reader and writer owns its buffers, and a handle to what its shard keeps for it. A reader stays on
//! the version that it opened, and nothing that a writer has written is visible until it commits.

pub(crate) mod block_stream;
pub(crate) mod reader;
pub(crate) mod writer;
