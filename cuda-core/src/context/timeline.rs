//! How far a stream has got.
//!
//! Whoever has queued work reads the current epoch, which is one load. Whoever waits for the stream,
//! queries it or records an event on it first ends the epoch, and on success raises the one that is
//! known to have finished. So finished work can be told without an event for each operation, and
//! without waiting for what was queued later.
//!
//! Relaxed accesses to the epoch suffice, since the driver orders the calls on a stream: if work is
//! queued after a wait began, its thread sees that the wait ended an epoch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use cuda_driver::{Driver, Event, EventFlags};

use super::fallible::Dependencies;
use super::generation::AtomicGeneration;
use super::marking::Marking;
use super::queue::DriverStream;
use super::{
    Activity, DeferredDrop, DriverState, Entered, Generation, Progress, StreamId, Teardown, Ticket,
};
use crate::base::{Epoch, Mutex, Rank, Result, TaskKey, slow_path};

/// With this many events pending, the oldest is queried before another is made.
const FEW_MARKS: usize = 4;
const MOST_SPARE_MARKS: usize = 32;

/// It outlives its stream for as long as tickets name it, and then holds one event at most.
pub(crate) struct Timeline {
    id: StreamId,
    generation: AtomicGeneration,
    current: AtomicU64,
    finished: AtomicU64,
    /// The last epoch of a stream that has been dropped, and otherwise `Epoch::OPEN`.
    last: AtomicU64,
    pub(super) marking: Marking,
    activity: Activity,
    marks: DeferredDrop<Mutex<Marks>>,
    pub(super) dependencies: Dependencies,
    /// The last task to await its work or memory for it, or else zero.
    awaiter: AtomicUsize,
}

#[derive(Default)]
struct Marks {
    /// Taken when the stream is dropped.
    stream: Option<Arc<DriverStream>>,
    /// Oldest first.
    pending: VecDeque<Arc<Mark>>,
    spare: Vec<Event>,
}

impl Teardown for Mutex<Marks> {
    const DISTURBS_CAPTURES: bool = false;

    fn frees_memory(&self) -> bool {
        false
    }
}

/// An event that was recorded at the end of an epoch.
pub(super) struct Mark {
    pub(super) event: Event,
    epoch: Epoch,
    /// The ID of a stream that has been made to wait for it, and need not be again.
    pub(super) last_waiter: AtomicU64,
}

impl Progress for Timeline {
    #[inline]
    fn id(&self) -> StreamId {
        self.id
    }

    #[inline]
    fn activity(&self) -> &Activity {
        &self.activity
    }

    #[inline]
    fn is_known_finished(&self, epoch: Epoch) -> bool {
        let finished = self.finished.load(Acquire);
        finished >= epoch.0 || finished >= self.last.load(Relaxed)
    }

    #[inline]
    fn has_unreported_failure(&self) -> bool {
        self.dependencies.has_unreported_failure()
    }

    fn renew_after(&self, discard: Generation) {
        if self.generation() < discard {
            self.generation.advance();
        }
    }
}

impl Timeline {
    pub(super) fn new(driver: &Arc<DriverState>, stream: Arc<DriverStream>) -> Self {
        let marks = Marks { stream: Some(stream), ..Marks::default() };
        Self {
            id: StreamId::next(),
            generation: AtomicGeneration::next(),
            dependencies: Dependencies::default(),
            current: AtomicU64::new(Epoch::START.0 + 1),
            finished: AtomicU64::new(Epoch::START.0),
            last: AtomicU64::new(Epoch::OPEN.0),
            marking: Marking::default(),
            activity: Activity::default(),
            awaiter: AtomicUsize::new(0),
            marks: DeferredDrop::new(driver, Mutex::new(Rank::Timeline, marks)),
        }
    }

    #[inline(always)]
    pub(crate) fn generation(&self) -> Generation {
        self.generation.get()
    }

    /// The epoch of the work that has been queued so far.
    #[inline]
    pub(crate) fn now(&self) -> Epoch {
        Epoch(self.current.load(Relaxed))
    }

    /// The latest epoch that is known to have finished.
    #[inline]
    pub(crate) fn finished(&self) -> Epoch {
        Epoch(self.finished.load(Acquire))
    }

