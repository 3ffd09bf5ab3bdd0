//! The ordering of a graph's replays.

use std::sync::Arc;

use super::groups::GraphId;
use super::replay_lock::Work;
use super::use_log::ChangeCount;
use super::{ASLEEP, Access, Holdings, PeerUse, Use, UseLog};
use crate::base::Result;
use crate::context::{DriverState, Gate, StreamId, Ticket};
use crate::runtime::{Operation, Stream};

/// Drop it only after [`Replays::last`] has finished.
pub(crate) struct Replays {
    id: GraphId,
    shared: Arc<DriverState>,
    holdings: Holdings,
    log: UseLog,
    /// The count at which the log last passed its check, unless the graph has changed since.
    checked_at: Option<ChangeCount>,
    /// Whether that check left some of the held bytes lost.
    holds_lost: bool,
    /// The last replay from before the graph held just these.
    inherited: Option<Ticket>,
    /// Those of the arenas that its resources are in, each once.
    gates: Vec<Arc<Gate>>,
    /// A stream that all the gates know.
    known_to_gates: Option<StreamId>,
    pub(crate) peer_uses: Option<Arc<[PeerUse]>>,
}

impl Replays {
    pub(crate) fn new(shared: &Arc<DriverState>, holdings: Holdings, log: UseLog) -> Self {
        let replay_lock = &shared.replay_lock;
        let holds = &holdings.holds;
        let held = holds.iter().map(|hold| (hold.tracker.id(), hold.usage()));
        let id = replay_lock.with_groups(|groups| groups.add_graph(held));
        let mut gates = Vec::new();
        // A use that ends from here on notes itself in the replay lock. The trackers have the earlier ones.
        for (tracker, usage) in holds.iter().map(|hold| (&hold.tracker, hold.usage())) {
            let tracked = tracker.state.lock();
            let member = tracker.id();
            replay_lock.with_groups(|groups| {
                for (ticket, theirs) in tracked.accesses.iter() {
                    if theirs.conflicts_with(usage) && !ticket.is_settled() {
                        groups.note_earlier_use(member, theirs, ticket);
                    }
                }
                if tracked.blocked.is_some() {
                    groups.set_blocked(member, tracked.blocked);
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
            log,
            checked_at: None,
            holds_lost: false,
            inherited: None,
            gates,
            known_to_gates: None,
        }
    }

    pub(crate) fn holdings(&self) -> &Holdings {
        &self.holdings
    }

    pub(crate) fn log(&self) -> &UseLog {
        &self.log
    }

    /// Notes the new arguments of a launch, which the graph holds.
    pub(crate) fn set_launch(&mut self, number: usize, accesses: &[Access<'_>]) {
        self.log.set_launch(number, accesses);
        self.checked_at.take_if(|_| self.holds_lost);
    }

    pub(crate) fn set_enabled(&mut self, number: usize, is_enabled: bool) {
        self.log.set_enabled(number, is_enabled);
        self.checked_at.take_if(|_| self.holds_lost);
    }

    /// Goes on with other holdings, and returns what the replays so far need kept. The driver orders
    /// the launches of one graph, so the later ones follow those.
    pub(crate) fn change_to(&mut self, holdings: Holdings) -> Self {
        let mut next = Self::new(&self.shared, holdings, std::mem::take(&mut self.log));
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
        let mut operation = stream.begin_work()?;
        let timeline = stream.timeline();
        let mut passes = Vec::new();
        let mut take_passes = || -> Result<()> {
            for gate in &self.gates[passes.len()..] {
                passes.push(gate.enter(timeline).ok_or(ASLEEP)?);
            }
            Ok(())
        };
        if !matches!(operation, Operation::Counted(_)) || self.known_to_gates != Some(stream.id()) {
            take_passes()?;
            self.known_to_gates = Some(stream.id());
        }
        let replay_lock = &self.shared.replay_lock;
        let (guard, earlier) = replay_lock.begin(Work::Replay(self.id, stream.id()), || {
            take_passes()?;
            operation = Operation::Gated;
            Ok(())
        })?;
        let changes = Some(replay_lock.changes.count_for(&self.log));
        let outcome = (self.checked_at != changes).then(|| self.log.check(&self.holdings));
        let outcome = outcome.transpose()?;
        earlier.iter().try_for_each(|ticket| stream.queue().depend_on(ticket))?;
        launch()?;
        if let Some(outcome) = outcome {
            self.holds_lost = outcome.commit(&self.holdings);
            self.checked_at = changes;
        }
        guard.finish(timeline, timeline.now());
        Ok(())
    }

    /// The last replay, which follows all the others.
    pub(crate) fn last(&self) -> Option<Ticket> {
        let last = self.shared.replay_lock.with_groups(|groups| groups.last_replay(self.id));
        last.or_else(|| self.inherited.clone())
    }
}

impl Drop for Replays {
    fn drop(&mut self) {
        if let Some(failed) =
            self.last().filter(|last| last.is_known_finished() && !last.is_settled())
        {
            // Whoever next uses what it wrote must still hear of the failure.
            for hold in self.holdings.holds.iter().filter(|hold| hold.usage() == Use::Write) {
                hold.tracker.state.lock().accesses.record(
                    &failed.timeline,
                    failed.epoch,
                    Use::Write,
                );
                self.shared.replay_lock.with_groups(|groups| {
                    groups.note_earlier_use(hold.tracker.id(), Use::Write, &failed);
                });
            }
        }
        let held = self.holdings.holds.iter().map(|hold| hold.tracker.id());
        self.shared.replay_lock.with_groups(|groups| groups.remove_graph(self.id, held));
        // Tickets that went under the replay lock may have been their streams' last.
        self.shared.run_deferred();
    }
}
