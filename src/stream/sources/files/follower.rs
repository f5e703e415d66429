//! The passes over the files: which are read in what order, and how long to rest in between.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::future::block_on;

use super::FileReceiver;
use super::followed::Presence;
use super::lines::{Failure, LineReader};
use super::roster::Roster;
use super::rotation::family_of;
use super::status::Status;
use super::survey::age_of;
use crate::Result;
use crate::stream::{Framing, ReceiverSupervisor};

/// The rest after a pass that found lines. It doubles while passes find none, until they take a
/// 200th of the time.
const SHORTEST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(2);
const IDLE_REST_PER_PASS: u32 = 200;

/// The first rest while files are changing under the survey. It doubles too.
const UNSETTLED_REST: Duration = Duration::from_millis(1);

/// How long one log is read before the others have their turn.
const TURN: Duration = Duration::from_millis(100);

/// How long a stop goes on reading what was written before it.
const STOP_WAIT: Duration = Duration::from_secs(1);

/// A file that was rotated or deleted is taken to be complete after this long without a write.
const ROTATE_WAIT: Duration = Duration::from_secs(5);

/// How long a file that was moved out of sight stays open after its last write.
const MOVED_WAIT: Duration = Duration::from_secs(60);

pub(super) struct Follower<'a> {
    receiver: &'a FileReceiver,
    supervisor: &'a ReceiverSupervisor,
    roster: Roster,
    /// It is closed at a stop.
    stop: Receiver<()>,
    stop_by: Option<Instant>,
}

/// What a pass came to. Of several, the last in this order counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Idle,
    CaughtUp,
    Unsettled,
    Behind,
}

/// What comes after a file under its name.
#[derive(Clone, Copy, Default)]
struct Successors {
    exist: bool,
    have_bytes: bool,
    /// Whether the first that has any bytes has some that are unread.
    is_next_unread: bool,
}

impl<'a> Follower<'a> {
    pub fn new(
        receiver: &'a FileReceiver,
        supervisor: &'a ReceiverSupervisor,
        stop: Receiver<()>,
    ) -> Result<Self> {
        let roster = Roster::load(receiver, supervisor.positions().into_iter())?;
        Ok(Self { receiver, supervisor, roster, stop, stop_by: None })
    }

    pub fn run(mut self) -> Result<()> {
        let (mut rest, mut last) = (Duration::ZERO, None);
        loop {
            let (began, is_stopping) = (Instant::now(), self.stop_by.is_some());
            let outcome = self.pass()?;
            if last.is_none() && self.roster.files.iter().all(|it| it.status.is_none()) {
                tracing::warn!("no readable file matches {} yet", self.receiver.describe());
            }
            if (is_stopping && outcome <= Outcome::CaughtUp) || self.is_out_of_time() {
                self.warn_of_unfinished_lines(outcome);
                return Ok(());
            }
            let idle_rest =
                (began.elapsed() * IDLE_REST_PER_PASS).clamp(SHORTEST_REST, LONGEST_REST);
            rest = match outcome {
                Outcome::Idle => (rest * 2).clamp(SHORTEST_REST, idle_rest),
                Outcome::CaughtUp => SHORTEST_REST,
                Outcome::Unsettled if last == Some(outcome) => SHORTEST_REST.min(rest * 2),
                Outcome::Unsettled => UNSETTLED_REST,
                Outcome::Behind => Duration::ZERO,
            };
            last = Some(outcome);
            self.rest(rest);
        }
    }

    /// A stop cuts it short.
    fn rest(&mut self, duration: Duration) {
        if self.stop_by.is_some() {
            std::thread::sleep(duration.min(UNSETTLED_REST));
        } else if self.stop.recv_timeout(duration) == Err(RecvTimeoutError::Disconnected) {
            self.stop_by = Some(Instant::now() + STOP_WAIT);
        }
    }

    fn is_out_of_time(&self) -> bool {
        self.stop_by.is_some_and(|stop_by| Instant::now() > stop_by)
    }

    fn pass(&mut self) -> Result<Outcome> {
        if !self.roster.update(self.receiver)? {
            return Ok(Outcome::Unsettled);
        }
        let changes = self.roster.take_changes();
        block_on(self.supervisor.push_with_positions(Bytes::new(), Framing::Lines, None, changes))?;
        let mut outcome =
            if self.roster.unsettled.is_empty() { Outcome::Idle } else { Outcome::Unsettled };
        for family in self.families() {
            outcome = outcome.max(self.read_family(&family)?);
            self.rest(Duration::ZERO);
            if self.is_out_of_time() {
                return Ok(Outcome::Behind);
            }
        }
        Ok(outcome)
    }

