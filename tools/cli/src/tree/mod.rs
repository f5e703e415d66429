//! Trees of files as blocks: what `import` and `export` share.

pub mod imported;
pub mod source;
pub mod target;
pub mod transfer;

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use blockyard::Stats;

/// A prefix as the folder that it stands for. It ends in a slash.
pub fn parse_prefix(text: &str) -> Result<String, &'static str> {
    let prefix = format!("{}/", text.strip_suffix('/').unwrap_or(text));
    target::SafePath::new(&prefix)
        .map_err(|_| "it must be a plain relative path, such as builds/7")?;
    Ok(prefix)
}

/// The open store's own folders, which a tree must neither be read from nor written to.
pub struct StoreFolders(Vec<(PathBuf, Metadata)>);

impl StoreFolders {
    pub fn of(stats: &Stats) -> io::Result<Self> {
        let folders = stats.dirs.iter().map(|dir| Ok((dir.path.clone(), dir.path.metadata()?)));
        folders.collect::<io::Result<_>>().map(Self)
    }

    /// Whether `dir` is one of them, by whatever path it was reached.
    pub fn contains(&self, dir: &Metadata) -> bool {
        self.0.iter().any(|(_, own)| (own.dev(), own.ino()) == (dir.dev(), dir.ino()))
    }

    /// Those that lie in `tree`.
    pub fn inside(&self, tree: &Path) -> io::Result<impl Iterator<Item = &PathBuf>> {
        let tree = tree.canonicalize()?;
        Ok(self.0.iter().map(|(path, _)| path).filter(move |path| path.starts_with(&tree)))
    }

    /// Fails if `tree`, which need not exist, lies in one of them.
    pub fn ensure_outside(&self, tree: &Path) -> Result<()> {
        let real = std::path::absolute(tree)?.ancestors().find_map(|it| it.canonicalize().ok());
        let is_inside =
            real.is_some_and(|real| self.0.iter().any(|(own, _)| real.starts_with(own)));
        ensure!(!is_inside, "{tree:?} is inside the store's own folder");
        Ok(())
    }
}
