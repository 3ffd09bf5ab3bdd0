//! Which graphs hold which resources, and what each has yet to be ordered after.
//!
//! Resources that the same graphs use in the same ways form a *group*, which is ordered as one. So
//! a thousand weights under dozens of graphs cost what one does.
//!
//! A graph is *attached* to a group while nothing has conflicted with it there since its last
//! replay. A conflicting use takes that replay's ticket, and leaves the group *stale* for the graph.
//! A replay looks only at its stale groups, and a use only at the attached graphs.
//!
//! Groups split and merge as graphs come, change and go, so that no two have the same holders. A group
//! accounts for the last replay of each holder, so a merge need carry over only direct uses and blocks.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::accesses::Accesses;
use super::{Blocked, Use};
use crate::base::Epoch;
use crate::context::{Progress, StreamId, Ticket, Tickets};

/// The address of a tracker, which the graphs that hold it keep from being reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct MemberId(pub(super) usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct GraphId(u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct GroupId(u64);

/// What one direct operation does to resources that graphs hold.
pub(super) type Uses = SmallVec<[(MemberId, Use); 4]>;

/// Sorted by graph.
type Holders = Vec<(GraphId, Use)>;

pub(super) struct Groups<P> {
    members: FxHashMap<MemberId, GroupId>,
    groups: FxHashMap<GroupId, ResourceGroup<P>>,
    by_holders: FxHashMap<Holders, GroupId>,
    graphs: FxHashMap<GraphId, GraphState<P>>,
    former: FxHashMap<MemberId, FormerHolders<P>>,
    last_id: u64,
}

/// The graphs that have let go of a member while a replay may still use it.
struct FormerHolders<P> {
    count: usize,
    replays: Accesses<P>,
}

struct ResourceGroup<P> {
    size: usize,
    holders: Holders,
    /// The attached graphs: some that read, or one that writes.
    readers: Vec<GraphId>,
    writer: Option<GraphId>,
    /// The replays of graphs that are no longer attached.
    replays: Accesses<P>,
    /// Direct uses that conflict with some holder. They need not be ordered among themselves.
    direct: Accesses<P>,
    blocks: Vec<(MemberId, Blocked)>,
}

struct GraphState<P> {
    groups: FxHashMap<GroupId, Use>,
    /// It may name groups that are gone.
    stale: Vec<(GroupId, Use)>,
    last_replay: Option<Ticket<P>>,
}

impl<P> Default for Groups<P> {
    fn default() -> Self {
        let (members, groups, by_holders, graphs, former) = Default::default();
        Self { members, groups, by_holders, graphs, former, last_id: 0 }
    }
}

impl<P: Progress> ResourceGroup<P> {
    fn new() -> Self {
        let (holders, readers, writer, replays, direct, blocks) = Default::default();
        Self { size: 0, holders, readers, writer, replays, direct, blocks }
    }

    fn remove_holder(&mut self, graph: GraphId) {
        self.holders.retain(|&(holder, _)| holder != graph);
        self.readers.retain(|&reader| reader != graph);
        self.writer.take_if(|writer| *writer == graph);
    }

    /// Detaches the graphs that conflict with `usage`.
    fn detach(&mut self, id: GroupId, usage: Use, graphs: &mut FxHashMap<GraphId, GraphState<P>>) {
        let readers = if usage == Use::Write { self.readers.len() } else { 0 };
        let readers = self.readers.drain(..readers).map(|graph| (graph, Use::Read));
        for (graph, theirs) in readers.chain(self.writer.take().map(|graph| (graph, Use::Write))) {
            let graph = graphs.get_mut(&graph).expect("an attached graph exists");
            graph.stale.push((id, theirs));
            if let Some(last) = &graph.last_replay {
                self.replays.record(&last.timeline, last.epoch, theirs);
            }
        }
    }
}

