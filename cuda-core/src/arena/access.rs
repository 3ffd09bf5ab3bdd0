//! Letting other GPUs reach an arena's memory.

use std::slice::from_ref;

use cuda_driver::{Access, DeviceId, Location};

use super::Arena;
use super::state::{ArenaInner, ArenaState};
use crate::backing::grant;
use crate::base::{Error, Result};
use crate::context::Entered;
use crate::runtime::Device;

impl Arena {
    /// Gives [`Access::ReadWrite`] to every other device that can have it, and returns those. NCCL
    /// needs this within one process, where it writes straight into other ranks' buffers.
    ///
    /// ```
    /// # let device = cuda_test_utils::device();
    /// let peers = device.arena()?.grant_peers()?;
    /// assert!(!peers.contains(&device.id()));
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    pub fn grant_peers(&self) -> Result<Vec<DeviceId>> {
        let peers = self.gpu().possible_peers(false)?;
        if !peers.is_empty() {
            let arena = self.heaps_for("peer access")?;
            arena.change_access(
                &arena.gpu.enter()?,
                peers.iter().copied().map(Location::Device),
                Access::ReadWrite,
            )?;
        }
        Ok(peers)
    }
}

impl ArenaState {
    fn access_of(&self, location: Location) -> Access {
        let granted = self.grants.iter().find(|(at, _)| *at == location);
        granted.map_or(Access::None, |&(_, access)| access)
    }
}

impl ArenaInner {
    pub(super) fn set_access(&self, peer: &Device, access: Access) -> Result<()> {
        let entered = &self.gpu.enter()?;
        let own = self.gpu.device().id();
        if peer.driver() != self.gpu.driver() || peer.id() == own {
            return Err(Error::invalid("a peer is another device of the arena's driver"));
        }
        peer.gpu().check_can_reach(own)?;
        let change = || self.change_access(entered, [peer.location()], access);
        if access < self.access(peer)? { peer.gpu().revoking(entered, change) } else { change() }
    }

    fn change_access(
        &self,
        _: &Entered,
        peers: impl IntoIterator<Item = Location>,
        access: Access,
    ) -> Result<()> {
        let _alone = self.mappings.exclusive();
        let mut state = self.lock();
        let before = peers.into_iter().map(|peer| (peer, state.access_of(peer)));
        let before = Vec::from_iter(before.filter(|&(_, before)| before != access));
        let after = Vec::from_iter(before.iter().map(|&(peer, _)| (peer, access)));
        if after.is_empty() {
            return Ok(());
        }
        let chunks = state.spaces.iter().flat_map(|space| space.chunks.iter());
        let mappings: Vec<_> = chunks.filter_map(|(_, mapping)| mapping.as_ref()).collect();
        for (done, mapping) in mappings.iter().enumerate() {
            if let Err(error) = grant(from_ref(mapping), &after) {
                for changed in &mappings[..done] {
                    _ = grant(from_ref(changed), &before);
                }
                return Err(error);
            }
        }
        state.grants.retain(|(at, _)| !after.contains(&(*at, access)));
        state.grants.extend(after.into_iter().filter(|_| access != Access::None));
        Ok(())
    }

    pub(super) fn access(&self, peer: &Device) -> Result<Access> {
        let state = self.lock_unless_forked()?;
        let is_known = peer.driver() == self.gpu.driver();
        Ok(if is_known { state.access_of(peer.location()) } else { Access::None })
    }
}
