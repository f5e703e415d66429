use std::fs;
use std::path::Path;
use std::time::Duration;

use super::fuzzing::{exercise, parse};
use super::*;

const JOBS: &str = "\
; a comment
[global]
ioengine=io_uring
size=1m # after a value
include depth.inc

[first]
readwrite=randrw
blocksize=4k,64k
time_based
runtime=90

[global]
direct=1

[second]
wait_for_previous
numjobs=2
";

fn plan(text: &str) -> Plan {
    parse(text.as_bytes()).unwrap()
}

fn paths(plan: &Plan) -> Vec<&str> {
    plan.stages.iter().flat_map(|it| &it.files).flat_map(|file| file.path.to_str()).collect()
}

/// The job with these lines, and a size.
fn job(lines: &str) -> Job {
    plan(&format!("[job]\nsize=1g\n{lines}")).jobs().next().unwrap().clone()
}

#[test]
fn each_global_section_applies_to_the_jobs_below_it() {
    let plan = plan(JOBS);
    let jobs = Vec::from_iter(plan.jobs().map(|it| (&*it.name, it.rw(), it.direct, it.depth())));
    assert_eq!(jobs, [("first", "randrw".into(), false, 8), ("second", "read".into(), true, 8)]);
    assert_eq!(
        Vec::from_iter(plan.instances().map(|it| (it.number, it.group))),
        [(1, 0), (2, 1), (3, 1)]
    );
    assert_eq!(paths(&plan), ["first.0.0", "second.0.0", "second.1.0"]);
    assert_eq!((plan.stages.len(), plan.notes.len()), (2, 0));
}

#[test]
fn a_file_as_people_save_it_is_the_same_plan() {
    for variant in [
        JOBS.replace('\n', "\r\n"),
        JOBS.replace('\n', "\r"),
        format!("\u{feff}{}", JOBS.trim_start_matches("; a comment\n")),
        JOBS.replace('\n', " \t\u{a0}\n\n\t"),
        JOBS.replace('=', "\t= "),
        JOBS.replace("include ", "Include\t").replace("ioengine", "IOEngine"),
        JOBS.trim_end().to_owned(),
    ] {
        assert_eq!(plan(&variant), plan(JOBS), "{variant:?}");
    }
    assert_eq!(parse(&[b"; caf\xe9\n", JOBS.as_bytes()].concat()).unwrap(), plan(JOBS));
    assert_eq!(job("rw=RandWrite").rw(), "randwrite");
}

#[test]
fn numbers_have_fios_units() {
    for (lines, bytes) in [
        ("offset=4k", 4096),
        ("offset=4KB", 4096),
        ("offset=4Ki", 4096),
        ("offset=4KiB", 4000),
        ("offset=2mib", 2_000_000),
        ("offset=512b", 512),
        ("offset=0x1b00", 0x1b00),
        ("offset=4k\nkb_base=1000", 4000),
        ("kb_base=1000\noffset=4KiB", 4096),
        ("offset=$pagesize", 4096),
        ("offset=8*$mb_memory+$ncpus", 8004),
        ("offset=((1k + 2^3^2) * 1.5 - 10 - 4 / 2 % 3)", 2292),
        ("offset=${SIXTEEN}k", 16 << 10),
    ] {
        assert_eq!(job(lines).offset, Some(Amount::Bytes(bytes)), "{lines}");
    }
    for (time, millis) in
        [("2", 2000), ("2m", 120_000), ("1H", 3_600_000), ("250ms", 250), ("(1s+5000us)", 1005)]
    {
        assert_eq!(job(&format!("runtime={time}")).runtime, Some(Duration::from_millis(millis)));
    }
    assert_eq!(job("thinktime=50").thinktime, Duration::from_micros(50));
}

#[test]
fn sizes_are_given_for_each_direction() {
    let sizes = |lines| job(lines).sizes.map(|sizes| (sizes.least >> 10, sizes.most >> 10));
    assert_eq!(sizes("bs=8k,32k"), [(8, 8), (32, 32)]);
    assert_eq!([sizes("bs=8k:32k"), sizes("bs=8k-32k:1m")], [[(8, 8), (32, 32)]; 2]);
    assert_eq!(sizes("bs=2k\nbssplit=,8k/50:16k/50"), [(2, 2), (8, 16)]);
    assert_eq!(sizes("bsrange=,8k-16k"), [(4, 4), (8, 16)]);
    assert_eq!([job("rate=1k:2k").rate, job("rate_iops=,7").rate_iops], [[1024, 2048], [0, 7]]);
    assert_eq!(job("bssplit=1k/20:2k/30").sizes[READ].split, [(1024, 20), (2048, 80)]);
    assert_eq!(sizes("bs=8k,"), [(8, 8), (4, 4)]);
    assert_eq!(sizes("bs=,8k,"), [(4, 4), (8, 8)]);
    assert_eq!(sizes("bsrange=16k-1k,2k:8k\nbs=64k"), [(1, 16), (2, 8)]);
    assert_eq!(
        job("bssplit=1k/49:2k/:4k").sizes[WRITE].split,
        [(1024, 49), (2048, 25), (4096, 26)]
    );
}

