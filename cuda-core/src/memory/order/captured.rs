//! What the operations of an open capture have used so far.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::accesses::Accesses;
use super::groups::MemberId;
use super::holdings::{Hold, Part, Users};
use super::{ASLEEP, Access, Blocked, Holdings, Resource, Runs, Tracker, Use, UseLog};
use crate::base::{Epoch, ErrorKind, FairRwLock, Mutex, Rank, Result, RwGuard};
use crate::context::{Pass, StreamId, Tickets};
use crate::graph::capture::Capture;
use crate::memory::free::Memory;
use crate::runtime::Stream;

const IN_CAPTURE: Blocked = Blocked(
    ErrorKind::Capture,
    "a graph's temporary can be used only in its own capture until that has ended",
);

pub(crate) struct Captured {
    contents: Mutex<CapturedState>,
    /// Each open body shares it, and lets go under the lock above.
    open_bodies: FairRwLock,
}

impl Default for Captured {
    fn default() -> Self {
        Self {
            contents: Mutex::new(Rank::Capture, CapturedState::default()),
            open_bodies: FairRwLock::default(),
        }
    }
}

#[derive(Default)]
struct CapturedState {
    used: FxHashMap<MemberId, Used>,
    log: UseLog,
    /// The branch of each launch that can be changed.
    launches: Vec<StreamId>,
    /// Whether the last of those is being recorded.
    is_in_launch: bool,
    /// Temporaries that were dropped while a body was open. A loop may use them on its next turn.
    dropped: Vec<Dropped>,
    /// A mistake that no call could report, for which the capture fails at its end.
    problem: Option<&'static str>,
}

struct Used {
    hold: Hold,
    /// Uses from before the graph are ordered at each replay, so branches that only read stay
    /// parallel.
    branches: Accesses,
    users: SmallVec<[(User, Use); 1]>,
    is_temporary: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum User {
    Launch(usize),
    Branch(StreamId),
}

struct Dropped {
    tracker: Arc<Tracker>,
    memory: Memory,
    origin: Stream,
}

/// Exists from before a conditional node's bodies are recorded until the node is in the graph.
pub(crate) struct OpenBody<'a>(&'a Capture, Option<RwGuard<'a>>);

impl Used {
    fn order(&mut self, branch: &Stream, usage: Use) -> Result<()> {
        let mut earlier = self.branches.before(branch.id(), usage);
        earlier.try_for_each(|ticket| branch.queue().wait_for(ticket))?;
        drop(earlier);
        self.branches.admit(branch.timeline(), Epoch::OPEN, usage);
        Ok(())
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
    ) -> Result<()> {
        let hold = || {
            let hold = hold();
            hold.tracker.state.lock().open_writers += usize::from(usage == Use::Write);
            hold
        };
        let (branches, users, is_temporary) = Default::default();
        let used = self.used.entry(id).or_insert_with(|| Used {
            hold: hold(),
            branches,
            users,
            is_temporary,
        });
        if usage > used.hold.usage() {
            used.hold = hold();
        }
        let launch = self.is_in_launch.then(|| User::Launch(self.launches.len() - 1));
        let user = (launch.unwrap_or(User::Branch(branch.id())), usage);
        if !used.users.iter().rev().take(4).any(|known| *known == user) {
            used.users.push(user);
        }
        used.order(branch, usage)
    }

    fn users(&self) -> Users {
        let mut parts = Vec::from_iter(self.launches.iter().copied().map(Part::new));
        let mut branches = FxHashMap::default();
        for (&id, used) in &self.used {
            for &(user, usage) in &used.users {
                let part = match user {
                    User::Launch(index) => &mut parts[index],
                    User::Branch(it) => branches.entry(it).or_insert_with(|| Part::new(it)),
                };
                part.add(id, usage);
            }
        }
        parts.extend(branches.into_values());
        let temporaries = self.used.iter().filter(|(_, used)| used.is_temporary);
        Users { parts, temporaries: temporaries.map(|(&id, _)| id).collect() }
    }
}

impl Captured {
    /// Keep the pass until the operation is recorded, since the driver looks its addresses up.
    pub(super) fn declare(
        capture: &Capture,
        branch: &Stream,
        access: Access<'_>,
    ) -> Result<Option<Pass>> {
        let resource = access.resource();
        let usage = access.usage;
        let id = resource.tracker().id();
        let made_it = |capture: &Capture| {
            capture.used.contents.lock().used.get(&id).is_some_and(|it| it.is_temporary)
        };
        let mut pass = None;
        let is_temporary = made_it(capture) || capture.ancestors().any(|capture| made_it(capture));
        if !is_temporary {
            access.check_can_be_held()?;
            // A sleep waits for the streams that a gate knows, which it cannot do for a branch.
            let outside = capture.outside().timeline();
            pass = resource.gate().map(|gate| gate.enter(outside).ok_or(ASLEEP)).transpose()?;
        }
        let mut contents = capture.used.contents.lock();
        contents.add(branch, id, usage, || Hold::new(resource, usage))?;
        if !is_temporary && contents.is_in_launch {
            contents.log.add_to_last_launch(&access);
        } else if !is_temporary {
            contents.log.add_use(&access);
        }
        Ok(pass)
    }

