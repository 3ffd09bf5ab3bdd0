//! A graph's nodes, as a list.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use cuda_driver::{GraphNode, NodeKind, Version};
use rustc_hash::FxHashMap;

use super::Graph;
use super::changeable::ChangeableNode;
use super::resources::Recorded;
use crate::base::Result;
use crate::memory::NodeNumber;

/// One node of a graph, from [`Graph::nodes`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeInfo {
    /// What it is.
    pub kind: NodeKind,
    /// The places in the list of the nodes that it follows directly.
    pub after: Vec<usize>,
    /// The symbol of its kernel. It is `None` for other kinds, and before CUDA 12.3.
    pub kernel: Option<String>,
    /// What it was recorded as, if it can be changed.
    pub changeable: Option<ChangeableNode>,
}

/// The nodes of one of the driver's graphs, with their kinds and edges.
struct Listing {
    raw: Vec<GraphNode>,
    places: FxHashMap<GraphNode, usize>,
    nodes: Vec<NodeInfo>,
}

impl Listing {
    fn of(graph: &mut cuda_driver::Graph) -> Result<Self> {
        let raw = graph.nodes()?;
        let places = FxHashMap::from_iter(raw.iter().copied().zip(0..));
        let describe = |&node: &GraphNode| {
            // SAFETY: the node is the graph's.
            let (kind, after) = unsafe { (graph.kind_of(node)?, graph.dependencies_of(node)?) };
            let after = after.iter().map(|earlier| places[earlier]).collect();
            Ok(NodeInfo { kind, after, kernel: None, changeable: None })
        };
        let nodes = raw.iter().map(describe).collect::<Result<_>>()?;
        Ok(Self { raw, places, nodes })
    }

    fn name(&mut self, node: GraphNode, number: NodeNumber) {
        self.nodes[self.places[&node]].changeable = Some(ChangeableNode(number));
    }
}

/// Where a graph has the nodes that can be changed. An update pairs nodes by their edges and their
/// order, so between graphs with equal layouts it pairs each of those with its namesake.
#[derive(PartialEq)]
pub(super) struct Layout {
    nodes: Vec<NodeInfo>,
    /// The pieces of bodies that have such nodes, by their conditional node's place and their number.
    pieces: BTreeMap<(usize, usize), Vec<NodeInfo>>,
}

impl Recorded {
    /// The graph's own nodes, with the names of those that can be changed.
    fn listing(&mut self) -> Result<Listing> {
        let mut listing = Listing::of(self.graph())?;
        for (&number, node) in self.shape.changeables.iter().filter(|(_, it)| it.piece.is_none()) {
            listing.name(node.raw, number);
        }
        Ok(listing)
    }

    /// It is `None` if no node can be changed.
    pub(super) fn layout(&mut self) -> Result<Option<Layout>> {
        if self.shape.changeables.is_empty() {
            return Ok(None);
        }
        let outer = self.listing()?;
        let nodes = self.shape.changeables.iter();
        let in_bodies = Vec::from_iter(nodes.filter_map(|(&at, it)| Some((at, it.raw, it.piece?))));
        let mut pieces = BTreeMap::new();
        for (number, raw, piece) in in_bodies {
            let listing = match pieces.entry((outer.places[&piece.conditional], piece.number)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    // SAFETY: the piece is inside the graph, which outlives this handle.
                    let mut graph = unsafe { self.graph().graph_in(piece.child)? };
                    place.insert(Listing::of(&mut graph)?)
                }
            };
            listing.name(raw, number);
        }
        let pieces = pieces.into_iter().map(|(place, listing)| (place, listing.nodes)).collect();
        Ok(Some(Layout { nodes: outer.nodes, pieces }))
    }
}

impl Graph {
    /// The graph's nodes, in the order in which they were recorded.
    ///
    /// An embedded graph is one node, and so is a conditional node with its bodies. Before each of the
    /// latter is a child, which reads its word.
    ///
    /// ```
    /// use cuda_core::{Graph, NodeKind};
    /// # let stream = cuda_test_utils::stream();
    /// let mut output = stream.zeros::<u32>(4)?;
    /// let mut graph = Graph::capture(stream.device(), |it| it.copy(&it.zeros(4)?, &mut output))?;
    /// let nodes = graph.nodes()?;
    /// assert_eq!([nodes[0].kind, nodes[1].kind], [NodeKind::Fill, NodeKind::Copy]);
    /// assert_eq!(nodes[1].after, [0]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    pub fn nodes(&mut self) -> Result<Vec<NodeInfo>> {
        let device = &self.options.device;
        let recorded = &mut *self.executable.recorded;
        recorded.catch_up(&device.gpu().enter()?)?;
        let Listing { raw, mut nodes, .. } = recorded.listing()?;
        let has_names = device.driver().version() >= Version::new(12, 3);
        for (node, raw) in nodes.iter_mut().zip(raw) {
            if node.kind == NodeKind::Kernel && has_names {
                // SAFETY: the node is the graph's, which keeps its modules.
                node.kernel = unsafe { recorded.graph().kernel_name_of(raw)? };
            }
        }
        Ok(nodes)
    }
}
