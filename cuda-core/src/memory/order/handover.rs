//! Passing a resource's ordering on: to its parts, or to any number of readers.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::attributes::Attribute;
use super::readers::Readers;
use super::replay_lock::ReplayLock;
use super::tracker::Tracked;
use super::{Resource, Use};
use crate::base::{Epoch, Error, ErrorKind, Result};
use crate::context::{Ticket, Tickets};

impl Resource {
    /// Fails unless its owner can vouch that no graph makes a use stronger than `allowed`. Then the
    /// tracker's tickets cover every use so far.
    pub(super) fn prepare_handover(&self, verb: &str, allowed: Option<Use>) -> Result<()> {
        let by_graphs = self.use_by_graphs()?;
        self.lock().check_usable(Use::Read)?;
        if by_graphs > allowed {
            let problem =
                format!("the buffer cannot be {verb} while a graph uses it; drop that first");
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        self.note_unseen_work()
    }

    /// Puts down to the home stream the uses that the tracker has no tickets for.
    fn note_unseen_work(&self) -> Result<()> {
        self.follow_former_graphs()?;
        let mut tracked = self.lock();
        if self.is_exposed() {
            let now = tracked.home.timeline().now();
            tracked.note_home(now, Use::Write);
        }
        Ok(())
    }

    /// If a graph has let go of it while a replay may still use it, orders the home stream as for a write.
    fn follow_former_graphs(&self) -> Result<()> {
        let tracked = self.lock();
        if tracked.retired == [0; 2] {
            return Ok(());
        }
        let home = tracked.home.clone();
        let member = self.tracker().id();
        let mut earlier = ReplayLock::of(&home).with_groups(|it| it.former_replays(member));
        earlier.extend(tracked.accesses.before(home.id(), Use::Write).cloned());
        drop(tracked);
        earlier.iter().try_for_each(|work| home.queue().depend_on(work))?;
        self.lock().accesses.admit(home.timeline(), home.timeline().now(), Use::Write);
        Ok(())
    }

    /// Like [`Resource::prepare_split`], for a resource that an open capture holds.
    pub(in crate::memory) fn prepare_split_in_capture(&self) -> Result<()> {
        let Tracked { graphs, retired, .. } = *self.lock();
        if graphs.iter().sum::<usize>() > 1 + retired.iter().sum::<usize>() {
            return Err(Error::of(
                ErrorKind::InUse,
                "the buffer cannot be split, since another graph or an unfinished conditional node \
                 uses it too; split it before that use",
            ));
        }
        self.note_unseen_work()
    }

    /// The caller owns the resource, and will use it no more.
    pub(in crate::memory) fn prepare_split(&self) -> Result<()> {
        self.prepare_handover("split", None)
    }

    /// The work that the free of its tail must follow. The caller has borrowed it mutably.
    pub(in crate::memory) fn prepare_truncation(&self) -> Result<Tickets> {
        self.prepare_handover("truncated", None)?;
        Ok(self.lock().accesses.conflicting(Use::Write).map(|it| it.clone().resolved()).collect())
    }

    /// Orders a new part, which is `bytes` of `whole`, after all that has used that.
    pub(in crate::memory) fn inherit(&self, whole: &Self, bytes: Range<usize>) {
        let mut whole = whole.lock();
        let contents = whole.contents().of_part(bytes);
        let accesses = whole.accesses.clone();
        let gate = whole.gate.clone();
        let is_read_only = whole.is_read_only;
        drop(whole);
        let mut tracked = self.lock();
        tracked.accesses = accesses;
        tracked.gate = gate;
        tracked.is_read_only = is_read_only;
        tracked.contents = contents;
        tracked.refresh(&self.fast_path);
    }

    /// Makes the free wait for `work`, which used one of its parts.
    pub(in crate::memory) fn note_use_of_part(&self, work: &Ticket) {
        self.lock().accesses.record(&work.timeline, work.epoch, Use::Read);
    }

    /// The caller owns the resource, and will only read its first `bytes` from now on.
    pub(in crate::memory) fn freeze(&self, bytes: usize) -> Result<()> {
        self.prepare_handover("frozen", Some(Use::Read))?;
        let mut tracked = self.lock();
        tracked.contents().limit_to(bytes);
        tracked.contents.check_none_lost()?;
        let writes = tracked.accesses.close_writes();
        tracked.is_read_only = true;
        tracked.is_frozen = true;
        tracked.refresh(&self.fast_path);
        drop(tracked);
        self.tracker().readers.get_or_init(Readers::new);
        // No epoch is later, so `note_use` never writes to what readers share.
        self.last_use.store(Epoch::OPEN.0, Relaxed);
        self.attributes.set(Attribute::Exposed, false);
        self.attributes.set(Attribute::Frozen, true);
        // Without the event, a first reader waits for the writer's later work too.
        for write in &writes {
            _ = write.mark();
        }
        Ok(())
    }
}
