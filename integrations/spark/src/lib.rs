//! The native half of the Spark shuffle plugin: the methods of `blockyard.spark.Native`.
//!
//! Java never holds a pointer. It names stores, writers and map outputs by numbers that are looked
//! up on each call, and bytes are copied to and from direct buffers that it owns. So nothing that
//! Spark or Netty does late, twice or from another thread can reach freed memory.

mod exceptions;
mod ffi;
mod handles;
mod store;

type Result<T> = std::result::Result<T, blockyard::BoxError>;
