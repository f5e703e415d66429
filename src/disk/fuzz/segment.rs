//! Real shards, on the simulated disk, and a segment whose pages pass their checksums and may say
//! anything.
//!
//! The input is a byte of options, and then for each page its kind. A page of headers goes on with
//! its head's three numbers and its records.

use std::path::Path;

use super::*;
use crate::disk::format::names::{INVENTORY, MANIFESTS, SEGMENTS};
use crate::disk::format::page::HEAD_LEN;
use crate::io::sim::Machine;
use crate::simulation::process::Process;
use crate::{Config, ErrorKind, SyncMode};

const ROOT: &str = "/store";

const MAX_PAGES: u32 = 16;

/// Far above that many pages and the store's reserve.
const MAX_STORE_BYTES: u64 = 32 << 20;

const BLANK: u8 = 0;
const BODY: u8 = 1;
const FRAME: u8 = 2;
const INDEX: u8 = 3;

/// Every byte of a page of bodies.
const FILLER: u8 = b'#';

/// The store opens or is called corrupt. If it opens, it is the same at the next open, after
/// compaction and with another number of shards.
pub(super) fn check(mut input: &[u8]) {
    let (machine, [options]) = (Machine::new(0), take(&mut input));
    let marker_state =
        [None, Some(MarkerState::Open), Some(MarkerState::Sealed)][usize::from(options % 3)];
    let mut segment = pages(input);
    segment.truncate(segment.len().saturating_sub(usize::from(options & 0x80)));
    write_store(&machine, &segment, marker_state);

    let shards = 1 + usize::from(options >> 6 & 1);
    let Some(first) = contents(&machine, shards) else { return };
    assert_eq!(contents(&machine, 3 - shards), Some(first));
    assert!(machine.files().iter().map(|(_, len)| len).sum::<u64>() < MAX_STORE_BYTES);
}

fn pages(mut input: &[u8]) -> Vec<u8> {
    let mut segment = Vec::new();
    for number in 0..MAX_PAGES {
        let Some(kind) = input.split_off_first().map(|kind| kind % 4) else { break };
        let mut page = [if kind == BLANK { 0 } else { FILLER }; PAGE];
        if kind >= FRAME {
            let [first, pages, durable] = [(); 3].map(|()| u32::from_le_bytes(take(&mut input)));
            let records = take_counted(&mut input);
            page[HEAD_LEN..][..records.len()].copy_from_slice(records);
            let kind = if kind == FRAME { Kind::Frame } else { Kind::Index };
            Head { kind, first, pages, durable }.seal(&mut page, number, records.len(), SEED);
        }
        segment.extend(page);
    }
    segment
}

fn write_store(machine: &Machine, segment: &[u8], marker_state: Option<MarkerState>) {
    let (root, name) =
        (Path::new(ROOT), SegmentName { serial: SERIAL, slots: 2, shard: 0, shards: 1 });
    [SEGMENTS, INVENTORY].iter().for_each(|folder| machine.mount(&root.join(folder)));
    MANIFESTS.iter().for_each(|it| machine.overwrite(&root.join(it), &sample_manifest().encode()));
    machine.overwrite(&root.join(SEGMENTS).join(name.to_string()), segment);
    if let Some(marker_state) = marker_state {
        machine.overwrite(&root.join(INVENTORY).join(marker_state.entry(name)), &[]);
    }
}

/// Each block and its size, which is `None` if it cannot be read.
fn contents(machine: &Machine, shards: usize) -> Option<Vec<(BlockId, Option<usize>)>> {
    let config = Config::new().dir(ROOT).persistent(SyncMode::OnFlush).shards(shards).sub_dirs(2);
    let config = config.memory(1 << 20).segment_size(64 << 10).pack_below(16 << 10);
    let mut process =
        Process::start(machine, config.max_get_size(u64::MAX).allow_lost_records(true), 0);
    let (opened, stopped) = (process.opened(), process.stopped());
    process.finish(async |engine| {
        unless_corrupt(opened.await)?;
        let mut blocks = Vec::new();
        for id in engine.list("").await.unwrap() {
            let size = engine.size(&id).await.unwrap().unwrap();
            unless_corrupt(engine.get_range(&id, size / 2..size.min(size / 2 + 1)).await);
            let len = unless_corrupt(engine.get(&id).await).map(|block| block.unwrap().len());
            assert!(len.is_none_or(|len| len as u64 == size));
            blocks.push((id, len));
        }
        let unreadable = blocks.iter().filter(|(_, len)| len.is_none()).count();
        assert_eq!(engine.verify(|_| ()).await.unwrap().damaged.len(), unreadable);
        unless_corrupt(engine.compact().await);
        stopped.await.unwrap();
        Some(blocks)
    })
}

#[track_caller]
fn unless_corrupt<T>(outcome: crate::Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Corrupt, "{error}")).ok()
}

/// A frame with a put, a put that is then removed, and one whose blob file is missing.
pub(super) fn seeds() -> Vec<Vec<u8>> {
    let mut records = Vec::new();
    for (counter, id) in (1..).zip(["a", "b", "b", "c"]) {
        let version = Serial { counter, ..SERIAL };
        let checksum = body::head_checksum(&[FILLER; 103], Seed { serial: version, ..SEED });
        let put = sample_put(Layout { size: 100, metadata_len: 3, packed: true }, checksum);
        let file = (id == "c").then_some(FileRef { name: version, table_checksum: 0 });
        let put = (counter != 3).then_some(Put { file, ..put });
        Record { put, ..Record::tombstone(id, version) }.encode(&mut records);
    }
    let headers = |kind: u8, head: [u32; 3]| {
        [&[kind], head.map(u32::to_le_bytes).as_flattened(), &[records.len() as u8], &records]
            .concat()
    };
    let frame = [headers(FRAME, [0, 3, 0]), vec![BODY], headers(FRAME, [0, 3, 0])].concat();
    vec![
        [&[1], &frame[..], &[BLANK]].concat(),
        [&[2], &frame[..], &headers(INDEX, [3, 1, 3])].concat(),
    ]
}
