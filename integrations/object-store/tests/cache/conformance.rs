//! object_store's own checks: all that it runs on its in-memory store, and three more.

use std::time::Duration;

use blockyard_object_store::CachedStore;
use object_store::integration::*;
use object_store::memory::InMemory;

use crate::rig::Rig;

#[tokio::test(flavor = "multi_thread")]
async fn it_passes_what_the_in_memory_store_passes() {
    for (part_size, max_age) in [(4 << 20, Duration::MAX), (64 << 10, Duration::ZERO)] {
        let rig = Rig::new().await;
        let store = CachedStore::builder(InMemory::new(), rig.engine.clone(), "bucket");
        let store = store.part_size(part_size).max_age(max_age).build().unwrap();

        put_get_delete_list(&store).await;
        list_with_offset_exclusivity(&store).await;
        get_opts(&store).await;
        list_uses_directories_correctly(&store).await;
        list_with_delimiter(&store).await;
        rename_and_copy(&store).await;
        copy_if_not_exists(&store).await;
        stream_get(&store).await;
        put_opts(&store, true).await;
        multipart(&store, &store).await;
        multipart_with_opts(&store, &store).await;
        put_get_attributes(&store).await;
        multipart_put_part_out_of_order(&store, &store).await;

        copy_rename_nonexistent_object(&store).await;
        multipart_race_condition(&store, true).await;
        multipart_out_of_order(&store).await;

        let stats = store.stats();
        assert!(stats.hits > 0 && stats.loads > 0 && stats.failures == 0, "{stats:?}");
    }
}
