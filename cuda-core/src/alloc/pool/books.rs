//! A pool's own accounts: what counts against its cap, and which streams have its frees queued.

use std::sync::Arc;

use crate::base::{Cap, MIB};
use crate::context::{Pending, Progress, Queue};

/// The driver pads each allocation to a multiple of this.
const GRAIN: usize = 512;
/// Padding up to this much is free. More counts against the cap, or a host of tiny buffers would
/// reach the driver's limit first.
pub(super) const FREE_PADDING: usize = 4 * MIB;
/// How many streams are remembered before the idle ones are forgotten.
const FEW_STREAMS: usize = 64;

pub(crate) struct PoolBooks {
    cap: Cap,
    padding: usize,
    /// Brought up to date only when the bytes in use fall or are read, so a failed request leaves
    /// no mark.
    peak: usize,
    pub(super) frees: Pending<StreamWithPendingFrees>,
    prune_at: usize,
}

/// A stream that has not been synchronised since the pool's memory was freed on it. The driver
/// processes completed `cuMemFreeAsync` calls only then.
pub(super) struct StreamWithPendingFrees {
    pub(super) queue: Arc<Queue>,
    pub(super) bytes: usize,
}

#[inline]
fn padding(bytes: usize) -> usize {
    bytes.wrapping_neg() % GRAIN
}

impl PoolBooks {
    pub(super) fn new(cap: Option<usize>) -> Self {
        Self {
            cap: Cap::new(cap),
            padding: 0,
            peak: 0,
            frees: Pending::default(),
            prune_at: FEW_STREAMS,
        }
    }

    #[inline]
    fn charged_padding(&self) -> usize {
        self.padding.saturating_sub(FREE_PADDING)
    }

    /// What counts against the cap.
    pub(super) fn charged(&self) -> usize {
        self.cap.used().saturating_add(self.charged_padding())
    }

    /// Counts `bytes` if they fit under the cap, and says whether they did.
    #[inline]
    pub(super) fn charge(&mut self, bytes: usize) -> bool {
        let fits = bytes <= self.cap.room().saturating_sub(self.charged_padding())
            && self.cap.charge(bytes);
        self.padding += if fits { padding(bytes) } else { 0 };
        fits
    }

    #[inline]
    pub(super) fn refund(&mut self, bytes: usize) {
        self.cap.refund(bytes);
        self.padding -= padding(bytes);
    }

    #[inline]
    pub(super) fn note_drop(&mut self, bytes: usize) {
        self.peak = self.peak.max(self.cap.used());
        self.refund(bytes);
    }

    /// Notes a free that has been queued, and says whether it is time to forget idle streams.
    #[inline]
    pub(super) fn note_free(&mut self, queue: &Arc<Queue>, bytes: usize) -> bool {
        self.note_drop(bytes);
        self.add_frees(queue, bytes);
        self.frees.streams() >= self.prune_at
    }

    #[inline]
    pub(super) fn add_frees(&mut self, queue: &Arc<Queue>, bytes: usize) {
        let timeline = queue.timeline();
        match self.frees.extend_last(timeline.id(), timeline.now()) {
            Some(known) => known.bytes = known.bytes.saturating_add(bytes),
            None => self
                .frees
                .push(timeline.ticket(), StreamWithPendingFrees { queue: queue.clone(), bytes }),
        }
    }

    pub(super) fn note_pruned(&mut self) {
        self.prune_at = FEW_STREAMS.max(2 * self.frees.streams());
    }

    /// An upper bound on the memory whose free has yet to run.
    pub(super) fn awaiting_free(&self) -> usize {
        self.frees.iter().fold(0, |sum, stream| sum.saturating_add(stream.bytes))
    }

    pub(super) fn used_and_peak(&self) -> (usize, usize) {
        (self.cap.used(), self.peak.max(self.cap.used()))
    }

    pub(super) fn reset_peak(&mut self) {
        self.peak = 0;
    }
}
