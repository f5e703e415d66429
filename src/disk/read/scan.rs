//! Finding a segment's records: from its index if that is whole, and otherwise from its frames.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use crate::arena::{PAGE, Piece};
use crate::disk::context::Context;
use crate::disk::dirs::inventory;
use crate::disk::format::page::{Catalog, Head, Kind};
use crate::disk::format::{MarkerState, Record, Seed};
use crate::disk::segment::SegmentFile;
use crate::disk::settings::DiskSettings;
use crate::io::{Buffers, File, Io};
use crate::stats::FindingKind::{DamagedCopy, LostRecords, TornTail};
use crate::stats::{Finding, FindingKind};
use crate::{Error, ErrorKind, Result};

const PAGES_PER_READ: u32 = 256;
/// Offsets in a segment have 32 bits, so anything beyond this is not ours.
const MAX_PAGES: u64 = (1 << 32) / PAGE as u64;
/// A segment with more unreadable pages counts as a dead device, because each failed read can take
/// seconds.
const MAX_BAD_PAGES: usize = 64;
/// How often pages are read, at most, to get the same bytes twice in a row.
const MAX_READS: usize = 5;

/// What to do about a page that the device cannot read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BadPages {
    Fail,
    /// Treats the page as garbage, and returns its number.
    Skip,
}

pub(in crate::disk) struct SegmentReader<'a> {
    pub io: &'a Io,
    pub buffers: &'a Buffers,
    pub file: &'a File,
    pub seed: Seed,
    pub settings: &'a DiskSettings,
}

pub(in crate::disk) struct Contents {
    pub catalog: Catalog,
    /// The length of the file.
    pub len: u64,
    pub findings: Vec<Finding>,
    pub is_sealed: bool,
}

impl Contents {
    fn sealed(catalog: Catalog, len: u64) -> Self {
        Self { catalog, len, findings: Vec::new(), is_sealed: true }
    }
}

/// What a walk over every page found.
#[derive(Default, PartialEq)]
struct Survey {
    /// The whole pages in the file.
    pages: u32,
    /// By first page.
    frames: BTreeMap<u32, Frame>,
    /// The pages before this one were durable, so a fault among them is damage and not a crash.
    durable: u32,
    /// The last page that is not blank, and not part of an index.
    last_written: Option<u32>,
    /// Where an index starts, whole or not.
    index: Option<u32>,
    /// The last page is not blank. An open segment always ends in a blank page, so this one was
    /// sealed.
    was_sealed: bool,
    /// The file ends inside a page or with a frame. The engine never leaves a file like that, so it
    /// was truncated.
    is_cut: bool,
    unreadable: Vec<u32>,
}

#[derive(PartialEq)]
struct Frame {
    end: u32,
    records: Vec<u8>,
    intact_copies: u8,
}

impl<'a> SegmentReader<'a> {
    pub fn of(ctx: &'a Context, segment: &SegmentFile, file: &'a File) -> Self {
        let Context { io, buffers, settings, dirs, .. } = ctx;
        Self { io, buffers, file, seed: dirs.seed(segment.serial), settings }
    }

    /// The segment's records, with the segment durable, and sealed unless the store is read-only.
    /// Sealing settles what a crash left in doubt, so that every later open sees the same.
    pub async fn recover(&self, segment: &SegmentFile) -> Result<Contents> {
        let len = self.io.len(self.file).await?;
        let index = match self.read_index(len).await {
            Err(error) if segment.marker_state == Some(MarkerState::Sealed) => {
                return self.read_around_index(len, error).await;
            }
            // An open segment ends in a blank page, so an unreadable last page need not hide
            // anything.
            Err(error) if error.is_device_fault() => self.read_index(len).await.unwrap_or(None),
            index => index?,
        };
        let contents = match index {
            Some(catalog) if segment.marker_state == Some(MarkerState::Sealed) => {
                return Ok(Contents::sealed(catalog, len));
            }
            Some(catalog) => Contents::sealed(catalog, len),
            None => self.salvage(segment, len).await?,
        };
        if self.settings.is_read_only {
            // Some read-only filesystems refuse a sync, and have nothing to write.
            let _ = self.io.sync(self.file).await;
        } else if contents.is_sealed {
            self.io.sync(self.file).await?;
            segment.marker.record(self.io, MarkerState::Sealed).await?;
        }
        Ok(contents)
    }