/// Changes of who holds what.
impl<P: Progress> Groups<P> {
    pub(super) fn add_graph(&mut self) -> GraphId {
        let id = GraphId(self.next_id());
        let (groups, stale, last_replay) = Default::default();
        self.graphs.insert(id, GraphState { groups, stale, last_replay });
        id
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Makes a graph a holder of these members. Call [`Groups::note_use`] for their earlier direct uses.
    pub(super) fn hold(&mut self, graph: GraphId, held: impl Iterator<Item = (MemberId, Use)>) {
        let mut parts: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for (member, usage) in held {
            parts.entry((self.members.get(&member).copied(), usage)).or_default().push(member);
        }
        for ((old, usage), members) in parts {
            let id = match old {
                Some(old) if self.groups[&old].size == members.len() => {
                    self.by_holders.remove(&self.groups[&old].holders);
                    old
                }
                _ => self.split_off(old, &members, graph),
            };
            let group = self.groups.get_mut(&id).expect("the group has just been chosen");
            let place = group.holders.partition_point(|&(holder, _)| holder < graph);
            group.holders.insert(place, (graph, usage));
            let state = self.graphs.get_mut(&graph).expect("a holder exists");
            state.groups.insert(id, usage);
            state.stale.push((id, usage));
            if let Some(last) = state.last_replay.clone() {
                group.detach(id, usage, &mut self.graphs);
                group.replays.record(&last.timeline, last.epoch, usage);
            }
            self.merge_with_equal(id, &members);
            for member in members {
                let former = self.former.get(&member).map(|former| former.replays.clone());
                for (ticket, theirs) in former.iter().flat_map(Accesses::iter) {
                    self.note_use(member, theirs, &ticket.timeline, ticket.epoch);
                }
            }
        }
    }

    /// Leaves a member out of the graph's later replays. If this returns a replay, other uses go on
    /// waiting for that until [`Groups::forget_former_holder`].
    pub(super) fn let_go(
        &mut self,
        graph: GraphId,
        member: MemberId,
        usage: Use,
    ) -> Option<Ticket<P>> {
        let id = self.split_off(self.members.get(&member).copied(), &[member], graph);
        self.merge_with_equal(id, &[member]);
        let last = self.last_replay(graph)?;
        let new = || FormerHolders { count: 0, replays: Accesses::default() };
        let former = self.former.entry(member).or_insert_with(new);
        former.count += 1;
        former.replays.record(&last.timeline, last.epoch, usage);
        self.note_use(member, usage, &last.timeline, last.epoch);
        Some(last)
    }

    /// The replays that may still use a member, of the graphs that have let go of it.
    pub(super) fn former_replays(&self, member: MemberId) -> Tickets<P> {
        let former = self.former.get(&member).into_iter();
        former.flat_map(|former| former.replays.conflicting(Use::Write)).cloned().collect()
    }

    pub(super) fn forget_former_holder(&mut self, member: MemberId) {
        match self.former.get_mut(&member) {
            Some(former) if former.count > 1 => former.count -= 1,
            _ => _ = self.former.remove(&member),
        }
    }

    /// Its last replay has finished.
    pub(super) fn remove_graph(&mut self, graph: GraphId, held: impl Iterator<Item = MemberId>) {
        self.graphs.remove(&graph);
        let mut parts: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for member in held {
            parts.entry(self.members[&member]).or_default().push(member);
        }
        for (id, members) in parts {
            let group = self.groups.get_mut(&id).expect("a member's group exists");
            self.by_holders.remove(&group.holders);
            group.remove_holder(graph);
            self.merge_with_equal(id, &members);
        }
    }

    /// Moves members of `old` to a new group in the same state, which `except` does not hold.
    fn split_off(
        &mut self,
        old: Option<GroupId>,
        members: &[MemberId],
        except: GraphId,
    ) -> GroupId {
        let id = GroupId(self.next_id());
        let mut new = ResourceGroup { size: members.len(), ..ResourceGroup::new() };
        self.members.extend(members.iter().map(|&member| (member, id)));
        if let Some(old_id) = old {
            let old = self.groups.get_mut(&old_id).expect("a member's group exists");
            old.size -= members.len();
            new.blocks.extend(old.blocks.extract_if(.., |(member, _)| self.members[member] == id));
            new.holders = old.holders.clone();
            new.readers = old.readers.clone();
            new.writer = old.writer;
            new.replays = old.replays.clone();
            new.direct = old.direct.clone();
            if old.size == 0 {
                self.by_holders.remove(&old.holders);
                self.remove_group(old_id);
            }
        }
        // A writer's replay stands for those before it, which the group must now account for itself.
        let loses_writer = new.writer == Some(except);
        new.remove_holder(except);
        let attached = FxHashSet::from_iter(new.readers.iter().chain(&new.writer));
        for (holder, usage) in &new.holders {
            let graph = self.graphs.get_mut(holder).expect("a holder exists");
            graph.groups.insert(id, *usage);
            graph.stale.extend((!attached.contains(holder)).then_some((id, *usage)));
            if let Some(last) = graph.last_replay.as_ref().filter(|_| loses_writer) {
                new.replays.record(&last.timeline, last.epoch, *usage);
            }
        }
        self.groups.insert(id, new);
        id
    }

    /// For a group whose holders have changed, with all its members. If it has none, it ends.
    fn merge_with_equal(&mut self, id: GroupId, members: &[MemberId]) {
        let holders = &self.groups[&id].holders;
        if holders.is_empty() {
            self.groups.remove(&id);
            for member in members {
                self.members.remove(member);
            }
            return;
        }
        let Some(&equal_id) = self.by_holders.get(holders) else {
            self.by_holders.insert(holders.clone(), id);
            return;
        };
        let ResourceGroup { direct, blocks, .. } = self.remove_group(id);
        self.members.extend(members.iter().map(|&member| (member, equal_id)));
        let equal = self.groups.get_mut(&equal_id).expect("a listed group exists");
        equal.size += members.len();
        for (ticket, usage) in direct.iter().filter(|(ticket, _)| !ticket.is_settled()) {
            equal.detach(equal_id, usage, &mut self.graphs);
            equal.direct.record(&ticket.timeline, ticket.epoch, usage);
        }
        if !blocks.is_empty() {
            equal.detach(equal_id, Use::Write, &mut self.graphs);
            equal.blocks.extend(blocks);
        }
    }

    fn remove_group(&mut self, id: GroupId) -> ResourceGroup<P> {
        let group = self.groups.remove(&id).expect("a group is removed once");
        for (holder, _) in &group.holders {
            let graph = self.graphs.get_mut(holder).expect("a holder exists");
            graph.groups.remove(&id);
            if graph.stale.len() > 2 * graph.groups.len() {
                graph.stale.retain(|(group, _)| graph.groups.contains_key(group));
            }
        }
        group
    }
}

/// The order between uses and replays.
impl<P: Progress> Groups<P> {
    pub(super) fn last_replay(&self, id: GraphId) -> Option<Ticket<P>> {
        self.graphs[&id].last_replay.clone()
    }

