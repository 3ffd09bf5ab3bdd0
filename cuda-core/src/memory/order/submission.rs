//! One operation on its way to a stream or into a capture.

use std::sync::Arc;

use smallvec::SmallVec;

use super::captured::Captured;
use super::contents::Contents;
use super::groups::Uses;
use super::replay_lock::{OwnedReplayGuard, ReplayGuard, ReplayLock, Work};
use super::{Access, Loan, Resource, Use};
use crate::backing::Lead;
use crate::base::{Epoch, MemoryKind, Result};
use crate::context::{Gate, Pass, Queue, Ticket, Tickets};
use crate::graph::capture::Capture;
use crate::runtime::{Operation, Stream};

/// An operation that is ordered after the work that conflicts with its accesses. Queue it on
/// [`Submission::raw`], and drop this once it is all queued.
pub(crate) struct Submission<'s, A: Iterator<Item = Access<'s>> + Clone> {
    stream: &'s Stream,
    accesses: A,
    /// The stream's epoch when the accesses were noted.
    noted: Epoch,
    /// `None` if every access took the fast path.
    checked: Option<Checked<'s>>,
    operation: Operation<'s>,
}

/// What an operation holds if it left the fast path.
#[derive(Default)]
struct Checked<'s> {
    guard: Option<ReplayGuard<'s>>,
    passes: SmallVec<[Pass; 1]>,
    /// The host, or the stream that some of the memory came from, will want to wait for this operation alone.
    needs_mark: bool,
    /// The resources whose lost bytes it writes, as they were.
    rewritten: Vec<(&'s Resource, Contents)>,
}

/// What is left to do for an access that a tracker has admitted.
struct Admitted {
    /// Replays conflict with it too.
    conflicts_with_replays: bool,
    /// Some of the resource's bytes were lost to a discard.
    has_lost: bool,
}

