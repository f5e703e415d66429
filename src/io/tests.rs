//! One suite for all three back ends, and then what only the simulated one can do.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::io::ErrorKind::{IsADirectory, NotFound};
use std::path::Path;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use futures_util::future::{join, join_all};

use super::sim::{Crash, Fault, Machine};
use super::{Access, Claim, ClaimKind, File, Io, OpenMode, Root, Runtime};
use crate::ErrorKind;
use crate::arena::{PAGE, Piece};

const CREATE: OpenMode = OpenMode { create: true, direct: false };

macro_rules! on_every_back_end {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[test]
            fn uring() {
                match super::Runtime::uring() {
                    Ok(runtime) => super::on_real_files(runtime, super::$case),
                    Err(error) => super::skip(error),
                }
            }

            #[test]
            fn blocking() {
                super::on_real_files(super::Runtime::blocking().unwrap(), super::$case);
            }

            #[test]
            fn simulated() {
                (0..8).for_each(|seed| super::on_simulated_files(seed, super::$case));
            }
        }
    )*};
}

on_every_back_end!(
    reads_see_writes_and_stop_at_the_end,
    lengths_grow_and_shrink,
    names_come_and_go,
    errors_name_the_operation_and_the_file,
    more_operations_than_a_ring_holds_all_complete,
    a_dropped_write_still_lands,
);

async fn reads_see_writes_and_stop_at_the_end(io: &Io, root: &Root) {
    for direct in [false, root.direct_io] {
        let path = root.path.join(format!("direct-{direct}"));
        let file = io.open(&path, OpenMode { create: true, direct }).await.unwrap();
        io.write(&file, PAGE as u64, pages(&[1, 2, 3])).await.unwrap();
        io.sync(&file).await.unwrap();
        assert_eq!(read(io, &file, 0, 8).await, pages(&[0, 1, 2, 3]));
        assert_eq!(read(io, &file, 2, 1).await, pages(&[2]));
        assert!(read(io, &file, 4, 1).await.is_empty());
        io.set_len(&file, 2 * PAGE as u64 + 5).await.unwrap();
        assert_eq!(read(io, &file, 1, 4).await, pages(&[1, 2])[..PAGE + 5]);
    }
}

async fn lengths_grow_and_shrink(io: &Io, root: &Root) {
    let file = io.open(&root.path.join("file"), CREATE).await.unwrap();
    assert_eq!(io.len(&file).await.unwrap(), 0);
    io.write(&file, 1, Bytes::from("abcdef")).await.unwrap();
    io.allocate(&file, 3).await.unwrap();
    assert_eq!(io.len(&file).await.unwrap(), 7, "reserving never shrinks");
    io.set_len(&file, 3).await.unwrap();
    io.allocate(&file, 6).await.unwrap();
    assert_eq!(read(io, &file, 0, 1).await, b"\0ab\0\0\0");
}

async fn names_come_and_go(io: &Io, root: &Root) {
    let dir = root.path.join("dir");
    for _ in 0..2 {
        io.create_dir(&dir).await.unwrap();
    }
    let mut files = Vec::new();
    for name in ["c", "a", "b"] {
        files.push(io.open(&dir.join(name), CREATE).await.unwrap());
        io.write(&files[files.len() - 1], 0, Bytes::from(name)).await.unwrap();
    }
    assert_eq!(io.list(&dir).await.unwrap(), ["a", "b", "c"]);
    io.rename(&dir.join("c"), &dir.join("a")).await.unwrap();
    for _ in 0..2 {
        io.remove(&dir.join("b")).await.unwrap();
    }
    io.sync_dir(&dir).await.unwrap();
    assert_eq!(io.list(&dir).await.unwrap(), ["a"]);
    let reopened = io.open(&dir.join("a"), CREATE).await.unwrap();
    assert_eq!(read(io, &reopened, 0, 1).await, b"c", "creating does not truncate");
    assert_eq!(read(io, &files[1], 0, 1).await, b"a", "an open file outlives its name");
}

