//! Launches that can be changed once their graph is made.
#![allow(unsafe_code)]

use std::sync::Arc;

use cuda_driver::{GraphExec, GraphNode};

use super::Graph;
use super::exec::{Executable, GRAPH, frontier};
use crate::base::{Error, ErrorKind, Result};
use crate::memory::{Captured, NodeNumber};
use crate::ops::{Grid, Kernel, KernelArguments};
use crate::runtime::Stream;

/// One launch of a graph, from [`Stream::launch_node`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaunchNode(NodeNumber);

fn check_runs(grid: &Grid) -> Result<()> {
    if grid.is_empty() {
        return Err(Error::invalid("a launch node needs a thread; use `set_enabled` to run none"));
    }
    Ok(())
}

impl Stream {
    /// Like [`Stream::launch`] in a capture, for a launch that [`Graph::set_launch`] and
    /// [`Graph::set_enabled`] can change later.
    ///
    /// ```
    /// use cuda_core::{Graph, Grid};
    /// # let stream = cuda_test_utils::stream();
    /// # let saxpy = cuda_test_utils::kernels::Kernels::load(&cuda_test_utils::rig())?.saxpy;
    /// let (x, mut y, grid) = (stream.upload(&[1.0f32])?, stream.zeros::<f32>(1)?, Grid::for_len(1));
    /// // SAFETY: here and below, the kernel reads one float of `x`, and writes one of `y`.
    /// let (mut graph, node) = Graph::builder(stream.device())
    ///     .capture_with(|it| unsafe { it.launch_node(&saxpy, grid, (2.0f32, &x, &mut y, 1u32)) })?;
    /// graph.replay(&stream)?;
    /// unsafe { graph.set_launch(node, &saxpy, grid, (5.0f32, &x, &mut y, 1u32))? };
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&y)?, [7.0]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`Stream::launch`], and [`ErrorKind::Capture`] outside a capture or in a conditional
    /// node's body.
    ///
    /// # Safety
    /// As [`Stream::launch`]. The graph's other kernels are sound whether or not this one runs.
    pub unsafe fn launch_node(
        &self,
        kernel: &Kernel,
        grid: Grid,
        arguments: impl KernelArguments,
    ) -> Result<LaunchNode> {
        let capture = self.capture_for("a launch node")?;
        if capture.is_body() {
            let refusal = "a launch in the body of a conditional node cannot be changed later";
            return Err(Error::of(ErrorKind::Capture, refusal));
        }
        check_runs(&grid)?;
        let _editing = capture.edit()?;
        let number = NodeNumber::next();
        self.prepare_launch(kernel, &grid, arguments, |config, slots, pointers| {
            let (_, last) = Captured::add_node(capture, self, number, slots, || {
                let submission = self.submit(slots.iter().flatten().copied())?;
                capture.keep(kernel.module().loaded());
                // SAFETY: the launch has been checked and declared, the caller vouches for the kernel,
                // and the capture is being edited.
                unsafe {
                    submission.raw().launch(kernel.function(), config, pointers)?;
                    frontier(self)
                }
            })?;
            let &[node] = &last[..] else {
                let problem = "the driver made no single node of the launch";
                return Err(Error::of(ErrorKind::Capture, problem));
            };
            capture.nodes.lock().launches.insert(number, (node, grid));
            Ok(())
        })?;
        Ok(LaunchNode(number))
    }
}

impl Graph {
    /// Gives one launch another kernel, grid or arguments, from the next replay on. It does not wait.
    ///
    /// The graph holds the new buffers, and lets go of those that it no longer uses once the replays
    /// so far have finished. It keeps every module that it has had. On failure nothing changes.
    ///
    /// # Errors
    /// As [`Stream::launch`], and [`ErrorKind::InvalidArgument`] if:
    /// - the grid differs in more than its extents and shared memory;
    /// - a buffer that is new to the launch is a temporary of the graph, or conflicts with a use on
    ///   another branch. A change cannot add an edge.
    ///
    /// # Safety
    /// As [`Stream::launch_node`].
    pub unsafe fn set_launch(
        &mut self,
        node: LaunchNode,
        kernel: &Kernel,
        grid: Grid,
        arguments: impl KernelArguments,
    ) -> Result<()> {
        let Executable { exec, recorded, is_changed, .. } = &mut *self.executable;
        let (stream, raw, old_grid) = find(&recorded.shape, node)?;
        check_runs(&grid)?;
        if !grid.is_scheduled_like(&old_grid) {
            return Err(Error::invalid(
                "a launch node's grid can change only in its extents and its shared memory",
            ));
        }
        let entered = stream.gpu().enter()?;
        stream.prepare_launch(kernel, &grid, arguments, |config, slots, pointers| {
            let resources = recorded.resources.get();
            // SAFETY: the graph keeps its partition and the node's source, and is about to hold the
            // buffers and the module. The caller vouches for the kernel.
            resources.replays.change_node(node.0, .., slots, || unsafe {
                let context = stream.gpu().context_of(&entered, stream.queue().green())?;
                let mut exec = GraphExec::borrow_raw(&context, exec.as_raw());
                let mut change =
                    || Ok(exec.set_kernel(raw, kernel.function(), config, pointers)?);
                change().or_else(|error| stream.gpu().recover(error, GRAPH, &mut change))
            })?;
            let module = kernel.module().loaded();
            resources.kept.entry(Arc::as_ptr(module).addr()).or_insert_with(|| module.clone());
            *is_changed = true;
            Ok(())
        })
    }

    /// Makes later replays run one launch, or pass over it. They are ordered as if it ran.
    pub fn set_enabled(&mut self, node: LaunchNode, is_enabled: bool) -> Result<()> {
        let Executable { exec, recorded, is_changed, .. } = &mut *self.executable;
        let (_, raw, _) = find(&recorded.shape, node)?;
        // SAFETY: a graph with launch nodes keeps the source that it was instantiated from.
        unsafe { exec.set_enabled(raw, is_enabled)? };
        recorded.resources.get().replays.set_enabled(node.0, is_enabled);
        *is_changed = true;
        Ok(())
    }
}

fn find(shape: &super::resources::Shape, node: LaunchNode) -> Result<(Stream, GraphNode, Grid)> {
    let found = shape.outside.clone().zip(shape.launches.get(&node.0));
    let (stream, &(raw, grid)) =
        found.ok_or_else(|| Error::invalid("the launch node is another graph's"))?;
    stream.driver().check_process()?;
    Ok((stream, raw, grid))
}
