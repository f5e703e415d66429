//! Real filesystems that are small, full or plain. Each is mounted where only one child sees it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

use blockyard::ErrorKind::{DiskFull, InUse};
use blockyard::StorageLevel::DiskOnly;
use blockyard::blocking::Engine;
use blockyard::{Config, IoMode, SyncMode};
use rustix::fs::{FallocateFlags, fallocate};

use crate::child::{role, skip};
use crate::host::assert_works;
use crate::support::*;

const CAPACITY: usize = 32 * MIB;

/// One size that is packed, and one that gets its own file.
const SIZES: [usize; 2] = [20 * KIB, 300 * KIB];

#[derive(Clone, Copy)]
enum Filesystem {
    Tmpfs,
    Ext4,
    /// It has no `fallocate`.
    Ext3,
    Xfs,
    Btrfs,
    /// It has neither direct I/O nor `fallocate`.
    Ramfs,
}

impl Filesystem {
    fn mount(self, dir: &Path) -> io::Result<()> {
        let (image, mut mount) = (dir.join("image"), Command::new("mount"));
        match self {
            Self::Tmpfs => mount.args(["-t", "tmpfs", "-o", &format!("size={CAPACITY}"), "none"]),
            Self::Ramfs => mount.args(["-t", "ramfs", "none"]),
            Self::Ext4 | Self::Ext3 | Self::Xfs | Self::Btrfs => {
                let (mkfs, options, len) = match self {
                    Self::Xfs => ("mkfs.xfs", "-q", 300 * MIB),
                    Self::Btrfs => ("mkfs.btrfs", "-q", 256 * MIB),
                    Self::Ext3 => ("mkfs.ext3", "-q -b 4096 -m 0", CAPACITY),
                    _ => ("mkfs.ext4", "-q -b 4096 -m 0", CAPACITY),
                };
                File::create(&image)?.set_len(len as u64)?;
                run(Command::new(mkfs).args(options.split(' ')).arg(&image))?;
                // The loop device is let go of when the child's namespace ends.
                mount.args(["-o", "loop"]).arg(&image)
            }
        };
        run(mount.arg(dir))?;
        if let Self::Xfs | Self::Btrfs = self {
            // Neither can be made as small as the others.
            let usage = rustix::fs::statvfs(dir)?;
            let excess = usage.f_bavail * usage.f_frsize - CAPACITY as u64;
            fallocate(File::create(dir.join("excess"))?, FallocateFlags::empty(), 0, excess)?;
        }
        Ok(())
    }

    /// Runs `body` in a child, on a new filesystem of this kind.
    fn test(self, body: impl FnOnce(&Path)) {
        let role = role(|dir| match self.mount(dir) {
            Ok(()) => body(dir),
            Err(error) => skip(error),
        });
        let sandbox = Sandbox::new();
        match run(with_own_mounts().arg("true")) {
            Ok(()) => role.start_through(with_own_mounts(), sandbox.path()).finish(),
            Err(error) => skip(error),
        }
    }
}

fn with_own_mounts() -> Command {
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "--propagation", "private"]);
    unshare.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    unshare
}

fn run(command: &mut Command) -> io::Result<()> {
    let cause = match command.output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    Err(io::Error::other(format!("{command:?} failed: {cause}")))
}

fn assert_works_through_the_page_cache(dir: &Path) {
    for io in BACK_ENDS {
        let scratch = small().dir(dir.join("store")).io(io);
        for config in [scratch.clone(), scratch.clone().persistent(SyncMode::Always)] {
            assert!(!assert_works(config).dirs[0].direct_io);
        }
        assert_blocks(&open(scratch.persistent(SyncMode::Always)), 0..100, 10 * KIB);
        fs::remove_dir_all(dir.join("store")).unwrap();
    }
}

#[test]
fn a_store_works_on_tmpfs() {
    Filesystem::Tmpfs.test(assert_works_through_the_page_cache);
}

#[test]
fn a_store_works_without_direct_io_or_fallocate() {
    Filesystem::Ramfs.test(assert_works_through_the_page_cache);
}

