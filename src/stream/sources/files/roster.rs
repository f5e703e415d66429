//! The files that are followed, and finding each of them again after a survey.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io, mem};

use bytes::Bytes;
use crc_fast::crc32_iscsi;

use super::FileReceiver;
use super::bookmark::{Bookmark, SAMPLE_BYTES, decode, encode};
use super::followed::{Followed, Presence};
use super::opener::Opener;
use super::rotation::Naming;
use super::status::{Inode, Status, Time, ago, now};
use super::survey::{Found, Survey, age_of, dir_of};
use crate::{Error, ErrorKind, Result};

/// The key of the position that has a checksum of the patterns, and when they were first followed.
const START_KEY: &str = "start";

/// The bookmarks of this many files that are gone are kept. More are while their directories are
/// away too, as when a volume is not mounted, but not for ever.
const KEPT_GONE: usize = 256;
const KEPT_AWAY: usize = 16_384;
const KEPT_AWAY_FOR: Duration = Duration::from_secs(86_400);

/// A filesystem's clock can be behind the system's, by less than this.
const CLOCK_LAG: Duration = Duration::from_secs(1);

pub(super) struct Roster {
    /// By id.
    pub files: Vec<Followed>,
    pub opener: Opener,
    /// The origins whose files were changing during this pass. They wait for the next.
    pub unsettled: HashSet<PathBuf>,
    /// Files that are not read because they are copies: their status then, and the original's id.
    pub copies: HashMap<Inode, (Status, u64)>,
    /// Rotated files that do not match are not read if they are older than this.
    pub start: Option<Time>,
    patterns_checksum: u32,
    next_id: u64,
    /// Changes that belong to no followed file.
    changes: Vec<(String, Option<Bytes>)>,
    /// How many files were gone when the oldest were last forgotten.
    gone: usize,
}

/// A file that no bookmark has claimed, and the origin that its name points to.
pub(super) struct Stranger<'a> {
    pub found: &'a Found,
    pub source: Option<(PathBuf, Naming)>,
}

impl Roster {
    pub fn load(
        receiver: &FileReceiver,
        positions: impl Iterator<Item = (String, Bytes)>,
    ) -> Result<Self> {
        let patterns: Vec<_> =
            receiver.patterns.iter().map(|it| it.as_path().as_os_str()).collect();
        let patterns_checksum = crc32_iscsi(patterns.join("\0".as_ref()).as_encoded_bytes());
        let (mut files, mut start) = (Vec::new(), None);
        for (key, bytes) in positions {
            let message =
                format!("the position {key:?} is a newer release's, or another receiver's");
            let refusal = || Error::new(ErrorKind::Unsupported, &message);
            if key == START_KEY {
                let (checksum, time): (u32, Time) = decode(&bytes).ok_or_else(refusal)?;
                start = (checksum == patterns_checksum).then_some(time);
                continue;
            }
            let (id, bookmark): (u64, Bookmark) =
                key.parse().ok().zip(decode(&bytes)).ok_or_else(refusal)?;
            let is_wanted = receiver.patterns.iter().any(|it| it.matches(&bookmark.name));
            files.push(Followed { is_saved: true, is_wanted, ..Followed::new(id, bookmark) });
        }
        files.sort_by_key(|file| file.id);
        Ok(Self {
            next_id: files.last().map_or(0, |last| last.id.saturating_add(1)),
            files,
            opener: Opener::new(),
            unsettled: HashSet::new(),
            copies: HashMap::new(),
            start,
            patterns_checksum,
            changes: Vec::new(),
            gone: 0,
        })
    }

