//! `blockyard stream --follow`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::Signal;

use crate::sandbox::Sandbox;
use crate::stream::{Live, shell, written};

/// The patterns match the rotated files of the logs that end in `-all`, and not the others'.
const LOGS: [&str; 4] = ["rename", "rename-all", "copy", "copy-all"];
const FOLLOW_LOGS: &str = "stream --follow logs/*.log --follow logs/*-all.log.* --dir s --out out \
    --batch-interval 20ms --memory 64MiB";

fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never happened");
        thread::sleep(Duration::from_millis(50));
    }
}

/// 64 bytes, so that none spans two pages and can be copied by half.
fn line(log: &str, number: u64) -> String {
    format!("{log:<12}{number:051}\n")
}

/// Writes numbered lines until `is_done`, and gives their count. It is late to follow a rename, and
/// then also writes lines in two halves.
fn write_log(sandbox: &Sandbox, log: &str, is_done: &AtomicBool) -> u64 {
    let path = sandbox.path(format!("logs/{log}.log"));
    let open = || File::options().append(true).open(&path);
    let (mut file, mut count) = (open().unwrap(), 0);
    while !is_done.load(Relaxed) {
        for _ in 0..5 {
            let line = line(log, count);
            let (first, second) = line.split_at(if log.starts_with("rename") { 20 } else { 0 });
            file.write_all(first.as_bytes()).unwrap();
            thread::sleep(Duration::from_micros(200));
            file.write_all(second.as_bytes()).unwrap();
            count += 1;
        }
        if fs::metadata(&path).is_ok_and(|it| it.ino() != file.metadata().unwrap().ino()) {
            file = open().unwrap_or(file);
        }
    }
    count
}

fn numbers_of(log: &str, text: &str) -> Vec<u64> {
    let own = text.lines().filter_map(|line| line.strip_prefix(&format!("{log:<12}")));
    own.map(|number| number.parse().unwrap()).collect()
}

#[test]
#[ignore = "slow"]
fn with_logrotate_and_kills_the_output_is_the_input() {
    let kills = env::var("BLOCKYARD_FOLLOW_KILLS").map_or(25, |text| text.parse().unwrap());
    let (sandbox, mut random) = (Sandbox::new(), fastrand::Rng::with_seed(kills));
    let rule = |log: &str| {
        sandbox.write(format!("logs/{log}.log"), "");
        let mode = if log.starts_with("rename") { "create" } else { "copytruncate" };
        format!("{:?} {{\n{mode}\nrotate 2000\n}}\n", sandbox.path(format!("logs/{log}.log")))
    };
    sandbox.write("rules", LOGS.map(rule).concat());
    sandbox.shell("chmod go-w rules logs").succeeds();
    let rotate = || sandbox.shell("PATH=$PATH:/usr/sbin logrotate --force --state state rules");
    // What is rotated to a name that does not match before the first start is not followed.
    let mut live = Live::start(&sandbox, FOLLOW_LOGS);
    sandbox.write("logs/first.log", line("first", 0));
    live.says("batch ");
    drop(live);

    let (is_done, mut rotations) = (AtomicBool::new(false), 0);
    let counts = thread::scope(|scope| {
        let (sandbox, is_done) = (&sandbox, &is_done);
        let writers = LOGS.map(|log| scope.spawn(move || write_log(sandbox, log, is_done)));
        let killer = scope.spawn(move || {
            for _ in 0..kills {
                let mut child =
                    sandbox.command(FOLLOW_LOGS).stderr(Stdio::inherit()).spawn().unwrap();
                thread::sleep(Duration::from_millis(random.u64(..600)));
                child.kill().unwrap();
                assert_eq!(child.wait().unwrap().code(), None, "it ended by itself");
                thread::sleep(Duration::from_millis([0, 0, 50, 500][random.usize(..4)]));
            }
        });
        let mut failure = None;
        while !killer.is_finished() && failure.is_none() {
            failure = Some(rotate()).filter(|run| !run.0.status.success());
            rotations += 1;
            thread::sleep(Duration::from_millis(150));
        }
        is_done.store(true, Relaxed);
        failure.map(|run| run.succeeds());
        writers.map(|writer| writer.join().unwrap())
    });

    let live = Live::start(&sandbox, FOLLOW_LOGS);
    for log in LOGS {
        let file = File::options().append(true).open(sandbox.path(format!("logs/{log}.log")));
        file.unwrap().write_all(line("end", 0).as_bytes()).unwrap();
    }
    wait_until(|| numbers_of("end", &written(&sandbox)).len() >= LOGS.len());
    live.stop(Signal::TERM);

    let on_disk = sandbox.snapshot("logs").into_values().flatten().flatten().collect();
    let (output, on_disk) = (written(&sandbox), String::from_utf8(on_disk).unwrap());
    assert!(output.lines().all(|line| line.len() == 63), "a line was cut or joined");
    for (log, count) in LOGS.into_iter().zip(counts) {
        let (read, kept) = (numbers_of(log, &output), numbers_of(log, &on_disk));
        assert_eq!(read.windows(2).find(|pair| pair[0] >= pair[1]), None, "{log} is out of order");
        assert_eq!(kept.iter().find(|it| read.binary_search(it).is_err()), None, "lost from {log}");
        assert!(log.starts_with("copy") || read.len() as u64 == count);
        let (kept, read) = (kept.len(), read.len());
        println!("{log}: {count} written, {kept} kept by {rotations} rotations, {read} read");
    }
}

