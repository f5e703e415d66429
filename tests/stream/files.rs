//! Following files. Most tests stop the streams, change the files, and start again, because an
//! outage hides the most from the receiver.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use blockyard::blocking::Engine;
use blockyard::stream::{Builder, Exit, FileReceiver, Receiver, ReceiverSupervisor};
use blockyard::{BoxError, ErrorKind};

use crate::harness::{Running, quick, texts};
use crate::support::{Sandbox, assert_fails, open, wait_until};

/// A folder of logs, and a persistent store beside it.
struct Logs {
    engine: Engine,
    sandbox: Sandbox,
    pattern: &'static str,
}

impl Logs {
    fn new(pattern: &'static str) -> Self {
        let sandbox = Sandbox::new();
        fs::create_dir(sandbox.join("logs")).unwrap();
        Self { engine: open(sandbox.persistent()), sandbox, pattern }
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.sandbox.join("logs").join(name)
    }

    fn append(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(&name).parent().unwrap()).unwrap();
        let mut file = File::options().append(true).create(true).open(self.path(name)).unwrap();
        file.write_all(bytes.as_ref()).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn copy(&self, from: &str, to: &str) {
        self.append(to, fs::read(self.path(from)).unwrap());
    }

    fn truncate(&self, name: &str) {
        File::create(self.path(name)).unwrap();
    }

    fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    /// Rotates `app.log` as logrotate does, and writes `next` to it.
    fn rotate(&self, mode: Mode, next: &str) {
        self.tick();
        for number in (1..9).rev() {
            let path = |number| self.path(format!("app.log.{number}"));
            let _ = fs::rename(path(number), path(number + 1));
        }
        match mode {
            Mode::Rename => self.rename("app.log", "app.log.1"),
            Mode::CopyTruncate => self.copy("app.log", "app.log.1"),
        }
        self.tick();
        self.truncate("app.log");
        self.append("app.log", next);
    }

    /// Waits until the filesystem's coarse clock has moved on.
    fn tick(&self) {
        let now = || {
            tempfile::tempfile_in(self.path("")).unwrap().metadata().unwrap().modified().unwrap()
        };
        let before = SystemTime::now();
        wait_until(|| now() > before);
    }

    fn builder(&self) -> Builder {
        let pattern = self.path(self.pattern);
        quick().named_receiver("logs", FileReceiver::new([pattern.to_str().unwrap()]).unwrap())
    }

    fn start(&self) -> Running {
        Running::start(&self.engine, self.builder())
    }

    /// One run, which must give exactly these lines, in order.
    #[track_caller]
    fn gives(&self, lines: &str) {
        let mut running = self.start();
        expect(&mut running, lines);
        finish(running);
    }

    /// Waits until the receiver has done all that the files call for now, by having it find and read
    /// two more in turn. The pattern must match `*.log`.
    #[track_caller]
    fn settle(&self, running: &mut Running) {
        for _ in 0..2 {
            let name = format!("{}.log", fastrand::u64(..));
            self.append(&name, "marker\n");
            expect(running, "marker");
        }
    }

    fn positions(&self) -> usize {
        struct Count;
        impl Receiver for Count {
            async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
                supervisor.push(supervisor.positions().len().to_string()).await?;
                Ok(Exit::Finished)
            }
        }
        Running::start(&self.engine, quick().named_receiver("logs", Count)).rest()[0]
            .parse()
            .unwrap()
    }
}

#[derive(Clone, Copy, Debug)]
enum Mode {
    Rename,
    CopyTruncate,
}

/// Both modes, with rotated names that match and that do not.
fn each_rotation(test: impl Fn(Logs, Mode)) {
    for mode in [Mode::Rename, Mode::CopyTruncate] {
        for pattern in ["*.log", "*.log*"] {
            println!("{mode:?} with {pattern}");
            test(Logs::new(pattern), mode);
        }
    }
}

