//! Giving idle chunks and addresses back to the device.

use std::sync::Arc;

use super::miss::poll_and_mark;
use super::state::{ArenaState, Core, Mode};
use crate::base::{Guard, MemoryHolder, Result, slow_path};
use crate::context::{Cache, Phase, Ticket};
use crate::fit::{Span, length};
use crate::runtime::Region;

impl ArenaState {
    /// The chunks that are all idle, in the order in which to release them.
    pub(super) fn idle_chunks(&self, granularity: u64) -> Vec<(Region, Span)> {
        let of_region = |region: Region| {
            let chunks = self.spaces[region as usize].idle_chunks(granularity);
            chunks.into_iter().map(move |span| (region, span))
        };
        Region::ALL.into_iter().flat_map(of_region).collect()
    }

    /// Whether a block might fit, given `room` for new memory, once all that is parked is idle.
    pub(super) fn may_fit_when_finished(&self, size: u64, room: u64, granularity: u64) -> bool {
        let (mut releasable, mut most_pinned) = (0, 0);
        for (region, space) in Region::ALL.map(|region| (region, &self.spaces[region as usize])) {
            let parked =
                self.parked.iter().filter(|(at, _)| *at == region).map(|(_, span)| span.clone());
            let mut free = Vec::from_iter(parked.chain(space.idle.gaps(0).map(|gap| gap.span)));
            free.sort_unstable_by_key(|span| span.start);
            free.dedup_by(|upper, lower| {
                let touches = lower.end == upper.start;
                lower.end = if touches { upper.end } else { lower.end };
                touches
            });
            for span in free {
                if length(&span) >= size {
                    return true;
                }
                let whole: u64 = space.chunks.inside(span.clone()).map(|(it, _)| length(&it)).sum();
                releasable += whole;
                // Only what borders on addresses that could be mapped is of use.
                let borders = |address| whole > 0 || space.vacant_at(address).is_some();
                if borders(span.start - 1) || borders(span.end) {
                    most_pinned = most_pinned.max(length(&span) - whole);
                }
            }
        }
        let mappable = (room / granularity * granularity).saturating_add(releasable);
        mappable.saturating_add(2 * most_pinned) >= size
    }
}

impl Core {
    /// Asks every stream about what it has parked, and makes idle what has finished.
    pub(super) fn poll_parked(&self) -> Result<()> {
        loop {
            let (tickets, mut any_has_finished) = (self.lock().parked.oldest(), false);
            for ticket in &tickets {
                any_has_finished |= poll_and_mark(ticket)?;
            }
            if !any_has_finished {
                return Ok(());
            }
            self.lock().take_finished();
        }
    }

    /// Unmaps chunks that are all idle, with the lock open, and returns the bytes. One that cannot be
    /// unmapped stays.
    pub(super) fn release(
        &self,
        mut state: Guard<'_, ArenaState>,
        chunks: Vec<(Region, Span)>,
    ) -> Result<u64> {
        let mut taken = Vec::new();
        for region in Region::ALL {
            let spans = chunks.iter().filter(|(at, _)| *at == region).map(|(_, span)| span.clone());
            let chunks = state.space(region).take_chunks(spans.collect(), self.policy.granularity);
            taken.extend(chunks.into_iter().map(|(span, mapping)| (region, span, mapping)));
        }
        state.operations_in_flight += 1;
        drop(state);
        let (mut outcome, mut released) = (Ok(()), 0);
        for (_, span, mapping) in &mut taken {
            match mapping.take_if(|_| outcome.is_ok()).map(|mapping| mapping.unmap()) {
                Some(Ok(())) => released += length(span),
                Some(Err(rejected)) => {
                    (*mapping, outcome) = (Some(rejected.value), Err(rejected.error))
                }
                None => {}
            }
        }
        let mut state = self.lock();
        state.operations_in_flight -= 1;
        state.reserved.refund(released as usize);
        for (region, span, mapping) in taken {
            let space = state.space(region);
            match mapping {
                None => space.add_vacant(span),
                Some(mapping) => (space.add_chunk(mapping), space.add_idle(span)).0,
            }
        }
        Ok(outcome.map(|()| released)?)
    }

    /// Frees the reservations that are all vacant, and that `pick` accepts.
    pub(super) fn release_addresses(&self, pick: impl Fn(&Span) -> bool) {
        let mut state = self.lock();
        let unused = Region::ALL.map(|region| state.space(region).split_off_addresses(&pick));
        state.note_addresses();
        drop((state, unused));
    }

    /// Hands back what is idle and finished with, and returns how much memory that was.
    pub(super) fn trim(&self) -> Result<u64> {
        self.trim_up_to(u64::MAX)
    }

    /// Like [`Core::trim`], and stops at the first chunk that makes up `bytes`.
    pub(super) fn trim_up_to(&self, bytes: u64) -> Result<u64> {
        let _span = slow_path!("trim", holder = self.mode.name());
        let may_trim = |state: &ArenaState| {
            state.phase == Phase::Awake && (self.mode != Mode::GraphPool || state.graphs == 0)
        };
        let mut state = self.enter()?;
        if !may_trim(&state) {
            return Ok(0);
        }
        // An open capture's free memory is still its own.
        if state.graphs == 0 {
            state.withdraw_all(self.slot, self.policy.granularity, None);
        }
        drop(state);
        self.poll_parked()?;
        let state = self.lock();
        let mut idle =
            if may_trim(&state) { state.idle_chunks(self.policy.granularity) } else { Vec::new() };
        let mut lacking = bytes;
        idle.retain(|(_, span)| {
            let is_needed = lacking > 0;
            lacking = lacking.saturating_sub(length(span));
            is_needed
        });
        let released = self.release(state, idle)?;
        self.release_addresses(|_| true);
        Ok(released)
    }
}

impl Cache for Core {
    fn holding(&self) -> MemoryHolder {
        MemoryHolder::new(self.mode.name(), self.lock().usage(self.mode))
    }

    fn release_idle(self: Arc<Self>) -> Result<usize> {
        self.trim().map(|bytes| bytes as usize)
    }

    fn work_on_freed_memory(&self) -> Vec<Ticket> {
        if self.mode == Mode::Shared { self.lock().parked.newest() } else { Vec::new() }
    }
}