    /// The member's group, with the graphs that conflict with `usage` detached. It is `None` if only
    /// an open capture holds the member.
    fn contest(&mut self, member: MemberId, usage: Use) -> Option<&mut ResourceGroup<P>> {
        let id = *self.members.get(&member)?;
        let group = self.groups.get_mut(&id)?;
        group.detach(id, usage, &mut self.graphs);
        Some(group)
    }

    pub(super) fn set_blocked(&mut self, member: MemberId, blocked: Option<Blocked>) {
        if let Some(group) = self.contest(member, Use::Write) {
            group.blocks.retain(|&(other, _)| other != member);
            group.blocks.extend(blocked.map(|blocked| (member, blocked)));
        }
    }

    /// The replays that a direct operation on `stream`, or on the host, must wait for.
    pub(super) fn before_use(&mut self, uses: &Uses, stream: Option<StreamId>) -> Tickets<P> {
        let mut earlier = Tickets::new();
        for &(member, usage) in uses {
            let mut add = |replays: &Accesses<P>| {
                let others = replays.conflicting(usage).filter(|it| Some(it.stream()) != stream);
                earlier.extend(others.cloned());
            };
            if let Some(former) = self.former.get(&member) {
                add(&former.replays);
            }
            if let Some(group) = self.contest(member, usage) {
                add(&group.replays);
            }
        }
        earlier
    }