    /// The records of a segment that has been sealed or recovered, changing nothing.
    pub async fn contents(&self) -> Result<Contents> {
        let len = self.io.len(self.file).await?;
        let catalog = match self.read_index(len).await {
            Ok(Some(catalog)) => catalog,
            Ok(None) => {
                let survey = self.confirmed_survey(len).await?;
                self.collect_whole_records(&survey, &mut Vec::new(), false).await?
            }
            Err(error) => return self.read_around_index(len, error).await,
        };
        Ok(Contents::sealed(catalog, len))
    }

    /// Checks every copy of a sealed segment's headers.
    pub async fn audit(&self) -> Result<Vec<Finding>> {
        let len = self.io.len(self.file).await?;
        let mut survey = Survey { was_sealed: true, ..self.survey(len).await? };
        if !self.damage(&survey, true).is_empty() {
            survey = Survey { was_sealed: true, ..self.confirmed_survey(len).await? };
        }
        match self.read_index(len).await {
            Ok(index) => Ok(self.damage(&survey, index.is_some())),
            Err(error) => {
                let findings = self.read_around_index(len, error).await?.findings;
                Ok([findings, self.damage(&survey, true)].concat())
            }
        }
    }

    /// The records of a sealed segment whose index the device cannot read, if its frames show that
    /// none is missing. Otherwise the error stands: it may pass, so nothing is given up for it.
    async fn read_around_index(&self, len: u64, error: Error) -> Result<Contents> {
        if !error.is_device_fault() {
            return Err(error);
        }
        let survey = self.confirmed_survey(len).await?;
        // One failed read may be the cable's fault, and not the sector's.
        if survey.unreadable.is_empty()
            && let Some(catalog) = self.read_index(len).await?
        {
            return Ok(Contents::sealed(catalog, len));
        }
        // Only the index says whether a record that is not whole was torn, or damaged later.
        let mut doubts = Vec::new();
        let catalog = self.collect_whole_records(&survey, &mut doubts, false).await?;
        let is_whole = doubts.is_empty()
            && survey.gaps().next().is_none()
            && survey.reaches_index(&catalog, len);
        if !is_whole {
            return Err(error);
        }
        let detail = "the device cannot read the index at the end of the segment";
        let finding = self.finding(DamagedCopy, detail);
        Ok(Contents { findings: vec![finding], ..Contents::sealed(catalog, len) })
    }

    /// What is left of a segment that has no index. If records are lost and the store may not open
    /// without them, nothing is changed.
    async fn salvage(&self, segment: &SegmentFile, len: u64) -> Result<Contents> {
        let noted = match segment.marker_state {
            Some(MarkerState::Open) => {
                segment.marker.durable_pages(self.io, self.buffers, self.seed).await?
            }
            _ => None,
        };
        let mut survey = self.confirmed_survey(len).await?;
        if survey.frames.is_empty() && survey.unreadable_frame().is_some() {
            // It would be deleted as empty, though the device may only be failing for a while.
            let message = "the device cannot read any of the segment's records";
            return Err(Error::new(ErrorKind::Io, message).at(self.file.path()));
        }
        survey.durable = survey.durable.max(noted.unwrap_or(0));
        let mut findings = self.damage(&survey, false);
        let rewrites = !self.settings.is_read_only;
        let catalog = self.collect_whole_records(&survey, &mut findings, rewrites).await?;
        let mut lose = |detail| findings.push(self.finding(LostRecords, detail));
        let has_lost_its_end = match (segment.marker_state, noted) {
            (Some(MarkerState::Sealed), _) => !survey.reaches_index(&catalog, len),
            (_, Some(durable)) => survey.pages < durable || len == 0,
            // No crash cuts a segment, and nothing says how much was cut off.
            (marker_state, None) => {
                marker_state.is_some()
                    && (len == 0 || survey.is_cut && survey.pages <= survey.frames_end())
            }
        };
        if has_lost_its_end {
            lose(format!("all after byte {} is gone", offset_of(survey.frames_end()).min(len)));
        }
        if let Some(pages) = survey.unreadable_frame() {
            let span = byte_span(pages);
            lose(format!("the device cannot read parts of {span}, which may hold records"));
        }
        let loss = findings.iter().find(|finding| finding.kind == LostRecords);
        if let Some(loss) = loss.filter(|_| !self.settings.opens_with_lost_records()) {
            return Err(inventory::refusal(loss));
        }
        // A new index will hide the loss from the next open.
        if loss.is_some() && !self.settings.is_read_only {
            segment.marker.record(self.io, MarkerState::Lost).await?;
        }
        // One with no frames is about to be deleted, and on a full disk may have no room for an index.
        if self.settings.is_read_only || survey.frames.is_empty() {
            return Ok(Contents { catalog, len, findings, is_sealed: false });
        }

        let len = self.append_index(&catalog, &survey).await?;
        Ok(Contents { findings, ..Contents::sealed(catalog, len) })
    }

