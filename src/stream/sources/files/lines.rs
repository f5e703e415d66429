//! Pushing one file's new lines, each block with the bookmark that follows it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::time::Instant;

use bytes::{Buf, Bytes};
use futures_lite::future::block_on;
use memchr::{memchr, memchr_iter, memrchr};
use rustix::buffer::spare_capacity;
use rustix::fs::SeekFrom;
use rustix::io::Errno;

use super::followed::Followed;
use crate::Error;
use crate::limits::MAX_METADATA_BYTES;
use crate::stream::deframer::{BYTE_ORDER_MARK, short_lines_len};
use crate::stream::framing::without_cr;
use crate::stream::{Framing, MAX_PUSH_BYTES, ReceiverSupervisor};

/// The end of a long line is looked for in steps of this size.
const SEARCH_BYTES: u64 = 256 << 10;

const CRLF_BYTES: usize = 2;

pub(super) enum Failure {
    /// `UnexpectedEof` stands for any sign that the file was truncated.
    Read(io::Error),
    Push(Error),
}

pub(super) struct LineReader<'a> {
    pub supervisor: &'a ReceiverSupervisor,
    pub followed: &'a mut Followed,
    pub file: &'a File,
    /// Where to stop.
    pub end: u64,
    /// Whether nothing more will be written, so that `end` also ends a line.
    pub is_complete: bool,
    /// When the other files' turn comes.
    pub deadline: Instant,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Read(error)
    }
}

impl LineReader<'_> {
    /// Returns `false` if the deadline came before the last whole line.
    pub fn read(&mut self) -> Result<bool, Failure> {
        while self.offset() < self.end && self.step()? {
            if Instant::now() > self.deadline {
                return Ok(self.offset() == self.end);
            }
        }
        Ok(true)
    }

    fn offset(&self) -> u64 {
        self.followed.bookmark.offset()
    }

    /// Without its ending, a line must leave room for that in a push.
    fn max_line_bytes(&self) -> usize {
        self.supervisor.max_record_bytes().min(MAX_PUSH_BYTES - CRLF_BYTES)
    }

    /// Returns `false` if only an unfinished line is left. That stays in the file, not in memory.
    fn step(&mut self) -> Result<bool, Failure> {
        let (offset, block_bytes) = (self.offset(), self.supervisor.max_block_bytes() as u64);
        if self.followed.searched < offset + block_bytes {
            let mut bytes = self.read_from(offset, block_bytes)?;
            if offset == 0 && bytes[0] == 0 {
                return self.skip_hole().map(|()| true);
            }
            if let Some(last) = memrchr(b'\n', &bytes) {
                bytes.truncate(last + 1);
                return self.push_lines(bytes.into()).map(|()| true);
            }
            self.followed.searched = offset + bytes.len() as u64;
        }
        let searched = self.followed.searched;
        let line_end = if searched < self.end {
            let bytes = self.read_from(searched, SEARCH_BYTES)?;
            let Some(newline) = memchr(b'\n', &bytes) else {
                self.followed.searched += bytes.len() as u64;
                return Ok(true);
            };
            searched + newline as u64 + 1
        } else if self.is_complete {
            self.end
        } else {
            return Ok(false);
        };
        if line_end - offset > (self.max_line_bytes() + BYTE_ORDER_MARK.len() + CRLF_BYTES) as u64 {
            return self.skip_line(line_end).map(|()| true);
        }
        let mut line = self.read_from(offset, line_end - offset)?;
        if offset == 0 && line == BYTE_ORDER_MARK {
            return self.push(Bytes::new(), line_end).map(|()| true);
        }
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        self.push_lines(line.into()).map(|()| true)
    }

    /// `lines` start at the offset. The rate limit may let only some through before the deadline.
    fn push_lines(&mut self, mut lines: Bytes) -> Result<(), Failure> {
        let (lines_end, limit) = (self.offset() + lines.len() as u64, self.max_line_bytes());
        if self.offset() == 0 && lines.starts_with(BYTE_ORDER_MARK) {
            lines.advance(BYTE_ORDER_MARK.len());
        }
        while !lines.is_empty() {
            let allowed = block_on(self.supervisor.allowance()).map_err(Failure::Push)? as usize;
            let (short, mut ends) = (short_lines_len(&lines, limit), memchr_iter(b'\n', &lines));
            let len = match short {
                0 => ends.next().map_or(lines.len(), |last| last + 1),
                _ if allowed >= short => short,
                _ => ends.nth(allowed - 1).map_or(short, |last| short.min(last + 1)),
            };
            let taken = lines.split_to(len);
            let next = self.end.min(lines_end - lines.len() as u64);
            match short == 0 && without_cr(&taken[..len - 1]).len() > limit {
                true => self.skip_line(next)?,
                false => self.push(taken, next)?,
            }
            if Instant::now() > self.deadline {
                break;
            }
        }
        Ok(())
    }

    fn skip_line(&mut self, next: u64) -> Result<(), Failure> {
        self.push(Bytes::new(), next)?;
        self.supervisor.skip_record(format_args!("{:?}", self.followed.label()));
        Ok(())
    }

    /// A writer without `O_APPEND` goes on at its old offset after a truncation, which leaves zeros.
    fn skip_hole(&mut self) -> Result<(), Failure> {
        let mut at = match rustix::fs::seek(self.file, SeekFrom::Data(0)) {
            Err(Errno::NXIO) => self.end,
            data => data.unwrap_or(0).min(self.end),
        };
        while at < self.end {
            let bytes = self.read_from(at, SEARCH_BYTES)?;
            let zeros = bytes.iter().take_while(|&&byte| byte == 0).count();
            at += zeros as u64;
            if zeros < bytes.len() {
                break;
            }
        }
        self.push(Bytes::new(), at)
    }

    /// Pushes `lines`, which end at `next`, unless the file was truncated before they were read.
    fn push(&mut self, lines: Bytes, next: u64) -> Result<(), Failure> {
        let followed = &mut *self.followed;
        let bookmark = followed.bookmark.at(self.file, next)?;
        if !followed.bookmark.fits(self.file)? || !followed.preview.is_in(self.file)? {
            return Err(Failure::Read(ErrorKind::UnexpectedEof.into()));
        }
        let path = followed.label().as_os_str().as_bytes();
        let path = Bytes::copy_from_slice(&path[path.len().saturating_sub(MAX_METADATA_BYTES)..]);
        let position = [followed.position(&bookmark)];
        let push = self.supervisor.push_with_positions(lines, Framing::Lines, Some(path), position);
        block_on(push).map_err(Failure::Push)?;
        followed.bookmark = bookmark;
        Ok(())
    }

    /// Up to `most` bytes before the end, with room for a newline.
    fn read_from(&self, offset: u64, most: u64) -> io::Result<Vec<u8>> {
        let len = most.min(self.end - offset) as usize;
        let mut bytes = Vec::with_capacity(len + 1);
        while bytes.len() < len {
            let at = offset + bytes.len() as u64;
            match rustix::io::pread(self.file, spare_capacity(&mut bytes), at) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        bytes.truncate(len);
        Ok(bytes)
    }
}