    /// A ticket for the work that has been queued so far.
    pub(crate) fn ticket(self: &Arc<Self>) -> Ticket {
        Ticket::new(self, self.now())
    }

    /// Call just before a wait, a query or a callback, and give the result to [`Timeline::reach`]
    /// if that shows the work to have finished.
    #[inline]
    pub(crate) fn end_epoch(&self) -> Epoch {
        Epoch(self.current.fetch_add(1, Relaxed))
    }

    #[inline]
    pub(crate) fn reach(&self, epoch: Epoch) {
        self.finished.fetch_max(epoch.0, Release);
    }

    /// Whether the stream is one that another library owns, and is capturing.
    pub(super) fn is_captured_by_owner(&self) -> Result<bool> {
        self.marks.lock().stream.as_ref().map_or(Ok(false), |stream| stream.is_captured_by_owner())
    }

    fn driver(&self) -> &Driver {
        self.marks.driver()
    }

    fn resolve(&self, epoch: Epoch) -> Epoch {
        epoch.min(self.now()).min(Epoch(self.last.load(Relaxed)))
    }

    /// The earliest event after `epoch`, which is recorded if there is none. It is `None` if the
    /// epoch is known to have finished.
    pub(super) fn mark(&self, epoch: Epoch) -> Result<Option<Arc<Mark>>> {
        self.mark_in(&mut self.marks.lock(), epoch)
    }

    fn mark_in(&self, marks: &mut Marks, epoch: Epoch) -> Result<Option<Arc<Mark>>> {
        let epoch = self.resolve(epoch);
        if self.is_known_finished(epoch) {
            return Ok(None);
        }
        marks.first_after(epoch).map_or_else(|| self.record(marks), Ok).map(Some)
    }

    fn record(&self, marks: &mut Marks) -> Result<Arc<Mark>> {
        let stream = marks.stream.clone().expect("a dropped stream has a mark or has finished");
        if !stream.is_recording() {
            stream.check_runs()?;
            self.recycle(marks);
            if marks.spare.is_empty() && marks.pending.len() >= FEW_MARKS {
                self.query(&marks.pending[0])?;
                self.recycle(marks);
            }
        }
        let event = match marks.spare.pop() {
            Some(event) => event,
            None => Event::create(stream.raw.context(), EventFlags::DISABLE_TIMING)?,
        };
        let epoch = self.end_epoch();
        if let Err(error) = event.record(&stream.raw) {
            marks.spare.push(event);
            return Err(error.into());
        }
        let mark = Arc::new(Mark { event, epoch, last_waiter: AtomicU64::new(0) });
        marks.pending.push_back(mark.clone());
        Ok(mark)
    }

    fn recycle(&self, marks: &mut Marks) {
        while marks.pending.front().is_some_and(|mark| self.is_known_finished(mark.epoch)) {
            let unused = marks.pending.pop_front().and_then(Arc::into_inner);
            if marks.spare.len() < MOST_SPARE_MARKS {
                marks.spare.extend(unused.map(|mark| mark.event));
            }
        }
    }

    fn query(&self, mark: &Mark) -> Result<bool> {
        let is_finished = self.driver().with_relaxed_capture(|| mark.event.query())??;
        if is_finished {
            self.reach(mark.epoch);
        }
        Ok(is_finished)
    }

    /// Whether all that `stream`, which is this one, has been given has finished.
    pub(super) fn query_stream(&self, stream: &DriverStream) -> Result<bool> {
        stream.check_runs()?;
        let epoch = self.end_epoch();
        let is_idle = self.driver().with_relaxed_capture(|| stream.raw.query())??;
        if is_idle {
            self.reach(epoch);
        }
        Ok(is_idle)
    }

    /// Whether it has work left to run. Unlike a poll, this ends no epoch.
    pub(crate) fn is_busy(self: &Arc<Self>, entered: &Entered) -> bool {
        let marks = self.marks.lock();
        let Some(stream) = &marks.stream else {
            drop(marks);
            return matches!(self.ticket().poll(entered), Ok(false));
        };
        stream.check_runs().is_ok()
            && matches!(self.driver().with_relaxed_capture(|| stream.raw.query()), Ok(Ok(false)))
    }

