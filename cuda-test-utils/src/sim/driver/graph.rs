//! Captured graphs: instantiating, launching, updating and printing them.

use std::fmt::Write;
use std::mem::discriminant;

use CUgraphExecUpdateResult as Update;

use super::graph_node::{has_loop_beside_condition, mixes_contexts};
use super::graph_params::keep_disabled;
use super::prelude::*;
use crate::sim::model::capture::Node;
use crate::sim::model::memory::Memory;

const AUTO_FREE_ON_LAUNCH: u64 = 1;
const SAME: Update = Update::CU_GRAPH_EXEC_UPDATE_SUCCESS;
const UPLOAD: u64 = 2;
const USE_NODE_PRIORITY: u64 = 8;

#[derive(Clone)]
pub(crate) struct Graph {
    /// Each comes after all that it depends on.
    pub(super) nodes: Arc<[Node]>,
    branches: usize,
}

pub(crate) struct Exec {
    pub(super) graph: Graph,
    /// The graph that it was instantiated from, by whose nodes it is changed even after an update.
    pub(super) source: usize,
    flags: u64,
    /// The lanes of all branches but the first, which runs in the launching stream.
    lanes: Vec<LaneId>,
    last_launch: Option<Point>,
}

impl Graph {
    pub(super) fn new(nodes: Vec<Node>, branches: usize) -> Self {
        Self { nodes: nodes.into(), branches }
    }
}

impl Call<'_> {
    pub(super) fn graph(&mut self, handle: usize) -> Res<Graph> {
        let graph = self.graphs.get(&handle).cloned();
        graph.ok_or_else(|| self.stale("graph", handle)).map_err(|_| INVALID_VALUE)
    }

    pub(super) fn exec(&mut self, handle: usize) -> Res<&mut Exec> {
        if !self.execs.contains_key(&handle) {
            self.stale("instantiated graph", handle);
        }
        self.execs.get_mut(&handle).ok_or(INVALID_VALUE)
    }
}

pub(super) fn create(c: &mut Call<'_>, out: Ptr<CUgraph>, flags: u32) -> Res {
    require(flags == 0, INVALID_VALUE)?;
    let handle = c.new_handle();
    out.put_handle(handle)?;
    c.graphs.insert(handle, Graph::new(Vec::new(), 1));
    Ok(())
}

pub(super) fn destroy(c: &mut Call<'_>, handle: usize) -> Res {
    c.graph(handle)?;
    c.graphs.remove(&handle);
    c.inner_graphs.retain(|_, inner| inner.root != handle);
    Ok(())
}

pub(super) fn print(c: &mut Call<'_>, handle: usize, path: Ptr<c_char>, _flags: u32) -> Res {
    let mut dot = String::from("digraph dot {\n");
    for (index, node) in c.graph(handle)?.nodes.iter().enumerate() {
        let kind = match node.work {
            Work::Copy { .. } => "MEMCPY",
            Work::Fill { .. } => "MEMSET",
            Work::Host(_) => "HOST",
            Work::RecordEvent(_) => "EVENT_RECORD",
            Work::Child(_) => "GRAPH",
            Work::Conditional(_) => "CONDITIONAL",
            Work::Allocate(_) => "MEM_ALLOC",
            Work::Free(_) => "MEM_FREE",
            _ => node.label,
        };
        _ = writeln!(dot, "\"node_{index}\"[label=\"{index}\\n{}\"];", kind.escape_default());
        for earlier in &node.after {
            _ = writeln!(dot, "\"node_{earlier}\" -> \"node_{index}\";");
        }
    }
    std::fs::write(path.to_text()?, dot + "}\n").map_err(|_| OPERATING_SYSTEM)
}

