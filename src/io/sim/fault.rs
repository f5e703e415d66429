//! The ways in which the simulated disk fails an operation.

use std::io;

use super::inode;
use super::tree::Tree;
use crate::arena::PAGE;
use crate::io::op::Op;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    /// A read or write moves only its first pages.
    Short,
    /// EINTR from a read or write.
    Interrupt,
    /// ENOSPC from whatever needs new space. A reservation may keep a part.
    NoSpace,
    /// EIO from a read.
    ReadError,
    /// EIO from a write, of which any pages may have arrived.
    WriteError,
    /// EIO from a sync. Any part of the data that it covered will never be durable, though the page
    /// cache goes on showing it.
    SyncError,
    /// EIO from an operation on a name or a length, which does nothing.
    MetadataError,
    /// A write succeeds, but lands elsewhere in its file or in a neighbour.
    Misdirect,
    /// A read succeeds, but one of its bytes is not what the file holds.
    BadRead,
    /// EAGAIN or ECANCELED from a read, write or sync, which was never tried.
    Again,
    /// EMFILE from whatever needs a descriptor.
    NoDescriptor,
    /// ENOMEM from a read or write.
    NoMemory,
    /// ENOSPC from a write to space that was reserved, as where data is copied on write.
    NoSpaceInPlace,
}

impl Fault {
    pub const ALL: [Self; 13] = [
        Self::Short,
        Self::Interrupt,
        Self::NoSpace,
        Self::ReadError,
        Self::WriteError,
        Self::SyncError,
        Self::MetadataError,
        Self::Misdirect,
        Self::BadRead,
        Self::Again,
        Self::NoDescriptor,
        Self::NoMemory,
        Self::NoSpaceInPlace,
    ];

    pub(super) fn can_strike(self, op: &Op, tree: &Tree) -> bool {
        match (self, op) {
            (Self::Short, Op::Read { buffer, filled, .. }) => buffer.len() - filled > PAGE,
            (Self::Short, Op::Write { data, .. }) => data.len() > PAGE,
            (Self::Misdirect, Op::Write { data, .. }) => data.len() % PAGE == 0,
            (Self::NoSpace, Op::Write { .. } | Op::Allocate { .. }) => growth(op, tree) > 0,
            (Self::NoSpace, Op::Open { path, mode, .. }) => mode.create && !tree.exists(path),
            (Self::NoSpace, Op::CreateDir { path, .. }) => !tree.exists(path),
            (Self::BadRead, Op::Read { .. }) | (Self::NoSpaceInPlace, Op::Write { .. }) => true,
            (Self::Again, Op::Read { .. } | Op::Write { .. } | Op::Sync { .. }) => true,
            (Self::NoDescriptor, Op::Open { .. } | Op::SyncDir { .. } | Op::List { .. }) => true,
            (Self::NoMemory, Op::Read { .. } | Op::Write { .. }) => true,
            (_, Op::Read { .. }) => matches!(self, Self::Interrupt | Self::ReadError),
            (_, Op::Write { .. }) => matches!(self, Self::Interrupt | Self::WriteError),
            (_, Op::Sync { .. } | Op::SyncDir { .. }) => self == Self::SyncError,
            _ => self == Self::MetadataError,
        }
    }

    pub(super) fn error(self) -> io::Error {
        io::Error::from_raw_os_error(match self {
            Self::Interrupt => libc::EINTR,
            Self::NoSpace | Self::NoSpaceInPlace => libc::ENOSPC,
            Self::Again => libc::EAGAIN,
            Self::NoDescriptor => libc::EMFILE,
            Self::NoMemory => libc::ENOMEM,
            _ => libc::EIO,
        })
    }
}

/// The new space that an operation needs.
pub(super) fn growth(op: &Op, tree: &Tree) -> u64 {
    let (file, end) = match op {
        Op::Write { file, offset, data } => (file, offset + data.len() as u64),
        Op::Allocate { file, len } => (file, *len),
        _ => return 0,
    };
    let [old, new] = [tree.len(inode(file)), end].map(|len| len.next_multiple_of(PAGE as u64));
    new.saturating_sub(old)
}
