//! Compiling, loading and launching kernels.

#[macro_use]
mod tools;

mod arguments;
#[cfg(feature = "compile-cache")]
mod cache;
mod compiling;
mod foreign;
mod geometry;
mod globals;
mod images;
mod installs;
mod lifetimes;
mod link_files;
mod linking;
mod loading;
mod locating;
mod probes;
mod scheduling;
mod stand_in;

use cuda_core::{ComputeCapability, ErrorKind, Result};

const HOPPER: ComputeCapability = ComputeCapability { major: 9, minor: 0 };

#[global_allocator]
static ALLOCATOR: cuda_test_utils::CountingAllocator = cuda_test_utils::CountingAllocator;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, phrases: &[&str]) {
    let error = outcome.expect_err("this should have been refused");
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "{phrase:?} is not in: {error}");
    }
}