    /// Takes a survey, and brings every file up to date with it. Returns `false` if it was too
    /// incomplete for that.
    pub fn update(&mut self, receiver: &FileReceiver) -> Result<bool> {
        self.opener.begin_pass();
        let bookmarks = self.files.iter().map(|file| &file.bookmark);
        let survey = Survey::take(receiver, bookmarks, &mut self.opener)?;
        if self.opener.is_short_of_resources() {
            return Ok(false);
        }
        self.unsettled.clear();
        self.note_start(&survey);
        let (claimed, missing) = self.find_by_inode(&survey);
        let unclaimed = survey.files.values().filter(|it| !claimed.contains(&it.status.inode));
        let mut strangers: Vec<_> = unclaimed
            .map(|found| {
                let source = survey.origins.source_of(&found.path, found.matched.is_some());
                Stranger { found, source }
            })
            .collect();
        strangers.sort_by_cached_key(|it| {
            (it.source.is_some(), age_of(&it.found.path, &it.found.status))
        });
        for index in missing {
            self.find_by_contents(index, &mut strangers, &survey);
        }
        self.adopt(&strangers, &survey);
        self.forget();
        self.copies.retain(|inode, _| survey.files.contains_key(inode));
        self.opener.close_unless(|inode| survey.files.contains_key(inode));
        Ok(true)
    }

    /// What must be stored, in one step, before any more lines are.
    pub fn take_changes(&mut self) -> Vec<(String, Option<Bytes>)> {
        for file in &mut self.files {
            if !mem::replace(&mut file.is_saved, true) {
                self.changes.push(file.position(&file.bookmark));
            }
        }
        mem::take(&mut self.changes)
    }

    /// Returns its index.
    pub fn add(&mut self, bookmark: Bookmark) -> usize {
        self.files.push(Followed::new(self.next_id, bookmark));
        self.next_id += 1;
        self.files.len() - 1
    }

    /// Returns whether the failure is likely to pass, and `origin` therefore waits.
    pub fn note_failure(&mut self, origin: PathBuf, found: &Found, error: &io::Error) -> bool {
        let is_passing = self.opener.note_failed_read(&found.path, found.status.inode, error);
        self.unsettled.extend(is_passing.then_some(origin));
        is_passing
    }

    fn note_start(&mut self, survey: &Survey) {
        if self.start.is_none() {
            let latest = survey.files.values().map(|found| found.status.modified).max();
            let start = latest.unwrap_or(0).min(now()).max(ago(CLOCK_LAG));
            self.changes.push((START_KEY.into(), Some(encode(&(self.patterns_checksum, start)))));
            self.start = Some(start);
        }
    }

    /// Gives the inodes that were claimed, and the files that two surveys in a row have missed.
    fn find_by_inode(&mut self, survey: &Survey) -> (HashSet<Inode>, Vec<usize>) {
        // Opening other files must not close one that has just been deleted.
        let unfound = self.files.iter().filter(|file| survey.find(&file.bookmark).is_none());
        let mut held: HashMap<_, _> =
            unfound.filter_map(|it| Some((it.id, self.opener.hold(it.bookmark.inode)?))).collect();
        let (mut claimed, mut missing) = (HashSet::with_capacity(self.files.len()), Vec::new());
        // The latest of the files that have had an inode is the one that has it now.
        for index in (0..self.files.len()).rev() {
            let file = &mut self.files[index];
            file.is_settled = file.bookmark.is_recognisable();
            let found =
                survey.find(&file.bookmark).filter(|it| !claimed.contains(&it.status.inode));
            if let Some(found) = found {
                let recognised = file.recognise(found, survey, &mut self.opener);
                if !matches!(recognised, Ok(false)) {
                    claimed.insert(found.status.inode);
                    if let Err(error) = recognised {
                        file.status = None;
                        let origin = file.bookmark.origin.clone();
                        self.note_failure(origin, found, &error);
                    }
                    continue;
                }
            }
            match &file.presence {
                Presence::Found => {
                    file.presence = Presence::Missing(held.remove(&file.id));
                    self.unsettled.insert(file.bookmark.origin.clone());
                }
                Presence::Missing(_) => missing.push(index),
                Presence::OnlyOpen(_) => file.refresh(),
                Presence::Gone => {}
            }
        }
        (claimed, missing)
    }

