//! Sizes as people type them.

use bytesize::ByteSize;

use crate::{Error, Result};

/// Reads a size as configuration files and the command line do, with the units of coreutils in any
/// letter case: `K` and `KiB` are 1,024 bytes, and `KB` is 1,000.
///
/// ```
/// assert_eq!(blockyard::parse_size("64M")?, 64 << 20);
/// assert_eq!(blockyard::parse_size("1.5 GB")?, 1_500_000_000);
/// # Ok::<(), blockyard::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<u64> {
    let mut spelled = text.trim().to_ascii_lowercase();
    if spelled.ends_with(['k', 'm', 'g', 't', 'p', 'e']) {
        spelled.push_str("ib");
    }
    let fault = match spelled.parse() {
        // The parser saturates.
        Ok(ByteSize(u64::MAX)) => "is too large",
        Ok(ByteSize(bytes)) => return Ok(bytes),
        Err(_) => "is not a size, such as 4096, 64MiB or 1.5GB",
    };
    Err(Error::invalid_input(format!("{text:?} {fault}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_the_units_of_coreutils() {
        for text in ["64MiB", "64mib", "64MIB", " 64 MiB ", "64m", "64M", "64Mi", "67108864"] {
            assert_eq!(parse_size(text).unwrap(), 64 << 20, "{text}");
        }
        assert_eq!(parse_size("1.5gb").unwrap(), 1_500_000_000);
        for text in
            ["", "lots", "-1", "MiB", "1,5G", "64XB", "1e9", "99999999999999999999999", "99EiB"]
        {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
