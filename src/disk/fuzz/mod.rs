//! Fuzz targets for the format. Each computes the checksums itself, to reach what lies behind them.

mod compressed;
mod segment;

use bytes::BufMut;

use super::format::body::{self, CHUNK, Layout};
use super::format::manifest::{Manifest, Member};
use super::format::names::{self, MarkerState, SegmentName};
use super::format::page::{CAPACITY, Catalog, Head, Kind};
use super::format::{Extension, FileRef, Namespace, Put, Record, Seed, Serial, journal};
use super::index::{Location, Name, unpack};
use crate::arena::PAGE;
use crate::compression::{Codec, Encoding};
use crate::fuzzing::target::{Target, take, take_counted};
use crate::limits::{MAX_BLOCK_BYTES, MAX_ID_BYTES, MAX_METADATA_BYTES};
use crate::{BlockId, BlockKind, StorageLevel};

pub(crate) const TARGETS: &[Target] = &[
    Target { name: "records", check: records, seeds: || vec![sample_records()] },
    Target { name: "page", check: page, seeds: page_seeds },
    Target { name: "body", check: body, seeds: body_seeds },
    Target { name: "compressed", check: compressed::check, seeds: compressed::seeds },
    Target { name: "manifest", check: manifest, seeds: manifest_seeds },
    Target { name: "journal", check: journal, seeds: journal_seeds },
    Target { name: "file_names", check: file_names, seeds: file_name_seeds },
    Target { name: "ids", check: ids, seeds: id_seeds },
    Target { name: "segment", check: segment::check, seeds: segment::seeds },
];

const SERIAL: Serial = Serial { epoch: 1, counter: 9 };
const SEED: Seed = Seed { store: 7, serial: SERIAL };

/// What decodes is within the limits, and survives the index in memory and the one on disk.
fn records(input: &[u8]) {
    let decoded = Vec::from_iter(Record::decode_all(input).flatten());
    let mut catalog = Catalog::default();
    for record in &decoded {
        assert!((1..=MAX_ID_BYTES).contains(&record.id.len()));
        assert_eq!(catalog.push(record).len(), record.encoded_len());
        assert!(record.footprint() > record.body_len() as u64);
        let Some(put) = &record.put else { continue };
        assert!(put.block_size() <= MAX_BLOCK_BYTES);
        assert!(usize::from(put.metadata_len) <= MAX_METADATA_BYTES || put.extension.is_some());
        let location = Location::new(record, 0, put);
        assert_eq!((location.version, location.extension()), (record.version, put.extension));
        assert_eq!(location.encoded(Location::decode), location);
        assert_eq!(location.footprint(record.id), record.footprint());
        assert_eq!((location.layout(), location.level()), (put.layout(), put.level));
    }
    let mut index = vec![0xaa; catalog.index_len()];
    catalog.write_index(&mut index, 5, 0, SEED);
    let pages =
        index.chunks(PAGE).zip(5..).map(|(page, at)| Head::parse(page, at, SEED).unwrap().1);
    assert!(pages.flat_map(Record::decode_all).eq(decoded.into_iter().map(Some)));
}

/// Each version that a journal gives has its own entry there.
fn journal(input: &[u8]) {
    for version in journal::decode(input, SEED.store, 1).unwrap_or_default() {
        let entry = journal::encode_entry(version, SEED.store);
        assert!(input[journal::HEADER_LEN..].chunks(entry.len()).any(|it| it == entry));
    }
}

fn journal_seeds() -> Vec<Vec<u8>> {
    let header = journal::Header { capacity: 2, needs_cache: Some(1) }.encode(SEED.store);
    vec![
        [&header[..], &journal::encode_entry(SERIAL, SEED.store), &[0; journal::ENTRY_LEN]]
            .concat(),
    ]
}

fn sample_put(layout: Layout, checksum: u32) -> Put {
    Put {
        offset: PAGE as u32,
        size: layout.size,
        metadata_len: layout.metadata_len as u16,
        checksum,
        level: StorageLevel::DiskOnly,
        file: None,
        expires_at: None,
        extension: None,
    }
}

