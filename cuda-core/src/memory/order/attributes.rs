use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::arena::HeapSlot;
use crate::base::MemoryKind;

/// A resource's small fields, in one word. Stored apart, they stall the move of every new buffer.
#[derive(Debug)]
pub(super) struct Attributes(AtomicU64);

const PINNED: u64 = 1 << 32;
const MANAGED: u64 = 1 << 33;

#[derive(Clone, Copy)]
#[repr(u64)]
pub(super) enum Attribute {
    /// Its address has been given out, so the home stream may use it unseen.
    Exposed = 1 << 34,
    /// Some of its pages may have no fixed contents.
    Discarded = 1 << 35,
    /// It is only read from now on, by the streams among its tracker's readers.
    Frozen = 1 << 36,
    /// Some of its elements are not committed.
    Sparse = 1 << 37,
    /// A spill store has it, so no graph may.
    Spillable = 1 << 44,
}

impl Attributes {
    #[inline(always)]
    pub(super) fn new(kind: MemoryKind, heap: HeapSlot) -> Self {
        let kind = match kind {
            MemoryKind::Device => 0,
            MemoryKind::Pinned => PINNED,
            MemoryKind::Managed => MANAGED,
        };
        Self(AtomicU64::new(kind | u64::from(heap.to_bits())))
    }

    #[inline(always)]
    pub(super) fn kind(&self) -> MemoryKind {
        match self.0.load(Relaxed) & (PINNED | MANAGED) {
            0 => MemoryKind::Device,
            PINNED => MemoryKind::Pinned,
            _ => MemoryKind::Managed,
        }
    }

    /// The origin's heap that it is in, if any.
    pub(super) fn heap(&self) -> HeapSlot {
        HeapSlot::from_bits(self.0.load(Relaxed) as u32)
    }

    #[inline(always)]
    pub(super) fn has(&self, flag: Attribute) -> bool {
        self.0.load(Acquire) & flag as u64 != 0
    }

    #[inline]
    pub(super) fn set(&self, flag: Attribute, is_set: bool) {
        if is_set {
            self.0.fetch_or(flag as u64, AcqRel);
        } else {
            self.0.fetch_and(!(flag as u64), AcqRel);
        }
    }
}
