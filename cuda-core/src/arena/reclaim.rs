//! Which heaps give up idle chunks and addresses when another needs them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cuda_driver::Event;

use super::layout::{Policy, SizeClass, Span};
use super::state::{Core, Mode, State};
use super::store::Store;
use crate::sort::sorted_by;
use crate::{Error, ErrorKind, Result};

pub(super) enum Room {
    Made,
    /// Enough is idle, but streams have yet to finish with it.
    Later(Vec<Arc<Event>>),
    None,
}

impl State {
    /// Dropped streams first, then other streams, and the one that asks last.
    fn donors(&self, asking: usize) -> Vec<usize> {
        sorted_by((0..self.stores.len()).collect(), |&index| {
            2 * u64::from(index == asking) + u64::from(!self.stores[index].tenant.is_gone())
        })
    }

    /// Releases `wanted` bytes of idle chunks, or nothing if there are not that many. Every heap is
    /// asked before any is waited for, so a stuck stream holds up nobody who can do without it.
    pub(super) fn make_room(&mut self, core: &Core, asking: usize, wanted: u64) -> Result<Room> {
        if core.mode != Mode::Moving
            || self.stores.iter().map(Store::idle_bytes).sum::<u64>() < wanted
        {
            return Ok(Room::None);
        }
        let mut released = 0;
        for index in self.donors(asking) {
            released += self.stores[index].release_idle(wanted - released)?;
            if released >= wanted {
                return Ok(Room::Made);
            }
        }
        let coming =
            |store: &Store| if store.tenant.can_be_asked() { store.idle_bytes() } else { 0 };
        if released + self.stores.iter().map(coming).sum::<u64>() < wanted {
            return Ok(Room::None);
        }
        Ok(Room::Later(self.stores.iter().flat_map(Store::pending_events).collect()))
    }

    /// Reserves ample addresses for a block of `size`. If they are scarce, every heap gives up what
    /// it can spare, and the block gets just enough.
    pub(super) fn reserve_addresses(
        &mut self,
        core: &Core,
        asking: usize,
        class: SizeClass,
        size: u64,
    ) -> Result<Span> {
        let reserve = |state: &mut Self, bytes| {
            state.stores[asking].region_mut(class).addresses.reserve(
                core.gpu.context(),
                class,
                bytes,
            )
        };
        let held = self.stores[asking].region(class).addresses.bytes();
        let mut granted = reserve(self, core.policy.addresses_for(size, held));
        if granted.as_ref().is_err_and(|error: &Error| error.kind() == ErrorKind::OutOfMemory) {
            if core.mode == Mode::Moving {
                self.stores.iter_mut().try_for_each(|store| store.trim().map(drop))?;
            }
            granted = reserve(self, size.next_multiple_of(core.policy.granularity));
        }
        core.note_addresses(self);
        granted
    }

    /// Before a heap grows by `growth` to a size it has never had, for a block of `size`, takes as
    /// much from other streams that are idle, if the arena holds far more than it has ever needed.
    ///
    /// A heap that only grows back is not held to this, so streams that take turns soon have
    /// memory of their own and stop missing.
    pub(super) fn relieve(
        &mut self,
        core: &Core,
        asking: usize,
        size: u64,
        growth: u64,
    ) -> Result<()> {
        if core.mode != Mode::Moving || self.stores.len() == 1 {
            return Ok(());
        }
        let peak = (self.live() + size).max(self.peak_live);
        let excess = (self.reserved() + growth).saturating_sub(Policy::comfortable_reserve(peak));
        let mut wanted = excess.min(growth);
        for index in self.donors(asking).into_iter().filter(|&index| index != asking) {
            let store = &mut self.stores[index];
            if wanted > 0 && store.idle_bytes() > 0 && store.tenant.is_idle()? {
                wanted = wanted.saturating_sub(store.release_idle(wanted)?);
            }
        }
        Ok(())
    }
}

/// Returns when one of `events` has finished, or soon anyway, since other threads may free memory.
pub(super) fn wait_briefly(events: &[Arc<Event>]) -> Result<()> {
    const EAGER: Duration = Duration::from_micros(200);
    const NAP: Duration = Duration::from_micros(100);
    const LONGEST: Duration = Duration::from_millis(2);
    let start = Instant::now();
    while !events.is_empty() && start.elapsed() < LONGEST {
        for event in events {
            if event.query()? {
                return Ok(());
            }
        }
        if start.elapsed() < EAGER { std::thread::yield_now() } else { std::thread::sleep(NAP) }
    }
    Ok(())
}
