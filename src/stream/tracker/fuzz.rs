//! The fuzz target for the tracker's stored state.

use super::state::{Head, Name, Report, State, from_label, label_of};
use crate::ErrorKind;
use crate::stream::block::block_id;
use crate::stream::position::PositionKey;
use crate::stream::{BlockInfo, Framing};

/// The input is tried as a name, as a block's label, and as each kind of state. What decodes is
/// read the same once it is written back, and can be added to a head without overflow.
pub(in crate::stream) fn check(input: &[u8]) {
    if let Some(name) = str::from_utf8(input).ok().and_then(Name::parse) {
        assert_eq!(name.print().as_bytes(), input);
    }
    if let Some(block) = from_label(&block_id(2, 7), input, 9) {
        assert_eq!(from_label(&block.id, &label_of(&block), 9), Some(block));
    }
    for name in &[Name::Head, Name::Report(0), Name::Batch(0), Name::Position(key())] {
        match State::decode(name, input) {
            Ok(mut state) => {
                match &mut state {
                    State::Head(head) => head.unnamed = head.unnamed.or(Some(0)),
                    State::Report(report) => {
                        let mut head = Head::default();
                        head.note_report(0, report);
                        let fits =
                            |it: &BlockInfo| it.number < head.next_block && it.weight() > it.size;
                        assert!(report.blocks.iter().all(fits));
                    }
                    State::Batch(_) | State::Position(_) => {}
                }
                assert_eq!(State::decode(name, &state.encode()).unwrap(), state);
            }
            Err(error) if input.first() > Some(&2) => {
                assert_eq!(error.kind(), ErrorKind::Unsupported)
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Corrupt),
        }
    }
}

fn key() -> PositionKey {
    PositionKey { stream: "logs".into(), key: "7".into() }
}

pub(in crate::stream) fn seeds() -> Vec<Vec<u8>> {
    let block = BlockInfo {
        id: block_id(2, 7),
        stream: 2,
        stream_name: "logs".into(),
        number: 7,
        framing: Framing::Lines,
        records: 3,
        size: 9,
        metadata: Some("offset".into()),
    };
    let label = label_of(&block);
    let report = Report { blocks: vec![block; 2], positions: [(key(), Some("at".into()))].into() };
    let mut head = Head::default();
    head.note_report(4, &report);
    let states = [State::Head(head), State::Report(report), State::Batch(1..4)];
    let names = [Name::Report(4), Name::Batch(1000), Name::Position(key())];
    let names = names.map(|name| name.print().into());
    states.iter().map(State::encode).chain(names).chain([label]).map(Vec::from).collect()
}
