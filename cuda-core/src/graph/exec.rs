//! The driver's calls that make a graph and run it.
#![allow(unsafe_code)]

use std::fmt;

use cuda_driver::{CaptureMode, GraphExec, GraphNode};

use super::resources::{Recorded, Resources};
use super::update::FirstCapture;
use crate::base::{Error, ErrorKind, Result};
use crate::context::{
    DeferredCalls, DeferredDrop, Entered, IfAsleep, Need, Queue, Teardown, Ticket,
};
use crate::memory::Holdings;
use crate::ops::FlagUse;
use crate::runtime::Stream;

pub(super) const GRAPH: Need = Need::unknown("a graph");

/// Begins to record a capture's first stream.
pub(super) fn begin_capture(root: &Queue) -> Result<()> {
    assert!(root.is_recording(), "only a capture's own stream is recorded");
    // Relaxed mode lets other threads, and this one, allocate and query meanwhile.
    // SAFETY: everything that is handed such a stream knows that it records, and gives the graph
    // what its work names.
    Ok(unsafe { root.raw().begin_capture(CaptureMode::Relaxed) }?)
}

/// The graph that a capture's stream is recording, and the nodes that its next work follows.
///
/// # Safety
/// The caller is editing the capture, and drops the result before it stops.
pub(super) unsafe fn frontier(stream: &Stream) -> Result<(cuda_driver::Graph, Vec<GraphNode>)> {
    // SAFETY: no other thread uses the capture, or ends it, during an edit.
    let frontier = unsafe { stream.queue().raw().capture_frontier()? };
    frontier.ok_or_else(|| Error::of(ErrorKind::Capture, "an earlier call has ruined the capture"))
}

/// A graph that is ready to launch, with all that it uses.
pub(super) struct Executable {
    pub(super) exec: GraphExec,
    pub(super) recorded: DeferredDrop<Recorded>,
    /// Set by the first update, if anything of that capture is still needed.
    pub(super) first: Option<FirstCapture>,
    /// Whether its holdings have a token for its temporaries.
    pub(super) is_embedded: bool,
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.exec.fmt(f)
    }
}

impl Teardown for Executable {
    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        self.recorded.pending_work(entered)
    }

    fn is_slow(&self) -> bool {
        false
    }
}

impl Drop for Executable {
    /// Spares the driver from freeing a running graph later, on some other thread.
    fn drop(&mut self) {
        // The resources wait again as they go, and report a failure.
        _ = self.recorded.resources.wait();
    }
}

impl Executable {
    pub(super) fn new(mut recorded: DeferredDrop<Recorded>) -> Result<DeferredDrop<Self>> {
        let gpu = recorded.gpu().clone();
        let holdings = recorded.resources.get().replays.holdings();
        let mappings = Holdings::hold_mappings(&gpu.enter()?, [holdings], IfAsleep::KeepAsleep)?;
        let exec =
            mappings.explain(gpu.with_recovery(GRAPH, |_| recorded.graph().instantiate()))?;
        Ok(gpu.deferred_drop(Self { exec, recorded, first: None, is_embedded: false }))
    }

    pub(super) fn as_raw(&self) -> cuda_driver::sys::CUgraphExec {
        self.exec.as_raw()
    }

    pub(super) fn upload(&mut self, stream: &Stream) -> Result<()> {
        let holdings = self.recorded.resources.get().replays.holdings();
        // The first replay after the wake does the set-up instead.
        let Ok(_mappings) =
            Holdings::hold_mappings(&stream.gpu().enter()?, [holdings], IfAsleep::Refuse)
        else {
            return Ok(());
        };
        stream.gpu().with_recovery(GRAPH, |_| self.exec.upload(stream.queue().raw()))
    }

    /// The driver takes the memory of stacks and of allocation nodes at the launch.
    #[inline]
    pub(super) fn launch(&mut self, stream: &Stream) -> Result<()> {
        DeferredCalls::refuse("a replay")?;
        let outcome = self.launch_once(stream);
        outcome
            .or_else(|error| stream.gpu().recover(error, GRAPH, &mut || self.launch_once(stream)))
    }

    #[inline]
    fn launch_once(&mut self, stream: &Stream) -> Result<()> {
        let Resources { replays, host_nodes, flags, .. } = self.recorded.resources.get();
        let _grants = replays.needs_grants().then(|| stream.gpu().hold_grants()).transpose()?;
        replays.run(stream, |peer_uses| {
            if !peer_uses.is_empty() {
                // SAFETY: they are of the graph's own holdings.
                unsafe { stream.check_grants(peer_uses)? };
            }
            FlagUse::prepare_replay(flags, stream)?;
            for node in host_nodes.iter() {
                node.expect_call(stream);
            }
            // SAFETY: the graph holds all that it touches, and `run` has ordered the stream.
            if let Err(error) = unsafe { self.exec.launch(stream.queue().raw()) } {
                for node in host_nodes.iter() {
                    node.cancel_call();
                }
                return Err(error.into());
            }
            if !flags.is_empty() {
                FlagUse::note_replay(flags, stream);
            }
            Ok(())
        })
    }
}
