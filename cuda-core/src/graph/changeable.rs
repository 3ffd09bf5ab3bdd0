//! What launches, copies and fills that can be changed have in common.
#![allow(unsafe_code)]

use std::ops::RangeBounds;
use std::sync::Arc;

use cuda_driver::{DeviceId, DevicePtr, FillWord, GraphExec, GraphNode, NodeParams};
use rustc_hash::FxHashMap;

use super::Graph;
use super::exec::{Executable, GRAPH, frontier};
use super::resources::{Recorded, Shape};
use crate::base::{Error, ErrorKind, MemoryKind, Result};
use crate::context::{Entered, IfAsleep};
use crate::memory::{Access, Captured, Holdings, Mappings, NodeNumber};
use crate::ops::StoredLaunch;
use crate::runtime::Stream;

/// A [`LaunchNode`](crate::LaunchNode), a [`CopyNode`](crate::CopyNode) or a
/// [`FillNode`](crate::FillNode).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ChangeableNode(pub(super) NodeNumber);

pub(super) type Changeables = FxHashMap<NodeNumber, Changeable>;

pub(super) struct Changeable {
    /// In the graph that was recorded last.
    pub(super) raw: GraphNode,
    pub(super) piece: Option<BodyPiece>,
    pub(super) work: NodeWork,
    pub(super) is_enabled: bool,
    /// Whether the executable graph has `work`, and the recorded one does not.
    is_changed: bool,
}

/// The part of a conditional node's body that a node is in.
#[derive(Clone, Copy)]
pub(super) struct BodyPiece {
    /// The outermost conditional node around it.
    pub(super) conditional: GraphNode,
    /// How many pieces come before it in that.
    pub(super) number: usize,
    /// The child node that it is.
    pub(super) child: GraphNode,
}

#[derive(Clone)]
pub(super) enum NodeWork {
    Launch(StoredLaunch),
    Copy { source: Side, target: Side },
    Fill { target: Side, word: FillWord },
}

/// The memory on one side of a copy or a fill.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub(super) start: DevicePtr,
    pub(super) bytes: usize,
    pub(super) kind: MemoryKind,
    pub(super) device: DeviceId,
}

/// An update gives the graph's names out again, even if it then fails.
pub(super) fn of_another_kind() -> Error {
    Error::invalid("the node is from an update that failed; use the one from the capture before")
}

impl NodeWork {
    fn with_params<R>(&self, set: impl FnOnce(NodeParams<'_>) -> R) -> R {
        match *self {
            Self::Launch(ref launch) => launch.with_params(set),
            Self::Copy { source, target } => {
                set(NodeParams::Copy { from: source.start, to: target.start, bytes: source.bytes })
            }
            Self::Fill { target, word } => {
                set(NodeParams::Fill { to: target.start, word, count: target.bytes / word.width() })
            }
        }
    }

    /// Only the driver knows which memory is plain, since any may have come from another library.
    fn explain_refusal(&self, error: Error) -> Error {
        if !matches!(self, Self::Copy { .. }) || error.kind() != ErrorKind::InvalidArgument {
            return error;
        }
        error.about(
            "the driver does not change a copy between plain device memory and an arena's, a pool's \
             or a virtual buffer's; use the same sort of resource, or capture the graph again",
        )
    }

    /// # Safety
    /// The work has been checked for this stream, and its uses of memory are declared.
    unsafe fn queue(&self, stream: &cuda_driver::Stream) -> cuda_driver::Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match *self {
                Self::Launch(ref launch) => {
                    stream.launch(launch.kernel.function(), &launch.config, &mut launch.pointers())
                }
                Self::Copy { source, target } => {
                    stream.copy(source.start, target.start, source.bytes)
                }
                Self::Fill { target, word } => {
                    stream.fill(target.start, word, target.bytes / word.width())
                }
            }
        }
    }
}

