//! Reading a graph's nodes and edges.

use std::ffi::CStr;
use std::ptr::null_mut;

use cuda_sys::{CUDA_KERNEL_NODE_PARAMS, CUgraphEdgeData, CUgraphNodeType};

use crate::{Graph, GraphNode, Result, Version};

/// What a node of a graph is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NodeKind {
    /// A kernel's launch.
    Kernel,
    /// A copy.
    Copy,
    /// A fill.
    Fill,
    /// A function that runs on the host.
    Host,
    /// Another graph.
    Child,
    /// A choice between bodies, or a loop.
    Conditional,
    /// The recording of an event.
    RecordEvent,
    /// Waits for words in memory, or stores to them.
    MemoryWords,
    /// An allocation of the driver's graph memory.
    Allocate,
    /// A free of that.
    Free,
    /// Any other kind.
    Other,
}

impl NodeKind {
    fn from_raw(raw: CUgraphNodeType) -> Self {
        use CUgraphNodeType as Raw;
        match raw {
            Raw::CU_GRAPH_NODE_TYPE_KERNEL => Self::Kernel,
            Raw::CU_GRAPH_NODE_TYPE_MEMCPY => Self::Copy,
            Raw::CU_GRAPH_NODE_TYPE_MEMSET => Self::Fill,
            Raw::CU_GRAPH_NODE_TYPE_HOST => Self::Host,
            Raw::CU_GRAPH_NODE_TYPE_GRAPH => Self::Child,
            Raw::CU_GRAPH_NODE_TYPE_CONDITIONAL => Self::Conditional,
            Raw::CU_GRAPH_NODE_TYPE_EVENT_RECORD => Self::RecordEvent,
            Raw::CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => Self::MemoryWords,
            Raw::CU_GRAPH_NODE_TYPE_MEM_ALLOC => Self::Allocate,
            Raw::CU_GRAPH_NODE_TYPE_MEM_FREE => Self::Free,
            _ => Self::Other,
        }
    }
}

impl Graph {
    /// The graph's own nodes, in the order in which they were added.
    pub fn nodes(&mut self) -> Result<Vec<GraphNode>> {
        let mut count = self.node_count()?;
        let mut nodes = vec![GraphNode(null_mut()); count];
        if count > 0 {
            let list = nodes.as_mut_ptr().cast();
            // SAFETY: the graph is live, and the list has room for `count` nodes.
            unsafe { call_in!(self.context(), cuGraphGetNodes(self.as_raw(), list, &mut count))? };
        }
        Ok(nodes)
    }

    /// What a node is.
    ///
    /// # Safety
    /// The node is this graph's.
    pub unsafe fn kind_of(&mut self, node: GraphNode) -> Result<NodeKind> {
        let mut raw = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: `raw` is writable, and the caller vouches for the node.
        unsafe { call_in!(self.context(), cuGraphNodeGetType(node.0, &mut raw))? };
        Ok(NodeKind::from_raw(raw))
    }

    /// The nodes that one follows directly, in the order of their edges.
    ///
    /// # Safety
    /// The node is this graph's.
    pub unsafe fn dependencies_of(&mut self, node: GraphNode) -> Result<Vec<GraphNode>> {
        let context = self.context();
        // The older call refuses an edge that has data, as a programmatic one does.
        let has_edge_data = context.driver().version() >= Version::new(12, 3);
        // SAFETY: the lists are null or have room for `count`, and the caller vouches for the node.
        let ask = |nodes, data, count: &mut usize| unsafe {
            match has_edge_data {
                true => {
                    call_in!(context, cuGraphNodeGetDependencies_v2(node.0, nodes, data, count))
                }
                false => call_in!(context, cuGraphNodeGetDependencies(node.0, nodes, count)),
            }
        };
        let mut count = 0;
        ask(null_mut(), null_mut(), &mut count)?;
        let mut nodes = vec![GraphNode(null_mut()); count];
        let mut data = vec![CUgraphEdgeData::default(); count];
        if count > 0 {
            ask(nodes.as_mut_ptr().cast(), data.as_mut_ptr(), &mut count)?;
        }
        Ok(nodes)
    }

    /// The symbol of a kernel node's kernel, if the driver has a function for it. Needs CUDA 12.3.
    ///
    /// # Safety
    /// The node is this graph's, and its module is still loaded.
    pub unsafe fn kernel_name_of(&mut self, node: GraphNode) -> Result<Option<String>> {
        let mut params = CUDA_KERNEL_NODE_PARAMS::default();
        let mut name = c"".as_ptr();
        // SAFETY: the outputs are writable, and the module owns the string that `name` receives.
        unsafe {
            call_in!(self.context(), cuGraphKernelNodeGetParams_v2(node.0, &mut params))?;
            if params.func.is_null() {
                return Ok(None);
            }
            call_in!(self.context(), cuFuncGetName(&mut name, params.func))?;
            Ok(Some(CStr::from_ptr(name).to_string_lossy().into()))
        }
    }

    /// The graph inside a child node.
    ///
    /// # Safety
    /// The node is this graph's or of one inside it, and this graph outlives the result.
    pub unsafe fn graph_in(&mut self, child: GraphNode) -> Result<Graph> {
        let mut raw = null_mut();
        // SAFETY: `raw` is writable, and the node owns the graph that it receives.
        unsafe {
            call_in!(self.context(), cuGraphChildGraphNodeGetGraph(child.0, &mut raw))?;
            Ok(Graph::borrow_raw(self.context(), raw))
        }
    }

    /// This graph's copy of a node.
    ///
    /// # Safety
    /// This graph was copied from the node's, which still exists.
    pub unsafe fn copy_of(&mut self, original: GraphNode) -> Result<GraphNode> {
        let mut raw = null_mut();
        // SAFETY: `raw` is writable, and the caller vouches for the node.
        unsafe {
            call_in!(self.context(), cuGraphNodeFindInClone(&mut raw, original.0, self.as_raw()))?
        };
        Ok(GraphNode(raw))
    }
}
