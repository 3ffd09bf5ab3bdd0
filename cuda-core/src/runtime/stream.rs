//! Streams.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use cuda_driver::{Driver, StreamPriority};

use super::Device;
use crate::arena::{HeapTable, StreamHeaps};
use crate::base::{Error, ErrorKind, Result, RwGuard, close};
use crate::context::{
    DeviceState, Generation, Green, InProgress, KeepsSpares, Progress, Queue, Role, SpareLock,
    SparesOpen, StreamId, Timeline,
};
use crate::graph::capture::Capture;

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
    _handles: Option<Arc<StreamHandles>>,
}

/// Aligned so that two streams' reference counts share no cache line.
#[repr(align(128))]
pub(crate) struct StreamState {
    heaps: StreamHeaps,
    /// Copies of what `queue` knows, to keep the usual paths short.
    id: StreamId,
    driver: Driver,
    is_owned: bool,
    queue: Arc<Queue>,
    capture: Option<Arc<Capture>>,
    device: Device,
}

impl KeepsSpares for StreamState {
    type State = HeapTable;

    #[inline(always)]
    fn spare_lock(&self) -> &SpareLock<HeapTable> {
        self.heaps.lock()
    }

    fn is_forked(&self) -> bool {
        self.driver.is_forked()
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        if !self.is_forked() {
            self.heaps.vacate();
        }
    }
}

/// Shared by the handles that the user has.
struct StreamHandles(SparesOpen<StreamState>);

impl Drop for StreamHandles {
    fn drop(&mut self) {
        // What a callback dropped may be all that keeps the stream now.
        self.0.owner().queue.gpu().shared().run_deferred();
    }
}

/// An operation on a stream, from its first check until it is all queued.
pub(crate) enum Operation<'s> {
    /// A sleep will wait for it, through its stream.
    Counted(#[expect(dead_code, reason = "it is only held")] InProgress<'s>),
    /// It may block, or memory that the stream has used is asleep, so it takes passes for its own.
    Gated,
    /// It goes into a graph.
    Recorded(&'s Arc<Capture>, #[expect(dead_code, reason = "it is only held")] RwGuard<'s>),
}

static_assertions::assert_impl_all!(Stream: Send, Sync);

impl Device {
    /// A new stream, which does not synchronise with the legacy default stream.
    pub fn new_stream(&self) -> Result<Stream> {
        self.new_stream_with_priority(StreamPriority::DEFAULT)
    }

    /// A new stream whose kernels are scheduled at `priority`.
    pub fn new_stream_with_priority(&self, priority: StreamPriority) -> Result<Stream> {
        Stream::create(self, None, priority, Role::Owned, None)
    }

    /// Uses another library's stream, and keeps `owner` for as long as the stream is needed.
    ///
    /// While that library is capturing the stream, operations on it fail with
    /// [`ErrorKind::Capture`](crate::ErrorKind::Capture).
    ///
    /// A stream of a green context keeps to that context's multiprocessors, as do its forks.
    ///
    /// The per-thread default stream is another stream on each thread. The result then uses the
    /// legacy default stream, which the driver orders with all of those, so it may be used, waited
    /// for and dropped on any thread.
    ///
    /// # Errors
    /// The stream is of another context.
    ///
    /// # Safety
    /// `raw` is a default stream, or a stream that lives as long as `owner`. No capture of it
    /// begins while another thread is in a call of this crate that involves it. Once it has freed
    /// memory, allocations and trims on other streams do, since they may wait for that memory.
    pub unsafe fn adopt_stream(
        &self,
        raw: cuda_driver::sys::CUstream,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        // SAFETY: the queue keeps `owner` for as long as it uses the handle.
        let raw = unsafe { cuda_driver::Stream::borrow_raw(self.context(), raw) };
        let raw = if raw.is_per_thread() { self.context().legacy_stream() } else { raw };
        if !raw.is_in_context()? {
            return Err(Error::invalid("the stream is not in this device's primary context"));
        }
        let owner: Arc<dyn Send + Sync> = Arc::new(owner);
        // SAFETY: the caller's promise is the same.
        let green = unsafe { Green::of_stream(self.gpu(), &raw, &owner)? };
        Ok(Stream::wrap(self, Queue::wrap(self.gpu(), raw, Role::Adopted(owner), green), None))
    }
}

impl Stream {
    pub(crate) fn create(
        device: &Device,
        green: Option<&Arc<Green>>,
        priority: StreamPriority,
        role: Role,
        capture: Option<Arc<Capture>>,
    ) -> Result<Self> {
        // SAFETY: the queue keeps `green` until its work has finished, and so does each capture.
        let raw = unsafe { device.gpu().create_stream(green, priority)? };
        let queue = Queue::wrap(device.gpu(), raw, role, green.cloned());
        device.gpu().shared().run_deferred();
        Ok(Self::wrap(device, queue, capture))
    }

    fn wrap(device: &Device, queue: Queue, capture: Option<Arc<Capture>>) -> Self {
        let state = Arc::new(StreamState {
            heaps: StreamHeaps::new(queue.timeline()),
            id: queue.timeline().id(),
            driver: device.driver().clone(),
            is_owned: queue.is_owned(),
            queue: Arc::new(queue),
            capture,
            device: device.clone(),
        });
        Self { _handles: Some(Arc::new(StreamHandles(SparesOpen::new(&state)))), state }
    }

