//! What the operations of an open capture have used so far.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::accesses::Accesses;
use super::branches::{Branches, EdgeStart, Segments};
use super::groups::MemberId;
use super::holdings::Hold;
use super::temporaries::{Dropped, Temporary};
use super::users::{NodeNumber, NodeSlots, Users};
use super::{Access, Holdings, Runs, Use, UseLog};
use crate::base::{Epoch, FairRwLock, Mutex, Rank, Result, RwGuard};
use crate::context::{Pass, StreamId};
use crate::graph::capture::Capture;
use crate::runtime::Stream;

pub(crate) struct Captured {
    pub(super) contents: Mutex<CapturedState>,
    /// Each open body shares it, and lets go under the lock above.
    pub(super) open_bodies: FairRwLock,
}

#[derive(Default)]
pub(super) struct CapturedState {
    pub(super) used: FxHashMap<MemberId, Used>,
    pub(super) branches: Branches,
    pub(super) log: UseLog,
    /// The nodes that can be changed, with their slots left empty.
    pub(super) nodes: FxHashMap<NodeNumber, NodeSlots>,
    /// Whether one of those is being recorded.
    is_in_node: bool,
    /// Temporaries that were dropped while a body was open. A loop may use them on its next turn.
    pub(super) dropped: Vec<Dropped>,
    /// A mistake that no call could report, for which the capture fails at its end.
    problem: Option<&'static str>,
}

pub(super) struct Used {
    pub(super) hold: Hold,
    /// Uses from before the graph are ordered at each replay, so branches that only read stay
    /// parallel.
    pub(super) branches: Accesses,
    pub(super) users: UserList,
    pub(super) temporary: Option<Temporary>,
}

pub(super) type UserList = SmallVec<[(User, Use); 1]>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum User {
    /// That operand of a node that can be changed.
    Slot(NodeNumber, usize),
    Branch(StreamId),
}

/// All that a capture or a body has used.
pub(crate) struct CapturedUses {
    pub(crate) holdings: Holdings,
    pub(super) log: UseLog,
    /// They are left out unless some node can be changed.
    users: FxHashMap<MemberId, UserList>,
    temporaries: Vec<MemberId>,
    nodes: FxHashMap<NodeNumber, NodeSlots>,
    segments: Segments,
}

/// Exists from before a conditional node's bodies are recorded until the node is in the graph.
pub(crate) struct OpenBody<'a> {
    capture: &'a Capture,
    branch: StreamId,
    /// What came before the node, and its bodies so far. No two of those run at once.
    earlier: Segments,
    guard: Option<RwGuard<'a>>,
}

impl Used {
    pub(super) fn order(&mut self, all: &mut Branches, branch: &Stream, usage: Use) -> Result<()> {
        for ticket in self.branches.before(branch.id(), usage) {
            all.add_edge(ticket, branch.queue())?;
        }
        self.branches.admit(branch.timeline(), Epoch::OPEN, usage);
        Ok(())
    }

    fn add_user(&mut self, user: User, usage: Use) {
        if !self.users.iter().rev().take(4).any(|known| *known == (user, usage)) {
            self.users.push((user, usage));
        }
    }
}

impl CapturedState {
    /// Gives the graph a share in the resource, and orders the branches that use it.
    fn add(
        &mut self,
        branch: &Stream,
        id: MemberId,
        usage: Use,
        hold: impl Fn() -> Hold,
    ) -> Result<&mut Used> {
        let hold = || hold().of_open_capture();
        let used = self.used.entry(id).or_insert_with(|| Used {
            hold: hold(),
            branches: Accesses::default(),
            users: UserList::new(),
            temporary: None,
        });
        if usage > used.hold.usage() {
            used.hold = hold();
        }
        used.order(&mut self.branches, branch, usage)?;
        self.branches.note_use(branch.id());
        if let Some(temporary) = &mut used.temporary {
            temporary.note_use(branch.timeline(), self.branches.open_segment(branch.id()));
        }
        Ok(used)
    }

    /// Makes `branch` wait for the uses that conflict with these, oldest branch first. Holdings are in no
    /// fixed order, and an update pairs nodes by the order of their edges.
    fn order_before_all<'a>(
        &mut self,
        branch: &Stream,
        holds: impl Iterator<Item = &'a Hold>,
    ) -> Result<()> {
        let mut earlier = BTreeMap::new();
        for hold in holds {
            let used = self.used.get(&hold.tracker.id());
            let tickets = used.iter().flat_map(|it| it.branches.before(branch.id(), hold.usage()));
            earlier.extend(tickets.map(|ticket| (ticket.stream(), ticket)));
        }
        earlier.into_values().try_for_each(|ticket| self.branches.add_edge(ticket, branch.queue()))
    }

    fn add_held(&mut self, branch: &Stream, hold: &Hold) -> Result<&mut Used> {
        self.add(branch, hold.tracker.id(), hold.usage(), || hold.share(hold.usage()))
    }
}

