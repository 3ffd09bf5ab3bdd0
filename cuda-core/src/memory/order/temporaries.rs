//! Buffers that are made, split or dropped while a capture is open.

use std::ops::Range;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::accesses::Accesses;
use super::branches::{Branches, LastUses, Segment};
use super::captured::{CapturedState, Used, User};
use super::groups::MemberId;
use super::holdings::Hold;
use super::{Access, Blocked, Captured, Resource, Tracker, Use};
use crate::base::{Epoch, ErrorKind, Result};
use crate::context::{Ticket, Tickets, Timeline};
use crate::graph::capture::Capture;
use crate::memory::free::Memory;
use crate::runtime::Stream;

const IN_CAPTURE: Blocked = Blocked(
    ErrorKind::Capture,
    "a graph's temporary can be used only in its own capture until that has ended",
);

#[derive(Default)]
pub(super) struct Temporary {
    /// Each branch that has used it, as an open ticket, with the segment of its last use.
    last_uses: SmallVec<[(Ticket, Segment); 1]>,
    /// Its address is out, so all that those branches are given until the drop may use it.
    pub(super) is_exposed: bool,
    /// The temporary that it is a part of, which is freed with its last part.
    whole: Option<MemberId>,
}

pub(super) struct Dropped {
    tracker: Arc<Tracker>,
    memory: Memory,
    origin: Stream,
    is_exposed: bool,
}

impl Temporary {
    pub(super) fn note_use(&mut self, branch: &Arc<Timeline>, segment: Segment) {
        match self.last_uses.iter_mut().rfind(|(known, _)| Arc::ptr_eq(&known.timeline, branch)) {
            Some((_, last)) => *last = segment.max(*last),
            None => self.last_uses.push((Ticket::new(branch, Epoch::OPEN), segment)),
        }
    }

    fn final_uses(&self, branches: &mut Branches) -> Result<LastUses> {
        let last = |(branch, segment): &(Ticket, Segment)| match self.is_exposed {
            true => branches.segment_with_raw_work(branch),
            false => Ok(*segment),
        };
        self.last_uses.iter().map(last).collect()
    }
}

impl Used {
    /// `branches` are those that its first use must follow.
    fn of_temporary(resource: &Resource, branches: Accesses, temporary: Temporary) -> Self {
        // Its addresses may be an earlier temporary's too, so every replay counts as writing it.
        let hold = Hold::new(resource, Use::Write);
        resource.set_blocked(Some(IN_CAPTURE));
        let users = smallvec![(User::Branch(resource.origin().id()), Use::Write)];
        Self { hold, branches, users, temporary: Some(temporary) }
    }
}

impl CapturedState {
    fn temporary(&mut self, id: MemberId) -> Option<&mut Temporary> {
        self.used.get_mut(&id)?.temporary.as_mut()
    }

    /// Makes the origin follow the users of a temporary that has been dropped, and returns their last
    /// uses. Those of a part go to its whole instead.
    fn release(&mut self, used: &mut Used, origin: &Stream) -> Result<Option<LastUses>> {
        let Some(temporary) = &used.temporary else { return Ok(None) };
        let Some(whole) = temporary.whole.and_then(|whole| self.used.get_mut(&whole)) else {
            let last_uses = temporary.final_uses(&mut self.branches)?;
            used.order(&mut self.branches, origin, Use::Write)?;
            return Ok(Some(last_uses));
        };
        for (ticket, _) in used.branches.iter() {
            whole.branches.record(&ticket.timeline, ticket.epoch, Use::Read);
        }
        if let Some(whole) = &mut whole.temporary {
            whole.is_exposed |= temporary.is_exposed;
            for (branch, segment) in &temporary.last_uses {
                whole.note_use(&branch.timeline, *segment);
            }
        }
        Ok(None)
    }
}

impl Captured {
    /// Whether `capture`, or one that it is a body in, has made the resource.
    pub(super) fn is_temporary(capture: &Capture, resource: &Resource) -> bool {
        let id = resource.tracker().id();
        let made_it = |capture: &Capture| capture.used.contents.lock().temporary(id).is_some();
        made_it(capture) || capture.ancestors().any(|capture| made_it(capture))
    }

    /// Notes memory that has just been allocated on one of the capture's streams.
    pub(crate) fn add_temporary(&self, resource: &Resource) {
        // What the heap knew of its last use was in this graph's terms, not the home stream's.
        resource.take_last_use();
        let origin = resource.origin();
        let mut branches = Accesses::default();
        branches.admit(origin.timeline(), Epoch::OPEN, Use::Write);
        let mut contents = self.contents.lock();
        // That counts as a use, which follows those of the temporaries that had the memory before.
        let mut temporary = Temporary::default();
        temporary.note_use(origin.timeline(), contents.branches.open_segment(origin.id()));
        let used = Used::of_temporary(resource, branches, temporary);
        contents.used.insert(resource.tracker().id(), used);
    }

