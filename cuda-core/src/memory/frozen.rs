//! Buffers that are only read from now on.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::DevicePtr;

use super::{Allocation, Buffer, View};
use crate::backing::FrozenSpan;
use crate::base::{MemoryKind, Rejected, Result};

/// Read-only memory that any number of streams, threads and graphs share, such as weights. Clones
/// and slices are cheap, and keep all of it alive.
///
/// A stream's first read waits for the last write. Its later reads take no lock, and write nothing
/// that other threads share. The free comes after all that its readers have been given by then.
///
/// ```
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let weights = stream.upload(&[1.0f32, 2.0, 3.0, 4.0])?.freeze()?;
/// let (bias, worker) = (weights.slice(3..)?, device.new_stream()?);
/// let read = std::thread::spawn(move || worker.download(&bias));
/// assert_eq!(read.join().unwrap()?, [4.0]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub struct Frozen<T> {
    memory: Arc<FrozenMemory>,
    address: DevicePtr,
    len: usize,
    element: PhantomData<T>,
}

struct FrozenMemory {
    /// Dropped first, as the addresses may then be given to another buffer.
    #[cfg_attr(not(feature = "safetensors"), expect(dead_code, reason = "it is only dropped"))]
    span: FrozenSpan,
    allocation: Allocation,
}

static_assertions::assert_impl_all!(Frozen<f32>: Send, Sync);

impl<T: Pod> Buffer<T> {
    /// Makes the buffer read-only forever. Its writes need only have been queued.
    ///
    /// # Errors
    /// [`ErrorKind::InUse`](crate::ErrorKind::InUse) while a graph that writes it exists, and
    /// [`ErrorKind::Discarded`](crate::ErrorKind::Discarded) if some of it is lost. The buffer comes
    /// back with the error.
    pub fn freeze(self) -> Result<Frozen<T>, Rejected<Box<Self>>> {
        let allocation = &self.allocation;
        let bytes = self.view().byte_len();
        let frozen = allocation.undo_discard().and_then(|()| allocation.resource().freeze(bytes));
        if let Err(error) = frozen {
            return Err(Rejected { error, value: Box::new(self) });
        }
        let address = allocation.start();
        let len = self.len;
        // With the padding, neighbours in an arena lie end to end.
        let span =
            allocation.origin().device().staging().frozen().add(address, allocation.padded_size());
        let memory = Arc::new(FrozenMemory { span, allocation: self.allocation });
        Ok(Frozen { memory, address, len, element: PhantomData })
    }
}

impl<T: Pod> Frozen<T> {
    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements, borrowed. Operations take `&frozen` wherever they take a view.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        View::within(&self.memory.allocation, self.address, self.len)
    }

    /// Some of the elements. A range out of bounds is an error.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.view().slice(range).map(|view| self.share(view))
    }

    /// The same bytes as elements of `U`, if they divide evenly and are aligned for it.
    pub fn cast<U: Pod>(&self) -> Result<Frozen<U>> {
        self.view().cast().map(|view| self.share(view))
    }

    /// The first byte. To use it from another library, see [`Stream::acquire`](crate::Stream::acquire).
    #[inline]
    pub fn address(&self) -> DevicePtr {
        self.address
    }

    /// Where the memory lives.
    pub fn kind(&self) -> MemoryKind {
        self.memory.allocation.kind()
    }

    /// Makes backups forget their copies of it. It is all of its memory, whose owner has given that
    /// other contents during a sleep.
    #[cfg(feature = "safetensors")]
    pub(crate) fn note_new_contents(&self) {
        self.memory.span.end_runs();
    }

    fn share<U: Pod>(&self, view: View<'_, U>) -> Frozen<U> {
        let memory = self.memory.clone();
        let address = view.start();
        let len = view.len();
        Frozen { memory, address, len, element: PhantomData }
    }
}

impl<T> Clone for Frozen<T> {
    fn clone(&self) -> Self {
        Self { memory: self.memory.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Frozen<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frozen([{}; {}] at {:?})", std::any::type_name::<T>(), self.len, self.address)
    }
}

impl<'a, T: Pod> From<&'a Frozen<T>> for View<'a, T> {
    #[inline]
    fn from(frozen: &'a Frozen<T>) -> Self {
        frozen.view()
    }
}
