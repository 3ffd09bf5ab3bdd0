//! Pinned memory for what a graph's replays upload.

use std::sync::Arc;

use cuda_driver::DevicePtr;

use super::slab::SlabMemory;
use super::{Lease, PinnedSlabs};
use crate::base::Result;
use crate::context::DeferredDrop;

/// It is idle when it is made. The graph drops it after its last replay.
#[derive(Debug)]
pub(crate) enum KeptBytes {
    /// Giving this back waits for nothing.
    Leased(Lease),
    /// For what the slabs have no room for. The driver waits for the device to free it.
    Alone(DeferredDrop<SlabMemory>),
}

impl KeptBytes {
    /// At least `bytes`, which is not zero.
    pub(super) fn new(slabs: &Arc<PinnedSlabs>, bytes: usize) -> Result<Self> {
        let gpu = slabs.gpu();
        let entered = &gpu.enter()?;
        Ok(match slabs.obtain_chunk(entered, bytes)? {
            Some(lease) => Self::Leased(lease),
            None => Self::Alone(gpu.deferred_drop(SlabMemory::pin(gpu, entered, bytes)?)),
        })
    }

    pub(crate) fn address(&self) -> DevicePtr {
        match self {
            Self::Leased(lease) => lease.address(),
            Self::Alone(memory) => memory.address(),
        }
    }
}
