//! Mapping new memory for a miss. The addresses are claimed under the arena's lock, and mapped
//! with it open.

use super::lending::loan_size;
use super::miss::Miss;
use super::policy::Policy;
use super::reclaim::Unmapping;
use super::shortage::Prospects;
use super::state::{ArenaState, Mode};
use super::window::{ClaimedWindow, Window, Windows};
use super::{Hit, Region};
use crate::backing::{Addresses, Grant, MappedRun};
use crate::base::{ErrorKind, Result, RwGuard, slow_path};
use crate::context::Entered;
use crate::fit::{Span, length, overlap};

/// While memory is plentiful, the search for a place stops after this many.
const FEW_PLACES: usize = 64;

/// How hard to look for a place.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Search {
    /// Memory is plentiful: a few places, and no chunk moves.
    Nearby,
    /// Memory is plentiful, but all beyond `room` must come from idle chunks.
    Compacting {
        room: u64,
    },
    /// Among all the free memory but that in the stream's own heap.
    SparingOwn,
    Everywhere,
}

pub(super) enum Grown {
    Placed(Hit),
    /// The driver or the cap has refused what the plan counted on.
    TryAgain,
    NoRoom(Prospects),
}

/// What can be done for a block, with the lock open.
enum Plan<'a> {
    Map(Growing<'a>),
    /// Streams must be asked about what they have parked.
    Poll,
    /// The device must be asked whether it has this much.
    Ask(u64),
    /// The region needs more addresses than these bytes.
    Reserve(u64),
    Done(Grown),
}

/// A place whose addresses have been claimed, and whose missing memory counts against the cap. No other
/// thread can take either, so a miss that has one is served unless the driver fails.
struct Growing<'a> {
    window: Window,
    claim: ClaimedWindow,
    bytes: usize,
    /// Idle chunks that must go first. Their share of the cap is part of `bytes`.
    moving: Option<Unmapping<'a>>,
    addresses: Addresses,
    grants: Vec<Grant>,
    in_flight: RwGuard<'a>,
}

impl<'a> Miss<'a> {
    /// What the device can give, if that is in doubt for `bytes`.
    pub(super) fn device_room(&self, entered: &Entered, bytes: u64) -> Result<u64> {
        if self.refusals == 0
            && !self.device_is_short
            && !(Policy::WORTH_ASKING..u64::MAX).contains(&bytes)
        {
            return Ok(u64::MAX);
        }
        let gpu = &self.arena.gpu;
        let granularity = self.arena.policy.granularity;
        // Not all that the device calls free can be had, so each refusal trusts it less.
        let distrust =
            granularity.saturating_mul(4u64.saturating_pow(self.refusals.max(1) - 1) - 1);
        let free = gpu.memory_info(entered)?.free as u64;
        Ok(free.saturating_sub(distrust))
    }

    /// Makes one attempt.
    pub(super) fn grow(&mut self, entered: &Entered, search: Search) -> Result<Grown> {
        let arena = self.arena;
        let _span = slow_path!("grow", holder = arena.mode.name(), bytes = self.size);
        let mut device_room = self.device_room(entered, 0)?;
        let mut has_polled = false;
        let _mappings = arena.mappings.shared();
        loop {
            let turn = (search != Search::Nearby).then(|| arena.searching.exclusive());
            let plan = self.plan(device_room, search, has_polled)?;
            drop(turn);
            match plan {
                Plan::Map(growing) => return self.map(entered, growing),
                Plan::Poll => {
                    arena.poll_parked(entered)?;
                    has_polled = true;
                }
                Plan::Ask(bytes) => device_room = self.device_room(entered, bytes)?,
                Plan::Reserve(held) if self.reserve(entered, held)? => {}
                Plan::Reserve(_) => {
                    let finished = self.stream.timeline().finished();
                    let state = &mut *self.lock()?;
                    self.gather(state, search);
                    let room = device_room.min(state.reserved.room() as u64);
                    return Ok(self.conclude(state, search, room, finished));
                }
                Plan::Done(grown) => return Ok(grown),
            }
        }
    }

