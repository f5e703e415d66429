//! `backup`.

use crate::sandbox::Sandbox;

#[test]
fn a_backup_exports_the_same_tree_and_follows_the_store() {
    let sandbox = Sandbox::new();
    sandbox.generate_tree();
    sandbox.run("import --dir s --dir t tree").succeeds();
    let before = sandbox.snapshot("s");
    sandbox.run("backup --dir s --dir t copy").succeeds().prints("MiB copied");
    assert!(
        sandbox.run("backup --dir t --dir s copy").succeeds().stdout().starts_with("0 B copied")
    );
    assert!(sandbox.snapshot("s") == before, "the store has changed");
    sandbox.run("export --dir copy out").succeeds();
    sandbox.assert_same_trees("tree", "out");

    sandbox.run("rm --dir s --dir t .hidden").succeeds();
    sandbox.run("backup --dir s --dir t copy").succeeds();
    sandbox.run("verify --dir copy").succeeds();
    assert_eq!(sandbox.run("ls --dir copy .hidden").stdout(), "");
}

#[test]
fn a_backup_that_fails_says_why_and_leaves_the_last() {
    let sandbox = Sandbox::new();
    sandbox.run("backup --dir s copy").fails("holds no store");
    sandbox.store_ids(&["the first block"]);
    sandbox.run("backup --dir s copy").succeeds();
    sandbox.run("backup --dir s s").fails("the store itself");
    sandbox.run("backup --dir copy s").fails("of its own");

    sandbox.feed("put --dir s second", b"bytes to damage").succeeds();
    sandbox.damage(b"bytes to damage");
    sandbox.run("backup --dir s copy").fails("\"second\"").says("repair");
    assert_eq!(sandbox.run("ls --dir copy").succeeds().stdout(), "the first block\n");
}
