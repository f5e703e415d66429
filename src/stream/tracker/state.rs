//! The tracker's stored format, which `docs/streams.md` describes. Every later release must read it.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use smol_str::{SmolStr, ToSmolStr};

use crate::stream::block::block_id;
use crate::stream::position::{PositionChanges, PositionKey};
use crate::stream::{BlockInfo, Framing};
use crate::{BlockId, BlockKind, Error, ErrorKind, Result};

pub(super) const PREFIX: &str = "stream/";

/// Version 1 had no positions, and knew a stream only by its number.
const VERSION: u8 = 2;

/// A label only ever gains fields at its end.
const LABEL_VERSION: u8 = 1;

/// Starts the metadata of a stream's block, and so tells it from a user's with a name like it.
const LABEL_MAGIC: &[u8] = b"blockyard-stream";

/// No stored number is higher, so adding to one cannot overflow, or leave Spark's range of ids.
const MAX_NUMBER: u64 = 1 << 62;

/// The name of a state block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Name {
    Head,
    /// By sequence number.
    Report(u64),
    /// By time.
    Batch(u64),
    Position(PositionKey),
}

/// The contents of a state block.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum State {
    Head(Head),
    Report(Report),
    /// The sequence numbers of its reports.
    Batch(Range<u64>),
    Position(Bytes),
}

/// Stored blocks, and the positions that they lead to.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Report {
    pub blocks: Vec<BlockInfo>,
    pub positions: PositionChanges,
}

/// The state that must be kept after its reports and batches have been removed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Head {
    pub next_block: u64,
    pub next_report: u64,
    /// Every earlier report has been in a batch. If that batch is gone, it was acknowledged.
    pub first_unbatched: u64,
    pub last_batch_ms: u64,
    /// How many receivers had no name, when there last were any. Version 1 does not say.
    pub unnamed: Option<u32>,
    /// By stream name, as of the reports before `next_report`.
    pub metadata: BTreeMap<SmolStr, Bytes>,
    /// What those reports changed since the head was last saved. Each position is stored under a
    /// name of its own, so the ones that stay as they are cost no writes.
    pub unsaved: PositionChanges,
}

impl Head {
    pub fn note_report(&mut self, sequence: u64, report: &Report) {
        if sequence < self.next_report {
            return;
        }
        self.next_report = sequence + 1;
        self.unsaved.extend(report.positions.clone());
        for block in &report.blocks {
            self.next_block = self.next_block.max(block.number + 1);
            self.metadata.extend(block.metadata.clone().map(|it| (block.stream_name.clone(), it)));
        }
    }

    pub fn note_batch(&mut self, time_ms: u64, reports: &Range<u64>) {
        self.last_batch_ms = self.last_batch_ms.max(time_ms);
        self.first_unbatched = self.first_unbatched.max(reports.end);
    }
}

impl Name {
    pub fn parse(name: &str) -> Option<Self> {
        let number = |digits: &str| digits.parse().ok().filter(|&number| number <= MAX_NUMBER);
        let parsed = match name.strip_prefix(PREFIX)?.split_once('/') {
            None => Self::Head,
            Some(("report", sequence)) => Self::Report(number(sequence)?),
            Some(("position", rest)) => {
                let (stream, key) = rest.split_once('/')?;
                Self::Position(PositionKey { stream: stream.into(), key: key.into() })
            }
            Some((_, time)) => Self::Batch(number(time)?),
        };
        (parsed.print() == name).then_some(parsed)
    }

    /// Numbers are padded, so names sort by them.
    pub fn print(&self) -> String {
        match self {
            Self::Head => format!("{PREFIX}head"),
            Self::Report(sequence) => format!("{PREFIX}report/{sequence:020}"),
            Self::Batch(time_ms) => format!("{PREFIX}batch/{time_ms:020}"),
            Self::Position(PositionKey { stream, key }) => {
                format!("{PREFIX}position/{stream}/{key}")
            }
        }
    }
}

impl State {
    pub fn encode(&self) -> Bytes {
        let mut out = vec![VERSION];
        match self {
            Self::Head(head) => {
                [head.next_block, head.next_report, head.first_unbatched, head.last_batch_ms]
                    .into_iter()
                    .for_each(|number| out.put_u64_le(number));
                out.put_u32_le(head.unnamed.unwrap_or(0));
                for (stream, metadata) in &head.metadata {
                    put_text(&mut out, stream);
                    put_metadata(&mut out, Some(metadata));
                }
            }
            Self::Report(Report { blocks, positions }) => {
                out.put_u32_le(blocks.len() as u32);
                for block in blocks {
                    out.put_u32_le(block.stream);
                    out.put_u64_le(block.number);
                    out.put_u64_le(block.size);
                    put_layout(&mut out, block);
                    put_metadata(&mut out, block.metadata.as_ref());
                    put_text(&mut out, &block.stream_name);
                }
                for (PositionKey { stream, key }, value) in positions {
                    put_text(&mut out, stream);
                    put_text(&mut out, key);
                    put_metadata(&mut out, value.as_ref());
                }
            }
            Self::Batch(reports) => {
                out.put_u64_le(reports.start);
                out.put_u64_le(reports.end);
            }
            Self::Position(value) => out.put_slice(value),
        }
        out.into()
    }

