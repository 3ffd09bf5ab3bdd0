//! Taking a part of a cap from the arenas under it: for weights, or for one of them that wakes.

use std::sync::Arc;

use super::cap::SharedCap;
use super::state::ArenaInner;
use crate::base::{Result, Usage};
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

#[cfg(feature = "safetensors")]
impl ArenaCap {
    pub(crate) fn of(arena: &super::Arena, gpu: &DeviceState) -> Result<Self> {
        if arena.gpu() != gpu {
            return Err(crate::base::Error::invalid("the arena is on another device"));
        }
        Ok(Self { cap: arena.shared_cap().clone(), gpu: gpu.clone() })
    }

    /// Like [`ArenaCap::make_room`], and a refusal is an error that names `holder`. It calls the user's hook.
    pub(crate) fn claim(
        &self,
        entered: &Entered,
        holder: &'static str,
        bytes: usize,
    ) -> Result<Claim> {
        self.make_room(entered, bytes)?.ok_or_else(|| {
            let shortage = crate::base::Shortage::of_memory(holder, bytes, self.usage(entered));
            self.gpu.over_cap(entered, shortage)
        })
    }
}

impl ArenaInner {
    /// See [`ArenaCap::make_room`].
    pub(super) fn claim(&self, entered: &Entered, bytes: usize) -> Result<Option<Claim>> {
        ArenaCap { cap: self.policy.cap.clone(), gpu: self.gpu.clone() }.make_room(entered, bytes)
    }
}

impl ArenaCap {
    /// Has the arenas release idle memory until `bytes` fit. It may wait for work that still uses freed
    /// memory.
    fn make_room(&self, entered: &Entered, bytes: usize) -> Result<Option<Claim>> {
        let attempt = || self.try_claim(entered, bytes).transpose().ok_or(());
        self.gpu.shared().retry_after_drops(entered, attempt).ok().transpose()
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
                || fruitless_waits.next().is_some()
                    // Even a wait that gives up may have seen enough of the work finish.
                    && (self.wait_for_freed_memory(entered) || self.release(entered, lacking)?);
            if !may_fit {
                self.cap.check_not_held(
                    entered,
                    self.cap.limit(),
                    "a load or a wake at the cap",
                )?;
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

impl Claim {
    /// They stay charged to the cap.
    pub(super) fn into_bytes(mut self) -> usize {
        std::mem::take(&mut self.bytes)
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
