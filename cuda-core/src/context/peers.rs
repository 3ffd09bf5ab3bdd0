//! Which devices can be peers, and taking a grant away from one that is at work.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use cuda_driver::DeviceId;

use super::{DeferredCalls, Gpu};
use crate::base::{Backoff, Error, ErrorKind, Result};

/// Counts a device's operations that have checked a grant and are not yet queued. A revocation
/// takes the whole count.
///
/// Unlike a read-write lock, a revocation that is waiting holds nobody up, so uses may nest.
#[derive(Debug, Default)]
pub(super) struct GrantUses(AtomicUsize);

const REVOKING: usize = 1 << (usize::BITS - 1);

/// While this exists, its device keeps every grant that it has.
#[derive(Debug)]
pub(crate) struct GrantsHeld<'a>(&'a GrantUses, usize);

impl GrantUses {
    fn take(&self, share: usize, is_free: impl Fn(usize) -> bool) -> GrantsHeld<'_> {
        let add = |count| is_free(count).then(|| count + share);
        Backoff::until(|| self.0.fetch_update(Acquire, Relaxed, add).is_ok());
        GrantsHeld(self, share)
    }
}

impl Drop for GrantsHeld<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Release);
    }
}

impl Gpu {
    /// For an operation of this device's on another's memory, from its check until it is queued.
    pub(crate) fn hold_grants(&self) -> Result<GrantsHeld<'_>> {
        self.driver().check_process()?;
        self.check_not_in_callback()?;
        Ok(self.grant_uses().take(1, |count| count < REVOKING))
    }

    /// Runs `revoke`, which narrows a grant of this device's, once its work has finished.
    pub(crate) fn revoking(&self, revoke: impl FnOnce() -> Result<()>) -> Result<()> {
        DeferredCalls::refuse("taking access away")?;
        let finish = || {
            let problem = "access cannot be taken from a device while it is capturing a graph";
            self.synchronize()?.then_some(()).ok_or_else(|| Error::of(ErrorKind::Capture, problem))
        };
        // Other threads are held up only for the work that is queued during this first wait.
        finish()?;
        let _alone = self.grant_uses().take(REVOKING, |count| count == 0);
        finish()?;
        revoke()
    }

    /// The other devices, as far as they can be granted this one's memory. All can the host's.
    pub(crate) fn possible_peers(&self, is_on_host: bool) -> Result<Vec<DeviceId>> {
        let (own, mut peers) = (self.context().device().id(), Vec::new());
        for ordinal in (0..self.driver().device_count()?).filter(|&it| it != own.ordinal()) {
            let other = self.driver().device(ordinal)?;
            if is_on_host || other.can_access_peer(own)? {
                peers.push(other.id());
            }
        }
        Ok(peers)
    }

    /// Fails unless this device can be granted the memory of `holder`.
    pub(crate) fn check_can_reach(&self, holder: DeviceId) -> Result<()> {
        let own = self.context().device();
        if own.id() == holder || own.can_access_peer(holder)? {
            return Ok(());
        }
        let (from, to) = (own.id().ordinal(), holder.ordinal());
        Err(Error::of(
            ErrorKind::NotSupported,
            format!(
                "device {from} cannot reach the memory of device {to}, as they have no peer \
                 access; copy it over with Stream::copy, outside any capture"
            ),
        ))
    }
}
