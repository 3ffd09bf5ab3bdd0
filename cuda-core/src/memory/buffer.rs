//! Typed memory.

use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ops::RangeBounds;
use std::panic::Location;

use bytemuck::Pod;
use cuda_driver::DevicePtr;

use super::{Allocation, MemoryResource, View, ViewMut};
use crate::arena::HeapSlot;
use crate::base::{Error, MemoryKind, Result};
use crate::ext::record::{Request, observe};
use crate::fit::ALIGNMENT;
use crate::runtime::Stream;

/// `len` elements of `T` in GPU-reachable memory, from any resource.
///
/// A buffer has a home stream. Using it there costs one comparison; using it elsewhere queues the
/// waits that keep conflicting uses in order. Dropping it frees the memory after all of them.
///
/// ```
/// # let stream = cuda_test_utils::stream();
/// let mut buffer = stream.upload(&[1u32, 2, 3, 4])?;
/// stream.fill(buffer.slice_mut(2..)?, 0)?;
/// assert_eq!(stream.download(&buffer)?, [1, 2, 0, 0]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub struct Buffer<T> {
    pub(super) allocation: Allocation,
    /// The allocation holds this many elements, and is aligned for them.
    pub(super) len: usize,
    element: PhantomData<T>,
}

static_assertions::assert_impl_all!(Buffer<f32>: Send, Sync);

/// Writes the methods of a type that is a buffer, or has one. `$buffer` is the path to it.
macro_rules! element_methods {
    ($(.$buffer:ident)? $(, $before_write:ident)?) => {
        /// The number of elements.
        #[inline]
        pub fn len(&self) -> usize {
            self.view().len()
        }

        /// Whether there are no elements.
        #[inline]
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// All of the buffer, to read.
        #[inline]
        pub fn view(&self) -> View<'_, T> {
            View::whole(&(*self)$(.$buffer)?)
        }

        /// All of the buffer, to write.
        #[inline]
        pub fn view_mut(&mut self) -> ViewMut<'_, T> {
            $(self.$before_write();)?
            ViewMut::whole(&mut (*self)$(.$buffer)?)
        }

        /// Part of the buffer, to read. A range out of bounds is an error.
        #[inline]
        pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
            self.view().slice(range)
        }

        /// Part of the buffer, to write. A range out of bounds is an error.
        #[inline]
        pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
            self.view_mut().slice(range)
        }
    };
}
pub(crate) use element_methods;

/// The size of `len` elements, which Rust limits to `isize::MAX`.
#[inline]
pub(crate) fn byte_size<T>(len: usize) -> Result<usize> {
    #[cold]
    fn overflow(len: usize, size: usize) -> Error {
        Error::invalid(format!("the size of {len} elements of {size} bytes overflows"))
    }
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| overflow(len, size_of::<T>()))
}

impl<T: Pod> Buffer<T> {
    /// Every buffer that a resource makes passes through here.
    #[inline]
    #[track_caller]
    pub(crate) fn allocate(
        stream: &Stream,
        len: usize,
        kind: impl FnOnce() -> MemoryKind,
        allocate: impl FnOnce(NonZeroUsize) -> Result<Allocation>,
    ) -> Result<Self> {
        let allocation = match NonZeroUsize::new(byte_size::<T>(len)?) {
            Some(bytes) => match allocate(bytes) {
                outcome if stream.gpu().observers().is_recording() => {
                    let caller = Location::caller();
                    observe(Request { stream, bytes, kind: kind(), caller }, outcome)?
                }
                outcome => outcome?,
            },
            None => Allocation::empty(stream, kind()),
        };
        Self::from_allocation(allocation, len)
    }

    /// The size of the request, unless something about it needs more than a resource's fast path.
    #[inline(always)]
    pub(crate) fn ordinary_size(stream: &Stream, len: usize) -> Option<NonZeroUsize> {
        if !stream.is_ordinary() || align_of::<T>() as u64 > ALIGNMENT {
            return None;
        }
        NonZeroUsize::new(len.checked_mul(size_of::<T>())?)
            .filter(|&bytes| bytes.get() <= isize::MAX as usize)
    }

    /// A buffer from the stream's heap at `slot`, or from the default arena's, if nothing is special
    /// about the request and the heap has room.
    ///
    /// It is always inlined so that the buffer is built once, where the caller wants it. Passing
    /// it up through each layer's `Result` costs as much as all the rest of a hit.
    #[inline(always)]
    pub(crate) fn from_hit(stream: &Stream, slot: HeapSlot, len: usize) -> Option<Self> {
        let bytes = Self::ordinary_size(stream, len)?;
        let allocation = Allocation::from_hit(stream, slot, bytes)?;
        Some(Self { allocation, len, element: PhantomData })
    }

    /// What [`MemoryResource::alloc`] does by default, kept out of a fast path's way.
    #[inline(never)]
    #[track_caller]
    pub(crate) fn allocate_slowly(
        resource: &impl MemoryResource,
        stream: &Stream,
        len: usize,
    ) -> Result<Self> {
        let stream = stream.for_allocation()?;
        Self::allocate(stream, len, || resource.kind(), |bytes| resource.allocate(stream, bytes))
    }

    /// The first `len` elements of an allocation, which the buffer then owns.
    ///
    /// # Errors
    /// The allocation is too small, or is not aligned for `T`. It is freed.
    #[inline(always)]
    pub fn from_allocation(allocation: Allocation, len: usize) -> Result<Self> {
        #[cold]
        fn unfit(allocation: Allocation, bytes: usize, alignment: usize) -> Error {
            Error::invalid(format!(
                "{allocation:?} cannot hold {bytes} bytes aligned to {alignment}"
            ))
        }
        let bytes = byte_size::<T>(len)?;
        if bytes > allocation.size() || !allocation.start().is_aligned_to(align_of::<T>()) {
            return Err(unfit(allocation, bytes, align_of::<T>()));
        }
        Ok(Self { allocation, len, element: PhantomData })
    }

    /// The memory, without its type.
    pub fn into_allocation(self) -> Allocation {
        self.allocation
    }

    pub(crate) fn into_bytes(self) -> Buffer<u8> {
        let len = self.len * size_of::<T>();
        Buffer { allocation: self.allocation, len, element: PhantomData }
    }

    element_methods!();

    /// The first byte. To use it from another library, see [`Stream::acquire`].
    #[inline]
    pub fn address(&self) -> DevicePtr {
        self.allocation.address()
    }

    /// Where the memory lives.
    pub fn kind(&self) -> MemoryKind {
        self.allocation.kind()
    }

    /// The stream that last wrote the buffer, or else the one that it was allocated on.
    pub fn home(&self) -> Stream {
        self.allocation.resource().home()
    }

    /// Frees the memory, and returns the error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        self.allocation.close()
    }
}

impl<T> Buffer<T> {
    #[inline]
    pub(crate) fn allocation(&self) -> &Allocation {
        &self.allocation
    }

    /// [`Buffer::len`], where `T` is not known to be an element.
    pub(crate) fn len_of_any(&self) -> usize {
        self.len
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = std::any::type_name::<T>();
        let address = self.allocation.start();
        write!(f, "Buffer([{element}; {}] at {address:?})", self.len)
    }
}
