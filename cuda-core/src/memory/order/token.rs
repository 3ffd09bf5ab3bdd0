//! Ordering for what is not one allocation.

use std::sync::Arc;

use super::holdings::Hold;
use super::{Access, Holdings, Replays, Use};
use crate::base::{MemoryKind, Result};
use crate::context::Gate;
use crate::memory::Allocation;
use crate::runtime::Stream;

/// Stands for graphs' temporaries, so that replays are ordered with each other and with a sleep.
#[derive(Debug)]
pub(crate) struct Token(Allocation);

impl Token {
    /// The memory sleeps behind `gate`.
    pub(crate) fn new(stream: &Stream, gate: Arc<Gate>) -> Result<Self> {
        let token = Self::on(stream);
        token.0.resource().put_behind(gate).map(|()| token)
    }

    fn on(stream: &Stream) -> Self {
        Self(Allocation::empty(stream, MemoryKind::Device))
    }

    /// Gives a graph a new token for its own temporaries, so that other graphs can share those.
    pub(crate) fn add_to(graph: &mut Replays, stream: &Stream) {
        let Self(token) = Self::on(stream);
        if let Some(last) = graph.last() {
            token.resource().lock().accesses.record(&last.timeline, last.epoch, Use::Write);
        }
        graph.add_hold(Hold::new(token.resource(), Use::Write));
    }

    pub(crate) fn is_among(&self, holdings: &Holdings) -> bool {
        holdings.get(self.0.resource().tracker().id()).is_some()
    }

    pub(crate) fn origin(&self) -> &Stream {
        self.0.origin()
    }

    /// Makes each replay of the graph that `capture` is recording count as a write.
    pub(crate) fn declare(&self, capture: &Stream) -> Result<()> {
        debug_assert!(capture.capture().is_some());
        // The capture may have begun inside another's closure.
        capture.outside_capture(|_| capture.submit([Access::whole(&self.0, Use::Write)]).map(drop))
    }
}
