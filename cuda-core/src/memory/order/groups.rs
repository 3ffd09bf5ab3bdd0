//! Which graphs hold which resources, and what each has yet to be ordered after.
//!
//! Resources that the same graphs use in the same ways form a *group*, which is ordered as one. So
//! a thousand weights under dozens of graphs cost what one does.
//!
//! A graph is *attached* to a group while nothing has conflicted with it there since its last
//! replay. A conflicting use takes that replay's ticket, and leaves the group *stale* for the graph.
//! A replay looks only at its stale groups, and a use only at the attached graphs.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::accesses::Accesses;
use super::{Blocked, Use};
use crate::base::Epoch;
use crate::context::{Progress, StreamId, Ticket, Tickets};

/// The address of a tracker, which the graphs that hold it keep from being reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct MemberId(pub(super) usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct GraphId(u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct GroupId(u64);

/// What one direct operation does to resources that graphs hold.
pub(super) type Uses = SmallVec<[(MemberId, Use); 4]>;

pub(super) struct Groups<P> {
    members: FxHashMap<MemberId, GroupId>,
    groups: FxHashMap<GroupId, ResourceGroup<P>>,
    graphs: FxHashMap<GraphId, GraphState<P>>,
    last_id: u64,
}

struct ResourceGroup<P> {
    size: usize,
    holders: FxHashMap<GraphId, Use>,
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
    stale: Vec<(GroupId, Use)>,
    last_replay: Option<Ticket<P>>,
}

impl<P> Default for Groups<P> {
    fn default() -> Self {
        let (members, groups, graphs) = Default::default();
        Self { members, groups, graphs, last_id: 0 }
    }
}

impl<P: Progress> ResourceGroup<P> {
    fn new() -> Self {
        let (holders, readers, writer, replays, direct, blocks) = Default::default();
        Self { size: 0, holders, readers, writer, replays, direct, blocks }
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

impl<P: Progress> Groups<P> {
    /// Adds a graph, and splits each group of which it holds only a part.
    pub(super) fn add_graph(&mut self, held: impl Iterator<Item = (MemberId, Use)>) -> GraphId {
        let mut parts: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for (member, usage) in held {
            let part = (self.members.get(&member).copied(), usage == Use::Write);
            parts.entry(part).or_default().push(member);
        }
        let id = GraphId(self.next_id());
        let mut groups = FxHashMap::default();
        for ((old, is_written), members) in parts {
            let group = match old {
                Some(old) if self.groups[&old].size == members.len() => old,
                _ => self.split_off(old, &members),
            };
            let usage = if is_written { Use::Write } else { Use::Read };
            self.groups.entry(group).and_modify(|group| _ = group.holders.insert(id, usage));
            groups.insert(group, usage);
        }
        let stale = groups.iter().map(|(&group, &usage)| (group, usage)).collect();
        self.graphs.insert(id, GraphState { groups, stale, last_replay: None });
        id
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn split_off(&mut self, old: Option<GroupId>, members: &[MemberId]) -> GroupId {
        let id = GroupId(self.next_id());
        let mut new = ResourceGroup { size: members.len(), ..ResourceGroup::new() };
        self.members.extend(members.iter().map(|&member| (member, id)));
        if let Some(old) = old.and_then(|old| self.groups.get_mut(&old)) {
            old.size -= members.len();
            new.blocks.extend(old.blocks.extract_if(.., |(member, _)| self.members[member] == id));
            new.holders = old.holders.clone();
            new.readers = old.readers.clone();
            new.writer = old.writer;
            new.replays = old.replays.clone();
            new.direct = old.direct.clone();
        }
        let attached = FxHashSet::from_iter(new.readers.iter().chain(&new.writer));
        for (holder, &usage) in &new.holders {
            let graph = self.graphs.get_mut(holder).expect("a holder exists");
            graph.groups.insert(id, usage);
            graph.stale.extend((!attached.contains(holder)).then_some((id, usage)));
        }
        self.groups.insert(id, new);
        id
    }

    /// Its last replay has finished.
    pub(super) fn remove_graph(&mut self, id: GraphId, held: impl Iterator<Item = MemberId>) {
        for group_id in self.graphs.remove(&id).into_iter().flat_map(|it| it.groups.into_keys()) {
            let group = self.groups.get_mut(&group_id).expect("a held group exists");
            group.holders.remove(&id);
            group.readers.retain(|&reader| reader != id);
            group.writer.take_if(|writer| *writer == id);
            if group.holders.is_empty() {
                self.groups.remove(&group_id);
            }
        }
        for member in held {
            if !self.groups.contains_key(&self.members[&member]) {
                self.members.remove(&member);
            }
        }
    }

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
            let replays = self.contest(member, usage).map(|group| group.replays.conflicting(usage));
            earlier.extend(
                replays.into_iter().flatten().filter(|it| Some(it.stream()) != stream).cloned(),
            );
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

    /// For a use from before a graph was added. The graphs that were there have been told of it.
    pub(super) fn note_earlier_use(&mut self, member: MemberId, usage: Use, ticket: &Ticket<P>) {
        let group = self.groups.get_mut(&self.members[&member]).expect("a member has a group");
        group.direct.record(&ticket.timeline, ticket.epoch, usage);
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
            let group = self.groups.get_mut(&group_id).expect("a held group exists");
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
            let group = self.groups.get_mut(group).expect("a held group exists");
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
