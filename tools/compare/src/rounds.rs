//! Runs the trials in turn, each in a process of its own, and cleans up after them.
//!
//! A process per trial makes its CPU time and memory one contender's, and leaves no thread running.

use std::ops::Range;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::plan::{self, Contender, MIB, Row, Scale, Trial};
use crate::results::{Figure, Results, Sample};
use crate::{fio, host};

/// blockyard keeps its buffers, and they are huge pages, which makes large transfers several times
/// faster on some devices. These settings do both for everyone whose buffers come from malloc.
/// `hugetlb` alone is not enough: it leaves a buffer of about one huge page in small ones.
const MALLOC: &str = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000:\
                      glibc.malloc.mmap_threshold=0x2000000:glibc.malloc.trim_threshold=0x40000000";

#[tokio::main(flavor = "current_thread")]
pub async fn run(
    rows: &[Row],
    contenders: &[Contender],
    rounds: Range<usize>,
    scale: Scale,
    parent: &Path,
) -> Result<Results> {
    let mut interrupts = Interrupts::catch()?;
    let host = host::describe(parent);
    let mut results = Results {
        host,
        scale,
        runs: 1,
        rounds: rounds.len(),
        is_whole: false,
        stolen_percents: Vec::new(),
        samples: Vec::new(),
        failures: Vec::new(),
    };
    let (stolen_before, all_before) = host::stolen_and_all_ticks()?;
    for (round, number) in rounds.enumerate() {
        for (workload, contender, rows) in plan::round(number, rows, contenders) {
            let started = Instant::now();
            let scratch = tempfile::Builder::new().prefix("compare-").tempdir_in(parent);
            let scratch = scratch.context("cannot make a scratch directory")?;
            let names = rows.iter().map(plan::name).collect::<Vec<_>>().join(" ");
            let label = format!("round {}, {names}, {}", round + 1, plan::name(&contender));
            let dir = fs::canonicalize(scratch.path())?;
            let trial = Trial { workload, contender, rows, scale, dir };
            // What was written or deleted before must not be this trial's to flush.
            host::sync_filesystem(parent)?;
            let mut child = spawn(&trial)?;
            let outcome = tokio::select! {
                biased;
                () = interrupts.next() => None,
                () = tokio::time::sleep(patience(scale)) => Some(Err(anyhow!("it did not finish"))),
                figures = collect(&trial, &mut child) => Some(figures),
            };
            child.kill().await.ok();
            host::delete_sub_dirs(&trial.dir);
            scratch.close().context("cannot delete the scratch directory")?;
            match outcome {
                None => bail!("interrupted"),
                Some(Ok(figures)) => {
                    let wanted = figures.into_iter().filter(|it| trial.rows.contains(&it.0));
                    results.samples.extend(wanted.map(|figure| Sample {
                        round,
                        contender,
                        figure,
                    }));
                    eprintln!("{label}: {:.1} s", started.elapsed().as_secs_f64());
                }
                Some(Err(error)) => {
                    eprintln!("{label} failed: {error:#}");
                    results.failures.push(format!("{label}: {error:#}"));
                }
            }
        }
    }
    let (stolen, all) = host::stolen_and_all_ticks()?;
    let percent = 100.0 * (stolen - stolen_before) as f64 / (all - all_before).max(1) as f64;
    results.stolen_percents.push(percent);
    Ok(results)
}

fn spawn(trial: &Trial) -> Result<Child> {
    let is_fio = trial.contender.fio_depth().is_some();
    let (program, arguments) = match is_fio {
        true => ("fio".into(), fio::arguments(trial)),
        false => (env::current_exe()?, vec!["--trial".into(), serde_json::to_string(trial)?]),
    };
    let mut command = Command::new(&program);
    command.args(arguments).current_dir(&trial.dir).env("GLIBC_TUNABLES", MALLOC);
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true).spawn();
    child.with_context(|| match is_fio {
        true => "cannot run fio (on Debian: apt-get install fio)".to_owned(),
        false => format!("cannot run {program:?}"),
    })
}

async fn collect(trial: &Trial, child: &mut Child) -> Result<Vec<Figure>> {
    let mut output = String::new();
    child.stdout.take().expect("it is piped").read_to_string(&mut output).await?;
    let status = child.wait().await?;
    ensure!(status.success(), "{status}");
    match trial.contender.fio_depth() {
        Some(_) => fio::figures(trial, &output),
        None => Ok(serde_json::from_str(&output)?),
    }
}

/// Enough for a store that writes only 8 MiB a second.
fn patience(scale: Scale) -> Duration {
    Duration::from_secs(30 + (scale.set_bytes / (8 * MIB)) as u64) + 10 * scale.time_box
}

struct Interrupts([Signal; 3]);

impl Interrupts {
    fn catch() -> Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        let [interrupt, terminate, hangup] = kinds.map(signal);
        Ok(Self([interrupt?, terminate?, hangup?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    }
}
