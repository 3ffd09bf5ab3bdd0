//! What the hook has for one device.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{PoisonError, RwLock};

use cuda_core::driver::sys::{
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationType, CUmemLocation,
    CUmemLocationType,
};
use cuda_core::driver::{self, PhysicalProperties};
use cuda_core::{DeviceAttribute, Driver, Location, MemoryStats, Result, Uuid};
use ferrule_control::Folder;

use crate::memory::{Account, Heap};
use crate::settings::Settings;

pub(crate) struct Gpu {
    pub(crate) device: driver::Device,
    pub(crate) uuid: Uuid,
    pub(crate) account: Account,
    /// `None` if the device has no virtual memory. Its memory is then counted, and left to the driver.
    pub(crate) granularity: Option<usize>,
    can_export: bool,
    has_rdma: bool,
    is_used: AtomicBool,
    reaches_peers: AtomicBool,
    /// It lasts as long as the primary context, and is then leaked.
    heap: RwLock<Option<&'static Heap>>,
}

impl Gpu {
    pub(crate) fn open(
        driver: &Driver,
        ordinal: usize,
        settings: &Settings,
        folder: Option<&Folder>,
    ) -> Result<Self> {
        let device = driver.device(ordinal)?;
        let uuid = device.uuid()?;
        let granularity =
            || PhysicalProperties::new(Location::Device(device.id())).granularity(driver);
        let has_vmm = device.supports(DeviceAttribute::VirtualMemoryManagementSupported)?;
        Ok(Self {
            uuid,
            account: Account::open(uuid, settings, folder)?,
            granularity: has_vmm.then(granularity).transpose()?,
            can_export: device.supports(DeviceAttribute::HandleTypePosixFileDescriptorSupported)?,
            has_rdma: device.supports(DeviceAttribute::GpuDirectRdmaWithCudaVmmSupported)?,
            is_used: AtomicBool::new(false),
            reaches_peers: AtomicBool::new(false),
            heap: RwLock::new(None),
            device,
        })
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.device.id().ordinal()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }

    pub(crate) fn is_used(&self) -> bool {
        self.is_used.load(Acquire)
    }

    pub(crate) fn note_use(&self) {
        self.is_used.store(true, Release);
    }

    /// Whether the program has let its kernels use another device's memory.
    pub(crate) fn reaches_peers(&self) -> bool {
        self.reaches_peers.load(Relaxed)
    }

    pub(crate) fn note_peer_access(&self) {
        self.reaches_peers.store(true, Relaxed);
    }

    pub(crate) fn location(&self) -> CUmemLocation {
        CUmemLocation::new(CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, self.device.as_raw())
    }

    /// Of memory that stands in for `cuMemAlloc`'s, which other processes and network cards can reach.
    pub(crate) fn linear_properties(&self) -> CUmemAllocationProp {
        let mut properties = CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: self.location(),
            ..Default::default()
        };
        if self.can_export {
            properties.requestedHandleTypes =
                CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        properties.allocFlags.gpuDirectRDMACapable = self.has_rdma.into();
        properties
    }

    pub(crate) fn existing_heap(&self) -> Option<&'static Heap> {
        *self.heap.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The primary context must be active.
    pub(crate) fn heap(&'static self) -> Result<&'static Heap> {
        if let Some(heap) = self.existing_heap() {
            return Ok(heap);
        }
        let mut slot = self.heap.write().unwrap_or_else(PoisonError::into_inner);
        match *slot {
            Some(heap) => Ok(heap),
            None => Ok(*slot.insert(Box::leak(Box::new(Heap::open(self)?)))),
        }
    }

    pub(crate) fn take_heap(&self) -> Option<&'static Heap> {
        self.heap.write().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// All that this process holds here, if NVML knows.
    pub(crate) fn own_memory(&self) -> Option<usize> {
        self.device.this_process().ok()??.bytes
    }

    pub(crate) fn stats(&self) -> MemoryStats {
        let mut stats = self.existing_heap().map(|heap| heap.stats(|_| true)).unwrap_or_default();
        let Account { reserved, direct, .. } = &self.account;
        stats.live += direct.now();
        stats.peak_live += direct.peak();
        (stats.reserved, stats.peak_reserved) = (reserved.now(), reserved.peak());
        stats.cap = self.account.cap();
        stats
    }

    pub(crate) fn reset_peaks(&self) {
        self.account.reserved.reset_peak();
        self.account.direct.reset_peak();
        if let Some(heap) = self.existing_heap() {
            heap.reset_peaks(|_| true);
        }
    }
}
