//! Launches that can be changed once their graph is made.
#![allow(unsafe_code)]

use super::Graph;
use super::changeable::{ChangeableNode, NodeWork, of_another_kind};
use crate::base::{Error, Result};
use crate::memory::NodeNumber;
use crate::ops::{Grid, Kernel, KernelArgument, KernelArguments, StoredLaunch};
use crate::runtime::Stream;

/// One launch of a graph, from [`Stream::launch_node`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaunchNode(NodeNumber);

impl From<LaunchNode> for ChangeableNode {
    fn from(node: LaunchNode) -> Self {
        Self(node.0)
    }
}

impl Stream {
    /// Like [`Stream::launch`] in a capture, for a launch that [`Graph::set_launch`],
    /// [`Graph::set_argument`], [`Graph::set_grid`] and [`Graph::set_enabled`] can change later.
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
    /// As [`Stream::launch`], and [`ErrorKind::Capture`](crate::ErrorKind::Capture) outside a capture.
    ///
    /// # Safety
    /// As [`Stream::launch`]. The graph's other kernels are sound whether or not this one runs.
    pub unsafe fn launch_node(
        &self,
        kernel: &Kernel,
        grid: Grid,
        arguments: impl KernelArguments,
    ) -> Result<LaunchNode> {
        self.capture_for("a launch node")?;
        self.prepare_launch(kernel, grid, arguments, |launch, slots| {
            // SAFETY: the launch has been checked, and the caller vouches for the kernel.
            let node = unsafe { self.record_node(NodeWork::Launch(launch), slots)? };
            Ok(LaunchNode(node.0))
        })
    }
}

impl Graph {
    /// Gives one launch another kernel, grid or arguments, from the next replay on. It does not wait.
    ///
    /// The graph holds the new buffers, and lets go of those that it no longer uses once the replays
    /// so far have finished. It keeps every module that it has had. On failure nothing changes.
    ///
    /// # Errors
    /// As [`Stream::launch`], and [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument) if:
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
        let (_, stream) = self.launch_in(node, Some(&grid))?;
        stream.prepare_launch(kernel, grid, arguments, |launch, slots| {
            // SAFETY: the launch has been checked, and the caller vouches for the kernel.
            unsafe { self.executable.change(&stream, node.0, NodeWork::Launch(launch), .., slots) }
        })
    }

    /// Like [`Graph::set_launch`], for the one argument at `index` among those that the launch was
    /// given, counted from 0. The others stay, so they may be temporaries.
    ///
    /// ```
    /// use cuda_core::{Graph, Grid};
    /// # let stream = cuda_test_utils::stream();
    /// # let saxpy = cuda_test_utils::kernels::Kernels::load(&cuda_test_utils::rig())?.saxpy;
    /// let mut y = stream.zeros::<f32>(1)?;
    /// let (mut graph, node) = Graph::builder(stream.device()).capture_with(|it| {
    ///     let x = it.upload(&[3.0f32])?;
    ///     // SAFETY: here and below, the kernel reads one float of `x`, and writes one of `y`.
    ///     unsafe { it.launch_node(&saxpy, Grid::for_len(1), (2.0f32, &x, &mut y, 1u32)) }
    /// })?;
    /// unsafe { graph.set_argument(node, 0, 5.0f32)? };
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&y)?, [15.0]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`Graph::set_launch`], or there is no such argument, or it has another size.
    ///
    /// # Safety
    /// As [`Stream::launch_node`], for the launch as it then is.
    pub unsafe fn set_argument(
        &mut self,
        node: LaunchNode,
        index: usize,
        argument: impl KernelArgument,
    ) -> Result<()> {
        let (old, stream) = self.launch_in(node, None)?;
        let arguments = old.arguments_with(index, argument)?;
        stream.prepare_launch(&old.kernel, old.grid, arguments, |launch, slots| {
            let work = NodeWork::Launch(launch);
            let slot = index..index + 1;
            // SAFETY: the launch has been checked, and the caller vouches for the kernel.
            unsafe { self.executable.change(&stream, node.0, work, slot.clone(), &slots[slot]) }
        })
    }

    /// Like [`Graph::set_launch`], for the grid alone.
    ///
    /// # Safety
    /// As [`Stream::launch_node`], for the launch as it then is.
    pub unsafe fn set_grid(&mut self, node: LaunchNode, grid: Grid) -> Result<()> {
        let (old, stream) = self.launch_in(node, Some(&grid))?;
        stream.prepare_launch(&old.kernel, grid, old.arguments(), |launch, _| {
            // SAFETY: the launch has been checked, and the caller vouches for the kernel.
            unsafe { self.executable.change(&stream, node.0, NodeWork::Launch(launch), 0..0, &[]) }
        })
    }

    /// Fails if the launch cannot be given `new_grid`.
    fn launch_in(
        &self,
        node: LaunchNode,
        new_grid: Option<&Grid>,
    ) -> Result<(StoredLaunch, Stream)> {
        let (NodeWork::Launch(launch), stream) = self.executable.find(node.0)? else {
            return Err(of_another_kind());
        };
        if new_grid.is_some_and(|grid| !grid.is_scheduled_like(&launch.grid)) {
            return Err(Error::invalid(
                "a launch node's grid can change only in its extents and its shared memory",
            ));
        }
        Ok((launch.clone(), stream.clone()))
    }
}
