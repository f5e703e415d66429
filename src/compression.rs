//! The codecs, and the compressed form of a block's bytes.
//!
//! A block is compressed in chunks, so that a range can be read by itself. Its payload on disk is those
//! chunks end to end, and then a table of where each but the last ends. A chunk that does not shrink is
//! kept raw, which its length shows. The payload is checksummed like any other, before it gets here.

use std::cell::Cell;
use std::ops::Range;
use std::thread::LocalKey;

use bytes::{Buf, BufMut};
use zstd_safe::{CCtx, DCtx};

/// How much of a block is compressed at a time, and so the most that a chunk can expand to.
pub(crate) const CHUNK_BYTES: usize = 64 << 10;
const ENTRY_LEN: u64 = 8;

/// A chunk must shrink by this fraction to be worth decoding at every read.
const LEAST_GAIN_FRACTION: usize = 16;

/// Room for what either codec makes of a chunk, beyond an eighth more than the chunk. LZ4 needs its worst case.
const SLACK_BYTES: usize = 32;

/// Zstandard's own default.
const ZSTD_LEVEL: i32 = 3;

thread_local! {
    // Making one of these takes longer than a small block does.
    static ZSTD_ENCODER: Cell<Option<CCtx<'static>>> = const { Cell::new(None) };
    static ZSTD_DECODER: Cell<Option<DCtx<'static>>> = const { Cell::new(None) };
}

/// How a block's bytes are compressed on disk. Readers always get the original bytes, and need no setting.
///
/// ```
/// use blockyard::{Compression, Config, PutOptions, StorageLevel, blocking::Engine};
///
/// let config = Config::new().dir(std::env::temp_dir()).scratch().compression(Compression::Lz4);
/// let engine = Engine::open(config)?;
/// let smaller = PutOptions::new(StorageLevel::DiskOnly).compression(Compression::Zstd);
/// engine.put("log", "a line\n".repeat(100_000), smaller)?;
/// assert_eq!(engine.get_range("log", 70_000..70_006)?.unwrap().into_bytes(), "a line");
/// # Ok::<(), blockyard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// Not at all.
    #[default]
    None,
    /// With LZ4, which is the faster.
    Lz4,
    /// With Zstandard at level 3, which gives the smaller blocks.
    Zstd,
}

/// The numbers are those in a record's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Codec {
    Lz4 = 1,
    Zstd = 2,
}

impl Compression {
    pub(crate) fn codec(self) -> Option<Codec> {
        match self {
            Self::None => None,
            Self::Lz4 => Some(Codec::Lz4),
            Self::Zstd => Some(Codec::Zstd),
        }
    }
}

impl Codec {
    pub fn from_number(number: u8) -> Option<Self> {
        [Self::Lz4, Self::Zstd].into_iter().find(|&codec| codec as u8 == number)
    }

    /// The length of the result. `None` if there is no memory for the codec.
    fn encode(self, chunk: &[u8], out: &mut [u8]) -> Option<usize> {
        match self {
            Self::Lz4 => lz4_flex::block::compress_into(chunk, out).ok(),
            Self::Zstd => with_reused(&ZSTD_ENCODER, CCtx::try_create, |context| {
                context.compress(out, chunk, ZSTD_LEVEL).ok()
            }),
        }
    }

    /// The length of the result, if `chunk` is valid and fits in `out`.
    fn decode(self, chunk: &[u8], out: &mut [u8]) -> Option<usize> {
        match self {
            Self::Lz4 => lz4_flex::block::decompress_into(chunk, out).ok(),
            // This never fails to be made, since that would look like damage.
            Self::Zstd => with_reused(
                &ZSTD_DECODER,
                || Some(DCtx::create()),
                |context| context.decompress(out, chunk).ok(),
            ),
        }
    }
}

/// Runs `work` with this thread's context, or with a new one if the thread has none or is ending.
fn with_reused<T>(
    kept: &'static LocalKey<Cell<Option<T>>>,
    create: fn() -> Option<T>,
    work: impl FnOnce(&mut T) -> Option<usize>,
) -> Option<usize> {
    let mut context = kept.try_with(Cell::take).ok().flatten().or_else(create)?;
    let outcome = work(&mut context);
    let _ = kept.try_with(|kept| kept.set(Some(context)));
    outcome
}

/// What it takes to read a compressed payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Encoding {
    pub codec: Codec,
    /// The size of the block itself.
    pub size: u64,
}

