//! `put`, `get`, `rm`, `ls`, `stats`, `verify`, `repair` and `compact`.

use std::fs::File;
use std::io::Read;

use blockyard::blocking::Engine;
use blockyard::{Config, SyncMode};
use serde_json::Value;

use crate::sandbox::{Run, Sandbox, noise};

#[test]
fn blocks_and_ranges_come_back_from_a_new_process() {
    let sandbox = Sandbox::new();
    for size in [0, 5000, (9 << 20) + 3] {
        let data = noise(size);
        sandbox.feed("put --dir s piped", &data).succeeds();
        sandbox.write("file", &data);
        sandbox.run("put --dir s filed file").succeeds();
        assert!(sandbox.run("get --dir s filed").succeeds().0.stdout == data);
        let get = |range: String| sandbox.run(&format!("get --dir s piped --range {range}"));
        let (start, end) = (size / 3, size / 2);
        assert!(get(format!("{start}..{end}")).succeeds().0.stdout == data[start..end]);
        assert!(get(format!("{start}..")).succeeds().0.stdout == data[start..]);
        assert!(get(format!("..{end}")).succeeds().0.stdout == data[..end]);
        assert_eq!(get(format!("0..{}", size + 1)).fails("past the end").stdout(), "");
    }
}

#[test]
fn rm_names_what_is_missing_and_removes_the_rest() {
    let sandbox = Sandbox::new();
    sandbox.store_ids(&["a", "b", "c1", "c2"]);
    sandbox.run("rm --dir s a absent b").fails("no block \"absent\"");
    sandbox.run("rm --dir s --force absent").succeeds();
    sandbox.run("get --dir s a").fails("no block \"a\"");
    assert_eq!(sandbox.run("ls --dir s").succeeds().stdout(), "c1\nc2\n");
    assert_eq!(sandbox.run("ls --dir s c2").succeeds().stdout(), "c2\n");
}

#[test]
fn rm_and_compact_give_space_back() {
    let sandbox = Sandbox::new();
    (0..40).for_each(|number| sandbox.write(format!("tree/{number}"), noise(500_000)));
    sandbox.run("import --dir s tree").succeeds();
    let megabytes = || sandbox.snapshot("s").values().flatten().map(Vec::len).sum::<usize>() >> 20;
    let remove = |ids: Vec<usize>| {
        let ids = String::from_iter(ids.iter().map(|id| format!(" {id}")));
        sandbox.run(&format!("rm --force --dir s{ids}")).succeeds();
    };
    remove((0..40).step_by(3).collect());
    let before = megabytes();
    sandbox.run("compact --dir s").succeeds().prints("MiB after");
    assert!(megabytes() + 4 < before, "{} MiB, and {before} before", megabytes());
    sandbox.run("verify --dir s").succeeds();
    remove((0..40).collect());
    assert!(megabytes() < 3, "{} MiB", megabytes());
    sandbox.run("compact --dir absent").fails("absent");
}

