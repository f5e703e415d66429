//! What a benchmark must leave alone, and what it must not leave behind.

use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use walkdir::WalkDir;

use super::against_fio::has_fio;
use crate::sandbox::{Run, Sandbox};

#[test]
fn files_and_stores_that_a_job_names_stay_as_they_were() {
    let sandbox = Sandbox::new();
    sandbox.store_ids(&["0/0"]);
    sandbox.write("s/precious", "mine");
    let before = sandbox.snapshot("s");
    let absolute = sandbox.path("s/precious");
    let jobs = format!(
        "[global] size=1m rw=write stonewall unlink=1 [scratch] filename=precious directory=s \
         [durable] filename={} end_fsync=1",
        absolute.display()
    );
    for flags in ["", "--dir s"].into_iter().chain(has_fio().then_some("--compare fio --rounds 1"))
    {
        sandbox.bench(&jobs, flags).succeeds().prints(sandbox.path("s").to_str().unwrap());
        assert!(sandbox.snapshot("s") == before, "{flags}");
    }
    sandbox.bench("[job] size=1m directory=absent", "").fails("\"absent\" does not exist");
    sandbox.bench("[job] size=900t bs=1m", "").fails("is free");
}

#[test]
fn a_log_replaces_only_a_log() {
    let (sandbox, job) = (Sandbox::new(), "[job] size=8k write_bw_log=x");
    sandbox.bench(job, "").succeeds();
    sandbox.bench(job, "").succeeds();
    sandbox.write("x_bw.1.log", "mine");
    sandbox.bench(job, "").fails("something other than a log is there");
    assert_eq!(fs::read(sandbox.path("x_bw.1.log")).unwrap(), b"mine");

    sandbox.write("empty", "");
    symlink("empty", sandbox.path("y_bw.1.log")).unwrap();
    sandbox.bench("[job] size=8k write_bw_log=y", "").fails("something other than a log is there");
}

#[test]
fn an_interrupted_bench_reports_and_removes_its_data() {
    let cases = [
        ("--callers=tasks", Signal::INT, ".seg"),
        ("--fsync=8", Signal::TERM, ".seg"),
        ("--callers=shards --persistent", Signal::INT, ".seg"),
        ("--ioengine=stream --sync=1", Signal::INT, ".seg"),
        ("--compare=fio", Signal::TERM, "/f0"),
    ];
    for (flags, signal, data) in cases.into_iter().filter(|it| !it.0.contains("fio") || has_fio()) {
        let sandbox = Sandbox::new();
        let line = format!(
            "bench --rw=write --size=8m --direct=1 --rate=8m --time_based --runtime=100 {flags}"
        );
        let (child, started) = (sandbox.command(&line).spawn().unwrap(), Instant::now());
        let files = || WalkDir::new(sandbox.path("")).into_iter().flatten();
        while !files().any(|file| file.path().to_string_lossy().ends_with(data)) {
            assert!(started.elapsed() < Duration::from_secs(60), "{flags}: no data appeared");
            thread::sleep(Duration::from_millis(1));
        }
        kill_process(Pid::from_child(&child), signal).unwrap();
        let run = Run(child.wait_with_output().unwrap()).says("interrupted");
        assert_eq!(run.0.status.code(), Some(128));
        run.prints(if flags.contains("fio") { "Versions: blockyard" } else { "job: (groupid=0" });
        assert_eq!(sandbox.names(""), [""; 0], "{flags}");
    }
}

#[test]
fn rewriting_a_file_takes_a_small_multiple_of_its_size() {
    for options in ["--bs=4k", "--bs=1m --end_fsync=1"] {
        let sandbox = Sandbox::new();
        let line =
            format!("bench --shards 2 --rw=randwrite --size=4m --direct=1 --loops=40 {options}");
        let (mut child, mut most) = (sandbox.command(&line).spawn().unwrap(), 0);
        while child.try_wait().unwrap().is_none() {
            // Listing first keeps a file that is deleted from counting beside its successor.
            let files = Vec::from_iter(WalkDir::new(sandbox.path("")).into_iter().flatten());
            let files = files.iter().flat_map(|it| it.metadata()).filter(|it| it.is_file());
            most = files.map(|file| file.len()).sum::<u64>().max(most);
        }
        Run(child.wait_with_output().unwrap()).succeeds();
        assert!(most <= (3 * 4 + 2 * 4 + 1) << 20, "{options}: {most}");
    }
}
