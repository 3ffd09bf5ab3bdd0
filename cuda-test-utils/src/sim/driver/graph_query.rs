//! Finding nodes, at any depth, and saying what they are.

use CUgraphNodeType as Type;

use super::graph_node::{handle_of, split_handle};
use super::prelude::*;
use crate::sim::lock;
use crate::sim::model::capture::Node;

/// From a graph into one that its node holds. A child is body 0.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Step {
    pub(super) node: usize,
    pub(super) body: usize,
}

/// Where a child graph or a body is.
#[derive(Clone, PartialEq)]
pub(crate) struct InnerGraph {
    pub(super) root: usize,
    path: Vec<Step>,
}

pub(super) struct NodePlace {
    /// The outermost graph.
    pub(super) root: usize,
    pub(super) path: Vec<Step>,
    pub(super) index: usize,
}

impl Node {
    /// Its child, or its bodies.
    pub(super) fn inner_graphs(&self) -> Vec<Arc<[Node]>> {
        match &self.work {
            Work::Child(nodes) => vec![nodes.clone()],
            Work::Conditional(it) => it.bodies.iter().map(|body| lock(body)[..].into()).collect(),
            _ => Vec::new(),
        }
    }
}

fn descend(nodes: &[Node], first: &Step, rest: &[Step]) -> Res<Arc<[Node]>> {
    let inner = nodes.get(first.node).ok_or(INVALID_VALUE)?.inner_graphs();
    let inner = inner.into_iter().nth(first.body).ok_or(INVALID_VALUE)?;
    match rest {
        [] => Ok(inner),
        [next, rest @ ..] => descend(&inner, next, rest),
    }
}

impl NodePlace {
    /// `nodes` are those of the outermost graph, or of one instantiated from it.
    pub(super) fn node_in(&self, nodes: &[Node]) -> Res<Node> {
        let node = match &self.path[..] {
            [] => nodes.get(self.index).cloned(),
            [first, rest @ ..] => descend(nodes, first, rest)?.get(self.index).cloned(),
        };
        node.ok_or(INVALID_VALUE)
    }
}

impl Call<'_> {
    fn whereabouts(&self, graph: usize) -> InnerGraph {
        let outermost = InnerGraph { root: graph, path: Vec::new() };
        self.inner_graphs.get(&graph).cloned().unwrap_or(outermost)
    }

    pub(super) fn place_of(&self, node: usize) -> Res<NodePlace> {
        require(node != 0, INVALID_VALUE)?;
        let (graph, index) = split_handle(node);
        let InnerGraph { root, path } = self.whereabouts(graph);
        Ok(NodePlace { root, path, index })
    }

    /// Gives `handle` to one of the graphs that `node` holds.
    pub(super) fn name_inner_graph(&mut self, handle: usize, node: usize, body: usize) {
        let (graph, node) = split_handle(node);
        let mut inner = self.whereabouts(graph);
        inner.path.push(Step { node, body });
        self.inner_graphs.insert(handle, inner);
    }

    /// The graph may still be being captured.
    fn with_outermost<R>(&mut self, root: usize, read: impl FnOnce(&[Node]) -> Res<R>) -> Res<R> {
        match self.captures.open.get(&root) {
            Some(capture) => read(&capture.nodes),
            None => read(&self.graph(root)?.nodes),
        }
    }

    fn node(&mut self, node: usize) -> Res<Node> {
        let place = self.place_of(node)?;
        self.with_outermost(place.root, |nodes| place.node_in(nodes))
    }

    fn nodes_of(&mut self, graph: usize) -> Res<Arc<[Node]>> {
        let InnerGraph { root, path } = self.whereabouts(graph);
        match &path[..] {
            [] => Ok(self.graph(root)?.nodes),
            [first, rest @ ..] => self.with_outermost(root, |nodes| descend(nodes, first, rest)),
        }
    }
}

/// With no list, it gives the count. Otherwise the count is of the room, and then of what was written.
fn put_nodes(nodes: Vec<usize>, out: Ptr<CUgraphNode>, count: Ptr<usize>) -> Res {
    if out.is_null() {
        return count.put(nodes.len());
    }
    let room = count.get()?;
    require(room > 0, INVALID_VALUE)?;
    (0..room).try_for_each(|at| out.at(at).put_handle(nodes.get(at).copied().unwrap_or(0)))?;
    count.put(room.min(nodes.len()))
}

