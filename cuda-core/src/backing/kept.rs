//! Pinned memory for what a graph's replays upload.

use std::sync::Arc;

use cuda_driver::{DevicePtr, PinnedFlags, PinnedMemory};

use super::{Lease, PinnedSlabs};
use crate::base::Result;
use crate::context::{DeferredDrop, Teardown};

/// It is idle when it is made. The graph drops it after its last replay.
#[derive(Debug)]
pub(crate) enum KeptBytes {
    /// Giving this back waits for nothing.
    Leased(Lease),
    /// For what the slabs have no room for. The driver waits for the device to free it.
    Alone(DeferredDrop<PinnedMemory>),
}

impl Teardown for PinnedMemory {}

impl KeptBytes {
    /// At least `bytes`, which is not zero.
    pub(super) fn new(slabs: &Arc<PinnedSlabs>, bytes: usize) -> Result<Self> {
        let gpu = slabs.gpu();
        let bytes = bytes.next_multiple_of(PinnedSlabs::GRAIN);
        let entered = &gpu.enter()?;
        let lease = match slabs.reuse(entered, bytes)? {
            None => slabs.grow(entered, bytes)?,
            lease => lease,
        };
        let pin = |context: &_| PinnedMemory::allocate(context, bytes, PinnedFlags::empty());
        Ok(match lease {
            Some(lease) => Self::Leased(lease),
            None => Self::Alone(gpu.deferred_drop(gpu.pin(entered, bytes, pin)?)),
        })
    }

    pub(crate) fn address(&self) -> DevicePtr {
        match self {
            Self::Leased(lease) => lease.address(),
            Self::Alone(memory) => memory.address(),
        }
    }
}