async fn errors_name_the_operation_and_the_file(io: &Io, root: &Root) {
    let (missing, existing) = (root.path.join("missing"), OpenMode { create: false, ..CREATE });
    let inside = missing.join("file");
    for (outcome, action, path, cause) in [
        (io.open(&missing, existing).await.map(drop), "open", &missing, NotFound),
        (io.open(&inside, CREATE).await.map(drop), "open", &inside, NotFound),
        (io.open(&root.path, existing).await.map(drop), "open", &root.path, IsADirectory),
        (io.create_dir(&inside).await, "create the directory", &inside, NotFound),
        (io.rename(&missing, &root.path.join("new")).await, "rename", &missing, NotFound),
        (io.list(&missing).await.map(drop), "list", &missing, NotFound),
        (io.sync_dir(&missing).await, "sync the directory", &missing, NotFound),
    ] {
        let error = outcome.unwrap_err();
        assert_eq!((error.kind(), error.path()), (ErrorKind::Io, Some(&**path)));
        assert!(error.is_os(cause) && error.to_string().contains(action), "{error}");
    }
}

async fn more_operations_than_a_ring_holds_all_complete(io: &Io, root: &Root) {
    let mode = OpenMode { create: true, direct: root.direct_io };
    let paths: Vec<_> = (0..100).map(|number| root.path.join(number.to_string())).collect();
    let files = join_all(paths.iter().map(|path| io.open(path, mode))).await;
    let files: Vec<_> = files.into_iter().map(Result::unwrap).collect();
    let data = pages(&(0..=255).collect::<Vec<_>>());
    let page = |number: usize| data.slice(number * PAGE..(number + 1) * PAGE);
    let file = &files[99];
    let writes = (0..256).map(|number| io.write(file, (number * PAGE) as u64, page(number)));
    join_all(writes).await.into_iter().for_each(Result::unwrap);
    let reads = join_all((0..256).map(|number| read(io, file, number, 1))).await;
    assert!(reads.concat() == data);
}

async fn a_dropped_write_still_lands(io: &Io, root: &Root) {
    let mode = OpenMode { create: true, direct: root.direct_io };
    let file = io.open(&root.path.join("file"), mode).await.unwrap();
    drop(io.write(&file, 0, pages(&[7; 16])));
    while !io.is_idle() {
        io.len(&file).await.unwrap();
    }
    assert_eq!(read(io, &file, 0, 16).await, pages(&[7; 16]));
}

#[test]
fn a_blackout_keeps_only_what_was_synced() {
    let machine = Machine::new(1);
    run(&machine, async |io| {
        let named = durable_file(io, "/named").await;
        io.write(&named, 0, pages(&[1])).await.unwrap();
        // The second write does not complete before the sync starts.
        let (written, synced) = join(io.write(&named, 0, pages(&[2, 2])), io.sync(&named)).await;
        written.and(synced).unwrap();
        let nameless = io.open(Path::new("/nameless"), CREATE).await.unwrap();
        io.sync(&nameless).await.unwrap();
        io.remove(Path::new("/named")).await.unwrap();
    });
    let killed = machine.after(Crash::Kill, 1);
    assert_eq!(killed.files(), [("/nameless".into(), 0)]);
    let rebooted = killed.after(Crash::Blackout, 1);
    assert_eq!(rebooted.files(), [("/named".into(), PAGE as u64)]);
    assert_eq!(rebooted.read_file(Path::new("/named")), pages(&[1]));
}

#[test]
fn a_power_loss_tears_at_sectors_and_may_lose_the_length() {
    let machine = Machine::new(1);
    run(&machine, async |io| {
        io.write(&durable_file(io, "/file").await, 0, pages(&[1])).await.unwrap();
    });
    let outcomes: BTreeSet<_> = (0..200)
        .map(|seed| machine.after(Crash::PowerLoss, seed).read_file(Path::new("/file")))
        .collect();
    for expected in [&[][..], &[0; PAGE], &[1; PAGE]] {
        assert!(outcomes.contains(expected));
    }
    assert!(outcomes.len() > 10);
    let mut sectors = outcomes.iter().flat_map(|bytes| bytes.chunks(512));
    assert!(sectors.all(|sector| sector == [0; 512] || sector == [1; 512]));
}

