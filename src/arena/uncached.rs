//! Copying past the processor's caches.

#![allow(unsafe_code)]

/// Copies `source` to `target`, which is as long, for a reader that is not this core, or not soon.
/// That spares fetching each line before it is overwritten, and the evicting of everything else.
#[cfg(target_arch = "x86_64")]
pub(crate) fn copy_uncached(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    // SAFETY: any bytes are a valid `__m128i`.
    let (head, words, tail) = unsafe { target.align_to_mut::<__m128i>() };
    let (first, rest) = source.split_at(head.len());
    let (middle, last) = rest.split_at(size_of_val(words));
    for (word, source) in words.iter_mut().zip(middle.as_chunks::<16>().0) {
        // SAFETY: both name 16 bytes, `word` is aligned, and the fence comes before any use.
        unsafe { _mm_stream_si128(word, _mm_loadu_si128(source.as_ptr().cast())) };
    }
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { _mm_sfence() };
    head.copy_from_slice(first);
    tail.copy_from_slice(last);
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn copy_uncached(target: &mut [u8], source: &[u8]) {
    target.copy_from_slice(source);
}
