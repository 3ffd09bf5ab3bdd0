//! Tells memory from before a discard from memory made since, at no cost to either.
//!
//! A buffer remembers the generation of the stream that may use it unchecked. A discard takes a
//! generation of its own, and then gives a later one to each stream that has used the memory. Their
//! buffers miss the fast path once, and the slow path compares the two.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// Unique in the process, and rising. It is even, so that a buffer can keep a flag beside it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Generation(u64);

impl Generation {
    pub(super) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(2);
        Self(NEXT.fetch_add(2, Relaxed))
    }

    #[inline(always)]
    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// By default it is before every generation.
#[derive(Debug, Default)]
pub(super) struct AtomicGeneration(AtomicU64);

impl AtomicGeneration {
    pub(super) fn next() -> Self {
        Self(AtomicU64::new(Generation::next().0))
    }

    #[inline(always)]
    pub(super) fn get(&self) -> Generation {
        Generation(self.0.load(Acquire))
    }

    pub(super) fn advance(&self) {
        self.0.fetch_max(Generation::next().0, AcqRel);
    }
}
