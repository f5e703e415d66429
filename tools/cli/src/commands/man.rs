use std::io::Write;

use anyhow::Result;
use clap_mangen::Man;

use crate::output::Stdout;

/// Print the manual page, with every command
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard man | man -l -
  blockyard man > ~/.local/share/man/man1/blockyard.1")]
pub struct Args {}

pub fn run(program: clap::Command) -> Result<()> {
    let mut program = program.disable_help_subcommand(true);
    program.build();
    let (whole, mut page) = (Man::new(program.clone()), Vec::new());
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    whole.render_options_section(&mut page)?;
    for command in program.get_subcommands() {
        let (man, mut sections) = (Man::new(command.clone()), Vec::new());
        man.render_synopsis_section(&mut sections)?;
        man.render_description_section(&mut sections)?;
        man.render_options_section(&mut sections)?;
        writeln!(page, ".SH {}", command.get_name().to_uppercase())?;
        page.extend(String::from_utf8(sections)?.replace("\n.SH ", "\n.SS ").bytes());
    }
    Ok(Stdout.write_all(&page)?)
}
