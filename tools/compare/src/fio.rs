//! fio's side of a trial: its jobs, and the figures in its report.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::plan::{CORES, Contender, KIB, MIB, MOST_SETS, Row, Trial, Workload};
use crate::results::{Figure, Metric};

pub fn arguments(trial: &Trial) -> Vec<String> {
    let depth = trial.contender.fio_depth().expect("the contender is fio");
    let jobs = depth.min(CORES);
    let limit = format!("--runtime={}ms", trial.scale.time_box.as_millis());
    // With threads, killing fio ends its jobs too. The jobs of one number share a file.
    let common = format!(
        "--output-format=json --thread --group_reporting --lat_percentiles=1 --direct=1 \
         --ioengine=io_uring --fallocate=posix --filename_format=data.$jobnum --size={}",
        trial.scale.set_bytes / jobs,
    );
    let job = |name: &str| format!("--name={name} --stonewall --numjobs={jobs}");
    let write = |name| format!("{} --rw=write --end_fsync=1", job(name));
    let depth = format!("--iodepth={}", depth / jobs);
    let phases = match trial.workload {
        Workload::PutThenGet { block_bytes, put, .. } => {
            let mut phases = String::new();
            if trial.rows != [put] {
                // fio reads holes without touching the device, and verifies what the same options wrote.
                let (check, write_bytes) = match trial.contender {
                    Contender::FioVerify => ("--verify=crc32c", block_bytes),
                    _ => ("", MIB),
                };
                phases += &format!(
                    "{} {depth} --bs={write_bytes} {check} --do_verify=0 --verify_state_save=0",
                    write("fill")
                );
                phases += &format!(
                    " {} --rw=randread {depth} --bs={block_bytes} {check} --verify_state_save=0 --time_based {limit}",
                    job("read")
                );
            }
            if trial.rows.contains(&put) {
                let size = MOST_SETS * trial.scale.set_bytes / jobs;
                phases += &format!(
                    " {} {depth} --bs={MIB} --filename_format=new.$jobnum --size={size} {limit}",
                    write("write")
                );
            }
            phases
        }
        _ => format!("{} --ioengine=psync --fdatasync=1 --bs={} {limit}", write("write"), 4 * KIB),
    };
    format!("{common} {phases}").split_whitespace().map(str::to_owned).collect()
}

pub fn figures(trial: &Trial, output: &str) -> Result<Vec<Figure>> {
    // Notes may come before the report.
    let report = output.find('{').context("fio printed no report")?;
    let report: Value = serde_json::from_str(&output[report..]).context("fio's report")?;
    let number = |name: &str, path: &str| {
        let job =
            report["jobs"].as_array().and_then(|jobs| jobs.iter().find(|it| it["jobname"] == name));
        let number = job.and_then(|job| job.pointer(path)?.as_f64());
        number.with_context(|| format!("fio's report has no {path} for {name}"))
    };
    let micros = |percentile| {
        number("read", &format!("/read/lat_ns/percentile/{percentile}.000000"))
            .map(|nanos| nanos / 1e3)
    };
    let mut figures = Vec::new();
    for &row in &trial.rows {
        match row {
            Row::Durable => figures.push((row, Metric::Rate, number("write", "/write/iops")?)),

            Row::Put4k | Row::Put64k | Row::Put1m => {
                figures.push((
                    row,
                    Metric::Bandwidth,
                    number("write", "/write/bw_bytes")? / MIB as f64,
                ));
            }
            _ => {
                // The percentages are of the jobs' run times added together, in milliseconds.
                let busy = (number("read", "/usr_cpu")? + number("read", "/sys_cpu")?) / 100.0;
                let cpu_seconds = busy * number("read", "/job_runtime")? / 1e3;
                let gib = number("read", "/read/io_bytes")? / f64::from(1 << 30);
                figures.extend([
                    (row, Metric::Rate, number("read", "/read/iops")?),
                    (row, Metric::Latency, micros(50)?),
                    (row, Metric::P99, micros(99)?),
                    (row, Metric::Cpu, cpu_seconds / gib),
                ]);
            }
        }
    }
    Ok(figures)
}
