//! Memory allocated during a capture.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::sync::Arc;

use super::Capture;
use crate::arena::{ArenaHandle, GraphPool};
use crate::base::{MemoryKind, Result};
use crate::memory::{Allocation, Extent, FreeWhen, Freed, MemoryResource, Owner, Readiness};
use crate::runtime::{Device, Stream};

/// Where a graph's temporaries come from.
#[derive(Debug, Clone)]
pub(crate) enum Temporaries {
    /// An arena, in which the graph keeps what its capture has used.
    Arena(ArenaHandle),
    Pool(GraphPool),
    /// Allocation nodes, which the driver backs at each replay.
    Driver,
    /// Without virtual memory management, each temporary is an ordinary buffer that the graph holds.
    Device,
}

impl Temporaries {
    /// The arena that all the device's graphs share, unless they have a cap or a pool.
    pub(crate) fn shared(device: &Device) -> Result<Self> {
        device.made_at_first_use().graph_heap.get(device).map(Self::Arena)
    }

    pub(crate) fn arena(&self) -> Option<&ArenaHandle> {
        match self {
            Self::Arena(arena) => Some(arena),
            Self::Pool(pool) => Some(pool.arena()),
            Self::Driver | Self::Device => None,
        }
    }

    /// Why no temporary may outlive its capture, if none may.
    pub(crate) fn rule_against_outputs(&self) -> Option<&'static str> {
        match self {
            Self::Driver => Some(
                "with the driver's graph memory, every temporary must be dropped before its \
                 capture ends",
            ),
            Self::Pool(_) => Some(
                "in a graph pool, every temporary must be dropped before its capture ends, since \
                 the other graphs overwrite it; make an output with `device.alloc(capture, len)`",
            ),
            Self::Arena(_) | Self::Device => None,
        }
    }

    pub(crate) fn allocate(
        capture: &Capture,
        stream: &Stream,
        bytes: NonZeroUsize,
    ) -> Result<Allocation> {
        let _operation = stream.begin()?;
        let source = capture.temporaries.lock().clone();
        let from_arena = |arena| {
            capture.heap.allocate(arena, stream, bytes, || capture.used.earlier_than(stream))
        };
        let allocation = match &source {
            Some(Self::Arena(arena)) => from_arena(arena)?,
            Some(Self::Pool(pool)) => from_arena(pool.arena())?,
            Some(Self::Driver) => {
                capture.admit_outer_node("the driver's graph memory")?;
                let address = stream.queue().raw().allocate_from_current_pool(bytes.get())?;
                let extent = Extent { address, bytes: bytes.get(), kind: MemoryKind::Device };
                // SAFETY: the node's memory is valid, in stream order, until `FreeNode` frees it.
                // As a temporary it is blocked outside the capture, and stays so.
                unsafe {
                    Allocation::owned(stream, extent, Readiness::StreamOrdered, Arc::new(FreeNode))
                }
            }
            Some(Self::Device) | None => return stream.device().allocate(capture.outside(), bytes),
        };
        capture.used.add_temporary(allocation.resource());
        Ok(allocation)
    }
}

struct FreeNode;

impl Owner for FreeNode {
    fn free_when(&self) -> FreeWhen {
        FreeWhen::StreamOrdered
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        // Outside the capture there is nothing to free, since the graph was refused.
        if freed.stream().capture().is_some() {
            // SAFETY: the allocation is a node of this capture, and the stream follows its uses.
            unsafe { freed.stream().queue().raw().free(freed.address())? };
        }
        Ok(())
    }
}
