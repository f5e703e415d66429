//! What a file's name says about its rotation.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const SEPARATORS: &[u8] = b".-_";
const COMPRESSED: [&str; 7] = [".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".Z"];

/// How a name extends another, such as `app.log`. The surest sign of a rotation comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Naming {
    /// `app.log.1`, `app.log-20240131` or `app.log.2.gz`.
    NumberAtEnd,
    /// `app.1.log` or `app-2024-01-31.log`, which could also be another process's log.
    NumberBeforeExtension,
    /// `app.log.old`.
    OtherSuffix,
}

/// The paths at which logs are written, by their file names.
#[derive(Default)]
pub(super) struct Origins(HashMap<Vec<u8>, Vec<PathBuf>>);

impl Origins {
    pub fn insert(&mut self, origin: &Path) {
        self.0.entry(name_of(origin).to_vec()).or_default().push(origin.to_owned());
    }

    /// The origin that `path` may have been rotated from. With `anywhere` that can be in another
    /// directory, if no other origin has its name.
    pub fn source_of(&self, path: &Path, anywhere: bool) -> Option<(PathBuf, Naming)> {
        let source = |(name, naming): (Vec<u8>, Naming)| {
            let origins = self.0.get(&name)?;
            let beside = origins.iter().find(|origin| origin.parent() == path.parent());
            let is_only = |first: &&PathBuf| anywhere && origins.iter().all(|it| it == *first);
            Some((beside.or(origins.first().filter(is_only))?.clone(), naming))
        };
        earlier_names(name_of(path)).filter_map(source).min_by_key(|&(_, naming)| naming)
    }
}

/// Whether the name in `path` extends the one in `origin`.
pub(super) fn is_rotation_of(path: &Path, origin: &Path) -> bool {
    earlier_names(name_of(path)).any(|(name, _)| name == name_of(origin))
}

/// Whether two names differ only in their digits.
pub(super) fn differ_in_digits(left: &Path, right: &Path) -> bool {
    let letters = |path| name_of(path).iter().filter(|byte| !byte.is_ascii_digit());
    letters(left).eq(letters(right))
}

/// It is the same for all the paths that could be one log at different ages.
pub(super) fn family_of(path: &Path) -> PathBuf {
    let letters: Vec<_> = name_of(path).iter().copied().filter(|it| !is_in_number(it)).collect();
    path.with_file_name(OsStr::from_bytes(&letters))
}

/// The last number in a name if it is a count of rotations and not a date, or else 0.
pub(super) fn rotations_of(path: &Path) -> u32 {
    let mut numbers = name_of(path).rsplit(|byte| !byte.is_ascii_digit());
    let digits = numbers.find(|it| !it.is_empty()).filter(|it| it.len() < 4 && it[0] != b'0');
    digits.and_then(|it| str::from_utf8(it).ok()?.parse().ok()).unwrap_or(0)
}

fn earlier_names(name: &[u8]) -> impl Iterator<Item = (Vec<u8>, Naming)> {
    let name = COMPRESSED.iter().find_map(|it| name.strip_suffix(it.as_bytes())).unwrap_or(name);
    let extension = name.iter().rposition(|&byte| byte == b'.').unwrap_or(0);
    (1..name.len()).filter(|&at| SEPARATORS.contains(&name[at])).flat_map(move |at| {
        let (stem, suffix) = name.split_at(at);
        let naming = if is_number(suffix) { Naming::NumberAtEnd } else { Naming::OtherSuffix };
        let inner = name.get(at..extension).filter(|inner| is_number(inner));
        let inner =
            inner.map(|_| ([stem, &name[extension..]].concat(), Naming::NumberBeforeExtension));
        inner.into_iter().chain([(stem.to_vec(), naming)])
    })
}

/// A count, a date or a time.
fn is_number(text: &[u8]) -> bool {
    text.iter().all(is_in_number) && text.iter().any(u8::is_ascii_digit)
}

fn is_in_number(byte: &u8) -> bool {
    byte.is_ascii_digit() || SEPARATORS.contains(byte) || b"T:".contains(byte)
}

fn name_of(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}

#[cfg(test)]
mod tests {
    use super::Naming::*;
    use super::*;

    #[test]
    fn the_usual_names_of_rotated_files_lead_back_to_their_origin() {
        let mut origins = Origins::default();
        ["/a/app", "/a/app.log", "/a/0.log", "/b/0.log"]
            .iter()
            .for_each(|it| origins.insert(it.as_ref()));
        let cases = [
            ("/a/app.log.1", Some(("/a/app.log", NumberAtEnd))),
            ("/a/app.log-20240131.gz", Some(("/a/app.log", NumberAtEnd))),
            ("/b/0.log.20240131-235959", Some(("/b/0.log", NumberAtEnd))),
            ("/old/app.log.1", Some(("/a/app.log", NumberAtEnd))),
            ("/a/app-2024-01-31T23-59-59.000.log", Some(("/a/app.log", NumberBeforeExtension))),
            ("/a/0.log.old", Some(("/a/0.log", OtherSuffix))),
            ("/old/0.log.1", None),
            ("/a/apple.log.1", None),
            ("/a/0.log", None),
        ];
        for (path, source) in cases {
            let source = source.map(|(origin, naming)| (origin.into(), naming));
            assert_eq!(origins.source_of(path.as_ref(), true), source, "{path}");
        }
        assert_eq!(origins.source_of("/old/app.log.1".as_ref(), false), None);
    }
}
