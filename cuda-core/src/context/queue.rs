//! The driver's stream, and the rules for touching it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use cuda_driver::{CaptureStatus, StreamFlags, StreamPriority};

use super::{
    DeferredDrop, DeviceState, Entered, Green, Need, Progress, Teardown, Ticket, Timeline,
};
use crate::backing::Turns;
use crate::base::{Error, ErrorKind, Result, report_drop_error};

/// A stream without its device's default resource, so that a resource may hold one.
pub(crate) struct Queue {
    stream: Arc<DriverStream>,
    timeline: Arc<Timeline>,
    gpu: DeviceState,
    turns: Turns,
    /// Dropped last, so that it finds the queue's own references gone.
    _closer: DeferredDrop<Closer>,
}

pub(crate) enum Role {
    Owned,
    /// Another library's, which may capture it at any time. It is kept alive by what this holds.
    Adopted(Arc<dyn Send + Sync>),
    /// Made for one of our captures.
    Capture(Arc<CaptureFlag>),
}

/// Whether the driver may still be recording the streams of one capture.
#[derive(Debug)]
pub(crate) struct CaptureFlag(AtomicBool);

impl CaptureFlag {
    pub(crate) fn recording() -> Arc<Self> {
        Arc::new(Self(AtomicBool::new(true)))
    }

    pub(crate) fn has_ended(&self) -> bool {
        !self.0.load(Acquire)
    }

    pub(crate) fn end(&self) {
        self.0.store(false, Release);
    }
}

pub(super) struct DriverStream {
    pub(super) raw: cuda_driver::Stream,
    role: Role,
    /// Dropped after the stream.
    green: Option<Arc<Green>>,
}

impl DriverStream {
    fn capture(&self) -> Option<&Arc<CaptureFlag>> {
        match &self.role {
            Role::Capture(flag) => Some(flag),
            _ => None,
        }
    }

    /// Whether it belongs to an open capture of ours.
    pub(super) fn is_recording(&self) -> bool {
        self.capture().is_some_and(|flag| !flag.has_ended())
    }

    fn is_adopted(&self) -> bool {
        matches!(self.role, Role::Adopted(_))
    }

    pub(super) fn is_captured_by_owner(&self) -> Result<bool> {
        match self.is_adopted().then(|| self.raw.capture_status()) {
            // The legacy stream's answer while a stream that it would wait for is being captured.
            Some(Err(error)) if error.kind() == cuda_driver::ErrorKind::Capture => Ok(true),
            status => Ok(status.transpose()?.is_some_and(|status| status != CaptureStatus::None)),
        }
    }

    /// Fails if work queued now would be recorded rather than run.
    #[inline]
    pub(super) fn check_runs(&self) -> Result<()> {
        if matches!(self.role, Role::Owned) { Ok(()) } else { self.check_not_captured() }
    }

    fn check_not_captured(&self) -> Result<()> {
        let problem = if self.is_recording() {
            "this needs a stream whose work runs, but the stream is capturing a graph"
        } else if self.is_captured_by_owner()? {
            "the library that owns the adopted stream is capturing it"
        } else {
            return Ok(());
        };
        Err(Error::of(ErrorKind::Capture, problem))
    }
}

impl Drop for DriverStream {
    fn drop(&mut self) {
        if let Role::Adopted(owner) = std::mem::replace(&mut self.role, Role::Owned) {
            // The owner may destroy the stream, which visits the pools that the stream has used.
            self.raw.context().driver().keeping_pools(|| drop(owner));
        }
        if self.green.is_some() {
            let context = self.raw.context().clone();
            if let Err(error) = std::mem::replace(&mut self.raw, context.legacy_stream()).close() {
                // The driver still has the stream.
                std::mem::forget(self.green.take());
                report_drop_error(context.driver(), error.into());
            }
        }
    }
}

impl Queue {
    /// An ordinary stream of the whole device.
    pub(crate) fn create(gpu: &DeviceState, priority: StreamPriority) -> Result<Self> {
        let flags = StreamFlags::NON_BLOCKING;
        let create = |context: &_| cuda_driver::Stream::create(context, flags, priority);
        let raw = gpu.with_recovery(Need::unknown("a stream"), create)?;
        Ok(Self::wrap(gpu, raw, Role::Owned, None))
    }

    /// `green` is the part of the device that `raw` was made in.
    pub(crate) fn wrap(
        gpu: &DeviceState,
        raw: cuda_driver::Stream,
        role: Role,
        green: Option<Arc<Green>>,
    ) -> Self {
        let stream = Arc::new(DriverStream { raw, role, green });
        let timeline = Arc::new(Timeline::new(gpu.shared(), stream.clone()));
        gpu.register(&timeline);
        let is_ours = !stream.is_adopted();
        let is_green = stream.green.is_some();
        let closer = Closer { timeline: timeline.clone(), is_ours, is_green, gpu: gpu.clone() };
        Self {
            stream,
            timeline,
            gpu: gpu.clone(),
            turns: Turns::default(),
            _closer: gpu.deferred_drop(closer),
        }
    }

