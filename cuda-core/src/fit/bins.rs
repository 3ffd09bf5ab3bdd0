//! Free blocks by size: 32 bins for each power of two, found through a two-level bitmap.

use super::ALIGNMENT;
use super::nodes::{NodeId, Nodes};

const COLUMNS: usize = u32::BITS as usize;
const ROWS: usize = u64::BITS as usize;

/// Sizes within about 3% of one another. Every size in a later bin is larger.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Bin(u16);

impl Bin {
    #[inline]
    pub(super) fn of(size: u64) -> Self {
        let units = size / ALIGNMENT;
        let shift = (units | COLUMNS as u64).ilog2() - COLUMNS.ilog2();
        Self((u64::from(shift) * COLUMNS as u64 + (units >> shift)) as u16)
    }

    /// The remainder changes nothing, and spares the bounds checks.
    #[inline]
    fn index(self) -> usize {
        usize::from(self.0) % (ROWS * COLUMNS)
    }

    #[inline]
    fn row_and_column(self) -> (usize, usize) {
        (self.index() / COLUMNS, self.index() % COLUMNS)
    }
}

#[derive(Debug)]
pub(super) struct Bins {
    occupied_rows: u64,
    occupied_columns: [u32; ROWS],
    /// Only as long as the largest block so far has needed.
    heads: Vec<NodeId>,
}

impl Default for Bins {
    fn default() -> Self {
        Self { occupied_rows: 0, occupied_columns: [0; ROWS], heads: Vec::new() }
    }
}

impl Bins {
    #[inline]
    pub(super) fn head(&self, bin: Bin) -> NodeId {
        self.heads.get(bin.index()).copied().unwrap_or(NodeId::NONE)
    }

    /// A block of at least `size`. The head of the size's own bin is tried first, so equal odd sizes
    /// reuse each other's place.
    #[inline(always)]
    pub(super) fn good_fit(&self, nodes: &Nodes, size: u64) -> Option<NodeId> {
        let bin = Bin::of(size);
        let head = self.head(bin);
        if head != NodeId::NONE && nodes[head].size >= size {
            return Some(head);
        }
        self.occupied_after(bin).map(|bin| self.head(bin))
    }

    /// Every block of at least `size`, roughly smallest first.
    #[inline]
    pub(super) fn at_least(&self, nodes: &Nodes, size: u64) -> impl Iterator<Item = NodeId> {
        let mut bin = Bin::of(size);
        let mut next = self.head(bin);
        std::iter::from_fn(move || {
            loop {
                if next == NodeId::NONE {
                    bin = self.occupied_after(bin)?;
                    next = self.head(bin);
                }
                let id = next;
                next = nodes[id].next;
                if nodes[id].size >= size {
                    return Some(id);
                }
            }
        })
    }

    /// False if no block is smaller than `size`.
    #[inline]
    pub(super) fn may_have_smaller(&self, size: u64) -> bool {
        self.occupied_after(Bin::default()).is_some_and(|first| first.0 <= Bin::of(size).0)
    }

    #[cold]
    fn add_rows(&mut self, bin: Bin) {
        self.heads.resize((bin.index() + 1).next_multiple_of(COLUMNS), NodeId::NONE);
    }

    /// The first bin after `bin` that holds a block.
    #[inline]
    pub(super) fn occupied_after(&self, bin: Bin) -> Option<Bin> {
        let (mut row, column) = bin.row_and_column();
        let mut columns = self.occupied_columns[row] & (!1 << column);
        if columns == 0 {
            let rows = self.occupied_rows & (!1 << row);
            if rows == 0 {
                return None;
            }
            row = rows.trailing_zeros() as usize;
            columns = self.occupied_columns[row];
        }
        Some(Bin((row * COLUMNS) as u16 + columns.trailing_zeros() as u16))
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, nodes: &mut Nodes, id: NodeId, bin: Bin) {
        if bin.index() >= self.heads.len() {
            self.add_rows(bin);
        }
        let next = std::mem::replace(&mut self.heads[bin.index()], id);
        let node = &mut nodes[id];
        node.bin = bin;
        node.previous = NodeId::NONE;
        node.next = next;
        nodes[next].previous = id;
        let (row, column) = bin.row_and_column();
        self.occupied_columns[row] |= 1 << column;
        self.occupied_rows |= 1 << row;
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, nodes: &mut Nodes, id: NodeId) {
        let node = &nodes[id];
        let bin = node.bin;
        let previous = node.previous;
        let next = node.next;
        nodes[next].previous = previous;
        if previous != NodeId::NONE {
            nodes[previous].next = next;
            return;
        }
        self.heads[bin.index()] = next;
        let (row, column) = bin.row_and_column();
        self.occupied_columns[row] &= !(u32::from(next == NodeId::NONE) << column);
        self.occupied_rows &= !(u64::from(self.occupied_columns[row] == 0) << row);
    }

    /// Moves a listed block whose size has changed.
    #[inline(always)]
    pub(super) fn resized(&mut self, nodes: &mut Nodes, id: NodeId) {
        let bin = Bin::of(nodes[id].size);
        if bin != nodes[id].bin {
            self.remove(nodes, id);
            self.insert(nodes, id, bin);
        }
    }
}
