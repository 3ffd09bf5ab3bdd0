//! The program's contexts and open captures, and waiting for all its work.

use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use cuda_core::Result;
use cuda_core::driver::sys::{CUcontext, CUstream, CUstreamCaptureStatus};
use cuda_core::driver::{Context, Event, EventFlags};

use crate::failure::real;
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::process::ThreadNumber;
use crate::{gate, lock};

const POLL: Duration = Duration::from_micros(50);

/// The handle of the per-thread default stream.
pub(crate) const PER_THREAD_STREAM: CUstream = without_provenance_mut(2);

/// The context that a resource ends with. A green context counts as its primary one.
#[derive(Clone, Copy)]
pub(crate) struct Home {
    pub(crate) gpu: &'static Gpu,
    /// The handle, unless it is the primary context.
    pub(crate) created: Option<usize>,
}

impl PartialEq for Home {
    fn eq(&self, other: &Self) -> bool {
        self.gpu.is(other.gpu) && self.created == other.created
    }
}

#[derive(Default)]
pub(crate) struct Contexts {
    known: Mutex<Known>,
    changed: Condvar,
}

#[derive(Default)]
struct Known {
    created: Vec<Home>,
    greens: Vec<(usize, &'static Gpu)>,
    captures: Vec<Capture>,
    /// Waits for whole contexts, which would ruin a capture. While one is open, they are yet to begin.
    waits: usize,
    /// The threads that those hold up.
    queued: usize,
}

impl Known {
    fn is_this_thread_capturing(&self) -> bool {
        self.captures.iter().any(|capture| capture.thread == ThreadNumber::this())
    }
}

struct Capture {
    stream: usize,
    thread: ThreadNumber,
    home: Home,
}

impl Capture {
    fn is_on(&self, stream: CUstream) -> bool {
        self.stream == stream.addr()
            && (stream != PER_THREAD_STREAM || self.thread == ThreadNumber::this())
    }
}

/// Leave to wait for whole contexts. No capture begins, and no context ends, until it is dropped.
pub(crate) struct Wait(&'static Hook);

impl Contexts {
    /// Once no wait is in progress.
    fn between_waits(&self) -> MutexGuard<'_, Known> {
        self.queue_while(|known| known.waits > 0 && known.captures.is_empty())
    }

    fn queue_while(&self, is_held: impl FnMut(&mut Known) -> bool) -> MutexGuard<'_, Known> {
        let mut known = lock(&self.known);
        known.queued += 1;
        known = self.changed.wait_while(known, is_held).unwrap_or_else(PoisonError::into_inner);
        known.queued -= 1;
        self.changed.notify_all();
        known
    }

