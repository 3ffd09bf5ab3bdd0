//! Streams that were dropped with work queued.
//!
//! They are polled here, so that every list of tickets can tell without a driver call when one has
//! finished. Once a pool exists, the driver's stream is also kept until then. If it were destroyed
//! busy, a thread of the driver's would finish it later, and visit the pools behind it at a moment
//! that no pool's destruction could keep clear of. A green context's stream is always kept, adopted
//! or not: the context must outlive its work, and a wait for the device covers it only while it lives.

use std::sync::Arc;

use cuda_driver::ErrorKind;

use super::queue::DriverStream;
use super::{DriverState, Entered, Pending, Ticket, Timeline};
use crate::base::{Error, Mutex, Rank, close_late};

/// The fewest drops of streams between two sweeps.
const FEW: usize = 8;

pub(super) struct Leftovers {
    shared: Arc<DriverState>,
    kept: Mutex<DroppedStreams>,
}

#[derive(Default)]
struct DroppedStreams {
    streams: Pending<(Arc<Timeline>, Option<Arc<DriverStream>>)>,
    busy_at_last_sweep: usize,
    drops_since_sweep: usize,
}

/// Whether work may still run after `error`.
fn leaves_doubt(error: &Error) -> bool {
    let is_final =
        |error: &cuda_driver::Error| error.is_context_lost() || error.kind() == ErrorKind::ShutDown;
    !error.driver().is_some_and(is_final)
}

impl Leftovers {
    pub(super) fn new(shared: &Arc<DriverState>) -> Self {
        Self { shared: shared.clone(), kept: Mutex::new(Rank::Streams, DroppedStreams::default()) }
    }

    /// Notes a stream's drop, and keeps `stream` until the work of `last` has finished.
    pub(super) fn add(&self, last: Ticket, stream: Option<Arc<DriverStream>>) {
        let busy = (!last.is_known_finished()).then(|| (last.timeline.clone(), stream));
        let mut kept = self.kept.lock();
        if let Some(busy) = busy {
            kept.streams.push(last, busy);
        }
        kept.drops_since_sweep += 1;
        // So that a sweep costs each drop no more than a query or two.
        let is_due = kept.drops_since_sweep >= FEW.max(kept.busy_at_last_sweep);
        drop(kept);
        if is_due && let Ok(entered) = self.shared.enter() {
            self.sweep(&entered);
        }
    }

    /// Lets go of the streams that have finished.
    pub(super) fn sweep(&self, entered: &Entered) {
        let tickets = self.kept.lock().streams.oldest();
        // A stream that cannot be asked now is asked again later.
        for ticket in &tickets {
            _ = ticket.poll(entered);
        }
        let mut kept = self.kept.lock();
        let mut finished = Vec::new();
        kept.streams.take_finished(|stream| finished.push(stream));
        kept.busy_at_last_sweep = kept.streams.streams();
        kept.drops_since_sweep = 0;
        drop((kept, tickets));
        for (timeline, stream) in finished {
            // One that could not be closed at its drop may be now.
            let reclosed = timeline.close(true);
            timeline.release_events();
            close_late(self.shared.driver(), (timeline, stream, reclosed));
        }
    }
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        for (last, (_, stream)) in self.kept.get_mut().streams.take_all() {
            if stream.is_some()
                && let Err(error) = self.shared.enter().and_then(|entered| last.wait(&entered))
                && leaves_doubt(&error)
            {
                self.shared.driver().report_drop_error(&error);
                std::mem::forget(stream);
            }
        }
    }
}
