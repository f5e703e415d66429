//! A full filesystem that needs space of its own for each new file.

use super::cases::{get, holds, open, persistent};
use crate::StorageLevel::DiskOnly;
use crate::arena::PAGE;
use crate::io::sim::Machine;

const BLOCKS: usize = 200;

/// Fills a store, lets `squeeze` take the rest of the disk, and expects removes to make room again.
fn assert_recovers(squeeze: impl FnOnce(&Machine, u64)) {
    let machine = Machine::new(1);
    let (id, value) = (|number| format!("block-{number}"), |number| vec![number as u8; 2 * PAGE]);
    open(&machine, persistent().segment_size(256 << 10)).finish(async |engine| {
        for number in 0..BLOCKS {
            engine.put(id(number), value(number), DiskOnly).await.unwrap();
        }
        let lens = machine.files().into_iter().map(|(_, len)| len.next_multiple_of(PAGE as u64));
        squeeze(&machine, lens.sum());
        for number in (0..BLOCKS).filter(|number| number % 4 != 0) {
            assert!(engine.remove(id(number)).await.unwrap());
        }
        for number in BLOCKS..BLOCKS + BLOCKS / 4 {
            engine.put(id(number), value(number), DiskOnly).await.unwrap();
        }
        for number in (0..BLOCKS).step_by(4).chain(BLOCKS..BLOCKS + BLOCKS / 4) {
            assert_eq!(get(engine, &id(number)).await, holds(value(number)));
        }
    });
}

#[test]
fn a_segment_makes_do_with_less_than_the_reserve_gave_up() {
    assert_recovers(|machine, used| machine.limit(used - 2 * PAGE as u64));
}

#[test]
fn the_reserve_makes_room_for_a_segments_name() {
    assert_recovers(|machine, used| {
        machine.limit(used);
        machine.fill_folders();
    });
}
