//! Changes to single nodes, of a graph or of an instantiated one.

use super::graph_query::Step;
use super::prelude::*;
use crate::sim::lock;
use crate::sim::model::capture::Node;
use crate::sim::model::conditional::Conditional;
use crate::sim::model::memory::Memory;
use crate::sim::model::work::{Operand, Shape};

/// The parameters of one kind of node.
pub(super) trait Params: Copy {
    /// What `old` does once it has these.
    fn apply(c: &mut Call<'_>, params: Ptr<Self>, old: &Node) -> Res<Node>;
}

impl Params for CUDA_KERNEL_NODE_PARAMS {
    fn apply(c: &mut Call<'_>, params: Ptr<Self>, old: &Node) -> Res<Node> {
        let Work::Kernel(call) = &old.work else { return Err(INVALID_VALUE) };
        let (label, work) = c.changed_kernel(call, params)?;
        Ok(Node { label, work, ..old.clone() })
    }
}

impl Params for CUDA_MEMCPY3D {
    fn apply(c: &mut Call<'_>, params: Ptr<Self>, old: &Node) -> Res<Node> {
        let raw = params.get()?;
        let Work::Copy { to, from, shape: Shape { rows: 1, .. } } = &old.work else {
            return Err(INVALID_VALUE);
        };
        require(raw.Height == 1 && raw.Depth == 1, INVALID_VALUE)?;
        if [raw.srcMemoryType, raw.dstMemoryType] != [CUmemorytype::CU_MEMORYTYPE_UNIFIED; 2] {
            return Err(c.unmodelled("changing a copy to addresses that are not unified"));
        }
        let shape = Shape::line(raw.WidthInBytes as u64);
        let source = raw.srcDevice + raw.srcXInBytes as u64;
        let target = raw.dstDevice + raw.dstXInBytes as u64;
        let from = c.changed_operand(from, source, shape, Mode::Read, Engine::Copy)?;
        let to = c.changed_operand(to, target, shape, Mode::Write, Engine::Copy)?;
        Ok(Node { work: Work::Copy { to, from, shape }, ..old.clone() })
    }
}

impl Params for CUDA_MEMSET_NODE_PARAMS {
    fn apply(c: &mut Call<'_>, params: Ptr<Self>, old: &Node) -> Res<Node> {
        let raw = params.get()?;
        let Work::Fill { to, pattern, shape } = &old.work else { return Err(INVALID_VALUE) };
        let width = u64::from(raw.elementSize);
        let has_same_size = width == pattern.len() as u64
            && raw.width as u64 == shape.row_bytes / width
            && (raw.height, shape.rows) == (1, 1);
        // The driver allows other sizes only when it happens to have room for them.
        require(has_same_size && raw.dst.is_multiple_of(width), INVALID_VALUE)?;
        let to = c.changed_operand(to, raw.dst, *shape, Mode::Write, Engine::Compute)?;
        let pattern = raw.value.to_le_bytes()[..pattern.len()].to_vec();
        Ok(Node { work: Work::Fill { to, pattern, shape: *shape }, ..old.clone() })
    }
}

impl Call<'_> {
    fn changed_operand(
        &mut self,
        old: &Operand,
        address: u64,
        shape: Shape,
        mode: Mode,
        engine: fn(usize) -> Engine,
    ) -> Res<Operand> {
        require(shape.row_bytes > 0, INVALID_VALUE)?;
        let context = self.current()?;
        let device = self.device_of(context)?;
        self.memory.check(address, shape.row_bytes, mode, engine(device))?;
        let new = Operand::Tracked { address, pitch: 0 };
        require(self.memory.may_replace(old, &new, engine(device)), INVALID_VALUE)?;
        Ok(new)
    }
}

