//! A bounded cache of open files.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::format::Serial;
use super::published::Published;
use crate::io::{File, Io, OpenMode, WeakFile};
use crate::{Error, Result};

pub(super) struct FileCache {
    cached: RefCell<BTreeMap<Serial, Rc<Descriptor>>>,
    /// The files in the order that they were opened. Some may have left the cache since.
    ages: RefCell<VecDeque<Serial>>,
    /// The most files to cache. It is below the number of permits, so a read that waits for a
    /// permit always gets one when another read ends.
    capacity: usize,
    permits: Arc<Semaphore>,
    /// It has the same files, for callers' threads.
    published: Arc<Published<Readable>>,
}

/// A file as callers' threads find it.
#[derive(Clone)]
pub(super) enum Readable {
    /// A caller that stops polling must not keep a deleted file's space.
    Open(WeakFile),
    /// A segment that the cache has no room for. Its path is never used again, so a caller may open it.
    Closed(Arc<Path>),
}

/// An open file. It counts against the limit until its last read ends, even after it has left the
/// cache.
pub(super) struct Descriptor {
    pub file: File,
    is_segment: bool,

    _permit: Option<OwnedSemaphorePermit>,
}

impl FileCache {
    pub fn new(limit: usize, published: Arc<Published<Readable>>) -> Self {
        let permits = Arc::new(Semaphore::new(limit));
        let (cached, ages) = Default::default();
        Self { cached, ages, capacity: limit / 4 * 3, permits, published }
    }

    pub async fn get(
        &self,
        io: &Io,
        name: Serial,
        path: &Path,
        mode: OpenMode,
        is_segment: bool,
    ) -> Result<Rc<Descriptor>> {
        if let Some(descriptor) = self.cached.borrow().get(&name) {
            return Ok(descriptor.clone());
        }
        let permit = self.permits.clone().acquire_owned().await.ok();
        let file = match open_stored(io, path, mode).await {
            // The process is short of descriptors, and the cached ones can be opened again.
            Err(error) if error.is_host_limit() && self.close_all() => {
                open_stored(io, path, mode).await?
            }
            opened => opened?,
        };
        let descriptor = Rc::new(Descriptor { file, is_segment, _permit: permit });
        self.published.open(name, Readable::Open(descriptor.file.downgrade()));
        let (mut cached, mut ages) = (self.cached.borrow_mut(), self.ages.borrow_mut());
        if cached.insert(name, descriptor.clone()).is_none() {
            ages.push_back(name);
        }
        if ages.len() > self.capacity
            && let Some(oldest) = ages.pop_front()
            && let Some(old) = cached.remove(&oldest)
        {
            match old.is_segment {
                true => self.published.open(oldest, Readable::Closed(old.file.path().into())),
                false => self.published.close(oldest),
            }
        }
        Ok(descriptor)
    }

    /// Closing a file before it is deleted keeps the freeing of its space off the shard's thread.
    pub fn close(&self, name: Serial) {
        self.published.close(name);
        self.cached.borrow_mut().remove(&name);
    }

    /// Says whether any were open.
    fn close_all(&self) -> bool {
        let cached = self.cached.take();
        cached.keys().for_each(|&name| self.published.close(name));
        !cached.is_empty()
    }
}

impl Drop for FileCache {
    fn drop(&mut self) {
        self.close_all();
    }
}

/// Opens a file that the index says is there.
async fn open_stored(io: &Io, path: &Path, mode: OpenMode) -> Result<File> {
    io.open(path, mode).await.map_err(|error| match error.is_os(std::io::ErrorKind::NotFound) {
        true => Error::corrupt("the file is missing", path),
        false => error,
    })
}
