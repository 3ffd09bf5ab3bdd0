//! A mutex with a rank.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{self, Condvar, PoisonError, TryLockError};
use std::time::Duration;

use cuda_driver::{Driver, PostponedErrors};

use super::{HeldRank, Rank, Result};

/// Poisoning is ignored: no user code runs under these locks, so no update is left half done.
pub(crate) struct Mutex<T> {
    rank: Rank,
    inner: sync::Mutex<T>,
}

pub(crate) struct Guard<'a, T> {
    inner: sync::MutexGuard<'a, T>,
    rank: HeldRank,
    /// Dropped last. The drop hook is the user's code, so it waits until its thread holds no lock.
    errors: PostponedErrors,
}

impl<T> Mutex<T> {
    pub(crate) const fn new(rank: Rank, value: T) -> Self {
        Self { rank, inner: sync::Mutex::new(value) }
    }

    #[inline]
    #[track_caller]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        let rank = self.rank.acquire();
        Guard {
            inner: self.inner.lock().unwrap_or_else(PoisonError::into_inner),
            rank,
            errors: PostponedErrors::begin(),
        }
    }

    /// `None` if another thread holds it.
    #[inline]
    #[track_caller]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        let rank = self.rank.acquire();
        let inner = match self.inner.try_lock() {
            Ok(inner) => inner,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(Guard { inner, rank, errors: PostponedErrors::begin() })
    }

    /// For a public call's first lock. It fails in a forked child, where a thread that no longer
    /// exists may hold it.
    #[inline]
    #[track_caller]
    pub(crate) fn lock_unless_forked(&self, driver: &Driver) -> Result<Guard<'_, T>> {
        driver.check_process()?;
        Ok(self.lock())
    }

    pub(crate) fn into_inner(self) -> T {
        self.inner.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Guard<'_, T> {
    pub(crate) fn wait_while(self, changed: &Condvar, busy: impl FnMut(&mut T) -> bool) -> Self {
        let inner = changed.wait_while(self.inner, busy).unwrap_or_else(PoisonError::into_inner);
        Self { inner, rank: self.rank, errors: self.errors }
    }

    /// It may return early.
    pub(crate) fn wait_at_most(self, changed: &Condvar, patience: Duration) -> Self {
        let woken = changed.wait_timeout(self.inner, patience);
        let inner = woken.unwrap_or_else(PoisonError::into_inner).0;
        Self { inner, rank: self.rank, errors: self.errors }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

impl<T> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mutex({:?})", self.rank)
    }
}
