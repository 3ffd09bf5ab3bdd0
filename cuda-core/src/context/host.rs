//! The host's memory: taking no more than it has, and what an integrated GPU has of it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use cuda_driver::{Context, DeviceAttribute, MemoryInfo};

use super::{DeviceState, Entered};
use crate::base::{Error, ErrorKind, FairRwLock, MIB, Result, RwGuard, Shortage, Usage};

/// From this size, asking the host costs little beside filling the memory.
pub(crate) const LARGE_ON_HOST: usize = 32 * MIB;
/// Left for the rest of the program.
const MARGIN: usize = 64 * MIB;
/// The longest wait for other threads' claims. They may be waiting for this thread's work.
const PATIENCE: Duration = Duration::from_secs(30);

/// How a device stands to the host's memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HostLink {
    /// Its memory is the host's.
    is_integrated: bool,
    /// Whether it needs the driver to stage pageable memory, which is done before a copy's call returns.
    /// Any other device may read such memory when the copy runs.
    pub(crate) needs_staging: bool,
}

impl HostLink {
    pub(crate) fn of(device: &cuda_driver::Device) -> Result<Self> {
        let is_integrated = device.supports(DeviceAttribute::Integrated)?;
        let reads_pageable = device.supports(DeviceAttribute::PageableMemoryAccess)?;
        Ok(Self { is_integrated, needs_staging: !is_integrated && !reads_pageable })
    }
}

#[derive(Debug, Default)]
pub(super) struct HostClaims {
    /// What threads are about to touch, and the host's figures do not show yet.
    bytes: AtomicUsize,
    /// Shared by those threads.
    claimants: FairRwLock,
}

/// Keep this until the memory has been touched or pinned.
#[must_use]
pub(crate) struct HostClaim<'a> {
    claims: &'a HostClaims,
    bytes: usize,
    _claimant: RwGuard<'a>,
}

impl HostClaims {
    /// Adds `bytes`, unless the total is no longer `seen`.
    fn add(&self, seen: usize, bytes: usize) -> Option<HostClaim<'_>> {
        let _claimant = self.claimants.shared();
        let all = seen.saturating_add(bytes);
        self.bytes.compare_exchange(seen, all, SeqCst, SeqCst).ok()?;
        Some(HostClaim { claims: self, bytes: all - seen, _claimant })
    }
}

impl Drop for HostClaim<'_> {
    fn drop(&mut self) {
        self.claims.bytes.fetch_sub(self.bytes, SeqCst);
    }
}

impl DeviceState {
    /// Fails unless the host can give `bytes` more, beside what other threads have claimed.
    pub(crate) fn claim_host_memory(&self, _: &Entered, bytes: usize) -> Result<HostClaim<'_>> {
        let claims = &self.shared().host_claims;
        let start = Instant::now();
        // Page tables take 1/512.
        let needed = bytes.saturating_add(bytes / 256).saturating_add(MARGIN);
        // The margin covers a small claim, such as a large one's staging. A nested one is a part of
        // the thread's first.
        let is_covered = bytes < LARGE_ON_HOST || claims.claimants.is_held_by_this_thread();
        loop {
            // Read first, so that a claim which ends meanwhile is in one figure or the other.
            let others = claims.bytes.load(SeqCst);
            let room = self.driver().host_memory().map_or(usize::MAX, |host| host.allowed);
            let beside = if is_covered { 0 } else { others };
            if needed.saturating_add(beside) <= room {
                if let Some(claim) = claims.add(others, bytes) {
                    return Ok(claim);
                }
            } else if needed > room || start.elapsed() >= PATIENCE {
                let problem = format!(
                    "the host has {room} bytes available to this process, too few for {bytes} more; \
                     free some, or raise its memory limit"
                );
                return Err(Error::of(ErrorKind::OutOfMemory, problem));
            } else {
                // What the others have touched so far counts twice, until they end.
                claims.claimants.wait_for_holders(PATIENCE.saturating_sub(start.elapsed()));
            }
        }
    }

    /// Like [`DeviceState::claim_host_memory`], with a diagnosis. It calls the user's hook.
    pub(crate) fn claim_host_memory_for(
        &self,
        entered: &Entered,
        resource: &'static str,
        bytes: usize,
    ) -> Result<HostClaim<'_>> {
        let shortage = Shortage::of_memory(resource, bytes, Usage::default());
        self.claim_host_memory(entered, bytes)
            .map_err(|error| self.explain_on_host(entered, error, shortage))
    }

    /// A claim for a new vector, unless that is too small to be worth one.
    #[inline]
    pub(crate) fn claim_vector(&self, bytes: usize) -> Result<Option<HostClaim<'_>>> {
        (bytes >= LARGE_ON_HOST)
            .then(|| self.claim_host_memory_for(&self.enter()?, "a new Vec", bytes))
            .transpose()
    }

    /// Makes a call that pins `bytes`, if the host has them.
    pub(crate) fn pin<R, E: Into<Error>>(
        &self,
        entered: &Entered,
        bytes: usize,
        call: impl FnOnce(&Context) -> Result<R, E>,
    ) -> Result<R> {
        let _claim = self.claim_host_memory(entered, bytes)?;
        self.call(entered, call)
    }

    /// The device's figures. On an integrated GPU the driver counts the page cache as used, although
    /// the kernel gives that up on demand, so here it counts as free.
    pub(crate) fn memory_info(&self, entered: &Entered) -> Result<MemoryInfo> {
        let mut memory = self.call(entered, Context::memory_info)?;
        if self.host_link().is_integrated
            && let Some(host) = self.driver().host_memory()
        {
            memory.free = memory.free.max(host.available).min(memory.total);
        }
        Ok(memory)
    }
}
