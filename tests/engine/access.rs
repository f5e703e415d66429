//! Who may use a store's files, and opening them read-only.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use blockyard::ErrorKind::{InUse, InvalidInput};
use blockyard::StorageLevel::DiskOnly;
use blockyard::blocking::Engine;

use crate::support::*;

/// How many files and folders under `dir` others have any right to, and how many there are.
fn count_shared(dir: &Path) -> (usize, usize) {
    let modes = Vec::from_iter(tree(dir).iter().flat_map(|path| path.metadata()));
    (modes.iter().filter(|it| it.permissions().mode() & 0o077 != 0).count(), modes.len())
}

fn fill(engine: Engine) -> Engine {
    put_blocks(&engine, 0..10, KIB, DiskOnly);
    put_blocks(&engine, 10..11, 5 * MIB, DiskOnly);
    engine
}

#[test]
fn a_store_is_private_unless_it_is_shared_and_an_open_makes_it_so() {
    for io in BACK_ENDS {
        let sandbox = Sandbox::new();
        let scratch = fill(open(sandbox.scratch().io(io)));
        assert!(matches!(count_shared(sandbox.path()), (0, 5..)));
        drop(scratch);

        let config = sandbox.persistent().io(io);
        drop(fill(open(config.clone())));
        assert!(matches!(count_shared(sandbox.path()), (0, 5..)));
        drop(fill(open(config.clone().shared(true))));
        let (shared, all) = count_shared(sandbox.path());
        let is_umask_private = rustix::fs::stat(sandbox.path()).unwrap().st_mode & 0o077 == 0;
        assert!(shared == all || is_umask_private, "{shared} of {all}");
        drop(open(config));
        assert_eq!(count_shared(sandbox.path()).0, 0);
    }
}

#[test]
fn read_only_engines_share_a_store_and_change_nothing() {
    let sandbox = Sandbox::new();
    let (writable, read_only) = (sandbox.persistent(), sandbox.persistent().read_only(true));
    let writer = fill(open(writable.clone()));
    assert_fails(Engine::open(read_only.clone()), InUse, &[]);
    drop(writer);

    let before = snapshot(sandbox.path());
    let readers = [open(read_only.clone()), open(read_only.shards(3))];
    assert_fails(Engine::open(writable), InUse, &[]);
    for reader in readers {
        assert_blocks(&reader, 0..10, KIB);
        assert_eq!(reader.verify(|_| ()).unwrap().blocks, 11);
        assert_fails(reader.put("a", "", DiskOnly), InvalidInput, &["read-only"]);
        assert_fails(reader.remove(block_id(0)), InvalidInput, &["read-only"]);
        reader.stop().unwrap();
    }
    assert_eq!(snapshot(sandbox.path()), before);
}
