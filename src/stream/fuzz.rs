//! Fuzz targets for a connection's bytes, and for the tracker's stored state.

use super::Framing;
use super::deframer::{Deframer, Frame};
use super::tracker::fuzz as tracker;
use crate::fuzzing::target::{Target, take};

pub(crate) const TARGETS: &[Target] = &[
    Target { name: "framing", check: framing, seeds: framing_seeds },
    Target { name: "tracker_state", check: tracker::check, seeds: tracker::seeds },
];

/// The records, with `None` for each fault.
type Seen = Vec<Option<Vec<u8>>>;

/// However the bytes arrive, the deframer finds what a plain reading of all of them does.
fn framing(mut input: &[u8]) {
    let [limit, first_len, second_len] = take(&mut input).map(|byte| usize::from(byte.max(1)));
    let expectations =
        [(Framing::Lines, lines(input, limit)), (Framing::LengthPrefixed, prefixed(input, limit))];
    for (framing, expected) in expectations {
        let pieces = input.chunks(first_len + second_len).flat_map(|pair| pair.chunks(first_len));
        assert_eq!(deframe(Deframer::new(framing, limit), pieces), expected, "{framing:?}");
        if let Ok(count) = framing.count(input) {
            assert_eq!(framing.split(input).count() as u64, count);
        }
    }
}

fn deframe<'a>(mut deframer: Deframer, pieces: impl Iterator<Item = &'a [u8]>) -> Seen {
    let (mut seen, mut middle) = (Seen::new(), Vec::new());
    for (index, piece) in pieces.map(Some).chain([None]).enumerate() {
        let mut piece = piece.unwrap_or(deframer.implied_ending());
        while let Some(frame) = deframer.next(&mut piece) {
            match frame {
                Frame::Records(run) => {
                    assert_eq!(run.framing.count(run.bytes).unwrap(), run.records);
                    seen.extend(run.framing.split(run.bytes).map(|record| Some(record.to_vec())));
                }
                Frame::Oversized => seen.push(None),
                Frame::NeedsMiddle => deframer.put_back(&middle),
            }
            middle.clear();
        }
        assert!(piece.is_empty());
        if index % 3 > 0 {
            middle.extend_from_slice(deframer.middle());
            deframer.forget_middle();
        }
    }
    seen.extend(deframer.is_within_record().then_some(None));
    seen
}

fn lines(input: &[u8], limit: usize) -> Seen {
    let text = input.strip_prefix("\u{feff}".as_bytes()).unwrap_or(input);
    let record = |line: &[u8]| {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        (line.len() <= limit).then(|| line.to_vec())
    };
    text.split_inclusive(|&byte| byte == b'\n').map(record).collect()
}

fn prefixed(mut input: &[u8], limit: usize) -> Seen {
    let mut seen = Seen::new();
    while !input.is_empty() {
        let has_prefix = input.len() >= 4;
        let len = u32::from_be_bytes(take(&mut input)) as usize;
        let record;
        (record, input) = input.split_at(len.min(input.len()));
        seen.push((has_prefix && record.len() == len && len <= limit).then(|| record.to_vec()));
    }
    seen
}

fn framing_seeds() -> Vec<Vec<u8>> {
    let lines = "\x08\x03\x05\u{feff}one\r\n\na line over the limit\nunended";
    vec![lines.into(), b"\x08\x03\x05\0\0\0\x02ab\0\0\0\0\0\0\0\x08cut".into()]
}
