//! The fuzz target for compressed payloads.

use crate::compression::{CHUNK_BYTES, Codec, Encoding, compress};
use crate::fuzzing::target::take;

const MAX_BLOCK_BYTES: u32 = 1 << 19;

/// The input is a codec, a block's size, and a payload. Each chunk decodes to the same bytes alone as
/// with the others, and whatever its buffer held before. The payload also survives being compressed.
pub(super) fn check(mut input: &[u8]) {
    let ([number], size) = (take(&mut input), u32::from_le_bytes(take(&mut input)));
    let codec = Codec::from_number(number % 2 + 1).unwrap();
    if let Some(compressed) = compress(codec, input) {
        assert_eq!(decode_all(compressed.encoding, &compressed.payload).unwrap(), input);
    }
    let encoding = Encoding { codec, size: (size % MAX_BLOCK_BYTES).into() };
    if !encoding.fits(input.len() as u64) {
        return;
    }
    let whole = decode_all(encoding, input);
    for chunk in 0..encoding.chunks() {
        let alone = decode(encoding, input, chunk..chunk + 1, 0xff);
        if let Some(whole) = &whole {
            assert_eq!(alone.as_deref(), whole.chunks(CHUNK_BYTES).nth(chunk));
        }
    }
}

fn decode_all(encoding: Encoding, payload: &[u8]) -> Option<Vec<u8>> {
    decode(encoding, payload, 0..encoding.chunks(), 0)
}

fn decode(
    encoding: Encoding,
    payload: &[u8],
    chunks: std::ops::Range<usize>,
    filler: u8,
) -> Option<Vec<u8>> {
    let len = payload.len() as u64;
    let entries = encoding.entries(&chunks, len);
    let entries = &payload[entries.start as usize..entries.end as usize];
    let offsets = encoding.offsets(&chunks, len, entries)?;
    let end = (chunks.end * CHUNK_BYTES).min(encoding.size as usize);
    let mut out = vec![filler; end - chunks.start * CHUNK_BYTES];
    encoding.decode(&offsets, &payload[offsets[0] as usize..], &mut out).map(|()| out)
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let seed = |codec: Codec, lines| {
        let block = "a line of text\n".repeat(lines);
        let payload = compress(codec, block.as_bytes()).unwrap().payload;
        [&[codec as u8 - 1], &(block.len() as u32).to_le_bytes()[..], &payload].concat()
    };
    [Codec::Lz4, Codec::Zstd].into_iter().flat_map(|it| [seed(it, 20), seed(it, 10_000)]).collect()
}