#[track_caller]
fn expect(running: &mut Running, lines: &str) {
    let lines: Vec<_> = lines.split_whitespace().collect();
    assert_eq!(running.take(lines.len()), lines);
}

#[track_caller]
fn finish(mut running: Running) {
    assert_eq!(running.stop(), [""; 0]);
}

/// Lines that are longer together than what a bookmark samples.
fn long_header() -> String {
    "header\n".repeat(1000)
}

#[test]
fn files_are_read_from_their_start_as_they_appear_and_blocks_say_which_they_came_from() {
    let logs = Logs::new("**/*.log");
    logs.append("a.log", "1\n");
    ["other.txt", ".hidden.log", ".git/a.log"].iter().for_each(|name| logs.append(name, "no\n"));
    let mut running = logs.start();
    expect(&mut running, "1");
    let name = Path::new(OsStr::from_bytes(b"deep/er/\xff.log"));
    logs.append(name, "2\n");
    let batch = running.batches.next().unwrap().unwrap();
    let block = &batch.blocks()[0];
    assert_eq!(block.metadata().unwrap(), logs.path(name).as_os_str().as_bytes());
    assert_eq!((block.stream_name(), texts(&batch)), ("logs", vec!["2".to_owned()]));
    batch.blocking_ack().unwrap();
    finish(running);
    logs.append(name, "3\n");
    logs.gives("3");
}

#[test]
fn lines_are_as_on_a_socket_and_an_unfinished_one_waits_for_its_end() {
    for block_bytes in [2, 7, 1 << 20] {
        let logs = Logs::new("*.log");
        let start = || Running::start(&logs.engine, logs.builder().max_block_bytes(block_bytes));
        logs.append("app.log", b"\xef\xbb\xbfone\r\n\n\xff\rtwo\nhal");
        let mut running = start();
        assert_eq!(running.take(3), ["one", "", r"\xff\rtwo"]);
        logs.append("app.log", "f");
        finish(running);
        logs.append("app.log", b"way\r\n\xef\xbb\xbf\nlast");
        let mut running = start();
        expect(&mut running, r"halfway \xef\xbb\xbf");
        logs.rotate(Mode::Rename, "next\n");
        expect(&mut running, "last next");
        finish(running);
    }
}

#[test]
fn a_line_over_the_limit_is_skipped_alone_and_once() {
    for block_bytes in [3, 1 << 20] {
        let logs = Logs::new("*.log");
        logs.append("app.log", format!("four\r\nfive!\n{}\na\nb\nfive!\n", "x".repeat(600_000)));
        let builder = logs.builder().max_record_bytes(4).max_block_bytes(block_bytes);
        let mut running = Running::start(&logs.engine, builder);
        expect(&mut running, "four a b");
        wait_until(|| running.input().oversized_records == 3);
        running.tracker.stop();
        assert_fails(running.batches.next().unwrap(), ErrorKind::TooLarge, &["app.log"]);
        logs.gives("");
    }
}

#[test]
fn rotations_during_an_outage_are_read_in_order_and_older_files_are_left() {
    each_rotation(|logs, mode| {
        logs.append("app.log", "old\n");
        logs.rotate(mode, "1\n");
        logs.gives(if logs.pattern == "*.log" { "1" } else { "old 1" });
        logs.append("app.log", "2\n");
        ["3\n4", "", "5\n", "6\n"].iter().for_each(|next| logs.rotate(mode, next));
        logs.gives("2 3 4 5 6");
        logs.rotate(mode, "7\n");
        logs.gives("7");
    });
}

#[test]
fn a_file_that_was_empty_or_absent_before_an_outage_is_followed_through_it() {
    for exists in [true, false] {
        each_rotation(|logs, mode| {
            exists.then(|| logs.truncate("app.log"));
            logs.gives("");
            logs.tick();
            logs.append("app.log", "1\n");
            ["2\n", "3\n"].iter().for_each(|next| logs.rotate(mode, next));
            logs.gives("1 2 3");
        });
    }
}

