//! The batches on stdout, where a run that was cut short can have left half a line.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};

use anyhow::Result;
use blockyard::stream::MAX_PUSH_BYTES;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_getfl};

use super::lines::Lines;

/// `PIPE_BUF`: a pipe takes a write of up to this size whole or not at all.
const ATOMIC_BYTES: usize = 4096;

const CHUNK_BYTES: usize = 256 << 10;

pub struct Stdout {
    file: File,
    kind: std::fs::FileType,
    /// Whole lines only.
    buffer: Vec<u8>,
    has_written: bool,
}

impl Stdout {
    pub fn new() -> io::Result<Self> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        Ok(Self {
            kind: file.metadata()?.file_type(),
            file,
            buffer: Vec::new(),
            has_written: false,
        })
    }

    /// Gives the number of lines whose blocks are gone. `is_replay` says that an earlier run may
    /// have written a part of this batch.
    pub fn write(&mut self, lines: &Lines<'_>, is_replay: bool) -> Result<u64> {
        if !std::mem::replace(&mut self.has_written, true) {
            self.end_half_line(lines, is_replay)?;
        }
        let lost = lines.for_each(|line| self.write_line(line))?;
        self.flush()?;
        if lines.is_kept && self.kind.is_file() {
            self.file.sync_data().map_err(explain)?;
        }
        Ok(lost)
    }

    fn end_half_line(&mut self, lines: &Lines<'_>, is_replay: bool) -> Result<()> {
        let mut ending = None;
        match self.kind.is_file().then(|| self.half_line()) {
            Some(Ok(half)) if half.is_empty() => {}
            Some(Ok(half)) => {
                // Its own rest makes it a repeated line, where a newline would make it a wrong one.
                if is_replay {
                    lines.for_each(|line| {
                        ending =
                            ending.take().or_else(|| line.strip_prefix(&half[..]).map(Vec::from));
                        Ok(())
                    })?;
                }
                ending.get_or_insert_default();
            }
            // What was written cannot be seen, so a line that may be there is ended.
            _ if is_replay && self.kind.is_fifo() => {
                lines.for_each(|line| {
                    ending = ending.take().or((line.len() >= ATOMIC_BYTES).then(Vec::new));
                    Ok(())
                })?;
            }
            _ => ending = (is_replay && !self.kind.is_char_device()).then(Vec::new),
        }
        Ok(ending.map_or(Ok(()), |ending| self.write_line(&ending))?)
    }

    /// What lies between the file's last newline and the place of the next write.
    fn half_line(&self) -> io::Result<Vec<u8>> {
        let end = match fcntl_getfl(&self.file)?.contains(OFlags::APPEND) {
            true => self.file.metadata()?.len(),
            false => (&self.file).stream_position()?,
        };
        let (mut half, mut start) = (Vec::new(), end);
        while start > 0 && half.len() <= MAX_PUSH_BYTES {
            let mut chunk = vec![0; start.min(half.len().max(ATOMIC_BYTES) as u64) as usize];
            start -= chunk.len() as u64;
            // A shell opens it for writing only.
            File::open("/proc/self/fd/1")?.read_exact_at(&mut chunk, start)?;
            let newline = chunk.iter().rposition(|&byte| byte == b'\n');
            half = [&chunk[newline.map_or(0, |at| at + 1)..], &half].concat();
            if newline.is_some() {
                break;
            }
        }
        Ok(half)
    }

    fn write_line(&mut self, line: &[u8]) -> io::Result<()> {
        let most = if self.kind.is_fifo() { ATOMIC_BYTES } else { CHUNK_BYTES };
        if self.buffer.len() + line.len() >= most {
            self.flush()?;
        }
        self.buffer.extend_from_slice(line);
        self.buffer.push(b'\n');
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut rest = &self.buffer[..];
        while !rest.is_empty() {
            match self.file.write(rest) {
                Ok(0) => return Err(explain(io::ErrorKind::WriteZero.into())),
                Ok(len) => rest = &rest[len..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // Another process that shares it can make it non-blocking.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let _ = poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None);
                }
                Err(error) => return Err(explain(error)),
            }
        }
        self.buffer.clear();
        Ok(())
    }
}

fn explain(cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("cannot write to stdout: {cause}"))
}
