//! A full filesystem that needs space of its own for each new file.

use super::cases::{get, holds, open, persistent};
use crate::StorageLevel::DiskOnly;
use crate::arena::PAGE;
use crate::io::sim::{Crash, Machine};

const BLOCKS: usize = 200;

#[test]
fn removes_make_room_where_naming_and_mapping_a_segment_takes_space() {
    let config = persistent().segment_size(256 << 10);
    let (id, value) = (|number| format!("block-{number}"), |number| vec![number as u8; 2 * PAGE]);
    let machine = Machine::new(1);
    open(&machine, config.clone()).finish(async |engine| {
        for number in 0..BLOCKS {
            engine.put(id(number), value(number), DiskOnly).await.unwrap();
        }
    });
    // After a restart no segment is open, so the first remove needs a new one.
    let machine = machine.after(Crash::Kill, 1);
    open(&machine, config).finish(async |engine| {
        let lens = machine.files().into_iter().map(|(_, len)| len.next_multiple_of(PAGE as u64));
        machine.limit(lens.sum());
        machine.charge_for_metadata();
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
