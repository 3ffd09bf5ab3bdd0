//! The driver's stream, and the rules for touching it.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};

use cuda_driver::{CaptureStatus, EventFlags};

use crate::gpu::Gpu;
use crate::graph::Capture;
use crate::{Error, ErrorKind, Result};

/// A stream without its device's default resource, so that a resource may hold one.
pub(crate) struct Queue {
    raw: ManuallyDrop<cuda_driver::Stream>,
    /// Recorded whenever another stream must wait for this one. If threads race, a waiter gets a
    /// later mark than it asked for, which is still right.
    fence: OnceLock<cuda_driver::Event>,
    role: Role,
    gpu: Gpu,
}

pub(crate) enum Role {
    Owned,
    /// Another library's, which may capture it at any time.
    Adopted {
        /// Taken when the queue is dropped.
        owner: Option<Box<dyn Send + Sync>>,
    },
    Capture(Arc<Capture>),
}

impl Queue {
    pub(super) fn new(gpu: &Gpu, raw: cuda_driver::Stream, role: Role) -> Arc<Self> {
        let raw = ManuallyDrop::new(raw);
        let queue = Arc::new(Self { raw, fence: OnceLock::new(), role, gpu: gpu.clone() });
        gpu.register(&queue);
        queue
    }

    /// Call [`Queue::check_runs`] before queuing work outside a `Submission`.
    #[inline]
    pub(crate) fn raw(&self) -> &cuda_driver::Stream {
        &self.raw
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    #[inline]
    pub(crate) fn is_owned(&self) -> bool {
        matches!(self.role, Role::Owned)
    }

    /// The capture that the stream was made for, open or ended.
    #[inline]
    pub(crate) fn capture(&self) -> Option<&Arc<Capture>> {
        match &self.role {
            Role::Capture(capture) => Some(capture),
            _ => None,
        }
    }

    pub(crate) fn is_captured_by_owner(&self) -> Result<bool> {
        let adopted = matches!(self.role, Role::Adopted { .. });
        Ok(adopted && self.raw.capture_status()? != CaptureStatus::None)
    }

    /// Fails if work queued now would be recorded rather than run.
    #[inline]
    pub(crate) fn check_runs(&self) -> Result<()> {
        if self.is_owned() { Ok(()) } else { self.check_not_captured() }
    }

    fn check_not_captured(&self) -> Result<()> {
        let problem = if self.capture().is_some_and(|capture| capture.is_recording()) {
            "this needs a stream whose work runs, but the stream is capturing a graph"
        } else if self.is_captured_by_owner()? {
            "the library that owns the adopted stream is capturing it"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Capture, problem))
    }

    /// Makes later work wait for what `earlier` has queued so far.
    pub(crate) fn wait_for(&self, earlier: &Queue) -> Result<()> {
        if std::ptr::eq(self, earlier) {
            return Ok(());
        }
        let same_capture =
            self.capture().zip(earlier.capture()).is_some_and(|(a, b)| Arc::ptr_eq(a, b));
        if !same_capture {
            self.check_runs()?;
            earlier.check_runs()?;
        }
        let fence = match earlier.fence.get() {
            Some(fence) => fence,
            None => {
                let fence = earlier.new_event()?;
                earlier.fence.get_or_init(|| fence)
            }
        };
        fence.record(&earlier.raw)?;
        Ok(self.raw.wait_event(fence)?)
    }

    /// A new event that marks the work queued so far.
    pub(crate) fn mark(&self) -> Result<cuda_driver::Event> {
        self.check_runs()?;
        let event = self.new_event()?;
        event.record(&self.raw)?;
        Ok(event)
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        self.check_runs()?;
        self.gpu.beside_captures(|| self.raw.query())
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.check_runs()?;
        self.gpu.beside_captures(|| self.raw.synchronize())
    }

    fn new_event(&self) -> Result<cuda_driver::Event> {
        Ok(cuda_driver::Event::create(self.gpu.context(), EventFlags::DISABLE_TIMING)?)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let raw = unsafe { ManuallyDrop::take(&mut self.raw) };
        match &mut self.role {
            Role::Owned | Role::Capture(_) => self.gpu.leftovers().destroy(raw),
            // The owner may destroy the stream, which uses the pools that the stream has used.
            Role::Adopted { owner } => {
                self.gpu.driver().keeping_pools(|| drop((raw, owner.take())))
            }
        }
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:?})", self.raw.as_raw())
    }
}
