//! The records that tile address ranges, linked by index.

use std::ops::{Index, IndexMut};

use super::bins::Bin;
use super::busy::Busy;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeId(pub(super) u32);

impl NodeId {
    /// Ends every list. It names a real node, so linking needs no branch.
    pub(super) const NONE: Self = Self(0);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum NodeKind {
    /// Free, with a used block above it.
    Hole = 0,
    /// Free, at the top of its range. It is used only when no hole serves.
    Tail = 1,
    #[default]
    Used,
    /// An empty node at either end of a range.
    Fence,
}

impl NodeKind {
    #[inline(always)]
    pub(super) fn is_free(self) -> bool {
        matches!(self, Self::Hole | Self::Tail)
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
pub(super) struct Node {
    pub(super) address: u64,
    pub(super) size: u64,
    pub(super) busy: Busy,
    /// Neighbours by address.
    pub(super) below: NodeId,
    pub(super) above: NodeId,
    /// Neighbours in a bin, or among the spare nodes.
    pub(super) previous: NodeId,
    pub(super) next: NodeId,
    pub(super) bin: Bin,
    pub(super) kind: NodeKind,
}

static_assertions::assert_eq_size!(Node, [u8; 64]);

const PAGE: usize = 64;
/// The most nodes that are ever moved at once.
const MOST_FLAT: usize = 1 << 12;

/// The first nodes are in one array, which is fastest. The rest are in pages, which never move, so
/// growing never takes long.
#[derive(Debug, Default)]
pub(super) struct Nodes {
    flat: Vec<Node>,
    pages: Vec<Box<[Node; PAGE]>>,
    spare: NodeId,
}

impl Nodes {
    /// A node whose fields the caller must set.
    #[inline(always)]
    pub(super) fn acquire(&mut self) -> NodeId {
        if self.spare == NodeId::NONE {
            self.add_page();
        }
        let id = self.spare;
        self.spare = self[id].next;
        id
    }

    #[cold]
    fn add_page(&mut self) {
        // The records of that many blocks would take 256 GiB of the host's memory.
        let end = u32::try_from(self.count() + PAGE).expect("fewer than 2^32 blocks");
        if self.flat.len() < MOST_FLAT {
            self.flat.extend([Node::default(); PAGE]);
        } else {
            self.pages.push(Box::new([Node::default(); PAGE]));
        }
        for id in ((end - PAGE as u32).max(1)..end).rev() {
            self.release(NodeId(id));
        }
    }

    #[inline(always)]
    pub(super) fn release(&mut self, id: NodeId) {
        self[id].next = self.spare;
        self.spare = id;
    }

    /// The nodes of the list that starts at `first`.
    pub(super) fn list(&self, first: NodeId) -> impl Iterator<Item = NodeId> {
        let present = |id| (id != NodeId::NONE).then_some(id);
        std::iter::successors(present(first), move |&id| present(self[id].next))
    }

    pub(super) fn is_large(&self) -> bool {
        self.count() > 16 * PAGE
    }

    pub(super) fn count(&self) -> usize {
        self.flat.len() + self.pages.len() * PAGE
    }
}

#[cold]
#[inline(always)]
fn unlikely() {}

impl Index<NodeId> for Nodes {
    type Output = Node;

    #[inline(always)]
    fn index(&self, id: NodeId) -> &Node {
        let id = id.0 as usize;
        if id < self.flat.len() {
            &self.flat[id]
        } else {
            unlikely();
            &self.pages[(id - MOST_FLAT) / PAGE][id % PAGE]
        }
    }
}

impl IndexMut<NodeId> for Nodes {
    #[inline(always)]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        let id = id.0 as usize;
        if id < self.flat.len() {
            &mut self.flat[id]
        } else {
            unlikely();
            &mut self.pages[(id - MOST_FLAT) / PAGE][id % PAGE]
        }
    }
}
