//! Who has read and written something. Buffers, groups of them and a capture's branches all use it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Use;
use crate::base::Epoch;
use crate::context::{Progress, StreamId, Ticket, Tickets, Timeline};

/// Each stream's last read and last write.
pub(super) struct Accesses<P = Timeline> {
    reads: ByStream<P>,
    writes: ByStream<P>,
}

/// Sorted by stream.
struct ByStream<P>(SmallVec<[Ticket<P>; 1]>);

impl<P: Progress> ByStream<P> {
    fn find(&self, stream: StreamId) -> Result<usize, usize> {
        self.0.binary_search_by_key(&stream, Ticket::stream)
    }

    fn record(&mut self, timeline: &Arc<P>, epoch: Epoch) {
        if let Ok(at) = self.find(timeline.id()) {
            self.0[at].epoch = self.0[at].epoch.max(epoch);
            return;
        }
        // Memory that is only ever read, such as weights, must not collect every stream there was.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|ticket| !ticket.is_settled());
            self.0.reserve(self.0.len());
        }
        let (Ok(at) | Err(at)) = self.find(timeline.id());
        self.0.insert(at, Ticket::new(timeline, epoch));
    }
}

impl<P> Default for Accesses<P> {
    fn default() -> Self {
        Self { reads: ByStream(SmallVec::new()), writes: ByStream(SmallVec::new()) }
    }
}

impl<P> Clone for Accesses<P> {
    fn clone(&self) -> Self {
        Self { reads: ByStream(self.reads.0.clone()), writes: ByStream(self.writes.0.clone()) }
    }
}

impl<P: Progress> Accesses<P> {
    pub(super) fn record(&mut self, timeline: &Arc<P>, epoch: Epoch, usage: Use) {
        let list = if usage == Use::Read { &mut self.reads } else { &mut self.writes };
        list.record(timeline, epoch);
    }

    pub(super) fn clear(&mut self) {
        self.reads.0.clear();
        self.writes.0.clear();
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Ticket<P>, Use)> {
        let reads = self.reads.0.iter().map(|ticket| (ticket, Use::Read));
        reads.chain(self.writes.0.iter().map(|ticket| (ticket, Use::Write)))
    }

    /// The work that conflicts with `usage`, and is not [settled](Ticket::is_settled).
    pub(super) fn conflicting(&self, usage: Use) -> impl Iterator<Item = &Ticket<P>> {
        let reads = if usage == Use::Write { &self.reads.0[..] } else { &[] };
        self.writes.0.iter().chain(reads).filter(|ticket| !ticket.is_settled())
    }
}

/// For a single resource, where each write follows all that came before it.
impl<P: Progress> Accesses<P> {
    /// Whether `stream` has used it since the last write, and so is ordered after that.
    pub(super) fn includes(&self, stream: StreamId) -> bool {
        self.writes.find(stream).is_ok() || self.reads.find(stream).is_ok()
    }

    /// What `stream` must wait for before it is admitted.
    pub(super) fn before(&self, stream: StreamId, usage: Use) -> impl Iterator<Item = &Ticket<P>> {
        let is_ordered = usage == Use::Read && self.includes(stream);
        // Work that has finished is here only if it failed, which even such a stream must hear of.
        let is_news = move |ticket: &Ticket<P>| !is_ordered || ticket.is_known_finished();
        self.conflicting(usage).filter(move |ticket| ticket.stream() != stream && is_news(ticket))
    }

    /// Notes a use by a stream that has waited for what [`Accesses::before`] gave.
    pub(super) fn admit(&mut self, timeline: &Arc<P>, epoch: Epoch, usage: Use) {
        if usage == Use::Write {
            self.reads
                .0
                .retain(|ticket| ticket.epoch == Epoch::OPEN && ticket.stream() == timeline.id());
            self.writes.0.retain(|ticket| ticket.stream() == timeline.id());
        }
        self.record(timeline, epoch, usage);
    }

    pub(super) fn has_readers_besides(&self, stream: StreamId) -> bool {
        self.reads.0.iter().any(|ticket| ticket.stream() != stream)
    }

    /// Forgets the work that conflicts with `usage`, once the host has waited for it.
    pub(super) fn settle(&mut self, usage: Use) {
        match usage {
            Use::Read => self.writes.0.clear(),
            Use::Write => self.clear(),
        }
    }
}

impl Accesses {
    /// Ends the writes that were open-ended at what their streams have been given so far, and
    /// returns those that may not have finished.
    pub(super) fn close_writes(&mut self) -> Tickets {
        for write in &mut self.writes.0 {
            *write = write.clone().resolved();
        }
        self.conflicting(Use::Read).cloned().collect()
    }
}
