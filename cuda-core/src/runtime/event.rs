//! Events.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use cuda_driver::EventFlags;

use super::{Device, Stream};
use crate::base::{Epoch, Error, ErrorKind, Result, close};
use crate::context::{Fallible, Need, Teardown, Ticket, Timeline};
use crate::graph::capture::{Capture, SharedEvent};
use crate::memory::EdgeStart;

/// A marker in a stream, to wait for or to time. It counts as finished until it is recorded.
///
/// ```
/// # use cuda_core::Event;
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let (mut start, mut end) = (Event::timed(&device)?, Event::timed(&device)?);
/// start.record(&stream)?;
/// let zeros = stream.zeros::<f32>(1 << 20)?;
/// end.record(&stream)?;
/// println!("{:?}", end.elapsed_since(&start)?);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Event {
    /// Graphs that record it keep it too. It is replaced, rather than recorded again, while an open
    /// capture has it.
    raw: SharedEvent,
    timed: bool,
    /// What a capture's branches wait for in place of a timed event, which is a node there.
    for_branches: Option<SharedEvent>,
    /// The capture in which it was last recorded. Outside that, it marks nothing unless it is timed.
    capture: Option<Arc<Capture>>,
    /// Its place in that capture.
    edge: Option<EdgeStart>,
    /// The work that it marks, so that a wait for it shows how far that stream has got.
    marked: Option<(Weak<Timeline>, Epoch)>,
    /// What that work depends on that may fail.
    pub(super) dependencies: Vec<Arc<Fallible>>,
    /// Other code or a graph has its handle, and may record it anywhere.
    is_exposed: AtomicBool,
    device: Device,
}

static_assertions::assert_impl_all!(Event: Send, Sync);

impl Teardown for cuda_driver::Event {
    const DISTURBS_CAPTURES: bool = false;

    fn is_slow(&self) -> bool {
        false
    }

    fn frees_memory(&self) -> bool {
        false
    }
}

impl Event {
    /// An event that keeps no time, which makes it cheaper.
    pub fn new(device: &Device) -> Result<Self> {
        Self::create(device, EventFlags::DISABLE_TIMING)
    }

    /// An event for [`Event::elapsed_since`].
    pub fn timed(device: &Device) -> Result<Self> {
        Self::create(device, EventFlags::empty())
    }

    pub(crate) fn create(device: &Device, flags: EventFlags) -> Result<Self> {
        let create = || Ok(cuda_driver::Event::create(device.context(), flags)?);
        let recover = |error| device.gpu().recover(error, Need::unknown("an event"), &mut &create);
        Ok(Self::wrap(device, create().or_else(recover)?, flags))
    }

    pub(crate) fn wrap(device: &Device, raw: cuda_driver::Event, flags: EventFlags) -> Self {
        let timed = !flags.contains(EventFlags::DISABLE_TIMING);
        Self {
            raw: Arc::new(device.gpu().deferred_drop(raw)),
            timed,
            for_branches: None,
            capture: None,
            edge: None,
            marked: None,
            dependencies: Vec::new(),
            is_exposed: AtomicBool::new(flags.contains(EventFlags::INTERPROCESS)),
            device: device.clone(),
        }
    }

    /// The event's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The raw event, valid while `self` is.
    pub fn as_raw(&self) -> cuda_driver::sys::CUevent {
        self.is_exposed.store(true, Ordering::Relaxed);
        self.raw.as_raw()
    }

