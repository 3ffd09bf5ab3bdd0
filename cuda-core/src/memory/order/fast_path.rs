use std::sync::atomic::{AtomicU64, Ordering};

use super::Use;
use crate::context::Generation;

/// The generation of the stream that may use a resource with no further ordering, if there is one.
///
/// Relaxed accesses suffice: what narrows it for a later use is ordered before that use by
/// the borrow that it needs.
#[derive(Debug)]
pub(super) struct FastPathStream(AtomicU64);

const NOBODY: u64 = 0;
/// Set beside the generation, which is even, when a write has more to do.
const READS_ONLY: u64 = 1;

fn encode(open_to: Option<(Generation, Use)>) -> u64 {
    match open_to {
        None => NOBODY,
        Some((stream, Use::Read)) => stream.to_bits() | READS_ONLY,
        Some((stream, Use::Write)) => stream.to_bits(),
    }
}

impl FastPathStream {
    #[inline(always)]
    pub(super) fn new(open_to: Option<(Generation, Use)>) -> Self {
        Self(AtomicU64::new(encode(open_to)))
    }

    pub(super) fn set(&self, open_to: Option<(Generation, Use)>) {
        self.0.store(encode(open_to), Ordering::Relaxed);
    }

    /// Until it is first set, it has the generation in which its resource was made.
    pub(super) fn generation(&self) -> Generation {
        Generation::from_bits(self.0.load(Ordering::Relaxed) & !READS_ONLY)
    }

    #[inline(always)]
    pub(super) fn admits(&self, stream: Generation, usage: Use) -> bool {
        let fast_path = self.0.load(Ordering::Relaxed);
        match usage {
            Use::Read => fast_path & !READS_ONLY == stream.to_bits(),
            Use::Write => fast_path == stream.to_bits(),
        }
    }
}
