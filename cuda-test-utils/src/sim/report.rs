//! What a machine has to say about the code that ran on it.

use std::fmt;
use std::ops::Range;

/// A kind of fault that the real driver lets pass, or that crashes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FindingKind {
    /// Two accesses to the same bytes, one of them a write, with no order between them. Also a
    /// use that is not ordered after its stream-ordered allocation.
    Race,
    /// A use that is not ordered before the free of its memory.
    UseAfterFree,
    /// Memory was unmapped before the host had seen the work on it finish.
    UnmapUnderPendingWork,
    /// Work touched memory that is not allocated, or that its device may not reach.
    IllegalAccess,
    /// A kernel, or another library's call, touched elements of a virtual buffer that are not
    /// committed. On a GPU they all share one chunk, and overwrite each other.
    Uncommitted,
    /// A pool was destroyed before its last free was seen to run. This can crash the real driver.
    PoolDestroyedWithFreeQueued,
    /// A pool was destroyed while a stream that has used it held a free, behind another thread's
    /// wait, a callback, or a destroyed stream's work. The real driver can then use freed memory.
    PoolTeardownRace,
    /// A graph has a loop that is not ordered with another conditional node. On a GPU, that can lose
    /// the context.
    LoopBesideCondition,
    /// A handle was used after it was destroyed, or never existed.
    InvalidHandle,
    /// The driver was called from a host function or from a forked child.
    ForbiddenCall,
    /// A call waited for a held stream for longer than the machine's patience.
    Deadlock,
    /// A call, option or kernel that the simulator has no model of. It was refused.
    Unmodelled,
    /// A registered kernel, or the simulator itself, panicked.
    Panic,
}

/// One fault that a machine noticed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What went wrong.
    pub kind: FindingKind,
    /// The device addresses concerned, if it is about memory.
    pub range: Option<Range<u64>>,
    /// The calls, kernels and streams involved. Streams go by their `cuStreamGetId`.
    pub message: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)?;
        match &self.range {
            Some(Range { start, end }) => write!(f, " ({} bytes at {start:#x})", end - start),
            None => Ok(()),
        }
    }
}

/// A kind of object that the program must give back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LeakKind {
    /// A created context, or a primary context that is still retained.
    Context,
    /// A stream.
    Stream,
    /// An event.
    Event,
    /// A loaded module.
    Module,
    /// Memory from `cuMemAlloc`, or from a graph's allocation node.
    DeviceMemory,
    /// Memory from `cuMemHostAlloc`.
    PinnedMemory,
    /// Host memory that is still registered.
    RegisteredMemory,
    /// Memory from `cuMemAllocManaged`.
    ManagedMemory,
    /// Another process's allocation.
    ImportedMemory,
    /// A created or imported pool. Default pools never count.
    Pool,
    /// An allocation from a pool.
    PoolAllocation,
    /// A reserved address range.
    Reservation,
    /// A handle to physical memory.
    PhysicalMemory,
    /// A mapping of physical memory.
    Mapping,
    /// A descriptor that the machine exported, or a copy of one, still open in this process.
    Descriptor,
    /// A capture that was never ended.
    Capture,
    /// A graph.
    Graph,
    /// An instantiated graph.
    GraphExec,
    /// A green context.
    GreenContext,
    /// An array, with its mipmaps.
    Array,
    /// A texture or surface object.
    Texture,
    /// Imported external memory or an imported semaphore, or a registered OpenGL object.
    Interop,
}

/// An object that has not been given back.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leak {
    /// What it is.
    pub kind: LeakKind,
    /// Its address, raw handle or descriptor.
    pub handle: u64,
    /// Its size, or 0 if it has none.
    pub bytes: usize,
}

impl fmt::Display for Leak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:#x}", self.kind, self.handle)?;
        if self.bytes > 0 { write!(f, " of {} bytes", self.bytes) } else { Ok(()) }
    }
}

/// What a machine has handed out at one moment. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Physical memory in use on all devices, with what pools hold idle.
    pub device_memory: usize,
    /// Host memory that is pinned: allocated, registered, pooled or behind virtual memory.
    pub pinned_memory: usize,
    /// Managed memory.
    pub managed_memory: usize,
    /// Address space reserved.
    pub address_space: usize,
    /// The address space that may be reserved in all.
    pub address_space_budget: usize,
    /// How many default pools have been brought into being.
    pub default_pools: usize,
    pub(crate) live: std::collections::BTreeMap<LeakKind, usize>,
}

impl Usage {
    /// How many objects of one kind exist.
    pub fn live(&self, kind: LeakKind) -> usize {
        self.live.get(&kind).copied().unwrap_or(0)
    }
}
