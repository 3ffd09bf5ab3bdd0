//! An allocation that its stream's heap has no room for.
//!
//! It tries what costs least first: idle memory, memory that other streams have finished with, and
//! new memory. When that is short, it moves idle chunks, asks the device's other caches, and waits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::grow::Grown;
use super::policy::Policy;
use super::sleep::asleep;
use super::state::{ArenaState, Core, Mode};
use crate::base::{Error, Guard, MIB, Result, Shortage, slow_path};
use crate::context::{Phase, Progress, Ticket, wait_briefly};
use crate::fit::Span;
use crate::runtime::{Heap, Hit, Region, Stream};

/// While memory is plentiful, a miss asks this many streams, and more if it is large. That costs
/// about what mapping would.
const FEW_STREAMS: usize = 32;

pub(super) struct Miss<'a> {
    pub(super) core: &'a Arc<Core>,
    pub(super) stream: &'a Stream,
    pub(super) size: u64,
    requested: usize,
    /// The driver's first refusal, and how many times it has refused memory.
    pub(super) refusal: Option<Error>,
    pub(super) refusals: u32,
    /// Whether the device, and not the cap, has been what stood in the way.
    pub(super) device_is_short: bool,
    /// The addresses that could not be reserved.
    pub(super) addresses_lacking: usize,
    /// [`ArenaState::gains`] when it last looked for a place.
    pub(super) gains_seen: u64,
    /// Reservations to give back if it fails.
    pub(super) reserved: Vec<Span>,
}

impl<'a> Miss<'a> {
    pub(super) fn new(
        core: &'a Arc<Core>,
        stream: &'a Stream,
        requested: usize,
        size: u64,
    ) -> Self {
        Self {
            core,
            stream,
            size,
            requested,
            refusal: None,
            refusals: 0,
            device_is_short: false,
            addresses_lacking: 0,
            gains_seen: 0,
            reserved: Vec::new(),
        }
    }

    /// Gives up once it has waited for `patience`.
    pub(super) fn serve(mut self, patience: Duration) -> Result<Hit> {
        let outcome = match self.serve_at_once() {
            Ok(None) => self.serve_when_short(patience),
            outcome => outcome,
        };
        if !matches!(outcome, Ok(Some(_))) {
            self.give_back_addresses();
        }
        outcome?.ok_or_else(|| self.explain())
    }

