//! Limits on the process. Each fails one operation at most, and never a directory or the process.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use blockyard::ErrorKind::Io;
use blockyard::StorageLevel::{DiskOnly, MemoryOnly};
use blockyard::blocking::Engine;
use blockyard::{Config, SyncMode};
use rustix::process::{Resource, Rlimit, Uid, geteuid, getrlimit, setrlimit};
use rustix::thread::set_thread_uid;

use crate::child::{isolated, skip};
use crate::host::{assert_works, unprivileged};
use crate::support::*;

fn with_limit<T>(resource: Resource, limit: usize, work: impl FnOnce() -> T) -> T {
    let original = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit as u64), ..original }).unwrap();
    let outcome = work();
    setrlimit(resource, original).unwrap();
    outcome
}

#[test]
fn a_put_works_again_once_descriptors_or_permissions_are_back() {
    unprivileged(|dir| {
        for (io, size) in BACK_ENDS.into_iter().flat_map(|io| [(io, KIB), (io, 5 * MIB)]) {
            let dir = dir.join(format!("{io:?}-{size}"));
            let engine = open(small().dir(&dir).io(io).persistent(SyncMode::Always));
            let put = || engine.put(block_id(0), payload(0, size), DiskOnly);
            assert_fails(with_limit(Resource::Nofile, 0, put), Io, &["Too many open files"]);
            fs::set_permissions(&dir, Permissions::from_mode(0o000)).unwrap();
            assert_fails(put(), Io, &["Permission denied"]);
            fs::set_permissions(&dir, Permissions::from_mode(0o700)).unwrap();
            put().unwrap();
            assert_blocks(&engine, [0], size);
            engine.stop().unwrap();
        }
    });
}

#[test]
fn a_cache_trusts_no_directory_that_an_unwritable_one_has_gone_on_without() {
    unprivileged(|dir| {
        let cache =
            |names: &[&str]| small().dirs(names.iter().map(|it| dir.join(it))).cache(16 << 20);
        put_blocks(&open(cache(&["a", "b"])), 0..20, KIB, DiskOnly);
        put_blocks(&open(cache(&["a"])), 0..20, 2 * KIB, DiskOnly);
        let set_mode =
            |mode| fs::set_permissions(dir.join("a/blockyard-store"), Permissions::from_mode(mode));
        set_mode(0o500).unwrap();
        assert_eq!(open(cache(&["a", "b"])).list("").unwrap().len(), 0);
        set_mode(0o700).unwrap();
    });
}

#[test]
#[ignore = "slow"]
fn a_limit_on_file_size_refuses_only_the_blocks_that_are_larger() {
    isolated(|dir| {
        for io in BACK_ENDS {
            let config = Config::new().dir(dir.join(format!("{io:?}"))).io(io);
            with_limit(Resource::Fsize, 2 * MIB, || {
                let engine = open(config.persistent(SyncMode::OnFlush));
                assert_fails(
                    engine.put("large", payload(0, 3 * MIB), DiskOnly),
                    Io,
                    &["too large"],
                );
                put_blocks(&engine, 0..1500, 100 * KIB, DiskOnly);
                put_blocks(&engine, 0..4, 2 * MIB, DiskOnly);
                assert_blocks(&engine, 4..1500, 100 * KIB);
                engine.stop().unwrap();
            });
        }
    });
}

#[test]
#[ignore = "slow"]
fn sixteen_shards_need_address_space_for_one_budget_and_any_can_fill_it() {
    isolated(|dir| {
        with_limit(Resource::As, 2816 * MIB, || {
            let engine = open(small().dir(dir).shards(16).memory(256 << 20));
            for shard in [0, 1, 2, 3] {
                let ids = Vec::from_iter(ids_on(&engine, shard).take(250));
                ids.iter().for_each(|id| engine.put(id, vec![1; MIB], MemoryOnly).unwrap());
                assert_holds(&engine, &ids[249], &[1; MIB]);
            }
        });
    });
}

#[test]
fn the_default_budget_fits_a_limit_on_address_space_or_data() {
    isolated(|dir| {
        for (resource, used) in [(Resource::As, "VmSize"), (Resource::Data, "VmData")] {
            let limit = memory_figure(used) + 1024 * MIB;
            let stats =
                with_limit(resource, limit, || assert_works(Config::new().dir(dir).scratch()));
            // What is in use varies: a thread that is starting maps twice its heap for a moment.
            assert!(stats.memory_budget <= limit as u64 / 4, "{} of {limit}", stats.memory_budget);
        }
    });
}

#[test]
fn a_shard_that_is_refused_every_further_thread_still_works() {
    isolated(|_| {
        if !geteuid().is_root() {
            return skip("only root can become a user who has no other threads");
        }
        set_thread_uid(Uid::from_raw(2_000_000_000 + std::process::id())).unwrap();
        let dir = tempfile::tempdir().unwrap();
        for io in BACK_ENDS {
            let config = small().dir(dir.path()).shards(1).io(io).persistent(SyncMode::Always);
            let attempt = || {
                let engine = Engine::open(config.clone())?;
                engine.put(block_id(0), payload(0, 5 * MIB), DiskOnly)?;
                assert_blocks(&engine, [0], 5 * MIB);
                engine.stop()
            };
            for threads in [2, 1] {
                assert_fails(
                    with_limit(Resource::Nproc, threads, attempt),
                    Io,
                    &["start a thread"],
                );
            }
            // The kernel counts a thread for a moment after it has been joined.
            wait_until(|| with_limit(Resource::Nproc, 3, attempt).is_ok());
        }
    });
}
