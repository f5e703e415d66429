//! The flags that every command shares, and an engine's life within one command.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use blockyard::blocking::Engine;
use blockyard::limits::{MAX_SHARDS, MIN_MEMORY_BYTES};
use blockyard::{Compression, Config, IoMode, Stats, SyncMode};
use clap::builder::{PathBufValueParser, RangedU64ValueParser, TypedValueParser};

use crate::config_file::ConfigFile;
use crate::{output, size};

#[derive(clap::Args)]
#[command(next_help_heading = "Store options")]
pub struct StoreArgs {
    /// A TOML file of the library's settings, which the other options override
    #[arg(long = "config", value_name = "FILE")]
    #[arg(value_parser = PathBufValueParser::new().try_map(ConfigFile::read))]
    config_file: Option<ConfigFile>,

    /// A directory of the store; repeat it for each disk
    #[arg(long = "dir", value_name = "DIR")]
    dirs: Vec<PathBuf>,

    /// The number of shards, each a thread [default: one per CPU]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_SHARDS as u64))]
    shards: Option<usize>,

    /// The budget for blocks in memory, such as 64MiB [default: a quarter of the memory limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_budget)]
    pub memory: Option<u64>,

    /// The most that the store's files may take, such as 100GiB [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub disk_quota: Option<u64>,

    /// Compress the blocks that are written; reading needs no option [default: none]
    #[arg(long, value_name = "CODEC", ignore_case = true)]
    compress: Option<Codec>,

    /// The I/O back end; auto takes io_uring where the host allows it [default: auto]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    io: Option<Io>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Io {
    Auto,
    #[value(alias = "io_uring")]
    Uring,
    Blocking,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Codec {
    None,
    Lz4,
    Zstd,
}

fn parse_budget(text: &str) -> Result<u64, String> {
    match size::parse(text)? {
        ..MIN_MEMORY_BYTES => Err(format!("it must be at least {}", size::show(MIN_MEMORY_BYTES))),
        bytes => Ok(bytes),
    }
}

impl StoreArgs {
    /// Every setting for a temporary store but its directories.
    pub fn config(&self) -> Config {
        self.override_settings(self.config_file.as_ref().map(|file| &file.for_temporary_store))
            .scratch()
    }

    pub fn has_quota(&self) -> bool {
        self.disk_quota.is_some() || self.config_file.as_ref().is_some_and(|file| file.has_quota)
    }

    pub fn has_dirs(&self) -> bool {
        !self.dirs().is_empty()
    }

    /// The directories given, or else the system's temporary one.
    pub fn dirs_or_temp(&self) -> Vec<PathBuf> {
        if self.has_dirs() { self.dirs().to_vec() } else { vec![std::env::temp_dir()] }
    }

    /// Runs `work` on the persistent store, opened read-only.
    pub fn read<T>(&self, work: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        with_engine(self.existing()?.read_only(true), work)
    }

    /// Runs `work` on the persistent store, which must exist. See [`with_engine`].
    pub fn open<T>(&self, work: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        with_engine(self.existing()?, work)
    }

    /// Runs `work` on the persistent store, which is created if need be. See [`with_engine`].
    pub fn open_or_create<T>(&self, work: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        with_engine(self.persistent()?, work)
    }

    /// The persistent store, which must exist.
    pub fn existing(&self) -> Result<Config> {
        Ok(self.persistent()?.create_if_missing(false))
    }

    /// A command succeeds only after its final flush, so it needs no other sync.
    fn persistent(&self) -> Result<Config> {
        ensure!(
            self.has_dirs(),
            "no store was named; give its directory with --dir, or as `dirs` in the --config file"
        );
        let config =
            self.override_settings(self.config_file.as_ref().map(|file| &file.for_kept_store));
        Ok(config.dirs(self.dirs()).persistent(SyncMode::OnFlush))
    }

    fn dirs(&self) -> &[PathBuf] {
        match &self.config_file {
            Some(file) if self.dirs.is_empty() => &file.dirs,
            _ => &self.dirs,
        }
    }

    fn override_settings(&self, from_file: Option<&Config>) -> Config {
        let io = self.io.map(|io| match io {
            Io::Auto => IoMode::Auto,
            Io::Uring => IoMode::Uring,
            Io::Blocking => IoMode::Blocking,
        });
        let config = io.into_iter().fold(from_file.cloned().unwrap_or_default(), Config::io);
        let compression = self.compress.map(|codec| match codec {
            Codec::None => Compression::None,
            Codec::Lz4 => Compression::Lz4,
            Codec::Zstd => Compression::Zstd,
        });
        let config = compression.into_iter().fold(config, Config::compression);
        let config = self.shards.into_iter().fold(config, Config::shards);
        let config = self.memory.into_iter().fold(config, Config::memory);
        self.disk_quota.into_iter().fold(config, Config::disk_quota)
    }
}

/// Opens an engine, runs `work`, and flushes and stops the engine whatever the outcome. `Ok` means
/// that every change to a persistent store is durable.
pub fn with_engine<T>(config: Config, work: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
    let engine = Engine::open(config)?;
    let outcome = warn_of_findings(&engine).and_then(|()| work(&engine));
    let flushed = engine.flush().context("the changes may not be on disk");
    let stopped = engine.stop().context("the store did not stop cleanly");
    match (outcome, flushed.and(stopped)) {
        (outcome, Ok(())) => outcome,
        (outcome, Err(unclean)) => {
            if let Some(error) = outcome.err().filter(|error| !output::is_closed_pipe(error)) {
                output::tell(format_args!("{error:#}"));
            }
            Err(unclean)
        }
    }
}

/// Opening repairs some faults, so the next command may not see them.
fn warn_of_findings(engine: &Engine) -> Result<()> {
    for finding in engine.stats()?.findings {
        output::tell(format_args!("warning: {finding}"));
    }
    Ok(())
}

/// How the engine reaches its files, such as "io_uring, O_DIRECT".
pub fn io_path(stats: &Stats) -> String {
    let caching = match stats.dirs.iter().filter(|dir| dir.direct_io).count() {
        0 => "page cache",
        direct if direct == stats.dirs.len() => "O_DIRECT",
        _ => "O_DIRECT in some directories",
    };
    format!("{}, {caching}", stats.io)
}

/// The total size of the blocks on disk.
pub fn block_bytes(stats: &Stats) -> u64 {
    stats.shards.iter().map(|shard| shard.disk_bytes).sum()
}
