//! Driver calls that take device memory for themselves: launches, graphs, modules, streams.

use std::time::Duration;

use super::{Gpu, wait_for_all};
use crate::base::{Error, ErrorKind, Result, Shortage, Usage, holds_lock};

/// The longest wait for work that still uses freed memory. That work may be waiting for the caller.
const PATIENCE: Duration = Duration::from_secs(5);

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

impl Gpu {
    /// Makes a call that may take device memory, and [recovers](Gpu::recover) if there is too little.
    pub(crate) fn with_recovery<R, E: Into<Error>>(
        &self,
        need: Need,
        mut call: impl FnMut() -> Result<R, E>,
    ) -> Result<R> {
        let mut call = || self.with_relaxed_capture(&mut call);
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
        self.with_relaxed_capture(|| {
            for patience in [Duration::ZERO, PATIENCE] {
                wait_for_all(self.work_on_freed_memory(), patience);
                if !self.reclaim(0) {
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
            Err(self.explain(error, shortage))
        })
    }
}
