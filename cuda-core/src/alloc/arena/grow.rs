//! Mapping new memory for a miss. The addresses are claimed under the arena's lock, and mapped
//! with it open.

use cuda_driver::Reservation;

use super::lending::loan_size;
use super::miss::Miss;
use super::policy::Policy;
use super::state::ArenaState;
use super::window::{Claim, Window, Windows};
use crate::backing::MappedRun;
use crate::base::{Backoff, Error, ErrorKind, Guard, Result, slow_path};
use crate::fit::{Span, length, overlap};
use crate::runtime::{Hit, Region};

/// While memory is plentiful, the search for a place stops after this many.
const FEW_PLACES: usize = 64;

pub(super) enum Grown {
    Placed(Hit),
    /// Something has changed, which may be enough.
    TryAgain,
    NoRoom,
}

/// What can be done for a block.
enum Plan {
    Map(Window, Claim),
    /// These idle chunks must go first.
    Release(Vec<(Region, Span)>),
    /// The device must be asked whether it has this much.
    Ask(u64),
    Reserve,
    NoRoom,
}

impl<'a> Miss<'a> {
    /// What the device can give, if that is in doubt for `bytes`.
    pub(super) fn device_room(&self, bytes: u64) -> Result<u64> {
        if self.refusals == 0
            && !self.device_is_short
            && !(Policy::WORTH_ASKING..u64::MAX).contains(&bytes)
        {
            return Ok(u64::MAX);
        }
        let (gpu, granularity) = (&self.core.gpu, self.core.policy.granularity);
        // Not all that the device calls free can be had, so each refusal trusts it less.
        let distrust =
            granularity.saturating_mul(4u64.saturating_pow(self.refusals.max(1) - 1) - 1);
        let free = gpu.memory_info()?.free as u64;
        Ok(free.saturating_sub(distrust))
    }

    /// Makes one attempt. If memory `is_short`, it searches everywhere, and may release idle chunks.
    pub(super) fn grow(&mut self, is_short: bool) -> Result<Grown> {
        let _span = slow_path!("grow", holder = self.core.mode.name(), bytes = self.size);
        let (region, mut device_room) = (Region::of(self.size), self.device_room(0)?);
        loop {
            let mut state = self.lock()?;
            let regions = state.regions_for(self.size);
            if state.unpark(self.core.slot, self.stream)
                && let Some(hit) = state.place(self.core.slot, self.stream, self.size, regions, &[])
            {
                return Ok(Grown::Placed(hit));
            }
            match self.plan(&mut state, region, device_room, is_short) {
                Plan::Map(window, claim) => return self.map(state, region, &window, claim),
                Plan::Release(chunks) => {
                    return self.core.release(state, chunks).map(|_| Grown::TryAgain);
                }
                Plan::Ask(bytes) => {
                    drop(state);
                    device_room = self.device_room(bytes)?;
                }
                Plan::Reserve if self.reserve(state, region)? => {}
                Plan::Reserve | Plan::NoRoom => return Ok(Grown::NoRoom),
            }
        }
    }

    fn plan(
        &mut self,
        state: &mut ArenaState,
        region: Region,
        device_room: u64,
        is_short: bool,
    ) -> Plan {
        let (policy, size, finished) =
            (&self.core.policy, self.size, self.stream.timeline().finished());
        self.gains_seen = state.gains();
        let under_cap = state.reserved.room() as u64;
        let room = under_cap.min(device_room) / policy.granularity * policy.granularity;
        let space = &mut state.spaces[region as usize];
        let step =
            if self.refusals == 0 { policy.step(region, space.chunks.bytes(), size) } else { 0 };
        let most_seeds = if is_short { usize::MAX } else { FEW_PLACES };
        let planned = self.stream.heaps().with(self.core.slot, |heap| {
            let own = heap.fit(region, finished);
            let windows = Windows::find(own, space, size, policy.granularity, most_seeds);
            match windows.all.first() {
                None => Ok(Plan::Reserve),
                Some(best) if best.missing >= Policy::WORTH_ASKING && device_room == u64::MAX => {
                    Ok(Plan::Ask(best.missing))
                }
                Some(best) if best.missing <= room => Ok(Plan::Map(
                    best.clone(),
                    windows.claim(best, own, space, step, room - best.missing),
                )),
                Some(_) => Err(windows),
            }
        });
        let windows = match planned.expect("a heap lasts as long as its stream and its arena") {
            Ok(plan) => return plan,
            Err(windows) => windows,
        };
        self.device_is_short |= device_room < under_cap;
        let idle = if is_short { state.idle_chunks(policy.granularity) } else { Vec::new() };
        let releases = windows.all.iter().take(FEW_PLACES).find_map(|window| {
            let is_apart = |(at, chunk): &&(Region, Span)| {
                *at != region || overlap(chunk, &window.span).is_empty()
            };
            enough_of(idle.iter().filter(is_apart), window.missing - room)
        });
        releases.map_or(Plan::NoRoom, Plan::Release)
    }

