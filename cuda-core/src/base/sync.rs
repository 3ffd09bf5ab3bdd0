//! The primitives that loom replaces when it checks a model.

use std::sync::PoisonError;
#[cfg(not(all(test, loom)))]
pub(crate) use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;
#[cfg(not(all(test, loom)))]
pub(crate) use std::{hint::spin_loop, sync::atomic, thread::sleep, thread::yield_now};

#[cfg(all(test, loom))]
pub(crate) use loom::sync::{Condvar, Mutex, MutexGuard};
#[cfg(all(test, loom))]
pub(crate) use loom::{hint::spin_loop, sync::atomic, thread::yield_now};

#[cfg(all(test, loom))]
pub(crate) fn sleep(_: Duration) {
    yield_now();
}

#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Parks until `changed` is notified, or for at most `patience`. It may return early.
pub(crate) fn park<'a, T>(
    changed: &Condvar,
    guard: MutexGuard<'a, T>,
    patience: Duration,
) -> MutexGuard<'a, T> {
    changed.wait_timeout(guard, patience).unwrap_or_else(PoisonError::into_inner).0
}

/// A thread-local with a constant start. Under loom, all threads share one of the system's.
macro_rules! per_thread {
    ($(#[$doc:meta])* static $name:ident: $type:ty = $start:expr;) => {
        #[cfg(not(all(test, loom)))]
        std::thread_local!($(#[$doc])* static $name: $type = const { $start });
        #[cfg(all(test, loom))]
        loom::thread_local!($(#[$doc])* static $name: $type = $start);
    };
}
pub(crate) use per_thread;

/// Tells running threads apart, for less than `ThreadId` costs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ThreadKey(usize);

impl ThreadKey {
    pub(crate) const NONE: Self = Self(0);

    #[inline]
    pub(crate) fn current() -> Self {
        per_thread!(
            static ANCHOR: u8 = 0;
        );
        ANCHOR.with(|anchor| Self(std::ptr::from_ref(anchor).addr()))
    }
}

/// Tells running tasks apart, by their wakers. The futures of one `join!` share one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct TaskKey(std::num::NonZeroUsize);

impl TaskKey {
    pub(crate) fn of(waker: &std::task::Waker) -> Self {
        Self(std::num::NonZeroUsize::MIN.saturating_add(waker.data().addr()))
    }

    #[inline]
    pub(crate) fn get(self) -> usize {
        self.0.get()
    }

    /// The key whose [`TaskKey::get`] that is.
    pub(crate) fn from_raw(raw: usize) -> Option<Self> {
        raw.try_into().ok().map(Self)
    }
}
