//! The grants that a graph's replays rest on.

use std::collections::BTreeMap;
use std::sync::Arc;

use cuda_driver::{DeviceId, DevicePtr};
use rustc_hash::FxHashMap;

use super::groups::MemberId;
use super::holdings::Hold;
use super::{Resource, Use};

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

/// The grants to check before a graph's replay.
#[derive(Default)]
pub(crate) struct PeerUses(FxHashMap<Grant, BTreeMap<MemberId, PeerUse>>);

/// All of an arena has the same grants, so one buffer stands for the others.
#[derive(PartialEq, Eq, Hash)]
struct Grant {
    /// The address of the arena's gate, or else of the tracker.
    owner: usize,
    device: DeviceId,
    engine: Engine,
    usage: Use,
}

impl PeerUses {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = PeerUse> {
        self.0.values().filter_map(|members| members.values().next().copied())
    }

    pub(super) fn add(&mut self, hold: &Hold) {
        let tracked = hold.tracker.state.lock();
        let member = hold.tracker.id();
        let usage = hold.usage();
        let owner = tracked.gate.as_ref().map_or(member.0, |gate| Arc::as_ptr(gate).addr());
        for &noted in &tracked.peer_uses {
            let grant = Grant { owner, device: noted.device, engine: noted.engine, usage };
            self.0.entry(grant).or_default().insert(member, PeerUse { usage, ..noted });
        }
    }

    pub(super) fn remove(&mut self, member: MemberId) {
        self.0.retain(|_, members| {
            members.remove(&member);
            !members.is_empty()
        });
    }
}