    /// The arena's lock, with a heap for the stream.
    pub(super) fn lock(&self) -> Result<Guard<'a, ArenaState>> {
        let mut state = self.core.lock();
        if state.phase != Phase::Awake {
            return Err(asleep());
        }
        if !state.borrowers.contains(self.stream.id()) {
            self.core.gate.enter(self.stream.timeline()).ok_or_else(asleep)?;
            state
                .borrowers
                .insert(self.stream.heaps(), Heap::new(self.core.clone(), self.stream.timeline()));
        }
        Ok(state)
    }

    fn could_ever_fit(&self, state: &mut ArenaState) -> bool {
        let fits_beside = |live: u64| self.size.saturating_add(live) <= self.core.policy.limit();
        fits_beside(state.borrowers.quotas()) || fits_beside(state.borrowers.settle())
    }

    fn lend(&self, state: &mut ArenaState) -> Option<Hit> {
        state.lend(self.core.slot, self.stream, self.size, state.regions_for(self.size))
    }

    fn place(&self, state: &mut ArenaState, regions: &[Region]) -> Option<Hit> {
        state.place(self.core.slot, self.stream, self.size, regions, &[])
    }

    fn serve_at_once(&mut self) -> Result<Option<Hit>> {
        let mut state = self.lock()?;
        if !self.could_ever_fit(&mut state) {
            return Ok(None);
        }
        state.borrowers.note_miss(self.stream.id());
        if self.core.mode == Mode::Shared && self.size > state.borrowers.largest_split() {
            state = self.gather(state)?;
            if let Some(hit) = state.lend_tightest(self.core.slot, self.stream, self.size) {
                return Ok(Some(hit));
            }
        }
        // Perhaps only the quota was in the way.
        let regions = state.regions_for(self.size);
        let own = self.place(&mut state, regions);
        if let Some(hit) = own.or_else(|| self.lend(&mut state)) {
            return Ok(Some(hit));
        }
        if self.core.mode == Mode::Shared {
            if let Some(hit) = self.take_from_other_streams(state)? {
                return Ok(Some(hit));
            }
            self.make_way_for_small_blocks()?;
        } else {
            drop(state);
        }
        match self.grow(false)? {
            Grown::Placed(hit) => Ok(Some(hit)),
            Grown::TryAgain | Grown::NoRoom => Ok(None),
        }
    }

    /// How many streams it is worth asking for memory while that is plentiful.
    fn streams_to_ask(&self) -> usize {
        FEW_STREAMS + self.size as usize / MIB
    }

    /// Makes idle the large free blocks that other streams have finished with.
    fn gather(&self, mut state: Guard<'a, ArenaState>) -> Result<Guard<'a, ArenaState>> {
        let own = self.stream.id();
        for _ in 0..state.borrowers.with_free_memory().min(self.streams_to_ask()) {
            let Some(heaps) = state.borrowers.next_with_free_memory() else { break };
            let stream = heaps.timeline().id();
            if stream == own
                || state.withdraw(self.core.slot, &heaps, &Region::ALL, Policy::USEFUL_HOLE)
            {
                state.borrowers.note_use(stream);
            }
        }
        if state.parked.streams() == 0 {
            return Ok(state);
        }
        let tickets = self.parked_by_others(&mut state);
        drop(state);
        let ask = |ticket: Ticket| poll_and_mark(&ticket).map(|_| ticket.stream());
        let asked = tickets.into_iter().map(ask).collect::<Result<Vec<_>>>()?;
        let mut state = self.lock()?;
        asked.into_iter().for_each(|stream| state.take_finished_on(stream));
        Ok(state)
    }

    /// The work behind what a few other streams have parked. Misses take the streams in turn.
    fn parked_by_others(&self, state: &mut ArenaState) -> Vec<Ticket> {
        let own = self.stream.id();
        let others = state
            .parked
            .oldest_after(state.last_asked.unwrap_or(own))
            .filter(|it| it.stream() != own);
        let tickets = Vec::from_iter(others.take(self.streams_to_ask()));
        state.last_asked = tickets.last().map(Ticket::stream);
        tickets
    }

    /// Looks for memory that other streams have finished with. It waits for none of them.
    fn take_from_other_streams(&self, mut state: Guard<'a, ArenaState>) -> Result<Option<Hit>> {
        let own = self.stream.id();
        state.take_finished_on(own);
        if let Some(hit) = self.lend(&mut state) {
            return Ok(Some(hit));
        }
        let mut tickets = self.parked_by_others(&mut state);
        let mut heaps_left = state.borrowers.with_free_memory().min(self.streams_to_ask());
        loop {
            if let Some(ticket) = tickets.pop() {
                drop(state);
                let stream = poll_and_mark(&ticket).map(|_| ticket.stream())?;
                drop(ticket);
                state = self.lock()?;
                state.take_finished_on(stream);
            } else if heaps_left > 0
                && let Some(heaps) = state.borrowers.next_with_free_memory()
            {
                heaps_left -= 1;
                let (stream, least_hole) =
                    (heaps.timeline().id(), self.size.min(Policy::USEFUL_HOLE));
                if stream == own || state.withdraw(self.core.slot, &heaps, &Region::ALL, least_hole)
                {
                    state.borrowers.note_use(stream);
                }
                tickets.extend(state.parked.newest_on(stream).filter(|_| stream != own));
            } else {
                return Ok(None);
            }
            if let Some(hit) = self.lend(&mut state) {
                return Ok(Some(hit));
            }
        }
    }

    fn serve_when_short(&mut self, patience: Duration) -> Result<Option<Hit>> {
        let (mut waiting_since, mut has_reclaimed, mut free_looks) = (None, false, 0..4);
        loop {
            if let Some(hit) = self.try_everything()? {
                return Ok(Some(hit));
            }
            let gpu = &self.core.gpu;
            if gpu.shared().run_deferred() {
                continue;
            }
            if self.device_is_short
                && !std::mem::replace(&mut has_reclaimed, true)
                && gpu.reclaim(self.size as usize)
            {
                self.refusals = self.refusals.min(1);
                continue;
            }
            let waits = self.worth_waiting_for()?;
            // Another arena's work is waited for only if none of this one's can help.
            if self.take_from_siblings(if waits.is_some() { Duration::ZERO } else { patience })? {
                continue;
            }
            let Some(tickets) = waits else { return Ok(None) };
            if tickets.is_empty() && free_looks.next().is_some() {
                continue;
            }
            if waiting_since.get_or_insert_with(Instant::now).elapsed() >= patience {
                return Ok(None);
            }
            let _span = slow_path!("wait", until = "memory is freed");
            wait_briefly(&tickets)?;
        }
    }

    /// Makes room under a cap that other arenas share, and says whether there is any more.
    fn take_from_siblings(&self, patience: Duration) -> Result<bool> {
        let could_help = !self.device_is_short && self.could_ever_fit(&mut *self.lock()?);
        Ok(could_help && self.core.take_from_siblings(self.size, patience)?)
    }

    /// One round of all that can be done without waiting.
    fn try_everything(&mut self) -> Result<Option<Hit>> {
        let (slot, granularity) = (self.core.slot, self.core.policy.granularity);
        if !self.could_ever_fit(&mut *self.lock()?) {
            return Ok(None);
        }
        // The stream's own free memory goes last, since it can use that without waiting.
        let is_shared = self.core.mode == Mode::Shared;
        for except in [Some(self.stream), None] {
            if is_shared {
                let least_hole = self.size.min(granularity);
                // Holes that are too small to be asked for otherwise are a last resort.
                let least_hole = except.map_or(least_hole, |_| least_hole.max(Policy::USEFUL_HOLE));
                self.lock()?.withdraw_all(slot, least_hole, except);
                self.core.poll_parked()?;
            }
            loop {
                if let Some(hit) = self.lend(&mut *self.lock()?) {
                    return Ok(Some(hit));
                }
                match self.grow(is_shared)? {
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

    /// The work whose end may make room. It is empty if another look may be enough, and `None`
    /// if nothing will.
    fn worth_waiting_for(&self) -> Result<Option<Vec<Ticket>>> {
        let room = self.device_room(u64::MAX)?;
        let mut state = self.lock()?;
        if self.core.mode != Mode::Shared || !self.could_ever_fit(&mut state) {
            return Ok(None);
        }
        let is_changing = state.operations_in_flight > 0;
        state.withdraw_all(self.core.slot, self.size.min(self.core.policy.granularity), None);
        let room = room.min(state.reserved.room() as u64);
        let may_fit = state.may_fit_when_finished(self.size, room, self.core.policy.granularity);
        if may_fit && state.gains() != self.gains_seen {
            return Ok(Some(Vec::new()));
        }
        let mut tickets = if may_fit { state.parked.oldest() } else { Vec::new() };
        drop(state);
        // A stream that its owner is capturing cannot be asked.
        tickets.retain(|ticket| ticket.mark().is_ok());
        Ok((is_changing || !tickets.is_empty()).then_some(tickets))
    }

    /// It calls the user's hook.
    fn explain(self) -> Error {
        let shortage = self.core.lock().shortage(self.core.mode, self.requested);
        let shortage = Shortage { addresses: self.addresses_lacking, ..shortage };
        match self.refusal {
            Some(refusal) => self.core.gpu.explain(refusal, shortage),
            None if self.device_is_short => {
                self.core.gpu.too_large(shortage, self.core.gpu.location())
            }
            None => self.core.gpu.over_cap(shortage),
        }
    }
}

/// Whether the work has finished. If not, an event follows it, so that the next look can tell.
pub(super) fn poll_and_mark(ticket: &Ticket) -> Result<bool> {
    let has_finished = ticket.poll()?;
    if !has_finished {
        // Without the event, the memory only comes free later.
        _ = ticket.mark();
    }
    Ok(has_finished)
}