    /// Fails with `Unsupported` for a newer format, and with `Corrupt` for anything else amiss.
    pub fn decode(name: &Name, bytes: &[u8]) -> Result<Self> {
        let state = match bytes.split_first() {
            Some((&version @ 1..=VERSION, fields)) => Fields(fields).state(name, version),
            Some((&version, _)) if version > VERSION => return Err(too_new(&name.print())),
            _ => None,
        };
        state.ok_or_else(|| {
            let message = format!("the streams' state {:?} is malformed", name.print());
            Error::new(ErrorKind::Corrupt, message)
        })
    }
}

pub(super) fn too_new(name: &str) -> Error {
    let message = format!("the streams' state {name:?} was written by a newer release");
    Error::new(ErrorKind::Unsupported, message)
}

/// The metadata that a block is stored with: enough to deliver it if its report is damaged.
pub(in crate::stream) fn label_of(block: &BlockInfo) -> Bytes {
    let mut out = [LABEL_MAGIC, &[LABEL_VERSION]].concat();
    put_layout(&mut out, block);
    put_text(&mut out, &block.stream_name);
    out.into()
}

/// The block that has this id, label and size, if it is a stream's.
pub(super) fn from_label(id: &BlockId, label: &[u8], size: u64) -> Option<BlockInfo> {
    let BlockKind::Stream { stream, number: number @ ..=MAX_NUMBER } = id.kind() else {
        return None;
    };
    let mut fields = Fields(label.strip_prefix(LABEL_MAGIC)?.strip_prefix(&[LABEL_VERSION])?);
    let (framing, records) = fields.layout()?;
    let stream_name = if fields.0.is_empty() { stream.to_smolstr() } else { fields.text()? };
    Some(BlockInfo {
        id: id.clone(),
        stream,
        stream_name,
        number,
        framing,
        records,
        size,
        metadata: None,
    })
}

fn put_layout(out: &mut Vec<u8>, block: &BlockInfo) {
    out.put_u32_le(block.records as u32);
    out.put_u8(match block.framing {
        Framing::Lines => 0,
        Framing::LengthPrefixed => 1,
    });
}

/// A length of -1 stands for none.
fn put_metadata(out: &mut Vec<u8>, metadata: Option<&Bytes>) {
    out.put_i16_le(metadata.map_or(-1, |bytes| bytes.len() as i16));
    out.put_slice(metadata.map_or(&[], |bytes| bytes));
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_u16_le(text.len() as u16);
    out.put_slice(text.as_bytes());
}