    /// Goes on with a missing file in its copy. Without one, it is finished if it is open.
    fn find_by_contents(
        &mut self,
        index: usize,
        strangers: &mut Vec<Stranger<'_>>,
        survey: &Survey,
    ) {
        let bookmark = self.files[index].bookmark.clone();
        let is_related = |it: &Stranger<'_>| {
            it.found.path == bookmark.origin
                || it.source.as_ref().is_some_and(|it| it.0 == bookmark.origin)
        };
        let mut places: Vec<_> =
            (0..strangers.len()).filter(|&at| is_related(&strangers[at])).collect();
        // Of the copies that have all that was read, the first that was made is the file's own. Of the
        // shorter ones it is the last.
        places.sort_by_key(|&at| {
            let status = strangers[at].found.status;
            let is_short = status.size < bookmark.offset();
            (is_short, status.modified <= bookmark.since, Reverse(if is_short { at } else { 0 }))
        });
        for at in places {
            match self.continue_in(index, &strangers[at], survey) {
                Ok(false) => {}
                Ok(true) => return drop(strangers.remove(at)),
                Err(it) if self.note_failure(bookmark.origin.clone(), strangers[at].found, &it) => {
                    return;
                }
                Err(_) => {}
            }
        }
        let file = &mut self.files[index];
        match mem::replace(&mut file.presence, Presence::Gone) {
            Presence::Missing(Some(open)) => {
                file.presence = Presence::OnlyOpen(open);
                file.refresh();
            }
            _ => file.give_up(),
        }
    }

    fn continue_in(
        &mut self,
        index: usize,
        stranger: &Stranger<'_>,
        survey: &Survey,
    ) -> io::Result<bool> {
        let (file, found) = (&mut self.files[index], stranger.found);
        let (bookmark, status) = (&file.bookmark, found.status);
        let may_be_rotated_copy = !bookmark.is_rotated
            && found.path != bookmark.origin
            && status.modified >= bookmark.since;
        if !bookmark.is_recognisable() {
            return Ok(false);
        }
        if status.size >= bookmark.offset() {
            // A few equal bytes may be only a header, so they need another sign.
            let is_plausible = bookmark.offset() >= SAMPLE_BYTES
                || may_be_rotated_copy
                || status.modified == bookmark.modified
                || status.inode.is_remounted(&bookmark.inode);
            return Ok(is_plausible && file.recognise(found, survey, &mut self.opener)?);
        }
        // What is written between the copying and the truncation is not in the copy. If some of that
        // was read, so was the whole copy, which must then be older than that read.
        if !may_be_rotated_copy || status.modified > bookmark.read_at {
            return Ok(false);
        }
        let copy = self.opener.open(&found.path, status.inode)?;
        let is_copy = match status.size >= bookmark.head.end() {
            true => bookmark.head.is_in(&copy)?,
            false => {
                let is_numbered = matches!(stranger.source, Some((_, Naming::NumberAtEnd)));
                is_numbered || self.copies.contains_key(&status.inode)
            }
        };
        if is_copy {
            (file.bookmark, file.is_saved) = (bookmark.at(&copy, status.size)?, false);
        }
        Ok(is_copy && file.recognise(found, survey, &mut self.opener)?)
    }

    /// Drops the bookmarks that can be of no more use, and the oldest of those that are gone.
    fn forget(&mut self) {
        let gone_at = |file: &Followed| file.bookmark.gone_at;
        let mut gone: Vec<_> = self.files.iter().filter(|it| gone_at(it).is_some()).collect();
        if gone.len() == self.gone {
            return;
        }
        gone.sort_by_key(|file| Reverse((gone_at(file), file.id)));
        let present = self.files.iter().filter(|file| gone_at(file).is_none());
        let taken: HashSet<_> = present.map(|file| file.bookmark.inode).collect();
        let is_kept = |rank: usize, bookmark: &Bookmark| {
            let is_away = || {
                let dir = fs::metadata(dir_of(&bookmark.origin));
                !dir.is_ok_and(|dir| dir.dev() == bookmark.inode.device)
            };
            let may_wait = rank < KEPT_AWAY && bookmark.gone_at > Some(ago(KEPT_AWAY_FOR));
            !taken.contains(&bookmark.inode) && (rank < KEPT_GONE || (may_wait && is_away()))
        };
        let dropped = gone.iter().enumerate().filter(|(rank, it)| !is_kept(*rank, &it.bookmark));
        let dropped: HashSet<_> = dropped.map(|(_, file)| file.id).collect();
        self.gone = gone.len() - dropped.len();
        self.changes.extend(dropped.iter().map(|id| (id.to_string(), None)));
        self.files.retain(|file| !dropped.contains(&file.id));
    }
}
