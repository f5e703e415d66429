//! Streaming one block in or out, in constant memory.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use blockyard::blocking::{BlockReader, Engine};
use blockyard::{BlockId, PutOptions};
use indicatif::ProgressBar;

use crate::stdio::Blocking;

const READ_BYTES: usize = 128 << 10;

/// Twice the longest tick of the clock from which files get their times.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// Stores the rest of `source` and returns its size. A failure leaves any older block in place.
///
/// A regular file must still be as it was when `opened`.
pub fn into_block(
    engine: &Engine,
    id: &BlockId,
    (source, opened): (&File, &Metadata),
    options: PutOptions,
    bar: &ProgressBar,
) -> io::Result<u64> {
    if opened.is_file() {
        outwait_tick(opened);
    }
    let mut writer = engine.writer(id, options)?;
    let mut reader = BufReader::with_capacity(READ_BYTES, Blocking(source));
    let size = io::copy(&mut reader, &mut bar.wrap_write(&mut writer))?;
    if opened.is_file() && has_changed(source, opened)? {
        return Err(io::Error::other("it changed while it was being read"));
    }
    writer.commit()?;
    Ok(size)
}

/// A write in the same tick as the last change leaves the file's times as they are.
fn outwait_tick(file: &Metadata) {
    let changed = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
    if let Ok(now) = UNIX_EPOCH.elapsed() {
        thread::sleep(CLOCK_TICK.saturating_sub(now.abs_diff(changed)));
    }
}

/// Of a file that has been read to its end.
fn has_changed(mut file: &File, opened: &Metadata) -> io::Result<bool> {
    let state =
        |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec());
    // A network filesystem may give old attributes, so where the file ended counts too. Those in
    // /proc and /sys, which have no blocks, never end at their size.
    let has_size = opened.blocks() > 0 && opened.len() > 0;
    let ended_elsewhere = has_size && file.stream_position().is_ok_and(|end| end != opened.len());
    Ok(ended_elsewhere || state(&file.metadata()?) != state(opened))
}

/// Writes the reader's next `length` bytes to `sink`. Each has passed its checksum by then.
pub fn out_of_block(
    reader: &mut BlockReader,
    mut length: u64,
    sink: &mut impl Write,
    bar: &ProgressBar,
) -> io::Result<()> {
    while length > 0 {
        let mut chunk = reader.next_chunk()?.ok_or(io::ErrorKind::UnexpectedEof)?;
        chunk.truncate(length as usize);
        sink.write_all(&chunk)?;
        length -= chunk.len() as u64;
        bar.inc(chunk.len() as u64);
    }
    sink.flush()
}
