//! Adding nodes to a graph.

use std::ptr::{null, null_mut};

use cuda_sys::{
    CUDA_CONDITIONAL_NODE_PARAMS, CUgraph, CUgraphConditionalNodeType, CUgraphNode,
    CUgraphNodeParams, CUgraphNodeType, CUstreamCaptureStatus,
    CUstreamUpdateCaptureDependencies_flags,
};

use crate::{Graph, Result, Stream, Version};

/// A node's name, valid for as long as its graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct GraphNode(pub(crate) CUgraphNode);

// SAFETY: it is only a name. The calls that take one need its graph borrowed mutably.
unsafe impl Send for GraphNode {}
// SAFETY: as above.
unsafe impl Sync for GraphNode {}

impl GraphNode {
    /// The raw node.
    pub fn as_raw(self) -> CUgraphNode {
        self.0
    }
}

/// The value that steers a conditional node. A kernel gives it to `cudaGraphSetConditional`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Condition(u64);

impl Condition {
    /// The raw handle.
    pub fn as_raw(self) -> u64 {
        self.0
    }
}

/// What a conditional node does with its condition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conditional {
    /// It runs its body unless that is zero.
    If,
    /// It runs its first body unless that is zero, and otherwise its second.
    IfElse,
    /// It runs its body until that is zero.
    While,
    /// It runs the body with that number, among this many.
    Switch(u32),
}

impl Conditional {
    /// Fails if the driver is too old for it.
    pub fn check(self, driver: &crate::Driver) -> Result<()> {
        match self {
            Self::If | Self::While => driver.require("a conditional node", Version::new(12, 3)),
            _ => driver.require("a conditional node with else or switch", Version::new(12, 8)),
        }
    }

    fn as_raw(self) -> (CUgraphConditionalNodeType, u32) {
        use CUgraphConditionalNodeType as Raw;
        match self {
            Self::If => (Raw::CU_GRAPH_COND_TYPE_IF, 1),
            Self::IfElse => (Raw::CU_GRAPH_COND_TYPE_IF, 2),
            Self::While => (Raw::CU_GRAPH_COND_TYPE_WHILE, 1),
            Self::Switch(bodies) => (Raw::CU_GRAPH_COND_TYPE_SWITCH, bodies),
        }
    }
}

impl Stream {
    /// The graph that the stream is being captured into, and the nodes that its next one will
    /// follow. It is `None` unless the capture is open and whole.
    ///
    /// # Safety
    /// No other thread uses the capture until the result is dropped, which is before it ends.
    pub unsafe fn capture_frontier(&self) -> Result<Option<(Graph, Vec<GraphNode>)>> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (stream, mut graph, mut nodes, mut count) = (self.as_raw(), null_mut(), null(), 0);
        // SAFETY: the outputs are writable, and the list is copied before the stream's next call.
        unsafe {
            call_on!(
                self,
                cuStreamGetCaptureInfo_v2(
                    stream,
                    &mut status,
                    null_mut(),
                    &mut graph,
                    &mut nodes,
                    &mut count,
                )
            )?;
            let last = || (0..count).map(|index| GraphNode(*nodes.add(index))).collect();
            let is_whole = status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
            Ok(is_whole.then(|| (Graph::borrow_raw(self.context(), graph), last())))
        }
    }

    /// Makes the stream's next captured work follow `node` alone.
    ///
    /// # Safety
    /// The node is of the graph that the stream is being captured into.
    pub unsafe fn continue_capture_after(&self, mut node: GraphNode) -> Result<()> {
        let set = CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
        // SAFETY: the list has one node, which the caller vouches for.
        unsafe {
            call_on!(
                self,
                cuStreamUpdateCaptureDependencies(self.as_raw(), &mut node.0, 1, set.0 as _)
            )
        }
    }
}

impl Graph {
    /// Adds a copy of `child`, which has no conditional or allocation nodes.
    ///
    /// # Safety
    /// The nodes of `after` are this graph's. Both graphs are of one driver, and what the child's
    /// work names outlives every use of this graph.
    pub unsafe fn add_child(
        &mut self,
        after: &[GraphNode],
        child: &mut Graph,
    ) -> Result<GraphNode> {
        let (mut node, graph, list) = (null_mut(), self.as_raw(), after.as_ptr().cast());
        // SAFETY: `node` is writable, and the caller vouches for the rest.
        unsafe {
            call_in!(
                self.context(),
                cuGraphAddChildGraphNode(&mut node, graph, list, after.len(), child.as_raw())
            )?;
        }
        Ok(GraphNode(node))
    }

    /// A condition for a node that will be added to this graph. Until it is, the graph cannot be
    /// instantiated.
    pub fn new_condition(&mut self) -> Result<Condition> {
        let (mut handle, context) = (0, self.context());
        // SAFETY: the graph and its context are live, and `handle` is writable.
        unsafe {
            call_in!(
                context,
                cuGraphConditionalHandleCreate(&mut handle, self.as_raw(), context.as_raw(), 0, 0)
            )?;
        }
        Ok(Condition(handle))
    }

    /// Adds a conditional node, and returns it with its bodies, which are empty.
    ///
    /// # Safety
    /// The condition and the nodes of `after` are this graph's, and it outlives the bodies.
    pub unsafe fn add_conditional(
        &mut self,
        after: &[GraphNode],
        kind: Conditional,
        condition: Condition,
    ) -> Result<(GraphNode, Vec<Graph>)> {
        let context = self.context();
        kind.check(context.driver())?;
        let ((type_, size), mut params) = (kind.as_raw(), CUgraphNodeParams::default());
        params.type_ = CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL;
        let (handle, ctx) = (condition.0, context.as_raw());
        params.__bindgen_anon_1.conditional =
            CUDA_CONDITIONAL_NODE_PARAMS { handle, type_, size, phGraph_out: null_mut(), ctx };
        let (mut node, graph, list) = (null_mut(), self.as_raw(), after.as_ptr().cast());
        // SAFETY: the outputs are writable, and the caller vouches for the rest. The driver points
        // the parameters at a list of `size` graphs, which the node owns.
        unsafe {
            call_in!(context, cuGraphAddNode(&mut node, graph, list, after.len(), &mut params))?;
            let bodies: *const CUgraph = params.__bindgen_anon_1.conditional.phGraph_out;
            let body = |index| Graph::borrow_raw(context, *bodies.add(index));
            Ok((GraphNode(node), (0..size as usize).map(body).collect()))
        }
    }
}
