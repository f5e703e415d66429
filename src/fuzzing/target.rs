//! What a fuzz target is made of.

/// A check that must hold for any input.
pub struct Target {
    /// What `fuzz/run` calls it.
    pub name: &'static str,
    /// Panics if the decoder has broken a promise.
    pub check: fn(&[u8]),
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Takes `N` bytes from the front of `input`, with zeros for any that it lacks.
pub(crate) fn take<const N: usize>(input: &mut &[u8]) -> [u8; N] {
    let (mut bytes, len) = ([0; N], N.min(input.len()));
    bytes[..len].copy_from_slice(&input[..len]);
    *input = &input[len..];
    bytes
}

/// Takes a byte, and then up to that many more.
pub(crate) fn take_counted<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let [len] = take(input);
    input.split_off(..input.len().min(len.into())).unwrap_or_default()
}