fn sample_records() -> Vec<u8> {
    let packed = sample_put(Layout { size: 100, metadata_len: 3, packed: true }, 0);
    let file = Some(FileRef { name: SERIAL, table_checksum: 0 });
    let encoding = Some(Encoding { codec: Codec::Lz4, size: 1 << 31 });
    let extension = Some(Extension { is_protected: true, has_shape: true, encoding });
    let filed = Put { file, extension, expires_at: Some(1 << 41), size: 1 << 30, ..packed };
    let mut bytes = Vec::new();
    for (id, put) in [("é", None), ("rdd_1_2", Some(packed)), (&"x".repeat(1000), Some(filed))] {
        let record = Record { put, ..Record::tombstone(id, SERIAL) };
        Record { is_short: record.can_be_short(), ..record }.encode(&mut bytes);
    }
    bytes
}

/// The input is a page's number, and then the page from after its checksum.
fn page(mut input: &[u8]) {
    let number = u32::from_le_bytes(take(&mut input));
    let checked: [u8; PAGE - 8] = take(&mut input);
    let checksum = SEED.checksum(number.into(), &checked).to_le_bytes();
    let page = [b"BYpg", &checksum[..], &checked].concat();
    let Some((head, records)) = Head::parse(&page, number, SEED) else { return };
    assert!(head.first <= number && u64::from(number) < head.end() && records.len() <= CAPACITY);
    assert_eq!(Head::parse(&page, number ^ 1, SEED), None);

    let mut resealed = page.clone();
    head.seal(&mut resealed, number, records.len(), SEED);
    assert_eq!(resealed[8..28 + records.len()], page[8..28 + records.len()]);
    assert_eq!(Head::parse(&resealed, number, SEED), Some((head, records)));
}

fn page_seeds() -> Vec<Vec<u8>> {
    let seed = |kind| {
        let mut page = vec![1; PAGE];
        Head { kind, first: 3, pages: 2, durable: 1 }.seal(&mut page, 4, 10, SEED);
        [&4u32.to_le_bytes()[..], &page[8..40]].concat()
    };
    vec![seed(Kind::Frame), seed(Kind::Index)]
}

/// A body passes as it was written, and fails with any one byte changed.
fn body(mut input: &[u8]) {
    let [size, at] = [(); 2].map(|()| u32::from_le_bytes(take(&mut input)) as usize);
    let ([flags, change], metadata) = (take(&mut input), take_counted(&mut input));
    let size = size % (3 * CHUNK + 2);
    let data = &[input, b"-"].concat().repeat(size / (input.len() + 1) + 1)[..size];
    let layout = Layout { size: size as u64, metadata_len: metadata.len(), packed: flags & 1 == 0 };
    let mut bytes = vec![0; layout.len()];
    let put = if layout.packed {
        sample_put(layout, layout.write_packed(&mut bytes, data, metadata, SEED))
    } else {
        let crcs = Vec::from_iter(body::chunk_crcs(data));
        let (checksum, table_checksum) = layout.write_filed(&mut bytes, &crcs, metadata, SEED);
        Put { file: Some(FileRef { name: SERIAL, table_checksum }), ..sample_put(layout, checksum) }
    };
    assert!(put.matches(&bytes, SEED));
    assert!(!put.matches(&bytes, Seed { store: 8, ..SEED }));
    assert_eq!(&bytes[layout.metadata()], metadata);
    if layout.has_table() && size > 0 {
        let (table, mut damaged) = (&bytes[layout.table()], data.to_vec());
        assert_eq!(body::first_bad_chunk(data, table, 0, SEED), None);
        damaged[at % size] ^= change.max(1);
        assert_eq!(body::first_bad_chunk(&damaged, table, 0, SEED), Some(at % size / CHUNK));
    }
    if let Some(at) = at.checked_rem(bytes.len()) {
        bytes[at] ^= change.max(1);
        assert!(!put.matches(&bytes, SEED), "byte {at} of {layout:?}");
    }
}

fn body_seeds() -> Vec<Vec<u8>> {
    let seed = |size: usize, flags| {
        [&(size as u32).to_le_bytes()[..], &[9, 0, 0, 0, flags, 1], b"\x04metadata"].concat()
    };
    vec![seed(10, 0), seed(CHUNK + 1, 0), seed(2 * CHUNK, 1)]
}