#[test]
fn files_that_begin_alike_are_told_apart_also_when_one_grows_past_the_old_offset() {
    for header in ["header\n".to_owned(), long_header()] {
        each_rotation(|logs, mode| {
            logs.append("app.log", format!("{header}1\n"));
            logs.gives(&format!("{header}1"));
            logs.append("app.log", "2\n");
            logs.rotate(mode, &format!("{header}x\n"));
            logs.rotate(mode, &format!("{header}3\n4\n5\n"));
            logs.gives(&format!("2 {header}x {header}3 4 5"));
            logs.append("twin.log", format!("{header}3\n4\n5\n"));
            logs.gives(&format!("{header}3 4 5"));
        });
    }
}

#[test]
fn a_file_with_only_its_header_read_is_told_from_its_successor() {
    each_rotation(|logs, mode| {
        logs.append("app.log", "header\n");
        logs.gives("header");
        logs.append("app.log", "1\n");
        logs.rotate(mode, "header\n2\n");
        logs.gives("1 header 2");
    });
}

#[test]
fn a_new_file_in_a_deleted_ones_place_is_read_whole_and_a_replacement_by_a_copy_is_not() {
    let logs = Logs::new("*.log");
    logs.append("app.log", "header\n");
    logs.gives("header");
    // ext4 gives the new file the same inode number.
    logs.remove("app.log");
    logs.tick();
    logs.append("app.log", long_header());
    logs.gives(&long_header());
    logs.copy("app.log", "draft");
    logs.append("draft", "1\n");
    logs.rename("draft", "app.log");
    logs.gives("1");
}

#[test]
fn a_copy_is_not_read_while_it_is_made_nor_again_when_it_lacks_the_last_lines() {
    for start in ["1\n".to_owned(), long_header()] {
        for is_outage in [false, true] {
            let logs = Logs::new("*.log*");
            logs.append("app.log", format!("{start}2\n"));
            let mut running = logs.start();
            expect(&mut running, &format!("{start}2"));
            for piece in ["", &start[..1], &start[1..], "2\n"] {
                logs.append("app.log.1", piece);
                logs.settle(&mut running);
            }
            logs.append("app.log", "between\n");
            expect(&mut running, "between");
            if is_outage {
                finish(running);
                logs.truncate("app.log");
                running = logs.start();
            } else {
                logs.truncate("app.log");
            }
            logs.append("app.log", "3\n");
            expect(&mut running, "3");
            finish(running);
            logs.gives("");
        }
    }
}

#[test]
fn a_writer_that_is_late_to_reopen_finishes_its_line_in_the_rotated_file() {
    let logs = Logs::new("*.log");
    logs.append("app.log", "1\nla");
    let mut running = logs.start();
    expect(&mut running, "1");
    logs.rename("app.log", "app.log.old");
    logs.settle(&mut running);
    logs.append("app.log.old", "te\n");
    logs.append("app.log", "2\n");
    expect(&mut running, "late 2");
    logs.append("app.log.old", "later\n");
    expect(&mut running, "later");
    finish(running);
}

#[test]
fn dated_names_and_another_directory_are_followed_but_a_neighbours_log_is_not() {
    let logs = Logs::new("**/app.log");
    logs.append("app.log", "1\n");
    logs.gives("1");
    for (day, next) in [("2030-01-01", "2\n"), ("2030-01-02", "3\n")] {
        logs.rename("app.log", &format!("app-{day}.log"));
        logs.tick();
        logs.append("app.log", next);
    }
    logs.append("app-2.log", "another process\n");
    logs.gives("2 3");
    logs.append("app.log", "4\n");
    fs::create_dir(logs.path("old")).unwrap();
    logs.rename("app.log", "old/app.log");
    logs.gives("4");
}

