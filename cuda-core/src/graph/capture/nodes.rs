//! What a capture has besides captured work.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Capture;
use crate::base::{Error, ErrorKind, Result};
use crate::context::Queue;
use crate::graph::changeable::Changeables;
use crate::graph::conditional::{ConditionalNode, ConditionalOrder, Step};
use crate::graph::exec::begin_capture;
use crate::graph::host_work::HostNode;
use crate::memory::NodeNumber;
use crate::runtime::Stream;

#[derive(Default)]
pub(crate) struct CapturedNodes {
    /// In a body, only those in the driver's present capture of it.
    pub(in crate::graph) changeables: Changeables,
    /// In the outermost capture of an update, the numbers that its graph's nodes have.
    pub(in crate::graph) numbers_to_reuse: VecDeque<NodeNumber>,
    /// In a body, its first stream.
    pub(in crate::graph) root: Option<Arc<Queue>>,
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

impl Capture {
    pub(in crate::graph) fn next_node_number(&self) -> NodeNumber {
        let outermost = self.ancestors().last().map_or(self, |capture| capture);
        let reused = outermost.nodes.lock().numbers_to_reuse.pop_front();
        reused.unwrap_or_else(NodeNumber::next)
    }

    /// Ends the driver's capture of a body, puts `node` after all of that, and begins another. The
    /// caller is editing the body.
    pub(in crate::graph) fn cut(&self, node: ConditionalNode) -> Result<()> {
        let root = self.nodes.lock().root.clone().expect("an open body has a root");
        let forks = self.forks.lock().clone();
        forks.iter().try_for_each(|branch| root.follow(branch.queue()))?;
        let restarted = self.events.end_capture(root.raw()).and_then(|work| {
            let mut nodes = self.nodes.lock();
            let work = Step::Work(work, std::mem::take(&mut nodes.changeables));
            nodes.steps.extend([work, Step::Conditional(node)]);
            drop(nodes);
            begin_capture(&root)?;
            forks.iter().try_for_each(|branch| branch.queue().follow(&root))
        });
        // Work that its streams were given now would really run.
        restarted.inspect_err(|_| self.refuse_operations())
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
