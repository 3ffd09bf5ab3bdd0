#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

mod alloc;
mod arena;
mod backing;
mod base;
#[cfg(doctest)]
mod compile_fail;
mod context;
mod ext;
mod fit;
mod graph;
mod memory;
mod ops;
mod runtime;
mod sleep;
mod spill;

pub use alloc::{
    Budget, CapDecided, CapUndecided, CurrentPool, Growth, Metered, MeteredStats, OnPressure,
    PagePool, PagePoolBuilder, PinnedCache, PlainDevice, PlainManaged, PlainPinned, Pool,
    PoolBuilder, Pressure, Registered, Relief, VirtualBuffer, VirtualBufferBuilder,
};
pub use arena::{Arena, ArenaBuilder, GraphPool, GraphPoolBuilder};
pub use base::{
    AddressHolder, Error, ErrorKind, GIB, KIB, MIB, MemoryHolder, MemoryKind, MemoryReport,
    MemoryStats, OutOfMemory, OutOfMemoryCause, Rejected, Result, Usage,
};
pub use bytemuck::{self, Pod};
pub use context::AddressSpace;
pub use cuda_driver::{
    self as driver, Access, AddressMode, Advice, ClusterScheduling, ComputeCapability, CopyHints,
    DeviceAttribute, DeviceId, DevicePtr, Dim3, Driver, FunctionAttribute as KernelAttribute,
    GpuProcess, HandleTypes, Interleave, L2Promotion, Limit, Location, ManagedAdvice, MemoryInfo,
    NodeKind, NumaNode, Occupancy, ReusePolicy, Sampler, StreamPriority, Swizzle, Uuid, Version,
};
#[cfg(feature = "safetensors")]
pub use ext::safetensors;
#[cfg(target_os = "linux")]
pub use ext::share;
pub use ext::{interop, record};
pub use graph::{ChangeableNode, CopyNode, FillNode, Graph, GraphBuilder, LaunchNode, NodeInfo};
pub use memory::{Allocation, Buffer, Deallocate, Frozen, MemoryResource, View, ViewMut};
pub use ops::{
    ArgumentList, Array, ArrayBuilder, ArrayView, ArrayViewMut, CompileError, Compiled, Compiler,
    CopyThreads, DownloadFuture, Flag, Grid, Indirect, Kernel, KernelArgument, KernelArguments,
    Linker, Module, Program, Rows, Surface, Target, TensorArgument, TensorElement, TensorMap,
    TensorMapBuilder, Texel, Texture, TextureBuffer,
};
#[cfg(feature = "compile-cache")]
pub use ops::{CompileCache, CompileCacheStats};
pub use runtime::{Completion, Device, Event, Partition, Stream};
pub use sleep::{HostBackup, Sleep, SleepContents};
pub use spill::{
    Resident, ResidentMut, SpillStats, SpillStore, SpillStoreBuilder, Spillable, Tier,
};
