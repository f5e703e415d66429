//! Taking a directory that fails out of use, and carrying on in the others.

use std::sync::atomic::Ordering;

use super::format::Serial;
use super::placement::Slot;
use super::segment::{Phase, Segment};
use super::store::Store;
use super::{DiskStore, Durability};
use crate::{Error, ErrorKind, Result};

/// Whether an error speaks of the directory or its device, and not of this process's limits.
pub(super) fn is_device_fault(error: &Error) -> bool {
    error.kind() == ErrorKind::Io && !error.is_host_limit()
}

impl Store {
    /// `slot`, or if its directory has failed the same sub-directory of a healthy one.
    pub(super) fn healthy_slot(&self, slot: Slot) -> Result<Slot> {
        let Some(failure) = self.failure(slot.dir) else { return Ok(slot) };
        let healthy: Vec<_> =
            (0..self.roots.len()).filter(|&dir| self.failure(dir).is_none()).collect();
        match healthy.len() {
            0 => Err(failure.clone()),
            count => Ok(Slot { dir: healthy[slot.sub_dir % count], ..slot }),
        }
    }

    /// Takes `dir` out of use if `error`, from creating or writing a file there, is its fault.
    pub(super) fn blame(&self, dir: usize, error: Error) -> Error {
        use std::io::ErrorKind::{
            ExecutableFileBusy, PermissionDenied, ResourceBusy, TooManyLinks,
        };
        let refusals = [PermissionDenied, ResourceBusy, ExecutableFileBusy, TooManyLinks];
        let may_pass = refusals.into_iter().any(|it| error.is_os(it));
        if is_device_fault(&error) && !may_pass { self.fail(dir, error) } else { error }
    }

    /// Runs `attempt` on `slot`, and again elsewhere for as long as it finds a directory failing.
    pub(super) async fn with_failover<T>(
        &self,
        slot: Slot,
        mut attempt: impl AsyncFnMut(Slot) -> Result<T>,
    ) -> Result<T> {
        loop {
            let slot = self.healthy_slot(slot)?;
            match attempt(slot).await.map_err(|error| self.blame(slot.dir, error)) {
                Err(_) if self.failure(slot.dir).is_some() => continue,
                outcome => return outcome,
            }
        }
    }

    /// Tells a block that its device cannot give from one that is damaged.
    pub(super) fn explain_read(&self, dir: usize, error: Error) -> Error {
        let has_failed = error.kind() == ErrorKind::Corrupt && self.failure(dir).is_some();
        if has_failed || is_device_fault(&error) { error.with_kind(ErrorKind::Lost) } else { error }
    }
}

impl DiskStore {
    pub(super) fn has_failed_dir(&self) -> bool {
        self.failed_dirs() > 0
    }

    /// Whether the file with this name may be deleted once it is garbage.
    ///
    /// What replaced or moved its records may have been lost with a directory, so a persistent store
    /// keeps the files that it had then, until the next open settles what is current.
    pub(super) fn may_free(&self, dir: usize, name: Serial) -> bool {
        let failed = self.failed_dirs();
        if failed > self.frozen.get().0 && self.site.settings.durability != Durability::Scratch {
            self.frozen.set((failed, Some(self.site.next_serial())));
        }
        self.site.store.failure(dir).is_none() && Some(name) > self.frozen.get().1
    }

    pub(super) fn may_compact(&self, segment: &Segment) -> bool {
        segment.phase.get() == Phase::Sealed
            && !segment.file.gone.load(Ordering::Relaxed)
            && self.may_free(segment.file.dir, segment.file.serial)
    }

    fn failed_dirs(&self) -> usize {
        (0..self.lanes.len()).filter(|&dir| self.site.store.failure(dir).is_some()).count()
    }
}
