//! The files that jobs name, and the part of each that a job uses.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::options::{MAX_FILES, in_directory};
use super::syntax::{Location, Surroundings};
use super::values::MAX_NUMBER;
use super::{Amount, IoEngine, Job};

/// Each of these takes a bit of memory in a random map, or in the list of what is laid out.
pub(super) const MAX_BLOCKS: u64 = 1 << 34;
const MAX_NAME_BYTES: usize = 4096;

/// The bytes of a file that one instance of a job works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    /// An index into its stage's files. Until there is a stage, it is one into [`Files`].
    pub file: usize,
    pub start: u64,
    pub len: u64,
}

/// The files of all jobs. As in fio, each has grown to what the jobs so far need.
#[derive(Default)]
pub(super) struct Files {
    pub list: Vec<Location>,
    by_path: HashMap<PathBuf, usize>,
    extents: u64,
    mapped_blocks: u64,
}

impl Files {
    /// The extents of one of a job's `numjobs` instances. As in fio, default names come from the
    /// `section`, whatever the job's `name` says.
    pub fn assign(
        &mut self,
        job: &Job,
        (section, copy): (&str, u64),
        surroundings: &dyn Surroundings,
    ) -> Result<Vec<Extent>> {
        let mut named = job.filenames.clone();
        if let Some(directory) = &job.opendir {
            for path in surroundings.files_under(directory)? {
                let size = surroundings.locate(&path)?.size;
                named.extend((size >= job.most_size()).then_some(path));
            }
            ensure!(!named.is_empty(), "{directory:?} has no file as large as the block size");
        }
        let count = match named.len() as u64 {
            0 => job.nrfiles.unwrap_or(1),
            named => job.nrfiles.map_or(named, |asked| asked.min(named)),
        };
        self.extents += count;
        ensure!(self.extents <= MAX_FILES, "the jobs use more than {MAX_FILES} files");
        let mut extents = Vec::new();
        for number in 0..count {
            let path = match named.get(number as usize) {
                Some(path) => path.clone(),
                None => default_path(job, section, copy, number)?,
            };
            let file = self.find_or_add(job, &path, surroundings)?;
            let start = self.start(job, file, copy);
            let len = self.length(job, file, start, (number, count))?;
            ensure!(start + len <= MAX_NUMBER, "its file would end past 1 PiB");
            ensure!(len >= job.most_size(), "a file of {len} bytes is smaller than its block size");
            self.mapped_blocks += if job.uses_map() { len / job.least_size() } else { 0 };
            ensure!(
                self.mapped_blocks <= MAX_BLOCKS,
                "the random maps are too large; use norandommap"
            );
            self.list[file].size = self.list[file].size.max(start + len);
            extents.push(Extent { file, start, len });
        }
        Ok(extents)
    }

    fn find_or_add(
        &mut self,
        job: &Job,
        path: &Path,
        surroundings: &dyn Surroundings,
    ) -> Result<usize> {
        let location = match job.ioengine {
            IoEngine::Null => Location { path: path.to_owned(), ..Location::default() },
            _ => surroundings.locate(path)?,
        };
        Ok(*self.by_path.entry(location.path.clone()).or_insert_with(|| {
            self.list.push(location);
            self.list.len() - 1
        }))
    }

    fn start(&self, job: &Job, file: usize, copy: u64) -> u64 {
        let (known, amounts) = (self.list[file].size, [job.offset, job.offset_increment]);
        let [offset, increment] = amounts.map(|it| it.map_or(0, |it| it.of(known)));
        let is_aligned = amounts.iter().any(|it| matches!(it, Some(Amount::Percent(_))));
        let alignment = if is_aligned { job.offset_align.unwrap_or(job.least_size()) } else { 1 };
        let start = (offset + copy * increment).next_multiple_of(alignment);
        if job.file_append { known } else { start }
    }

    /// The length of the extent in file `number` of a job's `count`.
    fn length(
        &self,
        job: &Job,
        file: usize,
        start: u64,
        (number, count): (u64, u64),
    ) -> Result<u64> {
        let Location { size: known, ref path, .. } = self.list[file];
        let end = match (job.filesize, job.size_bytes()) {
            (Some((least, most)), _) if (least..=most).contains(&known) => known,
            (Some((least, most)), _) => {
                let mut hasher = DefaultHasher::new();
                (file, job.seed).hash(&mut hasher);
                let steps = (most - least) / job.least_size();
                least + hasher.finish() % (steps + 1) * job.least_size()
            }
            (None, Some(size)) => {
                let gets_extra = number < size % count / job.least_size();
                let len = size / count + if gets_extra { job.least_size() } else { 0 };
                // fio's last operation in a row may pass `size`, if the file goes on.
                let whole = len.next_multiple_of(job.least_size());
                let passes = !job.is_random && job.least_size() == job.most_size();
                start + if passes && start + whole <= known { whole } else { len }
            }
            (None, None) if known > 0 => known,
            (None, None) if job.time_based && !job.uses_blocks() => start + job.most_size(),
            (None, None) => bail!("it needs a size in bytes, since {path:?} is missing or empty"),
        };
        let len = end.checked_sub(start).context("its offset is past the end of its file")?;
        Ok(match job.size {
            Some(part @ Amount::Percent(..100)) => {
                part.of(end).min(len) / job.least_size() * job.least_size()
            }
            _ => len,
        })
    }
}

fn default_path(job: &Job, section: &str, copy: u64, number: u64) -> Result<PathBuf> {
    let format = &job.filename_format;
    let length = format.len() + format.matches("$jobname").count() * section.len();
    ensure!(length <= MAX_NAME_BYTES, "its files' names are over {MAX_NAME_BYTES} bytes long");
    let numbered = format.replace("$jobnum", &copy.to_string()).replace("$clientuid", "");
    let name = numbered.replace("$filenum", &number.to_string()).replace("$jobname", section);
    Ok(in_directory(job.directories.iter().cycle().nth(copy as usize), &name))
}
