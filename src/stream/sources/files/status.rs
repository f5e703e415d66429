//! What the filesystem says about a file.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Nanoseconds since the Unix epoch.
pub(super) type Time = i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Inode {
    pub device: u64,
    pub number: u64,
    /// It tells a reused number from its earlier owner, where the filesystem keeps it.
    pub born: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Status {
    pub inode: Inode,
    pub size: u64,
    pub modified: Time,
    /// Renaming and deleting set this too.
    pub changed: Time,
    pub is_deleted: bool,
}

impl Inode {
    /// Whether both are one file, whose device may have got a new number when it was mounted again.
    pub fn is_remounted(&self, other: &Self) -> bool {
        self.born.is_some() && (self.number, self.born) == (other.number, other.born)
    }
}

impl Status {
    pub fn of(metadata: &Metadata) -> Self {
        let time =
            |seconds: i64, nanos| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
        let born = metadata.created().ok().map(time_of);
        Self {
            inode: Inode { device: metadata.dev(), number: metadata.ino(), born },
            size: metadata.len(),
            modified: time(metadata.mtime(), metadata.mtime_nsec()),
            changed: time(metadata.ctime(), metadata.ctime_nsec()),
            is_deleted: metadata.nlink() == 0,
        }
    }

    pub fn is_quiet_for(&self, duration: Duration) -> bool {
        self.changed <= ago(duration)
    }
}

pub(super) fn now() -> Time {
    ago(Duration::ZERO)
}

pub(super) fn ago(duration: Duration) -> Time {
    time_of(SystemTime::now()) - duration.as_nanos() as Time
}

fn time_of(time: SystemTime) -> Time {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as Time)
}
