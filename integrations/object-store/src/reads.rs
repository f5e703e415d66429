//! Reads, put together from the parts of one version or else left to the origin.
//!
//! An origin may refuse the requests that the cache makes, and still serve the caller's own. So after any
//! failure before a read has answered, the caller's request goes to the origin as it is.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    Error, GetOptions, GetRange, GetResult, GetResultPayload, OBJECT_STORE_COALESCE_DEFAULT,
    Result, coalesce_ranges, collect_bytes,
};

use crate::cache::{Cache, body};
use crate::errors::{changed, generic};
use crate::exchange::Exchange;
use crate::head::Head;
use crate::versions::{is_same, meets_conditions, points_elsewhere};

/// How many parts one read has under way, and has in hand before it answers.
const PARTS_AT_ONCE: usize = 4;
const RANGES_AT_ONCE: usize = 8;

/// How often the origin is asked for ranges of an object that changes between them.
const ATTEMPTS: usize = 3;

impl Cache {
    pub async fn get(self: &Arc<Self>, path: &Path, options: GetOptions) -> Result<GetResult> {
        let exchange = Exchange::new(options.extensions.clone());
        let head = match options.version {
            None => self.head_for(path, &options, &exchange).await,
            Some(_) => None,
        };
        if let Some(error) = exchange.head_failure.lock().take().filter(|_| options.head) {
            return Err(error);
        }
        if let Some(head) = &head
            && let Some(range) = accepted_range(head, &options)
            && let Ok(answer) = self.answer(head, range, options.head, &exchange).await
        {
            return Ok(answer);
        }
        // Refusals are the origin's too, since the head may be out of date.
        let is_poll = head.is_some_and(|head| {
            matches!(options.check_preconditions(&head.meta), Err(Error::NotModified { .. }))
                && !points_elsewhere(&options, &head.meta)
        });
        self.count_bypass();
        let outcome = self.origin.get_opts(path, options).await;
        match &outcome {
            Ok(found) => self.observe(path, &found.meta).await,
            Err(Error::NotModified { .. }) if is_poll => {}
            Err(_) => self.stamps.doubt(path),
        }
        outcome
    }

    pub async fn get_ranges(
        self: &Arc<Self>,
        path: &Path,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Bytes>> {
        let exchange = Arc::default();
        let end = ranges.iter().map(|range| range.end).max();
        let span = GetOptions::new().with_range(end.map(|end| 0..end));
        if let Some(head) = self.head_for(path, &span, &exchange).await
            && let Ok(ranges) = ranges
                .iter()
                .map(|range| GetRange::from(range.clone()).as_range(head.meta.size))
                .collect::<Result<Vec<_>, _>>()
        {
            let read = |range: Range<u64>| {
                let length = range.end - range.start;
                collect_bytes(self.pieces(&head, range, &exchange), Some(length))
            };
            if let Ok(answer) =
                stream::iter(ranges).map(read).buffered(RANGES_AT_ONCE).try_collect().await
            {
                return Ok(answer);
            }
        }
        self.count_bypass();
        let mut attempts = 1..ATTEMPTS;
        loop {
            match self.origin_ranges(path, ranges).await.inspect_err(|_| self.stamps.doubt(path)) {
                Err(Error::Precondition { .. }) if attempts.next().is_some() => {}
                answer => return answer,
            }
        }
    }

    /// The version for a request. The origin is asked for it if the request suggests a newer one.
    async fn head_for(
        self: &Arc<Self>,
        path: &Path,
        options: &GetOptions,
        exchange: &Arc<Exchange>,
    ) -> Option<Arc<Head>> {
        // A reader starts with a size or a footer. Were that stale, the first part that the cache
        // lacks would move the reader to another version halfway.
        let is_start = options.head || matches!(options.range, Some(GetRange::Suffix(_)));
        let max_age = match self.settings.max_age {
            age if is_start && age != Duration::MAX => Duration::ZERO,
            age => age,
        };
        let began = self.stamps.now(path);
        match self.head(path, max_age, exchange).await {
            Some(head)
                if points_elsewhere(options, &head.meta)
                    && !head.checked.is_recent_at(began, Duration::ZERO) =>
            {
                self.head(path, Duration::ZERO, exchange).await
            }
            head => head,
        }
    }

    /// The origin's own `get_ranges` may join versions, and does not say which it read.
    async fn origin_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let first = &OnceLock::new();
        let fetch = |span: Range<u64>| async move {
            let options = GetOptions::new().with_range(Some(span.clone()));
            let found = self.origin.get_opts(path, options).await?;
            self.observe(path, &found.meta).await;
            if !is_same(first.get_or_init(|| found.meta.clone()), &found.meta) {
                return Err(changed(path));
            }
            // `coalesce_ranges` panics at a range that lies outside what was fetched.
            let size = found.meta.size;
            for range in ranges.iter().filter(|it| it.start != it.end || it.start > size) {
                GetRange::from(range.clone()).as_range(size).map_err(generic)?;
            }
            body(found, span.start..span.end.min(size)).await
        };
        coalesce_ranges(ranges, fetch, OBJECT_STORE_COALESCE_DEFAULT).await
    }

    async fn answer(
        self: &Arc<Self>,
        head: &Arc<Head>,
        range: Range<u64>,
        is_head: bool,
        exchange: &Arc<Exchange>,
    ) -> Result<GetResult> {
        let wanted = if is_head { 0..0 } else { range.clone() };
        // Until it has answered, a read can still start again on a newer version.
        let first_end = (wanted.start / head.parts.size + PARTS_AT_ONCE as u64) * head.parts.size;
        let split = wanted.end.min(first_end);
        let first = self.pieces(head, wanted.start..split, exchange);
        let first: Vec<_> = first.try_collect().await?;
        let rest = self.pieces(head, split..wanted.end, exchange);
        Ok(GetResult {
            payload: GetResultPayload::Stream(stream::iter(first).map(Ok).chain(rest).boxed()),
            meta: head.meta.clone(),
            range,
            attributes: head.attributes.clone(),
            extensions: exchange.take_response(),
        })
    }

    /// It ends at its first error, so that nothing follows a gap.
    fn pieces(
        self: &Arc<Self>,
        head: &Arc<Head>,
        range: Range<u64>,
        exchange: &Arc<Exchange>,
    ) -> BoxStream<'static, Result<Bytes>> {
        if range.is_empty() {
            return stream::empty().boxed();
        }
        let (cache, head, exchange) = (self.clone(), head.clone(), exchange.clone());
        let parts = stream::iter(head.parts_of(&range));
        let read =
            move |index| cache.clone().piece(head.clone(), index, range.clone(), exchange.clone());
        let pieces = parts.map(read).buffered(PARTS_AT_ONCE);
        stream::try_unfold(pieces, |mut pieces| async {
            Ok(pieces.try_next().await?.map(|piece| (piece, pieces)))
        })
        .boxed()
    }
}

/// What a read asks for, unless this version fails its conditions or lacks its range.
fn accepted_range(head: &Head, options: &GetOptions) -> Option<Range<u64>> {
    if !meets_conditions(options, &head.meta) {
        return None;
    }
    match &options.range {
        Some(range) => range.as_range(head.meta.size).ok(),
        None => Some(0..head.meta.size),
    }
}
