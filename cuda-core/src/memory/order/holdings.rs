//! A graph's share in its resources.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::groups::MemberId;
use super::{Resource, Tracker, Use};
use crate::base::{Epoch, Result};
use crate::context::{Entered, Gate, IfAsleep, Pass};

/// A graph's share in one resource. Drop it only after the graph's last replay has finished.
pub(super) struct Hold {
    pub(super) tracker: Arc<Tracker>,
    usage: Use,
    is_retired: bool,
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
        Self { tracker: resource.tracker().clone(), usage, is_retired: false }
    }

    /// Another share, for no stronger a use. This one already keeps that use off the fast path.
    pub(super) fn share(&self, usage: Use) -> Self {
        debug_assert!(usage <= self.usage);
        self.tracker.state.lock().graphs[usage as usize] += 1;
        Self { tracker: self.tracker.clone(), usage, is_retired: false }
    }

    /// If it is for a write, direct uses are refused until [`Hold::end_capture`].
    pub(super) fn of_open_capture(self) -> Self {
        self.tracker.state.lock().open_writers += usize::from(self.usage == Use::Write);
        self
    }

    pub(super) fn end_capture(&self) {
        if self.usage == Use::Write {
            let writers = &mut self.tracker.state.lock().open_writers;
            *writers = writers.saturating_sub(1);
        }
    }

    /// It is kept only for the replays so far, so it no longer stands in the owner's way.
    pub(super) fn retired(mut self) -> Self {
        self.tracker.state.lock().retired[self.usage as usize] += 1;
        self.is_retired = true;
        self
    }

    pub(super) fn usage(&self) -> Use {
        self.usage
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut tracked = self.tracker.state.lock();
        tracked.graphs[self.usage as usize] -= 1;
        tracked.retired[self.usage as usize] -= usize::from(self.is_retired);
    }
}

/// All that a graph or a body holds.
#[derive(Default)]
pub(crate) struct Holdings(FxHashMap<MemberId, Hold>);

/// Keeps a graph's memory from being mapped or unmapped while the driver looks up its nodes' addresses.
#[derive(Default)]
pub(crate) struct Mappings(Vec<Pass>);

impl Mappings {
    /// Those of the trackers' memory, and of all that is behind `arenas`.
    pub(super) fn hold<'a>(
        _: &Entered,
        trackers: impl Iterator<Item = &'a Arc<Tracker>>,
        arenas: impl Iterator<Item = &'a Arc<Gate>>,
        if_asleep: IfAsleep,
    ) -> Result<Self> {
        let mut gates =
            BTreeMap::from_iter(arenas.map(|gate| (Arc::as_ptr(gate), (gate.clone(), None))));
        for tracker in trackers {
            let tracked = tracker.state.lock();
            for (gate, owner) in [(&tracked.gate, None), (&tracked.own_gate, Some(tracker))] {
                if let Some(gate) = gate {
                    gates.entry(Arc::as_ptr(gate)).or_insert_with(|| (gate.clone(), owner));
                }
            }
        }
        // By address, so that two threads never wait for each other's remapping.
        let hold = |(gate, owner): (Arc<Gate>, Option<&Arc<Tracker>>)| {
            let blocked = || owner.and_then(|owner| owner.state.lock().blocked);
            gate.hold_mappings(if_asleep)
                .ok_or_else(|| blocked().map_or_else(|| gate.refusal(), Into::into))
        };
        Ok(Self(gates.into_values().map(hold).collect::<Result<_, _>>()?))
    }

    /// The driver may refuse nodes whose memory is asleep. That is then the error.
    pub(crate) fn explain<R>(&self, outcome: Result<R>) -> Result<R> {
        let closed = || self.0.iter().map(Pass::gate).find(|gate| !gate.is_open());
        outcome.map_err(|error| closed().map_or(error, |gate| gate.refusal()))
    }
}

impl Holdings {
    /// It fails during a sleep or a wake of the memory, and waits out a commit or a decommit.
    pub(crate) fn hold_mappings<'a>(
        entered: &Entered,
        all: impl IntoIterator<Item = &'a Self>,
        if_asleep: IfAsleep,
    ) -> Result<Mappings> {
        let trackers = all.into_iter().flat_map(Self::iter).map(|hold| &hold.tracker);
        Mappings::hold(entered, trackers, std::iter::empty(), if_asleep)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Hold> {
        self.0.values()
    }

    pub(super) fn into_holds(self) -> impl Iterator<Item = Hold> {
        self.0.into_values()
    }

    pub(super) fn get(&self, member: MemberId) -> Option<&Hold> {
        self.0.get(&member)
    }

    /// It has no share in that resource yet.
    pub(super) fn insert(&mut self, hold: Hold) {
        self.0.insert(hold.tracker.id(), hold);
    }

    pub(super) fn remove(&mut self, member: MemberId) -> Option<Hold> {
        self.0.remove(&member)
    }

    /// Whether it is all that keeps the memory of a buffer that has been dropped.
    pub(crate) fn keeps_dropped_buffer(&self) -> bool {
        self.iter().any(|hold| hold.tracker.is_orphan())
    }
}
