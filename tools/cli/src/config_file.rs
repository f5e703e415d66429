//! `--config FILE`: the library's settings, in TOML.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use blockyard::Config;
use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::de::{DeTable, Error};

use crate::output::printable;
use crate::size;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// These are about a store that is kept, and would make a temporary one outlive its command.
const KEPT_STORE_KEYS: [&str; 7] = [
    "persistent",
    "cache",
    "write_budget",
    "create_if_missing",
    "lock_timeout",
    "retire_dirs",
    "read_only",
];

/// A file's settings. Its directories are apart, because `--dir` replaces them.
#[derive(Clone)]
pub struct ConfigFile {
    pub dirs: Vec<PathBuf>,
    pub has_quota: bool,
    pub for_kept_store: Config,
    pub for_temporary_store: Config,
}

impl ConfigFile {
    pub fn read(path: PathBuf) -> Result<Self, String> {
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| format!("cannot read it: {error}"))?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(format!("it is larger than {}", size::show(MAX_FILE_BYTES)));
        }
        Self::parse(&text).map_err(|error| describe(&error, &text))
    }

    fn parse(text: &str) -> Result<Self, Error> {
        let mut table = DeTable::parse(text)?;
        // A service's own file must serve, and a command has nowhere to publish metrics.
        table.get_mut().remove("metrics");
        let dirs = table.get_ref().get("dirs").cloned();
        let has_quota = table.get_ref().contains_key("disk_quota");
        let mut without = |keys: &[&str]| {
            keys.iter().for_each(|key| drop(table.get_mut().remove(*key)));
            Config::deserialize(table.clone().into_deserializer())
        };
        drop(without(&[])?);
        Ok(Self {
            dirs: dirs.map_or(Ok(Vec::new()), |dirs| Vec::deserialize(dirs.into_deserializer()))?,
            has_quota,
            for_kept_store: without(&["dirs"])?,
            for_temporary_store: without(&KEPT_STORE_KEYS)?,
        })
    }
}

/// The parser's own report would show the file's text unescaped.
fn describe(error: &Error, text: &str) -> String {
    let message = printable(error.message());
    let place = error.span().filter(|span| *span != (0..0)).and_then(|it| text.get(..it.start));
    let Some(before) = place else { return message.into_owned() };
    let index = before.matches('\n').count();
    let line = String::from_iter(text.lines().nth(index).unwrap_or("").trim().chars().take(100));
    format!("line {}, `{}`: {message}", index + 1, printable(&line))
}
