//! Buffers whose addresses and physical memory are managed apart.
//!
//! Every change is prepared in owning handles and committed by a step that cannot fail, or by one
//! driver call. Nothing is undone by hand: a failure drops what was prepared.

mod builder;
mod chunks;
mod commit;
mod grow;
mod host;
mod page_pool;
mod pool_sleep;
mod sleep;
mod space;

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

pub use builder::VirtualBufferBuilder;
use bytemuck::Pod;
use chunks::Supply;
use cuda_driver::{Access, DevicePtr, HandleTypes, Location};
pub use grow::Growth;
pub use page_pool::{PagePool, PagePoolBuilder};
use space::Backing;

use crate::base::{Error, ErrorKind, MemoryKind, Result, close};
use crate::memory::{Allocation, Buffer, View, ViewMut, element_methods};
use crate::runtime::Stream;
use crate::sleep::SleepState;

/// A buffer that grows without copying, shrinks, and can give up its memory but keep its address.
///
/// It is a range of addresses with equal chunks of physical memory mapped at its start. It works
/// wherever a [`View`] or [`ViewMut`] does, and is ordered between streams like a
/// [`Buffer`](crate::Buffer). Dropping it waits for the work that uses it.
///
/// ```
/// use cuda_core::{Growth, VirtualBuffer};
/// # let stream = cuda_test_utils::stream();
/// let mut cache = VirtualBuffer::<u16>::builder(&stream).reserve_elements(1 << 30).build()?;
/// cache.grow(4)?;
/// stream.fill(&mut cache, 7)?;
///
/// let address = cache.address();
/// assert_eq!(cache.grow(1 << 20)?, Growth::InReservation);
/// assert_eq!(cache.address(), address);
/// assert_eq!(stream.download(cache.slice(..4)?)?, [7; 4]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub struct VirtualBuffer<T> {
    backing: Arc<Backing>,
    buffer: Buffer<T>,
    /// For its own sleeps, apart from its page pool's.
    sleep: SleepState,
    exported: bool,
}

static_assertions::assert_impl_all!(VirtualBuffer<f32>: Send, Sync);

impl<T: Pod> VirtualBuffer<T> {
    /// Options for an empty buffer whose home is `stream`.
    pub fn builder(stream: &Stream) -> VirtualBufferBuilder<T> {
        VirtualBufferBuilder::new(stream)
    }

    element_methods!(.buffer);

    /// The first byte. Only a [`Growth::Moved`] changes it.
    #[inline]
    pub fn address(&self) -> DevicePtr {
        self.allocation().address()
    }

    /// The size of each physical chunk, in bytes.
    pub fn chunk_size(&self) -> usize {
        self.supply().spec().size
    }

    /// The physical memory that the buffer holds, in whole chunks. It is none while asleep.
    pub fn mapped_bytes(&self) -> usize {
        self.backing.account.bytes()
    }

    /// The address space that the buffer holds, in bytes.
    pub fn address_space(&self) -> usize {
        self.allocation().size()
    }

    /// [`MemoryKind::Pinned`] for a host location, and otherwise [`MemoryKind::Device`].
    pub fn kind(&self) -> MemoryKind {
        self.allocation().kind()
    }

    /// Where the physical memory is.
    pub fn location(&self) -> Location {
        self.supply().spec().location
    }

    /// The ways in which the buffer may be exported.
    pub fn handle_types(&self) -> HandleTypes {
        self.supply().spec().handle_types
    }

    /// What a device or a [`Location`] may do with the buffer while it is awake. The host counts as
    /// one place.
    pub fn access(&self, location: impl Into<Location>) -> Access {
        let location = location.into();
        let on_host = |place| !matches!(place, Location::Device(_));
        let mut grants = self.backing.grants.iter();
        let grant = grants.find(|&&(to, _)| to == location || (on_host(to) && on_host(location)));
        grant.map_or(Access::None, |&(_, access)| access)
    }

    /// The stream that last wrote the buffer, or else the one that it was built on.
    pub fn home(&self) -> Stream {
        self.buffer.home()
    }