    /// Ends the file with an index, and gives its new length, which is not yet durable.
    async fn append_index(&self, catalog: &Catalog, survey: &Survey) -> Result<u64> {
        let first = survey.frames_end();
        let mut index = self.buffers.take(catalog.index_len())?;
        catalog.write_index(&mut index, first, survey.durable.min(first), self.seed);
        let len = offset_of(first) + index.len() as u64;
        // An index counts only at the very end of the file, so cutting the file there, after the
        // sync, is what vouches for the records. Until then a spare page keeps it off the end.
        self.io.allocate(self.file, len + PAGE as u64).await?;
        self.io.write(self.file, offset_of(first), Bytes::from_owner(index)).await?;
        self.io.sync(self.file).await?;
        self.io.set_len(self.file, len).await.map(|()| len)
    }

    pub async fn read_index(&self, len: u64) -> Result<Option<Catalog>> {
        match self.read_index_once(len).await? {
            None => self.read_index_once(len).await,
            index => Ok(index),
        }
    }

    async fn read_index_once(&self, len: u64) -> Result<Option<Catalog>> {
        let pages = whole_pages(len);
        let Some(last) = pages.checked_sub(1) else { return Ok(None) };
        let head = match Head::parse(&self.read_pages(last..pages).await?, last, self.seed) {
            Some((head, _)) if head.kind == Kind::Index && head.end() == u64::from(pages) => head,
            _ => return Ok(None),
        };
        let (mut catalog, mut intact) = (Catalog::default(), true);
        self.for_each_page(head.first..pages, BadPages::Fail, |number, page| {
            match Head::parse(page, number, self.seed) {
                Some((other, records)) if other == head => catalog.pages.push(records.to_vec()),
                _ => intact = false,
            }
        })
        .await?;
        Ok(intact.then_some(catalog))
    }

    /// Scans until two scans in a row agree, because recovery drops records based on the result.
    async fn confirmed_survey(&self, len: u64) -> Result<Survey> {
        let mut last = self.survey(len).await?;
        for _ in 1..MAX_READS {
            let next = self.survey(len).await?;
            if next == last {
                return Ok(next);
            }
            last = next;
        }
        Err(self.unsteady())
    }

    fn finding(&self, kind: FindingKind, detail: impl Into<String>) -> Finding {
        Finding::new(kind, self.file.path(), detail.into())
    }

    fn unsteady(&self) -> Error {
        Error::new(ErrorKind::Io, "the device gives other bytes at each read").at(self.file.path())
    }

    async fn survey(&self, len: u64) -> Result<Survey> {
        let pages = whole_pages(len);
        let mut survey = Survey { pages, ..Survey::default() };
        let unreadable = self
            .for_each_page(0..pages, BadPages::Skip, |number, page| {
                let is_last = number + 1 == pages;
                let is_blank = page == [0; PAGE];
                survey.was_sealed = is_last && !is_blank;
                match Head::parse(page, number, self.seed) {
                    Some((head, _)) if head.kind == Kind::Index => {
                        survey.index = Some(head.first);
                        // An index that does not end the file may have reached the disk before its
                        // frames, so its mark is ignored.
                        if is_last {
                            survey.durable = survey.durable.max(head.durable);
                        }
                        return;
                    }
                    Some((head, records)) => {
                        let frame = || Frame {
                            // Past the end of the file there is nothing to read, whatever it says.
                            end: head.end().min(u64::from(pages) + 1) as u32,
                            records: records.to_vec(),
                            intact_copies: 0,
                        };
                        survey.frames.entry(head.first).or_insert_with(frame).intact_copies += 1;
                        survey.durable = survey.durable.max(head.durable);
                    }
                    None if is_blank => return,
                    None => {}
                }
                survey.last_written = Some(number);
            })
            .await?;
        survey.unreadable = unreadable;
        survey.is_cut =
            !len.is_multiple_of(PAGE as u64) || (1..=survey.frames_end()).contains(&pages);
        survey.was_sealed &= !survey.is_cut;
        Ok(survey)
    }

