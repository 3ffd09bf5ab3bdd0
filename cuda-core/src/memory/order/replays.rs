//! The ordering of a graph's replays.

use std::ops::RangeBounds;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::groups::{GraphId, MemberId};
use super::holdings::Hold;
use super::replay_lock::Work;
use super::retired::{Retired, pass_on_failure};
use super::use_log::ChangeCount;
use super::users::Users;
use super::{Access, CapturedUses, Holdings, Mappings, NodeNumber, PeerUses, UseLog};
use crate::base::Result;
use crate::context::{DriverState, Entered, Gate, IfAsleep, StreamId, Ticket};
use crate::runtime::{Operation, Stream};

/// Drop it only after [`Replays::last`] has finished.
pub(crate) struct Replays {
    id: GraphId,
    shared: Arc<DriverState>,
    holdings: Holdings,
    /// The holdings that join their groups at the next replay. Until then, their direct uses have no
    /// replay of this graph to wait for.
    joining: FxHashSet<MemberId>,
    users: Users,
    log: UseLog,
    /// The count at which the log last passed its check, unless the graph has changed since.
    checked_at: Option<ChangeCount>,
    /// Whether that check left some of the held bytes lost.
    holds_lost: bool,
    /// Those of the arenas that its resources are in, with how many are in each.
    gates: Vec<(Arc<Gate>, usize)>,
    /// A stream that all the gates know.
    known_to_gates: Option<StreamId>,
    peer_uses: PeerUses,
}

impl Replays {
    pub(crate) fn new(shared: &Arc<DriverState>, mut uses: CapturedUses) -> Self {
        let mut replays = Self {
            id: shared.replay_lock.with_groups(|groups| groups.add_graph()),
            shared: shared.clone(),
            holdings: Holdings::default(),
            joining: FxHashSet::default(),
            users: uses.take_users(),
            log: uses.log,
            checked_at: None,
            holds_lost: false,
            gates: Vec::new(),
            known_to_gates: None,
            peer_uses: PeerUses::default(),
        };
        for hold in uses.holdings.into_holds() {
            replays.add_hold(hold);
        }
        replays.join_groups();
        replays
    }

    pub(crate) fn holdings(&self) -> &Holdings {
        &self.holdings
    }

    pub(crate) fn log(&self) -> &UseLog {
        &self.log
    }

    #[inline]
    pub(crate) fn needs_grants(&self) -> bool {
        !self.peer_uses.is_empty()
    }

    /// The graph has no share in that resource yet.
    pub(super) fn add_hold(&mut self, hold: Hold) {
        if let Some(gate) = &hold.tracker.state.lock().gate {
            match self.gates.iter_mut().find(|(known, _)| Arc::ptr_eq(known, gate)) {
                Some((_, count)) => *count += 1,
                None => {
                    self.gates.push((gate.clone(), 1));
                    self.known_to_gates = None;
                }
            }
        }
        self.peer_uses.add(&hold);
        self.joining.insert(hold.tracker.id());
        self.holdings.insert(hold);
    }

    /// Leaves a member out of the later replays. Its hold goes once those so far have finished.
    fn retire(&mut self, member: MemberId) {
        let Some(hold) = self.holdings.remove(member) else { return };
        let gate = hold.tracker.state.lock().gate.clone();
        self.gates.retain_mut(|(known, count)| {
            *count -= usize::from(gate.as_ref().is_some_and(|gate| Arc::ptr_eq(gate, known)));
            *count > 0
        });
        self.peer_uses.remove(member);
        if !self.joining.remove(&member) {
            let replay_lock = &self.shared.replay_lock;
            let last = replay_lock.with_groups(|it| it.let_go(self.id, member, hold.usage()));
            if let Some(last) = last {
                self.shared.postpone(Retired::new(&self.shared, hold, last));
            }
        }
    }

    #[cold]
    fn join_groups(&mut self) {
        let joining = std::mem::take(&mut self.joining);
        let holds = || joining.iter().filter_map(|&member| self.holdings.get(member));
        let replay_lock = &self.shared.replay_lock;
        let held = holds().map(|hold| (hold.tracker.id(), hold.usage()));
        replay_lock.with_groups(|groups| groups.hold(self.id, held));
        // A use that ends from here on notes itself in the replay lock. The trackers have the earlier ones.
        for hold in holds() {
            let tracked = hold.tracker.state.lock();
            let member = hold.tracker.id();
            replay_lock.with_groups(|groups| {
                for (ticket, theirs) in tracked.accesses.iter() {
                    if theirs.conflicts_with(hold.usage()) && !ticket.is_settled() {
                        groups.note_use(member, theirs, &ticket.timeline, ticket.epoch);
                    }
                }
                if tracked.blocked.is_some() {
                    groups.set_blocked(member, tracked.blocked);
                }
            });
        }
    }

