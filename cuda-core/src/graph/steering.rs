//! Adding conditional nodes to the driver's graph, with the kernel that sets their conditions.
#![allow(unsafe_code)]

use std::ffi::CStr;

use cuda_driver::{
    CaptureMode, Condition, DevicePtr, Function, Graph, GraphNode, LaunchConfig, StreamPriority,
};

use super::capture::Capture;
use super::changeable::{BodyPiece, Changeables};
use super::conditional::{ConditionalNode, Step};
use super::exec::frontier;
use crate::base::Result;
use crate::context::{Blocking, Entered, Need, Teardown};
use crate::runtime::Stream;

/// Sets a condition to the value of `word`. With `turns`, it counts there, and ends a loop at `most`.
const SETTER: &CStr = c"
.version 7.0
.target sm_60
.address_size 64

.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);

.visible .entry ferrule_set_condition(
    .param .u64 condition, .param .u64 word, .param .u64 turns, .param .u32 most, .param .u32 is_first)
{
    .reg .pred %skip;
    .reg .u32 %value, %made, %most, %is_first;
    .reg .u64 %condition, %word, %turns;
    ld.param.u64 %condition, [condition];
    ld.param.u64 %word, [word];
    ld.param.u64 %turns, [turns];
    ld.param.u32 %most, [most];
    ld.param.u32 %is_first, [is_first];
    ld.u32 %value, [%word];
    setp.eq.u64 %skip, %turns, 0;
    @%skip bra SET;
    mov.u32 %made, 0;
    setp.ne.u32 %skip, %is_first, 0;
    @!%skip ld.u32 %made, [%turns];
    @!%skip add.u32 %made, %made, 1;
    st.u32 [%turns], %made;
    setp.ge.u32 %skip, %made, %most;
    @%skip mov.u32 %value, 0;
SET:
    {
        .param .b64 handle;
        .param .b32 value;
        st.param.b64 [handle], %condition;
        st.param.b32 [value], %value;
        call.uni cudaGraphSetConditional, (handle, value);
    }
    ret;
}";

impl Teardown for Function {
    fn blocking(&self) -> Blocking {
        Blocking::OnDevice
    }
}

/// For the conditional nodes of one capture's stream.
pub(super) struct Steering<'s> {
    stream: &'s Stream,
    /// The device keeps it, and each graph keeps its device.
    setter: &'s Function,
}

impl<'s> Steering<'s> {
    pub(super) fn new(stream: &'s Stream) -> Result<Self> {
        let slot = &stream.device().made_at_first_use().condition_setter;
        let gpu = stream.gpu();
        if let Some(setter) = slot.get() {
            return Ok(Self { stream, setter });
        }
        // SAFETY: the image is text with a NUL at its end.
        let module = unsafe { gpu.load_module(SETTER.to_bytes_with_nul())? };
        let need = Need::unknown("a module");
        let setter = gpu
            .deferred_drop(gpu.with_recovery(need, |_| module.function(c"ferrule_set_condition"))?);
        Ok(Self { stream, setter: slot.get_or_init(|| setter) })
    }

    /// Adds `node` after the stream's work so far. The caller is editing the capture, which holds all
    /// that the node uses.
    pub(super) fn attach(
        &self,
        entered: &Entered,
        capture: &Capture,
        node: ConditionalNode,
    ) -> Result<()> {
        let gpu = self.stream.gpu();
        let green = self.stream.queue().green();
        let has_loop = node.has_loop();
        let mut after = capture.nodes.lock().conditional_order.before(has_loop);
        // SAFETY: the capture is being edited, keeps its partition, and outlives these handles.
        unsafe {
            let context = gpu.context_of(entered, green)?;
            let (graph, last) = frontier(self.stream)?;
            let mut graph = Graph::borrow_raw(&context, graph.as_raw());
            // The driver refuses an edge that is given twice.
            after.retain(|node| !last.contains(node));
            after.extend(last);
            let mut pieces = Vec::new();
            let node = self.add(&mut graph, &after, node, &mut pieces)?;
            let mut nodes = capture.nodes.lock();
            nodes.conditional_order.add(node, has_loop);
            for (number, (child, mut changeables)) in pieces.into_iter().enumerate() {
                for changeable in changeables.values_mut() {
                    changeable.piece = Some(BodyPiece { conditional: node, number, child });
                }
                nodes.changeables.extend(changeables);
            }
            drop(nodes);
            Ok(self.stream.queue().raw().continue_capture_after(node)?)
        }
    }

