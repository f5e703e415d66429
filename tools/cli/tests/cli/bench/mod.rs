//! `blockyard bench`, and how it agrees with fio where that is installed.

mod against_fio;
mod as_fio;
mod jobs;
mod random_jobs;
mod safety;
mod trace;

use serde_json::Value;

use crate::sandbox::{Run, Sandbox};

impl Sandbox {
    /// Runs `job.fio`, whose lines are given with spaces between them.
    fn bench(&self, lines: &str, flags: &str) -> Run {
        self.write("job.fio", lines.replace(' ', "\n"));
        self.run(format!("bench job.fio --shards 2 {flags}").trim_end())
    }

    /// The jobs of its JSON report.
    fn bench_jobs(&self, lines: &str) -> Vec<Value> {
        jobs_of(&self.bench(lines, "--output-format=json").succeeds().stdout())
    }
}

fn jobs_of(report: &str) -> Vec<Value> {
    serde_json::from_str::<Value>(report).unwrap()["jobs"].as_array().unwrap().clone()
}

/// A job's reads, writes and syncs, and the bytes that it read and wrote.
fn counts(job: &Value) -> [u64; 5] {
    let [reads, writes] = ["read", "write"].map(|it| &job[it]["total_ios"]);
    // fio leaves fdatasync out of its total.
    let syncs = &job["sync"]["lat_ns"]["N"];
    [reads, writes, syncs, &job["read"]["io_bytes"], &job["write"]["io_bytes"]]
        .map(|it| it.as_u64().unwrap())
}