    pub(super) fn note_use(
        &mut self,
        member: MemberId,
        usage: Use,
        timeline: &Arc<P>,
        epoch: Epoch,
    ) {
        if let Some(group) = self.contest(member, usage) {
            group.direct.record(timeline, epoch, usage);
        }
    }

    /// The work that a replay on `stream` must wait for.
    pub(super) fn before_replay(
        &mut self,
        id: GraphId,
        stream: StreamId,
    ) -> Result<Tickets<P>, Blocked> {
        let mut earlier = Tickets::new();
        let mut add = |ticket: &Ticket<P>| {
            if ticket.stream() != stream {
                earlier.push(ticket.clone());
            }
        };
        let graph = &self.graphs[&id];
        graph.last_replay.iter().for_each(&mut add);
        for index in 0..graph.stale.len() {
            let (group_id, usage) = self.graphs[&id].stale[index];
            let Some(group) = self.groups.get_mut(&group_id) else { continue };
            if let Some(&(_, blocked)) = group.blocks.first() {
                return Err(blocked);
            }
            group.detach(group_id, usage, &mut self.graphs);
            group
                .replays
                .conflicting(usage)
                .chain(group.direct.conflicting(usage))
                .for_each(&mut add);
        }
        Ok(earlier)
    }

    /// Notes a replay that has waited for what [`Groups::before_replay`] gave.
    pub(super) fn note_replay(&mut self, id: GraphId, timeline: &Arc<P>, epoch: Epoch) {
        let graph = self.graphs.get_mut(&id).expect("a graph that is replayed exists");
        match &mut graph.last_replay {
            Some(last) if Arc::ptr_eq(&last.timeline, timeline) => last.epoch = epoch,
            last => *last = Some(Ticket::new(timeline, epoch)),
        }
        graph.stale.retain(|(group, usage)| {
            let Some(group) = self.groups.get_mut(group) else { return false };
            // A block that came during the launch is for the next replay to find.
            if !group.blocks.is_empty() {
                group.replays.record(timeline, epoch, *usage);
                return true;
            }
            if *usage == Use::Write {
                debug_assert!(group.writer.is_none() && group.readers.is_empty());
                group.writer = Some(id);
                group.replays.clear();
                group.direct.clear();
            } else {
                group.readers.push(id);
            }
            false
        });
    }

    pub(super) fn use_conflicts_with(&self, uses: &Uses, graph: GraphId) -> bool {
        let group = |member| self.members.get(member);
        uses.iter().any(|(member, usage)| self.holds_against(graph, group(member), *usage))
    }

    /// Graphs that conflict are never both attached, so the stale groups of the two tell.
    pub(super) fn graphs_conflict(&self, one: GraphId, other: GraphId) -> bool {
        [(one, other), (other, one)].into_iter().any(|(one, other)| {
            let mut stale = self.graphs[&one].stale.iter();
            stale.any(|(group, usage)| self.holds_against(other, Some(group), *usage))
        })
    }

    fn holds_against(&self, graph: GraphId, group: Option<&GroupId>, usage: Use) -> bool {
        let theirs = group.and_then(|group| self.graphs[&graph].groups.get(group));
        theirs.is_some_and(|theirs| theirs.conflicts_with(usage))
    }
}
