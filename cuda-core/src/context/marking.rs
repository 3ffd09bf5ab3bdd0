//! Keeping a wait to the use that it is for.
//!
//! An event that is recorded only when a conflict arises covers all that its stream has been given since
//! the use, and in a pipeline that is the next step. An event after every operation would slow the streams
//! that hand nothing over. So a stream starts with none. Once it has had part in a conflict, each of its
//! operations ends an epoch, which shows whether later conflicts come late. While they do, it *marks*:
//! an event follows each operation.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Ticket, Timeline};
use crate::base::Epoch;

/// How many operations one late conflict has marked, at least and at most.
const MARKED: (u64, u64) = (64, 4096);

/// These only steer, so a lost update costs no more than one coarse wait.
#[derive(Default)]
pub(super) struct Marking {
    /// Operations are marked before this epoch. It is zero until the first conflict.
    until: AtomicU64,
    last_conflict: AtomicU64,
}

impl Timeline {
    /// Call once an operation that was noted in `epoch` is all queued, on a stream whose work runs.
    #[inline(always)]
    pub(crate) fn end_operation(&self, epoch: Epoch) {
        if self.marking.until.load(Relaxed) != 0 {
            self.set_operation_apart(epoch);
        }
    }

    #[inline(never)]
    fn set_operation_apart(&self, epoch: Epoch) {
        if epoch.0 < self.marking.until.load(Relaxed) {
            // Without the event, a wait is only coarser.
            _ = self.mark(epoch);
        } else if epoch == self.now() {
            self.end_epoch();
        }
    }

    /// Notes that the stream uses what another has. The memory is likely to go back.
    pub(crate) fn note_handover(&self) {
        if self.marking.until.load(Relaxed) == 0 {
            self.marking.last_conflict.store(self.now().0, Relaxed);
            self.marking.until.fetch_max(1, Relaxed);
        }
    }
}

impl Ticket {
    /// For a conflict that needs no wait. It may be a mark that showed the work to be over.
    pub(crate) fn note_finished_conflict(&self) {
        if self.timeline.now().0 < self.timeline.marking.until.load(Relaxed) {
            self.note_conflict();
        }
    }

    /// Notes that another stream needs this work to be over. Call it before the wait is queued.
    pub(crate) fn note_conflict(&self) {
        // An open ticket is for all that the stream is given, so no event can narrow it.
        if self.epoch == Epoch::OPEN {
            return;
        }
        self.timeline.note_handover();
        let marking = &self.timeline.marking;
        let now = self.timeline.now().0;
        let period = now.saturating_sub(marking.last_conflict.swap(now, Relaxed));
        let lag = now.saturating_sub(self.epoch.0);
        if lag > 1 {
            let marked = (2 * lag.max(period)).clamp(MARKED.0, MARKED.1);
            marking.until.fetch_max(now + marked, Relaxed);
        }
    }
}
