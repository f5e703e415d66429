//! Disk space: who may allocate it, and how a full store gets some back.
//!
//! [`Space`] owns the quota and one reserve file per directory, and all shards share it. Each
//! shard takes space through its [`Allocator`], and asks for garbage to be freed through
//! [`Pressure`].
//!
//! Every byte of a segment, blob file or reserve is charged to one [`Allotment`]. A put gets
//! space only while its directory's reserve is whole. Removals and compaction may spend the reserve,
//! because they free more than they take.
//!
//! This folder imports nothing else of the disk store but its settings and format.

mod allocator;
mod allotment;
mod pressure;
mod quota;
mod reserve;

pub(super) use self::allocator::Allocator;
pub(super) use self::allotment::Allotment;
pub(super) use self::pressure::Pressure;
pub(super) use self::quota::{FIRST_SEGMENT_BYTES, Space};
pub(super) use self::reserve::Priority;
