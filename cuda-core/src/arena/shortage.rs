//! A miss's last resort, when the cap or the device is full.

use std::time::{Duration, Instant};

use super::grow::Grown;
use super::miss::Miss;
use super::policy::Policy;
use super::state::Mode;
use super::{Hit, Region};
use crate::base::{Result, slow_path};
use crate::context::{Entered, Ticket, wait_briefly};

/// What may yet make room.
enum Prospect {
    /// Free space has grown since the last look.
    AnotherLook,
    /// The end of this work.
    Work(Vec<Ticket>),
    /// The outcome of another thread's mapping or unmapping.
    OtherThreads,
    Nothing,
}

impl Miss<'_> {
    /// Moves idle chunks, has others release what they can, and waits, for at most `max_wait`.
    pub(super) fn make_room_or_wait(&mut self, entered: &Entered) -> Result<Option<Hit>> {
        let gpu = &self.arena.gpu;
        let max_wait = self.arena.policy.max_wait;
        let mut waiting_since = None;
        let mut has_reclaimed = false;
        let mut free_looks = 0..4;
        let mut free_retries = 0..4;
        loop {
            if let Some(hit) = self.try_everything(entered)? {
                return Ok(Some(hit));
            }
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            if gpu.shared().finish_drops(entered)
                && (waited < max_wait || free_retries.next().is_some())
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
            let prospect = self.prospect(entered)?;
            // Other work is waited for only if none of this arena's can help.
            let patience =
                if matches!(prospect, Prospect::Nothing) { max_wait } else { Duration::ZERO };
            if self.take_from_siblings(entered, patience)? {
                continue;
            }
            let is_a_wait = matches!(prospect, Prospect::Work(_) | Prospect::OtherThreads);
            let _span = is_a_wait.then(|| slow_path!("wait", until = "memory is freed"));
            match prospect {
                Prospect::Nothing
                    if waited < max_wait
                        && gpu.shared().await_drops(entered, max_wait - waited) =>
                {
                    has_reclaimed = false
                }
                Prospect::Nothing => return Ok(None),
                Prospect::AnotherLook | Prospect::OtherThreads if free_looks.next().is_some() => {}
                _ if waited >= max_wait => return Ok(None),
                Prospect::AnotherLook => std::thread::yield_now(),
                Prospect::Work(tickets) => _ = wait_briefly(entered, &tickets)?,
                Prospect::OtherThreads => self.arena.in_flight.wait_for_holders(max_wait - waited),
            }
        }
    }

    /// One round of all that can be done without waiting.
    fn try_everything(&mut self, entered: &Entered) -> Result<Option<Hit>> {
        let slot = self.arena.slot;
        let granularity = self.arena.policy.granularity;
        if !self.could_ever_fit(&mut *self.lock()?) {
            return Ok(None);
        }
        // The stream's own free memory goes last, since it can use that without waiting.
        let is_shared = self.arena.mode == Mode::Shared;
        for except in [Some(self.stream), None] {
            if is_shared {
                let least_hole = self.size.min(granularity);
                // Holes that are too small to be asked for otherwise are a last resort.
                let least_hole = except.map_or(least_hole, |_| least_hole.max(Policy::USEFUL_HOLE));
                self.lock()?.withdraw_all(slot, least_hole, except);
                self.arena.poll_parked(entered)?;
            }
            loop {
                if let Some(hit) = self.lend(&mut *self.lock()?) {
                    return Ok(Some(hit));
                }
                match self.grow(entered, is_shared)? {
                    Grown::Placed(hit) => return Ok(Some(hit)),
                    Grown::TryAgain => {}
                    Grown::NoRoom => break,
                }
            }
        }
        // Rather than fail, a small block goes among the large ones.
        let mut state = self.lock()?;
        let own = self.place(&mut state, &Region::ALL);
        Ok(own.or_else(|| state.lend(slot, self.stream, self.size, &Region::ALL)))
    }

    /// Makes room under a cap that other arenas share, and says whether there is any more.
    fn take_from_siblings(&self, entered: &Entered, patience: Duration) -> Result<bool> {
        let could_help = !self.device_is_short && self.could_ever_fit(&mut *self.lock()?);
        Ok(could_help && self.arena.take_from_siblings(entered, self.size, patience)?)
    }

    fn prospect(&self, entered: &Entered) -> Result<Prospect> {
        let room = self.device_room(entered, u64::MAX)?;
        let mut state = self.lock()?;
        if self.arena.mode != Mode::Shared || !self.could_ever_fit(&mut state) {
            return Ok(Prospect::Nothing);
        }
        let is_changing = self.arena.in_flight.is_held_by_another_thread();
        state.withdraw_all(self.arena.slot, self.size.min(self.arena.policy.granularity), None);
        let room = room.min(state.reserved.room() as u64);
        let may_fit = state.may_fit_when_finished(self.size, room, self.arena.policy.granularity);
        if may_fit && state.gains() != self.gains_seen {
            return Ok(Prospect::AnotherLook);
        }
        let mut tickets = if may_fit { state.parked.oldest() } else { Vec::new() };
        drop(state);
        // A stream that its owner is capturing cannot be asked.
        tickets.retain(|ticket| ticket.mark().is_ok());
        Ok(match (tickets.is_empty(), is_changing) {
            (false, _) => Prospect::Work(tickets),
            (true, true) => Prospect::OtherThreads,
            (true, false) => Prospect::Nothing,
        })
    }
}
