//! Reference counts that pass from a freed buffer to the next one.
//!
//! Every buffer keeps its stream alive, and a pool's buffer its pool. Counting up and down for each
//! would take two locked instructions. So a free leaves its count under the lock that it takes
//! anyway, and the next allocation picks it up.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use super::BiasedLock;
use crate::base::Rank;

/// A shared value with a [`SpareLock`] inside it.
pub(crate) trait KeepsSpares: Sized {
    type State;

    fn spare_lock(&self) -> &SpareLock<Self::State>;

    /// Whether a thread that no longer exists may hold the lock.
    fn is_forked(&self) -> bool;
}

/// A lock over some state, and over strong counts that no `Arc` stands for.
pub(crate) struct SpareLock<S>(BiasedLock<SpareCounts<S>>);

struct SpareCounts<S> {
    /// What `Arc::into_raw` gave for the value that the spare counts are on, while that is open.
    owner: RawOwner,
    /// Each is a count that `Arc::into_raw` has left.
    spares: usize,
    state: S,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct RawOwner(*const ());

// SAFETY: it becomes an `Arc` again only in a thread that has another `Arc` of the same value.
unsafe impl Send for RawOwner {}

impl RawOwner {
    const NONE: Self = Self(ptr::null());

    #[inline(always)]
    fn of<T>(owner: &Arc<T>) -> Self {
        Self(Arc::as_ptr(owner).cast())
    }
}

impl<S> SpareLock<S> {
    pub(crate) fn new(rank: Rank, state: S) -> Self {
        Self(BiasedLock::new(rank, SpareCounts { owner: RawOwner::NONE, spares: 0, state }))
    }

    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut S) -> R) -> R {
        work(&mut self.0.lock().state)
    }

    pub(crate) fn get_mut(&mut self) -> &mut S {
        &mut self.0.get_mut().state
    }

    /// Runs `work` under the lock. If it gives a value, adds another reference to `owner`.
    #[inline(always)]
    pub(crate) fn take<T: KeepsSpares<State = S>, R>(
        owner: &Arc<T>,
        work: impl FnOnce(&mut S) -> Option<R>,
    ) -> Option<(R, Arc<T>)> {
        let mut counted = owner.spare_lock().0.lock_leaf();
        let value = work(&mut counted.state)?;
        if counted.spares == 0 || counted.owner != RawOwner::of(owner) {
            return Some((value, owner.clone()));
        }
        counted.spares -= 1;
        // SAFETY: the pointer is `owner`'s, from `Arc::into_raw`, and this spare is taken once.
        Some((value, unsafe { Arc::from_raw(counted.owner.0.cast()) }))
    }

    /// Runs `work` under the lock. If it leaves nothing more to do, keeps `owner`'s count as a
    /// spare or drops it. Otherwise gives `owner` back, with what is left to do.
    #[inline(always)]
    pub(crate) fn give<T: KeepsSpares<State = S>, R>(
        owner: Arc<T>,
        work: impl FnOnce(&mut S) -> Option<R>,
    ) -> Option<(R, Arc<T>)> {
        let owner = Arc::into_raw(owner);
        // SAFETY: the count keeps the value. Once it is a spare, it is taken only under the lock, so
        // it lasts until the guard has released that. The guard holds no reference.
        let mut counted = unsafe { &*owner }.spare_lock().0.lock_leaf();
        let left = work(&mut counted.state);
        if left.is_none() && counted.owner == RawOwner(owner.cast()) {
            counted.spares += 1;
            return None;
        }
        drop(counted);
        // SAFETY: the count from `Arc::into_raw` above has not become a spare.
        let owner = unsafe { Arc::from_raw(owner) };
        left.map(|left| (left, owner))
    }
}

/// Shared by a value's handles, and not by its buffers. Spare counts are kept only while it exists,
/// so they never put off the value's end.
pub(crate) struct SparesOpen<T: KeepsSpares>(Arc<T>);

impl<T: KeepsSpares> SparesOpen<T> {
    pub(crate) fn new(owner: &Arc<T>) -> Self {
        let mut counted = owner.spare_lock().0.lock();
        assert_eq!(counted.owner, RawOwner::NONE, "a value is opened once");
        counted.owner = RawOwner(Arc::into_raw(owner.clone()).cast());
        counted.spares = 1;
        Self(owner.clone())
    }

    pub(crate) fn owner(&self) -> &Arc<T> {
        &self.0
    }
}

impl<T: KeepsSpares> Drop for SparesOpen<T> {
    fn drop(&mut self) {
        if self.0.is_forked() {
            return;
        }
        let mut counted = self.0.spare_lock().0.lock();
        let owner = std::mem::replace(&mut counted.owner, RawOwner::NONE);
        assert_eq!(owner, RawOwner::of(&self.0), "a value keeps its lock");
        let spares = std::mem::take(&mut counted.spares);
        drop(counted);
        for _ in 0..spares {
            // SAFETY: the pointer is from `Arc::into_raw`, and each of these spares is taken once.
            drop(unsafe { Arc::<T>::from_raw(owner.0.cast()) });
        }
    }
}