impl Memory {
    /// Whether a node may be changed from one operand to the other. They are on the same device, or both
    /// on the host. A copy also tells a context's own device memory from a pool's or a mapping's.
    pub(super) fn may_replace(&self, old: &Operand, new: &Operand, engine: Engine) -> bool {
        let class = |operand: &Operand| {
            let Operand::Tracked { address, .. } = operand else { return Some(None) };
            let region = self.find(*address)?;
            let Place::Device(device) = region.place else { return Some(None) };
            let is_of_context = matches!(region.origin, Origin::Linear | Origin::Global);
            Some(Some((device, is_of_context && matches!(engine, Engine::Copy(_)))))
        };
        // The old memory may be gone.
        class(old).is_none_or(|old| Some(old) == class(new))
    }
}

/// Edits the node at `index` of the graph that `path` leads to. Queued launches, and other graphs that
/// share its nodes, keep the old one.
fn edit(nodes: &mut [Node], path: &[Step], index: usize, change: impl FnOnce(&mut Node)) {
    let [step, rest @ ..] = path else { return change(&mut nodes[index]) };
    match &mut nodes[step.node].work {
        Work::Child(inner) => edit(Arc::make_mut(inner), rest, index, change),
        Work::Conditional(conditional) => {
            let mut copy = Conditional::clone(conditional);
            let mut body = lock(&copy.bodies[step.body]).clone();
            edit(&mut body, rest, index, change);
            copy.bodies[step.body] = Arc::new(body.into());
            *conditional = Arc::new(copy);
        }
        _ => {}
    }
}

/// Replaces a node of an instantiated graph with what `change` makes of it.
fn replace_in_exec(
    c: &mut Call<'_>,
    exec: usize,
    node: usize,
    change: impl FnOnce(&mut Call<'_>, &Node) -> Res<Node>,
) -> Res {
    let place = c.place_of(node)?;
    require(c.exec(exec)?.source == place.root, INVALID_VALUE)?;
    c.graph(place.root)?;
    let old = place.node_in(&c.exec(exec)?.graph.nodes)?;
    let new = change(c, &old)?;
    let nodes = Arc::make_mut(&mut c.exec(exec)?.graph.nodes);
    edit(nodes, &place.path, place.index, |node| *node = new);
    Ok(())
}

pub(super) fn set<P: Params>(c: &mut Call<'_>, node: usize, params: Ptr<P>) -> Res {
    let place = c.place_of(node)?;
    let old = place.node_in(&c.graph(place.root)?.nodes)?;
    let new = P::apply(c, params, &old)?;
    let graph = c.graphs.get_mut(&place.root).ok_or(INVALID_VALUE)?;
    edit(Arc::make_mut(&mut graph.nodes), &place.path, place.index, |node| *node = new);
    Ok(())
}

pub(super) fn set_kernel_in_exec(
    c: &mut Call<'_>,
    exec: usize,
    node: usize,
    params: Ptr<CUDA_KERNEL_NODE_PARAMS>,
) -> Res {
    set_in_exec(c, exec, node, params, 0)
}

pub(super) fn set_in_exec<P: Params>(
    c: &mut Call<'_>,
    exec: usize,
    node: usize,
    params: Ptr<P>,
    _context: usize,
) -> Res {
    replace_in_exec(c, exec, node, |c, old| P::apply(c, params, old))
}

pub(super) fn set_enabled(c: &mut Call<'_>, exec: usize, node: usize, is_enabled: u32) -> Res {
    replace_in_exec(c, exec, node, |_, old| {
        let can_be = matches!(old.work, Work::Kernel(_) | Work::Copy { .. } | Work::Fill { .. });
        require(can_be, INVALID_VALUE)?;
        Ok(Node { is_enabled: is_enabled != 0, ..old.clone() })
    })
}

/// Disables the nodes of `new` whose partners in `old`, which has the same shape, are disabled.
pub(super) fn keep_disabled(old: &[Node], path: &mut Vec<Step>, new: &mut Arc<[Node]>) {
    for (index, node) in old.iter().enumerate() {
        if !node.is_enabled {
            edit(Arc::make_mut(new), path, index, |node| node.is_enabled = false);
        }
        for (body, inner) in node.inner_graphs().iter().enumerate() {
            path.push(Step { node: index, body });
            keep_disabled(inner, path, new);
            path.pop();
        }
    }
}