#[test]
fn a_deleted_file_is_finished_and_then_closed() {
    let logs = Logs::new("*.log");
    logs.append("app.log", "1\n");
    let mut running = logs.start();
    expect(&mut running, "1");
    let mut writer = File::options().append(true).open(logs.path("app.log")).unwrap();
    writer.write_all(b"2\nlast").unwrap();
    logs.remove("app.log");
    drop(writer);
    expect(&mut running, "2 last");
    let links = || fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| fs::read_link(it?.path()));
    wait_until(|| !links().any(|target| target.starts_with(logs.path(""))));
    finish(running);
}

#[test]
fn the_zeros_that_a_writer_without_append_leaves_after_a_truncation_are_no_line() {
    let logs = Logs::new("*.log");
    logs.append("app.log", "1\n");
    logs.gives("1");
    File::create(logs.path("app.log")).unwrap().write_all_at(b"2\n", (1 << 30) + 5).unwrap();
    logs.gives("2");
}

#[test]
fn a_file_is_read_once_whatever_links_lead_to_it_and_rotates_where_it_is() {
    let logs = Logs::new("*.log");
    logs.append("pods/0.txt", "1\n");
    symlink("pods/0.txt", logs.path("a.log")).unwrap();
    symlink("nowhere", logs.path("dangling.log")).unwrap();
    symlink("loop.log", logs.path("loop.log")).unwrap();
    logs.gives("1");
    fs::hard_link(logs.path("pods/0.txt"), logs.path("b.log")).unwrap();
    symlink("pods/0.txt", logs.path("c.log")).unwrap();
    logs.append("b.log", "2\n");
    logs.gives("2");
    logs.remove("b.log");
    logs.append("pods/0.txt", "3\n");
    for (rotated, next) in [("pods/0.txt.20300101", "4\n"), ("pods/0.txt.20300102", "5\n")] {
        logs.rename("pods/0.txt", rotated);
        logs.tick();
        logs.append("pods/0.txt", next);
    }
    logs.gives("3 4 5");
}

#[test]
fn other_patterns_or_an_absent_directory_for_a_while_cost_no_position() {
    let mut logs = Logs::new("d/*");
    (0..300).for_each(|number| logs.append(format!("d/{number}"), "x\n"));
    logs.gives(&"x ".repeat(300));
    logs.append("d/7", "y\n");
    logs.pattern = "none";
    logs.gives("");
    logs.pattern = "d/*";
    logs.rename("d", "unmounted");
    logs.gives("");
    logs.rename("unmounted", "d");
    logs.gives("y");
}

#[test]
fn positions_stay_bounded_as_files_come_and_go() {
    let logs = Logs::new("*.log");
    for round in 0..4 {
        let names = || (0..200).map(move |number| format!("{round}-{number}.log"));
        names().for_each(|name| logs.append(name, format!("{round}\n")));
        logs.gives(&format!("{round} ").repeat(200));
        names().for_each(|name| logs.remove(&name));
    }
    assert!((200..=200 + 256 + 1).contains(&logs.positions()), "{}", logs.positions());
}

#[test]
fn the_rate_limit_splits_a_files_lines() {
    let logs = Logs::new("*.log");
    logs.append("app.log", "line\n".repeat(100));
    let mut running = Running::start(&logs.engine, logs.builder().max_rate(20.try_into().unwrap()));
    let batch = running.batches.next().unwrap().unwrap();
    assert!(batch.blocks()[0].records() <= 2);
    let first = batch.records() as usize;
    batch.blocking_ack().unwrap();
    running.tracker.set_max_rate(0, None).unwrap();
    expect(&mut running, &"line ".repeat(100 - first));
    finish(running);
}

#[test]
fn a_bad_pattern_is_named() {
    for pattern in ["", "logs/", "..", "a[", "a**b"] {
        assert_fails(
            FileReceiver::new([pattern]),
            ErrorKind::InvalidConfig,
            &[&format!("{pattern:?}")],
        );
    }
    assert_fails(FileReceiver::new([""; 0]), ErrorKind::InvalidConfig, &["no pattern"]);
}
