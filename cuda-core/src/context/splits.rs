//! The ways in which a device's multiprocessors have been split, and the green contexts made from each.
//!
//! Destroying a green context frees none of its memory: the driver keeps 4 MiB or more of the
//! device's until the primary context ends. So each is made once, and lasts as long as the device.
//! Splits are kept with them, since only the groups of one split are disjoint.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use cuda_driver::SmGroup;

use super::{DeviceState, Green, Need};
use crate::base::{Mutex, Rank, Result};

/// By the least size of a group, and the most groups.
pub(super) type Splits = MadeOnce<(u32, u32), Split>;

/// Equal groups of multiprocessors, and the rest.
pub(crate) struct Split {
    pub(crate) groups: Vec<SmGroup>,
    pub(crate) rest: SmGroup,
    greens: MadeOnce<SplitPart, Green>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum SplitPart {
    Groups(Range<usize>),
    Rest,
}

pub(super) struct MadeOnce<K, V>(Mutex<HashMap<K, Arc<V>>>);

impl<K: Eq + Hash, V> MadeOnce<K, V> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::Splits, HashMap::new()))
    }

    /// `make` runs under the lock, since the loser of a race could not give its memory back.
    fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        Ok(match self.0.lock().entry(key) {
            Entry::Occupied(made) => made.get().clone(),
            Entry::Vacant(place) => place.insert(Arc::new(make()?)).clone(),
        })
    }
}

impl DeviceState {
    /// Up to `groups` groups of at least `least` multiprocessors. With none, the rest is the device.
    pub(crate) fn split(&self, least: u32, groups: u32) -> Result<Arc<Split>> {
        let whole = self.device().multiprocessors()?;
        self.splits().get((least, groups), || {
            let (groups, rest) = match groups {
                0 => (Vec::new(), whole),
                _ => whole.split(least, groups)?,
            };
            Ok(Split { groups, rest, greens: MadeOnce::new() })
        })
    }
}

impl Split {
    pub(crate) fn green(&self, gpu: &DeviceState, part: &SplitPart) -> Result<Arc<Green>> {
        let groups = match part {
            SplitPart::Groups(range) => &self.groups[range.clone()],
            SplitPart::Rest => std::slice::from_ref(&self.rest),
        };
        let create =
            |context: &_| self.greens.get(part.clone(), || Green::create(gpu, context, groups));
        gpu.with_recovery(Need::unknown("a partition"), create)
    }
}