pub(super) fn instantiate(
    c: &mut Call<'_>,
    out: Ptr<CUgraphExec>,
    source: usize,
    flags: u64,
) -> Res {
    let graph = c.graph(source)?;
    c.current()?;
    require(flags < 16 && flags & UPLOAD == 0, INVALID_VALUE)?;
    if flags & !(AUTO_FREE_ON_LAUNCH | USE_NODE_PRIORITY) != 0 {
        return Err(c.unmodelled("launching graphs from the device"));
    }
    let is_instantiated = || c.execs.values().any(|exec| exec.source == source);
    require(graph.allocations().next().is_none() || !is_instantiated(), NOT_SUPPORTED)?;
    let is_uniform = !mixes_contexts(&graph.nodes);
    c.insist(is_uniform, INVALID_VALUE, format_args!("a body has kernels of several contexts"))?;
    require(c.conditions.values().all(|it| it.is_used || it.graph != source), INVALID_VALUE)?;
    if has_loop_beside_condition(&graph.nodes) {
        let message = "a graph has a loop, and a conditional node that may run at the same time";
        c.report(FindingKind::LoopBesideCondition, None, message.into());
    }
    let (handle, (lanes, last_launch)) = (c.new_handle(), Default::default());
    out.put_handle(handle)?;
    c.execs.insert(handle, Exec { graph, source, flags, lanes, last_launch });
    Ok(())
}

pub(super) fn instantiate_with(
    c: &mut Call<'_>,
    out: Ptr<CUgraphExec>,
    source: usize,
    pointer: Ptr<CUDA_GRAPH_INSTANTIATE_PARAMS>,
) -> Res {
    let mut params = pointer.get()?;
    let result = instantiate(c, out, source, params.flags & !UPLOAD);
    params.result_out = match result {
        Ok(()) => CUgraphInstantiateResult::CUDA_GRAPH_INSTANTIATE_SUCCESS,
        Err(_) => CUgraphInstantiateResult::CUDA_GRAPH_INSTANTIATE_ERROR,
    };
    pointer.put(params).and(result)
}

pub(super) fn exec_flags(c: &mut Call<'_>, handle: usize, out: Ptr<u64>) -> Res {
    out.put(c.exec(handle)?.flags)
}

pub(super) fn destroy_exec(c: &mut Call<'_>, handle: usize) -> Res {
    c.exec(handle)?;
    c.execs.remove(&handle);
    Ok(())
}

pub(super) fn upload(c: &mut Call<'_>, handle: usize, stream: usize) -> Res {
    let (lane, graph) = (c.lane(stream)?, c.exec(handle)?.graph.clone());
    c.captures.refuse_on(lane)?;
    c.back_graph_memory(&graph)?;
    c.queue(lane, Work::Marker)
}

pub(super) fn launch(c: &mut Call<'_>, handle: usize, stream: usize) -> Res {
    let origin = c.lane(stream)?;
    c.captures.refuse_on(origin)?;
    let exec = c.exec(handle)?;
    let (graph, flags, last_launch) = (exec.graph.clone(), exec.flags, exec.last_launch.clone());
    let mut lanes = exec.lanes.clone();
    graph.nodes.iter().try_for_each(|node| c.grow_stacks(origin, &node.work))?;
    c.couple(origin)?;
    let context = c.schedule.lanes[origin].context;
    lanes.resize_with(graph.branches - 1, || c.side_lane(context));
    let in_green = c.schedule.lanes[origin].green.is_some();
    let hidden = lanes.iter().chain([&origin]).filter(|_| in_green);
    let hidden = Vec::from_iter(hidden.map(|&lane| c.schedule.tail_in_primary(lane)));
    // Launches of one graph never overlap.
    last_launch.inspect(|point| c.schedule.join(origin, point));
    for region in graph.kept_allocations() {
        if c.memory.regions.contains_key(&region.start) {
            require(flags & AUTO_FREE_ON_LAUNCH != 0, INVALID_VALUE)?;
            c.free_in_order(origin, region.clone())?;
        }
    }
    c.back_graph_memory(&graph)?;
    c.keep_graph_memory(&graph);
    let start = c.schedule.tail(origin);
    lanes.iter().for_each(|&lane| c.schedule.join(lane, &start));
    let mut points: Vec<Point> = Vec::with_capacity(graph.nodes.len());
    for node in graph.nodes.iter() {
        let lane = node.branch.checked_sub(1).map_or(origin, |branch| lanes[branch]);
        for &earlier in node.after.iter().filter(|&&it| points[it].stamp.lane != lane) {
            c.schedule.join(lane, &points[earlier]);
        }
        enqueue(c, lane, node)?;
        points.push(c.schedule.tail(lane));
    }
    for &lane in &lanes {
        let tail = c.schedule.tail(lane);
        c.schedule.join(origin, &tail);
    }
    c.queue(origin, Work::Marker)?;
    for before in hidden {
        c.schedule.hide_from_primary(before);
    }
    let end = c.schedule.tail(origin);
    let exec = c.exec(handle)?;
    (exec.lanes, exec.last_launch) = (lanes, Some(end));
    Ok(())
}

