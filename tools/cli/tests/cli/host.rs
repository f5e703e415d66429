//! Hosts that allow more or less, and the command that looks at them: `doctor`.

use std::{env, thread};

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::sandbox::{Run, Sandbox};

/// Runs `test` on a thread whose child processes get EPERM from these calls, as in a container. A
/// call with no rules is always denied.
pub fn denying(
    calls: impl IntoIterator<Item = (i64, Vec<SeccompRule>)>,
    test: impl FnOnce() + Send,
) {
    let (denied, arch) = (SeccompAction::Errno(libc::EPERM as u32), env::consts::ARCH.try_into());
    let filter = SeccompFilter::new(
        calls.into_iter().collect(),
        SeccompAction::Allow,
        denied,
        arch.unwrap(),
    );
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            seccompiler::apply_filter(&program).unwrap();
            test();
        });
    });
}

/// Matches a read or write of at least 4 KiB.
fn page_or_more() -> Vec<SeccompRule> {
    let length = SeccompCondition::new(2, SeccompCmpArgLen::Qword, SeccompCmpOp::Ge, 4096);
    vec![SeccompRule::new(vec![length.unwrap()]).unwrap()]
}

#[test]
fn without_io_uring_the_blocking_back_end_does_the_same_job() {
    let sandbox = Sandbox::new();
    sandbox.generate_tree();
    let calls = [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];
    denying(calls.map(|call| (call, Vec::new())), || {
        sandbox.run("import --dir s --io uring tree").fails("not available").says("seccomp");
        assert!(!sandbox.path("s").exists());
        sandbox.run("import --dir s tree").succeeds().says("(blocking, ");
        sandbox.run("export --dir s --shards 3 out").succeeds().says("(blocking, ");
        sandbox.run("doctor").succeeds().prints("warn  io_uring").prints("fix: allow");
        sandbox.run("doctor --io uring").fails("1 check failed");
    });
    sandbox.assert_same_trees("tree", "out");
}

#[test]
fn with_io_uring_the_data_needs_no_ordinary_reads_or_writes() {
    let sandbox = Sandbox::new();
    if sandbox.run("doctor").stdout().contains("warn  io_uring") {
        return eprintln!("skipped: this host does not allow io_uring");
    }
    sandbox.generate_tree();
    // The dynamic loader makes a few short reads of its own.
    let reads = (libc::SYS_pread64, page_or_more());
    let others = [
        libc::SYS_pwrite64,
        libc::SYS_pwritev,
        libc::SYS_pwritev2,
        libc::SYS_preadv,
        libc::SYS_preadv2,
    ];
    denying(others.map(|call| (call, Vec::new())).into_iter().chain([reads]), || {
        sandbox.run("import --dir other --io blocking tree").fails("not permitted");
        sandbox.run("import --dir s tree").succeeds().says("(io_uring, ");
        sandbox.run("export --dir s out").succeeds();
    });
    sandbox.assert_same_trees("tree", "out");
}

#[test]
fn import_claims_no_success_if_the_store_cannot_take_the_data() {
    let sandbox = Sandbox::new();
    sandbox.write("tree/file", "x");
    // Opening writes less than a page at a time, so only blocks are refused.
    denying([(libc::SYS_pwrite64, page_or_more())], || {
        let import = sandbox.run("import --dir s --io blocking tree").fails("may not be on disk");
        assert!(!import.stderr().contains("imported"));
    });
}

#[test]
fn doctor_needs_no_store_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let topics = ["io_uring", "CPUs", "memory", "open files", "memlock", "O_DIRECT"];
    topics.into_iter().fold(sandbox.run("doctor").succeeds(), Run::prints);
    sandbox.run("doctor --dir not/yet").succeeds().prints("does not exist yet");
    sandbox
        .run("doctor --dir file")
        .fails("1 check failed")
        .prints("not a directory")
        .prints("fix:");
    assert_eq!(sandbox.names(""), ["file"]);
}
