//! The grants that a graph's replays rest on.

use std::sync::Arc;

use cuda_driver::{DeviceId, DevicePtr};
use rustc_hash::FxHashSet;

use super::{Holdings, Resource, Use};

/// The driver asks different grants of these.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Engine {
    Copy,
    /// Kernels and fills.
    Compute,
}

/// A use of memory by a device that needs a grant for it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PeerUse {
    pub(crate) device: DeviceId,
    pub(crate) address: DevicePtr,
    pub(crate) engine: Engine,
    pub(crate) usage: Use,
}

impl Resource {
    /// Notes a use that a graph is being given. The tracker has it, so it follows the resource into
    /// parent graphs, updates and changed launches.
    pub(crate) fn note_peer_use(&self, new: PeerUse) {
        let known = &mut self.lock().peer_uses;
        match known.iter_mut().find(|old| old.device == new.device) {
            Some(old) => *old = PeerUse { engine: old.engine.max(new.engine), ..new },
            None => known.push(new),
        }
    }
}

impl Holdings {
    /// The grants to check before a replay, or `None` if there are none.
    pub(super) fn peer_uses(&self) -> Option<Arc<[PeerUse]>> {
        let mut uses = Vec::new();
        let mut seen = FxHashSet::default();
        for hold in &self.holds {
            let tracked = hold.tracker.state.lock();
            let usage = hold.usage();
            // All of an arena has the same grants, so one buffer stands for the others.
            let owner =
                tracked.gate.as_ref().map_or(hold.tracker.id().0, |it| Arc::as_ptr(it).addr());
            for &noted in &tracked.peer_uses {
                if seen.insert((owner, noted.device, noted.engine, usage as usize)) {
                    uses.push(PeerUse { usage, ..noted });
                }
            }
        }
        (!uses.is_empty()).then(|| uses.into())
    }
}
