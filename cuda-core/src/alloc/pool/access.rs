//! Letting other GPUs reach a pool's memory.

use cuda_driver::{Access, DeviceId, Location};

use super::state::PoolState;
use crate::base::{Error, ErrorKind, MemoryKind, Result};
use crate::context::DeviceState;

impl PoolState {
    pub(super) fn access(&self, device: &DeviceState) -> Result<Access> {
        self.check_driver(device)?;
        if self.kind() == MemoryKind::Managed {
            return Ok(Access::ReadWrite);
        }
        Ok(self.raw().access(device.location())?)
    }

    pub(super) fn set_access(&self, peer: &DeviceState, access: Access) -> Result<()> {
        let before = self.access(peer)?;
        let location = peer.location();
        if location == self.gpu().location() || self.kind() == MemoryKind::Managed {
            return match access {
                Access::ReadWrite => Ok(()),
                _ => Err(Error::invalid("this device always has full access to the pool")),
            };
        }
        if access == before {
            return Ok(());
        }
        if self.kind() == MemoryKind::Device {
            // The driver's own answer would be that there is no such device.
            peer.check_can_reach(self.gpu().device().id())?;
        } else if access == Access::Read {
            let problem = "the driver has no read-only access to a pinned pool";
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        let change = || self.change_access(location, access);
        if access > before { change() } else { peer.revoking(&peer.enter()?, change) }
    }

    pub(super) fn grant_peers(&self) -> Result<Vec<DeviceId>> {
        let peers = self.gpu().possible_peers(self.kind().is_host_visible())?;
        let mut changed = Vec::new();
        let mut grant = |&peer| {
            let location = Location::Device(peer);
            let before = self.raw().access(location)?;
            self.change_access(location, Access::ReadWrite)
                .map(|()| changed.push((location, before)))
        };
        if self.kind() != MemoryKind::Managed
            && let Err(error) = peers.iter().try_for_each(&mut grant)
        {
            for (at, before) in changed {
                _ = self.change_access(at, before);
            }
            return Err(error);
        }
        Ok(peers)
    }

    fn change_access(&self, location: Location, access: Access) -> Result<()> {
        let mut peers = self.peers.lock();
        self.raw().set_access(location, access)?;
        peers.retain(|&known| known != location);
        peers.extend((access != Access::None).then_some(location));
        Ok(())
    }

    #[cold]
    pub(super) fn check_peer(&self, peer: &DeviceState) -> Result<()> {
        if self.access(peer)? == Access::ReadWrite {
            return Ok(());
        }
        Err(Error::invalid("the stream's device cannot write this pool; call Pool::set_access"))
    }

    fn check_driver(&self, other: &DeviceState) -> Result<()> {
        if other.driver() != self.gpu().driver() {
            return Err(Error::invalid("the pool and the device belong to different drivers"));
        }
        Ok(self.gpu().driver().check_process()?)
    }
}
