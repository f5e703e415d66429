//! Hosts that allow less: fewer CPUs or descriptors, no privileges, no io_uring.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::thread;

use blockyard::ErrorKind::{InvalidConfig, Panicked, Unsupported};
use blockyard::StorageLevel::DiskOnly;
use blockyard::blocking::Engine;
use blockyard::stats::IoPath;
use blockyard::stream::{ReceiverTracker, TcpClientReceiver, TcpListenerReceiver};
use blockyard::{Config, IoMode, Pinning, SyncMode};
use futures_lite::future::block_on;
use rustix::process::{Resource, Rlimit, Uid, geteuid, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity, set_thread_uid};

use crate::child::{isolated, skip};
use crate::support::*;

/// Runs `body` without root's privileges, in a directory that it owns. Threads inherit the user.
pub fn unprivileged(body: impl FnOnce(&Path)) {
    isolated(|_| {
        if geteuid().is_root() {
            set_thread_uid(Uid::from_raw(65534)).unwrap();
        }
        // That user may be unable to reach `target`.
        body(tempfile::tempdir().unwrap().path());
    });
}

pub fn assert_works(config: Config) -> blockyard::Stats {
    let engine = open(config);
    put_blocks(&engine, 0..100, 10 * KIB, DiskOnly);
    put_blocks(&engine, 100..101, 5 * MIB, DiskOnly);
    assert_blocks(&engine, 0..100, 10 * KIB);
    assert_blocks(&engine, [100], 5 * MIB);
    engine.stats().unwrap()
}

#[test]
fn an_unwritable_directory_is_named_and_nothing_is_left() {
    unprivileged(|dir| {
        let locked = dir.join("locked");
        fs::create_dir(&locked).unwrap();
        fs::set_permissions(&locked, Permissions::from_mode(0o555)).unwrap();
        for unwritable in [locked.clone(), locked.join("below")] {
            let scratch = small().dirs([&dir.join("good"), &unwritable]);
            for config in [scratch.clone(), scratch.persistent(SyncMode::Always)] {
                let phrases = [unwritable.to_str().unwrap(), "cannot write", "Permission denied"];
                assert_fails(Engine::open(config), InvalidConfig, &phrases);
                assert_eq!(tree(dir), [&*locked]);
            }
        }
    });
}

#[test]
fn root_may_read_the_store_of_another_user_but_not_write_to_it() {
    if !geteuid().is_root() {
        return skip("it needs root");
    }
    let sandbox = Sandbox::new();
    put_blocks(&open(sandbox.persistent()), 0..10, KIB, DiskOnly);
    tree(sandbox.path()).iter().for_each(|it| chown(it, Some(65534), None).unwrap());
    let before = snapshot(sandbox.path());
    assert_fails(Engine::open(sandbox.persistent()), InvalidConfig, &["belongs to user 65534"]);
    assert_blocks(&open(sandbox.persistent().read_only(true)), 0..10, KIB);
    assert_eq!(snapshot(sandbox.path()), before);
}

#[test]
fn a_low_locked_memory_limit_is_no_obstacle() {
    unprivileged(|dir| {
        setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), maximum: Some(64 << 10) })
            .unwrap();
        let stats = assert_works(small().dir(dir).shards(8));
        assert_eq!(stats.io == IoPath::Blocking, stats.io_fallback.is_some());
    });
}

/// Makes a system call fail for this thread and its descendants, as Docker's default profile does.
#[allow(unsafe_code)]
fn deny(system_call: libc::c_long) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, system_call as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: `filter` points to `len` steps, and the kernel copies them before this returns.
    let status = unsafe {
        libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as libc::c_ulong, &filter)
    };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
}

fn assert_falls_back_without(system_call: libc::c_long) {
    isolated(|dir| {
        deny(system_call);
        let config = small().dir(dir).persistent(SyncMode::Always);
        assert_fails(
            Engine::open(config.clone().io(IoMode::Uring)),
            Unsupported,
            &["io_uring", "seccomp"],
        );
        assert_eq!(tree(dir).len(), 0);
        let stats = assert_works(config);
        assert_eq!(stats.io, IoPath::Blocking);
        assert!(stats.io_fallback.unwrap().contains("seccomp"));
    });
}

#[test]
fn without_io_uring_setup_the_engine_falls_back_and_says_why() {
    assert_falls_back_without(libc::SYS_io_uring_setup);
}

#[test]
fn without_io_uring_register_the_engine_falls_back_and_says_why() {
    assert_falls_back_without(libc::SYS_io_uring_register);
}

#[test]
fn without_io_uring_enter_the_engine_falls_back_and_says_why() {
    assert_falls_back_without(libc::SYS_io_uring_enter);
}

#[test]
fn without_linux_aio_the_pool_does_the_reads() {
    isolated(|dir| {
        for system_call in [libc::SYS_io_setup, libc::SYS_io_submit, libc::SYS_io_getevents] {
            let restricted = || {
                deny(system_call);
                assert_works(small().dir(dir).io(IoMode::Blocking));
            };
            thread::scope(|scope| drop(scope.spawn(restricted)));
        }
    });
}

