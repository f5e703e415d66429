//! Limits on the process, and standard streams that refuse for a while.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::process::Child;
use std::thread;
use std::time::Duration;

use rustix::io::ioctl_fionbio;

use crate::sandbox::{Run, Sandbox, noise};

#[test]
fn a_limit_on_file_size_is_an_error_and_no_signal() {
    let sandbox = Sandbox::new();
    sandbox.write("tree/large", noise(9 << 20));
    sandbox.write("tree/small", "x");
    sandbox.run("import --dir s tree").succeeds();
    for line in ["get --dir s large > got", "export --dir s out", "put --dir s large tree/large"] {
        sandbox.shell(&format!("ulimit -f 4096; exec blockyard {line}")).fails("File too large");
    }
    assert_eq!(sandbox.names("out"), ["small"]);
    sandbox.shell("ulimit -f 4096; exec blockyard doctor").prints("warn  file size");
    sandbox.run("verify --dir s").succeeds().prints("2 blocks intact");
}

#[test]
fn a_tree_is_copied_with_few_descriptors_or_little_address_space() {
    let sandbox = Sandbox::new();
    sandbox.generate_tree();
    sandbox.write(format!("tree/{}file", "deep/".repeat(40)), "x");
    for (limit, out) in [("-n 32", "a"), ("-v 600000", "b")] {
        for line in ["import tree", &format!("export {out}")] {
            let store = format!("--dir s{out} --shards 1 --memory 8MiB");
            sandbox.shell(&format!("ulimit {limit}; blockyard {line} {store}")).succeeds();
        }
        sandbox.assert_same_trees("tree", out);
    }
}

/// Only root can become a user who has no other threads.
#[test]
fn refused_threads_end_in_success_or_an_error() {
    let sandbox = Sandbox::new();
    let user = 2_000_000_000 + std::process::id();
    let as_user = format!("setpriv --reuid {user} --regid {user} --clear-groups");
    if !sandbox.shell(&format!("{as_user} prlimit --nproc=1 true")).0.status.success() {
        return eprintln!("SKIPPED: it needs root, setpriv and prlimit");
    }
    // That user may be unable to reach the build directory.
    let home = tempfile::tempdir().unwrap();
    let home = home.path().display();
    let script = format!(
        "cd {home}; cp $(command -v blockyard) .; mkdir tree; seq 9 > tree/a; seq 99999 > tree/b
        chown -R {user} ."
    );
    sandbox.shell(&script).succeeds();
    let run = |threads: u32, line: &str| {
        sandbox.shell(&format!(
            "cd {home}; exec {as_user} prlimit --nproc={threads} ./blockyard {line} --dir s --shards 1"
        ))
    };
    run(3, "put a tree/b").succeeds();
    run(3, "rm a").succeeds();
    run(16, "import tree").succeeds();
    run(16, "export out").succeeds();
    sandbox.shell(&format!("cd {home}; diff -r tree out")).succeeds();
    run(1, "bench --size=1m").fails("cannot start");
    let thinking = "bench --size=1m --ioengine=libaio --iodepth=999 --thinktime=5ms \
        --thinktime_blocks=999 --time_based --runtime=60";
    let threads = 32 + thread::available_parallelism().unwrap().get() as u32;
    assert!(!run(threads, thinking).fails("cannot start a thread").stderr().contains("panicked"));
}

/// Returns once the main thread of `child` waits for a stream, or the process has ended.
fn wait_for_poll(child: &mut Child) {
    let wchan = format!("/proc/{}/wchan", child.id());
    for _ in 0..2000 {
        if child.try_wait().unwrap().is_some()
            || fs::read_to_string(&wchan).is_ok_and(|place| place.contains("poll"))
        {
            break;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn streams_that_do_not_block_are_waited_for() {
    let (sandbox, data) = (Sandbox::new(), noise(1 << 20));
    let (reader, mut writer) = io::pipe().unwrap();
    ioctl_fionbio(&reader, true).unwrap();
    let mut put = sandbox.command("put --dir s a").stdin(reader).spawn().unwrap();
    wait_for_poll(&mut put);
    writer.write_all(&data).unwrap();
    drop(writer);
    Run(put.wait_with_output().unwrap()).succeeds();

    let (mut reader, writer) = io::pipe().unwrap();
    ioctl_fionbio(&writer, true).unwrap();
    let mut get = sandbox.command("get --dir s a").stdout(writer).spawn().unwrap();
    wait_for_poll(&mut get);
    let mut got = Vec::new();
    reader.read_to_end(&mut got).unwrap();
    Run(get.wait_with_output().unwrap()).succeeds();
    assert!(got == data);
}

#[test]
fn help_that_cannot_be_written_fails() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let help = Sandbox::new().command("--help").stdout(full).output().unwrap();
    Run(help).fails("cannot write to stdout");
}
