//! The parser in made-up surroundings, for tests and for the fuzzer.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::syntax::{self, Location, Surroundings};
use super::{Plan, WRITE};

struct MadeUp;

impl Surroundings for MadeUp {
    fn include(&self, _: &Path, name: &str) -> Result<(PathBuf, Vec<u8>)> {
        match name {
            "depth.inc" => Ok((name.into(), "iodepth=8".into())),
            "itself.inc" => Ok((name.into(), "include itself.inc".into())),
            _ => bail!("cannot include {name:?}"),
        }
    }

    /// Each top folder is a filesystem, and `existing` has 1 MiB.
    fn locate(&self, path: &Path) -> Result<Location> {
        let folder = PathBuf::from_iter(path.parent().into_iter().flatten().take(1));
        let filesystem =
            folder.as_os_str().as_encoded_bytes().iter().map(|&it| u64::from(it)).sum();
        let size = if path.ends_with("existing") { 1 << 20 } else { 0 };
        Ok(Location { path: path.to_owned(), size, folder, filesystem })
    }

    fn files_under(&self, directory: &Path) -> Result<Vec<PathBuf>> {
        Ok(Vec::from(["existing", "empty", "below/existing"].map(|name| directory.join(name))))
    }

    fn variable(&self, name: &str) -> Option<String> {
        (name == "SIXTEEN").then(|| "16".to_owned())
    }

    fn keywords(&self) -> [(&'static str, u64); 3] {
        [("$pagesize", 4096), ("$mb_memory", 1000), ("$ncpus", 4)]
    }
}

pub fn parse(contents: &[u8]) -> Result<Plan> {
    let sections = syntax::sections_of_file("job.fio".as_ref(), contents, &MadeUp)?;
    Plan::new(&[Vec::new(), sections], &[], &MadeUp)
}

/// Whether `contents` is a job file. Panics if its plan breaks what the runner relies on, or if a
/// message could control a terminal.
pub fn exercise(contents: &[u8]) -> bool {
    let is_harmless = |text: &String| !text.chars().any(|c| c.is_control() && c != '\n');
    let plan = match parse(contents) {
        Ok(plan) => plan,
        Err(error) => {
            assert!(is_harmless(&format!("{error:#}")), "{error:?}");
            return false;
        }
    };
    assert!(plan.notes.iter().all(is_harmless));
    for stage in &plan.stages {
        for instance in &stage.instances {
            let job = &instance.job;
            assert!(job.depth() > 0 && job.least_size() > 0);
            assert!(job.runtime.is_some() || !job.time_based);
            assert!(instance.places.last().is_some_and(|&place| place < stage.places.len()));
            for extent in &instance.extents {
                let file = &stage.files[extent.file];
                assert!(job.most_size() <= extent.len);
                assert!(file.padding + extent.start + extent.len <= file.blocks * file.block_size);
                let written =
                    [file.padding + extent.start, job.sizes[WRITE].least, job.step(WRITE)];
                let is_whole_blocks = written.iter().all(|it| it.is_multiple_of(file.block_size));
                assert!(is_whole_blocks || !job.writes());
            }
        }
    }
    true
}
