//! Good fit with coalescing, in constant time.

use rustc_hash::FxHashMap;

use super::bins::{Bin, Bins};
use super::busy::{Busy, FreeLog};
use super::nodes::{Node, NodeId, NodeKind, Nodes};
use crate::base::Epoch;

/// A block that has been handed out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed {
    pub(crate) node: NodeId,
    pub(crate) address: u64,
    /// When the work that last used these addresses ends.
    pub(crate) busy_until: Epoch,
}

/// The blocks of some address ranges. Sizes are non-zero multiples of the alignment.
///
/// Placement never depends on how long a range's free tail is, as long as it is long enough. So a
/// workload that repeats lands on the same addresses each time, and needs no more of them.
#[derive(Debug, Default)]
pub(crate) struct Fit {
    pub(super) nodes: Nodes,
    /// The holes, then the tails.
    pub(super) bins: [Bins; 2],
    /// The fences where ranges start, and where they end, by address.
    pub(super) starts: FxHashMap<u64, NodeId>,
    pub(super) ends: FxHashMap<u64, NodeId>,
    /// In all the ranges, free or not.
    pub(super) bytes: u64,
    pub(super) log: FreeLog,
}

impl Fit {
    #[inline(always)]
    pub(crate) fn allocate(&mut self, size: u64) -> Option<Placed> {
        let [holes, tails] = &self.bins;
        let id = holes.good_fit(&self.nodes, size).or_else(|| tails.good_fit(&self.nodes, size))?;
        Some(self.carve(id, size))
    }

    pub(super) fn find(&self, size: u64) -> Option<NodeId> {
        /// A bin may list any number of blocks that are a little too small.
        const MOST_TRIED: usize = 64;
        let in_own_bin = |bins: &Bins| {
            let mut same_bin = self.nodes.list(bins.head(Bin::of(size))).take(MOST_TRIED);
            same_bin.find(|&id| self.nodes[id].size >= size)
        };
        let good_fit = self.bins.iter().find_map(|bins| bins.good_fit(&self.nodes, size));
        good_fit.or_else(|| self.bins.iter().find_map(in_own_bin))
    }

    /// The address and size of a block in use.
    #[inline(always)]
    pub(crate) fn extent(&self, id: NodeId) -> (u64, u64) {
        let node = &self.nodes[id];
        debug_assert_eq!(node.kind, NodeKind::Used, "{id:?} is not in use");
        (node.address, node.size)
    }

    /// Cuts a block in use after `size` bytes. The rest becomes a block in use of its own.
    pub(crate) fn split_off(&mut self, id: NodeId, size: u64) -> NodeId {
        let (address, whole) = self.extent(id);
        debug_assert!(size < whole, "a block of {whole} bytes cut after {size}");
        let above = self.nodes[id].above;
        let rest = self.nodes.acquire();
        self.nodes[rest] = Node {
            address: address + size,
            size: whole - size,
            below: id,
            above,
            ..Node::default()
        };
        self.nodes[above].below = rest;
        self.nodes[id].above = rest;
        self.nodes[id].size = size;
        rest
    }

    /// Takes back a block that work uses until `busy_until`. Epochs up to `finished` are over.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: NodeId, busy_until: Epoch, finished: Epoch) {
        let (mut address, mut size) = self.extent(id);
        let Node { mut below, above, .. } = self.nodes[id];
        let mut busy = Busy::new(address..address + size, busy_until);
        if busy_until > finished {
            self.log.push(busy);
        }
        let lower = &self.nodes[below];
        if lower.kind.is_free() {
            busy = busy.join(lower.busy, finished);
            address = lower.address;
            size += lower.size;
            let kind = lower.kind;
            let absorbed = std::mem::replace(&mut below, lower.below);
            self.bins[kind as usize & 1].remove(&mut self.nodes, absorbed);
            self.nodes.release(absorbed);
        }
        let upper = &mut self.nodes[above];
        let kind = upper.kind;
        if kind.is_free() {
            upper.busy = busy.join(upper.busy, finished);
            upper.address = address;
            upper.size += size;
            upper.below = below;
            self.bins[kind as usize & 1].resized(&mut self.nodes, above);
            self.nodes[below].above = above;
            self.nodes.release(id);
        } else {
            let node = &mut self.nodes[id];
            node.address = address;
            node.size = size;
            node.busy = busy;
            node.below = below;
            self.nodes[below].above = id;
            self.list(id, if kind == NodeKind::Fence { NodeKind::Tail } else { NodeKind::Hole });
        }
    }

    #[inline(always)]
    pub(super) fn list(&mut self, id: NodeId, kind: NodeKind) {
        let node = &mut self.nodes[id];
        node.kind = kind;
        let bin = Bin::of(node.size);
        self.bins[kind as usize & 1].insert(&mut self.nodes, id, bin);
    }

    /// Hands out the front of a free block.
    #[inline(always)]
    pub(super) fn carve(&mut self, id: NodeId, size: u64) -> Placed {
        let node = &mut self.nodes[id];
        let Node { address, below, kind, size: available, .. } = *node;
        debug_assert!(kind.is_free() && size <= available, "{size} bytes carved from {node:?}");
        let busy_until = node.busy.of(address..address + size);
        let bins = &mut self.bins[kind as usize & 1];
        if available == size {
            node.kind = NodeKind::Used;
            bins.remove(&mut self.nodes, id);
            return Placed { node: id, address, busy_until };
        }
        let front = self.nodes.acquire();
        let used = &mut self.nodes[front];
        used.address = address;
        used.size = size;
        used.kind = NodeKind::Used;
        used.below = below;
        used.above = id;
        self.nodes[below].above = front;
        let rest = &mut self.nodes[id];
        rest.address = address + size;
        rest.size = available - size;
        rest.below = front;
        bins.resized(&mut self.nodes, id);
        Placed { node: front, address, busy_until }
    }
}