impl Captured {
    pub(crate) fn new(parent: Option<&Self>) -> Self {
        let branches = parent.map(|parent| parent.contents.lock().branches.for_body());
        let state = CapturedState { branches: branches.unwrap_or_default(), ..Default::default() };
        Self { contents: Mutex::new(Rank::Capture, state), open_bodies: FairRwLock::default() }
    }

    /// Keep the pass until the operation is recorded, since the driver looks its addresses up. If
    /// `epoch` is open, the branch's later work may use the memory too.
    pub(super) fn declare(
        capture: &Capture,
        branch: &Stream,
        access: Access<'_>,
        epoch: Epoch,
    ) -> Result<Option<Pass>> {
        let resource = access.resource();
        let usage = access.usage;
        let mut pass = None;
        let is_temporary = Self::is_temporary(capture, resource);
        if !is_temporary {
            access.check_can_be_held()?;
            // A sleep waits for the streams that a gate knows, which it cannot do for a branch.
            let outside = capture.outside().timeline();
            pass = resource
                .gate()
                .map(|gate| gate.enter(outside).ok_or_else(|| gate.refusal()))
                .transpose()?;
        }
        let mut contents = capture.used.contents.lock();
        let is_in_node = contents.is_in_node;
        let id = resource.tracker().id();
        let used = contents.add(branch, id, usage, || Hold::new(resource, usage))?;
        if let Some(temporary) = &mut used.temporary {
            temporary.is_exposed |= epoch == Epoch::OPEN;
        }
        if !is_in_node {
            used.add_user(User::Branch(branch.id()), usage);
            if !is_temporary {
                contents.log.add_use(&access);
            }
        }
        Ok(pass)
    }

    /// Declares all that another graph uses, for one node on `branch`.
    pub(crate) fn add_child(&self, branch: &Stream, held: &Holdings, log: &UseLog) -> Result<()> {
        let mut contents = self.contents.lock();
        contents.order_before_all(branch, held.iter())?;
        for hold in held.iter() {
            contents.add_held(branch, hold)?.add_user(User::Branch(branch.id()), hold.usage());
        }
        contents.log.add_child(log);
        Ok(())
    }

    /// Declares all that the bodies of one node on `branch` use.
    pub(crate) fn add_bodies(
        &self,
        branch: &Stream,
        bodies: Vec<&mut CapturedUses>,
        runs: Runs,
    ) -> Result<()> {
        let mut contents = self.contents.lock();
        contents.order_before_all(branch, bodies.iter().flat_map(|body| body.holdings.iter()))?;
        let mut logs = Vec::new();
        for body in bodies {
            for hold in body.holdings.iter() {
                let used = contents.add_held(branch, hold)?;
                match body.users.remove(&hold.tracker.id()) {
                    Some(users) => used.users.extend(users),
                    None => used.add_user(User::Branch(branch.id()), hold.usage()),
                }
            }
            contents.nodes.extend(body.nodes.drain());
            logs.push(std::mem::take(&mut body.log));
        }
        contents.log.add_choice(logs, runs);
        Ok(())
    }

