//! A trace as text: a key on each line, and perhaps a size. `tools/compare` reads traces with this too.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};

const MAX_LINE_BYTES: u64 = 4096;
const MAX_REQUESTS: usize = 200_000_000;
const MAX_BLOCK_BYTES: u64 = 256 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    /// Keys are numbered as they first appear. Each request is a key and a size.
    pub requests: Vec<(u32, u32)>,
    pub keys: usize,
    /// The size of all keys together, each as it was first asked for.
    pub footprint: u64,
}

impl Trace {
    /// A line without a size asks for `default_size` bytes.
    pub fn read(mut text: impl BufRead, default_size: u64) -> Result<Self> {
        let (mut trace, mut numbers) = (Self::default(), HashMap::<Box<[u8]>, u32>::new());
        let (mut line, mut may_be_header) = (Vec::new(), true);
        for number in 1_u64.. {
            line.clear();
            if text.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            let at_line = || format!("line {number}");
            let [Some(key), size] = fields(&line).with_context(at_line)? else { continue };
            let is_name = |it: &[u8]| it.first().is_some_and(u8::is_ascii_alphabetic);
            if std::mem::take(&mut may_be_header)
                && size.map_or(key.eq_ignore_ascii_case(b"key"), is_name)
            {
                continue;
            }
            let size = size.map_or(Ok(default_size), parse_size).with_context(at_line)?;
            ensure!(size <= MAX_BLOCK_BYTES, "line {number}: a block may have up to 256 MiB");
            ensure!(trace.requests.len() < MAX_REQUESTS, "it has over {MAX_REQUESTS} requests");
            let key = numbers.get(key).copied().unwrap_or_else(|| {
                numbers.insert(key.into(), trace.keys as u32);
                (trace.keys, trace.footprint) = (trace.keys + 1, trace.footprint + size);
                trace.keys as u32 - 1
            });
            trace.requests.push((key, size as u32));
        }
        ensure!(!trace.requests.is_empty(), "it has no requests");
        Ok(trace)
    }

    pub fn bytes(&self) -> u64 {
        self.requests.iter().map(|&(_, size)| u64::from(size)).sum()
    }

    /// Bytes that no device could compress, as many as the largest request has.
    pub fn contents(&self) -> blockyard::Bytes {
        let mut bytes = vec![0; self.requests.iter().map(|it| it.1).max().unwrap_or(0) as usize];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes.into()
    }
}

/// A line's key and size. A blank line or a comment has neither.
fn fields(line: &[u8]) -> Result<[Option<&[u8]>; 2]> {
    ensure!(!line.contains(&0), "this is binary or UTF-16; decompress it, or save it as UTF-8");
    let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    ensure!(!text.contains(&b'\r'), "its lines end in CR alone; save it with LF or CRLF");
    ensure!(line.len() as u64 <= MAX_LINE_BYTES, "it is longer than {MAX_LINE_BYTES} bytes");
    ensure!(!matches!(text, [b',' | b';', .., b'0'..=b'9']), "it has a size and no key");
    let fields = text.split(|byte| b" \t,;".contains(byte)).filter(|field| !field.is_empty());
    let mut fields =
        fields.map(|it| it.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\"")).unwrap_or(it));
    match (fields.next(), fields.next(), fields.next()) {
        _ if text.starts_with(b"#") => Ok([None; 2]),
        (key, size, None) => Ok([key, size]),
        _ => bail!("it has more than two fields; a line is a key, and perhaps its size"),
    }
}

fn parse_size(field: &[u8]) -> Result<u64> {
    blockyard::parse_size(&String::from_utf8_lossy(field)).context("its second field is no size")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_reads_the_same_however_it_was_saved() {
        let clean = Trace { requests: vec![(0, 9), (1, 2048), (0, 9)], keys: 2, footprint: 2057 };
        for text in [
            "a\nb 2048\na",
            "\u{feff}a\r\n\r\n# a comment, of many words\r\n b\t2KiB \r\na,\r\n",
            "Key,Size\na,9\n\"b\";\"2048\"\n\"a\",9\n",
            "key\na\nb, 2048\na\n",
        ] {
            assert_eq!(Trace::read(text.as_bytes(), 9).unwrap(), clean, "{text:?}");
        }
    }

    #[test]
    fn anything_else_is_refused_with_its_line() {
        for (text, cause) in [
            ("a\nb c", "line 2: its second field is no size"),
            ("a 1 2", "line 1: it has more than two fields"),
            (",12", "a size and no key"),
            ("a 1GiB", "line 1: a block may have"),
            ("a\0", "binary or UTF-16"),
            ("1\r2\r", "CR alone"),
            (&"a".repeat(5000), "longer than 4096"),
            ("# nothing\n", "no requests"),
        ] {
            let message = format!("{:#}", Trace::read(text.as_bytes(), 9).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }
}
