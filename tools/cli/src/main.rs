//! `blockyard`: the command line of the blockyard block store.

mod bench;
mod commands;
mod config_file;
mod copy;
mod describe;
mod modes;
mod output;
mod progress;
mod size;
mod stdio;
mod store;
mod time;
mod tree;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use nix::sys::signal::{SigSet, Signal};

/// A block store for Linux: immutable blocks of bytes, by id, on local disks
#[derive(Parser)]
#[command(name = "blockyard", version, max_term_width = 100, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

const EXAMPLES: &str = "\
Examples:
  blockyard bench                        Measure this host, on a temporary store
  blockyard import --dir store photos    Store a tree of files
  blockyard export --dir store restored  Write it out again
  blockyard get --help                   The options and examples of one command";

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::tell(format_args!("{error:#}"));
            // That is fio's status after a signal.
            if error.is::<bench::signals::Interrupted>() { 128.into() } else { ExitCode::FAILURE }
        }
    }
}

fn run() -> anyhow::Result<()> {
    // A write past `ulimit -f` then fails like any other. Every later thread inherits this.
    SigSet::from(Signal::SIGXFSZ).thread_block()?;
    let mut arguments = Vec::from_iter(std::env::args_os());
    let is_named_fio = arguments.first().is_some_and(|name| Path::new(name).ends_with("fio"));
    if is_named_fio {
        arguments.splice(..1, ["blockyard", "bench"].map(OsString::from));
    }
    if arguments.get(1).is_some_and(|command| command == "bench") {
        let (given, mut command) = (arguments.split_off(2), Cli::command());
        command.build();
        let bench = command.find_subcommand("bench").expect("it is one of the commands");
        arguments.extend(bench::arguments::normalize(given, bench)?);
    }
    match Cli::try_parse_from(arguments) {
        Ok(cli) => cli.command.run(Cli::command(), is_named_fio),
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => Ok(help.print().map_err(output::stdout_error)?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_shows_an_example_of_itself() {
        Cli::command().debug_assert();
        for command in Cli::command().get_subcommands_mut() {
            let example = format!("blockyard {}", command.get_name());
            let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(examples.contains(&example), "{example}");
        }
    }
}