#[test]
fn a_sync_after_a_failed_one_does_not_save_its_data() {
    let is_lost = |seed| {
        let machine = Machine::new(seed);
        run(&machine, async |io| {
            let file = durable_file(io, "/file").await;
            io.write(&file, 0, pages(&[1])).await.unwrap();
            machine.inject(|fault, _| fault == Fault::SyncError);
            io.sync(&file).await.unwrap_err();
            machine.inject(|_, _| false);
            io.sync(&file).await.unwrap();
            assert_eq!(read(io, &file, 0, 1).await, pages(&[1]), "the page cache still has it");
        });
        machine.after(Crash::Blackout, seed).read_file(Path::new("/file")) != pages(&[1])
    };
    assert!((0..10).any(is_lost));
}

#[test]
#[should_panic(expected = "is not aligned")]
fn misaligned_direct_io_is_caught() {
    run(&Machine::new(1), async |io| {
        let file = io.open(Path::new("/file"), OpenMode { direct: true, ..CREATE }).await.unwrap();
        io.write(&file, 512, pages(&[1])).await.unwrap();
    });
}

fn on_real_files(runtime: Runtime, case: impl AsyncFnOnce(&Io, &Root)) {
    let dir = tempfile::tempdir().unwrap();
    let claim =
        Claim::take(&[dir.path().to_owned()], ClaimKind::OpenOrCreate, Access::Private, true)
            .unwrap();
    let outcome = runtime.run(Default::default(), async |io| {
        let mut work = pin!(case(&io, &claim.roots()[0]));
        poll_fn(|cx| {
            let done = work.as_mut().poll(cx);
            io.drive(cx)?;
            done.map(Ok)
        })
        .await
    });
    outcome.unwrap();
}

/// Transfers are cut short and interrupted, which no caller should notice.
fn on_simulated_files(seed: u64, case: impl AsyncFnOnce(&Io, &Root)) {
    let (machine, mut random) = (Machine::new(seed), fastrand::Rng::with_seed(seed));
    let root = Root {
        metadata_bytes: 0,
        path: "/store".into(),
        direct_io: true,
        overwrites_in_place: true,
        page_cache: 0,
        identity: None,
    };
    machine.mount(&root.path);
    machine
        .inject(move |fault, _| matches!(fault, Fault::Short | Fault::Interrupt) && random.bool());
    run(&machine, async |io| case(io, &root).await);
}

fn run(machine: &Machine, work: impl AsyncFnOnce(&Io)) {
    let (io, cx) = (machine.io(), &mut Context::from_waker(Waker::noop()));
    let mut work = pin!(work(&io));
    while work.as_mut().poll(cx) == Poll::Pending {
        if !machine.is_idle() {
            machine.step();
        }
        io.drive(cx).unwrap();
    }
}

/// Writes past the test harness's capture, so that a passing run shows it.
fn skip(reason: crate::Error) {
    use std::io::Write;
    let test = std::thread::current();
    let _ = writeln!(std::io::stderr(), "skipped {}: {reason}", test.name().unwrap_or_default());
}

async fn durable_file(io: &Io, path: &str) -> File {
    let file = io.open(Path::new(path), CREATE).await.unwrap();
    io.sync_dir(Path::new("/")).await.unwrap();
    file
}

/// An aligned page of each byte.
fn pages(bytes: &[u8]) -> Bytes {
    let mut buffer = Piece::standalone(bytes.len() * PAGE).unwrap();
    buffer.chunks_mut(PAGE).zip(bytes).for_each(|(page, &byte)| page.fill(byte));
    Bytes::from_owner(buffer)
}

async fn read(io: &Io, file: &File, first_page: usize, pages: usize) -> Vec<u8> {
    let buffer = Piece::standalone(pages * PAGE).unwrap();
    let (buffer, count) = io.read(file, (first_page * PAGE) as u64, buffer).await.unwrap();
    buffer[..count].to_vec()
}
