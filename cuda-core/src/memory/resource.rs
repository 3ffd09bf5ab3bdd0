//! Where buffers come from.

use std::num::NonZeroUsize;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Allocation, Buffer};
use crate::arena::HeapSlot;
use crate::base::{Error, ErrorKind, MemoryKind, Result, Usage};
use crate::runtime::Stream;

/// A source of memory, such as an [`Arena`](crate::Arena) or a pool.
///
/// To wrap another resource, pass its allocations on, and use [`Allocation::with_guard`] to learn
/// when each is freed. To bring memory from elsewhere, use [`Allocation::from_raw`].
///
/// ```
/// use std::num::NonZeroUsize;
/// use cuda_core::{Allocation, MemoryResource, PlainDevice, Result, Stream};
///
/// struct Logged<R>(R);
///
/// impl<R: MemoryResource> MemoryResource for Logged<R> {
///     fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
///         println!("{bytes} bytes");
///         self.0.allocate(stream, bytes)
///     }
/// }
///
/// # let stream = cuda_test_utils::stream();
/// let buffer = Logged(PlainDevice::new()).alloc::<f32>(&stream, 256)?;
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub trait MemoryResource: Send + Sync {
    /// At least `bytes` of memory, aligned to 256 bytes, for work queued on `stream` from now on.
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation>;

    /// The kind of memory that this resource hands out.
    fn kind(&self) -> MemoryKind {
        MemoryKind::Device
    }

    /// What it holds now, in terms that every resource shares. Some have more in a `stats` of their own.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] if it keeps no count, as the `Plain*` resources do not. Wrap it in
    /// [`Metered`](crate::Metered).
    fn usage(&self) -> Result<Usage> {
        Err(Error::of(ErrorKind::NotSupported, "the resource keeps no count; wrap it in `Metered`"))
    }

    /// Returns idle memory to the system, and says how many bytes that was.
    fn trim(&self) -> Result<usize> {
        Ok(0)
    }

    /// A buffer of `len` elements whose values are unspecified. An empty one costs no driver call.
    ///
    /// In a capture, the memory is allocated at once, and the graph keeps it for life if it uses it.
    #[inline(always)]
    #[track_caller]
    #[expect(
        clippy::needless_question_mark,
        reason = "a result that the slow path writes in place would keep a hit's out of registers"
    )]
    fn alloc<T: Pod>(&self, stream: &Stream, len: usize) -> Result<Buffer<T>>
    where
        Self: Sized,
    {
        if let Some(slot) = self.arena_heap(stream) {
            if let Some(buffer) = Buffer::from_hit(stream, slot, len) {
                return Ok(buffer);
            }
        } else if let Some(bytes) = Buffer::<T>::ordinary_size(stream, len) {
            return Buffer::from_allocation(self.allocate(stream, bytes)?, len);
        }
        Ok(Buffer::allocate_slowly(self, stream, len)?)
    }

    /// The heap that serves `stream`, if this is an arena or only a handle to one. It lets every
    /// such handle share one path.
    #[doc(hidden)]
    #[inline(always)]
    fn arena_heap(&self, _stream: &Stream) -> Option<HeapSlot> {
        None
    }
}

macro_rules! forward_resource {
    ($($pointer:ty),*) => {$(
        impl<R: MemoryResource + ?Sized> MemoryResource for $pointer {
            #[inline(always)]
            fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
                (**self).allocate(stream, bytes)
            }

            #[inline(always)]
            fn arena_heap(&self, stream: &Stream) -> Option<HeapSlot> {
                (**self).arena_heap(stream)
            }

            fn kind(&self) -> MemoryKind {
                (**self).kind()
            }

            fn usage(&self) -> Result<Usage> {
                (**self).usage()
            }

            fn trim(&self) -> Result<usize> {
                (**self).trim()
            }
        }
    )*};
}

forward_resource!(&R, Box<R>, Arc<R>);
