//! The misses that have found the cap or the device full, oldest first.
//!
//! A later miss goes ahead if there is room for it beside the older ones, so a stuck stream delays only
//! those who need its memory. If streams keep taking back what a waiter needs, it *holds back* all later
//! misses until their work has drained. Neither lasts: the thread that is held up may be the one that must
//! let that work run. Work that a flag holds may be waiting for the miss's own thread.

use std::time::{Duration, Instant};

use super::miss::Miss;
use super::state::{ArenaInner, ArenaState};
use crate::base::{Result, ThreadKey, slow_path};
use crate::context::{StreamId, Ticket, Tickets, TimeSlice};

/// How long a miss gives way to older ones, and how long a waiter first holds others back.
const TURN_PATIENCE: Duration = Duration::from_secs(1);
/// Each hold lasts twice as long as the last, so any kernel drains in the end. Work that flags hold may
/// never, and the waiter fails after this many holds for such work.
const MOST_HOLDS_FOR_FLAGS: u32 = 4;
/// Waiters that are in each other's way for this long have their streams wait instead.
const RIVAL_PATIENCE: Duration = Duration::from_millis(20);
/// Frees do not wake a miss that has given way, so it looks again this often.
const RECHECK: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub(super) struct WaiterId(u64);

#[derive(Default)]
pub(super) struct Waiters {
    queue: Vec<Waiter>,
    last_id: WaiterId,
}

struct Waiter {
    id: WaiterId,
    thread: ThreadKey,
    stream: StreamId,
    /// Zero while the live blocks leave it no room.
    bytes: u64,
    holds_back: bool,
    is_giving_way: bool,
}

/// Why a miss gives way.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Obstacle {
    NoRoomForBoth,
    HeldBack,
}

impl Waiters {
    /// Those before `id`. This thread's own are left out, since a guard's drop may allocate.
    fn older_than(&self, id: Option<WaiterId>) -> impl Iterator<Item = &Waiter> {
        let older = self.queue.iter().take_while(move |waiter| Some(waiter.id) != id);
        older.filter(|waiter| waiter.thread != ThreadKey::current())
    }

    fn get(&mut self, id: WaiterId) -> &mut Waiter {
        self.queue.iter_mut().find(|waiter| waiter.id == id).expect("a waiter leaves once")
    }
}

impl Miss<'_> {
    /// What keeps it from going ahead of the waiters before `id`, or of all.
    #[inline]
    pub(super) fn obstacle(
        &self,
        state: &mut ArenaState,
        id: Option<WaiterId>,
    ) -> Option<Obstacle> {
        state.waiters.older_than(id).next()?;
        if state.waiters.older_than(id).any(|waiter| waiter.holds_back) {
            return Some(Obstacle::HeldBack);
        }
        let promised = state.waiters.older_than(id).map(|waiter| waiter.bytes).sum();
        (!self.fits_beside(state, promised)).then_some(Obstacle::NoRoomForBoth)
    }
}

/// A miss's place in the queue.
pub(super) struct Waiting<'a> {
    arena: &'a ArenaInner,
    id: WaiterId,
    since: Instant,
    /// The streams of the misses that it has given way to, or that have given way to it.
    rivals: Vec<StreamId>,
    /// The work that it found when it began to wait. A stream that has not got past this may be stuck.
    found: Option<Tickets>,
    holding_since: Option<Instant>,
    expired_holds: u32,
    expired_holds_for_flags: u32,
}

impl<'a> Waiting<'a> {
    pub(super) fn join(miss: &Miss<'a>) -> Result<Self> {
        let waiters = &mut miss.lock()?.waiters;
        waiters.last_id.0 += 1;
        let id = waiters.last_id;
        waiters.queue.push(Waiter {
            id,
            thread: ThreadKey::current(),
            stream: miss.stream.id(),
            bytes: 0,
            holds_back: false,
            is_giving_way: false,
        });
        Ok(Self {
            arena: miss.arena,
            id,
            since: TimeSlice::start_of_wait(),
            rivals: Vec::new(),
            found: None,
            holding_since: None,
            expired_holds: 0,
            expired_holds_for_flags: 0,
        })
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.since.elapsed()
    }

