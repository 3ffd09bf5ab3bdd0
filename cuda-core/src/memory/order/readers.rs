//! The streams that may read a frozen resource with no further ordering.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::context::Generation;

/// A cache: a stream that has lost its place takes the tracker's lock once more. Generations are handed
/// out in order, so streams that were made at about the same time never share one.
#[derive(Debug)]
pub(super) struct Readers([AtomicU64; 256]);

impl Readers {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self([const { AtomicU64::new(0) }; 256]))
    }

    #[inline]
    fn place(&self, stream: Generation) -> &AtomicU64 {
        &self.0[(stream.to_bits() / 2) as usize % self.0.len()]
    }

    #[inline]
    pub(super) fn contains(&self, stream: Generation) -> bool {
        self.place(stream).load(Acquire) == stream.to_bits()
    }

    /// The stream has waited for the last write, and the free will wait for all that it is given.
    pub(super) fn insert(&self, stream: Generation) {
        self.place(stream).store(stream.to_bits(), Release);
    }
}
