//! What a capture has besides captured work.

use std::sync::Arc;

use cuda_driver::GraphNode;
use rustc_hash::FxHashMap;

use super::conditional::{ConditionalOrder, Step};
use super::host_work::HostNode;
use crate::base::{Error, ErrorKind, Result};
use crate::ops::Grid;
use crate::runtime::{Capture, Stream};

#[derive(Default)]
pub(crate) struct Nodes {
    /// The launches that can be changed, by number.
    pub(super) launches: FxHashMap<usize, (GraphNode, Grid)>,
    /// A child that is embedded twice has its own here twice.
    pub(super) host_nodes: Vec<Arc<HostNode>>,
    pub(super) has_conditionals: bool,
    pub(super) conditional_order: ConditionalOrder,
    /// In a body, all that came before the driver's present capture of it.
    pub(super) steps: Vec<Step>,
    /// In the outermost capture, the streams of its bodies, whose heaps hold their temporaries.
    pub(super) body_streams: Vec<Stream>,
}

impl Nodes {
    pub(super) fn take(capture: &Capture) -> Self {
        std::mem::take(&mut capture.nodes.lock())
    }
}

impl Stream {
    /// The stream's capture, which `what` needs.
    pub(super) fn capture_for(&self, what: &str) -> Result<&Arc<Capture>> {
        self.driver().check_thread()?;
        let refusal = || format!("{what} is part of a graph, and needs the stream of a capture");
        self.capture().ok_or_else(|| Error::of(ErrorKind::Capture, refusal()))
    }
}
