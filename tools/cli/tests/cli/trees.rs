//! `import` and `export`.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::thread;
use std::time::Duration;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::sandbox::{Run, Sandbox, noise};

#[test]
fn a_tree_comes_back_identical_under_any_shard_count() {
    let sandbox = Sandbox::new();
    sandbox.generate_tree();
    let import = sandbox.run("import --dir s --dir t --shards 2 --memory 64mib tree/").succeeds();
    let import = import.says("imported 314 files and 1 empty folder");
    assert_eq!((import.stdout().len(), import.stderr().lines().count()), (0, 1), "no bar in a log");
    for shards in [2, 1, 5] {
        sandbox.run(&format!("export --dir t --dir s --shards {shards} out{shards}")).succeeds();
        sandbox.assert_same_trees("tree", &format!("out{shards}"));
    }
}

#[test]
fn import_names_all_that_it_skips() {
    let sandbox = Sandbox::new();
    sandbox.write("tree/good", "x");
    mkfifoat(CWD, sandbox.path("tree/pipe\u{1b}"), Mode::RWXU).unwrap();
    sandbox.write(OsStr::from_bytes(b"tree/latin\xe9"), "x");
    sandbox.write(format!("tree/{}deep", format!("{}/", "d".repeat(250)).repeat(5)), "x");
    sandbox.write("tree/secret", "x");
    sandbox.write("tree/locked/file", "x");
    let set_mode =
        |name, mode| fs::set_permissions(sandbox.path(name), Permissions::from_mode(mode));
    set_mode("tree/secret", 0).and(set_mode("tree/locked", 0)).unwrap();

    // Root's child must not read past permissions either. Other users have nothing to give up.
    let unprivileged = || {
        let _ = remove_capability_from_bounding_set(CapabilitySet::DAC_OVERRIDE);
        let _ = remove_capability_from_bounding_set(CapabilitySet::DAC_READ_SEARCH);
        sandbox.run("import --dir s tree")
    };
    let import = thread::scope(|scope| scope.spawn(unprivileged).join().unwrap());
    set_mode("tree/locked", 0o700).unwrap();
    import
        .fails("could not import 5 items")
        .says(r#""tree/pipe\u{1b}": it is a pipe"#)
        .says(r#""tree/latin\xE9": its path is not UTF-8"#)
        .says(r#"/deep": the block id"#)
        .says(r#""tree/secret": Permission denied"#)
        .says(r#""tree/locked": Permission denied"#);
    assert_eq!(sandbox.run("ls --dir s").succeeds().stdout(), "good\n");
}

#[test]
fn a_store_is_neither_imported_into_itself_nor_exported_over() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    sandbox.run("import --dir s .").succeeds().says("the store itself");
    assert_eq!(sandbox.run("ls --dir s").succeeds().stdout(), "file\n");
    sandbox.run("import --dir s s/blockyard-store").fails("inside the store");
    sandbox.run("export --dir s s/blockyard-store/out").fails("inside the store");

    sandbox.store_ids(&["s/blockyard-store/manifest.0"]);
    sandbox.run("export --dir s .").fails("the store's own folder");
    sandbox.run("verify --dir s").succeeds();
}

#[test]
fn export_never_writes_outside_its_target() {
    let sandbox = Sandbox::new();
    sandbox.write("outside/precious", "untouched");
    sandbox.write("out/plain", "replaced");
    symlink("../outside", sandbox.path("out/dir-link")).unwrap();
    symlink("../outside/precious", sandbox.path("out/file-link")).unwrap();
    fs::hard_link(sandbox.path("outside/precious"), sandbox.path("out/hard-link")).unwrap();
    let outside = sandbox.snapshot("outside");

    let (absolute, long) = (sandbox.path("outside/absolute"), "x".repeat(256));
    let refused = [
        "../outside/up",
        "plain/../../outside/precious",
        absolute.to_str().unwrap(),
        "dir-link/through",
        "nul\0byte",
        ".",
        "..",
        "./a/b",
        "a//b",
        "a",
        "not-empty/",
        &long,
    ];
    let exported = ["a/b", "file-link", "hard-link", "plain", "..dots"];
    sandbox.store_ids(&[&refused[..], &exported].concat());

    let export = sandbox.run("export --dir s out").fails("could not export 12 items");
    refused.iter().fold(export, |export, id| export.says(&format!("skipped {id:?}: ")));
    assert_eq!(sandbox.snapshot("outside"), outside);
    for id in exported {
        assert_eq!(fs::read_to_string(sandbox.path("out").join(id)).unwrap(), id);
    }
    let names = ["..dots", "a", "a/b", "dir-link", "file-link", "hard-link", "plain"];
    assert_eq!(sandbox.names("out"), names);
}

#[test]
fn links_and_times_come_back_and_no_link_is_followed() {
    let sandbox = Sandbox::new();
    let script = r#"
        mkdir -p tree/empty outside; echo x > tree/file; ln -s file tree/link
        ln -s "$PWD/outside" tree/out; ln -s "$(printf 'no/such\377')" tree/dangling
        touch -h -d '1969-05-06 07:08:09.123456789' tree/*
        blockyard import --dir s tree
        blockyard export --dir s copy; blockyard export --dir s copy
        show() { (cd $1; find . -mindepth 1 -printf '%p %y %l %T@\n' | sort); }
        show tree > a; show copy > b; cmp a b
        blockyard rm --dir s out; echo intruder | blockyard put --dir s out/through
        blockyard export --dir s copy && exit 1; rmdir outside"#;
    sandbox.shell(script).succeeds().says("imported 1 file and 3 links and 1 empty folder");
}

#[test]
fn the_newest_import_decides_between_a_file_and_a_folder() {
    let sandbox = Sandbox::new();
    let forms = [
        "mkdir tree/notes",
        "echo 1 > tree/notes",
        "mkdir tree/notes; echo 2 > tree/notes/a",
        "ln -s elsewhere tree/notes",
    ];
    for (round, form) in forms.iter().enumerate() {
        let script = format!(
            "rm -rf tree; mkdir tree; {form}; blockyard import --dir s tree
             blockyard export --dir s out{round}; diff -r --no-dereference tree out{round}"
        );
        sandbox.shell(&script).succeeds();
    }
    sandbox.run("export --dir s out0").succeeds().says("leaving out 2 blocks");
    assert_eq!(sandbox.run("get --dir s notes/a").succeeds().stdout(), "2\n", "nothing is lost");
    sandbox.damage(b"elsewhere");
    sandbox.run("export --dir s damaged").fails("skipped \"notes\"");
}

#[test]
fn a_prefix_is_a_folder_in_the_store() {
    let sandbox = Sandbox::new();
    sandbox.write("one/a/b", "1");
    sandbox.write("ten/c", "10");
    sandbox.run("import --dir s --prefix v1 one").succeeds();
    sandbox.run("import --dir s --prefix v10/ ten").succeeds();
    assert_eq!(sandbox.run("ls --dir s").succeeds().stdout(), "v1/a/b\nv10/c\n");
    sandbox.run("export --dir s --prefix v1 out").succeeds();
    sandbox.assert_same_trees("one", "out");
    sandbox.run("export --dir s --prefix v2 out").fails("no block's id starts with \"v2/\"");
    let script = "mkdir -pm 700 two/secret two/full; touch two/full/a; blockyard import --dir s --prefix a/b two
        for it in secret full; do blockyard export --dir s --prefix a/b/$it $it; stat -c %a $it; done";
    assert_eq!(sandbox.shell(script).succeeds().stdout(), "700\n700\n");
    let refused = sandbox.run("import --dir s --prefix ../v1 one").says("plain relative path");
    assert_eq!(refused.0.status.code(), Some(2));
}

/// Runs a command, and returns the highest mark that its resident memory was seen to reach.
fn peak_mebibytes(sandbox: &Sandbox, line: &str) -> u64 {
    let (mut child, mut peak) = (sandbox.command(line).spawn().unwrap(), None);
    while child.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let mark = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        peak = mark.map(|kibibytes| kibibytes.trim().parse::<u64>().unwrap() >> 10).or(peak);
        thread::sleep(Duration::from_millis(1));
    }
    Run(child.wait_with_output().unwrap()).succeeds();
    peak.unwrap()
}

#[test]
#[ignore = "slow"]
fn memory_stays_bounded_whatever_the_size_of_the_files() {
    let (sandbox, packed) = (Sandbox::new(), noise(3 << 20));
    (0..48).for_each(|index| sandbox.write(format!("tree/{index}"), &packed));
    File::create(sandbox.path("tree/huge")).unwrap().set_len(160 << 20).unwrap();
    for command in ["import tree", "export out"] {
        let peak =
            peak_mebibytes(&sandbox, &format!("{command} --dir s --shards 2 --memory 64MiB"));
        assert!(peak < 128, "{command} took {peak} MiB");
    }
    assert_eq!(sandbox.path("out/huge").metadata().unwrap().len(), 160 << 20);
}
