//! Reserving more addresses for a miss.

use std::time::Duration;

use cuda_driver::Reservation;

use super::miss::Miss;
use super::policy::Policy;
use crate::base::{Error, ErrorKind, Result};
use crate::context::Entered;

impl Miss<'_> {
    /// Reserves ample addresses. If they are scarce, the arena gives up what it can spare, and the
    /// block gets just enough. Says whether it got any.
    pub(super) fn reserve(&mut self, entered: &Entered, planned_with: u64) -> Result<bool> {
        let region = self.region;
        let arena = self.arena;
        let policy = &self.arena.policy;
        let reserving = &arena.reserving[region as usize];
        let extending = reserving.try_exclusive();
        // A small block does not wait for another thread's reservation. It gets a range apart.
        let is_apart = extending.is_none();
        if is_apart && self.size > Policy::RESERVATION_UNIT {
            reserving.wait_for_holders(Duration::MAX);
            return Ok(true);
        }
        let held = self.lock()?.space(region).addresses.bytes() as u64;
        if held > planned_with {
            // Another thread has reserved more since the plan.
            return Ok(true);
        }
        let held = if is_apart { 0 } else { held };
        let ample = policy.addresses_for(self.size, held);
        let reserve = |bytes: u64| {
            let hint = if is_apart { None } else { arena.lock().space(region).hint(region) };
            let reserve =
                |hint| Reservation::reserve(arena.gpu.context(entered), bytes as usize, 0, hint);
            // A GPU with a narrow address space may refuse the hint itself.
            reserve(hint)
                .or_else(|error| hint.map_or(Err(error), |_| reserve(None)))
                .map_err(Error::from)
        };
        let mut granted = reserve(ample);
        if granted.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            let least = self.size.next_multiple_of(policy.granularity);
            granted = arena.trim(entered).and_then(|_| reserve(least));
        }
        let mut state = arena.lock();
        let space = state.space(region);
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
                self.refusal = Some(error);
                self.addresses_lacking = self.size as usize;
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        state.note_addresses();
        Ok(true)
    }

    pub(super) fn give_back_addresses(&self) {
        if !self.reserved.is_empty() {
            self.arena.release_addresses(|span| self.reserved.contains(span));
        }
    }
}