    /// Call [`Queue::check_runs`] before queuing work outside a `Submission`.
    #[inline]
    pub(crate) fn raw(&self) -> &cuda_driver::Stream {
        &self.stream.raw
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &DeviceState {
        &self.gpu
    }

    pub(crate) fn turns(&self) -> &Turns {
        &self.turns
    }

    /// The part of the device that its kernels run on, unless that is all of it.
    #[inline]
    pub(crate) fn green(&self) -> Option<&Arc<Green>> {
        self.stream.green.as_ref()
    }

    /// Whether it belongs to an open capture of ours.
    pub(crate) fn is_recording(&self) -> bool {
        self.stream.is_recording()
    }

    /// Neither adopted nor made for a capture.
    pub(crate) fn is_owned(&self) -> bool {
        matches!(self.stream.role, Role::Owned)
    }

    /// Fails if work queued now would be recorded rather than run.
    #[inline]
    pub(crate) fn check_runs(&self) -> Result<()> {
        self.stream.check_runs()
    }

    /// Makes later work wait for the ticket's, unless that is this stream's or has finished.
    ///
    /// The ticket's stream runs if this one does, and otherwise belongs to the same capture.
    pub(crate) fn wait_for(&self, earlier: &Ticket) -> Result<()> {
        let id = self.timeline.id();
        if earlier.stream() == id || earlier.is_known_finished() {
            return Ok(());
        }
        if !self.stream.is_recording() {
            self.check_runs()?;
        }
        if let Some(mark) = earlier.timeline.mark(earlier.epoch)?
            && mark.last_waiter.load(Acquire) != id.get()
        {
            self.raw().wait_event(&mark.event)?;
            mark.last_waiter.store(id.get(), Release);
            self.timeline.inherit_flag_holds_from(earlier);
        }
        Ok(())
    }

    /// Like [`Queue::wait_for`], for work whose results this stream goes on to use.
    pub(crate) fn depend_on(&self, earlier: &Ticket) -> Result<()> {
        self.timeline.inherit_from(earlier);
        self.wait_for(earlier)
    }

    /// Like [`Queue::depend_on`], for an earlier use of the same memory.
    pub(crate) fn follow_conflict(&self, earlier: &Ticket) -> Result<()> {
        if earlier.stream() != self.timeline.id() {
            self.timeline.note_handover();
            earlier.note_conflict();
        }
        self.depend_on(earlier)
    }

    /// Makes later work wait for what `earlier` has queued so far.
    pub(crate) fn follow(&self, earlier: &Queue) -> Result<()> {
        let captures = self.stream.capture().zip(earlier.stream.capture());
        if !captures.is_some_and(|(ours, theirs)| Arc::ptr_eq(ours, theirs)) {
            self.check_runs()?;
            earlier.check_runs()?;
        }
        if self.gpu.driver() != earlier.gpu.driver() {
            return Err(Error::invalid("the streams belong to different drivers"));
        }
        self.depend_on(&earlier.timeline.ticket())
    }

    /// Runs `callback` on the driver's thread after the work queued so far.
    pub(crate) fn add_callback(
        &self,
        callback: impl FnOnce(cuda_driver::Result<()>) + Send + 'static,
    ) -> Result<()> {
        self.check_runs()?;
        let timeline = Arc::downgrade(&self.timeline);
        let epoch = self.timeline.end_epoch();
        Ok(self.raw().add_callback(move |outcome| {
            if let Some(timeline) = timeline.upgrade().filter(|_| outcome.is_ok()) {
                timeline.reach(epoch);
            }
            callback(outcome);
        })?)
    }

    pub(crate) fn is_idle(&self, _: &Entered) -> Result<bool> {
        self.timeline.query_stream(&self.stream)
    }

    pub(crate) fn synchronize(&self, entered: &Entered) -> Result<()> {
        self.check_runs()?;
        let epoch = self.timeline.end_epoch();
        self.gpu.call(entered, |_| self.raw().synchronize())?;
        self.timeline.reach(epoch);
        Ok(())
    }
}

/// Ends a dropped stream's timeline, and destroys the stream when that is safe.
struct Closer {
    timeline: Arc<Timeline>,
    is_ours: bool,
    is_green: bool,
    gpu: DeviceState,
}

impl Teardown for Closer {
    const DISTURBS_CAPTURES: bool = false;

    fn frees_memory(&self) -> bool {
        false
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let must_finish_first =
            self.is_green || (self.is_ours && self.gpu.shared().has_pools.load(Relaxed));
        let has_tickets = Arc::strong_count(&self.timeline) > 1;
        let last = self.timeline.ticket();
        let stream = self.timeline.close(must_finish_first || has_tickets);
        self.gpu.leftovers().add(last, stream.filter(|_| must_finish_first));
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:?})", self.raw().as_raw())
    }
}
