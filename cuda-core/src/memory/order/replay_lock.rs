//! Keeps a graph's replays apart from the other uses of its resources.
//!
//! A replay borrows none of its buffers, so it may begin while another thread is queuing a use of
//! one. Each side therefore holds a claim on one [`FairLock`], from its first check until it is all
//! queued. Two claims conflict if their work does.

use std::sync::Arc;

use super::Blocked;
use super::groups::{GraphId, Groups, MemberId, Uses};
use super::use_log::Changes;
use crate::base::{Conflicts, Epoch, FairGuard, FairLock, HoldId, Precedence, Rank, Result};
use crate::context::{DriverState, Progress, StreamId, Tickets, Timeline};
use crate::runtime::Stream;

pub(crate) struct ReplayLock<P: Progress = Timeline> {
    groups: FairLock<Groups<P>>,
    pub(super) changes: Changes,
}

#[derive(Clone)]
pub(super) enum Work {
    /// On that stream, or else on the host.
    Direct(Uses, Option<StreamId>),
    Replay(GraphId, StreamId),
}

/// Dropped without being finished, it notes nothing.
pub(super) struct ReplayGuard<'a, P: Progress = Timeline>(FairGuard<'a, Groups<P>>);

impl<P: Progress> Conflicts for Groups<P> {
    type Claim = Work;

    fn conflict(&self, one: &Work, other: &Work) -> bool {
        match (one, other) {
            (Work::Direct(..), Work::Direct(..)) => false,
            (Work::Direct(uses, _), Work::Replay(graph, _))
            | (Work::Replay(graph, _), Work::Direct(uses, _)) => {
                self.use_conflicts_with(uses, *graph)
            }
            (Work::Replay(one, _), Work::Replay(other, _)) => self.graphs_conflict(*one, *other),
        }
    }
}

impl<P: Progress> Groups<P> {
    #[inline]
    fn before(&mut self, work: &Work) -> Result<Tickets<P>, Blocked> {
        match work {
            Work::Direct(uses, stream) => Ok(self.before_use(uses, *stream)),
            Work::Replay(graph, stream) => self.before_replay(*graph, *stream),
        }
    }
}

impl ReplayLock {
    #[inline]
    pub(super) fn of(stream: &Stream) -> &Self {
        &stream.gpu().shared().replay_lock
    }
}

impl<P: Progress> Default for ReplayLock<P> {
    fn default() -> Self {
        Self {
            groups: FairLock::new(Rank::ReplayLock, Groups::default()),
            changes: Changes::default(),
        }
    }
}

impl<P: Progress> ReplayLock<P> {
    pub(super) fn with_groups<R>(&self, work: impl FnOnce(&mut Groups<P>) -> R) -> R {
        self.groups.with(work)
    }

    pub(super) fn set_blocked(&self, member: MemberId, blocked: Option<Blocked>) {
        self.with_groups(|groups| groups.set_blocked(member, blocked));
    }

    /// Blocks until no conflicting work is being queued, and returns the queued work to wait for.
    /// If it must block, it calls `before_blocking` first.
    #[inline]
    pub(super) fn begin(
        &self,
        work: Work,
        before_blocking: impl FnOnce() -> Result<()>,
    ) -> Result<(ReplayGuard<'_, P>, Tickets<P>)> {
        let at_once =
            self.groups.try_acquire(work.clone(), |groups, work| Some(groups.before(work)));
        let (guard, earlier) = match at_once {
            Some(granted) => granted,
            None => {
                before_blocking()?;
                self.groups.acquire(work, Precedence::InTurn, Groups::before)
            }
        };
        Ok((ReplayGuard(guard), earlier?))
    }
}

impl<P: Progress> ReplayGuard<'_, P> {
    /// Notes that the work has been queued, up to `epoch` of `timeline`.
    #[inline]
    pub(super) fn finish(self, timeline: &Arc<P>, epoch: Epoch) {
        self.0.release_and(|groups, work| match work {
            Work::Replay(graph, _) => groups.note_replay(graph, timeline, epoch),
            Work::Direct(uses, _) => {
                for (member, usage) in uses {
                    groups.note_use(member, usage, timeline, epoch);
                }
            }
        });
    }
}

/// A [`ReplayGuard`] that borrows nothing.
pub(super) struct OwnedReplayGuard {
    shared: Arc<DriverState>,
    hold: HoldId,
}

impl OwnedReplayGuard {
    /// `guard` is of the lock of `stream`'s driver.
    pub(super) fn new(stream: &Stream, guard: ReplayGuard<'_>) -> Self {
        Self { shared: stream.gpu().shared().clone(), hold: guard.0.into_id() }
    }
}

impl Drop for OwnedReplayGuard {
    fn drop(&mut self) {
        if !self.shared.driver().is_forked() {
            self.shared.replay_lock.groups.release(&self.hold);
        }
    }
}
