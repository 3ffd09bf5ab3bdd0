//! An allocation that its stream's heap has no room for. [`Miss::serve`] is the whole of its policy.

use std::num::NonZeroUsize;
use std::sync::Arc;

use super::grow::{Grown, Search};
use super::policy::Policy;
use super::state::{ArenaInner, ArenaState, Mode};
use super::{Heap, Hit, Region};
use crate::base::{Error, Guard, MIB, Result, Shortage};
use crate::context::{Entered, Progress, StreamId, Ticket, TimeSlice};
use crate::fit::Span;
use crate::memory::Allocation;
use crate::runtime::Stream;

/// While memory is plentiful, a miss asks this many streams, and more if it is large. That costs
/// about what mapping would.
const FEW_STREAMS: usize = 32;

pub(super) struct Miss<'a> {
    pub(super) arena: &'a Arc<ArenaInner>,
    pub(super) stream: &'a Stream,
    pub(super) size: u64,
    pub(super) region: Region,
    requested: usize,
    /// Whether the live blocks and the older waiters left it room when it began.
    has_room: bool,
    /// The driver's first refusal, and how many times it has refused memory.
    pub(super) refusal: Option<Error>,
    pub(super) refusals: u32,
    /// Whether the device, and not the cap, has been what stood in the way.
    pub(super) device_is_short: bool,
    /// The addresses that could not be reserved.
    pub(super) addresses_lacking: usize,
    /// The bytes of idle chunks that it has moved.
    pub(super) moved: u64,
    /// Reservations to give back if it fails.
    pub(super) reserved: Vec<Span>,
}

impl<'a> Miss<'a> {
    pub(super) fn new(arena: &'a Arc<ArenaInner>, stream: &'a Stream, bytes: NonZeroUsize) -> Self {
        let size = Allocation::block_size(bytes);
        Self {
            arena,
            stream,
            size,
            region: Region::of(size, arena.largest_tiny()),
            requested: bytes.get(),
            has_room: false,
            refusal: None,
            refusals: 0,
            device_is_short: false,
            addresses_lacking: 0,
            moved: 0,
            reserved: Vec::new(),
        }
    }

    /// Tries each source of memory in turn, cheapest first.
    pub(super) fn serve(mut self) -> Result<Hit> {
        // A callback cannot enter, but may have what takes no driver call.
        let entered = self.arena.gpu.enter();
        if let Some(hit) = self.take_idle(entered.as_ref().ok())? {
            return Ok(hit);
        }
        let entered = &entered?;
        for source in [Self::take_from_other_streams, Self::map_new, Self::make_room_or_wait] {
            if let Some(outcome) = source(&mut self, entered).transpose() {
                return outcome.inspect_err(|_| self.give_back_addresses());
            }
        }
        self.give_back_addresses();
        TimeSlice::check_not_cut_short()?;
        Err(self.explain(entered))
    }

    /// The stream's own free memory, and the arena's.
    fn take_idle(&mut self, entered: Option<&Entered>) -> Result<Option<Hit>> {
        let mut state = self.lock()?;
        self.has_room = self.fits_beside(&mut state, 0)
            && (entered.is_none() || self.obstacle(&mut state, None).is_none());
        if !self.has_room {
            return Ok(None);
        }
        state.borrowers.are_left_alone = state.contention.is_high() && self.can_be_generous(&state);
        let run = state.borrowers.note_miss(self.stream.id());
        // Where a large block goes decides the footprint, so it chooses among all the free memory.
        if self.arena.mode == Mode::Shared
            && self.size > state.borrowers.largest_split(self.stream.id())
        {
            for _ in 0..self.heaps_to_visit(&state) {
                self.withdraw_from_next_heap(&mut state, Policy::USEFUL_HOLE);
            }
            if let Some(entered) = entered.filter(|_| !state.parked.is_empty()) {
                let tickets = self.parked_by_others(&mut state);
                drop(state);
                tickets.iter().try_for_each(|ticket| poll_and_mark(entered, ticket).map(drop))?;
                let asked = Vec::from_iter(tickets.into_iter().map(|ticket| ticket.stream()));
                state = self.lock()?;
                for stream in asked {
                    state.take_finished_on(stream);
                }
            }
            // Each miss in a row pays for moving two more pieces.
            if state.lend_all(self.arena.slot, self.stream, run.min(64) * 2) {
                state.borrowers.note_has_all(self.stream.id());
            }
            if let Some(hit) = state.lend_tightest(self.arena.slot, self.stream, self.size) {
                return Ok(Some(hit));
            }
        }
        // Perhaps only the quota was in the way.
        let regions = state.regions_for(self.region);
        Ok(self.place(&mut state, regions).or_else(|| self.lend(&mut state)))
    }

    /// Memory that other streams no longer use. It waits for none of them.
    fn take_from_other_streams(&mut self, entered: &Entered) -> Result<Option<Hit>> {
        if !self.has_room || self.arena.mode != Mode::Shared {
            return Ok(None);
        }
        let mut state = self.lock()?;
        state.take_finished_on(self.stream.id());
        if let Some(hit) = self.lend(&mut state) {
            return Ok(Some(hit));
        }
        let mut tickets = self.parked_by_others(&mut state);
        let mut heaps = 0..self.heaps_to_visit(&state);
        loop {
            if let Some(ticket) = tickets.pop() {
                drop(state);
                poll_and_mark(entered, &ticket)?;
                let stream = ticket.stream();
                drop(ticket);
                state = self.lock()?;
                state.take_finished_on(stream);
            } else if heaps.next().is_some() {
                let least_hole = self.size.min(Policy::USEFUL_HOLE);
                let other = self.withdraw_from_next_heap(&mut state, least_hole);
                tickets.extend(other.and_then(|stream| state.parked.lanes().newest_on(stream)));
            } else {
                return Ok(None);
            }
            if let Some(hit) = self.lend(&mut state) {
                return Ok(Some(hit));
            }
        }
    }

