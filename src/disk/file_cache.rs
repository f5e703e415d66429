//! A bounded cache of open files.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::format::Serial;
use crate::io::{File, Io, OpenMode};
use crate::{Error, Result};

pub(super) struct FileCache {
    cached: RefCell<BTreeMap<Serial, Rc<Descriptor>>>,
    /// The files in the order that they were opened. Some may have left the cache since.
    ages: RefCell<VecDeque<Serial>>,
    /// The most files to cache. It is below the number of permits, so a read that waits for a
    /// permit always gets one when another read ends.
    capacity: usize,
    permits: Arc<Semaphore>,
}

/// An open file. It counts against the limit until its last read ends, even after it has left the
/// cache.
pub(super) struct Descriptor {
    pub file: File,
    _permit: Option<OwnedSemaphorePermit>,
}

impl FileCache {
    pub fn new(limit: usize) -> Self {
        let permits = Arc::new(Semaphore::new(limit));
        let (cached, ages) = Default::default();
        Self { cached, ages, capacity: limit / 4 * 3, permits }
    }

    pub async fn get(
        &self,
        io: &Io,
        name: Serial,
        path: &Path,
        mode: OpenMode,
    ) -> Result<Rc<Descriptor>> {
        if let Some(descriptor) = self.cached.borrow().get(&name) {
            return Ok(descriptor.clone());
        }
        let permit = self.permits.clone().acquire_owned().await.ok();
        let file = match open_stored(io, path, mode).await {
            // The process is short of descriptors, and the cached ones can be opened again.
            Err(error) if error.is_host_limit() && !self.cached.take().is_empty() => {
                open_stored(io, path, mode).await?
            }
            opened => opened?,
        };
        let descriptor = Rc::new(Descriptor { file, _permit: permit });
        let (mut cached, mut ages) = (self.cached.borrow_mut(), self.ages.borrow_mut());
        if cached.insert(name, descriptor.clone()).is_none() {
            ages.push_back(name);
        }
        if ages.len() > self.capacity
            && let Some(oldest) = ages.pop_front()
        {
            cached.remove(&oldest);
        }
        Ok(descriptor)
    }

    /// Closing a file before it is deleted keeps the freeing of its space off the shard's thread.
    pub fn close(&self, name: Serial) {
        self.cached.borrow_mut().remove(&name);
    }
}

/// Opens a file that the index says is there.
async fn open_stored(io: &Io, path: &Path, mode: OpenMode) -> Result<File> {
    io.open(path, mode).await.map_err(|error| match error.is_os(std::io::ErrorKind::NotFound) {
        true => Error::corrupt("the file is missing", path),
        false => error,
    })
}
