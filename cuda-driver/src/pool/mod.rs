//! The driver's stream-ordered memory pools.

mod attributes;
mod gate;
mod properties;

use std::ptr::null_mut;

use cuda_sys::CUmemoryPool;

pub use attributes::{PoolCounter, ReusePolicy};
pub(crate) use gate::{Gate, PendingCallback, Stay};
pub use properties::{PoolLimit, PoolProperties};

use crate::handle::Handle;
use crate::{Access, Context, DevicePtr, Location, Result, Stream};

/// A pool from which streams allocate.
///
/// Destroy it only after the streams that hold its frees have been synchronised. Otherwise a later
/// pool's destruction can crash or hang the driver. So can destroying it while another thread waits
/// for a stream that has used it, or as a callback comes due there: see [`MemoryPool::retire`].
///
/// ```
/// use cuda_driver::{Location, MemoryPool, PoolCounter, PoolLimit, PoolProperties};
///
/// # let device = cuda_test_utils::device();
/// # let context = device.context();
/// # let flags = cuda_driver::StreamFlags::NON_BLOCKING;
/// # let stream = cuda_driver::Stream::create(context, flags, Default::default())?;
/// # if context.driver().version() < PoolLimit::SINCE { return Ok(()) }
/// let limit = PoolLimit::Bytes(std::num::NonZeroUsize::new(64 << 20).unwrap());
/// let properties = PoolProperties::new(Location::Device(context.device().id()), limit);
/// let pool = MemoryPool::create(context, &properties)?;
/// let address = stream.allocate_from(&pool, 4096)?;
/// assert_eq!(pool.counter(PoolCounter::Used)?, 4096);
/// // SAFETY: the address came from a pool, and nothing uses it again.
/// unsafe { stream.free(address)? };
/// stream.synchronize()?;
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Debug)]
pub struct MemoryPool {
    handle: Handle<CUmemoryPool>,
}

destroyed_by!(CUmemoryPool, cuMemPoolDestroy);
static_assertions::assert_impl_all!(MemoryPool: Send, Sync);

impl MemoryPool {
    handle_methods!(CUmemoryPool);

    /// A new pool. It reserves address space at once: see [`PoolLimit`].
    pub fn create(context: &Context, properties: &PoolProperties) -> Result<Self> {
        let properties = properties.as_raw(context.driver())?;
        context.driver().destroy_due_pools();
        let mut raw = null_mut();
        // SAFETY: both pointers are valid, and the pool is ours alone.
        unsafe {
            call_in!(context, cuMemPoolCreate(&mut raw, &properties))?;
            Ok(Self::from_raw(context, raw))
        }
    }

    /// Returns idle memory to the system, until no more than `keep` bytes are reserved.
    pub fn trim_to(&self, keep: usize) -> Result<()> {
        // SAFETY: the pool is live.
        unsafe { call_in!(self.context(), cuMemPoolTrimTo(self.as_raw(), keep)) }
    }

    /// Sets what `location` may do with the pool's memory, allocated or yet to be.
    pub fn set_access(&self, location: Location, access: Access) -> Result<()> {
        let descriptor = access.descriptor(location);
        // SAFETY: the pool is live, and the list holds one item.
        unsafe { call_in!(self.context(), cuMemPoolSetAccess(self.as_raw(), &descriptor, 1)) }
    }

    /// What `location` may do with the pool's memory.
    pub fn access(&self, location: Location) -> Result<Access> {
        let (mut flags, mut location) = (cuda_sys::CUmemAccess_flags(0), location.as_raw());
        // SAFETY: the pool is live and both pointers are valid.
        unsafe {
            call_in!(self.context(), cuMemPoolGetAccess(&mut flags, self.as_raw(), &mut location))?;
        }
        Ok(Access::from_raw(flags))
    }
}

impl Context {
    /// The device's default pool, which is never destroyed.
    ///
    /// The first lookup reserves twice the device's memory in address space, forever.
    pub fn default_pool(&self) -> Result<MemoryPool> {
        let mut raw = null_mut();
        // SAFETY: `raw` is writable, and the default pool lives as long as the driver.
        unsafe {
            call_in!(self, cuDeviceGetDefaultMemPool(&mut raw, self.device().as_raw()))?;
            Ok(MemoryPool::borrow_raw(self, raw))
        }
    }

    /// The pool that `cuMemAllocAsync` uses on this device. If none was set, this costs what
    /// [`Context::default_pool`] costs.
    ///
    /// # Safety
    /// Whoever owns that pool keeps it alive as long as the result.
    pub unsafe fn current_pool(&self) -> Result<MemoryPool> {
        let mut raw = null_mut();
        // SAFETY: `raw` is writable, and the caller vouches for the pool's life.
        unsafe {
            call_in!(self, cuDeviceGetMemPool(&mut raw, self.device().as_raw()))?;
            Ok(MemoryPool::borrow_raw(self, raw))
        }
    }

    /// Makes `pool` the one that `cuMemAllocAsync` uses on this device, for the whole process,
    /// until another is set or it is destroyed.
    pub fn set_current_pool(&self, pool: &MemoryPool) -> Result<()> {
        self.check_driver_of(pool.context())?;
        // SAFETY: the pool is live, in this driver.
        unsafe { call_in!(self, cuDeviceSetMemPool(self.device().as_raw(), pool.as_raw())) }
    }
}

impl Stream {
    /// Allocates memory that work queued on this stream from now on may use.
    /// The caller gives it back with [`Stream::free`].
    #[inline]
    pub fn allocate_from(&self, pool: &MemoryPool, bytes: usize) -> Result<DevicePtr> {
        self.context().check_driver_of(pool.context())?;
        self.unscoped(
            #[inline(always)]
            move || {
                let mut raw = 0;
                // SAFETY: both handles are live, in one driver, and `raw` is writable.
                unsafe {
                    call!(
                        self.context().driver(),
                        cuMemAllocFromPoolAsync(&mut raw, bytes, pool.as_raw(), self.as_raw())
                    )?;
                }
                Ok(DevicePtr::from_raw(raw))
            },
        )
    }

    /// Like [`Stream::allocate_from`], from the device's current pool. In a capture it adds an
    /// allocation node. Either may cost what [`Context::default_pool`] costs.
    pub fn allocate_from_current_pool(&self, bytes: usize) -> Result<DevicePtr> {
        let mut raw = 0;
        // SAFETY: the stream is live and `raw` is writable.
        unsafe { call_on!(self, cuMemAllocAsync(&mut raw, bytes, self.as_raw()))? };
        Ok(DevicePtr::from_raw(raw))
    }

    /// Queues the return of memory to its pool.
    ///
    /// # Safety
    /// The caller owns the allocation at `address`, and this stream is ordered after every use of
    /// it. The stream is synchronised before the pool is destroyed. If other threads or callbacks
    /// may be active by then, the pool is [retired](MemoryPool::retire).
    #[inline]
    pub unsafe fn free(&self, address: DevicePtr) -> Result<()> {
        self.unscoped(
            #[inline(always)]
            // SAFETY: the caller owns the allocation.
            move || unsafe {
                call!(self.context().driver(), cuMemFreeAsync(address.as_raw(), self.as_raw()))
            },
        )
    }
}
