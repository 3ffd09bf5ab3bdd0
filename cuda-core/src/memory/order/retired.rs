//! Shares that a graph has given up.

use std::sync::Arc;

use super::Use;
use super::holdings::Hold;
use crate::base::report_drop_error;
use crate::context::{DriverState, Entered, Teardown, Ticket, first_pending};

/// A share that a change has left out of a graph. Dropping it waits for the last replay that used it.
pub(super) struct Retired {
    shared: Arc<DriverState>,
    /// Taken by the drop.
    hold: Option<Hold>,
    last_replay: Ticket,
}

impl Retired {
    pub(super) fn new(shared: &Arc<DriverState>, hold: Hold, last_replay: Ticket) -> Self {
        Self { shared: shared.clone(), hold: Some(hold.retired()), last_replay }
    }
}

impl Teardown for Retired {
    const DISTURBS_CAPTURES: bool = false;

    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        first_pending(entered, [self.last_replay.clone()])
    }

    fn is_slow(&self) -> bool {
        false
    }

    fn frees_memory(&self) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.tracker.is_orphan())
    }
}

impl Drop for Retired {
    fn drop(&mut self) {
        let Some(hold) = self.hold.take() else { return };
        let shared = &self.shared;
        if let Err(error) = shared.enter().and_then(|entered| self.last_replay.wait(&entered)) {
            // The replay may still be running.
            std::mem::forget(hold);
            return report_drop_error(shared.driver(), error);
        }
        pass_on_failure(shared, &self.last_replay, [&hold]);
        shared.replay_lock.with_groups(|groups| groups.forget_former_holder(hold.tracker.id()));
    }
}

/// If `replay` has failed and nobody has been told, whoever next uses what it wrote must still hear.
pub(super) fn pass_on_failure<'a>(
    shared: &DriverState,
    replay: &Ticket,
    holds: impl IntoIterator<Item = &'a Hold>,
) {
    if !replay.is_known_finished() || replay.is_settled() {
        return;
    }
    let Ticket { timeline, epoch } = replay;
    for hold in holds.into_iter().filter(|hold| hold.usage() == Use::Write) {
        hold.tracker.state.lock().accesses.record(timeline, *epoch, Use::Write);
        let member = hold.tracker.id();
        shared.replay_lock.with_groups(|it| it.note_use(member, Use::Write, timeline, *epoch));
    }
}
