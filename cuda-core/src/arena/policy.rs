//! How much to map, to reserve and to lend at a time.

use std::sync::Arc;
use std::time::Duration;

use super::Region;
use super::cap::SharedCap;
use crate::context::most_run_ahead;
use crate::fit::{Span, length};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Policy {
    /// The driver maps multiples of this.
    pub(super) granularity: u64,
    pub(super) cap: Arc<SharedCap>,
    pub(super) device_memory: usize,
    /// As the user gave it.
    pub(super) chunk_size: Option<usize>,
    pub(super) max_wait: Duration,
}

impl Policy {
    /// A chunk costs about the same whatever its size, but one live byte pins all of it. With
    /// this many to the limit, a few dozen partly used ones waste under 1%.
    const CHUNKS_IN_LIMIT: u64 = 2048;
    /// As large as those of the driver's pools.
    const LARGEST_CHUNK: u64 = 32 * MIB;
    /// A region maps ahead by this fraction of what it has, up to one chunk.
    const AHEAD_DIVISOR: u64 = 128;
    /// The driver packs smaller reservations together, where they cannot be extended.
    pub(super) const RESERVATION_UNIT: u64 = 32 * MIB;
    /// Idle memory is not worth mapping anew until there is this much.
    const LEAST_SLACK: u64 = 64 * MIB;
    /// While memory is plentiful, a heap keeps smaller holes between its live blocks.
    pub(super) const USEFUL_HOLE: u64 = 32 * KIB;
    /// Under a lower limit, a granule for tiny blocks alone would cost more than it saves.
    const LEAST_LIMIT_FOR_TINY: u64 = 256 * MIB;
    /// Before mapping this much, the device is asked whether it has it.
    pub(super) const WORTH_ASKING: u64 = 256 * MIB;

    /// The most memory that the arena could hold: its cap, or the whole device.
    #[inline]
    pub(super) fn limit(&self) -> u64 {
        self.cap.limit().min(self.device_memory) as u64
    }

    /// See [`Region::of`].
    #[inline]
    pub(super) fn largest_tiny(&self) -> u64 {
        if self.limit() >= Self::LEAST_LIMIT_FOR_TINY { Region::LARGEST_TINY } else { 0 }
    }

    /// How much a stream may have dropped and in use elsewhere before it waits for the oldest. With a
    /// cap, that alone is the bound.
    pub(super) fn most_run_ahead(&self) -> u64 {
        if self.cap.limit() < self.device_memory {
            u64::MAX
        } else {
            most_run_ahead(self.device_memory) as u64
        }
    }

    /// The reserve up to which threads that contend keep their free blocks to themselves.
    pub(super) fn generous_reserve(&self, peak_live: u64) -> u64 {
        (8 * peak_live + 256 * MIB).min(u64::midpoint(peak_live, self.limit()))
    }

    fn chunk(&self, region: Region) -> u64 {
        if region != Region::Coarse {
            return self.granularity;
        }
        let usual = (self.limit() / Self::CHUNKS_IN_LIMIT).min(Self::LARGEST_CHUNK);
        let wanted = self.chunk_size.map_or(usual, |bytes| bytes as u64);
        (wanted / self.granularity).max(1) * self.granularity
    }

    /// The least that a region of `mapped` bytes maps for a block, when memory is plentiful.
    pub(super) fn step(&self, region: Region, mapped: u64, size: u64) -> u64 {
        // A block that lives on pins its whole chunk.
        let step = (mapped / Self::AHEAD_DIVISOR).min(self.chunk(region)).min(2 * size);
        step - step % self.granularity
    }

    /// Cuts addresses into the fewest chunks that are small enough.
    pub(super) fn cut(&self, region: Region, span: Span) -> impl Iterator<Item = Span> + use<> {
        let size = self.chunk(region);
        let end = span.end;
        (0..length(&span).div_ceil(size))
            .map(move |index| span.start + index * size)
            .map(move |start| start..end.min(start + size))
    }

    /// How many addresses to add for a block of `size` to a region that has `held`: it doubles.
    pub(super) fn addresses_for(&self, size: u64, held: u64) -> u64 {
        let unit = Self::RESERVATION_UNIT.next_multiple_of(self.granularity);
        size.max(held.min(self.limit() / 2)).next_multiple_of(unit)
    }

    /// How much to lend for a block of `size` to a heap that has `borrowed` in that region. Small
    /// blocks come in batches that grow with the heap, so a stream with few of them holds little.
    pub(super) fn loan(size: u64, borrowed: u64) -> u64 {
        let batch = (borrowed / 4).clamp(KIB, 256 * KIB).next_multiple_of(KIB);
        size.max(batch)
    }

    /// The largest block that a heap places by itself while several streams are busy. Where larger
    /// ones go decides the footprint, and each is worth far more GPU time than a miss takes.
    pub(super) fn largest_split(peak_live: u64) -> u64 {
        (peak_live / 64).max(16 * MIB)
    }

    /// The reserve beyond which small blocks take the memory of idle large chunks.
    pub(super) fn comfortable_reserve(peak_live: u64) -> u64 {
        peak_live + (peak_live / 10).max(Self::LEAST_SLACK)
    }

    /// How far the heaps' quotas may add up past the true peak.
    pub(super) fn peak_slack(peak_live: u64) -> u64 {
        peak_live / 32 + MIB
    }
}
