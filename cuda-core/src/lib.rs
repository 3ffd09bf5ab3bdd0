#![doc = include_str!("../README.md")]

mod allocation;
mod arena;
mod buffer;
mod compile;
#[cfg(doctest)]
mod compile_fail;
mod device;
mod error;
mod gpu;
mod graph;
pub mod interop;
mod kernel;
mod oom;
mod order;
mod pool;
pub mod record;
mod relaxed;
mod resource;
#[cfg(target_os = "linux")]
pub mod share;
mod sort;
mod spare;
mod stream;
mod sync;
mod transfer;
mod vmm;

pub use allocation::{Allocation, Deallocate, MemoryKind};
pub use arena::{Arena, ArenaBuilder, ArenaStats, SleepContents};
pub use buffer::{Buffer, View, ViewMut};
pub use bytemuck::{self, Pod};
pub use compile::{CompileError, Compiled, Compiler, Program, Target};
pub use cuda_driver::{
    self as driver, Access, Advice, ComputeCapability, DeviceAttribute, DeviceId, DevicePtr, Dim3,
    Driver, FunctionAttribute as KernelAttribute, HandleTypes, Location, MemoryInfo, NumaNode,
    Occupancy, ReusePolicy, StreamPriority, Uuid, Version,
};
pub use device::Device;
pub use error::{Error, ErrorKind, Result};
pub use graph::{Graph, GraphBuilder, GraphMemory};
pub use kernel::{ArgumentList, Grid, Indirect, Kernel, KernelArgument, KernelArguments, Module};
pub use oom::{AddressHolder, AddressSpace, OutOfMemory, OutOfMemoryCause, Usage};
pub use pool::{CapDecided, CapUndecided, CurrentPool, Pool, PoolBuilder, PoolStats};
pub use resource::{
    Budget, MemoryResource, Metered, MeteredStats, OnPressure, PlainDevice, PlainManaged,
    PlainPinned, Pressure, Registered, Rejected, Relief,
};
pub use stream::{Completion, Event, Stream};
pub use transfer::{PinnedCache, Rows};
pub use vmm::{Growth, PagePool, PagePoolBuilder, VirtualBuffer, VirtualBufferBuilder};

/// Bytes in a kibibyte.
pub const KIB: usize = 1 << 10;
/// Bytes in a mebibyte.
pub const MIB: usize = 1 << 20;
/// Bytes in a gibibyte.
pub const GIB: usize = 1 << 30;