    /// Removes the last `count` elements, and returns the chunks that this empties to the device or
    /// to the page pool. If there are any, it first waits for the work that uses the buffer.
    /// The addresses stay reserved.
    ///
    /// # Errors
    /// [`ErrorKind::InUse`] while a graph holds the buffer: use [`VirtualBuffer::decommit`] then.
    /// [`ErrorKind::Asleep`], or [`ErrorKind::InvalidArgument`] if there are fewer elements. The buffer
    /// is then unchanged.
    pub fn shrink(&mut self, count: usize) -> Result<()> {
        let (entered, _pass) = self.begin_change()?;
        let len = self.len().checked_sub(count).ok_or_else(|| {
            Error::invalid(format!("a buffer of {} elements cannot shrink by {count}", self.len()))
        })?;
        if count > 0 {
            self.check_no_graph("shrink")?;
        }
        let kept = (len * size_of::<T>()).div_ceil(self.chunk_size());
        if kept < self.chunk_count() {
            self.allocation().resource().wait_until_unused(&entered)?;
            self.truncate(kept)?;
        }
        self.set_len(len);
        Ok(())
    }

    /// Frees the buffer, and returns the first error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        close(self.backing.gpu().driver().clone(), self)
    }

    /// Exports every chunk, and notes that other processes may have them from now on.
    #[cfg(target_os = "linux")]
    pub(crate) fn give_out_chunks<H>(
        &mut self,
        export: impl Fn(&cuda_driver::PhysicalMemory) -> Result<H>,
    ) -> Result<Vec<H>> {
        let (entered, _pass) = self.begin_change()?;
        if self.backing.space().run.uncommitted > 0 {
            return Err(Error::invalid("only a buffer that is all committed can be exported"));
        }
        self.zero_tail(&entered)?;
        let run = &mut self.backing.space().run;
        let handles = run.memories().map(|memory| export(&memory)).collect::<Result<_>>()?;
        for chunk in run.chunks.iter_mut().flatten() {
            chunk.leaves_pool = true;
        }
        self.exported = true;
        Ok(handles)
    }

    /// Zeroes the last chunk past the elements, where a shrink may have left some. If that chunk has
    /// been exported already, an importer may count those among its own.
    #[cfg(target_os = "linux")]
    fn zero_tail(&self, entered: &crate::context::Entered) -> Result<()> {
        let tail = self.view().byte_len()..self.chunk_count() * self.chunk_size();
        let is_exported = |chunk: &chunks::Chunk| chunk.leaves_pool;
        let is_shared =
            self.backing.space().run.chunks.last().into_iter().flatten().any(is_exported);
        if tail.is_empty() || is_shared {
            return Ok(());
        }
        self.allocation().resource().wait_until_unused(entered)?;
        self.backing.zero(entered, &self.backing.space().run.mapped, &[tail])
    }

    fn allocation(&self) -> &Allocation {
        self.buffer.allocation()
    }

    fn supply(&self) -> &Supply {
        &self.backing.supply
    }

    fn chunk_count(&self) -> usize {
        self.view().byte_len().div_ceil(self.chunk_size())
    }

    /// The answer lasts while the buffer is borrowed mutably, since a capture must borrow it too.
    fn check_no_graph(&self, verb: &str) -> Result<()> {
        if self.allocation().resource().use_by_graphs()?.is_none() {
            return Ok(());
        }
        let problem =
            format!("a graph holds the buffer, so it cannot {verb}; drop the graph first");
        Err(Error::of(ErrorKind::InUse, problem))
    }
}

impl<T> fmt::Debug for VirtualBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VirtualBuffer")
            .field("element", &std::any::type_name::<T>())
            .field("len", &self.buffer.len_of_any())
            .field("address", &self.buffer.allocation().start())
            .field("asleep", &self.sleep.is_asleep())
            .finish_non_exhaustive()
    }
}

impl<'a, T: Pod> From<&'a VirtualBuffer<T>> for View<'a, T> {
    #[inline]
    fn from(buffer: &'a VirtualBuffer<T>) -> Self {
        buffer.view()
    }
}

impl<'a, T: Pod> From<&'a mut VirtualBuffer<T>> for ViewMut<'a, T> {
    #[inline]
    fn from(buffer: &'a mut VirtualBuffer<T>) -> Self {
        buffer.view_mut()
    }
}
