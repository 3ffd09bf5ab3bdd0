//! The one way in which anything that holds a driver's handles is dropped.
//!
//! | Where the drop happens | What is done |
//! |---|---|
//! | In a forked child | Nothing: the value is forgotten |
//! | On the driver's thread, or under a lock of ours | The value waits for [`DriverState::run_deferred`] |
//! | Anywhere else | It is dropped, in relaxed capture mode if it needs that |

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cuda_driver::Driver;

use super::host::HostClaims;
use crate::base::{Mutex, Rank, Slot, close_late, holds_lock, keep_hooks_out_of_locks};

/// A value whose drop calls the driver.
pub(crate) trait Teardown: Send + 'static {
    /// Whether the drop may wait, query or free, which ruins another library's global capture
    /// unless the thread is in relaxed mode.
    const DISTURBS_CAPTURES: bool = true;

    /// Whether the drop would wait for queued work. If deferred, it is then left for a later call.
    fn would_wait(&self) -> bool {
        false
    }
}

/// What all the devices of one driver share.
pub(crate) struct DriverState {
    driver: Driver,
    /// Whether a pool has been made on any of them.
    pub(super) has_pools: AtomicBool,
    /// For the order between graph replays and other uses, which may cross devices.
    pub(crate) board: Slot,
    pub(super) host_claims: HostClaims,
    has_deferred: AtomicBool,
    deferred: Mutex<Vec<Box<dyn Deferred>>>,
}

trait Deferred: Send {
    fn would_wait(&self) -> bool;
}

/// It holds the list that it is in, so the list lasts until the driver is next used.
impl<T: Teardown> Deferred for Guarded<T> {
    fn would_wait(&self) -> bool {
        T::would_wait(self)
    }
}

impl DriverState {
    pub(crate) fn new(driver: &Driver) -> Arc<Self> {
        super::biased::prepare();
        keep_hooks_out_of_locks();
        Arc::new(Self {
            driver: driver.clone(),
            has_pools: AtomicBool::new(false),
            board: Slot::default(),
            host_claims: HostClaims::default(),
            has_deferred: AtomicBool::new(false),
            deferred: Mutex::new(Rank::Deferred, Vec::new()),
        })
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.driver
    }

    /// Whether this thread may drop a [`Teardown`] value now.
    #[inline]
    pub(crate) fn may_tear_down(&self) -> bool {
        !(self.driver.is_forked() || self.driver.is_in_callback() || holds_lock())
    }

    pub(crate) fn tear_down<T: Teardown>(self: &Arc<Self>, value: T) {
        if self.driver.is_forked() {
            std::mem::forget(value);
        } else if !self.may_tear_down() {
            self.postpone(value);
        } else if T::DISTURBS_CAPTURES {
            // If the mode cannot be set, the value goes with the closure, and reports its own errors.
            _ = self.driver.with_relaxed_capture(|| drop(value));
        }
    }

    /// Leaves a value for [`DriverState::run_deferred`].
    pub(crate) fn postpone<T: Teardown>(self: &Arc<Self>, value: T) {
        self.defer([Box::new(Guarded::new(self, value)) as _]);
    }

    fn defer(&self, values: impl IntoIterator<Item = Box<dyn Deferred>>) {
        let mut deferred = self.deferred.lock();
        deferred.extend(values);
        self.has_deferred.store(!deferred.is_empty(), Ordering::Release);
    }

    /// Drops what was deferred and is ready, and says whether there was any.
    #[inline]
    pub(crate) fn run_deferred(&self) -> bool {
        self.has_deferred.load(Ordering::Acquire) && self.may_tear_down() && self.drop_ready()
    }

    #[cold]
    fn drop_ready(&self) -> bool {
        let mut deferred = self.deferred.lock();
        self.has_deferred.store(false, Ordering::Relaxed);
        let values = std::mem::take(&mut *deferred);
        drop(deferred);
        let (waiting, ready): (Vec<_>, Vec<_>) = values.into_iter().partition(|it| it.would_wait());
        let any_is_ready = !ready.is_empty();
        ready.into_iter().for_each(|value| close_late(&self.driver, value));
        self.defer(waiting);
        any_is_ready
    }
}

/// A value that is dropped by [`DriverState::tear_down`].
pub(crate) struct Guarded<T: Teardown> {
    /// Taken by the drop.
    value: Option<T>,
    state: Arc<DriverState>,
}

impl<T: Teardown> Guarded<T> {
    pub(crate) fn new(state: &Arc<DriverState>, value: T) -> Self {
        Self { value: Some(value), state: state.clone() }
    }

    pub(super) fn driver(&self) -> &Driver {
        &self.state.driver
    }
}

impl<T: Teardown> Deref for Guarded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.value.as_ref().expect("only the drop takes the value")
    }
}

impl<T: Teardown> DerefMut for Guarded<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only the drop takes the value")
    }
}

impl<T: Teardown> Drop for Guarded<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.state.tear_down(value);
        }
    }
}

impl<T: Teardown + fmt::Debug> fmt::Debug for Guarded<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