#[test]
fn a_store_opens_on_a_read_only_mount() {
    Filesystem::Ext4.test(|dir| {
        let config = |name| small().dir(dir.join(name)).persistent(SyncMode::Always);
        let engine = open(config("live"));
        put_blocks(&engine, 0..20, KIB, DiskOnly);
        copy_tree(&dir.join("live"), &dir.join("crashed"));
        drop(engine);
        run(Command::new("mount").args(["-o", "remount,ro"]).arg(dir)).unwrap();
        for name in ["live", "crashed"] {
            let engine = open(config(name).read_only(true));
            assert_blocks(&engine, 0..20, KIB);
            let elsewhere = Sandbox::new();
            engine.backup(elsewhere.path()).unwrap();
            assert_blocks(&open(elsewhere.persistent()), 0..20, KIB);
            engine.stop().unwrap();
        }
    });
}

#[test]
fn a_backup_that_fills_its_disk_gives_the_space_back_and_leaves_the_last() {
    Filesystem::Ext4.test(|dir| {
        let elsewhere = Sandbox::new();
        let engine = open(elsewhere.persistent());
        put_blocks(&engine, 0..10, 300 * KIB, DiskOnly);
        engine.backup(dir).unwrap();
        put_blocks(&engine, 10..120, 300 * KIB, DiskOnly);
        assert_fails(engine.backup(dir), DiskFull, &[]);
        assert!(allocated_bytes(dir) < 4 * MIB);
        let backup = open(small().dir(dir).persistent(SyncMode::Always));
        assert_eq!(backup.list("").unwrap().len(), 10);
        assert_blocks(&backup, 0..10, 300 * KIB);
    });
}

/// FUSE, like NFS and SMB, keeps a lock on a folder to the mount that took it.
#[test]
fn two_mounts_of_one_folder_share_its_locks() {
    Filesystem::Tmpfs.test(|dir| {
        let (folder, mounts) = (dir.join("folder"), ["a", "b"].map(|name| dir.join(name)));
        for mount in &mounts {
            [&folder, mount].into_iter().for_each(|it| fs::create_dir_all(it).unwrap());
            let options = ["--enable-lock-forwarding", "--multithreaded"];
            if let Err(error) = run(Command::new("bindfs").args(options).args([&folder, mount])) {
                return skip(error);
            }
        }
        let outcome = std::panic::catch_unwind(|| {
            let [first, second] = mounts.each_ref().map(|mount| small().dir(mount));
            let _holder = open(first.clone().persistent(SyncMode::Always));
            assert_fails(Engine::open(second.clone().persistent(SyncMode::Always)), InUse, &[]);

            let scratch = open(first);
            put_blocks(&scratch, 0..1, 5 * MIB, DiskOnly);
            drop(open(second));
            assert_eq!(files_ending(&folder, "blk").len(), 1, "a live scratch store was swept");
        });
        // This ends the two servers.
        run(Command::new("umount").arg("--lazy").args(&mounts)).unwrap();
        outcome.unwrap();
    });
}

/// A store, and another program's file that takes all the space that the store leaves.
struct Crowded<'a> {
    dir: &'a Path,
    config: Config,
    size: usize,
    /// The blocks `0..stored` were acknowledged.
    stored: usize,
}

impl<'a> Crowded<'a> {
    /// Runs `body` with each size and back end, on a store whose puts have just been refused.
    fn each(dir: &'a Path, sync: Option<SyncMode>, body: impl Fn(&mut Self, Engine)) {
        let sizes_on = |io: IoMode| SIZES.map(|size| (io, size));
        for (io, size) in BACK_ENDS.into_iter().flat_map(sizes_on) {
            println!("{io:?}, {sync:?}, blocks of {size} bytes");
            let config = small().dir(dir.join("store")).io(io);
            let config = config.segment_size(1 << 20).pack_below(256 << 10);
            let config = sync.into_iter().fold(config, Config::persistent);
            let mut crowded = Self { dir, config, size, stored: 0 };
            fs::write(dir.join("ballast"), vec![1; CAPACITY / 3]).unwrap();
            let engine = open(crowded.config.clone());
            crowded.fill(&engine);
            body(&mut crowded, engine);
            fs::remove_dir_all(dir.join("store")).unwrap();
        }
    }

    /// Puts until one is refused, and then gives the last free bytes to the ballast.
    fn fill(&mut self, engine: &Engine) {
        let before = self.stored;
        let put = |number| engine.put(block_id(number), payload(number, self.size), DiskOnly);
        let (refused, outcome) =
            (before..).map(|it| (it, put(it))).find(|it| it.1.is_err()).unwrap();
        assert_fails(outcome, DiskFull, &[&block_id(refused)]);
        assert!(refused > before, "there was room, and it was not used");
        assert!(!engine.contains(block_id(refused)).unwrap());
        self.stored = refused;
        self.take_all_space();
    }