    pub(crate) fn note_awaiter(&self, task: TaskKey) {
        self.awaiter.store(task.get(), Relaxed);
    }

    pub(crate) fn awaiter(&self) -> Option<TaskKey> {
        TaskKey::from_raw(self.awaiter.load(Relaxed))
    }

    /// For a stream of ours whose capture has ended. What it recorded is not its own work, and
    /// those events can never be queried.
    pub(crate) fn forget_captured_work(&self) {
        let captured = std::mem::take(&mut self.marks.lock().pending);
        self.reach(self.end_epoch());
        drop(captured);
    }

    /// Lets go of a stream that is being dropped, and returns it. If its work cannot be marked, the
    /// timeline keeps it too, for later waits to ask.
    pub(super) fn close(&self, is_needed: bool) -> Option<Arc<DriverStream>> {
        let mut marks = self.marks.lock();
        let stream = marks.stream.clone()?;
        let last = if !is_needed || stream.is_recording() {
            Ok(Epoch::START)
        } else {
            match self.query_stream(&stream) {
                Ok(true) => Ok(self.finished()),
                _ => self.record(&mut marks).map(|mark| mark.epoch),
            }
        };
        if let Ok(last) = &last {
            self.last.store(last.0, Relaxed);
            marks.stream = None;
        }
        drop(marks);

        self.release_events();
        Some(stream)
    }

    /// Destroys the events that a dropped stream no longer needs.
    pub(super) fn release_events(&self) {
        let mut marks = self.marks.lock();
        self.recycle(&mut marks);
        let spare = std::mem::take(&mut marks.spare);
        drop(marks);
        drop(spare);
    }
}

impl Marks {
    fn first_after(&self, epoch: Epoch) -> Option<Arc<Mark>> {
        self.pending.get(self.pending.partition_point(|mark| mark.epoch < epoch)).cloned()
    }
}

impl Ticket {
    /// The same work, as of now if the ticket is open.
    pub(crate) fn resolved(self) -> Self {
        Self { epoch: self.timeline.resolve(self.epoch), ..self }
    }

    /// Makes sure that an event follows the work, so that later work does not hide its end.
    pub(crate) fn mark(&self) -> Result<()> {
        let mut marks = self.timeline.marks.lock();
        // The event would join a capture that its own thread may be editing or ending.
        if marks.stream.as_ref().is_some_and(|stream| stream.is_recording()) {
            return Ok(());
        }
        self.timeline.mark_in(&mut marks, self.epoch).map(drop)
    }

    /// Whether the work has finished, by one query at most. With no event after it, that shows only
    /// once the whole stream is idle.
    pub(crate) fn poll(&self, _: &Entered) -> Result<bool> {
        if self.is_known_finished() {
            return Ok(true);
        }
        let timeline = &self.timeline;
        let marks = timeline.marks.lock();
        match (marks.first_after(timeline.resolve(self.epoch)), &marks.stream) {
            (_, Some(stream)) if stream.is_recording() => Ok(false),
            (Some(mark), _) => {
                drop(marks);
                timeline.query(&mark)
            }
            (None, Some(stream)) if stream.is_captured_by_owner()? => Ok(false),
            (None, Some(stream)) => timeline.query_stream(stream),
            (None, None) => Ok(true),
        }
    }

    /// Whether [`Ticket::wait`] would block. If so, an event follows the work, for the next look.
    pub(crate) fn is_pending(&self, entered: &Entered) -> bool {
        self.poll(entered).is_ok_and(|is_finished| !is_finished && self.mark().is_ok())
    }

    /// Blocks until the work has finished. With no event after it, that takes in all that the
    /// stream has been given by now.
    pub(crate) fn wait(&self, entered: &Entered) -> Result<()> {
        if self.poll(entered)? {
            return Ok(());
        }
        let timeline = &self.timeline;
        let _span = slow_path!("wait", until = "a stream's work");
        if let Some(stream) = &timeline.marks.lock().stream {
            stream.check_runs()?;
        }
        if let Some(mark) = timeline.mark(self.epoch)? {
            timeline.driver().with_relaxed_capture(|| mark.event.synchronize())??;
            timeline.reach(mark.epoch);
        }
        Ok(())
    }
}
