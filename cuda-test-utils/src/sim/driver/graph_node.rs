//! Nodes that are added to a graph by hand.

use std::collections::BTreeSet;

use CUgraphConditionalNodeType as Type;

use super::prelude::*;
use crate::sim::lock;
use crate::sim::model::capture::Node;
use crate::sim::model::conditional::{Body, Condition, Conditional, Kind};

/// A node's handle is its graph's, and then its place in this many bits.
const PLACE_BITS: u32 = 24;

pub(super) fn handle_of(graph: usize, index: usize) -> usize {
    graph << PLACE_BITS | index
}

/// A node's graph, and its place there.
pub(super) fn split_handle(node: usize) -> (usize, usize) {
    (node >> PLACE_BITS, node % (1 << PLACE_BITS))
}

/// Where a node is among the `len` of `graph`.
pub(super) fn index_of(node: usize, graph: usize, len: usize) -> Res<usize> {
    node.checked_sub(handle_of(graph, 0)).filter(|&index| index < len).ok_or(INVALID_VALUE)
}

/// Whether any node, at any depth, has such work.
fn holds(nodes: &[Node], is_wanted: &impl Fn(&Work) -> bool) -> bool {
    nodes.iter().any(|node| {
        is_wanted(&node.work)
            || match &node.work {
                Work::Child(inner) => holds(inner, is_wanted),
                Work::Conditional(it) => it.bodies.iter().any(|body| holds(&lock(body), is_wanted)),
                _ => false,
            }
    })
}

/// Whether a conditional node's body has a kernel of another context than the node's.
pub(super) fn mixes_contexts(nodes: &[Node]) -> bool {
    holds(nodes, &|work| {
        let Work::Conditional(node) = work else { return false };
        let is_foreign = |work: &Work| matches!(work, Work::Kernel(it) if it.green != node.green);
        node.bodies.iter().any(|body| holds(&lock(body), &is_foreign))
    })
}

/// Whether nothing orders some loop against another conditional node, at any depth.
pub(super) fn has_loop_beside_condition(nodes: &[Node]) -> bool {
    let is_loop = |work: &Work| matches!(work, Work::Conditional(it) if it.kind == Kind::While);
    let loops = |index: usize| holds(&nodes[index..=index], &is_loop);
    // For each node, the conditional nodes that it is or follows.
    let mut follows: Vec<Arc<BTreeSet<usize>>> = Vec::with_capacity(nodes.len());
    let mut conditionals = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let mut earlier = match node.after[..] {
            [only] => follows[only].clone(),
            _ => Arc::new(node.after.iter().flat_map(|&it| follows[it].iter().copied()).collect()),
        };
        if let Work::Conditional(conditional) = &node.work {
            let has_loop = loops(index);
            let mut beside = conditionals.iter().filter(|(other, _)| !earlier.contains(other));
            if beside.any(|&(_, other_has_loop)| has_loop || other_has_loop)
                || conditional.bodies.iter().any(|body| has_loop_beside_condition(&lock(body)))
            {
                return true;
            }
            conditionals.push((index, has_loop));
            Arc::make_mut(&mut earlier).insert(index);
        }
        follows.push(earlier);
    }
    false
}

fn fits_in_body(work: &Work) -> bool {
    use Work::*;
    matches!(
        work,
        Marker | Kernel(_) | Foreign(_) | Copy { .. } | Fill { .. } | Child(_) | Conditional(_)
    )
}

