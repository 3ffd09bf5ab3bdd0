//! The resource behind [`Stream::alloc`].

use std::num::NonZeroUsize;

use bytemuck::Pod;
use cuda_driver::DeviceAttribute;

use super::{PlainDevice, Pool};
use crate::arena::{Arena, HeapSlot};
use crate::base::{Error, ErrorKind, MemoryKind, Result, Usage};
use crate::graph::capture::Temporaries;
use crate::memory::{Allocation, Buffer, MemoryResource};
use crate::runtime::{Device, Stream};

/// The best resource that a device supports.
pub(crate) enum DefaultResource {
    Arena(Arena),
    Fallback(Box<dyn MemoryResource>),
}

impl DefaultResource {
    fn choose(device: &Device) -> Result<Self> {
        if device.supports(DeviceAttribute::VirtualMemoryManagementSupported)? {
            return Arena::for_device(device).map(Self::Arena);
        }
        if device.supports(DeviceAttribute::MemoryPoolsSupported)? {
            match Pool::owned_by(device.gpu(), device.context().device().total_memory()?) {
                // Plain allocations need no more addresses than they use.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                pool => return Ok(Self::Fallback(Box::new(pool?))),
            }
        }
        Ok(Self::Fallback(Box::new(PlainDevice::new())))
    }
}

impl Device {
    #[inline]
    fn default_resource(&self) -> Result<&DefaultResource> {
        self.made_at_first_use()
            .default_resource
            .get()
            .map_or_else(|| self.choose_default_resource(), Ok)
    }

    #[cold]
    fn choose_default_resource(&self) -> Result<&DefaultResource> {
        let resource = DefaultResource::choose(self)?;
        Ok(self.made_at_first_use().default_resource.get_or_init(|| resource))
    }

    #[cold]
    #[inline(never)]
    fn allocate_slowly(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        match self.default_resource()? {
            DefaultResource::Arena(arena) => {
                let allocation = arena.allocate(stream, bytes)?;
                if stream.device() == self {
                    stream.heaps().set_default(arena.slot());
                }
                Ok(allocation)
            }
            DefaultResource::Fallback(resource) => resource.allocate(stream, bytes),
        }
    }

    /// The arena behind [`Stream::alloc`], for its statistics and to trim it.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] if the device lacks virtual memory management. Its default is
    /// then a pool of its own, or `cuMemAlloc` if it lacks pools too.
    pub fn arena(&self) -> Result<&Arena> {
        match self.default_resource()? {
            DefaultResource::Arena(arena) => Ok(arena),
            DefaultResource::Fallback(_) => Err(Error::of(
                ErrorKind::NotSupported,
                "the device has no arena, since it lacks virtual memory management",
            )),
        }
    }
}

/// A device, as a resource, is its default resource.
impl MemoryResource for Device {
    #[inline(always)]
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        let stream = stream.for_allocation()?;
        if stream.device() == self
            && let Some(allocation) = Allocation::from_hit(stream, HeapSlot::DEFAULT, bytes)
        {
            return Ok(allocation);
        }
        self.allocate_slowly(stream, bytes)
    }

    #[inline(always)]
    fn arena_heap(&self, stream: &Stream) -> Option<HeapSlot> {
        (stream.device() == self).then_some(HeapSlot::DEFAULT)
    }

    fn usage(&self) -> Result<Usage> {
        match self.default_resource()? {
            DefaultResource::Arena(arena) => arena.usage(),
            DefaultResource::Fallback(resource) => resource.usage(),
        }
    }

    fn trim(&self) -> Result<usize> {
        self.gpu().shared().run_deferred();
        match self.default_resource()? {
            DefaultResource::Arena(arena) => arena.trim(),
            DefaultResource::Fallback(resource) => resource.trim(),
        }
    }
}

impl Stream {
    /// A buffer of `len` elements, whose values are unspecified, from the device's arena.
    ///
    /// In a capture it is a temporary of the graph, and comes from the graph's own heap.
    #[inline(always)]
    #[track_caller]
    #[expect(
        clippy::needless_question_mark,
        reason = "a result that the slow path writes in place would keep a hit's out of registers"
    )]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        if let Some(buffer) = Buffer::from_hit(self, HeapSlot::DEFAULT, len) {
            return Ok(buffer);
        }
        Ok(self.alloc_slowly(len)?)
    }

    #[cold]
    #[inline(never)]
    #[track_caller]
    fn alloc_slowly<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::allocate(
            self,
            len,
            || MemoryKind::Device,
            |bytes| match self.capture() {
                Some(capture) => Temporaries::allocate(capture, self, bytes),
                None => self.device().allocate(self, bytes),
            },
        )
    }
}
