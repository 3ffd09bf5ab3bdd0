//! What a capture leaves.

use std::fmt;
use std::sync::Arc;

use super::capture::Kept;
use super::changeable::Changeables;
use super::host_work::HostNode;
use crate::base::Result;
use crate::context::{DeviceState, Entered, Teardown, Ticket, first_pending};
use crate::memory::Replays;
use crate::ops::{FlagUse, Offer};
use crate::runtime::{Device, Stream};

/// What a graph's replays need alive.
pub(super) struct Resources {
    pub(super) replays: Replays,
    pub(super) host_nodes: Vec<Arc<HostNode>>,
    pub(super) flags: Vec<FlagUse>,
    pub(super) kept: Kept,
}

/// What decides how a graph may be changed or embedded.
#[derive(Default)]
pub(super) struct Shape {
    pub(super) changeables: Changeables,
    /// If there are any, a stream in the graph's partition to check changes against.
    pub(super) outside: Option<Stream>,
    pub(super) has_conditionals: bool,
    pub(super) has_driver_memory: bool,
    /// A node that no conditional node's body may hold.
    pub(super) outer_node: Option<&'static str>,
}

/// The driver's graph and its resources.
pub(super) struct Recorded {
    /// An update may take it, just before the rest is dropped.
    graph: Option<cuda_driver::Graph>,
    /// Taken by the `Graph`.
    pub(super) offers: Vec<Offer>,
    pub(super) resources: InUse,
    pub(super) shape: Shape,
}

/// Dropping it waits for the last replay.
pub(super) struct InUse {
    /// Taken by the drop.
    resources: Option<Resources>,
    device: Device,
}

impl Recorded {
    pub(super) fn new(
        device: &Device,
        graph: cuda_driver::Graph,
        shape: Shape,
        resources: Resources,
        offers: Vec<Offer>,
    ) -> Self {
        Self {
            graph: Some(graph),
            offers,
            resources: InUse { resources: Some(resources), device: device.clone() },
            shape,
        }
    }

    pub(super) fn gpu(&self) -> &DeviceState {
        self.resources.device.gpu()
    }

    pub(super) fn graph(&mut self) -> &mut cuda_driver::Graph {
        self.graph.as_mut().expect("the graph is taken last")
    }

    pub(super) fn take_graph(&mut self) -> cuda_driver::Graph {
        self.graph.take().expect("the graph is taken once")
    }
}

impl InUse {
    #[inline]
    pub(super) fn get(&mut self) -> &mut Resources {
        self.resources.as_mut().expect("only the drop takes the resources")
    }

    pub(super) fn last_replay(&self) -> Option<Ticket> {
        self.resources.as_ref()?.replays.last()
    }

    /// Blocks until the last replay has finished.
    pub(super) fn wait(&self) -> Result<()> {
        self.last_replay().map_or(Ok(()), |replay| replay.wait(&self.device.gpu().enter()?))
    }
}

impl Teardown for InUse {
    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        first_pending(entered, self.last_replay())
    }

    fn is_slow(&self) -> bool {
        false
    }

    fn frees_memory(&self) -> bool {
        self.resources.as_ref().is_some_and(|it| it.replays.holdings().keeps_dropped_buffer())
    }
}

/// They hold the user's closures.
impl Teardown for Vec<Arc<HostNode>> {
    const DISTURBS_CAPTURES: bool = false;
}

impl Drop for InUse {
    fn drop(&mut self) {
        let waited = self.wait();
        if waited.is_err() {
            // The replay may still be running.
            std::mem::forget(self.resources.take());
        }
        self.device.gpu().report(waited);
        if let Some(resources) = self.resources.as_mut().filter(|it| !it.host_nodes.is_empty()) {
            self.device.gpu().shared().tear_down(std::mem::take(&mut resources.host_nodes));
        }
    }
}

impl Teardown for Recorded {
    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        self.resources.pending_work(entered)
    }

    fn is_slow(&self) -> bool {
        false
    }
}

impl fmt::Debug for Recorded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.graph.fmt(f)
    }
}
