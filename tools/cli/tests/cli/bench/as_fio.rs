//! Standing in for fio: its command lines, its places and its outputs.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::Value;

use super::against_fio::has_fio;
use super::counts;
use crate::sandbox::{Run, Sandbox};

impl Sandbox {
    /// Runs `script` with a link named `fio` first on the path. Nothing may go to stderr.
    fn as_fio(&self, script: &str) -> String {
        let run = self.with_link(script).succeeds();
        assert_eq!(run.stderr(), "", "{script}");
        run.stdout()
    }

    fn with_link(&self, script: &str) -> Run {
        let link = "mkdir -p bin; ln -sf \"$0/blockyard\" bin/fio; PATH=$PWD/bin:$PATH";
        self.shell(&format!("{link}; {script}"))
    }

    fn json_as_fio(&self, options: &str) -> Value {
        serde_json::from_str(&self.as_fio(&format!("fio --output-format=json {options}"))).unwrap()
    }
}

#[test]
fn options_are_spelled_as_fio_allows() {
    let sandbox = Sandbox::new();
    let report = sandbox.json_as_fio(
        "-name=x -size 64k --numjob=2 -group_rep --readw=write --bs 4k:8k --allrandrepeat=0 \
         --write_bw_log log --gtod_reduce=1 -eta never",
    );
    assert_eq!(counts(&report["jobs"][0]), [0, 16, 0, 0, 128 << 10]);
    assert_eq!(report["jobs"][0]["job options"]["randrepeat"], "0");
    assert!(
        report["blockyard"]["notes"][0].as_str().unwrap().contains("gtod_reduce=1 has no effect")
    );
    assert!(sandbox.path("log_bw.2.log").exists());
    sandbox.with_link("fio --name=x --dire=1").fails("ambiguous: direct, directory");
    sandbox.with_link("fio --name=x --sizes=1").fails("no option is known as \"sizes\"");
    sandbox.with_link("fio --name=x --size").fails("--size needs a value");
    sandbox.with_link("fio --name=x --size=8k --rw=rw --readonly").fails("--readonly forbids");
}

#[test]
fn the_link_gives_both_names_and_is_never_compared_with() {
    let sandbox = Sandbox::new();
    let version = format!("fio-3.41-blockyard-{}", env!("CARGO_PKG_VERSION"));
    assert_eq!(sandbox.as_fio("fio --version; fio -v"), format!("{version}\n{version}\n"));
    assert_eq!(sandbox.json_as_fio("--name=x --size=8k")["fio version"], version);
    let compare = "fio --name=x --size=8k --compare fio --rounds 1";
    sandbox
        .with_link(&format!("PATH=$PWD/bin; {compare}"))
        .fails("a link to blockyard does not count");
    if has_fio() {
        assert!(!sandbox.as_fio(compare).contains(&version));
    }
}

