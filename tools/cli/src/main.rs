//! `blockyard`: the command line of the blockyard block store.

mod bench;
mod commands;
mod config_file;
mod copy;
mod output;
mod progress;
mod size;
mod store;
mod time;
mod tree;

use std::process::ExitCode;

use clap::Parser;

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
    match Cli::parse().command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::tell(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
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
