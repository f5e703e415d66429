//! Listing blocks: all at once by a scan, or in order from the shards' sorted ids.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use crate::engine::Engine;
use crate::serial::Serial;
use crate::shard::{PageRequest, Request, Tier};
use crate::{BlockId, BlockStatus, Result};

/// Each shard's pages double between these lengths, so that a caller who stops early has paid little.
const FIRST_PAGE_LEN: usize = 16;
const MAX_PAGE_LEN: usize = 512;

/// Sorting every id pays only for listings that come this close together.
const REPEAT_MILLIS: u64 = 60_000;
/// Each page waits for the changes under way, so a longer listing is faster as one scan.
const FEW_IDS: usize = 2048;

impl Engine {
    /// The ids that start with `prefix`, sorted. It has every block that exists throughout the call, and
    /// may have those that are put or removed meanwhile.
    ///
    /// It looks at every id, unless it follows another call with a prefix within a minute and finds few.
    /// It then costs what [`list_from`](Self::list_from) does.
    pub async fn list(&self, prefix: &str) -> Result<Vec<BlockId>> {
        let now = self.shared().calendar.now();
        if !prefix.is_empty() && now < self.0.listed_at.swap(now, Relaxed) + REPEAT_MILLIS {
            let few = self.list_from(prefix, "").map_ok(|(id, _)| id).take(FEW_IDS);
            let ids: Vec<_> = few.try_collect().await?;
            if ids.len() < FEW_IDS {
                return Ok(ids);
            }
        }
        self.list_in(prefix, Tier::Both).await
    }

    /// The blocks whose ids start with `prefix`, in the order of their bytes, from `first` on. It has
    /// every block that exists throughout, and holds only a page of them at a time. An error is its last
    /// item.
    ///
    /// A page costs by its length, once the ids are sorted. The first call sorts them, and the store then
    /// keeps that order until nobody has listed for a minute or two.
    ///
    /// ```
    /// # use blockyard::{Config, Engine, StorageLevel};
    /// use futures_util::{StreamExt, TryStreamExt};
    ///
    /// # #[tokio::main] async fn main() -> blockyard::Result<()> {
    /// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
    /// engine.put_many(["a/1", "a/2", "a/3", "b/1"].map(|id| (id, "bytes")), StorageLevel::DiskOnly).await;
    /// // One more than a page shows where the next starts.
    /// let page: Vec<_> = engine.list_from("a/", "a/2").take(2).try_collect().await?;
    /// assert_eq!((page[0].0.as_str(), page[0].1.size, page[1].0.as_str()), ("a/2", 5, "a/3"));
    /// # Ok(()) }
    /// ```
    pub fn list_from(
        &self,
        prefix: &str,
        first: &str,
    ) -> BoxStream<'static, Result<(BlockId, BlockStatus)>> {
        let first = PageRequest {
            prefix: prefix.into(),
            first: first.max(prefix).into(),
            len: FIRST_PAGE_LEN,
        };
        let pages = stream::try_unfold((self.clone(), Some(first)), async |(engine, wanted)| {
            let Some(wanted) = wanted else { return Result::Ok(None) };
            engine.shared().pass_fences().await;
            let pages = engine.ask_all(|reply| Request::Page(wanted.clone(), reply)).await?;
            // From the earliest end of a page on, some shard's blocks are missing.
            let next = pages.iter().filter_map(|page| page.next.clone()).min();
            let mut blocks = Vec::from_iter(pages.into_iter().flat_map(|page| page.blocks));
            blocks.retain(|(id, _)| next.as_deref().is_none_or(|next| id.as_str() < next));
            blocks.sort_by(|a, b| a.0.cmp(&b.0));
            let len = MAX_PAGE_LEN.min(2 * wanted.len);
            let rest = next.map(|first| PageRequest { first, len, ..wanted });
            Ok(Some((stream::iter(blocks).map(Ok), (engine, rest))))
        });
        pages.try_flatten().boxed()
    }

    pub(crate) async fn list_in(&self, prefix: &str, tier: Tier) -> Result<Vec<BlockId>> {
        self.shared().pass_fences().await;
        Ok(self.list_versions(prefix, tier, false).await?.into_iter().map(|(id, _)| id).collect())
    }

    pub(super) async fn list_versions(
        &self,
        prefix: &str,
        tier: Tier,
        only_earlier: bool,
    ) -> Result<Vec<(BlockId, Serial)>> {
        let list = |reply| Request::List { prefix: prefix.to_owned(), tier, only_earlier, reply };
        let lists = self.ask_all(list).await?;
        let mut blocks: Vec<_> = lists.into_iter().flatten().collect();
        // A block that changes during the scan can be found twice. Its newest version stays.
        blocks.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
        blocks.dedup_by(|a, b| a.0 == b.0);
        Ok(blocks)
    }
}
