//! Pinned memory, and every way of moving data.

mod batch;
mod failures;
mod hints;
mod many;
mod overlap;
mod pinned_cache;
mod pinning;
mod pitched;
mod read_only;
mod slices;
mod threads;
mod turns;

use cuda_core::{Error, ErrorKind};

#[global_allocator]
static HEAP: cuda_test_utils::CountingAllocator = cuda_test_utils::CountingAllocator;

/// Bytes whose period is a prime, so that a misplaced chunk shows. Quick in a debug build.
fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut period = vec![0; len.min(65_521)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(65_521));
    bytes.truncate(len);
    bytes
}

#[track_caller]
fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len());
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{} bytes differ, first at {at:?}", found.len());
    }
}

#[track_caller]
fn assert_invalid(error: Error, words: &str) {
    assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}
