//! Disk space: who may allocate it, and how a full store gets some back.
//!
//! [`Space`](quota::Space) owns the quota and one reserve file per directory, and all shards share it. Each
//! shard takes space through its [`Allocator`](allocator::Allocator), and asks for garbage to be freed through
//! [`Pressure`](pressure::Pressure).
//!
//! Every byte of a segment, blob file or reserve is charged to one [`Allotment`](allotment::Allotment). A put gets
//! space only while its directory's reserve is whole. Removals and compaction may spend the reserve,
//! because they free more than they take.
//!
//! This folder imports nothing else of the disk store but its settings and format.

pub(super) mod allocator;
pub(super) mod allotment;
pub(super) mod pressure;
pub(super) mod quota;
pub(super) mod reserve;
