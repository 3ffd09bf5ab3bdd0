//! Host functions that run in stream order.

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_sys::{CUresult, CUstream};

use crate::pool::PendingCallback;
use crate::{Error, Result, Stream};

thread_local! {
    static RUNNING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a host callback, where a driver call may deadlock.
#[inline]
pub(crate) fn is_running() -> bool {
    RUNNING.get()
}

/// Ends a caught panic, even one whose payload panics when dropped.
pub(crate) fn contain(outcome: std::thread::Result<()>) {
    if let Err(payload) = outcome
        && let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload)))
    {
        std::mem::forget(second);
    }
}

struct Queued<F> {
    callback: F,
    pending: Option<PendingCallback>,
}

unsafe extern "system" fn run<F: FnOnce(Result<()>)>(
    _: CUstream,
    status: CUresult,
    data: *mut c_void,
) {
    // SAFETY: `data` is the box that `add_callback` gave up, and the driver calls back once.
    let Queued { callback, pending } = *unsafe { Box::from_raw(data.cast::<Queued<F>>()) };
    // The driver has visited its pools by now.
    drop(pending);
    let status = match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        code => Err(Error::failed(&cuda_sys::symbols::cuStreamAddCallback, code)),
    };
    let outer = RUNNING.replace(true);
    contain(catch_unwind(AssertUnwindSafe(|| callback(status))));
    RUNNING.set(outer);
}

impl Stream {
    /// Runs `callback` on a driver thread after the work queued so far, and before later work.
    ///
    /// It runs exactly once, and is given the error if that work failed. Driver calls made through
    /// this crate from inside it are refused, and a panic goes no further. A stream that is being
    /// captured refuses callbacks.
    pub fn add_callback<F: FnOnce(Result<()>) + Send + 'static>(&self, callback: F) -> Result<()> {
        let pending = self.context().driver().expect_callback();
        let data = Box::into_raw(Box::new(Queued { callback, pending }));
        // SAFETY: `run::<F>` matches `data`, and `F` may move to the driver's thread.
        let queued = unsafe {
            call_on!(self, cuStreamAddCallback(self.as_raw(), Some(run::<F>), data.cast(), 0))
        };
        if queued.is_err() {
            // SAFETY: the driver did not take the box.
            drop(unsafe { Box::from_raw(data) });
        }
        queued
    }
}
