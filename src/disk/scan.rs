//! Finding a segment's records: from its index if that is whole, and otherwise from its frames.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use super::failover::is_device_fault;
use super::format::names::Standing;
use super::format::page::{Catalog, Head, Kind};
use super::format::record::Record;
use super::format::{Seed, body};
use super::segment::SegmentFile;
use crate::arena::{PAGE, Piece};
use crate::io::{Buffers, File, Io};
use crate::stats::{Finding, FindingKind};
use crate::{Error, Result};

const PAGES_PER_READ: u32 = 256;

/// Offsets in a segment have 32 bits, so anything beyond this is not ours.
const MAX_PAGES: u64 = (1 << 32) / PAGE as u64;

/// More unreadable pages in one segment are a dead device, and each can take it seconds.
const MAX_BAD_PAGES: u32 = 64;

/// What to do about a page that the device cannot read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BadPages {
    Fail,
    /// Takes it for noise. Only a caller that changes nothing may.
    Skip,
}

pub(super) struct SegmentReader<'a> {
    pub io: &'a Io,
    pub buffers: &'a Buffers,
    pub file: &'a File,
    pub seed: Seed,
}

pub(super) struct Contents {
    pub catalog: Catalog,
    /// The length of the file.
    pub len: u64,
    pub findings: Vec<Finding>,
}

/// What a walk over every page found.
#[derive(Default)]
struct Survey {
    /// By first page.
    frames: BTreeMap<u32, Frame>,
    /// The pages before this one were durable, so a fault among them is damage and not a crash.
    durable: u32,
    /// The last page that is not blank, and not part of an index.
    last_written: Option<u32>,
    /// Where an index starts, whole or not.
    index: Option<u32>,
    /// The file ends with something, so it was sealed: an open segment always ends in a blank page.
    was_sealed: bool,
    /// The file ends inside a page, or with a frame. No file of ours does.
    is_cut: bool,
    unreadable_pages: u32,
}

struct Frame {
    end: u32,
    records: Vec<u8>,
    intact_copies: u8,
}

