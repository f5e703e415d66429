//! `blockyard`: the command line of the blockyard block store.

mod bench;
mod commands;
mod config_file;
mod copy;
mod modes;
mod output;
mod progress;
mod size;
mod stdio;
mod store;
mod time;
mod tree;

use std::process::ExitCode;

use clap::Parser;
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
            ExitCode::FAILURE
        }
    }
}

fn run() -> anyhow::Result<()> {
    // A write past `ulimit -f` then fails like any other. Every later thread inherits this.
    SigSet::from(Signal::SIGXFSZ).thread_block()?;
    match Cli::try_parse() {
        Ok(cli) => cli.command.run(),
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => Ok(help.print().map_err(output::stdout_error)?),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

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