    /// New memory, if the cap and the device have room as things are.
    fn map_new(&mut self, entered: &Entered) -> Result<Option<Hit>> {
        if !self.has_room {
            return Ok(None);
        }
        if self.arena.mode == Mode::Shared {
            if self.follow_dropped_if_far_ahead()?
                && let Some(hit) = self.lend(&mut *self.lock()?)
            {
                return Ok(Some(hit));
            }
            self.make_way_for_small_blocks(entered)?;
            if let Some(hit) = self.grow_compactly(entered)? {
                return Ok(Some(hit));
            }
        }
        match self.grow(entered, Search::Nearby)? {
            Grown::Placed(hit) => Ok(Some(hit)),
            Grown::TryAgain | Grown::NoRoom(_) => Ok(None),
        }
    }

    /// It calls the user's hook.
    fn explain(self, entered: &Entered) -> Error {
        let gpu = &self.arena.gpu;
        let shortage = self.arena.lock().shortage(self.arena.mode, self.requested);
        let shortage = Shortage { addresses: self.addresses_lacking, ..shortage };
        match self.refusal {
            Some(refusal) => gpu.explain(entered, refusal, shortage),
            None if self.device_is_short => gpu.too_large(entered, shortage, gpu.location()),
            None => gpu.over_cap(entered, shortage),
        }
    }

    /// The arena's lock, with a heap for the stream.
    pub(super) fn lock(&self) -> Result<Guard<'a, ArenaState>> {
        let mut state = self.arena.lock_noting_wait();
        let asleep = || self.arena.gate().refusal();
        if self.arena.sleep.is_asleep() {
            return Err(asleep());
        }
        if !state.borrowers.contains(self.stream.id()) {
            self.arena.gate().enter(self.stream.timeline()).ok_or_else(asleep)?;
            let heap = Heap::new(self.arena.clone(), self.stream.timeline());
            state.borrowers.insert(self.stream.heaps(), heap);
        }
        Ok(state)
    }

    /// Whether the limit has room for it, the live blocks and `others`.
    pub(super) fn fits_beside(&self, state: &mut ArenaState, others: u64) -> bool {
        let wanted = self.size.saturating_add(others);
        let fits = |live: u64| wanted.saturating_add(live) <= self.arena.policy.limit();
        fits(state.borrowers.quotas()) || fits(state.borrowers.settle())
    }

    fn can_be_generous(&self, state: &ArenaState) -> bool {
        let most = self.arena.policy.generous_reserve(state.borrowers.least_peak());
        self.arena.mode == Mode::Shared && state.reserved.used() as u64 + self.size <= most
    }

    pub(super) fn lend(&self, state: &mut ArenaState) -> Option<Hit> {
        state.lend(self.arena.slot, self.stream, self.size, state.regions_for(self.region))
    }

    pub(super) fn place(&self, state: &mut ArenaState, regions: &[Region]) -> Option<Hit> {
        state.place(self.arena.slot, self.stream, self.size, regions, &[])
    }

    /// How many streams it is worth asking for memory while that is plentiful.
    fn streams_to_ask(&self) -> usize {
        FEW_STREAMS + self.size as usize / MIB
    }

    fn heaps_to_visit(&self, state: &ArenaState) -> usize {
        let most = if state.borrowers.are_left_alone { 0 } else { self.streams_to_ask() };
        state.borrowers.with_free_memory().min(most)
    }

    /// Takes a batch of free blocks from the next heap that may have some, unless that is the stream's
    /// own. Returns the other stream.
    fn withdraw_from_next_heap(&self, state: &mut ArenaState, least_hole: u64) -> Option<StreamId> {
        let heaps = state.borrowers.next_with_free_memory()?;
        let stream = heaps.timeline().id();
        let is_own = stream == self.stream.id();
        if is_own || state.withdraw(self.arena.slot, &heaps, &Region::ALL, least_hole) {
            state.borrowers.note_use(stream);
        }
        (!is_own).then_some(stream)
    }

    /// The work behind what a few other streams have parked. Misses take the streams in turn.
    fn parked_by_others(&self, state: &mut ArenaState) -> Vec<Ticket> {
        let own = self.stream.id();
        let others = state
            .parked
            .lanes()
            .oldest_after(state.last_asked.unwrap_or(own))
            .filter(|it| it.stream() != own);
        let tickets = Vec::from_iter(others.take(self.streams_to_ask()));
        state.last_asked = tickets.last().map(Ticket::stream);
        tickets
    }
}

/// Whether the work has finished. If not, an event follows it, so that the next look can tell.
pub(super) fn poll_and_mark(entered: &Entered, ticket: &Ticket) -> Result<bool> {
    let has_finished = ticket.poll(entered)?;
    if !has_finished {
        // Without the event, the memory only comes free later.
        _ = ticket.mark();
    }
    Ok(has_finished)
}
