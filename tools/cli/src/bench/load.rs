//! Reading job files from the real world.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::job::syntax::{self, Location, MAX_TEXT_BYTES, Section, Surroundings};
use super::job::{MAX_FILES, Plan, names};
use super::place::Place;
use crate::stdio::Blocking;

/// The workload that runs when no job is given.
const BUILT_IN: &str = include_str!("../../jobs/quick.fio");

struct Host<'a> {
    place: &'a Place,
    /// The built-in jobs mean no file that the working directory happens to have.
    is_built_in: bool,
}

/// Options as they were given on the command line, in order.
pub type Options = Vec<(String, Option<String>)>;

/// Our own options alone make no job: they apply to the built-in ones.
pub fn is_built_in(files: &[PathBuf], given: &Options) -> bool {
    files.is_empty() && given.iter().all(|(name, _)| names::is_among(name, names::EXTRAS))
}

pub fn plan(
    files: &[PathBuf],
    mut given: Options,
    chosen: &[String],
    place: &Place,
) -> Result<Plan> {
    let (host, mut sources) = (Host { place, is_built_in: is_built_in(files, &given) }, Vec::new());
    if host.is_built_in {
        sources.push(syntax::sections_of_file("quick.fio".as_ref(), BUILT_IN.as_bytes(), &host)?);
    } else if files.is_empty() && given.iter().all(|(name, _)| name != "name") {
        given.insert(0, ("name".to_owned(), Some("job".to_owned())));
    }
    sources.insert(0, syntax::sections_of_options(given));
    for file in files {
        sources.push(sections_of(file, &host)?);
    }
    Plan::new(&sources, chosen, &host)
}

fn sections_of(path: &Path, host: &Host) -> Result<Vec<Section>> {
    let contents =
        if path == "-" { read(Blocking(io::stdin())) } else { File::open(path).and_then(read) };
    let contents = contents.with_context(|| format!("cannot read the job file {path:?}"))?;
    syntax::sections_of_file(path, &contents, host)
}

/// One byte more than is allowed, at most, so that the parser can tell.
fn read(source: impl Read) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    source.take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut contents)?;
    Ok(contents)
}

impl Surroundings for Host<'_> {
    /// As in fio, the working directory comes before the including file's.
    fn include(&self, from: &Path, name: &str) -> Result<(PathBuf, Vec<u8>)> {
        let path = if Path::new(name).exists() { name.into() } else { from.with_file_name(name) };
        let cannot = || format!("cannot include {name:?}");
        ensure!(path.metadata().with_context(cannot)?.is_file(), "{name:?} is not a regular file");
        let contents = File::open(&path).and_then(read).with_context(cannot)?;
        Ok((path, contents))
    }

    fn locate(&self, path: &Path) -> Result<Location> {
        match self.place.0.first().filter(|_| self.is_built_in) {
            Some(folder) => {
                Ok(Location { path: path.into(), folder: folder.clone(), ..Location::default() })
            }
            None => self.place.locate(path),
        }
    }

    fn files_under(&self, directory: &Path) -> Result<Vec<PathBuf>> {
        let entries = WalkDir::new(directory).sort_by_file_name().into_iter();
        let files = entries.filter(|it| it.as_ref().map_or(true, |it| it.file_type().is_file()));
        let paths = files.take(MAX_FILES as usize + 1).map(|it| Ok(it?.into_path()));
        paths.collect::<Result<_>>().with_context(|| format!("cannot list {directory:?}"))
    }

    fn variable(&self, name: &str) -> Option<String> {
        env::var(name).ok()
    }

    fn keywords(&self) -> [(&'static str, u64); 3] {
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        [
            ("$pagesize", rustix::param::page_size() as u64),
            ("$mb_memory", installed_memory() >> 20),
            ("$ncpus", cpus as u64),
        ]
    }
}

pub fn installed_memory() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram.saturating_mul(system.mem_unit.into())
}

/// The plan of one command line, such as `rw=read size=1m`.
#[cfg(test)]
pub fn plan_of(options: &str) -> Plan {
    let split = |option: &str| match option.split_once('=') {
        Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
        None => (option.to_owned(), None),
    };
    plan(&[], options.split(' ').map(split).collect(), &[], &Place(Vec::new())).unwrap()
}