#[test]
fn a_block_is_the_common_divisor_of_what_is_written_so_far() {
    for (jobs, blocks) in [
        ("[a]\nrw=write\nbs=1m\n[b]\nbs=4k\nstonewall", &[1 << 20, 1 << 20][..]),
        ("[a]\nrw=write\nbs=12k\n[b]\nrw=write\nbs=8k", &[4 << 10]),
        ("[a]\nrw=write\nbs=8k\nnumjobs=2\noffset_increment=10k", &[2 << 10]),
        ("[a]\nrw=write\noffset=1001\n[b]\nstonewall", &[4 << 10, 4 << 10]),
        ("[a]\nbs=64k\n[b]\nbs=16k", &[16 << 10]),
        ("[a]\nbs=512k\n[b]\nrw=write\nstonewall", &[512 << 10, 4 << 10]),
    ] {
        let plan = plan(&format!("[global]\nfilename=f\nsize=6m\n{jobs}"));
        let files = plan.stages.iter().flat_map(|stage| &stage.files);
        assert_eq!(Vec::from_iter(files.map(|it| it.block_size)), blocks, "{jobs}");
    }
}

#[test]
fn later_jobs_change_nothing_of_a_stage() {
    let jobs = [
        "bs=512k",
        "rw=write",
        "rw=write bs=64k direct=1",
        "rw=randrw sync=1",
        "invalidate=0",
        "level=memory_only",
        "callers=shards",
        "rw=write loops=9 zero_buffers",
        "size=8m directory=x filename=g",
    ];
    let text = |job: &str| format!("[job]\n{}\n", job.replace(' ', "\n"));
    for (first, later) in jobs.iter().flat_map(|first| jobs.map(|later| (first, later))) {
        let first = format!("[global]\nfilename=f\nsize=1m\nstonewall\n{}", text(first));
        assert_eq!(
            plan(&(first.clone() + &text(later))).stages[0],
            plan(&first).stages[0],
            "{later}"
        );
    }
}

#[test]
fn stages_share_a_store_only_while_they_have_the_same_blocks() {
    let jobs = ["a\nrw=write", "a", "a\nbs=8k", "b", "b\nbs=8k", "b\nrw=write"];
    let jobs = jobs.map(|file| format!("[job]\nfilename={file}\n"));
    let plan = plan(&format!("[global]\nsize=1m\ndirect=1\nstonewall\n{}", jobs.concat()));
    assert_eq!(Vec::from_iter(plan.sequences().map(|stages| stages.len())), [3, 1, 1, 1]);
    let layouts = Vec::from_iter(plan.instances().map(|it| it.lays_out));
    assert_eq!(layouts, [false, true, true, true, true, true]);
}

#[test]
fn files_are_where_fio_puts_them() {
    for (jobs, expected, places) in [
        ("[a]\nfilename=f\ndirectory=d", &["d/f"][..], &["d"][..]),
        ("[a]\ndirectory=d:e\nfilename=/x/f\nnumjobs=2", &["d/x/f"], &["d"]),
        ("filename=x/g\n[a]\ndirectory=d\nfilename=f", &["x/g", "d/f"], &["x", "d"]),
        ("[a]\ndirectory=d:e\nnumjobs=2", &["d/a.0.0", "e/a.1.0"], &["d", "e"]),
        ("[x/a]\n[b]\nfilename_format=x/$filenum", &["x/a.0.0", "x/0"], &["x"]),
        ("[a]\nopendir=x", &["x/existing", "x/below/existing"], &["x"]),
    ] {
        let plan = plan(&format!("[global]\nsize=1m\n{jobs}"));
        assert_eq!(paths(&plan), expected, "{jobs}");
        assert_eq!(Vec::from_iter(plan.stages[0].places.iter().flat_map(|it| it.to_str())), places);
    }
}

#[test]
fn percentages_are_of_the_files_own_size() {
    for (lines, start, len, pass) in [
        ("", 0, 1024, 1024),
        ("size=33%", 0, 336, 336),
        ("offset=33%", 340, 684, 684),
        ("offset=33%\noffset_align=2k\nsize=90%", 338, 684, 684),
        ("io_size=25%", 0, 1024, 256),
        ("numjobs=2\noffset_increment=50%\nsize=50%", 512, 512, 512),
        ("file_append=1\nsize=8k", 1024, 8, 8),
    ] {
        let plan = plan(&format!("[job]\nfilename=existing\n{lines}"));
        let last = plan.instances().last().unwrap();
        let found = [last.extents[0].start, last.extents[0].len, last.size()];
        assert_eq!(found, [start << 10, len << 10, pass << 10], "{lines}");
    }
}

#[test]
fn what_has_no_effect_is_noted_once_with_its_line() {
    let jobs = "[global]\nsize=1m\nfixedbufs\niodepth=8\nzonemode=none\n[a]\n[b]\nfilename=x${UNSET}\ntime_based";
    assert_eq!(
        plan(jobs).notes,
        [
            "job.fio:3: fixedbufs has no effect: it tunes fio's own way of doing I/O",
            "job.fio:8: filename=x${UNSET}: \"UNSET\" is not set, so it is empty",
            "job.fio:4: iodepth=8 has no effect: with ioengine=psync, the depth is 1",
            "job.fio:9: time_based has no effect: there is no runtime",
        ]
    );
}