/// A profiler's signals, or a stop and a continue, interrupt whichever system call a thread is in.
#[test]
#[allow(unsafe_code)]
fn signals_disturb_no_shard() {
    extern "C" fn ignore(_: libc::c_int) {}
    isolated(|dir| {
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGPROF, ignore as *const () as libc::sighandler_t) };
        for io in BACK_ENDS {
            let engine = open(small().dir(dir).io(io));
            put_blocks(&engine, 0..100, 4 * KIB, DiskOnly);
            engine.flush().unwrap();
            let id_of = |task: fs::DirEntry| task.file_name().to_str().unwrap().parse().unwrap();
            let threads: Vec<libc::pid_t> =
                fs::read_dir("/proc/self/task").unwrap().flatten().map(id_of).collect();
            thread::scope(|scope| {
                let reader =
                    scope.spawn(|| (0..20).for_each(|_| assert_blocks(&engine, 0..100, 4 * KIB)));
                for &id in threads.iter().cycle().take_while(|_| !reader.is_finished()) {
                    // SAFETY: it only signals a thread of this process.
                    unsafe {
                        libc::syscall(libc::SYS_tgkill, std::process::id(), id, libc::SIGPROF)
                    };
                }
            });
        }
    });
}

#[test]
fn without_io_uring_sockets_still_feed_a_stream() {
    isolated(|dir| {
        deny(libc::SYS_io_uring_setup);
        let engine = open(small().dir(dir).persistent(SyncMode::Always));
        let listener = TcpListenerReceiver::bind("127.0.0.1:0").unwrap();
        TcpStream::connect(listener.local_addr()).unwrap().write_all(b"dialled in\n").unwrap();
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpClientReceiver::new(server.local_addr().unwrap().to_string());
        let builder = ReceiverTracker::builder().receiver(listener).receiver(client);
        let (tracker, batches) = builder.blocking_start(engine.as_async()).unwrap();
        server.accept().unwrap().0.write_all(b"dialled out\n").unwrap();

        let mut lines = BTreeSet::new();
        for batch in batches.blocking().map(Result::unwrap) {
            for block in batch.blocks() {
                lines.extend(batch.blocking_read(block).unwrap().iter().map(<[u8]>::to_vec));
            }
            batch.blocking_ack().unwrap();
            if lines.len() == 2 {
                tracker.stop();
            }
        }
        assert_eq!(Vec::from_iter(lines), [&b"dialled in"[..], b"dialled out"]);
        assert_eq!(engine.stats().unwrap().io, IoPath::Blocking);
    });
}

/// Lowers the limit a step at a time, from where an engine works to where it cannot open.
#[test]
fn too_few_descriptors_give_an_error_and_leave_nothing() {
    isolated(|dir| {
        let original = getrlimit(Resource::Nofile);
        for io in BACK_ENDS {
            let attempt = || {
                let engine = Engine::open(small().dir(dir).io(io).pack_below(4096))?;
                for size in [KIB, 8 * KIB] {
                    engine.put("block", payload(0, size), DiskOnly)?;
                    engine.flush()?;
                    assert!(engine.get("block")?.unwrap() == payload(0, size)[..]);
                }
                engine.stop()
            };
            let is_enough = |limit| {
                setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..original }).unwrap();
                let outcome = attempt().map_err(|error| error.kind());
                setrlimit(Resource::Nofile, original).unwrap();
                assert!(tree(dir).is_empty() && outcome != Err(Panicked), "{io:?}, limit {limit}");
                outcome.is_ok()
            };
            let enough = Vec::from_iter((1..=64).rev().filter(|&limit| is_enough(limit)));
            assert!(enough.contains(&64) && !enough.contains(&1), "{io:?} worked at {enough:?}");
        }
    });
}

fn allowed_cpus() -> Vec<usize> {
    let mask = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect()
}

#[test]
fn shards_stay_within_the_affinity_mask() {
    isolated(|dir| {
        let (cpu, mut mask) = (allowed_cpus().pop().unwrap(), CpuSet::new());
        let config = Config::new().scratch().dir(dir);
        let pinned = open(config.clone().pinning(Pinning::Cpus(vec![cpu])));
        let task = block_on(pinned.as_async().spawn_on(0, || async { allowed_cpus() }));
        assert_eq!(task.unwrap().wait().unwrap(), [cpu]);

        mask.set(cpu);
        sched_setaffinity(None, &mask).unwrap();
        let seats =
            |config| Vec::from_iter(assert_works(config).shards.iter().map(|shard| shard.cpu));
        assert_eq!(seats(config.clone()), [Some(cpu)]);
        assert_eq!(seats(config.clone().pinning(Pinning::Off)), [None]);
        let forbidden = Engine::open(config.pinning(Pinning::Cpus(vec![cpu ^ 1])));
        assert_fails(forbidden, InvalidConfig, &[&format!("CPU {} is not among", cpu ^ 1)]);
    });
}
