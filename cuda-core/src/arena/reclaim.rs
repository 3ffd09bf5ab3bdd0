//! Giving idle chunks and addresses back to the device.

use std::sync::Arc;

use cuda_driver::{Mapping, PhysicalMemory};

use super::Region;
use super::miss::poll_and_mark;
use super::state::{ArenaInner, ArenaState, Mode};
use crate::base::{MemoryHolder, Result, RwGuard, slow_path};
use crate::context::{Cache, Entered, Ticket};
use crate::fit::{Span, length};

impl ArenaState {
    /// The chunks that are all idle, in the order in which to release them.
    pub(super) fn idle_chunks(&self, granularity: u64) -> Vec<(Region, Span)> {
        let of_region = |region: Region| {
            let chunks = self.spaces[region as usize].idle_chunks(granularity);
            chunks.into_iter().map(move |span| (region, span))
        };
        Region::ALL.into_iter().flat_map(of_region).collect()
    }

    /// Whether a block might fit, given `room` for new memory, once the work that `ends` accepts is over.
    pub(super) fn may_fit_after(
        &self,
        ends: impl Fn(&[Ticket]) -> bool,
        size: u64,
        room: u64,
        granularity: u64,
    ) -> bool {
        let mut releasable = 0;
        let mut most_pinned = 0;
        for (region, space) in Region::ALL.map(|region| (region, &self.spaces[region as usize])) {
            let parked = self.parked.iter().filter(|it| it.item.region == region && ends(&it.work));
            let parked = parked.map(|parked| parked.item.span.clone());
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

/// Idle chunks that have been taken out of an arena's state, for [`ArenaInner::unmap`].
#[must_use]
pub(super) struct Unmapping<'a> {
    chunks: Vec<(Region, Span, Option<Mapping>)>,
    in_flight: RwGuard<'a>,
}

impl Unmapping<'_> {
    pub(super) fn bytes(&self) -> usize {
        self.chunks.iter().map(|(_, span, _)| length(span) as usize).sum()
    }

    /// Keeps the memory of a chunk for each of `wanted` that one is the size of. Mapping it again is
    /// faster than releasing it and creating more, and no other program can take it meanwhile.
    pub(super) fn keep_for(&self, wanted: impl Iterator<Item = u64>) -> Vec<Arc<PhysicalMemory>> {
        let mut left = Vec::from_iter(self.chunks.iter().filter_map(|(.., it)| it.as_ref()));
        let mut take = |bytes| {
            let index = left.iter().rposition(|mapping| mapping.size() as u64 == bytes)?;
            Some(left.swap_remove(index).physical().clone())
        };
        wanted.filter_map(&mut take).collect()
    }
}

impl ArenaInner {
    /// Asks every stream about what it has parked, and makes idle what has finished.
    pub(super) fn poll_parked(&self, entered: &Entered) -> Result<()> {
        loop {
            let tickets = self.lock().parked.lanes().oldest();
            let mut any_has_finished = false;
            for ticket in &tickets {
                any_has_finished |= poll_and_mark(entered, ticket)?;
            }
            if !any_has_finished {
                return Ok(());
            }
            self.lock().take_finished();
        }
    }

    /// Releases those of the idle chunks that `pick` returns, and says how many bytes that was.
    pub(super) fn release(
        &self,
        entered: &Entered,
        pick: impl FnOnce(&ArenaState, Vec<(Region, Span)>) -> Vec<(Region, Span)>,
    ) -> Result<u64> {
        let _mappings = self.mappings.shared();
        let mut state = self.lock();
        let chunks = pick(&state, state.idle_chunks(self.policy.granularity));
        let unmapping = self.take_chunks(&mut state, &chunks);
        drop(state);
        self.unmap(entered, unmapping, 0)
    }

    /// The caller shares `mappings`.
    pub(super) fn take_chunks(
        &self,
        state: &mut ArenaState,
        picked: &[(Region, Span)],
    ) -> Unmapping<'_> {
        let mut chunks = Vec::new();
        for region in Region::ALL {
            let spans = picked.iter().filter(|(at, _)| *at == region).map(|(_, span)| span.clone());
            let taken = state.space(region).take_chunks(spans.collect(), self.policy.granularity);
            chunks.extend(taken.into_iter().map(|(span, mapping)| (region, span, mapping)));
        }
        Unmapping { chunks, in_flight: self.in_flight.shared() }
    }

    /// Returns the bytes that it has released. A chunk that cannot be unmapped stays. If all can be, then
    /// `kept` of their bytes still count against the cap, for the caller to map.
    pub(super) fn unmap(&self, _: &Entered, unmapping: Unmapping<'_>, kept: usize) -> Result<u64> {
        let Unmapping { mut chunks, in_flight } = unmapping;
        let mut outcome = Ok(());
        let mut released = 0;
        for (_, span, mapping) in &mut chunks {
            match mapping.take_if(|_| outcome.is_ok()).map(|mapping| mapping.unmap()) {
                Some(Ok(())) => released += length(span),
                Some(Err(rejected)) => {
                    *mapping = Some(rejected.value);
                    outcome = Err(rejected.error);
                }
                None => {}
            }
        }
        let mut state = self.lock();
        drop(in_flight);
        state.reserved.refund(released as usize - if outcome.is_ok() { kept } else { 0 });
        for (region, span, mapping) in chunks {
            let space = state.space(region);
            match mapping {
                None => space.add_vacant(span),
                Some(mapping) => {
                    space.add_chunk(mapping);
                    space.add_idle(span);
                }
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

    /// Hands back what is idle and no longer in use, and returns how much memory that was.
    pub(super) fn trim(&self, entered: &Entered) -> Result<u64> {
        self.trim_up_to(entered, u64::MAX)
    }

    pub(super) fn trim_in_drop(&self) {
        self.gpu.report(self.gpu.enter().and_then(|entered| self.trim(&entered)).map(drop));
    }

    /// Like [`ArenaInner::trim`], and stops at the first chunk that makes up `bytes`.
    pub(super) fn trim_up_to(&self, entered: &Entered, bytes: u64) -> Result<u64> {
        let _span = slow_path!("trim", holder = self.mode.name());
        let may_trim = |state: &ArenaState| {
            !self.sleep.is_asleep() && (self.mode != Mode::GraphPool || state.graphs == 0)
        };
        let mut state = self.lock();
        if !may_trim(&state) {
            return Ok(0);
        }
        // An open capture's free memory is still its own.
        if state.graphs == 0 {
            state.withdraw_all(self.slot, self.policy.granularity, None);
        }
        drop(state);
        self.poll_parked(entered)?;
        let released = self.release(entered, |state, mut idle| {
            let mut lacking = if may_trim(state) { bytes } else { 0 };
            idle.retain(|(_, span)| {
                let is_needed = lacking > 0;
                lacking = lacking.saturating_sub(length(span));
                is_needed
            });
            idle
        })?;
        self.release_addresses(|_| true);
        Ok(released)
    }
}

impl Cache for ArenaInner {
    fn holding(&self, _: &Entered) -> MemoryHolder {
        MemoryHolder::new(self.mode.name(), self.lock().usage(self.mode))
    }

    fn release_idle(&self, entered: &Entered) -> Result<usize> {
        self.trim(entered).map(|bytes| bytes as usize)
    }

    fn work_on_freed_memory(&self) -> Vec<Ticket> {
        if self.mode == Mode::Shared { self.parked_work() } else { Vec::new() }
    }
}