    /// `pieces` gets each child node that a piece of a body becomes, with the nodes that can be changed
    /// in that.
    ///
    /// # Safety
    /// The nodes of `after` are the graph's, which holds all that `node` uses.
    unsafe fn add(
        &self,
        graph: &mut Graph,
        after: &[GraphNode],
        mut node: ConditionalNode,
        pieces: &mut Vec<(GraphNode, Changeables)>,
    ) -> Result<GraphNode> {
        let condition = graph.new_condition()?;
        // SAFETY: each node is given to the graph that made it, and each body ends with this call.
        unsafe {
            let set = self.add_setter(graph, after, condition, &node, true)?;
            let (added, bodies) = graph.add_conditional(&[set], node.kind, condition)?;
            for (mut body, steps) in bodies.into_iter().zip(std::mem::take(&mut node.bodies)) {
                let mut last = None;
                for step in steps {
                    last = match step {
                        Step::Work(mut work, changeables) => match work.node_count()? {
                            0 => last,
                            _ => {
                                let child = body.add_child(last.as_slice(), &mut work)?;
                                pieces.push((child, find_copies(&mut body, child, changeables)?));
                                Some(child)
                            }
                        },
                        Step::Conditional(inner) => {
                            Some(self.add(&mut body, last.as_slice(), inner, pieces)?)
                        }
                    };
                }
                if node.turns.is_some() {
                    self.add_setter(&mut body, last.as_slice(), condition, &node, false)?;
                }
            }
            Ok(added)
        }
    }

    /// The launch is captured and added as a child, as the rest of a body is.
    ///
    /// # Safety
    /// As [`Steering::add`].
    unsafe fn add_setter(
        &self,
        graph: &mut Graph,
        after: &[GraphNode],
        condition: Condition,
        node: &ConditionalNode,
        is_first: bool,
    ) -> Result<GraphNode> {
        let (turns, most) = node.turns.unwrap_or((DevicePtr::NULL, 0));
        let mut wide = [condition.as_raw(), node.word.as_raw(), turns.as_raw()];
        let mut narrow = [most, is_first.into()];
        let wide = wide.iter_mut().map(|value| std::ptr::from_mut(value).cast());
        let narrow = narrow.iter_mut().map(|value| std::ptr::from_mut(value).cast());
        let mut arguments = Vec::from_iter(wide.chain(narrow));
        // SAFETY: the stream is ours alone and runs nothing. The arguments are the kernel's.
        unsafe {
            let stream = self
                .stream
                .gpu()
                .create_stream(self.stream.queue().green(), StreamPriority::DEFAULT)?;
            stream.begin_capture(CaptureMode::Relaxed)?;
            let launched = stream.launch(self.setter, &LaunchConfig::new(1, 1), &mut arguments);
            let captured = stream.end_capture().inspect_err(|_| _ = stream.end_capture());
            Ok(graph.add_child(after, &mut launched.and(captured)?)?)
        }
    }
}

/// Points `changeables` at their copies in `child`.
///
/// # Safety
/// `child` is a node of `body`, and a copy of the graph that they are in.
unsafe fn find_copies(
    body: &mut Graph,
    child: GraphNode,
    mut changeables: Changeables,
) -> Result<Changeables> {
    for node in changeables.values_mut() {
        // SAFETY: passed on to the caller.
        node.raw = unsafe { body.graph_in(child)?.copy_of(node.raw)? };
    }
    Ok(changeables)
}