#[test]
fn each_file_has_a_store_on_its_own_filesystem() {
    let (sandbox, other) = (Sandbox::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    let (here, there) =
        (sandbox.path("").canonicalize().unwrap(), other.path().canonicalize().unwrap());
    let (here, there) = (here.to_str().unwrap(), there.to_str().unwrap());
    fs::write(format!("{there}/old"), [7; 40 << 10]).unwrap();
    symlink(format!("{there}/old"), sandbox.path("link")).unwrap();
    for (options, place, reads) in [
        (format!("--name=a --size=8k --filename={there}/new/f"), there, 2),
        (format!("--name={there}/a --size=8k"), there, 2),
        (format!("--name=a --size=8k --directory={there} --filename={here}/f"), there, 2),
        (format!("--name=a --size=8k --filename=f --directory={there}"), here, 2),
        (format!("--name=a --opendir={there} --readonly"), there, 10),
        ("--name=a --filename=link --size=50%".to_owned(), there, 5),
        ("--name=a --filename=link --size=1m --create_only=1".to_owned(), there, 0),
    ] {
        let report = sandbox.json_as_fio(&options);
        assert_eq!(
            (report["blockyard"]["place"].as_str(), counts(&report["jobs"][0])[0]),
            (Some(place), reads),
            "{options}"
        );
        let text = sandbox.as_fio(&format!("fio {options} --append-terse"));
        assert!(text.contains(&format!("@{place};a")) || options.contains("--name=/"), "{text}");
        assert!(text.contains(&format!("\nStore in {place} (")), "{text}");
    }
    assert_eq!(fs::read(format!("{there}/old")).unwrap(), [7; 40 << 10]);
    assert_eq!(fs::read_dir(there).unwrap().count(), 1);

    let report = sandbox.json_as_fio(&format!(
        "--rw=write --direct=1 --bs=64k --name=a --size=1m --name=b --size=2m --directory={there}"
    ));
    assert_eq!(
        report["blockyard"]["stores"][0]["io_path"].as_str().unwrap().split("; ").count(),
        2
    );
    for (name, reason) in
        [("/dev/null", "raw device"), ("/dev/absent9", "raw device"), ("bin", "not a regular file")]
    {
        sandbox.with_link(&format!("fio --name=a --size=8k --filename={name}")).fails(reason);
    }
}

#[test]
fn formats_come_in_fios_order_and_agree() {
    let text = Sandbox::new().as_fio(
        "fio '--name=a;b' --size=1m --rw=randrw --idle-prof=percpu --output-format=normal,json,terse",
    );
    let rest = text.split_once("\nStarting 1 thread\n").unwrap().1;
    let (terse, rest) = rest.split_once('\n').unwrap();
    let (json, normal) = rest.split_once("\n\n").unwrap();
    assert!(
        json.contains("\n      \"jobname\" : \"a;b\",\n") && normal.starts_with("a;b: (groupid=0")
    );
    let (report, terse) =
        (serde_json::from_str::<Value>(json).unwrap(), Vec::from_iter(terse.split(';')));
    assert!(report["cpu_idleness"]["system"].is_f64());
    for (direction, first) in [("read", 5), ("write", 46)] {
        let figures = ["io_kbytes", "bw", "iops", "runtime"]
            .map(|name| (report["jobs"][0][direction][name].as_f64().unwrap() as u64).to_string());
        assert_eq!(terse[first..first + 4], figures);
    }
}

#[test]
fn ramps_steady_states_and_limits_decide_what_is_measured() {
    let sandbox = Sandbox::new();
    let report = sandbox.json_as_fio("--name=a --size=400k --ramp_size=100k");
    assert_eq!(counts(&report["jobs"][0])[0], 75);
    let report = sandbox.json_as_fio("--name=a --size=400k --offset=1001 --rw=rw --ramp_time=1h");
    assert_eq!(counts(&report["jobs"][0])[..2].iter().sum::<u64>(), 100);
    let endless = "--name=a --size=1m --time_based --runtime=1h --numjobs=2 --group_reporting";
    let report =
        sandbox.json_as_fio(&format!("{endless} --ss=iops:900%% --ss_dur=60ms --ss_interval=20ms"));
    let found = &report["jobs"][0]["steadystate"];
    assert_eq!(
        (&found["attained"], found["data"]["iops"].as_array().unwrap().len()),
        (&1.into(), 3)
    );
    let slow = format!("fio {endless} --rate_iops=10 --rate_iops_min=100000 --rate_cycle=10");
    sandbox.with_link(&slow).fails("below rate_iops_min");
    sandbox
        .with_link(&format!("fio {endless} --direct=1 --max_latency=1us"))
        .fails("more than max_latency");
    let report =
        sandbox.json_as_fio("--size=8k --name=a --exitall --exit_what=all --name=b --stonewall");
    assert_eq!([0, 1].map(|index| counts(&report["jobs"][index])[0]), [2, 0]);
}

#[test]
fn logs_have_the_columns_asked_for() {
    let sandbox = Sandbox::new();
    sandbox.as_fio(
        "fio --name=a --size=8k --numjobs=2 --per_job_logs=0 --write_iops_log=x --log_offset=1 \
         --log_prio=1 --log_unix_epoch=1 --write_hist_log=x --log_hist_msec=60000 --log_hist_coarseness=6",
    );
    let lines = |name| {
        Vec::from_iter(fs::read_to_string(sandbox.path(name)).unwrap().lines().map(|line| {
            let (time, rest) = line.split_once(", ").unwrap();
            assert!(time.parse::<u64>().unwrap() > 1 << 40);
            rest.to_owned()
        }))
    };
    assert_eq!(
        lines("x_iops.log"),
        [0, 4096, 0, 4096].map(|it| format!("1, 0, 4096, {it}, 0x0000"))
    );
    let bins = |line: &String| {
        Vec::from_iter(line.split(", ").skip(2).map(|it| it.parse::<u64>().unwrap()))
    };
    let histograms = Vec::from_iter(
        lines("x_clat_hist.log").iter().map(bins).map(|it| (it.len(), it.iter().sum())),
    );
    assert_eq!(histograms, [(29, 2); 2]);
}