impl Call<'_> {
    fn add_node(
        &mut self,
        out: Ptr<CUgraphNode>,
        graph: usize,
        after: Ptr<CUgraphNode>,
        count: usize,
        work: Work,
    ) -> Res {
        out.check()?;
        let after = after.to_vec(count)?;
        let mut node =
            Node { label: self.name, work, after: Vec::new(), branch: 0, is_enabled: true };
        let body = self.bodies.get(&graph).and_then(std::sync::Weak::upgrade);
        let is_unfit = || holds(std::slice::from_ref(&node), &|work| !fits_in_body(work));
        require(body.is_none() || !is_unfit(), NOT_SUPPORTED)?;
        let add = |nodes: &mut Vec<Node>| {
            let earlier = after.iter().map(|&it| index_of(it as usize, graph, nodes.len()));
            node.after = earlier.collect::<Res<_>>()?;
            node.branch = node.after.last().map_or(0, |&earlier| nodes[earlier].branch);
            nodes.push(node);
            out.put_handle(handle_of(graph, nodes.len() - 1))
        };
        match (body, self.captures.open.get_mut(&graph)) {
            (Some(body), _) => add(&mut lock(&body)),
            (_, Some(capture)) if !capture.is_invalid => add(&mut capture.nodes),
            (_, Some(_)) => Err(self.stale("graph of a ruined capture", graph)),
            _ => Err(self.unmodelled("adding nodes outside a capture or a conditional's body")),
        }
    }
}

pub(super) fn add_child(
    c: &mut Call<'_>,
    out: Ptr<CUgraphNode>,
    graph: usize,
    after: Ptr<CUgraphNode>,
    count: usize,
    child: usize,
) -> Res {
    let nodes = c.graph(child)?.nodes;
    let is_unfit =
        |work: &Work| matches!(work, Work::Conditional(_) | Work::Allocate(_) | Work::Free(_));
    require(!holds(&nodes, &is_unfit), NOT_SUPPORTED)?;
    c.add_node(out, graph, after, count, Work::Child(nodes))
}

pub(super) fn new_condition(
    c: &mut Call<'_>,
    out: Ptr<u64>,
    graph: usize,
    _context: usize,
    _default: u32,
    flags: u32,
) -> Res {
    if flags != 0 {
        return Err(c.unmodelled("a condition's default value"));
    }
    require(c.captures.open.contains_key(&graph) || c.bodies.contains_key(&graph), INVALID_VALUE)?;
    let handle = c.new_handle() as u64;
    out.put(handle)?;
    c.conditions.insert(handle, Condition { graph, is_used: false, value: 0 });
    Ok(())
}

pub(super) fn add(
    c: &mut Call<'_>,
    out: Ptr<CUgraphNode>,
    graph: usize,
    after: Ptr<CUgraphNode>,
    count: usize,
    pointer: Ptr<CUgraphNodeParams>,
) -> Res {
    let mut params = pointer.get()?;
    if params.type_ != CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL {
        return Err(c.unmodelled("adding this kind of node"));
    }
    // SAFETY: the type says which field is set.
    let raw = unsafe { &mut params.__bindgen_anon_1.conditional };
    let has_else = c.config.version >= DriverVersion::new(12, 8);
    let kind = match (raw.type_, raw.size) {
        (Type::CU_GRAPH_COND_TYPE_IF, 1) => Kind::If,
        (Type::CU_GRAPH_COND_TYPE_WHILE, 1) => Kind::While,
        (Type::CU_GRAPH_COND_TYPE_IF, 2) if has_else => Kind::If,
        (Type::CU_GRAPH_COND_TYPE_SWITCH, 1..) if has_else => Kind::Switch,
        _ => return Err(INVALID_VALUE),
    };
    let is_free = |condition: &Condition| condition.graph == graph && !condition.is_used;
    require(c.conditions.get(&raw.handle).is_some_and(is_free), INVALID_VALUE)?;
    let bodies = Vec::from_iter((0..raw.size).map(|_| Arc::<Body>::default()));
    let handles = Vec::from_iter(bodies.iter().map(|_| c.new_handle()));
    let green = Some(raw.ctx as usize).filter(|context| c.greens.contains_key(context));
    let node = Arc::new(Conditional { condition: raw.handle, kind, green, bodies, handles });
    c.add_node(out, graph, after, count, Work::Conditional(node.clone()))?;
    c.conditions.entry(raw.handle).and_modify(|condition| condition.is_used = true);
    c.bodies.retain(|_, body| body.strong_count() > 0);
    c.bodies.extend(node.handles.iter().copied().zip(node.bodies.iter().map(Arc::downgrade)));
    for (body, &handle) in node.handles.iter().enumerate() {
        c.name_inner_graph(handle, out.get()? as usize, body);
    }
    raw.phGraph_out = node.handles.as_ptr().cast_mut().cast();
    pointer.put(params)
}
