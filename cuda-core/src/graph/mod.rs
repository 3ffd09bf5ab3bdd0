//! Work that is recorded once and replayed cheaply.

mod builder;
pub(crate) mod capture;
mod changeable;
mod child;
mod conditional;
mod dot;
mod exec;
mod host_work;
mod launch_node;
mod listing;
mod memory;
mod resources;
mod steering;
mod transfer_nodes;
mod update;

pub use builder::GraphBuilder;
pub use changeable::ChangeableNode;
use exec::Executable;
pub use launch_node::LaunchNode;
pub use listing::NodeInfo;
pub use transfer_nodes::{CopyNode, FillNode};

use crate::base::{Error, ErrorKind, Result, close};
use crate::context::DeferredDrop;
use crate::ops::Offer;
use crate::runtime::{Device, Stream};

/// Recorded work, which keeps alive every buffer, module and host source that it uses.
///
/// A replay counts as a use of all those buffers, and is ordered against their other uses on any
/// stream. If another thread is queuing one of those, the replay comes wholly before or after it.
/// Dropping a graph waits for its last replay, unless that waits for a [`Flag`](crate::Flag) that has
/// yet to be given its value. The graph is then released by a later call.
///
/// ```
/// use cuda_core::Graph;
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let (mut input, mut output) = (stream.zeros::<u32>(4)?, stream.zeros::<u32>(4)?);
/// let mut graph = Graph::capture(&device, |capture| {
///     let mut scratch = capture.alloc(4)?;
///     capture.copy(&input, &mut scratch)?;
///     capture.copy(&scratch, &mut output)
/// })?;
/// stream.fill(&mut input, 7)?;
/// graph.replay(&stream)?;
/// assert_eq!(stream.download(&output)?, [7; 4]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Graph {
    offers: Vec<Offer>,
    executable: DeferredDrop<Executable>,
    options: GraphBuilder,
}

static_assertions::assert_impl_all!(Graph: Send, Sync);

impl Drop for Graph {
    fn drop(&mut self) {
        // First, since the last replay may be waiting for a signal that only another could give.
        self.offers.clear();
    }
}

impl Graph {
    /// Options for a capture on `device`.
    pub fn builder(device: &Device) -> GraphBuilder {
        GraphBuilder::new(device)
    }

    /// [`GraphBuilder::capture`], with the default options.
    pub fn capture(device: &Device, record: impl FnOnce(&Stream) -> Result<()>) -> Result<Self> {
        Self::builder(device).capture(record)
    }

    /// Queues the set-up that the first replay would otherwise do. It does nothing while some of
    /// the graph's memory is asleep.
    pub fn upload(&mut self, stream: &Stream) -> Result<()> {
        self.check_stream(stream)?;
        stream.queue().check_runs()?;
        self.executable.upload(stream)
    }

    /// Queues the graph's work on any stream of its device.
    ///
    /// # Errors
    /// [`ErrorKind::Asleep`] if one of its buffers is asleep. [`ErrorKind::InvalidArgument`] while
    /// its device lacks a grant that it had at the capture.
    #[inline]
    pub fn replay(&mut self, stream: &Stream) -> Result<()> {
        self.check_stream(stream)?;
        self.executable.launch(stream)
    }

    /// The raw executable graph, valid while `self` is. Buffers know nothing of launches through it.
    pub fn as_raw(&self) -> cuda_driver::sys::CUgraphExec {
        self.executable.as_raw()
    }

    /// Does what dropping does, and returns the first error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        close(self.options.device.driver().clone(), self)
    }

    #[inline]
    fn check_stream(&self, stream: &Stream) -> Result<()> {
        if *stream.device() != self.options.device {
            return Err(Error::invalid("a graph runs on the device that it was captured on"));
        }
        if stream.capture().is_some() {
            return Err(Error::of(ErrorKind::Capture, "a graph cannot run on a capture's stream"));
        }
        Ok(())
    }
}