    /// Notes an operation's uses again, since an edge left its branch before it was all recorded.
    pub(super) fn note_again(
        &self,
        branch: &Stream,
        accesses: &mut dyn Iterator<Item = Access<'_>>,
    ) {
        let mut contents = self.contents.lock();
        let segment = contents.branches.open_segment(branch.id());
        for access in accesses {
            if let Some(temporary) = contents.temporary(access.resource().tracker().id()) {
                temporary.note_use(branch.timeline(), segment);
            }
        }
    }

    /// A temporary that is dropped during its capture is free for the rest of the graph to reuse.
    pub(in crate::memory) fn free_temporary(capture: &Capture, resource: Resource, memory: Memory) {
        let is_exposed = resource.is_exposed();
        let (origin, tracker) = resource.into_tracked();
        let dropped = Dropped { tracker, memory, origin, is_exposed };
        let mut contents = capture.used.contents.lock();
        if capture.used.open_bodies.holders() > 0 {
            return contents.dropped.push(dropped);
        }
        drop(contents);
        dropped.free(capture);
    }

    /// The open capture that has made the resource, or else one whose closure this thread is in, and
    /// which has used it.
    pub(in crate::memory) fn holder_of(resource: &Resource) -> Option<Arc<Capture>> {
        let innermost = Capture::innermost();
        let around = innermost.iter().flat_map(|it| std::iter::once(it).chain(it.ancestors()));
        let id = resource.tracker().id();
        let holds = |capture: &&Arc<Capture>| capture.used.contents.lock().used.contains_key(&id);
        resource.origin().capture().into_iter().chain(around).find(holds).cloned()
    }

    /// Orders each part, which is that range of `whole`, as if the uses so far had been its own.
    pub(in crate::memory) fn add_parts(
        &self,
        whole: &Resource,
        parts: &[(&Resource, Range<usize>)],
    ) {
        let id = whole.tracker().id();
        let contents = &mut *self.contents.lock();
        let Some(used) = contents.used.get(&id) else { return };
        let on_branch = |&(user, usage): &(User, Use)| match user {
            User::Slot(node, _) => (User::Branch(contents.nodes[&node].branch), usage),
            User::Branch(_) => (user, usage),
        };
        let inherit = |(part, _): &(&Resource, _)| {
            let branches = used.branches.clone();
            let inherited = match &used.temporary {
                Some(temporary) => {
                    let whole = temporary.whole.or(Some(id));
                    Used::of_temporary(part, branches, Temporary { whole, ..Temporary::default() })
                }
                None => Used {
                    hold: Hold::new(part, used.hold.usage()).of_open_capture(),
                    branches,
                    users: used.users.iter().map(on_branch).collect(),
                    temporary: None,
                },
            };
            (part.tracker().id(), inherited)
        };
        let inherited = Vec::from_iter(parts.iter().map(inherit));
        if used.temporary.is_none() {
            let ranges = parts.iter().map(|(part, bytes)| (part.tracker().id(), bytes.clone()));
            contents.log.split(id, &Vec::from_iter(ranges));
        }
        contents.used.extend(inherited);
    }

    pub(crate) fn has_temporaries(&self) -> bool {
        self.contents.lock().used.values().any(|used| used.temporary.is_some())
    }

    /// Lets the temporaries that have outlived the capture be used outside it.
    pub(crate) fn release_temporaries(&self) {
        let contents = self.contents.lock();
        for Used { hold, .. } in contents.used.values().filter(|used| used.temporary.is_some()) {
            hold.tracker.set_blocked(&mut hold.tracker.state.lock(), None);
        }
    }
}

impl Dropped {
    pub(super) fn free(self, capture: &Capture) {
        let Self { tracker, memory, origin, is_exposed } = self;
        let mut contents = capture.used.contents.lock();
        if let Some(temporary) = contents.temporary(tracker.id()) {
            temporary.is_exposed |= is_exposed;
        }
        let mut used = contents.used.remove(&tracker.id());
        let released = used.as_mut().map_or(Ok(None), |used| contents.release(used, &origin));
        drop(contents);
        drop(used);
        match released {
            Ok(Some(last_uses)) if memory.block.is_some() => {
                let (address, bytes) = (memory.address, memory.bytes);
                let free = || memory.free_and_report(origin.for_buffer(), None, &Tickets::new());
                capture.heap.free(&origin, address, bytes, last_uses, free);
            }
            Ok(_) => memory.free_and_report(origin, None, &Tickets::new()),
            Err(error) => {
                // Its users are not ordered, so it is never reused, and goes with the graph.
                capture.keep(&tracker);
                origin.gpu().report(Err(error));
                tracker.free_when_unreferenced(memory, origin);
            }
        }
    }
}
