//! A put or removal that is in the log, and not yet in the index.

use crate::disk::blob::BlobFile;
use crate::disk::format::Record;
use crate::disk::segment::Hold;

/// A change that the index does not show yet.
#[must_use]
pub(crate) struct Staged<'a> {
    pub(in crate::disk) record: Record<'a>,
    /// `None` for a removal that needed no tombstone.
    pub(in crate::disk) hold: Option<Hold>,
    pub(in crate::disk) file: Option<BlobFile>,
}

impl<'a> Staged<'a> {
    pub(in crate::disk) fn of(record: Record<'a>, hold: Option<Hold>) -> Self {
        Self { record, hold, file: None }
    }

    /// The directory of its record, if it has one.
    pub(in crate::disk) fn dir(&self) -> Option<usize> {
        self.hold.as_ref().map(|hold| hold.segment.file.dir)
    }
}

impl Drop for Staged<'_> {
    /// A put that is dropped unapplied is still in its segment, so it counts as a dead record.
    fn drop(&mut self) {
        if let (Some(hold), Some(_)) = (&self.hold, self.record.put) {
            hold.segment.note_dead(self.record.version);
        }
    }
}
