//! Bringing a buffer back to the device.

use std::future::poll_fn;
use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::Store;
use super::entry::{Entry, EntryId, OnDevice, Saved, enlist};
use super::moving::{Moving, Route};
use super::workers::Job;
use crate::alloc::{Budget, BudgetAccount};
use crate::base::{Error, ErrorKind, Result, slow_path};
use crate::memory::{Allocation, Buffer, MemoryResource, Use};
use crate::runtime::Stream;

enum Whereabouts {
    OnDevice(OnDevice),
    /// With its size.
    Away(NonZeroUsize),
}

impl Store {
    /// The caller counts among the entry's users, so it stays once it has come.
    pub(super) async fn fetch(
        &self,
        id: EntryId,
        usage: Use,
        budget: &Budget<impl MemoryResource>,
        stream: &Stream,
    ) -> Result<OnDevice> {
        let mut room = None;
        let mut has_loaded = false;
        loop {
            let found =
                poll_fn(|context| self.poll_settled(id, usage, has_loaded, context)).await?;
            match found {
                Whereabouts::OnDevice(copy) if self.drop_if_discarded(id, &copy)? => {}
                Whereabouts::OnDevice(copy) => return Ok(copy),
                Whereabouts::Away(_) if room.is_some() => {
                    has_loaded = self.load(id, budget.account(), &mut room)?;
                }
                Whereabouts::Away(bytes) => {
                    let mut allocate =
                        pin!(budget.allocate_in_turn(&self.to_device, stream, bytes));
                    // Another task may bring it back first.
                    let unless_back = |context: &mut Context<'_>| match self.is_back(id, context)? {
                        true => Poll::Ready(Ok(None)),
                        false => allocate.as_mut().poll(context).map_ok(Some),
                    };
                    room = poll_fn(unless_back).await?;
                }
            }
        }
    }

    /// A device copy that a sleep has emptied gives way to the saved one. Says whether it has gone.
    fn drop_if_discarded(&self, id: EntryId, found: &OnDevice) -> Result<bool> {
        if !found.buffer.allocation().resource().is_lost() {
            return Ok(false);
        }
        let is_found = |copy: &mut OnDevice| Arc::ptr_eq(&copy.buffer, &found.buffer);
        let replace = |entry: &mut Entry| {
            // `found` keeps the buffer, so nothing is freed under the lock.
            entry.on_device.take_if(|copy| entry.saved.is_some() && is_found(copy));
            !entry.on_device.as_mut().is_some_and(is_found)
        };
        Ok(self.table.lock()?.edit(id, replace).expect("its owner is borrowed"))
    }

    /// Waits out the moves that stand in the way of such a use.
    fn poll_settled(
        &self,
        id: EntryId,
        usage: Use,
        has_loaded: bool,
        context: &mut Context<'_>,
    ) -> Poll<Result<Whereabouts>> {
        let mut waker = Some(context.waker().clone());
        let look = |entry: &mut Entry| {
            let may_use = usage == Use::Read || !entry.is_moving;
            if let Some(copy) = entry.on_device.as_ref().filter(|_| may_use) {
                return Poll::Ready(Ok(Whereabouts::OnDevice(copy.clone())));
            }
            if entry.is_moving {
                enlist(&mut entry.wakers, &mut waker);
                return Poll::Pending;
            }
            if let Some(error) = entry.failure.take_if(|_| has_loaded) {
                return Poll::Ready(Err(error));
            }
            let bytes = NonZeroUsize::new(entry.bytes).filter(|_| entry.saved.is_some());
            Poll::Ready(bytes.map(Whereabouts::Away).ok_or_else(discarded))
        };
        self.table.lock()?.edit(id, look).expect("its owner is borrowed")
    }

    /// If it is not, the task is woken when a move of it ends.
    fn is_back(&self, id: EntryId, context: &mut Context<'_>) -> Result<bool> {
        let mut waker = Some(context.waker().clone());
        let look = |entry: &mut Entry| {
            enlist(&mut entry.wakers, &mut waker);
            entry.on_device.is_some()
        };
        Ok(self.table.lock()?.edit(id, look).expect("its owner is borrowed"))
    }

    pub(super) fn prefetch(&self, id: EntryId, budget: &Budget<impl MemoryResource>) -> Option<()> {
        let mut entries = self.table.lock().ok()?;
        let now = entries.tick();
        let away = entries.edit(id, |entry| {
            entry.order.is_prefetched = true;
            entry.order.used_at = now;
            NonZeroUsize::new(entry.bytes).filter(|_| is_loadable(entry))
        });
        drop(entries);
        let mut room = Some(budget.allocate_ahead(&self.to_device, away??)?);
        self.load(id, budget.account(), &mut room).ok().map(drop)
    }

    /// Starts copying the entry into `room`, and takes that, unless it has come or is moving.
    fn load(
        &self,
        id: EntryId,
        account: &Arc<BudgetAccount>,
        room: &mut Option<Allocation>,
    ) -> Result<bool> {
        let entered = self.late.gpu().enter()?;
        let mut entries = self.table.lock()?;
        let Some(room) = room.take_if(|_| entries.get(id).is_some_and(is_loadable)) else {
            return Ok(false);
        };
        entries.edit(id, |entry| entry.failure = None);
        let mut moving =
            Moving::begin(&self.table, &mut entries, id, |_| Route::In(account.clone()));
        drop(entries);
        let _span = slow_path!("unspill", bytes = moving.bytes);
        let mut target = Buffer::from_allocation(room, moving.bytes)?;
        target.allocation().resource().keep_from_graphs();
        if let Some(Saved::Pinned(source)) = &moving.saved {
            let writes = source.allocation().resource().last_writes();
            let is_late = writes.iter().any(|write| write.is_pending(&entered));
            if is_late { &self.late } else { &self.to_device }.copy(&**source, &mut target)?;
            moving.finish_loading(target);
        } else if let Some(file) = &self.file {
            moving.hand_to_workers();
            self.workers.send(Job::Read(file.clone(), moving, target));
        }
        Ok(true)
    }
}

fn is_loadable(entry: &Entry) -> bool {
    entry.on_device.is_none() && entry.saved.is_some() && !entry.is_moving
}

fn discarded() -> Error {
    let problem = "the spillable buffer lost its contents in a sleep with SleepContents::Discard; \
                   call SpillStore::spill before such a sleep";
    Error::of(ErrorKind::Discarded, problem)
}
