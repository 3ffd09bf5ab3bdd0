//! Giving a [`Fit`] addresses, and taking free ones away.

use super::busy::Busy;
use super::nodes::{Node, NodeId, NodeKind};
use super::{Fit, Placed, Span, length};
use crate::base::Epoch;

/// A free block, valid until the next change to the [`Fit`] that it came from.
#[derive(Clone, Debug)]
pub(crate) struct Gap {
    node: NodeId,
    pub(crate) span: Span,
    pub(crate) busy: Busy,
}

/// A range that never joins its neighbours. This is its lower fence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slab(NodeId);

impl Fit {
    /// The bytes in all its ranges, free or not.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline]
    pub(crate) fn has_free_blocks(&self) -> bool {
        self.bins.iter().any(|bins| bins.may_have_smaller(u64::MAX))
    }

    /// Adds free addresses, which join the ranges that they touch.
    pub(crate) fn add(&mut self, span: Span, busy_until: Epoch, finished: Epoch) {
        debug_assert!(!span.is_empty());
        let lower = self.ends.remove(&span.start);
        let upper = self.starts.remove(&span.end);
        let below = match lower {
            Some(fence) => self.pass_fence(fence).below,
            None => self.start_fence(span.start),
        };
        let above = match upper {
            Some(fence) => self.pass_fence(fence).above,
            None => self.end_fence(span.end),
        };
        self.link(span, [below, above], busy_until, finished);
    }

    pub(crate) fn add_slab(&mut self, span: Span) -> Slab {
        let fences = [self.fence(), self.fence()];
        self.link(span, fences, Epoch::START, Epoch::START);
        Slab(fences[0])
    }

    pub(crate) fn is_slab_free(&self, slab: Slab) -> bool {
        let first = &self.nodes[self.nodes[slab.0].above];
        first.kind == NodeKind::Tail
    }

    /// The slab is all free.
    pub(crate) fn gap_of_slab(&self, slab: Slab) -> Gap {
        self.gap(self.nodes[slab.0].above)
    }

    /// The slab is all free.
    pub(crate) fn remove_slab(&mut self, slab: Slab) {
        let id = self.nodes[slab.0].above;
        let size = self.nodes[self.nodes[slab.0].above].size;
        self.carve(id, size);
        self.bytes -= size;
        for id in [self.nodes[id].above, id, slab.0] {
            self.nodes.release(id);
        }
    }

    /// Takes `part` of a free block away.
    pub(crate) fn remove(&mut self, gap: &Gap, part: Span) {
        let whole = &gap.span;
        debug_assert!(whole.start <= part.start && part.start < part.end && part.end <= whole.end);
        let Node { below, above, kind, .. } = self.nodes[gap.node];
        self.bins[kind as usize & 1].remove(&mut self.nodes, gap.node);
        self.nodes.release(gap.node);
        self.bytes -= length(&part);

        if part.start == whole.start && self.nodes[below].kind == NodeKind::Fence {
            self.starts.remove(&whole.start);
            self.nodes.release(below);
        } else {
            let fence = self.end_fence(part.start);
            self.keep_rest(whole.start..part.start, [below, fence], gap.busy);
        }
        if part.end == whole.end && kind == NodeKind::Tail {
            self.ends.remove(&whole.end);
            self.nodes.release(above);
        } else {
            let fence = self.start_fence(part.end);
            self.keep_rest(part.end..whole.end, [fence, above], gap.busy);
        }
    }

    /// Takes a block in use away, and returns its addresses.
    pub(crate) fn remove_used(&mut self, id: NodeId) -> Span {
        let (address, size) = self.extent(id);
        let span = address..address + size;
        let Node { below, above, .. } = self.nodes[id];
        let is_last = self.nodes[above].kind == NodeKind::Fence;
        let is_above_hole = self.nodes[below].kind == NodeKind::Hole;
        self.list(id, if is_last { NodeKind::Tail } else { NodeKind::Hole });
        self.remove(&self.gap(id), span.clone());
        if is_above_hole {
            // It now ends its range.
            self.bins[NodeKind::Hole as usize].remove(&mut self.nodes, below);
            self.list(below, NodeKind::Tail);
        }
        span
    }

    /// Gives the host's memory back, if that is much and no range is left.
    pub(crate) fn shrink_if_empty(&mut self) {
        if self.bytes == 0 && self.nodes.is_large() {
            *self = Self::default();
        }
    }

    /// Hands out the front of a free block.
    pub(crate) fn allocate_in(&mut self, gap: &Gap, size: u64) -> Placed {
        self.carve(gap.node, size)
    }

    /// Like [`Fit::best_gap`], but a tail is as good as a hole. It is for ranges that end at other
    /// owners' memory, and not where more could be mapped.
    pub(crate) fn tightest_gap(&self, size: u64) -> Option<Gap> {
        self.tightest(size).map(|id| self.gap(id))
    }