    fn map(
        &mut self,
        mut state: Guard<'a, ArenaState>,
        region: Region,
        window: &Window,
        claim: Claim,
    ) -> Result<Grown> {
        let (core, bytes) = (self.core, claim.vacant.iter().map(length).sum::<u64>() as usize);
        if !state.reserved.charge(bytes) {
            // Since the plan, the cap has been lowered, or another arena under it has grown.
            self.put_back(&mut state, region, claim);
            return Ok(Grown::TryAgain);
        }
        let mut runs: Result<Vec<MappedRun>> = Ok(Vec::new());
        if bytes > 0 {
            let (addresses, grants) = (state.space(region).addresses.clone(), state.grants.clone());
            state.operations_in_flight += 1;
            drop(state);
            let map = |span: &Span| {
                let chunks =
                    addresses.split(span.clone()).flat_map(|part| core.policy.cut(region, part));
                core.map(&addresses, &Vec::from_iter(chunks), &grants)
            };
            runs = claim.vacant.iter().map(map).collect();
            drop(addresses);
            state = core.lock();
            state.operations_in_flight -= 1;
        }
        let error = match runs {
            Ok(runs) => {
                let space = state.space(region);
                runs.into_iter()
                    .flat_map(MappedRun::into_mappings)
                    .for_each(|it| space.add_chunk(it));
                let end = window.span.start + loan_size(core.slot, self.stream, self.size, region);
                let loans = claim.into_loans(end, space);
                state.note_reserved();
                let hit = state.place(core.slot, self.stream, self.size, &[region], &loans);
                return Ok(Grown::Placed(hit.expect("the window is in the heap")));
            }
            Err(error) => error,
        };
        state.reserved.refund(bytes);
        self.put_back(&mut state, region, claim);
        if error.kind() != ErrorKind::OutOfMemory {
            return Err(error);
        }
        self.refusal.get_or_insert(error);
        (self.refusals, self.device_is_short) = (self.refusals + 1, true);
        Ok(Grown::TryAgain)
    }

    fn put_back(&self, state: &mut ArenaState, region: Region, claim: Claim) {
        let (space, finished) = (state.space(region), self.stream.timeline().finished());
        claim.vacant.into_iter().for_each(|span| space.add_vacant(span));
        claim.idle.into_iter().for_each(|span| space.add_idle(span));
        self.stream.heaps().with(self.core.slot, |heap| {
            let own = heap.fit(region, finished);
            claim.own.into_iter().for_each(|(span, epoch)| own.add(span, epoch, finished));
        });
        state.borrowers.note_use(self.stream.id());
    }

    /// Reserves ample addresses. If they are scarce, the arena gives up what it can spare, and the
    /// block gets just enough. Says whether it got any.
    fn reserve(&mut self, mut state: Guard<'a, ArenaState>, region: Region) -> Result<bool> {
        let (core, policy, space) = (self.core, &self.core.policy, state.space(region));
        // A small block does not wait for another thread's reservation. It gets a range apart.
        let is_apart = std::mem::replace(&mut space.is_reserving, true);
        if is_apart && self.size > Policy::RESERVATION_UNIT {
            drop(state);
            Backoff::until(|| !core.lock().space(region).is_reserving);
            return Ok(true);
        }
        let held = if is_apart { 0 } else { space.addresses.bytes() as u64 };
        let ample = policy.addresses_for(self.size, held);
        drop(state);
        let reserve = |bytes: u64| {
            let hint = if is_apart { None } else { core.lock().space(region).hint(region) };
            let reserve = |hint| Reservation::reserve(core.gpu.context(), bytes as usize, 0, hint);
            // A GPU with a narrow address space may refuse the hint itself.
            reserve(hint)
                .or_else(|error| hint.map_or(Err(error), |_| reserve(None)))
                .map_err(Error::from)
        };
        let mut granted = reserve(ample);
        if granted.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            let least = self.size.next_multiple_of(policy.granularity);
            granted = core.trim().and_then(|_| reserve(least));
        }
        let mut state = core.lock();
        let space = state.space(region);
        space.is_reserving &= is_apart;
        match granted {
            Ok(reservation) => {
                if !is_apart {
                    space.frontier = Some(reservation.end());
                }
                let span = space.addresses.add(reservation);
                space.add_vacant(span.clone());
                self.reserved.push(span);
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                (self.refusal, self.addresses_lacking) = (Some(error), self.size as usize);
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        state.note_addresses();
        Ok(true)
    }

    pub(super) fn give_back_addresses(&self) {
        if !self.reserved.is_empty() {
            self.core.release_addresses(|span| self.reserved.contains(span));
        }
    }

    /// Small blocks never go in large chunks. So if the arena holds far more than it has ever
    /// needed, idle large chunks are released before small ones are mapped.
    pub(super) fn make_way_for_small_blocks(&self) -> Result<()> {
        let (core, granularity) = (self.core, self.core.policy.granularity);
        if Region::of(self.size) != Region::Fine {
            return Ok(());
        }
        let mut state = self.lock()?;
        let comfortable = Policy::comfortable_reserve(state.borrowers.peak_live());
        if state.space(Region::Fine).chunks.bytes() < Region::LARGE_FINE
            || state.reserved.used() as u64 + granularity <= comfortable
        {
            return Ok(());
        }
        state.withdraw(core.slot, self.stream.heaps(), &[Region::Coarse], granularity);
        drop(state);
        core.poll_parked()?;
        let state = self.lock()?;
        let idle = state.idle_chunks(granularity);
        match enough_of(idle.iter().filter(|(region, _)| *region == Region::Coarse), granularity) {
            Some(chunks) => core.release(state, chunks).map(drop),
            None => Ok(()),
        }
    }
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