#[test]
fn what_is_wrong_is_refused_with_its_line_and_cause() {
    let nested = format!("offset={}1", "(".repeat(1000));
    for (lines, message) in [
        ("exec_prerun=true", "3: exec_prerun=true: this option is not supported"),
        ("zonemode=zbd\nflow=2", "figures here are a store's\njob.fio:4: flow=2: this"),
        ("iodpeth=4", "3: iodpeth=4: no such option is known"),
        ("\u{1b}[2J", "3: \\u{1b}[2j: no such option"),
        ("shards=2", "3: shards=2: give it on the command line"),
        ("rw=trim", "3: rw=trim: only these are supported: read, write,"),
        ("rw=randread:0", "3: rw=randread:0: it must be from 1"),
        ("buffer_pattern=abc", "it must be 0xHEX"),
        ("ss=iops:1\nss_dur=1", "ss_dur must be from 2"),
        ("[other]\nsize=1m\nprio=3", "cannot differ in priority"),
        ("[b]\nsize=1m\nwait_for=job\n[c]\nsize=1m", "the jobs after it must wait too"),
        ("ioengine=rbd", "3: ioengine=rbd: only these"),
        ("bs=0", "3: bs=0: it must be from 1 to 268435456"),
        ("bs=4q", "3: bs=4q: \"q\" is not a unit"),
        ("bs=4 k", "3: bs=4 k: \" k\" does not belong"),
        ("direct=", "3: direct: it has no value"),
        ("direct=yes", "3: direct=yes: it must be 0 or 1"),
        ("size=1.5g", "3: size=1.5g: fio takes no fraction"),
        ("size=101%", "3: size=101%: it must be from 0 to 100"),
        ("size=50%", "it needs a size in bytes"),
        ("size=9999999p", "3: size=9999999p: the number is negative or too large"),
        ("offset=(0/0)", "the number is negative or too large"),
        (&nested, "arithmetic nests at most 32 deep"),
        ("bssplit=4k/60:8k/60", "3: bssplit=4k/60:8k/60: the percentages add up to 120"),
        ("random_distribution=zipf:1", "theta must be"),
        ("[unclosed", "3: a section's name must end with ]"),
        ("[Global]", "3: to fio, [Global] is a job"),
        ("include absent", "3: cannot include"),
        ("include itself.inc", "includes nest at most 8 deep"),
        ("size=2k", "1: job \"job\": a file of 2048 bytes is smaller than its block size"),
        ("[other]", "3: job \"other\": it needs a size"),
        ("rate=1m\nrate_iops=5", "1: job \"job\": rate and rate_iops exclude each other"),
        ("numjobs=4096\n[one more]", "there are over 4096 jobs"),
        ("ioengine=stream", "1: job \"job\": a stream job needs rw=write"),
        ("\0", "save it as UTF-8"),
    ] {
        let error =
            format!("{:#}", parse(format!("[job]\nsize=1m\n{lines}").as_bytes()).unwrap_err());
        assert!(error.contains(message), "{lines}: {error}");
    }
    let error = format!("{:#}", parse(b"\nsize=1m\n[job]").unwrap_err());
    assert_eq!(error, "job.fio:2: \"size=1m\" comes before any section, such as [global]");
}

#[test]
fn the_manual_names_every_supported_option_and_each_is_applied() {
    let manual =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/bench.md"));
    let manual = manual.unwrap();
    for name in names::APPLIED.split(' ').chain(names::EXTRAS.split(' ')) {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
        let outcome = parse(format!("[job]\nsize=1m\n{name}=1").as_bytes());
        assert!(!format!("{outcome:?}").contains("no such option"), "{name}");
    }
}

#[test]
fn mangled_job_files_give_a_sound_plan_or_an_error() {
    let ready = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("jobs")).unwrap();
    let mut seeds = Vec::from_iter(ready.map(|file| fs::read(file.unwrap().path()).unwrap()));
    seeds.sort();
    seeds.push(JOBS.into());
    assert!(seeds.iter().all(|seed| exercise(seed)));

    let names = Vec::from_iter(names::APPLIED.split(' '));
    let values = [
        "0", "1", "3", "7k", "1k-9k", "3k,5k", "1p", "(2^50)", "1k/50:3k", "a:b", "é", ",", "30%",
        "read:-3k",
    ];
    let (mut rng, mut plans) = (fastrand::Rng::with_seed(6), 0);
    for _ in 0..5000 {
        let mut text = rng.choice(&seeds).unwrap().clone();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..text.len());
            let line =
                format!("\n{}={}\n", rng.choice(&names).unwrap(), rng.choice(values).unwrap());
            match rng.u8(..4) {
                0 => text[at] = rng.u8(..),
                1 => drop(text.remove(at)),
                _ => text.extend(line.bytes()),
            }
        }
        plans += u32::from(exercise(&text));
    }
    assert!(plans > 500, "{plans}");
}