pub(super) fn nodes(
    c: &mut Call<'_>,
    graph: usize,
    out: Ptr<CUgraphNode>,
    count: Ptr<usize>,
) -> Res {
    let len = c.nodes_of(graph)?.len();
    put_nodes((0..len).map(|index| handle_of(graph, index)).collect(), out, count)
}

pub(super) fn dependencies(
    c: &mut Call<'_>,
    node: usize,
    out: Ptr<CUgraphNode>,
    count: Ptr<usize>,
) -> Res {
    let (graph, _) = split_handle(node);
    put_nodes(c.node(node)?.after.iter().map(|&it| handle_of(graph, it)).collect(), out, count)
}

pub(super) fn dependencies_v2(
    c: &mut Call<'_>,
    node: usize,
    out: Ptr<CUgraphNode>,
    data: Ptr<CUgraphEdgeData>,
    count: Ptr<usize>,
) -> Res {
    require(data.is_null() || !out.is_null(), INVALID_VALUE)?;
    dependencies(c, node, out, count)?;
    for index in 0..count.get()? {
        data.at(index).offer(CUgraphEdgeData::default());
    }
    Ok(())
}

pub(super) fn kind(c: &mut Call<'_>, node: usize, out: Ptr<Type>) -> Res {
    out.put(match c.node(node)?.work {
        Work::Kernel(_) | Work::Foreign(_) => Type::CU_GRAPH_NODE_TYPE_KERNEL,
        Work::Copy { .. } => Type::CU_GRAPH_NODE_TYPE_MEMCPY,
        Work::Fill { .. } => Type::CU_GRAPH_NODE_TYPE_MEMSET,
        Work::Host(_) => Type::CU_GRAPH_NODE_TYPE_HOST,
        Work::Child(_) => Type::CU_GRAPH_NODE_TYPE_GRAPH,
        Work::Conditional(_) => Type::CU_GRAPH_NODE_TYPE_CONDITIONAL,
        Work::RecordEvent(_) => Type::CU_GRAPH_NODE_TYPE_EVENT_RECORD,
        Work::Wait { .. } | Work::Store { .. } => Type::CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
        Work::Semaphore(it) if it.is_signal => Type::CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL,
        Work::Semaphore(_) => Type::CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT,
        Work::Allocate(_) => Type::CU_GRAPH_NODE_TYPE_MEM_ALLOC,
        Work::Free(_) => Type::CU_GRAPH_NODE_TYPE_MEM_FREE,
        _ => Type::CU_GRAPH_NODE_TYPE_EMPTY,
    })
}

/// It gives no arguments, and nothing at all for a stand-in's work.
pub(super) fn kernel_params(
    c: &mut Call<'_>,
    node: usize,
    out: Ptr<CUDA_KERNEL_NODE_PARAMS>,
) -> Res {
    let mut params = CUDA_KERNEL_NODE_PARAMS::default();
    match c.node(node)?.work {
        Work::Kernel(call) => {
            params.func = call.function as CUfunction;
            [params.gridDimX, params.gridDimY, params.gridDimZ] = call.geometry.grid;
            [params.blockDimX, params.blockDimY, params.blockDimZ] = call.geometry.block;
            params.sharedMemBytes = call.geometry.shared_memory;
        }
        Work::Foreign(_) => {}
        _ => return Err(INVALID_VALUE),
    }
    out.put(params)
}

pub(super) fn child(c: &mut Call<'_>, node: usize, out: Ptr<CUgraph>) -> Res {
    require(matches!(c.node(node)?.work, Work::Child(_)), INVALID_VALUE)?;
    let NodePlace { root, mut path, index } = c.place_of(node)?;
    path.push(Step { node: index, body: 0 });
    let wanted = InnerGraph { root, path };
    let known = c.inner_graphs.iter().find(|(_, inner)| **inner == wanted);
    let handle = known.map(|(&handle, _)| handle).unwrap_or_else(|| c.new_handle());
    out.put_handle(handle)?;
    c.inner_graphs.insert(handle, wanted);
    Ok(())
}

pub(super) fn find_in_clone(
    c: &mut Call<'_>,
    out: Ptr<CUgraphNode>,
    original: usize,
    clone: usize,
) -> Res {
    let (graph, index) = split_handle(original);
    let nodes = c.nodes_of(graph)?;
    require(index < nodes.len() && Arc::ptr_eq(&nodes, &c.nodes_of(clone)?), INVALID_VALUE)?;
    out.put_handle(handle_of(clone, index))
}
