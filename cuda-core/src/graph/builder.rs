//! The options of a capture.

use std::collections::VecDeque;
use std::sync::Arc;

use cuda_driver::DeviceAttribute;

use super::capture::{Temporaries, session};
use super::resources::Recorded;
use super::{Executable, Graph};
use crate::arena::{ArenaHandle, GraphPool};
use crate::base::{Error, Result};
use crate::context::{DeferredDrop, Label};
use crate::memory::NodeNumber;
use crate::runtime::{Device, Partition, Stream};

/// Options for a capture. See [`Graph::builder`].
#[derive(Debug, Clone)]
#[must_use]
pub struct GraphBuilder {
    pub(super) device: Device,
    cap: Option<usize>,
    driver_memory: bool,
    pool: Option<GraphPool>,
    pub(super) partition: Option<Partition>,
    label: Label,
}

static_assertions::assert_impl_all!(GraphBuilder: Send, Sync);

impl GraphBuilder {
    pub(super) fn new(device: &Device) -> Self {
        let (cap, driver_memory, pool, partition, label) = Default::default();
        Self { device: device.clone(), cap, driver_memory, pool, partition, label }
    }

    /// Limits the memory for temporaries. The graph then has a heap of its own, in whole granules.
    pub fn cap(self, bytes: usize) -> Self {
        Self { cap: Some(bytes), ..self }
    }

    /// Takes temporaries from `pool`, and orders replays against those of its other graphs.
    ///
    /// Those overwrite every temporary, so each must be dropped before the capture ends. For an
    /// output, allocate from a resource: `device.alloc(capture, len)`.
    pub fn pool(self, pool: &GraphPool) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }

    /// Keeps the graph's kernels to `partition`, on whichever stream it is replayed. Without this they
    /// use the whole device, even on a partition's stream.
    pub fn partition(self, partition: &Partition) -> Self {
        Self { partition: Some(partition.clone()), ..self }
    }

    /// What [`Device::memory_report`] and out-of-memory errors call it.
    pub fn label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Takes temporaries from the driver's graph memory, which graphs share between replays.
    ///
    /// The first such allocation reserves twice the device's memory in address space, forever,
    /// and no cap applies. Every temporary must be dropped before the capture ends. See
    /// [`Device::graph_memory`].
    pub fn driver_graph_memory(self) -> Self {
        Self { driver_memory: true, ..self }
    }

    /// Records what `record` queues on the stream that it is given, and makes it ready to replay.
    ///
    /// If `record` fails or panics, the capture is ended and its memory released.
    pub fn capture(self, record: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        self.capture_with(record).map(|(graph, ())| graph)
    }

    /// Like [`GraphBuilder::capture`], for a closure with a value or an error type of its own.
    ///
    /// ```
    /// # let device = cuda_test_utils::device();
    /// # let stream = device.new_stream()?;
    /// type Failure = Box<dyn std::error::Error>;
    /// let (mut graph, output) = cuda_core::Graph::builder(&device).capture_with(|capture| {
    ///     let mut output = capture.alloc::<u32>(4)?;
    ///     capture.fill(&mut output, "7".parse()?)?;
    ///     Ok::<_, Failure>(output)
    /// })?;
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&output)?, [7; 4]);
    /// # Ok::<(), Failure>(())
    /// ```
    pub fn capture_with<R, E: From<Error>>(
        self,
        record: impl FnOnce(&Stream) -> Result<R, E>,
    ) -> Result<(Graph, R), E> {
        let (mut recorded, value) = self.record(VecDeque::new(), record)?;
        let offers = std::mem::take(&mut recorded.offers);
        Ok((Graph { offers, executable: Executable::new(recorded)?, options: self }, value))
    }

    pub(super) fn record<R, E: From<Error>>(
        &self,
        numbers_to_reuse: VecDeque<NodeNumber>,
        record: impl FnOnce(&Stream) -> Result<R, E>,
    ) -> Result<(DeferredDrop<Recorded>, R), E> {
        let temporaries = self.temporaries()?;
        let outside = match &self.partition {
            None => self.device.new_stream(),
            Some(partition) if *partition.device() == self.device => partition.new_stream(),
            Some(_) => Err(Error::invalid("the partition is of another device")),
        };
        session::record(outside?, temporaries, self.label.clone(), numbers_to_reuse, record)
    }

    fn temporaries(&self) -> Result<Temporaries> {
        let has_arena = self.device.supports(DeviceAttribute::VirtualMemoryManagementSupported)?;
        match (&self.pool, self.driver_memory, self.cap) {
            (Some(pool), false, None) if *pool.token().origin().device() == self.device => {
                Ok(Temporaries::Pool(pool.clone()))
            }
            (Some(_), false, None) => Err(Error::invalid("the graph pool is on another device")),
            (Some(_), ..) => Err(Error::invalid(
                "a graph in a pool takes neither a cap of its own nor the driver's graph memory",
            )),
            (None, true, None) => Ok(Temporaries::Driver),
            (None, true, _) => Err(Error::invalid("the driver's graph memory cannot be capped")),
            (None, false, None) if !has_arena => Ok(Temporaries::Device),
            (None, false, None) => Temporaries::shared(&self.device),
            (None, false, cap) => {
                ArenaHandle::for_graphs(&self.device, cap).map(Temporaries::Arena)
            }
        }
    }
}