impl SegmentReader<'_> {
    /// The segment's records, with the segment sealed and durable. Sealing settles what a crash
    /// left in doubt, so that every later open sees the same.
    pub async fn recover(&self, segment: &SegmentFile) -> Result<Contents> {
        let len = self.io.len(self.file).await?;
        let index = match self.read_index(len).await {
            Err(error) if segment.standing == Some(Standing::Sealed) => {
                return self.read_around_index(len, error).await;
            }
            index => index?,
        };
        let contents = match index {
            Some(catalog) if segment.standing == Some(Standing::Sealed) => {
                return Ok(Contents { catalog, len, findings: Vec::new() });
            }
            Some(catalog) => Contents { catalog, len, findings: Vec::new() },
            None => {
                let survey = self.survey(len, BadPages::Fail).await?;
                let mut contents = self.salvage(&survey, segment, len).await?;
                if survey.frames.is_empty() {
                    // It is about to be deleted, and on a full disk may have no room for an index.
                    return Ok(contents);
                }
                contents.len = self.append_index(&contents.catalog, &survey).await?;
                contents
            }
        };
        self.io.sync(self.file).await?;
        segment.census.record(self.io, Standing::Sealed).await?;
        Ok(contents)
    }

    /// The records of a segment that has been sealed or recovered, changing nothing.
    pub async fn contents(&self) -> Result<Contents> {
        let len = self.io.len(self.file).await?;
        let catalog = match self.read_index(len).await {
            Ok(Some(catalog)) => catalog,
            Ok(None) => {
                let survey = self.survey(len, BadPages::Fail).await?;
                self.collect_whole_records(&survey, &mut Vec::new()).await?
            }
            Err(error) => return self.read_around_index(len, error).await,
        };
        Ok(Contents { catalog, len, findings: Vec::new() })
    }

    /// Checks every copy of a sealed segment's headers.
    pub async fn audit(&self) -> Result<Vec<Finding>> {
        let len = self.io.len(self.file).await?;
        let survey = Survey { was_sealed: true, ..self.survey(len, BadPages::Skip).await? };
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
        if !is_device_fault(&error) {
            return Err(error);
        }
        let survey = self.survey(len, BadPages::Skip).await?;
        // One failed read may be the cable's fault, and not the sector's.
        if survey.unreadable_pages == 0
            && let Some(catalog) = self.read_index(len).await?
        {
            return Ok(Contents { catalog, len, findings: Vec::new() });
        }
        // Only the index says whether a record that is not whole was torn, or damaged later.
        let mut doubts = Vec::new();
        let catalog = self.collect_whole_records(&survey, &mut doubts).await?;
        if !doubts.is_empty()
            || survey.gaps().next().is_some()
            || !survey.reaches_index(&catalog, len)
        {
            return Err(error);
        }
        let detail = "the device cannot read the index at the end of the segment".to_owned();
        let finding = Finding::new(FindingKind::DamagedCopy, self.file.path(), detail);
        Ok(Contents { catalog, len, findings: vec![finding] })
    }

    /// What is left of a segment that has no index.
    async fn salvage(&self, survey: &Survey, segment: &SegmentFile, len: u64) -> Result<Contents> {
        let mut findings = self.damage(survey, false);
        self.write_again(survey.durable..survey.frames_end()).await?;
        let catalog = self.collect_whole_records(survey, &mut findings).await?;
        let has_lost_its_end = match segment.standing {
            Some(Standing::Sealed) => !survey.reaches_index(&catalog, len),
            standing => standing.is_some() && len == 0,
        };
        if has_lost_its_end {
            let detail = format!("all after byte {} is gone", offset_of(survey.frames_end()));
            findings.push(Finding::new(FindingKind::LostRecords, self.file.path(), detail));
        }
        // A new index will hide the loss from the next open.
        if findings.iter().any(|finding| finding.kind == FindingKind::LostRecords) {
            segment.census.record(self.io, Standing::Lost).await?;
        }
        Ok(Contents { catalog, len, findings })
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

    async fn read_index(&self, len: u64) -> Result<Option<Catalog>> {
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

    async fn survey(&self, len: u64, bad_pages: BadPages) -> Result<Survey> {
        let (mut survey, pages) = (Survey::default(), whole_pages(len));
        let unreadable_pages = self
            .for_each_page(0..pages, bad_pages, |number, page| {
                let is_last = number + 1 == pages;
                let is_blank = page == [0; PAGE];
                survey.was_sealed = is_last && !is_blank;
                match Head::parse(page, number, self.seed) {
                    Some((head, _)) if head.kind == Kind::Index => {
                        survey.index = Some(head.first);
                        // One that is not at the end may have reached the disk before its frames did.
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
        survey.unreadable_pages = unreadable_pages;
        survey.is_cut =
            !len.is_multiple_of(PAGE as u64) || (1..=survey.frames_end()).contains(&pages);
        survey.was_sealed &= !survey.is_cut;
        Ok(survey)
    }

    /// The faults that no crash explains.
    fn damage(&self, survey: &Survey, has_index: bool) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut report = |kind, detail| findings.push(Finding::new(kind, self.file.path(), detail));
        if survey.was_sealed && !has_index {
            report(
                FindingKind::DamagedCopy,
                "the index at the end of the segment is damaged".to_owned(),
            );
        }
        for gap in survey.gaps().filter(|gap| gap.start < survey.durable) {
            let kind = if has_index { FindingKind::DamagedCopy } else { FindingKind::LostRecords };
            report(
                kind,
                format!("both copies of the record headers are damaged in {}", byte_span(gap)),
            );
        }
        for (&first, frame) in survey.frames.range(..survey.durable) {
            if frame.intact_copies < 2 {
                let span = byte_span(first..frame.end);
                report(
                    FindingKind::DamagedCopy,
                    format!("one copy of the record headers is damaged in {span}"),
                );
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
    ) -> Result<Catalog> {
        let (mut catalog, mut torn) = (Catalog::default(), 0);
        for (&first, frame) in &survey.frames {
            let tail = if first < survey.durable {
                None
            } else {
                Some(self.read_pages(first..frame.end).await?)
            };
            for record in Record::decode_all(&frame.records) {
                match record.filter(|record| {
                    tail.as_ref().is_none_or(|tail| self.is_whole(record, tail, first))
                }) {
                    Some(record) => drop(catalog.push(&record)),
                    None => torn += 1,
                }
            }
        }
        let has_debris = survey.is_cut
            || survey.gaps().any(|gap| gap.start >= survey.durable)
            || (!survey.was_sealed && survey.last_written >= Some(survey.frames_end()));
        if torn > 0 || has_debris {
            let from = offset_of(survey.durable);
            let detail =
                format!("dropped incomplete writes after byte {from}, with {torn} known records");
            findings.push(Finding::new(FindingKind::TornTail, self.file.path(), detail));
        }
        Ok(catalog)
    }

    fn is_whole(&self, record: &Record<'_>, frame: &[u8], first: u32) -> bool {
        let Some(put) = &record.put else { return true };
        let start = u64::from(put.offset).checked_sub(offset_of(first));
        let bytes = start.and_then(|start| frame.get(start as usize..)?.get(..record.body_len()));
        bytes.is_some_and(|bytes| {
            body::is_whole(bytes, put, Seed { serial: record.version, ..self.seed })
        })
    }

    /// After a failed sync the page cache shows pages that the kernel will never write, and a new
    /// sync passes over them. The bytes stay the same, so tearing this write harms nothing.
    async fn write_again(&self, pages: Range<u32>) -> Result<()> {
        for part in parts_of(pages) {
            let bytes = Bytes::from_owner(self.read_pages(part.clone()).await?);
            self.io.write(self.file, offset_of(part.start), bytes).await?;
        }
        Ok(())
    }

    /// Gives the number of pages that it skipped.
    async fn for_each_page(
        &self,
        pages: Range<u32>,
        bad_pages: BadPages,
        mut visit: impl FnMut(u32, &[u8]),
    ) -> Result<u32> {
        let mut skipped = 0;
        for part in parts_of(pages) {
            match self.read_pages(part.clone()).await {
                Ok(bytes) => {
                    part.zip(bytes.chunks_exact(PAGE)).for_each(|(at, page)| visit(at, page))
                }
                Err(error) if bad_pages == BadPages::Skip && is_device_fault(&error) => {
                    for number in part {
                        match self.read_pages(number..number + 1).await {
                            Ok(page) => visit(number, &page),
                            Err(error) if is_device_fault(&error) && skipped < MAX_BAD_PAGES => {
                                skipped += 1;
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