#[test]
fn a_thousand_files_are_followed_with_256_descriptors() {
    let sandbox = Sandbox::new();
    let mut expected = Vec::new();
    for round in 0..2 {
        fs::create_dir_all(sandbox.path("logs")).unwrap();
        for number in 0..1000 {
            let path = sandbox.path(format!("logs/{number}.log"));
            expected.push(format!("{number} {round}"));
            let mut file = File::options().append(true).create(true).open(path).unwrap();
            writeln!(file, "{number} {round}").unwrap();
        }
        let script = "ulimit -n 256; exec $0 stream --follow 'logs/*' --dir s --out out --batch-interval 50ms";
        let live = Live::spawn(shell(&sandbox, script));
        wait_until(|| {
            sandbox.path("out").exists() && written(&sandbox).lines().count() >= expected.len()
        });
        live.stop(Signal::TERM);
    }
    let mut lines: Vec<_> = written(&sandbox).lines().map(String::from).collect();
    lines.sort();
    expected.sort();
    assert_eq!(lines, expected);
}

#[test]
fn what_cannot_be_followed_is_named_once_and_its_own_files_are_left_out() {
    let sandbox = Sandbox::new();
    sandbox
        .shell(
            "echo a >app.log; echo no | gzip >old.gz; mkfifo pipe; echo no >secret; chmod 0 secret",
        )
        .succeeds();
    // Root reads any file unless it gives that up.
    let script = "[ $(id -u) != 0 ] || as='setpriv --bounding-set -dac_override,-dac_read_search'
        exec $as $0 stream --follow '**' --dir s --out . --batch-interval 10ms 2>messages";
    let mut live = Live::spawn(shell(&sandbox, script));
    let batches = || sandbox.shell("cat batch-* || true").stdout();
    for (expected, next) in [("a\n", "b"), ("a\nb\n", "c"), ("a\nb\nc\n", "half")] {
        wait_until(|| batches().len() >= expected.len());
        assert_eq!(batches(), expected);
        let ending = if next == "half" { "" } else { "\\n" };
        sandbox.shell(&format!("printf '{next}{ending}' >>app.log")).succeeds();
    }
    assert!(live.end(Signal::TERM).success());
    assert_eq!(batches(), "a\nb\nc\n");
    let messages = fs::read_to_string(sandbox.path("messages")).unwrap();
    for reason in [
        "old.gz\": it is compressed",
        "pipe\": it is not a regular file",
        "secret\": Permission denied",
        "app.log\" is not read, since it has no newline yet",
    ] {
        assert_eq!(messages.matches(reason).count(), 1, "{reason}: {messages}");
    }
}

#[test]
fn stats_shows_the_backlog_and_why_the_receiver_waits_and_what_a_kill_left() {
    let sandbox = Sandbox::new();
    sandbox.write("app.log", line("app", 0).repeat(100_000));
    // Nobody reads its stdout.
    let mut live = Live::start(&sandbox, "stream --follow app.log --dir s --max-backlog 2MiB");
    live.says("the backlog is full");
    let streams = || {
        let json = sandbox.run("stats --dir s --json").succeeds().stdout();
        serde_json::from_str::<serde_json::Value>(&json).unwrap()["streams"].take()
    };
    wait_until(|| {
        streams()["inputs"][0]["waits_for"] == "backlog" && streams()["backlog_batches"] == 2
    });
    let run = sandbox.run("stats --dir s").succeeds();
    run.prints("2.0 MiB of at most 2.0 MiB; blocks: 2, batches: 2, age: ")
        .prints("room in the backlog");
    drop(live);
    assert!(streams()["backlog_blocks"] == 2 && streams()["backlog_age_ms"].is_u64());
    sandbox.run("stream - --dir s --out out").succeeds();
    assert!(streams().is_null());
}
