//! A glob pattern, and the paths that it matches.

use std::ffi::OsStr;
use std::fs::{self, DirEntry};
use std::io;
use std::path::{Component, Path, PathBuf};

use glob::MatchOptions;

use crate::{Error, Result};

const AS_IN_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// It walks the directories itself, because `glob::glob` passes over names that are not UTF-8, and
/// follows loops of symbolic links.
#[derive(Clone)]
pub(super) struct Pattern {
    absolute: PathBuf,
    parts: Vec<Part>,
}

#[derive(Clone)]
enum Part {
    Literal(PathBuf),
    Wildcard(glob::Pattern),
    /// `**`, which enters neither hidden directories nor symbolic links.
    AnyDepth,
}

/// Is told each path that matches, or a directory that cannot be listed. It returns whether to go on.
pub(super) type Visit<'a> = dyn FnMut(PathBuf, io::Result<()>) -> bool + 'a;

impl Pattern {
    pub fn new(text: &str) -> Result<Self> {
        let refuse = |why: &str| Error::invalid_config(format!("the pattern {text:?} {why}"));
        if Path::new(text).file_name().is_none() || text.ends_with('/') {
            return Err(refuse("names no file; `*` stands for all those of a directory"));
        }
        let base = match Path::new(text).is_absolute() {
            true => PathBuf::new(),
            false => std::env::current_dir().map_err(|it| Error::io("find the directory", it))?,
        };
        let literal = |name: Component<'_>| Part::Literal(name.as_os_str().into());
        let mut parts: Vec<_> = base.components().map(literal).collect();
        for component in Path::new(text).components().filter(|it| *it != Component::CurDir) {
            match &*component.as_os_str().to_string_lossy() {
                "**" if matches!(parts.last(), Some(Part::AnyDepth)) => {}
                "**" => parts.push(Part::AnyDepth),
                name if name.contains(['*', '?', '[']) => match glob::Pattern::new(name) {
                    Ok(wildcard) => parts.push(Part::Wildcard(wildcard)),
                    Err(cause) => return Err(refuse(&format!("is malformed: {}", cause.msg))),
                },
                _ => parts.push(literal(component)),
            }
        }
        if matches!(parts.last(), Some(Part::AnyDepth)) {
            return Self::new(&format!("{text}/*"));
        }
        Ok(Self { absolute: base.join(text).components().collect(), parts })
    }

    pub fn as_path(&self) -> &Path {
        &self.absolute
    }

    pub fn matches(&self, path: &Path) -> bool {
        matches(&self.parts, &path.iter().collect::<Vec<_>>())
    }

    /// A path whose last parts are literal is visited even if it does not exist.
    pub fn expand(&self, visit: &mut Visit<'_>) {
        expand(&self.parts, PathBuf::new(), visit);
    }
}

impl Part {
    fn matches(&self, name: &OsStr) -> bool {
        match self {
            Self::Literal(literal) => literal == name,
            Self::Wildcard(it) => it.matches_with(&name.to_string_lossy(), AS_IN_A_SHELL),
            Self::AnyDepth => !name.as_encoded_bytes().starts_with(b"."),
        }
    }
}

fn matches(parts: &[Part], names: &[&OsStr]) -> bool {
    match (parts, names) {
        ([any @ Part::AnyDepth, rest @ ..], [name, deeper @ ..]) => {
            matches(rest, names) || (any.matches(name) && matches(parts, deeper))
        }
        ([part, rest @ ..], [name, deeper @ ..]) => part.matches(name) && matches(rest, deeper),
        _ => parts.is_empty() && names.is_empty(),
    }
}

fn expand(parts: &[Part], path: PathBuf, visit: &mut Visit<'_>) -> bool {
    let (part, rest) = match parts {
        [] => return visit(path, Ok(())),
        [Part::Literal(name), rest @ ..] => return expand(rest, path.join(name), visit),
        [part, rest @ ..] => (part, rest),
    };
    let is_any_depth = matches!(part, Part::AnyDepth);
    let is_wanted = |entry: &DirEntry| {
        let is_dir = || entry.file_type().is_ok_and(|kind| kind.is_dir());
        part.matches(&entry.file_name()) && (!is_any_depth || is_dir())
    };
    // An entry keeps its directory open, so none is held on the way down.
    let paths: Vec<_> = match list(&path) {
        Ok(entries) => entries.into_iter().filter(is_wanted).map(|entry| entry.path()).collect(),
        Err(error) => return visit(path, Err(error)),
    };
    match is_any_depth {
        true => expand(rest, path, visit) && paths.into_iter().all(|it| expand(parts, it, visit)),
        false => paths.into_iter().all(|path| expand(rest, path, visit)),
    }
}

pub(super) fn list(dir: &Path) -> io::Result<Vec<DirEntry>> {
    fs::read_dir(dir)?.collect()
}
