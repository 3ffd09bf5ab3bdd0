#![doc = include_str!("../README.md")]

#[macro_use]
mod call;
#[macro_use]
mod handle;

mod attribute;
mod callback;
#[cfg(target_os = "linux")]
mod checkpoint;
#[cfg(target_os = "linux")]
mod checkpoint_guard;
mod closing;
mod context;
mod context_mark;
mod copy;
mod device;
mod driver;
mod drop_hook;
mod error;
mod event;
mod fill_word;
mod fork;
mod graph;
mod graph_node;
mod graph_params;
mod graph_query;
mod graphics;
mod green;
mod host_memory;
#[cfg(target_os = "linux")]
mod ipc;
mod library_file;
mod limit;
mod log;
#[macro_use]
mod memory;
mod module;
pub mod nvjitlink;
pub mod nvrtc;
mod open_captures;
mod peer;
mod pool;
mod processes;
#[cfg(target_os = "linux")]
mod share;
mod stream;
mod sync;
mod tensor_map;
mod version;
mod vmm;
mod word;

pub use attribute::DeviceAttribute;
pub use callback::HostFunction;
#[cfg(target_os = "linux")]
pub use checkpoint::{CheckpointedProcess, LockedProcess, Process, RunningProcess};
pub use context::{Context, ContextFlags, MemoryInfo};
pub use context_mark::ContextMark;
pub use copy::{BatchedCopy, CopyHints, PitchedPtr};
pub use cuda_sys as sys;
pub use device::{ComputeCapability, Device, DeviceId, Uuid};
pub use driver::Driver;
pub use drop_hook::PostponedErrors;
pub use error::{Error, ErrorCode, ErrorKind, Rejected, Result};
pub use event::{Event, EventFlags};
pub use fill_word::FillWord;
pub use graph::{CaptureMode, CaptureStatus, Graph, GraphExec, GraphMemoryCounter};
pub use graph_node::{Condition, Conditional, GraphNode};
pub use graph_params::NodeParams;
pub use graph_query::NodeKind;
pub use graphics::{
    AddressMode, Array, ArrayLayout, ArrayLevel, ArrayRegion, Channel, GlResource, GlTarget,
    Sampler, SurfaceObject, TexelFormat, TextureObject, TextureSource,
};
#[cfg(target_os = "linux")]
pub use graphics::{Dedication, ExternalMapping, ExternalSemaphore, SemaphoreKind};
pub use green::{GreenContext, SmGroup};
pub use host_memory::HostMemory;
#[cfg(target_os = "linux")]
pub use ipc::ImportedMemory;
pub use limit::Limit;
pub use memory::{
    Access, Advice, DeviceMemory, DevicePtr, HandleTypes, HostRegistration, Location,
    ManagedAdvice, ManagedMemory, NumaNode, PinnedFlags, PinnedMemory, PointerInfo, PointerKind,
    RegisterFlags,
};
pub use module::{
    ClusterScheduling, Dim3, Function, FunctionAttribute, LaunchConfig, LaunchFlags, Module,
    Occupancy,
};
pub use peer::Reach;
pub use pool::{MemoryPool, PoolCounter, PoolLimit, PoolProperties, ReusePolicy};
pub use processes::{GpuProcess, ProcessListError};
#[cfg(target_os = "linux")]
pub use share::ShareHandle;
pub use stream::{Stream, StreamFlags, StreamPriority};
pub use tensor_map::{
    Interleave, L2Promotion, Swizzle, TensorLayout, TensorMap, TensorType, TensorWindow,
};
pub use version::Version;
pub use vmm::{Mapping, PhysicalMemory, PhysicalProperties, Reservation};
