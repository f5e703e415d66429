//! Running the installed fio, and reading its results.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{Comparison, Figures, PERCENTILES, confined, directions_of};
use crate::bench::job::{DIRECTIONS, Instance, IoEngine, Plan, Stage};
use crate::bench::run::Runner;
use crate::bench::run::meter::slot_of;
use crate::output::printable;

/// Gives fio's buffers huge pages, as the engine's have. Large I/O can be much slower without.
/// `hugetlb` alone leaves a buffer of about one huge page in small ones.
pub const TUNABLES: &str = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000:\
    glibc.malloc.mmap_threshold=0x2000000:glibc.malloc.trim_threshold=0x40000000";

const POLL: Duration = Duration::from_millis(50);

pub struct Fio {
    path: PathBuf,
    pub version: String,
}

/// Checks that fio can run the plan, and finds the first on the `PATH` that is not this program.
pub fn find(plan: &Plan) -> Result<Fio> {
    for Instance { job, extents, .. } in plan.instances() {
        let (name, most) = (&job.name, confined::MAX_FILES);
        ensure!(job.ioengine != IoEngine::Stream, "fio cannot run {name:?}, which is a stream job");
        ensure!(
            extents.len() <= most,
            "to compare, a job has at most {most} files; {name:?} has more"
        );
    }
    for directory in std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()) {
        let Ok(path) = std::path::absolute(directory.join("fio")) else { continue };
        let Ok(output) = Command::new(&path).arg("--version").output() else { continue };
        let version = String::from_utf8_lossy(&output.stdout).trim().to_owned();
        if !version.contains("blockyard") {
            ensure!(version.starts_with("fio-"), "{path:?} is not the I/O tester: {version:?}");
            return Ok(Fio { path, version: printable(&version).into_owned() });
        }
    }
    bail!(
        "fio is not on the PATH, and a link to blockyard does not count; install it with \
         `apt install fio` or `dnf install fio`, or from https://github.com/axboe/fio"
    )
}

/// Runs one of the plan's sequences in fresh folders, which are then deleted.
pub fn run(
    fio: &Fio,
    runner: &Runner,
    stages: &[Stage],
    comparison: &mut Comparison,
) -> Result<()> {
    let (places, mut folders) = (&stages[0].places, Vec::new());
    for place in places {
        folders.extend(runner.stores.place.fresh_folders(place)?);
    }
    let home = folders[0].path();
    for (index, folder) in folders.iter().enumerate() {
        symlink(folder.path().canonicalize()?, home.join(index.to_string()))?;
    }
    fs::write(home.join("job.fio"), confined::job_file(stages, folders.len() / places.len()))?;
    runner.progress.set_message(format!("fio: {}", printable(&stages[0].instances[0].job.name)));
    execute(fio, runner, home)?;
    runner.progress.inc(stages.len() as u64);

    let report = fs::read_to_string(home.join("report.json"))?;
    // Notes can come before the JSON.
    let report = &report[report.find("{\n").unwrap_or(0)..];
    let report: Value = serde_json::from_str(report).context("fio's report is not JSON")?;
    for first in stages.iter().flat_map(|it| &it.instances).filter(|instance| instance.copy == 0) {
        let name = confined::name_of(first);
        let job =
            report["jobs"].as_array().into_iter().flatten().find(|job| job["jobname"] == name);
        let [rates, latencies] = ["bw", "lat"].map(|kind| {
            fs::read_to_string(home.join(format!("{name}_{kind}.log"))).unwrap_or_default()
        });
        for direction in directions_of(&first.job) {
            let figures = job.and_then(|job| figures(job, direction));
            let mut figures = figures
                .with_context(|| format!("fio reported nothing for {:?}", first.job.name))?;
            let slot = slot_of(&first.job);
            read_log(&rates, direction, slot, |index, kibibytes| {
                figures.sample(index).bytes_per_second += kibibytes as f64 * 1024.0
            });
            read_log(&latencies, direction, slot, |index, nanos| {
                figures.timeline.get_mut(index).into_iter().for_each(|it| it.add_latency(nanos));
            });
            comparison.add_fio(first, direction, figures);
        }
    }
    Ok(())
}

fn execute(fio: &Fio, runner: &Runner, home: &Path) -> Result<()> {
    let messages = home.join("messages");
    let earlier = std::env::var("GLIBC_TUNABLES").map(|it| it + ":").unwrap_or_default();
    let mut child = Command::new(&fio.path)
        .args(["--output-format=json", "--output=report.json", "--eta=never", "job.fio"])
        .env("GLIBC_TUNABLES", earlier + TUNABLES)
        .current_dir(home)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(File::create(&messages)?)
        .spawn()
        .context("cannot run fio")?;
    let status = runner.runtime.block_on(async {
        loop {
            match child.try_wait()? {
                Some(status) => return Ok(status),
                None => tokio::time::sleep(POLL).await,
            }
        }
    });
    if status.is_err() {
        // Asked to end while it starts, fio can hang. Its jobs are threads, and die with it.
        child.kill()?;
        child.wait()?;
    }
    let status = status?;
    let said = fs::read_to_string(messages).unwrap_or_default();
    let said = Vec::from_iter(said.lines().take(5).map(printable)).join("\n");
    ensure!(status.success(), "fio failed ({status}):\n{said}");
    Ok(())
}

fn figures(job: &Value, direction: usize) -> Option<Figures> {
    let flow = &job[DIRECTIONS[direction]];
    let percent = job["usr_cpu"].as_f64()? + job["sys_cpu"].as_f64()?;
    let cpu = percent / 100.0 * job["job_runtime"].as_f64()? * 1e6;
    let operations = job["read"]["total_ios"].as_f64()? + job["write"]["total_ios"].as_f64()?;
    let percentiles = &flow["lat_ns"]["percentile"];
    Some(Figures {
        bandwidth: flow["bw_bytes"].as_f64()?,
        iops: flow["iops"].as_f64()?,
        latencies: PERCENTILES.map(|it| percentiles[format!("{it:.6}")].as_f64().unwrap_or(0.0)),
        cpu_per_operation: cpu / operations.max(1.0),
        timeline: Vec::new(),
    })
}

/// Gives `add` each slot's number and value. The log has each instance's samples in turn. One that
/// comes late stands for the slots it missed.
fn read_log(log: &str, direction: usize, slot: Duration, mut add: impl FnMut(usize, u64)) {
    let (mut next, mut last_millis) = (0, 0);
    for line in log.lines() {
        let fields = Vec::from_iter(line.split(", ").map_while(|field| field.parse::<u64>().ok()));
        if let [millis, value, of, ..] = fields[..]
            && of as usize == direction
        {
            let end = Duration::from_millis(millis).div_duration_f64(slot).round() as usize;
            let first = if millis <= last_millis { 0 } else { next };
            (first..end).for_each(|index| add(index, value));
            (next, last_millis) = (end, millis);
        }
    }
}
