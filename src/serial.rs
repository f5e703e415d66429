//! The numbers that order a store's changes.

/// A number that a store never gives out twice: a block's version, or a file's name. The epoch
/// grows at each open, and is durable before anything is written in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Serial {
    pub epoch: u32,
    pub counter: u64,
}
