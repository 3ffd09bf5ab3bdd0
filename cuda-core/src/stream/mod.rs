//! Streams, events and completion.

mod completion;
mod event;
mod leftovers;
mod queue;

use std::fmt;
use std::sync::Arc;

pub use completion::Completion;
use cuda_driver::{Driver, StreamFlags, StreamPriority};
pub use event::Event;
pub(crate) use leftovers::{Leftovers, PoolsMade};
pub(crate) use queue::{Queue, Role};

use crate::arena::StreamHeaps;
use crate::gpu::Gpu;
use crate::spare::{Count, KeepsSpares, Open};
use crate::{Device, Error, Result};

/// A queue of GPU work. Clones are cheap, and equal.
///
/// Buffers order streams by themselves: work that uses a buffer waits for the earlier work that it
/// conflicts with, on whichever stream that was queued. Dropping a stream does not wait for it,
/// unless that closes its device in a program that has made a [`Pool`](crate::Pool).
///
/// ```
/// # let device = cuda_test_utils::device();
/// let (producer, consumer) = (device.new_stream()?, device.new_stream()?);
/// let mut buffer = producer.alloc::<u32>(4)?;
/// producer.fill(&mut buffer, 7)?;
/// assert_eq!(consumer.download(&buffer)?, [7; 4]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    state: Arc<StreamState>,
    /// `None` in a buffer's reference, and in its clones.
    open: Option<Arc<Open<StreamState>>>,
}

/// Aligned so that two streams' reference counts and heaps share no cache line.
#[repr(align(128))]
struct StreamState {
    heaps: StreamHeaps,
    /// Copies of what `queue` knows, to keep the allocation path short.
    driver: Driver,
    owned: bool,
    queue: Arc<Queue>,
    device: Device,
}

// SAFETY: only an allocation's drop offers counts, each to the heaps of the stream that it held.
unsafe impl KeepsSpares for StreamState {
    fn close_spares(&self) -> usize {
        // In a forked child the lock may be held for good.
        if self.driver.is_forked() { 0 } else { self.heaps.close_spares() }
    }
}

static_assertions::assert_impl_all!(Stream: Send, Sync);

impl Device {
    /// A new stream, which does not synchronise with the legacy default stream.
    pub fn new_stream(&self) -> Result<Stream> {
        self.new_stream_with_priority(StreamPriority::DEFAULT)
    }

    /// A new stream whose kernels are scheduled at `priority`.
    pub fn new_stream_with_priority(&self, priority: StreamPriority) -> Result<Stream> {
        Stream::create(self, priority, Role::Owned)
    }

    /// Uses another library's stream, and keeps `owner` for as long as the stream is needed.
    ///
    /// While that library is capturing the stream, operations on it fail with
    /// [`ErrorKind::Capture`](crate::ErrorKind::Capture).
    ///
    /// # Errors
    /// The stream is of another context, or is the per-thread default stream.
    ///
    /// # Safety
    /// `raw` is the default stream, or a stream that lives as long as `owner`. No capture of it
    /// begins while another thread is in a call of this crate that involves it.
    pub unsafe fn adopt_stream(
        &self,
        raw: cuda_driver::sys::CUstream,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        // SAFETY: the queue drops the handle before `owner`.
        let raw = unsafe { cuda_driver::Stream::borrow_raw(self.context(), raw) };
        if raw.is_per_thread() {
            return Err(Error::invalid(
                "the per-thread default stream cannot be adopted: it is another stream on each thread",
            ));
        }
        if !raw.is_in_context()? {
            return Err(Error::invalid("the stream is not in this device's primary context"));
        }
        Ok(Stream::wrap(self, raw, Role::Adopted { owner: Some(Box::new(owner)) }))
    }
}

impl Stream {
    pub(crate) fn create(device: &Device, priority: StreamPriority, role: Role) -> Result<Self> {
        let raw =
            cuda_driver::Stream::create(device.context(), StreamFlags::NON_BLOCKING, priority)?;
        Ok(Self::wrap(device, raw, role))
    }

