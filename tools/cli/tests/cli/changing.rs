//! Files that change while `put` or `import` reads them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::sandbox::{Run, Sandbox};

const SIZE: u64 = 256 << 20;

/// How far a process has read the file called `name`, if it has that open.
fn position(process: u32, name: &str) -> Option<u64> {
    let mut open = fs::read_dir(format!("/proc/{process}/fd")).ok()?.flatten();
    let fd = open.find(|fd| fd.path().read_link().is_ok_and(|path| path.ends_with(name)))?;
    let info = fs::read_to_string(format!("/proc/{process}/fdinfo/{}", fd.file_name().display()));
    info.ok()?.lines().next()?.strip_prefix("pos:")?.trim().parse().ok()
}

/// Runs a command, and calls `change` while it is stopped in the middle of reading `tree/file`.
fn interrupt(sandbox: &Sandbox, line: &str, change: impl FnOnce()) -> Run {
    let mut child = sandbox.command(line).spawn().unwrap();
    while position(child.id(), "tree/file").is_none_or(|read| read == 0) {
        assert!(child.try_wait().unwrap().is_none(), "it ended before it was seen reading");
    }
    let process = Pid::from_child(&child);
    kill_process(process, Signal::STOP).unwrap();
    waitid(WaitId::Pid(process), WaitIdOptions::STOPPED).unwrap();
    change();
    kill_process(process, Signal::CONT).unwrap();
    Run(child.wait_with_output().unwrap())
}

#[test]
#[ignore = "slow"]
fn a_file_that_changes_leaves_the_older_block() {
    let changes: [fn(&File); 3] = [
        |file| file.set_len(10).unwrap(),
        |file| file.set_len(SIZE + 1).unwrap(),
        |file| {
            let modified = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(b"rewritten", 0).unwrap();
            file.set_modified(modified).unwrap();
        },
    ];
    let sandbox = Sandbox::new();
    sandbox.write("tree/file", "good");
    sandbox.run("import --dir s tree").succeeds();
    let file = File::create(sandbox.path("tree/file")).unwrap();
    for line in ["import --dir s tree", "put --dir s file tree/file"] {
        for change in changes {
            file.set_len(SIZE).unwrap();
            interrupt(&sandbox, line, || change(&file)).fails("changed while it was being read");
            assert_eq!(sandbox.run("get --dir s file").succeeds().stdout(), "good");
        }
    }
}

#[test]
fn a_file_whose_size_is_not_what_is_read_has_not_changed() {
    let sandbox = Sandbox::new();
    for path in ["/proc/version", "/sys/devices/system/cpu/online"] {
        sandbox.run(&format!("put --dir s a {path}")).succeeds();
        assert_eq!(sandbox.run("get --dir s a").stdout(), fs::read_to_string(path).unwrap());
    }
    sandbox.write("file", "header\nrest");
    sandbox.shell("{ read header; blockyard put --dir s a; } < file").succeeds();
    assert_eq!(sandbox.run("get --dir s a").stdout(), "rest");
}
