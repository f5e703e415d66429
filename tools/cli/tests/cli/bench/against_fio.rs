//! The same jobs on the engine and on fio.

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::{counts, jobs_of};
use crate::sandbox::{Run, Sandbox};

/// Jobs, with the reads, writes and syncs that fio 3.33 gives the first of them.
const CASES: [(&str, [u64; 3]); 21] = [
    ("size=1m", [256, 0, 0]),
    ("size=1MiB bs=4KiB rw=write", [0, 250, 0]),
    ("size=10k loops=3", [6, 0, 0]),
    ("size=10k rw=randread", [2, 0, 0]),
    ("size=10k rw=randread norandommap", [3, 0, 0]),
    ("size=64k io_size=200k rw=randwrite", [0, 50, 0]),
    ("size=64k io_size=202k", [51, 0, 0]),
    ("size=1m io_size=40k loops=2", [20, 0, 0]),
    ("size=64k io_size=160k loops=2 rw=write", [0, 48, 0]),
    ("size=1m number_ios=7 loops=2 ioengine=libaio iodepth=4 rw=randread", [14, 0, 0]),
    ("size=100k nrfiles=3 rw=randread", [24, 0, 0]),
    ("filesize=40k nrfiles=3 offset=8k rw=write", [0, 24, 0]),
    ("filesize=40k nrfiles=3 size=48k", [12, 0, 0]),
    ("size=64k filename=a:b numjobs=3 offset_increment=16k group_reporting", [48, 0, 0]),
    ("size=1m rw=randread random_distribution=zipf:1.2 io_size=2m", [512, 0, 0]),
    ("size=256k rw=randwrite verify=crc32c loops=2 verify_state_save=0", [128, 128, 0]),
    ("size=4k io_size=20k rw=randwrite norandommap verify=md5 verify_state_save=0", [1, 5, 0]),
    ("size=128k rw=write fsync=8", [0, 32, 3]),
    ("size=128k rw=write fdatasync=5", [0, 32, 6]),
    ("size=128k rw=randrw rwmixread=0 bs=4k,8k norandommap", [0, 16, 0]),
    ("size=1m bs=64k rw=write filename=f [second] stonewall filename=f rw=randread", [0, 16, 0]),
];

pub fn has_fio() -> bool {
    let is_there = Command::new("fio").arg("--version").output().is_ok();
    if !is_there {
        eprintln!("skipped what needs fio, which is not installed");
    }
    is_there
}

#[test]
fn operations_and_bytes_are_as_many_as_fios() {
    let (sandbox, mut file, mut expected) = (Sandbox::new(), String::new(), Vec::new());
    for (index, (options, counts)) in CASES.into_iter().enumerate() {
        file += &format!("[case{index}] new_group {options} ");
        expected.push(counts);
    }
    let ours = Vec::from_iter(sandbox.bench_jobs(&file).iter().map(counts));
    if has_fio() {
        let mut fio = Command::new("fio");
        let fio = fio.args(["--output-format=json", "job.fio"]).current_dir(sandbox.path(""));
        let report = Run(fio.output().unwrap()).succeeds().stdout();
        assert_eq!(ours, Vec::from_iter(jobs_of(&report).iter().map(counts)));
    }
    assert_eq!(Vec::from_iter(ours.iter().map(|it| &it[..3]).take(CASES.len())), expected);
}

#[test]
fn compare_gives_both_sides_figures_for_every_round() {
    if !has_fio() {
        return;
    }
    let sandbox = Sandbox::new();
    let jobs = "[global] filename=f size=1m [put] rw=randwrite bssplit=4k/50:8k verify=md5 numjobs=1 \
        [<get>] stonewall rw=randread numjobs=2 random_distribution=zoned:80/20:20/80";
    let flags = "--compare fio --rounds 2 --report out.html --output out.json --output-format json";
    sandbox.bench(jobs, flags).succeeds();
    let report = jobs_of(&fs::read_to_string(sandbox.path("out.json")).unwrap());
    let rows =
        Vec::from_iter(report.iter().map(|it| format!("{} {}", it["jobname"], it["direction"])));
    assert_eq!(rows, [r#""put" "read""#, r#""put" "write""#, r#""<get>" "read""#]);
    for figures in report.iter().flat_map(|row| [&row["iops"], &row["p99_ns"]]) {
        for side in ["blockyard", "fio"] {
            let rounds = figures[side].as_array().unwrap().iter().flat_map(Value::as_f64);
            assert_eq!(rounds.filter(|&figure| figure > 0.0).count(), 2, "{figures}");
        }
    }
    let page = fs::read_to_string(sandbox.path("out.html")).unwrap();
    assert!(page.contains("&lt;get&gt;") && !page.contains("<get>") && page.contains("hugetlb=1"));
    assert_eq!(sandbox.names(""), ["job.fio", "out.html", "out.json"]);

    let timed = "[job] size=1m rw=randread runtime=1 time_based";
    sandbox.bench(timed, "--compare fio --rounds 1 --report out.html").succeeds();
    let page = fs::read_to_string(sandbox.path("out.html")).unwrap();
    let chart =
        page.split("Mean latency over time").last().unwrap().split("</figure>").next().unwrap();
    let lines = Vec::from_iter(chart.split("points=\"").skip(1));
    assert!(lines.len() == 4 && lines.iter().all(|line| !line.starts_with('"')), "{chart}");

    let run = sandbox.bench("[job] size=1m rw=randwrite", "--compare fio --rounds 1").succeeds();
    ["p99.9", "CPU/op", "spread", "become appends", "hugetlb=1"].into_iter().fold(run, Run::prints);
}

#[test]
fn without_fio_compare_says_how_to_install_it() {
    let sandbox = Sandbox::new();
    let output = sandbox.command("bench --compare fio").env("PATH", sandbox.path("")).output();
    Run(output.unwrap()).fails("apt install fio");
}
