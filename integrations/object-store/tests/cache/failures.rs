//! An engine that has stopped, is damaged, or has no room.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use blockyard::SyncMode;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use crate::rig::*;

#[tokio::test]
async fn reads_and_writes_go_on_when_the_engine_stops() {
    let (rig, path) = (Rig::new().await, Path::from("object"));
    let (store, data) = (rig.store(), rig.plant(&path, 1, 20 * PART).await);
    let under_way = store.get(&path).await.unwrap();
    rig.engine.stop().await.unwrap();
    assert!(under_way.bytes().await.unwrap() == data);
    assert!(read(&store, &path).await.unwrap() == data);
    store.put(&path, "new".into()).await.unwrap();
    assert_eq!(store.get_range(&path, 1..3).await.unwrap(), "ew");
    store.delete(&path).await.unwrap();
    assert!(store.head(&path).await.is_err());
    assert!(store.stats().failures > 0);
}

#[tokio::test]
async fn a_damaged_part_is_fetched_again_and_mended() {
    let (mut rig, path) = (Rig::new().await, Path::from("object"));
    let data = rig.plant(&path, 1, 3 * PART).await;
    read(&rig.store(), &path).await.unwrap();
    rig.restart().await;
    let target = &data[PART as usize + 100..][..32];
    assert_eq!(files(rig.dir.path().into()).iter().filter(|file| damage(file, target)).count(), 1);

    let store = rig.store();
    for _ in 0..2 {
        assert!(read(&store, &path).await.unwrap() == data);
        assert_eq!((store.stats().failures, rig.origin.gets()), (1, 4));
    }
}

#[tokio::test]
async fn a_store_that_is_full_still_lets_reads_through() {
    let rig = Rig::with(|config| config.persistent(SyncMode::OnFlush).disk_quota(4 << 20)).await;
    let store = rig.builder().part_size(256 << 10).build().unwrap();
    for seed in 0..3 {
        let path = Path::from(seed.to_string());
        let data = rig.plant(&path, seed, 3 << 20).await;
        assert!(read(&store, &path).await.unwrap() == data);
    }
    assert!(store.stats().failures > 0);
}

#[tokio::test]
async fn the_cache_preset_makes_room_for_new_parts() {
    let rig = Rig::with(|config| config.cache(16 << 20)).await;
    let store = rig.builder().part_size(128 << 10).build().unwrap();
    for seed in 0..48 {
        let path = Path::from(seed.to_string());
        let data = rig.plant(&path, seed, 1 << 20).await;
        // The second read earns the parts their place on disk.
        for _ in 0..2 {
            assert!(read(&store, &path).await.unwrap() == data);
        }
    }
    let gets = rig.origin.gets();
    assert!(read(&store, &"47".into()).await.unwrap() == payload(47, 1 << 20));
    assert_eq!((store.stats().failures, rig.origin.gets()), (0, gets));
    assert!(rig.engine.stats().await.unwrap().disk_used <= 16 << 20);
    assert!(read(&store, &"0".into()).await.unwrap() == payload(0, 1 << 20));
}

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

/// Flips a bit where the file holds `bytes`, if it does.
fn damage(path: &PathBuf, bytes: &[u8]) -> bool {
    let contents = fs::read(path).unwrap();
    let Some(offset) = contents.windows(bytes.len()).position(|it| it == bytes) else {
        return false;
    };
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&[bytes[0] ^ 1], offset as u64).unwrap();
    file.sync_all().unwrap();
    true
}
