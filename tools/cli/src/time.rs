//! Times as people type them.

use std::time::Duration;

/// More could spell a sum that makes the parser panic.
const MAX_DIGITS: usize = 18;

/// A time with its unit, such as "200ms" or "1.5s".
pub fn parse(text: &str) -> Option<Duration> {
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    // "1M" is a month to the parser, and a minute to anyone who types it here.
    let text = text.trim().to_ascii_lowercase();
    (digits <= MAX_DIGITS).then(|| humantime::parse_duration(&text).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_does_not_matter_and_an_overflow_is_refused() {
        assert_eq!(parse(" 1M 30S "), Some(Duration::from_secs(90)));
        assert_eq!(parse("18446744073709551615s 1000ms"), None);
    }
}
