//! Pinned memory that is had with no wait: for what a graph's replays upload, and for awaited downloads.

use std::sync::Arc;

use cuda_driver::DevicePtr;

use super::slab::SlabMemory;
use super::{Lease, PinnedSlabs};
use crate::base::Result;
use crate::context::DeferredDrop;

/// It is idle when it is made. Its owner drops it after the last work that uses it.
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