    fn wrap(device: &Device, raw: cuda_driver::Stream, role: Role) -> Self {
        let queue = Queue::new(device.gpu(), raw, role);
        let state = Arc::new(StreamState {
            heaps: StreamHeaps::default(),
            driver: device.driver().clone(),
            owned: queue.is_owned(),
            queue,
            device: device.clone(),
        });
        Self { open: Some(Open::new(&state)), state }
    }

    /// The reference that a buffer holds: one count on the stream, and nothing else.
    #[inline(always)]
    pub(crate) fn for_buffer(&self) -> Self {
        Self { state: self.state.clone(), open: None }
    }

    /// Like [`Stream::for_buffer`].
    ///
    /// # Safety
    /// `count` came from this stream's heaps, and is used once.
    #[inline(always)]
    pub(crate) unsafe fn for_buffer_with(&self, count: Count) -> Self {
        // SAFETY: the heaps keep this stream's spare counts.
        Self { state: unsafe { count.refer_to(&self.state) }, open: None }
    }

    /// The stream's device.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.state.device
    }

    /// The raw stream, valid while `self` is. Buffers know nothing of work queued through it.
    #[inline]
    pub fn as_raw(&self) -> cuda_driver::sys::CUstream {
        self.queue().raw().as_raw()
    }

    /// The stream's priority, after the driver has clamped it.
    pub fn priority(&self) -> Result<StreamPriority> {
        self.queue().check_runs()?;
        Ok(self.queue().raw().priority()?)
    }

    /// Whether all queued work has finished.
    pub fn is_idle(&self) -> Result<bool> {
        self.queue().is_idle()
    }

    /// Blocks until all queued work has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.queue().synchronize()
    }

    /// Makes later work wait for what `other` has queued so far. The host does not wait.
    pub fn wait(&self, other: &Stream) -> Result<()> {
        let _submission = self.submit()?;
        self.queue().wait_for(other.queue())
    }

    /// A new stream that starts after the work queued so far. [`Stream::wait`] joins it again.
    ///
    /// In a capture, it is a parallel branch of the graph, and is joined at the end if need be.
    pub fn fork(&self) -> Result<Stream> {
        let _submission = self.submit()?;
        if let Some(capture) = self.queue().capture() {
            return capture.fork(self);
        }
        let branch = self.device().new_stream_with_priority(self.priority()?)?;
        branch.wait(self)?;
        Ok(branch)
    }

    /// Drops this handle. If it is the last owner, returns the error that dropping sends to the
    /// hook.
    pub fn close(self) -> Result<()> {
        Ok(Driver::close(self)?)
    }

    /// The stream on which a resource allocates when it is asked to allocate on this one.
    ///
    /// That is this stream, unless it is capturing: a driver allocation there would become a node
    /// of the graph.
    #[inline]
    pub(crate) fn for_allocation(&self) -> Result<&Stream> {
        self.driver().check_process()?;
        if self.is_owned() { Ok(self) } else { self.stand_in() }
    }

    #[cold]
    fn stand_in(&self) -> Result<&Stream> {
        let _submission = self.submit()?;
        Ok(self.queue().capture().map_or(self, |capture| capture.outside()))
    }

    /// Whether this is the last handle, and its work is done.
    pub(crate) fn is_spent(&self) -> bool {
        let own_counts = match &self.open {
            Some(open) if Arc::strong_count(open) > 1 => return false,
            Some(_) => 2 + self.heaps().spare_counts(),
            None => 1,
        };
        Arc::strong_count(&self.state) == own_counts && self.is_idle().unwrap_or(false)
    }

    /// Neither adopted nor made for a capture.
    #[inline]
    pub(crate) fn is_owned(&self) -> bool {
        self.state.owned
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        &self.state.driver
    }

    #[inline]
    pub(crate) fn queue(&self) -> &Arc<Queue> {
        &self.state.queue
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &Gpu {
        self.state.queue.gpu()
    }

    #[inline]
    pub(crate) fn heaps(&self) -> &StreamHeaps {
        &self.state.heaps
    }

    /// Unique while the stream exists, unlike the raw handle, and always even.
    #[inline]
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.state).addr()
    }
}

impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.queue().fmt(f)
    }
}