    /// Marks the work queued on `stream` so far, in place of any earlier mark.
    ///
    /// In a capture, a timed event is recorded by each replay, so it can time part of a graph.
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        if *stream.device() != self.device {
            return Err(Error::invalid("an event is recorded on a stream of its own device"));
        }
        // A time that is taken once, outside the graph, would pass for that of each replay.
        let _operation = if self.timed { stream.begin_work()? } else { stream.begin()? };
        let edge = stream.capture().map(|capture| capture.used.start_edge(stream));
        self.edge = None;
        let epoch = stream.timeline().end_epoch();
        let linked = self.capture.clone().filter(|last| last.events.has(&self.raw));
        match (stream.capture(), linked) {
            (Some(capture), _) if self.timed => self.record_in_replays(capture, stream)?,
            (_, None) => record_on(stream, &self.raw)?,
            (_, Some(_)) if !*self.is_exposed.get_mut() => self.raw = record_new(stream)?,
            // Its handle must stay the same.
            (capture, Some(last)) => {
                if let Some(capture) = capture {
                    capture.events.add(&self.raw);
                }
                last.events.apart_from_end(|| self.raw.record(stream.queue().raw()))?;
            }
        }
        self.marked = Some((Arc::downgrade(stream.timeline()), epoch));
        self.dependencies = Ticket::new(stream.timeline(), epoch).dependencies();
        self.capture = stream.capture().cloned();
        self.edge = edge;
        Ok(())
    }

    fn record_in_replays(&mut self, capture: &Capture, stream: &Stream) -> Result<()> {
        capture.admit_outer_node("a timed event")?;
        capture.keep(&self.raw);
        *self.is_exposed.get_mut() = true;
        // SAFETY: the graph keeps the event.
        unsafe { self.raw.record_external(stream.queue().raw())? };
        self.for_branches = Some(record_new(stream)?);
        Ok(())
    }

    /// Whether the marked work has finished.
    pub fn is_finished(&self) -> Result<bool> {
        let event = self.runnable()?;
        let is_finished = self.device.gpu().enter_and_call(|_| event.query())?;
        if is_finished {
            self.note_finished()?;
        }
        Ok(is_finished)
    }

    /// Blocks until the marked work has finished.
    pub fn synchronize(&self) -> Result<()> {
        let event = self.runnable()?;
        self.device.gpu().enter_and_call(|_| event.synchronize())?;
        self.note_finished()
    }

    /// It fails, each time, if the marked work has.
    fn note_finished(&self) -> Result<()> {
        self.progress_note()();
        let outcome = self.dependencies.iter().try_for_each(|work| work.check());
        if outcome.is_err()
            && let Some((timeline, epoch)) = &self.marked
            && let Some(timeline) = timeline.upgrade()
        {
            timeline.report_failure(*epoch)?;
        }
        outcome
    }

    /// What to call once the work that it marks now has finished.
    pub(super) fn progress_note(&self) -> impl FnOnce() + Send + use<> {
        let marked = self.marked.clone().filter(|_| !self.is_exposed.load(Ordering::Relaxed));
        move || {
            if let Some((timeline, epoch)) = marked
                && let Some(timeline) = timeline.upgrade()
            {
                timeline.reach(epoch);
            }
        }
    }

    /// Blocks until both events have finished, and returns the GPU's time from `start` to this one.
    /// That is zero if `start` came later.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        if !(self.timed && start.timed) {
            return Err(Error::invalid("only events made by Event::timed keep time"));
        }
        start.synchronize()?;
        self.synchronize()?;
        self.device.gpu().enter_and_call(|_| self.raw.elapsed_since(&start.raw))
    }

    /// Does what dropping does, and returns the error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        close(self.device.driver().clone(), self)
    }

    /// The driver's event, unless it marks work that was only recorded in a graph.
    pub(crate) fn runnable(&self) -> Result<&cuda_driver::Event> {
        match &self.capture {
            Some(capture) if !(self.timed && capture.has_ended()) => Err(crosses_capture()),
            _ => Ok(&self.raw),
        }
    }
}

impl Stream {
    /// A new event that marks the work queued so far.
    pub fn record_event(&self) -> Result<Event> {
        let mut event = Event::new(self.device())?;
        let work = self.timeline().ticket();
        event.record(self)?;
        // The result may be recorded again, so buffers' waits need an event of their own here.
        _ = work.mark();
        Ok(event)
    }

    /// Makes later work wait for what `event` marks now. The host does not wait.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        let _operation = self.begin()?;
        let raw = match (self.capture(), &event.capture) {
            (None, _) => event.runnable()?,
            (Some(ours), Some(theirs)) if Arc::ptr_eq(ours, theirs) => {
                let captured = event.for_branches.as_ref().unwrap_or(&event.raw);
                if !ours.events.has(captured) {
                    // It is from before a conditional node, which all of the body's later work follows.
                    return Ok(());
                }
                captured
            }
            (Some(_), _) => return Err(crosses_capture()),
        };
        if !event.dependencies.is_empty() {
            self.timeline().depend_on(event.dependencies.iter().cloned());
        }
        self.queue().raw().wait_event(raw)?;
        if let Some((capture, edge)) = self.capture().zip(event.edge.as_ref()) {
            capture.used.end_edge(edge, self);
        }
        Ok(())
    }
}

fn record_on(stream: &Stream, event: &SharedEvent) -> Result<()> {
    if let Some(capture) = stream.capture() {
        capture.events.add(event);
    }
    Ok(event.record(stream.queue().raw())?)
}

fn record_new(stream: &Stream) -> Result<SharedEvent> {
    let event = cuda_driver::Event::create(stream.device().context(), EventFlags::DISABLE_TIMING)?;
    let event = Arc::new(stream.gpu().deferred_drop(event));
    record_on(stream, &event).map(|()| event)
}

fn crosses_capture() -> Error {
    Error::of(ErrorKind::Capture, "an event cannot carry a wait into or out of a capture")
}
