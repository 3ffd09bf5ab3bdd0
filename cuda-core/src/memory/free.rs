//! Giving memory back, after the work that uses it.

use std::sync::Arc;

use cuda_driver::DevicePtr;

use super::{Devices, Whole};
use crate::alloc::{Holding, PoolState};
use crate::arena::Block;
use crate::base::{Epoch, Result, close};
use crate::context::{
    Blocking, Entered, Progress, Teardown, Ticket, Tickets, first_pending, last_of_each_stream,
};
use crate::runtime::Stream;

/// What must come before an [`Owner`] gets its memory back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FreeWhen {
    /// [`Freed::stream`] is ordered after all the work.
    StreamOrdered,
    /// All the work has finished. The host waits for that.
    Idle,
    /// Nothing: the owner holds the memory back until [`Freed::users`] have finished.
    AtOnce,
    /// Like `StreamOrdered`, apart from the work of other streams, which is in [`Freed::users`].
    OwnStreamOrdered,
}

/// Where an allocation's memory goes back to. If the order is in doubt, it is leaked instead.
pub(crate) trait Owner: Send + Sync + 'static {
    fn free_when(&self) -> FreeWhen;

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()>;

    /// For an arena block, which has a listener in place of an owner.
    fn note_block_freed(self: Arc<Self>, _bytes: usize) {}

    /// For an arena block that has been cut from `_before` bytes to `_after`.
    fn note_block_truncated(&self, _before: usize, _after: usize) {}

    /// The allocation of `_bytes` will never be freed.
    fn note_leak(&self, _bytes: usize) {}

    /// A capture, or a stream that may not have used the memory before, uses it.
    fn note_new_user(&self, _: &Stream) {}

    /// See [`Teardown::is_slow`].
    fn is_slow(&self) -> bool {
        self.free_when() == FreeWhen::Idle
    }

    /// See [`Teardown::blocking`].
    fn blocking(&self) -> Blocking {
        Blocking::OnOwnWork
    }

    /// Where the host reaches the host-visible allocation at `address`.
    fn host_address(&self, address: DevicePtr) -> DevicePtr {
        address
    }

    /// `None` if the memory is of the device whose stream allocated it.
    fn devices(&self) -> Option<Devices> {
        None
    }

    /// Whether another process, API or library, or a module's kernels, may have its address.
    fn is_shared(&self) -> bool {
        false
    }

    /// Call before discarding managed pages, which must be given fixed values before the host next
    /// sees them. False if whoever has the memory next could not be told so.
    fn admit_discard(&self) -> bool {
        true
    }

    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only sharing asks"))]
    fn into_pool(self: Arc<Self>) -> Option<Arc<PoolState>> {
        None
    }

    /// What counts the memory in the outermost budget that is charged for it.
    fn into_holding(self: Arc<Self>) -> Option<Arc<Holding>> {
        None
    }

    fn into_whole(self: Arc<Self>) -> Option<Arc<Whole>> {
        None
    }
}

/// The proof that an allocation is gone, and that its owner's [`FreeWhen`] is met. Only this module
/// makes one, once for each allocation.
pub(crate) struct Freed<'a> {
    stream: &'a Stream,
    address: DevicePtr,
    bytes: usize,
    users: &'a [Ticket],
}

impl<'a> Freed<'a> {
    #[inline]
    pub(crate) fn stream(&self) -> &'a Stream {
        self.stream
    }

    #[inline]
    pub(crate) fn address(&self) -> DevicePtr {
        self.address
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The work that may still use the memory, unless the owner's [`FreeWhen`] has dealt with that.
    #[inline]
    pub(crate) fn users(&self) -> &'a [Ticket] {
        self.users
    }

    pub(super) fn give_to(self, owner: Arc<dyn Owner>) -> Result<()> {
        if owner.free_when() != FreeWhen::Idle {
            return owner.free(self);
        }
        // Such an owner frees by dropping the driver's handles.
        let gpu = self.stream.gpu();
        let mut outcome = Ok(());
        let free = OnDrop(Some(|| outcome = owner.free(self)));
        gpu.enter_and_call(|_| close(gpu.driver().clone(), free)).and(outcome)
    }
}

/// An allocation without its ordering state.
pub(crate) struct Memory {
    pub(super) address: DevicePtr,
    pub(super) bytes: usize,
    /// Of the origin's heaps.
    pub(super) block: Option<Block>,
    /// For an arena block, only a free callback.
    pub(super) owner: Option<Arc<dyn Owner>>,
}

impl Memory {
    /// For memory that only `origin` has used, until `last_use`, where this thread may free it.
    #[inline(always)]
    pub(super) fn free_untracked(self, origin: Stream, last_use: Epoch) {
        let Self { address, bytes, block, owner } = self;
        match (block, owner) {
            (Some(block), listener) => {
                origin.free_block(block, last_use);
                if let Some(listener) = listener {
                    listener.note_block_freed(bytes);
                }
            }
            // A pool's free, where the stream's own order is enough.
            (None, Some(owner))
                if origin.is_owned()
                    && matches!(
                        owner.free_when(),
                        FreeWhen::StreamOrdered | FreeWhen::OwnStreamOrdered
                    ) =>
            {
                let freed = Freed { stream: &origin, address, bytes, users: &[] };
                origin.gpu().report(owner.free(freed));
                origin.give_spare();
            }
            (block, owner) => {
                let is_busy = !origin.timeline().is_known_finished(last_use);
                let users = is_busy.then(|| Ticket::new(origin.timeline(), last_use));
                let waits = owner.as_ref().is_some_and(|it| it.free_when() == FreeWhen::Idle);
                let memory = Self { address, bytes, block, owner };
                if waits {
                    PendingFree::start(memory, origin, None, users.into_iter().collect());
                } else {
                    memory.free_and_report(origin, None, users.as_slice());
                }
            }
        }
    }

