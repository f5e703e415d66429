use std::io::Write;

use anyhow::Result;
use clap_complete::Shell;

use crate::output::Stdout;

/// Print a shell's script for completing commands and options
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard completions bash > ~/.local/share/bash-completion/completions/blockyard
  blockyard completions fish | source")]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(Args { shell }: Args, mut program: clap::Command) -> Result<()> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut program, "blockyard", &mut script);
    Ok(Stdout.write_all(&script)?)
}