    /// Like [`Holdings::hold_mappings`], for what one node uses and is about to.
    pub(crate) fn hold_mappings_of(
        &self,
        entered: &Entered,
        node: NodeNumber,
        new: &[Option<Access<'_>>],
    ) -> Result<Mappings> {
        let held = self.users.members_of(node).filter_map(|member| self.holdings.get(member));
        let new = new.iter().flatten().map(|access| access.resource().tracker());
        let trackers = held.map(|hold| &hold.tracker).chain(new);
        // A temporary that has been dropped is in no slot, but its pool is among these.
        let arenas = self.gates.iter().map(|(gate, _)| gate);
        Mappings::hold(entered, trackers, arenas, IfAsleep::KeepAsleep)
    }

    /// Gives a range of a node's slots other uses, once `apply` has changed the driver's node. It costs
    /// by the uses that come and go.
    pub(crate) fn change_node(
        &mut self,
        node: NodeNumber,
        slots: impl RangeBounds<usize> + Clone,
        new: &[Option<Access<'_>>],
        apply: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let accesses = || new.iter().flatten();
        for access in accesses().filter(|access| !self.users.is_made_by(node, access)) {
            access.check_driver(self.shared.driver())?;
            access.check_can_be_held()?;
            self.users.check_new_use(node, access)?;
        }
        apply()?;

        let old = self.users.replace(node, slots.clone(), new);
        for access in accesses() {
            let member = access.resource().tracker().id();
            match self.holdings.get(member).filter(|hold| hold.usage() >= access.usage) {
                // The node may need a grant that the graph's other uses do not.
                Some(hold) => self.peer_uses.add(hold),
                None => {
                    let stronger = Hold::new(access.resource(), access.usage);
                    self.retire(member);
                    self.add_hold(stronger);
                }
            }
        }
        for member in old {
            let needed = self.users.strongest(member);
            if let Some(hold) = self.holdings.get(member).filter(|it| Some(it.usage()) > needed) {
                let weaker = needed.map(|usage| hold.share(usage));
                self.retire(member);
                if let Some(weaker) = weaker {
                    self.add_hold(weaker);
                }
            }
        }
        self.log.set_slots(node, slots, new);
        if self.holds_lost || accesses().any(Access::may_lack_contents) {
            self.checked_at = None;
        }
        self.shared.run_deferred();
        Ok(())
    }

    pub(crate) fn set_enabled(&mut self, node: NodeNumber, is_enabled: bool) {
        self.log.set_enabled(node, is_enabled);
        if self.holds_lost || (is_enabled && self.log.needs_commits()) {
            self.checked_at = None;
        }
    }

    /// Orders `stream` after what conflicts with the graph, then calls `launch`.
    #[inline]
    pub(crate) fn run(
        &mut self,
        stream: &Stream,
        launch: impl FnOnce(&PeerUses) -> Result<()>,
    ) -> Result<()> {
        let mut operation = stream.begin_work()?;
        if !self.joining.is_empty() {
            self.join_groups();
        }
        let timeline = stream.timeline();
        let mut passes = Vec::new();
        let mut take_passes = || -> Result<()> {
            for (gate, _) in &self.gates[passes.len()..] {
                passes.push(gate.enter(timeline).ok_or_else(|| gate.refusal())?);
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
        earlier.iter().try_for_each(|ticket| stream.queue().follow_conflict(ticket))?;
        launch(&self.peer_uses)?;
        if let Some(outcome) = outcome {
            self.holds_lost = outcome.commit(&self.holdings);
            self.checked_at = changes;
        }
        let epoch = timeline.now();
        guard.finish(timeline, epoch);
        timeline.end_operation(epoch);
        Ok(())
    }

    /// The last replay, which follows all the others.
    pub(crate) fn last(&self) -> Option<Ticket> {
        self.shared.replay_lock.with_groups(|groups| groups.last_replay(self.id))
    }
}

impl Drop for Replays {
    fn drop(&mut self) {
        let joined = || self.holdings.iter().filter(|it| !self.joining.contains(&it.tracker.id()));
        if let Some(last) = self.last() {
            pass_on_failure(&self.shared, &last, joined());
        }
        let held = joined().map(|hold| hold.tracker.id());
        self.shared.replay_lock.with_groups(|groups| groups.remove_graph(self.id, held));
        // Tickets that went under the replay lock may have been their streams' last.
        self.shared.run_deferred();
    }
}
