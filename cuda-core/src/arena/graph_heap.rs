//! Passing the memory of dropped temporaries between the branches and bodies of one capture.
//!
//! Each branch has a heap in the arena, and all the free memory there is safe for it to use. One that
//! has no room takes the other branches' free memory, wherever it follows the last uses of that. So
//! work that may run at the same time never shares memory, and no edge is added to save any.

use std::num::NonZeroUsize;

use cuda_driver::DevicePtr;
use rangemap::RangeMap;
use rustc_hash::FxHashMap;

use super::miss::Miss;
use super::{ArenaHandle, Region, StreamHeaps};
use crate::base::{Epoch, FairRwLock, Mutex, Rank, Result};
use crate::context::StreamId;
use crate::fit::{ALIGNMENT, Span, overlap};
use crate::memory::{Allocation, LastUses, Segments};
use crate::runtime::Stream;

/// Shared by a capture and its bodies.
pub(crate) struct CaptureHeap {
    /// Held for each allocation, so that no other branch takes what one has just gathered.
    allocating: FairRwLock,
    free: Mutex<FreeMemory>,
}

#[derive(Default)]
struct FreeMemory {
    /// Those of the temporary that was last dropped at each address.
    last_uses: RangeMap<u64, LastUses>,
    /// The heaps that may have free memory.
    heaps: FxHashMap<StreamId, StreamHeaps>,
    /// Free memory that is in no heap, since the branch that gathered it may not use it.
    set_aside: Vec<(Region, Span, LastUses)>,
}

impl FreeMemory {
    fn note_heap(&mut self, branch: &Stream) {
        self.heaps.entry(branch.id()).or_insert_with(|| branch.heaps().clone());
    }

    fn set_aside(&mut self, region: Region, span: Span) {
        for (used, last_uses) in self.last_uses.overlapping(&span) {
            self.set_aside.push((region, overlap(used, &span), last_uses.clone()));
        }
        for unused in self.last_uses.gaps(&span) {
            self.set_aside.push((region, unused, LastUses::new()));
        }
    }
}

impl Default for CaptureHeap {
    fn default() -> Self {
        let free = Mutex::new(Rank::Capture, FreeMemory::default());
        Self { allocating: FairRwLock::default(), free }
    }
}

impl CaptureHeap {
    /// `earlier` gives what the branch's next work follows.
    pub(crate) fn allocate(
        &self,
        arena: &ArenaHandle,
        branch: &Stream,
        bytes: NonZeroUsize,
        earlier: impl FnOnce() -> Segments,
    ) -> Result<Allocation> {
        let _allocating = self.allocating.exclusive();
        if let Some(allocation) = Allocation::from_hit(branch, arena.slot, bytes) {
            return Ok(allocation);
        }
        self.gather(arena, branch, bytes, &earlier())?;
        arena.allocate_on(branch, bytes)
    }

    /// Moves all the free memory that the branch may use into its heap, where neighbours merge.
    fn gather(
        &self,
        arena: &ArenaHandle,
        branch: &Stream,
        bytes: NonZeroUsize,
        earlier: &Segments,
    ) -> Result<()> {
        let mut state = Miss::new(arena, branch, bytes).lock()?;
        let mut free = self.free.lock();
        free.heaps.remove(&branch.id());
        for heaps in std::mem::take(&mut free.heaps).into_values() {
            for (region, span) in state.strip(arena.slot, &heaps) {
                free.set_aside(region, span);
            }
        }
        let finished = branch.timeline().finished();
        let usable = free.set_aside.extract_if(.., |(_, _, uses)| earlier.contains_all(uses));
        for (region, span, _) in usable {
            branch.heaps().with(arena.slot, |heap| {
                heap.fit(region, finished).add(span, Epoch::START, finished);
            });
        }
        free.note_heap(branch);
        state.borrowers.note_use(branch.id());
        Ok(())
    }

    /// Runs `free`, which returns a temporary's block to the heap of `origin`.
    pub(crate) fn free(
        &self,
        origin: &Stream,
        address: DevicePtr,
        bytes: usize,
        last_uses: LastUses,
        free: impl FnOnce(),
    ) {
        let start = address.as_raw();
        let block = start..start + (bytes as u64).next_multiple_of(ALIGNMENT);
        // First, since another branch may gather the block as soon as it is free.
        self.free.lock().last_uses.insert(block, last_uses);
        free();
        self.free.lock().note_heap(origin);
    }

    /// Whether any branch has asked for memory.
    pub(crate) fn is_used(&self) -> bool {
        !self.free.lock().heaps.is_empty()
    }

    /// For a capture that has ended. Returns its free memory that is in no heap.
    pub(super) fn finish(&self) -> Vec<(Region, Span)> {
        let free = std::mem::take(&mut *self.free.lock());
        free.set_aside.into_iter().map(|(region, span, _)| (region, span)).collect()
    }
}
