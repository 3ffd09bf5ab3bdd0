//! Streams that were dropped with work queued.
//!
//! If one were destroyed so, a thread of the driver's would finish it later, and visit the pools
//! behind it at a moment that no pool's destruction could keep clear of.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use cuda_driver::{CaptureStatus, ErrorKind, Stream};

use crate::Error;
use crate::sync::lock;

/// The fewest drops of streams between two sweeps.
const FEW: usize = 8;

/// Whether a pool has been made on any device of one driver. Until then, no stream is kept.
#[derive(Debug, Clone, Default)]
pub(crate) struct PoolsMade(Arc<AtomicBool>);

#[derive(Debug)]
pub(crate) struct Leftovers {
    pools_made: PoolsMade,
    kept: Mutex<Kept>,
}

#[derive(Debug, Default)]
struct Kept {
    streams: Vec<Stream>,
    busy_at_last_sweep: usize,
    drops_since_sweep: usize,
}

/// Whether work may still run after `error`, and the stream can be dealt with later.
fn leaves_doubt(error: &cuda_driver::Error) -> bool {
    error.code().is_some() && !error.is_context_lost() && error.kind() != ErrorKind::ShutDown
}

fn is_refused(stream: &Stream) -> bool {
    stream.context().is_current().is_err_and(|error| error.code().is_none())
}

fn may_be_busy(stream: &Stream) -> bool {
    let ask = || match stream.capture_status()? {
        CaptureStatus::None => stream.context().driver().with_relaxed_capture(|| stream.query())?,
        // A query would ruin the capture.
        _ => Ok(true),
    };
    ask().map_or_else(|error| leaves_doubt(&error), |is_idle| !is_idle)
}

impl Leftovers {
    pub(crate) fn new(pools_made: PoolsMade) -> Self {
        Self { pools_made, kept: Mutex::default() }
    }

    pub(crate) fn note_pool(&self) {
        self.pools_made.0.store(true, Ordering::Relaxed);
    }

    /// Destroys `stream` now if that is safe, or else once it is found to have finished.
    pub(crate) fn destroy(&self, stream: Stream) {
        // A forked child or a callback gets no further than this, and so sweeps nothing.
        if !self.pools_made.0.load(Ordering::Relaxed) || is_refused(&stream) {
            return;
        }
        let busy = Some(stream).filter(may_be_busy);
        let mut kept = lock(&self.kept);
        kept.streams.extend(busy);
        kept.drops_since_sweep += 1;
        // So that a sweep costs each drop no more than a query or two.
        let is_due = kept.drops_since_sweep >= FEW.max(kept.busy_at_last_sweep);
        drop(kept);
        if is_due {
            self.sweep();
        }
    }

    /// Destroys the streams that have finished.
    pub(crate) fn sweep(&self) {
        let streams = std::mem::take(&mut lock(&self.kept).streams);
        let (busy, finished): (Vec<_>, Vec<_>) = streams.into_iter().partition(may_be_busy);
        let mut kept = lock(&self.kept);
        (kept.busy_at_last_sweep, kept.drops_since_sweep) = (busy.len(), 0);
        kept.streams.extend(busy);
        drop(kept);
        finished.into_iter().for_each(destroy_late);
    }

    /// Waits for the streams that are left, and destroys them.
    pub(crate) fn finish(&mut self) {
        let kept = self.kept.get_mut().unwrap_or_else(PoisonError::into_inner);
        for stream in kept.streams.drain(..) {
            let driver = stream.context().driver().clone();
            if let Ok(Err(error)) | Err(error) =
                driver.with_relaxed_capture(|| stream.synchronize())
                && leaves_doubt(&error)
            {
                driver.report_drop_error(&error);
                stream.into_raw();
            }
        }
    }
}

fn destroy_late(stream: Stream) {
    let driver = stream.context().driver().clone();
    if let Err(error) = stream.close()
        && error.kind() != ErrorKind::ShutDown
    {
        // Wrapped, so that the close of some other stream does not return it as its own.
        driver.report_drop_error(&Error::from(error));
    }
}
