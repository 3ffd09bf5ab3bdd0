//! The ordering of a graph's replays.

use std::sync::Arc;

use super::board::Board;
use super::groups::GraphId;
use super::{ASLEEP, Holdings, PeerUse};
use crate::base::Result;
use crate::context::{DriverState, Gate, StreamId, Ticket};
use crate::runtime::{Operation, Stream};

/// Drop it only after [`Replays::last`] has finished.
pub(crate) struct Replays {
    id: GraphId,
    shared: Arc<DriverState>,
    holdings: Holdings,
    /// The last replay from before the graph held just these.
    inherited: Option<Ticket>,
    /// Those of the arenas that its resources are in, each once.
    gates: Vec<Arc<Gate>>,
    /// A stream that all the gates know.
    known_to_gates: Option<StreamId>,
    pub(crate) peer_uses: Option<Arc<[PeerUse]>>,
}

impl Replays {
    pub(crate) fn new(shared: &Arc<DriverState>, holdings: Holdings) -> Self {
        let (board, holds) = (Board::of_driver(shared), &holdings.holds);
        let held = holds.iter().map(|hold| (hold.tracker.id(), hold.usage()));
        let (id, mut gates) = (board.with_groups(|groups| groups.add_graph(held)), Vec::new());
        // A use that ends from here on notes itself on the board. The trackers have the earlier ones.
        for (tracker, usage) in holds.iter().map(|hold| (&hold.tracker, hold.usage())) {
            let (tracked, member) = (tracker.state.lock(), tracker.id());
            board.with_groups(|groups| {
                for (ticket, theirs) in tracked.accesses.iter() {
                    if theirs.conflicts_with(usage) && !ticket.is_known_finished() {
                        groups.note_earlier_use(member, theirs, ticket);
                    }
                }
                if tracked.bar.is_some() {
                    groups.set_bar(member, tracked.bar);
                }
            });
            gates.extend(tracked.gate.clone());
        }
        gates.sort_unstable_by_key(Arc::as_ptr);
        gates.dedup_by_key(|gate| Arc::as_ptr(gate));
        gates.shrink_to_fit();
        let peer_uses = holdings.peer_uses();
        Self {
            id,
            shared: shared.clone(),
            peer_uses,
            holdings,
            inherited: None,
            gates,
            known_to_gates: None,
        }
    }

    pub(crate) fn holdings(&self) -> &Holdings {
        &self.holdings
    }

    /// Goes on with other holdings, and returns what the replays so far need kept. The driver orders
    /// the launches of one graph, so the later ones follow those.
    pub(crate) fn change_to(&mut self, holdings: Holdings) -> Self {
        let mut next = Self::new(&self.shared, holdings);
        next.inherited = self.last();
        std::mem::replace(self, next)
    }

    /// Orders `stream` after what conflicts with the graph, then calls `launch`.
    #[inline]
    pub(crate) fn run(
        &mut self,
        stream: &Stream,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        stream.gpu().check_not_in_callback()?;
        let (operation, timeline) = (stream.begin()?, stream.timeline());
        let mut passes = Vec::new();
        if !matches!(operation, Operation::Counted(_)) || self.known_to_gates != Some(stream.id()) {
            for gate in &self.gates {
                passes.push(gate.enter(timeline).ok_or(ASLEEP)?);
            }
            self.known_to_gates = Some(stream.id());
        }
        let (turn, earlier) = Board::of_driver(&self.shared).begin_replay(self.id, stream.id())?;
        earlier.iter().try_for_each(|ticket| stream.queue().wait_for(ticket))?;
        launch()?;
        turn.finish(timeline, timeline.now());
        Ok(())
    }

    /// The last replay, which follows all the others.
    pub(crate) fn last(&self) -> Option<Ticket> {
        let last = Board::of_driver(&self.shared).with_groups(|groups| groups.last_replay(self.id));
        last.or_else(|| self.inherited.clone())
    }
}

impl Drop for Replays {
    fn drop(&mut self) {
        let held = self.holdings.holds.iter().map(|hold| hold.tracker.id());
        Board::of_driver(&self.shared).with_groups(|groups| groups.remove_graph(self.id, held));
        // Tickets that went under the board's lock may have been their streams' last.
        self.shared.run_deferred();
    }
}