    /// Runs `record`, which declares the uses among `slots`, for a node that can be changed. The
    /// caller is editing the capture.
    pub(crate) fn add_node<R>(
        capture: &Capture,
        branch: &Stream,
        number: NodeNumber,
        slots: &[Option<Access<'_>>],
        record: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let is_logged = |access: &Access<'_>| !Self::is_temporary(capture, access.resource());
        let logged = Vec::from_iter(slots.iter().map(|slot| slot.filter(is_logged)));
        capture.used.contents.lock().is_in_node = true;
        let outcome = record();
        let mut contents = capture.used.contents.lock();
        contents.is_in_node = false;
        let value = outcome?;
        for (slot, access) in slots.iter().enumerate() {
            if let Some(access) = access
                && let Some(used) = contents.used.get_mut(&access.resource().tracker().id())
            {
                used.users.push((User::Slot(number, slot), access.usage));
            }
        }
        let node = NodeSlots { branch: branch.id(), slots: vec![None; slots.len()] };
        contents.nodes.insert(number, node);
        contents.log.add_node(number, &logged);
        Ok(value)
    }

    /// Call before recording an event on `from`.
    pub(crate) fn start_edge(&self, from: &Stream) -> EdgeStart {
        self.contents.lock().branches.start_edge(from.id())
    }

    /// Call once `to` has been made to wait for that event.
    pub(crate) fn end_edge(&self, start: &EdgeStart, to: &Stream) {
        self.contents.lock().branches.end_edge(start, to.queue());
    }

    /// Makes one branch wait for what another has been given so far.
    pub(crate) fn add_edge(&self, from: &Stream, to: &Stream) -> Result<()> {
        let start = self.start_edge(from);
        to.queue().follow(from.queue())?;
        self.end_edge(&start, to);
        Ok(())
    }

    /// What the next work on `branch` follows.
    pub(crate) fn earlier_than(&self, branch: &Stream) -> Segments {
        self.contents.lock().branches.earlier_than(branch.id()).clone()
    }

    /// For a conditional node on `branch`.
    pub(crate) fn open_body<'a>(capture: &'a Capture, branch: &Stream) -> Result<OpenBody<'a>> {
        let _recording = capture.begin_operation()?;
        let earlier = capture.used.start_edge(branch).earlier;
        let guard = Some(capture.used.open_bodies.shared());
        Ok(OpenBody { capture, branch: branch.id(), earlier, guard })
    }

    /// For a sealed capture, in which other threads may still be recording bodies.
    pub(crate) fn wait_for_bodies(&self) {
        self.open_bodies.wait_for_holders(Duration::MAX);
    }

    pub(crate) fn spoil(&self, problem: &'static str) {
        self.contents.lock().problem.get_or_insert(problem);
    }

    pub(crate) fn problem(&self) -> Option<&'static str> {
        self.contents.lock().problem
    }

    /// Takes all that a sealed capture has used.
    pub(crate) fn finish(&self) -> CapturedUses {
        let mut contents = self.contents.lock();
        let used = std::mem::take(&mut contents.used);
        let mut uses = CapturedUses {
            holdings: Holdings::default(),
            log: std::mem::take(&mut contents.log),
            users: FxHashMap::default(),
            temporaries: Vec::new(),
            nodes: std::mem::take(&mut contents.nodes),
            segments: contents.branches.finish(),
        };
        drop(contents);
        for (id, Used { hold, users, temporary, .. }) in used {
            match temporary {
                Some(_) => uses.temporaries.push(id),
                None => hold.end_capture(),
            }
            if !uses.nodes.is_empty() {
                uses.users.insert(id, users);
            }
            uses.holdings.insert(hold);
        }
        uses
    }
}

impl CapturedUses {
    pub(super) fn take_users(&mut self) -> Users {
        let mut users = Users::new(std::mem::take(&mut self.nodes));
        for (member, list) in self.users.drain() {
            for (user, usage) in list {
                match user {
                    User::Slot(node, slot) => users.fill_slot(node, slot, member, usage),
                    User::Branch(branch) => users.add(member, branch, usage),
                }
            }
        }
        for member in self.temporaries.drain(..) {
            users.mark_temporary(member);
        }
        users
    }
}

impl OpenBody<'_> {
    /// Call before recording a body on `root`, so that it may reuse the temporaries before it.
    pub(crate) fn begin_body(&self, body: &Captured, root: &Stream) {
        body.contents.lock().branches.earlier_than(root.id()).extend(&self.earlier);
    }

    /// From here on, the work on `root` counts as that of the node's own branch.
    pub(crate) fn end_body(&mut self, uses: &mut CapturedUses, root: &Stream) {
        self.earlier.extend(&uses.segments);
        for (user, _) in uses.users.values_mut().flatten() {
            if *user == User::Branch(root.id()) {
                *user = User::Branch(self.branch);
            }
        }
        for node in uses.nodes.values_mut().filter(|node| node.branch == root.id()) {
            node.branch = self.branch;
        }
    }
}

impl Drop for OpenBody<'_> {
    fn drop(&mut self) {
        if self.capture.outside().driver().is_forked() {
            return std::mem::forget(self.guard.take());
        }
        let captured = &self.capture.used;
        // With no pass, the capture is sealed, and its end is waiting for this.
        let _pass = self.capture.enter();
        // The node is in the graph by now, or else its bodies never run.
        captured.contents.lock().branches.earlier_than(self.branch).extend(&self.earlier);
        loop {
            let mut contents = captured.contents.lock();
            if captured.open_bodies.holders() > 1 || contents.dropped.is_empty() {
                return drop(self.guard.take());
            }
            let dropped = std::mem::take(&mut contents.dropped);
            drop(contents);
            for temporary in dropped {
                temporary.free(self.capture);
            }
        }
    }
}
