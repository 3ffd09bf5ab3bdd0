use cuda_sys::{
    CUmemAllocationGranularity_flags, CUmemAllocationProp, CUmemAllocationType,
    CUmemGenericAllocationHandle,
};

use crate::handle::{Destroy, Handle};
use crate::{Context, Driver, HandleTypes, Location, Result, Version};

/// Physical memory, which has no address until it is mapped.
///
/// ```
/// use cuda_driver::{Location, PhysicalMemory, PhysicalProperties};
///
/// # let device = cuda_test_utils::device();
/// # let context = device.context();
/// let here = Location::Device(context.device().id());
/// let properties = PhysicalProperties::new(here);
/// let page = properties.granularity(context.driver())?;
/// assert_eq!(PhysicalMemory::create(context, page, &properties)?.size(), page);
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Debug)]
pub struct PhysicalMemory {
    handle: Handle<Physical>,
}

static_assertions::assert_impl_all!(PhysicalMemory: Send, Sync);

#[derive(Debug, Clone, Copy)]
struct Physical {
    raw: CUmemGenericAllocationHandle,
    bytes: usize,
}

impl Destroy for Physical {
    unsafe fn destroy(self, context: &Context) -> Result<()> {
        // SAFETY: the caller owns the handle and never uses it again.
        unsafe { call!(context.driver(), cuMemRelease(self.raw)) }
    }
}

/// What kind of physical memory to create.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct PhysicalProperties {
    location: Location,
    handle_types: HandleTypes,
    gpu_direct_rdma: bool,
    is_tile_pool: bool,
}

impl PhysicalProperties {
    /// Memory at `location`.
    pub fn new(location: Location) -> Self {
        Self {
            location,
            handle_types: HandleTypes::empty(),
            gpu_direct_rdma: false,
            is_tile_pool: false,
        }
    }

    /// Lets the memory be exported in these ways.
    pub fn handle_types(self, handle_types: HandleTypes) -> Self {
        Self { handle_types, ..self }
    }

    /// Lets other PCI devices, such as network cards, reach the memory.
    pub fn gpu_direct_rdma(self) -> Self {
        Self { gpu_direct_rdma: true, ..self }
    }

    /// Makes it memory for [`Stream::map_array`](crate::Stream::map_array), and for no address.
    pub fn tile_pool(self) -> Self {
        Self { is_tile_pool: true, ..self }
    }

    /// Sizes and offsets of such memory are multiples of this many bytes.
    pub fn granularity(&self, driver: &Driver) -> Result<usize> {
        let (mut bytes, raw) = (0, self.as_raw(driver)?);
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: both pointers are valid.
        unsafe { call!(driver, cuMemGetAllocationGranularity(&mut bytes, &raw, minimum))? };
        Ok(bytes)
    }

    fn as_raw(&self, driver: &Driver) -> Result<CUmemAllocationProp> {
        match self.location {
            Location::Device(_) => {}
            Location::Host => {
                driver.require("host virtual memory without a NUMA node", Version::new(13, 0))?;
            }
            Location::HostNuma(_) => driver.require("host virtual memory", Version::new(12, 2))?,
        }
        let mut raw = CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: self.handle_types.as_raw(),
            location: self.location.as_raw(),
            ..Default::default()
        };
        raw.allocFlags.gpuDirectRDMACapable = self.gpu_direct_rdma.into();
        if self.is_tile_pool {
            raw.allocFlags.usage = cuda_sys::CU_MEM_CREATE_USAGE_TILE_POOL as _;
        }
        Ok(raw)
    }
}

impl PhysicalMemory {
    /// Tells a checking driver, such as the simulator, that no kernel may touch this memory. No call
    /// of the real driver can say that without making such a kernel fault.
    #[doc(hidden)]
    pub fn annotate_as_placeholder(&self, is_placeholder: bool) {
        if let Some(watcher) = self.handle.context().driver().placeholder_watcher() {
            watcher(self.handle.raw().raw, is_placeholder);
        }
    }

    handle_methods!();

    /// Creates `bytes`, a multiple of the granularity.
    pub fn create(
        context: &Context,
        bytes: usize,
        properties: &PhysicalProperties,
    ) -> Result<Self> {
        let (mut raw, properties) = (0, properties.as_raw(context.driver())?);
        // SAFETY: both pointers are valid, and the handle is ours alone.
        unsafe {
            call!(context.driver(), cuMemCreate(&mut raw, bytes, &properties, 0))?;
            Ok(Self::from_raw(context, raw, bytes))
        }
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.handle.raw().bytes
    }

    /// The raw handle, which stays owned by `self`.
    pub fn as_raw(&self) -> CUmemGenericAllocationHandle {
        self.handle.raw().raw
    }

    /// Gives up ownership. The caller releases the raw handle.
    pub fn into_raw(mut self) -> CUmemGenericAllocationHandle {
        self.handle.disown().raw
    }

    /// Takes ownership of a raw handle. With the wrong size, it cannot be mapped.
    ///
    /// # Safety
    /// `raw` is live in `context`'s driver, and nothing else will release it.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUmemGenericAllocationHandle,
        bytes: usize,
    ) -> Self {
        // SAFETY: the caller's promise is the same.
        Self { handle: unsafe { Handle::owned(context, Physical { raw, bytes }) } }
    }
}