impl Encoding {
    pub fn chunks(self) -> usize {
        (self.size as usize).div_ceil(CHUNK_BYTES)
    }

    /// Whether a payload of this length can hold the block.
    pub fn fits(self, payload_len: u64) -> bool {
        self.size > 0 && (self.table_len()..self.size + self.table_len()).contains(&payload_len)
    }

    /// The part of the payload that says where `chunks` lie.
    pub fn entries(self, chunks: &Range<usize>, payload_len: u64) -> Range<u64> {
        let entry = |number: usize| payload_len - self.table_len() + number as u64 * ENTRY_LEN;
        entry(chunks.start.saturating_sub(1))..entry(chunks.end).min(payload_len)
    }

    /// Where each of `chunks` starts in the payload and where the last ends, from their
    /// [`entries`](Self::entries). `None` if those are not valid.
    pub fn offsets(
        self,
        chunks: &Range<usize>,
        payload_len: u64,
        mut entries: impl Buf,
    ) -> Option<Vec<u64>> {
        let table = payload_len - self.table_len();
        let offset = |chunk| match chunk {
            0 => Some(0),
            end if end == self.chunks() => Some(table),
            _ => entries.try_get_u64_le().ok().filter(|&offset| offset < table),
        };
        let offsets: Vec<_> = (chunks.start..=chunks.end).map(offset).collect::<Option<_>>()?;
        let is_chunk = |pair: &[u64]| pair[0] < pair[1] && pair[1] - pair[0] <= CHUNK_BYTES as u64;
        offsets.windows(2).all(is_chunk).then_some(offsets)
    }

    /// Decodes the chunks that lie at `offsets`, from `stored`, which starts with the first. Each must
    /// fill exactly its part of `out`.
    pub fn decode(self, offsets: &[u64], mut stored: &[u8], out: &mut [u8]) -> Option<()> {
        for (pair, out) in offsets.windows(2).zip(out.chunks_mut(CHUNK_BYTES)) {
            let chunk = stored.split_off(..(pair[1] - pair[0]) as usize)?;
            if chunk.len() == out.len() {
                out.copy_from_slice(chunk);
            } else if self.codec.decode(chunk, out)? != out.len() {
                return None;
            }
        }
        Some(())
    }

    fn table_len(self) -> u64 {
        (self.chunks() as u64 - 1) * ENTRY_LEN
    }
}

/// A small block in its compressed form.
#[derive(Debug)]
pub(crate) struct Compressed {
    pub encoding: Encoding,
    pub payload: Vec<u8>,
}

/// `None` if the block would not shrink.
pub(crate) fn compress(codec: Codec, data: impl Buf) -> Option<Compressed> {
    let (mut encoder, is_one_piece) = (Encoder::new(codec), data.chunk().len() == data.remaining());
    let chunks = data.chunk().chunks(CHUNK_BYTES);
    if !is_one_piece {
        encoder.push(data);
    } else if !chunks.clone().all(looks_random) {
        chunks.for_each(|chunk| encoder.add_chunk(chunk));
    }
    let (payload, encoding) = encoder.finish();
    let encoding = encoding.filter(|it| (payload.len() as u64) < it.size)?;
    Some(Compressed { encoding, payload })
}

/// Compresses a block whose size need not be known.
pub(crate) struct Encoder {
    encoding: Encoding,
    /// The start of a chunk.
    partial: Vec<u8>,
    /// Where each chunk ends in the payload.
    ends: Vec<u64>,
    /// The end of the payload so far. The owner takes from its front.
    pub output: Vec<u8>,
}

impl Encoder {
    pub fn new(codec: Codec) -> Self {
        let (partial, ends, output) = Default::default();
        Self { encoding: Encoding { codec, size: 0 }, partial, ends, output }
    }

    pub fn push(&mut self, mut data: impl Buf) {
        while data.has_remaining() {
            if self.partial.is_empty() && data.chunk().len() >= CHUNK_BYTES {
                self.add_chunk(&data.chunk()[..CHUNK_BYTES]);
                data.advance(CHUNK_BYTES);
                continue;
            }
            self.partial.put((&mut data).take(CHUNK_BYTES - self.partial.len()));
            if self.partial.len() == CHUNK_BYTES {
                self.add_partial();
            }
        }
    }

