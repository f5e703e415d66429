//! Reserving disk space for a put on its caller's thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::dirs::Directories;
use super::format::Layout;
use super::format::body::SHAPE_PREFIX_LEN;
use super::log::grant::{Allowance, worst_case};
use super::settings::DiskSettings;
use super::write::Attributes;

/// The space that one shard has granted in each directory.
pub(crate) struct Claims {
    pub(super) settings: DiskSettings,
    pub(super) dirs: Arc<Directories>,
    pub(super) allowances: Vec<Allowance>,
    pub(super) has_failed_change: Arc<AtomicBool>,
}

impl Claims {
    /// Whether a put that has failed may be on disk, where the index does not show it.
    pub fn may_have_failed_puts(&self) -> bool {
        self.has_failed_change.load(Ordering::Acquire)
            || (0..self.allowances.len()).any(|dir| self.dirs.failure(dir).is_some())
    }

    /// Reserves space for a put in `dir`, if the shard could append it there with no further I/O. The
    /// put must then reach [`Writer::stage_claimed`](super::write::Writer::stage_claimed).
    pub fn claim(&self, id: &str, dir: usize, size: u64, attributes: Attributes<'_>) -> bool {
        let Attributes { metadata, shape, compression, compressed, .. } = attributes;
        let extension = attributes.extension(compressed.map(|it| it.encoding));
        let payload_len = compressed.map_or(size, |it| it.payload.len() as u64);
        let shape_len = if extension.has_shape { SHAPE_PREFIX_LEN + shape.len() } else { 0 };
        let layout =
            Layout { size: payload_len, metadata_len: metadata.len() + shape_len, packed: true };
        size < self.settings.pack_below
            && (compressed.is_some() || self.settings.codec(compression).is_none())
            && !(self.dirs.needs_upgrade() && extension.if_needed(id).is_some())
            && !self.may_have_failed_puts()
            && self.allowances[dir].claim(worst_case(layout.len()))
    }
}
