//! A block of a caller's own values, with their type erased.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;

use crate::Result;
use crate::offload::{drop_off_shard, off_shard};

pub(crate) trait ValueList: Any + Send + Sync {
    fn type_name(&self) -> &'static str;

    fn encoder(self: Arc<Self>) -> Box<dyn Encoder>;
}

/// One pass that turns a list into bytes.
pub(crate) trait Encoder: Send {
    /// Serializes the next values, until there are `enough` bytes.
    fn encode(self: Box<Self>, enough: usize) -> Result<(Vec<u8>, Rest)>;
}

pub(crate) enum Rest {
    More(Box<dyn Encoder>),
    /// No values are left, and this is the shape to keep with their bytes.
    Done(Bytes),
}

pub(crate) struct Values {
    /// `None` only while this is dropped.
    list: Option<Arc<dyn ValueList>>,
    pub(super) estimated_size: usize,
    /// Its serializer has failed, so eviction must pass it over.
    unspillable: AtomicBool,
}

impl Values {
    pub fn new(list: Arc<dyn ValueList>, estimated_size: usize) -> Self {
        Self { list: Some(list), estimated_size, unspillable: false.into() }
    }

    pub fn list(&self) -> Arc<dyn ValueList> {
        self.list.clone().expect("the list is there until the drop")
    }

    /// Serializes about `enough` bytes, going on from where `encoder` stopped or else from the start.
    pub async fn serialize(
        &self,
        encoder: Option<Box<dyn Encoder>>,
        enough: usize,
    ) -> Result<(Vec<u8>, Rest)> {
        let encoder = encoder.unwrap_or_else(|| self.list().encoder());
        let outcome = off_shard(move || encoder.encode(enough)).await.flatten();
        outcome.inspect_err(|_| self.unspillable.store(true, Ordering::Relaxed))
    }

    pub fn is_unspillable(&self) -> bool {
        self.unspillable.load(Ordering::Relaxed)
    }
}

impl Drop for Values {
    fn drop(&mut self) {
        drop_off_shard(self.list.take());
    }
}
