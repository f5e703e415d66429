//! Permissions, as a block's metadata records them: `mode=644`, or `mode=644 dirs=755,700`.
//!
//! Each block carries the modes of the directories above it, so that they need no blocks of their
//! own, and so that a private file stays private whichever other blocks are removed or damaged.

use std::fmt;

/// Set-id and sticky bits never travel: they would lend the exporting user's rights.
const PERMISSION_BITS: u32 = 0o777;
const USUAL_DIR: u32 = 0o755;
const GROUP_AND_OTHERS: [u32; 2] = [0o070, 0o007];
const READ_OR_EXECUTE: u32 = 0o555;
const EXECUTE: u32 = 0o111;

/// As many as fit in a block's metadata, beside the rest of an import's.
const MAX_DIRS: usize = 230;

#[derive(Debug, PartialEq)]
pub struct Modes {
    pub file: u32,
    /// From the top of the tree down. It is never empty, and the last stands for any deeper ones.
    dirs: Vec<u32>,
}

impl Modes {
    pub fn new(file: u32, dirs: &[u32]) -> Self {
        let mut dirs = Vec::from_iter(dirs.iter().map(|mode| mode & PERMISSION_BITS));
        let deepest = dirs.drain(dirs.len().min(MAX_DIRS - 1)..).reduce(|one, other| one & other);
        dirs.extend(deepest);
        while matches!(dirs[..], [.., above, last] if above == last) {
            dirs.pop();
        }
        if dirs.is_empty() {
            dirs.push(USUAL_DIR);
        }
        Self { file: file & PERMISSION_BITS, dirs }
    }

    /// Other programs' metadata gives the modes of any new file and directory.
    pub fn of_metadata(metadata: &[u8]) -> Self {
        let octal = |digits| u32::from_str_radix(digits, 8).ok();
        let parse = || {
            let text = str::from_utf8(metadata).ok()?.strip_prefix("mode=")?;
            let mut fields = text.split(' ');
            let (file, dirs) =
                (fields.next()?, fields.find_map(|it| it.strip_prefix("dirs=")).unwrap_or(""));
            let dirs: Vec<_> = dirs.split_terminator(',').map(octal).collect::<Option<_>>()?;
            Some(Self::new(octal(file)?, &dirs))
        };
        parse().unwrap_or_else(|| Self::new(0o666, &[0o777]))
    }

    /// The mode of the directory at `depth`, which is 0 for the top of the tree.
    pub fn dir(&self, depth: usize) -> u32 {
        self.dirs[depth.min(self.dirs.len() - 1)]
    }

    /// The same for the tree put `depth` folders further down.
    pub fn nested(&self, depth: usize) -> Self {
        Self::new(self.file, &[&vec![USUAL_DIR; depth], &self.dirs[..]].concat())
    }

    /// The same for the folder at `depth` as a tree of its own. Its top keeps out all that were kept
    /// out above it.
    pub fn subtree(&self, depth: usize) -> Self {
        let top =
            (0..depth).fold(self.dir(depth), |mode, above| mode & !kept_out_by(self.dir(above)));
        let below = (depth + 1..self.dirs.len().max(depth + 2)).map(|depth| self.dir(depth));
        Self::new(self.file, &Vec::from_iter([top].into_iter().chain(below)))
    }

    /// The file's mode, less the rights of those whom a directory above it kept out.
    pub fn effective(&self) -> u32 {
        self.dirs.iter().fold(self.file, |mode, &dir| mode & !kept_out_by(dir))
    }
}

impl fmt::Display for Modes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mode={:03o}", self.file)?;
        if self.dirs != [USUAL_DIR] {
            let dirs = Vec::from_iter(self.dirs.iter().map(|mode| format!("{mode:03o}")));
            write!(f, " dirs={}", dirs.join(","))?;
        }
        Ok(())
    }
}

/// All the bits of the group and of others, if they cannot enter a directory of this mode.
pub fn kept_out_by(dir: u32) -> u32 {
    GROUP_AND_OTHERS.into_iter().filter(|class| dir & class & EXECUTE == 0).sum()
}

/// The mode for an existing file or directory that is to hold what had the mode `source`. Only those
/// who could see more than in the source lose rights.
pub fn narrowed(existing: u32, source: u32) -> u32 {
    let excess = existing & !source;
    let classes =
        GROUP_AND_OTHERS.into_iter().filter(|class| excess & class & READ_OR_EXECUTE != 0);
    existing & !(excess & classes.sum::<u32>())
}

#[cfg(test)]
mod tests {
    use blockyard::limits::MAX_METADATA_BYTES;

    use super::*;

    #[test]
    fn only_permission_bits_travel() {
        assert_eq!(Modes::new(0o104_755, &[0o41_755, 0o755]).to_string(), "mode=755");
        assert_eq!(Modes::of_metadata(b"mode=4755 dirs=1700"), Modes::new(0o755, &[0o700]));
        for foreign in [&b""[..], b"etag=42", b"mode=fast", b"\xff"] {
            assert_eq!(Modes::of_metadata(foreign), Modes::new(0o666, &[0o777]));
        }
    }

    #[test]
    fn a_prefix_moves_each_mode_with_its_directory_and_uncovers_nothing() {
        let modes = Modes::new(0o644, &[0o750, 0o755, 0o711, 0o755]);
        assert_eq!(modes.nested(2).to_string(), "mode=644 dirs=755,755,750,755,711,755");
        assert_eq!([modes.nested(2).subtree(2), modes.subtree(0)].map(|it| it == modes), [true; 2]);
        assert_eq!(modes.subtree(2).to_string(), "mode=644 dirs=710,755");
        assert_eq!(modes.subtree(9).to_string(), "mode=644 dirs=750,755");
    }

    #[test]
    fn the_deepest_path_fits_and_gains_no_rights() {
        let dirs = Vec::from_iter((0..512).map(|depth| [0o755, 0o750, 0o705][depth % 3]));
        let metadata = Modes::new(0o644, &dirs).to_string();
        assert!(metadata.len() + 80 <= MAX_METADATA_BYTES);
        let modes = Modes::of_metadata(metadata.as_bytes());
        assert_eq!([modes.dir(1), modes.dir(227), modes.dir(510)], [0o750, 0o705, 0o700]);
    }
}