/// The input is tried as a manifest, and as what the envelope holds.
fn manifest(input: &[u8]) {
    let mut enveloped = b"BYstore\0".to_vec();
    enveloped.put_u32_le(input.len() as u32);
    enveloped.put_u32_le(crc_fast::crc32_iscsi(input));
    enveloped.put_slice(input);
    for bytes in [input, &enveloped] {
        if let Ok(manifest) = Manifest::decode(bytes) {
            // Any byte but 0 says that a cache is running, and version 1 may lack its last fields.
            let (encoded, unsure) = (manifest.encode(), if manifest.format == 1 { 8 } else { 5 });
            assert!(bytes[16..].starts_with(&encoded[16..encoded.len() - unsure]));
            assert_eq!(Manifest::decode(&encoded), Ok(manifest));
        }
    }
}

fn sample_manifest() -> Manifest {
    let members = vec![Member { dir: 2, path: "/a".into() }];
    let (eras, cache) = Default::default();
    Manifest { format: 2, store: SEED.store, dir: 2, epoch: SERIAL.epoch, members, eras, cache }
}

fn manifest_seeds() -> Vec<Vec<u8>> {
    let bytes = sample_manifest().encode();
    vec![bytes[16..].to_vec(), bytes]
}

/// Only our own spelling parses, and an id that is taken for a file name stays in its folder.
fn file_names(input: &[u8]) {
    let name = &*String::from_utf8_lossy(input);
    if let Some(segment) = SegmentName::parse(name) {
        assert!(segment.to_string() == name && segment.shard < segment.shards);
    }
    if let Some((segment, marker_state)) = MarkerState::parse_entry(name) {
        assert_eq!(marker_state.entry(segment), name);
    }
    if let Some(serial) = names::parse_blob_file(name) {
        assert!(names::blob_file(serial) == name && !names::is_safe_file_name(name));
    }
    if !name.is_empty() && names::is_safe_file_name(name) {
        let path = std::path::Path::new("/slot").join(name);
        assert_eq!(
            (path.parent(), path.file_name()),
            (Some("/slot".as_ref()), Some(name.as_ref()))
        );
    }
}

fn file_name_seeds() -> Vec<Vec<u8>> {
    let segment = SegmentName { serial: SERIAL, slots: 64, shard: 1, shards: 2 };
    let names = [segment.to_string(), MarkerState::Sealed.entry(segment), names::blob_file(SERIAL)];
    names.map(String::into_bytes).into()
}

/// An id comes back from its key, so no two share one, and from the fields of its kind.
fn ids(input: &[u8]) {
    let name = &*String::from_utf8_lossy(input);
    let Ok(id) = BlockId::new(name) else {
        return assert!(name.is_empty() || name.len() > MAX_ID_BYTES);
    };
    for namespace in [Namespace::User, Namespace::Internal] {
        let mut printed = String::new();
        let unpacked = Name { namespace, id: name }.with_key(|key| unpack(key, "", &mut printed));
        assert_eq!(unpacked.map(|it| (it.namespace, it.id)), Some((namespace, name)));
    }
    let printed = match id.kind() {
        BlockKind::Rdd { rdd, partition } => format!("rdd_{rdd}_{partition}"),
        BlockKind::Shuffle { shuffle: s, map, reduce } => format!("shuffle_{s}_{map}_{reduce}"),
        BlockKind::ShuffleData { shuffle: s, map, reduce: r } => {
            format!("shuffle_{s}_{map}_{r}.data")
        }
        BlockKind::ShuffleIndex { shuffle: s, map, reduce: r } => {
            format!("shuffle_{s}_{map}_{r}.index")
        }
        BlockKind::Broadcast { broadcast, field: "" } => format!("broadcast_{broadcast}"),
        BlockKind::Broadcast { broadcast, field } => format!("broadcast_{broadcast}_{field}"),
        BlockKind::TaskResult { task } => format!("taskresult_{task}"),
        BlockKind::Stream { stream, number } => format!("input-{stream}-{number}"),
        BlockKind::TempLocal { uuid } => format!("temp_local_{uuid}"),
        BlockKind::TempShuffle { uuid } => format!("temp_shuffle_{uuid}"),
        BlockKind::Test { name } => format!("test_{name}"),
        BlockKind::Plain => id.to_string(),
    };
    assert_eq!(printed, name);
}

fn id_seeds() -> Vec<Vec<u8>> {
    let names = "rdd_2147483647_10 shuffle_1_9223372036854775807_3.data shuffle_12_345_6789.index \
                 broadcast_7_piece12 taskresult_123456 input-3-1798215280000 test_é \
                 temp_local_0b5e7a1c-52f1-4c3e-9d0a-6f3b8e2d4a17";
    names.split(' ').map(Vec::from).collect()
}