    /// `None` if it does not come to hold by the deadline.
    fn once(&self, holds: fn(&Known) -> bool, deadline: Instant) -> Option<MutexGuard<'_, Known>> {
        let left = deadline.saturating_duration_since(Instant::now());
        let waited = self.changed.wait_timeout_while(lock(&self.known), left, |it| !holds(it));
        Some(waited.unwrap_or_else(PoisonError::into_inner).0).filter(|known| holds(known))
    }

    /// For a thread with no [`Wait`], before it begins one. Waits that overlap would otherwise hold
    /// others up for good.
    pub(crate) fn let_the_queue_go_first(&self) {
        let has_queue = |known: &mut Known| known.queued > 0 && known.captures.is_empty();
        drop(self.changed.wait_while(lock(&self.known), has_queue));
    }

    pub(crate) fn add(&self, home: Home) {
        lock(&self.known).created.push(home);
    }

    pub(crate) fn add_green(&self, handle: usize, gpu: &'static Gpu) {
        lock(&self.known).greens.push((handle, gpu));
    }

    pub(crate) fn created(&self, handle: usize) -> Option<Home> {
        lock(&self.known).created.iter().copied().find(|home| home.created == Some(handle))
    }

    /// Runs `end`, and forgets the context if it says that it has ended.
    pub(crate) fn end(&self, home: Home, end: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let mut known = self.between_waits();
        let has_ended = end()?;
        if has_ended {
            known.created.retain(|&it| it != home);
            known.captures.retain(|capture| capture.home != home);
            self.changed.notify_all();
            known.greens.retain(|&(_, gpu)| home != Home { gpu, created: None });
        }
        Ok(has_ended)
    }

    pub(crate) fn remove_green(&self, handle: usize) {
        self.between_waits().greens.retain(|&(green, _)| green != handle);
    }

    pub(crate) fn begin_capture(
        &self,
        stream: CUstream,
        home: Home,
        begin: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // A wait that is yet to begin needs this thread's other capture to end.
        let is_held = |known: &mut Known| known.waits > 0 && !known.is_this_thread_capturing();
        let mut known = lock(&self.known);
        while is_held(&mut known) {
            drop(known);
            gate::step_out(|| drop(self.queue_while(is_held)))?;
            known = lock(&self.known);
        }
        begin()?;
        known.captures.push(Capture { stream: stream.addr(), thread: ThreadNumber::this(), home });
        Ok(())
    }

    /// Runs `end`, and forgets the stream's capture if it says that it has ended.
    pub(crate) fn end_capture(&self, stream: CUstream, end: impl FnOnce() -> bool) {
        let mut known = lock(&self.known);
        if !known.captures.iter().any(|capture| capture.is_on(stream)) {
            drop(known);
            end();
        } else if end() {
            known.captures.retain(|capture| !capture.is_on(stream));
            self.changed.notify_all();
        }
    }

    pub(crate) fn is_any_capturing(&self) -> bool {
        !lock(&self.known).captures.is_empty()
    }

    pub(crate) fn is_this_thread_capturing(&self) -> bool {
        lock(&self.known).is_this_thread_capturing()
    }
}

impl Hook {
    pub(crate) fn current_context() -> Result<CUcontext> {
        let mut context = null_mut();
        // SAFETY: `context` is writable.
        unsafe { real!(cuCtxGetCurrent(&mut context))? };
        Ok(context)
    }

    pub(crate) fn current_home(&'static self) -> Result<Home> {
        let mut device = 0;
        // SAFETY: `device` is writable.
        unsafe { real!(cuCtxGetDevice(&mut device))? };
        let gpu = self.note_use(self.gpu(device)?);
        let created = self.contexts.created(Self::current_context()?.addr());
        Ok(created.unwrap_or(Home { gpu, created: None }))
    }

    /// # Safety
    /// `context` is live.
    pub(crate) unsafe fn home_of(&'static self, context: CUcontext) -> Result<Home> {
        // SAFETY: the caller vouches for the context, which is popped again.
        unsafe {
            real!(cuCtxPushCurrent_v2(context))?;
            let home = self.current_home();
            real!(cuCtxPopCurrent_v2(&mut null_mut())).and(home)
        }
    }

    /// Enabling peer access covers the driver's allocations, but not the mappings that stand in for them.
    pub(crate) fn note_use(&'static self, gpu: &'static Gpu) -> &'static Gpu {
        if !gpu.is_used() {
            self.ledger().add_peer(gpu);
            gpu.note_use();
        }
        gpu
    }

    /// The device's live contexts, the primary one first.
    pub(crate) fn contexts_on(&self, gpu: &Gpu) -> Result<Vec<Context>> {
        let mut handles = Vec::from_iter(gpu.primary_context()?);
        let known = lock(&self.contexts.known);
        let created = known.created.iter().filter(|home| home.gpu.is(gpu));
        handles.extend(created.filter_map(|home| home.created).map(|it| it as CUcontext));
        // SAFETY: the program ends no context that it is using, nor any during a sleep or a `Wait`.
        Ok(handles.into_iter().map(|it| unsafe { Context::borrow_raw(&gpu.device, it) }).collect())
    }

    /// `None` while a capture is open.
    pub(crate) fn begin_wait(&'static self) -> Option<Wait> {
        let mut known = lock(&self.contexts.known);
        if !known.captures.is_empty() {
            return None;
        }
        known.waits += 1;
        Some(Wait(self))
    }

    /// Like [`Hook::begin_wait`], and holds new captures back until the open ones end, or the deadline.
    pub(crate) fn begin_wait_by(&'static self, deadline: Instant) -> Option<Wait> {
        if self.contexts.is_this_thread_capturing() {
            return None;
        }
        self.contexts.once(|known| known.queued == 0, deadline)?.waits += 1;
        let wait = Wait(self);
        let is_clear = self.contexts.once(|known| known.captures.is_empty(), deadline).is_some();
        is_clear.then_some(wait)
    }
}

