//! Reading job files from the real world.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use super::job::syntax::{self, MAX_TEXT_BYTES, Section, Surroundings};
use super::job::{Plan, options};
use crate::stdio::Blocking;

/// The workload that runs when no job is given.
const BUILT_IN: &str = include_str!("../../jobs/quick.fio");

struct Host;

/// Options as they were given on the command line, in order.
pub type Options = Vec<(String, Option<String>)>;

/// Our own options alone make no job: they apply to the built-in ones.
pub fn is_built_in(files: &[PathBuf], given: &Options) -> bool {
    files.is_empty() && given.iter().all(|(name, _)| options::is_among(name, options::EXTRAS))
}

pub fn plan(files: &[PathBuf], mut given: Options, chosen: &[String]) -> Result<Plan> {
    let mut sources = Vec::new();
    if is_built_in(files, &given) {
        sources.push(syntax::sections_of_file("quick.fio".as_ref(), BUILT_IN.as_bytes(), &Host)?);
    } else if files.is_empty() && given.iter().all(|(name, _)| name != "name") {
        given.insert(0, ("name".to_owned(), Some("job".to_owned())));
    }
    sources.insert(0, syntax::sections_of_options(given));
    for file in files {
        sources.push(sections_of(file)?);
    }
    Plan::new(&sources, chosen, &Host)
}

fn sections_of(path: &Path) -> Result<Vec<Section>> {
    let contents =
        if path == "-" { read(Blocking(io::stdin())) } else { File::open(path).and_then(read) };
    let contents = contents.with_context(|| format!("cannot read the job file {path:?}"))?;
    syntax::sections_of_file(path, &contents, &Host)
}

/// One byte more than is allowed, at most, so that the parser can tell.
fn read(source: impl Read) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    source.take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut contents)?;
    Ok(contents)
}

impl Surroundings for Host {
    /// As in fio, the working directory comes before the including file's.
    fn include(&self, from: &Path, name: &str) -> Result<(PathBuf, Vec<u8>)> {
        let path = if Path::new(name).exists() { name.into() } else { from.with_file_name(name) };
        let cannot = || format!("cannot include {name:?}");
        ensure!(path.metadata().with_context(cannot)?.is_file(), "{name:?} is not a regular file");
        let contents = File::open(&path).and_then(read).with_context(cannot)?;
        Ok((path, contents))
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
    plan(&[], options.split(' ').map(split).collect(), &[]).unwrap()
}
