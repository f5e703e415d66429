//! What jobs do, and their reports.

use std::fs;

use serde_json::Value;

use super::{counts, jobs_of};
use crate::sandbox::{Run, Sandbox};

#[test]
#[ignore = "slow"]
fn the_built_in_workload_reports_each_job() {
    let sandbox = Sandbox::new();
    let run = sandbox.run("bench --io blocking --shards 2").succeeds();
    let parts = ["I/O path: blocking, ", "p99.9", "disk get", "durable put", "memory get"];
    assert!(!parts.into_iter().fold(run, Run::prints).stdout().contains("came from memory"));
    assert_eq!(sandbox.names(""), [""; 0]);
}

#[test]
fn every_kind_of_caller_reads_back_what_jobs_of_other_sizes_wrote() {
    let jobs = "[global] filename=f size=1m verify=crc32c do_verify=0 direct=1 stonewall \
        [fill] rw=write bs=16k [batch] rw=randwrite bs=64k sync=1 \
        [range] rw=randread bs=4k [across] bs=24k [whole] bs=32k";
    for callers in ["tasks", "threads", "shards"] {
        let flags = format!("--callers {callers} --ioengine=io_uring --iodepth=4");
        let run = Sandbox::new().bench(jobs, &flags).succeeds();
        let totals = ["total=0,64,", "total=0,16,", "total=256,0,", "total=42,0,", "total=32,0,"];
        totals
            .into_iter()
            .fold(run, Run::prints)
            .prints("blocks=16.0KiB, memory hits=0, disk hits=256");
    }
}

#[test]
fn reads_come_from_memory_only_where_fio_would_have_them_cached() {
    for (options, hits) in [
        ("direct=1 invalidate=0", "memory hits=0, disk hits=200"),
        ("invalidate=1", "memory hits=0, disk hits=200"),
        ("invalidate=0", "memory hits=200, disk hits=0"),
        ("direct=1 level=memory_only", "memory hits=200, disk hits=0"),
    ] {
        Sandbox::new()
            .bench(&format!("[get] rw=randread size=400k loops=2 {options}"), "")
            .succeeds()
            .prints(hits);
    }
    Sandbox::new()
        .bench("[get] size=8m level=memory_only", "--memory 1MiB")
        .fails("was evicted; raise --memory");
}

#[test]
fn flags_are_global_until_a_name_starts_a_job() {
    let sandbox = Sandbox::new();
    let jobs = |line: &str| {
        let jobs = jobs_of(
            &sandbox.run(&format!("bench --output-format json {line}")).succeeds().stdout(),
        );
        Vec::from_iter(jobs.iter().map(|job| format!("{} {:?}", job["jobname"], &counts(job)[..2])))
    };
    assert_eq!(jobs("--rw=write --size 8k"), ["\"job\" [0, 2]"]);
    assert_eq!(
        jobs("--size=8k --name=a --rw=write --name b --stonewall --numjobs=3 --group_reporting"),
        ["\"a\" [0, 2]", "\"b\" [6, 0]"]
    );
    sandbox.write("jobs/two.fio", "[a]\nflow=1\n[b]\ninclude size.inc");
    sandbox.write("jobs/size.inc", "size=16k");
    assert_eq!(jobs("jobs/two.fio --section=b --rw=write --size=8k"), ["\"b\" [0, 4]"]);
    sandbox.run("bench jobs/two.fio").fails("jobs/two.fio:2: flow=1: this option is not supported");
    sandbox.run("bench jobs/two.fio --section=c").fails("there is no section \"c\"");
    sandbox
        .run("bench --size=8k --zonemode=zbd")
        .fails("the command line: zonemode=zbd: this option");
    sandbox
        .run("bench --size=8k --fixedbufs --parse-only")
        .succeeds()
        .prints("fixedbufs has no effect");
}

#[test]
fn the_json_report_and_the_logs_agree_with_each_other() {
    let sandbox = Sandbox::new();
    let job =
        "[global] size=400k [a/b] rw=write write_lat_log write_bw_log=bw percentile_list=99.9:50";
    sandbox.bench(job, "--output-format=json+ --output out.json").succeeds();
    let report: Value =
        serde_json::from_slice(&fs::read(sandbox.path("out.json")).unwrap()).unwrap();
    assert_eq!(report["global options"]["size"], "400k");
    assert_eq!(report["jobs"][0]["job options"]["iodepth"], "1");
    let clat = &report["jobs"][0]["write"]["clat_ns"];
    assert_eq!(
        Vec::from_iter(clat["percentile"].as_object().unwrap().keys()),
        ["50.000000", "99.900000"]
    );
    assert_eq!(
        clat["bins"].as_object().unwrap().values().flat_map(Value::as_u64).sum::<u64>(),
        100
    );
    let bands = ["latency_ns", "latency_us", "latency_ms"]
        .map(|it| report["jobs"][0][it].as_object().unwrap());
    assert_eq!(
        bands.iter().flat_map(|it| it.values()).flat_map(Value::as_f64).sum::<f64>().round(),
        100.0
    );

    let logs = ["a_b_clat.1.log", "a_b_lat.1.log", "a_b_slat.1.log", "bw_bw.1.log"];
    assert_eq!(sandbox.names("")[..4], logs);
    let log = fs::read_to_string(sandbox.path(logs[0])).unwrap();
    let latencies = Vec::from_iter(log.lines().map(|line| {
        let fields = line.strip_suffix(", 1, 4096, 0").unwrap();
        fields.split_once(", ").unwrap().1.parse::<u64>().unwrap()
    }));
    assert_eq!((latencies.len(), latencies.iter().max().copied()), (100, clat["max"].as_u64()));
}

#[test]
fn a_timed_job_reports_as_it_goes_and_can_end_its_group() {
    let jobs =
        "[global] size=1m time_based rate_iops=100 [short] runtime=600ms exitall [long] runtime=1h";
    let run = Sandbox::new().bench(jobs, "--status-interval=100ms").succeeds();
    assert!(run.stdout().matches("long: (groupid=0").count() > 1);
}

#[test]
fn a_stream_job_delivers_every_line() {
    for options in ["bs=100", "bs=100 sync=1 rate=10m"] {
        let job = format!(
            "[in] ioengine=stream rw=write size=1m numjobs=2 batch_interval=20ms {options}"
        );
        let jobs = Sandbox::new().bench_jobs(&job);
        assert_eq!(Vec::from_iter(jobs.iter().map(counts)), [[0, 10_485, 0, 0, 1_048_500]; 2]);
    }
}

#[test]
fn the_page_keeps_names_as_text_and_needs_nothing_else() {
    let sandbox = Sandbox::new();
    sandbox
        .bench("[<script>\"&\u{1b}] size=1m description=</p><img/src=x>", "--report out.html")
        .succeeds();
    let page = fs::read_to_string(sandbox.path("out.html")).unwrap();
    assert!(
        page.contains("&lt;script&gt;") && page.contains("&lt;img") && page.contains("<polyline")
    );
    for part in ["<script", "<img", "<link", "\u{1b}", "://", "NaN"] {
        assert!(!page.contains(part), "{part}");
    }
}