impl Gpu {
    /// `None` if it is not active, since retaining it would then create it.
    pub(crate) fn primary_context(&self) -> Result<Option<CUcontext>> {
        if !self.is_primary_active()? {
            return Ok(None);
        }
        Ok(Some(self.device.primary_context()?.as_raw()))
    }

    pub(crate) fn is_primary_active(&self) -> Result<bool> {
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: both are writable.
        unsafe {
            real!(cuDevicePrimaryCtxGetState(self.device.as_raw(), &mut flags, &mut is_active))?
        };
        Ok(is_active != 0)
    }
}

impl Wait {
    pub(crate) fn for_all_work(&self) -> Result<()> {
        self.0.gpus.iter().try_for_each(|gpu| self.for_work_on(gpu))
    }

    pub(crate) fn for_work_on(&self, gpu: &Gpu) -> Result<()> {
        let contexts = self.0.contexts_on(gpu)?;
        for context in &contexts {
            context.synchronize()?;
        }
        Ok(self.mark_greens(gpu, &contexts)?.iter().try_for_each(Event::synchronize)?)
    }

    /// Whether all work has finished by the deadline. It needs CUDA 12.5.
    pub(crate) fn poll_until(&self, deadline: Instant) -> Result<bool> {
        for gpu in &self.0.gpus {
            let contexts = self.0.contexts_on(gpu)?;
            let marks = contexts.iter().map(Context::mark).collect::<Result<Vec<_>, _>>()?;
            let greens = self.mark_greens(gpu, &contexts)?;
            for event in marks.iter().flat_map(|mark| mark.events()).chain(&greens) {
                while !event.query()? {
                    if Instant::now() > deadline {
                        return Ok(false);
                    }
                    thread::sleep(POLL);
                }
            }
        }
        Ok(true)
    }

    /// The primary context's wait misses the graphs that run in its green contexts.
    fn mark_greens(&self, gpu: &Gpu, contexts: &[Context]) -> Result<Vec<Event>> {
        let (greens, mut events) = (lock(&self.0.contexts.known).greens.clone(), Vec::new());
        for (green, _) in greens.into_iter().filter(|(_, owner)| owner.is(gpu)) {
            let Some(primary) = contexts.first() else { continue };
            let event = Event::create(primary, EventFlags::DISABLE_TIMING)?;
            // SAFETY: the green context is live during a `Wait`, and the event is of its primary.
            unsafe { real!(cuGreenCtxRecordEvent(green as _, event.as_raw()))? };
            events.push(event);
        }
        Ok(events)
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        lock(&self.0.contexts.known).waits -= 1;
        self.0.contexts.changed.notify_all();
    }
}

/// # Safety
/// `stream` is live.
pub(crate) unsafe fn is_capturing(stream: CUstream) -> Result<bool> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller vouches for the stream, and `status` is writable.
    unsafe { real!(cuStreamIsCapturing(stream, &mut status))? };
    Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// # Safety
/// `stream` is live.
pub(crate) unsafe fn context_of(stream: CUstream) -> Result<CUcontext> {
    let mut context = null_mut();
    // SAFETY: the caller vouches for the stream, and `context` is writable.
    unsafe { real!(cuStreamGetCtx(stream, &mut context))? };
    Ok(context)
}
