//! A put to disk that has returned, and that its shard has yet to append.

use std::sync::atomic::AtomicBool;

use bytes::Bytes;

use super::entry::Label;
use super::hit_index::Named;
use crate::{BlockId, PutOptions};

/// Readers are served from this until the disk's index has the block.
pub(crate) struct PendingWrite {
    pub id: BlockId,
    pub hash: u64,
    pub options: PutOptions,
    pub expires_at: Option<u64>,
    pub data: Bytes,
    /// A cache's disk must learn of the reads that this has served.
    pub was_read: AtomicBool,
}

impl PendingWrite {
    pub fn label(&self) -> Label<'_> {
        Label::new(&self.id, self.hash, &self.options, self.expires_at)
    }
}

impl Named for PendingWrite {
    fn name(&self) -> &[u8] {
        self.id.as_str().as_bytes()
    }

    fn hash(&self) -> u64 {
        self.hash
    }
}
