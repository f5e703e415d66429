//! Permissions, from `import` and `put` to `export` and `get`.

use std::thread;

use blockyard::blocking::Engine;
use blockyard::{Config, PutOptions, StorageLevel, SyncMode};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::sandbox::Sandbox;

/// A line for each path, sorted, such as `a/b 644`.
fn modes(sandbox: &Sandbox, dir: &str) -> String {
    sandbox.shell(&format!("find {dir} -printf '%P %m\n' | LC_ALL=C sort")).succeeds().stdout()
}

#[test]
fn files_and_directories_keep_their_modes_and_take_no_ids() {
    let sandbox = Sandbox::new();
    for name in ["run", "key", "private/open/file", "read-only/inner/file", "usual/file"] {
        sandbox.write(format!("tree/{name}"), "x");
    }
    let script = "cd tree; mkdir -p empty/inner; chmod -R u=rwX,go=rX .; chmod 750 . empty
        chmod 700 run private; chmod 400 key; chmod 711 empty/inner; chmod 555 read-only read-only/inner";
    sandbox.shell(script).succeeds();
    sandbox.run("import --dir s tree").succeeds();
    let ids = "empty/inner/\nkey\nprivate/open/file\nread-only/inner/file\nrun\nusual/file\n";
    assert_eq!(sandbox.run("ls --dir s").stdout(), ids);

    // Root's child must not write past permissions either.
    let export_twice = || {
        let _ = remove_capability_from_bounding_set(CapabilitySet::DAC_OVERRIDE);
        sandbox.shell("for _ in 1 2; do blockyard export --dir s new/out; done")
    };
    thread::scope(|scope| scope.spawn(export_twice).join().unwrap()).succeeds();
    assert_eq!(modes(&sandbox, "new/out"), modes(&sandbox, "tree"));
    sandbox.shell("chmod -R u+w tree new").succeeds();
}

#[test]
fn directories_are_private_before_anything_is_written_in_them() {
    let sandbox = Sandbox::new();
    sandbox.write("tree/private/file", "x");
    sandbox.shell("chmod 700 tree tree/private; blockyard import --dir s tree").succeeds();
    // With no right to change modes, only those given at creation can show.
    let calls = [libc::SYS_fchmod, libc::SYS_fchmodat].map(|call| (call, Vec::new()));
    sandbox.shell("mkdir -p open/private").succeeds();
    crate::host::denying(calls, || {
        sandbox.shell("blockyard export --dir s out").succeeds();
        sandbox.shell("blockyard export --dir s open").fails("its imported mode");
    });
    assert_eq!(modes(&sandbox, "out"), modes(&sandbox, "tree"));
    assert_eq!(sandbox.names("open"), ["private"]);
}

#[test]
fn an_existing_target_shows_no_more_than_the_source_did() {
    let sandbox = Sandbox::new();
    let script = "mkdir -p tree/dir empty used/dir; touch tree/file tree/dir/file used/other
        chmod 700 tree; blockyard import --dir s tree
        blockyard export --dir s empty; blockyard export --dir s used";
    sandbox.shell(script).succeeds();
    assert_eq!(modes(&sandbox, "empty"), modes(&sandbox, "tree"));
    assert_eq!(modes(&sandbox, "used"), " 755\ndir 700\ndir/file 644\nfile 600\nother 644\n");
}

#[test]
fn blocks_that_disagree_give_a_directory_the_narrower_mode() {
    let sandbox = Sandbox::new();
    let script = "mkdir -p tree/dir; touch tree/dir/a tree/dir/z; blockyard import --dir s tree
        rm tree/dir/*; touch tree/dir/m; chmod 700 tree/dir; blockyard import --dir s tree
        blockyard export --dir s out";
    sandbox.shell(script).succeeds();
    assert_eq!(modes(&sandbox, "out"), " 755\ndir 700\ndir/a 644\ndir/m 644\ndir/z 644\n");
}

#[test]
fn blocks_without_the_modes_of_directories_get_the_usual_ones() {
    let sandbox = Sandbox::new();
    let config = Config::new().dir(sandbox.path("s")).persistent(SyncMode::OnFlush);
    let engine = Engine::open(config).unwrap();
    for (id, metadata) in [("a/key", "mode=600"), ("a/other", "etag=42"), ("b/", "")] {
        engine.put(id, "", PutOptions::new(StorageLevel::DiskOnly).metadata(metadata)).unwrap();
    }
    engine.stop().unwrap();
    sandbox.shell("blockyard export --dir s out").succeeds();
    assert_eq!(modes(&sandbox, "out"), " 755\na 755\na/key 600\na/other 644\nb 755\n");
}

#[test]
fn a_private_file_stays_private_through_put_and_get() {
    let sandbox = Sandbox::new();
    let script = "mkdir -p tree/dir got; touch key tree/plain tree/dir/file; chmod 600 key
        chmod 750 tree/dir; blockyard import --dir s tree; blockyard put --dir s key key
        for id in key plain dir/file; do blockyard get --dir s $id > got/${id#*/}; done
        blockyard export --dir s out";
    sandbox.shell(script).succeeds();
    assert_eq!(modes(&sandbox, "got"), " 755\nfile 640\nkey 600\nplain 644\n");
    assert_eq!(modes(&sandbox, "out/key"), " 600\n");
}
