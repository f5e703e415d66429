//! The native half of the Spark shuffle plugin: the methods of `blockyard.spark.Native`.
//!
//! Java names stores, writers and map outputs by numbers that are looked up on each call. Its only
//! pointers are to bytes that it has pinned, and those never leave the class `Cursor`. So nothing
//! that Spark or Netty does late, twice or from another thread can reach freed memory.

mod exceptions;
mod ffi;
mod handles;
mod store;

type Result<T> = std::result::Result<T, blockyard::BoxError>;
