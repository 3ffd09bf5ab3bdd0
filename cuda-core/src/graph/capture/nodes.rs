//! What a capture has besides captured work.

use std::sync::Arc;

use cuda_driver::GraphNode;
use rustc_hash::FxHashMap;

use super::Capture;
use crate::base::{Error, ErrorKind, Result};
use crate::graph::conditional::{ConditionalOrder, Step};
use crate::graph::host_work::HostNode;
use crate::memory::NodeNumber;
use crate::ops::Grid;
use crate::runtime::Stream;

#[derive(Default)]
pub(crate) struct CapturedNodes {
    /// The launches that can be changed, by number.
    pub(in crate::graph) launches: FxHashMap<NodeNumber, (GraphNode, Grid)>,
    /// A child that is embedded twice has its own here twice.
    pub(in crate::graph) host_nodes: Vec<Arc<HostNode>>,
    pub(in crate::graph) has_conditionals: bool,
    pub(in crate::graph) conditional_order: ConditionalOrder,
    /// In a body, all that came before the driver's present capture of it.
    pub(in crate::graph) steps: Vec<Step>,
    /// In the outermost capture, the streams of its bodies, whose heaps hold their temporaries.
    pub(in crate::graph) body_streams: Vec<Stream>,
}

impl CapturedNodes {
    pub(in crate::graph) fn take(capture: &Capture) -> Self {
        std::mem::take(&mut capture.nodes.lock())
    }
}

impl Stream {
    /// The stream's capture, which `what` needs.
    pub(in crate::graph) fn capture_for(&self, what: &str) -> Result<&Arc<Capture>> {
        self.driver().check_thread()?;
        let refusal = || format!("{what} is part of a graph, and needs the stream of a capture");
        self.capture().ok_or_else(|| Error::of(ErrorKind::Capture, refusal()))
    }
}