#[test]
fn an_id_cannot_forge_an_entry_of_ls() {
    let sandbox = Sandbox::new();
    sandbox.store_ids(&["a\nb", "c\u{1b}[2J", "d\0e", "f g"]);
    let lines = sandbox.run("ls --dir s").succeeds().stdout();
    assert_eq!(Vec::from_iter(lines.lines()), [r#""a\nb""#, r#""c\u{1b}[2J""#, r#""d\0e""#, "f g"]);
    assert_eq!(sandbox.run("ls --dir s -0").fails(r#""d\0e""#).stdout(), "a\nb\0c\u{1b}[2J\0f g\0");
}

#[test]
fn bad_input_is_explained_and_creates_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    for command in ["get a", "rm a", "ls", "export out", "stats", "verify", "repair"] {
        sandbox.run(&format!("{command} --dir s")).fails("holds no store");
    }
    for (line, reason) in [
        ("put a file", "--dir"),
        ("put --dir s a absent", "cannot open \"absent\""),
        ("put --dir s a .", "is a directory"),
        ("put --dir s  file", "cannot be empty"),
        (&format!("put --dir s {} file", "x".repeat(1025)), "the limit is 1024"),
        ("put --dir file a file", "not a directory"),
        ("put --dir s --dir ./s a file", "given twice"),
        ("put --dir s --memory 0 a file", "at least 64.0 KiB"),
        ("put --dir s --memory 900PiB a file", "at most"),
        ("put --dir s --memory plenty a file", "not a size"),
        ("put --dir s --shards 0 a file", "1..=256"),
        ("put --dir s --shards 100000 a file", "1..=256"),
        ("import --dir s absent", "cannot import \"absent\""),
        ("import --dir s file", "cannot import \"file\""),
        ("bench --dir s job.fio", "cannot read the job file"),
    ] {
        sandbox.run(line).fails(reason);
    }
    assert_eq!(sandbox.names(""), ["file"]);
}

#[test]
fn a_store_in_use_is_refused() {
    let sandbox = Sandbox::new();
    let _holder = Engine::open(Config::new().dir(sandbox.path("s")).persistent(SyncMode::Always));
    sandbox.run("ls --dir s").fails("in use");
}

#[test]
fn a_closed_pipe_ends_quietly_but_a_full_stdout_fails() {
    let sandbox = Sandbox::new();
    sandbox.feed("put --dir s big", &noise(5 << 20)).succeeds();
    let mut child = sandbox.command("get --dir s big").spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    assert_eq!(Run(child.wait_with_output().unwrap()).succeeds().stderr(), "");

    for line in ["get --dir s big --range ..9", "ls --dir s", "stats --dir s", "verify --dir s"] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        Run(sandbox.command(line).stdout(full).output().unwrap()).fails("cannot write to stdout");
    }
}

#[test]
fn stats_keeps_its_json_fields_and_its_parts_add_up() {
    let sandbox = Sandbox::new();
    sandbox.feed("put --dir s --dir t a", &noise(5000)).succeeds();
    sandbox.feed("put --dir s --dir t b", &noise(70)).succeeds();
    sandbox.run("stats --dir s --dir t").succeeds().prints("2 blocks, 5.0 KiB");
    let run = sandbox.run("stats --dir s --dir t --shards 3 --json").succeeds();
    let stats: Value = serde_json::from_str(&run.stdout()).unwrap();

    let fields = |of: &Value| Vec::from_iter(of.as_object().unwrap().keys().cloned()).join(" ");
    let usage = "live_bytes allocated_bytes";
    assert_eq!(
        fields(&stats),
        format!("blocks block_bytes {usage} io io_fallback findings in_use shards dirs streams")
    );
    assert_eq!(fields(&stats["shards"][2]), format!("index blocks block_bytes {usage}"));
    assert_eq!(fields(&stats["dirs"][1]), format!("path direct_io {usage} reserve_bytes failure"));
    let sum = |parts: &str, field: &str| -> u64 {
        stats[parts].as_array().unwrap().iter().map(|part| part[field].as_u64().unwrap()).sum()
    };
    assert_eq!((sum("shards", "blocks"), sum("shards", "block_bytes")), (2, 5070));
    assert_eq!(stats["block_bytes"], 5070);
    assert_eq!(stats["allocated_bytes"], sum("dirs", "allocated_bytes"));
}

#[test]
fn damage_is_named_and_never_comes_out() {
    let sandbox = Sandbox::new();
    let (small, large) = (noise(20_000), noise(6 << 20));
    sandbox.write("tree/small", &small);
    sandbox.write("tree/large", &large);
    sandbox.write("tree/intact", "fine");
    sandbox.run("import --dir s tree").succeeds();
    sandbox.run("verify --dir s").succeeds().prints("3 blocks intact");

    sandbox.damage(&small[9000..9032]);
    sandbox.damage(&large[5 << 20..][..32]);
    let verify = sandbox.run("verify --dir s").fails("2 damaged blocks");
    verify.prints("\"small\"").prints("\"large\"").prints("1 block intact");
    let partial = sandbox.run("get --dir s large").fails("\"large\"").0.stdout;
    assert!(partial.len() <= 5 << 20 && large.starts_with(&partial));

    sandbox.write("out/large", "older");
    sandbox.run("export --dir s out").fails("skipped \"small\"").says("skipped \"large\"");
    sandbox.write("expected/large", "older");
    sandbox.write("expected/intact", "fine");
    sandbox.assert_same_trees("out", "expected");

    let repair = sandbox.run("repair --dir s").succeeds().prints("1 block kept, 2 removed");
    repair.prints("\"small\"").prints("\"large\"");
    sandbox.run("verify --dir s").succeeds().prints("1 block intact");
}

#[test]
fn a_dead_directory_is_retired_only_by_name() {
    let sandbox = Sandbox::new();
    for id in ["a", "b"] {
        sandbox.feed(&format!("put --dir s --dir t {id}"), b"x").succeeds();
    }
    sandbox.run("repair --dir s").fails("retire");
    sandbox.run("repair --dir s --retire t").succeeds().prints("lost: ").prints("retired");
    sandbox.run("verify --dir s").succeeds().prints("1 block intact");
}

#[test]
fn lost_records_stop_every_command_but_verify_until_a_repair() {
    let sandbox = Sandbox::new();
    for value in ["old", "new"] {
        sandbox.feed("put --dir s --shards 1 a", value.as_bytes()).succeeds();
    }
    sandbox.shell("rm $(ls s/blockyard-store/segments/* | tail -n 1)").succeeds();
    for line in ["get a", "ls", "export out", "rm a"] {
        sandbox.run(&format!("{line} --dir s")).fails("blockyard repair");
    }
    sandbox.run("verify --dir s").fails("1 fault").prints("missing");
    sandbox.run("repair --dir s").succeeds().prints("lost: ");
    sandbox.run("verify --dir s").succeeds();
}

#[test]
fn commands_that_read_change_nothing_and_run_beside_another_reader() {
    let sandbox = Sandbox::new();
    sandbox.store_ids(&["a"]);
    let before = sandbox.snapshot("s");
    let config = Config::new().dir(sandbox.path("s")).persistent(SyncMode::Always);
    let _reader = Engine::open(config.read_only(true)).unwrap();
    for line in ["get a", "ls", "export out", "verify", "stats"] {
        sandbox.run(&format!("{line} --dir s")).succeeds();
    }
    assert!(sandbox.snapshot("s") == before);
}

#[test]
fn a_put_past_the_quota_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("file", noise(5 << 20));
    sandbox.run("put --dir s --shards 1 --disk-quota 8MiB a file").succeeds();
    sandbox.run("put --dir s --shards 1 --disk-quota 8MiB b file").fails("quota");
}

#[test]
fn verify_reports_a_damaged_copy_of_the_manifest() {
    let sandbox = Sandbox::new();
    sandbox.store_ids(&["a"]);
    sandbox.write("s/blockyard-store/manifest.0", "overwritten");
    sandbox.run("verify --dir s").fails("1 fault").prints("manifest.0");
}
