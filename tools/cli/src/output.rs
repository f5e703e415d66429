//! Data to stdout, messages to stderr, and text that is safe to show on either.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use comfy_table::{CellAlignment, Table, presets};

use crate::stdio::Blocking;

/// Standard output without line buffering, whose errors say that it was stdout that failed.
pub struct Stdout;

#[derive(Debug)]
struct StdoutError(io::Error);

/// The caller must flush it, or a failed write goes unnoticed.
pub fn stdout() -> BufWriter<Stdout> {
    BufWriter::new(Stdout)
}

impl Write for Stdout {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Blocking(io::stdout()).write(data).map_err(stdout_error)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The error for a failed write to stdout.
pub fn stdout_error(cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), StdoutError(cause))
}

impl Display for StdoutError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot write to stdout: {}", self.0)
    }
}

impl std::error::Error for StdoutError {}

/// Writes `text` and a newline to stdout.
pub fn print(text: impl Display) -> io::Result<()> {
    let mut out = stdout();
    writeln!(out, "{text}")?;
    out.flush()
}

/// Writes a message to stderr. Unlike `eprintln!`, it does not panic if nobody is listening.
pub fn tell(message: impl Display) {
    let _ = Blocking(io::stderr().lock()).write_all(format!("blockyard: {message}\n").as_bytes());
}

/// Whether the reader of our output has had enough, as `head` does. Any other broken pipe is a failure.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<io::Error>().and_then(|it| it.get_ref()?.downcast_ref());
    error.is_some_and(|StdoutError(cause)| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// `text` itself if it is harmless, and otherwise quoted and escaped. Text that starts with a quote
/// is quoted too, so that no two texts look the same.
pub fn printable(text: &str) -> Cow<'_, str> {
    if text.starts_with('"') || text.chars().any(steers_terminal) {
        format!("{text:?}").into()
    } else {
        text.into()
    }
}

/// The same JSON, with escapes for the characters that serde_json leaves and a terminal would act on.
pub fn printable_json(json: impl Display) -> String {
    let mut escaped = String::new();
    for c in json.to_string().chars() {
        match c != '\n' && steers_terminal(c) {
            true => escaped += &format!("\\u{:04x}", u32::from(c)),
            false => escaped.push(c),
        }
    }
    escaped
}

/// Whether it is a control character, or breaks or reorders lines.
fn steers_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// [`printable`] for a path.
pub fn printable_path(path: &Path) -> Cow<'_, str> {
    path.to_str().map_or_else(|| format!("{path:?}").into(), printable)
}

/// "1 block", "2 blocks".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Lays out rows with the first column on the left, and the others on the right, as numbers go.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if index > 0 {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_stdout_may_break_quietly() {
        let broken = || io::Error::from(io::ErrorKind::BrokenPipe);
        assert!(is_closed_pipe(&anyhow::Error::from(stdout_error(broken())).context("get")));
        assert!(!is_closed_pipe(&broken().into()));
    }

    #[test]
    fn only_text_that_could_mislead_is_quoted() {
        for plain in ["a b/c.txt", r"back\slash", "it's \"so\"", "cafe\u{301} 日本語"] {
            assert_eq!(printable(plain), plain);
        }
        for (text, shown) in [
            ("a\nb", r#""a\nb""#),
            ("\u{1b}[2J", r#""\u{1b}[2J""#),
            ("\u{9b}2J", r#""\u{9b}2J""#),
            ("\u{202e}txt.exe", r#""\u{202e}txt.exe""#),
            (r#""a\nb""#, r#""\"a\\nb\"""#),
        ] {
            assert_eq!(printable(text), shown);
        }
    }
}
