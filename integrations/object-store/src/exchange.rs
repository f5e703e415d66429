//! What one read passes to the origin and learns from it, over all the requests that the cache makes for it.

use std::sync::Arc;

use object_store::path::Path;
use object_store::{Error, Extensions, GetOptions, GetResult, ObjectStore, Result};
use parking_lot::Mutex;

#[derive(Default)]
pub struct Exchange {
    request: Extensions,
    /// Those of the origin's answers. A later one's replace an earlier one's of the same type.
    response: Mutex<Extensions>,
    /// Why the read's own request for the object's version failed.
    pub head_failure: Mutex<Option<Error>>,
}

impl Exchange {
    pub fn new(request: Extensions) -> Arc<Self> {
        Arc::new(Self { request, ..Self::default() })
    }

    pub async fn get(
        &self,
        origin: &dyn ObjectStore,
        path: &Path,
        options: GetOptions,
    ) -> Result<GetResult> {
        let mut found =
            origin.get_opts(path, options.with_extensions(self.request.clone())).await?;
        self.response.lock().extend(std::mem::take(&mut found.extensions));
        Ok(found)
    }

    pub fn take_response(&self) -> Extensions {
        std::mem::take(&mut self.response.lock())
    }
}
