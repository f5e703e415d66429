//! The deframer against a plain reading of the whole input, however that is cut into pieces.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::stream::Framing;
use crate::stream::deframer::{Deframer, Frame};
use crate::stream::framing::{Run, encode};

type Seen = Vec<Result<Vec<u8>, &'static str>>;

fn note(seen: &mut Seen, mut run: Run<'_>) {
    while run.records > 0 {
        let part = run.take(2, 9);
        let records: Vec<_> = part.framing.split(part.bytes).collect();
        assert_eq!(records.len() as u64, part.records);
        assert!(part.records == 1 || (part.records == 2 && part.bytes.len() <= 9));
        seen.extend(records.into_iter().map(|record| Ok(record.to_vec())));
    }
    assert!(run.bytes.is_empty());
}

/// Each bit of `forgets` says whether the unfinished record is set aside after one piece.
fn deframe(framing: Framing, limit: usize, input: &[u8], piece_len: usize, forgets: u32) -> Seen {
    let (mut deframer, mut seen) = (Deframer::new(framing, limit), Vec::new());
    let mut middle = Vec::new();
    for (index, piece) in (0..).zip(input.chunks(piece_len).map(Some).chain([None])) {
        let mut piece = piece.unwrap_or(deframer.implied_ending());
        while let Some(frame) = deframer.next(&mut piece) {
            match frame {
                Frame::Records(run) => note(&mut seen, run),
                Frame::Oversized => seen.push(Err("long")),
                Frame::NeedsMiddle => deframer.put_back(&middle),
            }
            middle.clear();
        }
        assert!(piece.is_empty());
        if forgets.rotate_right(index) & 1 == 1 {
            middle.extend_from_slice(deframer.middle());
            deframer.forget_middle();
        }
    }
    seen.extend(deframer.is_within_record().then_some(Err("cut off")));
    seen
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn lines(text in "\u{feff}?[ab\r\n\n\u{feff}]{0,40}", limit in 1..12usize, piece_len in 1..50usize, forgets: u32) {
        let lines = text.strip_prefix('\u{feff}').unwrap_or(&text).split_terminator('\n');
        let expected: Seen = lines
            .map(|line| line.strip_suffix('\r').unwrap_or(line))
            .map(|line| if line.len() <= limit { Ok(line.into()) } else { Err("long") })
            .collect();
        prop_assert_eq!(deframe(Framing::Lines, limit, text.as_bytes(), piece_len, forgets), expected);
    }

    #[test]
    fn lines_that_span_the_windows_of_a_search(text in "(a{0,3}\r?\n|a{55,70}\r?\n?){0,12}") {
        let lines = text.split_terminator('\n').map(|line| line.strip_suffix('\r').unwrap_or(line));
        let mut records = Framing::Lines.split(text.as_bytes());
        prop_assert_eq!(Vec::from_iter(&mut records), Vec::from_iter(lines.map(str::as_bytes)));
        prop_assert_eq!(records.next(), None);
    }

    #[test]
    fn length_prefixes(
        records in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..13), 0..8),
        tail in prop::sample::select(vec![&b""[..], b"\0\0", b"\0\0\0\x02a", b"\xff\xff\xff\xffa"]),
        piece_len in 1..50usize,
        forgets: u32,
    ) {
        let input = [&encode(&records).unwrap().0, tail].concat();
        let judge = |record: Vec<u8>| if record.len() <= 9 { Ok(record) } else { Err("long") };
        let mut expected: Seen = records.into_iter().map(judge).collect();
        expected.extend(tail.first().map(|&byte| Err(if byte == 0 { "cut off" } else { "long" })));
        prop_assert_eq!(deframe(Framing::LengthPrefixed, 9, &input, piece_len, forgets), expected);
    }
}