    /// Blocks until the miss may look for memory.
    pub(super) fn await_turn(&mut self, miss: &Miss<'_>) -> Result<()> {
        let mut span = None;
        loop {
            let mut state = miss.lock()?;
            let could_fit = miss.fits_beside(&mut state, 0);
            let patience = match miss.obstacle(&mut state, Some(self.id)).filter(|_| could_fit) {
                None => Duration::ZERO,
                Some(Obstacle::NoRoomForBoth) => TURN_PATIENCE,
                Some(Obstacle::HeldBack) => Duration::MAX,
            };
            let left = patience.min(self.arena.policy.max_wait).saturating_sub(self.elapsed());
            let ours = state.waiters.get(self.id);
            ours.bytes = if could_fit { miss.size } else { 0 };
            ours.is_giving_way = !left.is_zero();
            ours.holds_back &= could_fit && left.is_zero();
            if left.is_zero() {
                return Ok(());
            }
            self.note_rivals(state.waiters.older_than(Some(self.id)).map(|waiter| waiter.stream));
            if span.is_none() {
                drop(state);
                span = Some(slow_path!("wait", until = "older requests are served"));
            } else {
                drop(state.wait_at_most(&self.arena.waiter_left, left.min(RECHECK)));
                TimeSlice::check(&[])?;
            }
        }
    }

    fn note_rivals(&mut self, streams: impl Iterator<Item = StreamId>) {
        for stream in streams {
            if !self.rivals.contains(&stream) {
                self.rivals.push(stream);
            }
        }
    }

    /// The streams whose memory it should take by a wait on the GPU. Their work may not be able to run
    /// until a thread in the queue has been served. `work` is all that might make room.
    pub(super) fn streams_to_follow(&mut self, work: &[Ticket]) -> &[StreamId] {
        if work.iter().all(Ticket::is_held_by_flag) {
            // `work` names one stream for each block, and a block may have more users.
            let all = self.arena.lock().parked.all_work();
            let held = work.iter().chain(all.iter().filter(|it| it.is_held_by_flag()));
            self.note_rivals(held.map(Ticket::stream));
        }
        let state = self.arena.lock();
        let giving_way = state.waiters.queue.iter().filter(|waiter| waiter.is_giving_way);
        self.note_rivals(giving_way.map(|waiter| waiter.stream));
        if self.elapsed() >= RIVAL_PATIENCE { &self.rivals } else { &[] }
    }

    /// Call before each wait for work, with the `room` that there is for new memory. It holds later misses
    /// back if streams that are making progress have enough. Says whether to go on waiting.
    pub(super) fn hold_back_if_passed_over(&mut self, miss: &Miss<'_>, room: u64) -> bool {
        let mut state = self.arena.lock();
        let longest = TURN_PATIENCE * 2u32.saturating_pow(self.expired_holds);
        if self.holding_since.take_if(|since| since.elapsed() > longest).is_some() {
            self.expired_holds += 1;
            let is_for_flag = state.parked.all_work().iter().any(Ticket::is_held_by_flag);
            self.expired_holds_for_flags += u32::from(is_for_flag);
            self.found = None;
        }
        let found = self.found.get_or_insert_with(|| state.parked.all_work());
        found.retain(|work| !work.is_known_finished());
        let is_moving = |work: &Ticket| found.iter().all(|it| it.stream() != work.stream());
        let drains = |work: &[Ticket]| work.iter().all(is_moving);
        let holds_back = state.parked.iter().any(|parked| drains(&parked.work))
            && state.may_fit_after(drains, miss.size, room, self.arena.policy.granularity);
        state.waiters.get(self.id).holds_back = holds_back;
        self.holding_since = holds_back.then(|| self.holding_since.unwrap_or_else(Instant::now));
        self.expired_holds_for_flags < MOST_HOLDS_FOR_FLAGS
    }

    /// For a wait that draining other streams cannot shorten.
    pub(super) fn let_others_pass(&mut self) {
        if self.holding_since.take().is_some() {
            self.arena.lock().waiters.get(self.id).holds_back = false;
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut state = self.arena.lock();
        state.waiters.queue.retain(|waiter| waiter.id != self.id);
        let any_is_parked = state.waiters.queue.iter().any(|waiter| waiter.is_giving_way);
        drop(state);
        if any_is_parked {
            self.arena.waiter_left.notify_all();
        }
    }
}
