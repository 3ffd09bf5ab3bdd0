//! Calls that may find the device full. They free what is idle, and try again.

use std::time::Duration;

use cuda_driver::Context;

use super::{DeviceState, Entered, PATIENCE, wait_for_all};
use crate::base::{Error, ErrorKind, Result, Shortage, Usage, holds_lock};

/// What a call takes device memory for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Need {
    /// Such as "a launch".
    pub(crate) purpose: &'static str,
    /// An estimate for the error, or zero if the driver alone knows.
    pub(crate) bytes: usize,
}

impl Need {
    pub(crate) const fn unknown(purpose: &'static str) -> Self {
        Self { purpose, bytes: 0 }
    }
}

impl DeviceState {
    /// For a resource's call that takes about `bytes`. The resource explains a failure. Hold no lock.
    pub(crate) fn with_reclaim<R>(
        &self,
        entered: &Entered,
        bytes: usize,
        mut call: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        let is_short = |outcome: &Result<R>| {
            outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        };
        let mut outcome = call();
        if is_short(&outcome) && self.reclaim(entered, bytes) {
            outcome = call();
        }
        if is_short(&outcome) && self.shared().await_drops(entered, Duration::MAX) {
            self.reclaim(entered, bytes);
            outcome = call();
        }
        outcome
    }

    /// Enters, and makes a call in which the driver takes device memory for itself, as for a graph, a
    /// module or a stream. It [recovers](DeviceState::recover) if there is too little.
    pub(crate) fn with_recovery<R, E: Into<Error>>(
        &self,
        need: Need,
        mut call: impl FnMut(&Context) -> Result<R, E>,
    ) -> Result<R> {
        let entered = self.enter()?;
        let mut call = || self.call(&entered, &mut call);
        call().or_else(|error| self.recover(error, need, &mut call))
    }

    /// If `error` is the driver's lack of memory, frees idle memory and makes the call again: first
    /// with what is idle now, then with what queued work was still using. A failure is explained.
    #[cold]
    #[inline(never)]
    pub(crate) fn recover<R>(
        &self,
        error: Error,
        need: Need,
        call: &mut dyn FnMut() -> Result<R>,
    ) -> Result<R> {
        if !error.is_unexplained_shortage() || holds_lock() {
            return Err(error);
        }
        let entered = &self.enter()?;
        self.call(entered, |_| {
            for patience in [Duration::ZERO, PATIENCE] {
                let has_dropped =
                    !patience.is_zero() && self.shared().await_drops(entered, patience);
                wait_for_all(entered, self.work_on_freed_memory(), patience);
                if !self.reclaim(entered, 0) && !has_dropped {
                    continue;
                }
                match call() {
                    Err(again) if again.is_unexplained_shortage() => {}
                    // The first failure has ruined the capture that it was in.
                    Err(again) if again.kind() == ErrorKind::Capture => break,
                    outcome => return outcome,
                }
            }
            let shortage = Shortage::of_memory(need.purpose, need.bytes, Usage::default());
            Err(self.explain(entered, error, shortage))
        })
    }
}
