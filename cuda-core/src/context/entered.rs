//! The one way in, for whatever waits, queries, allocates, frees or refuses memory.
//!
//! Each of those takes an [`Entered`], and a device's context is reached only with one. An arena's hit
//! needs none, and work is queued through [`Stream::begin`](crate::Stream::begin).

use std::marker::PhantomData;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, AtomicU64};

use cuda_driver::Context;

use super::{DeviceState, DriverState};
use crate::base::{Error, Result};

/// Shows that this thread may call the driver and wait for other threads: it is in no forked child,
/// where any lock may be held forever, and in no callback, which holds up its stream.
///
/// One stands for one request. Threads that help with it may borrow it.
#[derive(Debug)]
pub(crate) struct Entered {
    /// The count of deferred drops when the request last tried for memory.
    pub(super) drops_seen: AtomicU64,
    pub(super) has_waited_for_drops: AtomicBool,
    _not_send: PhantomData<MutexGuard<'static, ()>>,
}

impl DriverState {
    /// Also completes the drops that callbacks have left, unless they could block.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered> {
        self.driver().check_thread()?;
        let entered = self.enter_unchecked();
        self.run_quick_drops(&entered);
        Ok(entered)
    }

    /// The caller has made the checks of [`DriverState::enter`].
    #[inline]
    pub(super) fn enter_unchecked(&self) -> Entered {
        Entered {
            drops_seen: self.drops.completed().into(),
            has_waited_for_drops: false.into(),
            _not_send: PhantomData,
        }
    }
}

impl DeviceState {
    /// See [`DriverState::enter`].
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered> {
        self.shared().enter()
    }

    /// For calls that cannot disturb a capture, such as those of virtual memory management.
    #[inline]
    pub(crate) fn context(&self, _: &Entered) -> &Context {
        self.raw_context()
    }

    /// Makes calls that wait, query, allocate or free, in relaxed capture mode. Made any other way,
    /// they would fail while another library has a global capture open, and would ruin that capture.
    #[inline]
    pub(crate) fn call<R, E: Into<Error>>(
        &self,
        entered: &Entered,
        calls: impl FnOnce(&Context) -> Result<R, E>,
    ) -> Result<R> {
        self.driver().with_relaxed_capture(|| calls(self.context(entered)))?.map_err(E::into)
    }

    /// Enters, and makes one [`DeviceState::call`].
    #[inline]
    pub(crate) fn enter_and_call<R, E: Into<Error>>(
        &self,
        calls: impl FnOnce(&Context) -> Result<R, E>,
    ) -> Result<R> {
        self.call(&self.enter()?, calls)
    }
}
