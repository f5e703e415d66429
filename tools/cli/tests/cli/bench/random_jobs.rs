//! Seeded random jobs, on the engine and on the installed fio.

use std::process::Command;

use fastrand::Rng;
use serde_json::Value;

use super::against_fio::has_fio;
use super::counts;
use crate::sandbox::{Run, Sandbox};

const JOBS: usize = 120;

/// Any job may have these. Each line is one choice.
const EXTRAS: &str = "loops=2 loops=3
    number_ios=5 number_ios=37
    ioengine=libaio,iodepth=4 ioengine=sync ioengine=mmap
    file_service_type=random file_service_type=sequential file_service_type=roundrobin:3
    openfiles=2
    zero_buffers buffer_pattern=0xabcd buffer_compress_percentage=60 dedupe_percentage=50
    end_fsync=1 fsync_on_close=1 overwrite=1 pre_read=1 invalidate=0
    randrepeat=0 allrandrepeat=1 randseed=9
    rate=100m rate_iops=20000:30000 thinktime=10,thinktime_blocks=3
    lat_percentiles=1 clat_percentiles=0 percentile_list=50:99.9
    description=text continue_on_error=all unified_rw_reporting=both
    runtime=60,ss=bw:1,ss_dur=30";

/// It leaves out where fio ends a job early by chance, as when a draw falls past the file's end.
fn job(rng: &mut Rng, name: &str) -> String {
    let mut pick = |choices: &str| {
        let choices = Vec::from_iter(choices.split_whitespace());
        rng.choice(choices).unwrap().replace(',', "\n") + "\n"
    };
    let rw = pick("read write rw randread randwrite randrw");
    let mut job = format!("[{name}]\nnew_group\nrw={rw}") + &pick("bs=4k bs=8k bs=4k:4k bs=8192B");
    let is_own_size = pick("yes no no") == "yes\n";
    job += &match is_own_size {
        true => format!("filename={name}\n") + &pick("; size=50% offset=25% io_size=50% size=100k"),
        false => {
            pick("size=96k size=240k filesize=72k") + &pick("; ; nrfiles=3 offset=16k io_size=40k")
        }
    };
    job += &match rw.trim() {
        "write" => pick("; ; fsync=5 fdatasync=3 verify=crc32c verify=md5,verify_backlog=4"),
        "randwrite" => pick("; norandommap fsync=7 verify=xxhash verify_pattern=0x17"),
        "read" if !is_own_size && !job.contains("offset") => pick("; ; ; rw=read:8k create_only=1"),
        "randread" | "randrw" if !is_own_size => {
            pick("; norandommap random_distribution=zipf:1.2 random_distribution=zoned:60/10:40/90")
        }
        _ => String::new(),
    };
    for choices in EXTRAS.lines() {
        job += &if pick("yes no no no") == "yes\n" { pick(choices) } else { String::new() };
    }
    job
}

/// Panics unless `ours` has each of fio's fields, with a value of the same kind.
fn assert_has_fields(ours: &Value, fios: &Value, path: &str) {
    let kind = |it: &Value| (std::mem::discriminant(it), it.is_f64());
    assert_eq!(kind(ours), kind(fios), "{path}");
    // fio's releases differ in which names are aliases.
    for (name, value) in fios.as_object().into_iter().flatten().filter(|it| it.0 != "allrandrepeat")
    {
        assert_has_fields(&ours[name], value, &format!("{path}.{name}"));
    }
}

#[test]
fn counts_and_fields_are_fios() {
    if !has_fio() {
        return;
    }
    for (seed, terse_version) in [(1, 3), (2, 4), (3, 5)] {
        let (sandbox, mut rng) = (Sandbox::new(), Rng::with_seed(seed));
        let jobs = Vec::from_iter((0..JOBS).map(|index| job(&mut rng, &format!("job{index}"))));
        for index in (0..JOBS).filter(|&index| jobs[index].contains("filename")) {
            sandbox.write(format!("job{index}"), vec![1; 192 << 10]);
        }
        sandbox
            .write("job.fio", format!("[global]\nthread\nverify_state_save=0\n{}", jobs.concat()));
        let flags = format!("job.fio --output-format=terse,json --terse-version={terse_version}");
        let mut fio = Command::new("fio");
        fio.args(flags.split(' ')).current_dir(sandbox.path(""));
        let [(our_lines, ours), (fios_lines, fios)] =
            [sandbox.command(&format!("bench {flags}")), fio].map(|mut command| {
                let text = Run(command.output().unwrap()).succeeds().stdout();
                let (terse, json) = text.split_at(text.find("{\n").unwrap());
                let lines = terse.lines().filter(|line| line.starts_with(char::is_numeric));
                (
                    Vec::from_iter(lines.map(str::to_owned)),
                    serde_json::from_str::<Value>(json).unwrap(),
                )
            });
        assert_has_fields(&ours["disk_util"][0], &fios["disk_util"][0], "disk_util");
        for (index, job) in jobs.iter().enumerate() {
            let sides = [&ours["jobs"][index], &fios["jobs"][index]];
            let [ours, fios] = sides.map(|side| match counts(side) {
                // Each side draws its own directions.
                [reads, writes, _, read, written] if job.contains("rw\n") => {
                    [reads + writes, 0, 0, read + written, 0]
                }
                // fio 3.33 syncs again at the start of a loop.
                [reads, writes, _, read, written] if job.contains("loops") => {
                    [reads, writes, 0, read, written]
                }
                counts => counts,
            });
            assert_eq!(ours, fios, "{job}");
            // A direction that only one side drew has percentiles only there.
            if counts(sides[0]).map(|it| it > 0) == counts(sides[1]).map(|it| it > 0) {
                assert_has_fields(sides[0], sides[1], job);
            }
            let [ours, fios] = [&our_lines[index], &fios_lines[index]].map(|line| {
                Vec::from_iter(line.split(';').skip(2).map(|field| field.contains('%')))
            });
            assert_eq!(ours, fios, "{job}");
        }
    }
}

#[test]
fn every_option_of_fios_is_known() {
    if !has_fio() {
        return;
    }
    let help = Run(Command::new("fio").arg("--cmdhelp").output().unwrap()).stdout();
    let names =
        Vec::from_iter(help.lines().filter_map(|line| Some(line.split_once(':')?.0.trim())));
    assert!(names.len() > 200, "{help}");
    let sandbox = Sandbox::new();
    for name in names {
        let run = sandbox.bench(&format!("[job] size=1m {name}=1"), "--parse-only");
        assert!(!run.stderr().contains("no such option"), "{name}");
    }
}
