//! What an import records in a block's metadata, such as `mode=777 mtime=1700000000.000000005
//! imported=1800000000000000000 link`.

use std::fmt;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use rustix::fs::Timespec;

use crate::modes::Modes;

#[derive(Debug, PartialEq)]
pub struct Imported {
    pub modes: Modes,
    pub modified: Option<Timespec>,
    /// When its import began, in nanoseconds since 1970.
    pub imported_at: Option<u64>,
    /// The block is the target of a symbolic link.
    pub is_link: bool,
}

impl Imported {
    pub fn new(file: &Metadata, modes: Modes, imported_at: u64) -> Self {
        Self {
            modes,
            modified: Some(Timespec { tv_sec: file.mtime(), tv_nsec: file.mtime_nsec() }),
            imported_at: Some(imported_at),
            is_link: file.is_symlink(),
        }
    }

    /// Other programs' metadata gives a plain file.
    pub fn of_metadata(metadata: &[u8]) -> Self {
        let text = str::from_utf8(metadata).ok().filter(|text| text.starts_with("mode="));
        let field = |name| text?.split(' ').find_map(|field| field.strip_prefix(name));
        let time = |text: &str| {
            let (seconds, nanos) = text.split_once('.')?;
            let tv_nsec = nanos.parse().ok().filter(|nanos| (0..1_000_000_000).contains(nanos))?;
            Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec })
        };
        Self {
            modes: Modes::of_metadata(metadata),
            modified: field("mtime=").and_then(time),
            imported_at: field("imported=").and_then(|nanos| nanos.parse().ok()),
            is_link: field("link") == Some(""),
        }
    }
}

impl fmt::Display for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.modes.fmt(f)?;
        if let Some(Timespec { tv_sec, tv_nsec }) = self.modified {
            write!(f, " mtime={tv_sec}.{tv_nsec:09}")?;
        }
        self.imported_at.map_or(Ok(()), |nanos| write!(f, " imported={nanos}"))?;
        f.write_str(if self.is_link { " link" } else { "" })
    }
}