impl Stream {
    /// Begins an operation that makes exactly these accesses.
    #[inline(always)]
    pub(crate) fn submit<'s, A>(
        &'s self,
        accesses: impl IntoIterator<IntoIter = A>,
    ) -> Result<Submission<'s, A>>
    where
        A: Iterator<Item = Access<'s>> + Clone,
    {
        self.submit_as(self.begin_work()?, accesses.into_iter())
    }

    /// Like [`Stream::submit`], for an operation that may block, as a staged transfer does. Only a
    /// sleep of its own memory waits for it.
    pub(crate) fn submit_long<'s, A>(
        &'s self,
        accesses: impl IntoIterator<IntoIter = A>,
    ) -> Result<Submission<'s, A>>
    where
        A: Iterator<Item = Access<'s>> + Clone,
    {
        self.submit_as(self.begin_long()?, accesses.into_iter())
    }

    fn begin_long(&self) -> Result<Operation<'_>> {
        Ok(match self.begin_work()? {
            Operation::Counted(_) => Operation::Gated,
            other => other,
        })
    }

    #[inline(always)]
    fn submit_as<'s, A>(
        &'s self,
        mut operation: Operation<'s>,
        accesses: A,
    ) -> Result<Submission<'s, A>>
    where
        A: Iterator<Item = Access<'s>> + Clone,
    {
        let generation = self.generation();
        let noted = self.timeline().now();
        let checked = if matches!(operation, Operation::Counted(_))
            && accesses.clone().all(|access| access.is_admitted(generation))
        {
            for access in accesses.clone() {
                access.resource().note_use(noted);
            }
            None
        } else {
            Some(self.admit_all(&mut operation, noted, &mut accesses.clone())?)
        };
        Ok(Submission { stream: self, accesses, noted, checked, operation })
    }

    /// Orders the stream for work that another library will queue on it.
    pub(crate) fn acquire_access(&self, access: Option<Access<'_>>) -> Result<()> {
        let mut operation = self.begin_work()?;
        let mut accesses = access.map(Access::in_part).into_iter();
        let checked = self.admit_all(&mut operation, Epoch::OPEN, &mut accesses)?;
        if let Some(guard) = checked.guard {
            guard.finish(self.timeline(), Epoch::OPEN);
        }
        Ok(())
    }

    /// Like [`Stream::acquire_access`], for work that is queued while the result exists. That may be
    /// a copy in safe code, so every element must be committed.
    #[cfg_attr(not(feature = "cudarc"), expect(dead_code))]
    pub(crate) fn lend_access(&self, access: Option<Access<'_>>) -> Result<Loan> {
        let checked =
            self.admit_all(&mut self.begin_long()?, Epoch::OPEN, &mut access.into_iter())?;
        self.acquire_access(access)?;
        Ok(Loan::new(checked.guard.map(|guard| OwnedReplayGuard::new(self, guard)), checked.passes))
    }

    #[inline(never)]
    fn admit_all<'s>(
        &'s self,
        operation: &mut Operation<'_>,
        epoch: Epoch,
        accesses: &mut dyn Iterator<Item = Access<'s>>,
    ) -> Result<Checked<'s>> {
        let mut checked = Checked::default();
        let mut contested = Uses::new();
        let mut rewrites = SmallVec::<[Access<'_>; 1]>::new();
        let mut ungated = SmallVec::<[&Resource; 8]>::new();
        for access in accesses {
            let resource = access.resource();
            access.check_driver(self.driver())?;
            if let Operation::Recorded(capture, _) = operation {
                checked.passes.extend(Captured::declare(capture, self, access, epoch)?);
                access.allocation.note_new_user(self);
                continue;
            }
            match operation {
                Operation::Gated => checked.take_pass(resource.gate().as_ref(), self)?,
                _ => ungated.push(resource),
            }
            if access.is_admitted(self.generation()) {
                if epoch == Epoch::OPEN {
                    resource.expose()
                } else {
                    resource.note_use(epoch)
                }
                continue;
            }
            let admitted = self.admit(access, epoch, &mut checked)?;
            if admitted.conflicts_with_replays {
                contested.push((resource.tracker().id(), access.usage));
            }
            if admitted.has_lost && access.usage == Use::Write {
                rewrites.push(access);
            }
        }
        if !contested.is_empty() {
            let (guard, replays) =
                ReplayLock::of(self).begin(Work::Direct(contested, Some(self.id())), || {
                    ungated
                        .iter()
                        .try_for_each(|it| checked.take_pass(it.gate().as_ref(), self))?;
                    *operation = Operation::Gated;
                    Ok(())
                })?;
            checked.guard = Some(guard);
            replays.iter().try_for_each(|replay| self.queue().follow_conflict(replay))?;
        }
        // Last, so that an operation that is refused restores nothing, and no replay that needs these
        // bytes can go first.
        for access in rewrites {
            let mut tracked = access.resource().lock();
            checked.rewritten.push((access.resource(), tracked.contents().clone()));
            tracked.contents().note_write(access.footprint);
            tracked.refresh(&access.resource().fast_path);
        }
        Ok(checked)
    }

    /// Orders the stream after the conflicting direct uses.
    fn admit(
        &self,
        access: Access<'_>,
        epoch: Epoch,
        checked: &mut Checked<'_>,
    ) -> Result<Admitted> {
        let resource = access.resource();
        let usage = access.usage;
        let id = self.id();
        let mut tracked = resource.lock();
        tracked.check_usable_now(usage)?;
        let is_home = tracked.home == *self;
        let is_new = !is_home && !tracked.accesses.includes(id);
        let mut earlier: Tickets = tracked.accesses.before(id, usage).cloned().collect();
        if (is_new && !tracked.is_frozen) || usage == Use::Write {
            for (work, theirs) in tracked.accesses.iter() {
                if theirs.conflicts_with(usage) && work.stream() != id && work.is_settled() {
                    work.note_finished_conflict();
                }
            }
        }
        let is_exposed = resource.is_exposed() && !resource.kind().is_host_visible();
        if is_exposed && !is_home && (is_new || usage == Use::Write) {
            earlier.push(tracked.home.timeline().ticket());
        }
        if is_new {
            checked.take_pass(tracked.gate.as_ref(), self)?;
        }
        // No discard can come now, until the operation is queued.
        let is_frozen = tracked.is_frozen;
        let contents = tracked.contents();
        contents.limit_to(access.allocation_size());
        contents.check(usage, access.footprint, is_frozen)?;
        let has_lost = contents.has_lost();
        if !earlier.is_empty() {
            // The borrow keeps conflicting uses away meanwhile.
            drop(tracked);
            // Frozen memory has one write, and an event follows that already.
            let follow = if is_frozen { Queue::depend_on } else { Queue::follow_conflict };
            earlier.iter().rev().try_for_each(|ticket| follow(self.queue(), ticket))?;
            tracked = resource.lock();
        }
        // This ticket replaces those waited for, so it must not end before the waits.
        let epoch = if is_frozen { Epoch::OPEN } else { epoch.max(self.timeline().now()) };
        tracked.accesses.admit(self.timeline(), epoch, usage);
        if let Some(readers) = resource.tracker().readers.get().filter(|_| !has_lost) {
            readers.insert(self.generation());
        }
        let moves_home = usage == Use::Write && !is_home;
        let old_home = moves_home.then(|| std::mem::replace(&mut tracked.home, self.for_buffer()));
        tracked.refresh(&resource.fast_path);
        let conflicts_with_replays = tracked.conflicts_with_replays(usage);
        drop((tracked, old_home));
        if is_new {
            access.allocation.note_new_user(self);
        }
        checked.needs_mark |= resource.kind().is_host_visible() || (is_new && !is_frozen);
        Ok(Admitted { conflicts_with_replays, has_lost })
    }

    /// Notes the accesses again, as another thread ended the epoch while they were being queued.
    #[cold]
    fn note_again(&self, epoch: Epoch, accesses: &mut dyn Iterator<Item = Access<'_>>) {
        if let Some(capture) = self.capture() {
            return capture.used.note_again(self, accesses);
        }
        for access in accesses {
            let resource = access.resource();
            let usage = access.usage;
            if resource.admits(self.generation(), usage) {
                resource.note_use(epoch);
            } else {
                resource.lock().accesses.record(self.timeline(), epoch, usage);
            }
        }
    }
}

