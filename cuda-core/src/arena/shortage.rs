//! A miss's last resort, when the cap or the device is full.

use std::time::Duration;

use super::grow::{Grown, Search};
use super::miss::Miss;
use super::policy::Policy;
use super::state::{ArenaState, Mode};
use super::waiters::Waiting;
use super::{Hit, Region};
use crate::base::{Epoch, Result, slow_path};
use crate::context::{Entered, Ticket, wait_briefly};

/// What may yet make room. It is judged under the same hold of the lock as the search that failed, so
/// if there is nothing, then there was no room at that instant.
#[derive(Default)]
pub(super) struct Prospects {
    /// The end of any of this work.
    work: Vec<Ticket>,
    /// The outcome of another thread's mapping or unmapping.
    other_threads: bool,
    /// How much could be mapped as things are.
    room: u64,
}

impl Miss<'_> {
    /// Moves idle chunks, has others release what they can, and waits, for at most `max_wait`.
    pub(super) fn make_room_or_wait(&mut self, entered: &Entered) -> Result<Option<Hit>> {
        let gpu = &self.arena.gpu;
        let max_wait = self.arena.policy.max_wait;
        let mut waiting = Waiting::join(self)?;
        let mut has_reclaimed = false;
        let mut has_waited_for_threads = false;
        let mut looks_alone = false;
        let mut free_retries = 0..4;
        loop {
            waiting.await_turn(self)?;
            let alone = std::mem::take(&mut looks_alone).then(|| self.arena.mappings.exclusive());
            let Prospects { mut work, other_threads, room } = match self.look_everywhere(entered)? {
                Ok(hit) => return Ok(Some(hit)),
                Err(prospects) => prospects,
            };
            drop(alone);
            let left = max_wait.saturating_sub(waiting.elapsed());
            if gpu.shared().finish_drops(entered)
                && (!left.is_zero() || free_retries.next().is_some())
            {
                continue;
            }
            if self.device_is_short
                && !std::mem::replace(&mut has_reclaimed, true)
                && gpu.reclaim(entered, self.size as usize)
            {
                self.refusals = self.refusals.min(1);
                continue;
            }
            // A stream that its owner is capturing cannot be asked.
            work.retain(|ticket| ticket.mark().is_ok());
            // Other work is waited for only if none of this arena's can help.
            let has_prospects = !work.is_empty() || other_threads;
            if !has_prospects {
                waiting.let_others_pass();
            }
            if self
                .take_from_siblings(entered, if has_prospects { Duration::ZERO } else { left })?
            {
                continue;
            }
            if !work.is_empty()
                && (self.follow_dropped()?
                    || self.follow_streams(waiting.streams_to_follow(&work))?)
            {
                continue;
            }
            let _span = has_prospects.then(|| slow_path!("wait", until = "memory is freed"));
            if left.is_zero() {
                return Ok(None);
            } else if !work.is_empty() {
                if !waiting.hold_back_if_passed_over(self, room) {
                    return Ok(None);
                }
                wait_briefly(entered, &work)?;
            } else if other_threads {
                self.arena.in_flight.wait_for_holders(left);
                // Busy threads are always mapping something, so the third look keeps them out.
                looks_alone = std::mem::replace(&mut has_waited_for_threads, true)
                    && waiting.elapsed() < max_wait;
            } else if gpu.shared().await_drops(entered, left) {
                has_reclaimed = false;
            } else {
                let cap = &self.arena.policy.cap;
                let most = cap.limit().checked_sub(self.size as usize);
                if let Some(most) =
                    most.filter(|_| self.arena.mode != Mode::Shared && !self.device_is_short)
                {
                    cap.check_not_held(entered, most, "a graph's temporary at the cap")?;
                }
                return Ok(None);
            }
        }
    }

    /// All that can be done without waiting. The stream's own free memory goes last, since it can use
    /// that at once.
    fn look_everywhere(&mut self, entered: &Entered) -> Result<Result<Hit, Prospects>> {
        let mut search = Search::SparingOwn;
        loop {
            match self.grow(entered, search)? {
                Grown::Placed(hit) => return Ok(Ok(hit)),
                Grown::TryAgain => {}
                Grown::NoRoom(_) if search == Search::SparingOwn => search = Search::Everywhere,
                Grown::NoRoom(prospects) => return Ok(Err(prospects)),
            }
        }
    }

    /// Takes the free memory that could be of use out of the heaps that `search` covers.
    pub(super) fn gather(&self, state: &mut ArenaState, search: Search) {
        let least_hole = self.size.min(self.arena.policy.granularity);
        match search {
            _ if self.arena.mode != Mode::Shared => {}
            Search::Nearby => {}
            // Holes that are too small to be asked for otherwise are a last resort.
            Search::SparingOwn => {
                let least_hole = least_hole.max(Policy::USEFUL_HOLE);
                state.withdraw_all(self.arena.slot, least_hole, Some(self.stream));
            }
            Search::Compacting { .. } | Search::Everywhere => {
                state.withdraw_all(self.arena.slot, least_hole, None)
            }
        }
        state.take_finished();
    }

    /// Ends a search that has found no place to map, given `room` for new memory. The stream had `finished`
    /// before the search gathered its memory.
    pub(super) fn conclude(
        &self,
        state: &mut ArenaState,
        search: Search,
        room: u64,
        finished: Epoch,
    ) -> Grown {
        if search != Search::Everywhere {
            return Grown::NoRoom(Prospects::default());
        }
        let slot = self.arena.slot;
        // Rather than fail, a block goes among those of another size.
        let regions = &Region::FINEST_FIRST;
        let own = self.place(state, regions);
        if let Some(hit) = own.or_else(|| state.lend(slot, self.stream, self.size, regions)) {
            return Grown::Placed(hit);
        }
        if self.arena.mode != Mode::Shared {
            return Grown::NoRoom(Prospects::default());
        }
        // The search gave the stream back what it had parked. If that has finished since, its ticket
        // still has to bring another look.
        let least_hole = self.size.min(self.arena.policy.granularity);
        while state.withdraw_as_of(finished, slot, self.stream.heaps(), &Region::ALL, least_hole) {}
        let may_fit = !state.parked.is_empty()
            && state.may_fit_after(|_| true, self.size, room, self.arena.policy.granularity);
        let work = if may_fit { state.parked.lanes().oldest() } else { Vec::new() };
        let other_threads = self.arena.in_flight.is_held_by_another_thread();
        Grown::NoRoom(Prospects { work, other_threads, room })
    }

    /// Makes room under a cap that other arenas share, and says whether there is any more.
    fn take_from_siblings(&self, entered: &Entered, patience: Duration) -> Result<bool> {
        let could_help = !self.device_is_short && self.fits_beside(&mut *self.lock()?, 0);
        Ok(could_help && self.arena.take_from_siblings(entered, self.size, patience)?)
    }
}