    #[inline(always)]
    pub(crate) fn from_state(state: Arc<StreamState>) -> Self {
        Self { state, _handles: None }
    }

    #[inline(always)]
    pub(crate) fn into_state(self) -> Arc<StreamState> {
        self.state
    }

    #[inline(always)]
    pub(crate) fn state(&self) -> &Arc<StreamState> {
        &self.state
    }

    /// The reference that a buffer holds: one count on the stream, and nothing else.
    #[inline(always)]
    pub(crate) fn for_buffer(&self) -> Self {
        Self::from_state(self.state.clone())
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
        let epoch = self.timeline().now();
        let is_idle = self.queue().is_idle(&self.gpu().enter()?)?;
        if is_idle {
            self.timeline().report_failure(epoch)?;
        }
        Ok(is_idle)
    }

    /// Blocks until all queued work has finished.
    ///
    /// # Errors
    /// [`ErrorKind::Aborted`], once, if that work depended on host work that panicked, or on a flag
    /// that was dropped. Any other wait or read on the stream may be the one to report that.
    pub fn synchronize(&self) -> Result<()> {
        let epoch = self.timeline().now();
        self.queue().synchronize(&self.gpu().enter()?)?;
        self.gpu().shared().run_deferred();
        self.timeline().report_failure(epoch)
    }

    /// Makes later work wait for what `other` has queued so far. The host does not wait.
    pub fn wait(&self, other: &Stream) -> Result<()> {
        let operation = self.begin()?;
        match (&operation, other.capture()) {
            (Operation::Recorded(ours, _), Some(theirs)) if Arc::ptr_eq(ours, theirs) => {
                ours.used.add_edge(other, self)
            }
            (Operation::Recorded(..), Some(_)) => Err(Error::of(
                ErrorKind::Capture,
                "a wait cannot cross into another capture or body",
            )),
            _ => self.queue().follow(other.queue()),
        }
    }

    /// A new stream that starts after the work queued so far. [`Stream::wait`] joins it again.
    ///
    /// In a capture, it is a parallel branch of the graph, and is joined at the end if need be.
    pub fn fork(&self) -> Result<Stream> {
        self.fork_in(self.queue().green())
    }

    /// Runs `work` at this point in this stream, on one that is in no partition.
    #[cfg(target_os = "linux")]
    pub(crate) fn outside_partition(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        if self.queue().green().is_none() {
            return work(self);
        }
        let branch = self.fork_in(None)?;
        let outcome = work(&branch);
        outcome.and(self.wait(&branch))
    }

    fn fork_in(&self, green: Option<&Arc<Green>>) -> Result<Stream> {
        let operation = self.begin()?;
        if let Operation::Recorded(capture, _) = &operation {
            return capture.fork(self, green);
        }
        drop(operation);
        let branch = Self::create(self.device(), green, self.priority()?, Role::Owned, None)?;
        branch.wait(self)?;
        Ok(branch)
    }

    /// Drops this handle. If it is the last owner, returns the error that dropping sends to the
    /// hook.
    pub fn close(self) -> Result<()> {
        close(self.driver().clone(), self)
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
        Ok(match self.begin()? {
            Operation::Recorded(capture, _) => capture.outside(),
            _ => self,
        })
    }

    /// The way in for whatever queues work. It fails if the stream or the thread cannot.
    #[inline]
    pub(crate) fn begin(&self) -> Result<Operation<'_>> {
        self.driver().check_thread()?;
        if let Some(capture) = self.capture() {
            return Ok(Operation::Recorded(capture, capture.begin_operation()?));
        }
        if !self.is_owned() {
            self.queue().check_runs()?;
        }
        Ok(self.timeline().activity().begin().map_or(Operation::Gated, Operation::Counted))
    }

    /// Like [`Stream::begin`], for work that a graph would have to repeat.
    #[inline(always)]
    pub(crate) fn begin_work(&self) -> Result<Operation<'_>> {
        let operation = self.begin()?;
        self.check_suits_closure()?;
        Ok(operation)
    }

    /// This stream, or the one that runs work for its capture.
    pub(crate) fn outside(&self) -> &Stream {
        self.capture().map_or(self, |capture| capture.outside())
    }

    /// The capture that the stream was made for, open or ended.
    #[inline]
    pub(crate) fn capture(&self) -> Option<&Arc<Capture>> {
        self.state.capture.as_ref()
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        self.state.heaps.timeline()
    }

    /// What a buffer remembers of the stream that may use it unchecked.
    #[inline(always)]
    pub(crate) fn generation(&self) -> Generation {
        self.timeline().generation()
    }

    /// Whether an allocation on it needs nothing but its resource.
    #[inline(always)]
    pub(crate) fn is_ordinary(&self) -> bool {
        let is_recording = self.device().gpu().observers().is_recording();
        self.is_owned() && !self.driver().is_forked() && !is_recording
    }

    /// Neither adopted nor made for a capture.
    #[inline]
    pub(crate) fn is_owned(&self) -> bool {
        self.state.is_owned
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
    pub(crate) fn gpu(&self) -> &DeviceState {
        self.state.queue.gpu()
    }

    #[inline]
    pub(crate) fn heaps(&self) -> &StreamHeaps {
        &self.state.heaps
    }

    #[inline]
    pub(crate) fn id(&self) -> StreamId {
        self.state.id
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
