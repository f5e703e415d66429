//! The operations on blocks, which move them between memory and disk.
//!
//! Each takes its id's lock, so those on one id take effect in the order that they arrived. A block that is
//! in both stores has the same version in both, because each change alters the two with no await between.
//!
//! Only the dispatcher calls them.

pub(super) mod backup;
pub(super) mod expiry;
pub(super) mod get;
pub(super) mod handles;
pub(super) mod pages;
pub(super) mod put;
