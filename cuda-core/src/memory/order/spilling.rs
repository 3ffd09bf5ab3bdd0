//! What a spill store asks of its buffers' ordering.

use super::attributes::Attribute;
use super::{Resource, Use};
use crate::base::Result;
use crate::context::Tickets;

impl Resource {
    /// The caller owns the resource, and will hand it to a store.
    pub(crate) fn prepare_spilling(&self) -> Result<()> {
        self.prepare_handover("made spillable", None)?;
        self.keep_from_graphs();
        self.mark_uses();
        Ok(())
    }

    /// A graph would go on using the old memory after the contents had moved.
    pub(crate) fn keep_from_graphs(&self) {
        self.attributes.set(Attribute::Spillable, true);
    }

    /// Has an event follow each use so far, so that an eviction waits for no later work.
    pub(crate) fn mark_uses(&self) {
        if self.origin().driver().check_thread().is_err() {
            return;
        }
        let uses: Tickets = self.lock().accesses.conflicting(Use::Write).cloned().collect();
        for work in &uses {
            // Without the event, the wait is only coarser.
            _ = work.mark();
        }
    }

    /// Whether a sleep has discarded any of the contents.
    pub(crate) fn is_lost(&self) -> bool {
        self.lock().contents().has_lost()
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.gate().is_some_and(|gate| !gate.is_open())
    }

    /// The work that a read would wait for.
    pub(crate) fn last_writes(&self) -> Tickets {
        self.lock().accesses.conflicting(Use::Read).cloned().collect()
    }
}