    #[inline(never)]
    pub(crate) fn allocate_tightest(&mut self, size: u64) -> Option<Placed> {
        Some(self.carve(self.tightest(size)?, size))
    }

    #[inline(always)]
    fn tightest(&self, size: u64) -> Option<NodeId> {
        let [holes, tails] = &self.bins;
        match (holes.good_fit(&self.nodes, size), tails.good_fit(&self.nodes, size)) {
            (Some(hole), Some(tail)) if self.nodes[tail].size < self.nodes[hole].size => Some(tail),
            (hole, tail) => hole.or(tail).or_else(|| self.find(size)),
        }
    }

    /// Where [`Fit::allocate`] would put `size` bytes, or else any block that is large enough.
    pub(crate) fn best_gap(&self, size: u64) -> Option<Gap> {
        self.find(size).map(|id| self.gap(id))
    }

    /// Every free block of at least `size` bytes: the holes, then the tails, roughly smallest first.
    pub(crate) fn gaps(&self, size: u64) -> impl Iterator<Item = Gap> {
        let [holes, tails] = &self.bins;
        let blocks = holes.at_least(&self.nodes, size).chain(tails.at_least(&self.nodes, size));
        blocks.map(|id| self.gap(id))
    }

    /// The free blocks at the tops of ranges.
    pub(crate) fn tails(&self) -> impl Iterator<Item = Gap> {
        self.bins[NodeKind::Tail as usize].at_least(&self.nodes, 0).map(|id| self.gap(id))
    }

    /// The other free blocks, of at least `size` bytes.
    pub(crate) fn holes(&self, size: u64) -> impl Iterator<Item = Gap> {
        self.bins[NodeKind::Hole as usize].at_least(&self.nodes, size).map(|id| self.gap(id))
    }

    /// The holes at the bottoms of ranges, of less than `size` bytes.
    pub(crate) fn small_heads(&self, size: u64) -> impl Iterator<Item = Gap> {
        let may_have_any = self.bins[NodeKind::Hole as usize].may_have_smaller(size);
        let fences = self.starts.values().take(if may_have_any { usize::MAX } else { 0 });
        let heads = fences.map(|&fence| self.nodes[fence].above);
        let is_small = move |node: &Node| node.kind == NodeKind::Hole && node.size < size;
        heads.filter(move |&id| is_small(&self.nodes[id])).map(|id| self.gap(id))
    }

    /// The free block with which a range starts at `address`.
    pub(crate) fn gap_from(&self, address: u64) -> Option<Gap> {
        self.free_gap(self.nodes[*self.starts.get(&address)?].above)
    }

    /// The free block with which a range ends at `address`.
    pub(crate) fn gap_until(&self, address: u64) -> Option<Gap> {
        self.free_gap(self.nodes[*self.ends.get(&address)?].below)
    }

    fn free_gap(&self, id: NodeId) -> Option<Gap> {
        self.nodes[id].kind.is_free().then(|| self.gap(id))
    }

    fn gap(&self, node: NodeId) -> Gap {
        let Node { address, size, busy, .. } = self.nodes[node];
        Gap { node, span: address..address + size, busy }
    }

    fn fence(&mut self) -> NodeId {
        let id = self.nodes.acquire();
        self.nodes[id].kind = NodeKind::Fence;
        id
    }

    fn start_fence(&mut self, address: u64) -> NodeId {
        let id = self.fence();
        self.starts.insert(address, id);
        id
    }

    fn end_fence(&mut self, address: u64) -> NodeId {
        let id = self.fence();
        self.ends.insert(address, id);
        id
    }

    fn pass_fence(&mut self, fence: NodeId) -> Node {
        self.nodes.release(fence);
        self.nodes[fence]
    }

    fn put_between(&mut self, span: &Span, [below, above]: [NodeId; 2]) -> NodeId {
        let id = self.nodes.acquire();
        let node = &mut self.nodes[id];
        node.address = span.start;
        node.size = length(span);
        node.kind = NodeKind::Used;
        node.below = below;
        node.above = above;
        self.nodes[below].above = id;
        self.nodes[above].below = id;
        id
    }

    fn link(&mut self, span: Span, between: [NodeId; 2], busy_until: Epoch, finished: Epoch) {
        self.bytes += length(&span);
        let id = self.put_between(&span, between);
        self.free(id, busy_until, finished);
    }

    /// Lists what is left of a block on one side of the part that was taken.
    fn keep_rest(&mut self, rest: Span, [below, above]: [NodeId; 2], busy: Busy) {
        if rest.is_empty() {
            self.nodes[below].above = above;
            self.nodes[above].below = below;
            return;
        }
        let id = self.put_between(&rest, [below, above]);
        self.nodes[id].busy = busy;
        let is_last = self.nodes[above].kind == NodeKind::Fence;
        self.list(id, if is_last { NodeKind::Tail } else { NodeKind::Hole });
    }
}