fn enqueue(c: &mut Call<'_>, lane: LaneId, node: &Node) -> Res {
    if !node.is_enabled {
        return Ok(());
    }
    if let Work::Child(nodes) = &node.work {
        return nodes.iter().try_for_each(|node| enqueue(c, lane, node));
    }
    c.enqueue(lane, node.label, node.work.clone());
    if let Work::RecordEvent(event) = node.work { c.record_now(event, lane) } else { Ok(()) }
}

fn compare(memory: &Memory, old: &[Node], new: &[Node]) -> Update {
    let pairs = || old.iter().zip(new);
    if old.len() != new.len() || pairs().any(|(old, new)| old.after != new.after) {
        Update::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED
    } else if pairs().any(|(old, new)| discriminant(&old.work) != discriminant(&new.work)) {
        Update::CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED
    } else {
        let mut results = pairs().map(|(old, new)| compare_inside(memory, old, new));
        results.find(|&result| result != SAME).unwrap_or(SAME)
    }
}

fn compare_inside(memory: &Memory, old: &Node, new: &Node) -> Update {
    let may_change = match (&old.work, &new.work) {
        (Work::Conditional(old), Work::Conditional(new)) => {
            (old.kind, old.bodies.len()) == (new.kind, new.bodies.len())
        }
        (Work::Copy { from, to, .. }, Work::Copy { from: new_from, to: new_to, .. }) => {
            let sides = [(from, new_from), (to, new_to)];
            sides.into_iter().all(|(old, new)| memory.may_replace(old, new, Engine::Copy(0)))
        }
        _ => true,
    };
    if !may_change {
        return Update::CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED;
    }
    let pairs = old.inner_graphs().into_iter().zip(new.inner_graphs());
    pairs
        .map(|(old, new)| compare(memory, &old, &new))
        .find(|&result| result != SAME)
        .unwrap_or(SAME)
}

pub(super) fn update_v1(
    c: &mut Call<'_>,
    handle: usize,
    source: usize,
    error_node: Ptr<CUgraphNode>,
    out: Ptr<Update>,
) -> Res {
    let mut graph = c.graph(source)?;
    let old = c.exec(handle)?.graph.nodes.clone();
    let result = compare(&c.memory, &old, &graph.nodes);
    error_node.offer(std::ptr::null_mut());
    out.put(result)?;
    require(result == SAME, GRAPH_EXEC_UPDATE_FAILURE)?;
    keep_disabled(&old, &mut Vec::new(), &mut graph.nodes);
    c.exec(handle)?.graph = graph;
    Ok(())
}

pub(super) fn update(
    c: &mut Call<'_>,
    handle: usize,
    source: usize,
    out: Ptr<CUgraphExecUpdateResultInfo>,
) -> Res {
    out.put(CUgraphExecUpdateResultInfo::default())?;
    // The result is the first field.
    update_v1(c, handle, source, Ptr::null(), out.cast())
}
