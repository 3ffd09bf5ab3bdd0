//! What keeps a spillable buffer on the device.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;

use super::Spillable;
use super::entry::OnDevice;
use crate::alloc::{BudgetAccount, Held, Hold, Taker};
use crate::base::Result;
use crate::memory::{Buffer, Use, View, ViewMut};
use crate::runtime::Stream;

/// A [`Spillable`]'s elements on the device, to read. Operations take `&resident` wherever they take
/// a view, except in a capture.
///
/// Drop it as soon as the work has been queued: the buffer leaves only after that work.
pub struct Resident<'a, T> {
    // In the order in which they end. The user goes last, since the buffer may then be evicted.
    buffer: Arc<Buffer<u8>>,
    _hold: Hold,
    user: User<'a, T>,
}

/// Like [`Resident`], to write.
pub struct ResidentMut<'a, T>(pub(super) Resident<'a, T>);

static_assertions::assert_impl_all!(ResidentMut<'static, f32>: Send, Sync);

/// Counts among an entry's users.
pub(super) struct User<'a, T>(&'a Spillable<T>);

impl<'a, T> User<'a, T> {
    pub(super) fn new(spillable: &'a Spillable<T>) -> Result<Self> {
        spillable.store.0.table.lock()?.edit(spillable.id, |entry| entry.users += 1);
        Ok(Self(spillable))
    }
}

impl<T> Drop for User<'_, T> {
    fn drop(&mut self) {
        let Ok(mut entries) = self.0.store.0.table.lock() else { return };
        let now = entries.tick();
        let evictable = entries.edit(self.0.id, |entry| {
            entry.users -= 1;
            entry.order.used_at = now;
            entry.order.is_prefetched = false;
            entry.on_device.as_ref().filter(|_| entry.users == 0).map(|copy| copy.account.clone())
        });
        drop(entries);
        if let Some(account) = evictable.flatten() {
            account.wake_waiters();
        }
    }
}

impl<'a, T: Pod> Resident<'a, T> {
    /// For a write, the entry is not moving.
    pub(super) fn new(
        user: User<'a, T>,
        OnDevice { buffer, account }: OnDevice,
        usage: Use,
        through: Arc<BudgetAccount>,
        stream: &Stream,
        taker: Taker,
    ) -> Result<Self> {
        let Spillable { store, id, .. } = user.0;
        let taken = store.0.table.lock()?.edit(*id, |entry| {
            (entry.saved.take_if(|_| usage == Use::Write), entry.dependencies.clone())
        });
        if let Some((_stale, dependencies)) = taken.filter(|(_, work)| !work.is_empty()) {
            stream.timeline().depend_on(dependencies);
        }
        let holding = buffer.allocation().owner().and_then(|owner| owner.into_holding());
        let bytes = buffer.len();
        let held = Held { entry: *id, bytes, charged_to: account, through, holding, taker };
        Ok(Self { buffer, _hold: Hold::new(stream, held), user })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.user.0.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All of the elements.
    pub fn view(&self) -> View<'_, T> {
        let allocation = self.buffer.allocation();
        View::within(allocation, allocation.start(), self.len())
    }

    /// Some of the elements. A range out of bounds is an error.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.view().slice(range)
    }
}

impl<T> Drop for Resident<'_, T> {
    fn drop(&mut self) {
        self.buffer.allocation().resource().mark_uses();
    }
}

impl<T: Pod> ResidentMut<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// All of the elements, to read.
    pub fn view(&self) -> View<'_, T> {
        self.0.view()
    }

    /// All of the elements, to write.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        // Its owner is borrowed mutably, and the store moves nothing that has a user.
        ViewMut::of_exclusive(self.0.view())
    }

    /// Some of the elements, to read. A range out of bounds is an error.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.0.slice(range)
    }

    /// Some of the elements, to write. A range out of bounds is an error.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.view_mut().slice(range)
    }
}

impl<'a, T: Pod> From<&'a Resident<'_, T>> for View<'a, T> {
    fn from(resident: &'a Resident<'_, T>) -> Self {
        resident.view()
    }
}

impl<'a, T: Pod> From<&'a ResidentMut<'_, T>> for View<'a, T> {
    fn from(resident: &'a ResidentMut<'_, T>) -> Self {
        resident.view()
    }
}

impl<'a, T: Pod> From<&'a mut ResidentMut<'_, T>> for ViewMut<'a, T> {
    fn from(resident: &'a mut ResidentMut<'_, T>) -> Self {
        resident.view_mut()
    }
}

impl<T: Pod> fmt::Debug for Resident<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Resident").field(&self.view()).finish()
    }
}

impl<T: Pod> fmt::Debug for ResidentMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ResidentMut").field(&self.view()).finish()
    }
}