    fn take_all_space(&self) {
        let mut ballast = File::options().append(true).open(self.dir.join("ballast")).unwrap();
        // ext4 sets aside more than a write needs until it is synced.
        for _ in 0..2 {
            while ballast.write_all(&[1; 4 * KIB]).is_ok() {}
            ballast.sync_all().unwrap();
        }
    }

    fn drop_ballast(&self) {
        // ext4 reuses a file's blocks only once the cut is in the journal.
        File::create(self.dir.join("ballast")).unwrap().sync_all().unwrap();
    }

    /// Removes all but every fourth block, so that no segment empties without being compacted.
    fn thin_out(&self, engine: &Engine) {
        for number in (0..self.stored).filter(|number| number % 4 != 0) {
            assert!(engine.remove(block_id(number)).unwrap());
        }
    }

    /// Puts must come to work again unasked, and go on working in the space that was freed.
    fn assert_refills(&self, engine: &Engine) {
        for number in self.stored..self.stored + self.stored / 4 {
            wait_until(|| {
                match engine.put(block_id(number), payload(number, self.size), DiskOnly) {
                    Ok(()) => true,
                    outcome => assert_fails(outcome, DiskFull, &[]).kind() != DiskFull,
                }
            });
        }
        self.assert_thinned(engine);
    }

    fn assert_thinned(&self, engine: &Engine) {
        assert_blocks(engine, (0..self.stored).step_by(4), self.size);
        assert_blocks(engine, self.stored..self.stored + self.stored / 4, self.size);
        assert_eq!(engine.list("").unwrap().len(), self.stored.div_ceil(4) + self.stored / 4);
    }
}

fn recovers_when_others_free_space(dir: &Path) {
    for sync in [None, Some(SyncMode::Always)] {
        Crowded::each(dir, sync, |crowded, engine| {
            assert_blocks(&engine, 0..crowded.stored, crowded.size);
            crowded.drop_ballast();
            crowded.fill(&engine);
            assert_blocks(&engine, 0..crowded.stored, crowded.size);
            engine.stop().unwrap();
        });
    }
}

fn recovers_when_blocks_are_removed(dir: &Path) {
    for sync in [None, Some(SyncMode::Always)] {
        Crowded::each(dir, sync, |crowded, engine| {
            crowded.thin_out(&engine);
            crowded.assert_refills(&engine);
            engine.stop().unwrap();
        });
    }
}

fn reopens_while_full(dir: &Path) {
    Crowded::each(dir, Some(SyncMode::Always), |crowded, engine| {
        engine.stop().unwrap();
        for (shards, is_read_only) in [(2, true), (3, false), (2, false)] {
            crowded.take_all_space();
            let engine = open(crowded.config.clone().shards(shards).read_only(is_read_only));
            assert_blocks(&engine, 0..crowded.stored, crowded.size);
            engine.stop().unwrap();
        }
    });
}

fn recovers_after_reopening_while_full(dir: &Path) {
    Crowded::each(dir, Some(SyncMode::Always), |crowded, engine| {
        engine.stop().unwrap();
        crowded.take_all_space();
        let engine = open(crowded.config.clone());
        crowded.thin_out(&engine);
        crowded.assert_refills(&engine);
        engine.stop().unwrap();
        crowded.assert_thinned(&open(crowded.config.clone()));
    });
}

macro_rules! on_each_filesystem {
    ($($case:ident,)*) => {$(
        mod $case {
            on_each_filesystem!($case: on_tmpfs Tmpfs, on_ext4 Ext4, on_xfs Xfs, on_btrfs Btrfs);
        }
    )*};
    ($case:ident: $($test:ident $filesystem:ident),*) => {$(
        #[test]
        #[ignore = "slow"]
        fn $test() {
            super::Filesystem::$filesystem.test(super::$case);
        }
    )*};
}

on_each_filesystem! {
    recovers_when_others_free_space,
    reopens_while_full,
    recovers_when_blocks_are_removed,
    recovers_after_reopening_while_full,
}

#[test]
#[ignore = "slow"]
fn blocks_can_be_removed_from_a_full_filesystem_without_fallocate() {
    Filesystem::Ext3.test(|dir| {
        recovers_when_blocks_are_removed(dir);
        recovers_after_reopening_while_full(dir);
    });
}
