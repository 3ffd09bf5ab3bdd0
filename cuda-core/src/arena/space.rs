//! One region of an arena: its addresses, its chunks, and what of those no stream has borrowed.
//!
//! Each reserved address is in one place: vacant, idle, parked, in a heap, or in the hands of a
//! thread that is mapping or unmapping it.

use std::sync::atomic::{AtomicU64, Ordering};

use cuda_driver::{DevicePtr, Mapping};

use super::Region;
use crate::backing::{Addresses, span_of};
use crate::base::Epoch;
use crate::fit::{Chunks, Fit, Span};

#[derive(Debug, Default)]
pub(super) struct Space {
    /// Mapped, and no longer in use.
    pub(super) idle: Fit,
    /// `None` while the arena sleeps.
    pub(super) chunks: Chunks<Option<Mapping>>,
    /// Without memory. Spans that touch are joined.
    pub(super) vacant: Chunks<()>,
    pub(super) addresses: Addresses,
    /// Where the last reservation ended.
    pub(super) frontier: Option<DevicePtr>,
}

/// A place to start where a range will probably be able to grow in one piece.
///
/// Large blocks pack far better in one range than in several, and where the driver chooses, the
/// next reservation of any kind lands right behind ours. Operating systems put little between 16
/// and 80 TiB. This is only a hint: it reserves nothing, and any other address works too.
fn open_ground() -> DevicePtr {
    const FIRST: u64 = 16 << 40;
    const SPACING: u64 = 256 << 30;
    const PLACES: u64 = 256;
    static NEXT: AtomicU64 = AtomicU64::new(1);
    DevicePtr::from_raw(FIRST + NEXT.fetch_add(1, Ordering::Relaxed) % PLACES * SPACING)
}

impl Space {
    /// Where to ask for more addresses.
    pub(super) fn hint(&self, region: Region) -> Option<DevicePtr> {
        // Until it has filled its first reservation, a region of small blocks does not need to grow.
        self.frontier.or_else(|| (region == Region::Coarse).then(open_ground))
    }

    /// Takes out the reservations that are all vacant, and that `pick` accepts.
    pub(super) fn split_off_addresses(&mut self, pick: impl Fn(&Span) -> bool) -> Addresses {
        let mut removed = Vec::new();
        let unused = self.addresses.split_off(|span| {
            let is_unused = pick(&span) && self.vacant.holes(&span).next().is_none();
            removed.extend(is_unused.then_some(span));
            is_unused
        });
        for span in removed.into_iter().rev() {
            self.remove_vacant(&span);
            if self.frontier == Some(DevicePtr::from_raw(span.end)) {
                self.frontier = Some(DevicePtr::from_raw(span.start));
            }
        }
        self.frontier = self.frontier.filter(|_| self.addresses.bytes() > 0);
        self.idle.shrink_if_empty();
        unused
    }

    pub(super) fn vacant_at(&self, address: u64) -> Option<Span> {
        self.vacant.touching(&(address..address + 1)).next().map(|(span, ())| span)
    }

    pub(super) fn add_vacant(&mut self, mut span: Span) {
        if let Some(below) = self.vacant_at(span.start - 1) {
            self.vacant.remove(below.start);
            span.start = below.start;
        }
        if let Some(above) = self.vacant_at(span.end) {
            self.vacant.remove(above.start);
            span.end = above.end;
        }
        self.vacant.insert(span, ());
    }

    pub(super) fn remove_vacant(&mut self, part: &Span) {
        let whole = self.vacant_at(part.start).expect("the addresses are vacant");
        debug_assert!(part.end <= whole.end);
        self.vacant.remove(whole.start);
        for rest in [whole.start..part.start, part.end..whole.end] {
            if !rest.is_empty() {
                self.vacant.insert(rest, ());
            }
        }
    }

    pub(super) fn add_idle(&mut self, span: Span) {
        if !span.is_empty() {
            self.idle.add(span, Epoch::START, Epoch::START);
        }
    }

    pub(super) fn add_chunk(&mut self, mapping: Mapping) {
        self.chunks.insert(span_of(&mapping), Some(mapping));
    }

    /// For a chunk that has been asleep.
    pub(super) fn replace_chunk(&mut self, mapping: Mapping) {
        self.chunks.remove(span_of(&mapping).start);
        self.add_chunk(mapping);
    }

    /// The chunks that are all idle, those last in line for reuse first.
    pub(super) fn idle_chunks(&self, granularity: u64) -> Vec<Span> {
        let gaps = Vec::from_iter(self.idle.gaps(granularity));
        let chunks = gaps.into_iter().rev().flat_map(|gap| self.chunks.inside(gap.span));
        chunks.map(|(span, _)| span).collect()
    }

    /// Takes out chunks that are all idle.
    pub(super) fn take_chunks(
        &mut self,
        mut spans: Vec<Span>,
        granularity: u64,
    ) -> Vec<(Span, Option<Mapping>)> {
        spans.sort_unstable_by_key(|span| span.start);
        let mut starts = Vec::from_iter(self.idle.gaps(granularity).map(|gap| gap.span.start));
        starts.sort_unstable();
        // From the top down, so that each idle block still starts where it did.
        let take = |span: Span| {
            let start = starts[starts.partition_point(|&start| start <= span.start) - 1];
            let gap = self.idle.gap_from(start).expect("an idle block starts its range");
            self.idle.remove(&gap, span.clone());
            let mapping = self.chunks.remove(span.start).flatten();
            (span, mapping)
        };
        spans.into_iter().rev().map(take).collect()
    }
}
