//! Turns between a graph's replays and the other uses of its resources.
//!
//! A replay borrows none of its buffers, so it may begin while another thread is queuing a use of
//! one. Each side therefore takes a turn, from its first check until it is all queued. Turns that
//! conflict are granted in the order that they were asked for.
//!
//! A driver has one board, since a graph may hold another device's memory. Its lock is never held
//! over a driver call.

use std::sync::Arc;

use super::Bar;
use super::groups::{GraphId, Groups, MemberId, Uses};
use super::use_log::Changes;
use crate::base::{Backoff, Epoch, Rank, ThreadKey};
use crate::context::{BiasedLock, DriverState, Progress, StreamId, Tickets, Timeline};
use crate::runtime::Stream;

pub(super) struct Board<P = Timeline> {
    state: BiasedLock<BoardState<P>>,
    pub(super) changes: Changes,
}

struct BoardState<P> {
    groups: Groups<P>,
    /// Oldest first.
    turns: Vec<Request>,
    last_number: u64,
}

struct Request {
    number: u64,
    thread: ThreadKey,
    is_granted: bool,
    work: Work,
}

enum Work {
    Direct(Uses),
    Replay(GraphId),
}

/// Dropped without being finished, it notes nothing.
pub(super) struct Turn<'b, P: Progress = Timeline> {
    board: &'b Board<P>,
    number: u64,
}

impl Board {
    #[inline]
    pub(super) fn of(stream: &Stream) -> &Self {
        Self::of_driver(stream.gpu().shared())
    }

    #[inline]
    pub(super) fn of_driver(shared: &DriverState) -> &Self {
        shared.board.get_or_init(Self::default)
    }
}

impl<P> Default for Board<P> {
    fn default() -> Self {
        let state = BoardState { groups: Groups::default(), turns: Vec::new(), last_number: 0 };
        Self { state: BiasedLock::new(Rank::Board, state), changes: Changes::default() }
    }
}

impl<P: Progress> BoardState<P> {
    /// Whether a turn may begin, given that it is after `earlier` and before `later`.
    fn may_grant(&self, turn: &Request, earlier: &[Request], later: &[Request]) -> bool {
        let granted = || earlier.iter().chain(later).filter(|other| other.is_granted);
        // A thread with a turn in hand goes ahead of those who may be waiting for that one.
        let goes_ahead = granted().any(|other| other.thread == turn.thread);
        let waiting = earlier.iter().filter(|other| !other.is_granted && !goes_ahead);
        let mut others = granted().chain(waiting).filter(|other| other.thread != turn.thread);
        !others.any(|other| match (&turn.work, &other.work) {
            (Work::Direct(_), Work::Direct(_)) => false,
            (Work::Direct(uses), Work::Replay(graph))
            | (Work::Replay(graph), Work::Direct(uses)) => {
                self.groups.use_conflicts_with(uses, *graph)
            }
            (Work::Replay(one), Work::Replay(other)) => self.groups.graphs_conflict(*one, *other),
        })
    }

    fn position(&self, number: u64) -> usize {
        self.turns.iter().rposition(|turn| turn.number == number).expect("a turn ends once")
    }
}

impl<P: Progress> Board<P> {
    pub(super) fn with_groups<R>(&self, work: impl FnOnce(&mut Groups<P>) -> R) -> R {
        work(&mut self.state.lock().groups)
    }

    pub(super) fn set_bar(&self, member: MemberId, bar: Option<Bar>) {
        self.with_groups(|groups| groups.set_bar(member, bar));
    }

    /// Blocks until no conflicting replay is being queued, and returns those to wait for.
    /// `stream` is `None` for the host.
    pub(super) fn begin_use(
        &self,
        uses: Uses,
        stream: Option<StreamId>,
    ) -> (Turn<'_, P>, Tickets<P>) {
        self.begin(Work::Direct(uses), |groups, work| match work {
            Work::Direct(uses) => groups.before_use(uses, stream),
            Work::Replay(_) => Tickets::new(),
        })
    }

    /// Blocks until no conflicting work is being queued, and returns what to wait for.
    #[inline]
    pub(super) fn begin_replay(
        &self,
        graph: GraphId,
        stream: StreamId,
    ) -> Result<(Turn<'_, P>, Tickets<P>), Bar> {
        let (turn, earlier) =
            self.begin(Work::Replay(graph), |groups, _| groups.before_replay(graph, stream));
        Ok((turn, earlier?))
    }

    #[inline]
    fn begin<R>(
        &self,
        work: Work,
        then: impl FnOnce(&mut Groups<P>, &Work) -> R,
    ) -> (Turn<'_, P>, R) {
        let (mut state, mut backoff) = (self.state.lock(), Backoff::default());
        state.last_number += 1;
        let number = state.last_number;
        state.turns.push(Request { number, thread: ThreadKey::current(), is_granted: false, work });
        loop {
            let at = state.position(number);
            let turns = &state.turns;
            if turns.len() == 1 || state.may_grant(&turns[at], &turns[..at], &turns[at + 1..]) {
                let BoardState { groups, turns, .. } = &mut *state;
                turns[at].is_granted = true;
                return (Turn { board: self, number }, then(groups, &turns[at].work));
            }
            drop(state);
            backoff.pause();
            state = self.state.lock();
        }
    }
}

impl<P: Progress> Turn<'_, P> {
    /// Ends the turn of work that has been queued, up to `epoch` of `timeline`.
    #[inline]
    pub(super) fn finish(self, timeline: &Arc<P>, epoch: Epoch) {
        let mut state = self.board.state.lock();
        let at = state.position(self.number);
        let is_last = at + 1 == state.turns.len();
        let ended = if is_last { state.turns.swap_remove(at) } else { state.turns.remove(at) };
        match ended.work {
            Work::Replay(graph) => state.groups.note_replay(graph, timeline, epoch),
            Work::Direct(uses) => uses
                .into_iter()
                .for_each(|(member, usage)| state.groups.note_use(member, usage, timeline, epoch)),
        }
        std::mem::forget(self);
    }
}

impl<P: Progress> Drop for Turn<'_, P> {
    fn drop(&mut self) {
        let mut state = self.board.state.lock();
        let at = state.position(self.number);
        state.turns.remove(at);
    }
}

/// A [`Turn`] that borrows nothing.
pub(super) struct OwnedTurn {
    shared: Arc<DriverState>,
    number: u64,
}

impl OwnedTurn {
    /// `turn` is on the board of `stream`'s driver.
    pub(super) fn new(stream: &Stream, turn: Turn<'_>) -> Self {
        let number = std::mem::ManuallyDrop::new(turn).number;
        Self { shared: stream.gpu().shared().clone(), number }
    }
}

impl Drop for OwnedTurn {
    fn drop(&mut self) {
        if !self.shared.driver().is_forked() {
            drop(Turn { board: Board::of_driver(&self.shared), number: self.number });
        }
    }
}
