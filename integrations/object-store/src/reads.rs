//! Reads, put together from the parts of one version or else left to the origin.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    Extensions, GetOptions, GetRange, GetResult, GetResultPayload, Result, collect_bytes,
};

use crate::cache::{Cache, is_change};
use crate::head::Head;

/// How many parts one read has under way, and has in hand before it answers.
const PARTS_AT_ONCE: usize = 4;
const RANGES_AT_ONCE: usize = 8;

impl Cache {
    pub async fn get(self: &Arc<Self>, path: &Path, options: GetOptions) -> Result<GetResult> {
        let head = match options.version {
            None => self.head(path, &options.extensions).await?,
            Some(_) => None,
        };
        if let Some(head) = &head
            && let Some(range) = accepted_range(head, &options)
        {
            match self.answer(head, range, &options).await {
                Err(error) if is_change(&error) => {}
                answer => return answer,
            }
        }
        // Refusals are the origin's too, since the head may be out of date.
        let found = self.bypass().get_opts(path, options).await?;
        if head.is_some_and(|head| head.meta.e_tag != found.meta.e_tag) {
            self.stamps.doubt(path);
        }
        Ok(found)
    }

    pub async fn get_ranges(
        self: &Arc<Self>,
        path: &Path,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Bytes>> {
        let extensions = Extensions::default();
        if let Some(head) = self.head(path, &extensions).await?
            && let Ok(ranges) = ranges
                .iter()
                .map(|range| GetRange::from(range.clone()).as_range(head.meta.size))
                .collect::<Result<Vec<_>, _>>()
        {
            let read = |range: Range<u64>| {
                let length = range.end - range.start;
                collect_bytes(self.pieces(&head, range, &extensions), Some(length))
            };
            match stream::iter(ranges).map(read).buffered(RANGES_AT_ONCE).try_collect().await {
                Err(error) if is_change(&error) => {}
                answer => return answer,
            }
        }
        self.bypass().get_ranges(path, ranges).await
    }

    async fn answer(
        self: &Arc<Self>,
        head: &Arc<Head>,
        range: Range<u64>,
        options: &GetOptions,
    ) -> Result<GetResult> {
        let wanted = if options.head { 0..0 } else { range.clone() };
        // Until it has answered, a read can still start again on a newer version.
        let first_end = (wanted.start / head.parts.size + PARTS_AT_ONCE as u64) * head.parts.size;
        let split = wanted.end.min(first_end);
        let first = self.pieces(head, wanted.start..split, &options.extensions);
        let first: Vec<_> = first.try_collect().await?;
        let rest = self.pieces(head, split..wanted.end, &options.extensions);
        Ok(GetResult {
            payload: GetResultPayload::Stream(stream::iter(first).map(Ok).chain(rest).boxed()),
            meta: head.meta.clone(),
            range,
            attributes: head.attributes.clone(),
            extensions: Extensions::default(),
        })
    }

    /// It ends at its first error, so that nothing follows a gap.
    fn pieces(
        self: &Arc<Self>,
        head: &Arc<Head>,
        range: Range<u64>,
        extensions: &Extensions,
    ) -> BoxStream<'static, Result<Bytes>> {
        if range.is_empty() {
            return stream::empty().boxed();
        }
        let (cache, head, extensions) = (self.clone(), head.clone(), extensions.clone());
        let parts = stream::iter(head.parts_of(&range));
        let read = move |index| {
            cache.clone().piece(head.clone(), index, range.clone(), extensions.clone())
        };
        let pieces = parts.map(read).buffered(PARTS_AT_ONCE);
        stream::try_unfold(pieces, |mut pieces| async {
            Ok(pieces.try_next().await?.map(|piece| (piece, pieces)))
        })
        .boxed()
    }
}

/// What a read asks for, unless this version fails its conditions or lacks its range.
fn accepted_range(head: &Head, options: &GetOptions) -> Option<Range<u64>> {
    options.check_preconditions(&head.meta).ok()?;
    match &options.range {
        Some(range) => range.as_range(head.meta.size).ok(),
        None => Some(0..head.meta.size),
    }
}
