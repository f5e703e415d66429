//! Standard streams that wait, even if a process that shares them has made them non-blocking.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};

/// Unbuffered reads and writes, which never fail with `EAGAIN` or `EINTR`.
pub struct Blocking<F>(pub F);

impl<F: AsFd> Blocking<F> {
    fn retry(
        &self,
        ready: PollFlags,
        mut call: impl FnMut() -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match retry_on_intr(&mut call) {
                Err(Errno::AGAIN) => {
                    retry_on_intr(|| poll(&mut [PollFd::new(&self.0, ready)], None))?
                }
                outcome => return Ok(outcome?),
            };
        }
    }
}

impl<F: AsFd> Read for Blocking<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::IN, || rustix::io::read(&self.0, &mut *buffer))
    }
}

impl<F: AsFd> Write for Blocking<F> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::OUT, || rustix::io::write(&self.0, data))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
