//! An arena's addresses come in regions by size, so that a small block that lives on pins no large ones' memory.

use crate::base::{KIB, MIB};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Region {
    /// Mapped a granule at a time, for scalars and the like.
    Tiny = 0,
    /// Mapped a granule at a time. It takes blocks of any size.
    Fine = 1,
    /// Mapped in larger chunks, for large blocks.
    Coarse = 2,
}

impl Region {
    /// In the order in which their idle chunks are released.
    pub(crate) const ALL: [Self; 3] = [Self::Coarse, Self::Fine, Self::Tiny];
    /// Each is at its own number.
    pub(crate) const FINEST_FIRST: [Self; 3] = [Self::Tiny, Self::Fine, Self::Coarse];
    /// Until the fine region has this much, it trades no memory with the coarse one while that is plentiful.
    /// So a workload that repeats is placed in the same way each time.
    pub(crate) const LARGE_FINE: u64 = 64 * MIB as u64;
    pub(crate) const LARGEST_TINY: u64 = 16 * KIB as u64;

    /// Where memory is mapped for a block of `size`. An arena with no tiny region has a `largest_tiny` of zero.
    #[inline(always)]
    pub(crate) fn of(size: u64, largest_tiny: u64) -> Self {
        Self::FINEST_FIRST[usize::from(size > largest_tiny) + usize::from(size > MIB as u64)]
    }

    /// Where its blocks may go, best first, if there are `fine_bytes` in the fine region.
    #[inline]
    pub(crate) fn and_spillover(self, fine_bytes: u64) -> &'static [Self] {
        match self {
            Self::Tiny => &[Self::Tiny],
            Self::Fine => &[Self::Fine],
            Self::Coarse if fine_bytes < Self::LARGE_FINE => &[Self::Coarse],
            Self::Coarse => &[Self::Coarse, Self::Fine],
        }
    }
}