    /// Counts `part` as the next bytes of the payload, if it is whole chunks that stay raw and can follow
    /// without a copy. The owner then stores it as it is.
    pub fn pass_raw(&mut self, part: &[u8]) -> bool {
        let is_raw = |chunk: &[u8]| chunk.len() == CHUNK_BYTES && looks_random(chunk);
        let passes = self.partial.is_empty()
            && self.output.is_empty()
            && part.chunks(CHUNK_BYTES).all(is_raw);
        if passes {
            part.chunks(CHUNK_BYTES).for_each(|chunk| self.count(chunk, CHUNK_BYTES));
        }
        passes
    }

    /// The rest of the payload. If no chunk has shrunk, the payload is the block itself, and has no encoding.
    pub fn finish(mut self) -> (Vec<u8>, Option<Encoding>) {
        if !self.partial.is_empty() {
            self.add_partial();
        }
        let has_shrunk = self.ends.pop().is_some_and(|end| end < self.encoding.size);
        if has_shrunk {
            self.ends.iter().for_each(|&end| self.output.put_u64_le(end));
        }
        (self.output, has_shrunk.then_some(self.encoding))
    }

    fn add_partial(&mut self) {
        let chunk = std::mem::take(&mut self.partial);
        self.add_chunk(&chunk);
    }

    fn add_chunk(&mut self, chunk: &[u8]) {
        let start = self.output.len();
        let mut encode = || {
            self.output.resize(start + chunk.len() + chunk.len() / 8 + SLACK_BYTES, 0);
            self.encoding.codec.encode(chunk, &mut self.output[start..])
        };
        let most = chunk.len() - chunk.len().div_ceil(LEAST_GAIN_FRACTION);
        let len = if looks_random(chunk) { None } else { encode().filter(|&len| len <= most) };
        self.output.truncate(start + len.unwrap_or(0));
        if len.is_none() {
            self.output.extend_from_slice(chunk);
        }
        self.count(chunk, self.output.len() - start);
    }

    fn count(&mut self, chunk: &[u8], stored_len: usize) {
        self.ends.push(self.ends.last().unwrap_or(&0) + stored_len as u64);
        self.encoding.size += chunk.len() as u64;
    }
}

/// Whether a sample says that a chunk will not shrink. A codec takes ten times as long to find that out.
fn looks_random(chunk: &[u8]) -> bool {
    /// The sample is this many spans of as many bytes.
    const SPANS: usize = 16;
    /// 256 random bytes have 162 different values, give or take 5.
    const LEAST_VALUES: usize = 148;
    /// Random bytes that repeat do shrink. One span is looked for this far on.
    const MAX_PERIOD: usize = 8 << 10;

    let Some(leeway @ 1..) = (chunk.len() / SPANS).checked_sub(SPANS) else { return false };
    let mut is_seen = [0u8; 256];
    for (number, part) in chunk.chunks_exact(leeway + SPANS).take(SPANS).enumerate() {
        // Uneven steps, so that records of a fixed size are not all sampled in the same field.
        let start = (number * 0x9e37 % 0x1_0000 * leeway) >> 16;
        part[start..][..SPANS].iter().for_each(|&byte| is_seen[usize::from(byte)] = 1);
    }
    let (span, later) = chunk[chunk.len() / 4..].split_at(SPANS);
    is_seen.iter().map(|&it| usize::from(it)).sum::<usize>() >= LEAST_VALUES
        && memchr::memmem::find(&later[..later.len().min(MAX_PERIOD)], span).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes
    }

    #[test]
    fn only_noise_that_does_not_repeat_looks_random() {
        for len in [4096, 10_000, CHUNK_BYTES] {
            let random = noise(100 * len).chunks(len).filter(|it| looks_random(it)).count();
            assert!(random >= 95, "{random} of 100");
            let half_zeros = |period| {
                let bytes = noise(len).into_iter().enumerate();
                Vec::from_iter(
                    bytes.map(|(at, byte)| if at % period < period / 2 { byte } else { 0 }),
                )
            };
            let repeated = |period| Vec::from_iter(noise(period).into_iter().cycle().take(len));
            for chunk in [half_zeros(512), half_zeros(len), repeated(251), repeated(2048)] {
                assert!(!looks_random(&chunk), "{len}");
            }
        }
    }

    #[test]
    fn a_chunk_must_expand_to_exactly_its_size() {
        for codec in [Codec::Lz4, Codec::Zstd] {
            let Compressed { encoding, payload } = compress(codec, &[7; 5000][..]).unwrap();
            let decode =
                |len| encoding.decode(&[0, payload.len() as u64], &payload, &mut vec![0; len]);
            assert_eq!([decode(4999), decode(5000), decode(5001)], [None, Some(()), None]);
        }
    }
}