impl<'s, A: Iterator<Item = Access<'s>> + Clone> Submission<'s, A> {
    #[inline]
    pub(crate) fn raw(&self) -> &'s cuda_driver::Stream {
        self.stream.queue().raw()
    }

    /// The capture that records this operation, if it is not going to run now.
    #[inline]
    pub(crate) fn capture(&self) -> Option<&'s Arc<Capture>> {
        match self.operation {
            Operation::Recorded(capture, _) => Some(capture),
            _ => None,
        }
    }

    /// Call before a copy between memory of those kinds. The driver waits for the stream if both are pinned.
    #[inline]
    pub(crate) fn prepare_copy(&self, source: MemoryKind, target: MemoryKind) -> Result<()> {
        if (source, target) != (MemoryKind::Pinned, MemoryKind::Pinned) || self.capture().is_some()
        {
            return Ok(());
        }
        let work = self.stream.timeline().ticket();
        if !work.is_held_by_flag() {
            return Ok(());
        }
        let entered = self.stream.gpu().enter();
        let outcome = entered.and_then(|it| work.await_flag_holds(&it, "a copy from host to host"));
        outcome.inspect_err(|_| self.keep_losses())
    }

    /// For an operation that has failed part way. The lost bytes that it was to write stay lost.
    #[cold]
    pub(crate) fn keep_losses(&self) {
        for (resource, before) in self.checked.iter().flat_map(|checked| &checked.rewritten) {
            let mut tracked = resource.lock();
            tracked.contents().add_losses_of(before);
            tracked.refresh(&resource.fast_path);
        }
    }

    /// How far its uploads may run ahead. A replay on another thread may be waiting for them.
    pub(crate) fn lead(&self) -> Lead {
        let holds_off_replays =
            self.checked.as_ref().is_some_and(|checked| checked.guard.is_some());
        if holds_off_replays { Lead::Urgent } else { Lead::Shared }
    }
}

impl Checked<'_> {
    fn take_pass(&mut self, gate: Option<&Arc<Gate>>, stream: &Stream) -> Result<()> {
        if let Some(gate) = gate
            && !self.passes.iter().any(|pass| Arc::ptr_eq(pass.gate(), gate))
        {
            self.passes.push(gate.enter(stream.timeline()).ok_or_else(|| gate.refusal())?);
        }
        Ok(())
    }

    #[inline(never)]
    fn finish(self, stream: &Stream, epoch: Epoch) {
        if self.needs_mark {
            // Without the event, that wait is only coarser.
            _ = Ticket::new(stream.timeline(), epoch).mark();
        }
        if let Some(guard) = self.guard {
            guard.finish(stream.timeline(), epoch);
        }
    }
}

impl<'s, A: Iterator<Item = Access<'s>> + Clone> Drop for Submission<'s, A> {
    #[inline(always)]
    fn drop(&mut self) {
        let now = self.stream.timeline().now();
        if now != self.noted {
            self.stream.note_again(now, &mut self.accesses.clone());
        }
        if let Some(checked) = self.checked.take() {
            checked.finish(self.stream, now);
        }
        if self.capture().is_none() {
            self.stream.timeline().end_operation(now);
        }
    }
}
