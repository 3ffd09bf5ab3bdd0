//! The one way in which anything that holds a driver's handles is dropped.
//!
//! | Where the drop happens | What is done |
//! |---|---|
//! | In a forked child | Nothing: the value is forgotten |
//! | On the driver's thread, under a lock of ours, or if it is slow and inside a quick drop | The value joins a [queue](super::drop_queue) |
//! | Where it would wait behind a [flag](super::flag_holds) | Likewise |
//! | Anywhere else | It is dropped, in relaxed capture mode if it needs that |

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cuda_driver::Driver;

use super::drop_queue::is_in_quick_drop;
use super::{DriverState, Entered, Ticket};
use crate::base::{holds_leaf_lock, holds_lock};

/// What a drop waits for, which decides whether a flag can hold it up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Blocking {
    /// Its [pending work](Teardown::pending_work), if any.
    OnOwnWork,
    /// That, and then the whole device, inside the driver.
    OnDevice,
    /// It is never left for a flag, since another process may free the memory once the drop returns.
    AsPromised,
}

/// A value whose drop calls the driver.
pub(crate) trait Teardown: Send + 'static {
    /// Whether the drop may wait, query or free, which ruins another library's global capture
    /// unless the thread is in relaxed mode.
    const DISTURBS_CAPTURES: bool = true;

    /// Queued work that the drop would wait for. A deferred drop is left until that has finished.
    fn pending_work(&self, _: &Entered) -> Option<Ticket> {
        None
    }

    fn blocking(&self) -> Blocking {
        Blocking::OnOwnWork
    }

    /// Whether anything else would hold the drop up now. It is then asked again later.
    fn is_held_up(&self, _: &Entered) -> bool {
        false
    }

    /// Whether the drop may block even then, or runs the user's code. The driver waits for the whole
    /// device to free plain memory, for one.
    fn is_slow(&self) -> bool {
        true
    }

    /// Whether a request that is short of memory should wait for its pending work.
    fn frees_memory(&self) -> bool {
        true
    }
}

impl DriverState {
    /// Whether this thread may drop a [`Teardown`] value now.
    #[inline]
    pub(crate) fn may_tear_down(&self) -> bool {
        !(self.driver().is_forked() || self.driver().is_in_callback() || holds_lock())
    }

    pub(crate) fn tear_down<T: Teardown>(self: &Arc<Self>, value: T) {
        debug_assert!(!holds_leaf_lock(), "a release build would drop this under the lock");
        if self.driver().is_forked() {
            std::mem::forget(value);
        } else if !self.may_tear_down()
            || (is_in_quick_drop() && value.is_slow())
            || (self.may_have_flag_holds() && self.would_wait_for_flag(&value))
        {
            self.postpone(value);
        } else if T::DISTURBS_CAPTURES {
            // If the mode cannot be set, the value goes with the closure, and reports its own errors.
            _ = self.driver().with_relaxed_capture(|| drop(value));
        }
    }

    /// To find out, it waits for the pending work that no flag holds, as the drop would.
    #[cold]
    fn would_wait_for_flag(&self, value: &impl Teardown) -> bool {
        let entered = &self.enter_unchecked();
        if value.blocking() == Blocking::AsPromised {
            return false;
        }
        while let Some(work) = value.pending_work(entered) {
            if work.is_held_by_flag() {
                return true;
            }
            if work.wait(entered).is_err() {
                break;
            }
        }
        value.blocking() == Blocking::OnDevice && self.has_flag_hold(entered)
    }
}

/// A value that may be dropped anywhere, since [`DriverState::tear_down`] defers that if it must.
pub(crate) struct DeferredDrop<T: Teardown> {
    /// Taken by the drop.
    value: Option<T>,
    state: Arc<DriverState>,
}

impl<T: Teardown> DeferredDrop<T> {
    pub(crate) fn new(state: &Arc<DriverState>, value: T) -> Self {
        Self { value: Some(value), state: state.clone() }
    }

    pub(super) fn driver(&self) -> &Driver {
        self.state.driver()
    }
}

impl<T: Teardown> Deref for DeferredDrop<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.value.as_ref().expect("only the drop takes the value")
    }
}

impl<T: Teardown> DerefMut for DeferredDrop<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only the drop takes the value")
    }
}

impl<T: Teardown> Drop for DeferredDrop<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.state.tear_down(value);
        }
    }
}

impl<T: Teardown + fmt::Debug> fmt::Debug for DeferredDrop<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
