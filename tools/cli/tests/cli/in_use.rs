//! `stats` and `doctor` on a store that this process has open.

use blockyard::blocking::Engine;
use blockyard::{Config, StorageLevel};
use serde_json::Value;

use crate::sandbox::Sandbox;

#[test]
fn stats_and_doctor_ask_the_running_engine() {
    let sandbox = Sandbox::new();
    sandbox.write("lost", "a file");
    let dirs = ["s", "t", "lost"].map(|dir| sandbox.path(dir));
    let engine = Engine::open(Config::new().dirs(dirs).shards(1).cache(64 << 20)).unwrap();
    engine.put("block", "bytes", StorageLevel::MemoryAndDisk).unwrap();
    engine.get_many(["block", "block", "absent"]);
    let json =
        |line| -> Value { serde_json::from_str(&sandbox.run(line).succeeds().stdout()).unwrap() };

    let stats = json("stats --dir t --json");
    let shard = &stats["shards"][0];
    assert!(stats["in_use"] == true && stats["disk_quota"] == 64 << 20 && stats["blocks"] == 1);
    assert!(
        shard["memory_hits"] == 2 && shard["misses"] == 1 && shard["put_latency"]["count"] == 1
    );
    sandbox.run("stats --dir s").succeeds().prints("In use").prints("memory hits").says("lost");
    let doctor = sandbox.run("doctor --dir s --dir t").succeeds().prints("started without it");
    assert_eq!(doctor.stdout().matches("in use, on 1 shard").count(), 1);

    engine.put("later", "bytes", StorageLevel::DiskOnly).unwrap();
    engine.stop().unwrap();
    let stats = json("stats --dir s --dir t --json");
    assert!(stats["in_use"] == false && stats["blocks"] == 2);
    assert_eq!(stats["shards"][0].get("misses"), None);
    assert!(!sandbox.run("doctor --dir s").succeeds().stdout().contains("in use"));
}
