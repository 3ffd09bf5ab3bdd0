//! One graph as a node of another.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::Graph;
use super::capture::{Capture, Temporaries};
use super::exec::{Executable, frontier};
use crate::base::{Error, ErrorKind, Result};
use crate::context::IfAsleep;
use crate::memory::{Holdings, Token};
use crate::runtime::{Partition, Stream};

impl Stream {
    /// Records a copy of `child`, as one step of this capture.
    ///
    /// The new graph holds and orders all that the child does, so the child may be dropped, or
    /// replayed by itself. The two share the child's temporaries, so their replays never overlap.
    /// The copy has the changes made to the child's nodes so far, and no later ones.
    ///
    /// # Errors
    /// [`ErrorKind::Capture`] outside a capture. [`ErrorKind::InvalidArgument`] if the child is of
    /// another device, was not made for this capture's partition, has conditional nodes or the
    /// driver's graph memory, has a node that is disabled, or uses this capture's
    /// [`GraphPool`](crate::GraphPool). [`ErrorKind::Asleep`] if some of its memory is asleep.
    pub fn embed(&self, child: &mut Graph) -> Result<()> {
        let capture = self.capture_for("an embedded graph")?;
        if *self.device() != child.options.device {
            return Err(Error::invalid("a graph runs on the device that it was captured on"));
        }
        let entered = self.gpu().enter()?;
        let childs = child.options.partition.as_ref().map(Partition::green);
        if self.queue().green().is_some_and(|ours| !childs.is_some_and(|it| Arc::ptr_eq(it, ours)))
        {
            return Err(Error::invalid(
                "the graph cannot be embedded, since its kernels would run outside this capture's \
                 partition; capture it with the same `partition`",
            ));
        }
        let child = &mut *child.executable;
        check_embeddable(child, capture)?;
        child.recorded.catch_up(&entered)?;
        if !std::mem::replace(&mut child.is_embedded, true) {
            Token::add_to(&mut child.recorded.resources.get().replays, capture.outside());
        }

        let _editing = capture.edit()?;
        let resources = child.recorded.resources.get();
        let _mappings =
            Holdings::hold_mappings(&entered, [resources.replays.holdings()], IfAsleep::Refuse)?;
        capture.used.add_child(self, resources.replays.holdings(), resources.replays.log())?;
        capture.keep_all(&resources.kept);
        let host_nodes = resources.host_nodes.clone();
        let flags = resources.flags.clone();
        // SAFETY: the capture is being edited, and holds all that the child's work names.
        let node = unsafe {
            let (mut graph, last) = frontier(self)?;
            graph.add_child(&last, child.recorded.graph())?
        };
        capture.nodes.lock().host_nodes.extend(host_nodes);
        for flag_use in flags {
            capture.flags.add(flag_use);
        }
        // SAFETY: the node has just been added to the stream's graph.
        let followed = unsafe { self.queue().raw().continue_capture_after(node) };
        Ok(followed.inspect_err(|_| capture.used.spoil("a graph was only half embedded"))?)
    }
}

fn check_embeddable(child: &mut Executable, parent: &Capture) -> Result<()> {
    let source = parent.temporaries.lock().clone();
    let holdings = child.recorded.resources.get().replays.holdings();
    let shares_pool =
        matches!(source, Some(Temporaries::Pool(pool)) if pool.token().is_among(holdings));
    let shape = &child.recorded.shape;
    let has_disabled = shape.changeables.values().any(|node| !node.is_enabled);
    let obstacles = [
        (shape.has_conditionals, "it has conditional nodes, which the driver cannot copy"),
        (shape.has_driver_memory, "it uses the driver's graph memory"),
        (has_disabled, "one of its nodes is disabled, which the driver cannot copy; enable that"),
        (shares_pool, "its temporaries would overwrite this capture's, which are in the same pool"),
    ];
    if let Some((_, reason)) = obstacles.into_iter().find(|&(applies, _)| applies) {
        let message = format!("the graph cannot be embedded, since {reason}");
        return Err(Error::of(ErrorKind::InvalidArgument, message));
    }
    shape.outer_node.map_or(Ok(()), |what| parent.admit_outer_node(what))
}
