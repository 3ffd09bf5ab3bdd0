//! Out-of-memory errors that explain themselves.

mod ledger;
mod probe;
mod report;
mod verdict;

use std::sync::Arc;

use cuda_driver::Location;
pub use ledger::AddressHolder;
pub(crate) use ledger::{Ledger, LedgerEntry};
pub use probe::AddressSpace;
pub use report::OutOfMemory;
pub(crate) use report::Size;
pub use verdict::OutOfMemoryCause;
use verdict::{Evidence, Refuser};

use crate::gpu::Gpu;
use crate::{Device, Error, ErrorKind, Result};

/// What a resource holds, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// In buffers.
    pub live: usize,
    /// Freed, on streams that have yet to reach the free.
    pub awaiting_free: usize,
    /// Held for reuse.
    pub cached: usize,
    /// The most that it may hold.
    pub cap: Option<usize>,
}

/// A request that could not be met, as its resource saw it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shortage {
    /// Such as "the arena".
    pub(crate) resource: &'static str,
    /// The memory asked for.
    pub(crate) bytes: usize,
    /// The address space that the failed call would have reserved.
    pub(crate) addresses: usize,
    pub(crate) usage: Usage,
}

impl Device {
    /// Calls `hook` with each diagnosis on this device, in place of any earlier hook.
    ///
    /// It runs on the failing thread, before the error is returned, and is for logging: it must not
    /// allocate or free GPU memory. To make room, use [`OnPressure`](crate::OnPressure).
    pub fn on_out_of_memory(&self, hook: impl Fn(&OutOfMemory) + Send + Sync + 'static) {
        if !self.driver().is_forked() {
            self.gpu().ledger().set_hook(Arc::new(hook));
        }
    }
}

impl Gpu {
    /// The error for a request that the resource's own cap rules out.
    #[cold]
    pub(crate) fn over_cap(&self, shortage: Shortage) -> Error {
        self.diagnose(shortage, Refuser::Cap)
    }

    /// The error for a request that a budget rules out.
    #[cold]
    pub(crate) fn over_budget(&self, shortage: Shortage) -> Error {
        self.diagnose(shortage, Refuser::Budget)
    }

    /// The error for a request that all of `location`'s memory could not meet.
    #[cold]
    pub(crate) fn too_large(&self, shortage: Shortage, location: Location) -> Error {
        let on_device = matches!(location, Location::Device(_));
        let refuser = if on_device { Refuser::Device } else { Refuser::Host };
        self.diagnose(Shortage { addresses: 0, ..shortage }, refuser)
    }

    /// Adds the diagnosis to the driver's out-of-memory error. Other errors pass unchanged.
    #[cold]
    pub(crate) fn explain(&self, error: impl Into<Error>, shortage: Shortage) -> Error {
        self.explain_as(error.into(), shortage, Refuser::Device)
    }

    /// Like [`Gpu::explain`], for memory that the host backs.
    #[cold]
    pub(crate) fn explain_on_host(&self, error: impl Into<Error>, shortage: Shortage) -> Error {
        self.explain_as(error.into(), shortage, Refuser::Host)
    }

    fn explain_as(&self, error: Error, shortage: Shortage, refuser: Refuser) -> Error {
        if error.kind() == ErrorKind::OutOfMemory && error.driver().is_some() {
            return self.diagnose(shortage, refuser);
        }
        error
    }

    /// Makes a call that reserves `addresses`. Pools whose teardown is pending hold theirs until
    /// the context is drained, so a shortage gets one drain and one more try.
    pub(crate) fn reserve_addresses<T>(
        &self,
        resource: &'static str,
        addresses: usize,
        call: impl Fn() -> cuda_driver::Result<T>,
    ) -> Result<T> {
        let outcome = call().or_else(|first| {
            let short = first.kind() == cuda_driver::ErrorKind::OutOfMemory;
            if !(short && self.drain().unwrap_or(false)) {
                return Err(first);
            }
            self.ledger().await_dropped_pools(self.driver());
            call()
        });
        let shortage = Shortage { resource, bytes: 0, addresses, usage: Usage::default() };
        outcome.map_err(|error| self.explain(error, shortage))
    }

    fn diagnose(&self, shortage: Shortage, refuser: Refuser) -> Error {
        let evidence = Evidence {
            shortage,
            refuser,
            device: self.context().memory_info().ok(),
            addresses_left: match refuser {
                Refuser::Cap | Refuser::Budget => None,
                Refuser::Device | Refuser::Host => self.addresses_short_of(shortage.addresses),
            },
        };
        let mut report = OutOfMemory::new(&evidence, self.ledger().holders());
        report.holders = self.recorder().largest_holders();
        self.ledger().call_hook(&report);
        report.into()
    }
}

impl Shortage {
    /// Like [`Gpu::over_budget`], where no device is involved.
    pub(crate) fn over_budget(self) -> Error {
        let evidence = Evidence {
            shortage: self,
            refuser: Refuser::Budget,
            device: None,
            addresses_left: None,
        };
        OutOfMemory::new(&evidence, Vec::new()).into()
    }
}
