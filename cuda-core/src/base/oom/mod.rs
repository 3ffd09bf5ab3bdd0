//! The data of an out-of-memory error.

mod holder;
mod memory_report;
mod processes;
mod report;
mod verdict;

use std::sync::Arc;

pub use holder::{AddressHolder, Holder, MemoryHolder, Site};
pub use memory_report::MemoryReport;
pub(crate) use processes::OtherProcesses;
pub use report::OutOfMemory;
use report::Size;
pub use verdict::OutOfMemoryCause;
pub(crate) use verdict::{Evidence, Refuser};

use super::Error;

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

/// The figures of an arena, a pool or the driver's graph memory, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// In buffers. An arena rounds each up to 256 bytes.
    pub live: usize,
    /// The most that `live` has been since the peaks were reset. In an arena with several streams it
    /// is never too low, and is too high by at most 1/32 and 1 MiB.
    pub peak_live: usize,
    /// Memory taken, in use or not. This is what an arena's cap limits, together with the weights
    /// and graphs' temporaries that share it.
    pub reserved: usize,
    /// The most that `reserved` has been since the peaks were reset.
    pub peak_reserved: usize,
    /// Reserved addresses, with or without memory. For a pool it is an estimate, and it is zero for
    /// the driver's default pool and graph memory.
    pub address_space: usize,
    /// The cap, if there is one.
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

impl Shortage {
    /// A request for `bytes` of memory, to a resource that holds `usage`.
    pub(crate) fn of_memory(resource: &'static str, bytes: usize, usage: Usage) -> Self {
        Self { resource, bytes, addresses: 0, usage }
    }

    /// A request for addresses alone.
    pub(crate) fn of_addresses(resource: &'static str, addresses: usize) -> Self {
        Self { resource, bytes: 0, addresses, usage: Usage::default() }
    }

    /// The error for a request that a budget rules out, where no device is involved.
    pub(crate) fn over_budget(self, verdict: BudgetVerdict) -> Error {
        let evidence = Evidence {
            shortage: self,
            refuser: Refuser::Budget,
            device: None,
            addresses_left: None,
        };
        verdict.apply(OutOfMemory::new(&evidence, Vec::new())).into()
    }
}

/// Which budget refused a request, and why.
pub(crate) struct BudgetVerdict {
    pub(crate) cause: OutOfMemoryCause,
    pub(crate) label: Option<Arc<str>>,
    /// What a wait was for, by the label of the budget that it was taken from.
    pub(crate) holders: Vec<(Option<Arc<str>>, usize)>,
    /// Whether it is one job's reservation, which only that job can make room in.
    pub(crate) is_reservation: bool,
}

impl BudgetVerdict {
    pub(crate) fn apply(self, report: OutOfMemory) -> OutOfMemory {
        let Self { cause, label: budget, holders: awaited, is_reservation } = self;
        OutOfMemory { cause, budget, awaited, is_reservation, ..report }
    }
}
