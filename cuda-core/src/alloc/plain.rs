//! Resources that call the driver for every allocation.

use std::num::NonZeroUsize;

use cuda_driver::{DeviceMemory, ManagedMemory, PinnedFlags, PinnedMemory};

use crate::base::{MemoryKind, Result, Shortage, Usage};
use crate::context::{DeviceState, Entered};
use crate::memory::{Allocation, MemoryResource};
use crate::runtime::Stream;

const NAME: &str = "a plain allocation";

/// Device memory straight from `cuMemAlloc`, on the stream's device.
///
/// It is slow, and each free waits for the whole device, but every tool and library knows it.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct PlainDevice;

/// Page-locked host memory straight from `cuMemHostAlloc`, which every device may use.
///
/// It is for buffers that live long: each free waits for the whole device.
///
/// ```
/// use cuda_core::{MemoryResource, PlainPinned};
///
/// # let stream = cuda_test_utils::stream();
/// let mut buffer = PlainPinned::new().alloc::<u32>(&stream, 4)?;
/// stream.fill(&mut buffer, 7)?;
/// assert_eq!(buffer.host_slice()?, [7; 4]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone, Copy, Default)]
pub struct PlainPinned {
    flags: PinnedFlags,
}

/// Memory straight from `cuMemAllocManaged`, which migrates between the host and devices.
///
/// Each free waits for the whole device. See [`Stream::prefetch`] for an example.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct PlainManaged;

impl PlainDevice {
    /// The resource, which has no state.
    pub fn new() -> Self {
        Self
    }
}

impl PlainPinned {
    /// The resource, for memory that the host caches as usual.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bypasses the host's caches. Uploads can be faster, but host reads are very slow.
    #[must_use]
    pub fn write_combined(self) -> Self {
        Self { flags: self.flags | PinnedFlags::WRITE_COMBINED }
    }
}

impl PlainManaged {
    /// The resource, which has no state.
    pub fn new() -> Self {
        Self
    }
}

impl MemoryResource for PlainDevice {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        let stream = stream.for_allocation()?;
        let bytes = bytes.get();
        let gpu = stream.gpu();
        let entered = &enter(gpu)?;
        let memory = allocate_device_memory(gpu, entered, bytes)
            .map_err(|error| gpu.explain(entered, error, shortage("cuMemAlloc", bytes)))?;
        Ok(Allocation::of_device_memory(stream, memory).listed_as(NAME))
    }
}

impl MemoryResource for PlainPinned {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        let stream = stream.for_allocation()?;
        let bytes = bytes.get();
        let gpu = stream.gpu();
        let flags = PinnedFlags::PORTABLE | PinnedFlags::DEVICE_MAP;
        let entered = &enter(gpu)?;
        let memory = gpu
            .pin(entered, bytes, |context| {
                PinnedMemory::allocate(context, bytes, self.flags | flags)
            })
            .map_err(|error| {
                gpu.explain_on_host(entered, error, shortage("cuMemHostAlloc", bytes))
            })?;
        Ok(Allocation::of_pinned_memory(stream, memory)?.listed_as(NAME))
    }

    fn kind(&self) -> MemoryKind {
        MemoryKind::Pinned
    }
}

impl MemoryResource for PlainManaged {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        let stream = stream.for_allocation()?;
        let bytes = bytes.get();
        let gpu = stream.gpu();
        let entered = &enter(gpu)?;
        let memory = gpu.call(entered, |context| ManagedMemory::allocate(context, bytes)).map_err(
            |error| gpu.explain_on_host(entered, error, shortage("cuMemAllocManaged", bytes)),
        )?;
        Ok(Allocation::of_managed_memory(stream, memory).listed_as(NAME))
    }

    fn kind(&self) -> MemoryKind {
        MemoryKind::Managed
    }
}

/// The free of such memory waits for the device, so entering alone leaves those that callbacks began.
pub(crate) fn enter(gpu: &DeviceState) -> Result<Entered> {
    gpu.shared().run_deferred();
    gpu.enter()
}

pub(crate) fn allocate_device_memory(
    gpu: &DeviceState,
    entered: &Entered,
    bytes: usize,
) -> Result<DeviceMemory> {
    let allocate = || gpu.call(entered, |context| DeviceMemory::allocate(context, bytes));
    gpu.with_reclaim(entered, bytes, allocate)
}

fn shortage(resource: &'static str, bytes: usize) -> Shortage {
    Shortage { resource, bytes, addresses: bytes, usage: Usage::default() }
}
