//! The way from a request to a buffer.

use std::num::NonZeroUsize;

use super::miss::Miss;
use super::{Arena, ArenaHandle, Backend, HeapSlot};
use crate::base::{Error, Result, Usage};
use crate::context::Drops;
use crate::memory::{Allocation, MemoryResource};
use crate::runtime::Stream;

impl ArenaHandle {
    /// Allocates on `stream` itself, even if it is capturing. This is not a forked child.
    pub(crate) fn allocate_on(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        Allocation::from_hit(stream, self.slot, bytes).map_or_else(|| self.miss(stream, bytes), Ok)
    }

    fn miss(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        Ok(Allocation::from_heap(Miss::new(self, stream, bytes).serve()?, bytes))
    }
}

impl Arena {
    #[inline(always)]
    pub(crate) fn slot(&self) -> HeapSlot {
        self.slot
    }

    #[cold]
    #[inline(never)]
    fn allocate_slowly(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        if stream.gpu() != self.gpu() {
            return Err(Error::invalid("the stream is not on the arena's device"));
        }
        match &self.backend {
            Backend::Heaps(arena) => arena.miss(stream, bytes),
            Backend::PassThrough(resource) => resource.allocate(stream, bytes),
        }
    }
}

impl MemoryResource for Arena {
    #[inline(always)]
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        let stream = stream.for_allocation()?;
        match Allocation::from_hit(stream, self.slot, bytes) {
            Some(allocation) => Ok(allocation),
            None => self.allocate_slowly(stream, bytes),
        }
    }

    /// What it holds now. It asks no stream, so memory may count as awaiting a free that has run.
    fn usage(&self) -> Result<Usage> {
        match &self.backend {
            Backend::Heaps(arena) => arena.usage(),
            Backend::PassThrough(resource) => {
                self.gpu().shared().settle(Drops::All);
                resource.usage()
            }
        }
    }

    /// Releases the idle chunks that are no longer in use, and the reservations that leaves empty.
    /// It does not wait: synchronise first to get everything.
    fn trim(&self) -> Result<usize> {
        let entered = &self.gpu().enter()?;
        self.gpu().shared().run_deferred();
        match &self.backend {
            Backend::Heaps(arena) => arena.trim(entered).map(|bytes| bytes as usize),
            Backend::PassThrough(_) => Ok(0),
        }
    }

    #[inline(always)]
    fn arena_heap(&self, _: &Stream) -> Option<HeapSlot> {
        Some(self.slot)
    }
}
