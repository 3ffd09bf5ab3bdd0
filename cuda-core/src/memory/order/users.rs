//! Which part of a graph uses each resource, so that one node can be changed without a look at the rest.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::groups::MemberId;
use super::{Access, Use};
use crate::base::{Error, Result};
use crate::context::StreamId;

/// Names a node that can be changed. Only an update of its graph gives it out again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeNumber(u64);

impl NodeNumber {
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

pub(super) struct NodeSlots {
    pub(super) branch: StreamId,
    /// One for each of the node's operands, which is empty unless the graph holds that.
    pub(super) slots: Vec<Option<(MemberId, Use)>>,
}

/// It is empty unless some node can be changed.
pub(super) struct Users {
    nodes: FxHashMap<NodeNumber, NodeSlots>,
    members: FxHashMap<MemberId, MemberUsers>,
}

#[derive(Default)]
struct MemberUsers {
    /// How many reads, and how many writes, each branch makes.
    counts: [BTreeMap<StreamId, usize>; 2],
    is_temporary: bool,
}

impl MemberUsers {
    fn strongest(&self) -> Option<Use> {
        [Use::Write, Use::Read].into_iter().find(|&usage| !self.counts[usage as usize].is_empty())
    }

    fn conflicts_with(&self, branch: StreamId, usage: Use) -> bool {
        let conflicting = [Use::Write, Use::Read].into_iter().filter(|it| it.conflicts_with(usage));
        conflicting.flat_map(|theirs| self.counts[theirs as usize].keys()).any(|it| *it != branch)
    }
}

impl Users {
    pub(super) fn new(nodes: FxHashMap<NodeNumber, NodeSlots>) -> Self {
        Self { nodes, members: FxHashMap::default() }
    }

    fn node(&mut self, number: NodeNumber) -> &mut NodeSlots {
        self.nodes.get_mut(&number).expect("a graph knows the users of its nodes")
    }

    pub(super) fn add(&mut self, member: MemberId, branch: StreamId, usage: Use) {
        let counts = &mut self.members.entry(member).or_default().counts;
        *counts[usage as usize].entry(branch).or_default() += 1;
    }

    fn remove(&mut self, member: MemberId, branch: StreamId, usage: Use) {
        let users = self.members.get_mut(&member).expect("a slot's member has users");
        let counts = &mut users.counts[usage as usize];
        match counts.get_mut(&branch) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = counts.remove(&branch),
        }
        if users.strongest().is_none() {
            self.members.remove(&member);
        }
    }

    pub(super) fn fill_slot(
        &mut self,
        node: NodeNumber,
        slot: usize,
        member: MemberId,
        usage: Use,
    ) {
        let node = self.node(node);
        node.slots[slot] = Some((member, usage));
        let branch = node.branch;
        self.add(member, branch, usage);
    }

    pub(super) fn mark_temporary(&mut self, member: MemberId) {
        self.members.entry(member).and_modify(|users| users.is_temporary = true);
    }

    /// The strongest use that the graph makes of the member.
    pub(super) fn strongest(&self, member: MemberId) -> Option<Use> {
        self.members.get(&member)?.strongest()
    }

    pub(super) fn members_of(&self, node: NodeNumber) -> impl Iterator<Item = MemberId> {
        self.nodes[&node].slots.iter().flatten().map(|&(member, _)| member)
    }

    /// Whether the node makes such a use already, or a stronger one.
    pub(super) fn is_made_by(&self, node: NodeNumber, access: &Access<'_>) -> bool {
        let id = access.resource().tracker().id();
        let mut uses = self.nodes[&node].slots.iter().flatten();
        uses.any(|&(member, usage)| member == id && usage >= access.usage)
    }

    /// A change cannot add an edge to the graph, so the use must be ordered already.
    pub(super) fn check_new_use(&self, node: NodeNumber, access: &Access<'_>) -> Result<()> {
        match self.members.get(&access.resource().tracker().id()) {
            Some(users) if users.is_temporary => Err(Error::invalid(
                "a node cannot be given another of its graph's temporaries, which share memory",
            )),
            Some(users) if users.conflicts_with(self.nodes[&node].branch, access.usage) => {
                Err(Error::invalid(
                    "another branch of the graph uses that buffer, one of the two writes it, and a \
                     change cannot order them; capture the graph again",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Puts `new` in place of a range of the node's slots, and returns the members that were there.
    pub(super) fn replace(
        &mut self,
        node: NodeNumber,
        slots: impl RangeBounds<usize>,
        new: &[Option<Access<'_>>],
    ) -> Vec<MemberId> {
        let slot = |access: Access<'_>| (access.resource().tracker().id(), access.usage);
        let new = new.iter().map(|access| access.map(slot));
        let node = self.node(node);
        let branch = node.branch;
        let old = Vec::from_iter(node.slots.splice(slots, new.clone()).flatten());
        for (member, usage) in new.flatten() {
            self.add(member, branch, usage);
        }
        for &(member, usage) in &old {
            self.remove(member, branch, usage);
        }
        old.into_iter().map(|(member, _)| member).collect()
    }
}
