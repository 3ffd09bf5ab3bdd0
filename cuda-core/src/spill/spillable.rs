//! The owner of a buffer that may move.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::entry::{Entry, EntryId, OnDevice, Saved};
use super::guard::User;
use super::moving::{Moving, Route};
use super::{Resident, ResidentMut, SpillStore};
use crate::alloc::{Budget, BudgetAccount, Taker};
use crate::base::{Error, ErrorKind, MemoryKind, Rejected, Result};
use crate::fit::ALIGNMENT;
use crate::memory::{Buffer, MemoryResource, Use};
use crate::runtime::Stream;

/// Elements that leave the device when their memory is needed, from [`Budget::spillable`].
///
/// Share it, by reference or in an `Arc`, and any number of tasks can read it at once. It is copied off
/// the device again only after [`Spillable::get_mut`], or if its last copy had to make room.
pub struct Spillable<T> {
    pub(super) store: SpillStore,
    pub(super) id: EntryId,
    len: usize,
    element: PhantomData<T>,
}

static_assertions::assert_impl_all!(Spillable<f32>: Send, Sync);

/// The nearest place that has a [`Spillable`]'s elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tier {
    /// The device's memory.
    Device,
    /// The store's pinned memory.
    Pinned,
    /// The store's file.
    Disk,
    /// None: a sleep has discarded them.
    Discarded,
}

impl<R> Budget<R> {
    /// Lets the store move `buffer` off the device. The lowest `priority` goes first, and within that,
    /// the longest unused. Its writes need only have been queued.
    ///
    /// It stays charged to the budget that it came from, until it leaves.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] unless this budget is from [`SpillStore::budget`], and the buffer
    /// is device memory from a budget with the same root. [`ErrorKind::InUse`] while a graph holds it.
    /// The buffer comes back with the error.
    pub fn spillable<T: Pod>(
        &self,
        buffer: Buffer<T>,
        priority: i32,
    ) -> Result<Spillable<T>, Rejected<Box<Buffer<T>>>> {
        let admitted = self
            .admit(&buffer)
            .and_then(|(store, account)| Ok((store, account, store.0.table.lock()?)));
        let (store, account, mut entries) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return Err(Rejected { error, value: Box::new(buffer) }),
        };
        let len = buffer.len();
        let buffer = Arc::new(buffer.into_bytes());
        let id =
            entries.insert(buffer.len(), priority, OnDevice { buffer, account: account.clone() });
        drop(entries);
        let spillable = Spillable { store: store.clone(), id, len, element: PhantomData };
        account.wake_waiters();
        store.spill_ahead(&account);
        Ok(spillable)
    }

    /// The store that can take the buffer, and the budget that the buffer is charged to.
    fn admit<T: Pod>(&self, buffer: &Buffer<T>) -> Result<(&SpillStore, Arc<BudgetAccount>)> {
        let store = self.store().ok_or_else(|| {
            Error::invalid("only a budget from SpillStore::budget has spillable buffers")
        })?;
        let allocation = buffer.allocation();
        if buffer.kind() != MemoryKind::Device
            || allocation.origin().device() != store.0.to_host.device()
        {
            return Err(Error::invalid("a spillable buffer is memory of the store's device"));
        }
        if align_of::<T>() as u64 > ALIGNMENT {
            return Err(Error::invalid("a spillable buffer is aligned to at most 256 bytes"));
        }
        let account = match allocation.owner() {
            None if allocation.size() == 0 => Some(self.account().clone()),
            owner => owner.and_then(|owner| Some(owner.into_holding()?.account().clone())),
        };
        let account = account.filter(|it| it.is_related_to(self.account())).ok_or_else(|| {
            Error::invalid(
                "spilling the buffer would make no room; allocate it, unsplit, from this budget or \
                 one with the same root",
            )
        })?;
        allocation.resource().prepare_spilling()?;
        Ok((store, account))
    }
}

impl<T: Pod> Spillable<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it is at this moment.
    pub fn tier(&self) -> Tier {
        let entries = self.store.0.table.lock();
        let entry = entries.as_ref().ok().and_then(|entries| entries.get(self.id));
        match entry.map(|entry| (&entry.on_device, &entry.saved)) {
            Some((Some(_), _)) => Tier::Device,
            Some((None, Some(Saved::Pinned(_)))) => Tier::Pinned,
            Some((None, Some(Saved::Disk(_)))) => Tier::Disk,
            _ => Tier::Discarded,
        }
    }

    /// Holds it on the device, for work on `stream` to read. If it has to come back, `budget` is
    /// charged for it, and this [waits](Budget#waiting) for the room.
    ///
    /// The copy may still be running: work that uses the result is ordered after it.
    ///
    /// # Errors
    /// Those of [`Budget::alloc_async`]; [`ErrorKind::Io`] if the file cannot be read or is damaged;
    /// [`ErrorKind::Capture`] in a capture. The data stays where it was.
    pub async fn get(
        &self,
        budget: &Budget<impl MemoryResource>,
        stream: &Stream,
    ) -> Result<Resident<'_, T>> {
        self.hold(Use::Read, budget, stream).await
    }

    /// Like [`Spillable::get`], to write.
    pub async fn get_mut(
        &mut self,
        budget: &Budget<impl MemoryResource>,
        stream: &Stream,
    ) -> Result<ResidentMut<'_, T>> {
        self.hold(Use::Write, budget, stream).await.map(ResidentMut)
    }

    /// Starts bringing it back into `budget`, if that takes no wait and no other request's turn. Until
    /// it has been used, it is the last to be spilled. A failure is left for `get` to find.
    pub fn prefetch(&self, budget: &Budget<impl MemoryResource>) {
        if self.check_budget(budget).is_ok() {
            self.store.0.prefetch(self.id, budget);
        }
    }

    async fn hold(
        &self,
        usage: Use,
        budget: &Budget<impl MemoryResource>,
        stream: &Stream,
    ) -> Result<Resident<'_, T>> {
        self.check_budget(budget)?;
        if stream.capture().is_some() {
            let problem = "a spillable buffer moves, so a graph cannot hold it";
            return Err(Error::of(ErrorKind::Capture, problem));
        }
        let user = User::new(self)?;
        let copy = self.store.0.fetch(self.id, usage, budget, stream).await?;
        let taker = Taker::of_task(Some(stream)).await;
        Resident::new(user, copy, usage, budget.account().clone(), stream, taker)
    }

    fn check_budget(&self, budget: &Budget<impl MemoryResource>) -> Result<()> {
        let is_ours = budget.store().is_some_and(|store| Arc::ptr_eq(&store.0, &self.store.0));
        if is_ours && budget.kind() == MemoryKind::Device {
            return Ok(());
        }
        Err(Error::invalid("a spillable buffer comes back into a device budget of its own store"))
    }
}

impl<T> Drop for Spillable<T> {
    fn drop(&mut self) {
        let table = &self.store.0.table;
        let Ok(mut entries) = table.lock() else { return };
        // Until the memory is free, a request that lacks it must see it leaving.
        let is_settled = |entry: &Entry| entry.on_device.is_some() && !entry.is_moving;
        let leaving = entries.get(self.id).is_some_and(is_settled);
        let leaving = leaving.then(|| Moving::begin(table, &mut entries, self.id, Route::out));
        let removed = entries.remove(self.id);
        drop(entries);
        drop(removed);
        drop(leaving);
    }
}

impl<T: Pod> fmt::Debug for Spillable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Spillable([{}; {}], {:?})", std::any::type_name::<T>(), self.len, self.tier())
    }
}
