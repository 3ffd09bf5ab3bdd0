//! Which free addresses queued work may still use.

use smallvec::SmallVec;

use super::{Fit, Gap, Span, overlap};
use crate::base::Epoch;

/// The addresses of a free block that queued work may still use, and until when. They may reach
/// past the block.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Busy {
    pub(crate) until: Epoch,
    start: u64,
    end: u64,
}

impl Busy {
    #[inline(always)]
    pub(crate) fn new(span: Span, until: Epoch) -> Self {
        Self { until, start: span.start, end: span.end }
    }

    fn span(&self) -> Span {
        self.start..self.end
    }

    /// Covers both, apart from one whose epoch has `finished`. So idle memory stays known as that.
    #[inline(always)]
    pub(super) fn join(self, other: Self, finished: Epoch) -> Self {
        if other.until <= finished {
            self
        } else if self.until <= finished {
            other
        } else {
            let until = self.until.max(other.until);
            Self { until, start: self.start.min(other.start), end: self.end.max(other.end) }
        }
    }

    /// When work on `span` ends.
    #[inline(always)]
    pub(super) fn of(&self, span: Span) -> Epoch {
        if self.start < span.end && span.start < self.end { self.until } else { Epoch::START }
    }
}

const LOGGED: usize = 16;

/// The last few frees of blocks that were still in use. Merging loses their separate epochs.
#[derive(Debug, Default)]
pub(super) struct FreeLog {
    frees: [Busy; LOGGED],
    next: usize,
    /// Covers the frees that have been overwritten.
    older: Epoch,
}

impl FreeLog {
    #[inline(always)]
    pub(super) fn push(&mut self, free: Busy) {
        let oldest = std::mem::replace(&mut self.frees[self.next % LOGGED], free);
        self.next = self.next.wrapping_add(1);
        self.older = self.older.max(oldest.until);
    }
}

impl Fit {
    /// Passes on the parts of a free block, each with an epoch by which its last use ends.
    pub(crate) fn split_by_use(
        &self,
        gap: &Gap,
        finished: Epoch,
        mut each: impl FnMut(Span, Epoch),
    ) {
        if gap.busy.until <= finished {
            return each(gap.span.clone(), Epoch::START);
        }
        let in_doubt = overlap(&gap.busy.span(), &gap.span);
        let logged =
            self.log.frees.iter().copied().chain([Busy::new(in_doubt.clone(), self.log.older)]);
        let clipped = logged.map(|free| Busy::new(overlap(&free.span(), &in_doubt), free.until));
        let busy: SmallVec<[Busy; 4]> =
            clipped.filter(|it| it.until > finished && it.start < it.end).collect();
        let mut start = gap.span.start;
        while start < gap.span.end {
            let edges = busy.iter().flat_map(|it| [it.start, it.end]).filter(|&edge| edge > start);
            let end = edges.min().unwrap_or(gap.span.end);
            let last_use = busy.iter().map(|it| it.of(start..end)).max().unwrap_or_default();
            each(start..end, last_use.min(gap.busy.until));
            start = end;
        }
    }
}