    /// Gathers, chooses and claims under one hold of the lock, so that other misses cannot undo its work.
    fn plan(&mut self, device_room: u64, search: Search, has_polled: bool) -> Result<Plan<'a>> {
        let arena = self.arena;
        let region = self.region;
        let size = self.size;
        let granularity = arena.policy.granularity;
        let state = &mut *self.lock()?;
        let finished = self.stream.timeline().finished();
        if search != Search::Nearby {
            if !self.fits_beside(state, 0) {
                return Ok(Plan::Done(Grown::NoRoom(Prospects::default())));
            }
            self.gather(state, search);
            if let Some(hit) = self.lend(state) {
                return Ok(Plan::Done(Grown::Placed(hit)));
            }
            if !has_polled && !state.parked.is_empty() && arena.mode == Mode::Shared {
                return Ok(Plan::Poll);
            }
        }
        let regions = state.regions_for(region);
        if state.unpark(arena.slot, self.stream, finished)
            && let Some(hit) = self.place(state, regions)
        {
            return Ok(Plan::Done(Grown::Placed(hit)));
        }
        let under_cap = state.reserved.room() as u64;
        let hard_room = under_cap.min(device_room) / granularity * granularity;
        let room = match search {
            Search::Compacting { room } => hard_room.min(room / granularity * granularity),
            _ => hard_room,
        };
        let mapped = state.space(region).chunks.bytes();
        let step = if self.refusals == 0 { arena.policy.step(region, mapped, size) } else { 0 };
        let may_move = search != Search::Nearby && arena.mode == Mode::Shared;
        let must_ask =
            |best: &Window| best.missing >= Policy::WORTH_ASKING && device_room == u64::MAX;
        let searched = self.stream.heaps().with_detached(arena.slot, region, |own| {
            let most_seeds = if may_move { usize::MAX } else { FEW_PLACES };
            let windows = Windows::find(own, state.space(region), size, granularity, most_seeds);
            let chosen = match windows.all.first() {
                Some(best) if must_ask(best) => None,
                Some(best) if best.missing <= room => Some((best, Vec::new())),
                Some(best)
                    if matches!(search, Search::Compacting { .. }) && best.missing <= hard_room =>
                {
                    let mut idle = state.idle_chunks(granularity);
                    idle.retain(|(at, chunk)| {
                        *at == region && overlap(chunk, &best.span).is_empty()
                    });
                    let enough = enough_of(idle.iter(), best.missing - room);
                    Some((best, enough.unwrap_or(idle)))
                }
                _ if may_move => {
                    chunks_to_move(&windows, region, &state.idle_chunks(granularity), room)
                }
                _ => None,
            };
            let claimed = chosen.map(|(window, chunks)| {
                let spare = room.saturating_sub(window.missing);
                let claim = windows.claim(window, own, state.space(region), step, spare);
                (window.clone(), claim, chunks)
            });
            (windows.all.first().cloned(), claimed)
        });
        let (best, claimed) = searched.expect("a heap lasts as long as its stream and its arena");
        self.device_is_short |= device_room < under_cap
            && best.as_ref().is_some_and(|best| !must_ask(best) && best.missing > hard_room);
        Ok(match (best, claimed) {
            (_, Some((window, claim, chunks))) => self.begin_growing(state, window, claim, &chunks),
            (None, None) => Plan::Reserve(state.space(region).addresses.bytes() as u64),
            (Some(best), None) if must_ask(&best) => Plan::Ask(best.missing),
            (Some(_), None) => Plan::Done(self.conclude(state, search, room, finished)),
        })
    }

    fn begin_growing(
        &self,
        state: &mut ArenaState,
        window: Window,
        claim: ClaimedWindow,
        moving: &[(Region, Span)],
    ) -> Plan<'a> {
        let bytes = claim.vacant.iter().map(length).sum::<u64>() as usize;
        if bytes == 0 {
            return Plan::Done(Grown::Placed(self.place_in(state, &window, claim)));
        }
        let moved = moving.iter().map(|(_, chunk)| length(chunk)).sum::<u64>() as usize;
        if !state.reserved.charge(bytes.saturating_sub(moved)) {
            // Since the plan, the cap has been lowered, or another arena under it has grown.
            self.put_back(state, claim);
            return Plan::Done(Grown::TryAgain);
        }
        let moving = (moved > 0).then(|| self.arena.take_chunks(state, moving));
        let addresses = state.space(self.region).addresses.clone();
        let grants = state.grants.clone();
        let in_flight = self.arena.in_flight.shared();
        Plan::Map(Growing { window, claim, bytes, moving, addresses, grants, in_flight })
    }

    fn map(&mut self, entered: &Entered, growing: Growing<'_>) -> Result<Grown> {
        let Growing { window, claim, mut bytes, moving, addresses, grants, in_flight } = growing;
        let arena = self.arena;
        let region = self.region;
        let cut = |span: &Span| {
            let parts = addresses.split(span.clone());
            Vec::from_iter(parts.flat_map(|part| arena.policy.cut(region, part)))
        };
        let runs = Vec::from_iter(claim.vacant.iter().map(cut));
        let mut spare = Vec::new();
        let turn = moving.is_some().then(|| arena.moving.exclusive());
        let unmapped = moving.map_or(Ok(0), |moving| {
            spare = moving.keep_for(runs.iter().flatten().map(length));
            let kept = moving.bytes().min(bytes);
            self.moved += kept as u64;
            arena.unmap(entered, moving, kept).inspect_err(|_| bytes -= kept)
        });
        let map = |run: &Vec<Span>| arena.map(entered, &addresses, run, &grants, &mut spare);
        let runs: Result<Vec<MappedRun>> = unmapped.and_then(|_| runs.iter().map(map).collect());
        drop((addresses, spare, turn));
        let mut state = arena.lock();
        drop(in_flight);
        let error = match runs {
            Ok(runs) => {
                for mapping in runs.into_iter().flat_map(MappedRun::into_mappings) {
                    state.space(region).add_chunk(mapping);
                }
                state.reserved.note_peak();
                return Ok(Grown::Placed(self.place_in(&mut state, &window, claim)));
            }
            Err(error) => error,
        };
        state.reserved.refund(bytes);
        self.put_back(&mut state, claim);
        if error.kind() != ErrorKind::OutOfMemory {
            return Err(error);
        }
        self.refusal.get_or_insert(error);
        self.refusals += 1;
        self.device_is_short = true;
        Ok(Grown::TryAgain)
    }

    /// All of the window has memory.
    fn place_in(&self, state: &mut ArenaState, window: &Window, claim: ClaimedWindow) -> Hit {
        let region = self.region;
        let end = window.span.start + loan_size(self.arena.slot, self.stream, self.size, region);
        let loans = claim.into_loans(end, state.space(region));
        let hit = state.place(self.arena.slot, self.stream, self.size, &[region], &loans);
        hit.expect("the window is in the heap")
    }

    fn put_back(&self, state: &mut ArenaState, claim: ClaimedWindow) {
        let region = self.region;
        let space = state.space(region);
        let finished = self.stream.timeline().finished();
        for span in claim.vacant {
            space.add_vacant(span);
        }
        for span in claim.idle {
            space.add_idle(span);
        }
        self.stream.heaps().with(self.arena.slot, |heap| {
            let own = heap.fit(region, finished);
            for (span, epoch) in claim.own {
                own.add(span, epoch, finished);
            }
        });
        state.borrowers.note_use(self.stream.id());
    }

    /// Small blocks never go in large chunks. So if the arena holds far more than it has ever
    /// needed, idle large chunks are released before small ones are mapped.
    pub(super) fn make_way_for_small_blocks(&self, entered: &Entered) -> Result<()> {
        let arena = self.arena;
        let granularity = self.arena.policy.granularity;
        if self.region != Region::Fine {
            return Ok(());
        }
        let mut state = self.lock()?;
        let comfortable = Policy::comfortable_reserve(state.borrowers.peak_live());
        if state.space(Region::Fine).chunks.bytes() < Region::LARGE_FINE
            || state.borrowers.are_left_alone
            || state.reserved.used() as u64 + granularity <= comfortable
        {
            return Ok(());
        }
        state.withdraw(arena.slot, self.stream.heaps(), &[Region::Coarse], granularity);
        drop(state);
        arena.poll_parked(entered)?;
        let pick = |_: &ArenaState, idle: Vec<(Region, Span)>| {
            let coarse = idle.iter().filter(|(region, _)| *region == Region::Coarse);
            enough_of(coarse, granularity).filter(|_| !arena.sleep.is_asleep()).unwrap_or_default()
        };
        arena.release(entered, pick).map(drop)
    }
}

/// One of the first `windows`, and the idle chunks whose release would leave room for it.
fn chunks_to_move<'w>(
    windows: &'w Windows,
    region: Region,
    idle: &[(Region, Span)],
    room: u64,
) -> Option<(&'w Window, Vec<(Region, Span)>)> {
    windows.all.iter().take(FEW_PLACES).find_map(|window| {
        let is_apart = |(at, chunk): &&(Region, Span)| {
            *at != region || overlap(chunk, &window.span).is_empty()
        };
        Some((window, enough_of(idle.iter().filter(is_apart), window.missing - room)?))
    })
}

/// The first of `chunks` that add up to `bytes`, if they do.
fn enough_of<'c>(
    chunks: impl Iterator<Item = &'c (Region, Span)>,
    bytes: u64,
) -> Option<Vec<(Region, Span)>> {
    let mut total = 0;
    let is_needed = |(_, span): &&(Region, Span)| {
        total += length(span);
        total - length(span) < bytes
    };
    let taken = chunks.take_while(is_needed).cloned().collect();
    (total >= bytes).then_some(taken)
}