    /// Declares all that a body or another graph uses, for one node on `branch`.
    pub(crate) fn declare_all(&self, branch: &Stream, holdings: &Holdings) -> Result<()> {
        let mut contents = self.contents.lock();
        holdings.holds.iter().try_for_each(|hold| {
            contents.add(branch, hold.tracker.id(), hold.usage(), || hold.share(hold.usage()))
        })
    }

    /// Notes the order of the uses that [`Captured::declare_all`] was given for one node.
    pub(crate) fn log_choice(&self, arms: Vec<UseLog>, runs: Runs) {
        self.contents.lock().log.add_choice(arms, runs);
    }

    /// Puts what `launch` declares down to a launch that can be changed, and returns its number.
    /// The caller is editing the capture.
    pub(crate) fn changeable<R>(
        &self,
        branch: &Stream,
        launch: impl FnOnce() -> Result<R>,
    ) -> Result<(usize, R)> {
        let mut contents = self.contents.lock();
        let index = contents.launches.len();
        contents.launches.push(branch.id());
        contents.log.add_launch();
        contents.is_in_launch = true;
        drop(contents);
        let outcome = launch();
        self.contents.lock().is_in_launch = false;
        outcome.map(|value| (index, value))
    }

    /// Notes memory that has just been allocated on one of the capture's streams.
    pub(crate) fn add_temporary(&self, resource: &Resource) {
        // What the heap knew of its last use was in this graph's terms, not the home stream's.
        resource.take_last_use();
        // Its addresses may be an earlier temporary's too, so every replay counts as writing it.
        let hold = Hold::new(resource, Use::Write);
        let mut branches = Accesses::default();
        resource.set_blocked(Some(IN_CAPTURE));
        branches.admit(resource.origin().timeline(), Epoch::OPEN, Use::Write);
        let users = smallvec![(User::Branch(resource.origin().id()), Use::Write)];
        let used = Used { hold, branches, users, is_temporary: true };
        self.contents.lock().used.insert(resource.tracker().id(), used);
    }

    /// A temporary that is dropped during its capture is free for the rest of the graph to reuse.
    pub(in crate::memory) fn free_temporary(
        capture: &Capture,
        tracker: Arc<Tracker>,
        memory: Memory,
        origin: Stream,
    ) {
        let dropped = Dropped { tracker, memory, origin };
        let mut contents = capture.used.contents.lock();
        if capture.used.open_bodies.holders() > 0 {
            return contents.dropped.push(dropped);
        }
        drop(contents);
        dropped.free(capture);
    }

    pub(crate) fn open_body(capture: &Capture) -> Result<OpenBody<'_>> {
        let _recording = capture.begin_operation()?;
        Ok(OpenBody(capture, Some(capture.used.open_bodies.shared())))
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

    pub(crate) fn has_temporaries(&self) -> bool {
        self.contents.lock().used.values().any(|used| used.is_temporary)
    }

    /// Lets the temporaries that have outlived the capture be used outside it.
    pub(crate) fn release_temporaries(&self) {
        for Used { hold, .. } in self.contents.lock().used.values().filter(|used| used.is_temporary)
        {
            hold.tracker.set_blocked(&mut hold.tracker.state.lock(), None);
        }
    }

    /// Takes all that a sealed capture has used.
    pub(crate) fn finish(&self) -> (Holdings, UseLog) {
        let mut contents = self.contents.lock();
        let users = (!contents.launches.is_empty()).then(|| Box::new(contents.users()));
        let used = std::mem::take(&mut contents.used);
        let log = std::mem::take(&mut contents.log);
        drop(contents);
        let end = |Used { hold, is_temporary, .. }| {
            if !is_temporary && hold.usage() == Use::Write {
                let writers = &mut hold.tracker.state.lock().open_writers;
                *writers = writers.saturating_sub(1);
            }
            hold
        };
        (Holdings { holds: used.into_values().map(end).collect(), users }, log)
    }
}

impl Dropped {
    fn free(self, capture: &Capture) {
        let Self { tracker, memory, origin } = self;
        let used = capture.used.contents.lock().used.remove(&tracker.id());
        match used.map_or(Ok(()), |mut used| used.order(&origin, Use::Write)) {
            Ok(()) => memory.free_and_report(origin, None, &Tickets::new()),
            Err(error) => {
                // Its users are not ordered, so it is never reused, and goes with the graph.
                capture.keep(&tracker);
                origin.gpu().report(Err(error));
                tracker.free_when_unreferenced(memory, origin);
            }
        }
    }
}

impl Drop for OpenBody<'_> {
    fn drop(&mut self) {
        if self.0.outside().driver().is_forked() {
            return std::mem::forget(self.1.take());
        }
        // With no pass, the capture is sealed, and its end is waiting for this.
        let _pass = self.0.enter();
        loop {
            let mut contents = self.0.used.contents.lock();
            if self.0.used.open_bodies.holders() > 1 || contents.dropped.is_empty() {
                return drop(self.1.take());
            }
            let dropped = std::mem::take(&mut contents.dropped);
            drop(contents);
            for temporary in dropped {
                temporary.free(self.0);
            }
        }
    }
}