    /// The files that could be one log, each group from its oldest. Idle groups are left out.
    fn families(&self) -> Vec<Vec<usize>> {
        let files = &self.roster.files;
        let has_work = |&index: &usize| {
            files[index].unread_bytes() > 0
                || matches!(files[index].presence, Presence::OnlyOpen(_))
        };
        if !(0..files.len()).any(|index| has_work(&index)) {
            return Vec::new();
        }
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for (index, file) in files.iter().enumerate().filter(|(_, it)| it.is_wanted) {
            if file.status.is_some() || self.roster.unsettled.contains(&file.bookmark.origin) {
                families.entry(family_of(&file.bookmark.name)).or_default().push(index);
            }
        }
        let mut families: Vec<_> =
            families.into_values().filter(|it| it.iter().any(has_work)).collect();
        for family in &mut families {
            family.sort_by_cached_key(|&index| {
                let file = &files[index];
                (file.is_live(), file.status.map(|status| age_of(&file.path, &status)))
            });
        }
        families
    }

    /// Reads each file only once those before it have no more lines.
    fn read_family(&mut self, family: &[usize]) -> Result<Outcome> {
        let (deadline, mut outcome) = (Instant::now() + TURN, Outcome::Idle);
        for (&index, successors) in family.iter().zip(self.successors(family)) {
            let file = &self.roster.files[index];
            if self.roster.unsettled.contains(&file.bookmark.origin) {
                continue;
            }
            if !file.is_settled && file.unread_bytes() > 0 {
                return Ok(Outcome::Behind);
            }
            match self.read_file(index, successors, deadline) {
                Ok(Outcome::Behind) => return Ok(Outcome::Behind),
                Ok(read) => outcome = outcome.max(read),
                Err(Failure::Push(error)) => return Err(error),
                Err(Failure::Read(error)) => {
                    let Roster { files, opener, unsettled, .. } = &mut self.roster;
                    let file = &mut files[index];
                    if opener.note_failed_read(&file.path, file.bookmark.inode, &error) {
                        unsettled.insert(file.bookmark.origin.clone());
                        outcome = Outcome::Unsettled;
                    } else if let Presence::OnlyOpen(_) = file.presence {
                        file.give_up();
                    }
                }
            }
        }
        Ok(outcome)
    }

    fn successors(&self, family: &[usize]) -> Vec<Successors> {
        let mut by_name = HashMap::<_, Successors>::new();
        let mut successors = Vec::new();
        for file in family.iter().rev().map(|&index| &self.roster.files[index]) {
            let later = by_name.entry(&file.bookmark.name).or_default();
            successors.push(*later);
            later.exist |= !file.is_compressed;
            if file.status.is_some_and(|status| status.size > 0) && !file.is_compressed {
                (later.have_bytes, later.is_next_unread) = (true, file.unread_bytes() > 0);
            }
        }
        successors.reverse();
        successors
    }

    fn read_file(
        &mut self,
        index: usize,
        successors: Successors,
        deadline: Instant,
    ) -> Result<Outcome, Failure> {
        let followed = &mut self.roster.files[index];
        let Some(status) = followed.status else { return Ok(Outcome::Idle) };
        let is_closing = matches!(followed.presence, Presence::OnlyOpen(_))
            && match status.is_deleted {
                true => status.is_quiet_for(ROTATE_WAIT) || self.stop_by.is_some(),
                false => status.is_quiet_for(MOVED_WAIT),
            };
        let is_complete = is_closing
            || successors.have_bytes
            || (successors.exist && status.is_quiet_for(ROTATE_WAIT));
        let has_news =
            followed.unread_bytes() > 0 && (is_complete || status.size > followed.searched);
        let (offset, mut is_caught_up) = (followed.bookmark.offset(), true);
        if (has_news || successors.is_next_unread) && !followed.is_compressed {
            let file = &*followed.open(&mut self.roster.opener)?;
            // A writer may have added to this file after the survey saw it, and before it began the
            // successor. Otherwise nothing that is later than the survey is read.
            let end =
                if successors.exist { Status::of(&file.metadata()?).size } else { status.size };
            let supervisor = self.supervisor;
            is_caught_up =
                LineReader { supervisor, followed, file, end, is_complete, deadline }.read()?;
        }
        if is_caught_up && is_closing {
            followed.give_up();
        }
        Ok(match is_caught_up {
            false => Outcome::Behind,
            true if followed.bookmark.offset() > offset => Outcome::CaughtUp,
            true => Outcome::Idle,
        })
    }

    fn warn_of_unfinished_lines(&self, last: Outcome) {
        if last > Outcome::CaughtUp {
            return tracing::warn!("stopped before the files were read to their ends");
        }
        let files = self.roster.files.iter();
        for file in files.filter(|it| it.is_wanted && it.unread_bytes() > 0 && it.searched > 0) {
            tracing::warn!(
                "the last line of {:?} is not read, since it has no newline yet",
                file.label()
            );
        }
    }
}
