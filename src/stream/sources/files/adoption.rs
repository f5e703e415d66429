//! Deciding which of the files that no bookmark has claimed are new, and which are copies.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::bookmark::{Bookmark, SAMPLE_BYTES, Sample};
use super::followed::Followed;
use super::roster::{Roster, Stranger};
use super::rotation::{Naming, differ_in_digits};
use super::status::Time;
use super::survey::{Found, Survey};

/// What looks like a copy and may not be one is read as a file of its own, once it has been left alone
/// for this long and its original has not been truncated.
const COPY_WAIT: Duration = Duration::from_secs(60);

impl Roster {
    /// `strangers` has the files that are written to first, and then the others from the oldest.
    pub fn adopt(&mut self, strangers: &[Stranger<'_>], survey: &Survey) {
        if strangers.is_empty() {
            return;
        }
        let mut by_origin = HashMap::<PathBuf, Vec<usize>>::new();
        for (index, file) in self.files.iter().enumerate() {
            by_origin.entry(file.bookmark.origin.clone()).or_default().push(index);
        }
        for Stranger { found, source } in strangers {
            let waits = |origin| self.unsettled.contains(origin);
            if waits(&found.path) || source.as_ref().is_some_and(|(origin, _)| waits(origin)) {
                continue;
            }
            let relatives = |origin| by_origin.get(origin).map_or(&[][..], Vec::as_slice);
            let mut bookmark = found.matched.clone().map(|name| {
                let since = self.last_read(relatives(&found.path));
                Bookmark::new(name, found.path.clone(), found.status.inode, since)
            });
            if let Some((origin, naming)) = source {
                let relatives = relatives(origin);
                bookmark = self.as_rotated(found, *naming, relatives).or(bookmark);
                let is_copy = match bookmark {
                    Some(_) => self.is_copy(found, *naming, relatives, survey),
                    None => continue,
                };
                if is_copy.unwrap_or_else(|error| self.note_failure(origin.clone(), found, &error))
                {
                    continue;
                }
            }
            let Some(bookmark) = bookmark else { continue };
            let (origin, index) = (bookmark.origin.clone(), self.add(bookmark));
            by_origin.entry(origin.clone()).or_default().push(index);
            self.files[index].place(found, survey);
            if let Err(error) = self.files[index].recognise(found, survey, &mut self.opener) {
                self.note_failure(origin, found, &error);
            }
        }
    }

    /// A time up to which all that was written at one origin is in files that are known.
    fn last_read(&self, relatives: &[usize]) -> Time {
        // A writer that is late to move on can make a rotated file newer than its successors.
        let bookmarks = relatives.iter().map(|&index| &self.files[index].bookmark);
        let latest = bookmarks.map(|it| (!it.is_rotated, it.modified.max(it.since))).max();
        latest.map(|(_, time)| time).or(self.start).unwrap_or(0)
    }

    /// The bookmark for a file that was written at its relatives' origin, and rotated unseen.
    fn as_rotated(&self, found: &Found, naming: Naming, relatives: &[usize]) -> Option<Bookmark> {
        let mut files = relatives.iter().map(|&index| &self.files[index]);
        let (last, since) = (files.clone().next_back()?, self.last_read(relatives));
        let is_named_alike =
            |file: &Followed| file.bookmark.is_rotated && differ_in_digits(&file.path, &found.path);
        let is_rotated = match naming {
            Naming::NumberAtEnd => true,
            Naming::NumberBeforeExtension => found.matched.is_none() && files.any(is_named_alike),
            Naming::OtherSuffix => false,
        };
        let is_due = found.matched.is_some() || (last.is_wanted && found.status.modified > since);
        let Bookmark { name, origin, .. } = &last.bookmark;
        (is_rotated && is_due)
            .then(|| Bookmark::new(name.clone(), origin.clone(), found.status.inode, since))
    }

    /// Whether it has only lines of the file that is written at its relatives' origin, or that was
    /// until just now. Such a copy may be unfinished, and is claimed once its original is truncated.
    fn is_copy(
        &mut self,
        found: &Found,
        naming: Naming,
        relatives: &[usize],
        survey: &Survey,
    ) -> io::Result<bool> {
        let status = found.status;
        let live = relatives.iter().copied().find(|&index| self.files[index].is_live());
        let Some(live) = live.map(|index| &mut self.files[index]) else { return Ok(false) };
        let is_older = status.inode.born < live.bookmark.inode.born;
        // A short file may be a predecessor that never had more than the header.
        let may_be_header =
            status.size <= SAMPLE_BYTES && (found.matched.is_some() || live.bookmark.offset() == 0);
        let is_doubtful = may_be_header || naming != Naming::NumberAtEnd;
        if is_older || (is_doubtful && status.is_quiet_for(COPY_WAIT)) {
            return Ok(false);
        }
        if self.copies.get(&status.inode) == Some(&(status, live.id)) {
            return Ok(true);
        }
        let copy = self.opener.open(&found.path, status.inode)?;
        let original = live.open(&mut self.opener)?;
        if Sample::head(&copy, status.size)?.is_in(&original)?
            && Sample::before(&copy, status.size)?.is_in(&original)?
        {
            // A truncation of an original that is not sampled yet would go unnoticed.
            if live.bookmark.is_recognisable() {
                self.copies.insert(status.inode, (status, live.id));
            }
            return Ok(true);
        }
        // The original may have been truncated since the survey. Or it was earlier, and has grown
        // again with the header that is all that its bookmark knows.
        let has_moved = !live.bookmark.fits(&original)?
            || (naming == Naming::NumberAtEnd
                && live.bookmark.is_recognisable()
                && status.modified > live.bookmark.modified
                && live.recognise(found, survey, &mut self.opener)?);
        self.unsettled.extend(has_moved.then(|| live.bookmark.origin.clone()));
        Ok(has_moved)
    }
}
