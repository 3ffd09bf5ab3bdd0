//! Names for the work that a stream has been given so far.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use super::{Activity, Generation, Timeline};
use crate::base::Epoch;

/// Never reused, unlike the driver's handles. It is not zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct StreamId(u64);

impl StreamId {
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn get(self) -> u64 {
        self.0
    }
}

/// What the ordering protocols need of a stream. The models have a stand-in for [`Timeline`].
pub(crate) trait Progress {
    fn id(&self) -> StreamId;

    fn activity(&self) -> &Activity;

    /// Whether a wait or a query has shown the epoch to be over. It makes no driver call.
    fn is_known_finished(&self, epoch: Epoch) -> bool;

    /// Whether its work has failed in a way that nobody has been told of yet.
    fn has_unreported_failure(&self) -> bool {
        false
    }

    /// Gives the stream a generation that is later than `discard`, unless it has one.
    fn renew_after(&self, _discard: Generation) {}
}

/// A stream's work up to the end of an epoch. It does not keep the stream alive.
pub(crate) struct Ticket<P = Timeline> {
    pub(crate) timeline: Arc<P>,
    pub(crate) epoch: Epoch,
}

pub(crate) type Tickets<P = Timeline> = SmallVec<[Ticket<P>; 2]>;

impl<P: Progress> Ticket<P> {
    pub(crate) fn new(timeline: &Arc<P>, epoch: Epoch) -> Self {
        Self { timeline: timeline.clone(), epoch }
    }

    #[inline]
    pub(crate) fn stream(&self) -> StreamId {
        self.timeline.id()
    }

    #[inline]
    pub(crate) fn is_known_finished(&self) -> bool {
        self.timeline.is_known_finished(self.epoch)
    }

    /// Whether later work need neither wait for it nor hear of a failure in it.
    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        self.is_known_finished() && !self.timeline.has_unreported_failure()
    }
}

impl<P> Clone for Ticket<P> {
    fn clone(&self) -> Self {
        Self { timeline: self.timeline.clone(), epoch: self.epoch }
    }
}

impl<P: Progress> fmt::Debug for Ticket<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ticket({:?}, {:?})", self.stream(), self.epoch)
    }
}
