//! A graph's share in its resources, and which part of the graph uses each.

use std::collections::BTreeMap;
use std::sync::Arc;

use cuda_driver::Driver;
use rustc_hash::{FxHashMap, FxHashSet};

use super::groups::MemberId;
use super::{ASLEEP, Access, Resource, Tracker, Use};
use crate::base::{Epoch, Error, Result};
use crate::context::{Entered, Gate, IfAsleep, Pass, StreamId};

/// A graph's share in one resource. Drop it only after the graph's last replay has finished.
pub(super) struct Hold {
    pub(super) tracker: Arc<Tracker>,
    usage: Use,
}

impl Hold {
    /// From now on, direct uses that conflict with `usage` take the replay lock.
    pub(super) fn new(resource: &Resource, usage: Use) -> Self {
        let mut tracked = resource.lock();
        tracked.graphs[usage as usize] += 1;
        if resource.is_exposed() && !resource.kind().is_host_visible() {
            tracked.note_home(Epoch::OPEN, Use::Write);
        }
        tracked.refresh(&resource.fast_path);
        Self { tracker: resource.tracker().clone(), usage }
    }

    /// Another share, for no stronger a use. This one already keeps that use off the fast path.
    pub(super) fn share(&self, usage: Use) -> Self {
        debug_assert!(usage <= self.usage);
        self.tracker.state.lock().graphs[usage as usize] += 1;
        Self { tracker: self.tracker.clone(), usage }
    }

    pub(super) fn usage(&self) -> Use {
        self.usage
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.tracker.state.lock().graphs[self.usage as usize] -= 1;
    }
}

/// All that a graph or a body holds.
pub(crate) struct Holdings {
    pub(super) holds: Vec<Hold>,
    /// Kept only if some launch can be changed.
    pub(super) users: Option<Box<Users>>,
}

#[derive(Clone)]
pub(super) struct Users {
    /// One for each launch that can be changed, in order, and then the rest of each branch.
    pub(super) parts: Vec<Part>,
    pub(super) temporaries: FxHashSet<MemberId>,
}

#[derive(Clone)]
pub(super) struct Part {
    pub(super) branch: StreamId,
    pub(super) uses: FxHashMap<MemberId, Use>,
}

impl Part {
    pub(super) fn new(branch: StreamId) -> Self {
        Self { branch, uses: FxHashMap::default() }
    }

    pub(super) fn add(&mut self, member: MemberId, usage: Use) {
        self.uses.entry(member).and_modify(|old| *old = usage.max(*old)).or_insert(usage);
    }
}

impl Users {
    /// A change cannot add an edge to the graph, so the use must be ordered already.
    fn check_new_use(&self, branch: StreamId, member: MemberId, usage: Use) -> Result<()> {
        let conflicts = |part: &Part| {
            part.branch != branch
                && part.uses.get(&member).is_some_and(|it| it.conflicts_with(usage))
        };
        if self.temporaries.contains(&member) {
            Err(Error::invalid(
                "a launch cannot be given another of its graph's temporaries, which share memory",
            ))
        } else if self.parts.iter().any(conflicts) {
            Err(Error::invalid(
                "another branch of the graph uses that buffer, one of the two writes it, and a \
                 change cannot order them; capture the graph again",
            ))
        } else {
            Ok(())
        }
    }
}

/// Keeps a graph's memory from being mapped or unmapped while the driver looks up its nodes' addresses.
pub(crate) struct Mappings(Vec<Pass>);

impl Mappings {
    /// The driver may refuse nodes whose memory is asleep. That is then the error.
    pub(crate) fn explain<R>(&self, outcome: Result<R>) -> Result<R> {
        let is_asleep = || self.0.iter().any(|pass| !pass.gate().is_open());
        outcome.map_err(|error| if is_asleep() { ASLEEP.into() } else { error })
    }
}

impl Holdings {
    /// It fails during a sleep or a wake of the memory, and waits out a commit or a decommit.
    pub(crate) fn hold_mappings<'a>(
        _: &Entered,
        all: impl IntoIterator<Item = &'a Self>,
        if_asleep: IfAsleep,
    ) -> Result<Mappings> {
        let mut gates = BTreeMap::new();
        for Hold { tracker, .. } in all.into_iter().flat_map(|holdings| &holdings.holds) {
            let tracked = tracker.state.lock();
            for (gate, owner) in [(&tracked.gate, None), (&tracked.own_gate, Some(tracker))] {
                if let Some(gate) = gate {
                    gates.entry(Arc::as_ptr(gate)).or_insert_with(|| (gate.clone(), owner));
                }
            }
        }
        // By address, so that two threads never wait for each other's remapping.
        let hold = |(gate, owner): (Arc<Gate>, Option<&Arc<Tracker>>)| {
            let refusal = || owner.and_then(|owner| owner.state.lock().blocked).unwrap_or(ASLEEP);
            gate.hold_mappings(if_asleep).ok_or_else(refusal)
        };
        Ok(Mappings(gates.into_values().map(hold).collect::<Result<_, _>>()?))
    }

    /// Whether it is all that keeps the memory of a buffer that has been dropped.
    pub(crate) fn keeps_dropped_buffer(&self) -> bool {
        self.holds.iter().any(|hold| hold.tracker.is_orphan())
    }

    /// What the graph holds once that launch makes these accesses, or `None` if it makes them now.
    pub(crate) fn with_launch(
        &self,
        launch: usize,
        accesses: &[Access<'_>],
        driver: &Driver,
    ) -> Result<Option<Self>> {
        let users = self.users.as_ref().expect("a graph with a launch node knows its users");
        let old = &users.parts[launch];
        let id = |access: &Access<'_>| access.resource().tracker().id();
        let mut new = Part::new(old.branch);
        for access in accesses.iter() {
            new.add(id(access), access.usage);
        }
        if new.uses == old.uses {
            return Ok(None);
        }
        let mut added = FxHashMap::default();
        for access in accesses.iter().filter(|it| it.usage == new.uses[&id(it)]) {
            if old.uses.get(&id(access)) < Some(&access.usage) {
                access.check_driver(driver)?;
                access.check_can_be_held()?;
                users.check_new_use(old.branch, id(access), access.usage)?;
                added.insert(id(access), Hold::new(access.resource(), access.usage));
            }
        }
        let mut users = users.clone();
        users.parts[launch] = new;
        let mut holds = Vec::with_capacity(self.holds.len() + added.len());
        for hold in &self.holds {
            let member = hold.tracker.id();
            let needed = match old.uses.contains_key(&member) {
                true => users.parts.iter().filter_map(|part| part.uses.get(&member).copied()).max(),
                false => Some(hold.usage),
            };
            let stronger = added.remove(&member).filter(|it| it.usage > hold.usage);
            holds.extend(stronger.or_else(|| Some(hold.share(needed?))));
        }
        holds.extend(added.into_values());
        Ok(Some(Self { holds, users: Some(users) }))
    }

    /// The same, and a share in `resource` to write it.
    pub(super) fn with_write_of(&self, resource: &Resource) -> Self {
        let holds = self.holds.iter().map(|hold| hold.share(hold.usage));
        let holds = holds.chain([Hold::new(resource, Use::Write)]).collect();
        Self { holds, users: self.users.clone() }
    }

    pub(super) fn includes(&self, resource: &Resource) -> bool {
        self.holds.iter().any(|hold| Arc::ptr_eq(&hold.tracker, resource.tracker()))
    }
}
