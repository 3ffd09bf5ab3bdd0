//! Streams that were dropped with work queued.
//!
//! If one were destroyed so, a thread of the driver's would finish it later, and visit the pools
//! behind it at a moment that no pool's destruction could keep clear of.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use cuda_driver::{CaptureStatus, ErrorKind, Stream};

use crate::Error;
use crate::sync::lock;

/// How many streams are kept before the finished ones are looked for.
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
}

/// A stream that cannot be asked has nothing left to run, or cannot be destroyed either.
fn is_busy(stream: &Stream) -> bool {
    let driver = stream.context().driver();
    // A query would ruin the stream's own capture.
    matches!(stream.capture_status(), Ok(CaptureStatus::None))
        && matches!(driver.with_relaxed_capture(|| stream.query()), Ok(Ok(false)))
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
        if !(self.pools_made.0.load(Ordering::Relaxed) && is_busy(&stream)) {
            return;
        }
        let mut kept = lock(&self.kept);
        kept.streams.push(stream);
        let is_due = kept.streams.len() >= FEW.max(2 * kept.busy_at_last_sweep);
        drop(kept);
        if is_due {
            self.sweep();
        }
    }

    /// Destroys the streams that have finished.
    pub(crate) fn sweep(&self) {
        let streams = std::mem::take(&mut lock(&self.kept).streams);
        let (busy, finished): (Vec<_>, Vec<_>) = streams.into_iter().partition(is_busy);
        let mut kept = lock(&self.kept);
        kept.busy_at_last_sweep = busy.len();
        kept.streams.extend(busy);
        drop(kept);
        finished.into_iter().for_each(destroy_late);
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

impl Drop for Leftovers {
    fn drop(&mut self) {
        for stream in self.kept.get_mut().unwrap_or_else(PoisonError::into_inner).streams.drain(..)
        {
            // If this fails, its work has ended with the context.
            _ = stream.context().driver().with_relaxed_capture(|| stream.synchronize());
        }
    }
}
