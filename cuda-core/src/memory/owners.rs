//! Allocations that own the driver's handles, or parts of pinned slabs.
#![allow(unsafe_code)]

use std::any::TypeId;
use std::sync::Arc;

use cuda_driver::{DeviceMemory, DevicePtr, ManagedMemory, PinnedMemory};
use rustc_hash::FxHashMap;

use super::{Allocation, Extent, FreeWhen, Freed, Owner, Readiness};
use crate::backing::Lease;
use crate::base::{MemoryKind, Mutex, Rank, Result};
use crate::context::Blocking;
use crate::runtime::Stream;

/// Keeps memory valid by existing.
struct Held<T> {
    /// Shared with nobody, so its mutex is never locked: it only makes any value `Sync`.
    _value: std::sync::Mutex<T>,
    host: DevicePtr,
}

fn is_plain<T: 'static>() -> bool {
    let plain =
        [TypeId::of::<DeviceMemory>(), TypeId::of::<ManagedMemory>(), TypeId::of::<PinnedMemory>()];
    plain.contains(&TypeId::of::<T>())
}

impl<T: Send + 'static> Owner for Held<T> {
    fn free_when(&self) -> FreeWhen {
        FreeWhen::Idle
    }

    fn free(self: Arc<Self>, _: Freed<'_>) -> Result<()> {
        Ok(())
    }

    fn blocking(&self) -> Blocking {
        #[cfg(target_os = "linux")]
        if TypeId::of::<T>() == TypeId::of::<cuda_driver::ExternalMapping>() {
            return Blocking::OnDevice;
        }
        if is_plain::<T>() { Blocking::OnDevice } else { Blocking::OnOwnWork }
    }

    fn host_address(&self, _: DevicePtr) -> DevicePtr {
        self.host
    }

    fn is_shared(&self) -> bool {
        !is_plain::<T>()
    }

    /// Anything else, such as an imported tensor, gives its memory back to someone.
    fn admit_discard(&self) -> bool {
        TypeId::of::<T>() == TypeId::of::<ManagedMemory>()
    }
}

/// Leases that allocations own, by address. One owner serves them all, so that an allocation costs
/// no heap allocation.
pub(crate) struct Leases(Mutex<FxHashMap<DevicePtr, Lease>>);

impl Default for Leases {
    fn default() -> Self {
        Self(Mutex::new(Rank::Owner, FxHashMap::default()))
    }
}

impl Owner for Leases {
    fn free_when(&self) -> FreeWhen {
        FreeWhen::AtOnce
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        let lease = self.0.lock().remove(&freed.address());
        if let Some(mut lease) = lease {
            lease.used_by_all(freed.users());
        }
        Ok(())
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        // Only an allocation whose memory had to be leaked leaves a lease.
        self.0.get_mut().drain().for_each(std::mem::forget);
    }
}

impl Allocation {
    /// Memory that lasts as long as `value`, which is dropped once the memory is idle.
    ///
    /// # Safety
    /// As [`Allocation::owned`], with `value` as the owner. The host reaches it at `host`.
    pub(crate) unsafe fn holding(
        stream: &Stream,
        extent: Extent,
        host: DevicePtr,
        readiness: Readiness,
        value: impl Send + 'static,
    ) -> Self {
        let owner = Arc::new(Held { _value: std::sync::Mutex::new(value), host });
        // SAFETY: passed on to the caller.
        unsafe { Self::owned(stream, extent, readiness, owner) }
    }

    pub(crate) fn of_device_memory(stream: &Stream, memory: DeviceMemory) -> Self {
        let address = memory.address();
        let bytes = memory.size();
        let extent = Extent { address, bytes, kind: MemoryKind::Device };
        // SAFETY: the handle owns exactly this memory.
        unsafe { Self::holding(stream.outside(), extent, address, Readiness::Idle, memory) }
    }

    pub(crate) fn of_managed_memory(stream: &Stream, memory: ManagedMemory) -> Self {
        let address = memory.address();
        let bytes = memory.size();
        let extent = Extent { address, bytes, kind: MemoryKind::Managed };
        // SAFETY: the handle owns exactly this memory.
        unsafe { Self::holding(stream.outside(), extent, address, Readiness::Idle, memory) }
    }

    pub(crate) fn of_pinned_memory(stream: &Stream, memory: PinnedMemory) -> Result<Self> {
        // The two addresses differ if the memory is write-combined.
        let host = memory.address();
        let bytes = memory.size();
        let address = memory.context().device_address_of(host)?;
        let extent = Extent { address, bytes, kind: MemoryKind::Pinned };
        // SAFETY: the handle owns exactly this memory, which the device maps by whole pages.
        Ok(unsafe { Self::holding(stream.outside(), extent, host, Readiness::Idle, memory) })
    }

    /// At most `bytes` of a lease, which is idle.
    pub(crate) fn of_lease(
        stream: &Stream,
        lease: Lease,
        bytes: usize,
        owner: &Arc<Leases>,
    ) -> Self {
        let address = lease.address();
        let bytes = bytes.min(lease.bytes());
        owner.0.lock().insert(address, lease);
        let extent = Extent { address, bytes, kind: MemoryKind::Pinned };
        // SAFETY: slabs lease only idle pinned memory, and the owner keeps the lease.
        unsafe { Self::owned(stream.outside(), extent, Readiness::Idle, owner.clone()) }
    }

    /// At most `bytes` of a run of mappings, as device memory.
    #[cfg(target_os = "linux")]
    pub(crate) fn of_mappings(
        stream: &Stream,
        run: crate::backing::MappedRun,
        bytes: usize,
        also_kept: impl Send + 'static,
    ) -> Self {
        let address = run.start();
        let bytes = bytes.min(run.bytes());
        let extent = Extent { address, bytes, kind: MemoryKind::Device };
        // SAFETY: the run keeps that much mapped. Device memory has no Rust references into it for
        // other users of the physical memory to invalidate.
        unsafe {
            Self::holding(stream.outside(), extent, address, Readiness::Idle, (run, also_kept))
        }
    }
}
