//! The host's copy between a slice and a pinned chunk.
//!
//! An ordinary store first fetches the cache line that it overwrites. The C library avoids that for
//! large copies, but sees only one chunk at a time, so the choice is made here for the whole transfer.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use crate::base::{Error, ErrorKind, KIB, MIB, Result};

/// Where a copy leaves its bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stores {
    Cached,
    /// Straight in memory, where the processor can do so.
    Streamed,
}

impl Stores {
    /// Only the device reads the chunks, so the cache helps just the smallest.
    pub(super) fn for_upload(bytes: usize) -> Self {
        if bytes < 64 * KIB { Self::Cached } else { Self::Streamed }
    }

    /// The caller reads the target next, and is faster for as much as the cache can hold.
    pub(super) fn for_download(bytes: usize) -> Self {
        if bytes < 16 * MIB { Self::Cached } else { Self::Streamed }
    }

    /// # Safety
    /// `from` is readable and initialised for as many bytes as `to` has, and apart from it.
    pub(super) unsafe fn copy(self, from: *const u8, to: &mut [MaybeUninit<u8>]) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streamed && is_x86_feature_detected!("avx") {
            // SAFETY: the processor has AVX, and the caller vouches for the rest.
            return unsafe { stream(from, to) };
        }
        // SAFETY: the caller vouches for the source.
        unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr().cast(), to.len()) };
    }
}

/// # Safety
/// As for [`Stores::copy`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(from: *const u8, to: &mut [MaybeUninit<u8>]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    /// A line that is only partly streamed costs more than an ordinary store.
    #[repr(C, align(64))]
    struct CacheLine([MaybeUninit<__m256i>; 2]);

    let bytes = to.len();
    // SAFETY: both types allow any contents.
    let (head, lines, tail) = unsafe { to.align_to_mut::<CacheLine>() };
    // SAFETY: each part is read at its own offset in the source, and the streamed stores are
    // aligned. The fence puts them before any later access, the device's included.
    unsafe {
        let mut next = from.add(head.len()).cast::<[__m256i; 2]>();
        for CacheLine([low, high]) in lines {
            let halves = next.read_unaligned();
            _mm256_stream_si256(low.as_mut_ptr(), halves[0]);
            _mm256_stream_si256(high.as_mut_ptr(), halves[1]);
            next = next.add(1);
        }
        _mm_sfence();
        Stores::Cached.copy(from, head);
        Stores::Cached.copy(from.add(bytes - tail.len()), tail);
    }
}

/// An empty vector whose pages are untouched, so that the threads that fill it share the faults.
pub(crate) fn with_room_for<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|_| {
        let message =
            format!("the host has no memory for {len} elements of {} bytes", size_of::<T>());
        Error::of(ErrorKind::OutOfMemory, message)
    })?;
    #[cfg(target_os = "linux")]
    prefer_huge_pages(vector.spare_capacity_mut());
    Ok(vector)
}

#[cfg(target_os = "linux")]
pub(super) const HUGE_PAGE: usize = 2 * MIB;

/// A fault for every 4 KiB would cost several times the copy.
#[cfg(target_os = "linux")]
pub(super) fn prefer_huge_pages<T>(memory: &mut [MaybeUninit<T>]) {
    let start = memory.as_mut_ptr().cast::<u8>();
    let bytes = size_of_val(memory);
    let skipped = start.align_offset(HUGE_PAGE);
    let whole = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        let advice = rustix::mm::Advice::LinuxHugepage;
        // SAFETY: the range lies in the slice, and this advice changes no contents. A system
        // without huge pages refuses it, which is harmless.
        _ = unsafe { rustix::mm::madvise(start.add(skipped).cast(), whole, advice) };
    }
}