    /// The faults that no crash explains.
    fn damage(&self, survey: &Survey, has_index: bool) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut report = |kind, detail| findings.push(self.finding(kind, detail));
        if survey.was_sealed && !has_index {
            report(DamagedCopy, "the index at the end of the segment is damaged".to_owned());
        }
        for gap in survey.gaps().filter(|gap| gap.start < survey.durable) {
            let kind = if has_index { DamagedCopy } else { LostRecords };
            let span = byte_span(gap);
            report(kind, format!("both copies of the record headers are damaged in {span}"));
        }
        for (&first, frame) in survey.frames.range(..survey.durable) {
            if frame.intact_copies < 2 {
                let span = byte_span(first..frame.end);
                report(DamagedCopy, format!("one copy of the record headers is damaged in {span}"));
            }
        }
        findings
    }

    /// Keeps every record that was durable, damaged or not, so that what it replaced stays
    /// replaced. A later one is kept only if all of its body arrived.
    async fn collect_whole_records(
        &self,
        survey: &Survey,
        findings: &mut Vec<Finding>,
        rewrites: bool,
    ) -> Result<Catalog> {
        let (mut catalog, mut torn) = (Catalog::default(), 0);
        for (&first, frame) in &survey.frames {
            let tail = match first < survey.durable {
                true => None,
                false => Some(self.read_frame(first, frame).await?),
            };
            for record in Record::decode_all(&frame.records) {
                match (record, &tail) {
                    (Some(record), Some((bytes, is_readable)))
                        if !self.is_whole(&record, bytes, first) =>
                    {
                        if *is_readable {
                            torn += 1;
                            continue;
                        }
                        let detail =
                            format!("the device cannot read the last put of {:?}", record.id);
                        findings.push(self.finding(LostRecords, detail));
                        catalog.push(&record);
                    }
                    (Some(record), _) => drop(catalog.push(&record)),
                    (None, _) => torn += 1,
                }
            }
            // After a failed sync the page cache shows pages that the kernel will never write, and a
            // new sync passes over them. These are the bytes that were just checked, so tearing this
            // write harms nothing.
            if let Some((bytes, true)) = tail.filter(|_| rewrites && frame.end <= survey.pages) {
                self.io.write(self.file, offset_of(first), Bytes::from_owner(bytes)).await?;
            }
        }
        let has_debris = survey.is_cut
            || survey.gaps().any(|gap| gap.start >= survey.durable)
            || (!survey.was_sealed && survey.last_written >= Some(survey.frames_end()));
        if torn > 0 || has_debris {
            let from = offset_of(survey.durable);
            let detail =
                format!("dropped incomplete writes after byte {from}, with {torn} known records");
            findings.push(self.finding(TornTail, detail));
        }
        Ok(catalog)
    }

    fn is_whole(&self, record: &Record<'_>, frame: &[u8], first: u32) -> bool {
        let Some(put) = &record.put else { return true };
        let start = u64::from(put.offset).checked_sub(offset_of(first));
        let bytes = start.and_then(|start| frame.get(start as usize..)?.get(..record.body_len()));
        bytes.is_some_and(|bytes| put.matches(bytes, Seed { serial: record.version, ..self.seed }))
    }

    /// A frame's bytes, and whether the device could read them all. They pass their checksums, or two
    /// reads in a row gave them.
    async fn read_frame(&self, first: u32, frame: &Frame) -> Result<(Piece, bool)> {
        let mut last: Option<Piece> = None;
        for _ in 0..MAX_READS {
            let mut bytes = self.buffers.take((frame.end - first) as usize * PAGE)?;
            let mut intact_copies = 0;
            let copy = |number: u32, page: &[u8]| {
                bytes[(number - first) as usize * PAGE..][..PAGE].copy_from_slice(page);
                let is_edge = number == first || number + 1 == frame.end;
                intact_copies +=
                    u8::from(is_edge && Head::parse(page, number, self.seed).is_some());
            };
            let is_readable =
                self.for_each_page(first..frame.end, BadPages::Skip, copy).await?.is_empty();
            let mut records = Record::decode_all(&frame.records).flatten();
            let is_intact =
                intact_copies == 2 && records.all(|it| self.is_whole(&it, &bytes, first));
            if is_intact || last.is_some_and(|last| last[..] == bytes[..]) {
                return Ok((bytes, is_readable));
            }
            last = Some(bytes);
        }
        Err(self.unsteady())
    }

    /// Gives the pages that it skipped.
    async fn for_each_page(
        &self,
        pages: Range<u32>,
        bad_pages: BadPages,
        mut visit: impl FnMut(u32, &[u8]),
    ) -> Result<Vec<u32>> {
        let mut skipped = Vec::new();
        for part in parts_of(pages) {
            match self.read_pages(part.clone()).await {
                Ok(bytes) => {
                    part.zip(bytes.chunks_exact(PAGE)).for_each(|(at, page)| visit(at, page))
                }
                Err(error) if bad_pages == BadPages::Skip && error.is_device_fault() => {
                    for number in part {
                        match self.read_pages(number..number + 1).await {
                            Ok(page) => visit(number, &page),
                            Err(error)
                                if error.is_device_fault() && skipped.len() < MAX_BAD_PAGES =>
                            {
                                skipped.push(number);
                                visit(number, &[0xff; PAGE]);
                            }
                            Err(error) => return Err(error),
                        }
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(skipped)
    }

    /// Pages past the end of the file read as blank.
    async fn read_pages(&self, pages: Range<u32>) -> Result<Piece> {
        let buffer = self.buffers.take(pages.len() * PAGE)?;
        let (mut buffer, count) = self.io.read(self.file, offset_of(pages.start), buffer).await?;
        buffer[count..].fill(0);
        Ok(buffer)
    }
}

impl Survey {
    fn frames_end(&self) -> u32 {
        self.frames.last_key_value().map_or(0, |(_, frame)| frame.end)
    }

    /// Whether the frames end where the index of a sealed segment began. A recovery that crashed
    /// may have left its spare page, and no frame fits in that.
    fn reaches_index(&self, catalog: &Catalog, len: u64) -> bool {
        let sealed_len = offset_of(self.frames_end()) + catalog.index_len() as u64;
        self.index == Some(self.frames_end())
            || (!self.frames.is_empty() && (sealed_len..=sealed_len + PAGE as u64).contains(&len))
    }

    /// Pages that may be a frame with both of its header pages unreadable.
    fn unreadable_frame(&self) -> Option<Range<u32>> {
        let is_in_frame =
            |page: u32| self.frames.range(..=page).next_back().is_some_and(|(_, it)| page < it.end);
        let mut strays = self.unreadable.iter().filter(|&&page| !is_in_frame(page));
        Some(*strays.next()?..strays.next_back()? + 1)
    }

    /// The pages that no frame accounts for, before the last frame or the durable mark.
    fn gaps(&self) -> impl Iterator<Item = Range<u32>> {
        let ends = [0].into_iter().chain(self.frames.values().map(|frame| frame.end));
        let starts = self.frames.keys().copied().chain([self.durable]);
        ends.zip(starts).map(|(end, next)| end..next).filter(|gap| !gap.is_empty())
    }
}

fn parts_of(pages: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let starts = pages.clone().step_by(PAGES_PER_READ as usize);
    starts.map(move |first| first..pages.end.min(first + PAGES_PER_READ))
}

fn whole_pages(len: u64) -> u32 {
    (len / PAGE as u64).min(MAX_PAGES) as u32
}

fn offset_of(page: u32) -> u64 {
    u64::from(page) * PAGE as u64
}

fn byte_span(pages: Range<u32>) -> String {
    format!("bytes {}..{}", offset_of(pages.start), offset_of(pages.end))
}
