//! Keeps waits for a whole context apart from the captures of `cuda-core`.
//!
//! Such a wait ruins every capture in the context. If another thread is ending or editing one just
//! then, the driver crashes. Safe code can wait through either layer, so the guard is in this one.

use std::sync::{Condvar, Mutex, PoisonError};

use cuda_sys::{CUresult, Symbol};

use crate::{Context, Error, Result};

#[derive(Default)]
pub(crate) struct OpenCaptures {
    /// Each capture or wait in progress, with its raw context.
    entries: Mutex<Vec<(usize, Activity)>>,
    wait_ended: Condvar,
}

#[derive(Clone, Copy, PartialEq)]
enum Activity {
    Capture,
    Wait,
}

/// Takes its entry out again.
struct Entered<'a>(&'a Context, Activity);

impl Context {
    /// For `cuda-core`. Waits for the context are refused until `capture` returns. It begins once
    /// those in progress have ended.
    #[doc(hidden)]
    pub fn with_open_capture<R>(&self, capture: impl FnOnce() -> R) -> R {
        let _entered = self.enter_as(Activity::Capture);
        capture()
    }

    /// For `cuda-core`. Runs `wait`, unless a capture is open.
    #[doc(hidden)]
    pub fn without_captures<R>(&self, wait: impl FnOnce() -> R) -> Option<R> {
        self.enter_as(Activity::Wait).map(|_entered| wait())
    }

    /// Refuses `call` as the driver would, but leaves the capture whole.
    pub(crate) fn unless_capturing<R>(
        &self,
        symbol: &'static Symbol,
        call: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let refusal =
            || Err(Error::failed(symbol, CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
        self.without_captures(call).unwrap_or_else(refusal)
    }

    fn entry(&self, activity: Activity) -> (usize, Activity) {
        (self.as_raw().addr(), activity)
    }

    fn enter_as(&self, activity: Activity) -> Option<Entered<'_>> {
        // A forked child may have inherited the lock held. Its driver calls are refused anyway.
        if self.driver().is_forked() {
            return Some(Entered(self, activity));
        }
        let OpenCaptures { entries, wait_ended } = self.driver().open_captures();
        let mut entries = entries.lock().unwrap_or_else(PoisonError::into_inner);
        if activity == Activity::Wait && entries.contains(&self.entry(Activity::Capture)) {
            return None;
        }
        entries.push(self.entry(activity));
        if activity == Activity::Capture {
            drop(wait_ended.wait_while(entries, |all| all.contains(&self.entry(Activity::Wait))));
        }
        Some(Entered(self, activity))
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        let Self(context, activity) = *self;
        if context.driver().is_forked() {
            return;
        }
        let OpenCaptures { entries, wait_ended } = context.driver().open_captures();
        let mut entries = entries.lock().unwrap_or_else(PoisonError::into_inner);
        let ours = entries.iter().position(|&entry| entry == context.entry(activity));
        ours.map(|at| entries.swap_remove(at));
        // Notifying is a system call, even if nobody waits.
        if activity == Activity::Wait && entries.contains(&context.entry(Activity::Capture)) {
            wait_ended.notify_all();
        }
    }
}
