//! Waiting for all the work in a context.
//!
//! The driver's wait for a primary context, and its event, miss the graphs that run on the streams
//! of its green contexts. A green context's own event covers those, so each is marked as well.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cuda_sys::{CUgreenCtx, symbols};

use crate::{Context, Event, EventFlags, Result};

/// All the work that a context had been given at one moment. See [`Context::mark`].
#[derive(Debug)]
pub struct ContextMark(Vec<Event>);

impl ContextMark {
    /// Whether the marked work has finished.
    pub fn query(&self) -> Result<bool> {
        self.0.iter().try_fold(true, |all, event| Ok(all && event.query()?))
    }

    /// Waits for the marked work.
    pub fn synchronize(&self) -> Result<()> {
        self.0.iter().try_for_each(Event::synchronize)
    }

    /// The events that together cover the work, for a stream to wait on.
    pub fn events(&self) -> &[Event] {
        &self.0
    }
}

/// One entry for each live [`GreenContext`](crate::GreenContext) handle of a driver.
#[derive(Default)]
pub(crate) struct GreenContexts(Mutex<Vec<Entry>>);

/// Raw handles, as addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    primary: usize,
    green: usize,
}

impl GreenContexts {
    fn lock(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Includes a green context in its primary context's waits. Drop it before the green context ends.
#[derive(Debug)]
pub(crate) struct Membership {
    primary: Context,
    entry: Entry,
}

impl Membership {
    pub(crate) fn new(primary: &Context, green: CUgreenCtx) -> Self {
        let entry = Entry { primary: primary.as_raw().addr(), green: green.expose_provenance() };
        if !primary.driver().is_forked() {
            let mut entries = primary.driver().green_contexts().lock();
            let place = entries.partition_point(|earlier| *earlier < entry);
            entries.insert(place, entry);
        }
        Self { primary: primary.clone(), entry }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // A forked child may have inherited the lock held.
        if !self.primary.driver().is_forked() {
            let mut entries = self.primary.driver().green_contexts().lock();
            if let Ok(place) = entries.binary_search(&self.entry) {
                entries.remove(place);
            }
        }
    }
}

impl Context {
    /// Waits for all work in the context, and in each [`GreenContext`](crate::GreenContext) of it that
    /// has a handle. It fails while a capture is open, and ruins that unless it is one of
    /// `cuda-core`'s. Those do not begin until it has returned.
    pub fn synchronize(&self) -> Result<()> {
        let driver = self.driver();
        if driver.gate().has_retired()
            && let Ok(mark) = self.mark()
        {
            // Without this, a query would ruin a global capture in another context.
            _ = driver.with_relaxed_capture(|| driver.wait_outside(|| mark.query()));
        }
        let wait = || {
            let greens = ContextMark(self.mark_green_contexts()?);
            // SAFETY: the call takes no arguments.
            unsafe { call_in!(self, cuCtxSynchronize())? };
            greens.synchronize()
        };
        driver.keeping_pools(|| self.unless_capturing(&symbols::cuCtxSynchronize, wait))
    }

    /// Marks the work that [`Context::synchronize`] would wait for now. It needs CUDA 12.5, and fails
    /// while a capture is open.
    pub fn mark(&self) -> Result<ContextMark> {
        let own = Event::create(self, EventFlags::DISABLE_TIMING)?;
        self.unless_capturing(&symbols::cuCtxRecordEvent, || {
            // SAFETY: both are live, and the event belongs to the context.
            unsafe { call_in!(self, cuCtxRecordEvent(self.as_raw(), own.as_raw()))? };
            let mut events = self.mark_green_contexts()?;
            events.push(own);
            Ok(ContextMark(events))
        })
    }

    fn mark_green_contexts(&self) -> Result<Vec<Event>> {
        self.driver().admit(&symbols::cuGreenCtxRecordEvent)?;
        // Declared first, so that a failure destroys the events with the lock open.
        let mut events = Vec::new();
        let entries = self.driver().green_contexts().lock();
        for same in entries.chunk_by(Entry::eq) {
            if same[0].primary != self.as_raw().addr() {
                continue;
            }
            let green = std::ptr::with_exposed_provenance_mut(same[0].green);
            events.push(Event::create(self, EventFlags::DISABLE_TIMING)?);
            let event = events[events.len() - 1].as_raw();
            // SAFETY: a green context is live while it has an entry, and the event is of its primary.
            unsafe { call_in!(self, cuGreenCtxRecordEvent(green, event))? };
        }
        Ok(events)
    }
}
