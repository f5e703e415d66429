//! The tracker's stored format, which `docs/streams.md` describes. Every later release must read it.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use crate::stream::block::block_id;
use crate::stream::{BlockInfo, Framing};
use crate::{BlockId, BlockKind, Error, ErrorKind, Result};

pub(super) const PREFIX: &str = "stream/";

const VERSION: u8 = 1;

/// Starts the metadata of a stream's block, and so tells it from a user's with a name like it.
const LABEL_MAGIC: &[u8] = b"blockyard-stream";

/// No stored number is higher, so adding to one cannot overflow, or leave Spark's range of ids.
const MAX_NUMBER: u64 = 1 << 62;

/// The name of a state block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Name {
    Head,
    /// By sequence number.
    Report(u64),
    /// By time.
    Batch(u64),
}

/// The contents of a state block.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum State {
    Head(Head),
    Report(Vec<BlockInfo>),
    /// The sequence numbers of its reports.
    Batch(Range<u64>),
}

/// The state that must be kept after its reports and batches have been removed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Head {
    pub next_block: u64,
    pub next_report: u64,
    /// Every earlier report has been in a batch. If that batch is gone, it was acknowledged.
    pub first_unbatched: u64,
    pub last_batch_ms: u64,
    /// For each stream, as of the reports before `next_report`.
    pub metadata: BTreeMap<u32, Bytes>,
}

impl Head {
    pub fn note_report(&mut self, sequence: u64, blocks: &[BlockInfo]) {
        if sequence < self.next_report {
            return;
        }
        self.next_report = sequence + 1;
        for block in blocks {
            self.next_block = self.next_block.max(block.number + 1);
            self.metadata.extend(block.metadata.clone().map(|metadata| (block.stream, metadata)));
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
            Some((_, time)) => Self::Batch(number(time)?),
        };
        (parsed.print() == name).then_some(parsed)
    }

    /// Numbers are padded, so names sort by them.
    pub fn print(self) -> String {
        match self {
            Self::Head => format!("{PREFIX}head"),
            Self::Report(sequence) => format!("{PREFIX}report/{sequence:020}"),
            Self::Batch(time_ms) => format!("{PREFIX}batch/{time_ms:020}"),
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
                for (&stream, metadata) in &head.metadata {
                    out.put_u32_le(stream);
                    put_metadata(&mut out, Some(metadata));
                }
            }
            Self::Report(blocks) => {
                for block in blocks {
                    out.put_u32_le(block.stream);
                    out.put_u64_le(block.number);
                    out.put_u64_le(block.size);
                    put_layout(&mut out, block);
                    put_metadata(&mut out, block.metadata.as_ref());
                }
            }
            Self::Batch(reports) => {
                out.put_u64_le(reports.start);
                out.put_u64_le(reports.end);
            }
        }
        out.into()
    }

    /// Fails with `Unsupported` for a newer format, and with `Corrupt` for anything else amiss.
    pub fn decode(name: Name, bytes: &[u8]) -> Result<Self> {
        let state = match bytes.split_first() {
            Some((&VERSION, fields)) => Fields(fields).state(name),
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
    let mut out = [LABEL_MAGIC, &[VERSION]].concat();
    put_layout(&mut out, block);
    out.into()
}

/// The block that has this id, label and size, if it is a stream's.
pub(super) fn from_label(id: &BlockId, label: &[u8], size: u64) -> Option<BlockInfo> {
    let BlockKind::Stream { stream, number: number @ ..=MAX_NUMBER } = id.kind() else {
        return None;
    };
    let mut fields = Fields(label.strip_prefix(LABEL_MAGIC)?.strip_prefix(&[VERSION])?);
    let (framing, records) = fields.layout()?;
    Some(BlockInfo { id: id.clone(), stream, number, framing, records, size, metadata: None })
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

/// Bytes that are being decoded. Nothing is allocated for bytes that are not there.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn state(mut self, name: Name) -> Option<State> {
        let state = match name {
            Name::Head => State::Head(Head {
                next_block: self.number()?,
                next_report: self.number()?,
                first_unbatched: self.number()?,
                last_batch_ms: self.number()?,
                metadata: self.rest(|it| Some((it.u32()?, it.metadata()??)))?,
            }),
            Name::Report(_) => State::Report(self.rest(Self::block)?),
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
        let id = block_id(stream, number);
        Some(BlockInfo { id, stream, number, framing, records, size, metadata })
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

    fn block(metadata: Option<&'static str>) -> BlockInfo {
        let (id, framing, metadata) = (block_id(2, 7), Framing::Lines, metadata.map(Bytes::from));
        BlockInfo { id, stream: 2, number: 7, framing, records: 3, size: 9, metadata }
    }

    fn le(number: u64) -> [u8; 8] {
        number.to_le_bytes()
    }

    #[test]
    fn version_1_keeps_its_names_and_bytes() {
        let head = Head {
            next_block: 8,
            next_report: 5,
            first_unbatched: 4,
            last_batch_ms: 1000,
            metadata: [(2, "at".into())].into(),
        };
        let entry = [&[2, 0, 0, 0][..], &le(7), &le(9), &[3, 0, 0, 0, 0]].concat();
        let cases: [(_, _, &[&[u8]]); 3] = [
            (
                "stream/head",
                State::Head(head),
                &[&[1], &le(8), &le(5), &le(4), &le(1000), b"\x02\0\0\0\x02\0at"],
            ),
            (
                "stream/report/00000000000000000004",
                State::Report(vec![block(None), block(Some("at"))]),
                &[&[1], &entry, b"\xff\xff", &entry, b"\x02\0at"],
            ),
            ("stream/batch/00000000000000001000", State::Batch(1..4), &[&[1], &le(1), &le(4)]),
        ];
        for (name, state, bytes) in cases {
            assert_eq!(state.encode(), bytes.concat(), "{name}");
            assert_eq!(State::decode(Name::parse(name).unwrap(), &bytes.concat()).unwrap(), state);
        }
        let label = b"blockyard-stream\x01\x03\0\0\0\0";
        assert_eq!(label_of(&block(None)), label[..]);
        assert_eq!(from_label(&block_id(2, 7), label, 9), Some(block(None)));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_changed_report_is_refused_or_read_as_it_is(at in 0..58usize, byte: u8, len in 0..70usize) {
            let mut bytes = State::Report(vec![block(None), block(Some("abc"))]).encode().to_vec();
            bytes[at] = byte;
            bytes.truncate(len);
            match State::decode(Name::Report(0), &bytes) {
                Ok(state) => prop_assert_eq!(state.encode(), bytes),
                Err(error) => prop_assert!(error.kind() == ErrorKind::Corrupt || at == 0),
            }
        }
    }
}
