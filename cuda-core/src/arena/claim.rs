//! Memory that is mapped outside an arena, and counts against its cap.

use std::sync::Arc;

use super::Arena;
use super::cap::SharedCap;
use crate::base::{Error, Result, Shortage, Usage};
use crate::context::{Cache, DeviceState, Entered, wait_for_all};

/// Busy streams always have freed memory to wait for, even if it never empties a chunk.
const MOST_FRUITLESS_WAITS: usize = 64;

/// An arena's cap. It does not keep the arena open.
#[derive(Debug, Clone)]
pub(crate) struct ArenaCap {
    cap: Arc<SharedCap>,
    gpu: DeviceState,
}

/// Bytes of a cap that its arenas may not use. Drop it after their memory.
#[derive(Debug)]
pub(crate) struct Claim {
    of: ArenaCap,
    bytes: usize,
    is_granted: bool,
}

impl ArenaCap {
    pub(crate) fn of(arena: &Arena, gpu: &DeviceState) -> Result<Self> {
        if arena.gpu() != gpu {
            return Err(Error::invalid("the arena is on another device"));
        }
        Ok(Self { cap: arena.shared_cap().clone(), gpu: gpu.clone() })
    }

    /// Has the arenas release idle memory until `bytes` fit. It may wait for work that still uses
    /// freed memory, and call the user's hook.
    pub(crate) fn claim(
        &self,
        entered: &Entered,
        holder: &'static str,
        bytes: usize,
    ) -> Result<Claim> {
        let attempt = || self.try_claim(entered, bytes).transpose().ok_or(());
        self.gpu.shared().retry_after_drops(entered, attempt).unwrap_or_else(|()| {
            Err(self.gpu.over_cap(entered, Shortage::of_memory(holder, bytes, self.usage(entered))))
        })
    }

    fn try_claim(&self, entered: &Entered, bytes: usize) -> Result<Option<Claim>> {
        let Usage { live, cap, .. } = self.usage(entered);
        // Asking first keeps the arenas from taking back what they release.
        if cap.is_some_and(|cap| live.saturating_add(bytes) > cap) || !self.cap.ask(bytes) {
            return Ok(None);
        }
        let mut claim = Claim { of: self.clone(), bytes, is_granted: false };
        let mut fruitless_waits = 0..MOST_FRUITLESS_WAITS;
        while let Err(lacking) = self.cap.grant(bytes) {
            let may_fit = self.release(entered, lacking)?
                || fruitless_waits.next().is_some() && self.wait_for_freed_memory(entered);
            if !may_fit {
                return Ok(None);
            }
        }
        claim.is_granted = true;
        Ok(Some(claim))
    }

    /// Says whether any arena had idle memory.
    fn release(&self, entered: &Entered, bytes: usize) -> Result<bool> {
        for arena in self.cap.arenas() {
            if arena.trim_up_to(entered, bytes as u64)? > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Also waits for the threads that are releasing some. It is `false` after an arena's `max_wait`.
    fn wait_for_freed_memory(&self, entered: &Entered) -> bool {
        self.cap.arenas().iter().all(|arena| {
            arena.in_flight.wait_for_holders(arena.policy.max_wait);
            wait_for_all(entered, arena.work_on_freed_memory(), arena.policy.max_wait)
        })
    }

    /// All that is under the cap. Memory that is being mapped or unmapped counts as cached.
    fn usage(&self, entered: &Entered) -> Usage {
        let mut all = self.cap.usage_of_claims();
        for arena in self.cap.arenas() {
            let usage = arena.holding(entered).usage;
            all.live += usage.live;
            all.awaiting_free += usage.awaiting_free;
            all.cached += usage.cached;
        }
        all
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Another thread may have held the cap's lock at the fork.
        if !self.of.gpu.driver().is_forked() {
            self.of.cap.end_claim(self.bytes, self.is_granted);
        }
    }
}