    /// Frees it after `users`. `home` is the origin unless it is given.
    pub(super) fn free_and_report(self, origin: Stream, home: Option<&Stream>, users: &[Ticket]) {
        origin.gpu().report(self.free(&origin, home.unwrap_or(&origin), users));
    }

    fn free(self, origin: &Stream, home: &Stream, users: &[Ticket]) -> Result<()> {
        let Self { address, bytes, block, owner } = self;
        let leak = |owner: Option<Arc<dyn Owner>>, error| {
            if let Some(owner) = &owner {
                owner.note_leak(bytes);
            }
            // An owner may free the memory when it is dropped.
            std::mem::forget(owner);
            Err(error)
        };
        if let Some(block) = block {
            if let Err(error) = free_block(origin, block, users) {
                return leak(owner, error);
            }
            if let Some(listener) = owner {
                listener.note_block_freed(bytes);
            }
            return Ok(());
        }
        let Some(owner) = owner else { return Ok(()) };
        let ready = match owner.free_when() {
            FreeWhen::StreamOrdered | FreeWhen::OwnStreamOrdered if home.capture().is_some() => {
                Ok(&[][..])
            }
            FreeWhen::StreamOrdered => {
                home.queue().check_runs().and_then(|()| follow(home, users)).map(|_| &[][..])
            }
            FreeWhen::OwnStreamOrdered => home.queue().check_runs().map(|()| users),
            FreeWhen::Idle => home.gpu().enter().and_then(|entered| {
                users.iter().try_for_each(|user| user.wait(&entered)).map(|()| &[][..])
            }),
            FreeWhen::AtOnce => Ok(users),
        };
        match ready {
            Ok(users) => Freed { stream: home, address, bytes, users }.give_to(owner),
            Err(error) => leak(Some(owner), error),
        }
    }
}

/// A block goes back to the heap that it came from, unless other streams may still be using it.
fn free_block(origin: &Stream, mut block: Block, users: &[Ticket]) -> Result<()> {
    if let Some(work) = work_elsewhere(origin, users) {
        match origin.park_block(block, work) {
            Ok(()) => return Ok(()),
            Err(refused) => block = refused,
        }
    }
    origin.for_buffer().free_block(block, follow(origin, users)?);
    Ok(())
}

/// All of `users` that have not finished, if any is on another stream than `own`. The last is such a one, and
/// an event follows each of those, so that their streams' later work does not hide its end.
pub(crate) fn work_elsewhere(own: &Stream, users: &[Ticket]) -> Option<Tickets> {
    users.iter().find(|user| user.stream() != own.id())?;
    let mut work = last_of_each_stream(users);
    work.sort_by_key(|user| user.stream() != own.id());
    work.last().filter(|last| last.stream() != own.id())?;
    for user in work.iter().filter(|user| user.stream() != own.id()) {
        // Without the event, the memory only comes free later.
        _ = user.mark();
    }
    Some(work)
}

struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(work) = self.0.take() {
            work();
        }
    }
}

/// Orders `stream` after `users`, and returns its epoch that covers them all.
pub(crate) fn follow(stream: &Stream, users: &[Ticket]) -> Result<Epoch> {
    let mut last = Epoch::START;
    for ticket in users.iter().filter(|ticket| !ticket.is_known_finished()) {
        stream.queue().wait_for(ticket)?;
        let is_own = ticket.stream() == stream.id();
        last = last.max(if is_own { ticket.epoch } else { stream.timeline().now() });
    }
    Ok(last)
}

/// A free that happens when this is dropped, which may have to be on another thread.
pub(super) struct PendingFree {
    /// With its origin. Taken by the drop.
    memory: Option<(Memory, Stream)>,
    home: Option<Stream>,
    users: Tickets,
}

impl PendingFree {
    pub(super) fn start(memory: Memory, origin: Stream, home: Option<Stream>, users: Tickets) {
        let shared = origin.gpu().shared().clone();
        shared.tear_down(Self { memory: Some((memory, origin)), home, users });
        // What a callback dropped may be all that keeps the streams now.
        shared.run_deferred();
    }

    fn owner(&self) -> Option<&Arc<dyn Owner>> {
        self.memory.as_ref()?.0.owner.as_ref()
    }
}

impl Teardown for PendingFree {
    const DISTURBS_CAPTURES: bool = false;

    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        let waits = self.owner()?.free_when() == FreeWhen::Idle;
        first_pending(entered, self.users.iter().filter(|_| waits).cloned())
    }

    fn blocking(&self) -> Blocking {
        self.owner().map_or(Blocking::OnOwnWork, |owner| owner.blocking())
    }

    fn is_slow(&self) -> bool {
        self.owner().is_some_and(|owner| owner.is_slow())
    }
}

impl Drop for PendingFree {
    fn drop(&mut self) {
        if let Some((memory, origin)) = self.memory.take() {
            memory.free_and_report(origin, self.home.as_ref(), &self.users);
        }
    }
}