impl Stream {
    /// Records `work` as one node, with a slot for each of its operands.
    ///
    /// # Safety
    /// The work has been checked for this stream, and `slots` are its uses of memory.
    pub(super) unsafe fn record_node(
        &self,
        work: NodeWork,
        slots: &[Option<Access<'_>>],
    ) -> Result<ChangeableNode> {
        let capture = self.capture_for("a node that can be changed")?;
        let _editing = capture.edit()?;
        let number = capture.next_node_number();
        let (_, last) = Captured::add_node(capture, self, number, slots, || {
            let submission = self.submit(slots.iter().flatten().copied())?;
            if let NodeWork::Launch(launch) = &work {
                capture.keep(launch.kernel.module().loaded());
            }
            // SAFETY: the uses are declared, and the capture is being edited.
            unsafe {
                work.queue(submission.raw())?;
                frontier(self)
            }
        })?;
        let &[raw] = &last[..] else {
            return Err(Error::of(
                ErrorKind::Capture,
                "the driver made no single node of the work",
            ));
        };
        let node = Changeable { raw, piece: None, work, is_enabled: true, is_changed: false };
        capture.nodes.lock().changeables.insert(number, node);
        Ok(ChangeableNode(number))
    }
}

impl Graph {
    /// Makes later replays run one node, or pass over it. They are ordered as if it ran.
    pub fn set_enabled(&mut self, node: impl Into<ChangeableNode>, is_enabled: bool) -> Result<()> {
        let ChangeableNode(number) = node.into();
        let executable = &mut *self.executable;
        executable.find(number)?;
        let raw = executable.instantiated_node(number);
        // SAFETY: a graph with such nodes keeps the source that it was instantiated from.
        unsafe { executable.exec.set_enabled(raw, is_enabled)? };
        executable.recorded.note_enabled(number, is_enabled);
        Ok(())
    }
}

impl Executable {
    /// What a node does now, and a stream in the graph's partition to check changes against.
    pub(super) fn find(&self, number: NodeNumber) -> Result<(&NodeWork, &Stream)> {
        let shape = &self.recorded.shape;
        let found = shape.changeables.get(&number).zip(shape.outside.as_ref());
        let (node, stream) = found.ok_or_else(|| Error::invalid("the node is another graph's"))?;
        stream.driver().check_process()?;
        Ok((&node.work, stream))
    }

    fn instantiated_node(&self, number: NodeNumber) -> GraphNode {
        let first = self.first.as_ref().map(|first| &first.changeables);
        first.unwrap_or(&self.recorded.shape.changeables)[&number].raw
    }

    /// Gives a node other work of the same kind. On failure nothing changes.
    ///
    /// # Safety
    /// `work` has been checked for the stream that [`Executable::find`] gives. It uses the memory that
    /// the node did, but with `new` in place of that range of its slots.
    pub(super) unsafe fn change(
        &mut self,
        stream: &Stream,
        number: NodeNumber,
        work: NodeWork,
        slots: impl RangeBounds<usize> + Clone,
        new: &[Option<Access<'_>>],
    ) -> Result<()> {
        let gpu = stream.gpu();
        let entered = gpu.enter()?;
        let raw = self.instantiated_node(number);
        let exec = self.exec.as_raw();
        let resources = self.recorded.resources.get();
        // The driver looks up the addresses of a copy or a fill.
        let mappings = match work {
            NodeWork::Launch(_) => Mappings::default(),
            _ => resources.replays.hold_mappings_of(&entered, number, new)?,
        };
        resources.replays.change_node(number, slots, new, || {
            let mappings = mappings;
            // SAFETY: the graph keeps its partition and the node's source, and is about to hold all
            // that the work uses.
            unsafe {
                let context = gpu.context_of(&entered, stream.queue().green())?;
                let mut exec = GraphExec::borrow_raw(&context, exec);
                let mut set = || Ok(work.with_params(|params| exec.set_params(raw, params))?);
                let outcome = set().or_else(|error| gpu.recover(error, GRAPH, &mut set));
                mappings.explain(outcome.map_err(|error| work.explain_refusal(error)))
            }
        })?;
        if let NodeWork::Launch(launch) = &work {
            let module = launch.kernel.module().loaded();
            resources.kept.entry(Arc::as_ptr(module).addr()).or_insert_with(|| module.clone());
        }
        self.recorded.shape.changeables.entry(number).and_modify(|node| {
            node.work = work;
            node.is_changed = true;
        });
        Ok(())
    }
}

impl Recorded {
    pub(super) fn note_enabled(&mut self, number: NodeNumber, is_enabled: bool) {
        self.shape.changeables.entry(number).and_modify(|node| node.is_enabled = is_enabled);
        self.resources.get().replays.set_enabled(number, is_enabled);
    }

    /// Gives the recorded graph the changes that were made to the executable one. Call it before
    /// reading or copying that.
    pub(super) fn catch_up(&mut self, entered: &Entered) -> Result<()> {
        let raw = self.graph().as_raw();
        let Shape { changeables, outside, .. } = &mut self.shape;
        let mut changed = changeables.values_mut().filter(|node| node.is_changed).peekable();
        let Some(stream) = outside.as_ref().filter(|_| changed.peek().is_some()) else {
            return Ok(());
        };
        let holdings = self.resources.get().replays.holdings();
        let mappings = Holdings::hold_mappings(entered, [holdings], IfAsleep::KeepAsleep)?;
        // SAFETY: the nodes are the graph's, which keeps its partition and holds all that they use.
        unsafe {
            let context = stream.gpu().context_of(entered, stream.queue().green())?;
            let mut graph = cuda_driver::Graph::borrow_raw(&context, raw);
            for node in changed {
                let set = node.work.with_params(|params| graph.set_params(node.raw, params));
                mappings.explain(set.map_err(Error::from))?;
                node.is_changed = false;
            }
        }
        Ok(())
    }
}