/// Bytes that are being decoded. Nothing is allocated for bytes that are not there.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn state(mut self, name: &Name, version: u8) -> Option<State> {
        let state = match name {
            Name::Head => State::Head(Head {
                next_block: self.number()?,
                next_report: self.number()?,
                first_unbatched: self.number()?,
                last_batch_ms: self.number()?,
                unnamed: if version == 1 { None } else { Some(self.u32()?) },
                metadata: self.rest(|it| {
                    let stream = if version == 1 { it.u32()?.to_smolstr() } else { it.text()? };
                    Some((stream, it.metadata()??))
                })?,
                unsaved: PositionChanges::new(),
            }),
            Name::Report(_) if version == 1 => {
                State::Report(Report { blocks: self.rest(Self::block)?, ..Report::default() })
            }
            Name::Report(_) => State::Report(Report {
                blocks: (0..self.u32()?).map(|_| self.named_block()).collect::<Option<_>>()?,
                positions: self.rest(|it| {
                    let key = PositionKey { stream: it.text()?, key: it.text()?.into() };
                    Some((key, it.metadata()?))
                })?,
            }),
            Name::Position(_) => State::Position(self.0.copy_to_bytes(self.0.len())),
            Name::Batch(_) => {
                State::Batch(Some(self.number()?..self.number()?).filter(|it| !it.is_empty())?)
            }
        };
        self.0.is_empty().then_some(state)
    }

    fn block(&mut self) -> Option<BlockInfo> {
        let (stream, number) = (self.u32()?, self.number()?);
        let size = self.number().filter(|&size| size <= u32::MAX.into())?;
        let ((framing, records), metadata) = (self.layout()?, self.metadata()?);
        let (id, stream_name) = (block_id(stream, number), stream.to_smolstr());
        Some(BlockInfo { id, stream, stream_name, number, framing, records, size, metadata })
    }

    fn named_block(&mut self) -> Option<BlockInfo> {
        let block = self.block()?;
        Some(BlockInfo { stream_name: self.text()?, ..block })
    }

    fn text(&mut self) -> Option<SmolStr> {
        let len = self.0.try_get_u16_le().ok()?.into();
        str::from_utf8(self.0.split_off(..len)?).ok().map(SmolStr::new)
    }

    fn layout(&mut self) -> Option<(Framing, u64)> {
        let records = self.u32()?.into();
        match self.0.try_get_u8().ok()? {
            0 => Some((Framing::Lines, records)),
            1 => Some((Framing::LengthPrefixed, records)),
            _ => None,
        }
    }

    fn metadata(&mut self) -> Option<Option<Bytes>> {
        match self.0.try_get_i16_le().ok()? {
            -1 => Some(None),
            len => Some(Some(Bytes::copy_from_slice(self.0.split_off(..len.try_into().ok()?)?))),
        }
    }

    fn number(&mut self) -> Option<u64> {
        self.0.try_get_u64_le().ok().filter(|&number| number <= MAX_NUMBER)
    }

    fn u32(&mut self) -> Option<u32> {
        self.0.try_get_u32_le().ok()
    }

    fn rest<T, C: FromIterator<T>>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<C> {
        std::iter::from_fn(|| (!self.0.is_empty()).then(|| item(self))).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn block(name: &str, metadata: Option<&'static str>) -> BlockInfo {
        BlockInfo {
            id: block_id(2, 7),
            stream: 2,
            stream_name: name.into(),
            number: 7,
            framing: Framing::Lines,
            records: 3,
            size: 9,
            metadata: metadata.map(Bytes::from),
        }
    }

    fn head(name: &str, unnamed: Option<u32>) -> State {
        State::Head(Head {
            next_block: 8,
            next_report: 5,
            first_unbatched: 4,
            last_batch_ms: 1000,
            unnamed,
            metadata: [(name.into(), "at".into())].into(),
            unsaved: PositionChanges::new(),
        })
    }

    fn report(name: &str, positions: &[(&str, Option<&'static str>)]) -> State {
        let change = |&(key, value): &(&str, Option<&'static str>)| {
            (PositionKey { stream: name.into(), key: key.into() }, value.map(Bytes::from))
        };
        let blocks = vec![block(name, None), block(name, Some("at"))];
        State::Report(Report { blocks, positions: positions.iter().map(change).collect() })
    }

    fn le(numbers: &[u64]) -> Vec<u8> {
        numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
    }

    #[test]
    fn both_versions_keep_their_names_and_bytes() {
        let (counters, range) = (le(&[8, 5, 4, 1000]), le(&[1, 4]));
        let entry = [&[2, 0, 0, 0][..], &le(&[7, 9]), &[3, 0, 0, 0, 0]].concat();
        let (report_4, batch) =
            ("stream/report/00000000000000000004", "stream/batch/00000000000000001000");
        let cases: [(_, _, &[&[u8]]); 7] = [
            ("stream/head", head("2", None), &[&[1], &counters, b"\x02\0\0\0\x02\0at"]),
            (report_4, report("2", &[]), &[&[1], &entry, b"\xff\xff", &entry, b"\x02\0at"]),
            (batch, State::Batch(1..4), &[&[1], &range]),
            ("stream/head", head("s", Some(3)), &[&[2], &counters, b"\x03\0\0\0\x01\0s\x02\0at"]),
            (
                report_4,
                report("s", &[("k", Some("v")), ("l", None)]),
                &[
                    b"\x02\x02\0\0\0",
                    &entry,
                    b"\xff\xff\x01\0s",
                    &entry,
                    b"\x02\0at\x01\0s",
                    b"\x01\0s\x01\0k\x01\0v\x01\0s\x01\0l\xff\xff",
                ],
            ),
            (batch, State::Batch(1..4), &[&[2], &range]),
            ("stream/position/s/a/b", State::Position("v".into()), &[b"\x02v"]),
        ];
        for (name, state, bytes) in cases {
            let bytes = bytes.concat();
            assert!(bytes[0] < VERSION || state.encode() == bytes, "{name}");
            assert_eq!(State::decode(&Name::parse(name).unwrap(), &bytes).unwrap(), state);
        }
        let label = b"blockyard-stream\x01\x03\0\0\0\0\x01\0s";
        assert_eq!(label_of(&block("s", None)), label[..]);
        assert_eq!(from_label(&block_id(2, 7), label, 9), Some(block("s", None)));
        assert_eq!(from_label(&block_id(2, 7), &label[..22], 9), Some(block("2", None)));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_changed_report_is_refused_or_read_as_it_is(at in 1..76usize, byte: u8, len in 0..90usize) {
            let mut bytes = report("s", &[("k", Some("v"))]).encode().to_vec();
            bytes[at] = byte;
            bytes.truncate(len);
            match State::decode(&Name::Report(0), &bytes) {
                Ok(state) => prop_assert_eq!(state.encode(), bytes),
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Corrupt),
            }
        }
    }
}
