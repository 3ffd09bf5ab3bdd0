//! Which of a capture's work comes before which, by the graph's own edges.
//!
//! A branch's work is cut into *segments* wherever an edge leaves it, and each branch has the set of
//! segments that its next work follows. Only a segment that uses a temporary is given a number.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::base::Result;
use crate::context::{Progress, Queue, StreamId, Ticket};

/// Numbers are unique in a capture and its bodies, and rise along each branch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Segment(usize);

/// The last use of some memory on each branch that has used it.
pub(crate) type LastUses = SmallVec<[Segment; 2]>;

/// A set of segments, with a bit for each.
#[derive(Debug, Clone, Default)]
pub(crate) struct Segments(Vec<u64>);

impl Segments {
    fn insert(&mut self, Segment(number): Segment) {
        self.0.resize(self.0.len().max(number / 64 + 1), 0);
        self.0[number / 64] |= 1 << (number % 64);
    }

    pub(crate) fn contains_all(&self, segments: &[Segment]) -> bool {
        let contains = |&Segment(number): &Segment| {
            self.0.get(number / 64).is_some_and(|word| word >> (number % 64) & 1 == 1)
        };
        segments.iter().all(contains)
    }

    pub(super) fn extend(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            *ours |= theirs;
        }
    }
}

/// Where an edge leaves a branch.
#[derive(Debug)]
pub(crate) struct EdgeStart {
    branch: StreamId,
    uses: u64,
    pub(super) earlier: Segments,
}

#[derive(Default)]
struct Branch {
    /// What its next work follows.
    earlier: Segments,
    /// The segment that its next work joins, if that has a number yet.
    open: Option<Segment>,
    /// How many uses of memory it has declared.
    uses: u64,
    /// An older branch that has waited for all of those.
    joined_by: Option<Arc<Queue>>,
}

#[derive(Default)]
pub(super) struct Branches {
    all: FxHashMap<StreamId, Branch>,
    next_segment: Arc<AtomicUsize>,
}

impl Branches {
    pub(super) fn for_body(&self) -> Self {
        Self { all: FxHashMap::default(), next_segment: self.next_segment.clone() }
    }

    fn get(&mut self, branch: StreamId) -> &mut Branch {
        self.all.entry(branch).or_default()
    }

    pub(super) fn note_use(&mut self, branch: StreamId) {
        let branch = self.get(branch);
        branch.uses += 1;
        branch.joined_by = None;
    }

    /// The segment that the branch's next work is in.
    pub(super) fn open_segment(&mut self, branch: StreamId) -> Segment {
        let branch = self.all.entry(branch).or_default();
        let segment =
            *branch.open.get_or_insert_with(|| Segment(self.next_segment.fetch_add(1, Relaxed)));
        branch.earlier.insert(segment);
        segment
    }

    pub(super) fn earlier_than(&mut self, branch: StreamId) -> &mut Segments {
        &mut self.get(branch).earlier
    }

    /// Call before the edge's event is recorded.
    pub(super) fn start_edge(&mut self, from: StreamId) -> EdgeStart {
        let branch = self.get(from);
        branch.open = None;
        EdgeStart { branch: from, uses: branch.uses, earlier: branch.earlier.clone() }
    }

    /// Call once `to` has been made to wait for that event.
    pub(super) fn end_edge(&mut self, start: &EdgeStart, to: &Arc<Queue>) {
        let id = to.timeline().id();
        self.get(id).earlier.extend(&start.earlier);
        let from = self.get(start.branch);
        if id < start.branch && from.uses == start.uses {
            from.joined_by = Some(to.clone());
        }
    }

    /// Makes `to` wait for all that the ticket's branch has been given. The ticket is open.
    pub(super) fn add_edge(&mut self, from: &Ticket, to: &Arc<Queue>) -> Result<()> {
        let start = self.start_edge(from.stream());
        to.wait_for(from)?;
        self.end_edge(&start, to);
        Ok(())
    }

    /// A segment that covers work which the ticket's branch may have been given unseen, through its
    /// raw handle. A join since its last declared use is repeated, so that it covers that work too.
    pub(super) fn segment_with_raw_work(&mut self, branch: &Ticket) -> Result<Segment> {
        let segment = self.open_segment(branch.stream());
        let mut from = branch.clone();
        while let Some(to) = self.get(from.stream()).joined_by.clone() {
            self.add_edge(&from, &to)?;
            from = Ticket::new(to.timeline(), from.epoch);
        }
        Ok(segment)
    }

    /// Forgets the branches, and returns all that any of them follows.
    pub(super) fn finish(&mut self) -> Segments {
        let mut all = Segments::default();
        for branch in std::mem::take(&mut self.all).into_values() {
            all.extend(&branch.earlier);
        }
        all
    }
}
