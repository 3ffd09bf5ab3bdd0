//! Ordering for what is not one allocation.

use std::sync::Arc;

use super::{Access, Holdings, Replays, Use};
use crate::base::{MemoryKind, Result};
use crate::context::Gate;
use crate::memory::Allocation;
use crate::runtime::Stream;

/// Stands for memory that several graphs share, so that their replays are ordered.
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

    /// What a graph holds, with a new token for its own temporaries, so that other graphs can
    /// share those.
    pub(crate) fn added_to(graph: &Replays, stream: &Stream) -> Holdings {
        let Self(token) = Self::on(stream);
        if let Some(last) = graph.last() {
            token.resource().lock().accesses.record(&last.timeline, last.epoch, Use::Write);
        }
        graph.holdings().with_write_of(token.resource())
    }

    pub(crate) fn is_among(&self, holdings: &Holdings) -> bool {
        holdings.includes(self.0.resource())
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
