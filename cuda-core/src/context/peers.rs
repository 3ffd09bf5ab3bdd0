//! Which devices can be peers, and taking a grant away from one that is at work.

use cuda_driver::DeviceId;

use super::{DeferredCalls, DeviceState, Entered};
use crate::base::{Error, ErrorKind, Result, RwGuard};

impl DeviceState {
    /// For an operation of this device's on another's memory, from its check until it is queued.
    pub(crate) fn hold_grants(&self) -> Result<RwGuard<'_>> {
        self.driver().check_thread()?;
        Ok(self.grants().shared())
    }

    /// Runs `revoke`, which narrows a grant of this device's, once its work has finished.
    pub(crate) fn revoking(
        &self,
        entered: &Entered,
        revoke: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        DeferredCalls::refuse("taking access away")?;
        let finish = || {
            self.await_flag_holds(entered, "taking access away")?;
            let problem = "access cannot be taken from a device while it is capturing a graph";
            self.synchronize(entered)?
                .then_some(())
                .ok_or_else(|| Error::of(ErrorKind::Capture, problem))
        };
        // Other threads are held up only for the work that is queued during this first wait.
        finish()?;
        let _alone = self.grants().exclusive();
        finish()?;
        revoke()
    }

    /// The other devices, as far as they can be granted this one's memory. All can the host's.
    pub(crate) fn possible_peers(&self, is_on_host: bool) -> Result<Vec<DeviceId>> {
        let own = self.device().id();
        let mut peers = Vec::new();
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
        let own = self.device();
        if own.id() == holder || own.can_access_peer(holder)? {
            return Ok(());
        }
        let from = own.id().ordinal();
        let to = holder.ordinal();
        Err(Error::of(
            ErrorKind::NotSupported,
            format!(
                "device {from} cannot reach the memory of device {to}, as they have no peer \
                 access; copy it over with Stream::copy, outside any capture"
            ),
        ))
    }
}
