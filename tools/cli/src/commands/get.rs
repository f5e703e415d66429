use std::io::{self, IsTerminal, Seek, SeekFrom};

use anyhow::{Context, Result};
use blockyard::BlockId;
use indicatif::ProgressBar;
use rustix::fs::{FileType, Mode, fchmod, fstat};

use crate::modes::{Modes, narrowed};
use crate::size::ByteRange;
use crate::store::StoreArgs;
use crate::{copy, output, progress};

/// Write a block, or a range of it, to stdout
///
/// Every byte has passed its checksum before it is written. At damage the output stops short and
/// the command fails. If stdout is a file, it is first made as private as the block's source was.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard get --dir store report > report.pdf
  blockyard get --dir store photos.tar --range 1MiB..2MiB | sha256sum")]
pub struct Args {
    /// The block's id
    id: BlockId,

    /// Only the bytes from START up to, but without, END; either may be left out
    #[arg(long, value_name = "START..END")]
    range: Option<ByteRange>,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { id, range, store }: Args) -> Result<()> {
    store.read(|engine| {
        let mut reader =
            engine.reader(&id)?.with_context(|| format!("there is no block {id:?}"))?;
        let range = range.unwrap_or_default().within(reader.size())?;
        reader.seek(SeekFrom::Start(range.start))?;
        let length = range.end - range.start;
        let bar = match io::stdout().is_terminal() {
            true => ProgressBar::hidden(),
            false => progress::bytes("get", Some(length)),
        };
        if let Err(error) = hide_stdout(&Modes::of_metadata(reader.metadata())) {
            output::tell(format_args!("warning: cannot make stdout as private as {id:?}: {error}"));
        }
        Ok(copy::out_of_block(&mut reader, length, &mut output::stdout(), &bar)?)
    })
}

/// The shell has made the file, without knowing what it would hold.
fn hide_stdout(source: &Modes) -> io::Result<()> {
    let existing = fstat(io::stdout())?.st_mode;
    // A file that is executable shows no more for it.
    let mode = narrowed(existing, source.effective() | 0o111);
    if FileType::from_raw_mode(existing).is_file() && mode != existing {
        fchmod(io::stdout(), Mode::from_raw_mode(mode))?;
    }
    Ok(())
}
